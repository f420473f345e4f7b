"""A task's file, loaded: its reference, its inputs and its candidates, as modules whatever the task's kind."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kopt.errors import InputError
from kopt.export.runtime.training_guard import _dropout_rates
from kopt.judge.task import dropout, loading
from kopt.judge.task.examples import Examples, as_arguments
from kopt.judge.task.loading import Rejection
from kopt.judge.task.placement import build_on
from kopt.judge.task.values import Arguments, Inputs, require_dense
from kopt.records import Reason, Sizes, Task, Workload

# Both sides are built from one seed, so that tensors outside the state_dict can agree.
_CONSTRUCTOR_SEED = 42


class Entry(nn.Module):
    """An operator's function, in the shape of a module without weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class LoadedTask:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task = task
        self.device = device
        self.has_dropout_modules = False
        self.dropout_rates: dict[str, float] = {}
        loading.open_neighbours(task)
        dropout.FunctionalDropout.turn_off()
        with self.blamed("cannot be imported"), torch.enable_grad():  # as in plain Python
            self.module: ModuleType = build_on(
                device, _CONSTRUCTOR_SEED, lambda: loading.import_source(task.source, loading.TASK_MODULE, task.path)
            )
        self.examples = Examples(task, self.module, device, self.blamed)

    def blamed(self, what: str) -> AbstractContextManager[None]:
        return loading.blamed(self.task, self.device, what)

    def reference(self, *, without_values: bool = False, with_dropout: bool = False) -> nn.Module:
        """A new instance on the device, or else on the meta device, in its mode, with dropout off."""
        if self.task.kind == "operator":
            return Entry(self._attribute(str(self.task.entry)))
        with self.blamed("cannot build its Model"):
            model = self._construct(self._attribute("Model"), without_values)
            if not without_values:
                self.with_weights(model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise InputError(f"{self.task.path}: `{name}` has no size yet; replace the lazy layer with a plain one")
            require_dense(tensor, f"{self.task.path}: `{name}`")
        self.dropout_rates = _dropout_rates(model)
        if not with_dropout:
            self.has_dropout_modules = dropout.turn_off_modules(model)
        return model

    def with_weights(self, model: nn.Module, like: nn.Module | None = None) -> nn.Module:
        """A task that brings its weights may leave them unset in its constructor. `like` shares those that it has."""
        if hasattr(self.module, "get_weights"):
            model.load_state_dict(
                self.module.get_weights() if like is None else like.state_dict(), assign=like is not None
            )
        return model

    def candidate(self, source: str, *, with_dropout: bool = False) -> Callable[[], nn.Module]:
        """Import a candidate, and return what builds it."""
        module = loading.import_source(source, loading.CANDIDATE_MODULE)
        name = str(self.task.entry) if self.task.kind == "operator" else "ModelNew"
        found = getattr(module, name, None)
        if not callable(found):
            raise Rejection(Reason.INTERFACE, f"The file must define `{name}`, and does not.")
        if self.task.kind == "operator":
            _check_signature(name, found, self._attribute(name))
            return lambda: Entry(found)

        def build() -> nn.Module:
            model = self._construct(found)
            if not with_dropout:
                dropout.turn_off_modules(model)
            return model

        return build

    @property
    def workload(self) -> Workload:
        return self.examples.workload

    def inputs(self, seed: int, sizes: Sizes | None = None) -> Arguments:
        """At any sizes in the ranges; by default, at the main point."""
        return self.draw(seed, sizes).arguments()

    def draw(self, seed: int, sizes: Sizes | None = None) -> Inputs:
        return self.examples.draw(seed, sizes)

    def fake_inputs(self, fake_mode: Any, sizes: Sizes | None = None) -> Arguments:
        inputs = self.examples.without_values(sizes)
        with fake_mode:
            fakes = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=self.device) for t in inputs.tensors
            ]
        return inputs.holding(fakes).arguments()

    def _construct(self, kind: Callable[..., Any], without_values: bool = False) -> nn.Module:
        def construct() -> Any:
            args, kwargs = as_arguments(getattr(self.module, "get_init_inputs", list)(), {})
            return kind(*args, **kwargs)

        model = build_on(torch.device("meta") if without_values else self.device, _CONSTRUCTOR_SEED, construct)
        if not isinstance(model, nn.Module):
            raise TypeError(f"{type(model).__name__} must be a subclass of torch.nn.Module")
        if self.task.mode is not None:
            model.train(self.task.mode == "train")
        places = {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} - {self.device.type}
        if places - {"meta"} if without_values else places:
            model.to(self.device)
        return model

    def _attribute(self, name: str) -> Any:
        if not callable(found := getattr(self.module, name, None)):
            raise InputError(f"{self.task.path} does not define `{name}`")
        return found


def load(task: Task, device: torch.device) -> LoadedTask:
    return LoadedTask(task, device)


def _check_signature(name: str, candidate: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Further parameters are allowed where they have defaults: every old call still works."""
    wanted = list(inspect.signature(original).parameters.values())
    found = list(inspect.signature(candidate).parameters.values())
    kept = len(found) >= len(wanted) and all(
        (old.name, old.kind) == (new.name, new.kind) and (old.default is old.empty or new.default is not new.empty)
        for old, new in zip(wanted, found, strict=False)
    )
    if not kept or any(extra.default is extra.empty for extra in found[len(wanted) :]):
        raise Rejection(Reason.INTERFACE, f"`{name}` must keep the signature {name}{inspect.signature(original)}.")
