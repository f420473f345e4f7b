"""Moves a sum or a mean from after a linear layer or a convolution to before it, where it removes most of the work.

Over outputs, the weights are summed, once. Over samples or places, the input is. Scales and shifts on the way are
applied to the small result instead. The rewrites hold for all finite inputs and weights, and what moves is computed
in at least fp32.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.kernels.conv.matching import Convolution, convolution_of, reduction_of
from kopt.synth.rewrites.algebra import Linear, can_move, cast, convolve, is_real, is_symmetric, linear_of, widened

aten = torch.ops.aten


Dims = tuple[int, ...]


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.nodes:
        reduction = None if node._erased else reduction_of(node)
        if reduction is None or reduction.kind not in ("sum", "mean") or not is_real(node):
            continue
        source = node.args[0]
        dims = tuple(dim for dim in reduction.dims if value(source).shape[dim] > 1)
        path = _path_to_matmul(source, dims) if dims else None
        if path is None or not can_move(graph, path, node):
            continue
        with graph.before(node):
            total = _summed_matmul(graph, path[0], dims)
            for before, step in itertools.pairwise(path):
                total = _summed_step(graph, step, before, total, dims)
            if reduction.kind == "mean":
                total = graph.call(aten.div.Tensor, total, _count(source, dims))
            total = cast(graph, total, value(node).dtype)
            graph.replace(node, graph.call(aten.reshape.default, total, list(value(node).shape)))


def _path_to_matmul(node: fx.Node, dims: Dims) -> list[fx.Node] | None:
    """A matmul, then the scales and shifts that lead from it to `node`."""
    convolution = convolution_of(node)
    if linear_of(node) or (convolution and convolution.groups == 1 and is_symmetric(convolution)):
        return [node]
    is_shift = is_call(node, aten.add.Tensor, aten.sub.Tensor) and arguments(node)["alpha"] == 1
    if not is_shift and not is_call(node, aten.mul.Tensor, aten.div.Tensor):
        return None
    orders = [node.args[:2]] if is_call(node, aten.div.Tensor) else [node.args[:2], node.args[1::-1]]
    for source, other in orders:
        if not isinstance(source, fx.Node) or source is other:
            continue
        is_alike = value(source).shape == value(node).shape and value(source).dtype == value(node).dtype
        if is_alike and (is_shift or not _varies(other, node, dims)) and (path := _path_to_matmul(source, dims)):
            return [*path, node]
    return None


def _varies(operand: object, like: fx.Node, dims: Dims) -> bool:
    sizes = value(operand).shape if isinstance(operand, fx.Node) else ()
    missing = value(like).dim() - len(sizes)
    return any(dim >= missing and sizes[dim - missing] > 1 for dim in dims)


def _count(node: fx.Node, dims: Dims) -> int:
    return math.prod(value(node).shape[dim] for dim in dims)


def _sum(graph: Graph, node: fx.Node, dims: Dims) -> fx.Node:
    node = widened(graph, node)
    return graph.once(graph.call(aten.sum.dim_IntList, node, list(dims), True)) if dims else node


def _summed_shift(graph: Graph, shift: Any, like: fx.Node, dims: Dims) -> object:
    """The sum of `shift` once it is broadcast to the shape of `like`."""
    if not isinstance(shift, fx.Node):
        return shift * _count(like, dims)
    varying = tuple(dim for dim in dims if _varies(shift, like, (dim,)))
    total = _sum(graph, shift, tuple(dim - value(like).dim() for dim in varying))
    return graph.once(graph.call(aten.mul.Tensor, total, float(_count(like, dims) // _count(like, varying))))


def _summed_step(graph: Graph, step: fx.Node, source: fx.Node, total: fx.Node, dims: Dims) -> fx.Node:
    def summed(argument: object) -> object:
        if argument is source:
            return total
        return _summed_shift(graph, argument, step, dims) if is_call(step, aten.add, aten.sub) else argument

    return graph.call(step.target, *map(summed, step.args[:2]))


def _summed_matmul(graph: Graph, node: fx.Node, dims: Dims) -> fx.Node:
    convolution, linear = convolution_of(node), linear_of(node)
    if convolution:
        total, bias = _summed_convolution(graph, convolution, dims), convolution.bias
        bias = bias and graph.call(aten.reshape.default, bias, [-1] + [1] * convolution.rank)
    else:
        assert linear is not None
        total, bias = _summed_linear(graph, linear, dims), linear.bias
    return graph.call(aten.add.Tensor, total, _summed_shift(graph, bias, node, dims)) if bias else total


def _summed_linear(graph: Graph, linear: Linear, dims: Dims) -> fx.Node:
    last = value(linear.input).dim() - 1
    source = _sum(graph, linear.input, tuple(dim for dim in dims if dim != last))
    weight = widened(graph, linear.weight(graph))
    if last not in dims:
        return graph.call(aten.linear.default, source, graph.once(weight) if weight is not linear.matrix else weight)
    weight = graph.once(graph.call(aten.sum.dim_IntList, weight, [0]))
    return _sum(graph, graph.call(aten.mul.Tensor, source, weight), (last,))


def _summed_convolution(graph: Graph, convolution: Convolution, dims: Dims) -> fx.Node:
    outputs = int(convolution.transposed)  # the weight's axis
    new = replace(
        convolution,
        input=_sum(graph, convolution.input, (0,) * (0 in dims)),
        weight=_sum(graph, convolution.weight, (outputs,) * (1 in dims)),
        bias=None,
    )
    for dim in dims:
        if dim > 1:
            new = _without_axis(graph, new, dim)
    if any(size > 1 and dim not in dims for dim, size in enumerate(value(convolution.node).shape) if dim > 1):
        return convolve(graph, new)
    if any(size > 1 for size in (*value(new.input).shape[2:], *new.kernel)) or any(new.padding):
        return convolve(graph, new)
    # Nothing is left to slide, and a plain sum keeps full precision where a convolution might use TF32.
    weight = new.weight if new.transposed else graph.call(aten.transpose.int, new.weight, 0, 1)
    products = graph.call(aten.mul.Tensor, graph.call(aten.unsqueeze.default, new.input, 2), graph.once(weight))
    return graph.call(aten.sum.dim_IntList, products, [1])


def _without_axis(graph: Graph, convolution: Convolution, dim: int) -> Convolution:
    """Inputs that meet the same taps are summed, as are those taps; each such group becomes further channels."""
    axis = dim - 2
    inputs, weights = [], []
    for taps, places in _groups(convolution, axis).items():
        inputs.append(_sum_of_places(graph, convolution.input, dim, places))
        weights.append(_sum_of_places(graph, convolution.weight, dim, list(taps)))
    neutral = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    settings: dict[str, Any] = {}
    for name, setting in neutral.items():
        old = getattr(convolution, name)
        settings[name] = (*old[:axis], setting, *old[axis + 1 :])
    return replace(
        convolution,
        input=graph.call(aten.cat.default, inputs, 1),
        weight=graph.call(aten.cat.default, weights, 0 if convolution.transposed else 1),
        **settings,
    )


def _groups(convolution: Convolution, axis: int) -> dict[tuple[int, ...], list[int]]:
    """Along one axis, the inputs that reach an output through each set of taps."""
    stride, outputs = convolution.stride[axis], value(convolution.node).shape[axis + 2]
    reaches = [tap * convolution.dilation[axis] - convolution.padding[axis] for tap in range(convolution.kernel[axis])]

    def lands(place: int, reach: int) -> bool:
        if convolution.transposed:
            return 0 <= place * stride + reach < outputs
        return (place - reach) % stride == 0 and 0 <= (place - reach) // stride < outputs

    groups = defaultdict(list)
    for place in range(value(convolution.input).shape[axis + 2]):
        groups[tuple(tap for tap, reach in enumerate(reaches) if lands(place, reach))].append(place)
    return {taps: places for taps, places in groups.items() if taps or len(groups) == 1}


def _sum_of_places(graph: Graph, tensor: fx.Node, dim: int, places: list[int]) -> fx.Node:
    if not places:
        return _sum(graph, graph.call(aten.slice.Tensor, tensor, dim, 0, 0), (dim,))
    step = places[1] - places[0] if len(places) > 1 else 1
    run = next((count for count, place in enumerate(places) if place != places[0] + count * step), len(places))
    total = graph.call(aten.slice.Tensor, tensor, dim, places[0], places[run - 1] + 1, step)
    total = _sum(graph, total, (dim,) * (run > 1))
    return (
        graph.call(aten.add.Tensor, total, _sum_of_places(graph, tensor, dim, places[run:])) if places[run:] else total
    )
