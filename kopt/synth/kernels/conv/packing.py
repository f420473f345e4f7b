"""Packs a convolution's input and weights for its kernel.

With `planes` 1 they become fp16, whose 11 bits are those of TF32; a power-of-two scale for each sample and each filter
supplies the range. With 2, a second plane holds what the first rounded away. With 0 they stay fp32.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import digits, offset, strides_over
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.opcodes import literal
from kopt.synth.codegen.pointwise import Chain, prologue
from kopt.synth.codegen.templates import launcher, load, pointers_for, widening
from kopt.synth.graph.ir import Graph, only_user, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv.geometry import Geometry
from kopt.synth.kernels.conv.matching import Convolution, pool_of

DEEPEST_STEP = 128  # filters are padded, so that no step along the summed axis needs a mask
_WIDEST_WINDOW = 9
_PROGRAMS = 48  # for each multiprocessor


@dataclass(frozen=True)
class Head:
    """What the packing computes on its way: a chain, then an average pool."""

    chain: Chain
    window: tuple[int, ...]


@dataclass(frozen=True)
class Image:
    tensors: list[fx.Node]  # the values, then the scales if there are any
    extents: tuple[range, ...]

    def covers(self, geometry: Geometry) -> bool:
        pairs = zip(self.extents, geometry.axes, strict=True)
        return all(own.start <= axis.extent.start and axis.extent.stop <= own.stop for own, axis in pairs)


def head_of(graph: Graph, convolution: Convolution) -> Head:
    node, reader = convolution.input, convolution.node
    pool = pool_of(node)
    is_own = only_user(node) is reader and graph.can_delay(node, reader)
    if pool and is_own and pool.kind == "mean" and math.prod(pool.window) <= _WIDEST_WINDOW:
        chain = prologue(graph, node.args[0], node)
        is_safe = graph.can_delay_all(chain.nodes, reader)
        return Head(chain if is_safe else Chain(node.args[0]), pool.window)
    return Head(prologue(graph, node, reader), (1,) * convolution.rank)


def pack_image(
    graph: Graph, head: Head, geometry: Geometry, extents: tuple[range, ...], planes: int, units: int
) -> Image:
    shape = value(head.chain.source).shape
    batch, places = shape[0], math.prod(map(len, extents))
    pointers = pointers_for([head.chain.source, *head.chain.operands])
    block_c = power_of_two(geometry.channels, 4, 64)
    block = min(2048 // block_c if block_c < 64 else 64, 512)
    tiles = ceil_div(places, block) * ceil_div(geometry.channels, block_c)
    parts = min(tiles, ceil_div(units * _PROGRAMS, batch))
    count = max(planes, 1) * batch * places * geometry.channels
    packer = launcher(
        "pack_image",
        pointers=", ".join(pointers.values()),
        planes=planes,
        batch=batch,
        places=places,
        inputs=geometry.inputs,
        channels=geometry.channels,
        channel_tiles=ceil_div(geometry.channels, block_c),
        block=block,
        block_c=block_c,
        tiles=tiles,
        parts=parts,
        parts_block=power_of_two(parts, 2),
        wide=widening(pointers, count),
        **head_fields(head, extents, pointers),
    )
    packed = graph.launch(packer, *pointers, returns=_layouts(count, batch, planes))
    return Image([graph.item(packed, index) for index in range(len(value(packed)))], extents)


def head_fields(head: Head, extents: tuple[range, ...], pointers: dict[fx.Node, str]) -> dict[str, Any]:
    """What a template needs to compute the head at each `place` of these extents."""
    # A window's last axis is read whole, in vectors, and summed within the tile.
    fold = head.window[-1] if head.window[-1] in (2, 4, 8) else 1
    names = [f"at_{axis}" for axis in range(len(extents))]
    coordinates, bounds = _coordinates(head, extents, names, fold)
    tile = _head_lines(head, names, fold, pointers)
    return {"fold": fold, "coordinates": coordinates, "in_image": " & ".join(bounds), "tile": tile}


def filter_depth(geometry: Geometry) -> int:
    return ceil_div(max(geometry.depths), DEEPEST_STEP) * DEEPEST_STEP


def pack_filters(graph: Graph, convolution: Convolution, geometry: Geometry, planes: int) -> list[fx.Node]:
    rank, columns = convolution.rank, geometry.merged * geometry.outputs
    indices = [
        [axis.kernel_indices(kind, count) for kind, count in enumerate(counts)]
        for axis, counts in zip(geometry.axes, geometry.counts, strict=True)
    ]
    packer = launcher(
        "pack_filters",
        shared=["import itertools\n"],
        transposed=convolution.transposed,
        planes=planes,
        rank=rank,
        inputs=geometry.inputs,
        channels=geometry.channels,
        indices=indices,
        kinds=len(geometry.depths),
        columns=columns,
        depth=filter_depth(geometry),
        order=(*range(2, 2 + 2 * rank, 2), 0, *range(3, 2 + 2 * rank, 2), 1),
    )
    count = max(planes, 1) * len(geometry.depths) * columns * filter_depth(geometry)
    packed = graph.once(graph.launch(packer, convolution.weight, returns=_layouts(count, geometry.outputs, planes)))
    return [graph.once(graph.item(packed, index)) for index in range(len(value(packed)))]


def _layouts(count: int, scales: int, planes: int) -> list[Layout]:
    if planes == 0:
        return [Layout.dense((count,), torch.float32)]
    return [Layout.dense((count,), torch.float16), Layout.dense((scales,), torch.float32)]


def _coordinates(head: Head, extents: tuple[range, ...], names: list[str], fold: int) -> tuple[list[str], list[str]]:
    """Statements that find a place in the input, and the conditions for it to be there."""
    sizes = [size // width for size, width in zip(value(head.chain.source).shape[2:], head.window, strict=True)]
    sizes[-1] *= fold
    extents = (*extents[:-1], range(extents[-1].start * fold, extents[-1].stop * fold))
    spelled = digits("place", [len(each) for each in extents])
    statements, bounds = [], [f"(place < {math.prod(map(len, extents))})"]
    for at, digit, extent, size in zip(names, spelled, extents, sizes, strict=True):
        start = f" {'-' if extent.start < 0 else '+'} {abs(extent.start)}" if extent.start else ""
        statements.append(f"{at} = {digit}{start}")
        bounds += [f"({at} >= 0)"] * (extent.start < 0) + [f"({at} < {size})"] * (extent.stop > size)
    return statements, bounds


def _head_lines(head: Head, names: list[str], fold: int, pointers: dict[fx.Node, str]) -> list[str]:
    window = (*head.window[:-1], head.window[-1] // fold)
    shape = value(head.chain.source).shape
    masks = {"c": "in_channels", **dict.fromkeys(names, "in_image")}

    def member(variable: str, within: tuple[int, ...]) -> list[str]:
        triples = zip(names, window, within, strict=True)
        indices = [at if width == 1 else f"({at} * {width} + {step})" for at, width, step in triples]

        def read(tensor: fx.Node) -> str:
            return load(pointers[tensor], [offset(strides_over(tensor, shape), ["n", "c", *indices])], masks, tensor)

        return [f"{variable} = {read(head.chain.source)}", *head.chain.lines(variable, read)]

    first, *others = itertools.product(*map(range, window))
    lines = member("x", first)
    for within in others:
        lines += [*member("other", within), "x += other"]
    return [*lines, f"x *= {literal(1 / math.prod(head.window))}"] if max(head.window) > 1 else lines
