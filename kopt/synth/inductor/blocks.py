"""Which block sizes a lifted kernel allows, and which to start from."""

from __future__ import annotations

import math

import torch
from triton import next_power_of_2

from kopt.synth.inductor.kernel import Axis, Kernel, Knobs

_LARGEST_GRID_SIDE = 65535  # of the second and third axes
_LARGEST_TILE = 32768  # elements; beyond it, compiling takes minutes and the registers spill
_SHORT_REDUCTION, _ENOUGH_PROGRAMS = 64, 128
_SCAN_BLOCK = 256  # a split scan's workspace has room for blocks no smaller than this


def set_blocks(kernel: Kernel, device: torch.device) -> None:
    axes = {axis.knob: (prefix, axis) for prefix, axis in kernel.axes.items() if axis.knob}
    kernel.choices = {knob: _allowed(kernel, prefix, axis, device) for knob, (prefix, axis) in axes.items()}
    if device.type == "cuda":
        kernel.choices["num_warps"] = (1, 2, 4, 8, 16, 32)
        starts = _likeliest_first(kernel)
    else:
        starts = _for_cpu(kernel)
    kernel.knobs, *kernel.presets = distinct([nearest(kernel, start) for start in starts])


def nearest(kernel: Kernel, knobs: Knobs) -> Knobs:
    return {
        knob: min(allowed, key=lambda each: abs(math.log2(each / max(knobs[knob], 1))))
        for knob, allowed in kernel.choices.items()
    }


def distinct(settings: list[Knobs]) -> list[Knobs]:
    return [knobs for index, knobs in enumerate(settings) if knobs not in settings[:index]]


def _likeliest_first(kernel: Kernel) -> list[Knobs]:
    """Inductor would time its settings. The first of a short reduction gives a whole program to each result."""
    starts, fixed = kernel.suggested, math.prod(each.fixed_block for each in kernel.axes.values())
    if kernel.kind != "persistent_reduction" or fixed > _SHORT_REDUCTION or "XBLOCK" not in starts[0]:
        return starts
    filling = [each for each in starts if kernel.axes["x"].size >= _ENOUGH_PROGRAMS * each["XBLOCK"]]
    return [max(filling, key=lambda each: each["XBLOCK"], default=starts[0]), *starts]


def _allowed(kernel: Kernel, prefix: str, axis: Axis, device: torch.device) -> tuple[int, ...]:
    fixed = math.prod(each.fixed_block for each in kernel.axes.values())
    reduces = any(name.startswith("r") for name in kernel.axes)
    largest = 256 if reduces else 1024
    if prefix.startswith("r") or len(kernel.axes) == 1:
        largest = 8192
    smallest = 64 if len(kernel.axes) == 1 else 1
    if kernel.kind == "split_scan":
        smallest, largest = (_SCAN_BLOCK, largest) if prefix.startswith("r") else (1, 1)
    largest = max(1, min(largest, next_power_of_2(axis.largest), _LARGEST_TILE // fixed))
    smallest = min(smallest, largest)
    if device.type == "cuda" and prefix in ("y", "z") and kernel.grid_type != "Grid2DWithYZOverflow":
        smallest = max(smallest, next_power_of_2(-(-axis.largest // _LARGEST_GRID_SIDE)))
    sizes = [2**power for power in range(17) if smallest <= 2**power <= max(smallest, largest)]
    # Inductor drops the mask of an axis that its own largest block divides.
    return tuple(size for size in sizes if axis.masked or axis.is_multiple_of(size)) or (1,)


def _for_cpu(kernel: Kernel) -> list[Knobs]:
    """Long runs along the axis that is contiguous in memory, in tiles that stay in the first-level cache."""
    if kernel.kind == "pointwise":
        tiles = [(256, 1), (1024, 1), (4096, 1)] if len(kernel.axes) == 1 else [(16, 16), (64, 16), (256, 1), (16, 64)]
        return [{"XBLOCK": x, "YBLOCK": y, "ZBLOCK": 1} for x, y in tiles]
    along_rows, across_rows = [(1, 256), (1, 64), (1, 1024)], [(64, 1), (256, 1), (16, 16)]
    inner = kernel.reduction_hint == "INNER" or kernel.axes["x"].size < 8
    tiles = along_rows + across_rows[:1] if inner else across_rows + along_rows[:1]
    return [{"XBLOCK": x, "YBLOCK": 1, "ZBLOCK": 1, "R0_BLOCK": r, "R1_BLOCK": 16} for x, r in tiles]
