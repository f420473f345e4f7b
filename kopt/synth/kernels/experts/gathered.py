"""`bmm(weights[ids], x)` copies a matrix for every token. A grouped matmul reads each one where it lies."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, storages, value
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import depends_on_data, is_fixed
from kopt.synth.kernels.experts.launches import Sorted, multiply, sort_pairs
from kopt.synth.kernels.experts.networks import Branch, Projection
from kopt.synth.patterns.contractions import equation_of

aten = torch.ops.aten

_LEAST_ELEMENTS = 256  # of a matrix; smaller ones are cheaper to copy than their tokens are to sort
_MOST_EXPERTS = 1024


@dataclass(frozen=True)
class _Gathered:
    """Letters name the dimensions, as in `einsum`. Those of one element have none."""

    projection: Projection
    ids: fx.Node
    id_labels: str
    x_labels: str  # some of those, and the summed one
    result_labels: str  # all of those, and the matrices' other one


def multiply_in_place_of_gathering(graph: Graph, context: Context) -> None:
    sorts: dict[tuple[fx.Node, int], Sorted] = {}
    for node in graph.find(aten.bmm.default, aten.matmul.default, aten.einsum.default):
        if found := _match(graph, node, 0) or _match(graph, node, 1):
            key = found.ids, value(found.projection.weight).shape[0]
            with graph.before(node):
                sorts[key] = sorts.get(key) or _sort(graph, *key)
                graph.replace(node, _multiplied(graph, found, sorts[key], context))


def _match(graph: Graph, node: fx.Node, side: int) -> _Gathered | None:
    inputs, output, factors = equation_of(node)
    if len(factors) != 2 or len(inputs[side]) < 3:
        return None
    matrices, x, labels = factors[side], factors[1 - side], inputs[side]
    if is_call(matrices, aten.mT) or (is_call(matrices, aten.transpose.int) and _swaps_last_two(matrices)):
        matrices, labels = matrices.args[0], labels[:-2] + labels[:-3:-1]
    if is_call(matrices, aten.index.Tensor) and len(matrices.args[1]) == 1:
        weight, [ids] = matrices.args
    elif is_call(matrices, aten.index_select.default) and matrices.args[1] == 0:
        weight, _, ids = matrices.args
    else:
        return None
    stack, written = value(weight), graph.written_storages()
    is_stack = stack.dim() == 3 and not sizes_in(stack) and stack.dtype in FLOATS and stack.dtype == value(x).dtype
    if (
        not is_stack
        or stack.shape[0] > _MOST_EXPERTS
        or math.prod(stack.shape[1:]) < _LEAST_ELEMENTS
        or 1 in stack.shape
    ):
        return None
    if value(ids).dtype not in (torch.int64, torch.int32) or value(ids).device != stack.device or graph.is_weight(ids):
        return None
    if any(map(depends_on_data, sizes_in(value(factors)))) or any(storages(each) & written for each in (weight, ids)):
        return None
    own = _Gathered(
        Projection(node, x, weight, -1 if labels[-2] in output else -2),
        ids,
        _named(labels[:-2], ids),
        _named(inputs[1 - side], x),
        _named(output, node),
    )
    summed, kept = labels[own.projection.summed], labels[-3 - own.projection.summed]
    is_plain = all(len(set(each)) == len(each) for each in (labels, own.x_labels))
    fits = set(own.x_labels) - set(own.id_labels) == {summed} and set(own.result_labels) == {*own.id_labels, kept}
    return own if is_plain and fits and not storages(matrices) & written else None


def _swaps_last_two(transpose: fx.Node) -> bool:
    rank = value(transpose).dim()
    return sorted(each % rank for each in transpose.args[1:]) == [rank - 2, rank - 1]


def _named(labels: str, node: fx.Node) -> str:
    return "".join(label for label, size in zip(labels, value(node).shape, strict=True) if size != 1)


def _sort(graph: Graph, ids: fx.Node, count: int) -> Sorted:
    ids = graph.call(aten.reshape.default, ids, [value(ids).numel()])
    wrapped = graph.call(aten.add.Tensor, ids, count)
    ids = graph.call(aten.where.self, graph.call(aten.lt.Scalar, ids, 0), wrapped, ids)
    return sort_pairs(graph, ids, count, 0, count - 1)


def _multiplied(graph: Graph, found: _Gathered, pairs: Sorted, context: Context) -> fx.Node:
    projection, call, labels = found.projection, graph.call, found.id_labels
    sizes = [each for each in value(found.ids).shape if each != 1]
    has_slots = bool(labels) and labels[-1] not in found.x_labels and is_fixed(sizes[-1])
    tokens = sizes[: len(sizes) - has_slots]

    x = call(aten.reshape.default, projection.x, [each for each in value(projection.x).shape if each != 1])
    x = call(aten.permute.default, x, sorted(range(value(x).dim()), key=lambda at: _rank(found.x_labels[at], labels)))
    own = [size if label in found.x_labels else 1 for label, size in zip(labels, tokens, strict=False)]
    x = call(aten.expand.default, call(aten.reshape.default, x, [*own, projection.depth]), [*tokens, projection.depth])
    x = call(aten.reshape.default, x, [math.prod(tokens), projection.depth])

    branches = [[Branch(projection.result, projection)]]
    result = multiply(graph, x, pairs, branches, context, slots=sizes[-1] if has_slots else 1, scatters=True)
    result = call(aten.reshape.default, result, [*sizes, projection.width])
    result = call(aten.permute.default, result, [_rank(each, labels) for each in found.result_labels])
    return call(aten.contiguous.default, call(aten.reshape.default, result, list(value(projection.result).shape)))


def _rank(label: str, id_labels: str) -> int:
    """The features come last."""
    return id_labels.index(label) if label in id_labels else len(id_labels)
