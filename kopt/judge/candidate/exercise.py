"""Runs a candidate for a profiler, which starts this module as a program with the job's folder as its argument."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
import torch

from kopt.hw.profilers import perf
from kopt.hw.worker.messages import Exercise
from kopt.judge.task import setup
from kopt.judge.task.step import COTANGENTS, as_judged, cotangents_for

_PR_SET_PDEATHSIG = 1
_SAMPLING_S = 0.7


def main(folder: Path) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    job = msgspec.json.decode((folder / "job").read_bytes(), type=Exercise)
    setup.become(job.spawn)
    loaded = setup.load_on_device(job.spawn)
    setup.load_libraries(loaded.device, job.spawn.ops)
    build = loaded.candidate(job.source)
    # The device is held only from here. Files carry the signal, as profilers keep the standard streams for themselves.
    (folder / "ready").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    model: Any = loaded.with_weights(build())
    args, kwargs = loaded.inputs(0)
    if loaded.task.backward:
        kwargs[COTANGENTS] = cotangents_for(model, (args, kwargs), 0)
    model = as_judged(loaded.task, model)
    for _ in range(2):
        model(*args, **kwargs)
    if loaded.device.type == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            model(*args, **kwargs)
            torch.cuda.synchronize()
    else:
        with perf.counting(folder / "perf"):
            end = time.monotonic() + _SAMPLING_S
            while time.monotonic() < end:
                model(*args, **kwargs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    if not torch.cuda.is_initialized():  # ncu collects its results as the process exits in the usual way
        os._exit(0)
