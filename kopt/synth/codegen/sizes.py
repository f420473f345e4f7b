"""Writes sizes as text, which means the same on the host and in a kernel. Free symbols become arguments there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter

from kopt.synth.graph.shapes import leaves_of
from kopt.synth.graph.sizes import SYMBOLIC, expression_of


def emit_tuple(texts: Iterable[str]) -> str:
    items = list(texts)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def emit_size(size: Any, names: Mapping[Any, str] | None = None) -> str:
    """A size, a condition on sizes, or a tuple of sizes. The text needs no brackets, wherever it is put.

    `names` stand for some of the symbols.
    """
    if isinstance(size, tuple | list):
        return emit_tuple(emit_size(each, names) for each in size)
    expression = expression_of(size)
    if not isinstance(expression, sympy.Basic):
        return repr(expression)
    text = _Printer(size.node.shape_env if isinstance(size, SYMBOLIC) else None, names or {}).doprint(expression)
    return text if expression.is_Atom else f"({text})"


def symbols_in(*items: Any) -> tuple[str, ...]:
    """The free symbols of these sizes, and of the layouts of these tensors or nodes."""
    symbols: set[Any] = set()
    for item in leaves_of(fx.node.map_arg(items, lambda node: node.meta["val"])):
        sizes = (*item.shape, *item.stride()) if isinstance(item, torch.Tensor) else (item,)
        symbols.update(*(size.node.expr.free_symbols for size in sizes if isinstance(size, SYMBOLIC)))
    return tuple(sorted(map(str, symbols)))


class _Printer(PythonPrinter):
    """In a kernel, `//` and `%` round toward zero, so what they divide is first moved above it."""

    def __init__(self, env: Any, names: Mapping[Any, str]) -> None:
        super().__init__()
        self.env, self.names = env, names

    def _print_Symbol(self, symbol: Any) -> str:
        return self.names.get(symbol, symbol.name)

    def _print_FloorDiv(self, expression: Any) -> str:
        dividend, divisor = expression.args
        if turns := self._turns_to_add(dividend, divisor):
            return f"({self._print(dividend + turns * divisor)}) // {divisor} - {turns}"
        return super()._print_FloorDiv(expression)

    def _print_PythonMod(self, expression: Any) -> str:
        dividend, divisor = expression.args
        if turns := self._turns_to_add(dividend, divisor):
            return f"({self._print(dividend + turns * divisor)}) % {divisor}"
        return super()._print_PythonMod(expression)

    def _print_Pow(self, expression: Any) -> str:
        base, exponent = expression.args
        return f"({'*'.join([f'({self._print(base)})' if base.args else self._print(base)] * int(exponent))})"

    def _print_ToFloat(self, expression: Any) -> str:
        return f"(1.0 * ({self._print(expression.args[0])}))"

    def _helper_sqrt(self, expression: Any) -> str:
        return f"(({self._print(expression)}) ** 0.5)"

    def _turns_to_add(self, dividend: Any, divisor: Any) -> int:
        least = self.env.bound_sympy(dividend).lower if self.env and divisor.is_Integer and divisor > 0 else 0
        return -(int(least) // int(divisor)) if isinstance(least, sympy.Integer) and least < 0 else 0
