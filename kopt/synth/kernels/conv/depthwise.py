"""Depthwise convolutions, with their bias, the pointwise calls around them, and the statistics of a batch norm after.

They do little arithmetic, so the floor is one read and one write. A thread computes several rows, which share most
of their inputs, to keep the loads from the L1 cache below that.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

import torch

from kopt.synth.codegen.addresses import offset, strides_over
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.lanes import runs_along_last
from kopt.synth.codegen.templates import knob_tables, load, pointers_for, widening
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv.matching import Convolution, convolution_of
from kopt.synth.kernels.conv.neighbours import Neighbours, neighbours_of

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
    neighbours = neighbours_of(graph, convolution) if _is_depthwise(convolution) else None
    options = ("own", "library") if context.target.is_gpu else ("library", "own")
    if neighbours is None or context.choose("depthwise", options) != "own":
        return False
    _substitute(graph, convolution, neighbours, context)
    return True


def _is_depthwise(convolution: Convolution) -> bool:
    x, weight = value(convolution.input), value(convolution.weight)
    is_float = x.dtype == weight.dtype and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    is_small = convolution.rank <= 2 and weight[0].numel() <= _MOST_TAPS
    return is_float and convolution.groups == x.shape[1] > 1 and is_small


def _planar(sizes: tuple[int, ...], filler: int, rank: int) -> tuple[int, ...]:
    """A 1-D convolution is a 2-D one of a single row."""
    return tuple(sizes) if rank == 2 else (*sizes[:-1], filler, sizes[-1])


def _substitute(graph: Graph, convolution: Convolution, neighbours: Neighbours, context: Context) -> None:
    head, tail, layout = neighbours.head, neighbours.tail, neighbours.layout
    x, rank = value(head.source), convolution.rank
    batch, channels, height, width = _planar(layout.shape, 1, rank)
    kernel, step, dilation = (
        _planar(each, 1, rank) for each in (convolution.kernel, convolution.stride, convolution.dilation)
    )
    is_channels_last = x.stride(1) == 1
    rows = _rows(layout, height, kernel[0], is_channels_last, context)
    shared_rows = _shared_rows(rows, kernel[0], step[0], dilation[0])
    weight = _channels_last(graph, convolution) if is_channels_last else convolution.weight
    pointers = pointers_for([*head.operands, *filter(None, [convolution.bias]), *tail.operands])

    def read_before(operand: torch.fx.Node) -> str:
        place = offset(strides_over(operand, x.shape)[:2], ["n", "channel"])
        return load(pointers[operand], [place], {"channel": "in_channels"}, operand)

    def address(strides: tuple[int, ...]) -> str:
        return offset(_planar(strides, 0, rank), ["n", "c", "row", "column"])

    def read(operand: torch.fx.Node) -> str:
        masks = {"c": "in_channels", "row": "in_places", "column": "in_places"}
        return load(pointers[operand], [address(strides_over(operand, layout.shape))], masks, operand)

    lines = tail.lines("y", read)
    if convolution.bias:
        place = offset(value(convolution.bias).stride(), ["c"])
        lines.insert(0, f"y += {load(pointers[convolution.bias], [place], {'c': 'in_channels'}, convolution.bias)}")
    tensors = [head.source, weight, *pointers]
    places = ceil_div(height, rows) * width
    neighbours.substitute(
        graph,
        "depthwise",
        tensors,
        [],
        prologue=head.lines("seen", read_before),
        knobs=_knobs(layout, places, rows, is_channels_last, context),
        operands="".join(f", {name}" for name in pointers.values()),
        epilogue=lines,
        target=address(layout.stride),
        batch=batch,
        channels=channels,
        multiplier=channels // convolution.groups,
        height=height,
        width=width,
        rows=rows,
        shared_rows=shared_rows,
        is_unrolled=rows <= _FEW_ROWS and (len(shared_rows) + kernel[0]) * kernel[1] <= _MOST_LOADS,
        places=places,
        places_last=runs_along_last(context.target.is_gpu) != is_channels_last,
        size=_planar(x.shape, 1, rank)[2:],
        strides=_planar(x.stride(), 0, rank),
        weight_strides=_planar(value(weight).stride(), 0, rank),
        kernel=kernel,
        step=step,
        padding=_planar(convolution.padding, 0, rank),
        dilation=dilation,
        wide=widening([*tensors, tail.result]),
    )


def _rows(layout: Layout, height: int, taps: int, is_channels_last: bool, context: Context) -> int:
    """How many a thread computes."""
    if taps == 1:
        return 1
    if is_channels_last and context.target.is_gpu:
        return ceil_div(height, ceil_div(height, _MOST_ROWS))
    is_large = not context.target.is_gpu or math.prod(layout.shape) >= 2048 * 4 * context.units
    return _FEW_ROWS if is_large and height >= 12 else 1


def _shared_rows(rows: int, taps: int, step: int, dilation: int) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each input row that a thread reads, with the pairs of an output row and a tap that use it."""
    uses = defaultdict(list)
    for row, tap in itertools.product(range(rows), range(taps)):
        uses[row * step + tap * dilation].append((row, tap))
    return sorted(uses.items())


def _channels_last(graph: Graph, convolution: Convolution) -> torch.fx.Node:
    """The weight, with each tap's channels side by side."""
    if not graph.is_weight(convolution.weight):
        return convolution.weight
    with graph.before(convolution.node):
        packed = graph.call(aten.contiguous.default, graph.call(aten.movedim.int, convolution.weight, 0, -1))
        return graph.once(graph.call(aten.movedim.int, packed, -1, 0))


def _knobs(layout: Layout, places: int, rows: int, is_channels_last: bool, context: Context) -> str:
    batch, channels = layout.shape[:2]

    def setting(tile: int, warps: int) -> dict[str, int]:
        across = power_of_two(channels, most=32) if is_channels_last else tile // power_of_two(places, most=tile)
        return {"BLOCK_C": across, "BLOCK_P": tile // across, "num_warps": warps}

    tile = 512 if is_channels_last or batch * channels * places >= 2048 * context.units else 256
    tile = 256 if rows > _FEW_ROWS else tile
    settings = [setting(tile, 4), setting(tile * 2, 4), setting(tile // 2, 4), setting(tile, 2)]
    choices = {
        "BLOCK_C": (1, 2, 4, 8, 16, 32, 64),
        "BLOCK_P": (4, 8, 16, 32, 64, 128, 256, 512),
        "num_warps": (2, 4, 8),
    }
    return knob_tables("depthwise_kernel", settings, choices)
