"""The small layers of a channels-last network, each as one kernel that reads the fp32 result of the layer before.

Such a network spends its time between kernels, and on passes for norms and activations. Here a layer's kernel applies
the norm and the activation before it as it reads, and takes the statistics of the norm after it as it writes.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.addresses import digits, flat_offset, offset, strides_over
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.pointwise import Chain
from kopt.synth.codegen.templates import Knobs, knob_tables, load, pointers_for, widening
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.kernels.conv import depthwise
from kopt.synth.kernels.conv.flat_tile import closing_lines
from kopt.synth.kernels.conv.matching import Convolution, convolution_of
from kopt.synth.kernels.conv.neighbours import Neighbours, neighbours_of
from kopt.synth.kernels.conv.rounding import DOT_PRECISIONS, method_for, rounded_once

aten = torch.ops.aten


# The library's product is faster. That gains more than fusion does only in a layer that is both large and deep.
_MOST_FLOPS = 2**32
_MOST_TERMS = 320
_LEAST_LAYERS = 2
# With more outputs than this, channels are a tile's rows. Each warp then holds all places of its channels, so their
# moments need no exchange, and a tile can have as few as 16 places.
_NARROW = 32


def rewrite(graph: Graph, context: Context) -> None:
    layers = list(graph.find(aten.conv2d, aten.conv3d))
    if not context.channels_last or len(layers) < _LEAST_LAYERS:
        return
    # In order and of both kinds, as each layer opens the norm that the next one applies.
    for node in layers:
        convolution = convolution_of(node)
        if convolution is None or depthwise.replace(graph, convolution, context) or not _suits(graph, convolution):
            continue
        neighbours = neighbours_of(graph, convolution)
        if neighbours is not None and (method := method_for(graph, convolution, context)) != "library":
            _substitute(graph, convolution, neighbours, DOT_PRECISIONS[method], context)


def _suits(graph: Graph, convolution: Convolution) -> bool:
    weight, result = value(convolution.weight), value(convolution.node)
    is_packable = graph.is_weight(convolution.weight) and not graph.is_weight(convolution.node)
    terms = weight[0].numel()
    is_small = terms <= _MOST_TERMS or 2 * result.numel() * terms <= _MOST_FLOPS
    return weight.dtype == result.dtype == torch.float32 and is_packable and is_small and convolution.is_product


def _substitute(
    graph: Graph, convolution: Convolution, neighbours: Neighbours, precision: str, context: Context
) -> None:
    head, tail, layout = _unconverted(graph, neighbours), neighbours.tail, neighbours.layout
    batch, channels, *sizes = layout.shape
    places, depth = batch * math.prod(sizes), value(convolution.weight)[0].numel()
    pointers = pointers_for([head.source, *head.operands, *filter(None, [convolution.bias]), *tail.operands])

    with graph.before(convolution.node):
        taps_then_channels = graph.call(aten.movedim.int, convolution.weight, 1, -1)
        weight = graph.once(graph.call(aten.contiguous.default, taps_then_channels))
        weight = rounded_once(graph, weight) if precision == "tf32" else weight
    neighbours.substitute(
        graph,
        "convolve_directly",
        [weight, *pointers],
        [],
        knobs=_knobs(convolution, places, context),
        pointers=", ".join(pointers.values()),
        before=_input_lines(convolution, head, pointers),
        after=closing_lines(convolution, tail, layout, pointers),
        places=places,
        places_last=channels // convolution.groups > _NARROW,
        outputs=channels // convolution.groups,
        groups=convolution.groups,
        depth=depth,
        precision=precision,
        wide=widening([*pointers, tail.result]),
    )


def _unconverted(graph: Graph, neighbours: Neighbours) -> Chain:
    """A few odd channels, such as an image's three, are read one by one in either layout, so they need no copy."""
    head = neighbours.head
    is_copy = not head.nodes and is_call(head.source, aten.contiguous) and value(head.source).shape[1] % 4 != 0
    end = neighbours.norm or neighbours.tail.result.next
    return Chain(head.source.args[0]) if is_copy and graph.can_delay(head.source, end) else head


def _input_lines(convolution: Convolution, head: Chain, pointers: dict[fx.Node, str]) -> list[str]:
    """Statements that give `x`: for each place, the terms `k` of its sum, which count channels within taps."""
    shape, (batch, _, *sizes) = value(head.source).shape, value(convolution.node).shape
    inputs = value(convolution.weight).shape[1]
    *taps, channel = digits("k", [*convolution.kernel, inputs])
    lines = [f"channel = {channel}{f' + group * {inputs}' if convolution.groups > 1 else ''}"]
    bounds = ["in_places", "in_depth"]
    for axis, at in enumerate(digits("place", [batch, *sizes])[1:]):
        step, padding, gap = convolution.stride[axis], convolution.padding[axis], convolution.dilation[axis]
        spelled = f"{offset([step, gap], [at, taps[axis]])} - {padding}"
        if padding:
            bounds.append(f"({spelled} >= 0)")
        if (sizes[axis] - 1) * step + (convolution.kernel[axis] - 1) * gap - padding >= shape[2 + axis]:
            bounds.append(f"({spelled} < {shape[2 + axis]})")
    lines.append(f"inside = {' & '.join(bounds)}")

    def read(operand: fx.Node) -> str:
        sample, across, *spatial = strides_over(operand, shape)

        def scaled(factors: tuple[int, ...]) -> list[int]:
            return [stride * factor for stride, factor in zip(spatial, factors, strict=True)]

        window = flat_offset([batch, *sizes], [sample, *scaled(convolution.stride)], "place")
        corner = -sum(scaled(convolution.padding))
        steps = [each * (size > 1) for each, size in zip(scaled(convolution.dilation), convolution.kernel, strict=True)]
        terms = [window, offset([*steps, across], [*taps, "channel"]), str(corner or "")]
        if any(spatial) or operand is head.source:
            whole_tile = "" if window and across else "0 * (place + k)"
            return load(pointers[operand], [*terms, whole_tile], {"place": "inside"}, operand)
        return load(pointers[operand], terms, {"place": "in_places", "channel": "in_depth"}, operand)

    lines += [f"x = {read(head.source)}", *head.lines("x", read)]
    return [*lines, "x = tl.where(inside, x, 0.0)"] if head.nodes else lines


def _knobs(convolution: Convolution, places: int, context: Context) -> str:
    channels, inputs, *_ = value(convolution.weight).shape
    outputs, depth = channels // convolution.groups, inputs * math.prod(convolution.kernel)
    columns = power_of_two(outputs, 16, 64)

    def waves(rows: int) -> float:
        return ceil_div(places, rows) * ceil_div(outputs, columns) * convolution.groups / context.units

    def setting(rows: int) -> Knobs:
        # Where programs are few, each must keep more loads in flight by itself.
        step, stages = {32: (64, 3), 16: (128, 3) if waves(16) <= 1 else (64, 5)}.get(rows, (32, 3))
        step = power_of_two(depth, 16, step)
        tile = {"BLOCK_P": rows, "BLOCK_C": columns, "BLOCK_K": step}
        return {**tile, "num_warps": 4, "num_stages": min(stages, ceil_div(depth, step))}

    least_waves = {128: 4 if outputs > _NARROW else 1.5, 64: 1.75, 32: 0.7, 16: 0}
    largest = 32 if inputs % 4 and depth > 32 else 128  # such channels are gathered one by one, into registers
    best = next(rows for rows, least in least_waves.items() if rows <= largest and waves(rows) >= least)
    settings = [setting(rows) for rows in (best, best // 2, best * 2) if rows in least_waves]
    choices = {"BLOCK_P": tuple(least_waves), "BLOCK_C": (16, 32, 64, 128), "BLOCK_K": (16, 32, 64, 128)}
    return knob_tables(
        "convolve_directly_kernel", settings, {**choices, "num_warps": (4, 8), "num_stages": (2, 3, 4, 5)}
    )
