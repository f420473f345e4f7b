"""Finds the calls that send tokens to experts and gather the results, however they are written.

This only bounds the region, and admits only calls that move, weigh and add. `probing` then learns what it computes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS
from kopt.synth.graph.ir import Graph, is_call, is_random, is_view, reads_data, storages, value, written_by
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import Size, depends_on_data, is_fixed
from kopt.synth.kernels.experts.networks import Network

aten = torch.ops.aten

FILLS = (
    *(aten.zeros, aten.ones, aten.full, aten.empty, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
)
_COPIES = (*CASTS, aten.clone, aten.contiguous, aten.reshape, aten.flatten, aten.unflatten, aten._unsafe_view)
_REPEATS = (aten.repeat, aten.repeat_interleave, aten.stack)
_WEIGHINGS = (aten.mul, aten.where, aten.einsum, aten.matmul, aten.bmm, aten.index, aten.gather, aten.masked_fill)
_LINEAR = (
    *(*_COPIES, *_REPEATS, *_WEIGHINGS, aten.cat, aten.add, aten.add_, aten.mul_, aten.sum, aten.copy_, aten.copy),
    *(aten.index_select, aten.take_along_dim, aten.masked_select, aten.masked_fill_, aten.slice, aten.narrow),
    *(aten.masked_scatter, aten.masked_scatter_),
    *(aten.index_add, aten.index_put, aten.index_copy, aten.scatter, aten.scatter_add, aten.scatter_reduce),
    *(aten.index_add_, aten.index_put_, aten.index_copy_, aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
)
_NORMALISATIONS = (aten.div, aten.div_, aten.softmax)
_MOST_ENDS = 6  # that are tried for one routing


@dataclass(frozen=True)
class Region:
    ids: fx.Node  # the experts that each token has chosen, or a mask with a slot for every expert
    tokens: Size
    slots: int  # how many each has chosen
    networks: tuple[Network, ...]
    calls: tuple[fx.Node, ...]  # in order, with each network's result standing for it. The last gives the mixture.
    leaves: tuple[fx.Node, ...]  # the floats that they read

    @property
    def result(self) -> fx.Node:
        return self.calls[-1]

    @property
    def is_masked(self) -> bool:
        return value(self.ids).dtype == torch.bool


def routings(graph: Graph) -> Iterator[fx.Node]:
    """The tensors of integers that may name experts, and then the masks that may choose them."""
    for node in graph.nodes:
        tensor = node.meta.get("val")
        if node._erased or not torch.is_tensor(tensor) or tensor.dtype not in (torch.int64, torch.int32):
            continue
        if tensor.dim() and _is_static(node) and (node.meta.get("kind") == "input" or ranked_among(node)):
            yield node
    for node in graph.nodes if any(map(reads_data, graph.nodes)) else ():
        tensor = node.meta.get("val")
        is_mask = not node._erased and torch.is_tensor(tensor) and tensor.dtype == torch.bool and tensor.dim() > 1
        if is_mask and _is_static(node) and is_fixed(tensor.shape[-1]) and _is_cut_up(node):
            yield node


def _is_cut_up(mask: fx.Node) -> bool:
    cuts = [each for each in mask.users if is_call(each, aten.select, aten.unbind, aten.slice)]
    views = (each for each in mask.users if each not in cuts and _is_move(each))
    return len(cuts) > 1 or any(is_call(each, aten.unbind) for each in cuts) or any(map(_is_cut_up, views))


def ranked_among(ids: fx.Node) -> Size | None:
    """If these are the best few of each token's scores, how many scores it has. They are then distinct."""
    source = ids.args[0] if is_call(ids, aten.slice.Tensor) else ids
    source = source.args[0] if is_call(source, operator.getitem) else source
    if not is_call(source, aten.topk, aten.argmax, aten.max.dim, aten.sort, aten.argsort):
        return None
    scores, chosen = value([source.args[0], ids])
    is_along_rows = chosen.shape[: scores.dim() - 1] == scores.shape[:-1]
    return scores.shape[-1] if scores.is_floating_point() and scores.dim() > 1 and is_along_rows else None


def regions_of(graph: Graph, ids: fx.Node, networks: dict[fx.Node, Network]) -> Iterator[Region]:
    """The likeliest comes first."""
    routed, served = _spread(graph, ids, networks)
    members = tuple(networks[each] for each in sorted(served) if each in networks)
    if not members or len({each.architecture for each in members}) > 1:
        return
    shape, width = value(ids).shape, members[0].widths[1]
    ends = [node for node in sorted(served) if len(served[node]) == len(members) and _is_static(node)]
    for slots in dict.fromkeys([shape[-1] if len(shape) > 1 and not sizes_in([shape[-1]]) else 1, 1]):
        tokens = math.prod(shape) // slots
        fitting = [node for node in ends if _has_rows(node, tokens, width)]
        for end in fitting[:_MOST_ENDS]:
            if region := _region(graph, Region(ids, tokens, slots, members, (end,), ()), {*routed, *served}):
                yield region


def _spread(
    graph: Graph, ids: fx.Node, networks: dict[fx.Node, Network]
) -> tuple[set[fx.Node], dict[fx.Node, set[fx.Node]]]:
    """The calls that follow from the routing; and those that follow from experts, with the results of which."""
    indexing, routed = {ids}, {ids}
    served: dict[fx.Node, set[fx.Node]] = {}
    stored: dict[int, set[fx.Node]] = {}  # for memory that is written in place
    for node in (each for each in graph.nodes if each > ids and each.op == "call_function"):
        inputs = node.all_input_nodes
        if node in networks and networks[node].x in routed:
            if networks[node].x not in served:
                routed.add(node)
                served[node] = {node}
            continue
        earlier = [stored[key] for each in inputs for key in storages(each) & stored.keys()] if stored else []
        if not earlier and (routed.isdisjoint(inputs) or is_random(node)):
            continue
        is_test = is_call(node, aten.gt.Scalar, aten.ne.Scalar) and node.args[1] == 0 and node.args[0] not in served
        if is_test or all(each in indexing or _is_constant(each) for each in inputs):
            indexing.add(node)
        elif not (is_call(node, *_LINEAR, *_NORMALISATIONS, operator.getitem) or is_view(node)):
            continue
        routed.add(node)
        if is_call(node, *_WEIGHINGS) and served.keys().isdisjoint(inputs):
            for each in inputs:
                _note_dense(each, networks, routed, served)
        if sources := set().union(*earlier, *(served.get(each, ()) for each in inputs)):
            served[node] = sources
            stored.update({key: sources for each in written_by(node) for key in storages(each)})
    return routed, served


def _note_dense(
    node: fx.Node, networks: dict[fx.Node, Network], routed: set[fx.Node], served: dict[fx.Node, set[fx.Node]]
) -> None:
    """An expert may see every token, and have its results weighed by zero."""
    if node in routed:
        return
    if node in networks and networks[node].branches:
        served[node] = {node}
    elif _is_move(node):
        for each in node.all_input_nodes:
            _note_dense(each, networks, routed, served)
        if sources := set().union(*(served.get(each, ()) for each in node.all_input_nodes)):
            served[node] = sources


def _region(graph: Graph, start: Region, routed: set[fx.Node]) -> Region | None:
    networks = {each.result: each for each in start.networks}
    calls: set[fx.Node] = set()
    leaves: set[fx.Node] = set()
    pending = [start.result]
    while pending:
        node = pending.pop()
        if node in calls or node is start.ids:
            continue
        if node not in routed and not _is_constant(node) and not _stands_for_source(node, start):
            leaves.add(node)
            continue
        calls.add(node)
        if node in networks:
            pending += [networks[node].x, *networks[node].indices]
        elif not is_call(node, *FILLS):
            pending += node.all_input_nodes
        pending += [each for each in graph.writers() if each < start.result and _writes(each, node) and each in routed]
    if not all(
        torch.is_tensor(value(each)) and value(each).is_floating_point() and _is_static(each) for each in leaves
    ):
        return None
    first = min(calls)
    others = [each for each in graph.writers() if first < each < start.result and each not in calls]
    if any(_writes(each, node) for each in others for node in (*calls, *leaves, start.ids)):
        return None
    return Region(start.ids, start.tokens, start.slots, start.networks, tuple(sorted(calls)), tuple(sorted(leaves)))


def _stands_for_source(node: fx.Node, region: Region) -> bool:
    """Whether it is a copy, a part or a repeat of a tensor that other calls of the region may read as well."""
    if not _is_move(node) or len(node.all_input_nodes) != 1:
        return False
    if is_call(node, operator.getitem) or not torch.is_tensor(value(node)):
        return not torch.is_tensor(value(node)) or not _is_whole(node, region)
    source, own = value(node.args[0]), value(node)
    if not torch.is_tensor(source) or not source.is_floating_point():
        return False
    if source.numel() != own.numel():
        return not _is_whole(node, region)
    widths = region.networks[0].widths
    keeps_rows = own.dim() < 2 or own.shape[-1] not in widths or source.shape[-1] == own.shape[-1]
    return keeps_rows and is_call(node, *_COPIES, aten.squeeze, aten.unsqueeze)


def _is_whole(node: fx.Node, region: Region) -> bool:
    """Whether it has a row for each token: of its features, or of the weights of its slots."""
    widths = (*region.networks[0].widths, region.slots)
    return any(_has_rows(node, region.tokens, width) for width in widths)


def _has_rows(node: fx.Node, rows: Size, width: int) -> bool:
    tensor = value(node)
    if not torch.is_tensor(tensor) or not tensor.is_floating_point() or tensor.dim() < 2:
        return False
    return bool(tensor.shape[-1] == width and tensor.numel() == rows * width)


def _is_move(node: fx.Node) -> bool:
    return node.op == "call_function" and (is_call(node, *_COPIES, *_REPEATS) or is_view(node))


def _is_constant(node: fx.Node, depth: int = 8) -> bool:
    """Whether it is made from numbers and sizes alone."""
    if node.op != "call_function" or is_random(node) or not depth:
        return False
    return is_call(node, *FILLS) or all(_is_constant(each, depth - 1) for each in node.all_input_nodes)


def _is_static(node: fx.Node) -> bool:
    return not any(map(depends_on_data, sizes_in(value(node))))


def _writes(writer: fx.Node, node: fx.Node) -> bool:
    return any(storages(each) & storages(node) for each in written_by(writer))
