"""The convolutions and norms of a 16-bit network, channels-last from its first layer to its last.

A convolution is one kernel with its bias, whatever is added to it, its activation, and the statistics of a norm after
it. The norm is then a scale and a shift, which one pass applies together with the next activation.
"""

from __future__ import annotations

import math
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile, strides_over, widen
from kopt.synth.codegen.formulas import CASTS, HALVES
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.sizes import always, typical
from kopt.synth.graph.specs import TensorSpec, dense_spec, dtype_of, spec_of
from kopt.synth.kernels.conv import gathering, norms, passes
from kopt.synth.kernels.conv import half_kernels as kernels
from kopt.synth.kernels.conv.half_sources import VECTOR, Source, divides, place_stride, source_of
from kopt.synth.kernels.conv.half_tiling import HalfTiling
from kopt.synth.kernels.conv.matching import FORWARD, TRANSPOSED, Convolution, Window, convolution_of
from kopt.synth.kernels.conv.neighbours import Neighbours, norm_after, with_own_padding
from kopt.synth.kernels.conv.rounding import half_method
from kopt.synth.rewrites import growing
from kopt.synth.rewrites import layout as layouts
from kopt.synth.rewrites.algebra import convolve, is_symmetric
from kopt.synth.rewrites.concatenation import layout_for

aten = torch.ops.aten

_MOST_OUTPUTS_AFTER_PROLOGUE = 320
_LEAST_GATED_AREA = 32


def rewrite(graph: Graph, context: Context) -> None:
    if not context.is_layout_free or not context.target.has_tensor_cores:
        return
    for node in graph.find(*norms.NORMS):
        _unflatten_norm(graph, node)
    widenings = [each for node in graph.find(*norms.NORMS) if (each := _narrow_norm(graph, node))]
    if not context.compiled:  # the compiler would copy the shared tensor at every write
        growing.space_out(graph)
    has_1d = bool(layouts.half_1d_convolutions(graph))
    # In order, as each step settles the layout that the next one reads.
    for node in graph.find(*FORWARD, *TRANSPOSED, *norms.NORMS):
        if value(node).dim() not in layouts.FORMATS and not (has_1d and value(node).dim() == 3):
            continue
        if is_call(node, *norms.NORMS):
            passes.take_statistics(graph, node, context)
        elif value(node).dtype in HALVES:
            _drop_idle_copy(graph, node)
            if convolution := convolution_of(node):
                _replace(graph, convolution, context)
        graph.refresh()
    for widening in widenings:
        _drop_rounding(graph, widening)
    # Last first, so that a concatenation takes the upsamplings of its parts.
    for node in reversed(list(graph.find(aten.cat, *gathering.RESIZINGS))):
        if not node._erased:
            passes.gather(graph, node, context)


def _unflatten_norm(graph: Graph, norm: fx.Node) -> None:
    """Attention blocks normalise an image with its places on one axis. Its producer can take the statistics."""
    flat = x = norm.args[0]
    while value(x).dim() == 3 and is_call(x, aten.reshape, aten.flatten, aten.transpose, aten.permute):
        x = x.args[0]
    image = value(x)
    if value(flat).dim() != 3 or image.dim() != 4 or image.dtype not in HALVES or not norms.takes_statistics(norm):
        return
    is_same = storages(x) == storages(flat) and spec_of(image.flatten(2)) == spec_of(value(flat))
    if is_same and not norms.running_statistics(norm):
        with graph.before(norm):
            whole = graph.call(norm.target, x, *norm.args[1:], **norm.kwargs)
            graph.replace(norm, graph.call(aten.flatten.using_ints, whole, 2))


def _narrow_norm(graph: Graph, norm: fx.Node) -> fx.Node | None:
    """Diffusion models and autocast widen a norm's input to fp32, which kernels do anyway. Returns the moved cast."""
    cast = norm.args[0]
    if not is_call(cast, *CASTS) or len(cast.users) > 1 or value(norm).dtype != torch.float32:
        return None
    x = cast.args[0]
    is_taken = norms.takes_statistics(norm) and norms.is_per_sample(norm) and value(x).dim() in layouts.FORMATS
    if value(x).dtype not in HALVES or not is_taken or (storages(x) | storages(cast)) & graph.written_storages():
        return None
    with graph.before(norm):
        narrow = graph.call(norm.target, x, *norm.args[1:], **norm.kwargs)
        widening = graph.call(aten.to.dtype, narrow, torch.float32)
    graph.replace(norm, widening)
    return widening


def _drop_rounding(graph: Graph, widening: fx.Node) -> None:
    """Between a narrowed norm, which is a scale and a shift by now, and its cast. A kernel may have taken both."""
    if not widening._erased and is_call(rounding := widening.args[0], aten.to.dtype):
        graph.replace(widening, rounding.args[0])


def _drop_idle_copy(graph: Graph, node: fx.Node) -> None:
    """The library's group norm would have left its result channels-first."""
    copy = node.args[0]
    if is_call(copy, aten.contiguous) and storages(copy) == storages(copy.args[0]):
        graph.replace(copy, copy.args[0])


def _replace(graph: Graph, convolution: Convolution, context: Context) -> None:
    node, method = convolution.node, half_method(context)
    if not convolution.is_matmul or not graph.is_weight(convolution.weight) or graph.is_weight(node):
        return
    _, channels, *sizes = value(convolution.input).shape
    if channels % VECTOR and math.prod(sizes) == 1 and convolution.groups == 1 and not convolution.transposed:
        return  # a gate's few values are not worth packing, and the direct kernel reads them as they are
    # The library pads a few odd channels in a pass of its own, and then spends most of its time on the zeros.
    if method == "own" or channels < VECTOR:
        padded = _reading_in_place(graph, convolution)
        with graph.before(node):
            source = source_of(graph, padded, context)
        if source is not None:
            _substitute(graph, padded, source, context)
            return
    if is_symmetric(convolution) and not (method == "cudnn" and _fuse_in_cudnn(graph, convolution)):
        _separate_bias(graph, convolution)


def _reading_in_place(graph: Graph, convolution: Convolution) -> Convolution:
    """The library needs a copy of a slice of channels, or of a padded image. The kernel needs neither."""
    copy = convolution.input
    if is_call(copy, aten.contiguous) and graph.can_delay(copy, graph.output):
        x, tensor = copy.args[0], value(copy.args[0])
        is_slice = place_stride(spec_of(tensor)) and always(tensor.storage_offset() % VECTOR == 0)
        is_padded = tensor.shape[1] % VECTOR and is_call(x, aten.pad, aten.constant_pad_nd)
        if (is_slice or is_padded) and not storages(copy) & graph.written_storages():
            convolution = replace(convolution, input=x)
    return convolution if convolution.transposed else with_own_padding(graph, convolution)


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


def _substitute(graph: Graph, convolution: Convolution, source: Source, context: Context) -> None:
    node, dtype = convolution.node, value(convolution.node).dtype
    tail = epilogue(graph, node)
    norm = norm_after(graph, tail.result, [node, *tail.nodes])
    stored, layout = _stored(graph, tail.result, context)
    head = _head(graph, convolution, source)
    neighbours = Neighbours(convolution, head, tail, norm, layout)
    if head.nodes:
        source = Source.in_place(head.source, source.window, source.weight)
    rows, *taps, channels = value(source.weight).shape
    batch, outputs, *sizes = layout.shape
    depth, area = math.prod(taps) * channels, math.prod(sizes)
    with graph.before(node):
        packer = Use("aligned_filters", "")
        packer.call(kernels.aligned_copy, weight=source.weight, shape=(rows, depth))
        filters = graph.once(packer.launch(graph, returns=dense_spec((rows, depth), dtype)))

    counts = [count for count, _ in source.phases] if source.phases else [1] * len(sizes)
    shape = (batch, *(size // count for size, count in zip(sizes, counts, strict=True)))  # of one phase's places
    # Within one sample, a time embedding is a row of the tile, and a channels-first tensor has runs of places.
    fills_tiles = typical(math.prod(shape[1:])) % 256 == 0
    wants_sample = layout.stride[1] != 1 or any(
        _is_per_sample(each, convolution.rank) for each in head.operands + tail.operands
    )
    # A gate would otherwise be loaded for each place, at each step.
    is_gated = typical(area) >= _LEAST_GATED_AREA and any(
        _is_per_sample(each, convolution.rank) for each in head.operands
    )
    per_sample = norms.is_per_sample(norm) or is_gated or (fills_tiles and wants_sample)
    if _only_mixes_channels(convolution, source):
        # Every place reads only itself, so they are one long row.
        shape, step = (batch, 1, area) if per_sample else (1, 1, batch * area), source.strides[-1]
        strides = (shape[2] * step, shape[2] * step, step)
        source = replace(source, sizes=shape[1:], strides=strides, window=Window((1, 1), (1, 1), (0, 0), (1, 1)))
    elif convolution.rank == 1:
        shape, source = (batch, 1, shape[1]), source.as_row()
    axes = source.window.axes(shape[1:], source.sizes, source.strides[1:])
    boxed_input = _boxed_input(shape[0], source)
    tiling = HalfTiling(
        tuple(map(typical, shape)),
        channels,
        depth,
        outputs // source.groups,
        copies=source.groups * math.prod(counts),
        per_sample=per_sample,
        can_box=boxed_input is not None,
        ends_in_zeros=source.window.stride[-1] == 1 and source.groups == 1,
        has_prologue=bool(head.nodes),
        dot=context.dot(dtype, dtype),
        context=context,
    )

    has_library = source.node is convolution.input is node.args[0] and is_symmetric(convolution) and not source.phases
    use = neighbours.use()
    spatial = range(2, len(layout.shape))
    indices = {"n": [0], "place": spatial} if per_sample else {"n": [], "place": [0, *spatial]}
    tile = Tile(layout.shape, indices | {"c": [1]}, unmasked=["n"], passed=["place", "c"])
    out, functions = use.output(layout), _epilogue(graph, use, neighbours, tile)
    change = None
    if head.nodes:
        read = Tile(value(head.source).shape, tile.indices, tile.unmasked, tile.passed)
        change = use.epilogue("prologue", head.nodes, read, {head.source: "x"})
    most_box = tiling.most_box if boxed_input else (1, 1)
    common: dict[str, Any] = {"batch": shape[0], "area": math.prod([*shape[1:], *counts]), "outputs": outputs}
    common |= functions | {"PER_SAMPLE": per_sample, "INDEX": use.index_type(source.node)}
    kernel = use.kernel(
        kernels.half_convolution,
        tiling.knobs(has_library),
        **common,
        channels=channels,
        depth=depth,
        groups=source.groups,
        sample_stride=source.strides[0],
        axes=axes,
        change=change,
        PHASES=source.phases,
        MOST_BOX=most_box,
        BOUNDED=tuple(bool(source.phases) or _can_leave(*each) for each in axes),
    )
    # Rows of whole vectors, since a concatenation's next part may lie right beside each.
    can_store_boxes = source.groups == 1 and not source.phases and dtype_of(layout) in HALVES and outputs % VECTOR == 0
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
        groups=source.groups,
        boxed_input=boxed_input,
        most_box=most_box,
        window=astuple(convolution.window),
        place_stride=place_stride(layout) if can_store_boxes else 0,
        per_sample=per_sample,
        takes_moments=norm is not None,
    )
    neighbours.substitute(graph, use, partials, context)
    if stored is not tail.result:
        graph.replace(stored, stored.args[0])


def _only_mixes_channels(convolution: Convolution, source: Source) -> bool:
    is_pointwise = {*source.window.stride, *source.window.kernel} == {1} and not any(source.window.padding)
    return is_pointwise and source.is_even and not source.phases and source.sizes == value(convolution.node).shape[2:]


def _is_per_sample(operand: fx.Node, rank: int) -> bool:
    tensor = value(operand)
    return tensor.dim() == rank + 2 and tensor.shape[0] != 1 and math.prod(tensor.shape[2:]) == 1


def _head(graph: Graph, convolution: Convolution, source: Source) -> Chain:
    """A gate or a norm before a 1x1 convolution, if few tiles read each input and so have to apply it again."""
    x, node = convolution.input, convolution.node
    is_read_once = _only_mixes_channels(convolution, source) and value(node).shape[1] <= _MOST_OUTPUTS_AFTER_PROLOGUE
    if not is_read_once or source.groups > 1 or source.node is not x or x is not node.args[0]:
        return Chain(x)
    head = prologue(graph, x, node, lambda operand: not any(strides_over(operand, value(x).shape)[2:]))
    is_alike = value(head.source).dtype == value(x).dtype and place_stride(spec_of(value(head.source)))
    return head if is_alike and graph.can_delay_all(head.nodes, graph.output) else Chain(x)


def _epilogue(graph: Graph, use: Use, neighbours: Neighbours, tile: Tile) -> dict[str, Name | None]:
    """In three functions: a kernel loads the bias and a residual long before it needs them, and may store by itself."""
    bias, tail = neighbours.bias(graph), neighbours.tail
    tensors = [*filter(None, [bias]), *tail.operands]
    loads = "".join(
        f"{tile.load(use.operand(each, 'bias' * (each is bias)), each, widened=False)}, " for each in tensors
    )

    def fetched(tensor: fx.Node) -> str:
        return widen(f"fetched[{tensors.index(tensor)}]", value(tensor).dtype)

    lines = [f"y += {fetched(bias)}"] if bias else []
    lines += [*tail.lines("y", fetched), "return y"]
    return {
        "fetch": use.function("operands", tile.parameters, [f"return ({loads.rstrip()})"]) if tensors else None,
        "epilogue": use.function("epilogue", ["y", "fetched", *tile.parameters], lines),
        "write": use.function(
            "store", ["out", "y", *tile.parameters], [tile.store("out", neighbours.layout.stride, "y")]
        ),
    }


def _boxed_input(batch: int, source: Source) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Its shape and strides as samples, steps down, the rows of one step, steps across, and the values of one step."""
    steps = source.window.stride
    if len(steps) != 2 or not source.is_even or not divides(steps, source.sizes):
        return None
    (height, width), (down, across), (sample, row, column) = source.sizes, steps, source.strides
    shape = (batch, height // down, down, width // across, (across - 1) * column + source.groups * source.channels)
    return shape, (sample, down * row, row, across * column, 1)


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
