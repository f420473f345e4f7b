"""Cuts a graph where the least data crosses, as between the halves of a layer, and finds the pieces that are alike."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, is_call, is_view, storages, value
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import depends_on_data
from kopt.synth.inductor.repeats import Run, bytes_of, form_of, kind_of
from kopt.synth.overhead import is_library_call

aten = torch.ops.aten

_MOST_CALLS = 56  # of a run that stays whole although it is no narrower inside than at its ends
_FEW_CALLS = 12  # a run of so few is never cut
_AS_NARROW = 1.2  # times the narrowest place
_NARROW = 1.5  # times the data that crosses a run's ends
_MOST_KINDS = 8
_LAYER_ANCHORS = 3  # the fewest large calls in a layer
_FEWEST_STEPS = 3  # of a loop
_MOST_OF_A_STEP = 0.8  # of its calls


@dataclass(frozen=True)
class Piece(Run):
    """Its calls include the views and the constants that it reads, of which other pieces may have copies."""

    weights: list[fx.Node]  # which no call changes. They are not among the inputs.
    number: int  # pieces run in this order


def cut(graph: Graph) -> list[list[Piece]]:
    """A list for each kind of piece. A small graph is one piece."""
    cutter = _Cutter(graph)
    runs = cutter.without_odd_ends([part for run in cutter.runs() for part in cutter.without_prelude(run)])
    runs = cutter.with_whole_loops(runs)
    pieces = cutter.pieces(runs)
    costs: dict[Hashable, int] = defaultdict(int)
    for run, piece in zip(runs, pieces, strict=True):
        costs[cutter.form(piece)] += sum(bytes_of(each) for node in run for each in (node, *node.all_input_nodes))
    # Each kind is compiled by itself, so the lesser ones join their neighbours.
    kept = sorted(costs, key=costs.__getitem__, reverse=True)[:_MOST_KINDS]
    joined: list[list[fx.Node]] = []
    for is_kept, pairs in itertools.groupby(zip(runs, pieces, strict=True), lambda pair: cutter.form(pair[1]) in kept):
        neighbours = [run for run, _ in pairs]
        joined += neighbours if is_kept else [list(itertools.chain(*neighbours))]
    alike: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in cutter.pieces(joined):
        alike[cutter.form(piece)].append(piece)
    return list(alike.values())


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.written = graph, graph.written_storages()
        self.constants: set[fx.Node] = set()
        self.copied: set[fx.Node] = set()  # each piece that reads one of these computes it for itself
        self.returned = set(graph.output.all_input_nodes)
        for node in graph.nodes[:-1]:
            if self.constants.issuperset(node.all_input_nodes) and not graph.varies_by_itself(node, self.written):
                self.constants.add(node)
            if node.op != "placeholder" and node not in self.returned and self._is_cheap(node):
                self.copied.add(node)
        self.calls = [node for node in graph.nodes if node.op == "call_function" and node not in self.copied]
        self.reads = {node: list(self._sources(node)) for node in self.calls}
        self.kinds = {node: kind_of(node) for node in graph.nodes if node.op == "call_function"}
        self.anchors = [place for place, node in enumerate(self.calls) if is_anchor(node)]

    def _is_cheap(self, node: fx.Node) -> bool:
        if is_call(node, operator.getitem):
            return node.args[0] in self.copied
        return node in self.constants or (is_view(node) and bool(storages(node)))

    def _sources(self, node: fx.Node) -> Iterator[fx.Node]:
        """The calls and the inputs that it reads, through any views."""
        for each in node.all_input_nodes:
            if each in self.constants and (each in self.copied or each.op == "placeholder"):
                continue
            yield from self._sources(each) if each in self.copied else [each]

    def runs(self) -> list[list[fx.Node]]:
        crossing = self._crossing_bytes()
        # Between two large calls only the narrowest place counts; of equals the last, so that a norm is not cut off.
        places = [min(range(b, a, -1), key=crossing.__getitem__) for a, b in itertools.pairwise(self.anchors)]

        def ends(start: int, end: int) -> list[int]:
            inside = [place for place in places if start < place < end]
            least = min(map(crossing.__getitem__, inside), default=math.inf)
            is_narrow = end - start > _FEW_CALLS and least <= _NARROW * max(crossing[start], crossing[end])
            if least == math.inf or not (is_narrow or end - start > _MOST_CALLS):
                return [end]
            cuts = [start, *(place for place in inside if crossing[place] <= _AS_NARROW * least), end]
            return [place for pair in itertools.pairwise(cuts) for place in ends(*pair)]

        return [self.calls[start:end] for start, end in itertools.pairwise([0, *ends(0, len(self.calls))])]

    def _crossing_bytes(self) -> list[float]:
        """For a cut before each call. An input counts from its first use on, and what is only returned does not."""
        made = {node: place for place, node in enumerate(self.calls)}
        readers: dict[fx.Node, list[int]] = defaultdict(list)
        for place, node in enumerate(self.calls):
            for each in self.reads[node]:
                readers[each].append(place)
        crossing = [0.0] * (len(self.calls) + 1)
        for node, places in readers.items():
            size: float = 0 if self._serves_many_layers(places) else bytes_of(node)
            size = size if node.op == "placeholder" or self._can_cross(node) else math.inf
            for place in range(made.get(node, places[0]) + 1, places[-1] + 1):
                crossing[place] += size
        return crossing

    def _serves_many_layers(self, readers: Sequence[int]) -> bool:
        """As a mask does. If it counted, the last layer, after which it is gone, would be cut in other places."""
        alike = defaultdict(list)
        for place in readers:
            alike[self.kinds[self.calls[place]]].append(place)
        others = [place for place in self.anchors if place not in readers]
        spans = [(places[0], places[-1]) for places in alike.values() if len(places) > 1]
        return any(sum(first < place < last for place in others) >= _LAYER_ANCHORS for first, last in spans)

    def _can_cross(self, node: fx.Node) -> bool:
        is_sized = not any(map(depends_on_data, sizes_in(value(node))))
        return torch.is_tensor(value(node)) and is_sized and self.written.isdisjoint(storages(node))

    def without_prelude(self, run: list[fx.Node]) -> list[list[fx.Node]]:
        """What a first layer works out for all the layers, such as a mask, becomes a run of its own."""
        inside = set(run)
        read_inside = {each for node in run for each in self.reads[node]}
        shared = {each for node in self.calls if node not in inside for each in self.reads[node]} & read_inside & inside
        prelude: set[fx.Node] = set()
        for node in shared:
            needed = self._ancestors(node, inside)
            prelude |= set() if any(map(is_anchor, needed)) else needed
        is_movable = all(self._can_cross(node) for node in prelude) and not any(
            storages(each) & self.written for node in prelude for each in self.reads[node]
        )
        parts = [[node for node in run if node in prelude], [node for node in run if node not in prelude]]
        return parts if is_movable and all(parts) else [run]

    def _ancestors(self, node: fx.Node, inside: set[fx.Node]) -> set[fx.Node]:
        found, pending = {node}, [node]
        while pending:
            new = inside.intersection(self.reads[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def without_odd_ends(self, runs: Sequence[list[fx.Node]]) -> list[list[fx.Node]]:
        """A run that is another one with a little before or after it, such as a last norm, sheds that."""
        known = {tuple(map(self.kinds.get, run)) for run in runs if any(map(is_anchor, run))}
        parts = []
        for run in runs:
            own = tuple(map(self.kinds.get, run))
            lengths = sorted({len(other) for other in known if len(own) < 2 * len(other) < 2 * len(own)}, reverse=True)
            places = [n if own[:n] in known else len(own) - n for n in lengths if known & {own[:n], own[-n:]}]
            place = next((each for each in places if self._can_part(run[:each], run[each:])), None)
            parts += [run] if place is None else [run[:place], run[place:]]
        return parts

    def with_whole_loops(self, runs: Sequence[list[fx.Node]]) -> list[list[fx.Node]]:
        """The steps of a loop over experts or time differ in an index, so they share no code and gain only together."""
        pieces, joins = self.pieces(runs), set[int]()

        def steps_of(piece: Piece) -> Hashable:
            return tuple(node.target for node in runs[piece.number]), tuple(map(bytes_of, piece.weights))

        def holds(number: int, step: Piece) -> bool:
            if set() < set(pieces[number].weights) <= set(step.weights):
                return True
            own, wanted = (Counter(node.target for node in runs[each]) for each in (number, step.number))
            has_weights = Counter(map(bytes_of, pieces[number].weights)) >= Counter(map(bytes_of, step.weights))
            return has_weights and (own & wanted).total() >= _MOST_OF_A_STEP * wanted.total()

        for _, group in itertools.groupby(pieces, steps_of):
            steps = list(group)
            if len(set(map(self.form, steps))) < max(_FEWEST_STEPS, len(steps) - 1):
                continue
            first, last = steps[0].number, steps[-1].number
            # The first steps and the last may have been cut out with what comes before or after them.
            while first > 0 and holds(first - 1, steps[0]):
                first -= 1
            while last + 1 < len(runs) and holds(last + 1, steps[0]):
                last += 1
            joins |= set(range(first + 1, last + 1))
        starts = [number for number in range(len(runs) + 1) if number not in joins]
        return [list(itertools.chain(*runs[start:end])) for start, end in itertools.pairwise(starts)]

    def _can_part(self, before: Iterable[fx.Node], after: Iterable[fx.Node]) -> bool:
        return all(map(self._can_cross, {each for node in after for each in self.reads[node]}.intersection(before)))

    def pieces(self, runs: Sequence[list[fx.Node]]) -> list[Piece]:
        homes = {node: number for number, run in enumerate(runs) for node in run}
        leaving = {each for node in self.calls for each in self.reads[node] if homes.get(each) != homes[node]}
        return [self._piece(run, leaving | self.returned, number) for number, run in enumerate(runs)]

    def _piece(self, run: list[fx.Node], leaving: set[fx.Node], number: int) -> Piece:
        calls: dict[fx.Node, None] = {}

        def add(node: fx.Node) -> None:
            for each in node.all_input_nodes:
                if each in self.copied and each not in calls:
                    add(each)
            calls[node] = None

        for node in run:
            add(node)
        given = dict.fromkeys(each for node in calls for each in node.all_input_nodes if each not in calls)
        weights = [node for node in given if node.op == "placeholder" and node in self.constants]
        inputs = [node for node in given if node not in weights]
        return Piece(list(calls), inputs, [node for node in run if node in leaving], weights, number)

    def form(self, piece: Piece) -> Hashable:
        return form_of(Run(piece.calls, [*piece.inputs, *piece.weights], piece.outputs), self.kinds), len(piece.inputs)


def is_anchor(node: fx.Node) -> bool:
    return is_library_call(node) or is_call(node, aten.einsum, aten.embedding)
