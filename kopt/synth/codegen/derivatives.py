"""Reverse-mode derivatives of formulas, with PyTorch's choices where a function has a corner."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from kopt.synth.codegen.opcodes import Formula, Op, Type, where

# The share of the gradient that a value gets where it equals a bound. `maximum` and `minimum` give each side half.
_SHARE_AT_BOUND = {
    **dict.fromkeys(("relu", "relu6", "hardtanh"), 0.0),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "softshrink"), 1.0),
}


def pullback(formula: Formula, position: int, cotangent: Formula, operation: str = "") -> Formula | None:
    """The gradient of the input at `position`, or None if it has none. `operation` names the formula's ATen call."""
    if formula.type is not Type.FLOAT or formula.op is Op.CONSTANT:
        return None
    if formula.op is Op.INPUT:
        return cotangent if formula.number == position else None
    gradients = _gradients(formula, cotangent, _SHARE_AT_BOUND.get(operation, 0.5))
    terms = (pullback(each, position, own, operation) for each, own in zip(formula.args, gradients, strict=True) if own)
    found = [each for each in terms if each]
    return reduce(Op.ADD, found) if found else None


def _gradients(y: Formula, g: Formula, share: float) -> tuple[Formula | None, ...]:
    """Of each of the last opcode's arguments."""
    a, b = y.args[0], y.args[-1]
    match y.op:
        case Op.ADD:
            return g, g
        case Op.SUB:
            return g, -g
        case Op.MUL:
            return g * b, g * a
        case Op.DIV:
            return g / b, -g * (y / b)
        case Op.MAX:
            return _if_greater(a, b, g, share), _if_greater(b, a, g, 1 - share)
        case Op.MIN:
            return _if_greater(b, a, g, share), _if_greater(a, b, g, 1 - share)
        case Op.WHERE:
            return None, where(a, g, 0.0), where(a, 0.0, g)
        case Op.CHECKED:
            return None, g
        case Op.SOFTPLUS:
            return where(a > b, g, g * Op.SIGMOID(a)), None
        case Op.CONVERT | Op.ROUND_FP16 | Op.ROUND_BF16:
            return (g,)
    return (g * _SLOPES[y.op](a, y),)


def _if_greater(a: Formula, b: Formula, g: Formula, share: float) -> Formula:
    if share in (0, 1):
        return where(a < b if share else a <= b, 0.0, g)
    return where(a < b, 0.0, where(Op.EQ(a, b), g * share, g))


def _mish_slope(x: Formula, _: Formula) -> Formula:
    gate = Op.TANH(Op.SOFTPLUS(x, 20.0))
    return gate + x * Op.SIGMOID(x) * (1.0 - gate * gate)


def _gelu_tanh_slope(x: Formula, _: Formula) -> Formula:
    scale = 2 * math.sqrt(2 / math.pi)
    gate = Op.SIGMOID(scale * (x + 0.044715 * x * x * x))
    return gate + x * gate * (1.0 - gate) * (scale * (1.0 + 3 * 0.044715 * x * x))


_SLOPES: dict[Op, Callable[[Formula, Formula], Formula | float]] = {  # from the argument and the result
    Op.NEG: lambda x, y: -1.0,
    Op.ABS: lambda x, y: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    Op.SQRT: lambda x, y: 0.5 / y,
    Op.EXP: lambda x, y: y,
    Op.EXP2: lambda x, y: y * math.log(2),
    Op.EXPM1: lambda x, y: Op.EXP(x),
    Op.LOG: lambda x, y: 1.0 / x,
    Op.LOG1P: lambda x, y: 1.0 / (1.0 + x),
    Op.SIN: lambda x, y: Op.COS(x),
    Op.COS: lambda x, y: -Op.SIN(x),
    Op.ERF: lambda x, y: Op.EXP(-x * x) * (2 / math.sqrt(math.pi)),
    Op.TANH: lambda x, y: 1.0 - y * y,
    Op.SIGMOID: lambda x, y: y * (1.0 - y),
    Op.HARDSIGMOID: lambda x, y: where(abs(x) < 3, 1 / 6, 0.0),
    Op.MISH: _mish_slope,
    Op.GELU: lambda x, y: 0.5 * (1.0 + Op.ERF(x * 0.5**0.5)) + x * Op.EXP(-0.5 * x * x) * (2 * math.pi) ** -0.5,
    Op.GELU_TANH: _gelu_tanh_slope,
}
