"""Sees any convolution, with any pool after it, as matmuls over a grid of cells.

Along each axis the outputs are cut into cells of `span`: a pool's window, or the phases of a transposed convolution.
Every cell reads the same pattern of inputs, so cells are the rows of a matmul. Neighbours within a cell may be merged
into its columns, where they share their reads; what is not merged takes one more pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.graph.ir import value
from kopt.synth.kernels.conv.matching import Convolution

_PASS_COST = 48  # starting a pass, in steps along the summed axis
_READ_COST = 96  # fetching a row, in columns


@dataclass(frozen=True)
class Axis:
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    transposed: bool
    span: int = 1
    merged: int = 1
    shift: int = 0  # how far the first cell starts before the first output
    pooled: bool = False

    @property
    def cells(self) -> int:
        return self.outputs // self.span if self.pooled else ceil_div(self.outputs + self.shift, self.span)

    @property
    def passes(self) -> int:
        return self.span // self.merged

    @property
    def kinds(self) -> int:
        """Passes that lie this far apart use the same weights."""
        return self.stride // math.gcd(self.stride, self.merged) if self.transposed else 1

    def distance(self, outputs: int) -> int:
        """In inputs."""
        return outputs // self.stride if self.transposed else outputs * self.stride

    def taps(self, member: int) -> dict[int, int]:
        """For one output of the first cell: the kernel's index at each input that it reads."""
        output = member - self.shift
        if not self.transposed:
            return {output * self.stride - self.padding + k * self.dilation: k for k in range(self.kernel)}
        reaches = {output + self.padding - k * self.dilation: k for k in range(self.kernel)}
        return {reach // self.stride: k for reach, k in reaches.items() if reach % self.stride == 0}

    @cached_property
    def _reads(self) -> list[list[int]]:
        members = (range(kind * self.merged, (kind + 1) * self.merged) for kind in range(self.kinds))
        return [sorted({at for member in each for at in self.taps(member)}) for each in members]

    @cached_property
    def step(self) -> int:
        return math.gcd(*(at - reads[0] for reads in self._reads for at in reads)) or 1

    @property
    def firsts(self) -> list[int]:
        """The first input of each kind of pass."""
        return [reads[0] if reads else 0 for reads in self._reads]

    @property
    def counts(self) -> list[int]:
        """How many inputs, `step` apart, each kind of pass reads. One that needs none reads one, with zero weights."""
        return [(reads[-1] - reads[0]) // self.step + 1 if reads else 1 for reads in self._reads]

    @property
    def extent(self) -> range:
        """The inputs that any pass of any cell may read, padding included."""
        repeats = self.distance(self.span * self.cells - self.kinds * self.merged)
        return range(min(self.firsts), max(self.firsts) + repeats + (max(self.counts) - 1) * self.step + 1)

    def kernel_indices(self, kind: int, count: int) -> list[list[int]]:
        """For each merged output and each input, the index in the kernel; one past its end stands for zero."""
        inputs = [self.firsts[kind] + tap * self.step for tap in range(count)]
        members = range(kind * self.merged, (kind + 1) * self.merged)
        return [[self.taps(member).get(at, self.kernel) for at in inputs] for member in members]


@dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]
    inputs: int  # channels
    outputs: int

    @property
    def channels(self) -> int:
        """The input's channels once they are padded for vector reads."""
        return 4 if self.inputs <= 4 else ceil_div(self.inputs, 8) * 8

    @property
    def cells(self) -> int:
        return math.prod(axis.cells for axis in self.axes)

    @property
    def passes(self) -> int:
        return math.prod(axis.passes for axis in self.axes)

    @property
    def merged(self) -> int:
        return math.prod(axis.merged for axis in self.axes)

    @property
    def counts(self) -> list[list[int]]:
        """Each axis's. The last axis always reads its most, so that the kernel divides by a constant."""
        *others, last = self.axes
        return [*(axis.counts for axis in others), [max(last.counts)] * last.kinds]

    @property
    def depths(self) -> list[int]:
        """The length of the summed axis for each kind of pass."""
        return [math.prod(box) * self.channels for box in itertools.product(*self.counts)]

    @property
    def cost(self) -> float:
        depth = sum(ceil_div(each, 16) * 16 + _PASS_COST for each in self.depths) / len(self.depths)
        return self.cells * self.passes * depth * (self.merged * power_of_two(self.outputs, 8) + _READ_COST)


def plain_axes(convolution: Convolution) -> list[Axis]:
    """With the smallest cells that there can be."""
    sizes = value(convolution.node).shape[2:]
    settings = zip(
        sizes, convolution.kernel, convolution.stride, convolution.padding, convolution.dilation, strict=True
    )
    axes = [Axis(*each, convolution.transposed) for each in settings]
    return [replace(axis, span=axis.stride) if axis.transposed else axis for axis in axes]


def geometry_of(convolution: Convolution, window: tuple[int, ...] | None, needs_all_channels: bool) -> Geometry:
    """The cheapest one. A window must hold whole phases."""
    inputs, outputs = value(convolution.input).shape[1], value(convolution.node).shape[1]
    most_merged = max(1, 128 // power_of_two(outputs, 16))
    axes = plain_axes(convolution)
    if window is None:
        can_interleave = not needs_all_channels or outputs <= 128
        options = [[axis] for axis in axes[:-1]] + [list(_unpooled(axes[-1], most_merged, can_interleave))]
    else:
        options = [list(_pooled(axis, width)) for axis, width in zip(axes, window, strict=True)]
    geometries = (Geometry(each, inputs, outputs) for each in itertools.product(*options))
    return min((each for each in geometries if window is None or each.merged <= most_merged), key=lambda g: g.cost)


def _unpooled(axis: Axis, most_merged: int, can_interleave: bool) -> Iterator[Axis]:
    if axis.span == 1:
        yield from (replace(axis, span=each, merged=each) for each in (1, 2, 4) if each <= max(1, most_merged // 2))
    elif can_interleave and (axis.span == 2 or axis.span == 4 <= most_merged):
        # Phases that are computed apart would each write every other element.
        yield from (replace(axis, merged=axis.span, shift=shift) for shift in range(axis.span))
    else:
        yield axis


def _pooled(axis: Axis, width: int) -> Iterator[Axis]:
    return (replace(axis, span=width, merged=each, pooled=True) for each in (1, 2, 4, 8) if width % each == 0)
