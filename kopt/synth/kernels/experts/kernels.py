"""Sorts pairs of a token and a slot by expert, multiplies each run of them by its expert's weights, and adds them up.

Nothing is padded or copied: `order` lists the pairs, and tiles gather their rows through it. A stack of weights is a
tuple: its tensors (one for each expert, or one for all), an offset, and the strides of an expert, a column and the
summed axis.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div


@triton.jit
def rank_scores(
    scores, best, places, operands, rows, width, choices: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """As in PyTorch on a GPU, NaN is the best score, and of equal ones the first is chosen."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x = tl.load(scores + row * width + column, mask=(row < rows) & (column < width), other=0.0).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    keys = tl.where(x == x, bits ^ ((bits >> 31) & (2**31 - 1)), 2**31 - 1)  # integers in the same order
    keys = tl.where(column < width, keys, -(2**31))
    for slot in tl.static_range(choices):
        place = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), column, BLOCK), 1, keep_dims=True)
        tl.store(best + row * choices + slot + 0 * column, x, mask=(row < rows) & (column == place))
        tl.store(places + row * choices + slot, place, mask=row < rows)
        keys = tl.where(column == place, -(2**31), keys)


def launch_rank_scores(kernel: triton.JITFunction, knobs: dict, tensors: tuple, operands: tuple, rows: int) -> None:
    kernel[(ceil_div(rows, knobs["BLOCK_ROWS"]),)](*tensors, *operands, **knobs)


@triton.jit
def sort_by_expert(ids, order, counts, operands, pairs, stride, least, most, BLOCK: tl.constexpr):
    """A program an expert. It counts the pairs that come before its own, and then lists its own in their order."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        chosen = tl.load(ids + pair * stride, mask=pair < pairs, other=-1)
        if least is not None:
            tl.device_assert(chosen >= least, "index out of range", mask=pair < pairs)
        if most is not None:
            tl.device_assert(chosen <= most, "index out of range", mask=pair < pairs)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_own = tl.load(ids + pair * stride, mask=pair < pairs, other=-1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, pair, mask=is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, end - first)


def launch_sort(kernel: triton.JITFunction, knobs: dict, tensors: tuple, operands: tuple, count: int) -> None:
    kernel[(count,)](*tensors, *operands, **knobs, debug=True, sanitize_overflow=False)


@triton.jit
def locate_expert_tile(counts, count, tiles_n, SLOTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """The expert (`count` if there is no work), the tile's place in the order, the end of the run, and its column.

    The tiles of one expert run together, rows first, so its weights come from memory once.
    """
    number = tl.arange(0, SLOTS)
    rows = tl.load(counts + number, mask=number < count, other=0)
    tiles = tl.cdiv(rows, BLOCK_M) * tiles_n
    is_before = tl.cumsum(tiles) <= tl.program_id(0)
    expert = tl.sum((is_before & (number < count)).to(tl.int32))
    first = tl.sum(tl.where(is_before, rows, 0))
    own = tl.sum(tl.where(number == expert, rows, 0))
    tile, tiles_m = tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0)), tl.maximum(tl.cdiv(own, BLOCK_M), 1)
    return expert, first + tile % tiles_m * BLOCK_M, first + own, tile // tiles_m


@triton.jit
def columns_of_expert(stack, expert, column):
    pointer = stack[0][0]
    for other in tl.static_range(1, len(stack[0])):
        pointer = tl.where(expert == other, stack[0][other], pointer)
    return pointer + (stack[1] + expert.to(tl.int64) * stack[2]) + column * stack[3]


@triton.jit
def multiply_by_expert(
    x, order, counts, out, operands, count, width, depth, stride, slots, weights, biases, activate: tl.constexpr,
    GATHERS: tl.constexpr, SCATTERS: tl.constexpr, PRECISION: tl.constexpr, SLOTS: tl.constexpr, INDEX: tl.constexpr,
    WOVEN: tl.constexpr, ZEROES_SPARE_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Reads a row for each token if it GATHERS, and writes one for each pair if it SCATTERS. Other rows are sorted.

    With two stacks of `weights`, `activate` takes both results, as a gated activation does. With one that is
    WOVEN, it takes the even columns and the odd ones.
    """
    expert, first, end, across = locate_expert_tile(counts, count, tl.cdiv(width, BLOCK_N), SLOTS, BLOCK_M)
    if expert < count:
        place = (first + tl.arange(0, BLOCK_M)[:, None]).to(INDEX)
        READ: tl.constexpr = BLOCK_N * (1 + WOVEN)
        column = (across * READ + tl.arange(0, READ)[None, :]).to(INDEX)
        has_column = column < width * (1 + WOVEN)
        pair = tl.load(order + place, mask=place < end, other=0).to(INDEX)
        rows = x + (pair // slots if GATHERS else place if ZEROES_SPARE_ROWS else tl.minimum(place, end - 1)) * stride
        gates = columns_of_expert(weights[0], expert, column)
        gate = tl.zeros((BLOCK_M, READ), tl.float32)
        up = gate
        if len(weights) > 1:
            ups = columns_of_expert(weights[1], expert, column)
        for start in range(0, depth, BLOCK_K):
            k = (start + tl.arange(0, BLOCK_K)).to(INDEX)
            has_k = (k < depth) | (depth % BLOCK_K == 0)
            inside = has_k[:, None] & has_column
            has_a = has_k[None, :] & (place < end) if ZEROES_SPARE_ROWS else has_k[None, :]
            a = tl.load(rows + k[None, :], mask=has_a, other=0.0)
            b = tl.load(gates + k[:, None] * weights[0][4], mask=inside, other=0.0)
            gate = tl.dot(a, b, gate, input_precision=PRECISION)
            if len(weights) > 1:
                b = tl.load(ups + k[:, None] * weights[1][4], mask=inside, other=0.0)
                up = tl.dot(a, b, up, input_precision=PRECISION)
        if biases[0] is not None:
            gate += tl.load(columns_of_expert(biases[0], expert, column), mask=has_column, other=0.0)
        if biases[1] is not None:
            up += tl.load(columns_of_expert(biases[1], expert, column), mask=has_column, other=0.0)
        if WOVEN:
            gate, up = tl.split(tl.reshape(gate, (BLOCK_M, BLOCK_N, 2)))
            column = (across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]).to(INDEX)
        target = out + (pair if SCATTERS else place) * width + column
        tl.store(target, activate(gate, up, operands), mask=(place < end) & (column < width))


def launch_multiply_by_expert(
    kernel: triton.JITFunction, knobs: dict, tensors: tuple, operands: tuple, pairs: int, count: int, width: int
) -> None:
    """There is a program for every tile that any routing could need. The spare ones end at once."""
    most_tiles = min(pairs, (pairs + count * (knobs["BLOCK_M"] - 1)) // knobs["BLOCK_M"])
    kernel[(most_tiles * ceil_div(width, knobs["BLOCK_N"]),)](*tensors, *operands, **knobs)


@triton.jit
def mix_expert_results(
    results, ids, out, operands, count, width, slots: tl.constexpr, stride,
    read_scale: tl.constexpr, write: tl.constexpr, BY_EXPERT: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(INDEX) + tl.zeros((1,), INDEX)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.range(slots, loop_unroll_factor=min(slots, 8)):
        pair = token * slots + slot
        expert = tl.load(ids + pair * stride)
        is_served = (expert >= 0) & (expert < count)
        result = tl.load(results + pair * width + column, mask=is_served & (column < width), other=0.0).to(tl.float32)
        if read_scale is not None:
            result *= read_scale(token, tl.where(is_served, expert if BY_EXPERT else slot, 0), operands)
        y += tl.where(is_served, result, 0.0)
    write(out, y, token, column, operands)


def launch_mix(
    kernel: triton.JITFunction, knobs: dict, results: torch.Tensor, ids: torch.Tensor, out: torch.Tensor,
    operands: tuple, tokens: int,
) -> None:  # fmt: skip
    kernel[tokens, ceil_div(results.shape[1], knobs["BLOCK"])](results, ids, out, *operands, **knobs)
