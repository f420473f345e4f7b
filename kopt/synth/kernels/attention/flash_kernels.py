"""Flash attention in 16 bits, on queries, keys and values where they lie, and the kernel that surveys its mask.

A layout is the strides of a batch, a head and a position, then how many query heads share a head. `mask` is a generated
function that gives what is added to the scores: 0, or at most -6e4 to hide a key. Where `starts` is given, the rows of
sequence `b` are those from `starts[b]` to `starts[b + 1]`.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.kernels.layers.tile_kernels import (
    await_inputs,
    describe_if_aligned,
    is_below,
    release_next,
)


@triton.jit
def survey_mask(
    ranges, operands, starts, heads, queries, keys, mask: tl.constexpr, LEAST: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """For each query: its first key, the end of its last, and whether the mask does anything between those."""
    tiles = tl.cdiv(queries, BLOCK_M)
    matrix = (tl.program_id(0) // tiles).to(INDEX)
    batch, head = matrix // heads, matrix % heads
    query = (tl.program_id(0) % tiles * BLOCK_M).to(INDEX) + tl.arange(0, BLOCK_M)[:, None]
    start = 0 if starts is None else tl.load(starts + batch)
    count = keys if starts is None else tl.load(starts + batch + 1) - start
    has_query = query < (queries if starts is None else count)
    first = tl.zeros((BLOCK_M, BLOCK_N), tl.int32) + count
    end, plain, finite = first * 0, first * 0, first * 0
    for step in range(0, count, BLOCK_N):
        key = step + tl.arange(0, BLOCK_N)[None, :]
        added = mask(None, batch, head, start, query, key, has_query, key < count, operands)
        added = tl.broadcast_to(added, first.shape)
        is_seen = ~(added <= -6e4) & (key < count)
        first, end = tl.where(is_seen, tl.minimum(first, key), first), tl.where(is_seen, key + 1, end)
        plain += (is_seen & (added == 0)).to(tl.int32)
        finite |= ((added >= LEAST) & (key < count)).to(tl.int32)
    first, end = tl.min(first, 1, keep_dims=True), tl.max(end, 1, keep_dims=True)
    # A query whose keys are all hidden, but not by infinity, attends to them all alike.
    is_level = (end == 0) & (tl.max(finite, 1, keep_dims=True) != 0)
    has_holes = is_level | ((end > 0) & (tl.sum(plain, 1, keep_dims=True) != end - first))
    ranges += (matrix * queries + query) * 3
    tl.store(ranges, tl.where(is_level, 0, first), mask=query < queries)
    tl.store(ranges + 1, tl.where(is_level, count, end), mask=query < queries)
    tl.store(ranges + 2, has_holes.to(tl.int32), mask=query < queries)


def launch_survey(
    kernel: triton.JITFunction, knobs: dict, ranges: torch.Tensor, operands: tuple, options: tuple
) -> None:
    batch, heads, queries, _ = ranges.shape
    kernel[(batch * heads * ceil_div(queries, knobs["BLOCK_M"]),)](ranges, *operands, **knobs, **dict(options))


@triton.jit
def load_positions(
    x, layout, batch, head, start, first, count,
    BLOCK: tl.constexpr, FEATURES: tl.constexpr, FIRST_FEATURE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    if isinstance(x, tl.tensor_descriptor):
        return x.load([batch.to(tl.int32), (head // layout[3]).to(tl.int32), first, FIRST_FEATURE]).reshape(BLOCK, TILE)
    else:
        position, feature = first + tl.arange(0, BLOCK)[:, None], FIRST_FEATURE + tl.arange(0, TILE)[None, :]
        x += batch * layout[0] + head // layout[3] * layout[1] + (start + position).to(batch.dtype) * layout[2]
        inside = is_below(position, count, BLOCK) & is_below(feature, FEATURES, TILE)
        return tl.load(x + feature, mask=inside, other=0.0)


@triton.jit
def flash_attention(
    q, k, v, out, operands, q_layout, k_layout, v_layout, matrices, heads, queries, keys, pitch,
    starts, uneven, ranges, range_strides, change_scores: tl.constexpr, mask: tl.constexpr,
    SCALE: tl.constexpr, LEAST: tl.constexpr, IS_CAUSAL: tl.constexpr, EMPTY_ROWS_ARE_ZERO: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTH_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    LIBRARY: tl.constexpr = 0, TMA: tl.constexpr = 0, RELEASE: tl.constexpr = 0,
):  # fmt: skip
    """The mask is computed only for queries with holes in their `ranges`, and for sequences that are `uneven`."""
    await_inputs(IS_DEPENDENT)
    release_next(IS_DEPENDENT and RELEASE == 1)
    tiles = tl.cdiv(queries, BLOCK_M)
    if IS_CAUSAL or ranges is not None:  # later queries mostly have more keys, so they start first
        matrix, first = tl.program_id(0) % matrices, (tiles - 1 - tl.program_id(0) // matrices) * BLOCK_M
    else:
        matrix, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_M
    batch, head = (matrix // heads).to(INDEX), (matrix % heads).to(INDEX)
    start = 0 if starts is None else tl.load(starts + batch)
    rows = queries if starts is None else tl.load(starts + batch + 1) - start
    count = keys if starts is None else rows
    has_holes = False if uneven is None else tl.load(uneven + batch) != 0
    if first < rows:
        query = first.to(INDEX) + tl.arange(0, BLOCK_M)[:, None]
        has_query = query < rows
        q_tile = load_positions(q, q_layout, batch, head, start, first, rows, BLOCK_M, DEPTH, 0, DEPTH_TILE)
        # Each query sees the keys from `low` to `high`. All of them see those from `all_from` to `all_to`.
        if ranges is not None:
            own = ranges + batch * range_strides[0] + head * range_strides[1]
            own += tl.minimum(query, rows - 1) * range_strides[2]
            low, high, has_holes = tl.load(own), tl.load(own + 1), tl.max(tl.load(own + 2)) != 0
            begin, end, all_from, all_to = tl.min(low) // BLOCK_N * BLOCK_N, tl.max(high), tl.max(low), tl.min(high)
        elif IS_CAUSAL:
            low, high = 0, tl.minimum(query + 1, count)
            begin, end, all_from, all_to = 0, tl.minimum(first + BLOCK_M, count), 0, tl.minimum(first + 1, count)
        else:
            low, high, begin, end, all_from, all_to = 0, count, 0, count, 0, count

        # Powers of two stay exact when they are scaled, so that equal scores cancel.
        top = tl.full((BLOCK_M,), -(2.0**110), tl.float32)
        total = tl.zeros((BLOCK_M,), tl.float32)
        mixed = tl.zeros((BLOCK_M, WIDTH_TILE), tl.float32)
        for step in range(begin, end, BLOCK_N):
            key = step + tl.arange(0, BLOCK_N)[None, :]
            k_tile = load_positions(k, k_layout, batch, head, start, step, count, BLOCK_N, DEPTH, 0, DEPTH_TILE)
            scores = tl.dot(q_tile, k_tile.T)
            if change_scores is not None:
                scores = change_scores(scores, batch, head, start, query, key, has_query, key < count, operands)
            if mask is not None and has_holes:
                added = mask(scores, batch, head, start, query, key, has_query, key < count, operands)
                hidden = tl.where(added >= LEAST, -(2.0**100), -float("inf"))
                scores = tl.where(added <= -6e4, hidden, scores + added * (1 / SCALE))
            if (step < all_from) | (step + BLOCK_N > all_to):
                is_seen = (key >= low) & (key < high) if ranges is not None else key < high
                scores = tl.where(is_seen, scores, -float("inf"))
            highest = tl.maximum(top, tl.max(scores, 1))
            base = highest * (SCALE * 1.4426950408889634)
            weights = tl.exp2(scores * (SCALE * 1.4426950408889634) - base[:, None])
            fade = tl.exp2((top - highest) * (SCALE * 1.4426950408889634))
            top, total = highest, total * fade + tl.sum(weights, 1)
            v_tile = load_positions(v, v_layout, batch, head, start, step, count, BLOCK_N, WIDTH, 0, WIDTH_TILE)
            mixed = tl.dot(weights.to(v_tile.dtype), v_tile, mixed * fade[:, None])
        release_next(IS_DEPENDENT and RELEASE == 2)
        if EMPTY_ROWS_ARE_ZERO:
            total = tl.where(total == 0, 1.0, total)
        feature = tl.arange(0, WIDTH_TILE)[None, :]
        row = query + (batch * queries if starts is None else start)
        inside = has_query & is_below(feature, WIDTH, WIDTH_TILE)
        tl.store(out + row * pitch + head * WIDTH + feature, mixed * (1 / total)[:, None], mask=inside)


def launch_flash_attention(
    kernel: triton.JITFunction, knobs: dict, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, operands: tuple,
    tiles: tuple, pitch: int, scale: float, is_causal: bool, options: tuple,
) -> torch.Tensor:  # fmt: skip
    """The operands are [batch, head, position, feature]. The result has a row for each query, of all its heads."""
    batch, heads, queries, _ = q.shape
    if knobs.get("LIBRARY"):
        backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(backends, set_priority=True):
            mixed = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=is_causal, scale=scale, enable_gqa=k.shape[1] != heads
            )
        return mixed.transpose(1, 2).reshape(batch * queries, -1).contiguous()
    out = q.new_empty((batch * queries, pitch))[:, : heads * v.shape[3]]
    if knobs.get("TMA"):
        q = describe_if_aligned(q, [1, 1, knobs["BLOCK_M"], tiles[0]])
        k = describe_if_aligned(k, [1, 1, knobs["BLOCK_N"], tiles[0]])
        v = describe_if_aligned(v, [1, 1, knobs["BLOCK_N"], tiles[1]])
    programs = batch * heads * ceil_div(queries, knobs["BLOCK_M"])
    kernel[(programs,)](q, k, v, out, *operands, **knobs, **dict(options))
    return out
