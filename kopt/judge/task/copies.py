"""Copies of modules that stand on their own."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from kopt.judge.task.loading import is_out_of_memory

_Memo = dict[int, Any]
_UNCOPYABLE = (TypeError, RuntimeError, pickle.PicklingError)


def copy_module(model: nn.Module, memo: _Memo | None = None) -> nn.Module:
    """A deep copy in which lambdas and hooks use the copy's own parts.

    `copy.deepcopy` keeps functions as they are, so `self.f = lambda x: self.linear(x)` would call the original.
    Attributes that cannot be copied, such as a lock or an imported module, are shared.
    """
    memo = {} if memo is None else memo
    functions = _functions_that_use_parts(model)
    for function in functions:
        cells = tuple(CellType() for _ in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    attributes = [value for module in model.modules() for value in vars(module).values()]
    results = [item for item in _reachable(attributes) if isinstance(item, Tensor) and not item.is_leaf]
    memo |= {id(result): result.detach().clone() for result in results if id(result) not in memo}
    try:
        copied = copy.deepcopy(model, attempt := dict(memo))
        memo |= attempt
    except _UNCOPYABLE as error:
        if is_out_of_memory(error):
            raise
        memo |= {id(value): value for value in attributes if not _can_be_copied(value, model)}
        copied = copy.deepcopy(model, memo)
    for function in functions:
        _fill(memo[id(function)], function, memo)
    return copied


def _can_be_copied(value: Any, model: nn.Module) -> bool:
    parts = (*model.modules(), *model.parameters(), *model.buffers())
    try:
        copy.deepcopy(value, {id(part): part for part in parts})
    except _UNCOPYABLE as error:
        if is_out_of_memory(error):  # sharing it would let one copy change the other's tensor
            raise
        return False
    return True


def _functions_that_use_parts(model: nn.Module) -> list[FunctionType]:
    tables = [vars(module) for module in model.modules()]
    parts = {id(item) for item in _reachable(tables, into_functions=False) if isinstance(item, Tensor | list | dict)}

    def is_part(item: Any) -> bool:
        return id(item) in parts or _table_of(item) in parts

    functions = [item for item in _reachable(tables) if isinstance(item, FunctionType)]
    return [function for function in functions if any(map(is_part, _reachable(function)))]


def _table_of(value: Any) -> int | None:
    """Names a module, or a bound method's. A live module that was loaded is two objects with the same tables."""
    owner = value.__self__ if isinstance(value, MethodType) else value
    return id(owner._modules) if isinstance(owner, nn.Module) else None


def _captured(function: FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    return values


def _reachable(start: Any, *, into_functions: bool = True) -> Iterator[Any]:
    pending, seen = [start], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, FunctionType) and into_functions:
            pending += _captured(item)
        elif isinstance(item, partial):
            pending += [item.func, item.args, item.keywords]
        elif isinstance(item, list | tuple | dict):
            pending += item.values() if isinstance(item, dict) else item


def _fill(new: FunctionType, old: FunctionType, memo: _Memo) -> None:
    for target, source in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        with suppress(ValueError):
            target.cell_contents = _counterpart(source.cell_contents, memo)
    new.__defaults__ = _counterpart(old.__defaults__, memo)
    new.__kwdefaults__ = _counterpart(old.__kwdefaults__, memo)
    vars(new).update(vars(old))


def _counterpart(value: Any, memo: _Memo) -> Any:
    """Its copy if it is a part of the module. What the module does not own stays shared."""
    if id(value) in memo or _table_of(value) in memo:
        return copy.deepcopy(value, memo)
    if type(value) in (list, tuple, dict):
        items = list(value.values() if isinstance(value, dict) else value)
        memo[id(value)] = value  # in case it holds itself
        parts = [_counterpart(item, memo) for item in items]
        if any(part is not item for part, item in zip(parts, items, strict=True)):
            memo[id(value)] = dict(zip(value, parts, strict=True)) if isinstance(value, dict) else type(value)(parts)
        return memo[id(value)]
    return value
