"""Picks tokens out before the calls that treat each token alone, as after a model's last attention.

A classifier reads only the first token, and a prompt's logits only the last. The others need no feed-forward layer.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, HALVES
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, is_random, storages, value
from kopt.synth.graph.sizes import always, is_fixed, typical
from kopt.synth.patterns.linears import linear_of

aten = torch.ops.aten

_ALONG_A_DIM = (aten.mean.dim, aten.sum.dim_IntList, aten.var, aten.slice.Tensor, aten.chunk, aten.split)
_LEAST_SAVED = 4  # times as many tokens as are picked


def rewrite(graph: Graph, context: Context) -> None:
    written = graph.written_storages()
    for pick in graph.find(aten.select.int, aten.slice.Tensor):
        tensor = value(pick.args[0])
        dim = arguments(pick)["dim"] % tensor.dim()
        is_few = typical(value(pick).numel()) * _LEAST_SAVED <= typical(tensor.numel())
        if not is_few or dim == tensor.dim() - 1 or (bounds := _bounds(pick)) is None or storages(pick) & written:
            continue
        calls = _calls_before(graph, pick, written)
        if any(linear_of(each) and value(each).dtype in HALVES for each in calls):
            with graph.before(pick):
                picked = _repeated(graph, calls, dim - tensor.dim(), bounds)
                graph.replace(pick, graph.call(aten.reshape.default, picked, list(value(pick).shape)))


def _bounds(pick: fx.Node) -> tuple[Any, ...] | None:
    """As `slice` takes them."""
    named = arguments(pick)
    if is_call(pick, aten.slice):
        return named["start"], named["end"], named["step"]
    return (named["index"], named["index"] + 1 or None, 1) if is_fixed(named["index"]) else None


def _calls_before(graph: Graph, pick: fx.Node, written: set[int]) -> list[fx.Node]:
    """In order, those that serve only the pick and keep the tokens apart."""
    leading, found, pending = value(pick.args[0]).shape[:-1], {pick}, {pick.args[0]}
    while pending:
        node = max(pending)
        pending.remove(node)
        is_free = found.issuperset(node.users) and not storages(node) & written and graph.can_delay(node, pick)
        if is_free and _keeps_tokens_apart(node, leading) and not graph.is_weight(node):
            found.add(node)
            pending.update(node.args[:1] if linear_of(node) else node.all_input_nodes)
    # A part of a split that others read too is sliced itself.
    return sorted(each for each in found - {pick} if each.target is not operator.getitem or each.args[0] in found)


def _keeps_tokens_apart(node: fx.Node, leading: torch.Size) -> bool:
    if node.target is operator.getitem:
        return _keeps_tokens_apart(node.args[0], leading)
    if not isinstance(node.target, torch._ops.OpOverload) or is_random(node):
        return False
    result, named = value(node), arguments(node)
    first = result[0] if isinstance(result, list | tuple) else result
    if not torch.is_tensor(first) or first.dim() != len(leading) + 1:
        return False
    if not all(always(one == other) for one, other in zip(first.shape, leading, strict=False)):
        return False
    if is_call(node, aten.layer_norm, aten.rms_norm):
        return len(named["normalized_shape"]) == 1
    if is_call(node, *_ALONG_A_DIM):
        dims = named.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or ()
        return value(node.args[0]).dim() == first.dim() and [each % first.dim() for each in dims] == [len(leading)]
    is_pointwise = torch.Tag.pointwise in node.target.tags or is_call(node, *CASTS)
    linear = linear_of(node) if is_call(node, aten.linear, aten.matmul) else None
    return is_pointwise or (linear is not None and (linear.bias is None or value(linear.bias).dim() == 1))


def _repeated(graph: Graph, calls: list[fx.Node], dim: int, bounds: tuple[Any, ...]) -> fx.Node:
    """The same calls on slices. `dim` counts from the end, as broadcasting does."""
    done: dict[fx.Node, fx.Node] = {}

    def sliced(node: fx.Node) -> fx.Node:
        if node not in done:
            tensor = value(node)
            varies = torch.is_tensor(tensor) and tensor.dim() >= -dim and not always(tensor.shape[dim] == 1)
            done[node] = graph.call(aten.slice.Tensor, node, dim, *bounds) if varies else node
        return done[node]

    for call in calls:
        if linear_of(call):
            args, kwargs = (sliced(call.args[0]), *call.args[1:]), call.kwargs
        else:
            args, kwargs = fx.node.map_arg((call.args, call.kwargs), sliced)
        done[call] = graph.call(call.target, *args, **kwargs)
    return done[calls[-1]]
