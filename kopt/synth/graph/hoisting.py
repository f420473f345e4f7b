"""Moves out of the call whatever is the same in every call: masks, tables of positions, converted weights."""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, is_call, is_view, storages, value
from kopt.synth.graph.shapes import leaves_of

aten = torch.ops.aten

_FILLS = (
    *(aten.zeros, aten.ones, aten.full, aten.scalar_tensor, aten.arange),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full),
)
_SPARE_BYTES = 32 * 2**20  # a kept value may always be this large


def hoist(graph: Graph, *, even_fills: bool = False) -> None:
    """Marks the last calls that depend only on weights and constants, so that they run once.

    A kernel makes zeros or a range more cheaply than it loads them, so those are left unless `even_fills`. So is a
    value that is much larger than its sources, such as a weight that is stored in fewer bits.
    """
    written = graph.written_storages()
    returned = {key for node in graph.output.all_input_nodes for key in storages(node)}
    source_bytes: dict[fx.Node, int] = {}  # for each node that is the same in every call
    for node in graph.fx.nodes:
        sources = [source_bytes.get(each) for each in node.all_input_nodes]
        if node.op != "output" and None not in sources and not graph.varies_by_itself(node, written):
            source_bytes[node] = _bytes(node) if node.op == "placeholder" else sum(filter(None, sources))

    pending = [node for node in source_bytes if any(user not in source_bytes for user in node.users)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.op == "placeholder" or node.meta.get("once"):
            continue
        is_on_device = all(each.device.type == graph.device.type for each in _tensors(node))
        is_worth_keeping = _bytes(node) <= max(_SPARE_BYTES, source_bytes[node]) and (
            even_fills or not is_call(node, *_FILLS)
        )
        if is_on_device and is_worth_keeping and not is_view(node) and not storages(node) & returned:
            node.meta["once"] = True
        else:
            pending += [each for each in node.all_input_nodes if each not in seen]
            seen.update(node.all_input_nodes)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [each for each in leaves_of(value(node)) if isinstance(each, torch.Tensor)]


def _bytes(node: fx.Node) -> int:
    return sum(each.numel() * each.element_size() for each in _tensors(node))
