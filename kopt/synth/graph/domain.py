"""The sizes at which a graph is valid: a range for each symbol, and the guards that no range can express."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import sympy
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.solve import try_solve

from kopt.records import Range, Sizes

Guard = Any  # a sympy condition on the symbols of ranges

_PREFIX = "size_"  # PyTorch takes a symbol that starts with "s" for a size
_MOST_TRIED = 4000  # points, in the search for one with some property


@cache
def symbol_of(range_name: str) -> sympy.Symbol:
    return sympy.Symbol(_PREFIX + range_name, integer=True, positive=True)


class OnNumbers(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)  # its own gives an expression


def evaluate(expression: Any, sizes: Mapping[str, Any]) -> Any:
    """Its value where the ranges have these sizes."""
    return sympy_interp(OnNumbers, {symbol_of(name): size for name, size in sizes.items()}, expression)


@dataclass(frozen=True)
class Domain:
    ranges: tuple[Range, ...] = ()
    guards: tuple[Guard, ...] = ()

    def holds(self, sizes: Sizes) -> bool:
        is_inside = all(each.low <= sizes[each.name] <= each.high for each in self.ranges)
        return is_inside and all(evaluate(guard, sizes) for guard in self.guards)

    def narrowed(self, guards: Iterable[Guard]) -> Domain:
        """The part in which these hold too."""
        ranges = {symbol_of(each.name): each for each in self.ranges}
        kept = []
        for guard in dict.fromkeys([*self.guards, *guards]):
            symbol, *others = guard.free_symbols
            if not others and (narrower := _solved(guard, ranges[symbol])):
                ranges[symbol] = narrower
            else:
                kept.append(guard)
        return Domain(tuple(ranges.values()), tuple(kept))

    def joined(self, other: Domain) -> Domain | None:
        """This one, with a range extended by the other's, if the other adjoins it there along its whole side."""
        pairs = zip(self.ranges, other.ranges, strict=True)
        differing = [(one, two) for one, two in pairs if one.low < two.low or one.high > two.high]
        if len(differing) != 1 or not set(other.guards) <= set(self.guards):
            return None
        [(one, two)] = differing
        if one.high + 1 < two.low or two.high + 1 < one.low:
            return None
        both = Range(one.name, min(one.low, two.low), max(one.high, two.high))
        return replace(self, ranges=tuple(both if each is one else each for each in self.ranges))

    def counterexamples(self, guard: Guard, start: Sizes) -> list[Sizes]:
        """For each of the guard's symbols, a point at which it fails: with only that size changed, where possible."""
        names = [each.name for each in self.ranges if symbol_of(each.name) in guard.free_symbols]

        def first(changed: Sequence[str]) -> Iterator[Sizes]:
            points = self._points(start, changed, _numbers_in([guard]))
            return itertools.islice((at for at in points if not evaluate(guard, at) and self.holds(at)), 1)

        return [at for name in names for at in first([name])] or list(first(names))

    def outside(self, parts: Sequence[Domain], starts: Sequence[Sizes]) -> Sizes | None:
        """A point that none of the parts holds, as like one of `starts` as can be. None if none is found."""
        numbers = _numbers_in(guard for part in parts for guard in part.guards)
        numbers += [end for part in parts for each in part.ranges for end in (each.low, each.high)]
        names = [each.name for each in self.ranges]
        changes = (changed for count in range(len(names) + 1) for changed in itertools.combinations(names, count))
        points = (at for changed in changes for start in starts for at in self._points(start, changed, numbers))
        tried = itertools.islice(points, _MOST_TRIED)
        return next((at for at in tried if self.holds(at) and not any(part.holds(at) for part in parts)), None)

    def _points(self, start: Sizes, changed: Sequence[str], numbers: Sequence[int]) -> Iterator[Sizes]:
        """Where conditions tend to turn: at the ends, around the numbers that they name, and at equal sizes."""

        def sizes_of(each: Range) -> list[int]:
            near = [number + step for number in (*numbers, *start.values()) for step in (0, 1, -1)]
            multiples = [start[each.name] // number * number for number in numbers if number]
            wanted = dict.fromkeys(
                sorted([each.high, *near, *multiples, each.low + 1, each.low], key=lambda size: size < 2)
            )
            return [size for size in wanted if each.low <= size <= each.high and size != start[each.name]]

        choices = {each.name: sizes_of(each) for each in self.ranges if each.name in changed}
        for sizes in itertools.islice(itertools.product(*choices.values()), _MOST_TRIED):
            yield {**start, **dict(zip(choices, sizes, strict=True))}


def _numbers_in(guards: Iterable[Guard]) -> list[int]:
    return sorted({abs(int(number)) for guard in guards for number in guard.atoms(sympy.Integer)})


def _solved(guard: Guard, bounds: Range) -> Range | None:
    """The sizes within `bounds` at which a guard on one symbol holds, if they form a range."""
    solution = try_solve(guard, symbol_of(bounds.name))
    if solution is None or not solution[1].is_Rational:
        return None
    relation, limit = solution[0].rel_op, solution[1]
    if relation == "!=":
        if bounds.low < limit < bounds.high:
            return None
        relation = ">" if limit <= bounds.low else "<"
    below, above = int(sympy.floor(limit)), int(sympy.ceiling(limit))
    low = {"==": above, ">=": above, ">": below + 1}.get(relation, bounds.low)
    high = {"==": below, "<=": below, "<": above - 1}.get(relation, bounds.high)
    return replace(bounds, low=max(low, bounds.low), high=min(high, bounds.high))
