import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from kopt.config.settings import Settings
from kopt.engine.pools.ray import open_ray_workers
from kopt.engine.pools.ray.agent import unpack
from kopt.errors import InputError
from kopt.records import Reason
from kopt.store import read_campaign
from tests.engine.fakes import make_task
from tests.engine.processes import PATIENCE_S, ROOT, events, running, wait_for

TASK = """\
import torch
import triton
import triton.language as tl
from sizes import COUNT


@triton.jit
def scale_kernel(x, out, count, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    for step in range(STEPS):
        offsets = (tl.program_id(0) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, 3 * tl.load(x + offsets, offsets < count), offsets < count)


def scale(x):
    out = torch.empty_like(x)
    grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"] * meta["STEPS"]),)
    scale_kernel[grid](x, out, x.numel(), BLOCK=4, STEPS=1)
    return out


def get_inputs():
    return [torch.randn(COUNT)]
"""


# Ray stays on loopback where it believes that it may form no cluster, but its command then refuses to join one.
ON_LOOPBACK = """
import types, kopt.cli, ray.scripts.scripts as scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
kopt.cli.main()
"""


@contextmanager
def node(log, *flags):
    """Yields its processes."""
    flags = ["--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0", *flags]
    command = [sys.executable, "-u", "-c", ON_LOOPBACK, "node", *flags]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        family = [psutil.Process(process.pid)]
        try:
            wait_for(lambda: "Ray runtime started" in log.read_text(), process)
            family += family[0].children(recursive=True)
            yield family
        finally:
            kill(family)


def kill(family):
    with suppress(psutil.NoSuchProcess):
        family = [*family, *family[0].children(recursive=True)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Two real nodes, started as the docs say, that talk only to 127.0.0.1."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray saves the cluster's token there
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    pytest.importorskip("ray")
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"], capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    with (
        node(tmp_path / "head.log", "--head", f"--port={port}") as head,
        node(tmp_path / "other.log", f"--address={address}") as other,
    ):
        yield SimpleNamespace(address=address, head=head, other=other)


@pytest.mark.slow
def test_a_campaign_outlives_a_node(cluster, tmp_path):
    (tmp_path / "scale.py").write_text(TASK)
    (tmp_path / "sizes.py").write_text("COUNT = 100_000\n")
    out, trials = tmp_path / "out", 14
    # That process would report usage, and probe for a cloud.
    assert not [each for each in cluster.head if any(part.endswith("/dashboard.py") for part in each.cmdline())]
    flags = ["--ray", cluster.address, "--threads", 1, "--trials", trials, "--time-limit", 0]
    flags += ["--strategy", "ga", "--set", "search.tune_trials=0"]  # whole trials only: sweeps stay on one node
    with running(tmp_path / "scale.py", "--out", out, *flags) as process:
        wait_for(lambda: len({entry["node"] for entry in events(out, "measured")}) == 2, process)
        # Of the two trials in flight, one is soon stuck on a node that stands still, and so is there when it dies.
        for each in cluster.other[0].children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                each.suspend()
        before = len(events(out, "measured"))
        wait_for(lambda: len(events(out, "measured")) >= before + 3, process)
        kill(cluster.other)
        assert process.wait(PATIENCE_S) == 0

    assert len({entry["node"] for entry in events(out, "branch_opened")}) == 2
    assert events(out, "node_lost")
    assert events(out, "worker_fault")
    assert not events(out, "job_lost")
    with read_campaign(out) as reader:
        record = reader.task("scale").record()
        assert (record.status, record.trials.total) == ("done", trials)
        assert Reason.CRASH not in reader.task("scale").failures()
    assert "def scale" in (out / "scale/best_operator.py").read_text()


def test_a_node_without_the_task_gets_it_and_its_neighbours(tmp_path):
    here = unpack(make_task(), {"parts/sizes.py": b"COUNT = 1\n"}, tmp_path)
    assert here.path == str(tmp_path / "nowhere/double.py")
    assert (tmp_path / "nowhere/parts/sizes.py").read_text() == "COUNT = 1\n"
    assert unpack(here, {"parts/sizes.py": b"COUNT = 1\n"}, tmp_path / "unused") == here
    assert unpack(here, {"parts/sizes.py": b"COUNT = 2\n"}, tmp_path / "newer").path != here.path


@pytest.mark.anyio
@pytest.mark.parametrize(("address", "message"), [("local", "not an address"), ("127.0.0.1:{}", "No Ray cluster")])
async def test_a_wrong_address_is_refused_at_once(address, message, monkeypatch):
    monkeypatch.setattr("kopt.engine.pools.ray.find_spec", lambda name: True)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=message):
            async with open_ray_workers(Settings(ray=address.format(silent.getsockname()[1]))):
                pass
