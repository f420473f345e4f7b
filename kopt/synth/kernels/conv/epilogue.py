"""Spells a convolution's tail in Triton, on a tile `y` of channels by places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import fx

from kopt.synth.codegen.addresses import digits, flat_offset, offset, strides_over
from kopt.synth.codegen.opcodes import literal
from kopt.synth.codegen.pointwise import Chain
from kopt.synth.codegen.templates import load
from kopt.synth.graph.ir import value
from kopt.synth.kernels.conv.geometry import Geometry
from kopt.synth.kernels.conv.tail import CHANNEL, Step, Tail

_NEUTRAL = {"max": 'float("-inf")', "min": 'float("inf")', "sum": "0.0", "mean": "0.0"}


@dataclass(frozen=True)
class Epilogue:
    geometry: Geometry
    tail: Tail
    batch: int
    per_sample: bool  # whether a tile stays within one sample, so that `n` is a scalar
    pointers: dict[fx.Node, str]

    @property
    def rows(self) -> int:
        return self.geometry.cells * (1 if self.per_sample else self.batch)

    @property
    def keeps_channels(self) -> bool:
        return not any(_collapses(step) for step in self.tail.early + self.tail.late)

    def early(self, bias: fx.Node | None, is_scaled: bool) -> list[str]:
        """From the product to the value of one pass."""
        lines = self._places(self.geometry.merged) if self.tail.pool is None else self._samples(self.geometry.merged)
        if is_scaled:
            lines.append("y *= tl.load(image_scales + n) * tl.load(filter_scales + c, mask=in_channels, other=0.0)")
        if bias is not None:
            lines.append(f"y += {load(self.pointers[bias], [offset(value(bias).stride(), 'c')], self._masks, bias)}")
        lines += self._steps(self.tail.early)
        if self.tail.pool and self.geometry.merged > 1:
            members = f"tl.reshape(y, ({self._height}, BLOCK_M, {self.geometry.merged}))"
            lines.append(f"y = {_reduce(self.tail.pool.kind, members, 2)}")
        return lines

    def pool(self) -> dict[str, str] | None:
        """How passes are combined."""
        if self.tail.pool is None:
            return None
        kind = self.tail.pool.kind
        combine = f"{kind}imum(pooled, y)" if kind in ("max", "min") else "pooled + y"
        return {"height": self._height, "start": _NEUTRAL[kind], "combine": combine}

    def late(self) -> list[str]:
        """From the combined passes to the result."""
        lines = []
        if self.tail.pool:
            lines += self._places(1)
            if self.tail.pool.kind == "mean":
                lines.append(f"y *= {literal(1 / math.prod(self.tail.pool.window))}")
            lines += self._steps(self.tail.late)
        return lines

    def target(self, strides: Sequence[int]) -> str:
        sample, channel, place = self._address(strides, self.tail.axes)
        channel = (channel or "c * 0") if self.keeps_channels else ""
        return " + ".join(filter(None, [sample, channel, place or "place * 0"]))

    @property
    def _height(self) -> str:
        return "1" if any(map(_collapses, self.tail.early)) else "BLOCK_C"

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

    @property
    def _masks(self) -> dict[str, str]:
        places = ["place", *(f"at_{axis}" for axis in range(len(self.geometry.axes)))]
        return {"c": "in_channels", **dict.fromkeys(places, "in_places")}

    def _samples(self, merged: int) -> list[str]:
        if self.per_sample:
            return []
        row = f"tile * BLOCK_M + tl.arange(0, BLOCK_M * {merged})[None, :] // {merged}"
        return [f"n = tl.minimum(({row}) // {self.geometry.cells}, {self.batch - 1})"]

    def _places(self, merged: int) -> list[str]:
        width = "BLOCK_M" if merged == 1 else f"(BLOCK_M * {merged})"
        lines = [
            f"place = tile * {width} + tl.arange(0, {width})[None, :]",
            f"in_places = place < {self.rows * merged}",
        ]
        if not self.per_sample:
            count = math.prod(self._sizes)
            lines += [f"n = tl.minimum(place // {count}, {self.batch - 1})", f"place = place % {count}"]
        if self._is_flat:
            return lines
        for number, (axis, digit) in enumerate(zip(self.geometry.axes, digits("place", self._sizes), strict=True)):
            spread = f" * {axis.span} + turn_{number}" if axis.passes > 1 else ""
            lines.append(f"at_{number} = {digit}{spread}" + (f" - {axis.shift}" if axis.shift else ""))
            if axis.shift:
                lines.append(f"in_places &= at_{number} >= 0")
            if axis.cells * axis.span - axis.shift > axis.outputs:
                lines.append(f"in_places &= at_{number} < {axis.outputs}")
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
        address = self._address(strides_over(operand, shape), step.axes)
        return load(self.pointers[operand], address, self._masks, operand)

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
        lines = [] if is_full else [f"y = tl.where(in_channels, y, {_NEUTRAL.get(kind, _NEUTRAL['max'])})"]
        if kind in _NEUTRAL:
            share = f" * {literal(1 / count)}" if kind == "mean" else ""
            return [*lines, f"y = {_reduce(kind, 'y', 0)}[None, :]{share}"]
        lines.append("top = tl.max(y, axis=0)[None, :]")
        if kind == "logsumexp":
            lines.append('top = tl.where(tl.abs(top) == float("inf"), 0.0, top)')
        lines += ["powers = tl.exp(y - top)", "mass = tl.sum(powers, axis=0)[None, :]"]
        ends = {"softmax": "powers * (1.0 / mass)", "log_softmax": "y - top - tl.log(mass)"}
        return [*lines, f"y = {ends.get(kind, 'top + tl.log(mass)')}"]


def _collapses(step: Step) -> bool:
    return isinstance(step.action, str) and "softmax" not in step.action


def _reduce(kind: str, tile: str, axis: int) -> str:
    return f"tl.reduce({tile}, {axis}, {kind}imum)" if kind in ("max", "min") else f"tl.sum({tile}, axis={axis})"
