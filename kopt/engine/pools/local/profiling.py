"""Profiles a candidate with `ncu` or `perf`, or estimates where they cannot read counters."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
import msgspec
from anyio.to_thread import run_sync

from kopt.engine.pools.local.environment import worker_environment
from kopt.engine.pools.local.processes import ForkServer, Placement, tail_of
from kopt.engine.pools.supervisor import supervised
from kopt.hw.profilers import ncu, perf, roofline
from kopt.hw.worker.messages import Exercise
from kopt.records import Measurement, Profile, Task, TaskInfo

_LIMIT_S = 180.0
_POLL_S = 0.02
_HOT_KERNELS = 8


class _Failed(Exception):
    pass


class Profiler:
    def __init__(self, fork_server: ForkServer, extra_metrics: Sequence[str]) -> None:
        self._fork_server = fork_server
        self._extra_metrics = extra_metrics
        self._no_counters = ""  # why the tool cannot be used here, once that is known

    async def profile(
        self, placement: Placement, task: Task, info: TaskInfo, source: str, measured: Measurement | None
    ) -> Profile:
        estimate = roofline.estimate(info, measured)
        if self._no_counters:
            return estimate.noting(self._no_counters)
        spawn = self._fork_server.describe("profiled", placement, placement.cores, task, tuple(info.ops))
        folder = Path(spawn.scratch)
        with self._fork_server.scratch.writing():
            (folder / "job").write_bytes(msgspec.json.encode(Exercise(spawn, source)))
        argv = [sys.executable, "-P", "-m", "kopt.judge.candidate.exercise", str(folder)]
        try:
            if placement.device.kind == "cuda":
                return await self._with_ncu(placement, info.device.arch, argv, folder, estimate)
            return await self._with_perf(placement, argv, folder, estimate)
        except (_Failed, OSError) as error:
            return estimate.noting(str(error))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def _with_ncu(
        self, placement: Placement, arch: str, argv: list[str], folder: Path, estimate: Profile
    ) -> Profile:
        if (program := ncu.find()) is None:
            raise _Failed("ncu is not installed, so there are no counters.")
        hottest = [str(row["name"]) for row in estimate.kernels[:_HOT_KERNELS]]
        command = ncu.command(argv, hottest, arch=arch, program=program, extra=self._extra_metrics)
        await _run(placement, command, folder)
        try:
            profile = await run_sync(ncu.parse, (folder / "tool.log").read_text(errors="replace"))
        except ncu.NoCounters as error:
            if "ERR_NVGPUCTRPERM" in tail_of(folder / "tool.log"):
                self._no_counters = str(error)
            raise _Failed(str(error)) from None
        return replace(profile, totals=estimate.totals | profile.totals)

    async def _with_perf(self, placement: Placement, argv: list[str], folder: Path, estimate: Profile) -> Profile:
        if reason := await run_sync(perf.unavailable):
            self._no_counters = reason
            raise _Failed(reason)
        (folder / "perf").mkdir()
        if not await _run(placement, perf.command(argv, folder / "perf"), folder):
            raise _Failed(f"The run under perf failed: {tail_of(folder / 'output.log')[-300:]}")
        return await run_sync(perf.read, folder / "perf", estimate)


async def _run(placement: Placement, command: list[str], folder: Path) -> bool:
    """Start the tool, hold the device from when the candidate is loaded until it ends, and say if it succeeded."""
    ours, theirs = socket.socketpair()
    with theirs, (folder / "tool.log").open("wb") as log:
        process = subprocess.Popen(
            supervised(command, theirs.fileno()),  # the tools start chains of processes, which outlive their parents
            env=worker_environment()
            | {"HOME": str(folder), "TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": placement.cuda_selector},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=[theirs.fileno()],
        )

    async def wait(until: str = "never") -> None:
        with anyio.fail_after(_LIMIT_S):
            while process.poll() is None and not (folder / until).exists():
                await anyio.sleep(_POLL_S)

    try:
        await wait(until="ready")
        await placement.lease.change(process, "exclusive")
        (folder / "go").touch()
        await wait()
        return ours.recv(16) == b"0"
    except TimeoutError:
        raise _Failed(f"Profiling took more than {_LIMIT_S:g} s.") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ours.close()
        placement.lease.release(process)
