"""Folds a batch norm in eval mode, and the scales before it, into the weights of a convolution or a linear layer.

Any other becomes a scale and a shift that are computed once, and that join the pointwise calls around them.
"""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, nodes_in, value
from kopt.synth.kernels.conv.matching import convolution_of
from kopt.synth.kernels.conv.norms import applied, state_of
from kopt.synth.rewrites.algebra import can_move, cast, convolve, is_real, is_symmetric, linear_of, widened

aten = torch.ops.aten


def rewrite(graph: Graph, context: Context) -> None:
    for norm in graph.find(aten.batch_norm):
        if arguments(norm)["training"] or not is_real(norm):
            continue
        path = [norm.args[0]]
        while _scales_channels(path[0]):
            path.insert(0, path[0].args[0])
        state = nodes_in([(step.args[1:], step.kwargs) for step in [*path, norm]])
        with graph.before(norm):
            if _is_foldable(path[0]) and all(map(graph.is_weight, state)) and can_move(graph, path, norm):
                graph.replace(norm, _folded(graph, path, norm))
            elif value(norm).dtype in FLOATS and all(map(graph.is_weight, state_of(norm).values())):
                column = [-1] + [1] * (value(norm).dim() - 2)
                factors = (graph.once(graph.call(aten.reshape.default, each, column)) for each in _factors(graph, norm))
                graph.replace(norm, applied(graph, norm, norm.args[0], *factors))


def _scales_channels(node: fx.Node) -> bool:
    if not is_call(node, aten.mul.Tensor, aten.div.Tensor) or not isinstance(node.args[0], fx.Node):
        return False
    source, scale = value(node.args[:2])
    sizes = getattr(scale, "shape", ())
    varying = {source.dim() - len(sizes) + dim for dim, size in enumerate(sizes) if size > 1}
    return varying <= {1} and source.shape == value(node).shape and source.dtype == value(node).dtype


def _is_foldable(node: fx.Node) -> bool:
    if convolution := convolution_of(node):
        return is_symmetric(convolution) and (convolution.groups == 1 or not convolution.transposed)
    return linear_of(node) is not None and value(node).dim() == 2


def _factors(graph: Graph, norm: fx.Node) -> tuple[fx.Node, fx.Node]:
    named = {name: widened(graph, each) for name, each in state_of(norm).items()}
    gain = graph.call(aten.rsqrt.default, graph.call(aten.add.Tensor, named["running_var"], arguments(norm)["eps"]))
    if "weight" in named:
        gain = graph.call(aten.mul.Tensor, gain, named["weight"])
    shift = graph.call(aten.neg.default, graph.call(aten.mul.Tensor, named["running_mean"], gain))
    if "bias" in named:
        shift = graph.call(aten.add.Tensor, shift, named["bias"])
    return gain, shift


def _folded(graph: Graph, path: list[fx.Node], norm: fx.Node) -> fx.Node:
    gain, shift = _factors(graph, norm)
    for step in path[1:]:
        scale = step.args[1]
        gain = graph.call(
            step.target, gain, graph.call(aten.reshape.default, scale, [-1]) if nodes_in(scale) else scale
        )

    def scaled(weight: fx.Node, axis: int) -> fx.Node:
        column = graph.call(aten.reshape.default, gain, [-1] + [1] * (value(weight).dim() - 1 - axis))
        return graph.once(cast(graph, graph.call(aten.mul.Tensor, weight, column), value(weight).dtype))

    def shifted(bias: fx.Node | None) -> fx.Node:
        total = graph.call(aten.addcmul.default, shift, bias, gain) if bias else shift
        return graph.once(cast(graph, total, value(norm).dtype))

    if convolution := convolution_of(path[0]):
        weight = scaled(convolution.weight, int(convolution.transposed))
        return convolve(graph, convolution, weight=weight, bias=shifted(convolution.bias))
    linear = linear_of(path[0])
    assert linear is not None
    return graph.call(aten.linear.default, linear.input, scaled(linear.weight(graph), 0), shifted(linear.bias))
