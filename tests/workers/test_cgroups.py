"""Limits as containers and schedulers set them, on made-up /proc and /sys."""

import math
from types import SimpleNamespace

import pytest

from kopt.hw import cgroups

GIB = 2**30
V2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
JOB = "sys/fs/cgroup/system.slice/slurmstepd.scope/job_7"


def v1(root):
    return "\n".join(
        f"33 25 0:29 {root} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    )


MACHINES = {
    "no cgroups": ({}, math.inf, 500, 400),
    "no limits": (
        {
            "proc/self/cgroup": "0::/user.slice",
            "proc/self/mountinfo": V2,
            "sys/fs/cgroup/user.slice/cpu.max": "max 100000",
            "sys/fs/cgroup/user.slice/memory.max": "max",
        },
        *(math.inf, 500, 400),
    ),
    "a container on v2": (
        {
            "proc/self/cgroup": "0::/",
            "proc/self/mountinfo": V2,
            "sys/fs/cgroup/cpu.max": "250000 100000",
            "sys/fs/cgroup/memory.max": 16 * GIB,
            "sys/fs/cgroup/memory.current": 10 * GIB,
            "sys/fs/cgroup/memory.stat": f"anon 1\ninactive_file {6 * GIB}",
        },
        *(2.5, 16, 12),
    ),
    "a container on v1": (
        {
            "proc/self/cgroup": "5:cpuset:/docker/ab\n4:cpu,cpuacct:/docker/ab\n3:memory:/docker/ab\n0::/",
            "proc/self/mountinfo": v1("/docker/ab"),
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 765000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 50 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
        },
        *(7.65, 50, 48),
    ),
    "a pod's limit above a container on v1": (
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/\n3:memory:/",
            "proc/self/mountinfo": v1("/kubepods/pod/ab"),
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
            "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}",
        },
        *(math.inf, 8, 8),
    ),
    "a Slurm job on v2": (
        {
            "proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
            "proc/self/mountinfo": V2,
            f"{JOB}/step_0/user/task_0/memory.max": "max",
            f"{JOB}/step_0/user/task_0/cpu.max": "800000 100000",
            f"{JOB}/cpu.max": "200000 50000",
            f"{JOB}/memory.max": 64 * GIB,
            f"{JOB}/memory.high": 32 * GIB,
            f"{JOB}/memory.current": GIB,
        },
        *(4, 32, 31),
    ),
    "a Slurm job on v1": (
        {
            "proc/self/cgroup": "3:memory:/slurm/uid_5/job_7/step_0",
            "proc/self/mountinfo": v1("/"),
            "sys/fs/cgroup/memory/slurm/uid_5/job_7/memory.limit_in_bytes": 20 * GIB,
            "sys/fs/cgroup/memory/slurm/uid_5/job_8/memory.limit_in_bytes": GIB,
        },
        *(math.inf, 20, 20),
    ),
}


@pytest.mark.parametrize(("files", "quota", "total_gib", "available_gib"), MACHINES.values(), ids=MACHINES)
def test_the_tightest_limit_is_found(tmp_path, monkeypatch, files, quota, total_gib, available_gib):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=500 * GIB, available=400 * GIB))
    assert cgroups.cpu_quota() == quota
    assert (cgroups.total_memory(), cgroups.available_memory()) == (total_gib * GIB, available_gib * GIB)
