"""Experts that are more than two layers: with norms, residuals, further projections or a last activation.

All experts' rows lie in one matrix, with a row for each pair of a token and a slot. The projections become grouped
matmuls, and every other call runs once, with each row's own weights.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import is_pointwise
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, nodes_in, storages, value
from kopt.synth.graph.shapes import leaves_of, sizes_in
from kopt.synth.graph.sizes import depends_on_data, is_fixed
from kopt.synth.kernels.experts.launches import Sorted, run_networks
from kopt.synth.kernels.experts.networks import Network, all_networks
from kopt.synth.kernels.matmul.matching import TARGETS

aten = torch.ops.aten

_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_WITH_DIM = (
    *(aten.mean.dim, aten.sum.dim_IntList, aten.amax, aten.var.correction, aten.softmax.int, aten.log_softmax.int),
    *(aten.chunk, aten.split.Tensor, aten.split_with_sizes, aten.slice.Tensor, aten.glu, aten.cat.default),
)


@dataclass(frozen=True)
class DeepNetwork(Network):
    entry: fx.Node
    calls: tuple[fx.Node, ...]
    parts: tuple[Network, ...]  # one for each projection among the calls

    @property
    def x(self) -> fx.Node:
        return self.entry

    @property
    def result(self) -> fx.Node:
        return self.calls[-1]

    @property
    def weights(self) -> list[fx.Node]:
        own = {self.entry, *self.calls}
        return [each for call in self.calls for each in call.all_input_nodes if each not in own]

    @property
    def architecture(self) -> Hashable:
        number = {node: at for at, node in enumerate([self.entry, *self.calls])}

        def role(node: fx.Node) -> Hashable:
            return (number[node],) if node in number else (value(node).shape, value(node).stride(), value(node).dtype)

        return tuple(repr((each.target, fx.node.map_arg((each.args, each.kwargs), role))) for each in self.calls)


def find_deep_networks(graph: Graph) -> dict[fx.Node, Network]:
    """By their results: the longest runs of calls that treat each of some chosen rows by itself."""
    networks, written = all_networks(graph), graph.written_storages()
    entries: dict[fx.Node, fx.Node] = {}
    runs: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if _has_chosen_rows(node) and works_on_rows(graph, node) and not storages(node) & written:
            sources = {entries.get(each, each) for each in node.all_input_nodes if not graph.is_weight(each)}
            if len(sources) == 1 and _has_chosen_rows(entry := sources.pop()):
                entries[node] = entry
                runs[entry].append(node)
    found: dict[fx.Node, Network] = {}
    for entry, calls in runs.items():
        parts = tuple(networks[each] for each in calls if each in networks)
        matmuls = sum(is_call(each, *TARGETS) for each in calls)
        is_closed = all(user in calls for each in calls[:-1] for user in each.users)
        if parts and len(parts) == matmuls and is_closed and torch.is_tensor(value(calls[-1])):
            found[calls[-1]] = DeepNetwork((), (), parts[-1].last, entry, tuple(calls), parts)
    return found


def _has_chosen_rows(node: fx.Node) -> bool:
    tensors = leaves_of(node.meta.get("val"))
    is_matrix = bool(tensors) and all(torch.is_tensor(each) and each.dim() == 2 for each in tensors)
    return is_matrix and all(depends_on_data(each.shape[0]) and is_fixed(each.shape[1]) for each in tensors)


def works_on_rows(graph: Graph, node: fx.Node) -> bool:
    """Whether each row of its result follows from that row of its matrices, and from weights."""
    if node.op != "call_function" or sizes_in([node.args, node.kwargs]):
        return False
    weights = [each for each in node.all_input_nodes if graph.is_weight(each)]
    if is_call(node, *TARGETS):
        rows = node.args[is_call(node, aten.addmm)]
        return [each for each in node.all_input_nodes if each not in weights] == [rows]
    if is_call(node, *_NORMS):
        return len(node.args[1]) == 1 and node.args[0] not in weights and len(node.all_input_nodes) == 1 + len(weights)
    if is_call(node, *_WITH_DIM):
        return not weights and arguments(node)["dim"] in (1, -1, [1], [-1])
    if is_call(node, operator.getitem):
        return is_call(node.args[0], *_WITH_DIM)
    return is_pointwise(node) and all(value(each).dim() <= 1 for each in weights)


def run_deep_networks(
    graph: Graph, experts: Sequence[DeepNetwork], rows: fx.Node, ids: fx.Node, pairs: Sorted, context: Context
) -> fx.Node:
    """The rows of pairs that name no expert hold anything."""
    first, call = experts[0], graph.call
    lifted = {first.x: rows}
    numbers = call(aten.clamp.default, ids, 0, len(experts) - 1)
    parts = {each.result: at for at, each in enumerate(first.parts)}

    def operand(alike: Sequence[fx.Node]) -> fx.Node:
        if alike[0] is first.x or alike[0] in first.calls:
            return lift(alike[0])
        if len(set(alike)) == 1:
            return alike[0]
        table = call(aten.reshape.default, call(aten.stack.default, list(alike)), [len(alike), -1])
        return call(aten.index.Tensor, graph.once(table), [numbers])

    def lift(node: fx.Node) -> fx.Node:
        if node not in lifted:
            lifted[node] = network(parts[node]) if node in parts else other(first.calls.index(node))
        return lifted[node]

    def network(at: int) -> fx.Node:
        return run_networks(graph, [each.parts[at] for each in experts], lift(first.parts[at].x), pairs, 1, context)

    def other(at: int) -> fx.Node:
        node = first.calls[at]
        columns = zip(*(nodes_in((each.calls[at].args, each.calls[at].kwargs)) for each in experts), strict=True)
        operands = iter([operand(each) for each in columns])
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: next(operands))
        if not is_call(node, *_NORMS):
            result = call(node.target, *args, **kwargs)  # a weight that had no dimension may now widen it
            return call(aten.to.dtype, result, value(node).dtype) if is_pointwise(node) else result
        named = dict(zip(arguments(node), args, strict=False)) | kwargs
        gain, bias = named.get("weight"), named.get("bias")
        wide = call(aten.to.dtype, args[0], torch.float32)
        result = call(node.target, wide, args[1], eps=arguments(node)["eps"])
        result = result if gain is None else call(aten.mul.Tensor, result, gain)
        result = result if bias is None else call(aten.add.Tensor, result, bias)
        return call(aten.to.dtype, result, value(node).dtype)

    return lift(first.result)
