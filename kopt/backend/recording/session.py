"""Runs the user's own calls: to see which modules they reach, under a backend, and with the model put back after."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kopt.backend.hooks import Hook, hooks_in
from kopt.backend.recording.training import gradients_set_aside, updates_undone
from kopt.backend.tracer import Tracer
from kopt.export.runtime.flatten import map_tensors
from kopt.judge.task.values import synchronize

_TABLES = [name for name, table in vars(nn.Module()).items() if isinstance(table, dict)]
_LARGE_SHARE = 0.125  # of a GPU's memory
_MOST_RECURRENT_CALLS = 64  # distinct shapes that are kept of one layer


def _tables_of(model: nn.Module) -> list[dict]:
    own = [vars(module) for module in model.modules()]
    return [*own, *(table[name] for table in own for name in _TABLES if name in table)]


@contextlib.contextmanager
def left_as_it_was(model: nn.Module, trains: bool = False) -> Iterator[None]:
    """Puts back its attributes, buffers, hooks and modes, and the random generators, so that every run starts alike."""
    tables = _tables_of(model)
    saved = [dict(table) for table in tables]
    buffers = [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in model.buffers() if not buffer.is_meta]
    devices = {each.device.index for each in (*model.parameters(), *model.buffers()) if each.is_cuda}
    try:
        with (
            torch.random.fork_rng(sorted(devices)),
            gradients_set_aside(model),
            updates_undone(model) if trains else contextlib.nullcontext(),
        ):
            yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
        for buffer, values in buffers:
            if buffer.shape == values.shape and not torch.equal(buffer.cpu(), values):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(values)


@contextlib.contextmanager
def making_room(model: nn.Module) -> Iterator[None]:
    """Workers need the GPU for copies of their own, so meanwhile a large model's weights wait on the host."""
    on_gpu = [each.untyped_storage() for each in model.parameters() if each.is_cuda and type(each) is nn.Parameter]
    storages = list({each.data_ptr(): each for each in on_gpu if each.resizable()}.values())
    capacity = torch.cuda.get_device_properties(storages[0].device).total_memory if storages else 0
    is_large = sum(each.nbytes() for each in storages) > _LARGE_SHARE * capacity
    with emptied(storages if is_large else ()):
        torch.cuda.empty_cache()
        yield


@contextlib.contextmanager
def emptied(storages: Iterable[torch.UntypedStorage]) -> Iterator[None]:
    """Their tensors stay the same objects, and go on sharing memory as they did."""
    with contextlib.ExitStack() as refills:
        for storage in storages:
            values = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            refills.callback(lambda own, kept: own.resize_(kept.nbytes()).copy_(kept), storage, values)
            storage.resize_(0)
        yield


@contextlib.contextmanager
def without_kernels(model: nn.Module) -> Iterator[None]:
    """For a model that has had kernels applied."""
    hooks = hooks_in(model)
    for hook in hooks:
        hook.remove()
    try:
        yield
    finally:
        for hook in hooks:
            hook.install()


@dataclass
class Survey:
    """What one plain run shows."""

    result: Any = None
    entries: set[str] = field(default_factory=set)  # the modules that are called from outside any other, by path
    recurrent: dict[str, list[tuple[tuple, dict[str, Any]]]] = field(default_factory=dict)  # Dynamo skips these
    recurrent_times: dict[str, tuple[int, float]] = field(default_factory=dict)  # their calls and seconds
    saves_for_backward: bool = False
    runs_backward: bool = False
    sets_up: bool = False  # the first calls build a table or install hooks, so later ones may differ


def survey(model: nn.Module, run: Callable[[Any], Any]) -> Survey:
    found, depths = Survey(), threading.local()
    shapes: set[str] = set()

    def watched(path: str, module: nn.Module) -> Callable:
        inner = module.forward

        @functools.wraps(inner, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            depth = getattr(depths, "depth", 0)
            if isinstance(module, nn.RNNBase):
                return timed(*args, **kwargs)
            if not depth:
                found.entries.add(path)
            depths.depth = depth + 1
            try:
                return inner(*args, **kwargs)
            finally:
                depths.depth = depth

        def timed(*args: Any, **kwargs: Any) -> Any:
            outline = repr((path, map_tensors(lambda tensor: list(tensor.shape), (args, kwargs))))
            calls, device = found.recurrent.setdefault(path, []), next(module.parameters()).device
            if outline not in shapes and len(calls) < _MOST_RECURRENT_CALLS:
                shapes.add(outline)
                calls.append(map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs)))
            synchronize(device)
            started = time.perf_counter()
            result = inner(*args, **kwargs)
            synchronize(device)
            count, seconds = found.recurrent_times.get(path, (0, 0.0))
            found.recurrent_times[path] = count + 1, seconds + time.perf_counter() - started
            return result

        return call

    def outline() -> list[int]:
        hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()]
        return [*hooks, *(sum(map(torch.is_tensor, table.values())) for table in _tables_of(model))]

    def save(tensor: torch.Tensor) -> torch.Tensor:
        found.saves_for_backward = True
        return tensor.detach()

    def restore(tensor: torch.Tensor) -> torch.Tensor:
        if not found.runs_backward:  # the weights are about to be trained
            found.runs_backward = True
            exits.enter_context(updates_undone(model))
        return tensor

    with (
        left_as_it_was(model),
        contextlib.ExitStack() as exits,
        torch.compiler.set_stance("force_eager"),
        torch.autograd.graph.saved_tensors_hooks(save, restore),
    ):
        for path, module in model.named_modules():  # hooks would take some of torch's layers off their usual path
            vars(module)["forward"] = watched(path, module)
        before = outline()
        found.result = run(model)
        found.sets_up = outline() != before
    return found


class _Traced:
    """A handler of hooks that sends every call through one tracer."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._inside = tracer, threading.local()
        self.calls = 0

    def call(self, hook: Hook, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        was_inside, self._inside.now = getattr(self._inside, "now", False), True
        try:
            return self._tracer(hook.earlier, hook.module, args, kwargs)
        finally:
            self._inside.now = was_inside

    def begin_traced_call(self, hook: Hook) -> bool:
        return self._tracer.as_users_do or getattr(self._inside, "now", False)

    def end_traced_call(self, hook: Hook) -> None:
        pass

    def release(self) -> None:
        pass

    def close(self) -> None:
        self._tracer.close()


@contextlib.contextmanager
def traced(model: nn.Module, entries: Iterable[str], backend: Any, *, as_users_do: bool = False) -> Iterator[_Traced]:
    """Calls of these submodules go through the backend."""
    with contextlib.closing(Tracer(backend, as_users_do=as_users_do)) as tracer, through(model, entries, tracer) as own:
        yield own


@contextlib.contextmanager
def through(model: nn.Module, entries: Iterable[str], tracer: Tracer) -> Iterator[_Traced]:
    """Likewise, with a tracer that keeps its graphs."""
    handler = _Traced(tracer)
    hooks = [Hook(model.get_submodule(path), path, handler) for path in entries]
    try:
        yield handler
    finally:
        for hook in hooks:
            hook.remove()
