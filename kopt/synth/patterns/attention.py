"""Attention: `scaled_dot_product_attention`, or two matmuls with a softmax and pointwise calls between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, FLOATS, TYPES, is_pointwise
from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Count, Index, count_of
from kopt.synth.elements.reader import RESHAPES, Position, Reader, Unreadable, only_moves, root_of
from kopt.synth.elements.values import TRUE, ZERO, Kind, Substitution, Value, apply, given, integer, loads_in, where
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, only_user, storages, value
from kopt.synth.patterns.masks import split_mask

aten = torch.ops.aten

ANCHORS = (aten.softmax.int, aten._softmax, aten.scaled_dot_product_attention)
SCORES = given("scores", "query", "key")  # a query times a key

_MATMULS = (aten.matmul.default, aten.bmm.default, aten.mm.default, aten.baddbmm.default, aten.einsum.default)
_CHEAP = (aten.where, aten.masked_fill, aten.add, aten.sub, aten.rsub, aten.mul, aten.tril, aten.triu, *CASTS)
_MOST_CHANGES = 24

Element = Callable[[Reader, Index, Index, Index], Value]  # of a matrix in a batch, a row and a column


class _Mismatch(Exception):
    """It is no attention, or none that a kernel could read."""


@dataclass(frozen=True)
class Heads:
    """Where the queries, the keys or the values lie. Strides count elements of the tensor's memory."""

    tensor: fx.Node
    offset: Count
    batch_stride: Count
    head_stride: Count
    stride: Count  # of a position
    feature_stride: Count
    group: int  # so many adjacent query heads share one of these


@dataclass(frozen=True)
class Attention:
    """Its values vary with the variables "batch", "head", "query" and "key"."""

    query: Heads
    key: Heads
    values: Heads
    batch: Count
    heads: Count
    queries: Count
    keys: Count
    depth: Count  # the features of a query
    width: Count  # and those of a value
    scores: Value  # what the softmax would read without the mask, from `SCORES`
    mask: Value  # see `masks`
    empty_rows_are_zero: bool  # where every key is at minus infinity; otherwise they are NaN
    result: fx.Node
    position: Position  # in the result, by "batch", "head", "query" and "feature"
    calls: tuple[fx.Node, ...]  # in order. Only the result is read by others

    @property
    def scale(self) -> float | None:
        """If a positive factor is all that changes the scores."""
        item, factor = self.scores, 1.0
        while item.op is Op.MUL and any(each.is_constant for each in item.args):
            number, item = sorted(item.args, key=lambda each: not each.is_constant)
            factor *= number.detail
        return factor if item is SCORES and factor > 0 else None


@dataclass(frozen=True)
class _Matmul:
    """Its factors as [matrix, row, summed] and [matrix, summed, column]."""

    batch: Sequence[Any]
    sizes: tuple[Count, Count, Count]  # rows, columns and the summed axis
    left: Element
    right: Element
    position: Callable[[Index, Index, Index], Position]

    @property
    def transposed(self) -> _Matmul:
        sizes = (self.sizes[1], self.sizes[0], self.sizes[2])
        return _Matmul(self.batch, sizes, _swap(self.right), _swap(self.left), lambda z, i, j: self.position(z, j, i))


def _swap(element: Element) -> Element:
    return lambda reader, matrix, row, column: element(reader, matrix, column, row)


def attention_at(graph: Graph, anchor: fx.Node) -> Attention | None:
    """`anchor` is one of `ANCHORS`."""
    is_built_in = is_call(anchor, aten.scaled_dot_product_attention)
    for build in [_built_in] if is_built_in else _candidates(graph, anchor):
        try:
            found = build(graph, anchor)
        except (_Mismatch, Unreadable):
            continue
        written = graph.written_storages()
        is_changed = any(storages(each) & written for each in found.calls)
        if not is_changed and graph.can_delay_all(found.calls[:-1], found.result):
            return found
    return None


def mask_reader(graph: Graph, calls: Sequence[fx.Node] = ()) -> Reader:
    """It computes whatever is cheaper to compute than to load: positions, comparisons, and choices between them."""

    def inlines(node: fx.Node) -> bool:
        return node in calls or only_moves(node) or TYPES[value(node).dtype] is not Type.FLOAT or is_call(node, *_CHEAP)

    return Reader(graph, inlines)


def _built_in(graph: Graph, node: fx.Node) -> Attention:
    named, (*batch, queries, width) = arguments(node), value(node).shape
    keys, depth = value(named["key"]).shape[-2:]

    def operand(name: str) -> Element:
        def element(reader: Reader, matrix: Index, row: Index, column: Index) -> Value:
            leading = indices.unflatten(matrix, batch)
            if named["enable_gqa"]:
                leading[-1] = divmod(leading[-1], batch[-1] // value(named[name]).shape[-3])[0]
            return reader.element(named[name], [*leading, row, column])

        return element

    def scores(matrix: Index, query: Index, key: Index) -> Value:
        found = SCORES * (depth**-0.5 if named["scale"] is None else float(named["scale"]))
        if named["is_causal"]:
            found = where(apply(Op.LE, integer(key), integer(query)), found, -math.inf)
        if named["attn_mask"] is None:
            return found
        mask = operand_of_mask(mask_reader(graph), matrix, query, key)
        return where(mask, found, -math.inf) if mask.type is Type.BOOL else found + mask

    def operand_of_mask(reader: Reader, matrix: Index, query: Index, key: Index) -> Value:
        return reader.element(named["attn_mask"], [*indices.unflatten(matrix, batch), query, key])

    if not isinstance(named["scale"], float | int | None) or type(depth) is not int:
        raise _Mismatch
    position = lambda matrix, row, column: [*indices.unflatten(matrix, batch), row, column]  # noqa: E731
    sizes = [count_of(each) for each in (queries, keys, depth, width)]
    operands = [operand(name) for name in ("query", "key", "value")]
    return _assembled(graph, batch, sizes, operands, scores, position, [node])


def _candidates(graph: Graph, softmax: fx.Node) -> list[Callable[[Graph, fx.Node], Attention]]:
    """One for each matmul whose result reaches the softmax and nothing else, and for each way to read it."""
    rank, after = value(softmax).dim(), [softmax]
    if rank < 2 or arguments(softmax)["dim"] % rank != rank - 1:
        return []
    while (second := only_user(after[-1])) and (is_call(second, *RESHAPES, *CASTS) or is_view(second)):
        after.append(second)
    if second is None or not is_call(second, *_MATMULS) or is_call(second, aten.baddbmm):
        return []
    changes: list[fx.Node] = []
    matmuls, pending = [], [softmax.args[0]]
    while pending and len(changes) < _MOST_CHANGES:
        node = pending.pop()
        if node in changes or not torch.is_tensor(value(node)) or value(node).numel() != value(softmax).numel():
            continue
        if is_call(node, *_MATMULS):
            matmuls.append(node)
        elif node.op == "call_function" and (is_pointwise(node) or is_call(node, *RESHAPES) or is_view(node)):
            changes.append(node)
            pending.extend(node.all_input_nodes)
    found: list[Callable[[Graph, fx.Node], Attention]] = []
    for matmul in dict.fromkeys(matmuls):
        reached = [matmul]
        for node in sorted(changes):
            reached += [node] if set(node.all_input_nodes) & set(reached) else []
        if all(user is softmax or user in reached for each in reached for user in each.users):
            calls = [*reached, *after, second]
            found += [
                lambda graph, softmax, calls=calls, turns=turns: _written_out(graph, softmax, calls, turns)  # type: ignore[misc]
                for turns in ((False, False), (True, False), (False, True), (True, True))
            ]
    return found


def _written_out(graph: Graph, softmax: fx.Node, calls: list[fx.Node], turns: Sequence[bool]) -> Attention:
    """`turns` says which of the two matmuls gives the transpose of the usual result."""
    first, second = (
        _matmul(node).transposed if is_turned else _matmul(node)
        for node, is_turned in zip((calls[0], calls[-1]), turns, strict=True)
    )
    (queries, keys, depth), shape = first.sizes, value(softmax).shape
    is_matched = (queries, keys) == second.sizes[::2] and keys == count_of(shape[-1])
    if not is_matched or indices.product(first.batch) != indices.product(second.batch):
        raise _Mismatch

    def scores(matrix: Index, query: Index, key: Index) -> Value:
        after = Reader(graph, lambda node: node in calls and node is not softmax)
        weight = second.left(after, matrix, query, key)
        order = indices.memory_order(shape, value(softmax).stride())
        if weight.detail is not softmax or weight.index is None or order is None:
            raise _Mismatch
        there = indices.index_at(weight.index, shape, order)
        reader, position = mask_reader(graph, calls[1:]), first.position(matrix, query, key)
        own, product = reader.element(calls[0], position), SCORES
        if is_call(calls[0], aten.baddbmm):
            named = arguments(calls[0])
            product = SCORES * float(named["alpha"])
            product += reader.element(calls[0].args[0], position) * float(named["beta"]) if named["beta"] else ZERO
        found = Substitution(rule=lambda item: product if item is own else None)(reader.element(softmax.args[0], there))
        if there[-1] != key or any(each.detail in calls for each in loads_in([found])):
            raise _Mismatch
        return found

    batch = max(first.batch, second.batch, shape[:-2], key=len)
    batch = batch if indices.product(batch) == indices.product(first.batch) else first.batch
    operands = [first.left, _swap(first.right), second.right]
    return _assembled(graph, batch, [queries, keys, depth, second.sizes[1]], operands, scores, second.position, calls)


def _matmul(node: fx.Node) -> _Matmul:
    shape = value(node).shape
    if is_call(node, aten.einsum):
        tensors, (left, right, made) = node.args[1], _labels(node)
    else:
        tensors = node.args[1:3] if is_call(node, aten.baddbmm) else node.args
        made = "0123456789"[: len(shape) - 2] + "mn"
        left, right = (made[:-2] + last for last in ("mk", "kn"))
        if min(value(each).dim() for each in tensors) < 2:
            raise _Mismatch
    shared = [each for each in made if each in left and each in right]
    m, n = ([each for each in made if each not in other] for other in (right, left))
    k = [each for each in left if each not in made]
    if not len(m) == len(n) == len(k) == 1 or set(right) != {*shared, *k, *n}:
        raise _Mismatch
    batch = [shape[made.index(each)] for each in shared]
    summed = [value(each).shape[own.index(k[0]) - len(own)] for each, own in zip(tensors, (left, right), strict=True)]
    if summed[0] != summed[1]:
        raise _Mismatch

    def position(labels: str, last: Sequence[str]) -> Callable[[Index, Index, Index], Position]:
        def at(matrix: Index, row: Index, column: Index) -> Position:
            named = dict(zip([*shared, *last], [*indices.unflatten(matrix, batch), row, column], strict=True))
            return [named[each] for each in labels]

        return at

    def element(tensor: fx.Node, at: Callable[[Index, Index, Index], Position]) -> Element:
        return lambda reader, *index: reader.element(tensor, at(*index))  # type: ignore[misc]

    sizes = (count_of(shape[made.index(m[0])]), count_of(shape[made.index(n[0])]), count_of(summed[0]))
    factors = element(tensors[0], position(left, m + k)), element(tensors[1], position(right, k + n))
    return _Matmul(batch, sizes, *factors, position(made, m + n))


def _labels(einsum: fx.Node) -> list[str]:
    equation, tensors = einsum.args[:2]
    inputs, arrow, made = equation.replace(" ", "").replace("...", "*").partition("->")
    if len(tensors) != 2 or not arrow:
        raise _Mismatch
    labels = [
        each.replace("*", "0123456789"[: value(node).dim() - len(each) + 1])
        for each, node in zip([*inputs.split(","), made], [*tensors, einsum], strict=True)
    ]
    if any(len(set(each)) != len(each) for each in labels):
        raise _Mismatch
    return labels


def _assembled(
    graph: Graph,
    leading: Sequence[Any],
    sizes: Sequence[Count],
    operands: Sequence[Element],
    scores: Callable[[Index, Index, Index], Value],
    position: Callable[[Index, Index, Index], Position],
    calls: Sequence[fx.Node],
) -> Attention:
    queries, keys, depth, width = sizes
    extents = [(queries, depth), (keys, depth), (keys, width)]
    count = indices.product(leading)
    # With one dimension for both, as `bmm` has, the strides may still tell the heads from the batch.
    whole = operands[0](Reader(graph), Index.counting("batch", count), Index(), Index()).index
    seen = [digit.unit for digit, _ in whole.steps] if whole else []
    usual = [indices.product(leading[1:])] if len(leading) > 1 else [each for each in seen if each != 1]
    for heads in [*usual, *seen, 1]:
        batch = indices.quotient(count, heads)
        if batch is None:
            continue
        head = Index.counting("head", heads)
        matrix = Index.counting("batch", batch) * heads + head
        found = [_heads(graph, *each, batch, heads, calls[-1]) for each in zip(operands, extents, strict=True)]
        query, key, values = found
        if query and key and values:
            row = Index.counting("query", queries)
            plain, mask = split_mask(scores(matrix, row, Index.counting("key", keys)), _is_given_mask)
            is_built_in = is_call(calls[-1], aten.scaled_dot_product_attention)
            there = position(matrix, row, Index.counting("feature", width))
            return Attention(
                query, key, values, batch, heads, queries, keys, depth, width, plain, mask, is_built_in, calls[-1],
                there, tuple(calls),
            )  # fmt: skip
    raise _Mismatch


def _is_given_mask(item: Value) -> bool:
    """A bias mostly differs between heads, and a mask mostly does not. A wrong guess only costs time."""
    return "head" not in item.variables


def _heads(
    graph: Graph, operand: Element, extents: Sequence[Count], batches: Count, heads: Count, until: fx.Node
) -> Heads | None:
    """Read through the copies that repeat or rearrange it, if strides can say where that leads."""
    batch, head = Index.counting("batch", batches), Index.counting("head", heads)
    row, feature = Index.counting("position", extents[0]), Index.counting("feature", extents[1])
    for reader in (Reader(graph, until=until), Reader(graph, lambda _: False)):
        element = operand(reader, batch * heads + head, row, feature)
        if element.op is not Kind.LOAD or element.args != (TRUE,) or element.index is None:
            continue
        offset, tensor = element.index, root_of(element.detail)
        units = [digit.unit for digit, _ in offset.steps if digit.counter.source == "head"]
        group = units[0] if units else heads
        variables = [batch, divmod(head, group)[0], row, feature]
        strides = [offset.step(each) for each in variables]
        is_strided = indices.address(variables, strides) + offset.start == offset
        if is_strided and value(tensor).dtype in FLOATS and value(tensor).numel() != 0:
            return Heads(tensor, offset.start, strides[0], strides[1], strides[2], strides[3], group)
    return None
