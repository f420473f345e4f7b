"""1x1 convolutions as matmuls that read their input where it lies, with no change of layout before or after.

A max pool or pointwise calls ahead of the convolution, and pointwise calls after it, join the kernel.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import astuple

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.addresses import Tile, offset
from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Knobs, Setting
from kopt.synth.codegen.lanes import runs_along_last
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, only_user, value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.conv.direct import substitute_direct
from kopt.synth.kernels.conv.matching import FORWARD, Convolution, convolution_of, pool_of, window_of
from kopt.synth.kernels.conv.neighbours import Neighbours
from kopt.synth.kernels.conv.rounding import dot_of
from kopt.synth.kernels.reduction.regions import is_anchor

aten = torch.ops.aten


_LARGE = 2**24  # elements, from which fusing a norm or a pool is worth packing the input
_WIDEST_WINDOW = 9


def rewrite(graph: Graph, context: Context) -> None:
    if context.channels_last:  # that layout serves the library's kernels
        return
    for node in graph.find(*FORWARD):
        convolution = convolution_of(node)
        if convolution is None or not _mixes_channels(convolution):
            continue
        head, tail = prologue(graph, convolution.input, node), epilogue(graph, node)
        end = tail.result if tail.nodes else node.next
        if _is_better_packed(head, tail) or not graph.can_delay_all((*head.nodes, node), end):
            continue
        if context.target.is_gpu and _is_starved(convolution, context):
            continue
        if dot := dot_of(graph, convolution, context):
            pool = None if head.nodes else _max_pool(graph, convolution, end)
            _substitute(graph, Neighbours(convolution, head, tail), pool, dot, context)


def _mixes_channels(convolution: Convolution) -> bool:
    is_float = value(convolution.input).dtype == value(convolution.weight).dtype in FLOATS
    return is_float and convolution.groups == 1 and set(convolution.kernel) == {1} and not any(convolution.padding)


def _is_better_packed(head: Chain, tail: Chain) -> bool:
    neighbours = [head.source, *tail.result.users]
    is_large = max(typical(value(each).numel()) for each in (head.source, tail.result)) >= _LARGE
    return is_large and any(is_anchor(each) or pool_of(each) for each in neighbours)


def _is_starved(convolution: Convolution, context: Context) -> bool:
    """A few programs that each sum many unaligned channels take several times as long as the library."""
    x, result = value(convolution.input), value(convolution.node)
    return x.shape[1] >= 512 and math.prod(x.shape[2:]) % 2 == 1 and typical(result.numel()) < 2048 * context.units


def _max_pool(graph: Graph, convolution: Convolution, end: fx.Node) -> fx.Node | None:
    pool = convolution.input
    if not is_call(pool, aten.max_pool2d) or only_user(pool) is not convolution.node or convolution.rank != 2:
        return None
    is_small = math.prod(window_of(pool).kernel) <= _WIDEST_WINDOW
    return pool if is_small and set(convolution.stride) == {1} and graph.can_delay(pool, end) else None


def _substitute(graph: Graph, neighbours: Neighbours, pool: fx.Node | None, dot: Dot, context: Context) -> None:
    convolution, head = neighbours.convolution, neighbours.head
    source = pool.args[0] if pool else head.source
    (batch, channels, *sizes), depth = neighbours.layout.shape, value(source).shape[1]
    use = Use.fusing([*filter(None, [pool]), *head.nodes, convolution.node, *neighbours.tail.nodes], convolution.node)
    indices = {"place": [0, *range(2, 2 + len(sizes))], "k": [1], "group": []}
    tile = Tile((batch, depth, *sizes), indices, unmasked=["group"], steps=(1, 1, *convolution.stride))
    if pool:
        read = use.function(
            "input", tile.parameters, tile.mask_lines() + _pooled_lines(pool, use.operand(source, "source"))
        )
    else:
        read = use.reader("input", head, tile, value(convolution.weight).dtype)
    with graph.before(convolution.node):
        weight = graph.once(graph.call(aten.contiguous.default, convolution.weight))
    is_gpu = context.target.is_gpu
    places_axis = int(runs_along_last(is_gpu) and not (is_gpu and _has_even_runs(source, convolution, pool)))
    knobs = _knobs(typical(tile.count("place")), channels, depth, pool is not None, context)
    substitute_direct(graph, neighbours, use, read, weight, places_axis, knobs, dot, context)


def _has_even_runs(source: fx.Node, convolution: Convolution, pool: fx.Node | None) -> bool:
    """Whether the compiler can tell that neighbouring places are neighbours in memory."""
    sizes = value(convolution.node).shape[2:]
    steps = window_of(pool).stride if pool else convolution.stride
    run = math.prod(sizes) if value(source).is_contiguous() and not pool else sizes[-1]
    return set(steps) == {1} and run % 2 == 0


def _pooled_lines(pool: fx.Node, pointer: str) -> list[str]:
    source, (window, step, padding, dilation) = value(pool.args[0]), astuple(window_of(pool))
    height, width = value(pool).shape[2:]
    lines = [
        f"top = place // {width} % {height} * {step[0]} - {padding[0]}",
        f"left = place % {width} * {step[1]} - {padding[1]}",
        f"corner = {pointer} + {offset(source.stride(), [f'place // {height * width}', 'k', 'top', 'left'])}",
    ]
    for tap in itertools.product(*map(range, window)):
        down, across = (number * gap for number, gap in zip(tap, dilation, strict=True))
        rows = f"(top >= {-down}) & (top < {source.shape[2] - down})"
        columns = f"(left >= {-across}) & (left < {source.shape[3] - across})"
        lines.append(f"inside = has_place & {rows} & {columns} & has_k")
        shift = down * source.stride(2) + across * source.stride(3)
        seen = f'tl.load(corner + {shift}, inside, -float("inf")).to(tl.float32)'
        lines.append(f"x = maximum(x, {seen})" if any(tap) else f"x = {seen}")
    return [*lines, "return tl.where(has_place & has_k, x, 0.0)"]


def _knobs(places: int, channels: int, depth: int, is_pooled: bool, context: Context) -> Knobs:
    def setting(rows: int, columns: int, step: int, warps: int) -> Setting:
        step = power_of_two(depth, 16, 16 if is_pooled else step)
        stages = 1 if is_pooled else min(4, ceil_div(depth, step))
        tile = {"BLOCK_P": rows, "BLOCK_C": power_of_two(channels, 16, columns), "BLOCK_K": step}
        return {**tile, "num_warps": warps, "num_stages": stages}

    settings = [setting(128, 128, 32, 8), setting(128, 64, 32, 4), setting(64, 64, 32, 4), setting(64, 32, 64, 4)]
    if not is_pooled and channels > 64 and 0 < channels % 128 <= 64:
        settings[:2] = settings[1::-1]  # the wider tile would be half empty
    # The largest tile that still gives every multiprocessor work comes first.
    settings.sort(
        key=lambda each: (
            -min(2 * context.units, ceil_div(places, each["BLOCK_P"]) * ceil_div(channels, each["BLOCK_C"]))
        )
    )
    choices = {"BLOCK_P": (64, 128, 256), "BLOCK_C": (16, 32, 64, 128, 256), "BLOCK_K": (16, 32, 64)}
    return Knobs(settings, {**choices, "num_warps": (4, 8), "num_stages": (1, 2, 3, 4)})
