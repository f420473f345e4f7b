"""Turns a new process into a worker: its cores, its folders and its device."""

from __future__ import annotations

import faulthandler
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.nn import functional

from kopt.errors import InputError
from kopt.hw import cpu
from kopt.hw.worker import sandbox
from kopt.hw.worker.messages import Spawn
from kopt.judge.task import autotuning, kernel_keys, kernel_reuse, loading, precision, tasks
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import checksum

# A `baseline_runner` or `baseline_compiler` runs only the task's own code, and so may use the baselines' cache.
_RUNS_CANDIDATES = ("runner", "compiler", "sweeper", "profiled", "doctor")


def become(spawn: Spawn) -> sandbox.Containment:
    """Call it while the process has one thread, before it touches CUDA."""
    os.sched_setaffinity(0, spawn.cores)
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if spawn.role.endswith("compiler") else spawn.cuda_selector
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    log = os.open(Path(spawn.scratch, "output.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    faulthandler.enable(2, all_threads=False)
    containment = sandbox.Containment()
    is_operator = spawn.task is not None and spawn.task.kind == "operator"
    if is_operator or spawn.role in _RUNS_CANDIDATES:
        kernel_keys.ignore_layout()
    if spawn.role in _RUNS_CANDIDATES:
        kernel_reuse.reuse_kernels()
        if is_operator:  # its candidates start from the baseline's kernels
            kernel_keys.also_read(triton.knobs.cache.dir)
        # What candidates can write to is kept apart from what the baselines are built from.
        os.environ.update(
            HOME=spawn.scratch,
            XDG_CACHE_HOME=spawn.scratch,
            TRITON_CACHE_DIR=spawn.kernel_cache,
            TORCHINDUCTOR_CACHE_DIR=spawn.scratch,
        )
        os.environ["TMPDIR"] = tempfile.tempdir = spawn.scratch
        writable = [spawn.scratch, spawn.kernel_cache]
        if spawn.role == "profiled" and spawn.device.kind == "cuda":
            sandbox.confine_writes(writable)  # ncu needs the user's privileges, and a socket to its own front end
        else:
            containment = sandbox.confine(writable, spawn.hidden)
    loading.source_folder = Path(spawn.scratch)
    os.chdir(spawn.scratch)
    torch.set_grad_enabled(False)
    torch.set_num_threads(spawn.device.units if spawn.device.kind == "cpu" else 1)
    if spawn.task is not None:
        precision.loosen(spawn.task.precision)
        if is_operator and spawn.role.endswith("runner"):
            autotuning.shorten_benchmarks()
    if spawn.device.kind == "cpu":
        cpu.activate()
    return containment


def load_on_device(spawn: Spawn) -> LoadedTask:
    assert spawn.task is not None
    return tasks.load(spawn.task, open_device(spawn))


def open_device(spawn: Spawn) -> torch.device:
    if spawn.device.kind != "cuda":
        return torch.device("cpu")
    try:
        # Starting NVML only to count the devices takes several more turns at the driver's lock.
        with mock.patch.object(torch.cuda, "_device_count_nvml", lambda: -1, create=True):
            torch.cuda.init()
            torch.cuda.device_count()  # which is remembered from now on
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"torch cannot use cuda:{spawn.device.index}: {error}. See `kopt doctor`") from None
    return torch.device("cuda", 0)


def load_libraries(device: torch.device, ops: Collection[str]) -> None:
    """Loading cuBLAS or cuDNN takes the host up to a second. That must not happen while the device is held."""
    if device.type != "cuda":
        return
    triton.runtime.driver.active.get_current_target()
    tiny = torch.ones(1, 8, 8, 8, device=device)
    getattr(triton.compiler.compiler, "max_shared_mem", int)(device.index)  # it asks the driver once
    if any(op in ("linear", "matmul", "mm", "bmm", "addmm", "einsum", "multi_head_attention_forward") for op in ops):
        functional.linear(tiny, tiny[0, 0], tiny[0, 0, 0])
    if any(op.startswith("conv") for op in ops):
        functional.conv2d(tiny, torch.ones(8, 8, 3, 3, device=device))
    # CUDA loads each of torch's kernels at its first use, and every check needs these.
    raw = tiny.view(torch.uint8).fill_(1)
    torch.stack([(raw != 0).any(), checksum(tiny) != checksum(raw), (tiny * 2).sum() > 0]).tolist()
    for values in (tiny.uniform_(), raw):
        torch.equal(values, values.transpose(2, 3).contiguous())
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
