"""Every batch norm in training counts its batches with a launch of its own. One launch can count for them all.

On a GPU their running statistics are written at the end too. Until a call writes, the guard can check beside it.
"""

from __future__ import annotations

from collections import Counter

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, storages, value, written_by
from kopt.synth.graph.launcher import Launch, Launcher
from kopt.synth.graph.specs import spec_of

_SOURCE = """\
def count_batches(counters):
    torch._foreach_add_(counters, 1)
"""
_COPY = """\
def copy_statistics(statistics):
    return torch._foreach_mul(statistics, 1)
"""
_STORE = """\
def store_statistics(statistics, copies):
    torch._foreach_copy_(statistics, copies)
"""


def rewrite(graph: Graph, context: Context) -> None:
    steps = [node for node in graph.find(torch.ops.aten.add_.Tensor) if _only_counts(node)]
    if len(steps) > 2 and graph.launches():
        if context.target.is_gpu and not context.compiled:
            _update_copies(graph, [node for node in graph.writers() if node not in steps])
        with graph.before(graph.output):
            graph.launch(
                Launcher("count_batches", _SOURCE), [each.args[0] for each in steps], returns=None, mutates=[0]
            )
        graph.remove(*steps)


def _update_copies(graph: Graph, writers: list[fx.Node]) -> None:
    """Only if these launches write nothing but vectors of the module's that nothing else reads."""
    statistics = [each for node in writers for each in written_by(node) if each.op == "placeholder"]
    are_private = all(
        each.meta.get("kind") == "state" and len(each.users) == 1 and value(each).stride() == (1,)
        for each in statistics
    )
    owners = Counter(key for node in graph.nodes if node.op == "placeholder" for key in storages(node))
    are_apart = len(set(statistics)) == len(statistics) == sum(owners[key] for s in statistics for key in storages(s))
    if not (statistics and are_private and are_apart and all(isinstance(each.target, Launch) for each in writers)):
        return
    readers = [next(iter(each.users)) for each in statistics]
    with graph.before(min(readers)):
        layouts = [spec_of(value(each)) for each in statistics]
        made = graph.launch(Launcher("copy_statistics", _COPY), statistics, returns=layouts)
        copies = [graph.item(made, place) for place in range(len(statistics))]
    for reader, original, copy in zip(readers, statistics, copies, strict=True):
        reader.replace_input_with(original, copy)
    with graph.before(graph.output):
        graph.launch(Launcher("store_statistics", _STORE), statistics, copies, returns=None, mutates=[0])


def _only_counts(node: fx.Node) -> bool:
    counter = node.args[0]
    is_unread = not node.users and len(counter.users) == 1 and counter.meta.get("kind") == "state"
    return is_unread and node.args[1:] == (1,) and not node.kwargs and value(counter).dtype == torch.int64
