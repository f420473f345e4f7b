"""Convolutions as matmuls that read their input where it lies. `read` gives a tile of it, with any prologue applied."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.tf32 import finish_dots, nearest_tf32
from kopt.synth.kernels.conv.norm_kernels import new_partials, store_partials, tile_moments
from kopt.synth.kernels.decode.overlap_kernels import overlap_options, take_turn


@triton.jit
def direct_convolution(
    weight, out, partials, operands, places, outputs, groups, depth, read: tl.constexpr, write: tl.constexpr,
    PLACES_AXIS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OVERLAPS: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each group has `outputs` channels. A tile's places run along `PLACES_AXIS`, and its channels along the other."""
    # Programs that read the same places are neighbours, so all but the first find them in L2.
    channel_tiles = tl.cdiv(outputs, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    tile, group = program // (channel_tiles * groups), program // channel_tiles % groups
    place = tile * BLOCK_P + tl.expand_dims(tl.arange(0, BLOCK_P), 1 - PLACES_AXIS)
    c = program % channel_tiles * BLOCK_C + tl.expand_dims(tl.arange(0, BLOCK_C), PLACES_AXIS)
    has_c = c < outputs
    c += group * outputs
    y = tl.zeros((BLOCK_C, BLOCK_P) if PLACES_AXIS else (BLOCK_P, BLOCK_C), tl.float32)
    take_turn(OVERLAPS)
    for start in range(0, depth, BLOCK_K):
        step = start + tl.arange(0, BLOCK_K).to(INDEX)
        x = read(place, tl.expand_dims(step, PLACES_AXIS), group, operands)
        k = tl.expand_dims(step, 1 - PLACES_AXIS)
        filters = tl.load(weight + c * depth + k, mask=has_c & (k < depth), other=0.0)
        x = nearest_tf32(x) if PRECISION == "tf32" else x.to(filters.dtype)
        if PLACES_AXIS:
            y = tl.dot(filters, x, y, input_precision=PRECISION)
        else:
            y = tl.dot(x, filters, y, input_precision=PRECISION)
            finish_dots(PRECISION)
    y = write(out, y, place, c, has_c, operands)
    if partials is not None:
        size = tl.minimum(places - tile * BLOCK_P, BLOCK_P)
        mean, squares = tile_moments((y,), (place < places,), size, PLACES_AXIS)
        store_partials(partials, mean, squares, size, c, has_c, groups * outputs, tile, tl.cdiv(places, BLOCK_P))


def launch_direct_convolution(
    kernel: triton.JITFunction, knobs: dict, filters: torch.Tensor, out: torch.Tensor, operands: tuple,
    places: int, outputs: int, groups: int, takes_moments: bool, overlaps: bool,
) -> torch.Tensor | None:  # fmt: skip
    tiles = ceil_div(places, knobs["BLOCK_P"])
    partials = new_partials(out, groups * outputs, tiles) if takes_moments else None
    kernel[(tiles * groups * ceil_div(outputs, knobs["BLOCK_C"]),)](
        filters, out, partials, *operands, **knobs, **overlap_options(overlaps)
    )
    return partials


@triton.jit
def pool_and_mix(
    out, operands, weight, bias, area, inputs, outputs, read: tl.constexpr, FOLD: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An average pool and a 1x1 convolution, in one pass over memory. `FOLD` neighbours are summed within the tile."""
    n = tl.program_id(0).to(INDEX) // tl.cdiv(area, BLOCK)
    tile = tl.program_id(0).to(INDEX) % tl.cdiv(area, BLOCK)
    c = tl.arange(0, BLOCK_IN)[:, None].to(INDEX)
    x = read(n, c, tile * (BLOCK * FOLD) + tl.arange(0, BLOCK * FOLD)[None, :], operands)
    if FOLD > 1:
        x = tl.sum(tl.reshape(x, (BLOCK_IN, BLOCK, FOLD)), axis=2)

    o = tl.arange(0, BLOCK_OUT)[:, None].to(INDEX)
    k = tl.arange(0, BLOCK_IN)[None, :]
    w = tl.load(weight + o * inputs + k, mask=(o < outputs) & (k < inputs), other=0.0)
    if PRECISION == "tf32":
        w, x = nearest_tf32(w), nearest_tf32(x)
    y = tl.dot(w, x.to(w.dtype), input_precision=PRECISION)
    if bias is not None:
        y += tl.load(bias + o, mask=o < outputs, other=0.0).to(tl.float32)
    place = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + ((n * outputs + o) * area + place), y, mask=(o < outputs) & (place < area))


def launch_pool_and_mix(kernel: triton.JITFunction, knobs: dict, out: torch.Tensor, operands: tuple, area: int) -> None:
    kernel[(len(out) * ceil_div(area, knobs["BLOCK"]),)](out, *operands, **knobs)
