"""Runs convolutions channels-last, the layout of the libraries' fastest kernels."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, nodes_in, storages, value
from kopt.synth.graph.specs import TensorSpec, dense_spec

aten = torch.ops.aten

CONVOLUTIONS = (aten.conv2d, aten.conv3d, aten.conv_transpose2d, aten.conv_transpose3d, aten.convolution)
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def addresses_by_strides(graph: Graph) -> bool:
    """Whether a tensor's layout may not change."""
    return any(graph.find(aten.as_strided, aten.view))


def convolutions(graph: Graph) -> list[fx.Node]:
    """The batched 2-D and 3-D ones, unless the graph addresses memory by its strides."""
    if addresses_by_strides(graph):
        return []
    found = graph.find(*CONVOLUTIONS)
    return [node for node in found if value(node.args[0]).dim() == value(node.args[1]).dim() in FORMATS]


def half_1d_convolutions(graph: Graph) -> list[fx.Node]:
    """The batched ones of 16 bits without groups. PyTorch has no channels-last form for them, but recipes do."""
    found = [] if addresses_by_strides(graph) else graph.find(aten.conv1d, aten.conv_transpose1d)
    return [node for node in found if (value(node).dim(), value(node).itemsize, arguments(node)["groups"]) == (3, 2, 1)]


def to_channels_last(graph: Graph, context: Context) -> None:
    """Converts each weight once. A convolution's result follows its weight's layout, and later calls follow that."""
    context.result_strides = result_strides(graph)
    context.is_layout_free = not addresses_by_strides(graph)
    converted: dict[fx.Node, fx.Node] = {}
    for node in convolutions(graph):
        for position in (0, 1):
            tensor = node.args[position]
            if tensor not in converted:
                with graph.before(node):
                    memory_format = FORMATS[value(tensor).dim()]
                    converted[tensor] = graph.call(aten.contiguous.default, tensor, memory_format=memory_format)
                graph.once(converted[tensor])
            copy = converted[tensor] if graph.can_delay(converted[tensor], node) else tensor
            node.update_arg(position, copy)
    graph.refresh()
    for tensor, copy in converted.items():
        if value(copy) is value(copy.args[0]) or value(copy).stride() == value(tensor).stride():
            graph.replace(copy, copy.args[0])
    graph.refresh()


def channels_last(tensor: torch.Tensor) -> TensorSpec:
    if tensor.dim() == 3:
        _, channels, length = tensor.shape
        return replace(dense_spec(tensor.shape, tensor.dtype), stride=(length * channels, 1, channels))
    return dense_spec(tensor.shape, tensor.dtype, FORMATS[tensor.dim()])


def returned(node: fx.Node, context: Context) -> TensorSpec | None:
    """The dense layout that the reference gives a result which nothing else reads. Writing that saves a conversion."""
    output, tensor = next(iter(node.users), node), value(node)
    if output.op != "output" or len(node.users) > 1 or not context.result_strides:
        return None
    strides = context.result_strides[nodes_in(output.args).index(node)]
    options = [dense_spec(tensor.shape, tensor.dtype), *([channels_last(tensor)] if tensor.dim() in FORMATS else [])]
    return next((each for each in options if each.stride == strides), None)


def result_strides(graph: Graph) -> list[tuple[int, ...]]:
    return [value(node).stride() for node in nodes_in(graph.output.args)]


def restore_result_strides(graph: Graph, strides: list[tuple[int, ...]]) -> None:
    """Callers may `view` a result, so one that the reference lays out densely keeps that layout."""
    for node, stride in zip(nodes_in(graph.output.args), strides, strict=True):
        shape = value(node).shape
        for memory_format in (torch.contiguous_format, FORMATS.get(len(shape), torch.contiguous_format)):
            wanted = torch.empty(shape, device="meta", memory_format=memory_format).stride() == stride
            if wanted and not value(node).is_contiguous(memory_format=memory_format):
                graph.output.replace_input_with(node, _converted(graph, node, memory_format))
                break
    graph.prune()


def _converted(graph: Graph, node: fx.Node, memory_format: torch.memory_format) -> fx.Node:
    """A concatenation's parts are converted one by one, so that each can be transposed straight into its place."""
    if is_call(node, aten.cat.default) and len(node.users) == 1 and not storages(node) & graph.written_storages():
        with graph.before(node):
            parts = [graph.call(aten.contiguous.default, part, memory_format=memory_format) for part in node.args[0]]
            node = graph.call(node.target, parts, *node.args[1:], **node.kwargs)
    if value(node).is_contiguous(memory_format=memory_format):
        return node
    with graph.before(graph.output):
        return graph.call(aten.contiguous.default, node, memory_format=memory_format)
