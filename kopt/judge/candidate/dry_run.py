"""Compiles a candidate's kernels with no device, by calling it on tensors that have shapes but no memory.

This only fills Triton's cache ahead of the judge. Where a candidate needs real values, the dry run ends early, and
the rest is compiled when it is judged.
"""

from __future__ import annotations

import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import Compile, Compiling, Spawn, Verdict
from kopt.judge.candidate.rehearsal import computations_in, rehearse
from kopt.judge.task import loading, tasks
from kopt.judge.task.values import Inputs, dtype_of
from kopt.records import Device, Failure, Reason

_MOST_THREADS = 8


def compile_kernels(spawn: Spawn, job: Compile, engine: Channel) -> Verdict:
    assert spawn.task is not None
    device = torch.device("cpu")
    if spawn.device.kind == "cuda":
        device = torch.device("cuda", 0)
        _pretend_gpu(spawn.device)
    launches = _record_launches()
    FakeTensor.data_ptr = lambda tensor: 2**40 + tensor.storage_offset() * tensor.element_size()
    note = ""
    try:
        loaded = tasks.load(spawn.task, torch.device("cpu"))
        loaded.device = device
        build = loaded.candidate(job.source)
        with FakeTensorMode(allow_non_fake_inputs=True):
            computations = computations_in(vars(sys.modules[loading.CANDIDATE_MODULE]))
            model = None if computations else build()
            for call in job.calls:
                tensors = [
                    torch.empty_strided(s.shape, s.stride, dtype=dtype_of(s), device=device) for s in call.tensors
                ]
                args, kwargs = Inputs(call.frame, tensors).arguments()
                for computation in computations:
                    rehearse(computation, device, (args, kwargs))
                if model is not None:
                    model(*args, **kwargs)
    except (Exception, SystemExit) as error:
        note = f"ended after {len(launches)} kernels: {loading.explain(error, loading.CANDIDATE_MODULE)}"

    engine.send(Compiling(True))
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
        results: list[tuple[_Launch, Future[None]]] = [
            (launch, threads.submit(launch.compile)) for launch in launches.values()
        ]
    for launch, result in results:
        raised = result.exception()
        if raised is not None and not launch.autotuned:
            failure = loading.failure_of(raised)
            if isinstance(raised, CompilationError) or failure.reason == Reason.UNSUPPORTED:
                return Verdict(Failure(failure.reason, f"In the kernel `{launch.kernel.__name__}`: {failure.detail}"))
            note = failure.detail
    return Verdict(note=note)


class _Launch(SimpleNamespace):
    def compile(self) -> None:
        compiled = self.run(self.kernel, *self.args, grid=(1,), warmup=True, **self.kwargs)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _record_launches() -> dict[str, _Launch]:
    """From now on a launch is only noted down, once for each set of arguments."""
    launches: dict[str, _Launch] = {}
    run = JITFunction.run
    tuning: list[Autotuner] = []

    def record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:  # the caller wants the compiled kernel itself
            return run(kernel, *args, grid=grid, warmup=True, **kwargs)
        key = repr((id(kernel), [_signature(value) for value in (*args, *kwargs.values())]))
        launches.setdefault(key, _Launch(run=run, kernel=kernel, args=args, kwargs=kwargs, autotuned=bool(tuning)))
        return None

    def record_every_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tuning.append(tuner)
        for config in tuner.prune_configs(kwargs):
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        tuning.pop()

    JITFunction.run = record
    Autotuner.run = record_every_config
    return launches


def _signature(value: Any) -> Any:
    return (value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value


def _pretend_gpu(device: Device) -> None:
    """Answer the questions that host code commonly asks of a GPU, and make Triton compile for it."""
    from triton.backends.nvidia.driver import CudaDriver

    major, minor = divmod(int(device.arch.removeprefix("sm_")), 10)
    properties = SimpleNamespace(
        name=device.name,
        major=major,
        minor=minor,
        multi_processor_count=device.units,
        total_memory=device.memory_bytes,
        L2_cache_size=device.cache_bytes,
        # These only size grids, which no compile depends on.
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        shared_memory_per_multiprocessor=100 * 1024,
        warp_size=32,
    )
    stream = SimpleNamespace(cuda_stream=0, wait_stream=lambda _: None, synchronize=lambda: None)
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": device.name,
        "current_device": 0,
        "current_stream": stream,
        "Stream": stream,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("synchronize", "set_device", "_lazy_init")),
        **dict.fromkeys(("device", "stream", "_DeviceGuard"), nullcontext()),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    driver = CudaDriver()
    driver.get_current_stream = lambda _=None: 0
    driver.get_current_target = lambda: GPUTarget("cuda", 10 * major + minor, 32)
    triton.runtime.driver.set_active(driver)

    def no_handles(kernel: Any) -> None:
        kernel.n_regs, kernel.n_spills = 64, 0

    CompiledKernel._init_handles = no_handles
