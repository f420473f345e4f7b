"""Removes matmuls that need not be matmuls, and restates the rest so that other recipes know them.

A diagonal factor is a scale. A matmul's diagonal or trace needs only that diagonal. Two linear layers with nothing
between them are one, if that is less work. An einsum of two tensors is a batched matmul.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value
from kopt.synth.rewrites.algebra import can_move, cast, is_real, linear_of, widened

aten = torch.ops.aten


_MATMULS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_LEAST_EINSUM = 2**29  # multiplications; only a large matmul gains from being recognised


def rewrite(graph: Graph, context: Context) -> None:
    rules = (
        (_einsum_as_matmul, (aten.einsum,)),
        (_diagonal_as_scale, _MATMULS),
        (_diagonal_alone, (aten.diagonal.default, aten.diag.default, aten.trace.default)),
        (_merged_layers, (aten.linear,)),
    )
    for rule, targets in rules:
        for node in graph.find(*targets):
            with graph.before(node):
                simpler = rule(graph, node)
            if simpler is not None:
                graph.replace(node, simpler)


def _diagonal_as_scale(graph: Graph, node: fx.Node) -> fx.Node | None:
    if min(each.dim() for each in value(node.args)) < 2:
        return None
    left, right = node.args
    for factor, other, axis in ((left, right, -1), (right, left, -2)):
        is_diagonal = is_call(factor, aten.diag, aten.diag_embed) and len(factor.args) == 1 and not factor.kwargs
        if is_diagonal and graph.can_delay(factor, node) and not _is_changed(graph, factor):
            return graph.call(aten.mul.Tensor, graph.call(aten.unsqueeze.default, factor.args[0], axis), other)
    return None


def _is_changed(graph: Graph, node: fx.Node) -> bool:
    return bool(storages(node) & graph.written_storages())


def _diagonal_alone(graph: Graph, node: fx.Node) -> fx.Node | None:
    matmul = node.args[0]
    if not is_call(matmul, *_MATMULS) or not can_move(graph, [matmul], node) or _is_changed(graph, matmul):
        return None
    named, shape = arguments(node), value(matmul).shape
    if min(each.dim() for each in value(matmul.args)) < 2 or shape[-1] != shape[-2]:
        return None
    is_last_two = {named.get("dim1", 0) % len(shape), named.get("dim2", 1) % len(shape)} == {
        len(shape) - 2,
        len(shape) - 1,
    }
    if named.get("offset") or named.get("diagonal") or not is_last_two or not is_real(matmul):
        return None
    left, right = widened(graph, matmul.args[0]), graph.call(aten.transpose.int, matmul.args[1], -1, -2)
    dims = [-2, -1] if is_call(node, aten.trace) else [-1]
    return cast(
        graph, graph.call(aten.sum.dim_IntList, graph.call(aten.mul.Tensor, left, right), dims), value(node).dtype
    )


def _merged_layers(graph: Graph, node: fx.Node) -> fx.Node | None:
    second = linear_of(node)
    first = second and linear_of(second.input)
    if not first or not second or not can_move(graph, [second.input], node):
        return None
    state = [each for layer in (first, second) for each in (layer.matrix, layer.bias) if each]
    inputs, middle, outputs = (each.shape[-1] for each in value([first.input, second.input, node]))
    if inputs * outputs >= middle * (inputs + outputs) or not all(map(graph.is_weight, state)):
        return None

    def exactly(target: Callable[..., Any], *tensors: fx.Node | None) -> fx.Node:
        """In float64, as it is done once and its error would stay."""
        widened = (each and graph.call(aten.to.dtype, each, torch.float64) for each in tensors)
        return graph.once(graph.call(aten.to.dtype, graph.call(target, *widened), value(node).dtype))

    weight = exactly(aten.mm.default, second.matrix, first.weight(graph))
    bias = exactly(aten.linear.default, first.bias, second.matrix, second.bias) if first.bias else second.bias
    return graph.call(aten.linear.default, first.input, weight, bias)


def _einsum_as_matmul(graph: Graph, node: fx.Node) -> fx.Node | None:
    sides = re.fullmatch(r"(\w+),(\w+)->(\w+)", node.args[0].replace(" ", ""))
    if sides is None or any(len(set(each)) < len(each) for each in sides.groups()):
        return None
    left, right, result = sides.groups()
    a, b = node.args[1]
    named_sizes = {*zip(left, value(a).shape, strict=True), *zip(right, value(b).shape, strict=True)}
    sizes = dict(named_sizes)
    is_broadcast = len(sizes) < len(named_sizes)
    if is_broadcast or not set(left) ^ set(right) <= set(result) or math.prod(sizes.values()) < _LEAST_EINSUM:
        return None
    batch = [each for each in result if each in left and each in right]
    rows, columns = ([each for each in result if each not in other] for other in (right, left))
    summed = [each for each in left if each not in result]
    if not (rows and columns and summed):
        return None

    def matrices(tensor: fx.Node, names: str, *groups: list[str]) -> fx.Node:
        order = [names.index(each) for group in (batch, *groups) for each in group]
        shape = [*(sizes[each] for each in batch), *(math.prod(sizes[each] for each in group) for group in groups)]
        return graph.call(aten.reshape.default, graph.call(aten.permute.default, tensor, order), shape)

    matmul = graph.call(aten.matmul.default, matrices(a, left, rows, summed), matrices(b, right, summed, columns))
    order = batch + rows + columns
    unfolded = graph.call(aten.reshape.default, matmul, [sizes[each] for each in order])
    return graph.call(aten.permute.default, unfolded, [order.index(each) for each in result])
