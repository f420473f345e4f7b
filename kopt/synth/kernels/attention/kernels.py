"""Attention that streams through the keys, on its operands as they are or on fp16 planes that were made of them.

A `*_layout` is the axes that a head's number counts through, as `offset_of` takes them, then the strides of a position
and of a feature. A tile is a tuple of its planes.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div, offset_of
from kopt.synth.codegen.planes import finite_size, half_scales


@triton.jit
def split_head(x, planes, scale, head, layout, length, width, PLANES: tl.constexpr, TILE: tl.constexpr):
    """One head's matrix as zero-padded fp16 planes, scaled by a power of two into the top of fp16's range."""
    step_width: tl.constexpr = min(TILE, 64)
    padded_length, padded_width = tl.cdiv(length, 128) * 128, tl.cdiv(width, TILE) * TILE
    x += offset_of(head, layout[0])
    planes += head * PLANES * padded_length * padded_width
    across = padded_width // step_width
    peak = tl.zeros((128, step_width), tl.float32)
    for step in range(padded_length // 128 * across):
        row = step // across * 128 + tl.arange(0, 128)[:, None].to(head.dtype)
        feature = step % across * step_width + tl.arange(0, step_width)[None, :].to(head.dtype)
        inside = (row < length) & (feature < width)
        peak = tl.maximum(peak, finite_size(tl.load(x + row * layout[1] + feature * layout[2], inside, 0.0)))
    up, down = half_scales(tl.max(peak))
    tl.store(scale, down)
    for step in range(padded_length // 128 * across):
        row = step // across * 128 + tl.arange(0, 128)[:, None].to(head.dtype)
        feature = step % across * step_width + tl.arange(0, step_width)[None, :].to(head.dtype)
        scaled = tl.load(x + row * layout[1] + feature * layout[2], (row < length) & (feature < width), 0.0) * up
        high = scaled.to(tl.float16)
        tl.store(planes + row * padded_width + feature, high)
        if PLANES == 2:
            tl.store(planes + (padded_length + row) * padded_width + feature, scaled - high.to(tl.float32))


@triton.jit
def split_heads(
    q, k, v, q_planes, k_planes, v_planes, scales, q_layout, k_layout, v_layout, queries, keys, depth, width,
    PLANES: tl.constexpr, DEPTH_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    head, which = tl.program_id(0).to(INDEX), tl.program_id(1)
    scale = scales + head * 3 + which
    if which == 0:
        split_head(q, q_planes, scale, head, q_layout, queries, depth, PLANES, DEPTH_TILE)
    if which == 1:
        split_head(k, k_planes, scale, head, k_layout, keys, depth, PLANES, DEPTH_TILE)
    if which == 2:
        split_head(v, v_planes, scale, head, v_layout, keys, width, PLANES, WIDTH_TILE)


def launch_split_heads(kernel: triton.JITFunction, knobs: dict, matrices: tuple, sizes: tuple, heads: int) -> tuple:
    planes = [matrices[0].new_empty(size, dtype=torch.float16) for size in sizes]
    scales = matrices[0].new_empty(heads * 3)
    kernel[heads, 3](*matrices, *planes, scales, **knobs)
    return *planes, scales


@triton.jit
def load_head_tile(x, position, feature, layout, length, width, PLANES: tl.constexpr):
    offsets = position * layout[1] + feature * layout[2]
    if PLANES == 0:
        inside = (position < length) & (feature < width)
        return (tl.load(x + position * layout[1] + feature * layout[2], mask=inside, other=0.0),)
    elif PLANES == 1:
        return (tl.load(x + offsets),)
    else:
        return tl.load(x + offsets), tl.load(x + tl.cdiv(length, 128) * 128 * layout[1] + offsets)


@triton.jit
def dot_planes(a, b, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    if len(b) == 2:
        # Small terms first: tensor cores truncate as they add.
        return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])))
    else:
        return tl.dot(a[0].to(DTYPE), b[0].to(DTYPE), input_precision=PRECISION)


@triton.jit
def streaming_attention(
    q, k, v, scales, out, operands, ends, q_layout, k_layout, v_layout, out_layout, queries, keys, depth, width,
    change_scores: tl.constexpr, IS_CAUSAL: tl.constexpr, EMPTY_ROWS_ARE_ZERO: tl.constexpr,
    PLANES: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    DEPTH_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """`ends` may hold, for each query, one past the last key that it sees. `depth` and `width` count features."""
    tiles = tl.cdiv(queries, BLOCK_M)
    head = (tl.program_id(0) // tiles).to(INDEX)
    first = (tiles - 1 - tl.program_id(0) % tiles) * BLOCK_M  # under a causal mask, the longest rows start first
    query = first + tl.arange(0, BLOCK_M)[:, None].to(INDEX)
    lane = tl.arange(0, DEPTH_TILE).to(INDEX)
    feature = tl.program_id(1) * WIDTH_TILE + tl.arange(0, WIDTH_TILE)[None, :].to(INDEX)
    q += offset_of(head, q_layout[0])
    k += offset_of(head, k_layout[0])
    v += offset_of(head, v_layout[0])
    if PLANES:
        scale = tl.load(scales + head * 3) * tl.load(scales + head * 3 + 1)
    if depth <= DEPTH_TILE:
        q_tile = load_head_tile(q, query, lane[None, :], q_layout, queries, depth, PLANES)
    end = keys if ends is None else tl.max(tl.load(ends + query, mask=query < queries, other=0))
    if IS_CAUSAL:
        end = tl.minimum(end, first + BLOCK_M)

    top = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, WIDTH_TILE), tl.float32)
    for start in range(0, end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N).to(INDEX)
        key = position[None, :]
        if depth <= DEPTH_TILE:
            k_tile = load_head_tile(k, key, lane[:, None], k_layout, keys, depth, PLANES)
            scores = dot_planes(q_tile, k_tile, DTYPE, PRECISION)
        else:
            scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for shift in tl.range(0, depth, DEPTH_TILE, num_stages=1):
                q_part = load_head_tile(q, query, shift + lane[None, :], q_layout, queries, depth, PLANES)
                k_part = load_head_tile(k, key, shift + lane[:, None], k_layout, keys, depth, PLANES)
                scores += dot_planes(q_part, k_part, DTYPE, PRECISION)
        if PLANES:
            scores *= scale
        scores = change_scores(scores, head, query, key, operands)
        if IS_CAUSAL:
            scores = tl.where(key <= query, scores, -float("inf"))
        if keys % BLOCK_N != 0:
            scores = tl.where(key < keys, scores, -float("inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(highest == -float("inf"), 0.0, highest)
        fade = tl.exp(top - base)
        if PLANES:
            # 2^14 times the weights, so that small ones keep their bits in fp16. It cancels in the end.
            weights = tl.exp2((scores - base[:, None]) * 1.4426950408889634) * 16384.0
        else:
            weights = tl.exp(scores - base[:, None])
        top, total = highest, total * fade + tl.sum(weights, 1)
        high = weights.to(DTYPE)
        weights_tile = (high, (weights - high.to(tl.float32)).to(DTYPE)) if PLANES == 2 else (high,)
        v_tile = load_head_tile(v, position[:, None], feature, v_layout, keys, width, PLANES)
        mixed = mixed * fade[:, None] + dot_planes(weights_tile, v_tile, DTYPE, PRECISION)
    if EMPTY_ROWS_ARE_ZERO:
        total = tl.where(total == 0, 1.0, total)
    mixed = mixed / total[:, None]
    if PLANES:
        mixed *= tl.load(scales + head * 3 + 2)
    target = out + offset_of(head, out_layout[0]) + query * out_layout[1] + feature * out_layout[2]
    tl.store(target, mixed, mask=(query < queries) & (feature < width))


def launch_attention(
    kernel: triton.JITFunction, knobs: dict, matrices: tuple, out: torch.Tensor, operands: tuple,
    heads: int, queries: int, width_tiles: int,
) -> None:  # fmt: skip
    """`matrices` are the queries, the keys, the values, and their scales or None."""
    kernel[heads * ceil_div(queries, knobs["BLOCK_M"]), width_tiles](*matrices, out, *operands, **knobs)
