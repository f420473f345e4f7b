"""Compiles a candidate's kernels with no device, by calling it on tensors that have shapes but no memory.

This only fills Triton's cache ahead of the judge. Where a candidate needs real values, the dry run ends early, and
the rest is compiled when it is judged.
"""

from __future__ import annotations

import copy
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import Compile, Compiled, Compiling, Spawn
from kopt.judge.candidate.absent_device import pretend_gpu
from kopt.judge.candidate.building import Builder, Launch
from kopt.judge.candidate.rehearsal import computations_in, rehearse
from kopt.judge.task import loading, tasks
from kopt.judge.task.step import COTANGENTS, as_judged
from kopt.judge.task.values import Inputs, dtype_of


def compile_kernels(spawn: Spawn, job: Compile, engine: Channel) -> Compiled:
    assert spawn.task is not None
    began, note = time.monotonic(), ""
    device = torch.device("cpu")
    if spawn.device.kind == "cuda":
        device = torch.device("cuda", 0)
        pretend_gpu(spawn.device)
    launches = _record_launches()
    try:
        _call(tasks.load(spawn.task, torch.device("cpu")), device, job)
    except (Exception, SystemExit) as error:
        note = f"ended after {len(launches)} kernels: {loading.explain(error, loading.CANDIDATE_MODULE)}"
    builder = Builder(spawn.device, spawn.kernel_cache)
    engine.send(Compiling(True))
    missing = builder.missing(list(launches.values()))
    dry_run_s = time.monotonic() - began
    builder.build(missing, job.width, job.limit_s)
    return Compiled(tuple(builder.faults), note, len(launches), len(missing), dry_run_s)


def _call(loaded: tasks.LoadedTask, device: torch.device, job: Compile) -> None:
    FakeTensor.data_ptr = lambda tensor: 2**40 + tensor.storage_offset() * tensor.element_size()
    torch.nn.Module._apply = _replace_tensors
    loaded.device = device
    build = loaded.candidate(job.source)
    with FakeTensorMode(allow_non_fake_inputs=True):
        computations = computations_in(vars(sys.modules[loading.CANDIDATE_MODULE]))
        model = None if computations else as_judged(loaded.task, build())
        for call in job.calls:
            tensors = [torch.empty_strided(s.shape, s.stride, dtype=dtype_of(s), device=device) for s in call.tensors]
            args, kwargs = Inputs(call.frame, tensors).arguments()
            for computation in computations:
                rehearse(computation, device, (args, {key: each for key, each in kwargs.items() if key != COTANGENTS}))
            if model is not None:
                model(*args, **kwargs)


def _replace_tensors(module: Any, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
    """For `Module.half` and its kin, which would swap each parameter's contents, as fake tensors refuse to."""
    for child in module.children() if recurse else ():
        child._apply(fn)
    for table in (module._parameters, module._buffers):
        table.update({name: fn(tensor) for name, tensor in table.items() if tensor is not None})
    return module


def _record_launches() -> dict[str, Launch]:
    """From now on a launch is only noted down, once for each set of arguments."""
    launches: dict[str, Launch] = {}
    run = JITFunction.run
    tuning: list[Autotuner] = []

    def record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:  # the caller wants the compiled kernel itself
            return run(kernel, *args, grid=grid, warmup=True, **kwargs)
        compile_it = functools.partial(run, kernel, *args, grid=(1,), warmup=True, **kwargs)
        key = repr((id(kernel), _signature(args), _signature(tuple(kwargs.items()))))
        launches.setdefault(key, Launch(kernel.__name__, compile_it, bool(tuning)))
        return None

    def record_every_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs)
        tuning.extend([tuner] * (len(configs) > 1))
        for config in configs:
            if config.pre_hook:  # it may give a descriptor its block shape
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            tuner.fn.run(*map(_as_it_is_now, args), **kwargs, **config.all_kwargs())
        tuning.clear()

    JITFunction.run = record
    Autotuner.run = record_every_config
    return launches


def _as_it_is_now(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, TensorDescriptor) else value


def _signature(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    if hasattr(value, "block_shape"):  # Gluon has descriptors of its own
        return value.base.dtype, tuple(value.block_shape)
    return (value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value
