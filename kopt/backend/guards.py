"""Adds to Dynamo's guards the few changes that it does not look for, and after which a graph would be wrong."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GlobalStateSource
from torch.nn.modules import module as modules

# Every guard delays every launch. A module's other tables of hooks only describe the entries of these.
_FORWARD_HOOKS = ("._forward_hooks", "._forward_pre_hooks")
_BACKWARD_HOOKS = ("._backward_hooks", "._backward_pre_hooks")


def guard_hooks_and_layers() -> None:
    """Call it in a backend."""
    context = torch._guards.TracingContext.get()
    guards = context.guards_context.dynamo_guards
    for guard in [each for each in guards if each.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]:
        if guard.name.endswith(_FORWARD_HOOKS + _BACKWARD_HOOKS * torch.is_grad_enabled()):
            guards.add(dataclasses.replace(guard, create_fn=GuardBuilder.SEQUENCE_LENGTH, _hash=None))

    traced = {id(code) for code in context.traced_code}
    kinds = {base for kind in vars(torch.nn).values() if isinstance(kind, type) for base in kind.__mro__}
    methods = [
        (kind, name, method)
        for kind in kinds
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and id(method.__code__) in traced and kind is not torch.nn.Module
    ]
    owners, names, known = zip(*methods, strict=True) if methods else ((), (), ())
    hooks = _global_hooks()

    def holds(_: Any) -> bool:
        return _global_hooks() == hooks and all(map(operator.is_, map(getattr, owners, names), known))

    def GLOBAL_HOOKS_AND_LAYERS(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, ["global hooks and torch.nn's methods"], None)

    guards.add(GlobalStateSource().make_guard(GLOBAL_HOOKS_AND_LAYERS))


def _global_hooks() -> tuple:
    return *modules._global_forward_pre_hooks, None, *modules._global_forward_hooks
