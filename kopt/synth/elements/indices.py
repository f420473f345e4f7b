"""Indices and addresses as sums of digits of counters.

A reshape divides an index, and a stride multiplies it again. Kept as digits, these cancel, so that most addresses come
out affine however many views lie between a kernel and its memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy

from kopt.synth.graph.sizes import expression_of

Count = Any  # an int, or an expanded sympy expression of free sizes; unlike a `SymInt`, it can be hashed


def count_of(size: Any) -> Count:
    return size if type(size) is int else _expanded(expression_of(size))


def product(sizes: Iterable[Any]) -> Count:
    total = 1
    for size in sizes:
        total = count_of(total * count_of(size))
    return total


@lru_cache(maxsize=4096)
def _expanded(expression: Any) -> Count:
    expression = sympy.expand(expression)
    return int(expression) if expression.is_Integer else expression


@lru_cache(maxsize=4096)
def quotient(count: Count, divisor: Count) -> Count | None:
    """None unless it is whole at every size."""
    if type(count) is int and type(divisor) is int:
        return None if count % divisor else count // divisor
    ratio = sympy.cancel(sympy.sympify(count) / divisor)
    return count_of(ratio) if sympy.denom(sympy.together(ratio)) == 1 else None


@lru_cache(maxsize=4096)
def at_most(count: Count, limit: Count) -> bool:
    """Whether that is sure for all free sizes from 1 up."""
    if type(gap := count_of(limit - count)) is int:
        return gap >= 0
    from_zero = sympy.expand(gap.xreplace({symbol: symbol + 1 for symbol in gap.free_symbols}))
    return all(each.as_coeff_Mul()[0] >= 0 for each in sympy.Add.make_args(from_zero))


def magnitude(count: Count) -> int:
    """A number by which strides can be sorted."""
    return count if type(count) is int else int(count.xreplace(dict.fromkeys(count.free_symbols, sympy.Integer(1021))))


@dataclass(frozen=True)
class Counter:
    """An integer from 0 up to `extent`."""

    source: Any  # the name of a kernel's variable; or an `Index` or a `Value` that is known to stay in that range
    extent: Count


@dataclass(frozen=True)
class Digit:
    """`counter // unit % size`."""

    counter: Counter
    unit: Count
    size: Count

    @property
    def is_leading(self) -> bool:
        return at_most(self.counter.extent, product([self.unit, self.size]))


@dataclass(frozen=True)
class Index:
    steps: tuple[tuple[Digit, Count], ...] = ()  # each digit, with what it is multiplied by
    start: Count = 0

    @classmethod
    def counting(cls, source: Any, extent: Any) -> Index:
        return cls.of([(Digit(Counter(source, count_of(extent)), 1, count_of(extent)), 1)])

    @classmethod
    def of(cls, steps: Iterable[tuple[Digit, Count]], start: Any = 0) -> Index:
        summed: dict[Digit, Count] = {}
        for digit, step in steps:
            summed[digit] = count_of(summed.get(digit, 0) + step)
        kept = sorted(((digit, step) for digit, step in summed.items() if step != 0 and digit.size != 1), key=_order)
        merged: list[tuple[Digit, Count]] = []
        for digit, step in kept:
            low, low_step = merged[-1] if merged else (digit, 0)
            follows = low.counter == digit.counter and digit.unit == product([low.unit, low.size])
            if follows and step == product([low_step, low.size]):
                merged[-1] = Digit(digit.counter, low.unit, product([low.size, digit.size])), low_step
            else:
                merged.append((digit, step))
        return cls(tuple(merged), count_of(start))

    def __add__(self, other: Index | Any) -> Index:
        other = other if isinstance(other, Index) else Index((), count_of(other))
        return Index.of(self.steps + other.steps, self.start + other.start)

    def __sub__(self, other: Index | Any) -> Index:
        return self + other * -1

    def __mul__(self, factor: Any) -> Index:
        factor = count_of(factor)
        return Index.of([(digit, step * factor) for digit, step in self.steps], self.start * factor)

    def __divmod__(self, divisor: Any) -> tuple[Index, Index]:
        divisor = count_of(divisor)
        high, low = [], []
        for digit, step in self.steps:
            if (whole := quotient(step, divisor)) is not None:
                high.append((digit, whole))
            elif (size := quotient(divisor, step)) and at_most(1, size) and (rest := quotient(digit.size, size)):
                high.append((Digit(digit.counter, product([digit.unit, size]), rest), 1))
                low.append((Digit(digit.counter, digit.unit, size), step))
            else:
                low.append((digit, step))
        carried, left = _divided(self.start, divisor)
        upper, lower = Index.of(high, carried), Index.of(low, left)
        if lower.is_below(divisor):
            return upper, lower
        # The digits carry into each other, so the kernel has to divide.
        if not at_most(0, lower.bounds[0]):
            upper, lower = Index(), self
        extent = count_of(lower.bounds[1] + 1)
        counter = Counter(lower, extent)
        most = -(-extent // divisor) if type(extent) is type(divisor) is int else extent
        return upper + Index.of([(Digit(counter, divisor, most), 1)]), Index.of([(Digit(counter, 1, divisor), 1)])

    @property
    def bounds(self) -> tuple[Count, Count]:
        """Its least and its greatest value."""
        spans = [product([step, digit.size - 1]) for digit, step in self.steps]
        falling = sum(span for span in spans if magnitude(span) < 0)
        return count_of(self.start + falling), count_of(self.start + sum(spans) - falling)

    def is_below(self, limit: Count) -> bool:
        """Whether it stays from 0 up to `limit`."""
        least, greatest = self.bounds
        return at_most(0, least) and at_most(greatest + 1, limit)

    def step(self, variable: Index) -> Count:
        """What the one digit of `variable` is multiplied by here."""
        return dict(self.steps).get(variable.steps[0][0], 0) if variable.steps else 0

    def replacing(self, counters: Mapping[Counter, Index]) -> Index:
        total = Index((), self.start)
        for digit, step in self.steps:
            if digit.counter in counters:
                upper = divmod(counters[digit.counter], digit.unit)[0]
                total += (upper if digit.is_leading else divmod(upper, digit.size)[1]) * step
            else:
                total += Index(((digit, step),))
        return total


def _order(term: tuple[Digit, Count]) -> tuple[Any, ...]:
    counter = term[0].counter
    return counter.source if isinstance(counter.source, str) else f"~{counter.extent}", magnitude(term[0].unit)


def _divided(start: Count, divisor: Count) -> tuple[Count, Count]:
    if type(start) is type(divisor) is int:
        return divmod(start, divisor)
    parts = [(each, quotient(count_of(each), divisor)) for each in sympy.Add.make_args(sympy.sympify(start))]
    return sum(whole or 0 for _, whole in parts), sum(each for each, whole in parts if whole is None)


def address(index: Sequence[Index], strides: Sequence[Any]) -> Index:
    parts = [each * stride for each, stride in zip(index, strides, strict=True)]
    return Index.of([step for each in parts for step in each.steps], sum(each.start for each in parts))


def flatten(index: Sequence[Index], shape: Sequence[Any]) -> Index:
    return address(index, [product(shape[at + 1 :]) for at in range(len(shape))])


def unflatten(flat: Index, shape: Sequence[Any]) -> list[Index]:
    """The index of element number `flat`, counted row by row."""
    index = [Index()] * len(shape)
    longer = [at for at, size in enumerate(shape) if count_of(size) != 1]
    for at in reversed(longer[1:]):
        flat, index[at] = divmod(flat, shape[at])
    for at in longer[:1]:
        index[at] = flat
    return index


def memory_order(shape: Sequence[Any], strides: Sequence[Any]) -> list[int] | None:
    """The dimensions from the outermost in memory to the innermost. None if there are gaps or overlaps."""
    order = sorted(range(len(shape)), key=lambda at: -magnitude(count_of(strides[at])))
    inner = 1
    for at in reversed(order):
        if count_of(shape[at]) != 1 and count_of(strides[at]) != inner:
            return None
        inner = product([inner, shape[at]])
    return order


def index_at(offset: Index, shape: Sequence[Any], order: Sequence[int]) -> list[Index]:
    """The index of the element that lies at `offset`, in a tensor with that `memory_order`."""
    found = dict(zip(order, unflatten(offset, [shape[at] for at in order]), strict=True))
    return [found[at] for at in range(len(shape))]
