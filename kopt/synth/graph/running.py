"""Runs a graph, or a part of one, on real tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from kopt.records import Sizes
from kopt.synth.graph.ir import Graph, is_random, reads_data, storages, value
from kopt.synth.graph.shapes import leaves_of, sizes_in
from kopt.synth.graph.sizes import SYMBOLIC

HOST = torch.device("cpu")
_LARGEST = 2**27  # elements, of a tensor that is worked out while planning


def steps_to(node: fx.Node) -> list[fx.Node]:
    """It and all that it is computed from, in order."""
    steps, pending = {node}, [node]
    while pending:
        sources = pending.pop().all_input_nodes
        pending += [each for each in sources if each not in steps]
        steps.update(sources)
    return sorted(steps)


def run(
    graph: Graph, steps: Iterable[fx.Node], given: Mapping[fx.Node, Any], sizes: Sizes, device: torch.device
) -> Any:
    """The last step's value."""
    values = dict(given)

    def real(item: Any) -> Any:
        if isinstance(item, torch.device):
            return device if item.type == graph.device.type else item
        if isinstance(item, SYMBOLIC):
            return graph.sizes.value_at(item, sizes)
        return values[item] if isinstance(item, fx.Node) else item

    steps = list(steps)
    last_reader = {argument: node for node in steps for argument in node.all_input_nodes}
    for node in steps:
        if node not in given:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), real)
            values[node] = args[0] if node.op == "output" else node.target(*args, **kwargs)
        for argument in node.all_input_nodes:
            if last_reader[argument] is node:
                del values[argument]
    return values[steps[-1]]


def values_of_constant(graph: Graph, node: fx.Node, written: Collection[int]) -> list[Any]:
    """What it is in a typical call and at each range's ends. Empty if it depends on more than sizes, or is huge."""
    steps, env = steps_to(node), graph.sizes
    for step in steps:
        if step.op != "call_function" or is_random(step) or reads_data(step) or not storages(step).isdisjoint(written):
            return []
    points = [env.example]
    if sizes_in([(value(step), step.args) for step in steps]):
        lowest = {each.name: each.low for each in env.domain.ranges}
        points += filter(env.domain.holds, [lowest, *({**lowest, each.name: each.high} for each in env.domain.ranges)])
    tensors = [each for each in leaves_of(value(steps)) if torch.is_tensor(each)]
    if any(env.value_at(each.numel(), sizes) > _LARGEST for each in tensors for sizes in points):
        return []
    return [run(graph, steps, {}, sizes, HOST) for sizes in points]
