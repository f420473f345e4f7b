"""Pools of a channels-last network whose windows overlap or are padded. The library's also store indices."""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.pointwise import epilogue
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.kernels.conv import depthwise_kernels as kernels
from kopt.synth.kernels.conv.matching import Window, window_of
from kopt.synth.kernels.conv.neighbours import flat_tile
from kopt.synth.rewrites.concatenation import layout_for

aten = torch.ops.aten

_MOST_TAPS = 25


def rewrite(graph: Graph, context: Context) -> None:
    if not context.channels_last or not context.target.is_gpu:
        return
    for node in graph.find(aten.max_pool2d, aten.avg_pool2d):
        named, x, window = arguments(node), value(node.args[0]), window_of(node)
        is_channels_last = x.dim() == 4 and x.stride(1) == 1 and x.numel() > 0
        if (
            is_channels_last
            and not named.get("divisor_override")
            and x.dtype in FLOATS
            and math.prod(window.kernel) <= _MOST_TAPS
        ):
            _substitute(graph, node, window, context)


def _substitute(graph: Graph, node: fx.Node, window: Window, context: Context) -> None:
    tail, x = epilogue(graph, node), value(node.args[0])
    layout = layout_for(tail.result)
    batch, channels, *sizes = layout.shape
    use = Use.fusing([node, *tail.nodes])
    out, write = use.output(layout), use.writer("epilogue", tail, flat_tile(layout), layout.stride)
    down, across = window.axes(sizes, x.shape[2:], x.stride()[2:])
    block_c = power_of_two(channels, 1, 64)
    settings = [{"BLOCK_P": tile // block_c, "BLOCK_C": block_c, "num_warps": 4} for tile in (1024, 2048, 512)]
    kernel = use.kernel(
        kernels.window_pool,
        Knobs(settings, {"num_warps": (2, 8)}),
        places=batch * math.prod(sizes),
        channels=channels,
        sample_stride=x.stride(0),
        down=down,
        across=across,
        write=write,
        IS_MAX=is_call(node, aten.max_pool2d),
        COUNTS_PADDING=bool(arguments(node).get("count_include_pad")),
        OVERLAPS=context.target.has_dependent_launch,
        INDEX=use.index_type(node.args[0]),
    )
    places = batch * math.prod(sizes)
    use.call(
        kernels.launch_window_pool,
        kernel=kernel,
        knobs=kernel.knobs,
        x=node.args[0],
        out=out,
        places=places,
        overlaps=context.target.has_dependent_launch,
    )
    with graph.before(tail.result):
        graph.replace(tail.result, use.launch(graph))
