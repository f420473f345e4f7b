"""Brings a freshly recorded graph into the form that recipes expect."""

from __future__ import annotations

from collections import defaultdict
from itertools import permutations
from typing import Any

import torch
from torch import fx

from kopt.synth.graph.attention import tidy_attention
from kopt.synth.graph.hoisting import hoist
from kopt.synth.graph.ir import Graph, is_call, storages, value
from kopt.synth.graph.shapes import RECURRENT, infer
from kopt.synth.graph.simplify import fold_scalars, simplify
from kopt.synth.patterns.contractions import equation_of

aten = torch.ops.aten

_SYNONYMS = {
    aten.multiply.Tensor: aten.mul.Tensor,
    aten.divide.Tensor: aten.div.Tensor,
    aten.true_divide.Tensor: aten.div.Tensor,
    aten.subtract.Tensor: aten.sub.Tensor,
    aten.concat.default: aten.cat.default,
    aten.concatenate.default: aten.cat.default,
    aten.clip.default: aten.clamp.default,
    aten.special_logsumexp.default: aten.logsumexp.default,
}


def normalise(graph: Graph) -> None:
    graph.prune()
    _undo_in_place_calls(graph)
    graph.refresh()
    written = graph.written_storages()
    for node in graph.nodes:
        node.target = _SYNONYMS.get(node.target, node.target)
        if node.target in RECURRENT:
            node.args = (*node.args[:5], 0.0, False, *node.args[7:])  # no dropout, and nothing kept for a backward pass
        if storages(node) & written:
            continue
        if is_call(node, aten.view.default):
            node.target = aten.reshape.default  # a view fails once a rewrite changes its argument's strides
        elif is_call(node, aten.detach, aten.alias):
            graph.replace(node, node.args[0])
    _einsums_as_layers(graph)
    simplify(graph)
    fold_scalars(graph)
    tidy_attention(graph)
    graph.prune()
    graph.refresh()
    hoist(graph)
    graph.edits = 0


def _undo_in_place_calls(graph: Graph) -> None:
    """`relu_` becomes `relu` wherever no other view of that memory is read afterwards."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for key in storages(node):
            sharing[key].append(node)
    for node in graph.nodes:
        pure = pure_form(node.target)
        if pure is None or not isinstance(value(node), torch.Tensor):
            continue
        aliases = [alias for key in storages(node) for alias in sharing[key] if position[alias] < position[node]]
        if any(alias.op == "placeholder" for alias in aliases):
            continue
        if any(position[user] > position[node] for alias in aliases for user in alias.users):
            continue
        with graph.fake_mode:
            result = infer(pure, value(node.args), value(node.kwargs))
        if result.dtype == value(node).dtype:
            node.target = pure


def _einsums_as_layers(graph: Graph) -> None:
    """Those of rows and a matrix of weights, so that recipes need know only `linear` and `matmul`."""
    for einsum in graph.find(aten.einsum.default):
        inputs, output, factors = equation_of(einsum)
        for (rows, x), (labels, weight) in permutations(zip(inputs, factors, strict=True)) if len(inputs) == 2 else ():
            is_plain = len(rows) > 1 and len({*rows, *output}) == len(rows) + 1 and output[:-1] == rows[:-1]
            if is_plain and sorted(labels) == sorted(rows[-1] + output[-1]) and graph.is_weight(weight):
                is_alike = value(weight).shape[labels.index(rows[-1])] == value(x).shape[-1]
                if (
                    is_alike
                    and value(einsum).is_contiguous()
                    and len({each.dtype for each in value([einsum, *factors])}) == 1
                ):
                    einsum.target = aten.matmul.default if labels[0] == rows[-1] else aten.linear.default
                    einsum.args, einsum.kwargs = (x, weight), {}
                break


def pure_form(target: Any) -> Any:
    """The overload that returns what an in-place one writes; None if there is none."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name, _, overload = target.__name__.partition(".")
    if not name.endswith("_") or name.endswith("__") or torch.Tag.nondeterministic_seeded in target.tags:
        return None
    pure = getattr(getattr(aten, name[:-1], None), overload, None)
    if pure is None or len(pure._schema.arguments) != len(target._schema.arguments):
        return None
    return pure
