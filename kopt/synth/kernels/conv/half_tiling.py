"""Tiles for a 16-bit convolution, ranked by a model of what limits a program: loads from L2, or tensor cores."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from kopt.records.target import Dot
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.context import Context
from kopt.synth.kernels.conv.half_kernels import box_of

# What one multiprocessor of an H100 does in a microsecond. Only their ratios matter, which other cards nearly share.
_LOADED_BYTES = 65e3
_FLOPS = 6.3e6
_STORED_BYTES = 25e3
_START_US = 1.2  # for a program's first loads, and its last dots
_FINISH_US = 2.5  # for the launch that adds up a split sum

_MOST_SUMS = 128 * 320  # of a tile: 160 registers for each thread of eight warps
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_LEAST_SHARE = 256  # of the summed axis, for one program
_BOX_WASTE = 1.4  # the most tiles that boxes may need, as a multiple of what runs of places need
_TILES = 4  # that are offered


@dataclass(frozen=True)
class HalfTiling:
    shape: tuple[int, ...]  # of the places in a typical call, with the batch first
    channels: int
    depth: int
    outputs: int  # of one group
    copies: int  # of all this work: groups times phases
    per_sample: bool  # whether a tile must stay within one sample
    can_box: bool  # whether the input suits the copy engine
    ends_in_zeros: bool  # whether a box that runs past the channels finds zeros there
    dot: Dot
    context: Context

    @cached_property
    def most_box(self) -> tuple[int, int]:
        """The rows and columns with which boxes waste least. Whatever is left of a tile is samples."""
        sides = [2**power for power in range(8, -1, -1)]
        options = itertools.product(sides[:1] if self.per_sample else sides, sides)
        return min(options, key=lambda most: (self._boxes(128, most), self._boxes(256, most), -most[1]))

    def knobs(self, has_library: bool, has_prologue: bool) -> Knobs:
        """With `has_library`, one setting leaves the sums to the library, so that each layer is chosen by its time."""
        target = self.context.target
        ranked = sorted((self._setting(*each) for each in self._candidates()), key=self._time_us)
        ranked = [each | {"TURNED": 0} for each in ranked] if has_prologue else ranked  # it leaves rows in registers
        best_of_tile = {(each["BLOCK_M"], each["BLOCK_N"], each["EXTRA_N"]): each for each in reversed(ranked)}
        first, *others = sorted(best_of_tile.values(), key=self._time_us)[:_TILES]
        switches = [{"LIBRARY": 1}] * has_library + [{"TMA": first["TMA"] - 1, "TURNED": 0}] * bool(first["TMA"])
        switches += [{"TURNED": 1 - first["TURNED"]}]
        choices = {
            "BLOCK_M": (64, 128, 256),
            "BLOCK_K": [
                each
                for each in (32, 64, 128)
                if each <= self.depth and (not self._boxed or self.ends_in_zeros or self.channels % each == 0)
            ],
            "SPLIT": [each for each in _SPLITS if each <= 2 * first["SPLIT"] and self._can_split(each)],
            "TMA": range(target.has_tma + self._boxed + 1),
            "TMA_OUT": range(self._boxed + 1),
            "TURNED": (0, 1),
            "PDL": (0, 2) if target.has_dependent_launch else (),
            "PREFETCH": (0, 1),
            "EARLY": (0, 1),
            "num_warps": (4, 8),
            "num_stages": range(2, 9),
        }
        return Knobs([first, *(first | each for each in switches), *others], choices).within(target, self._footprint)

    @property
    def _boxed(self) -> bool:
        is_wide = self.channels >= 32 or self.depth == self.channels
        return (
            self.can_box
            and self.context.target.has_tma
            and (is_wide if self.ends_in_zeros else self.channels % 32 == 0)
        )

    @property
    def _is_stem(self) -> bool:
        return self.channels <= 32 and self.copies == 1 and not self.ends_in_zeros

    @property
    def _step(self) -> int:
        if self._boxed and self.ends_in_zeros:
            is_wasteful = ceil_div(self.channels, 32) <= 1.6 * ceil_div(self.channels, 64)
            return power_of_two(self.channels, 16, 32 if is_wasteful else 64)
        return 32 if self.channels % 64 == 32 else power_of_two(self.depth, 16, 64)

    def _boxes(self, rows: int, most: tuple[int, ...]) -> int:
        return math.prod(map(ceil_div, self.shape, box_of(rows, *most)))

    def _runs(self, rows: int) -> int:
        batch, area = self.shape[0], math.prod(self.shape[1:])
        return batch * ceil_div(area, rows) if self.per_sample else ceil_div(batch * area, rows)

    def _can_split(self, split: int) -> bool:
        return split == 1 or self.depth >= split * _LEAST_SHARE

    def _candidates(self) -> list[tuple[int, int, int, int]]:
        widest = power_of_two(self.outputs, 16, 256)
        widths = [(block, 0) for block in (16, 32, 64, 128, 256) if min(widest, 32) <= block <= widest]
        widths += [(block, block // part) for block in (64, 128, 256) for part in (2, 4) if block < self.outputs]
        tiles = itertools.product((64, 128, 256), widths, filter(self._can_split, _SPLITS))
        return [(rows, *width, split) for rows, width, split in tiles if rows * sum(width) <= _MOST_SUMS]

    def _programs(self, setting: Setting) -> int:
        rows = setting["BLOCK_M"]
        tiles = self._boxes(rows, self.most_box) if setting["TMA"] == 2 else self._runs(rows)
        return self.copies * tiles * ceil_div(self.outputs, setting["BLOCK_N"] + setting["EXTRA_N"]) * setting["SPLIT"]

    def _setting(self, rows: int, block: int, extra: int, split: int) -> Setting:
        target = self.context.target
        in_boxes = (
            not self._is_stem and self._boxed and self._boxes(rows, self.most_box) <= _BOX_WASTE * self._runs(rows)
        )
        setting = {"BLOCK_M": rows, "BLOCK_N": block, "EXTRA_N": extra, "BLOCK_K": self._step, "SPLIT": split}
        setting["TURNED"] = int(in_boxes and rows >= 128 and min(block, extra or block) >= 64)
        setting |= {"TMA": (target.has_tma + in_boxes) * (not self._is_stem), "PDL": int(target.has_dependent_launch)}
        setting |= {"TMA_OUT": int(in_boxes), "LIBRARY": 0, "PREFETCH": 1}
        setting["num_warps"] = 8 if rows * (block + extra) >= 128 * 128 + (split > 1) else 4
        setting["EARLY"] = int(rows * (block + extra) <= 128 * 32 * setting["num_warps"])
        # Where programs take turns, a second one beside it hides more than further stages do.
        sharers = min(3, ceil_div(self._programs(setting), self.context.units)) if self._shares_unit(setting) else 1
        room = target.shared_bytes // sharers - 2048
        stages = room // (2 * self._step * (rows + block + extra))
        return setting | {"num_stages": max(2, min(max(stages, 3), 6, ceil_div(self.depth, split * self._step) + 1))}

    def _shares_unit(self, setting: Setting) -> bool:
        is_small = setting["BLOCK_M"] * (setting["BLOCK_N"] + setting["EXTRA_N"]) <= 128 * 128
        return is_small and self._programs(setting) > self.context.units

    def _time_us(self, setting: Setting) -> float:
        rows, columns, split = setting["BLOCK_M"], setting["BLOCK_N"] + setting["EXTRA_N"], setting["SPLIT"]
        depth = ceil_div(self.depth, split * self._step) * self._step
        # A narrow dot waits for shared memory, from which it reads the same rows as a wide one.
        dots = sum(max(each, 80) for each in (setting["BLOCK_N"], setting["EXTRA_N"]) if each)
        loop = max(2 * depth * (rows + columns) / _LOADED_BYTES, 2 * depth * rows * dots / _FLOPS)
        ends = _START_US + rows * columns * (4 if split > 1 else 2) / _STORED_BYTES
        turns = ceil_div(self._programs(setting), self.context.units)
        parts_bytes = 4 * split * math.prod(self.shape) * self.outputs * self.copies
        finish = _FINISH_US + parts_bytes / (_STORED_BYTES * self.context.units) if split > 1 else 0
        return turns * loop + ends * ((1 + turns) / 2 if self._shares_unit(setting) else turns) + finish

    def _footprint(self, setting: Setting) -> Footprint:
        rows, columns = setting["BLOCK_M"], setting["BLOCK_N"] + setting["EXTRA_N"]
        return dot_footprint(self.context.target, self.dot, (rows, columns, setting["BLOCK_K"]), setting["num_stages"])
