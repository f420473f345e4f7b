"""The head's exponentials with specialised warps, in Gluon, for GPUs with `wgmma`. Results are as in `head_kernels`.

One warp copies tiles of the factors, as in the matmul of `hopper_kernels`. Two teams take half of a tile's rows each,
and do not wait for each other. Their results go out a piece at a time, which leaves room for a fourth stage.
"""
# mypy: allow-untyped-defs, disable-error-code="assignment, has-type, no-redef, var-annotated"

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

from kopt.synth.codegen.grids import ceil_div, tile_in_band
from kopt.synth.kernels.matmul.hopper_kernels import describe_swizzled, layout_of_sums, new_barriers, piece_of


@gluon.jit
def copy_head_factors(ring, x, weight, rows, padded, depth):
    x_stages, w_stages, filled, emptied = ring
    STAGES: gl.constexpr = x_stages.shape[0]
    BLOCK_M: gl.constexpr = x_stages.shape[1]
    BLOCK_N: gl.constexpr = w_stages.shape[1]
    tiles_m, tiles_n, stage, phase = gl.cdiv(rows, BLOCK_M), gl.cdiv(padded, BLOCK_N), 0, 1
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        across, down = tile_in_band(tile, tiles_n, tiles_m)
        for k in range(0, depth, 64):
            mbarrier.wait(emptied.index(stage), phase)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, (BLOCK_M + BLOCK_N) * 128)
            tma.async_copy_global_to_shared(x, [down * BLOCK_M, k], arrival, x_stages.index(stage))
            tma.async_copy_global_to_shared(weight, [across * BLOCK_N, k], arrival, w_stages.index(stage))
            phase ^= (stage == STAGES - 1).to(gl.int32)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def sum_head_tile(ring, turn, depth, TEAM: gl.constexpr):
    """A team's half of the rows, in the program's tile number `turn`."""
    x_stages, w_stages, filled, emptied = ring
    STAGES: gl.constexpr = x_stages.shape[0]
    TALL: gl.constexpr = x_stages.shape[1] // 2
    BLOCK_N: gl.constexpr = w_stages.shape[1]
    halves = x_stages._reinterpret(x_stages.dtype, [2 * STAGES, TALL, 64], x_stages.layout)
    steps = gl.cdiv(depth, 64)
    stage, phase, previous = turn * steps % STAGES, turn * steps // STAGES & 1, 0
    sums = gl.zeros((TALL, BLOCK_N), gl.float32, layout_of_sums(gl.num_warps(), BLOCK_N))
    for step in range(steps):
        mbarrier.wait(filled.index(stage), phase)
        own = halves.index(2 * stage + TEAM)
        sums = warpgroup_mma_wait(1, (warpgroup_mma(own, w_stages.index(stage).permute((1, 0)), sums, is_async=True),))
        mbarrier.arrive(emptied.index(previous), pred=step > 0)
        phase ^= (stage == STAGES - 1).to(gl.int32)
        previous, stage = stage, gl.where(stage == STAGES - 1, 0, stage + 1)
    sums = warpgroup_mma_wait(0, (sums,))
    mbarrier.arrive(emptied.index(previous))
    return sums


@gluon.jit
def store_powers(sums, room, powers, tiles, top, across, rows, operands, classes, padded, finish: gl.constexpr):
    ROWS: gl.constexpr = room.shape[1]
    BLOCK_N: gl.constexpr = sums.shape[1]
    SUMS: gl.constexpr = layout_of_sums(gl.num_warps())
    tiles_n = gl.cdiv(padded, BLOCK_N)
    for down in gl.static_range(sums.shape[0] // ROWS):
        logits, slopes = (), ()
        for at in gl.static_range(BLOCK_N // 64):
            column = across * BLOCK_N + at * 64 + gl.arange(0, 64, gl.SliceLayout(0, SUMS))[None, :]
            z, slope = finish(piece_of(sums, down * ROWS, at * 64, ROWS, 64), column, operands)
            if classes % BLOCK_N != 0:
                z = gl.where(column < classes, z, float("-inf"))
            peak = gl.maximum(gl.max(z, 1), -3e38 if at == 0 else peak)  # noqa: F821
            logits += (z,)
            slopes += (slope,)
        level = gl.where(gl.abs(peak) > 1e7, peak, gl.floor((peak + 32.0) / 80.0) * 80.0)
        for at in gl.static_range(BLOCK_N // 64):
            z = gl.exp2((logits[at] - level[:, None]) * 1.4426950408889634)
            mass = gl.sum(z, 1) if at == 0 else mass + gl.sum(z, 1)  # noqa: F821
            z = (z * slopes[at]).to(gl.bfloat16)
            tma.store_wait(1)
            room.index(at % 2).store(z)
            fence_async_shared()
            tma.async_copy_shared_to_global(powers, [top + down * ROWS, across * BLOCK_N + at * 64], room.index(at % 2))
        row = top + down * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))
        gl.store(tiles + 2 * row * tiles_n + across, mass, mask=row < rows)
        gl.store(tiles + (2 * row + 1) * tiles_n + across, level, mask=row < rows)


@gluon.jit
def exponentiate_in_team(
    ring, room, powers, tiles, rows, operands, classes, padded, depth, finish: gl.constexpr, TEAM: gl.constexpr,
):  # fmt: skip
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    tiles_m, tiles_n, turn = gl.cdiv(rows, BLOCK_M), gl.cdiv(padded, ring[1].shape[1]), gl.to_tensor(0)
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        sums = sum_head_tile(ring, turn, depth, TEAM)
        across, down = tile_in_band(tile, tiles_n, tiles_m)
        top = down * BLOCK_M + TEAM * (BLOCK_M // 2)
        store_powers(sums, room, powers, tiles, top, across, rows, operands, classes, padded, finish)
        turn += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows"])
def exponentiate_on_hopper(
    x, weight, powers, tiles, rows, operands, classes, padded, depth, finish: gl.constexpr, BLOCK_N: gl.constexpr,
):  # fmt: skip
    x_stages = gl.allocate_shared_memory(x.dtype, [4, 384 - BLOCK_N, 64], x.layout)
    w_stages = gl.allocate_shared_memory(x.dtype, [4, BLOCK_N, 64], x.layout)
    ring = (x_stages, w_stages, new_barriers(4), new_barriers(4, 2))
    first = gl.allocate_shared_memory(x.dtype, [2, 64, 64], x.layout)
    second = gl.allocate_shared_memory(x.dtype, [2, 64, 64], x.layout)
    fence_async_shared()
    gl.warp_specialize(
        [
            (exponentiate_in_team, (ring, first, powers, tiles, rows, operands, classes, padded, depth, finish, 0)),
            (exponentiate_in_team, (ring, second, powers, tiles, rows, operands, classes, padded, depth, finish, 1)),
            (copy_head_factors, (ring, x, weight, rows, padded, depth)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def launch_exponentiate_on_hopper(
    kernel: triton.JITFunction, knobs: dict, x: torch.Tensor, weight: torch.Tensor, powers: torch.Tensor,
    tiles: torch.Tensor, operands: tuple, units: int,
) -> None:  # fmt: skip
    """A tile is 128 by 256, either way round. Warps and registers are no knobs, as in `launch_hopper_matmul`."""
    tall = 384 - knobs["BLOCK_N"]
    described = [describe_swizzled(*each) for each in ((x, tall), (weight, knobs["BLOCK_N"]), (powers, 64))]
    programs = min(units, ceil_div(len(x), tall) * tiles.shape[2])
    kernel[(programs,)](*described, tiles, len(x), *operands, **knobs, num_warps=4, maxnreg=168)
