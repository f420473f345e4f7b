"""Early-exit rules: comparisons of metrics with numbers, joined by `and`, `or` and brackets."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kopt.parsing import parse_expression

_COMPARISONS: dict[type[ast.cmpop], Callable[[float, float], bool]] = {
    ast.GtE: operator.ge,
    ast.Gt: operator.gt,
    ast.LtE: operator.le,
    ast.Lt: operator.lt,
    ast.Eq: operator.eq,
}


@dataclass(frozen=True)
class Condition:
    metric: str
    compare: Callable[[float, float], bool]
    threshold: float

    def met_by(self, metrics: Mapping[str, float]) -> list[str]:
        """The metrics through which it holds; none if it does not. A missing metric does not meet its condition."""
        holds = self.metric in metrics and self.compare(metrics[self.metric], self.threshold)
        return [self.metric] if holds else []


@dataclass(frozen=True)
class Joined:
    parts: tuple[Condition | Joined, ...]
    needs_all: bool

    def met_by(self, metrics: Mapping[str, float]) -> list[str]:
        met = [part.met_by(metrics) for part in self.parts]
        return [] if self.needs_all and not all(met) else [metric for each in met for metric in each]


def parse_rule(text: str) -> Condition | Joined:
    """An empty rule never holds. Raises ValueError."""
    if not text.strip():
        return Joined((), needs_all=False)
    try:
        return _read(parse_expression(f"({text}\n)"))
    except (SyntaxError, ValueError, RecursionError):
        raise ValueError(f"{text!r} is not a rule like 'some.metric >= 90 or (other < 5 and third > 1)'") from None


def _read(node: ast.expr) -> Condition | Joined:
    match node:
        case ast.BoolOp(op=joint, values=parts):
            return Joined(tuple(map(_read, parts)), needs_all=isinstance(joint, ast.And))
        case ast.Compare(
            left=ast.Name() | ast.Attribute() as metric,
            ops=[comparison],
            comparators=[ast.Constant(value=int(threshold) | float(threshold))],
        ) if type(comparison) in _COMPARISONS:
            return Condition(ast.unparse(metric), _COMPARISONS[type(comparison)], threshold)
    raise ValueError
