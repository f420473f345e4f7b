"""A few rows times large weights on a CPU, where the time goes to reading each weight once from main memory.

A core reads fastest along one unbroken run of addresses, so columns are summed one after another. The arguments are
those of `project_vectors`.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.kernels.decode.projection_kernels import locate_columns


@triton.jit
def sum_products(weights, x, DEPTH: tl.constexpr):
    """In a block for each bit of DEPTH. None needs a mask, so all are read where they lie."""
    total = 0.0
    for bit in tl.static_range(15, -1, -1):
        if DEPTH >> bit & 1:
            k = (DEPTH >> bit + 1 << bit + 1) + tl.arange(0, 1 << bit)
            total += tl.sum(tl.load(weights + k).to(tl.float32) * tl.load(x + k))
    return total


@triton.jit
def sum_columns(
    sums, weights, x, stride, count, rows: tl.constexpr, depth, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr
):
    for column in range(count):
        for row in range(rows):
            tl.store(sums + row * BLOCK_N + column, sum_products(weights, x + row * BLOCK_K, depth))
        weights += stride


@triton.jit
def stream_vectors(
    scratch, out, operands, parts, second, stride, rows: tl.constexpr, depth,
    read_weights: tl.constexpr, read: tl.constexpr, fetch_weights: tl.constexpr, fetch: tl.constexpr,
    finish: tl.constexpr, INDEX: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Each program has a part of `scratch`: for the rows after their norm, and for the sums of both weights."""
    weight, first, count, before = locate_columns(parts, BLOCK_N)
    x = scratch + tl.program_id(0).to(tl.int64) * (rows * (BLOCK_K + 2 * BLOCK_N))
    sums, others = x + rows * BLOCK_K, x + rows * (BLOCK_K + BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    gains = read_weights(k, operands)
    for row in tl.static_range(rows):
        tl.store(x + row * BLOCK_K + k, read(row, k, gains, operands))
    offset, own_count = first.to(INDEX) * stride, tl.minimum(count - first, BLOCK_N)
    sum_columns(sums, weight + offset, x, stride, own_count, rows, depth, BLOCK_K, BLOCK_N)
    if second is not None:
        sum_columns(others, second[0] + second[1] + offset, x, stride, own_count, rows, depth, BLOCK_K, BLOCK_N)
    lane = tl.arange(0, BLOCK_N)[:, None]
    own = first + lane
    biases = fetch_weights(before + own, own < count, operands)
    for row in tl.static_range(rows):
        y = tl.load(sums + row * BLOCK_N + lane, own < count, 0.0)
        z = y if second is None else tl.load(others + row * BLOCK_N + lane, own < count, 0.0)
        fetched = fetch(row, before + own, own < count, True, biases, operands)
        result = finish(y, z, row, before + own, own < count, True, biases, fetched, operands)
        tl.store(out + before * rows + row * count + own, result, mask=own < count)


def launch_streaming(
    kernel: triton.JITFunction, knobs: dict, out: torch.Tensor, operands: tuple, counts: tuple, rows: int, block_k: int,
    options: tuple,
) -> None:  # fmt: skip
    programs = 0
    for count in counts:
        programs += ceil_div(count, knobs["BLOCK_N"])
    scratch = out.new_empty(programs * rows * (block_k + 2 * knobs["BLOCK_N"]), dtype=torch.float32)
    kernel[(programs,)](scratch, out, *operands, **knobs, **dict(options))


def narrow_if_exact(weights: list) -> tuple:
    """All in bf16 if that changes no value, as where a bf16 checkpoint was loaded in fp32; or else all as they are."""
    narrowed = []
    for weight in weights:
        has_values = weight.untyped_storage().device.type != "meta"
        if not has_values or not torch.equal(weight[:1].bfloat16().float(), weight[:1]):  # most fail here, at no cost
            return tuple(weights)
        narrowed.append(weight.bfloat16())
        if not torch.equal(narrowed[-1].float(), weight):
            return tuple(weights)
    return tuple(narrowed)
