"""The first settings of a 16-bit matmul, by an estimate of each tile's time."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.context import Context

_PRESETS = 4
# Rows, columns, warps, and the share of the tensor cores' rate that such tiles reach.
_TILES = (
    (128, 256, 8, 0.9),
    (128, 128, 8, 0.78),
    (64, 256, 4, 0.66),
    (64, 128, 4, 0.56),
    (128, 64, 4, 0.54),
    (64, 64, 4, 0.38),
)


@dataclass(frozen=True)
class Problem:
    rows: int
    depth: int
    parts: tuple[tuple[int, int, int], ...]  # the width, the count of weights, and the columns that a tile must hold
    is_plain: bool  # the library can do it with no further kernel
    is_packed: bool

    @property
    def narrowest(self) -> int:
        """Of the tiles."""
        return max(weights * power_of_two(run, 32) for _, weights, run in self.parts)

    def tiles(self, block_m: int, block_n: int) -> int:
        across = sum(ceil_div(width, block_n // weights) for width, weights, _ in self.parts)
        return ceil_div(self.rows, block_m) * across


def knobs_for(problem: Problem, context: Context) -> Knobs:
    widths = [each for each in (32, 64, 128, 256, 512) if problem.narrowest <= each <= max(256, problem.narrowest)]
    if not context.target.is_gpu:
        tile = {
            "BLOCK_M": power_of_two(problem.rows, 16, 128),
            "BLOCK_N": max(128, widths[0]),
            "BLOCK_K": 128,
            "SPLIT": 1,
        }
        choices = {"BLOCK_M": (32, 64, 256), "BLOCK_N": widths, "BLOCK_K": (32, 64, 256)}
        return Knobs([{"LIBRARY": 0, **tile}, {"LIBRARY": 1, **tile}], choices)
    ranked = sorted(_candidates(problem, context), key=lambda each: each[0])
    settings = [setting for _, setting in ranked[:_PRESETS]]
    settings.insert(1, {**settings[0], "LIBRARY": 1})
    choices = {
        "BLOCK_M": (64, 128, 256),
        "BLOCK_N": widths,
        "BLOCK_K": (32, 64, 128),
        "SPLIT": (1, 2, 4) if problem.tiles(64, 128) < 2 * context.units else (1,),
        "PERSISTENT": (0, 1, 2),
        "TMA": (0, 1, 2),
        "EARLY": (0, 1),
        "RELEASE": (0, 1, 2),
        "num_warps": (4, 8),
        "num_stages": (2, 3, 4, 5, 6),
    }

    def footprint(setting: Setting) -> Footprint:
        tile = (setting["BLOCK_M"], setting["BLOCK_N"], setting["BLOCK_K"])
        return dot_footprint(context.target, context.dot(torch.float16, torch.float16), tile, setting["num_stages"])

    return Knobs(settings, choices).within(context.target, footprint)


def _candidates(problem: Problem, context: Context) -> list[tuple[float, Setting]]:
    found = []
    target = context.target
    for block_m, block_n, warps, share in _TILES:
        if block_n < problem.narrowest and block_n < 256:
            continue
        block_n = max(block_n, problem.narrowest)
        tiles = problem.tiles(block_m, block_n)
        rounds = ceil_div(tiles, context.units)
        is_paired = rounds > 1 and block_m * block_n <= 128 * 128
        area = block_m * block_n
        cycles = rounds * (area * problem.depth / (2048 * share) + (area * 0.15 + 1500) / (2 if is_paired else 1))
        warps = 4 if is_paired else warps  # two programs must share the registers
        stages = min(5, (110 if is_paired else 220) * 1024 // ((block_m + block_n) * 128))
        setting = {"LIBRARY": 0, "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": 64, "SPLIT": 1}
        setting |= {"PERSISTENT": 0, "TMA": 2} if target.has_tma else {}
        setting |= {"EARLY": 0} | ({"RELEASE": 0} if target.has_dependent_launch else {})
        found.append((cycles, setting | {"num_warps": warps, "num_stages": stages}))
    return found
