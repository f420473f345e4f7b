"""Depthwise convolutions, with their bias, the pointwise calls around them, and the statistics of a batch norm after.

They do little arithmetic, so the floor is one read and one write. A thread computes several rows, which share most
of their inputs, to keep the loads from the L1 cache below that.
"""

from __future__ import annotations

import math
from dataclasses import astuple

import torch

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.formulas import FLOATS, HALVES
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.lanes import runs_along_last
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.sizes import typical
from kopt.synth.graph.specs import TensorSpec, dtype_of
from kopt.synth.kernels.conv import depthwise_kernels as kernels
from kopt.synth.kernels.conv.matching import Convolution, Window, convolution_of
from kopt.synth.kernels.conv.neighbours import Neighbours, neighbours_of, with_own_padding

aten = torch.ops.aten


_MOST_TAPS = 64
_FEW_ROWS = 4
_MOST_ROWS = 8
_MOST_LOADS = 66  # that are unrolled: Triton's compile time grows with their square


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(aten.conv1d, aten.conv2d):
        if convolution := convolution_of(node):
            replace(graph, convolution, context)


def replace(graph: Graph, convolution: Convolution, context: Context) -> bool:
    """Gives the convolution a kernel, if it is depthwise and this seed wants one."""
    if not _is_depthwise(convolution):
        return False
    convolution = with_own_padding(graph, convolution) if context.channels_last else convolution
    neighbours = neighbours_of(graph, convolution)
    options = ("own", "library") if context.target.is_gpu else ("library", "own")
    if neighbours is None or context.choose("depthwise", options) != "own":
        return False
    _substitute(graph, convolution, neighbours, context)
    return True


def _is_depthwise(convolution: Convolution) -> bool:
    x, weight = value(convolution.input), value(convolution.weight)
    is_float = x.dtype == weight.dtype and x.dtype in FLOATS
    is_small = convolution.rank <= 2 and math.prod(weight.shape[1:]) <= _MOST_TAPS
    return is_float and convolution.groups == x.shape[1] > 1 and is_small


def _planar(sizes: tuple[int, ...], filler: int, rank: int) -> tuple[int, ...]:
    """A 1-D convolution is a 2-D one of a single row."""
    return tuple(sizes) if rank == 2 else (*sizes[:-1], filler, sizes[-1])


def _substitute(graph: Graph, convolution: Convolution, neighbours: Neighbours, context: Context) -> None:
    head, layout = neighbours.head, neighbours.layout
    x, rank = value(head.source), convolution.rank
    batch, channels, height, width = _planar(layout.shape, 1, rank)
    window = Window(*(_planar(*each, rank) for each in zip(astuple(convolution.window), (1, 1, 0, 1), strict=True)))
    down, across = window.axes((height, width), _planar(x.shape, 1, rank)[2:], _planar(x.stride(), 0, rank)[2:])
    is_channels_last = x.stride(1) == 1
    rows = _rows(layout, typical(height), window.kernel[0], is_channels_last, context)
    # Which input rows a thread reads, and which of those each tap of each of its output rows meets.
    met = [
        [row * window.stride[0] + tap * window.dilation[0] for tap in range(window.kernel[0])] for row in range(rows)
    ]
    reads = tuple(sorted({at for each in met for at in each}))
    weight = _channels_last(graph, convolution) if is_channels_last else convolution.weight
    filter_strides = _planar(value(weight).stride(), 0, rank)
    places = ceil_div(height, rows) * width

    use, change = neighbours.use(), None
    if head.nodes:
        tile = Tile(x.shape, {"n": [0], "channel": [1]}, unmasked=["n"], passed=["channel"])
        change = use.epilogue("prologue", head.nodes, tile, {head.source: "x"})
    indices = {"n": [0], "c": [1], "row": [2][: rank - 1], "column": [-1]}
    out, write = use.output(layout), neighbours.writer(graph, use, Tile(layout.shape, indices, ["n", "column"]))
    kernel = use.kernel(
        kernels.depthwise_convolution,
        _knobs(layout, typical(places), rows, is_channels_last, context),
        batch=batch,
        channels=channels,
        multiplier=channels // convolution.groups,
        sample_stride=x.stride(0),
        channel_stride=x.stride(1),
        down=down,
        across=across,
        filter_strides=(filter_strides[0], *filter_strides[2:]),
        change=change,
        write=write,
        READS=reads,
        USES=tuple(tuple(map(reads.index, each)) for each in met),
        UNROLLED=rows <= _FEW_ROWS and (len(reads) + window.kernel[0]) * window.kernel[1] <= _MOST_LOADS,
        CHANNELS_LAST=is_channels_last,
        PLACES_AXIS=int(runs_along_last(context.target.is_gpu) != is_channels_last),
        OVERLAPS=context.target.has_dependent_launch,
        INDEX=use.index_type(head.source, weight),
    )
    partials = use.call(
        kernels.launch_depthwise,
        "partials" if neighbours.norm else "",
        kernel=kernel,
        knobs=kernel.knobs,
        x=head.source,
        filters=weight,
        out=out,
        spans=1 if is_channels_last else batch,
        span=batch * places if is_channels_last else places,
        takes_moments=neighbours.norm is not None,
        overlaps=context.target.has_dependent_launch,
    )
    neighbours.substitute(graph, use, partials, context)


def _rows(layout: TensorSpec, height: int, taps: int, is_channels_last: bool, context: Context) -> int:
    """How many a thread computes."""
    if taps == 1:
        return 1
    if is_channels_last and context.target.is_gpu:
        return ceil_div(height, ceil_div(height, _MOST_ROWS))
    is_large = not context.target.is_gpu or typical(math.prod(layout.shape)) >= 2048 * 4 * context.units
    return _FEW_ROWS if is_large and height >= 12 else 1


def _channels_last(graph: Graph, convolution: Convolution) -> torch.fx.Node:
    """The weight, with each tap's channels side by side."""
    if not graph.is_weight(convolution.weight):
        return convolution.weight
    with graph.before(convolution.node):
        packed = graph.call(aten.contiguous.default, graph.call(aten.movedim.int, convolution.weight, 0, -1))
        return graph.once(graph.call(aten.movedim.int, packed, -1, 0))


def _knobs(layout: TensorSpec, places: int, rows: int, is_channels_last: bool, context: Context) -> Knobs:
    batch, channels = typical(layout.shape[0]), layout.shape[1]
    pairs = (
        2 if is_channels_last and dtype_of(layout) in HALVES else 1
    )  # so that a thread's loads are as wide as in fp32

    def setting(tile: int, warps: int) -> dict[str, int]:
        across = (
            power_of_two(channels, most=32 * pairs) if is_channels_last else tile // power_of_two(places, most=tile)
        )
        return {"BLOCK_C": across, "BLOCK_P": tile // across, "num_warps": warps}

    tile = 512 if is_channels_last or batch * channels * places >= 2048 * context.units else 256
    tile = (256 if rows > _FEW_ROWS else tile) * pairs
    settings = [setting(tile, 4), setting(tile * 2, 4), setting(tile // 2, 4), setting(tile, 2)]
    choices = {
        "BLOCK_C": (1, 2, 4, 8, 16, 32, 64),
        "BLOCK_P": (4, 8, 16, 32, 64, 128, 256, 512),
        "num_warps": (2, 4, 8),
    }
    return Knobs(settings, choices)
