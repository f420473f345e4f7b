"""Finds runs of calls that repeat, as a model's layers do, so that Inductor needs to compile only one of them.

A run ends after a library's call or a launcher, across which Inductor would fuse nothing anyway.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.emit import calls_of
from kopt.synth.graph.ir import Graph, is_call, is_view, reads_data, storages, value, written_by
from kopt.synth.graph.launcher import Launch, Launcher
from kopt.synth.graph.shapes import CONVOLUTIONS, MATMULS, layout_key, leaves_of, sizes_in
from kopt.synth.graph.sizes import depends_on_data, typical
from kopt.synth.graph.specs import spec_of

LAYER = "layer"  # the launcher that runs become
_FEWEST_SPARED = 60  # calls; a further run of Inductor costs about as much as a quarter of these
_MOST_ALIKE = 4  # library calls of one shape in a run, by the last of which it can be found


@dataclass(frozen=True)
class Run:
    calls: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    def as_graph(self, whole: Graph) -> Graph:
        graph = Graph(fx.Graph(), whole.fake_mode, whole.device)
        copies = {}
        for node in self.inputs:
            copies[node] = graph.fx.placeholder(_name_of(node))
            copies[node].meta.update(val=value(node), kind="input", source=node.name)
        for node in self.calls:
            copies[node] = graph.fx.node_copy(node, copies.__getitem__)
        graph.fx.output(tuple(copies[node] for node in self.outputs))
        return graph

    def replace(self, graph: Graph, launcher: Launcher, replaced: dict[fx.Node, fx.Node]) -> None:
        """With a call of `launcher(device, *inputs)`. `replaced` says what has become of earlier runs' outputs."""
        written = {key for node in self.calls for each in written_by(node) for key in storages(each)}
        mutates = [position for position, node in enumerate(self.inputs, 1) if storages(node) & written]
        inputs = [replaced.get(node, node) for node in self.inputs]
        with graph.before(self.calls[-1].next):
            returns = [spec_of(value(node)) for node in self.outputs]
            launch = graph.launch(launcher, graph.device, *inputs, returns=returns, mutates=mutates)
            for position, node in enumerate(self.outputs):
                replaced[node] = graph.item(launch, position)
                node.replace_all_uses_with(replaced[node], delete_user_cb=lambda user: user not in self.calls)
        graph.remove(*self.calls)


def find_repeats(graph: Graph) -> list[Run]:
    """The equal runs that spare the most calls; of those, the ones that hand on the least. Empty if none pays."""
    calls = calls_of(graph)[:-1]
    if len(calls) < _FEWEST_SPARED or any(map(reads_data, calls)):
        return []
    numbers: dict[str, int] = {}
    kinds = {node: numbers.setdefault(kind_of(node), len(numbers)) for node in calls}
    written = graph.written_storages()
    shared = {node for node in graph.launches() if node.target.launcher.name == LAYER}  # these repeat too
    choices = []
    for ends in _ways_to_cut(calls, kinds):
        alike: dict[Hashable, list[Run]] = defaultdict(list)
        for start, end in itertools.pairwise(ends):
            if shared.isdisjoint(calls[start:end]):
                run = _run_of(calls[start:end])
                alike[form_of(run, kinds)].append(run)
        choices += [runs for runs in alike.values() if _spared(runs) >= _FEWEST_SPARED]
    choices.sort(key=lambda runs: (-_spared(runs), sum(map(bytes_of, runs[0].outputs))))
    return next((runs for runs in choices if all(_stands_alone(run, written) for run in runs)), [])


def _ways_to_cut(calls: Sequence[fx.Node], kinds: dict[fx.Node, int]) -> Iterator[list[int]]:
    ends: dict[int, list[int]] = defaultdict(list)
    for position, node in enumerate(calls):
        if isinstance(node.target, Launch) or is_call(node, *MATMULS, *CONVOLUTIONS):
            end = position + 1
            while end < len(calls) and is_call(calls[end], operator.getitem) and calls[end].args[0] is node:
                end += 1
            ends[kinds[node]].append(end)
    for positions in ends.values():
        for step in range(1, min(_MOST_ALIKE, len(positions) // 2) + 1):
            yield from (positions[first::step] for first in range(step))


def _run_of(calls: Sequence[fx.Node]) -> Run:
    inside = set(calls)
    inputs = dict.fromkeys(each for node in calls for each in node.all_input_nodes if each not in inside)
    return Run(list(calls), list(inputs), [node for node in calls if not inside.issuperset(node.users)])


def kind_of(node: fx.Node) -> str:
    """All of a call but where its tensors come from."""

    def layout(each: fx.Node) -> list[Hashable]:
        return [layout_key(leaf) for leaf in leaves_of(value(each)) if torch.is_tensor(leaf)]

    target = hash(node.target.launcher) if isinstance(node.target, Launch) else node.target
    return repr((target, fx.node.map_arg((node.args, node.kwargs), layout), layout(node)))


def form_of(run: Run, kinds: Mapping[fx.Node, Hashable]) -> Hashable:
    places = {node: place for place, node in enumerate([*run.inputs, *run.calls])}
    sources: list[int] = []
    fx.node.map_arg([(node.args, node.kwargs) for node in run.calls], lambda each: sources.append(places[each]))
    return tuple(map(kinds.get, run.calls)), tuple(sources), tuple(map(places.get, run.outputs))


def _stands_alone(run: Run, written: set[int]) -> bool:
    """Whether it takes only tensors, and gives only new ones that share no memory, as a launcher must."""
    if not run.outputs or not all(torch.is_tensor(value(node)) for node in (*run.inputs, *run.outputs)):
        return False
    given = [key for node in run.inputs for key in storages(node)]
    made = [key for node in run.outputs for key in storages(node)]
    is_whole = all(not is_view(node) or is_call(node, operator.getitem) for node in run.outputs)
    is_apart = len({*made}) == len(made) and written.union(given).isdisjoint(made)
    is_sized = not any(map(depends_on_data, sizes_in(value(run.inputs))))
    return is_whole and is_apart and is_sized and all(given.count(key) == 1 for key in written.intersection(given))


def _spared(runs: Sequence[Run]) -> int:
    return (len(runs) - 1) * len(runs[0].calls)


def bytes_of(node: fx.Node) -> int:
    return sum(typical(each.numel()) * each.itemsize for each in leaves_of(value(node)) if torch.is_tensor(each))


def _name_of(node: fx.Node) -> str:
    """A weight is named by the end of its path, which says what it is in any layer."""
    if node.meta.get("kind") != "state":
        return node.name.replace("_default", "").rstrip("_0123456789")
    return "_".join(filter(str.isidentifier, node.meta["source"].split(".")[1:][-2:])) or "weight"
