"""Sizes that are numbers or expressions of a workload's ranges, and what may be asked of them.

A free size is a `torch.SymInt`. PyTorch answers a question about one from an example value, and from then on assumes
the answer. `SizeEnv` assumes nothing: it hands each such guard to whoever is listening, so that asking leaves no trace.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import BooleanAtom
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.value_ranges import ValueRanges

from kopt.records import Sizes, size_at
from kopt.synth.graph.domain import Domain, Guard, OnNumbers, evaluate, symbol_of

Size = Any  # an int or a `torch.SymInt`
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NeedsFixedSize(Exception):
    """Code that must serve every size in a range depends on which one it is."""


def is_fixed(size: Size) -> bool:
    return not isinstance(size, SYMBOLIC) or not size.node.expr.free_symbols


def expression_of(size: Size) -> Any:
    """A number or a sympy expression: unlike a `SymInt`, it can be hashed and compared with no guard."""
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def typical(size: Size) -> int:
    """Its value in a typical call, for choosing tiles and methods. What is chosen must be right at every size."""
    return int(size) if is_fixed(size) else size.node.shape_env.value_at(size, size.node.shape_env.typical)


def largest(size: Size) -> int:
    """No size in the ranges makes it greater."""
    return int(size) if is_fixed(size) else _finite(size.node.shape_env.bound_sympy(size.node.expr).upper, size)


def smallest(size: Size) -> int:
    return int(size) if is_fixed(size) else _finite(size.node.shape_env.bound_sympy(size.node.expr).lower, size)


def always(condition: Any) -> bool:
    """Whether a comparison of sizes is known to hold throughout the ranges."""
    return statically_known_true(condition)


def depends_on_data(size: Size) -> bool:
    """Whether only running the graph tells it, as with the length of what `nonzero` returns."""
    return not is_fixed(size) and not size.node.expr.free_symbols <= size.node.shape_env.backed_var_to_val.keys()


def _finite(bound: Any, size: Size) -> int:
    if not isinstance(bound, sympy.Integer):
        raise NeedsFixedSize(f"{size} has no bound")
    return int(bound)


class SizeEnv(ShapeEnv):
    """The symbols of one graph. A range of one size, or whose example is 0 or 1, is a plain number instead.

    While nobody is `noting`, as in a recipe, sizes compare as expressions do: two are equal only if they always are,
    and a free size is greater than 1. Any other question that the ranges do not settle raises `NeedsFixedSize`.
    """

    def __init__(
        self, domain: Domain | None = None, example: Sizes | None = None, typical: Sizes | None = None
    ) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        domain = domain or Domain()
        self.example = dict(example or {})  # the sizes whose path through the model's Python is recorded
        self.sizes: dict[str, Size] = dict(self.example)
        self._listeners: list[tuple[list[Guard], bool]] = []
        self._wanted_typical = typical or self.example
        self._known: dict[Any, Any] = {}
        ranges = []
        for each in domain.ranges:
            size, symbol = self.example[each.name], symbol_of(each.name)
            if size > 1 and each.low < each.high:
                self.add_backed_var_to_val(symbol, size)
                self.var_to_range[symbol] = ValueRanges(max(each.low, 1), each.high)
                self.sizes[each.name] = self.create_symintnode(symbol, hint=size)
                ranges.append(replace(each, low=max(each.low, 1)))
            else:
                ranges.append(replace(each, low=size, high=size))
        self.domain = Domain(tuple(ranges), domain.guards)

    @property
    def typical(self) -> Sizes:
        return {
            each.name: min(max(self._wanted_typical[each.name], each.low), each.high) for each in self.domain.ranges
        }

    @property
    def free(self) -> dict[str, Size]:
        return {name: size for name, size in self.sizes.items() if not is_fixed(size)}

    def again(self, example: Sizes | None = None) -> SizeEnv:
        """The same ranges in a new environment, for a compiler to do with as it likes."""
        return SizeEnv(self.domain, example or self.example, self.typical)

    def size(self, text: int | str) -> Size:
        """From a size as a workload writes it, such as "2*n"."""
        size_at(text, self.example)  # raises unless it is only arithmetic
        return text if isinstance(text, int) else eval(text, {"__builtins__": {}}, dict(self.sizes))

    def value_at(self, size: Size, sizes: Mapping[str, int]) -> Any:
        """A size that depends on the data is taken to be a quarter of its bound."""
        expression = expression_of(size)
        if not isinstance(expression, sympy.Basic):
            return expression
        unknown = expression.free_symbols - self.backed_var_to_val.keys()
        guesses = {symbol: sympy.Integer(_guess(self.var_to_range[symbol])) for symbol in unknown}
        return evaluate(expression.xreplace(guesses), sizes)

    def take_drawn(self) -> list[Any]:
        """The symbols that depend on the data, and that were made since the last time."""
        drawn = list(self.pending_fresh_unbacked_symbols)
        self.pending_fresh_unbacked_symbols.clear()
        return drawn

    def narrow(self, guards: list[Guard]) -> None:
        """From now on these are known to hold."""
        if guards:
            self.move_to(self.domain.narrowed(guards))

    def move_to(self, domain: Domain) -> None:
        self.domain = domain
        for each in self.domain.ranges:
            if each.name in self.free:
                self.var_to_range[symbol_of(each.name)] = ValueRanges(each.low, each.high)
        self._known.clear()
        self._maybe_evaluate_static.cache_clear()

    def require(self, guard: Guard) -> None:
        """Says that what is being done is right only where `guard` holds."""
        if guard in self.domain.guards:
            return
        if not self._listeners:
            raise NeedsFixedSize(f"it holds only where {guard}")
        self._listeners[-1][0].append(guard)

    @contextmanager
    def noting(self, *, strictly: bool = False) -> Iterator[list[Guard]]:
        """Questions are answered from the example, and their guards listed.

        Some of PyTorch's questions name an answer that is safe at any size. That one is listed only `strictly`.
        """
        guards: list[Guard] = []
        self._listeners.append((guards, strictly))
        try:
            yield guards
        finally:
            self._listeners.pop()

    def evaluate_expr(
        self,
        orig_expr: Any,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        *,
        forcing_spec: bool = False,
    ) -> Any:
        is_backed = orig_expr.free_symbols <= self.backed_var_to_val.keys()
        if self._listeners and not is_backed:
            return super().evaluate_expr(orig_expr, fallback_value=fallback_value)
        known = self._statically(orig_expr) if is_backed else self._maybe_evaluate_static(orig_expr)
        if known is not None:
            return known
        if not self._listeners and not self._suppress_guards_tls():
            general = general_answer(orig_expr) if fallback_value is None else sympy.sympify(fallback_value)
            if general is not None:
                return general
        if not is_backed:
            raise NeedsFixedSize(f"it needs to know {orig_expr}, which depends on the data")
        answer = orig_expr.xreplace(self.backed_var_to_val)
        is_safe = fallback_value == bool(answer) and not (self._listeners and self._listeners[-1][1])
        if not is_safe and not self._suppress_guards_tls():
            is_condition = isinstance(answer, BooleanAtom)
            self.require((orig_expr if answer else ~orig_expr) if is_condition else sympy.Eq(orig_expr, answer))
        return answer

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:
        if not orig_expr.free_symbols <= self.backed_var_to_val.keys():
            return super().guard_or_defer_runtime_assert(orig_expr, msg)
        with self.noting() as guards:
            holds = bool(self.evaluate_expr(orig_expr))
        for guard in guards:
            self.require(guard)
        return holds

    def _statically(self, expression: Any) -> Any:
        if expression not in self._known:
            self._known[expression] = self._maybe_evaluate_static(expression)
        return self._known[expression]


@dataclass(frozen=True)
class Formula:
    """A node's target: a number that is worked out from others, which only running the graph tells."""

    expression: Any
    symbols: tuple[Any, ...]  # one for each argument

    @property
    def __name__(self) -> str:
        return "size"

    def __call__(self, *values: Any) -> Any:
        numbers = [torch.sym_ite(each, 1, 0) if isinstance(each, torch.SymBool) else each for each in values]
        return sympy_interp(OnNumbers, dict(zip(self.symbols, numbers, strict=True)), self.expression)


def general_answer(condition: Any) -> Any:
    """The answer for sizes that have nothing special about them: none is 1, or equal to another. None if unsettled."""
    if isinstance(condition, sympy.Eq | sympy.Ne):
        return sympy.true if isinstance(condition, sympy.Ne) else sympy.false
    is_strict = isinstance(condition, sympy.StrictGreaterThan | sympy.StrictLessThan)
    if is_strict or isinstance(condition, sympy.GreaterThan | sympy.LessThan):
        more, less = (condition.gts, condition.lts) if is_strict else (condition.lts, condition.gts)
        # Strides compare so, as in 8*n > 8.
        if less == 1 or (less != 0 and all(each.is_Symbol for each in sympy.Mul.make_args(more / less))):
            return sympy.true if is_strict else sympy.false
    if isinstance(condition, sympy.And | sympy.Or | sympy.Not):
        combined = condition.func(
            *(part if (each := general_answer(part)) is None else each for part in condition.args)
        )
        return combined if isinstance(combined, BooleanAtom) else None
    return None


def _guess(bounds: Any) -> int:
    return max(int(bounds.upper) // 4, 2) if isinstance(bounds.upper, sympy.Integer) else 256
