"""What each ATen call means, as a function from fields to a field."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, COMPARISONS, TYPES, constant_of, pointwise_of
from kopt.synth.codegen.opcodes import Op, Type, X, Y, Z, where
from kopt.synth.graph.ir import arguments, is_call, value
from kopt.synth.kernels.reduction import expressions
from kopt.synth.kernels.reduction.expressions import Unsupported
from kopt.synth.kernels.reduction.fields import Field, align, averaged, combine

aten = torch.ops.aten

_SMALL_INTEGER = 2**24


class Call:
    """One call's arguments by name, with each tensor as a field."""

    def __init__(self, node: fx.Node, field_of: Callable[[fx.Node], Any]) -> None:
        self.node, self.field_of = node, field_of
        self.named = {} if node.target is operator.getitem else arguments(node)

    def __getitem__(self, name: str) -> Any:
        item = self.named.get(name)
        return self.field_of(item) if isinstance(item, fx.Node) else item

    @property
    def x(self) -> Any:
        return self.field_of(self.node.args[0])

    @property
    def shape(self) -> tuple[int, ...]:
        result = value(self.node)
        return tuple((result[0] if isinstance(result, tuple | list) else result).shape)

    @property
    def positions(self) -> list[int]:
        """The dimensions that the `dim` argument names: all of them, if it names none."""
        given = self["dim"]
        return [given] if isinstance(given, int) else list(given or range(len(self.x.dims)))


Rule = Callable[[Call], Any]
RULES: dict[Any, Rule] = {}
ANCHORS: set[Any] = set()  # the calls that are worth a kernel


def rule(*targets: Any, anchor: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(targets, function))
        ANCHORS.update(targets if anchor else ())
        return function

    return register


def rule_for(node: fx.Node) -> Rule | None:
    if node.op != "call_function" or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
        return None
    found = RULES.get(node.target) or RULES.get(getattr(node.target, "overloadpacket", None))
    return _pointwise if pointwise_of(node, as_floats=True) else found


def does_arithmetic(node: fx.Node) -> bool:
    """Unlike a view or a cast."""
    return rule_for(node) not in (_item, _reshape, _permute, _expand, _broadcast) and not is_call(node, *CASTS)


def lower(node: fx.Node, field_of: Callable[[fx.Node], Any]) -> Field | list[Field]:
    found = rule_for(node)
    if found is None:
        raise Unsupported(f"no rule for {node.target}")
    return found(Call(node, field_of))


def _pointwise(call: Call) -> Field:
    found = pointwise_of(call.node, as_floats=True)
    assert found is not None
    if is_call(call.node, *COMPARISONS) and any(TYPES[each.dtype] is Type.INT for each in value(found.inputs)):
        # Rounding to fp32 keeps an integer's order against a small number, but not against another integer.
        other = constant_of(call.named["other"])
        if other is None or abs(other) >= _SMALL_INTEGER:
            raise Unsupported("a comparison that fp32 cannot repeat")
    return combine(found.formula, *map(call.field_of, found.inputs))


@rule(operator.getitem)
def _item(call: Call) -> Field:
    results = call.x
    if not isinstance(results, list) or call.node.args[1] >= len(results):
        raise Unsupported("indices are wanted")
    return results[call.node.args[1]]


@rule(aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.view_as, aten.reshape_as)
@rule(aten.contiguous, aten.clone)
def _reshape(call: Call) -> Field:
    return call.x.reshape(call.shape)


@rule(aten.permute, aten.transpose.int)
def _permute(call: Call) -> Field:
    order = call["dims"] or list(range(len(call.shape)))
    if order and call["dim0"] is not None:
        order[call["dim0"]], order[call["dim1"]] = order[call["dim1"]], order[call["dim0"]]
    return call.x.permute(order)


@rule(aten.expand, aten.expand_as)
def _expand(call: Call) -> Field:
    return call.x.expand(call.shape)


@rule(aten.broadcast_tensors)
def _broadcast(call: Call) -> list[Field]:
    return [call.field_of(each).expand(call.shape) for each in call.node.args[0]]


@rule(aten.flip)
def _flip(call: Call) -> Field:
    return call.x.flip(call["dims"]) if call.shape else call.x


@rule(aten.sum, anchor=True)
def _sum(call: Call) -> Field:
    return call.x.reduce("sum", call.positions)[0].reshape(call.shape)


@rule(aten.mean, anchor=True)
def _mean(call: Call) -> Field:
    return call.x.mean(call.positions).reshape(call.shape)


@rule(aten.amax, aten.amin, aten.max.default, aten.min.default, aten.max.dim, aten.min.dim, anchor=True)
def _extreme(call: Call) -> Field | list[Field]:
    kind = "max" if is_call(call.node, aten.amax, aten.max) else "min"
    result = call.x.reduce(kind, call.positions)[0].reshape(call.shape)
    return [result] if is_call(call.node, aten.max.dim, aten.min.dim) else result


def moments(x: Field, positions: Sequence[int], correction: float = 0) -> tuple[Field, Field]:
    """The mean and the variance."""
    _, mean, squares = x.reduce("moments", positions)
    freedom = expressions.count(x.axes) // expressions.count(mean.axes) - correction
    if freedom <= 0:
        raise Unsupported("too few elements for a variance")
    return mean, Field(averaged(squares.expr, freedom), squares.dims)


@rule(aten.var, aten.std, aten.var_mean, aten.std_mean, anchor=True)
def _spread(call: Call) -> Field | list[Field]:
    correction = call.named.get("unbiased", call["correction"])
    mean, spread = moments(call.x, call.positions, 1 if correction is None else correction)
    if is_call(call.node, aten.std, aten.std_mean):
        spread = combine(Op.SQRT(X), spread)
    results = [spread.reshape(call.shape), mean.reshape(call.shape)]
    return results if is_call(call.node, aten.var_mean, aten.std_mean) else results[0]


def vector_norm(x: Field, order: Any, positions: Sequence[int]) -> Field:
    if order in (2, None):
        return combine(Op.SQRT(X), combine(X * X, x).reduce("sum", positions)[0])
    if order in (1, math.inf, -math.inf):
        kind = {1: "sum", math.inf: "max", -math.inf: "min"}[order]
        return combine(abs(X), x).reduce(kind, positions)[0]
    raise Unsupported(f"a norm of order {order}")


@rule(aten.linalg_vector_norm, aten.norm, aten.frobenius_norm, aten.linalg_norm.default, anchor=True)
def _norm(call: Call) -> Field:
    order = call.named.get("ord", call["p"])
    if is_call(call.node, aten.linalg_norm) and order is not None and len(call.positions) != 1:
        raise Unsupported("a matrix norm")
    return vector_norm(call.x, order, call.positions).reshape(call.shape)


@rule(aten.logsumexp, anchor=True)
def _logsumexp(call: Call) -> Field:
    top, total = call.x.reduce("exponents", call.positions)
    return combine(where(Op.EQ(abs(X), math.inf), X, X + Op.LOG(Y)), top, total).reshape(call.shape)


@rule(aten.softmax.int, aten._softmax, anchor=True)
def _softmax(call: Call) -> Field:
    top, total = call.x.reduce("exponents", call.positions)
    return combine(Op.EXP(X - Y) * Z, call.x, top, combine(1.0 / X, total))


@rule(aten.log_softmax.int, aten._log_softmax, anchor=True)
def _log_softmax(call: Call) -> Field:
    top, total = call.x.reduce("exponents", call.positions)
    return combine(X - Y - Z, call.x, top, combine(Op.LOG(X), total))


@rule(aten.cumsum, aten.cumprod, anchor=True)
def _scan(call: Call) -> Field:
    axes = call.x.axes_of(call.positions) if call.shape else []
    if len(axes) != 1 or axes[0] not in call.x.expr.free:
        raise Unsupported("a scan along no axis, or along several")
    kind = "sum" if is_call(call.node, aten.cumsum) else "prod"
    return Field(expressions.make("scan", (kind, False), [call.x.expr], axes), call.x.dims)


def _standardised(x: Field, mean: Field, variance: Field, eps: float) -> Field:
    scale = combine(1.0 / Op.SQRT(X + eps), variance)
    return combine((X - Y) * Z, x, mean, scale)


def _affine(call: Call, x: Field, shape: Sequence[int]) -> Field:
    for name, formula in (("weight", X * Y), ("bias", X + Y)):
        if call[name] is not None:
            x = combine(formula, x, call[name].reshape(shape))
    return x


def _channel_shape(call: Call) -> list[int]:
    return [call.shape[1], *[1] * (len(call.shape) - 2)]


@rule(aten.layer_norm, anchor=True)
def _layer_norm(call: Call) -> Field:
    shape = call["normalized_shape"]
    return _affine(call, _standardised(call.x, *moments(call.x, range(-len(shape), 0)), call["eps"]), shape)


@rule(aten.rms_norm, anchor=True)
def _rms_norm(call: Call) -> Field:
    shape = call["normalized_shape"]
    eps = torch.finfo(torch.float32).eps if call["eps"] is None else call["eps"]
    power = combine(X * X, call.x).mean(range(-len(shape), 0))
    scale = combine(1.0 / Op.SQRT(X + eps), power)
    return _affine(call, combine(X * Y, call.x, scale), shape)


@rule(aten.group_norm, anchor=True)
def _group_norm(call: Call) -> Field:
    groups = call.x.reshape([call.shape[0], call["num_groups"], math.prod(call.shape[1:]) // call["num_groups"]])
    result = _standardised(groups, *moments(groups, [2]), call["eps"]).reshape(call.shape)
    return _affine(call, result, _channel_shape(call))


@rule(aten.batch_norm, aten.instance_norm, anchor=True)
def _channel_norm(call: Call) -> Field:
    shape, spatial = _channel_shape(call), range(2, len(call.shape))
    running = [call[name].reshape(shape) for name in ("running_mean", "running_var") if call[name] is not None]
    if not (call["training"] or call["use_input_stats"]):
        mean, variance = running
    elif is_call(call.node, aten.instance_norm):
        if running:
            raise Unsupported("an instance norm that tracks its statistics")
        mean, variance = moments(call.x, spatial)
    else:
        mean, variance = moments(call.x, [0, *spatial])
        momentum = call["momentum"]
        for old, seen in zip(running, moments(call.x, [0, *spatial], correction=1), strict=False):
            new = combine(X * (1 - momentum) + Y * momentum, old, seen)
            parts = align([mean, old, new])
            mean = Field(expressions.make("update", args=[each.expr for each in parts]), parts[0].dims)
    return _affine(call, _standardised(call.x, mean, variance, call["eps"]), shape)


def _pooled(call: Call, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Field:
    x, first = call.x, len(call.shape) - len(sizes)
    for at, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True), first):
        if (call.shape[at] - 1) * stride + (size - 1) * dilation >= x.shape[at]:
            raise Unsupported("a window leaves the tensor")
        x = x.windows(at, size, stride, dilation, call.shape[at])
    windows = range(-len(sizes), 0)
    return (x.reduce("max", windows)[0] if "max" in call.node.target.__name__ else x.mean(windows)).reshape(call.shape)


def _pool_rank(call: Call) -> int:
    return int(call.node.target.overloadpacket.__name__[-2])


@rule(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d)
def _pool(call: Call) -> Field:
    def each(given: Any) -> list[int]:
        numbers = [given] if isinstance(given, int) else list(given)
        return numbers * (_pool_rank(call) // len(numbers))

    if any(each(call["padding"])) or call["divisor_override"]:
        raise Unsupported("a padded pool")
    sizes = each(call["kernel_size"])
    return _pooled(call, sizes, each(call["stride"] or sizes), each(call["dilation"] or 1))


@rule(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d, anchor=True)
def _adaptive_pool(call: Call) -> Field:
    rank = _pool_rank(call)
    pairs = list(zip(call.x.shape[-rank:], call.shape[-rank:], strict=True))
    if any(before % after for before, after in pairs):
        raise Unsupported("windows of unequal sizes")
    sizes = [before // after for before, after in pairs]
    return _pooled(call, sizes, sizes, [1] * rank)
