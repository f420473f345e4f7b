"""Statistics of each row of `x @ weight.T`, taken tile by tile, and single elements of it, computed anew.

`finish(z, row, column, operands)` turns the matmul's result into logits: bias, temperature, soft cap.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.synth.codegen.grids import ceil_div, power_of_two


@triton.jit
def quick_tanh(x):
    """One instruction, with a relative error of at most 2**-11."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def load_head_block(
    matrix, first, k, rows, depth, stride,
    TMA: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    if TMA:
        return matrix.load([first, k])
    else:
        row = tl.minimum(first + tl.arange(0, BLOCK), rows - 1).to(INDEX)[:, None]
        lane = k + tl.arange(0, BLOCK_K)[None, :]
        return tl.load(matrix + row * stride + lane, mask=lane < depth, other=0.0)


@triton.jit
def locate_head_tile(tile, tiles_m, tiles_n, BAND: tl.constexpr):
    """Rows vary fastest, within a band of them that stays in L2. So each band reads the weight from memory once."""
    if BAND == 0:
        return tile % tiles_m, tile // tiles_m
    else:
        first = tile // (BAND * tiles_n) * BAND
        height = tl.minimum(tiles_m - first, BAND)
        return first + tile % (BAND * tiles_n) % height, tile % (BAND * tiles_n) // height


@triton.jit
def multiply_head_tile(
    x, weight, down, across, rows, classes, depth, strides,
    TMA: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    z = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(depth, BLOCK_K)):
        k = step * BLOCK_K
        a = load_head_block(x, down * BLOCK_M, k, rows, depth, strides[0], TMA, INDEX, BLOCK_M, BLOCK_K)
        b = load_head_block(weight, across * BLOCK_N, k, classes, depth, strides[1], TMA, INDEX, BLOCK_N, BLOCK_K)
        z = tl.dot(a, b.T, z, input_precision="ieee")
    return z


@triton.jit
def reduce_logit_tile(
    z, parts, operands, down, across, rows, classes, finish: tl.constexpr, weigh: tl.constexpr,
    IS_RAGGED: tl.constexpr, PEAK: tl.constexpr, EXPECTED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    row = (down * z.shape[0] + tl.arange(0, z.shape[0])).to(INDEX)
    column = (across * z.shape[1] + tl.arange(0, z.shape[1])[None, :]).to(INDEX)
    part = parts + tl.cast(across, INDEX) * rows + row
    plane = tl.cast(tl.cdiv(classes, z.shape[1]), INDEX) * rows
    has_row, has_column = row < rows, column < classes if IS_RAGGED else True
    z = finish(z, row[:, None], column, operands)
    if weigh is not None:
        tl.store(part + plane, tl.sum(tl.where(has_column, weigh(z, column, operands), 0.0), 1), mask=has_row)
    z = tl.where(has_column, z, float("-inf"))
    peak = tl.max(z, 1)
    level = tl.where(peak == float("-inf"), 0.0, peak) * 1.4426950408889634  # a mask may hide a whole tile
    powers = tl.exp2(z * 1.4426950408889634 - level[:, None])
    mass = tl.sum(powers, 1)
    tl.store(part, (level + tl.log2(mass)) * 0.6931471805599453, mask=has_row)
    if EXPECTED:
        tl.store(part + 2 * plane, tl.sum(tl.where(has_column, powers * z, 0.0), 1) / mass, mask=has_row)
    if PEAK:
        best = tl.min(tl.where(z == peak[:, None], column, classes - 1), 1).to(tl.int32)
        tl.store(part + 3 * plane, peak, mask=has_row)
        tl.store(part + 4 * plane, best.to(tl.float32, bitcast=True), mask=has_row)


@triton.jit
def reduce_logits(
    x, weight, parts, operands, rows, classes, depth, strides, finish: tl.constexpr, weigh: tl.constexpr,
    BAND: tl.constexpr, PEAK: tl.constexpr, EXPECTED: tl.constexpr, TMA: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`parts` gets five planes, with a row for each tile of classes, as `merge_logits` lists them."""
    tiles_m, whole = tl.cdiv(rows, BLOCK_M), classes // BLOCK_N
    program, programs = tl.program_id(0), tl.num_programs(0)
    # With a counter of its own, the epilogue shares nothing with the loads, which then run ahead into the next tile.
    finished = program - programs
    for tile in tl.range(program, tiles_m * whole, programs, flatten=TMA):
        down, across = locate_head_tile(tile, tiles_m, whole, BAND // BLOCK_M)
        z = multiply_head_tile(
            x, weight, down, across, rows, classes, depth, strides, TMA, INDEX, BLOCK_M, BLOCK_N, BLOCK_K
        )
        finished += programs
        down, across = locate_head_tile(finished, tiles_m, whole, BAND // BLOCK_M)
        reduce_logit_tile(z, parts, operands, down, across, rows, classes, finish, weigh, False, PEAK, EXPECTED, INDEX)
    # The last classes need a mask, and Triton 3.6 cannot flatten a loop with a branch. They go to the idlest programs.
    if classes % BLOCK_N != 0:
        for at in range(programs - 1 - program, tiles_m, programs):
            y = multiply_head_tile(
                x, weight, at, whole, rows, classes, depth, strides, TMA, INDEX, BLOCK_M, BLOCK_N, BLOCK_K
            )
            reduce_logit_tile(y, parts, operands, at, whole, rows, classes, finish, weigh, True, PEAK, EXPECTED, INDEX)


@triton.jit
def merge_logits(
    parts, statistics, best, operands, tiles, BLOCK_TILES: tl.constexpr, BLOCK_ROWS: tl.constexpr, rows,
    TOTAL: tl.constexpr, PEAK: tl.constexpr, EXPECTED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`statistics` gets the log-sum-exp, the weighted sum, the mean under the softmax, and the peak at `best`."""
    row = tl.program_id(0).to(INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    tile = tl.arange(0, BLOCK_TILES).to(INDEX)[:, None]
    part, plane = parts + tile * rows + row[None, :], tl.cast(tiles, INDEX) * rows
    inside = (tile < tiles) & (row[None, :] < rows)
    levels = tl.load(part, mask=inside, other=float("-inf"))
    level = tl.max(levels, 0)
    level = tl.where(level == float("-inf"), 0.0, level)
    shares = tl.exp(levels - level[None, :])
    mass = tl.sum(shares, 0)
    tl.store(statistics + row, level + tl.log(mass), mask=row < rows)
    if TOTAL:
        tl.store(statistics + rows + row, tl.sum(tl.load(part + plane, mask=inside, other=0.0), 0), mask=row < rows)
    if EXPECTED:
        moment = tl.sum(shares * tl.load(part + 2 * plane, mask=inside, other=0.0), 0)
        tl.store(statistics + 2 * rows + row, moment / mass, mask=row < rows)
    if PEAK:
        peaks = tl.load(part + 3 * plane, mask=inside, other=float("-inf"))
        places = tl.load(part + 4 * plane, mask=inside, other=0.0).to(tl.int32, bitcast=True)
        peak = tl.max(peaks, 0)
        tl.store(statistics + 3 * rows + row, tl.where(mass == mass, peak, mass), mask=row < rows)
        place = tl.min(tl.where(inside & ~(peaks < peak[None, :]), places, 2**31 - 1), 0)
        tl.store(best + row, place, mask=row < rows)


def launch_reduce_logits(
    kernel: triton.JITFunction, knobs: dict, merge_kernel: triton.JITFunction, x: torch.Tensor, weight: torch.Tensor,
    statistics: torch.Tensor, best: torch.Tensor, operands: tuple, planes: int, units: int, tma: bool,
) -> None:  # fmt: skip
    rows, across = len(x), ceil_div(len(weight), knobs["BLOCK_N"])
    parts = statistics.new_empty((planes, across, rows))
    programs = ceil_div(rows, knobs["BLOCK_M"]) * across
    if tma:
        x, weight = (each.clone() if each.data_ptr() % 16 else each for each in (x, weight))
        x = TensorDescriptor.from_tensor(x, [knobs["BLOCK_M"], knobs["BLOCK_K"]])
        weight = TensorDescriptor.from_tensor(weight, [knobs["BLOCK_N"], knobs["BLOCK_K"]])
        shared_bytes = 2 * knobs["num_stages"] * (knobs["BLOCK_M"] + knobs["BLOCK_N"]) * knobs["BLOCK_K"]
        is_half = knobs["BLOCK_M"] * knobs["BLOCK_N"] <= 128 * 128 and shared_bytes <= 110 * 1024
        programs = min(programs, 2 * units if is_half else units)
    kernel[(programs,)](x, weight, parts, *operands, **knobs)
    block_tiles = power_of_two(across)
    block_rows = power_of_two(4096 // block_tiles, 1, 64)
    merge_kernel[(ceil_div(rows, block_rows),)](parts, statistics, best, *operands, across, block_tiles, block_rows)


@triton.jit
def pick_logits(
    x, weight, index, picked, shares, operands, count, picks, classes, depth, strides, ignored,
    finish: tl.constexpr, weigh: tl.constexpr, WRAPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each row has `picks` indices. `shares` gets each one's weight in a loss, which is zero where it is `ignored`."""
    at = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row, column = at // picks, tl.load(index + at * strides[2], mask=at < count, other=0).to(tl.int64)
    counts = at < count
    if ignored is not None:
        counts &= column != ignored
    if WRAPS:
        column = tl.where(column < 0, column + classes, column)
    tl.device_assert((column >= 0) & (column < classes), "index out of range", mask=counts)
    counts &= (column >= 0) & (column < classes)
    column = tl.where(counts, column, 0)
    products = tl.zeros((BLOCK_ROWS, BLOCK_K), tl.float32)
    for start in range(0, depth, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(x + row * strides[0] + k, mask=counts & (k < depth), other=0.0)
        b = tl.load(weight + column * strides[1] + k, mask=counts & (k < depth), other=0.0)
        products += a.to(tl.float32) * b.to(tl.float32)
    tl.store(picked + at, finish(tl.sum(products, 1, keep_dims=True), row, column, operands), mask=at < count)
    tl.store(shares + at, tl.where(counts, weigh(1.0, column, operands), 0.0), mask=at < count)


def launch_pick_logits(kernel: triton.JITFunction, knobs: dict, tensors: tuple, operands: tuple, count: int) -> None:
    grid = (ceil_div(count, knobs["BLOCK_ROWS"]),)
    kernel[grid](*tensors, *operands, **knobs, debug=True, sanitize_overflow=False)
