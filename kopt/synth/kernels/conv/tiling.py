"""Tile sizes for a convolution, chosen from its geometry."""

from __future__ import annotations

from dataclasses import dataclass

from kopt.records.target import Dot
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.context import Context
from kopt.synth.kernels.conv.geometry import Geometry

_CHUNK = 256  # of the summed axis, which is summed by itself before it joins the total
_SHALLOW = 256  # the depth, over all planes, up to which the filters may stay on chip...
_RESIDENT_BYTES = 40 * 1024  # ...if they leave room there for other programs
_DEEP = 1024
_SUMS_A_WARP = 4096  # 128 registers of each thread


@dataclass(frozen=True)
class Tiling:
    geometry: Geometry
    batch: int
    dot: Dot
    needs_all_channels: bool
    gathers: bool  # whether the epilogue sums over space
    context: Context

    @property
    def planes(self) -> int:
        """Of 16-bit values; none if the kernel multiplies fp32 ones."""
        return self.dot.planes or int(self.dot.operand_bytes == 2)

    @property
    def deepest_step(self) -> int:
        return power_of_two(self._depth, 16, 64)

    @property
    def chunk(self) -> int:
        return _CHUNK if self.planes == 2 and self._depth > 2 * _CHUNK else 0

    @property
    def pieces(self) -> tuple[tuple[int, int], ...]:
        """The start and the size of each step along a short summed axis; none if it is long enough for a loop."""
        depth = self._depth * self.planes
        changes_filters = self._is_pooled and len(self.geometry.depths) > 1
        if not 0 < depth <= _SHALLOW or 2 * depth * self._columns > _RESIDENT_BYTES or changes_filters:
            return ()
        sizes = [64] * (self._depth // 64) + [size for size in (32, 16) if self._depth & size]
        return tuple((sum(sizes[:number]), size) for number, size in enumerate(sizes))

    def knobs(self) -> Knobs:
        block_c, deepest = self._block_c, self.deepest_step
        widest = power_of_two(self.geometry.outputs, 16, 2 * block_c)
        choices = {
            "BLOCK_M": (32, 64, 128, 256),
            "BLOCK_C": [block_c] if self.needs_all_channels else [max(16, block_c // 2), widest],
            "BLOCK_K": [each for each in (16, 32, 64) if deepest // 4 <= each <= deepest],
        }
        if self.planes == 0:
            settings = [{"BLOCK_M": 128, "BLOCK_C": block_c, "BLOCK_K": deepest, "TURNED": 0}]
            return Knobs(settings, choices)
        choices["TURNED"] = (0, int(self._columns >= 64))
        choices.update(TILES=(1, 2, 4, 8, 16, 32), num_warps=(4, 8), num_stages=(2, 3, 4, 5))
        return Knobs([self._setting(*shape) for shape in self._shapes()], choices).within(
            self.context.target, self._footprint
        )

    def _footprint(self, setting: Setting) -> Footprint:
        columns, stages = setting["BLOCK_C"] * self.geometry.merged, setting["num_stages"]
        if not self.pieces:
            return dot_footprint(
                self.context.target, self.dot, (setting["BLOCK_M"], columns, setting["BLOCK_K"]), stages, self.planes
            )
        inputs = dot_footprint(self.context.target, self.dot, (setting["BLOCK_M"], 0, self._depth), stages, self.planes)
        return Footprint(inputs.shared_bytes + 2 * self.planes * columns * self._depth)

    @property
    def _depth(self) -> int:
        return ceil_div(max(self.geometry.depths), 16) * 16

    @property
    def _is_pooled(self) -> bool:
        return self.geometry.axes[0].pooled

    @property
    def _block_c(self) -> int:
        every_channel = power_of_two(self.geometry.outputs, 16)
        return every_channel if self.needs_all_channels else min(every_channel, max(16, 128 // self.geometry.merged))

    @property
    def _columns(self) -> int:
        return self._block_c * self.geometry.merged

    def _tiles(self, rows: int) -> int:
        spread = 1 if self._is_pooled else self.geometry.passes
        return (
            ceil_div(self.batch * self.geometry.cells, rows) * ceil_div(self.geometry.outputs, self._block_c) * spread
        )

    def _shapes(self) -> list[tuple[int, int]]:
        """Rows and warps, the likeliest first."""
        shapes = [(128, 4), (64, 4), (128, 8), (256, 8)]
        # A tile that fills the registers with sums makes a long epilogue spill; only a deep sum repays that.
        is_crowded = self._columns >= 128 and (self._depth < _DEEP or self.gathers)
        if is_crowded or self._depth <= _SHALLOW or self._tiles(128) < self.context.units:
            shapes.insert(0, (64, 4))
        # Beside the sums, registers hold a pool's best so far, or the total of a long split sum.
        held = self._columns * (2 if self.chunk else 1)
        held += self._block_c if self._is_pooled and self.geometry.passes > 1 else 0
        return [(rows, warps) for rows, warps in shapes if rows * held <= _SUMS_A_WARP * warps] or [(64, 8)]

    def _setting(self, rows: int, warps: int) -> Setting:
        if self.pieces:
            steps = {"TILES": power_of_two(self._tiles(rows) // (32 * self.context.units), 1, 16)}
            stages = 2 if self._depth * self.planes > 96 else 3
        else:
            is_long = self._depth > _SHALLOW and self.planes == 1
            steps = {"BLOCK_K": self.deepest_step if is_long else min(self.deepest_step, 32)}
            stage_bytes = 2 * self.planes * steps["BLOCK_K"] * (rows + self._columns)
            stages = 3 if 3 * stage_bytes < self.context.target.shared_bytes else 2
        turned = int(self._columns >= 64 and not self.needs_all_channels)
        tile = {"BLOCK_M": rows, "BLOCK_C": self._block_c, **steps, "TURNED": turned}
        return {**tile, "num_warps": warps, "num_stages": stages}
