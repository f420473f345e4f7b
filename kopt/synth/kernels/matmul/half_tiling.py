"""The first settings of a 16-bit matmul, by an estimate of each tile's time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.opcodes import Op
from kopt.synth.context import Context
from kopt.synth.elements.values import Kind, Value, walk
from kopt.synth.graph.ir import value
from kopt.synth.graph.sizes import is_fixed, typical
from kopt.synth.kernels.layers.stages import Stage

_PRESETS = 4
_OPERATIONS: dict[Op | Kind, int] = {
    Kind.TILE: 8,
    Kind.LOAD: 0,
    Op.SIGMOID: 6,
    Op.TANH: 8,
    Op.ERF: 16,
}  # the others count as 1
# Rows, columns, warps, and the share of the tensor cores' rate that such tiles reach.
_TILES = (
    (128, 256, 8, 0.9),
    (128, 128, 8, 0.78),
    (64, 256, 4, 0.66),
    (64, 128, 4, 0.6),
    (128, 64, 4, 0.54),
    (64, 64, 4, 0.38),
)


@dataclass(frozen=True)
class Problem:
    rows: int
    depth: int
    parts: tuple[tuple[int, int, int], ...]  # the width, the count of weights, and the columns that a tile must hold
    is_packed: bool  # the count of rows is read from memory
    has_free_rows: bool
    operations: float  # of the longest epilogue, for each sum
    tile_loads: int  # the most operands of one that vary with both the row and the column
    itemsize: int  # of the widest of those and of the results

    @classmethod
    def of(cls, stage: Stage, rows: Any, contents: Sequence[Sequence[Value]], *, is_packed: bool) -> Problem:
        """`contents` are the results of each part. Of padded rows, three in five are taken to be live."""
        assert stage.input is not None
        tiles = [[each for each in walk(own) if each.variables >= {"row", "column"}] for own in contents]
        loads = [[each.detail for each in own if each.op is Kind.LOAD] for own in tiles]
        counts = [sum(_OPERATIONS.get(each.op, 1) for each in own if each.args) for own in tiles]
        tensors = [
            *(each for own in loads for each in own),
            *(each.node for each in stage.outputs if each.form == "elements"),
        ]
        return cls(
            rows=typical(rows) * (3 if is_packed else 5) // 5 or 1,
            depth=stage.input.width,
            parts=tuple((part.width, len(part.weights), part.run) for part in stage.parts),
            is_packed=is_packed,
            has_free_rows=not is_fixed(rows),
            operations=max(count / len(part.weights) for count, part in zip(counts, stage.parts, strict=True)),
            tile_loads=max(map(len, loads)),
            itemsize=max((value(each).itemsize for each in tensors), default=2),
        )

    @property
    def narrowest(self) -> int:
        """Of the tiles."""
        return max(weights * power_of_two(run, 32) for _, weights, run in self.parts)

    @property
    def is_aligned(self) -> bool:
        """Whether rows are whole vectors of 16 bytes."""
        return all(size % 8 == 0 for size in (self.depth, *(width for width, *_ in self.parts)))

    def tiles(self, block_m: int, block_n: int) -> int:
        across = sum(ceil_div(width, block_n // weights) for width, weights, _ in self.parts)
        return ceil_div(self.rows, block_m) * across


def knobs_for(problem: Problem, context: Context, *, library_first: bool = False) -> Knobs:
    widths = [each for each in (32, 64, 128, 256, 512) if problem.narrowest <= each <= max(256, problem.narrowest)]
    if not context.target.is_gpu:
        tile = _tile_for_a_cpu(problem, widths[0], context.units)
        choices = {"BLOCK_M": (32, 64, 128, 256), "BLOCK_N": widths, "BLOCK_K": (32, 64, 128, 256)}
        return Knobs([{"LIBRARY": 0, **tile}, {"LIBRARY": 1, **tile}], choices)
    ranked = sorted(_candidates(problem, context), key=lambda each: each[0])
    settings = [setting for _, setting in ranked[:_PRESETS]]
    settings.insert(0 if library_first else 1, {**settings[0], "LIBRARY": 1})
    choices = {
        "BLOCK_M": (64, 128, 256),
        "BLOCK_N": widths,
        "BLOCK_K": (32, 64, 128),
        "SPLIT": (1, 2, 4) if problem.tiles(64, 128) < 2 * context.units else (1,),
        "PERSISTENT": (0, 1, 2),
        "TMA": (0, 1, 2),
        "EARLY": (0, 1),
        "num_warps": (4, 8),
        "num_stages": (2, 3, 4, 5, 6, 8),
    }

    def footprint(setting: Setting) -> Footprint:
        tile = (setting["BLOCK_M"], setting["BLOCK_N"], setting["BLOCK_K"])
        return dot_footprint(context.target, context.dot(torch.float16, torch.float16), tile, setting["num_stages"])

    return Knobs(settings, choices).within(context.target, footprint)


def _tile_for_a_cpu(problem: Problem, narrowest: int, threads: int) -> Setting:
    """Each tile packs its weights anew, so it is tall. Masked rows cost little, unlike masked columns and steps."""
    rows, depth = power_of_two(problem.rows, 64 if problem.has_free_rows else 16, 256), 512 // problem.itemsize
    while depth > 32 and -problem.depth % depth > problem.depth // 16:
        depth //= 2
    is_ragged = any(-width % (128 // weights) > width // 16 for width, weights, _ in problem.parts)
    is_gated = any(weights > 1 for _, weights, _ in problem.parts)
    columns = max(narrowest, 64 if not is_gated and (is_ragged or problem.tiles(rows, 128) < 4 * threads) else 128)
    while rows > 32 and problem.tiles(rows, columns) < 2 * threads:
        rows //= 2
    return {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": depth, "SPLIT": 1}


def _candidates(problem: Problem, context: Context) -> list[tuple[float, Setting]]:
    found = []
    target = context.target
    for block_m, block_n, warps, share in _TILES:
        if block_n < problem.narrowest and block_n < 256:
            continue
        block_n = max(block_n, problem.narrowest)
        tiles = problem.tiles(block_m, block_n)
        rounds = ceil_div(tiles, context.units)
        is_paired = (rounds > 1 or problem.has_free_rows) and block_m * block_n <= 128 * 128
        area = block_m * block_n
        cycles = rounds * (area * problem.depth / (2048 * share) + (area * 0.15 + 1500) / (2 if is_paired else 1))
        warps = 4 if is_paired else warps  # two programs must share the registers
        # Sums and operands that a thread holds together. Beyond about 220 they spill.
        registers = area // (32 * warps) * (1 + problem.tile_loads / 2)
        cycles *= 1.3 if registers > 220 else 1
        room = 220 if not is_paired else 110 if rounds <= 2 or area > 64 * 128 else 74
        stages = min(8, max(3, ceil_div(problem.depth, 64)), room * 1024 // ((block_m + block_n) * 128))
        setting = {"LIBRARY": 0, "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": 64, "SPLIT": 1}
        setting |= {"PERSISTENT": 0, "TMA": 2} if target.has_tma else {}
        setting |= {"EARLY": int(registers <= 128 and problem.tile_loads < 2)}
        found.append((cycles, setting | {"num_warps": warps, "num_stages": stages}))
    return found
