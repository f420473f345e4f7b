"""The 16-bit matmul with specialised warps, in Gluon, for GPUs with `wgmma`.

One warp copies tiles of the factors into a ring of stages, and runs on into the next tile while an epilogue lasts. The
others form one team, or two that take tiles in turn, so that one's epilogue overlaps the other's sums. Gluon leaves
layouts to us: epilogues compute in that of the sums, and load and store whole tiles in one that coalesces.

A part is as in `half_kernels`, followed by the columns that its epilogue needs together, and its count of weights.
"""
# mypy: allow-untyped-defs, disable-error-code="assignment, no-redef, var-annotated"

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as LaidOutDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kopt.synth.codegen.grids import ceil_div, tile_in_band
from kopt.synth.kernels.layers.tile_kernels import is_below, swap_columns
from kopt.synth.kernels.matmul.half_kernels import prefetch_weights


@gluon.constexpr_function
def layout_of_sums(warps, columns=8):
    """An instruction's `columns` change no element's place, but a narrower tensor is repeated to fill them."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def coalesced_layout(warps, columns, width):
    """A thread has as many adjacent elements as one instruction can store in rows of this width."""
    vector = min(8, width & -width)
    across = min(32, columns // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def laid_out_lanes(COUNT: gl.constexpr):
    return gl.arange(0, COUNT)[None, :]


@gluon.jit
def swap_laid_out_columns(x, DISTANCE: gl.constexpr):
    if DISTANCE == 2 or DISTANCE == 4:  # these columns are another thread's
        bits = x.reshape(x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE).to(gl.int32, bitcast=True)
        swapped = (gl.xor_sum(bits, 2, True) ^ bits).to(gl.float32, bitcast=True).reshape(x.shape)
    else:
        swapped = swap_columns(x, DISTANCE)
    return gl.convert_layout(swapped, x.type.layout)


@gluon.jit
def store_coalesced(out, y, corner, row, column, mask, pitch):
    """The corner comes with the tile's place in the coalesced layout."""
    row, column, has_row, has_column = corner[2]
    y = gl.convert_layout(gl.broadcast(y, mask)[0].to(out.dtype.element_ty), row.type.layout)
    gl.store(out + row * pitch + column, y, mask=has_row & has_column)


@gluon.jit
def halves_of(x, AXIS: gl.constexpr):
    """Each thread keeps its own elements."""
    if AXIS == 0:
        first, second = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
    else:
        first, second = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
    return first, second


@gluon.jit
def piece_of(x, top: gl.constexpr, left: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    if x.shape[0] > ROWS:
        HALF: gl.constexpr = x.shape[0] // 2
        return piece_of(halves_of(x, 0)[top // HALF], top % HALF, left, ROWS, COLUMNS)
    elif x.shape[1] > COLUMNS:
        HALF: gl.constexpr = x.shape[1] // 2
        return piece_of(halves_of(x, 1)[left // HALF], top, left % HALF, ROWS, COLUMNS)
    else:
        return gl.convert_layout(x, layout_of_sums(gl.num_warps()), assert_trivial=True)


@gluon.jit
def place_of(top, left, rows, width, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = left + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    return row, column, is_below(row, rows, ROWS), is_below(column, width, COLUMNS)


@gluon.jit
def fetch_piece(fetch: gl.constexpr, place, coalesced, operands, earlier, ACROSS: gl.constexpr):
    """Only whole tiles are loaded in the coalesced layout, and what belongs to rows only once. Unused loads go."""
    direct, tiles, chosen = fetch(*place, operands), fetch(*coalesced, operands), ()
    for at in gl.static_range(len(direct)):
        if len(direct[at].shape) == 0 or direct[at].shape[1] != place[1].shape[1]:
            chosen += (earlier[len(earlier) - 1][at] if ACROSS else direct[at],)
        else:
            chosen += (tiles[at] if direct[at].shape[0] > 1 else direct[at],)
    return chosen


@gluon.jit
def in_layout(x, LAYOUT: gl.constexpr):
    if len(x.shape) == 0:
        return x
    elif isinstance(x.type.layout, gl.AutoLayout):  # a norm's statistics, where all rows share them
        return gl.set_auto_layout(x, LAYOUT)
    else:
        return gl.convert_layout(x, LAYOUT)


@gluon.jit
def copy_factors(ring, a, weights, parts, rows, live_rows, depth):
    a_stages, w_stages, filled, emptied, _ = ring
    STAGES: gl.constexpr = a_stages.shape[0]
    BLOCK_M: gl.constexpr = a_stages.shape[1]
    BLOCK_N: gl.constexpr = w_stages.shape[1]
    gdc_wait()
    gdc_launch_dependents()
    rows = rows if live_rows is None else gl.load(live_rows)
    tile, stage, phase = gl.program_id(0), 0, 1
    for part in gl.static_range(len(parts)):
        # The two weights of a gate lie side by side in a stage, so that one instruction multiplies by both.
        own = weights[part]
        shares = w_stages._reinterpret(
            a.dtype, [STAGES * len(own), own[0].block_shape[0], own[0].block_shape[1]], own[0].layout
        )
        tiles_m, tiles_n = gl.cdiv(rows, BLOCK_M), gl.cdiv(parts[part][0], BLOCK_N // len(own))
        while tile < tiles_m * tiles_n:
            down, across = tile_in_band(tile, tiles_m, tiles_n)
            left = across * (BLOCK_N // len(own))
            for k in range(0, depth, 64):
                mbarrier.wait(emptied.index(stage), phase)
                arrival = filled.index(stage)
                mbarrier.expect(arrival, (BLOCK_M + BLOCK_N) * 128)
                tma.async_copy_global_to_shared(a, [down * BLOCK_M, k], arrival, a_stages.index(stage))
                for at in gl.static_range(len(own)):
                    corner = (left, k) if parts[part][1][1] == 1 else (k, left)
                    tma.async_copy_global_to_shared(own[at], corner, arrival, shares.index(stage * len(own) + at))
                phase ^= (stage == STAGES - 1).to(gl.int32)
                stage = gl.where(stage == STAGES - 1, 0, stage + 1)
            tile += gl.num_programs(0)
        tile -= tiles_m * tiles_n


@gluon.jit
def sum_tile(ring, turn, depth, TEAMS: gl.constexpr, IS_TRANSPOSED: gl.constexpr):
    """The program's tile number `turn`. A barrier shows only its phase's parity, so a team must not look ahead."""
    a_stages, w_stages, filled, emptied, turns = ring
    STAGES: gl.constexpr = a_stages.shape[0]
    BLOCK_M: gl.constexpr = a_stages.shape[1]
    BLOCK_N: gl.constexpr = w_stages.shape[1]
    if IS_TRANSPOSED:
        w_stages = w_stages._reinterpret(w_stages.dtype, [STAGES, 64, BLOCK_N], w_stages.layout)
    steps = gl.cdiv(depth, 64)
    stage, phase, previous = turn * steps % STAGES, turn * steps // STAGES & 1, 0
    sums = gl.zeros((BLOCK_M, BLOCK_N), gl.float32, layout_of_sums(gl.num_warps(), BLOCK_N))
    if TEAMS == 2:
        mbarrier.wait(turns.index(turn & 1), (turn - 1) >> 1 & 1)
    for step in range(steps):
        mbarrier.wait(filled.index(stage), phase)
        factor = w_stages.index(stage) if IS_TRANSPOSED else w_stages.index(stage).permute((1, 0))
        sums = warpgroup_mma_wait(1, (warpgroup_mma(a_stages.index(stage), factor, sums, is_async=True),))
        mbarrier.arrive(emptied.index(previous), pred=step > 0)
        phase ^= (stage == STAGES - 1).to(gl.int32)
        previous, stage = stage, gl.where(stage == STAGES - 1, 0, stage + 1)
    if TEAMS == 2:
        mbarrier.arrive(turns.index(turn + 1 & 1))
    sums = warpgroup_mma_wait(0, (sums,))
    mbarrier.arrive(emptied.index(previous))
    return sums


@gluon.jit
def finish_tile(
    ring, turn, tile, outs, operands, rows, depth,
    width: gl.constexpr, strides, fetch: gl.constexpr, finish: gl.constexpr, RUN: gl.constexpr, WEIGHTS: gl.constexpr,
    INDEX: gl.constexpr, TEAMS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """The epilogue works on one piece at a time, which spares registers, and loads `EARLY` pieces ahead."""
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1] // WEIGHTS
    ROWS: gl.constexpr = 16 * gl.num_warps()
    COLUMNS: gl.constexpr = max(RUN, 64)
    ACROSS: gl.constexpr = BLOCK_N // COLUMNS
    PIECES: gl.constexpr = BLOCK_M // ROWS * ACROSS
    SUMS: gl.constexpr = layout_of_sums(gl.num_warps())
    COALESCED: gl.constexpr = coalesced_layout(gl.num_warps(), COLUMNS, width)
    down, across = tile_in_band(tile, gl.cdiv(rows, BLOCK_M), gl.cdiv(width, BLOCK_N))
    corners, places, fetched = (), (), ()
    for at in gl.static_range(PIECES):
        top, left = (down * BLOCK_M + at // ACROSS * ROWS).to(INDEX), across * BLOCK_N + at % ACROSS * COLUMNS
        corners += ((top, left, place_of(top, left, rows, width, ROWS, COLUMNS, COALESCED)),)
        places += (place_of(top, left, rows, width, ROWS, COLUMNS, SUMS),)
        if at < EARLY:
            fetched += (fetch_piece(fetch, places[at], corners[at][2], operands, fetched, at % ACROSS),)
    sums = sum_tile(ring, turn, depth, TEAMS, strides[1] != 1)
    for at in gl.static_range(PIECES):
        if at + EARLY < PIECES:
            place, coalesced = places[at + EARLY], corners[at + EARLY][2]
            fetched += (fetch_piece(fetch, place, coalesced, operands, fetched, (at + EARLY) % ACROSS),)
        loaded = ()
        for each in gl.static_range(len(fetched[at])):
            loaded += (in_layout(fetched[at][each], SUMS),)
        y = piece_of(sums, at // ACROSS * ROWS, at % ACROSS * COLUMNS, ROWS, COLUMNS)
        gated = piece_of(sums, at // ACROSS * ROWS, at % ACROSS * COLUMNS + BLOCK_N * (WEIGHTS - 1), ROWS, COLUMNS)
        finish(outs, y, gated, loaded, corners[at], *places[at], operands)


@gluon.jit
def work_in_team(
    ring, outs, operands, parts, rows, live_rows, depth,
    INDEX: gl.constexpr, TEAMS: gl.constexpr, EARLY: gl.constexpr, TEAM: gl.constexpr,
):  # fmt: skip
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    gdc_wait()
    rows = rows if live_rows is None else gl.load(live_rows)
    tile, turn = gl.program_id(0) + TEAM * gl.num_programs(0), gl.to_tensor(TEAM)
    for part in gl.static_range(len(parts)):
        tiles = gl.cdiv(rows, BLOCK_M) * gl.cdiv(parts[part][0], BLOCK_N // parts[part][5])
        while tile < tiles:
            finish_tile(ring, turn, tile, outs[part], operands, rows, depth, *parts[part], INDEX, TEAMS, EARLY)
            tile, turn = tile + TEAMS * gl.num_programs(0), turn + TEAMS
        tile -= tiles


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr = 1):
    """Make none that nothing waits on. Its memory would be shared with a tile, which a context switch then spoils."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def hopper_matmul(
    a, weights, outs, operands, rows, live_rows, depth, parts, spans, INDEX: gl.constexpr, RING_BYTES: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, TEAMS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """`live_rows` may point to a count that is less than `rows`."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    STAGES: gl.constexpr = RING_BYTES // ((BLOCK_M + BLOCK_N) * 128)
    line = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    prefetch_weights(spans, line, gl.num_programs(0))
    a_stages = gl.allocate_shared_memory(a.dtype, [STAGES, BLOCK_M, 64], a.layout)
    w_stages = gl.allocate_shared_memory(a.dtype, [STAGES, BLOCK_N, 64], a.layout)
    filled, emptied = new_barriers(STAGES), new_barriers(STAGES)
    ring = (a_stages, w_stages, filled, emptied, new_barriers(2) if TEAMS == 2 else filled)
    fence_async_shared()
    if TEAMS == 2:
        gl.warp_specialize(
            [
                (work_in_team, (ring, outs, operands, parts, rows, live_rows, depth, INDEX, TEAMS, EARLY, 0)),
                (work_in_team, (ring, outs, operands, parts, rows, live_rows, depth, INDEX, TEAMS, EARLY, 1)),
                (copy_factors, (ring, a, weights, parts, rows, live_rows, depth)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (work_in_team, (ring, outs, operands, parts, rows, live_rows, depth, INDEX, TEAMS, EARLY, 0)),
                (copy_factors, (ring, a, weights, parts, rows, live_rows, depth)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[24],
        )


def describe_swizzled(matrix: torch.Tensor, rows: int) -> LaidOutDescriptor:
    """For tiles of so many rows and 64 columns."""
    matrix, block = (matrix, [rows, 64]) if matrix.stride(1) == 1 else (matrix.t(), [64, rows])
    if matrix.data_ptr() % 16:
        matrix = matrix.new_empty_strided(matrix.shape, matrix.stride()).copy_(matrix)
    return LaidOutDescriptor.from_tensor(matrix, block, gl.NVMMASharedLayout(128, 16))


def launch_hopper_matmul(
    kernel: triton.JITFunction, knobs: dict, a: torch.Tensor, weights: tuple, outs: tuple, operands: tuple, units: int,
    options: tuple,
) -> None:  # fmt: skip
    """Warps and registers are no knobs: a warp that asks for registers which its program lacks waits for ever."""
    factors, tiles = [describe_swizzled(a, knobs["BLOCK_M"])], 0
    for own in weights:
        factors += [describe_swizzled(each, knobs["BLOCK_N"] // len(own)) for each in own]
        tiles += ceil_div(a.shape[0], knobs["BLOCK_M"]) * ceil_div(own[0].shape[0], knobs["BLOCK_N"] // len(own))
    warps = 4 if knobs["TEAMS"] == 2 else knobs["BLOCK_M"] // 16
    registers = 168 if warps * knobs["TEAMS"] == 8 else 128
    kernel[(min(tiles, units),)](
        *factors, *outs, *operands, **knobs, num_warps=warps, maxnreg=registers, **dict(options)
    )
