"""Tile sizes for a convolution, chosen from its geometry."""

from __future__ import annotations

from kopt.synth.recipes import Context
from kopt.synth.recipes._convolution.geometry import Geometry
from kopt.synth.recipes._convolution.tail import Tail
from kopt.synth.recipes._source import Knobs, ceil_div, knob_tables, power_of_two


def deepest_step(geometry: Geometry) -> int:
    return power_of_two(max(geometry.depths), 16, 64)


def knobs_for(geometry: Geometry, tail: Tail, batch: int, planes: int, context: Context) -> str:
    every_channel = power_of_two(geometry.outputs, 16)
    block_c = every_channel if tail.needs_all_channels else min(every_channel, max(16, 128 // geometry.merged))
    deepest = deepest_step(geometry)
    choices = {
        "BLOCK_M": (64, 128, 256),
        "BLOCK_C": [block_c] if tail.needs_all_channels else [max(16, block_c // 2), min(every_channel, 2 * block_c)],
        "BLOCK_K": [each for each in (16, 32, 64) if deepest // 4 <= each <= deepest],
    }
    if context.capability < (8, 0):
        return knob_tables("convolve_kernel", [_knobs(64, block_c, deepest, 1, 1)], choices)

    columns = block_c * geometry.merged
    block_k = deepest if max(geometry.depths) > 256 and planes == 1 else min(deepest, 32)
    stages = min(3, ceil_div(max(geometry.depths), block_k))
    shapes = [(128, 4), (128, 8), (64, 4), (256, 8)] if columns <= 64 else [(128, 8), (128, 4), (64, 4), (256, 8)]
    if batch * geometry.cells * ceil_div(geometry.outputs, block_c) < 128 * context.units:
        shapes.insert(0, (64, 4))
    settings = [
        _knobs(rows, block_c, block_k, warps, stages) for rows, warps in shapes if rows * columns <= 4096 * warps
    ]
    return knob_tables("convolve_kernel", settings, {**choices, "num_warps": (4, 8), "num_stages": (1, 2, 3, 4, 5)})


def _knobs(*values: int) -> Knobs:
    return dict(zip(("BLOCK_M", "BLOCK_C", "BLOCK_K", "num_warps", "num_stages"), values, strict=True))
