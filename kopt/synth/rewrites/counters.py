"""Every batch norm in training counts its batches with a launch of its own. One launch can count for them all."""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Launcher

_SOURCE = """\
def count_batches(counters):
    torch._foreach_add_(counters, 1)
"""


def rewrite(graph: Graph, context: Context) -> None:
    steps = [node for node in graph.find(torch.ops.aten.add_.Tensor) if _only_counts(node)]
    if len(steps) > 2 and graph.launches():
        with graph.before(graph.output):
            graph.launch(
                Launcher("count_batches", _SOURCE), [each.args[0] for each in steps], returns=None, mutates=[0]
            )
        graph.remove(*steps)


def _only_counts(node: fx.Node) -> bool:
    counter = node.args[0]
    is_unread = not node.users and len(counter.users) == 1 and counter.meta.get("kind") == "state"
    return is_unread and node.args[1:] == (1,) and not node.kwargs and value(counter).dtype == torch.int64
