"""Packs a convolution's input and weights for its kernel.

With one plane, fp32 values become fp16, whose 11 bits are those of TF32; a power-of-two scale for each sample and each
filter supplies the range. A second plane holds what the first rounded away. With no planes, values keep their type.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.addresses import digits, load, offset, strides_over
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import ONLY_WARPS
from kopt.synth.codegen.opcodes import literal
from kopt.synth.codegen.pointwise import Chain, operation_of, prologue
from kopt.synth.codegen.uses import Name, Use, fusion_summary
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, only_user, value
from kopt.synth.graph.sizes import typical
from kopt.synth.graph.specs import TensorSpec, dense_spec
from kopt.synth.kernels.conv import packed_kernels as kernels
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

    @property
    def operations(self) -> list[str]:
        return [*map(operation_of, self.chain.nodes), *["avg_pool"] * (max(self.window) > 1)]

    @property
    def fold(self) -> int:
        """A window's last axis is read whole, in vectors, and summed within the tile."""
        return self.window[-1] if self.window[-1] in (2, 4, 8) else 1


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
    graph: Graph, head: Head, channels: int, extents: tuple[range, ...], dot: Dot, context: Context
) -> Image:
    """The image has these many channels, and these places along each axis. Those that the input lacks are zero."""
    batch, places = value(head.chain.source).shape[0], math.prod(map(len, extents))
    block_c = power_of_two(channels, 4, 64)
    block_p = min(2048 // block_c if block_c < 64 else 64, 512)
    tiles = ceil_div(places, block_p) * ceil_div(channels, block_c)
    parts = min(tiles, ceil_div(context.units * _PROGRAMS, typical(batch)))
    use = Use("packed_image", fusion_summary([*head.operations, "padding", "the move to channels-last"]))
    layouts = _layouts(batch * places * channels, batch, dot)
    image, *scales = map(use.output, layouts, ("image", "scales"))
    kernel = use.kernel(
        kernels.pack_image,
        ONLY_WARPS,
        batch=batch,
        places=places,
        channels=channels,
        parts=parts,
        read=head_reader(use, head, extents),
        PLANES=dot.planes,
        FOLD=head.fold,
        INDEX=use.index_type(),
        BLOCK_PARTS=power_of_two(parts, 2),
        BLOCK_P=block_p,
        BLOCK_C=block_c,
    )
    given = {"image": image, "scales": next(iter(scales), None), "programs": batch * parts}
    use.call(kernels.launch_pack_image, kernel=kernel, knobs=kernel.knobs, **given)
    packed = use.launch(graph)
    return Image([graph.item(packed, index) for index in range(2)] if scales else [packed], extents)


def head_reader(use: Use, head: Head, extents: tuple[range, ...]) -> Name:
    """`f(n, c, place, operands)` computes the head at each place of these extents, but for the sum over `head.fold`."""
    names = [f"at_{axis}" for axis in range(len(extents))]
    lines, bounds = _coordinates(head, extents, names, head.fold)
    lines += [f"in_image = {' & '.join(bounds)}", f"has_c = c < {value(head.chain.source).shape[1]}"]
    lines += [*_head_lines(use, head, names), "return tl.where(in_image & has_c, x, 0.0)"]
    return use.function("input", ["n", "c", "place"], lines)


def filter_depth(geometry: Geometry) -> int:
    return ceil_div(max(geometry.depths), DEEPEST_STEP) * DEEPEST_STEP


def pack_filters(graph: Graph, convolution: Convolution, geometry: Geometry, dot: Dot) -> list[fx.Node]:
    shape = (len(geometry.depths), geometry.merged * geometry.outputs, filter_depth(geometry))
    indices = tuple(
        tuple(tuple(map(tuple, axis.kernel_indices(kind, count))) for kind, count in enumerate(counts))
        for axis, counts in zip(geometry.axes, geometry.counts, strict=True)
    )
    use = Use("packed_filters", "")
    use.call(
        kernels.pack_filters,
        weight=convolution.weight,
        kernel_indices=indices,
        channels=geometry.channels,
        shape=shape,
        planes=dot.planes,
        is_transposed=convolution.transposed,
    )
    packed = graph.once(use.launch(graph, returns=_layouts(math.prod(shape), geometry.outputs, dot)))
    return [graph.once(graph.item(packed, index)) for index in range(len(value(packed)))]


def _layouts(count: int, scales: int, dot: Dot) -> list[TensorSpec]:
    if not dot.planes:
        return [dense_spec((count,), getattr(torch, dot.dtype))]
    return [dense_spec((dot.planes * count,), torch.float16), dense_spec((scales,), torch.float32)]


def _coordinates(head: Head, extents: tuple[range, ...], names: list[str], fold: int) -> tuple[list[str], list[str]]:
    """Statements that find a place in the input, and the conditions for it to be there."""
    sizes = [size // width for size, width in zip(value(head.chain.source).shape[2:], head.window, strict=True)]
    sizes[-1] *= fold
    extents = (*extents[:-1], range(extents[-1].start * fold, extents[-1].stop * fold))
    coordinates = digits("place", [len(each) for each in extents])
    statements, bounds = [], [f"(place < {math.prod(map(len, extents))})"]
    for at, digit, extent, size in zip(names, coordinates, extents, sizes, strict=True):
        start = f" {'-' if extent.start < 0 else '+'} {abs(extent.start)}" if extent.start else ""
        statements.append(f"{at} = {digit}{start}")
        bounds += [f"({at} >= 0)"] * (extent.start < 0) + [f"({at} < {size})"] * (extent.stop > size)
    return statements, bounds


def _head_lines(use: Use, head: Head, names: list[str]) -> list[str]:
    window = (*head.window[:-1], head.window[-1] // head.fold)
    shape = value(head.chain.source).shape

    def member(variable: str, within: tuple[int, ...]) -> list[str]:
        triples = zip(names, window, within, strict=True)
        indices = [at if width == 1 else f"({at} * {width} + {step})" for at, width, step in triples]

        def read(tensor: fx.Node) -> str:
            strides = strides_over(tensor, shape)
            mask = " & ".join(["has_c"] * bool(strides[1]) + ["in_image"] * any(strides[2:]))
            pointer = use.operand(tensor, "source" * (tensor is head.chain.source))
            return load(pointer, [offset(strides, ["n", "c", *indices])], mask, value(tensor).dtype)

        return [f"{variable} = {read(head.chain.source)}", *head.chain.lines(variable, read)]

    first, *others = itertools.product(*map(range, window))
    lines = member("x", first)
    for within in others:
        lines += [*member("other", within), "x += other"]
    return [*lines, f"x *= {literal(1 / math.prod(head.window))}"] if max(head.window) > 1 else lines
