"""A head and its loss, a chunk of rows at a time. The chunk's logits become their own gradient, where they lie.

`finish(z, column, operands)` turns the matmul's result into logits, and gives their slope too. Each row has three
`statistics`: its log-sum-exp, its logit at `index`, and its weighted sum. `cotangents` are laid out in the same way.
"""
# mypy: allow-untyped-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.synth.codegen.grids import ceil_div, power_of_two, tile_in_band


def chunks_of(rows: int, least: int) -> list[slice]:
    """Each adds to the weight's gradient, so few and large ones are the quickest and round the least."""
    count = min(max(least, ceil_div(rows, 4096) * least // 2), 4 * least)
    size = ceil_div(rows, count * 16) * 16
    return [slice(first, first + size) for first in range(0, rows, size)]


def add_head_gradients(
    logits: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, gradients: tuple, part: slice,
    scales: torch.Tensor | None,
) -> None:  # fmt: skip
    """`logits` holds their gradient, less each row's factor in `scales`. Any of the `gradients` may be None."""
    for_x, for_weight, for_bias = gradients
    if for_x is not None:
        torch.mm(logits, weight, out=for_x[part])
    if for_weight is not None:
        torch.addmm(for_weight, logits.T, x, beta=int(part.start > 0), out=for_weight)
    if for_bias is not None:
        scales = logits.new_ones(len(logits)) if scales is None else scales.to(logits.dtype)
        torch.addmv(for_bias, logits.T, scales, beta=int(part.start > 0), out=for_bias)


@triton.jit
def differentiate_logits(
    logits, index, cotangents, statistics, operands, classes, padded, finish: tl.constexpr, weigh: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a row. Without `cotangents` it only reads."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * padded
    target = tl.load(index + row)
    tl.device_assert((target >= 0) & (target < classes), "index out of range")
    top = float("-inf")
    masses = tl.zeros((BLOCK,), tl.float32)
    picked, totals = masses, masses
    for start in range(0, classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = finish(tl.load(logits + column, mask=column < padded, other=0.0).to(tl.float32), column, operands)[0]
        picked = tl.where(column == target.to(tl.int32), z, picked)
        if weigh is not None:
            totals += tl.where(column < classes, weigh(z, column, operands), 0.0)
        z = tl.where(column < classes, z, float("-inf"))
        higher = tl.maximum(tl.maximum(top, tl.max(z)), -3e38)
        masses = masses * tl.exp(top - higher) + tl.exp2((z - higher) * 1.4426950408889634)
        top = higher
    mass = tl.sum(masses)
    tl.store(statistics + 3 * row, top + tl.log(mass))
    tl.store(statistics + 3 * row + 1, tl.sum(picked))
    tl.store(statistics + 3 * row + 2, tl.sum(totals))
    if cotangents is not None:
        spread, own = tl.load(cotangents + 3 * row) / mass, tl.load(cotangents + 3 * row + 1)
        # From the end, which is what the cache still holds.
        for step in range(tl.cdiv(padded, BLOCK)):
            column = (tl.cdiv(padded, BLOCK) - 1 - step) * BLOCK + tl.arange(0, BLOCK)
            given = tl.load(logits + column, mask=column < padded, other=0.0)
            z, slope = finish(given.to(tl.float32), column, operands)
            gradient = spread * tl.exp2((z - top) * 1.4426950408889634)
            gradient += tl.where(column == target.to(tl.int32), own, 0.0)
            if weigh is not None:
                gradient += weigh(tl.load(cotangents + 3 * row + 2), column, operands)
            tl.store(logits + column, tl.where(column < classes, gradient * slope, 0.0), mask=column < padded)


def launch_head_in_chunks(
    kernel: triton.JITFunction, knobs: dict, x: torch.Tensor, weight: torch.Tensor, index: torch.Tensor,
    cotangents: torch.Tensor | None, statistics: torch.Tensor, gradients: tuple, operands: tuple, chunks: int,
) -> None:  # fmt: skip
    parts = chunks_of(len(x), chunks)
    room = x.new_empty((len(x[parts[0]]), len(weight)))
    for part in parts:
        rows = x[part]
        logits = torch.mm(rows, weight.T, out=room[: len(rows)])
        given = (logits, index[part], None if cotangents is None else cotangents[part], statistics[part])
        kernel[(len(rows),)](*given, *operands, **knobs, debug=True, sanitize_overflow=False)
        add_head_gradients(logits, rows, weight, gradients, part, None)


@triton.jit(do_not_specialize=["rows"])
def exponentiate_logits(
    x, weight, powers, tiles, rows, operands, classes, padded, depth, finish: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Stores `exp(logit - level)` in bf16, which has the range for it. `tiles` gets each tile's sum, and its level.

    Levels are multiples of 80, so that those of a row are nearly always the same, and nothing is then read again.
    """
    tiles_m, tiles_n = tl.cdiv(rows, BLOCK_M), tl.cdiv(padded, BLOCK_N)
    # With a counter of its own, the epilogue shares nothing with the loads, which then run ahead into the next tile.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        across, down = tile_in_band(tile, tiles_n, tiles_m)
        z = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(depth, BLOCK_K)):
            z = tl.dot(x.load([down * BLOCK_M, step * BLOCK_K]), weight.load([across * BLOCK_N, step * BLOCK_K]).T, z)

        finished += tl.num_programs(0)
        across, down = tile_in_band(finished, tiles_n, tiles_m)
        row, column = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        z, slope = finish(z, column, operands)
        if classes % BLOCK_N != 0:
            z = tl.where(column < classes, z, float("-inf"))
        level = tl.floor((tl.maximum(tl.max(z, 1), -3e38) + 32.0) / 80.0) * 80.0
        level = tl.where(tl.abs(level) > 1e7, tl.maximum(tl.max(z, 1), -3e38), level)
        z = tl.exp2((z - level[:, None]) * 1.4426950408889634)
        tl.store(tiles + 2 * row * tiles_n + across, tl.sum(z, 1), mask=row < rows)
        tl.store(tiles + (2 * row + 1) * tiles_n + across, level, mask=row < rows)
        powers.store([down * BLOCK_M, across * BLOCK_N], (z * slope).to(tl.bfloat16))


@triton.jit
def settle_powers(
    x, weight, powers, tiles, index, cotangents, statistics, scales, scaled, operands,
    TILE: tl.constexpr, TILES: tl.constexpr, classes, padded, depth, finish: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Makes a row of `powers` its gradient, less a factor. That goes to `scales`, and times `x` to `scaled`."""
    row, count, tile = tl.program_id(0).to(tl.int64), tl.cdiv(padded, TILE), tl.arange(0, TILES)
    powers += row * padded
    tiles += 2 * row * count
    levels = tl.load(tiles + count + tl.minimum(tile, count - 1))
    top = tl.max(levels)
    mass = tl.sum(tl.load(tiles + tile, mask=tile < count, other=0.0) * tl.exp(levels - top))
    if tl.min(levels) < top:
        for start in range(0, padded, BLOCK):
            column = start + tl.arange(0, BLOCK)
            level = tl.load(tiles + count + tl.minimum(column // TILE, count - 1))
            is_low = (level < top) & (column < padded)
            tl.store(powers + column, tl.load(powers + column, mask=is_low) * tl.exp(level - top), mask=is_low)
        tl.debug_barrier()

    target, scale = tl.load(index + row), tl.load(cotangents + 3 * row) / mass
    tl.device_assert((target >= 0) & (target < classes), "index out of range")
    target = tl.minimum(tl.maximum(target, 0), classes - 1)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, depth, BLOCK):
        k = start + tl.arange(0, BLOCK)
        own = tl.load(x + row * depth + k, mask=k < depth, other=0.0).to(tl.float32)
        products += own * tl.load(weight + target * depth + k, mask=k < depth, other=0.0).to(tl.float32)
        tl.store(scaled + row * depth + k, own * scale, mask=k < depth)
    picked, slope = finish(tl.sum(products), target, operands)
    tl.store(powers + target, (tl.exp(picked - top) - mass) * slope)
    tl.store(scales + row, scale)
    tl.store(statistics + 3 * row, top + tl.log(mass))
    tl.store(statistics + 3 * row + 1, picked)
    tl.store(statistics + 3 * row + 2, 0.0)


def launch_exponentiate(
    kernel: triton.JITFunction, knobs: dict, x: torch.Tensor, weight: torch.Tensor, powers: torch.Tensor,
    tiles: torch.Tensor, operands: tuple, units: int,
) -> None:  # fmt: skip
    tall, broad, deep = (knobs[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K"))
    blocks = (x, [tall, deep]), (weight, [broad, deep]), (powers, [tall, broad])
    described = [TensorDescriptor.from_tensor(*each) for each in blocks]
    kernel[(min(units, ceil_div(len(x), tall) * tiles.shape[2]),)](*described, tiles, len(x), *operands, **knobs)


def launch_head_as_powers(
    launch: Callable, kernel: triton.JITFunction, knobs: dict, settle_kernel: triton.JITFunction, x: torch.Tensor,
    weight: torch.Tensor, index: torch.Tensor, cotangents: torch.Tensor, statistics: torch.Tensor, scales: torch.Tensor,
    gradients: tuple, operands: tuple, chunks: int, units: int,
) -> None:  # fmt: skip
    """The gradient of `x` is left without each row's factor."""
    parts, broad = chunks_of(len(x), chunks), knobs["BLOCK_N"]
    across = ceil_div(len(weight), broad)
    x, weight = (each.clone() if each.data_ptr() % 16 else each for each in (x, weight))
    scaled_room = torch.empty_like(x[parts[0]])
    room, tiles = x.new_empty((len(scaled_room), len(weight))), scales.new_empty((len(scaled_room), 2, across))
    for part in parts:
        rows = x[part]
        powers, scaled = room[: len(rows)], scaled_room[: len(rows)]
        launch(kernel, knobs, rows, weight, powers, tiles, operands, units)
        settle_kernel[(len(rows),)](
            rows, weight, powers, tiles, index[part], cotangents[part], statistics[part], scales[part], scaled,
            *operands, broad, power_of_two(across), debug=True, sanitize_overflow=False,
        )  # fmt: skip
        add_head_gradients(powers, scaled, weight, gradients, part, scales[part])
