"""Emits a convolution's tail as two device functions, on a tile `y` of channels by places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import fx

from kopt.synth.codegen.addresses import digits, flat_offset, load, offset, strides_over
from kopt.synth.codegen.opcodes import X, literal
from kopt.synth.codegen.pointwise import Chain
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.graph.ir import value
from kopt.synth.kernels.conv.geometry import Geometry
from kopt.synth.kernels.conv.tail import CHANNEL, Step, Tail

NEUTRAL = {"max": -math.inf, "min": math.inf, "sum": 0.0, "mean": 0.0}
_PARAMETERS = ("y", "n", "tile", "turn", "c", "BLOCK_M: tl.constexpr")


@dataclass(frozen=True)
class Epilogue:
    use: Use
    geometry: Geometry
    tail: Tail
    batch: int
    per_sample: bool  # whether a tile stays within one sample, so that `n` is a scalar

    @property
    def rows(self) -> int:
        return self.geometry.cells * (1 if self.per_sample else self.batch)

    @property
    def keeps_channels(self) -> bool:
        return not any(_collapses(step) for step in self.tail.early + self.tail.late)

    @property
    def pools_channels(self) -> bool:
        """Whether the channels are gone before the pool."""
        return any(map(_collapses, self.tail.early))

    def early(self, bias: fx.Node | None, scales: Sequence[fx.Node]) -> Name:
        """From the sums to the value of one pass. `scales` are those of the image and the filters, if they have any."""
        merged, pool = self.geometry.merged, self.tail.pool
        lines = [f"has_c = c < {self.geometry.outputs}", *(self._samples(merged) if pool else self._places(merged))]
        if scales:
            image, filters = map(self.use.operand, scales, ("image_scales", "filter_scales"))
            lines.append(f"y *= tl.load({image} + n) * tl.load({filters} + c, mask=has_c, other=0.0)")
        if bias is not None:
            channel = offset(value(bias).stride(), "c")
            lines.append(
                f"y += {load(self.use.operand(bias, 'bias'), [channel], channel and 'has_c', value(bias).dtype)}"
            )
        lines += self._steps(self.tail.early)
        if pool and merged > 1:
            lines.append(f"y = {_reduce(pool.kind, f'tl.reshape(y, (y.shape[0], BLOCK_M, {merged}))', 2)}")
        return self.use.function("early", _PARAMETERS, [*lines, "return y"])

    def late(self, strides: Sequence[int] | None) -> Name:
        """From the combined passes to the result, which is stored if it has `strides`."""
        pool = self.tail.pool
        lines = [f"has_c = c < {self.geometry.outputs}", *self._places(1 if pool else self.geometry.merged)]
        if pool and pool.kind == "mean":
            lines.append(f"y = {(X * (1 / math.prod(pool.window))).emit('y')}")
        lines += self._steps(self.tail.late)
        if strides is not None:
            sample, channel, place = self._address(strides, self.tail.axes)
            channel = (channel or "c * 0") if self.keeps_channels else ""
            target = " + ".join(filter(None, [sample, channel, place or "place * 0"]))
            lines.append(f"tl.store(out + ({target}), y, mask={'has_c & ' * self.keeps_channels}has_place)")
        return self.use.function("late", ["out", *_PARAMETERS], [*lines, "return y, has_place"])

    @property
    def _sizes(self) -> list[int]:
        """Of the box that `place` counts through."""
        axes = self.geometry.axes
        return [axis.cells * (1 if axis.pooled else axis.merged) for axis in axes]

    @property
    def _is_flat(self) -> bool:
        """Whether places are the result's own elements, in order."""
        pairs = zip(self.geometry.axes, self._sizes, strict=True)
        return all(
            axis.pooled or (size == axis.outputs and axis.passes == 1 and not axis.shift) for axis, size in pairs
        )

    def _samples(self, merged: int) -> list[str]:
        if self.per_sample:
            return []
        row = f"tile * BLOCK_M + tl.arange(0, BLOCK_M * {merged})[None, :] // {merged}"
        return [f"n = tl.minimum(({row}) // {self.geometry.cells}, {emit_size(self.batch - 1)})"]

    def _places(self, merged: int) -> list[str]:
        width = "BLOCK_M" if merged == 1 else f"(BLOCK_M * {merged})"
        lines = [
            f"place = tile * {width} + tl.arange(0, {width})[None, :]",
            f"has_place = place < {emit_size(self.rows * merged)}",
        ]
        if not self.per_sample:
            count = math.prod(self._sizes)
            lines += [f"n = tl.minimum(place // {count}, {emit_size(self.batch - 1)})", f"place = place % {count}"]
        if self._is_flat:
            return lines
        axes = self.geometry.axes
        turns = digits("turn", [axis.passes for axis in axes])
        for number, (axis, digit) in enumerate(zip(axes, digits("place", self._sizes), strict=True)):
            spread = f" * {axis.span} + {turns[number]}" if axis.passes > 1 else ""
            lines.append(f"at_{number} = {digit}{spread}" + (f" - {axis.shift}" if axis.shift else ""))
            if axis.shift:
                lines.append(f"has_place &= at_{number} >= 0")
            if axis.cells * axis.span - axis.shift > axis.outputs:
                lines.append(f"has_place &= at_{number} < {axis.outputs}")
        return lines

    def _address(self, strides: Sequence[int], axes: tuple[int, ...]) -> list[str]:
        by_axis = dict(zip(axes, strides, strict=True))
        spatial = [by_axis.get(CHANNEL + 1 + number, 0) for number in range(len(self.geometry.axes))]
        if self._is_flat:
            place = flat_offset(self._sizes, spatial, "place")
        else:
            place = offset(spatial, [f"at_{number}" for number in range(len(spatial))])
        return [offset([by_axis[0]], "n"), offset([by_axis.get(CHANNEL, 0)], "c"), place]

    def _read(self, step: Step, shape: Sequence[int], operand: fx.Node) -> str:
        sample, channel, place = self._address(strides_over(operand, shape), step.axes)
        mask = " & ".join(filter(None, [channel and "has_c", place and "has_place"]))
        return load(self.use.operand(operand), [sample, channel, place], mask, value(operand).dtype)

    def _steps(self, steps: Sequence[Step]) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step.action, Chain):
                lines += step.action.lines("y", partial(self._read, step, value(step.action.source).shape))
            else:
                lines += self._across_channels(step.action)
        return lines

    def _across_channels(self, kind: str) -> list[str]:
        count = self.geometry.outputs
        is_full = count >= 16 and count & (count - 1) == 0
        lines = [] if is_full else [f"y = tl.where(has_c, y, {literal(NEUTRAL.get(kind, -math.inf))})"]
        if kind not in NEUTRAL:
            return [*lines, f'y = across_channels(y, "{kind}")']
        share = f" * {literal(1 / count)}" if kind == "mean" else ""
        return [*lines, f"y = {_reduce(kind, 'y', 0)}[None, :]{share}"]


def _collapses(step: Step) -> bool:
    return isinstance(step.action, str) and "softmax" not in step.action


def _reduce(kind: str, tile: str, axis: int) -> str:
    combiner = {"max": "maximum", "min": "minimum"}.get(kind)
    return f"tl.reduce({tile}, {axis}, {combiner})" if combiner else f"tl.sum({tile}, axis={axis})"
