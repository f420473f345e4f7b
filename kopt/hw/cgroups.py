"""The CPU and memory limits that a container or a scheduler puts on this process, under cgroup v1 or v2."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")
# A limit, the use that counts against it, and the entry of memory.stat for the cache that can be dropped.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cpu_quota() -> float:
    """The cores' worth of time that it may use. Infinite where there is no quota."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        fields = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(fields) == 2 and fields[0].isdigit():  # no quota is "max" in v2, and -1 in v1
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits())])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in force, and how much of it is in use."""
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, usage_file, cache in _MEMORY_FILES:
            used = int(next(iter(_words(group / usage_file)), 0)) - int(statistics.get(cache, 0))
            # In v1 the second covers the groups above, which a container cannot see.
            for limit in (*_words(group / limit_file), statistics.get("hierarchical_memory_limit", "")):
                if limit.isdigit():
                    yield int(limit), max(0, used)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it: Slurm limits a job two levels over its tasks."""
    memberships = [line.split(":", 2) for line in _lines(ROOT / "proc/self/cgroup")]
    for mount in _lines(ROOT / "proc/self/mountinfo"):
        before, _, after = mount.partition(" - ")
        kind, options = after.split()[0], after.split()[-1].split(",")
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options):
            continue
        mounted, mount_point = before.split()[3:5]
        for _, controllers, path in memberships:
            if (controller if kind == "cgroup" else "") in controllers.split(","):
                # A container may have its own group mounted as the root, under a name from outside.
                own = PurePosixPath(path)
                below = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
                yield from (ROOT / mount_point.lstrip("/") / part for part in (below, *below.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").split("\n")[:-1]
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
