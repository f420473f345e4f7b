"""Compiles a candidate's kernels with no device, by calling it on tensors that have shapes but no memory.

This only fills Triton's cache ahead of the judge. Where a candidate needs real values, the dry run ends early, and
the rest is compiled when it is judged.
"""

from __future__ import annotations

import copy
import functools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import CallShape, Compile, Compiled, Compiling, Spawn
from kopt.judge.candidate.absent_device import pretend_gpu
from kopt.judge.candidate.building import Batch, Builder, Launch
from kopt.judge.candidate.rehearsal import computations_in, rehearse
from kopt.judge.task import loading, tasks
from kopt.judge.task.step import COTANGENTS, as_judged
from kopt.judge.task.values import Inputs, dtype_of


class Compiler:
    def __init__(self, spawn: Spawn, engine: Channel) -> None:
        assert spawn.task is not None
        self._spawn, self._task, self._engine = spawn, spawn.task, engine
        self._device = torch.device("cpu")
        if spawn.device.kind == "cuda":
            self._device = torch.device("cuda", 0)
            pretend_gpu(spawn.device)
        self._launches = _record_launches()
        self._builder = Builder(spawn.device, spawn.kernel_cache)

    def compile(self, job: Compile) -> Compiled:
        """One source's kernels are being built while the next is called."""
        began, note, kernels = time.monotonic(), "", 0
        batch = Batch(self._builder, job.width, job.limit_s)
        may_race = self._task.kind == "operator" and not job.for_sweep
        for number, source in enumerate(job.sources, 1):
            self._launches.clear()
            try:
                _call(self._loaded, self._device, source, job.calls)
            except (Exception, SystemExit) as error:
                note = f"ended after {len(self._launches)} kernels: {loading.explain(error, loading.CANDIDATE_MODULE)}"
            if number == len(job.sources):
                self._engine.send(Compiling(True))
            batch.add([replace(launch, may_race=may_race) for launch in self._launches.values()])
            kernels = max(kernels, len(self._launches))
        dry_run_s = time.monotonic() - began
        faults = batch.finish()
        loading.drop_candidates()
        return Compiled(faults, note, kernels, batch.new_kernels, dry_run_s)

    @functools.cached_property
    def _loaded(self) -> tasks.LoadedTask:
        loaded = tasks.load(self._task, torch.device("cpu"))
        loaded.device = self._device
        FakeTensor.data_ptr = lambda tensor: 2**40 + tensor.storage_offset() * tensor.element_size()
        torch.nn.Module._apply = _replace_tensors
        return loaded


def _call(loaded: tasks.LoadedTask, device: torch.device, source: str, calls: Sequence[CallShape]) -> None:
    build = loaded.candidate(source)
    with FakeTensorMode(allow_non_fake_inputs=True):
        computations = computations_in(vars(sys.modules[loading.CANDIDATE_MODULE]))
        model = None if computations else as_judged(loaded.task, build())
        for call in calls:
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
