"""The loop of a scan in Gluon, whose chunks pass through shared memory with two barriers each.

Tiles have the axes (time, channel, inner). All threads share the loading and preparing of a chunk, and the finishing of
its results. In the steps between, a thread holds the states of a few channels, and its share of the reduced axis.
"""
# mypy: allow-untyped-defs, disable-error-code="assignment, no-redef, var-annotated"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def layout_of_steps(block, share, lanes, warps):
    """Warps that are left without channels repeat the others' steps."""
    return gl.BlockedLayout(
        [1, max(block * lanes // (32 * warps), 1), share], [1, 32 // lanes, lanes], [1, warps, 1], [2, 1, 0]
    )


@gluon.constexpr_function
def layout_of_chunk(axis, chunk, width, warps):
    """The threads lie along that axis, and then along time."""
    vector = max(min(chunk * width // (32 * warps), width, 4), 1)
    across = min(width // vector, 32)
    beside = min(width // (vector * across), warps)
    parts = [(1, vector), (32 // across, across), (warps // beside, beside)]
    sizes = [[along_time, own, 1] if axis == 1 else [along_time, 1, own] for along_time, own in parts]
    return gl.BlockedLayout(sizes[0], sizes[1], sizes[2], [axis, 3 - axis, 0])


@gluon.constexpr_function
def layout_of_stage(row):
    """Threads that each read a row meet in no bank."""
    return gl.SwizzledSharedLayout(min(row, 4), max(32 // row, 1), max(min(row, 32) // 4, 1), [2, 1, 0])


@gluon.jit
def count_along(AXIS: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    if AXIS == 0:
        return gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def indices_in(LAYOUT: gl.constexpr, corner, TIMES: gl.constexpr, BLOCK: gl.constexpr, INNER: gl.constexpr):
    time, channel = count_along(0, TIMES, LAYOUT).to(corner.dtype), corner + count_along(1, BLOCK, LAYOUT)
    return time, channel, count_along(2, INNER, LAYOUT).to(corner.dtype)


@gluon.jit
def stage(tile):
    return gl.allocate_shared_memory(tile.dtype, tile.shape, layout_of_stage(tile.shape[2]), tile)


@gluon.jit
def sum_own_share(x, LANES: gl.constexpr):
    return x if x.shape[2] == 1 else gl.sum(x.reshape(1, x.shape[1], LANES, x.shape[2] // LANES), 3)


@gluon.jit
def scan_in_stages(
    operands, BLOCK: gl.constexpr, steps, channels,
    start: gl.constexpr, fetch: gl.constexpr, prepare: gl.constexpr, advance: gl.constexpr, write: gl.constexpr,
    finish: gl.constexpr, outputs, INNER: gl.constexpr, INDEX: gl.constexpr, CHUNK: gl.constexpr, LANES: gl.constexpr,
):  # fmt: skip
    """A result of `advance` that still has the reduced axis is summed over it after the chunk."""
    STEPS: gl.constexpr = layout_of_steps(BLOCK, INNER // LANES, LANES, gl.num_warps())
    SUMS: gl.constexpr = layout_of_steps(BLOCK, 1, LANES, gl.num_warps())
    BY_CHANNEL: gl.constexpr = layout_of_chunk(1, CHUNK, BLOCK, gl.num_warps())
    HOLDS: gl.constexpr = finish is not None and steps % CHUNK != 0  # the states, past the last step
    blocks = gl.cdiv(channels, BLOCK)
    outer, corner = (gl.program_id(0) // blocks).to(INDEX), (gl.program_id(0) % blocks * BLOCK).to(INDEX)
    one, own_channel, own_inner = indices_in(STEPS, corner, 1, BLOCK, INNER)
    turn = count_along(0, CHUNK, SUMS)
    # Each input is made in both layouts, and the compiler drops the one that is not used.
    time, channel, inner = indices_in(BY_CHANNEL, corner, CHUNK, BLOCK, INNER)
    wide = indices_in(layout_of_chunk(2, CHUNK, INNER, gl.num_warps()), corner, CHUNK, BLOCK, INNER)

    ahead, wide_ahead = fetch(time, outer, channel, inner, operands), fetch(wide[0], outer, wide[1], wide[2], operands)
    states, constants = start(outer, own_channel, own_inner, operands)
    states = [gl.broadcast(initial, one)[0] for initial in states]
    for first in range(0, steps, CHUNK):
        loaded = ahead
        inputs, wide_inputs = prepare(loaded, operands), prepare(wide_ahead, operands)
        ahead = fetch(first + CHUNK + time, outer, channel, inner, operands)
        wide_ahead = fetch(first + CHUNK + wide[0], outer, wide[1], wide[2], operands)
        stages = ()
        for at in gl.static_range(len(inputs)):
            stages += (stage(inputs[at] if inputs[at].shape[2] == 1 else wide_inputs[at]),)
        results = ()
        for step in gl.static_range(CHUNK):
            given = [each.slice(step, 1).load(STEPS) for each in stages]
            renewed, own = advance(states, given, constants, own_channel, own_inner, operands)
            kept, gathered = (), ()
            for at in gl.static_range(len(states)):
                state = gl.broadcast(renewed[at], states[at])[0]
                kept += (gl.where(first + step < steps, state, states[at]) if HOLDS else state,)
            for at in gl.static_range(len(own)):
                result = gl.convert_layout(sum_own_share(own[at], LANES), SUMS)
                gathered += (gl.where(turn == step, result, result if step == 0 else results[at]),)
            states, results = kept, gathered
        if write is not None:
            stages = [stage(each) for each in results]
            sums = [gl.sum(each.load(BY_CHANNEL), 2, keep_dims=True) for each in stages]
            write(outputs, sums, loaded, first + time, outer, channel, inner, operands)
    if finish is not None:
        finish(outputs, states, outer, own_channel, own_inner, operands)
