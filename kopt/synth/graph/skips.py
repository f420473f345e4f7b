"""Loops that pass over the experts to which no token goes: `if mask.any():`, `for expert in counts.nonzero():`.

The graph visits every expert, as if none were idle. That is tried against the module on tokens that are all alike, and
so leave most experts idle.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.export.runtime.flatten import map_tensors
from kopt.records import Sizes
from kopt.synth.graph.effects import NotCapturable
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, value
from kopt.synth.graph.running import steps_to
from kopt.synth.graph.shortcuts import agrees_with_module
from kopt.synth.graph.sizes import Size, is_fixed

aten = torch.ops.aten

_RANKINGS = (aten.topk, aten.argmax, aten.max.dim, aten.sort, aten.argsort)
_COUNTS = (aten.sum, aten.count_nonzero, aten.bincount, aten.histc, aten.scatter_add, aten.scatter_add_, aten.any)
_COMPARISONS = {
    aten.gt: operator.gt,
    aten.greater: operator.gt,
    aten.ge: operator.ge,
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.eq: operator.eq,
    aten.ne: operator.ne,
}
_MATMULS = (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.einsum)
_AMOUNTS = (0, 1, 2, 10**6)  # of an expert's tokens. A question must tell only the first from the others.
_MOST_EXPERTS = 1024


def answer_for_busy_expert(graph: Graph, condition: Any, drawn: Mapping[Any, fx.Node]) -> bool | None:
    """If the expression only asks whether an expert has any tokens: its value where it has.

    `drawn` gives the node behind each symbol that depends on the data.
    """
    symbols = condition.free_symbols & drawn.keys()
    if graph.shortcuts is None or not symbols or not all(follows_routing(drawn[each]) for each in symbols):
        return None
    amounts = [_amounts(drawn[each]) or () for each in symbols]
    answers = [condition.subs(zip(symbols, map(int, each), strict=True)) for each in zip(*amounts, strict=False)]
    if not answers or {*answers} != {sympy.true, sympy.false} or len({*answers[1:]}) > 1:
        return None
    graph.visits_idle_experts = True
    return bool(answers[-1])


def count_of_listed(graph: Graph, listing: fx.Node) -> int | None:
    """If the tensor lists the experts that have tokens: how many experts there are."""
    while is_call(listing, operator.getitem, aten.reshape, aten.flatten, aten.to) or _is_plain_view(listing):
        listing = listing.args[0]
    if graph.shortcuts is None or listing.op != "call_function" or not follows_routing(listing):
        return None
    if is_call(listing, aten.nonzero, aten.where.default, aten.nonzero_numpy):
        amounts = _amounts(listing.args[0]) if value(listing.args[0]).dim() == 1 else None
        count = value(listing.args[0]).shape[0] if amounts and not amounts[0] and all(amounts[1:]) else None
    elif is_call(listing, aten._unique2) and not value(listing.args[0]).is_floating_point():
        count = _count_of_choices(listing.args[0])
    else:
        return None
    if count is None or not is_fixed(count) or count > _MOST_EXPERTS:
        return None
    graph.visits_idle_experts = True
    return count


def count_of_bins(graph: Graph, ids: fx.Node, least: int) -> int | None:
    """The length of their `bincount`, if they are a router's choices."""
    count = _count_of_choices(ids)
    if count is None or not is_fixed(count) or not is_fixed(least) or count > _MOST_EXPERTS:
        return None
    if count > least and graph.shortcuts is None:
        return None
    graph.visits_idle_experts |= count > least  # the module's own ends with the last expert that is busy
    return max(count, least)


def _count_of_choices(ids: fx.Node) -> Size | None:
    moves = (operator.getitem, aten.reshape, aten.flatten, aten.contiguous, aten.index.Tensor)
    while is_call(ids, *moves) or _is_plain_view(ids):
        is_sorted = is_call(ids.args[0], aten.sort) and ids.args[1] == 0
        ids = ids.args[0].args[0] if is_sorted else ids.args[0]
    if not is_call(ids, aten.topk, aten.argmax, aten.max.dim) or arguments(ids)["dim"] is None:
        return None
    scores = value(ids.args[0])
    return scores.shape[arguments(ids)["dim"]] if scores.is_floating_point() else None


def _is_plain_view(node: fx.Node) -> bool:
    return is_call(node, aten.squeeze, aten.unsqueeze, aten.view, aten.select, aten.detach) and is_view(node)


def follows_routing(node: fx.Node) -> bool:
    def routes(step: fx.Node) -> bool:
        is_choice = is_call(step, aten.eq.Scalar) and value(step.args[0]).dtype in (torch.int64, torch.int32)
        return is_choice or is_call(step, *_RANKINGS, aten.one_hot, aten.bincount)

    return any(map(routes, steps_to(node)))


def _amounts(node: fx.Node) -> list[float] | None:
    """Its value at each of `_AMOUNTS`, if it follows from a count of tokens."""
    if is_call(node, aten.sym_size, *_COUNTS):
        return [bool(each) for each in _AMOUNTS] if is_call(node, aten.any) else list(_AMOUNTS)
    if (ends := _place_among_ends(node)) is not None:
        return [each * (ends + 1) for each in _AMOUNTS]
    carriers = (operator.getitem, torch.Tensor.tolist, aten.item, aten.to, aten.unbind, aten.slice)
    if is_call(node, *carriers) or _is_plain_view(node):
        return _amounts(node.args[0])
    amounts = _amounts(node.args[0]) if node.args and node.all_input_nodes == [node.args[0]] else None
    if amounts and is_call(node, aten.logical_not, aten.bitwise_not):
        return [not each for each in amounts]
    compare = _COMPARISONS.get(getattr(node.target, "overloadpacket", None))
    return [compare(each, node.args[1]) for each in amounts] if amounts and compare else None


def _place_among_ends(node: fx.Node) -> int | None:
    """If it is one of the running totals of the experts' counts."""
    if not is_call(node, operator.getitem, aten.select.int):
        return None
    ends = node.args[0]
    while is_call(ends, torch.Tensor.tolist, aten.to, aten.unbind):
        ends = ends.args[0]
    is_total = is_call(ends, aten.cumsum) and value(ends).dim() == 1 and _amounts(ends.args[0]) == list(_AMOUNTS)
    return node.args[-1] % value(ends).shape[0] if is_total else None


def confirm_skips(graph: Graph, build: Callable[[], nn.Module], inputs: Callable[[Sizes], Any]) -> None:
    """Raises unless the module is seen to skip work, and to give what the graph does."""
    for make_alike in (_with_equal_rows, _with_equal_elements):
        args, kwargs = map_tensors(make_alike, inputs(graph.sizes.example))
        counter = _MatmulCounter()
        if not agrees_with_module(graph, build, args, kwargs, counter):
            raise NotCapturable("forward computes something else where an expert gets no token")
        if counter.count < len(list(graph.find(*_MATMULS))):
            return
    raise NotCapturable("what forward does depends on a tensor's values")


def _with_equal_rows(tensor: torch.Tensor) -> torch.Tensor:
    is_matrix = tensor.dim() > 1 and tensor.numel()
    return tensor.clone().copy_(tensor[(0,) * (tensor.dim() - 1)]) if is_matrix else tensor


def _with_equal_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Tokens may be integers, side by side in one row."""
    is_whole = not tensor.is_floating_point() and tensor.numel()
    return tensor.clone().fill_(tensor.max()) if is_whole else _with_equal_rows(tensor)


class _MatmulCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.overloadpacket in _MATMULS
        return func(*args, **(kwargs or {}))
