"""Emits the addresses of a tile's elements, and their loads."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import HALVES
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.graph.ir import value
from kopt.synth.graph.sizes import largest
from kopt.synth.graph.specs import TensorSpec

_NARROW_LIMIT = 2**31 - 2**24  # leaves room for the masked part of the last tile
_WIDENINGS = {
    **dict.fromkeys(HALVES, ".to(tl.float32)"),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16), ".to(tl.int32)"),
}


@dataclass(frozen=True)
class Tile:
    """How a kernel's indices run through a shape. Each counts through some of its dimensions, row by row.

    A matmul's result has `Tile(shape, {"row": range(rank - 1), "column": [-1]})`. An index that is past its last
    element is masked, by the variable that `mask` names.
    """

    shape: Sequence[int]
    indices: Mapping[str, Sequence[int]]
    unmasked: Collection[str] = ()  # those that the kernel keeps in range itself
    passed: Sequence[str] = ()  # those whose masks the kernel passes itself, after the indices
    steps: Sequence[int] = ()  # for each dimension, if the tile takes only every so many elements

    @property
    def parameters(self) -> list[str]:
        return [*self.indices, *(f"has_{index}" for index in self.passed)]

    def count(self, index: str) -> int:
        return math.prod(self.shape[dim] for dim in self.indices[index])

    def mask(self, indices: Iterable[str]) -> str:
        return " & ".join(f"has_{index}" for index in indices if index not in self.unmasked)

    def mask_lines(self) -> list[str]:
        own = (index for index in self.indices if index not in (*self.unmasked, *self.passed))
        return [f"has_{index} = {index} < {emit_size(self.count(index))}" for index in own]

    def offsets(self, strides: Sequence[int]) -> dict[str, str]:
        """What each index adds to an address, for those that add anything."""
        strides = [stride * step for stride, step in zip(strides, self.steps or [1] * len(strides), strict=True)]
        found = {
            index: flat_offset([self.shape[dim] for dim in dims], [strides[dim] for dim in dims], index)
            for index, dims in self.indices.items()
        }
        return {index: text for index, text in found.items() if text}

    def load(self, pointer: str, tensor: fx.Node, *, widened: bool = True) -> str:
        """The tensor broadcasts to the shape, and the result to the tile."""
        offsets = self.offsets(strides_over(tensor, self.shape))
        return load(pointer, offsets.values(), self.mask(offsets), value(tensor).dtype if widened else None)

    def store(self, pointer: str, strides: Sequence[int], variable: str) -> str:
        offsets = self.offsets(strides)
        # The pointers must have the tile's shape, even along an index that has only one element.
        spanned = [
            index for index in self.indices if index in offsets or self.indices[index] or index not in self.unmasked
        ]
        address = " + ".join([pointer, *(offsets.get(index, f"0 * {index}") for index in spanned)])
        mask = self.mask(self.indices)
        return f"tl.store({address}, {variable}{mask and f', mask={mask}'})"


def load(pointer: str, offsets: Iterable[str], mask: str, dtype: torch.dtype | None) -> str:
    """Zero where it is masked. With the tensor's `dtype`, the result has the type that formulas take."""
    address = " + ".join(filter(None, [pointer, *offsets]))
    return widen(f"tl.load({address}{mask and f', mask={mask}, other=0'})", dtype)


def widen(expression: str, dtype: torch.dtype | None) -> str:
    return expression + _WIDENINGS.get(dtype, "")


def strides_over(operand: fx.Node, shape: Sequence[int]) -> tuple[int, ...]:
    """An operand's strides once it is broadcast to `shape`: zero along every axis where it does not vary."""
    tensor = value(operand)
    own = (0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (0,) * (len(shape) - tensor.dim()) + tuple(own)


def offset(strides: Sequence[int], indices: Sequence[str]) -> str:
    """`row * 64 + column`; empty if every stride is zero."""
    pairs = zip(strides, indices, strict=True)
    return " + ".join(
        index if stride == 1 else f"{index} * {emit_size(stride)}" for stride, index in pairs if stride != 0
    )


def merged_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """The fewest pairs of a size and a stride that reach the same elements in the same order, as `offset_of` takes."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if merged and size > 1 and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged) or ((1, 0),)


def flat_offset(shape: Sequence[int], strides: Sequence[int], index: str) -> str:
    """The offset of element number `index`, counted row by row; empty if it is always zero."""
    sizes, steps = zip(*merged_axes(shape, strides), strict=True)
    return offset(steps, digits(index, sizes))


def digits(index: str, sizes: Sequence[int]) -> list[str]:
    """The coordinates of element number `index` in a box of these sizes."""
    coordinates = []
    for axis, size in enumerate(sizes):
        inner = math.prod(sizes[axis + 1 :])
        quotient = index if inner == 1 else f"{index} // {emit_size(inner)}"
        coordinates.append(quotient if math.prod(sizes[:axis]) == 1 else f"{quotient} % {emit_size(size)}")
    return coordinates


def index_type(layouts: Iterable[TensorSpec], *counts: int) -> torch.dtype:
    """The narrowest that can address tensors of these layouts, and arrays of `counts` elements."""
    spans = [
        1 + sum((largest(size) - 1) * largest(stride) for size, stride in zip(each.shape, each.stride, strict=True))
        for each in layouts
    ]
    return torch.int64 if max([*spans, *map(largest, counts)]) > _NARROW_LIMIT else torch.int32
