"""What is known about good knob values before anything is measured."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from kopt.engine.search.knobs import Knob, Value, Values

Change = dict[int, Value]  # new values, by the knob's index

# Rows, columns, depth, warps and stages of a tiled product.
_GPU_PRODUCTS = ((128, 128, 32, 8, 3), (64, 64, 64, 4, 3), (128, 64, 32, 4, 4))
_CPU_PRODUCTS = ((128, 128, 64), (256, 256, 128), (64, 64, 128))


def size(value: Value) -> float:
    return max(float(value), 0.5) if isinstance(value, int | float) else 1.0


def ladder(knob: Knob, gpu: bool, current: Value = None) -> Values:
    """The values that a knob may take on this device, in order."""
    present = knob.initial if current is None else current
    if not knob.matters or (not gpu and knob.name in ("num_warps", "num_stages")):
        return (present,)
    values = list(dict.fromkeys([*(knob.choices or _usual(knob, gpu)), present]))
    return tuple(values if any(isinstance(value, str) for value in values) else sorted(values, key=size))


def _usual(knob: Knob, gpu: bool) -> list[int]:
    if knob.kind == "stages":
        return [1, 2, 3, 4, 5]
    if knob.kind == "warps":
        low, high = (2, 16) if knob.feeds_dot else (1, 32)
    elif knob.kind == "count":
        low, high = 1, 32
    elif knob.feeds_dot:
        low, high = (16, 256) if gpu else (16, 1024)
    else:
        low, high = (1, 1 << 14) if gpu else (1, 1 << 17)
    if knob.kind in ("block", "count") and size(knob.initial) > high // 2:
        high = int(2 * size(knob.initial))
    return [1 << power for power in range(21) if min(low, size(knob.initial)) <= 1 << power <= high]


def nearest(values: Values, wanted: float) -> Value:
    return min(values, key=lambda value: abs(math.log2(size(value) / wanted)))


def tile_size(knobs: Sequence[Knob], setting: Values, site: Sequence[int]) -> float:
    """The elements that one program holds: for a product, those of its largest operand or result."""
    blocks = sorted((size(setting[index]) for index in site if knobs[index].kind == "block"), reverse=True)
    return math.prod(blocks[:2] if knobs[site[0]].feeds_dot else blocks)


def warps(knobs: Sequence[Knob], setting: Values, site: Sequence[int]) -> float:
    return next((size(setting[index]) for index in site if knobs[index].kind == "warps"), 4.0)


def load(knobs: Sequence[Knob], setting: Values, site: Sequence[int], gpu: bool) -> float:
    """Above 1, a tile spills registers or outgrows the cache, and compiling it can take minutes."""
    elements = tile_size(knobs, setting, site)
    if not gpu:
        return elements / (1 << 18)
    each_thread = elements / (32 * warps(knobs, setting, site))
    return max(each_thread / (128 if knobs[site[0]].feeds_dot else 64), elements / (1 << 15))


def opening_moves(
    knobs: Sequence[Knob], ladders: Sequence[Values], start: Values, site: Sequence[int], gpu: bool
) -> list[Change]:
    """Long first steps for a launch that lists no presets."""
    blocks = [index for index in site if knobs[index].kind == "block"]
    options = {knobs[index].kind: index for index in site}
    wishes: list[Mapping[int, float]] = []
    if len(blocks) >= 2 and knobs[site[0]].feeds_dot:
        depth = [index for index in blocks if re.search("(^B?|_)K(_|$)", knobs[index].name.upper())]
        rows, *columns = [index for index in blocks if index not in depth[:1]]
        roles = [
            [rows],
            columns,
            depth[:1],
            *([options[kind]] if kind in options else [] for kind in ("warps", "stages")),
        ]
        for product in _GPU_PRODUCTS if gpu else _CPU_PRODUCTS:
            wishes.append({index: value for role, value in zip(roles, product, strict=False) for index in role})
    elif blocks:
        elements = tile_size(knobs, start, site)
        factors = ((4, 0.25) if elements < 2048 else (0.5, 2)) if gpu else ((8, 0.25) if elements < 8192 else (0.25, 4))
        widest = max(blocks, key=lambda index: size(start[index]))
        wishes += [{widest: size(start[widest]) * factor} for factor in factors]
    return [{index: nearest(ladders[index], wanted) for index, wanted in wish.items()} for wish in wishes]
