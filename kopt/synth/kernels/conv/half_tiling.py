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

# Fitted to the layers of seven networks on Hopper. Only their ratios matter, which other cards nearly share.
# What one multiprocessor does in a microsecond:
_FLOPS = 6.3e6
_COPIED_BYTES = 105e3  # by the copy engine
_GATHERED_BYTES = 55e3  # by threads
_RESULTS = 9e3  # through the epilogue
_PART_BYTES = 24e3  # of a split sum, added up
_GATHERING_DELAY = 1.1  # of the dots, which the same threads issue
_LEAST_STEP_US = 0.18
_REGISTERS_US = 0.14  # for each step whose input reaches the tensor cores through registers
_START_US = 0.7  # for a program's first loads, and for the launch that adds up a split sum

_MOST_SUMS = 128 * 320  # of a tile: 160 registers for each thread of eight warps
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_LEAST_SHARE = 256  # of the summed axis, for one program
_SPARE_REGISTERS = 50  # of a thread, beside its sums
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
    has_prologue: bool
    dot: Dot
    context: Context

    @cached_property
    def most_box(self) -> tuple[int, int]:
        """The rows and columns with which boxes waste least. Whatever is left of a tile is samples."""
        sides = [2**power for power in range(8, -1, -1)]
        options = itertools.product(sides[:1] if self.per_sample else sides, sides)
        return min(options, key=lambda most: (self._boxes(128, most), self._boxes(256, most), -most[1]))

    def knobs(self, has_library: bool) -> Knobs:
        """With `has_library`, one setting leaves the sums to the library, so that each layer is chosen by its time."""
        target = self.context.target
        ranked = sorted((self._setting(*each) for each in self._candidates()), key=self._time_us)
        best_of_tile = {(each["BLOCK_M"], each["BLOCK_N"], each["EXTRA_N"]): each for each in reversed(ranked)}
        first, *others = sorted(best_of_tile.values(), key=self._time_us)[:_TILES]
        other_loads = {"TMA": 0 if first["TMA"] else target.has_tma + self._boxed}
        switches = [{"LIBRARY": 1}] * has_library + [other_loads, {"TURNED": 1 - first["TURNED"]}]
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
        return Knobs([first, *others[:2], *(first | each for each in switches), *others[2:]], choices).within(
            target, self._footprint
        )

    @property
    def _boxed(self) -> bool:
        is_wide = self.channels >= 32 or self.depth == self.channels
        return (
            self.can_box
            and self.context.target.has_tma
            and (is_wide if self.ends_in_zeros else self.channels % 32 == 0)
        )

    @property
    def _repays_copy_engine(self) -> bool:
        """It takes long to start, moves short rows slowly, and cannot apply a prologue."""
        is_narrow = self.channels <= 32 and self.copies == 1 and not self.ends_in_zeros
        return not (is_narrow or self.has_prologue or self.depth < 64 or math.prod(self.shape) <= 64)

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

    def _candidates(self) -> list[tuple[int, int, int, int, int]]:
        widest = power_of_two(self.outputs, 16, 256)
        widths = [(block, 0) for block in (16, 32, 64, 128, 256) if min(widest, 32) <= block <= widest]
        widths += [(block, block // part) for block in (64, 128, 256) for part in (2, 4) if block < self.outputs]
        loads = range(1, 2 + self._boxed) if self.context.target.has_tma and self._repays_copy_engine else [0]
        tiles = itertools.product((64, 128, 256), widths, filter(self._can_split, _SPLITS), loads)
        return [(rows, *width, split, tma) for rows, width, split, tma in tiles if rows * sum(width) <= _MOST_SUMS]

    def _programs(self, setting: Setting) -> int:
        rows = setting["BLOCK_M"]
        tiles = self._boxes(rows, self.most_box) if setting["TMA"] == 2 else self._runs(rows)
        return self.copies * tiles * ceil_div(self.outputs, setting["BLOCK_N"] + setting["EXTRA_N"]) * setting["SPLIT"]

    def _setting(self, rows: int, block: int, extra: int, split: int, tma: int) -> Setting:
        target, sums = self.context.target, rows * (block + extra)
        setting = {"BLOCK_M": rows, "BLOCK_N": block, "EXTRA_N": extra, "BLOCK_K": self._step, "SPLIT": split}
        # A prologue leaves the input in registers, where only a dot's rows can be.
        can_turn = min(block, extra or block) >= 64 and not self.has_prologue
        setting["TURNED"] = int(can_turn and (tma == 2 or (tma == 1 and rows >= 128)))
        setting |= {"TMA": tma, "TMA_OUT": int(self._boxed), "PDL": int(target.has_dependent_launch)}
        is_shared = split == 1 and not (setting["TURNED"] and block == 64)  # with profit, by two groups of warps
        setting |= {"LIBRARY": 0, "PREFETCH": 1, "num_warps": 8 if sums + is_shared > 128 * 128 else 4}
        setting["EARLY"] = int(sums <= 128 * 32 * setting["num_warps"])
        # Where programs take turns, a second one beside it hides more than further stages do.
        sharers = min(3, self._sharers_by_registers(setting))
        room = target.shared_bytes // sharers - 2048
        is_deep = self.channels % 128 == 0 and self.depth >= 4 * 128 * split
        if is_deep and room >= 4 * 2 * 128 * (rows + block + extra):
            setting["BLOCK_K"] = 128
        # A lone program takes most of the memory, or the next kernel's would start two to a multiprocessor.
        stages = room // (2 * setting["BLOCK_K"] * (rows + block + extra))
        return setting | {"num_stages": max(2, min(max(stages, 3), 8 if sharers == 1 else 4, self._steps(setting) + 1))}

    def _steps(self, setting: Setting) -> int:
        run = self.channels if setting["TMA"] == 2 else self.depth
        return ceil_div(self.depth // run * ceil_div(run, setting["BLOCK_K"]), setting["SPLIT"])

    def _turns(self, setting: Setting) -> int:
        return ceil_div(self._programs(setting), self.context.units)

    def _sharers_by_registers(self, setting: Setting) -> int:
        sums = setting["BLOCK_M"] * (setting["BLOCK_N"] + setting["EXTRA_N"])
        registers = sums + _SPARE_REGISTERS * 32 * setting["num_warps"]
        return max(1, min(self._turns(setting), self.context.target.registers // registers))

    def _step_us(self, setting: Setting) -> float:
        """For how long one step keeps the tensor cores busy, or the loads."""
        rows, step, tma = setting["BLOCK_M"], setting["BLOCK_K"], setting["TMA"]
        blocks = [each for each in (setting["BLOCK_N"], setting["EXTRA_N"]) if each]
        # A narrow dot waits for shared memory, from which it reads the same rows as a wide one.
        sums = max(rows, 80) * sum(blocks) if setting["TURNED"] else rows * sum(max(each, 64) for each in blocks)
        inputs = 2 * rows * (max(step, 56) / _COPIED_BYTES if tma == 2 else step / _GATHERED_BYTES)
        filters = 2 * sum(blocks) * step / (_COPIED_BYTES if tma else _GATHERED_BYTES)
        return max(2 * sums * step / _FLOPS * (1 if tma == 2 else _GATHERING_DELAY), inputs + filters)

    def _time_us(self, setting: Setting) -> float:
        """A multiprocessor is either always busy, or waits as long as its programs do."""
        rows, columns, split = setting["BLOCK_M"], setting["BLOCK_N"] + setting["EXTRA_N"], setting["SPLIT"]
        steps, turns, busy = self._steps(setting), self._turns(setting), self._step_us(setting)
        in_registers = setting["TMA"] == 2 and not setting["TURNED"] and self.most_box[1] < rows
        waiting = max(busy, _LEAST_STEP_US) + _REGISTERS_US * (in_registers or self.has_prologue)
        fitting = self.context.target.shared_bytes // (self._footprint(setting).shared_bytes + 2048)
        waves = ceil_div(turns, max(1, min(fitting, self._sharers_by_registers(setting))))
        epilogue = rows * columns / _RESULTS
        ends = _START_US + epilogue
        time = max(turns * (steps * busy + 0.8 * epilogue) + ends / 2, waves * (steps * waiting + ends))
        parts_bytes = 4 * split * math.prod(self.shape) * self.outputs * self.copies
        return time + (split > 1) * (2 * _START_US + parts_bytes / (_PART_BYTES * self.context.units))

    def _footprint(self, setting: Setting) -> Footprint:
        rows, columns = setting["BLOCK_M"], setting["BLOCK_N"] + setting["EXTRA_N"]
        return dot_footprint(self.context.target, self.dot, (rows, columns, setting["BLOCK_K"]), setting["num_stages"])
