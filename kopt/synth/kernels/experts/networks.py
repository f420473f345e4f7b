"""Finds the small networks that may be experts: one or two projections, an activation, and a projection back."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS, pointwise_of
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, only_user, storages, value
from kopt.synth.graph.sizes import expression_of, is_fixed
from kopt.synth.kernels.matmul.matching import TARGETS, parts_of

aten = torch.ops.aten

_GROUPED = aten._grouped_mm.default
_CUTS = (
    *(operator.getitem, aten.chunk, aten.split, aten.split_with_sizes, aten.tensor_split, aten.slice, aten.narrow),
    *(aten.reshape, aten.view, aten.unflatten, aten.unbind, aten.select),
)
_MOST_CALLS = 24


@dataclass(frozen=True)
class Projection:
    """`x @ weight + bias`. A grouped one has a weight for each run of rows, and a bias that `bias_index` picks."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node
    summed: int  # the weight's dimension
    bias: fx.Node | None = None
    ends: fx.Node | None = None  # of the runs
    bias_index: fx.Node | None = None
    blanked: fx.Node | None = None  # a mask of the rows that are then overwritten

    @property
    def depth(self) -> int:
        return value(self.weight).shape[self.summed]

    @property
    def width(self) -> int:
        return value(self.weight).shape[-3 - self.summed]


@dataclass(frozen=True)
class Branch:
    """Some of a projection's columns, as the activation reads them."""

    node: fx.Node
    projection: Projection
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Network:
    branches: tuple[Branch, ...]  # none, if it is a single projection
    activation: tuple[fx.Node, ...]
    last: Projection

    @property
    def projections(self) -> list[Projection]:
        return [*(each.projection for each in self.branches), self.last]

    @property
    def x(self) -> fx.Node:
        return self.projections[0].x

    @property
    def result(self) -> fx.Node:
        return self.last.result

    @property
    def widths(self) -> tuple[int, int]:
        return value(self.x).shape[-1], value(self.result).shape[-1]

    @property
    def weights(self) -> list[fx.Node]:
        return [node for each in self.projections for node in (each.weight, each.bias) if node is not None]

    @property
    def is_grouped(self) -> bool:
        return self.last.ends is not None

    @property
    def indices(self) -> list[fx.Node]:
        """The other tensors that tell a grouped network what to do with each row."""
        found = (node for each in self.projections for node in (each.ends, each.bias_index, each.blanked))
        return [node for node in found if node is not None]

    @property
    def identity(self) -> Hashable:
        """Equal for two calls of one expert."""
        return tuple(self.weights)

    @property
    def architecture(self) -> Hashable:
        """Equal for networks that one kernel can serve."""
        number = {node: at for at, node in enumerate([*(each.node for each in self.branches), *self.activation])}
        calls = filter(None, map(pointwise_of, self.activation))
        layouts = [
            None if node is None else (tuple(value(node).shape), value(node).stride(), value(node).dtype)
            for each in self.projections
            for node in (each.weight, each.bias)
        ]
        return (
            tuple((call.formula, tuple(map(number.get, call.inputs))) for call in calls),
            tuple((each.start, each.step) for each in self.branches),
            tuple(each.summed for each in self.projections),
            tuple(layouts),
        )


def find_networks(graph: Graph) -> dict[fx.Node, Network]:
    """By their results. A projection that is not the first half of a network counts as one by itself."""
    networks = all_networks(graph)
    inner = {branch.projection.result for each in networks.values() for branch in each.branches}
    return {result: each for result, each in networks.items() if result not in inner}


def all_networks(graph: Graph) -> dict[fx.Node, Network]:
    """One that ends with each projection."""
    found = (_projection(graph, node) for node in graph.find(*TARGETS, _GROUPED))
    projections = {each.result: each for each in found if each}
    return {result: _network(each, projections) for result, each in projections.items()}


def _projection(graph: Graph, node: fx.Node) -> Projection | None:
    if node.target is _GROUPED:
        named = arguments(node)
        if named["offs"] is None or named["bias"] is not None or value(named["mat2"]).dim() != 3:
            return None
        found = Projection(node, named["self"], named["mat2"], -2, ends=named["offs"])
    elif (parts := parts_of(node)) and value(parts[1]).dim() == 2:
        found = Projection(node, *parts)
    else:
        return None
    x, weight = value([found.x, found.weight])
    if x.dim() < 2 or x.dtype not in FLOATS or x.dtype != weight.dtype or not all(map(is_fixed, weight.shape)):
        return None
    if found.bias is None and is_call(user := only_user(node), aten.add.Tensor) and user and not user.kwargs:
        found = _with_bias(graph, found, user)
    if found.bias is not None and value(found.bias).shape[bool(found.ends) :] != (found.width,):
        return None
    user = only_user(found.result)
    if found.ends and user and is_call(user, aten.masked_fill.Scalar) and _feeds_projection(user):
        return replace(found, result=user, blanked=user.args[1])
    return found


def _with_bias(graph: Graph, projection: Projection, addition: fx.Node) -> Projection:
    bias, index = addition.args[addition.args[0] is projection.result], None
    if projection.ends and is_call(bias, aten.index.Tensor) and len(bias.args[1]) == 1:
        bias, [index] = bias.args
    if not isinstance(bias, fx.Node) or bool(index) != bool(projection.ends) or not graph.is_weight(bias):
        return projection
    is_vector = value(bias).shape[bool(index) :] == (projection.width,)
    return replace(projection, result=addition, bias=bias, bias_index=index) if is_vector else projection


def _feeds_projection(node: fx.Node) -> bool:
    """Whether only an activation stands between it and another grouped matmul."""
    while node.users and not is_call(node, _GROUPED):
        node = min(node.users)
        if not (is_call(node, _GROUPED, operator.getitem) or pointwise_of(node) or is_view(node)):
            return False
    return is_call(node, _GROUPED)


def _network(last: Projection, projections: dict[fx.Node, Projection]) -> Network:
    alone = Network((), (), last)
    branches: dict[fx.Node, Branch] = {}
    calls: set[fx.Node] = set()
    pending = [last.x]
    while pending:
        node = pending.pop()
        if branch := _branch(node, projections):
            branches[node] = branch
        elif (call := pointwise_of(node)) and len(calls) < _MOST_CALLS and value(node).shape[-1:] == (last.depth,):
            pending += [each for each in call.inputs if each not in calls]
            calls.add(node)
        else:
            return alone
    ordered = tuple(branches[node] for node in sorted(branches))
    inputs = {(each.projection.x, each.projection.ends) for each in ordered}
    is_even = all(value(node).shape[-1] == last.depth for node in branches)
    if not calls or len(ordered) > 2 or len(inputs) != 1 or not is_even or ordered[0].projection.ends is not last.ends:
        return alone
    return Network(ordered, tuple(sorted(calls)), last)


def _branch(node: fx.Node, projections: dict[fx.Node, Projection]) -> Branch | None:
    if node in projections:
        return Branch(node, projections[node])
    source = node
    while source not in projections and is_call(source, *_CUTS):
        source = source.args[0]
    if source not in projections or not torch.is_tensor(value(node)) or storages(node) != storages(source):
        return None
    part, whole = value([node, source])
    start, step = part.storage_offset() - whole.storage_offset(), part.stride(-1)
    rows = [[expression_of(size) for size in (*each.shape[:-1], *each.stride()[:-1])] for each in (part, whole)]
    if rows[0] != rows[1] or whole.stride(-1) != 1 or not all(map(is_fixed, (start, step, part.shape[-1]))):
        return None
    is_inside = start + step * (part.shape[-1] - 1) < whole.shape[-1]
    return Branch(node, projections[source], int(start), int(step)) if is_inside else None
