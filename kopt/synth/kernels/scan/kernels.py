"""The loop of a scan. Its states stay in registers, and its inputs are loaded a chunk of steps ahead.

Inputs and results have the axes (time, share, channel, lane, 1), and whatever layout suits their memory. The steps work
on tiles of (1, time, share, channel, lane). No load decides the layout of those, so Triton spreads the threads over the
last two axes, and each thread holds all times of a chunk, and its share of the reduced axis.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div


@triton.jit
def take_step(chunk, is_now):
    """Free on a GPU: one thread holds every time, and integer zeros fold away."""
    if chunk.shape[1] == 1:
        return chunk
    else:
        bits = tl.where(is_now, chunk.to(tl.int32, bitcast=True), 0)
        return tl.sum(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def enter_steps(tiles, like, TIMES: tl.constexpr):
    """The sum over one element keeps the compiler from making these tiles in the steps' layout, in every lane."""
    return [
        tl.broadcast_to(tl.sum(each, 4)[None], (1, TIMES, like.shape[2], like.shape[3], like.shape[4]))
        for each in tiles
    ]


@triton.jit
def leave_steps(tile):
    return tl.expand_dims(tl.sum(tile, 0), 4)


@triton.jit
def choose_each(condition, chosen, others):
    result = ()  # type: tuple
    for at in tl.static_range(len(chosen)):
        result += (tl.where(condition, chosen[at], others[at]),)
    return result


@triton.jit
def sum_lanes(x):
    return tl.sum(tl.sum(x, 2, keep_dims=True), 4, keep_dims=True)


@triton.jit
def max_keeping_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max_lanes(x):
    return tl.reduce(tl.reduce(x, 2, max_keeping_nan, keep_dims=True), 4, max_keeping_nan, keep_dims=True)


@triton.jit
def scan_steps(
    operands, BLOCK: tl.constexpr, steps, channels,
    start: tl.constexpr, fetch: tl.constexpr, prepare: tl.constexpr, advance: tl.constexpr, write: tl.constexpr,
    finish: tl.constexpr, outputs, INNER: tl.constexpr, INDEX: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK channels, and the whole of the reduced axis, which LANES threads share."""
    blocks = tl.cdiv(channels, BLOCK)
    outer = (tl.program_id(0) // blocks).to(INDEX)
    own_channel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)).to(INDEX)[None, None, :, None]
    share = tl.arange(0, INNER // LANES)[None, :, None, None]
    own_inner = (share + tl.arange(0, LANES)[None, None, None, :] * (INNER // LANES)).to(INDEX)
    channel, inner = tl.expand_dims(own_channel, 4), tl.expand_dims(own_inner, 4)
    time = tl.arange(0, CHUNK).to(INDEX)[:, None, None, None, None]
    turn = tl.broadcast_to(tl.arange(0, CHUNK)[None, :, None, None, None], (1, CHUNK, 1, BLOCK, LANES))
    now = tl.broadcast_to(turn, (1, CHUNK, INNER // LANES, BLOCK, LANES))

    ahead = fetch(time, outer, channel, inner, operands)
    states, constants = start(outer, channel, inner, operands)
    states, constants = enter_steps(states, now, 1), enter_steps(constants, now, 1)
    for first in tl.range(0, steps, CHUNK, num_stages=1):
        loaded = ahead
        ahead = fetch(first + CHUNK + time, outer, channel, inner, operands)
        inputs = enter_steps(prepare(loaded, operands), now, CHUNK)
        results = ()
        for step in tl.static_range(CHUNK):
            given = [take_step(each, now == step) for each in inputs]
            renewed, own = advance(states, given, constants, own_channel[None], own_inner[None], operands)
            states = renewed if steps % CHUNK == 0 else choose_each(first + step < steps, renewed, states)
            results = choose_each(turn == step, own, own if step == 0 else results)
        if write is not None:
            write(outputs, results, loaded, first + time, outer, channel, inner, operands)
    if finish is not None:
        finish(outputs, [leave_steps(each) for each in states], outer, channel, inner, operands)


def launch_scan(
    kernel: triton.JITFunction, knobs: dict, outputs: tuple, operands: tuple, outer: int, channels: int, block: int
) -> None:
    """With no `block` given, there is one element of the last two axes for each thread."""
    block = block or knobs.get("BLOCK") or max(32 * knobs["num_warps"] // knobs["LANES"], 1)
    kernel[(outer * ceil_div(channels, block),)](*operands, outputs=outputs, **{**knobs, "BLOCK": block})
