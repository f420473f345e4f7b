"""Finds a loop over time in a graph where it has been unrolled.

A call belongs to the latest step whose slice of a sequence it depends on. That may cut the loop elsewhere than its
Python does, which is harmless: whatever one step hands to the next is a state.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import COMPARISONS, is_pointwise
from kopt.synth.graph.ir import Graph, arguments, is_call, is_random, reads_data, storages, value, written_by
from kopt.synth.graph.shapes import leaves_of
from kopt.synth.graph.sizes import expression_of, is_fixed

aten = torch.ops.aten

LEAST_STEPS = 4
FILLS = (
    *(aten.zeros, aten.ones, aten.full, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
)
# Calls whose second argument may be a number, and the overloads that take a tensor in its place.
WITH_TENSOR = {
    **{each.Tensor: each.Tensor for each in (aten.add, aten.sub, aten.mul, aten.div)},
    **{each.Scalar: each.Tensor for each in (aten.rsub, *COMPARISONS)},
    aten.pow.Tensor_Scalar: aten.pow.Tensor_Tensor,
}

_ABSENT = object()

Instances = dict[fx.Node, fx.Node]  # for each call of the body, the one that does the same in some step


@dataclass(frozen=True)
class Slice:
    """One index of a tensor, along one dimension."""

    source: fx.Node
    dim: int
    index: int


@dataclass(frozen=True)
class Loop:
    body: tuple[fx.Node, ...]  # the calls of one step in the middle, which stand for those of all
    slices: Mapping[fx.Node, Slice]  # that the body reads, each with its index in the first step
    carried: Mapping[fx.Node, fx.Node]  # what it reads of the step before, and the call of the body that renews that
    initial: Mapping[fx.Node, Any]  # for each of the latter, what the first step reads: a tensor or a number
    steps: Sequence[Instances]  # the last two lack the calls that nothing needs
    direction: int  # 1 or -1: how the indices of the slices change


def slice_of(node: Any) -> Slice | None:
    if is_call(node, operator.getitem) and is_call(node.args[0], aten.unbind, aten.split.Tensor, aten.chunk):
        cut, index = node.args
        if len(value(cut)) != value(cut.args[0]).shape[arguments(cut)["dim"]]:
            return None
    elif is_call(node, aten.select.int):
        cut, index = node, node.args[2]
    elif is_call(node, aten.slice.Tensor, aten.narrow.default) and value(node).shape[arguments(node)["dim"]] == 1:
        cut, index = node, arguments(node)["start"] or 0
    else:
        return None
    shape, dim = value(cut.args[0]).shape, arguments(cut)["dim"]
    if not isinstance(index, int) or not is_fixed(shape[dim]) or not -shape[dim] <= index < shape[dim]:
        return None
    return Slice(cut.args[0], dim % len(shape), index % int(shape[dim]))


def find_loops(graph: Graph, *, loosely: bool = False) -> Iterator[Loop]:
    """A later one may be stale once an earlier one has been replaced.

    Steps that are found `loosely` may differ in their numbers, and in the tensors that come from outside the loop.
    """
    slices = {node: found for node in graph.nodes if (found := slice_of(node))}
    if len(slices) < LEAST_STEPS:
        return
    written = graph.written_storages()
    slices = {node: each for node, each in slices.items() if not storages(node) & written}
    indices: dict[tuple[fx.Node, int], set[int]] = defaultdict(set)
    for each in slices.values():
        indices[each.source, each.dim].add(each.index)
    sequences = {key: taken for key, taken in indices.items() if len(taken) >= LEAST_STEPS}
    groups = (
        frozenset(key for key, other in sequences.items() if 4 * len(taken & other) >= 3 * len(taken | other))
        for taken in sequences.values()
    )
    for group in dict.fromkeys(groups):
        own = {node: each for node, each in slices.items() if (each.source, each.dim) in group}
        for direction in (1, -1):
            yield from _Unrolled(graph, own, direction, loosely).loops()


class _Unrolled:
    def __init__(self, graph: Graph, slices: Mapping[fx.Node, Slice], direction: int, loosely: bool) -> None:
        self.direction, self.loosely = direction, loosely
        self.slices: dict[fx.Node, Slice] = {}
        self.times: dict[fx.Node, int] = {}
        self.calls: dict[int, list[fx.Node]] = defaultdict(list)
        after: set[fx.Node] = set()  # what follows from many steps at once, as `stack` does
        for node in graph.nodes:
            if is_call(node, *FILLS, aten.empty_like, aten.new_empty):
                continue  # these read only a size
            times = {self.times[each] for each in node.all_input_nodes if each in self.times}
            if node.op == "output" or len(times) > 2 or not after.isdisjoint(node.all_input_nodes):
                after.add(node)
            elif times:
                self.times[node] = max(times)
                self.calls[max(times)].append(node)
            elif node in slices:
                self.times[node], self.slices[node] = direction * slices[node].index, slices[node]

    def loops(self) -> Iterator[Loop]:
        for calls in self._components():
            times = sorted({self.times[each] for each in calls})
            middle = times[len(times) // 2]
            if len(times) >= LEAST_STEPS - 1 and (loop := self._loop([x for x in calls if self.times[x] == middle])):
                yield loop

    def _components(self) -> Iterator[list[fx.Node]]:
        """Loops that do not feed each other. The last step also holds what comes after them, and would join them."""
        unseen = dict.fromkeys(node for time in sorted(self.calls)[:-1] for node in self.calls[time])
        for start in list(unseen):
            found = [start] if unseen.pop(start, True) is None else []
            for node in found:
                found += [each for each in (*node.all_input_nodes, *node.users) if unseen.pop(each, True) is None]
            if found:
                yield sorted(found)

    def _loop(self, body: list[fx.Node]) -> Loop | None:
        middle = self.times[body[0]]
        read = dict.fromkeys(each for node in body for each in node.all_input_nodes if each in self.times)
        earlier = [each for each in read if each not in self.slices and self.times[each] != middle]
        if not earlier or any(is_random(each) or reads_data(each) or written_by(each) for each in body):
            return None
        before, _ = self._match(body, middle - 1, {}, earlier)
        renewers = {instance: node for node, instance in before.items()}
        if not all(each in renewers for each in earlier):
            return None
        carried = {each: renewers[each] for each in earlier}
        steps, first, given = [{node: node for node in body}], middle, {each: each for each in earlier}
        while True:
            found, needed = self._match(body, first - 1, {}, earlier)
            if len(found) < len(body) or any(found[carried[each]] is not given[each] for each in earlier):
                break
            steps.insert(0, found)
            first, given = first - 1, needed
        slices = {each: self.slices[each] for each in read if each in self.slices}
        # What only prepares the last step's update is as dead as that, so the step before it may lack calls too.
        while len(steps[-2:][0]) == len(body) and self._has_slices(slices, first + len(steps) - middle):
            known = {each: steps[-1].get(carried[each], _ABSENT) for each in earlier}
            found, _ = self._match(body, first + len(steps), known, earlier)
            if not any(known[each] in node.all_input_nodes for each in earlier for node in found.values()):
                break
            steps.append(found)
        if len(steps) < LEAST_STEPS:
            return None
        shift = self.direction * (first - middle)
        slices = {node: Slice(each.source, each.dim, each.index + shift) for node, each in slices.items()}
        initial = {carried[each]: given[each] for each in earlier}
        return Loop(tuple(body), slices, carried, initial, steps, self.direction)

    def _has_slices(self, slices: Mapping[fx.Node, Slice], shift: int) -> bool:
        moved = ((each.index + self.direction * shift, value(each.source).shape[each.dim]) for each in slices.values())
        return all(0 <= index < length for index, length in moved)

    def _match(
        self, body: list[fx.Node], time: int, given: Mapping[fx.Node, Any], earlier: Sequence[fx.Node]
    ) -> tuple[Instances, dict[fx.Node, Any]]:
        """The calls of that step which do as the body's do, and what they read for each of its `earlier` tensors."""
        found: Instances = {}
        given = dict(given)
        shift = time - self.times[body[0]]
        candidates = list(self.calls.get(time, ()))

        def agrees(own: Any, other: Any, node: fx.Node, bound: dict[fx.Node, Any]) -> bool:
            if not isinstance(own, fx.Node):
                return not isinstance(other, fx.Node) and expression_of(own) == expression_of(other)
            if own in self.slices:
                mine, theirs = self.slices[own], self.slices.get(other) if isinstance(other, fx.Node) else None
                wanted = Slice(mine.source, mine.dim, mine.index + self.direction * shift)
                return theirs == wanted and value(own).dim() == value(other).dim()
            if own in earlier:
                is_earlier = not isinstance(other, fx.Node) or self.times.get(other, time - 1) < time
                is_alike = is_pointwise(node) or (isinstance(other, fx.Node) and _shape(own) == _shape(other))
                return is_earlier and is_alike and bound.setdefault(own, other) == other
            return other is found.get(own) if own in self.times else other is own or _is_same_fill(own, other)

        for node in body:
            mine = leaves_of((node.args, node.kwargs))
            alike = [(each, each.args) for each in candidates if each.target == node.target]
            alike += [(each, self._with_operands_of(node, each)) for each, _ in alike if self.loosely]
            for candidate, args in alike:
                theirs, bound = leaves_of((args, candidate.kwargs)), dict(given)
                is_alike = len(mine) == len(theirs) and node.kwargs.keys() == candidate.kwargs.keys()
                pairs = zip(mine, theirs, strict=False)
                if is_alike and all(agrees(*pair, node, bound) for pair in pairs) and _shape(node) == _shape(candidate):
                    found[node], given = candidate, bound
                    # It may serve again: where two states start equal, the first step's calls on them were merged.
                    candidates.append(candidates.pop(candidates.index(candidate)))
                    break
        return found, given

    def _with_operands_of(self, node: fx.Node, candidate: fx.Node) -> tuple[Any, ...]:
        """The candidate's arguments, with the node's in place of those that a table could hold."""

        def may_differ(position: int, own: Any, other: Any) -> bool:
            if type(own) in (int, float) and type(other) in (int, float):
                return position == 1 and node.target in WITH_TENSOR
            if not all(isinstance(each, fx.Node) and each not in self.times for each in (own, other)):
                return False
            mine, theirs = value([own, other])
            is_tensor = torch.is_tensor(mine) and torch.is_tensor(theirs)
            return is_tensor and (_shape(own), mine.dtype, mine.device) == (_shape(other), theirs.dtype, theirs.device)

        pairs = enumerate(zip(node.args, candidate.args, strict=False))
        kept = (own if may_differ(position, own, other) else other for position, (own, other) in pairs)
        return (*kept, *candidate.args[len(node.args) :])


def fill_of(node: Any) -> float | None:
    """The number that a call fills a new tensor with."""
    if not is_call(node, *FILLS):
        return None
    named = arguments(node)
    number = named["fill_value"] if "fill_value" in named else float("ones" in node.target.__name__)
    return number if isinstance(number, int | float) else None


def _is_same_fill(own: fx.Node, other: Any) -> bool:
    return fill_of(own) is not None and fill_of(own) == fill_of(other) and _shape(own) == _shape(other)


def _shape(node: fx.Node) -> list[Any]:
    return [tuple(map(expression_of, each.shape)) for each in leaves_of(value(node)) if torch.is_tensor(each)]
