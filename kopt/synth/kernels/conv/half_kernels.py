"""A 16-bit, channels-last convolution as a matmul of places by output channels, which gathers its rows as it goes.

The summed axis counts channels within taps. Each of `axes` is the outputs, the inputs, their stride in memory, the
window's step, the padding, the dilation and the taps.

With `TMA` 1 the copy engine loads the filters. With 2 it loads the input too: a tile's places are then a box of
samples, rows and columns, each tap shifts that box, and the engine's zeros outside the tensor are the padding. To the
engine, a strided axis is two: whole steps of the window, and what is left over.
"""
# mypy: allow-untyped-defs, disable-error-code="assignment,misc"

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.kernels.conv.norm_kernels import new_partial_rows, store_partial_row
from kopt.synth.kernels.decode.overlap_kernels import prefetch_lines, take_turn


@triton.constexpr_function
def box_of(rows, most_down, most_across):
    """The samples, rows and columns of a box that has this many places."""
    across = min(most_across, rows)
    down = min(most_down, rows // across)
    return rows // (down * across), down, across


@triton.constexpr_function
def count_of(phases):
    count = 1
    for each in phases or ():
        count *= each[0]
    return count


@triton.jit
def phase_shifts(phase, axes, PHASES: tl.constexpr):
    """How many inputs later this phase's window starts along each axis."""
    shifts = ()
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        if PHASES is None:
            shifts += (0,)
        else:
            shifts = ((phase % PHASES[axis][0] + PHASES[axis][1]) // PHASES[axis][0],) + shifts  # noqa: RUF005
            phase //= PHASES[axis][0]
    return shifts


@triton.jit
def among_phases(place, phase, axes, PHASES: tl.constexpr):
    """Where one phase's place lies in the result."""
    found, stride = tl.zeros_like(place), tl.full((), 1, place.dtype)
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        found += (place % axes[axis][0] * PHASES[axis][0] + phase % PHASES[axis][0]) * stride
        stride *= axes[axis][0] * PHASES[axis][0]
        place //= axes[axis][0]
        phase //= PHASES[axis][0]
    return found + place * stride


@triton.jit
def box_corner(tile, axes, BOX: tl.constexpr):
    down, across = tl.cdiv(axes[0][0], BOX[1]), tl.cdiv(axes[1][0], BOX[2])
    return tile // (down * across) * BOX[0], tile // across % down * BOX[1], tile % across * BOX[2]


@triton.jit
def tile_places(
    tile, batch, area, axes, BOX: tl.constexpr, PER_SAMPLE: tl.constexpr, BLOCK_M: tl.constexpr, TURNED: tl.constexpr
):
    """The tile's sample, each row's place counted from the start of that sample, and whether there is such a place.

    Unless tiles keep to one sample, places count through the batch and the sample is 0. Even sizes need no mask.
    """
    row = tl.expand_dims(tl.arange(0, BLOCK_M), 1 - TURNED)
    if BOX is not None:
        n, top, left = box_corner(tile, axes, BOX)
        top, left = top + row // BOX[2] % BOX[1], left + row % BOX[2]
        has_place = ((top < axes[0][0]) | (axes[0][0] % BOX[1] == 0)) & (
            (left < axes[1][0]) | (axes[1][0] % BOX[2] == 0)
        )
        if PER_SAMPLE:
            return n, top * axes[1][0] + left, has_place
        else:
            n += row // (BOX[1] * BOX[2])
            return 0, (n * axes[0][0] + top) * axes[1][0] + left, has_place & ((n < batch) | (batch % BOX[0] == 0))
    elif PER_SAMPLE:
        place = tile % tl.cdiv(area, BLOCK_M) * BLOCK_M + row
        return tile // tl.cdiv(area, BLOCK_M), place, (place < area) | (area % BLOCK_M == 0)
    else:
        place = tile * BLOCK_M + row
        return 0, place, (place < batch * area) | (batch * area % BLOCK_M == 0)


@triton.jit
def first_taps(x, place, shifts, sample_stride, axes):
    """Where each place's window starts: its address, and its coordinates in the input."""
    starts = ()
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        start = place % axes[axis][0] * axes[axis][3] - axes[axis][4] + shifts[axis]
        x += start * axes[axis][2]
        starts = (start.to(tl.int32),) + starts  # noqa: RUF005 (Triton has no star here)
        place //= axes[axis][0]
    return x + place * sample_stride, starts


@triton.jit
def gather_inputs(windows, starts, step, channels, depth, axes, BOUNDED: tl.constexpr, BLOCK_K: tl.constexpr):
    """One step along the summed axis. Only on the `BOUNDED` axes can a window leave the input."""
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)
    if channels % BLOCK_K == 0:  # one tap serves the whole tile
        tap = step // (channels // BLOCK_K)
        offset = step % (channels // BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    else:
        tap = (k // channels)[None, :]
        offset = tl.max_contiguous(tl.multiple_of(k % channels, 8), 8)[None, :]
    inside = (k[None, :] < depth) | (depth % BLOCK_K == 0)
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        shift = (tap % axes[axis][6] if axis else tap) * axes[axis][5]
        offset += shift * axes[axis][2]
        if BOUNDED[axis]:
            inside &= (starts[axis] + shift).to(tl.uint32) < axes[axis][1]
        tap //= axes[axis][6]
    return tl.load(windows + offset, mask=inside, other=0.0)


@triton.jit
def box_shift(tap, axis):
    """How far a tap moves the box, in whole steps of the window and then in inputs."""
    shift = tap * axis[5] + axis[4] * (axis[3] - 1)  # not negative, so that the division rounds down
    return shift // axis[3] - axis[4], shift % axis[3]


@triton.jit
def prefetch_filters(filters, size):
    """Programs all need each step's filters at the same moment, and would wait for memory together at every step."""
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for block in range(program, tl.cdiv(size, 8192), tl.num_programs(0) * tl.num_programs(1)):
        prefetch_lines(filters + tl.minimum(block * 8192 + tl.arange(0, 128) * 64, size - 1))


@triton.jit
def filter_rows(filters, first, start, outputs, depth, TMA: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr):
    if TMA:
        return filters.load([first, start])
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        row = tl.minimum(first + tl.arange(0, ROWS)[:, None], outputs - 1)
        return tl.load(filters + (row * depth + k), mask=(k < depth) | (depth % BLOCK_K == 0), other=0.0)


@triton.jit
def add_dot(y, a, w, TURNED: tl.constexpr):
    return tl.dot(w, a.T, y) if TURNED else tl.dot(a, w.T, y)


@triton.jit
def store_moments(partials, y, has_place, c, has_c, tile, outputs, AXIS: tl.constexpr):
    """Of each channel, over the places along `AXIS`."""
    y = tl.where(has_place, y.to(tl.float32), 0.0)
    # One pass is enough. What cancels in fp32 is far less than what rounding to 16 bits loses.
    total, squares = tl.sum(y, AXIS, keep_dims=True), tl.sum(y * y, AXIS, keep_dims=True)
    size = tl.sum(has_place.to(tl.float32))
    mean = total / size
    store_partial_row(partials, mean, squares - total * mean, size, c, has_c, outputs, tile)


@triton.jit
def store_box(out_boxes, y, sample, top, left, first, TURNED: tl.constexpr):
    out_boxes.store([sample, top, left, first], (y.T if TURNED else y).reshape(out_boxes.block_shape))


@triton.jit
def store_part(parts, y, places, c, mask, count, outputs):
    part = parts + tl.program_id(1).to(tl.int64) * count * outputs
    tl.store(part + (places * outputs + c), y, mask=mask)


@triton.jit
def half_convolution(
    x, filters, extra_filters, all_filters, out, out_boxes, extra_boxes, partials, operands,
    batch, area, channels, depth, outputs, groups, sample_stride, axes, PHASES: tl.constexpr,
    change: tl.constexpr, fetch: tl.constexpr, epilogue: tl.constexpr, write: tl.constexpr, EARLY: tl.constexpr,
    BOUNDED: tl.constexpr, MOST_BOX: tl.constexpr, PER_SAMPLE: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, EXTRA_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr, TURNED: tl.constexpr, TMA: tl.constexpr, PDL: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """`EXTRA_N` further columns make a width that is no power of two, such as 160 for 320 channels.

    `TURNED` gives the tensor cores the channels as rows, so that they read the input from shared memory in any case.
    The epilogue then works on the tile as it lies, where a thread has many places of each of its channels.
    Given `out_boxes`, the copy engine stores the tile.
    With `SPLIT` over 1, `out` takes each program's part of the sums, and `finish_convolution` does the rest.
    """
    BOX: tl.constexpr = box_of(BLOCK_M, MOST_BOX[0], MOST_BOX[1]) if TMA == 2 else None
    # Under 64 rows a dot is another instruction. Beside it, Triton 3.6 refills a buffer that the wide one still reads.
    TURNS: tl.constexpr = TURNED * (EXTRA_N == 0 or EXTRA_N >= 64) * (EXTRA_N == 0 or BLOCK_N >= 64)
    # Programs that read the same places are neighbours, so all but the first find them in L2.
    phases: tl.constexpr = count_of(PHASES)
    column_tiles = tl.cdiv(outputs // groups, BLOCK_N + EXTRA_N)
    number, group = tl.program_id(0) // (column_tiles * groups), tl.program_id(0) // column_tiles % groups
    first = group * (outputs // groups) + tl.program_id(0) % column_tiles * (BLOCK_N + EXTRA_N)
    tile, phase = number // phases, number % phases
    n, place, has_place = tile_places(tile.to(INDEX), batch, area // phases, axes, BOX, PER_SAMPLE, BLOCK_M, TURNS)
    _, read, has_read = tile_places(tile.to(INDEX), batch, area // phases, axes, BOX, PER_SAMPLE, BLOCK_M, 0)
    shifts = phase_shifts(phase, axes, PHASES)
    if TMA == 2:
        sample, top, left = box_corner(tile, axes, BOX)
        top, left = top + shifts[0], left + shifts[1]
    else:
        inside = tl.minimum(n * (area // phases) + read, batch * (area // phases) - 1)
        windows, starts = first_taps(x + group * channels, inside, shifts, sample_stride, axes)
    tap_steps = tl.cdiv(channels, BLOCK_K)  # a box stays within one tap, and ends in zeros if need be
    steps = depth // channels * tap_steps if TMA == 2 else tl.cdiv(depth, BLOCK_K)
    first_step = tl.program_id(1) * tl.cdiv(steps, SPLIT) if SPLIT > 1 else 0
    y = tl.zeros((BLOCK_N, BLOCK_M) if TURNS else (BLOCK_M, BLOCK_N), tl.float32)
    if EXTRA_N:
        extra = tl.zeros((EXTRA_N, BLOCK_M) if TURNS else (BLOCK_M, EXTRA_N), tl.float32)
    place = place if PHASES is None else among_phases(place, phase, axes, PHASES)
    c, end = first.to(INDEX) + tl.expand_dims(tl.arange(0, BLOCK_N), TURNS), (group + 1) * (outputs // groups)
    if PREFETCH:
        prefetch_filters(all_filters, phases * outputs * depth)
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()
    if EARLY and SPLIT == 1:
        fetched = () if fetch is None else fetch(n, place, c, has_place, c < end, operands)
    for step in range(first_step, tl.minimum(first_step + tl.cdiv(steps, SPLIT), steps)):
        if TMA == 2:
            tap, channel = step // tap_steps, step % tap_steps * BLOCK_K
            down, row = box_shift(tap // axes[1][6], axes[0])
            across, column = box_shift(tap % axes[1][6], axes[1])
            a = x.load([sample, top + down, row, left + across, column * axes[1][2] + group * channels + channel])
            a, start = a.reshape(BLOCK_M, BLOCK_K), tap * channels + channel
        else:
            start = step * BLOCK_K
            a = gather_inputs(windows, starts, step, channels, depth, axes, BOUNDED, BLOCK_K)
        if change is not None:
            k = start + tl.arange(0, BLOCK_K)[None, :]
            changed = change(a.to(tl.float32), n, read, k, has_read, k < depth, operands)
            a = tl.where((k < depth) | (depth % BLOCK_K == 0), changed, 0.0).to(a.dtype)
        w = filter_rows(filters, phase * outputs + first, start, phases * outputs, depth, TMA, BLOCK_N, BLOCK_K)
        if EXTRA_N:
            extra_first = phase * outputs + first + BLOCK_N
            extra_w = filter_rows(extra_filters, extra_first, start, phases * outputs, depth, TMA, EXTRA_N, BLOCK_K)
        y = add_dot(y, a, w, TURNS)
        if EXTRA_N:
            extra = add_dot(extra, a, extra_w, TURNS)
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    places = n * area + place
    if EXTRA_N:
        extra_c = first.to(INDEX) + BLOCK_N + tl.expand_dims(tl.arange(0, EXTRA_N), TURNS)
        has_extra = extra_c < end
        if SPLIT > 1:
            store_part(out, extra, places, extra_c, has_place & has_extra, batch * area, outputs)
        else:
            more = () if fetch is None else fetch(n, place, extra_c, has_place, has_extra, operands)
            extra = epilogue(extra, more, n, place, extra_c, has_place, has_extra, operands).to(out.dtype.element_ty)
            if out_boxes is None:
                write(out, extra, n, place, extra_c, has_place, has_extra, operands)
            else:
                store_box(extra_boxes, extra, sample, top, left, first + BLOCK_N, TURNS)
            if partials is not None:
                store_moments(partials, extra, has_place, extra_c, has_extra, number, outputs, TURNS)
    if SPLIT > 1:
        store_part(out, y, places, c, has_place & (c < end), batch * area, outputs)
    else:
        if not EARLY:
            fetched = () if fetch is None else fetch(n, place, c, has_place, c < end, operands)
        y = epilogue(y, fetched, n, place, c, has_place, c < end, operands).to(out.dtype.element_ty)
        if out_boxes is None:
            write(out, y, n, place, c, has_place, c < end, operands)
        else:
            store_box(out_boxes, y, sample, top, left, first, TURNS)
        if partials is not None:
            store_moments(partials, y, has_place, c, c < end, number, outputs, TURNS)


@triton.jit
def finish_convolution(
    parts, out, partials, operands, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
    WAITS: tl.constexpr, batch, area, outputs, fetch: tl.constexpr, epilogue: tl.constexpr, write: tl.constexpr,
    PER_SAMPLE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Adds up the parts of the sums, which may be the library's whole result, and applies the epilogue."""
    column_tiles = tl.cdiv(outputs, COLUMNS)
    tile, first = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * COLUMNS
    n, place, has_place = tile_places(tile.to(INDEX), batch, area, None, None, PER_SAMPLE, ROWS, 0)
    c = first + tl.arange(0, COLUMNS)[None, :]
    part = parts + ((n * area + place) * outputs + c)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    take_turn(WAITS)
    fetched = () if fetch is None else fetch(n, place, c.to(INDEX), has_place, c < outputs, operands)
    for _ in tl.static_range(PARTS):
        y += tl.load(part, mask=has_place & (c < outputs), other=0.0).to(tl.float32)
        part += tl.cast(batch, tl.int64) * area * outputs
    y = epilogue(y, fetched, n, place, c.to(INDEX), has_place, c < outputs, operands).to(out.dtype.element_ty)
    write(out, y, n, place, c.to(INDEX), has_place, c < outputs, operands)
    if partials is not None:
        store_moments(partials, y, has_place, c, c < outputs, tile, outputs, 0)


def launch_half_convolution(
    kernel: triton.JITFunction, knobs: dict, finish: triton.JITFunction, x: torch.Tensor, filters: torch.Tensor,
    out: torch.Tensor, operands: tuple, shape: tuple, groups: int, boxed_input: tuple, most_box: tuple, window: tuple,
    place_stride: int, per_sample: bool, takes_moments: bool,
) -> torch.Tensor | None:  # fmt: skip
    """`shape` is that of one phase's places, with the batch first. `boxed_input` is how the copy engine sees `x`.

    Unless `place_stride` is 0, the knob `TMA_OUT` lets it store the result, whose places lie that far apart.
    The knob `LIBRARY` leaves the sums to PyTorch, given the `window`'s taps, stride, padding and dilation.
    """
    rows, step, split, waits = knobs["BLOCK_M"], knobs["BLOCK_K"], knobs["SPLIT"], bool(knobs["PDL"])
    outputs = out.shape[1]
    phases, places = len(filters) // outputs, out.numel() // outputs

    def runs_of(rows: int, places: int = places) -> int:
        return shape[0] * ceil_div(places // shape[0], rows) if per_sample else ceil_div(places, rows)

    def finished(parts: torch.Tensor, count: int, rows: int, columns: int) -> torch.Tensor | None:
        partials = new_partial_rows(out, outputs, runs_of(rows)) if takes_moments else None
        grid = (runs_of(rows) * ceil_div(outputs, columns),)
        finish[grid](parts, out, partials, *operands, rows, columns, count, waits, launch_pdl=waits)
        return partials

    if knobs["LIBRARY"]:
        taps, *slide = window
        weight = filters.view(outputs, *taps, -1).movedim(-1, 1)
        sums = torch.convolution(x, weight, None, *slide, False, [0] * len(taps), groups)
        return finished(sums.movedim(1, -1).contiguous(), 1, 64, 64)
    tiles = phases * runs_of(rows, places // phases)
    blocks, out_boxes = (knobs["BLOCK_N"], knobs["EXTRA_N"]), [None, None]
    if knobs["TMA"] == 2:
        box = box_of(rows, *most_box)
        tiles = phases * math.prod(map(ceil_div, shape, box))
        x = x.new_empty_strided(x.shape, x.stride()).copy_(x) if x.data_ptr() % 16 else x
        x = TensorDescriptor(x, *map(list, boxed_input), [*box[:2], 1, box[2], step])
        if knobs["TMA_OUT"] and place_stride and split == 1 and out.data_ptr() % 16 == 0:
            layout = [*shape, outputs], [*(math.prod(shape[axis:]) * place_stride for axis in (1, 2, 3)), 1]
            out_boxes = [TensorDescriptor(out, *layout, [*box, block]) if block else None for block in blocks]
    both = [
        None if not block else TensorDescriptor.from_tensor(filters, [block, step]) if knobs["TMA"] else filters
        for block in blocks
    ]
    partials = new_partial_rows(out, outputs, tiles) if takes_moments and split == 1 else None
    parts = out if split == 1 else out.new_empty((split, places, outputs), dtype=torch.float32)
    grid = (tiles * groups * ceil_div(outputs // groups, knobs["BLOCK_N"] + knobs["EXTRA_N"]), split)
    kernel[grid](x, *both, filters, parts, *out_boxes, partials, *operands, launch_pdl=waits, **knobs)
    return partials if split == 1 else finished(parts, split, 32 if takes_moments else 16, 64)


def aligned_copy(weight: torch.Tensor, shape: tuple) -> torch.Tensor:
    """The copy engine needs memory that starts at a multiple of 16 bytes, and a loaded checkpoint's may not."""
    return weight.detach().reshape(shape).clone(memory_format=torch.contiguous_format)


def merge_groups(weight: torch.Tensor, groups: int, merged: int) -> torch.Tensor:
    """Outputs by taps by the channels of `merged` groups, of which each output meets only its own."""
    blocks = weight.detach().movedim(1, -1).unflatten(0, (groups // merged, merged, -1))
    wide = blocks.new_zeros((*blocks.shape[:-1], merged, blocks.shape[-1]))
    wide.diagonal(dim1=1, dim2=-2).copy_(blocks.movedim(1, -1))
    return wide.flatten(-2).flatten(0, 2)


def phase_filters(weight: torch.Tensor, sums: tuple) -> torch.Tensor:
    """Phases and outputs, by taps, by channels. `sums[axis][phase][tap]` lists the old taps that make a new one."""
    filters = weight.detach().float().movedim(1, -1)[None]
    for axis, phases in enumerate(sums, 2):
        old, zeros = filters.unbind(axis), torch.zeros_like(filters.select(axis, 0))
        new = [torch.stack([sum((old[each] for each in tap), zeros) for tap in taps], axis) for taps in phases]
        filters = torch.stack(new, 1).flatten(0, 1)
    return filters.flatten(0, 1).to(weight.dtype).contiguous()


def cudnn_fused(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None, window: tuple
) -> torch.Tensor:
    """A convolution, its bias, any residual and a ReLU. `window` is the stride, padding, dilation and groups."""
    if residual is None:
        out = torch.cudnn_convolution_relu(x, weight, bias, *window)
    else:
        out = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *window)
    return out.contiguous(memory_format=torch.channels_last)
