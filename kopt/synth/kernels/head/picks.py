"""Other ways to pick a class from each row, or to hide some, restated as `gather` and `masked_fill`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, constant_of
from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value
from kopt.synth.graph.sizes import is_fixed
from kopt.synth.kernels.scan.loops import fill_of

aten = torch.ops.aten

SPELLINGS = (aten.one_hot, aten.scatter.value, aten.index.Tensor, aten.fill_, aten.special_entr)


@dataclass(frozen=True)
class _Target:
    """`floor` for every class, and `step` more for the one at `index`."""

    index: fx.Node
    floor: float = 0.0
    step: float = 1.0


def respell_picks(graph: Graph) -> None:
    _hide_classes(graph)
    for node in graph.find(aten.special_entr.default):
        if is_call(node.args[0], aten.softmax):
            with graph.before(node):
                product = graph.call(aten.mul.Tensor, node.args[0], graph.call(aten.log.default, node.args[0]))
                graph.replace(node, graph.call(aten.neg.default, product))
    for node in graph.find(aten.sum.dim_IntList, aten.sum.default):
        _sum_without_targets(graph, node)
    for node in graph.find(aten.index.Tensor):
        _gather_for_indexing(graph, node)
    graph.prune()
    graph.refresh()


def _hide_classes(graph: Graph) -> None:
    """`logits[..., start:] = number`, before anything has read them."""
    for fill in graph.find(aten.fill_):
        part, given = fill.args
        number = fill_of(given) if isinstance(given, fx.Node) else given
        if isinstance(given, fx.Node) and storages(given) & graph.written_storages():
            continue
        if number is None or fill.users or not is_call(part, aten.slice.Tensor, aten.select.int) or len(part.users) > 1:
            continue
        logits, named = part.args[0], arguments(part)
        count, others = value(logits).shape[-1], [each for each in logits.users if each is not part]
        is_alone = all(
            each in (logits, part, fill) for each in graph.nodes if each <= fill and storages(each) & storages(part)
        )
        if logits.op == "placeholder" or not is_alone or any(each < fill for each in others):
            continue
        if (
            named["dim"] % value(logits).dim() != value(logits).dim() - 1
            or not is_fixed(count)
            or named.get("step", 1) != 1
        ):
            continue
        first = value(part).storage_offset() - value(logits).storage_offset()
        if not value(logits).is_contiguous() or not is_fixed(first) or not is_fixed(value(part).shape[-1]):
            continue
        with graph.before(fill):
            classes = graph.call(aten.arange.default, count, device=value(logits).device)
            end = first + (value(part).shape[-1] if is_call(part, aten.slice) else 1)
            sides = graph.call(aten.ge.Scalar, classes, first), graph.call(aten.lt.Scalar, classes, end)
            hidden = graph.call(aten.masked_fill.Scalar, logits, graph.call(aten.logical_and.default, *sides), number)
        logits.replace_all_uses_with(hidden, others.__contains__)
        graph.remove(fill)
        graph.refresh()


def _sum_without_targets(graph: Graph, total: fx.Node) -> None:
    """`(one_hot(labels) * scores).sum(-1)`, with or without smoothing."""
    product, named, call = total.args[0], arguments(total), graph.call
    product = product.args[0] if (is_negated := is_call(product, aten.neg.default)) else product
    if not is_call(product, aten.mul.Tensor) or not value(product).dim() or not graph.can_delay(product, total):
        return
    *rows, _ = shape = value(product).shape
    if named.get("dim") not in (None, [-1], [len(rows)]):
        return
    for weights, scores in (product.args, product.args[::-1]):
        target = _target_of(graph, weights, total)
        if (
            target is None
            or not isinstance(scores, fx.Node)
            or not value(scores).shape == value(weights).shape == shape
        ):
            continue
        with graph.before(total):
            scores = call(aten.to.dtype, scores, torch.promote_types(value(product).dtype, torch.float32))
            picked = call(aten.gather.default, scores, -1, call(aten.reshape.default, target.index, [*rows, 1]))
            sign = -1 if is_negated else 1
            result = call(aten.mul.Tensor, picked, sign * target.step)
            if target.floor:
                spread = call(aten.mul.Tensor, call(aten.sum.dim_IntList, scores, [-1], True), sign * target.floor)
                result = call(aten.add.Tensor, result, spread)
            result = call(total.target, result, *total.args[1:], **total.kwargs)
            graph.replace(total, call(aten.to.dtype, result, value(total).dtype))
        return


def _target_of(graph: Graph, node: fx.Node | float, until: fx.Node) -> _Target | None:
    if not isinstance(node, fx.Node) or storages(node) & graph.written_storages() or not graph.can_delay(node, until):
        return None
    if is_call(node, aten.one_hot.default):
        return _Target(node.args[0])
    if is_call(node, aten.scatter.value) and (floor := fill_of(node.args[0])) is not None:
        _, dim, index, peak = node.args
        is_one = dim in (-1, value(node).dim() - 1) and value(index).shape == (*value(node).shape[:-1], 1)
        return _Target(index, floor, peak - floor) if is_one and math.isfinite(peak - floor) else None
    is_plain = is_call(node, *CASTS, aten.mul.Tensor, aten.add.Tensor) and value(node).is_floating_point()
    target = _target_of(graph, node.args[0], until) if is_plain and "alpha" not in node.kwargs else None
    if target is None or is_call(node, *CASTS):
        return target
    if (number := constant_of(node.args[1])) is None:
        return None
    if is_call(node, aten.add):
        return replace(target, floor=target.floor + number)
    return replace(target, floor=target.floor * number, step=target.step * number)


def _gather_for_indexing(graph: Graph, node: fx.Node) -> None:
    """`scores[arange(batch)[:, None], arange(length), labels]` is indexing of one matrix."""
    scores, (*given, labels) = node.args
    *rows, classes = value(scores).shape
    if len(rows) < 2 or len(given) != len(rows) or labels is None or list(value(labels).shape) != rows:
        return
    if all(
        _counts_along(each, rows, at) and not storages(each) & graph.written_storages() for at, each in enumerate(given)
    ):
        call, count = graph.call, math.prod(rows)
        with graph.before(node):
            index = [call(aten.arange.default, count, device=graph.device), call(aten.reshape.default, labels, [count])]
            picked = call(aten.index.Tensor, call(aten.reshape.default, scores, [count, classes]), index)
            graph.replace(node, call(aten.reshape.default, picked, rows))


def _counts_along(index: fx.Node | None, rows: list[int], dim: int) -> bool:
    if index is None or ([1] * len(rows) + list(value(index).shape))[dim - len(rows)] != rows[dim]:
        return False
    is_alone = value(index).numel() == rows[dim]
    while is_call(index, aten.unsqueeze, aten.reshape):
        index = index.args[0]
    return is_alone and is_call(index, aten.arange.default)
