"""The small layers of a channels-last network, each as one kernel that reads the result of the layer before.

Such a network spends its time between kernels, and on passes for norms and activations. Here a layer's kernel applies
the norm and the activation before it as it reads, and takes the statistics of the norm after it as it writes.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.addresses import digits, flat_offset, load, offset, strides_over
from kopt.synth.codegen.formulas import FLOATS, HALVES
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.pointwise import Chain
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.conv import depthwise
from kopt.synth.kernels.conv import direct_kernels as kernels
from kopt.synth.kernels.conv.matching import Convolution, convolution_of
from kopt.synth.kernels.conv.neighbours import Neighbours, flat_tile, neighbours_of
from kopt.synth.kernels.conv.rounding import dot_of, rounded_once

aten = torch.ops.aten


# The library's matmul is faster. That gains more than fusion does only in a layer that is both large and deep.
_MOST_FLOPS = 2**32
_MOST_DEPTH = 320
_LEAST_LAYERS = 2
# With more outputs than this, channels are a tile's rows. Each warp then holds all places of its channels, so their
# moments need no exchange, and a tile can have as few as 16 places.
_NARROW = 32


def rewrite(graph: Graph, context: Context) -> None:
    layers = list(graph.find(aten.conv2d, aten.conv3d))
    is_network = len(layers) >= _LEAST_LAYERS or any(value(each).dtype in HALVES for each in layers)
    if not context.channels_last or not is_network:
        return
    # In order and of both kinds, as each layer opens the norm that the next one applies.
    for node in layers:
        convolution = convolution_of(node)
        if (
            convolution is None
            or depthwise.replace(graph, convolution, context)
            or not _suits(graph, convolution, context)
        ):
            continue
        neighbours = neighbours_of(graph, convolution)
        if neighbours is not None and (dot := dot_of(graph, convolution, context)):
            _substitute(graph, neighbours, dot, context)


def _suits(graph: Graph, convolution: Convolution, context: Context) -> bool:
    weight, result = value(convolution.weight), value(convolution.node)
    is_packable = graph.is_weight(convolution.weight) and not graph.is_weight(convolution.node)
    depth = math.prod(weight.shape[1:])
    is_small = depth <= _MOST_DEPTH or 2 * typical(result.numel()) * depth <= _MOST_FLOPS
    if weight.dtype != result.dtype or not (is_packable and is_small and convolution.is_matmul):
        return False
    if weight.dtype in HALVES and convolution.groups > 1:
        return context.choose("grouped convolutions", ("library", "own")) == "own"
    return weight.dtype in FLOATS


def _substitute(graph: Graph, neighbours: Neighbours, dot: Dot, context: Context) -> None:
    convolution = neighbours.convolution
    neighbours = replace(neighbours, head=_unconverted(graph, neighbours))
    with graph.before(convolution.node):
        taps_then_channels = graph.call(aten.movedim.int, convolution.weight, 1, -1)
        weight = graph.once(graph.call(aten.contiguous.default, taps_then_channels))
    use = neighbours.use()
    read = use.function("input", ["place", "k", "group"], _input_lines(use, convolution, neighbours.head))
    places_axis = int(neighbours.layout.shape[1] // convolution.groups > _NARROW)
    substitute_direct(graph, neighbours, use, read, weight, places_axis, _knobs(convolution, context), dot, context)


def substitute_direct(
    graph: Graph,
    neighbours: Neighbours,
    use: Use,
    read: Name,
    weight: fx.Node,
    places_axis: int,
    knobs: Knobs,
    dot: Dot,
    context: Context,
) -> None:
    """`weight` is contiguous, with a row for each output, in the order in which `read` counts the summed axis."""
    convolution, layout = neighbours.convolution, neighbours.layout
    if dot.precision == "tf32":
        with graph.before(convolution.node):
            weight = rounded_once(graph, weight)

    def footprint(setting: Setting) -> Footprint:
        tile = setting["BLOCK_P"], setting["BLOCK_C"], setting["BLOCK_K"]
        return dot_footprint(context.target, dot, tile, setting["num_stages"])

    out, write = use.output(layout), neighbours.writer(graph, use, flat_tile(layout, "c"))
    sizes: dict[str, Any] = {"places": layout.shape[0] * math.prod(layout.shape[2:]), "groups": convolution.groups}
    sizes["outputs"] = layout.shape[1] // convolution.groups
    kernel = use.kernel(
        kernels.direct_convolution,
        knobs.within(context.target, footprint),
        **sizes,
        depth=math.prod(value(weight).shape[1:]),
        read=read,
        write=write,
        PLACES_AXIS=places_axis,
        PRECISION=dot.precision,
        OVERLAPS=context.target.has_dependent_launch,
        INDEX=use.index_type(weight),
    )
    partials = use.call(
        kernels.launch_direct_convolution,
        "partials" if neighbours.norm else "",
        kernel=kernel,
        knobs=kernel.knobs,
        filters=weight,
        out=out,
        **sizes,
        takes_moments=neighbours.norm is not None,
        overlaps=context.target.has_dependent_launch,
    )
    neighbours.substitute(graph, use, partials, context)


def _unconverted(graph: Graph, neighbours: Neighbours) -> Chain:
    """A few odd channels, such as an image's three, are read one by one in either layout, so they need no copy."""
    head = neighbours.head
    is_copy = not head.nodes and is_call(head.source, aten.contiguous) and value(head.source).shape[1] % 4 != 0
    end = neighbours.norm or neighbours.tail.result.next
    return Chain(head.source.args[0]) if is_copy and graph.can_delay(head.source, end) else head


def _input_lines(use: Use, convolution: Convolution, head: Chain) -> list[str]:
    """They give each place's inputs along the summed axis `k`, which counts channels within taps."""
    shape, (batch, _, *sizes) = value(head.source).shape, value(convolution.node).shape
    inputs = value(convolution.weight).shape[1]
    *taps, channel = digits("k", [*convolution.kernel, inputs])
    lines = [f"channel = {channel}{f' + group * {inputs}' if convolution.groups > 1 else ''}"]
    lines.append(f"has_place = place < {emit_size(batch * math.prod(sizes))}")
    lines.append(f"has_k = k < {inputs * math.prod(convolution.kernel)}")
    bounds = ["has_place", "has_k"]
    for axis, at in enumerate(digits("place", [batch, *sizes])[1:]):
        step, padding, gap = convolution.stride[axis], convolution.padding[axis], convolution.dilation[axis]
        position = f"{offset([step, gap], [at, taps[axis]])} - {padding}"
        if padding:
            bounds.append(f"({position} >= 0)")
        if (sizes[axis] - 1) * step + (convolution.kernel[axis] - 1) * gap - padding >= shape[2 + axis]:
            bounds.append(f"({position} < {emit_size(shape[2 + axis])})")
    lines.append(f"inside = {' & '.join(bounds)}")

    def read(operand: fx.Node) -> str:
        sample, across, *spatial = strides_over(operand, shape)

        def scaled(factors: tuple[int, ...]) -> list[int]:
            return [stride * factor for stride, factor in zip(spatial, factors, strict=True)]

        window = flat_offset([batch, *sizes], [sample, *scaled(convolution.stride)], "place")
        corner = -sum(scaled(convolution.padding))
        steps = [each * (size > 1) for each, size in zip(scaled(convolution.dilation), convolution.kernel, strict=True)]
        offsets = [window, offset([*steps, across], [*taps, "channel"]), emit_size(corner) if corner else ""]
        if any(spatial) or operand is head.source:
            offsets, mask = [*offsets, "" if window and across else "0 * (place + k)"], "inside"
        else:
            mask = " & ".join(["has_place"] * bool(window) + ["has_k"] * bool(across))
        return load(use.operand(operand, "source" * (operand is head.source)), offsets, mask, value(operand).dtype)

    lines += [f"x = {read(head.source)}", *head.lines("x", read)]
    return [*lines, "return tl.where(inside, x, 0.0)" if head.nodes else "return x"]


def _knobs(convolution: Convolution, context: Context) -> Knobs:
    channels, inputs, *_ = value(convolution.weight).shape
    places = typical(value(convolution.node).numel()) // channels
    outputs, depth = channels // convolution.groups, inputs * math.prod(convolution.kernel)
    columns = power_of_two(outputs, 16, 64)

    def waves(rows: int) -> float:
        return ceil_div(places, rows) * ceil_div(outputs, columns) * convolution.groups / context.units

    def setting(rows: int) -> Setting:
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
    return Knobs(settings, {**choices, "num_warps": (4, 8), "num_stages": (2, 3, 4, 5)})
