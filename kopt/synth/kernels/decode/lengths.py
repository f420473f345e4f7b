"""A static cache may count its own length, in a tensor for each layer. One launch at the end advances them all.

Until then a kernel can read its place from the count itself, and no other kernel comes between a layer's own.
"""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, storages, value
from kopt.synth.kernels.decode import overlap_kernels as kernels

aten = torch.ops.aten

_MOST = 256  # a kernel's arguments must fit in 4 KiB


def advance_lengths_last(graph: Graph, context: Context) -> None:
    last_reader = {key: node for node in graph.nodes[:-1] for each in node.all_input_nodes for key in storages(each)}
    counts = [node for node in graph.find(aten.add_.Tensor) if _is_last_increment(graph, node, last_reader)][:_MOST]
    if len(counts) < 2:
        return
    lengths = tuple(each.args[0] for each in counts)
    use = Use("advance_lengths", "Fuses the increments of the caches' lengths.")
    overlaps = context.target.has_dependent_launch
    for each in lengths:
        use.operand(each, "length")
    kernel = use.kernel(kernels.advance_counts, counts=lengths, OVERLAPS=overlaps)
    use.call(kernels.launch_advance_counts, kernel=kernel, overlaps=overlaps)
    with graph.before(graph.output):
        use.launch(graph, mutates=lengths)
    for each in counts:
        graph.replace(each, each.args[0])


def _is_last_increment(graph: Graph, node: fx.Node, last_reader: dict[int, fx.Node]) -> bool:
    count = node.args[0]
    is_count = count.op == "placeholder" and value(count).numel() == 1 and value(count).dtype == torch.int64
    is_plain = (
        node.args[1:] == (1,) and not node.kwargs and len(count.users) > 1 and value(count).device == graph.device
    )
    return is_count and is_plain and all(last_reader[key] is node for key in storages(count))
