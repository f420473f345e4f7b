"""1x1 convolutions as products that read their input where it lies, with no change of layout before or after.

A max pool or pointwise calls ahead of the convolution, and pointwise calls after it, join the kernel.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import fx

from kopt.synth.codegen.addresses import flat_offset, offset, strides_over
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.lanes import runs_along_last
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.templates import Knobs, knob_tables, launcher, load, pointers_for, widening
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, value
from kopt.synth.kernels.conv.flat_tile import closing_lines
from kopt.synth.kernels.conv.matching import FORWARD, Convolution, convolution_of, pool_of
from kopt.synth.kernels.conv.rounding import DOT_PRECISIONS, method_for, rounded_once
from kopt.synth.kernels.reduction.regions import is_anchor
from kopt.synth.rewrites.concatenation import layout_for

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
        method = method_for(graph, convolution, context)
        if method != "library":
            pool = None if head.nodes else _max_pool(graph, convolution, end)
            _substitute(graph, convolution, head, pool, tail, DOT_PRECISIONS[method], context)


def _mixes_channels(convolution: Convolution) -> bool:
    is_fp32 = value(convolution.input).dtype == value(convolution.weight).dtype == torch.float32
    return is_fp32 and convolution.groups == 1 and set(convolution.kernel) == {1} and not any(convolution.padding)


def _is_better_packed(head: Chain, tail: Chain) -> bool:
    neighbours = [head.source, *tail.result.users]
    is_large = max(value(head.source).numel(), value(tail.result).numel()) >= _LARGE
    return is_large and any(is_anchor(each) or pool_of(each) for each in neighbours)


def _is_starved(convolution: Convolution, context: Context) -> bool:
    """A few programs that each sum many unaligned channels take several times as long as the library."""
    x, result = value(convolution.input), value(convolution.node)
    return x.shape[1] >= 512 and math.prod(x.shape[2:]) % 2 == 1 and result.numel() < 2048 * context.units


def _max_pool(graph: Graph, convolution: Convolution, end: fx.Node) -> fx.Node | None:
    pool = convolution.input
    if not is_call(pool, aten.max_pool2d) or only_user(pool) is not convolution.node or convolution.rank != 2:
        return None
    is_small = math.prod(_pair(arguments(pool)["kernel_size"])) <= _WIDEST_WINDOW
    return pool if is_small and set(convolution.stride) == {1} and graph.can_delay(pool, end) else None


def _pair(setting: int | list[int]) -> list[int]:
    return [setting] * 2 if isinstance(setting, int) else (list(setting) * 2)[:2]


def _substitute(
    graph: Graph,
    convolution: Convolution,
    head: Chain,
    pool: fx.Node | None,
    tail: Chain,
    precision: str,
    context: Context,
) -> None:
    layout, source = layout_for(tail.result), pool.args[0] if pool else head.source
    batch, channels, *sizes = layout.shape
    is_gpu = context.target.is_gpu
    depth, places = value(source).shape[1], batch * math.prod(sizes)
    pointers = pointers_for([source, *head.operands, *filter(None, [convolution.bias]), *tail.operands])

    def read_before(operand: fx.Node) -> str:
        sample, across, *spatial = strides_over(operand, value(source).shape)
        steps = [stride * step for stride, step in zip(spatial, convolution.stride, strict=True)]
        terms = [flat_offset([batch, *sizes], [sample, *steps], "place"), offset([across], ["k"])]
        return load(pointers[operand], terms, {"place": "in_places", "k": "in_depth"}, operand)

    before = (
        _pooled_lines(pool, pointers[source]) if pool else [f"x = {read_before(source)}", *head.lines("x", read_before)]
    )
    kernel = launcher(
        "mix_channels",
        knobs=_knobs(places, channels, depth, pool is not None, context),
        pointers=", ".join(pointers.values()),
        before=before,
        is_plain=not pool and not head.nodes and all(strides_over(source, value(source).shape)[:2]),
        after=closing_lines(convolution, tail, layout, pointers),
        layout=layout,
        places=places,
        places_last=runs_along_last(is_gpu) and not (is_gpu and _has_even_runs(source, convolution, pool)),
        channels=channels,
        depth=depth,
        precision=precision,
        wide=widening([*pointers, tail.result]),
    )
    with graph.before(tail.result):
        weight = graph.once(graph.call(aten.contiguous.default, convolution.weight))
        weight = rounded_once(graph, weight) if precision == "tf32" else weight
        graph.replace(tail.result, graph.launch(kernel, weight, *pointers, returns=layout))


def _has_even_runs(source: fx.Node, convolution: Convolution, pool: fx.Node | None) -> bool:
    """Whether the compiler can tell that neighbouring places are neighbours in memory."""
    sizes = value(convolution.node).shape[2:]
    steps = _pair(arguments(pool)["stride"] or arguments(pool)["kernel_size"]) if pool else convolution.stride
    run = math.prod(sizes) if value(source).is_contiguous() and not pool else sizes[-1]
    return set(steps) == {1} and run % 2 == 0


def _pooled_lines(pool: fx.Node, pointer: str) -> list[str]:
    named, source = arguments(pool), value(pool.args[0])
    window, padding, dilation = (_pair(named[name]) for name in ("kernel_size", "padding", "dilation"))
    step = _pair(named["stride"] or window)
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
        lines.append(f"inside = in_places & {rows} & {columns} & in_depth")
        seen = f'tl.load(corner + {down * source.stride(2) + across * source.stride(3)}, inside, -float("inf"))'
        lines.append(f"x = maximum(x, {seen})" if any(tap) else f"x = {seen}")
    return lines


def _knobs(places: int, channels: int, depth: int, is_pooled: bool, context: Context) -> str:
    def setting(rows: int, columns: int, step: int, warps: int) -> Knobs:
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
    return knob_tables("mix_channels_kernel", settings, {**choices, "num_warps": (4, 8), "num_stages": (1, 2, 3, 4)})
