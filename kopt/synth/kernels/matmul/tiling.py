"""Tile sizes for a matmul, chosen from its shape."""

from __future__ import annotations

import torch

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.context import Context
from kopt.synth.kernels.matmul.matching import Matmul

_SPLITS = (1, 2, 4, 8, 16, 32)
_LEAST_SHARE = 512  # of the summed axis, for one program
_SPARE_SHARED = 2048


def for_planes(matmul: Matmul, planes: int, context: Context) -> Knobs:
    tall = power_of_two(matmul.m, 16, 128)
    tiles = [(tall, 128, 64), (tall, 128, 32), (tall, 64, 64), (min(tall, 64), 128, 64), (min(tall, 64), 256, 32)]
    if planes == 1:
        tiles.insert(0, (tall, 256, 64))
    if _tiles(matmul, *tiles[0][:2]) * _split(matmul, *tiles[0][:2], context) < context.units * 3 // 4:
        tiles.insert(0, (min(tall, 64), 64, 64))
    settings = []
    for block_m, block_n, block_k in tiles:
        stage_bytes = 2 * planes * (block_m + block_n) * block_k
        stages = max(2, min(5, (context.target.shared_bytes - _SPARE_SHARED) // stage_bytes))
        warps = 8 if block_m * block_n >= 128 * 128 else 4
        settings.append(_knobs(block_m, block_n, block_k, _split(matmul, block_m, block_n, context), warps, stages))
    choices = {
        "BLOCK_M": (min(tall, 64), tall),
        "BLOCK_N": (64, 128, 256),
        "BLOCK_K": (32, 64),
        "SPLIT": [each for each in _SPLITS if each <= 2 * max(setting["SPLIT"] for setting in settings)],
        "num_warps": (4, 8),
        "num_stages": (2, 3, 4, 5, 6),
    }
    return _fitted(Knobs(settings, choices), planes, context)


def for_floats(matmul: Matmul, context: Context) -> Knobs:
    tall, broad = power_of_two(matmul.m, 16, 64), power_of_two(matmul.n, 16, 64)
    if not context.target.is_gpu:
        settings = [_knobs(tall, broad, 64, 1, 1, 1), _knobs(min(tall, 32), broad, 128, 1, 1, 1)]
        return Knobs(settings, dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 128)))
    tiles = [(tall, broad, 32), (min(tall, 32), min(broad, 32), 64)]
    if _tiles(matmul, tall, broad) < context.units // 2:
        tiles.reverse()
    settings = [_knobs(*tile, _split(matmul, *tile[:2], context), 4, 3) for tile in tiles]
    choices = {
        **dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 64, 128)),
        "SPLIT": _SPLITS[:3],
        "num_warps": (2, 4, 8),
        "num_stages": (2, 3, 4),
    }
    return _fitted(Knobs(settings, choices), 0, context)


def _fitted(knobs: Knobs, planes: int, context: Context) -> Knobs:
    def footprint(setting: Setting) -> Footprint:
        m, n, k = (setting[f"BLOCK_{axis}"] for axis in "MNK")
        dot = context.dot(torch.float32, torch.float32)
        return dot_footprint(context.target, dot, (m, n, k), setting["num_stages"], planes)

    return knobs.within(context.target, footprint)


def _tiles(matmul: Matmul, block_m: int, block_n: int) -> int:
    return matmul.batch * ceil_div(matmul.m, block_m) * ceil_div(matmul.n, block_n)


def _split(matmul: Matmul, block_m: int, block_n: int, context: Context) -> int:
    """As many parts of the summed axis as still run in one wave."""
    tiles = _tiles(matmul, block_m, block_n)
    fitting = (each for each in _SPLITS if tiles * each <= context.units and matmul.depth >= each * _LEAST_SHARE)
    return max(fitting, default=1)


def _knobs(*values: int) -> Setting:
    return dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT", "num_warps", "num_stages"), values, strict=True))
