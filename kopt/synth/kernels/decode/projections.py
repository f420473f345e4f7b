"""Linear layers with a few rows: which of them share a kernel, and what follows them into it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS, HALVES, is_pointwise
from kopt.synth.codegen.opcodes import Op
from kopt.synth.elements import indices, values
from kopt.synth.elements.indices import Index
from kopt.synth.elements.reader import RESHAPES, Reader, Unreadable, is_widening
from kopt.synth.elements.values import ZERO, Substitution, Value, apply, given, integer, loads_in, within
from kopt.synth.graph.ir import Graph, is_call, is_view, storages, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import Size, depends_on_data, largest
from kopt.synth.patterns.linears import Linear, linear_of, sharing_input

SUMS = (given("y", "row", "column"), given("z", "row", "column"))

_MOST_ROWS = 16
_MOST_FP32_ROWS = 4  # with more, the fp32 matmul recipe does better
_MOST_CALLS = 32
_MOST_PARTS = 8


@dataclass(frozen=True)
class Columns:
    """Some of a layer's outputs."""

    linear: Linear
    count: int
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Projection:
    """One kernel's work. Its result has the columns of all parts, or is what the `calls` make of one or two."""

    parts: tuple[Columns, ...]
    result: Value  # of `SUMS`, at each "row" and "column"
    second: Columns | None = None
    calls: tuple[fx.Node, ...] = ()

    @property
    def input(self) -> fx.Node:
        return self.parts[0].linear.input

    @property
    def width(self) -> int:
        return sum(each.count for each in self.parts)


def rows_of(node: fx.Node) -> Size:
    return value(node).numel() // value(node).shape[-1]


def is_decoding(graph: Graph, linear: Linear) -> bool:
    x, weight = value([linear.input, linear.weight])
    if x.dtype not in FLOATS or x.dtype != weight.dtype or sizes_in([*weight.shape, *weight.stride()]):
        return False
    if weight.numel() == 0 or not has_few_rows(linear.input):
        return False
    return value(linear.node).is_contiguous() and not graph.is_weight(linear.node)


def has_few_rows(node: fx.Node) -> bool:
    most = _MOST_FP32_ROWS if value(node).dtype == torch.float32 else _MOST_ROWS
    return not any(map(depends_on_data, value(node).shape)) and largest(rows_of(node)) <= most


def after_many_tokens(graph: Graph) -> set[fx.Node]:
    """The calls that follow 16-bit layers of many rows, as a pooler does. Inlining would pull those layers apart."""
    found: set[fx.Node] = set()
    for node in graph.fx.nodes:
        linear = linear_of(node)
        is_wide = linear and value(node).dtype in HALVES and largest(rows_of(linear.input)) > _MOST_ROWS
        is_later = not isinstance(node.target, Launch) and not found.isdisjoint(node.all_input_nodes)
        if is_later or (is_wide and not graph.is_weight(node)):
            found.add(node)
    return found


def projection_at(graph: Graph, linear: Linear) -> Projection:
    siblings = [each for each in sharing_input(linear) if each.node > linear.node and is_decoding(graph, each)]
    if finished := _finished_with_any(graph, linear, siblings):
        return finished
    parts = [linear]
    for each in siblings[: _MOST_PARTS - 1] if _may_join(graph, linear, linear) else ():
        others = [other for other in siblings if other is not each]
        if _may_join(graph, each, linear) and not _finished_with_any(graph, each, others):
            parts.append(each)
    counts = [value(each.node).shape[-1] for each in parts]
    row, column = Index.counting("row", rows_of(linear.node)), Index.counting("column", sum(counts))
    result, start = SUMS[0], 0
    for each, count in zip(parts, counts, strict=True):
        inside = apply(Op.GE, integer(column), start) & apply(Op.LT, integer(column), start + count)
        result += _bias(graph, each, row, within(column - start, count), inside)
        start += count
    return Projection(tuple(map(Columns, parts, counts)), result)


def _may_join(graph: Graph, linear: Linear, first: Linear) -> bool:
    """Whether it can run where the first does, and leave its result in a part of a wider tensor."""
    constants = all(graph.is_weight(each) for each in (linear.weight, linear.bias) if each)
    is_alike = row_stride(linear) == row_stride(first) and graph.can_delay(first.node, linear.node)
    returned = {key for each in graph.output.all_input_nodes for key in storages(each)}
    return constants and is_alike and not storages(linear.node) & (returned | graph.written_storages())


def row_stride(linear: Linear) -> int:
    """Between the weights of two outputs, once those of each lie side by side."""
    between, along = value(linear.weight).stride()[:: -1 if linear.is_transposed else 1]
    return between if along == 1 else value(linear.input).shape[-1]


def _bias(graph: Graph, linear: Linear, row: Index, column: Index, condition: Value = values.TRUE) -> Value:
    if linear.bias is None:
        return ZERO
    position = [*indices.unflatten(row, value(linear.node).shape[:-1]), column]
    return values.where(condition, Reader(graph).element(linear.bias, position, condition), 0.0)


def _finished_with_any(graph: Graph, linear: Linear, siblings: Sequence[Linear]) -> Projection | None:
    groups = [*([linear, each] for each in siblings if row_stride(each) == row_stride(linear)), [linear]]
    return next(filter(None, (_finished(graph, each) for each in groups)), None)


def _finished(graph: Graph, linears: Sequence[Linear]) -> Projection | None:
    """With the most pointwise calls after which only one tensor is left of these layers' results."""
    held = [each.node for each in linears]
    pending = {user for each in held for user in each.users}
    ends = []
    while pending and len(held) < _MOST_CALLS:
        node = min(pending)
        is_move = is_call(node, *RESHAPES, operator.getitem) or (node.op == "call_function" and is_view(node))
        if (not is_move and not is_pointwise(node)) or storages(node) & graph.written_storages():
            break
        held.append(node)
        pending.remove(node)
        starts_norm = is_widening(node) and len(node.users) > 1
        is_end = not (pending or is_move or starts_norm)
        if is_end and value(node).dtype in FLOATS and graph.can_delay_all(held[:-1], node):
            ends.append(len(held))
        pending.update(node.users)
    found = (_as_projection(graph, linears, held[len(linears) : end]) for end in reversed(ends))
    return next(filter(None, found), None)


def _as_projection(graph: Graph, linears: Sequence[Linear], calls: Sequence[fx.Node]) -> Projection | None:
    tensor, by_node = value(calls[-1]), {each.node: each for each in linears}
    if not tensor.is_contiguous() or not tensor.dim() or rows_of(calls[-1]) != rows_of(linears[0].node):
        return None
    row, column = Index.counting("row", rows_of(calls[-1])), Index.counting("column", tensor.shape[-1])
    try:
        result = Reader(graph, lambda node: node in calls).at(calls[-1], row * tensor.shape[-1] + column)
    except Unreadable:
        return None
    if any(each.detail in calls for each in loads_in([result])):
        return None
    parts: list[Columns] = []
    sums: dict[Value, Value] = {}
    for load in (each for each in loads_in([result]) if each.detail in by_node):
        linear, index = by_node[load.detail], load.index
        assert index is not None
        own = column * (index.step(column) or 1) + index.start
        is_plain = index == row * value(linear.node).shape[-1] + own and load.args == (values.TRUE,)
        if not is_plain or len(parts) == len(SUMS) or not own.is_below(value(linear.node).shape[-1]):
            return None
        sums[load] = SUMS[len(parts)] + _bias(graph, linear, row, own)
        parts.append(Columns(linear, tensor.shape[-1], index.start, index.step(column) or 1))
    if {each.linear.node for each in parts} != by_node.keys() or len({each.step for each in parts}) > 1:
        return None
    return Projection((parts[0],), Substitution(rule=sums.get)(result), (*parts, None)[1], tuple(calls))
