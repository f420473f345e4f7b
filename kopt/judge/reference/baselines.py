"""The ways to run the unchanged task that a candidate must beat."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kopt.hw.worker.channel import Lease
from kopt.judge.reference.compare import Tally
from kopt.judge.reference.oracle import Case, Oracle
from kopt.judge.task.loading import is_device_fault, is_out_of_memory
from kopt.judge.task.state import carried_state, restore, twin
from kopt.judge.task.values import Inputs, result_leaves, span, synchronize

Call = Callable[..., Any]

_COMPILE_LIMIT_S = 900
# A baseline is held to the reference only loosely: this is to notice a broken one, never to weaken a rival.
_BROKEN_FACTOR = 100


class Baselines:
    def __init__(self, oracle: Oracle, lease: Lease, case: Case) -> None:
        self._oracle = oracle
        self._lease = lease
        self.warnings: list[str] = []
        self.reference = "original" if oracle.loaded.task.kind == "operator" else "eager"
        self._models = {self.reference: self._fresh_model()}
        self._calls: dict[str, Call] = {self.reference: oracle.as_allowed(self._models[self.reference], case.inputs())}
        self._broken: set[str] = set()

    def names(self) -> list[str]:
        if self.reference == "original":
            return ["original"]
        graphs = ["graph", "compile_graph"] if self._oracle.loaded.device.type == "cuda" else []
        return [name for name in ("eager", "compile", *graphs) if name not in self._broken]

    def get(self, name: str, case: Case) -> Call | None:
        """The baseline, built if need be. None where it does not work for this task."""
        if name not in self._calls and name not in self._broken:
            try:
                self._lease.announce(f"building the {name} baseline")
                call = self._build(name, case)
                self._check(name, call, case)
                self._lease.announce("timing baselines")
                self._calls[name] = call
            except Exception as error:
                if is_device_fault(error) or (is_out_of_memory(error) and "graph" not in name):
                    raise
                if os.strerror(errno.ENOSPC) in str(error):  # leaving a rival out for that would flatter every result
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
                if not is_out_of_memory(error):
                    self._broken |= {name, f"{name}_graph"}
                cause = str(error).strip().partition("\n")[0][:200]
                self.warnings.append(f"The `{name}` baseline is left out: {type(error).__name__}: {cause}")
        return self._calls.get(name)

    def reset(self, name: str, case: Case) -> None:
        restore(self._model_of(name), case.start_state)

    def _model_of(self, name: str) -> torch.nn.Module:
        return self._models["compile" if name.startswith("compile") else self.reference]

    def drop_graphs(self, keep: str = "") -> None:
        """A graph holds copies of the inputs and every intermediate."""
        self._calls = {name: call for name, call in self._calls.items() if "graph" not in name or name == keep}

    def _fresh_model(self) -> torch.nn.Module:
        return twin(self._oracle.model)

    def _build(self, name: str, case: Case) -> Call:
        if name == "compile":
            self._models[name] = self._fresh_model()
            model = self._oracle.as_allowed(self._models[name], case.inputs())
            return self._compile(model, case.inputs().copy())
        inner = self.get("compile" if name == "compile_graph" else "eager", case)
        if inner is None:
            raise RuntimeError("there is nothing to capture")
        changed = [index for kind, index in case.expected if kind == "input"]
        return _Replay(inner, self._model_of(name), case.inputs().copy(), changed)

    def _compile(self, model: torch.nn.Module, inputs: Inputs) -> Call:
        compiled = torch.compile(model, dynamic=False)
        args, kwargs = inputs.arguments()
        synchronize(self._oracle.loaded.device)
        torch.cuda.empty_cache()  # other tasks may use the memory while this compiles
        with _time_limit(_COMPILE_LIMIT_S), inductor_takes_turns(self._lease):
            compiled(*args, **kwargs)
        return compiled

    def _check(self, name: str, call: Call, case: Case) -> None:
        self.reset(name, case)
        args, kwargs = case.inputs().copy().arguments()
        for path, leaf in result_leaves(call(*args, **kwargs)):
            if (expected := case.expected.get(("output", path))) is not None and not expected.exact:
                error = Tally.of(expected, leaf).error
                if error > _BROKEN_FACTOR * expected.tolerance:
                    raise RuntimeError(f"its result is off by {error:.2g}")
                if error > expected.tolerance and name == "compile":
                    self.warnings.append(
                        f"torch.compile is less exact here ({error:.2g}) than candidates may be "
                        f"({expected.tolerance:.2g}), and still counts as a baseline. --precision evens that out."
                    )
                    return


class _Replay:
    """CUDA graph replay as a drop-in: it copies the inputs in and clones the outputs."""

    def __init__(self, call: Call, model: torch.nn.Module, static: Inputs, changed: list[int]) -> None:
        args, kwargs = static.arguments()
        self._static = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self._written = [any(leaf is static.tensors[index] for index in changed) for leaf in self._static]
        self._flat = not kwargs and len(args) == len(self._static) and all(isinstance(arg, Tensor) for arg in args)
        stream, caller = torch.cuda.Stream(), torch.cuda.current_stream()
        stream.wait_stream(caller)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            call(*args, **kwargs)
            # The graph goes on using these tensors, even when the module binds its attributes to new ones.
            self._state = carried_state(model)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            self._graph.capture_begin()
            try:
                self._result = call(*args, **kwargs)
            finally:
                self._graph.capture_end()
        caller.wait_stream(stream)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = args if self._flat else [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for static, tensor in zip(self._static, given, strict=True):
            if static.is_contiguous():
                static.copy_(tensor)
            else:
                span(static).copy_(span(tensor))
        self._graph.replay()
        for static, tensor, written in zip(self._static, given, self._written, strict=True):
            if written:
                tensor.copy_(static)
        result = self._result
        return result.clone() if isinstance(result, Tensor) else tree_map_only(Tensor, Tensor.clone, result)


@contextmanager
def inductor_takes_turns(lease: Lease) -> Iterator[None]:
    """Compile with no hold on the device, but let Inductor's autotuner have it alone: noise would weaken its choice."""
    from torch._dynamo.callback import callback_handler
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def alone(function: Call) -> Call:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if lease.held != "none":
                lease.change("exclusive")  # and it stays so: the next kernel's turn follows at once
            with lease.holding("exclusive"):
                return function(*args, **kwargs)

        return wrapped

    def started(_: Any) -> None:
        lease.change("none")

    def ended(_: Any) -> None:
        lease.change("shared")

    callback_handler.register_start_callback(started)
    callback_handler.register_end_callback(ended)
    try:
        with (
            mock.patch.object(CachingAutotuner, "benchmark_all_configs", alone(CachingAutotuner.benchmark_all_configs)),
            mock.patch.object(type(benchmarker), "benchmark_gpu", alone(type(benchmarker).benchmark_gpu)),
        ):
            yield
    finally:
        callback_handler.remove_start_callback(started)
        callback_handler.remove_end_callback(ended)
        lease.change("shared")


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise TimeoutError(f"it took more than {seconds} s to compile")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
