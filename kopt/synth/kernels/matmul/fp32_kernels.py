"""Matmuls at fp32's or TF32's accuracy: on the operands as they are, or on fp16 planes that were made of them.

The rows of `a`, of `b` and of the result count on through the batch. `write` is the epilogue, which ends in the store.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.synth.codegen.grids import ceil_div, tile_in_band
from kopt.synth.codegen.planes import finite_size, half_scales, split_halves


@triton.jit
def locate_matmul_tile(m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Which matrix of the batch it is in, and its first row and column."""
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    down, across = tile_in_band(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    return tl.program_id(0) // (tiles_m * tiles_n), down * BLOCK_M, across * BLOCK_N


@triton.jit
def own_steps(depth, BLOCK_K: tl.constexpr, SPLIT: tl.constexpr):
    """Where this program's share of the summed axis starts and ends."""
    steps = tl.cdiv(depth, BLOCK_K)
    first = tl.program_id(1) * tl.cdiv(steps, SPLIT)
    return first, tl.minimum(first + tl.cdiv(steps, SPLIT), steps)


@triton.jit
def flush_recent(total, recent, step, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr):
    """Short sums keep rounding small; tensor cores even truncate, which biases a long one.

    Call it before a step's last dot. After that, it would make the compiler wait for every instruction in turn.
    """
    if (step + 1) % (CHUNK // BLOCK_K) == 0:
        total += recent
        recent = tl.zeros(total.shape, tl.float32)
    return total, recent


@triton.jit
def finish_matmul(out, y, item, own_row, column, operands, batch, m, n, write: tl.constexpr, SPLIT: tl.constexpr):
    row = item * m + own_row
    if batch > 1:
        row = tl.where(own_row < m, row, batch * m)
    if SPLIT == 1:
        write(out, y, row, column, operands)
    else:
        part = out + tl.program_id(1).to(tl.int64) * batch * m * n
        tl.store(part + row * n + column, y, mask=(own_row < m) & (column < n))


@triton.jit
def direct_matmul(
    out, operands, batch, m, n, depth, read_a: tl.constexpr, read_b: tl.constexpr, write: tl.constexpr,
    PRECISION: tl.constexpr, CHUNK: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    item, first_m, first_n = locate_matmul_tile(m, n, BLOCK_M, BLOCK_N)
    item = item.to(INDEX)
    own_row = first_m.to(INDEX) + tl.arange(0, BLOCK_M)[:, None]
    column = first_n.to(INDEX) + tl.arange(0, BLOCK_N)[None, :]
    a_row, b_row = item * m + tl.minimum(own_row, m - 1), item * n + column
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    flushed = y
    first, last = own_steps(depth, BLOCK_K, SPLIT)
    for step in range(first, last):
        k = (step * BLOCK_K + tl.arange(0, BLOCK_K)).to(INDEX)
        a, b = read_a(a_row, k[None, :], operands), read_b(b_row, k[:, None], operands)
        if CHUNK:
            flushed, y = flush_recent(flushed, y, step, CHUNK, BLOCK_K)
        y = tl.dot(a, b, y, input_precision=PRECISION)
    if CHUNK:
        y += flushed
    finish_matmul(out, y, item, own_row, column, operands, batch, m, n, write, SPLIT)


@triton.jit
def load_plane(planes, slab, first, row, lane, rows, TMA: tl.constexpr, INDEX: tl.constexpr, BLOCK_K: tl.constexpr):
    if TMA:
        return planes.load([slab * rows + first, lane])
    else:
        corner = planes + slab.to(INDEX) * (rows * 64) + lane
        return tl.load(corner + (row * 64 + tl.arange(0, BLOCK_K)[None, :]))


@triton.jit
def planes_matmul(
    a, b, a_scales, b_scales, out, operands, batch, m, n, depth, write: tl.constexpr,
    PLANES: tl.constexpr, TMA: tl.constexpr, CHUNK: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """`a` and `b` are laid out as `split_rows` leaves them."""
    item, first_m, first_n = locate_matmul_tile(m, n, BLOCK_M, BLOCK_N)
    own_row = first_m.to(INDEX) + tl.arange(0, BLOCK_M)[:, None]
    column = first_n.to(INDEX) + tl.arange(0, BLOCK_N)[None, :]
    a_row = item.to(INDEX) * m + tl.minimum(own_row, m - 1)
    b_row = item.to(INDEX) * n + tl.minimum(column, n - 1)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    flushed = y
    first, last = own_steps(depth, BLOCK_K, SPLIT)
    for step in range(first, last):
        slab, lane = step * BLOCK_K // 64 * PLANES, tl.multiple_of(step * BLOCK_K % 64, 16)
        a_high = load_plane(a, slab, item * m + first_m, a_row, lane, batch * m, TMA, INDEX, BLOCK_K)
        b_high = load_plane(b, slab, item * n + first_n, b_row.T, lane, batch * n, TMA, INDEX, BLOCK_K).T
        if PLANES == 2:
            a_low = load_plane(a, slab + 1, item * m + first_m, a_row, lane, batch * m, TMA, INDEX, BLOCK_K)
            b_low = load_plane(b, slab + 1, item * n + first_n, b_row.T, lane, batch * n, TMA, INDEX, BLOCK_K).T
            y = tl.dot(a_high, b_low, tl.dot(a_low, b_high, y))
        if CHUNK:
            flushed, y = flush_recent(flushed, y, step, CHUNK, BLOCK_K)
        y = tl.dot(a_high, b_high, y)
    if CHUNK:
        y += flushed
    y *= tl.load(a_scales + a_row) * tl.load(b_scales + b_row)
    finish_matmul(out, y, item.to(INDEX), own_row, column, operands, batch, m, n, write, SPLIT)


@triton.jit
def sum_matmul_parts(parts, out, operands, PARTS: tl.constexpr, rows, n, write: tl.constexpr, INDEX: tl.constexpr):
    row = tl.program_id(0).to(INDEX) // tl.cdiv(n, 512) + tl.arange(0, 1)[:, None]
    column = tl.program_id(0).to(INDEX) % tl.cdiv(n, 512) * 512 + tl.arange(0, 512)[None, :]
    part = parts + row * n + column
    y = tl.zeros((1, 512), tl.float32)
    for _ in tl.static_range(PARTS):
        y += tl.load(part, mask=column < n, other=0.0)
        part += rows * n
    write(out, y, row, column, operands)


def launch_matmul(
    kernel: triton.JITFunction, knobs: dict, sum_kernel: triton.JITFunction, planes: tuple, out: torch.Tensor,
    operands: tuple, batch: int, m: int, n: int,
) -> None:  # fmt: skip
    split = knobs["SPLIT"]
    parts = out if split == 1 else out.new_empty((split, batch * m * n), dtype=torch.float32)
    tiles = batch * ceil_div(m, knobs["BLOCK_M"]) * ceil_div(n, knobs["BLOCK_N"])
    kernel[tiles, split](*planes, parts, *operands, **knobs)
    if split > 1:
        sum_kernel[(batch * m * ceil_div(n, 512),)](parts, out, *operands, split)


def describe_planes(planes: tuple, knobs: dict) -> tuple:
    a, b, *scales = planes
    a = TensorDescriptor.from_tensor(a, [knobs["BLOCK_M"], knobs["BLOCK_K"]])
    return a, TensorDescriptor.from_tensor(b, [knobs["BLOCK_N"], knobs["BLOCK_K"]]), *scales


@triton.jit
def row_peaks(
    row, operands, depth, read: tl.constexpr, PARTS: tl.constexpr, INDEX: tl.constexpr, BLOCK_K: tl.constexpr
):
    """The largest finite size in this program's share of each row."""
    peak = tl.zeros((row.shape[0], BLOCK_K), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_K if PARTS > 1 else 0, tl.cdiv(depth, 64) * 64, PARTS * BLOCK_K):
        peak = tl.maximum(peak, finite_size(read(row, start + tl.arange(0, BLOCK_K)[None, :].to(INDEX), operands)))
    return tl.max(peak, axis=1, keep_dims=True)


@triton.jit
def find_row_peaks(
    peaks, operands, rows, depth, read: tl.constexpr,
    PARTS: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    peak = row_peaks(row, operands, depth, read, PARTS, INDEX, BLOCK_K)
    tl.store(peaks + row * PARTS + tl.program_id(1), peak, mask=row < rows)


@triton.jit
def split_rows(
    peaks, planes, scales, operands, rows, depth, read: tl.constexpr, PLANES: tl.constexpr,
    PARTS: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each row as fp16 planes and a power-of-two scale. Slabs of 64 columns make every tile contiguous."""
    row = tl.program_id(0).to(INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    if PARTS > 1:
        shares = tl.load(peaks + row * PARTS + tl.arange(0, PARTS)[None, :], mask=row < rows, other=0.0)
        peak = tl.max(shares, axis=1, keep_dims=True)
    else:
        peak = row_peaks(row, operands, depth, read, PARTS, INDEX, BLOCK_K)
    up, down = half_scales(peak)
    tl.store(scales + row, down, mask=row < rows)
    padded = tl.cdiv(depth, 64) * 64
    for start in range(tl.program_id(1) * BLOCK_K if PARTS > 1 else 0, padded, PARTS * BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :].to(INDEX)
        x = read(row, k, operands) * up
        target = planes + (k // 64 * (PLANES * rows) + row) * 64 + k % 64
        inside = (row < rows) & (k < padded)
        if PLANES == 2:
            high, low = split_halves(x)
            tl.store(target, high, mask=inside)
            tl.store(target + rows * 64, low, mask=inside)
        else:
            tl.store(target, x.to(tl.float16), mask=inside)


def launch_split_rows(
    kernel: triton.JITFunction, knobs: dict, peaks_kernel: triton.JITFunction | None, planes: torch.Tensor,
    scales: torch.Tensor, operands: tuple, programs: int, parts: int,
) -> None:  # fmt: skip
    peaks = None
    if peaks_kernel is not None:
        peaks = scales.new_empty((len(scales), parts))
        peaks_kernel[programs, parts](peaks, *operands, **knobs)
    kernel[programs, parts](peaks, planes, scales, *operands, **knobs)
