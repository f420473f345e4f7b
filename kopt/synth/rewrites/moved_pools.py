"""Pools earlier, so that fewer values are computed.

An average after a 1x1 convolution moves before it. After any other convolution, or over a linear layer's outputs, it
is folded into the weights. A maximum moves ahead of the activations that never reverse an order.
"""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.codegen.addresses import strides_over
from kopt.synth.codegen.formulas import constant_of
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.kernels.conv.matching import Convolution, Pool, convolution_of, pool_of
from kopt.synth.rewrites.algebra import can_move, cast, convolve, is_real, is_symmetric, linear_of, widened

aten = torch.ops.aten


_RISING = (aten.relu, aten.relu6, aten.tanh, aten.sigmoid, aten.hardtanh, aten.hardsigmoid, aten.clamp.default)


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.nodes:
        pool = None if node._erased else pool_of(node)
        if pool is None:
            continue
        with graph.before(node):
            moved = _maximum_first(graph, node) if pool.kind == "max" else _average_first(graph, node, pool)
        if moved is not None:
            graph.replace(node, moved)


def _maximum_first(graph: Graph, pool: fx.Node) -> fx.Node | None:
    steps: list[fx.Node] = []
    source = pool.args[0]
    while _keeps_order(source):
        steps.insert(0, source)
        source = source.args[0]
    # One cheap step is not worth a seed of its own.
    is_costly = len(steps) > 1 or any(is_call(step, aten.tanh, aten.sigmoid) for step in steps)
    if not is_costly or convolution_of(source) is None or not can_move(graph, steps, pool):
        return None
    for step in [pool, *steps]:
        source = graph.call(step.target, source, *step.args[1:], **step.kwargs)
    return source


def _keeps_order(node: fx.Node) -> bool:
    """Whether `node` rises with its first argument, in the same way all over a window."""
    if is_call(node, *_RISING):
        return True
    if is_call(node, aten.leaky_relu):
        return arguments(node)["negative_slope"] > 0
    if is_call(node, aten.mul.Tensor, aten.div.Tensor):
        return (constant_of(node.args[1]) or 0) > 0
    if not is_call(node, aten.add.Tensor, aten.sub.Tensor) or not isinstance(node.args[0], fx.Node):
        return False
    shape, shift = value(node).shape, node.args[1]
    if not isinstance(shift, fx.Node):
        return True
    is_level = not any(strides_over(shift, shape)[2:]) and set(value(shift).shape[2 - len(shape) :]) <= {1}
    return is_level and value(node.args[0]).shape == shape


def _average_first(graph: Graph, node: fx.Node, pool: Pool) -> fx.Node | None:
    source = node.args[0]
    convolution = convolution_of(source)
    if convolution is None:
        return _average_of_outputs(graph, node, pool)
    if convolution.transposed or not is_real(source) or not can_move(graph, [source], node):
        return None
    if {*convolution.kernel, *convolution.stride} == {1} and not any(convolution.padding):
        return convolve(
            graph, convolution, input=graph.call(node.target, convolution.input, *node.args[1:], **node.kwargs)
        )
    return _average_of_places(graph, convolution, pool)


def _average_of_places(graph: Graph, convolution: Convolution, pool: Pool) -> fx.Node | None:
    """One wider kernel, which is the mean of the original at each place in the window."""
    is_dense = all(step <= size for step, size in zip(convolution.stride, convolution.kernel, strict=True))
    if set(convolution.dilation) != {1} or not is_dense or not is_symmetric(convolution) or max(pool.window) > 8:
        return None
    weight = widened(graph, convolution.weight)
    for axis, (width, stride) in enumerate(zip(pool.window, convolution.stride, strict=True)):
        later_axes = [0, 0] * (convolution.rank - 1 - axis)
        margins = ([*later_axes, at * stride, (width - 1 - at) * stride] for at in range(width))
        placed = [graph.call(aten.constant_pad_nd.default, weight, each) for each in margins]
        weight = graph.call(aten.mean.dim, graph.call(aten.stack.default, placed), [0])
    strides = tuple(step * width for step, width in zip(convolution.stride, pool.window, strict=True))
    return convolve(graph, convolution, weight=cast(graph, weight, value(convolution.weight).dtype), stride=strides)


def _average_of_outputs(graph: Graph, node: fx.Node, pool: Pool) -> fx.Node | None:
    path = [node.args[0]]
    while (
        is_call(path[0], aten.unsqueeze, aten.reshape)
        and value(path[0].args[0]).shape[-1:] == value(path[0]).shape[-1:]
    ):
        path.insert(0, path[0].args[0])
    linear = linear_of(path[0])
    if linear is None or len(pool.window) > 1 or not can_move(graph, path, node):
        return None
    kept, (width,) = value(node).shape[-1], pool.window

    def averaged(tensor: fx.Node) -> fx.Node:
        used = graph.call(aten.slice.Tensor, tensor, 0, 0, kept * width)
        windows = graph.call(aten.reshape.default, used, [kept, width, *value(tensor).shape[1:]])
        return graph.once(graph.call(aten.mean.dim, windows, [1]))

    bias = linear.bias and averaged(linear.bias)
    result = graph.call(aten.linear.default, linear.input, averaged(linear.weight(graph)), bias)
    return graph.call(aten.reshape.default, result, list(value(node).shape))
