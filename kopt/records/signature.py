"""The arguments and results of a call, without their values."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

# A number, or a Python expression of named ranges, whole numbers and `+ - * // %`: "n", "2*n", "batch*(n+1)".
Size = int | str
SizeT = TypeVar("SizeT", bound=Size)

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def size_at(size: Size, sizes: Mapping[str, int]) -> int:
    """Raises `ValueError` for what is no expression of these names."""
    return size if isinstance(size, int) else _value(_parsed(size), sizes)


@functools.cache
def _parsed(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r} is no expression") from None


def _value(node: ast.expr, sizes: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, sizes)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return int(_OPERATORS[type(op)](_value(left, sizes), _value(right, sizes)))
    raise ValueError(f"`{ast.unparse(node)}` is not made of whole numbers, + - * // % and {', '.join(sizes)}")


@dataclass(frozen=True)
class TensorSpec(Generic[SizeT]):
    """One leaf of a call's arguments or result: a tensor's layout, or a plain value's `repr`.

    Sizes are expressions only in a `Workload`'s inputs, and in a graph, where they are PyTorch's symbolic integers.
    """

    path: str  # "args[0]", "kwargs['mask']", "output[1]"
    dtype: str | None = None  # "float32"; None for what is not a tensor
    shape: tuple[SizeT, ...] = ()
    stride: tuple[SizeT, ...] = ()
    value: str | None = None
    follows: str | None = None  # in place of `value`, the expression for a whole number that changes with the ranges

    def at(self: TensorSpec, sizes: Mapping[str, int]) -> TensorSpec:
        """With numbers in place of expressions."""
        return replace(
            self,
            shape=tuple(size_at(size, sizes) for size in self.shape),
            stride=tuple(size_at(step, sizes) for step in self.stride),
            value=self.value if self.follows is None else repr(size_at(self.follows, sizes)),
            follows=None,
        )

    @property
    def numel(self) -> int:
        return math.prod(map(int, self.shape))

    @property
    def is_contiguous(self) -> bool:
        shape = [int(size) for size in self.shape]
        axes = enumerate(zip(shape, self.stride, strict=False))
        return all(size <= 1 or step == math.prod(shape[axis + 1 :]) for axis, (size, step) in axes)
