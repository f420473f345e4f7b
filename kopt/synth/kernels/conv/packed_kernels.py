"""A convolution as a matmul over its packed input, as `geometry` and `packing` describe, with the calls that follow."""
# mypy: allow-untyped-defs, disable-error-code="assignment,misc"

import itertools

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.planes import finite_size, half_scales, split_halves


@triton.jit
def pack_image(
    image, peaks, scales, operands, IS_CHECK: tl.constexpr, batch, places, channels, parts, read: tl.constexpr,
    PLANES: tl.constexpr, FOLD: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PARTS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The input, padded and channels-last. With `PLANES`, as fp16 with a power-of-two scale for each sample.

    The first launch then guesses the scale and notes the largest values. The second redoes samples that did not fit.
    """
    n, part = tl.program_id(0).to(INDEX) // parts, tl.program_id(0).to(INDEX) % parts
    channel_tiles = tl.cdiv(channels, BLOCK_C)
    tiles = tl.cdiv(places, BLOCK_P) * channel_tiles
    up, first = 256.0, part
    if IS_CHECK:
        every = tl.arange(0, BLOCK_PARTS)
        found = tl.max(tl.load(peaks + n * parts + every, mask=every < parts, other=0.0))
        was_right = (found == 0.0) | ((found >= 0.0625) & (found < 128.0))
        up, down = half_scales(found)
        tl.store(scales + n, tl.where(was_right, 0.00390625, down), mask=part == 0)
        first = tl.where(was_right, tiles, part)
    peak = tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
    for tile in range(first, tiles, parts):
        c = tile % channel_tiles * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
        x = read(n, c, tile // channel_tiles * (BLOCK_P * FOLD) + tl.arange(0, BLOCK_P * FOLD)[None, :], operands)
        if FOLD > 1:
            x = tl.sum(tl.reshape(x, (BLOCK_C, BLOCK_P, FOLD)), axis=2)
        place = tile // channel_tiles * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
        target = image + ((n * places + place) * channels + c)
        inside = (place < places) & (c < channels)
        if PLANES:
            peak = tl.maximum(peak, finite_size(x))
            x *= up
        if PLANES == 2:
            high, low = split_halves(x)
            tl.store(target, high, mask=inside)
            tl.store(target + tl.cast(batch, INDEX) * places * channels, low, mask=inside)
        else:
            tl.store(target, x, mask=inside)
    if PLANES and not IS_CHECK:
        tl.store(peaks + tl.program_id(0), tl.max(peak))


def launch_pack_image(
    kernel: triton.JITFunction, knobs: dict, image: torch.Tensor, scales: torch.Tensor | None, operands: tuple,
    programs: int,
) -> None:  # fmt: skip
    peaks = None if scales is None else scales.new_empty(programs)
    kernel[(programs,)](image, peaks, scales, *operands, False, **knobs)
    if scales is not None:
        kernel[(programs,)](image, peaks, scales, *operands, True, **knobs)


def pack_filters(
    weight: torch.Tensor, kernel_indices: tuple, channels: int, shape: tuple, planes: int, is_transposed: bool
) -> tuple:
    """A matrix for each kind of pass: a row for each merged output and channel, laid out like the inputs it meets."""
    weight = weight.detach().transpose(0, 1) if is_transposed else weight.detach()
    rank = weight.dim() - 2
    if planes:
        peak = weight.abs().nan_to_num(0.0, 0.0).flatten(1).amax(1)
        exponent = (peak.view(torch.int32) >> 23).clamp(min=15)
        scales = ((exponent - 14) << 23).view(torch.float32)
        weight = weight / scales.view((-1, 1) + (1,) * rank)
    weight = torch.nn.functional.pad(weight, (0, 1) * rank + (0, channels - weight.shape[1]))
    filters = weight.new_zeros(shape)
    for matrix, choice in zip(filters, itertools.product(*kernel_indices), strict=True):
        taken = weight
        for axis, table in enumerate(choice):
            taken = taken[(slice(None),) * (2 + 2 * axis) + (torch.tensor(table, device=weight.device),)]
        rows = taken.permute(*range(2, 2 + 2 * rank, 2), 0, *range(3, 2 + 2 * rank, 2), 1).reshape(shape[1], -1)
        matrix[:, : rows.shape[1]] = rows
    if planes == 2:
        high = torch.where(filters.isfinite(), filters, filters.sign()).half()
        return torch.stack([high, (filters - high).half()]).flatten(), scales
    if planes == 1:
        return filters.half().flatten(), scales
    return ((filters.mT if filters.dtype == torch.float32 else filters).flatten(),)


@triton.jit
def load_filters(filters, column, start, layout, SIZE: tl.constexpr, PLANES: tl.constexpr):
    """A tuple of planes. `layout` is the columns, the depth and the size of a plane."""
    k = start + tl.arange(0, SIZE)
    if filters.dtype.element_ty == tl.float32:  # a CPU's vectors run along the columns
        return (tl.load(filters + (k[:, None] * layout[0] + column.T)).T,)
    elif PLANES == 2:
        high = filters + (column * layout[1] + k[None, :])
        return tl.load(high), tl.load(high + layout[2])
    else:
        return (tl.load(filters + (column * layout[1] + k[None, :])),)


@triton.jit
def dot_either_way(x, w, total, TURNED: tl.constexpr):
    # Tensor cores want 64 rows, and many columns.
    return tl.dot(w, x.T, total, input_precision="ieee") if TURNED else tl.dot(x, w.T, total, input_precision="ieee")


@triton.jit
def add_step(total, flushed, x, w, inside, image_plane, flushes, TURNED: tl.constexpr):
    x_high = tl.load(x) if inside is None else tl.load(x, mask=inside, other=0.0)
    if len(w) == 2:
        x_low = tl.load(x + image_plane) if inside is None else tl.load(x + image_plane, mask=inside, other=0.0)
        total = dot_either_way(x_high, w[1], dot_either_way(x_low, w[0], total, TURNED), TURNED)
    if flushes:  # tensor cores truncate as they add, which would bias a long sum
        flushed += total
        total = tl.zeros(total.shape, tl.float32)
    return dot_either_way(x_high, w[0], total, TURNED), flushed


@triton.jit
def convolve_pass(
    cells, filters, resident, column, turn, operands, image_plane, filter_layout, least_depth,
    start_pass: tl.constexpr, reach: tl.constexpr, PIECES: tl.constexpr, PLANES: tl.constexpr, CHUNK: tl.constexpr,
    EVEN: tl.constexpr, MERGED: tl.constexpr, BLOCK_K: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """In the result, channels are rows and places are columns, as they lie in memory."""
    BLOCK_M: tl.constexpr = cells.shape[0]
    BLOCK_C: tl.constexpr = column.shape[0] // MERGED
    depth, matrix = start_pass(turn, operands)
    total = tl.zeros((MERGED * BLOCK_C, BLOCK_M) if TURNED else (BLOCK_M, MERGED * BLOCK_C), tl.float32)
    flushed = total
    if len(PIECES):
        for piece in tl.static_range(len(PIECES)):
            k = PIECES[piece][0] + tl.arange(0, PIECES[piece][1])[None, :]
            inside = None if PIECES[piece][0] + PIECES[piece][1] <= least_depth else k < depth
            x = cells + reach(turn, k, operands)
            total, flushed = add_step(total, flushed, x, resident[piece], inside, image_plane, False, TURNED)
    else:
        for start in range(0, depth, BLOCK_K):
            w = load_filters(filters + matrix, column, start, filter_layout, BLOCK_K, PLANES)
            k = start + tl.arange(0, BLOCK_K)[None, :]
            total, flushed = add_step(
                total, flushed, cells + reach(turn, k, operands), w, None if EVEN else k < depth, image_plane,
                (start + BLOCK_K) % CHUNK == 0 if CHUNK else False, TURNED,
            )  # fmt: skip
    if CHUNK:
        total += flushed
    if MERGED == 1:
        return total if TURNED else total.T
    elif TURNED:
        return tl.reshape(total, (MERGED, BLOCK_C, BLOCK_M)).permute(1, 2, 0).reshape(BLOCK_C, BLOCK_M * MERGED)
    else:
        return tl.reshape(total, (BLOCK_M * MERGED, BLOCK_C)).T


@triton.jit
def gather_tile(partials, counts, y, in_places, n, c, slot, slots, batch, channels, KEEPS_CHANNELS: tl.constexpr):
    """Leaves the tile's sum over space or, if there are `counts`, its mean and its squared deviations."""
    partial = partials + ((n * channels + c if KEEPS_CHANNELS else n + tl.zeros((1, 1), tl.int32)) * slots + slot)
    has_c = c < channels if KEEPS_CHANNELS else None
    total = tl.sum(tl.where(in_places, y, 0.0), axis=1, keep_dims=True)
    if counts is None:
        tl.store(partial, total, mask=has_c)
    else:
        count = tl.sum(in_places.to(tl.float32))
        mean = total / tl.maximum(count, 1.0)
        distance = tl.where(in_places, y - mean, 0.0)
        tl.store(partial, mean, mask=has_c)
        tl.store(partial + batch * channels * slots, tl.sum(distance * distance, axis=1, keep_dims=True), mask=has_c)
        tl.store(counts + slot, count, mask=n == 0)


@triton.jit
def packed_convolution(
    image, filters, out, partials, counts, operands, batch, rows, channels, image_plane, filter_layout, least_depth,
    corner: tl.constexpr, start_pass: tl.constexpr, reach: tl.constexpr, early: tl.constexpr, late: tl.constexpr,
    combine: tl.constexpr, POOL_START: tl.constexpr, POOLS_CHANNELS: tl.constexpr, KEEPS_CHANNELS: tl.constexpr,
    POOLED_PASSES: tl.constexpr, SPREAD: tl.constexpr, PER_SAMPLE: tl.constexpr, PIECES: tl.constexpr,
    PLANES: tl.constexpr, CHUNK: tl.constexpr, EVEN: tl.constexpr, MERGED: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, TURNED: tl.constexpr,
    BLOCK_K: tl.constexpr = 16, TILES: tl.constexpr = 1,
):  # fmt: skip
    """A tile is `BLOCK_M` of the `rows`, which are the cells of a sample or of the batch.

    A cell's passes are `SPREAD` over programs, or one program makes all `POOLED_PASSES` and can `combine` them. `early`
    is the epilogue of a pass. `late` is that of the tile, and stores it.
    """
    channel_tiles, tiles = tl.cdiv(channels, BLOCK_C), tl.cdiv(rows, BLOCK_M)
    program = tl.program_id(0).to(INDEX)
    first_c, turn = program % channel_tiles * BLOCK_C, program // channel_tiles % SPREAD
    c = first_c + tl.arange(0, BLOCK_C)[:, None]
    column = tl.arange(0, MERGED * BLOCK_C)[:, None]
    column = column // BLOCK_C * channels + tl.minimum(first_c + column % BLOCK_C, channels - 1)
    # Filters of a few `PIECES` stay on chip, while the next tile's input is fetched during this one's work.
    resident = ()
    for piece in tl.static_range(len(PIECES)):
        matrix = filters + start_pass(turn, operands)[1]
        resident += (load_filters(matrix, column, PIECES[piece][0], filter_layout, PIECES[piece][1], PLANES),)
    first = program // (channel_tiles * SPREAD) * TILES
    count = tl.minimum(TILES, (tiles * batch if PER_SAMPLE else tiles) - first) if len(PIECES) else 1
    for number in range(count):
        n = (first + number) // tiles if PER_SAMPLE else 0
        tile = (first + number) % tiles if PER_SAMPLE else first + number
        cells = image + corner(n, tl.minimum(tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], rows - 1), operands)
        if POOLED_PASSES > 1:
            y = tl.full((1 if POOLS_CHANNELS else BLOCK_C, BLOCK_M), POOL_START, tl.float32)
            for each in range(POOLED_PASSES):
                sums = convolve_pass(
                    cells, filters, resident, column, each, operands, image_plane, filter_layout, least_depth,
                    start_pass, reach, PIECES, PLANES, CHUNK, EVEN, MERGED, BLOCK_K, TURNED,
                )  # fmt: skip
                y = combine(y, early(sums, n, tile, each, c, BLOCK_M, operands))
        else:
            sums = convolve_pass(
                cells, filters, resident, column, turn, operands, image_plane, filter_layout, least_depth,
                start_pass, reach, PIECES, PLANES, CHUNK, EVEN, MERGED, BLOCK_K, TURNED,
            )  # fmt: skip
            y = early(sums, n, tile, turn, c, BLOCK_M, operands)
        y, in_places = late(out, y, n, tile, turn, c, BLOCK_M, operands)
        if partials is not None:
            slot = tile * SPREAD + turn
            gather_tile(partials, counts, y, in_places, n, c, slot, tiles * SPREAD, batch, channels, KEEPS_CHANNELS)


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def across_channels(y, KIND: tl.constexpr):
    """A "softmax", "log_softmax" or "logsumexp" down each column."""
    top = tl.max(y, axis=0)[None, :]
    if KIND == "logsumexp":
        top = tl.where(tl.abs(top) == float("inf"), 0.0, top)
    powers = tl.exp(y - top)
    mass = tl.sum(powers, axis=0)[None, :]
    if KIND == "softmax":
        return powers * (1.0 / mass)
    elif KIND == "log_softmax":
        return y - top - tl.log(mass)
    else:
        return top + tl.log(mass)


def launch_packed_convolution(
    kernel: triton.JITFunction, knobs: dict, image: torch.Tensor, filters: torch.Tensor, out: torch.Tensor | None,
    operands: tuple, samples: int, rows: int, channels: int, spread: int, gathered: tuple,
) -> tuple:  # fmt: skip
    """`gathered` is the shape of what each tile leaves, if anything: sums, or two moments, by samples by channels."""
    tiles = ceil_div(rows, knobs["BLOCK_M"])
    partials = image.new_empty((*gathered, tiles * spread), dtype=torch.float32) if gathered else None
    counts = image.new_empty(tiles * spread, dtype=torch.float32) if len(gathered) == 3 else None
    programs = ceil_div(samples * tiles, knobs.get("TILES", 1)) * spread * ceil_div(channels, knobs["BLOCK_C"])
    kernel[(programs,)](image, filters, out, partials, counts, *operands, **knobs)
    return partials, counts


def sum_tiles(gathered: tuple, sums: torch.Tensor) -> None:
    torch.sum(gathered[0], 2, out=sums)


@triton.jit
def merge_tiles_kernel(partials, counts, means, variances, slots, area, LANES: tl.constexpr):
    """Turns the moments of each tile into those of each plane."""
    own = partials + tl.program_id(0).to(tl.int64) * slots
    total = tl.zeros((LANES,), tl.float32)
    for start in range(0, slots, LANES):
        slot = start + tl.arange(0, LANES)
        total += tl.load(own + slot, slot < slots, 0.0) * tl.load(counts + slot, slot < slots, 0.0)
    mean = tl.sum(total) / area
    total = tl.zeros((LANES,), tl.float32)
    for start in range(0, slots, LANES):
        slot = start + tl.arange(0, LANES)
        distance = tl.load(own + slot, slot < slots, 0.0) - mean
        total += distance * tl.load(counts + slot, slot < slots, 0.0) * distance
        total += tl.load(own + tl.num_programs(0).to(tl.int64) * slots + slot, slot < slots, 0.0)
    tl.store(means + tl.program_id(0), mean)
    tl.store(variances + tl.program_id(0), tl.sum(total) / area)


def merge_tiles(gathered: tuple, means: torch.Tensor, variances: torch.Tensor, area: int) -> None:
    partials, counts = gathered
    merge_tiles_kernel[(means.numel(),)](partials, counts, means, variances, len(counts), area, 512)
