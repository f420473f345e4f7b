"""Linear layers that share an input, as queries, keys and values do, become one.

Joining their weights costs a copy in every step. In return each direction has one large matmul in the place of several
small ones, and the input's gradient needs no sum.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, storages, value
from kopt.synth.graph.sizes import is_fixed, typical
from kopt.synth.patterns.linears import Linear, linear_of, sharing_input
from kopt.synth.training.forward import with_gradient

aten = torch.ops.aten


def rewrite(graph: Graph, context: Context) -> None:
    trained, written = with_gradient(graph), graph.written_storages()

    def is_fit(linear: Linear) -> bool:
        weights = _weights(linear)
        is_own = all(each in trained and _is_parameter(each) for each in weights)
        is_aligned = is_fixed(width := value(linear.node).shape[-1]) and width % 8 == 0
        is_changed = any(storages(each) & written for each in (linear.node, linear.input, *weights))
        return is_call(linear.node, aten.linear) and is_own and is_aligned and not is_changed

    for node in graph.find(aten.linear) if context.target.is_gpu else ():
        if (first := linear_of(node)) is None:
            continue
        group = [each for each in sharing_input(first) if is_fit(each) and (each.bias is None) == (first.bias is None)]
        widths = [value(each.node).shape[-1] for each in group]
        rows = typical(math.prod(value(node).shape[:-1]))
        if len(group) > 1 and group[0] == first and sum(widths) <= rows:  # so the copy is no larger than the input
            _join(graph, group, widths)


def _weights(linear: Linear) -> list[fx.Node]:
    return [linear.weight, *filter(None, [linear.bias])]


def _is_parameter(node: fx.Node) -> bool:
    """Perhaps as autocast has cast it."""
    source = node.args[0] if is_call(node, aten.to, aten._to_copy) and len(node.all_input_nodes) == 1 else node
    return source.meta.get("kind") == "state"  # type: ignore[union-attr]


def _join(graph: Graph, group: list[Linear], widths: list[int]) -> None:
    first = group[0].node
    for weight in (each for linear in group for each in _weights(linear) if each > first):
        first.prepend(weight)
    with graph.before(first):
        joined = [graph.call(aten.cat.default, list(each)) for each in zip(*map(_weights, group), strict=True)]
        parts = graph.call(
            aten.split_with_sizes.default, graph.call(aten.linear.default, group[0].input, *joined), widths, -1
        )
        results = [graph.item(parts, at) for at in range(len(group))]
    for linear, result in zip(group, results, strict=True):
        graph.replace(linear.node, result)
