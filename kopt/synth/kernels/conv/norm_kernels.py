"""Kernels that take a norm's statistics, and turn them into a scale and a shift for a later kernel to apply.

Kernels that work tile by tile leave `partials`: for each tile, every channel's mean, every channel's sum of squared
deviations, and the number of places. Tiles are its last axis, though not always the innermost in memory.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.activations import maximum
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.kernels.decode.overlap_kernels import overlap_options, take_turn


def new_partials(like: torch.Tensor, channels: int, tiles: int) -> torch.Tensor:
    return like.new_empty((2 * channels + 1, tiles), dtype=torch.float32)


@triton.jit
def store_partials(partials, mean, squares, size, c, has_c, channels, tile, tiles):
    tl.store(partials + c * tiles + tile, mean, mask=has_c)
    tl.store(partials + (channels + c) * tiles + tile, squares, mask=has_c)
    tl.store(partials + 2 * channels * tiles + tile, tl.cast(size, tl.float32))


def new_partial_rows(like: torch.Tensor, channels: int, tiles: int) -> torch.Tensor:
    """With each tile's numbers side by side. Scattered, those of a wide tile take longer to store than its values."""
    return like.new_empty((tiles, 2 * channels + 8), dtype=torch.float32).T


@triton.jit
def store_partial_row(partials, mean, squares, size, c, has_c, channels, tile):
    row = partials + tile * (2 * channels + 8)
    tl.store(row + c, mean, mask=has_c)
    tl.store(row + channels + c, squares, mask=has_c)
    tl.store(row + 2 * channels, tl.cast(size, tl.float32))


@triton.jit
def tile_moments(pieces, masks, size, AXIS: tl.constexpr):
    """Of a tile in several pieces. Each has a mask for its places, which run along `AXIS`, and `size` counts them."""
    total = tl.where(masks[0], pieces[0], 0.0)
    for piece in tl.static_range(1, len(pieces)):
        total += tl.where(masks[piece], pieces[piece], 0.0)
    mean = tl.sum(total, AXIS, keep_dims=True) * (1.0 / size)
    gap = tl.where(masks[0], pieces[0] - mean, 0.0)
    squares = gap * gap
    for piece in tl.static_range(1, len(pieces)):
        gap = tl.where(masks[piece], pieces[piece] - mean, 0.0)
        squares += gap * gap
    return mean, tl.sum(squares, AXIS, keep_dims=True)


@triton.jit
def norm_factors_kernel(
    partials, scales, shifts, weight, bias, running_mean, running_var, channels, channel_stride, tile_stride,
    own_tiles, count, momentum, eps, MEMBERS: tl.constexpr, BLOCK_C: tl.constexpr, LANES: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Turns the tiles' moments into a norm's scale and shift. A group of `MEMBERS` channels shares its statistics."""
    group, sample = tl.program_id(0), tl.program_id(1)
    c, has_c = group * MEMBERS + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_C) < MEMBERS
    take_turn(OVERLAPS)
    # These loads go first, to be in flight together with the others.
    gain = 1.0 if weight is None else tl.load(weight + c, mask=has_c).to(tl.float32)
    offset = 0.0 if bias is None else tl.load(bias + c, mask=has_c).to(tl.float32)
    if running_mean is not None:
        old_mean, old_variance = tl.load(running_mean + c).to(tl.float32), tl.load(running_var + c).to(tl.float32)
    # In float64, taking the squared mean from the mean square loses nothing.
    total = tl.zeros((LANES,), tl.float64)
    squares = tl.zeros((LANES,), tl.float64)
    for start in range(0, MEMBERS * own_tiles, LANES):
        at = start + tl.arange(0, LANES)
        inside = at < MEMBERS * own_tiles
        channel = group if MEMBERS == 1 else group * MEMBERS + at % MEMBERS
        tile = partials + (sample * own_tiles + (at if MEMBERS == 1 else at // MEMBERS)) * tile_stride
        size = tl.load(tile + 2 * channels * channel_stride, mask=inside, other=0.0).to(tl.float64)
        centre = tl.load(tile + channel * channel_stride, mask=inside, other=0.0).to(tl.float64)
        spread = tl.load(tile + (channels + channel) * channel_stride, mask=inside, other=0.0).to(tl.float64)
        total += size * centre
        squares += spread + size * centre * centre
    share = 1.0 / tl.cast(count, tl.float64)
    exact_mean = tl.sum(total) * share
    mean = exact_mean.to(tl.float32)
    variance = maximum((tl.sum(squares) * share - exact_mean * exact_mean).to(tl.float32), 0.0)
    scale = gain / tl.sqrt_rn(variance + eps)
    tl.store(scales + sample * channels + c, scale, mask=has_c)
    tl.store(shifts + sample * channels + c, offset - mean * scale, mask=has_c)
    if running_mean is not None:
        unbiased = variance * (tl.cast(count, tl.float32) / tl.cast(count - 1, tl.float32))
        tl.store(running_mean + c, old_mean * (1.0 - momentum) + mean * momentum)
        tl.store(running_var + c, old_variance * (1.0 - momentum) + unbiased * momentum)


def launch_norm_factors(
    partials: torch.Tensor, scales: torch.Tensor, shifts: torch.Tensor, state: tuple,
    members: int, count: int, momentum: float, eps: float, overlaps: bool,
) -> None:  # fmt: skip
    """`scales` has a row for each sample, or one for the whole batch. `count` values share their statistics."""
    (samples, channels), tiles = scales.shape[:2], partials.shape[1]
    entries = members * tiles // samples
    lanes = 64 if entries <= 64 else 256 if entries <= 256 else 1024
    norm_factors_kernel[channels // members, samples](
        partials, scales, shifts, *state, channels, *partials.stride(), tiles // samples, count, momentum, eps,
        members, power_of_two(members), lanes, overlaps, num_warps=max(1, lanes // 128), **overlap_options(overlaps),
    )  # fmt: skip


@triton.jit
def channel_pass(
    out, partials, operands, area, channels, read: tl.constexpr, write: tl.constexpr, INDEX: tl.constexpr,
    OVERLAPS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Stores what `read` gives, or takes its moments, or both. A tile stays within one sample."""
    channel_tiles, own_tiles = tl.cdiv(channels, BLOCK_C), tl.cdiv(area, BLOCK_P)
    tile = tl.program_id(0) // channel_tiles
    n = (tile // own_tiles).to(INDEX)
    c = (tl.program_id(0) % channel_tiles * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]).to(INDEX)
    place = (tile % own_tiles * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]).to(INDEX)
    take_turn(OVERLAPS)
    x = read(n, place, c, operands)
    if write is not None:
        write(out, x, n, place, c, operands)
    if partials is not None:
        size = tl.minimum(area - tile % own_tiles * BLOCK_P, BLOCK_P)
        mean, squares = tile_moments((x,), (place < area,), size, 0)
        store_partial_row(partials, mean, squares, size, c, c < channels, channels, tile)


def launch_channel_pass(
    kernel: triton.JITFunction, knobs: dict, out: torch.Tensor | None, operands: tuple,
    batch: int, area: int, channels: int, takes_moments: bool, overlaps: bool,
) -> torch.Tensor | None:  # fmt: skip
    tiles = batch * ceil_div(area, knobs["BLOCK_P"])
    partials = new_partial_rows(operands[0], channels, tiles) if takes_moments else None
    kernel[(tiles * ceil_div(channels, knobs["BLOCK_C"]),)](
        out, partials, *operands, **knobs, **overlap_options(overlaps)
    )
    return partials


@triton.jit
def plane_moments(x, means, variances, operands, area, BLOCK: tl.constexpr):
    """The mean and the variance of each channel of each sample of a contiguous tensor, in one pass."""
    plane = tl.program_id(0).to(tl.int64)
    own = x + plane * area
    lane = tl.arange(0, BLOCK)
    # Sums are taken about the first block's mean, so that a large offset does not cancel.
    pivot = tl.sum(tl.load(own + lane, mask=lane < area, other=0.0).to(tl.float32)) / tl.minimum(area, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, area, BLOCK):
        inside = start + lane < area
        distance = tl.where(inside, tl.load(own + start + lane, mask=inside, other=0.0).to(tl.float32) - pivot, 0.0)
        total += distance
        squares += distance * distance
    drift = tl.sum(total) / area
    tl.store(means + plane, pivot + drift)
    tl.store(variances + plane, maximum(tl.sum(squares) / area - drift * drift, 0.0))


@triton.jit
def plane_factors(
    means, variances, scales, shifts, operands, weight, bias, running_mean, running_var,
    channels, members, count, momentum, eps, ACROSS_BATCH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From the moments of each plane, the scale and the shift that normalise it. `members` planes share them."""
    group = tl.program_id(0)
    member = tl.arange(0, BLOCK)
    inside = member < members
    plane = member * channels + group if ACROSS_BATCH else group * members + member
    c = plane % channels
    own = tl.load(means + plane, mask=inside, other=0.0)
    mean = tl.sum(own) / members
    spread = tl.load(variances + plane, mask=inside, other=0.0) + (own - mean) * (own - mean)
    variance = tl.sum(tl.where(inside, spread, 0.0)) / members
    scale = (1.0 if weight is None else tl.load(weight + c).to(tl.float32)) / tl.sqrt_rn(variance + eps)
    tl.store(scales + plane, scale, mask=inside)
    tl.store(shifts + plane, (0.0 if bias is None else tl.load(bias + c).to(tl.float32)) - mean * scale, mask=inside)
    if running_mean is not None:
        old_mean, old_variance = tl.load(running_mean + group), tl.load(running_var + group)
        unbiased = variance * (count / (count - 1))
        tl.store(running_mean + group, old_mean.to(tl.float32) * (1 - momentum) + mean * momentum)
        tl.store(running_var + group, old_variance.to(tl.float32) * (1 - momentum) + unbiased * momentum)
