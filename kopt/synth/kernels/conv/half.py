"""The convolutions and norms of a 16-bit network, channels-last from its first layer to its last.

A convolution is one kernel with its bias, whatever is added to it, its activation, and the statistics of a norm after
it. The norm is then a scale and a shift, which one pass applies together with the next activation.
"""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.formulas import HALVES
from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.sizes import always, typical
from kopt.synth.graph.specs import TensorSpec, dense_spec, spec_of
from kopt.synth.kernels.conv import half_kernels as kernels
from kopt.synth.kernels.conv import norms, packing, statistics
from kopt.synth.kernels.conv.half_tiling import HalfTiling
from kopt.synth.kernels.conv.matching import FORWARD, TRANSPOSED, Convolution, Window, convolution_of
from kopt.synth.kernels.conv.neighbours import Neighbours, norm_after
from kopt.synth.kernels.conv.rounding import half_method
from kopt.synth.rewrites import layout as layouts
from kopt.synth.rewrites.algebra import convolve, is_symmetric
from kopt.synth.rewrites.concatenation import layout_for

aten = torch.ops.aten

_VECTOR = 8  # channels in the 16 bytes that one load moves


@dataclass(frozen=True)
class Source:
    """What the kernel reads: a tensor with adjacent channels, in whole vectors."""

    node: fx.Node
    sizes: tuple[int, ...]  # along each spatial axis
    strides: tuple[int, ...]  # of a sample, and along each spatial axis
    window: Window
    weight: fx.Node  # outputs by taps by channels


def rewrite(graph: Graph, context: Context) -> None:
    if not context.channels_last or not context.target.has_tensor_cores or layouts.addresses_by_strides(graph):
        return
    # In order, as each step settles the layout that the next one reads.
    for node in graph.find(*FORWARD, *TRANSPOSED, *norms.NORMS):
        if value(node).dim() not in layouts.FORMATS:
            continue
        if is_call(node, *norms.NORMS):
            statistics.take(graph, node)
        elif value(node).dtype in HALVES:
            _drop_idle_copy(graph, node)
            if convolution := convolution_of(node):
                _replace(graph, convolution, context)
        graph.refresh()


def _drop_idle_copy(graph: Graph, node: fx.Node) -> None:
    """The library's group norm would have left its result channels-first."""
    copy = node.args[0]
    if is_call(copy, aten.contiguous) and storages(copy) == storages(copy.args[0]):
        graph.replace(copy, copy.args[0])


def _replace(graph: Graph, convolution: Convolution, context: Context) -> None:
    node, method = convolution.node, half_method(context)
    if not convolution.is_matmul or not graph.is_weight(convolution.weight) or graph.is_weight(node):
        return
    is_dense = convolution.groups == 1 and not convolution.transposed
    _, channels, *sizes = value(convolution.input).shape
    if is_dense and channels % _VECTOR and math.prod(sizes) == 1:
        return  # a gate's few values are not worth packing, and the direct kernel reads them as they are
    # The library pads a few odd channels in a pass of its own, and then spends most of its time on the zeros.
    if is_dense and (method == "own" or channels < _VECTOR):
        _substitute(graph, _with_own_padding(graph, convolution), context)
    elif is_symmetric(convolution) and not (method == "cudnn" and _fuse_in_cudnn(graph, convolution)):
        _separate_bias(graph, convolution)


def _with_own_padding(graph: Graph, convolution: Convolution) -> Convolution:
    """Zeros that a call adds around the input, often on one side only, become the convolution's padding."""
    pad = convolution.input
    if not is_call(pad, aten.pad, aten.constant_pad_nd) or not graph.can_delay(pad, graph.output):
        return convolution
    named = arguments(pad)
    amounts = [*named["pad"], *[0] * (2 * convolution.rank - len(named["pad"]))]
    is_spatial = len(amounts) == 2 * convolution.rank and all(isinstance(each, int) and each >= 0 for each in amounts)
    if (
        not is_spatial
        or named.get("mode", "constant") != "constant"
        or named["value"]
        or storages(pad) & graph.written_storages()
    ):
        return convolution
    padding = tuple(own + more for own, more in zip(convolution.padding, amounts[-2::-2], strict=True))
    return replace(convolution, input=pad.args[0], padding=padding)


def _separate_bias(graph: Graph, convolution: Convolution) -> None:
    """The library would add it in a pass of its own. Now it joins whatever comes next."""
    if convolution.bias is not None:
        with graph.before(convolution.node):
            bias = graph.call(aten.reshape.default, convolution.bias, [-1] + [1] * convolution.rank)
            node = convolution.node
            result = convolve(graph, convolution, bias=None)
            graph.replace(node, graph.call(aten.add.Tensor, result, bias))


def _fuse_in_cudnn(graph: Graph, convolution: Convolution) -> bool:
    node, layout = convolution.node, spec_of(value(convolution.node))
    calls, residual = [node], None
    if (user := only_user(node)) and is_call(user, aten.add.Tensor) and arguments(user)["alpha"] == 1:
        residual = user.args[user.args[0] is node]
        if not isinstance(residual, fx.Node) or residual is node or spec_of(value(residual)) != layout:
            return False
        calls.append(user)
    relu = only_user(calls[-1])
    is_plain = convolution.rank == 2 and not convolution.transposed and layout == layouts.channels_last(value(node))
    if relu is None or not is_call(relu, aten.relu) or not is_plain or not graph.can_delay_all(calls, relu):
        return False
    use = Use(f"cudnn_conv2d{'_add' * bool(residual)}_relu", "")
    window = (convolution.stride, convolution.padding, convolution.dilation, convolution.groups)
    tensors = {"x": convolution.input, "weight": convolution.weight, "bias": convolution.bias, "residual": residual}
    use.call(kernels.cudnn_fused, **tensors, window=window)
    with graph.before(relu):
        graph.replace(relu, use.launch(graph, returns=layout))
    return True


def _substitute(graph: Graph, convolution: Convolution, context: Context) -> None:
    node, dtype = convolution.node, value(convolution.node).dtype
    tail, dot = epilogue(graph, node), context.dot(dtype, dtype)
    norm = norm_after(graph, tail.result, [node, *tail.nodes])
    stored, layout = _stored(graph, tail.result, context)
    neighbours = Neighbours(convolution, Chain(convolution.input), tail, norm, layout)
    with graph.before(node):
        source = _source(graph, convolution, dot, context)
        *_, channels = value(source.weight).shape
        outputs, depth = layout.shape[1], math.prod(value(source.weight).shape[1:])
        packer = Use("aligned_filters", "")
        packer.call(kernels.aligned_copy, weight=source.weight, shape=(outputs, depth))
        filters = graph.once(packer.launch(graph, returns=dense_spec((outputs, depth), dtype)))

    shape = (layout.shape[0], *layout.shape[2:])
    # Within one sample, a time embedding is a row of the tile, and a channels-first tensor has runs of places.
    is_even = typical(math.prod(shape[1:])) % 256 == 0
    wants_sample = layout.stride[1] != 1 or any(value(each).shape != layout.shape for each in tail.operands)
    per_sample = norms.is_per_sample(norm) or (is_even and wants_sample)
    input_shape = (shape[0], *source.sizes, channels)
    is_whole = source.strides == tuple(math.prod(input_shape[axis:]) for axis in range(1, len(input_shape)))
    is_unstrided = is_whole and set(source.window.stride) == {1}
    if is_unstrided and set(source.window.kernel) == {1} and source.sizes == shape[1:]:
        # Every place reads only itself, so they are one long row.
        shape = (shape[0], 1, math.prod(shape[1:])) if per_sample else (1, 1, math.prod(shape))
        input_shape, strides = (*shape, channels), (shape[2] * channels, 0, channels)
        source = replace(source, sizes=shape[1:], strides=strides, window=Window((1, 1), (1, 1), (0, 0), (1, 1)))
    axes = source.window.axes(shape[1:], source.sizes, source.strides[1:])
    can_box = is_unstrided and len(axes) == 2
    tiling = HalfTiling(tuple(map(typical, shape)), channels, depth, outputs, per_sample, can_box, dot, context)

    has_library = source.node is convolution.input is node.args[0] and is_symmetric(convolution)
    use = neighbours.use()
    spatial = range(2, len(layout.shape))
    indices = {"n": [0], "place": spatial} if per_sample else {"n": [], "place": [0, *spatial]}
    tile = Tile(layout.shape, indices | {"c": [1]}, unmasked=["n"], passed=["place"])
    out, write = use.output(layout), neighbours.writer(graph, use, tile)
    most_box = tiling.most_box if can_box else (1, 1)
    common: dict[str, Any] = {"batch": shape[0], "area": math.prod(shape[1:]), "outputs": outputs}
    common |= {"write": write, "PER_SAMPLE": per_sample, "INDEX": use.index_type(source.node)}
    kernel = use.kernel(
        kernels.half_convolution,
        tiling.knobs(has_library),
        **common,
        channels=channels,
        depth=depth,
        sample_stride=source.strides[0],
        axes=axes,
        MOST_BOX=most_box,
        BOUNDED=tuple(_can_leave(*each) for each in axes),
    )
    summary = "Applies the epilogue to the parts of a split sum, or to the library's result."
    partials = use.call(
        kernels.launch_half_convolution,
        "partials" if norm else "",
        kernel=kernel,
        knobs=kernel.knobs,
        finish=use.kernel(kernels.finish_convolution, None, "sum", summary, **common),
        x=source.node,
        filters=filters,
        out=out,
        shape=shape,
        input_shape=input_shape,
        most_box=most_box,
        window=astuple(convolution.window),
        per_sample=per_sample,
        takes_moments=norm is not None,
    )
    neighbours.substitute(graph, use, partials)
    if stored is not tail.result:
        graph.replace(stored, stored.args[0])


def _can_leave(outputs: int, inputs: int, stride: int, step: int, padding: int, dilation: int, taps: int) -> bool:
    return padding > 0 or not always((outputs - 1) * step + (taps - 1) * dilation < inputs)


def _stored(graph: Graph, result: fx.Node, context: Context) -> tuple[fx.Node, TensorSpec]:
    """Channels-last, unless its one reader wants another layout. A copy into that is then needless, and comes first."""
    reader = only_user(result)
    if reader and is_call(reader, aten.contiguous):
        return reader, spec_of(value(reader))
    own, part = spec_of(value(result)), layout_for(result)
    return result, layouts.returned(result, context) or (
        part if part != own and part.stride[1] == 1 else layouts.channels_last(value(result))
    )


def _source(graph: Graph, convolution: Convolution, dot: Dot, context: Context) -> Source:
    x, window = convolution.input, convolution.window
    weight, channels = graph.call(aten.movedim.int, convolution.weight, 1, -1), value(x).shape[1]
    if channels % _VECTOR == 0 and value(x).stride(1) == 1:
        return Source(x, tuple(value(x).shape[2:]), (value(x).stride(0), *value(x).stride()[2:]), window, weight)

    # Packed with its padding. An image's few channels fill half a vector, so two neighbouring taps share one.
    is_paired = channels <= _VECTOR // 2 and window.stride[-1] % 2 == 0 and window.dilation[-1] == 1
    padded = _VECTOR // 2 if is_paired else ceil_div(channels, _VECTOR) * _VECTOR
    spare_taps = window.kernel[-1] % 2 if is_paired else 0
    weight = graph.call(aten.constant_pad_nd.default, weight, [0, padded - channels, 0, spare_taps])
    taps = value(weight).shape[1:-1]
    reaches = zip(value(convolution.node).shape[2:], window.stride, window.dilation, taps, strict=True)
    sizes = tuple((count - 1) * step + gap * (width - 1) + 1 for count, step, gap, width in reaches)
    extents = tuple(range(-before, size - before) for before, size in zip(window.padding, sizes, strict=True))
    reader = convolution.node
    if is_call(x, aten.contiguous) and graph.can_delay(x, reader):
        x, reader = x.args[0], x
    chain = prologue(graph, x, reader)
    head = packing.Head(chain if graph.can_delay_all(chain.nodes, convolution.node) else Chain(x), (1,) * len(sizes))
    [image] = packing.pack_image(graph, head, padded, extents, dot, context).tensors
    strides = tuple(math.prod(sizes[axis:]) * padded for axis in range(len(sizes) + 1))
    window = replace(window, padding=(0,) * len(sizes))
    if is_paired:  # the last axis's taps are then one run of channels
        weight = graph.call(aten.unsqueeze.default, graph.call(aten.flatten.using_ints, weight, -2, -1), -2)
        window = replace(window, kernel=(*window.kernel[:-1], 1))
    return Source(image, sizes, strides, window, weight)
