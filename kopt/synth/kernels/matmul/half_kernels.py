"""16-bit matmuls of one input with several weights, which are read where they lie.

A launch has parts. Each has one weight, or two whose results a gate combines, and its own epilogue and results. A part
is described by its width, the strides of its weights, and two generated functions: `fetch` loads what the epilogue
needs, and `finish` computes and stores. A matrix is a pointer or a descriptor.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div, tile_in_band
from kopt.synth.kernels.decode.overlap_kernels import prefetch_lines
from kopt.synth.kernels.layers.tile_kernels import (
    await_inputs,
    describe_if_aligned,
    is_below,
    release_next,
)


@triton.jit
def load_factor(
    matrix, strides, first, k, count, depth, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, INDEX: tl.constexpr
):
    """A tile whose rows run along the summed axis."""
    if not isinstance(matrix, tl.tensor_descriptor):
        row, lane = first.to(INDEX) + tl.arange(0, BLOCK)[:, None], k.to(INDEX) + tl.arange(0, BLOCK_K)[None, :]
        inside = is_below(row, count, BLOCK) & is_below(lane, depth, BLOCK_K)
        return tl.load(matrix + row * strides[0] + lane * strides[1], mask=inside, other=0.0)
    elif strides[1] == 1:
        return matrix.load([first, k])
    else:
        return matrix.load([k, first]).T


@triton.jit
def multiply_tile(
    a, weights, outs, sums, operands, tile, rows, depth, a_stride, sum_strides,
    WIDTH: tl.constexpr, strides, fetch: tl.constexpr, finish: tl.constexpr,
    RELEASES: tl.constexpr, INDEX: tl.constexpr, EARLY: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    down, across = tile_in_band(tile, tl.cdiv(rows, BLOCK_M), tl.cdiv(WIDTH, BLOCK_N))
    corner = (down * BLOCK_M, across * BLOCK_N)
    row = corner[0].to(INDEX) + tl.arange(0, BLOCK_M)[:, None]
    column = corner[1] + tl.arange(0, BLOCK_N)[None, :]
    has_row, has_column = is_below(row, rows, BLOCK_M), is_below(column, WIDTH, BLOCK_N)
    if EARLY and SPLIT == 1:
        fetched = fetch(row, column, has_row, has_column, operands)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    gated = y
    for step in range(tl.program_id(1) if SPLIT > 1 else 0, tl.cdiv(depth, BLOCK_K), SPLIT):
        k = step * BLOCK_K
        x = load_factor(a, (a_stride, 1), corner[0], k, rows, depth, BLOCK_M, BLOCK_K, INDEX)
        y = tl.dot(x, load_factor(weights[0], strides, corner[1], k, WIDTH, depth, BLOCK_N, BLOCK_K, INDEX).T, y)
        if len(weights) == 2:
            other = load_factor(weights[1], strides, corner[1], k, WIDTH, depth, BLOCK_N, BLOCK_K, INDEX)
            gated = tl.dot(x, other.T, gated)
    release_next(RELEASES)
    if SPLIT > 1:
        own = sums + tl.program_id(1).to(tl.int64) * sum_strides[0] + row.to(tl.int64) * sum_strides[1] + column
        tl.store(own, y, mask=has_row & has_column)
        if len(weights) == 2:
            tl.store(own + tl.cdiv(WIDTH, 16) * 16, gated, mask=has_row & has_column)
    else:
        if not EARLY:
            fetched = fetch(row, column, has_row, has_column, operands)
        finish(outs, y, gated, fetched, corner, row, column, has_row, has_column, operands)


@triton.jit
def prefetch_weights(spans, line, programs):
    """The first `programs` bring them into L2, a line for each of `line`. A span is a pointer and a count."""
    STEP: tl.constexpr = 64 * line.shape[0]
    if tl.program_id(0) < programs:
        for at in tl.static_range(len(spans)):
            for first in range(tl.program_id(0) * STEP, spans[at][1], programs * STEP):
                prefetch_lines(spans[at][0] + tl.minimum(first + line * 64, spans[at][1] - 1))


@triton.jit
def half_matmul(
    a, weights, outs, sums, operands, rows, live_rows, depth, a_stride, sum_strides, sum_starts, parts, spans, units,
    IS_DEPENDENT: tl.constexpr, INDEX: tl.constexpr,
    LIBRARY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT: tl.constexpr,
    PERSISTENT: tl.constexpr = 0, TMA: tl.constexpr = 0, EARLY: tl.constexpr = 0,
):  # fmt: skip
    """`live_rows` may point to a count that is less than `rows`. With `SPLIT`, it leaves its `sums` to be finished."""
    prefetch_weights(spans, tl.arange(0, 128), tl.minimum(tl.num_programs(0), units))
    await_inputs(IS_DEPENDENT)
    count = rows if live_rows is None else tl.load(live_rows)
    first = tl.program_id(0)
    for part in tl.static_range(len(parts)):
        # The two weights of a gate share a tile's columns.
        tiles = tl.cdiv(count, BLOCK_M) * tl.cdiv(parts[part][0], BLOCK_N // len(weights[part]))
        own_sums = sums + sum_starts[part] if SPLIT > 1 else sums
        if PERSISTENT:
            for tile in tl.range(first, tiles, tl.num_programs(0), flatten=True):
                multiply_tile(
                    a, weights[part], outs[part], own_sums, operands, tile, count, depth, a_stride, sum_strides,
                    *parts[part], False, INDEX, False, SPLIT, BLOCK_M, BLOCK_N // len(weights[part]), BLOCK_K,
                )  # fmt: skip
            first = (first + tl.num_programs(0) - tiles % tl.num_programs(0)) % tl.num_programs(0)
        else:
            if (first >= 0) & (first < tiles):
                multiply_tile(
                    a, weights[part], outs[part], own_sums, operands, first, count, depth, a_stride, sum_strides,
                    *parts[part], IS_DEPENDENT, INDEX, EARLY, SPLIT,
                    BLOCK_M, BLOCK_N // len(weights[part]), BLOCK_K,
                )  # fmt: skip
            first -= tiles


@triton.jit
def finish_sums(
    outs, sums, SPLIT: tl.constexpr, operands, rows, live_rows, sum_strides, sum_starts, parts, gates,
    IS_DEPENDENT: tl.constexpr, INDEX: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The epilogue by itself: after the library's matmul, or after one whose summed axis was split."""
    await_inputs(IS_DEPENDENT)
    release_next(IS_DEPENDENT)
    count = rows if live_rows is None else tl.load(live_rows)
    row = tl.program_id(0).to(INDEX) * 16 + tl.arange(0, 16)[:, None]
    across = tl.program_id(1)
    for part in tl.static_range(len(parts)):
        if (across >= 0) & (across * BLOCK_N < parts[part][0]) & (tl.program_id(0) * 16 < count):
            corner = (tl.program_id(0) * 16, across * BLOCK_N)
            column = corner[1] + tl.arange(0, BLOCK_N)[None, :]
            has_row, has_column = row < count, is_below(column, parts[part][0], BLOCK_N)
            fetched = parts[part][2](row, column, has_row, has_column, operands)
            own = sums + row.to(tl.int64) * sum_strides[1] + sum_starts[part] + column
            y = tl.zeros((16, BLOCK_N), tl.float32)
            gated = y
            for _ in tl.static_range(SPLIT):
                y += tl.load(own, mask=has_row & has_column, other=0.0)
                if gates[part]:
                    gated += tl.load(own + tl.cdiv(parts[part][0], 16) * 16, mask=has_row & has_column, other=0.0)
                own += sum_strides[0]
            parts[part][3](outs[part], y, gated, fetched, corner, row, column, has_row, has_column, operands)
        across -= tl.cdiv(parts[part][0], BLOCK_N)


def describe_weight(weight: torch.Tensor, block_n: int, block_k: int) -> object:
    if weight.stride(1) == 1:
        return describe_if_aligned(weight, [block_n, block_k])
    return describe_if_aligned(weight.t(), [block_k, block_n])


def launch_half_matmul(
    kernel: triton.JITFunction, knobs: dict, finish_kernel: triton.JITFunction, finish_width: int, a: torch.Tensor,
    weights: tuple, outs: tuple, addends: tuple | None, operands: tuple, units: int, options: tuple,
) -> None:  # fmt: skip
    """`weights` and `outs` have a tuple for each part. `addends` are given if epilogues add those, and do no more."""
    all_weights, all_outs = ([each for part in parts for each in part] for parts in (weights, outs))
    if knobs["LIBRARY"] and addends is not None:
        for weight, out, addend in zip(all_weights, all_outs, addends, strict=True):
            if addend is None:
                torch.mm(a, weight.t(), out=out)
            else:
                torch.addmm(addend, a, weight.t(), out=out)
        return
    rows, split, sums = len(a), 1 if knobs["LIBRARY"] else knobs["SPLIT"], None
    widths = [ceil_div(len(weight), 16) * 16 for weight in all_weights]
    if knobs["LIBRARY"]:
        sums = a.new_empty((rows, sum(widths)))
        for weight, own in zip(all_weights, sums.split(widths, 1), strict=True):
            torch.mm(a, weight.t(), out=own[:, : len(weight)])
    else:
        sums = a.new_empty((split, rows, sum(widths)), dtype=torch.float32) if split > 1 else None
        block_m, block_k, tma = knobs["BLOCK_M"], knobs["BLOCK_K"], knobs.get("TMA", 0)
        factors, results, tiles = [describe_if_aligned(a, [block_m, block_k]) if tma else a], [], 0
        for own_weights, own_outs in zip(weights, outs, strict=True):
            block_n, width = knobs["BLOCK_N"] // len(own_weights), len(own_weights[0])
            factors += [describe_weight(each, block_n, block_k) if tma else each for each in own_weights]
            for out in own_outs:
                is_described = tma == 2 and split == 1 and out.shape[1] == width
                results.append(describe_if_aligned(out, [block_m, block_n]) if is_described else out)
            tiles += ceil_div(rows, block_m) * ceil_div(width, block_n)
        programs = min(tiles, units * knobs.get("PERSISTENT", 0) or tiles)
        kernel[programs, split](*factors, *results, sums, *operands, **knobs, **dict(options))
    if sums is not None:
        grid = ceil_div(rows, 16), sum(ceil_div(len(part[0]), finish_width) for part in weights)
        finish_kernel[grid](*all_outs, sums, split, *operands, **dict(options))
