"""Tile sizes for a convolution, chosen from its geometry."""

from __future__ import annotations

from kopt.synth.recipes import Context
from kopt.synth.recipes._convolution.geometry import Geometry
from kopt.synth.recipes._convolution.tail import Tail
from kopt.synth.recipes._source import Knobs, ceil_div, knob_tables, power_of_two

CHUNK = 256  # terms that are summed before they join the total
_SHALLOW = 256  # terms, over all planes, up to which the filters stay on chip


def deepest_step(geometry: Geometry) -> int:
    return power_of_two(max(geometry.depths), 16, 64)


def is_chunked(geometry: Geometry, planes: int) -> bool:
    return planes == 2 and max(geometry.depths) > 2 * CHUNK


def pieces_of(geometry: Geometry, planes: int) -> list[tuple[int, int]]:
    """The start and the size of each step along a short summed axis; none if it is long enough for a loop."""
    depth = ceil_div(max(geometry.depths), 16) * 16
    changes_filters = geometry.axes[0].pooled and len(geometry.depths) > 1
    if not 0 < depth * planes <= _SHALLOW or changes_filters:
        return []
    sizes = [64] * (depth // 64) + [size for size in (32, 16) if depth & size]
    return [(sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def knobs_for(geometry: Geometry, tail: Tail, batch: int, planes: int, context: Context) -> str:
    every_channel = power_of_two(geometry.outputs, 16)
    block_c = every_channel if tail.needs_all_channels else min(every_channel, max(16, 128 // geometry.merged))
    columns, deepest = block_c * geometry.merged, deepest_step(geometry)
    choices = {
        "BLOCK_M": (32, 64, 128, 256),
        "BLOCK_C": [block_c] if tail.needs_all_channels else [max(16, block_c // 2), min(every_channel, 2 * block_c)],
        "BLOCK_K": [each for each in (16, 32, 64) if deepest // 4 <= each <= deepest],
    }
    if planes == 0:
        return knob_tables(
            "convolve_kernel", [{"BLOCK_M": 128, "BLOCK_C": block_c, "BLOCK_K": deepest, "TURNED": 0}], choices
        )

    is_shallow = bool(pieces_of(geometry, planes))
    turned = int(columns >= 64 and not tail.needs_all_channels)
    spread = 1 if tail.pool else geometry.passes

    def setting(rows: int, warps: int) -> Knobs:
        tiles = ceil_div(batch * geometry.cells, rows) * ceil_div(geometry.outputs, block_c) * spread
        if is_shallow:
            steps = {"TILES": power_of_two(tiles // (32 * context.units), 1, 16)}
        else:
            steps = {"BLOCK_K": deepest if max(geometry.depths) > 256 and planes == 1 else min(deepest, 32)}
        stages = 2 if is_shallow and max(geometry.depths) * planes > 96 else 3
        return {
            "BLOCK_M": rows,
            "BLOCK_C": block_c,
            **steps,
            "TURNED": turned,
            "num_warps": warps,
            "num_stages": stages,
        }

    shapes = [(128, 4), (64, 4), (128, 8), (256, 8)]
    if is_shallow or batch * geometry.cells * ceil_div(geometry.outputs, block_c) < 128 * context.units:
        shapes.insert(0, (64, 4))
    # Registers hold the sums, and beside them a pool's best so far or the total of a long split sum.
    held = columns + (block_c if tail.pool and geometry.passes > 1 else 0) + columns * is_chunked(geometry, planes)
    fitting = [(rows, warps) for rows, warps in shapes if rows * held <= 4096 * warps]
    settings = [setting(rows, warps) for rows, warps in fitting or [(64, 8)]]
    choices.update(
        TILES=(1, 2, 4, 8, 16, 32), TURNED=(0, int(columns >= 64)), num_warps=(4, 8), num_stages=(2, 3, 4, 5)
    )
    return knob_tables("convolve_kernel", settings, choices)
