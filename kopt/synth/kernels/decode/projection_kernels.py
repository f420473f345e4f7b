"""A few rows times large weights, which only stream through once.

`parts` lists matrices, each as a tensor, an offset and a count of columns. Their results follow each other in `out`.
A gated layer has one part, and a `second` that is like it. `fetch` loads what `finish`, the epilogue, reads.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.kernels.decode.overlap_kernels import let_next_start, overlap_options, prefetch_lines, wait_for_earlier


@triton.jit
def locate_columns(parts, BLOCK_N: tl.constexpr):
    """This program's matrix, its first column there, how many that has, and how many the matrices before it have."""
    weight, first = parts[0][0] + parts[0][1], tl.program_id(0) * BLOCK_N
    count, before = tl.full((), parts[0][2], tl.int32), tl.zeros((), tl.int32)
    for at in tl.static_range(1, len(parts)):
        is_later = first >= count
        weight = tl.where(is_later, parts[at][0] + parts[at][1], weight)
        first -= tl.where(is_later, tl.cdiv(count, BLOCK_N) * BLOCK_N, 0)
        before += tl.where(is_later, count, 0)
        count = tl.where(is_later, parts[at][2], count)
    return weight, first, count, before


@triton.jit
def project_vectors(
    out, operands, parts, second, stride, rows: tl.constexpr, depth,
    read_weights: tl.constexpr, read: tl.constexpr, fetch_weights: tl.constexpr, fetch: tl.constexpr,
    finish: tl.constexpr, OVERLAPS: tl.constexpr, IS_CONSTANT: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program holds its columns' weights whole, in registers. `read` gives a row of the input, after its norm."""
    let_next_start(OVERLAPS)
    wait_for_earlier(OVERLAPS and not IS_CONSTANT)
    weight, first, count, before = locate_columns(parts, BLOCK_N)
    own = first + tl.arange(0, BLOCK_N)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    offsets = tl.minimum(own, count - 1).to(INDEX) * stride + k
    weights = tl.load(weight + offsets, mask=k < depth, other=0.0, eviction_policy="evict_first")
    if second is not None:
        others = tl.load(second[0] + second[1] + offsets, mask=k < depth, other=0.0, eviction_policy="evict_first")
    gains = read_weights(k, operands)
    biases = fetch_weights(before + own, own < count, operands)
    wait_for_earlier(OVERLAPS and IS_CONSTANT)
    for row in tl.static_range(rows):
        fetched = fetch(row, before + own, own < count, True, biases, operands)
        x = read(row, k, gains, operands)
        y = tl.sum(weights.to(tl.float32) * x, 1, keep_dims=True)
        z = y if second is None else tl.sum(others.to(tl.float32) * x, 1, keep_dims=True)
        result = finish(y, z, row, before + own, own < count, True, biases, fetched, operands)
        tl.store(out + before * rows + row * count + own, result, mask=own < count)


@triton.jit
def project_rows(
    x, out, operands, parts, second, stride, x_stride, rows, depth,
    fetch_weights: tl.constexpr, fetch: tl.constexpr, finish: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAPS: tl.constexpr, IS_CONSTANT: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SHARES: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """Up to 16 rows, on tensor cores. A tile is too small for several warps, so they take SHARES of the summed axis.

    The first AHEAD bytes of each column are prefetched.
    """
    let_next_start(OVERLAPS)
    weight, first, count, before = locate_columns(parts, BLOCK_N)
    own = first + tl.arange(0, BLOCK_N)[:, None]
    columns = tl.minimum(own, count - 1).to(INDEX) * stride
    if OVERLAPS and AHEAD:
        line = tl.arange(0, AHEAD // 128)[None, :] * (1024 // weight.dtype.element_ty.primitive_bitwidth)
        line = tl.minimum(line, depth - 1)
        prefetch_lines(weight + columns + line)
        if second is not None:
            prefetch_lines(second[0] + second[1] + columns + line)
    wait_for_earlier(OVERLAPS and not IS_CONSTANT)
    biases = fetch_weights(before + own, own < count, operands)
    wait_for_earlier(OVERLAPS and IS_CONSTANT)
    row = tl.arange(0, 16)[None, :]
    fetched = fetch(row, before + own, own < count, row < rows, biases, operands)
    share = tl.arange(0, SHARES)[:, None, None] * (BLOCK_K // SHARES)
    y = tl.zeros((SHARES, BLOCK_N, 16), tl.float32)
    z = y
    for start in range(0, depth, BLOCK_K):
        k = start + share + tl.arange(0, BLOCK_K // SHARES)[None, None, :]
        has_k = (k < depth) | (depth % BLOCK_K == 0)
        given = tl.load(x + row.T[None] * x_stride + k, mask=has_k & (row.T[None] < rows), other=0.0).trans(0, 2, 1)
        weights = tl.load(weight + columns[None] + k, mask=has_k, other=0.0, eviction_policy="evict_first")
        y = tl.dot(weights, given, y, input_precision=PRECISION)
        if second is not None:
            others = second[0] + second[1] + columns[None] + k
            weights = tl.load(others, mask=has_k, other=0.0, eviction_policy="evict_first")
            z = tl.dot(weights, given, z, input_precision=PRECISION)
    result = finish(tl.sum(y, 0), tl.sum(z, 0), row, before + own, own < count, row < rows, biases, fetched, operands)
    tl.store(out + before * rows + row * count + own, result, mask=(own < count) & (row < rows))


def launch_projection(
    kernel: triton.JITFunction, knobs: dict, tensors: tuple, operands: tuple, counts: tuple,
    overlaps: bool, checks: bool,
) -> None:  # fmt: skip
    programs = sum(ceil_div(count, knobs["BLOCK_N"]) for count in counts)
    kernel[(programs,)](*tensors, *operands, **knobs, **overlap_options(overlaps, checks))


@triton.jit
def prepare_rows(
    out, operands, depth, read_weights: tl.constexpr, read: tl.constexpr, OVERLAPS: tl.constexpr, BLOCK_K: tl.constexpr
):
    """For several rows, the norm runs once, and not again in every program that reads it."""
    let_next_start(OVERLAPS)
    k = tl.arange(0, BLOCK_K)[None, :]
    gains = read_weights(k, operands)
    wait_for_earlier(OVERLAPS)
    tl.store(out + tl.program_id(0) * depth + k, read(tl.program_id(0), k, gains, operands), mask=k < depth)


def launch_prepare_rows(
    kernel: triton.JITFunction, knobs: dict, out: object, operands: tuple, rows: int, overlaps: bool, checks: bool
) -> None:
    kernel[(rows,)](out, *operands, **knobs, **overlap_options(overlaps, checks))
