"""Inductor counts a negative index from the end, even for operators that refuse one."""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, arguments, value

aten = torch.ops.aten

_BEYOND_ANY_AXIS = 2**31 - 1
# The name of each one's argument that holds the indices.
_INDEXING = {
    aten.embedding: "indices",
    **dict.fromkeys((aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd, aten.nll_loss2d), "target"),
    **dict.fromkeys((aten.gather, aten.index_select, aten.index_copy, aten.index_copy_, aten.index_add), "index"),
    **dict.fromkeys((aten.index_add_, aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_), "index"),
}


def refuse_negative_indices(graph: Graph) -> None:
    """Such an index becomes one past any end, at which Inductor's own assertion stops."""
    for node in graph.find(*_INDEXING):
        named = arguments(node)
        index = named[_INDEXING[node.target.overloadpacket]]
        if not isinstance(index, fx.Node) or value(index).is_floating_point() or graph.is_weight(index):
            continue
        with graph.before(node):
            is_bad = graph.call(aten.lt.Scalar, index, 0)
            if "ignore_index" in named:
                is_bad = graph.call(
                    aten.logical_and.default, is_bad, graph.call(aten.ne.Scalar, index, named["ignore_index"])
                )
            node.replace_input_with(index, graph.call(aten.masked_fill.Scalar, index, is_bad, _BEYOND_ANY_AXIS))
