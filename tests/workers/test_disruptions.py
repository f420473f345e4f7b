"""Real workers that are killed, or lose their folder, through no fault of a task or a candidate."""

import os
import shutil
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import psutil
import pytest

from kopt.config.settings import Settings
from kopt.engine.pools.local import open_local_workers
from kopt.engine.pools.local.processes import Worker
from kopt.engine.pools.local.scratch import Scratch, ScratchFault
from kopt.engine.retry import retrying
from kopt.errors import WorkerFault
from kopt.records import Candidate, Measurement, Reason, Task

pytestmark = pytest.mark.anyio

TASK = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x + x

def get_inputs():
    return [torch.randn(1024)]
"""
RIGHT = """\
import torch, triton, triton.language as tl

@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
        return out
"""


@asynccontextmanager
async def opened(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    async with open_local_workers(Settings(device=("cpu",), threads=1), lazy_baselines=True) as pool:
        yield pool, lambda: pool.open(Task("task", str(tmp_path / "task.py"), TASK), seeds=False)


def disrupt(monkeypatch, job_name, act):
    """Do `act(worker)` once, as soon as a worker is granted the device for such a job."""
    send, state = Worker.send, SimpleNamespace(worker=None, is_done=False)

    def sending(worker, message):
        if type(message).__name__ == job_name:
            state.worker = worker
        elif type(message).__name__ == "Granted" and worker is state.worker and not state.is_done:
            state.is_done = True
            act(worker)
        send(worker, message)

    monkeypatch.setattr(Worker, "send", sending)
    return state


@pytest.mark.slow
async def test_a_candidate_is_not_blamed_for_what_happens_to_its_workers(tmp_path, monkeypatch):
    acts = {
        "runner killed": lambda referee: os.kill(referee.partner.pid, signal.SIGKILL),
        "referee killed": lambda referee: os.kill(referee.pid, signal.SIGTERM),
        "fork server killed": lambda referee: psutil.Process(referee.pid).parent().kill(),
        "scratch deleted": lambda referee: shutil.rmtree(referee.scratch.parent),
    }
    async with opened(tmp_path) as (_, open_task), open_task() as evaluator:
        for name, act in acts.items():
            with monkeypatch.context() as patch:
                disruption = disrupt(patch, "Judge", act)
                outcome = await retrying(lambda: evaluator.measure(Candidate(RIGHT, name)), "task", name)  # noqa: B023
            assert disruption.is_done and isinstance(outcome, Measurement), (name, outcome)

        for own_fault in ("os.kill(os.getpid(), 9)", "os.abort()"):
            outcome = await evaluator.measure(Candidate(f"import os\n{own_fault}\n{RIGHT}", own_fault))
            assert outcome.reason == Reason.CRASH


@pytest.mark.slow
async def test_a_task_is_not_blamed_for_a_killed_referee_or_a_full_disk(tmp_path, monkeypatch):
    async with opened(tmp_path) as (_, open_task):
        disrupt(monkeypatch, "Prepare", lambda referee: os.kill(referee.pid, signal.SIGKILL))
        with pytest.raises(WorkerFault, match="killed from outside"):
            async with open_task():
                pass
        async with open_task() as evaluator:
            full = SimpleNamespace(f_blocks=10**6, f_bavail=0, f_frsize=4096, f_files=0)
            with monkeypatch.context() as patch, pytest.raises(WorkerFault, match="is full"):
                patch.setattr(os, "statvfs", lambda path: full)
                await evaluator.measure(Candidate(f"raise OSError('cannot write')\n{RIGHT}", "a"))
            with anyio.fail_after(300):
                outcome = await retrying(lambda: evaluator.measure(Candidate(RIGHT, "b")), "task", "measure")
            assert isinstance(outcome, Measurement)


def test_a_complaint_is_void_once_its_folder_is_gone_or_was_full(tmp_path, monkeypatch):
    scratch = Scratch()
    try:
        scratch.socket.touch()
        scratch.require_sound([tmp_path], "IndexError")
        with pytest.raises(ScratchFault, match=r"is full.*TMPDIR"):
            scratch.require_sound([tmp_path], "cc: fatal error: No space left on device")
        with pytest.raises(ScratchFault, match="was deleted"):
            scratch.require_sound([tmp_path / "gone"], "")
    finally:
        scratch.remove()
