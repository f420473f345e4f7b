"""Recognises attention in a graph: a matmul, pointwise changes to its scores, a softmax and a second matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import strides_over
from kopt.synth.codegen.formulas import constant_of, is_pointwise
from kopt.synth.codegen.opcodes import X, Y, where
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.kernels.reduction import expressions, lowering
from kopt.synth.kernels.reduction.expressions import Buffer, Unsupported
from kopt.synth.kernels.reduction.fields import Field, address_of, combine

aten = torch.ops.aten

SCORES = Buffer("scores")
_MATMULS = (aten.matmul.default, aten.bmm.default, aten.mm.default, aten.baddbmm.default, aten.einsum.default)
_RESTATEMENTS = (aten.reshape, aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone)
_MOST_CHANGES = 16


@dataclass(frozen=True)
class Matrices:
    """A tensor read as [*batch, position, feature]."""

    node: fx.Node
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, node: fx.Node, order: Sequence[int], batch: Sequence[int]) -> Matrices:
        tensor = value(node)
        own = strides_over(node, tensor.shape)
        padding = (0,) * (len(batch) + 2 - tensor.dim())
        sizes = tuple(tensor.shape[at] for at in order[-2:])
        return cls(node, (*batch, *sizes), padding + tuple(own[at] for at in order))


@dataclass
class Attention:
    query: Matrices
    key: Matrices
    values: Matrices
    result: fx.Node
    order: list[int]  # the result's dimensions, as [*batch, position, feature]
    calls: list[fx.Node]  # that it stands for
    operands: dict[fx.Node, Buffer] = field(default_factory=dict)
    scores: Field = field(init=False)  # what the softmax reads, as a function of SCORES and the operands
    hidden: tuple[fx.Node, Any] | None = None  # a mask, and its value wherever a key is surely left out
    is_causal: bool = False

    def __post_init__(self) -> None:
        shape = (*self.query.shape[:-1], self.key.shape[-2])
        self.scores = Field.stored(SCORES, shape, [math.prod(shape[at + 1 :]) for at in range(len(shape))])

    def read(self, node: fx.Node) -> Field:
        tensor = value(node)
        if tensor.device != value(self.result).device or tensor.dtype == torch.float64:
            raise Unsupported("an operand that the kernel cannot read")
        buffer = self.operands.setdefault(node, Buffer(f"operand_{len(self.operands)}", tensor.dtype))
        return Field.stored(buffer, tensor.shape, tensor.stride())


def written_out(graph: Graph, softmax: fx.Node) -> Attention | None:
    rank = value(softmax).dim()
    if rank < 2 or arguments(softmax)["dim"] % rank != rank - 1:
        return None
    weights, after = softmax, [softmax]
    while (second := only_user(weights)) and is_call(second, *_RESTATEMENTS) and second.args[0] is weights:
        weights = second
        after.append(second)
    if second is None or not is_call(second, *_MATMULS) or is_call(second, aten.baddbmm):
        return None
    for first, changes in _sources_of(softmax):
        used = [first, *changes, *after]
        written = graph.written_storages()
        if all(graph.can_delay(each, second) and not storages(each) & written for each in used):
            try:
                return _joined(first, changes, softmax, weights, second)
            except Unsupported:
                continue
    return None


def built_in(node: fx.Node) -> Attention:
    named = arguments(node)
    batch, rank = list(value(node).shape[:-2]), value(node).dim()
    operands = [Matrices.of(named[name], range(value(named[name]).dim()), batch) for name in ("query", "key", "value")]
    if named["enable_gqa"] and (heads := value(named["key"]).shape[-3]) != batch[-1]:
        if value(named["value"]).shape[-3] != heads:
            raise Unsupported("keys and values are grouped differently")
        operands[1:] = [_grouped(each, heads) for each in operands[1:]]
    found = Attention(
        operands[0], operands[1], operands[2], node, list(range(rank)), [node], is_causal=named["is_causal"]
    )
    scale = operands[0].shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    found.scores = combine(X * scale, found.scores)
    if (mask := named["attn_mask"]) is not None:
        is_boolean = value(mask).dtype == torch.bool
        formula = where(Y, X, -math.inf) if is_boolean else X + Y
        found.scores = combine(formula, found.scores, found.read(mask))
        found.hidden = (mask, False if is_boolean else -math.inf)
    return found


def _grouped(shared: Matrices, heads: int) -> Matrices:
    """Each of its heads serves several adjacent query heads."""
    shape = (*shared.shape[:-3], heads, shared.shape[-3] // heads, *shared.shape[-2:])
    return Matrices(shared.node, shape, (*shared.strides[:-2], 0, *shared.strides[-2:]))


def _sources_of(softmax: fx.Node) -> list[tuple[fx.Node, list[fx.Node]]]:
    """The matmuls whose results reach the softmax and nothing else, each with the calls on the way."""
    changes: list[fx.Node] = []
    matmuls, pending = [], [softmax.args[0]]
    while pending and len(changes) < _MOST_CHANGES:
        node = pending.pop()
        if node in changes or value(node).numel() != value(softmax).numel():
            continue
        if is_call(node, *_MATMULS):
            matmuls.append(node)
        elif is_pointwise(node) or is_call(node, *_RESTATEMENTS):
            changes.append(node)
            pending.extend(node.all_input_nodes)
    found = []
    for matmul in matmuls:
        reached = [matmul]
        for node in sorted(changes):
            reached += [node] if set(node.all_input_nodes) & set(reached) else []
        if all(user is softmax or user in reached for each in reached for user in each.users):
            found.append((matmul, reached[1:]))
    return found


def _factors(matmul: fx.Node) -> tuple[Matrices, Matrices, list[int]]:
    """A matmul as [*batch, m, k] and [*batch, k, n], with its result's dimensions in the order [*batch, m, n]."""
    shape = value(matmul).shape
    if not is_call(matmul, aten.einsum):
        left, right = matmul.args[1:3] if is_call(matmul, aten.baddbmm) else matmul.args
        if min(value(left).dim(), value(right).dim()) < 2:
            raise Unsupported("a matmul with a vector")
        first, second = (Matrices.of(each, range(value(each).dim()), shape[:-2]) for each in (left, right))
        return first, second, list(range(len(shape)))
    equation, tensors = matmul.args[:2]
    given, _, made = equation.replace(" ", "").replace("...", "*").partition("->")
    labels = [
        each.replace("*", "0123456789"[: value(node).dim() - len(each) + 1])
        for each, node in zip(given.split(","), tensors, strict=True)
    ]
    made = made.replace("*", "0123456789"[: len(shape) - len(made) + 1])
    if len(labels) != 2 or any(len(set(each)) != len(each) for each in labels):
        raise Unsupported("not a matmul of two matrices")
    left, right = labels
    batch = [each for each in made if each in left and each in right]
    m, n = ([each for each in made if each not in other] for other in (right, left))
    k = [each for each in left if each not in made]
    if not len(m) == len(n) == len(k) == 1 or set(right) != {*batch, *k, *n}:
        raise Unsupported("not a matmul of two matrices")
    sizes = [shape[made.index(each)] for each in batch]
    first = Matrices.of(tensors[0], [left.index(each) for each in batch + m + k], sizes)
    second = Matrices.of(tensors[1], [right.index(each) for each in batch + k + n], sizes)
    return first, second, [made.index(each) for each in batch + m + n]


def _transposed(each: Matrices) -> Matrices:
    return Matrices(each.node, (*each.shape[:-2], *each.shape[:-3:-1]), (*each.strides[:-2], *each.strides[:-3:-1]))


def _joined(first: fx.Node, changes: list[fx.Node], softmax: fx.Node, weights: fx.Node, second: fx.Node) -> Attention:
    query, key, scores_order = _factors(first)
    read, values, order = _factors(second)
    if scores_order[-1] < scores_order[-2]:
        query, key = _transposed(key), _transposed(query)
        scores_order[-2:] = scores_order[:-3:-1]
    if values.node is weights:
        read, values = _transposed(values), _transposed(read)
        order[-2:] = order[:-3:-1]
    sizes = (query.shape[-2], key.shape[-1])
    is_in_order = scores_order == sorted(scores_order) and read.strides == strides_over(weights, read.shape)
    is_whole = read.shape[-2:] == sizes == value(softmax).shape[-2:] and math.prod(read.shape) == value(first).numel()
    is_matched = query.shape[-1] == key.shape[-2] and values.shape[-2] == sizes[1]
    if read.node is not weights or values.node is weights or not (is_in_order and is_whole and is_matched):
        raise Unsupported("the two matmuls do not line up")
    found = Attention(query, _transposed(key), values, second, order, [first, *changes, softmax, second])
    fields = {first: found.scores}
    if is_call(first, aten.baddbmm):
        named = arguments(first)
        fields[first] = combine(X * named["alpha"], found.scores)
        if named["beta"]:
            fields[first] = combine(X + Y * named["beta"], fields[first], found.read(first.args[0]))
    for node in changes:
        changed = lowering.lower(node, lambda each: fields.get(each) or found.read(each))
        assert isinstance(changed, Field)
        fields[node] = changed
    found.scores = fields[softmax.args[0]]
    found.hidden = _hidden_by(softmax.args[0], fields)
    _check_positions(found.scores)
    return found


def _hidden_by(last: fx.Node, changed: dict[fx.Node, Field]) -> tuple[fx.Node, Any] | None:
    if is_call(last, aten.masked_fill) and constant_of(last.args[2]) == -math.inf:
        return last.args[1], True
    if is_call(last, aten.where) and -math.inf in map(constant_of, last.args[1:]):
        return last.args[0], constant_of(last.args[1]) == -math.inf
    is_added = is_call(last, aten.add, aten.baddbmm) and arguments(last).get("beta", arguments(last)["alpha"]) == 1
    masks = [each for each in last.args[: 2 if is_call(last, aten.add) else 1] if isinstance(each, fx.Node)]
    masks = [each for each in masks if each not in changed]
    return (masks[0], -math.inf) if is_added and masks else None


def _check_positions(scores: Field) -> None:
    """Every score stays in its place, and the query and key positions are one axis each."""
    dense = address_of([scores.axes], [1])
    loads = [expr for expr in expressions.walk([scores.expr]) if expr.detail is SCORES]
    if any(expr.address != dense for expr in loads) or any(len(dim) > 1 for dim in scores.dims[-2:]):
        raise Unsupported("the scores are rearranged")
