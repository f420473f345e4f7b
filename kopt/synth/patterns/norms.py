"""Norms over the last dimension: RMS, layer and their kin, built in or written out, with any casts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, FLOATS, pointwise_of
from kopt.synth.codegen.opcodes import Formula, Op, X, Y
from kopt.synth.elements.reader import is_widening
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.sizes import is_fixed

aten = torch.ops.aten

_BUILT_IN = (aten.layer_norm, aten.rms_norm)
_SPREADS = (aten.var, aten.std)
_LENGTHS = (aten.linalg_vector_norm, aten.norm, aten.linalg_norm.default)
_RESHAPES = (aten.unsqueeze, aten.reshape, aten.expand, aten.expand_as)


@dataclass(frozen=True)
class Norm:
    """`d * scale(mean(d * d)) * gain + bias`, where `d` is `source`, less its mean if the norm is centred."""

    source: fx.Node
    result: fx.Node
    calls: tuple[fx.Node, ...]  # in order. Only the result is read by others
    is_centred: bool
    scale: Formula  # such as `1 / sqrt(X + eps)`
    gain: fx.Node | None = None  # it broadcasts to the source, as the bias does
    bias: fx.Node | None = None

    @property
    def operands(self) -> list[fx.Node]:
        return [each for each in (self.gain, self.bias) if each is not None]


def find_norms(graph: Graph, among: Collection[fx.Node] | None = None) -> dict[fx.Node, Norm]:
    """By their sources. Of several norms of one tensor, only the first is listed. They reduce `among` these."""
    found: dict[fx.Node, Norm] = {}
    written = graph.written_storages()
    for node in graph.find(*_BUILT_IN, *_SPREADS, *_LENGTHS, aten.mean.dim, aten.sum.dim_IntList):
        tensor = value(node.args[0])
        if among is not None and node not in among:
            continue
        if tensor.dtype not in FLOATS or not tensor.dim() or not is_fixed(tensor.shape[-1]) or tensor.shape[-1] < 2:
            continue
        norm = _built_in(node) if is_call(node, *_BUILT_IN) else _written_out(node)
        if norm is None:
            continue
        norm = _with_what_follows(_from_narrowest(norm))
        is_closed = all(user in norm.calls for each in norm.calls[:-1] for user in each.users)
        is_changed = any(storages(each) & written for each in norm.calls)
        if is_closed and not is_changed and graph.can_delay_all(norm.calls[:-1], norm.result):
            found.setdefault(norm.source, norm)
    return found


def _built_in(node: fx.Node) -> Norm | None:
    named = arguments(node)
    if len(named["normalized_shape"]) != 1:
        return None
    eps = torch.finfo(torch.float32).eps if named["eps"] is None else named["eps"]
    scale, is_centred = 1.0 / Op.SQRT(X + eps), is_call(node, aten.layer_norm)
    return Norm(node.args[0], node, (node,), is_centred, scale, named["weight"], named.get("bias"))


def _written_out(reduction: fx.Node) -> Norm | None:
    if not _is_over_rows(reduction) or (start := _measure(reduction)) is None:
        return None
    reduced, scale, calls = start
    source, is_centred, centring = _centring(reduced)
    is_centred = is_centred or is_call(reduction, *_SPREADS)
    calls += [reduction, *centring]
    # What follows is one number a row, until it meets the row again.
    node = reduction
    while (user := only_user(node)) is not None:
        call = pointwise_of(user)
        if call is not None and len(call.inputs) == 2:
            break
        if call is not None and not is_call(user, *CASTS):
            scale = _of(call.formula, scale)
        elif not is_call(user, *CASTS, *_RESHAPES):
            return None
        node = user
        calls.append(user)
    shape = value(source).shape
    if user is None or call is None or value(node).shape[:-1] != shape[:-1] or value(user).shape != shape:
        return None
    if call.formula == X / Y and call.inputs[1] is node:
        scale = 1.0 / scale
    elif call.formula != X * Y:
        return None
    [scaled] = (each for each in call.inputs if each is not node)
    gain = None
    if (pair := _beside_vector(scaled, X * Y, shape)) is not None and _centring(scaled)[0] is not source:
        calls.append(scaled)
        scaled, gain = pair
    other_source, is_also_centred, centring = _centring(scaled)
    if other_source is not source or is_also_centred != is_centred:
        return None
    return Norm(source, user, tuple(sorted({*calls, *centring, user})), is_centred, scale, gain)


def _is_over_rows(reduction: fx.Node) -> bool:
    dims = arguments(reduction).get("dim")
    dims, rank = [dims] if isinstance(dims, int) else dims, value(reduction.args[0]).dim()
    return dims is not None and [each % rank for each in dims] == [rank - 1]


def _measure(reduction: fx.Node) -> tuple[fx.Node, Formula, list[fx.Node]] | None:
    """The tensor whose squares it sums, its result as a formula of their mean, and the calls before it."""
    named, reduced = arguments(reduction), reduction.args[0]
    width = value(reduced).shape[-1]
    if is_call(reduction, *_SPREADS):
        correction = named.get("unbiased", named.get("correction"))
        freedom = width - (1 if correction is None else correction)
        variance = X if freedom == width else X * (width / max(freedom, 1))
        return (reduced, Op.SQRT(variance) if is_call(reduction, aten.std) else variance, []) if freedom > 0 else None
    if is_call(reduction, *_LENGTHS):
        return (reduced, Op.SQRT(X * width), []) if named.get("ord", named.get("p")) in (2, None) else None
    square, casts = _before_widening(reduced)
    call = pointwise_of(square)
    if call is None or call.formula != X * X:
        return None
    return call.inputs[0], X if is_call(reduction, aten.mean) else X * width, [square, *casts]


def _before_widening(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    casts = []
    while is_widening(node):
        casts.append(node)
        node = node.args[0]
    return node, casts


def _centring(node: fx.Node) -> tuple[fx.Node, bool, list[fx.Node]]:
    """The tensor that `node` is, or is once centred; whether it is centred; and the calls between the two."""
    node, calls = _before_widening(node)
    call = pointwise_of(node)
    if call is None or call.formula != X - Y:
        return node, False, calls
    (source, casts), mean, reshapes = _before_widening(call.inputs[0]), call.inputs[1], []
    while is_call(mean, *_RESHAPES, *CASTS):
        reshapes.append(mean)
        mean = mean.args[0]
    is_aligned = value(call.inputs[1]).shape[:-1] == value(source).shape[:-1]
    if not is_call(mean, aten.mean.dim) or not _is_over_rows(mean) or not is_aligned:
        return node, False, calls
    averaged, more = _before_widening(mean.args[0])
    if averaged is not source:
        return node, False, calls
    return source, True, [*calls, node, *casts, mean, *reshapes, *more]


def _of(outer: Formula, inner: Formula) -> Formula:
    return inner if outer.op is Op.INPUT else replace(outer, args=tuple(_of(each, inner) for each in outer.args))


def _beside_vector(node: fx.Node, formula: Formula, shape: torch.Size) -> tuple[fx.Node, fx.Node] | None:
    """If `node` combines a tensor of this shape with a vector, or with a vector for each head: those two."""
    call = pointwise_of(node)
    if call is None or call.formula != formula or value(node).shape != shape:
        return None
    for whole, vector in (call.inputs, call.inputs[::-1]):
        tensor = value(vector)
        is_vector = tensor.shape[-1:] == shape[-1:] and (tensor.numel() == shape[-1] or tensor.dim() == 2 < len(shape))
        if value(whole).shape == shape and is_vector and tensor.dtype in FLOATS and _is_state(vector):
            return whole, vector
    return None


def _is_state(node: fx.Node) -> bool:
    """With one token, the activations are vectors too."""
    return bool(node.meta.get("kind") == "state" or node.meta.get("once")) or (
        bool(node.all_input_nodes) and is_call(node, *CASTS, *_RESHAPES) and _is_state(node.args[0])
    )


def _from_narrowest(norm: Norm) -> Norm:
    """It starts before a cast to fp32, unless others read that cast."""
    source, calls = norm.source, set(norm.calls)
    while is_widening(source) and calls.issuperset(source.users):
        calls.add(source)
        source = source.args[0]
    for cast in [each for each in source.users if each in calls and is_widening(each)]:
        if not calls.issuperset(cast.users):
            return replace(norm, source=cast, calls=tuple(sorted(calls - {cast})))
    return replace(norm, source=source, calls=tuple(sorted(calls)))


def _with_what_follows(norm: Norm) -> Norm:
    shape = value(norm.result).shape
    while (user := only_user(norm.result)) is not None:
        longer = replace(norm, result=user, calls=(*norm.calls, user))
        gain, bias = (_beside_vector(user, formula, shape) for formula in (X * Y, X + Y))
        if is_call(user, *CASTS) and user.args[0] is norm.result and pointwise_of(user) and value(user).dtype in FLOATS:
            norm = longer
        elif gain and gain[0] is norm.result and norm.gain is None and norm.bias is None:
            norm = replace(longer, gain=gain[1])
        elif bias and bias[0] is norm.result and norm.bias is None:
            norm = replace(longer, bias=bias[1])
        else:
            break
    return norm
