"""Logits that are cut up or filtered before a loss reads them, restated so that each loss has a matmul of its own."""

from __future__ import annotations

import itertools
import operator

import torch
from torch import fx

from kopt.synth.codegen.formulas import pointwise_of
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.sizes import largest
from kopt.synth.kernels.head.matching import SELECTIONS, steps_from

aten = torch.ops.aten

_CUTS = (aten.chunk, aten.split, aten.split_with_sizes, aten.unbind)
_MOST_PIECES = 64
_NO_REDUCTION = 0


def cuts_rows(node: fx.Node) -> bool:
    if not is_call(node, *_CUTS, *SELECTIONS):
        return _mask_of(node) is not None
    rank = value(node.args[0]).dim()
    return arguments(node)["dim"] % rank < rank - 1 and not node.all_input_nodes[1:]


def multiply_for_each_piece(graph: Graph, matmul: fx.Node) -> list[fx.Node]:
    """Where a loop reads the logits a few rows at a time. It returns the new matmuls, which each compute all rows."""
    steps = steps_from(matmul)
    logits, tensor = steps[-1], value(steps[-1])
    pieces = [each for user in logits.users for each in (user.users if is_call(user, *_CUTS) else [user])]
    cuts = [each.args[0] if is_call(each, operator.getitem) else each for each in pieces]
    if not 1 < len(pieces) <= _MOST_PIECES or not all(cuts_rows(each) and not _mask_of(each) for each in cuts):
        return []
    is_overlapping = sum(largest(value(each).numel()) for each in pieces) > largest(tensor.numel())
    if is_overlapping or not graph.can_delay_all(steps, max(pieces)):
        return []
    matmuls = []
    for piece in pieces:
        copies: dict[fx.Node, fx.Node] = {}
        with graph.before(piece):
            for step in steps:
                args, kwargs = fx.node.map_arg((step.args, step.kwargs), lambda x, own=copies: own.get(x, x))
                copies[step] = graph.call(step.target, *args, **kwargs)
            graph.replace(piece, _piece_of(graph, copies[logits], piece))
        matmuls.append(copies[matmul])
    return matmuls


def _piece_of(graph: Graph, logits: fx.Node, piece: fx.Node) -> fx.Node:
    if not is_call(piece, operator.getitem):
        return graph.call(piece.target, logits, *piece.args[1:], **piece.kwargs)
    cut, index = piece.args
    dim = arguments(cut)["dim"]
    if is_call(cut, aten.unbind):
        return graph.call(aten.select.int, logits, dim, index)
    start = sum(each.shape[dim] for each in itertools.islice(value(cut), index))
    return graph.call(aten.narrow.default, logits, dim, start, value(piece).shape[dim])


def ignore_in_place_of_filtering(graph: Graph, matmul: fx.Node) -> list[fx.Node]:
    """`cross_entropy(logits[kept], labels[kept])` waits for the device. It returns the matmul, if that was its loss."""
    logits = steps_from(matmul)[-1]
    chain = [*logits.users] if len(logits.users) == 1 else []
    if not chain or (mask := _mask_of(chain[0])) is None or value(mask).shape != value(logits).shape[:-1]:
        return []
    while len(chain[-1].users) == 1 and _keeps_rows(user := next(iter(chain[-1].users))):
        chain.append(user)
    loss = next(iter(chain[-1].users))
    if len(chain[-1].users) > 1 or not is_call(loss, aten.cross_entropy_loss):
        return []
    named, picked = arguments(loss), loss.args[1]
    if named["reduction"] == _NO_REDUCTION or _mask_of(picked) is not mask or value(picked).dtype != torch.int64:
        return []
    if not graph.can_delay_all([*chain, picked], loss):
        return []
    with graph.before(loss):
        rows = graph.call(aten.flatten.using_ints, logits, 0, -2)
        for step in chain[1:]:
            rows = graph.call(step.target, rows, *step.args[1:], **step.kwargs)
        labels = graph.call(aten.where.ScalarOther, mask, picked.args[0], named["ignore_index"])
        labels = graph.call(aten.flatten.using_ints, labels)
        graph.replace(loss, graph.call(loss.target, rows, labels, *loss.args[2:], **loss.kwargs))
    return [matmul]


def _mask_of(node: fx.Node) -> fx.Node | None:
    masks = node.args[1] if is_call(node, aten.index.Tensor) else []
    return masks[0] if len(masks) == 1 and value(masks[0]).dtype == torch.bool else None


def _keeps_rows(node: fx.Node) -> bool:
    return pointwise_of(node) is not None and node.all_input_nodes == [node.args[0]]
