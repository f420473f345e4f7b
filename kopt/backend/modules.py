"""Applies the winner of a task that was the user's module itself. No graph stands for it, so it keeps its own guard."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kopt.backend.flat_model import module_from
from kopt.backend.hooks import Hook, hook_of
from kopt.backend.tally import Tally
from kopt.backend.variants import Guarded, Variants
from kopt.errors import InputError
from kopt.judge.task.copies import copy_module
from kopt.records import Bundle
from kopt.records.bundle import ORIGINAL

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Text, so that the guard follows it as the user's code, and workers get it by value.
_FUNCTION = """\
import torch


class Function(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)
"""


@functools.cache
def _function_class() -> type:
    return module_from(_FUNCTION).Function  # type: ignore[no-any-return]


def as_module(function: Callable) -> torch.nn.Module:
    module = _function_class()().eval()
    module.function = function
    return module


def skeleton_of(module: torch.nn.Module) -> torch.nn.Module:
    """A copy on the same tensors, without the outermost hooks, which run around the fast path."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    memo[id(hook_of(module))] = None
    memo |= {id(table): type(table)() for table in (vars(module)[name] for name in HOOK_TABLES)}
    return copy_module(module, memo)


class GuardedModule:
    """A folder may hold the results of several searches. The fastest that covers a call serves it."""

    def __init__(self, hook: Hook, bundles: Sequence[Bundle], tally: Tally, frozen: bool) -> None:
        self.kind, self._hook, self._tally = type(hook.module), hook, tally
        ranked = sorted(bundles, key=lambda each: -each.audit.speedup["strongest"] if each.audit else 0)
        guards = [_guarded(hook.module, bundle, tally, frozen) for bundle in ranked]
        if len(guards) > 1:  # some may be of other modules, or of this one before an edit
            guards = [each for each in guards if each.refusal()[:1] != ("settings",)] or guards
        for earlier, later in itertools.pairwise(guards):
            earlier.falls_back_on(later)
        self._guards, self.refusal = guards, guards[0].refusal

    def release(self) -> None:
        for each in self._guards:
            each.release()

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._hook.earlier is None:
            return self._guards[0](args, kwargs)
        self._tally.miss("settings", "its forward is not its class's own; undo that")
        return self._hook.original(args, kwargs)


def _guarded(module: torch.nn.Module, bundle: Bundle, tally: Tally, frozen: bool) -> Guarded:
    variants = Variants(bundle, _as_task(module, bundle))
    view = object.__new__(variants.original.Model)
    if variants.construct:
        if bundle.binding.subject == "file":
            raise InputError(f"The winner of {bundle.name} is built from get_init_inputs(); use best_operator.py.")
        variants.construct(built := object.__new__(variants.original.Model))
        variants.original.Model._kopt_built = built._kopt_built
    object.__setattr__(view, "__dict__", vars(module))
    return variants.guard(view, tally, frozen)


def _as_task(module: torch.nn.Module, bundle: Bundle) -> types.ModuleType:
    """What the winner imports from its task."""
    task, kind = types.ModuleType(ORIGINAL), type(module)
    if bundle.binding.subject == "file":
        vars(task).update(vars(sys.modules.get(kind.__module__, task)), Model=kind)
        return task

    def __init__(self: Any) -> None:
        copy = copy_module(skeleton_of(module))
        vars(self).update(vars(copy))
        copy.__dict__ = vars(self)  # its lambdas and bound methods still refer to it

    members = {"__init__": __init__, "__module__": ORIGINAL}
    vars(task).update(Model=types.new_class("Model", (kind,), exec_body=lambda scope: scope.update(members)))
    return task
