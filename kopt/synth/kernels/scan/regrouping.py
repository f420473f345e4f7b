"""Moves factors out of the products that a step computes for every element of a state."""

from __future__ import annotations

import math
from collections.abc import Collection

from kopt.synth.codegen.opcodes import Formula, Op, X, Y
from kopt.synth.kernels.scan.step import TIME, Kind, Scan, Value


def regrouped(scan: Scan, inner: Collection[int]) -> Scan:
    """A thread holds several elements along the `inner` axes, so what lacks those is cheap."""

    def change(value: Value) -> Value:
        if value.formula == Op.EXP(X):
            for rate, time in _factors(value.args[0]):
                if TIME in time.axes - rate.axes:
                    return _applied(Op.EXP2(X), "exp", _product(time, _applied(X * math.log2(math.e), "rate", rate)))
        for gate, outer_product in _factors(value):
            for narrow, wide in _factors(outer_product):
                is_outer = not narrow.axes <= wide.axes and not wide.axes.isdisjoint(inner)
                if is_outer and (gate.axes | narrow.axes).isdisjoint(inner):
                    return _product(_product(gate, narrow), wide)
        return value

    return scan.mapped(change)


def _factors(value: Value) -> list[tuple[Value, ...]]:
    """Of a plain product, in both orders."""
    return [value.args, value.args[::-1]] if value.formula == X * Y else []


def _product(first: Value, second: Value) -> Value:
    return _applied(X * Y, "mul", first, second)


def _applied(formula: Formula, name: str, *args: Value) -> Value:
    return Value(Kind.APPLY, frozenset().union(*(each.axes for each in args)), args, formula, name=name)
