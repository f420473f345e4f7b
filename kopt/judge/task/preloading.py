"""Imports a task's libraries into its fork server. The task's own code never runs there."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from kopt.hw import cpu
from kopt.hw.worker.messages import Preload, Spawn
from kopt.judge.task import dropout, precision

_CUDA_ERROR_NOT_INITIALIZED = 3
_INSTALLED = {"site-packages", "dist-packages"}


def preload(spawn: Spawn, job: Preload) -> str | None:
    """Returns the name whose import has left the process unfit to fork, if one has."""
    assert spawn.task is not None
    # Libraries must find things as they would when the task imports them.
    os.environ.update(job.environment)
    os.sched_setaffinity(0, spawn.cores)
    torch.set_num_threads(1)  # a child hangs in OpenMP if its parent has started the threads
    precision.loosen(spawn.task.precision)
    dropout.FunctionalDropout.turn_off()
    if spawn.device.kind == "cpu":
        cpu.activate()
    for name in job.names:
        if name not in sys.modules:
            with suppress(Exception, SystemExit):  # the task's own import will report it
                if _is_installed(getattr(importlib.util.find_spec(name.partition(".")[0]), "origin", None)):
                    pkgutil.resolve_name(name)
            if _has_touched_cuda() or torch.get_num_threads() != 1:
                return name
    return None


def loaded_since(modules: Collection[str], environment: Mapping[str, str]) -> Preload:
    """The libraries that this process has imported since it had these modules, and the variables that it has set."""
    new = {name: module for name, module in list(sys.modules.items()) if name not in modules}
    names = [name for name, module in new.items() if _is_installed(getattr(module, "__dict__", {}).get("__file__"))]
    return Preload(tuple(names), dict(os.environ.items() - environment.items()))


def _is_installed(file: str | None) -> bool:
    """The user's own modules may make tensors as they are imported, which belong on each worker's device."""
    return file is not None and not _INSTALLED.isdisjoint(Path(file).parts)


def _has_touched_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
