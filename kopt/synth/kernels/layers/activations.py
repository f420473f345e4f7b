"""Cheaper forms of activations for results of 16 bits. An epilogue can otherwise take as long as its matmul."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.elements.values import Kind, Value, make

_ARITHMETIC: dict[Op | Kind, Callable[..., float]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.TANH: math.tanh,
    Op.ERF: math.erf,
}
_GELUS: dict[Op | Kind, Callable[[float], float]] = {
    Op.GELU: lambda x: 0.5 * x * (1 + math.erf(x / math.sqrt(2))),
    Op.GELU_TANH: lambda x: 0.5 * x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
_POINTS = (-1e4, -30.0, -5.0, -3.1, -2.2, -1.3, -0.6, -0.1, 0.0, 0.2, 0.7, 1.1, 1.9, 2.8, 4.0, 30.0, 1e4)
_DEEPEST = 10  # calls between a written-out GELU's result and its argument


def cheaper(item: Value) -> Value | None:
    """For a sigmoid, and for a GELU, built in or written out in any order."""
    if item.op is Op.SIGMOID:
        return make(Kind.TILE, Type.FLOAT, item.args, "sigmoid_by_root({})")
    found = (item.op, item.args[0]) if item.op in _GELUS else _written_out(item) if item.op is Op.MUL else None
    if found is None:
        return None
    return make(Kind.TILE, Type.FLOAT, [found[1]], f"gelu_in_16_bits({{}}, {found[0] is Op.GELU_TANH})")


def _written_out(product: Value) -> tuple[Op | Kind, Value] | None:
    """Its argument is one of its factors. These functions are smooth, so a few points tell them apart."""
    for x in _factors(product):
        results = [_evaluated(product, x, point, _DEEPEST) for point in _POINTS]
        for op, function in _GELUS.items():
            if all(abs(result - function(point)) < 1e-6 for point, result in zip(_POINTS, results, strict=True)):
                return op, x
    return None


def _factors(item: Value) -> list[Value]:
    inner = [each for part in item.args for each in _factors(part)] if item.op is Op.MUL else []
    return [] if item.is_constant else [item, *inner]


def _evaluated(item: Value, x: Value, point: float, depth: int) -> float:
    """NaN if it reads anything but `x`."""
    if item is x or item.is_constant:
        return point if item is x else item.detail
    if item.op not in _ARITHMETIC or not depth:
        return math.nan
    return _ARITHMETIC[item.op](*(_evaluated(each, x, point, depth - 1) for each in item.args))
