"""Recurrent layers: one kernel for all steps. Each unit's gates are adjacent columns, and a `cell` applies them."""
# mypy: allow-untyped-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.activations import maximum, sigmoid, tanh
from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.tf32 import finish_dots, nearest_tf32, round_to_tf32
from kopt.synth.codegen.waiting import as_message, check_waits, new_mailboxes, receive


@triton.jit
def gru_step(gates, h, c):
    even, odd = tl.split(tl.reshape(gates, (h.shape[0], h.shape[1], 2, 2)))
    reset, new_from_input = tl.split(even)
    keep, new_from_state = tl.split(odd)
    new = tanh(new_from_input + sigmoid(reset) * new_from_state)
    return new + sigmoid(keep) * (h - new), c


@triton.jit
def lstm_step(gates, h, c):
    even, odd = tl.split(tl.reshape(gates, (h.shape[0], h.shape[1], 2, 2)))
    admit, new = tl.split(even)
    keep, emit = tl.split(odd)
    c = sigmoid(keep) * c + sigmoid(admit) * tanh(new)
    return sigmoid(emit) * tanh(c), c


@triton.jit
def rnn_tanh_step(gates, h, c):
    return tanh(gates), c


@triton.jit
def rnn_relu_step(gates, h, c):
    return maximum(gates, 0.0), c


def pack_recurrent(
    weights: list, layers: int, directions: int, width: int, depths: tuple, places: tuple, is_rounded: bool,
    is_depth_first: bool,
) -> tuple:  # fmt: skip
    """Pads the weights, and puts each unit's gates side by side.

    `depths` are those of the first layer's input, of a later layer's, and of the state. `places` says where each gate
    goes, from the input and from the state.
    """
    (from_input, from_state), hidden = places, weights[1].shape[1]

    def spread(tensor: torch.Tensor, targets: tuple, depth: int) -> torch.Tensor:
        packed = tensor.new_zeros(width, 1 + max(from_state), depth)
        for gate, place in zip(tensor.reshape(len(targets), hidden, -1), targets, strict=True):
            packed[:hidden, place, : gate.shape[1]] = gate
        return packed.flatten(0, 1)

    def joined(blocks: list) -> torch.Tensor:
        stacked = torch.stack(blocks).unflatten(0, (-1, directions)).flatten(1, 2)
        return round_to_tf32(stacked) if is_rounded else stacked.mT.contiguous() if is_depth_first else stacked

    each = len(weights) // (layers * directions)
    slots = [weights[at : at + each] for at in range(0, len(weights), each)]
    first = joined([spread(slot[0], from_input, depths[0]) for slot in slots[:directions]])
    # The first layer's entry here is never used; it keeps the numbering the same.
    above = joined([spread(slot[at < directions], from_input, depths[1]) for at, slot in enumerate(slots)])
    recurring = joined([spread(slot[1], from_state, depths[2]) for slot in slots])
    biases = first.new_zeros(len(slots), width * (1 + max(from_state)), 1, dtype=torch.float32)
    for bias, slot in zip(biases, slots if each == 4 else (), strict=False):
        bias += spread(slot[2], from_input, 1).float() + spread(slot[3], from_state, 1)
    return first, above, recurring, biases.view(layers, -1)


@triton.jit
def recurrent_on_cpu(
    gates, recurring, states, cells, out, operands, steps, batch, hidden, width, directions, cell: tl.constexpr,
    GATES: tl.constexpr, HAS_CELLS: tl.constexpr, BLOCK_B: tl.constexpr, UNITS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program takes some sequences through a whole layer, so it needs nothing from any other."""
    direction = tl.program_id(1)
    sequence = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
    live = sequence < batch
    state_row = (direction * batch + sequence) * width
    for step in range(steps):
        time = tl.cast(step + direction * (steps - 1 - 2 * step), tl.int64)
        before = states + step % 2 * (directions * batch * width) + state_row
        after = states + (step + 1) % 2 * (directions * batch * width) + state_row
        for first in range(0, width, UNITS):
            unit = first + tl.arange(0, UNITS)[None, :]
            column = (direction * width + first) * GATES + tl.arange(0, UNITS * GATES)[None, :]
            row = time * batch + sequence
            total = tl.load(gates + row * (directions * width * GATES) + column, mask=live, other=0.0)
            for start in range(0, width, BLOCK_K):
                k = start + tl.arange(0, BLOCK_K)
                weights = tl.load(recurring + k[:, None] * (directions * width * GATES) + column).to(tl.float32)
                total = tl.dot(tl.load(before + k[None, :], live, 0.0), weights, total, input_precision="ieee")
            h = tl.load(before + unit, mask=live, other=0.0)
            h, c = cell(total, h, tl.load(cells + state_row + unit, mask=live, other=0.0) if HAS_CELLS else h)
            if HAS_CELLS:
                tl.store(cells + state_row + unit, c, mask=live)
            tl.store(after + unit, h, mask=live)
            if out is not None:
                target = out + row * (directions * hidden) + direction * hidden + unit
                tl.store(target, h, mask=live & (unit < hidden))


def launch_recurrent_on_cpu(
    kernel: triton.JITFunction, knobs: dict, x: torch.Tensor, initial: list, packed: tuple, operands: tuple,
    batch_first: bool, wanted: tuple,
) -> tuple:  # fmt: skip
    """`wanted` picks among the output, the last states and the last cells."""
    first, above, recurring, biases = packed
    x = x.transpose(0, 1) if batch_first else x
    (steps, batch, _), (layers, width, _), (slots, _, hidden) = x.shape, recurring.shape, initial[0].shape
    directions = slots // layers
    states = x.new_zeros(layers, 3, directions, batch, width, dtype=torch.float32)
    for place, given in zip((0, 2), initial, strict=False):
        states[:, place, ..., :hidden] = given.unflatten(0, (layers, directions))
    x = x.reshape(steps * batch, -1)
    for layer in range(layers):
        weights = above[layer, : directions * hidden] if layer else first[0]
        gates = torch.addmm(biases[layer], x.float(), weights.float())
        x = x.new_empty(steps * batch, directions * hidden) if layer < layers - 1 or 0 in wanted else None
        grid = (ceil_div(batch, knobs["BLOCK_B"]), directions)
        kernel[grid](gates, recurring[layer], states[layer], states[layer, 2], x, *operands, **knobs)
    results = []
    if 0 in wanted:
        results.append(x.view(steps, batch, -1).transpose(0, int(batch_first)))
    for place in (steps % 2,) * (1 in wanted) + (2,) * (2 in wanted):
        results.append(first.new_empty(slots, batch, hidden).copy_(states[:, place, ..., :hidden].flatten(0, 1)))
    return tuple(results)


@triton.jit
def as_operand(x, PRECISION: tl.constexpr):
    return nearest_tf32(x) if PRECISION == "tf32" else x


@triton.jit
def project_inputs(
    x, weights, biases, gates, operands, step_stride, batch_stride, STRIDE: tl.constexpr, DEPTH: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr, steps, batch, columns, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """What a layer's input adds to its gates, for all steps at once."""
    across = tl.cdiv(columns, BLOCK_N)
    row = (tl.program_id(0) // across).to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_rows, in_columns = row < steps * batch, column < columns
    x += row // batch * step_stride + row % batch * batch_stride
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K).to(INDEX)
        a = tl.load(x + k[None, :] * STRIDE, mask=in_rows & (k[None, :] < DEPTH), other=0.0)
        b = tl.load(weights + column * WEIGHT_STRIDE + k[:, None], mask=in_columns & (k[:, None] < DEPTH), other=0.0)
        total = tl.dot(as_operand(a, PRECISION), b, total, input_precision=PRECISION)
        finish_dots(PRECISION)
    total += tl.load(biases + column, mask=in_columns)
    tl.store(gates + row * columns + column, total, mask=in_rows & in_columns)


@triton.jit
def dot_shares(weights, states, total, PRECISION: tl.constexpr):
    return tl.dot(weights, tl.permute(states, (0, 2, 1)).to(weights.dtype), total, input_precision=PRECISION)


@triton.jit
def add_shares(shares):
    """Adds up the warps' shares. Unlike tl.sum, this moves them once, to the threads that apply the gates."""
    shares = tl.permute(shares, (2, 1, 0))
    for _ in tl.static_range(4):
        if shares.shape[2] > 1:
            left, right = tl.split(tl.reshape(shares, (shares.shape[0], shares.shape[1], shares.shape[2] // 2, 2)))
            shares = left + right
    return tl.reshape(shares, (shares.shape[0], shares.shape[1]))


@triton.jit
def load_state(states, strides, slot, sequence, unit, real):
    source = states + slot * strides[0] + sequence[:, None] * strides[1] + unit * strides[2]
    return tl.load(source, mask=real, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["layer", "first_tile"])
def wavefront(
    gates, above, recurring, biases, first_h, first_c, mailboxes, out, last_h, last_c, operands, layer, first_tile,
    SHARES: tl.constexpr, steps, batch, hidden, width, state_strides, cell: tl.constexpr,
    DIRECTIONS: tl.constexpr, GATES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    POLLS: tl.constexpr, INDEX: tl.constexpr, UNITS: tl.constexpr, BLOCK_B: tl.constexpr, STACKED: tl.constexpr,
):  # fmt: skip
    """A program keeps the weights of a few units on chip for all steps. Each of its warps sums a share of the depth.

    The grid's second axis holds the two directions, or stacked layers, each of which runs just behind the one below.
    """
    lane = tl.program_id(1)
    slot = layer * DIRECTIONS + lane
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    gate = tl.program_id(0) * UNITS * GATES + tl.arange(0, UNITS * GATES)
    sequence = (first_tile + tl.program_id(2)) * BLOCK_B + tl.arange(0, BLOCK_B)
    live = sequence[:, None] < batch
    real = live & (unit < hidden)
    k = tl.arange(0, SHARES)[:, None, None] * (DEPTH // SHARES) + tl.arange(0, DEPTH // SHARES)[None, None, :]
    weight = (slot * (width * GATES) + gate[None, :, None]) * DEPTH + k
    # These are rounded already, but the result of arithmetic stays in registers, not in shared memory.
    state_weights = as_operand(tl.load(recurring + weight), PRECISION)

    # Each step's states have mailboxes of their own: [lane, step, sequence, unit].
    lane_boxes = tl.cast(steps + 1, INDEX) * batch * width
    here = mailboxes + lane * lane_boxes
    below = tl.cast(steps, INDEX) * batch * width  # how far back the layer below left this step's input
    mine = sequence[:, None] * width + unit
    everyone = sequence[None, :, None] * width + k
    expected = (sequence[None, :, None] < batch) & (k < width)
    patience = POLLS
    h = load_state(first_h, state_strides[0], slot, sequence, unit, real)
    c = load_state(first_c, state_strides[1], slot, sequence, unit, real) if len(state_strides) == 2 else h
    tl.store(here + mine, as_message(as_operand(h, PRECISION)), mask=live)

    nothing = tl.zeros((SHARES, UNITS * GATES, BLOCK_B), tl.float32)
    shares = nothing
    if DIRECTIONS == 2:
        time, onward = lane.to(INDEX) * (steps - 1), 1 - 2 * lane
        gates += sequence[:, None] * (2 * width * GATES) + lane * (width * GATES) + gate[None, :]
        is_projected = live
        bias = 0.0
    else:
        time, onward = (lane * 0).to(INDEX), 1
        gates += sequence[:, None] * (width * GATES) + gate[None, :]
        is_projected = live & (lane == 0)
        bias = tl.load(biases + slot * (width * GATES) + gate[None, :], mask=lane > 0, other=0.0)
    if STACKED:
        input_weights = tl.load(above + weight, mask=lane > 0, other=0.0)
        x, patience = receive(here - below + everyone, expected & (lane > 0), patience)
        shares = dot_shares(input_weights, x, nothing, PRECISION)
    step_gates = batch * DIRECTIONS * width * GATES
    projected = tl.load(gates + time * step_gates, mask=is_projected, other=0.0)
    for step in range(steps):
        goes_on = step < steps - 1
        upcoming = tl.load(gates + (time + onward) * step_gates, mask=is_projected & goes_on, other=0.0)
        states, patience = receive(here + everyone, expected, patience)
        h, c = cell(add_shares(dot_shares(state_weights, states, shares, PRECISION)) + (projected + bias), h, c)
        here += batch * width
        tl.store(here + mine, as_message(as_operand(h, PRECISION)), mask=live)
        if out is not None:
            target = out + (time * batch + sequence[:, None]) * (DIRECTIONS * hidden)
            if DIRECTIONS == 2:
                tl.store(target + lane * hidden + unit, h, mask=real)
            else:
                tl.store(target + unit, h, mask=real & (lane == tl.num_programs(1) - 1))
        if STACKED:
            # The next step's input is dealt with while this step's states travel.
            x, patience = receive(here - below + everyone, expected & (lane > 0) & goes_on, patience)
            shares = dot_shares(input_weights, x, nothing, PRECISION)
        projected = upcoming
        time += onward
    if last_h is not None:
        tl.store(last_h + (slot * batch + sequence[:, None]) * hidden + unit, h, mask=real)
    if last_c is not None:
        tl.store(last_c + (slot * batch + sequence[:, None]) * hidden + unit, c, mask=real)
    tl.store(mailboxes + tl.num_programs(1) * lane_boxes, 0, mask=patience == 0)


def wavefront_layers(
    kernels: tuple, tables: tuple, x: torch.Tensor, initial: list, packed: tuple, operands: tuple, width: int,
    wanted: tuple,
) -> tuple | None:  # fmt: skip
    """`x` has the steps first. None if this process has too little of the device for all programs to be resident."""
    (kernel, projection), (knobs, tiling), (first, above, recurring, biases) = kernels, tables, packed
    (steps, batch, _), (layers, columns), (slots, _, hidden) = x.shape, biases.shape, initial[0].shape
    directions, parts, tiles = slots // layers, width // knobs["UNITS"], ceil_div(batch, knobs["BLOCK_B"])
    room = torch.cuda.get_device_properties(x.device).multi_processor_count  # one program each always fits
    if parts * directions > room:
        return None
    stack = min(layers, room // parts) if knobs["STACKED"] else 1
    last = [x.new_empty(slots, batch, hidden) if position in wanted else None for position in (1, 2)]
    gates = x.new_empty(steps * batch, columns, dtype=torch.float32)
    out = x
    for layer in range(0, layers, stack):
        weights = above[layer] if layer else first[0]
        grid = (ceil_div(steps * batch, tiling["BLOCK_M"]) * ceil_div(columns, tiling["BLOCK_N"]),)
        projection[grid](
            out, weights, biases[layer], gates, *operands, *out.stride(), out.shape[2], weights.shape[1], **tiling
        )
        out = x.new_empty(steps, batch, directions * hidden) if layer + stack < layers or 0 in wanted else None
        lanes = 2 if directions == 2 else min(stack, layers - layer)
        mailboxes = new_mailboxes(lanes * (steps + 1) * batch * width, x.device)
        together = room // (parts * lanes)
        for tile in range(0, tiles, together):
            try:
                kernel[parts, lanes, min(together, tiles - tile)](
                    gates, above, recurring, biases, initial[0], initial[-1], mailboxes, out, *last, *operands,
                    layer, tile, knobs["num_warps"], launch_cooperative_grid=True, **knobs,
                )  # fmt: skip
            except RuntimeError as error:
                if "cooperative" not in str(error):
                    raise
                return None
        check_waits(mailboxes)
    return out, *last


def launch_wavefront(
    kernels: tuple, tables: tuple, library: Callable, x: torch.Tensor, initial: list, weights: list, packed: tuple,
    operands: tuple, width: int, batch_first: bool, wanted: tuple,
) -> tuple:  # fmt: skip
    """`wanted` picks among the output, the last states and the last cells."""
    x = x.transpose(0, 1) if batch_first else x
    results = wavefront_layers(kernels, tables, x, initial, packed, operands, width, wanted)
    if results is None:
        states, layers, slots = [each.contiguous() for each in initial], len(packed[-1]), len(initial[0])
        has_biases = len(weights) == 4 * slots
        results = library(
            x, states if states[1:] else states[0], weights, has_biases, layers, 0.0, False, slots > layers, False
        )
    return tuple(results[at].transpose(0, 1) if batch_first and at == 0 else results[at] for at in wanted)
