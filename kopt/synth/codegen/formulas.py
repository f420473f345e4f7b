"""What each pointwise ATen call computes, as a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.opcodes import Formula, Op, Type, constant, input_at, where
from kopt.synth.graph.ir import arguments, is_call, value

aten = torch.ops.aten

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
HALVES = FLOATS[1:]
# What kernels can read, and as what.
TYPES = {
    **dict.fromkeys(FLOATS, Type.FLOAT),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), Type.INT),
    torch.bool: Type.BOOL,
}
COMPARISONS = {aten.eq: Op.EQ, aten.ne: Op.NE, aten.lt: Op.LT, aten.le: Op.LE, aten.gt: Op.GT, aten.ge: Op.GE}
CASTS = (aten.to, aten._to_copy, aten.type_as)
_ROUNDINGS = {torch.float16: Op.ROUND_FP16, torch.bfloat16: Op.ROUND_BF16}


@dataclass(frozen=True)
class Pointwise:
    formula: Formula
    inputs: tuple[fx.Node, ...]  # the tensors that it reads


def pointwise_of(node: fx.Node, *, as_floats: bool = False) -> Pointwise | None:
    """None unless the call is pointwise and gives floats or booleans. With `as_floats`, every value is fp32."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    rule = _RULES.get(node.target) or _RULES.get(node.target.overloadpacket)
    if rule is None or node.target._schema.is_mutable or not isinstance(value(node), torch.Tensor):
        return None
    call = _Call(node, as_floats)
    try:
        formula = rule(call)
    except _Declined:
        return None
    # Integer arithmetic would not be exact in fp32, and a sum of booleans is their union.
    if not call.inputs or TYPES.get(value(node).dtype) is not formula.type or formula.type is Type.INT:
        return None
    return Pointwise(formula.to(Type.FLOAT) if as_floats else formula, tuple(call.inputs))


def is_pointwise(node: fx.Node) -> bool:
    return pointwise_of(node) is not None


def constant_of(item: Any) -> float | None:
    """The number behind a literal, or behind a tensor made from one."""
    if isinstance(item, int | float):
        return item
    if not is_call(item, aten.full.default) or item.args[0] or not isinstance(item.args[1], int | float):
        return None
    is_changed = any(getattr(getattr(user.target, "_schema", None), "is_mutable", False) for user in item.users)
    if is_changed or value(item).dtype not in (*FLOATS, torch.int64):
        return None
    return rounded(item.args[1], value(item).dtype) if value(item).is_floating_point() else int(item.args[1])


def rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(number), dtype=dtype, device="cpu").item() if dtype in HALVES else float(number)


class _Declined(Exception):
    """The call has an argument that no formula can stand for."""


class _Call:
    """Gives a call's arguments as formulas, by their names in its schema, and notes which tensors were asked for."""

    def __init__(self, node: fx.Node, as_floats: bool) -> None:
        self.node, self.as_floats = node, as_floats
        self.named = arguments(node)
        self.inputs: list[fx.Node] = []

    @property
    def x(self) -> Formula:
        return self[next(iter(self.named))]

    def __getitem__(self, name: str) -> Formula:
        item = self.named[name]
        if (number := constant_of(item)) is not None:
            return constant(number)
        tensor = value(item)
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in TYPES:
            raise _Declined
        if tensor.device != value(self.node).device:
            raise _Declined
        if item not in self.inputs:
            self.inputs.append(item)
        return input_at(self.inputs.index(item), Type.FLOAT if self.as_floats else TYPES[tensor.dtype])

    def times(self, name: str, formula: Formula) -> Formula:
        return formula if self.named[name] == 1 else self[name] * formula


def _clamped(x: Formula, low: Formula | float | None, high: Formula | float | None) -> Formula:
    x = x if low is None else Op.MAX(x, low)
    return x if high is None else Op.MIN(x, high)


def _in_type(x: Formula, dtype: torch.dtype) -> Formula:
    if dtype not in TYPES:
        raise _Declined
    if dtype not in HALVES:
        return x.to(TYPES[dtype])
    return constant(rounded(x.number, dtype)) if x.op is Op.CONSTANT else _ROUNDINGS[dtype](x)


def _divide(call: _Call) -> Formula:
    if call.named.get("rounding_mode") is not None:
        raise _Declined
    x, divisor = call.x, call["other"]
    return x * (1 / divisor.number) if divisor.op is Op.CONSTANT and 1e-30 < abs(divisor.number) < 1e30 else x / divisor


def _power(call: _Call) -> Formula:
    x, root = call.x, Op.SQRT(call.x)
    powers = {1: x, 2: x * x, 3: x * x * x, 0.5: root, -0.5: 1.0 / root, -1: 1.0 / x}
    exponent = call.named["exponent"]
    if isinstance(exponent, float) and math.isfinite(exponent) and exponent % 1 and exponent not in powers:
        return Op.EXP(Op.LOG(x) * exponent)
    if exponent not in powers:
        raise _Declined
    return powers[exponent]


def _power_of_number(call: _Call) -> Formula:
    base = call.named["self"]
    if not isinstance(base, int | float) or not 0 < base < math.inf or base == 1:
        raise _Declined
    return Op.EXP2(call["exponent"] * math.log2(base))


def _interpolate(call: _Call) -> Formula:
    """From the nearer end, so that both are exact."""
    start, end, weight = call.x, call["end"], call["weight"].to(Type.FLOAT)
    ahead, back = start + weight * (end - start), end - (end - start) * (1.0 - weight)
    if weight.op is Op.CONSTANT:
        return ahead if abs(weight.number) < 0.5 else back
    return where(abs(weight) < 0.5, ahead, back)


def _log_add_exp(call: _Call) -> Formula:
    x, y = call.x, call["other"]
    return Op.MAX(x, y) + Op.LOG1P(Op.EXP(where(Op.EQ(x, y), 0.0, -abs(x - y))))  # both may be infinite


def _compare(call: _Call) -> Formula:
    sides = [call.x, call["other"]]
    dtype = torch.result_type(*value([call.named["self"], call.named["other"]]))
    if dtype.is_floating_point:
        sides = [_in_type(each, dtype) for each in sides]  # two values may be equal in 16 bits, though not in fp32
    elif any(each.op is Op.CONSTANT and not _holds(dtype, each.number) for each in sides):
        raise _Declined
    return COMPARISONS[call.node.target.overloadpacket](*sides)


def _holds(dtype: torch.dtype, number: float) -> bool:
    return dtype == torch.bool or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _clone(call: _Call) -> Formula:
    if call.named["memory_format"] not in (None, torch.preserve_format):
        raise _Declined
    return call.x


def _unary(op: Op) -> Callable[[_Call], Formula]:
    return lambda call: op(call.x)


def _binary(op: Op) -> Callable[[_Call], Formula]:
    return lambda call: op(call.x, call["other"])


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_RULES: dict[Any, Callable[[_Call], Formula]] = {
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(CASTS, lambda c: _in_type(c.x, value(c.node).dtype)),
    **dict.fromkeys((aten.logical_and, aten.bitwise_and, aten.__and__), _binary(Op.AND)),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or, aten.__or__), _binary(Op.OR)),
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), lambda c: Op.EQ(c.x, 0)),
    **dict.fromkeys((aten.maximum, aten.max.other), _binary(Op.MAX)),
    **dict.fromkeys((aten.minimum, aten.min.other), _binary(Op.MIN)),
    **dict.fromkeys(
        (aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar),
        lambda c: where(c.x, c["self"], c["other"]),
    ),
    aten.abs: _unary(Op.ABS),
    aten.add: lambda c: c.x + c.times("alpha", c["other"]),
    aten.addcdiv: lambda c: c.x + c.times("value", c["tensor1"] / c["tensor2"]),
    aten.addcmul: lambda c: c.x + c.times("value", c["tensor1"] * c["tensor2"]),
    aten.celu: lambda c: where(c.x > 0, c.x, c["alpha"] * Op.EXPM1(c.x / c["alpha"])),
    aten.clamp: lambda c: _clamped(c.x, *(None if c.named[end] is None else c[end] for end in ("min", "max"))),
    aten.clamp_max: lambda c: Op.MIN(c.x, c["max"]),
    aten.clamp_min: lambda c: Op.MAX(c.x, c["min"]),
    aten.clone: _clone,
    aten.cos: _unary(Op.COS),
    aten.div: _divide,
    aten.elu: lambda c: c.times("scale", where(c.x > 0, c.x, c["alpha"] * Op.EXPM1(c.times("input_scale", c.x)))),
    aten.erf: _unary(Op.ERF),
    aten.exp: _unary(Op.EXP),
    aten.exp2: _unary(Op.EXP2),
    aten.expm1: _unary(Op.EXPM1),
    aten.gelu: lambda c: Op.GELU_TANH(c.x) if c.named["approximate"] == "tanh" else Op.GELU(c.x),
    aten.hardshrink: lambda c: where(abs(c.x) <= c["lambd"], 0.0, c.x),
    aten.hardsigmoid: _unary(Op.HARDSIGMOID),
    aten.hardswish: lambda c: c.x * Op.HARDSIGMOID(c.x),
    aten.hardtanh: lambda c: _clamped(c.x, c["min_val"], c["max_val"]),
    aten.leaky_relu: lambda c: where(c.x > 0, c.x, c.x * c["negative_slope"]),
    aten.lerp: _interpolate,
    aten.log: _unary(Op.LOG),
    aten.log1p: _unary(Op.LOG1P),
    aten.log_sigmoid: lambda c: -Op.SOFTPLUS(-c.x, 20.0),
    aten.logaddexp: _log_add_exp,
    aten.masked_fill: lambda c: where(c["mask"], c["value"], c.x),
    aten.mish: _unary(Op.MISH),
    aten.mul: _binary(Op.MUL),
    aten.neg: _unary(Op.NEG),
    aten.pow.Scalar: _power_of_number,
    aten.pow.Tensor_Scalar: _power,
    aten.reciprocal: lambda c: 1.0 / c.x,
    aten.relu: lambda c: Op.MAX(c.x, 0.0),
    aten.relu6: lambda c: _clamped(c.x, 0.0, 6.0),
    aten.rsqrt: lambda c: 1.0 / Op.SQRT(c.x),
    aten.rsub: lambda c: c["other"] - c.times("alpha", c.x),
    aten.selu: lambda c: _SELU_SCALE * where(c.x > 0, c.x, _SELU_ALPHA * Op.EXPM1(c.x)),
    aten.sigmoid: _unary(Op.SIGMOID),
    aten.silu: lambda c: c.x * Op.SIGMOID(c.x),
    aten.sin: _unary(Op.SIN),
    aten.softplus: lambda c: Op.SOFTPLUS(c.x * c["beta"], c["threshold"]) / c["beta"],
    aten.softshrink: lambda c: c.x - _clamped(c.x, -c["lambd"], c["lambd"]),
    aten.sqrt: _unary(Op.SQRT),
    aten.square: lambda c: c.x * c.x,
    aten.sub: lambda c: c.x - c.times("alpha", c["other"]),
    aten.tanh: _unary(Op.TANH),
    aten.threshold: lambda c: where(c.x <= c["threshold"], c["value"], c.x),
}
