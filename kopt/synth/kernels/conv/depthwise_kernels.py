"""Kernels that slide a window over each channel by itself: depthwise convolutions and pools.

An axis is the outputs, the inputs, their stride in memory, the window's step, the padding, the dilation and the taps.
"""
# mypy: allow-untyped-defs, disable-error-code="assignment,misc"

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.activations import maximum
from kopt.synth.codegen.grids import ceil_div
from kopt.synth.kernels.conv.norm_kernels import new_partials, store_partials, tile_moments
from kopt.synth.kernels.decode.overlap_kernels import overlap_options, take_turn


@triton.jit
def add_taps(
    sums, x, filters, top, left, tap_column, n, channel, has_c, operands, down, across, filter_strides,
    change: tl.constexpr, READS: tl.constexpr, USES: tl.constexpr,
):  # fmt: skip
    """One column of the window. Of the input rows in `READS`, `USES[row][tap]` says which an output row's tap meets."""
    at = left + tap_column * across[5]
    in_columns = has_c & (at >= 0) & (at < across[1])
    x += tap_column * (across[5] * across[2])
    filters += tap_column * filter_strides[2]
    taps = ()
    for tap in tl.static_range(down[6]):
        taps += (tl.load(filters + tap * filter_strides[1], mask=has_c).to(tl.float32),)
    seen = ()
    for read in tl.static_range(len(READS)):
        inside = in_columns & (top + READS[read] >= 0) & (top + READS[read] < down[1])
        line = tl.load(x + READS[read] * down[2], mask=inside, other=0.0).to(tl.float32)
        if change is not None:
            line = tl.where(inside, change(line, n, channel, has_c, operands), 0.0)
        seen += (line,)
    updated = ()
    for row in tl.static_range(len(sums)):
        y = sums[row]
        for tap in tl.static_range(down[6]):
            y += seen[USES[row][tap]] * taps[tap]
        updated += (y,)
    return updated


@triton.jit
def outputs_before(place, height, width, ROWS: tl.constexpr):
    """How many outputs of a channel come before this place. The last band of a sample may have fewer rows."""
    places = tl.cdiv(height, ROWS) * width
    row = place % places // width * ROWS
    return place // places * (height * width) + row * width + place % width * tl.minimum(height - row, ROWS)


@triton.jit
def depthwise_convolution(
    x, weight, out, partials, operands, batch, channels, multiplier, sample_stride, channel_stride, down, across,
    filter_strides, change: tl.constexpr, write: tl.constexpr, READS: tl.constexpr, USES: tl.constexpr,
    UNROLLED: tl.constexpr, CHANNELS_LAST: tl.constexpr, PLACES_AXIS: tl.constexpr, INDEX: tl.constexpr,
    OVERLAPS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """A place is a column of a band of rows, which share most of their inputs. `change` is the prologue, if any."""
    ROWS: tl.constexpr = len(USES)
    places = tl.cdiv(down[0], ROWS) * across[0]
    span = batch * places if CHANNELS_LAST else places  # channels-last, a tile runs on into the next sample
    place_tiles, channel_tiles = tl.cdiv(span, BLOCK_P), tl.cdiv(channels, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    along_c = tl.expand_dims(tl.arange(0, BLOCK_C), PLACES_AXIS)
    along_p = tl.expand_dims(tl.arange(0, BLOCK_P), 1 - PLACES_AXIS)
    if CHANNELS_LAST:
        tile = program // channel_tiles
        first = tile * BLOCK_P
        c = program % channel_tiles * BLOCK_C + along_c
        n = tl.minimum((first + along_p) // places, batch - 1)
        place = first + along_p - n * places
    else:
        n = program // (place_tiles * channel_tiles)
        tile = n * place_tiles + program % place_tiles
        first = program % place_tiles * BLOCK_P
        c = program // place_tiles % channel_tiles * BLOCK_C + along_c
        place = first + along_p
    has_c, channel = c < channels, c // multiplier
    row, column = place // across[0] * ROWS, place % across[0]
    top, left = row * down[3] - down[4], column * across[3] - across[4]
    x += n * sample_stride + channel * channel_stride + top * down[2] + left * across[2]
    filters = weight + c * filter_strides[0]
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros((BLOCK_C, BLOCK_P) if PLACES_AXIS else (BLOCK_P, BLOCK_C), tl.float32),)
    take_turn(OVERLAPS)
    if UNROLLED:
        for tap in tl.static_range(across[6]):
            sums = add_taps(
                sums, x, filters, top, left, tap, n, channel, has_c, operands, down, across, filter_strides,
                change, READS, USES,
            )  # fmt: skip
    else:
        for tap in range(across[6]):
            sums = add_taps(
                sums, x, filters, top, left, tap, n, channel, has_c, operands, down, across, filter_strides,
                change, READS, USES,
            )  # fmt: skip
    results, masks = (), ()
    for number in tl.static_range(ROWS):
        results += (write(out, sums[number], n, c, row + number, column, operands),)
        masks += (row < down[0] - number,)
    if partials is not None:
        size = outputs_before(tl.minimum(first + BLOCK_P, span), down[0], across[0], ROWS)
        size -= outputs_before(first, down[0], across[0], ROWS)
        mean, squares = tile_moments(results, masks, size, PLACES_AXIS)
        tiles = place_tiles if CHANNELS_LAST else batch * place_tiles
        store_partials(partials, mean, squares, size, c, has_c, channels, tile, tiles)


def launch_depthwise(
    kernel: triton.JITFunction, knobs: dict, x: torch.Tensor, filters: torch.Tensor, out: torch.Tensor,
    operands: tuple, spans: int, span: int, takes_moments: bool, overlaps: bool,
) -> torch.Tensor | None:  # fmt: skip
    """The places are `spans` runs of `span`, and no tile crosses from one to the next."""
    tiles, channels = spans * ceil_div(span, knobs["BLOCK_P"]), out.shape[1]
    partials = new_partials(out, channels, tiles) if takes_moments else None
    kernel[(tiles * ceil_div(channels, knobs["BLOCK_C"]),)](
        x, filters, out, partials, *operands, **knobs, **overlap_options(overlaps)
    )
    return partials


@triton.jit
def taps_counted(start, axis, COUNTS_PADDING: tl.constexpr):
    margin = axis[4] if COUNTS_PADDING else 0
    return tl.minimum(start + axis[6], axis[1] + margin) - tl.maximum(start, -margin)


@triton.jit
def window_pool(
    x, out, operands, places, channels, sample_stride, down, across, write: tl.constexpr, IS_MAX: tl.constexpr,
    COUNTS_PADDING: tl.constexpr, INDEX: tl.constexpr, OVERLAPS: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Of a channels-last tensor."""
    program = tl.program_id(0).to(INDEX)
    place = program // tl.cdiv(channels, BLOCK_C) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    c = program % tl.cdiv(channels, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    top = place // across[0] % down[0] * down[3] - down[4]
    left = place % across[0] * across[3] - across[4]
    x += place // (down[0] * across[0]) * sample_stride + top * down[2] + left * across[2] + c
    empty: tl.constexpr = float("-inf") if IS_MAX else 0.0
    y = tl.full((BLOCK_P, BLOCK_C), empty, tl.float32)
    take_turn(OVERLAPS)
    for row in tl.static_range(0, down[6] * down[5], down[5]):
        for column in tl.static_range(0, across[6] * across[5], across[5]):
            inside = (top + row >= 0) & (top + row < down[1]) & (left + column >= 0) & (left + column < across[1])
            inside &= place < places
            seen = tl.load(x + (row * down[2] + column * across[2]), inside & (c < channels), empty).to(tl.float32)
            y = maximum(y, seen) if IS_MAX else y + seen
    if not IS_MAX:
        y *= 1 / (taps_counted(top, down, COUNTS_PADDING) * taps_counted(left, across, COUNTS_PADDING))
    write(out, y, place, c, operands)


def launch_window_pool(
    kernel: triton.JITFunction,
    knobs: dict,
    x: torch.Tensor,
    out: torch.Tensor,
    operands: tuple,
    places: int,
    overlaps: bool,
) -> None:
    programs = ceil_div(places, knobs["BLOCK_P"]) * ceil_div(out.shape[1], knobs["BLOCK_C"])
    kernel[(programs,)](x, out, *operands, **knobs, **overlap_options(overlaps))
