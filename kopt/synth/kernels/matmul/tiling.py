"""Tile sizes for a product, chosen from its shape."""

from __future__ import annotations

from kopt.synth.codegen.templates import Knobs, ceil_div, knob_tables, power_of_two
from kopt.synth.context import Context
from kopt.synth.kernels.matmul.matching import Product

_SPLITS = (1, 2, 4, 8, 16, 32)
_LEAST_SHARE = 512  # of the summed axis, for one program
_SPARE_SHARED = 2048


def for_planes(product: Product, planes: int, context: Context) -> str:
    tall = power_of_two(product.m, 16, 128)
    tiles = [(tall, 128, 64), (tall, 128, 32), (tall, 64, 64), (min(tall, 64), 128, 64), (min(tall, 64), 256, 32)]
    if planes == 1:
        tiles.insert(0, (tall, 256, 64))
    if _tiles(product, *tiles[0][:2]) * _split(product, *tiles[0][:2], context) < context.units * 3 // 4:
        tiles.insert(0, (min(tall, 64), 64, 64))
    settings = []
    for block_m, block_n, block_k in tiles:
        stage_bytes = 2 * planes * (block_m + block_n) * block_k
        stages = max(2, min(5, (context.target.shared_bytes - _SPARE_SHARED) // stage_bytes))
        warps = 8 if block_m * block_n >= 128 * 128 else 4
        settings.append(_knobs(block_m, block_n, block_k, _split(product, block_m, block_n, context), warps, stages))
    choices = {
        "BLOCK_M": (min(tall, 64), tall),
        "BLOCK_N": (64, 128, 256),
        "BLOCK_K": (32, 64),
        "SPLIT": [each for each in _SPLITS if each <= 2 * max(setting["SPLIT"] for setting in settings)],
        "num_warps": (4, 8),
        "num_stages": (2, 3, 4, 5, 6),
    }
    return knob_tables("product_kernel", settings, choices)


def for_floats(product: Product, context: Context) -> str:
    tall, broad = power_of_two(product.m, 16, 64), power_of_two(product.n, 16, 64)
    if not context.target.is_gpu:
        settings = [_knobs(tall, broad, 64, 1, 1, 1), _knobs(min(tall, 32), broad, 128, 1, 1, 1)]
        return knob_tables("product_kernel", settings, dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 128)))
    tiles = [(tall, broad, 32), (min(tall, 32), min(broad, 32), 64)]
    if _tiles(product, tall, broad) < context.units // 2:
        tiles.reverse()
    settings = [_knobs(*tile, _split(product, *tile[:2], context), 4, 3) for tile in tiles]
    choices = {
        **dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 64, 128)),
        "SPLIT": _SPLITS[:3],
        "num_warps": (2, 4, 8),
        "num_stages": (2, 3, 4),
    }
    return knob_tables("product_kernel", settings, choices)


def _tiles(product: Product, block_m: int, block_n: int) -> int:
    return product.batch * ceil_div(product.m, block_m) * ceil_div(product.n, block_n)


def _split(product: Product, block_m: int, block_n: int, context: Context) -> int:
    """As many parts of the summed axis as still run in one wave."""
    tiles = _tiles(product, block_m, block_n)
    fitting = (each for each in _SPLITS if tiles * each <= context.units and product.depth >= each * _LEAST_SHARE)
    return max(fitting, default=1)


def _knobs(*values: int) -> Knobs:
    return dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT", "num_warps", "num_stages"), values, strict=True))
