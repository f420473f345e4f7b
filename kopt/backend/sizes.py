"""Sizes as Python text, and the functions that evaluate such text on every call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from kopt.backend.calls import expression_of
from kopt.records import Size

_PRINTER = PythonPrinter()


def text_of(size: Any) -> str:
    if isinstance(size, sympy.Basic) and size.is_number:
        size = int(size) if size.is_integer else float(size)
    return _PRINTER.doprint(size) if isinstance(size, sympy.Basic) else repr(size)


def as_size(size: Any) -> Size:
    text = text_of(size)
    return int(text) if text.isdigit() else text


def function_of(names: Iterable[Any], expression: str) -> Callable[..., Any]:
    """It takes ints or SymInts. The text is kopt's own, like the kernels that it is saved with."""
    scope = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    function: Callable[..., Any] = eval(f"lambda {', '.join(map(str, names))}: {expression}", scope)
    return function


def tuple_text(items: Iterable[Any]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def dense_strides(tensor: torch.Tensor, shape: Sequence[Any], *, keeps_repeats: bool = False) -> list[Any]:
    """Strides for `shape` that order the axes as the tensor does, with no gaps."""
    seen = [step.node.hint if isinstance(step, torch.SymInt) else step for step in tensor.stride()]
    sizes = [expression_of(size) for size in tensor.shape]
    wide = [axis for axis, size in enumerate(sizes) if size != 1 and seen[axis]]
    order = sorted(wide, key=lambda axis: (-seen[axis], axis))
    for axis in sorted({*range(len(sizes))} - {*wide}):  # their strides say nothing, so they go where they would stand
        order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        if not keeps_repeats or seen[axis] or sizes[axis] == 1:
            strides[axis], step = step, step * shape[axis]
    return strides
