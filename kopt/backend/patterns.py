"""Makes a pattern of a subgraph, and tells at which sizes another subgraph is the same computation."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from torch import fx

from kopt.backend.calls import value_of
from kopt.backend.flat_model import numbers_text
from kopt.backend.sizes import as_size, dense_strides, function_of, text_of, tuple_text
from kopt.backend.subgraphs import Subgraph, shape_of
from kopt.records import Range, TensorSpec
from kopt.records.pattern import Pattern

_ANY_SIZE = 2**62


class Mismatch(Exception):
    """Raised with the reason that is counted, and a clause that says what differs."""


def pattern_of(
    subgraph: Subgraph,
    ranges: Sequence[Range] | None = None,
    symbols: Mapping[sympy.Symbol, Any] | None = None,
    weights: Sequence[int] = (),
    buffers: Sequence[int] = (),
) -> Pattern:
    """`symbols` gives each of the subgraph's as a number or in the ranges. By default each is a range of its own."""
    if ranges is None:
        ranges = [Range(f"n{place}", 0, _ANY_SIZE) for place in range(len(subgraph.symbols))]
        symbols = {symbol: range_symbol(each.name) for symbol, each in zip(subgraph.symbols, ranges, strict=True)}
    changes = {symbol: sympy.sympify(size) for symbol, size in (symbols or {}).items()}
    known: dict[Any, Any] = {}

    def moved(size: Any) -> Any:
        if isinstance(size, sympy.Basic) and size not in known:
            known[size] = size.xreplace(changes)
        return known[size] if isinstance(size, sympy.Basic) else size

    def spec(node: fx.Node, path: str) -> TensorSpec:
        tensor, shape = value_of(node), list(map(moved, shape_of(node)))
        stride = dense_strides(tensor, shape, keeps_repeats=path.startswith("args"))
        dtype = str(tensor.dtype).removeprefix("torch.")
        return TensorSpec(path, dtype, tuple(map(as_size, shape)), tuple(map(as_size, stride)))

    paths = {place: f"weight_{index}" for index, place in enumerate(weights)}
    paths |= {place: f"buffer_{index}" for index, place in enumerate(buffers)}
    others = [place for place in range(len(subgraph.inputs)) if place not in paths]
    paths |= {place: f"args[{index}]" for index, place in enumerate(others)}
    return Pattern(
        skeleton=subgraph.skeleton,
        numbers=numbers_text(list(map(moved, subgraph.numbers))),
        ranges=tuple(ranges),
        inputs=tuple(spec(node, paths[place]) for place, node in enumerate(subgraph.inputs)),
        weights=tuple(weights),
        buffers=tuple(buffers),
        written=subgraph.written,
        outputs=tuple(spec(node, f"output[{index}]") for index, node in enumerate(subgraph.outputs)),
        output_steps=tuple(subgraph.places[node] for node in subgraph.outputs),
    )


def range_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


class Match:
    """A subgraph and a pattern of one skeleton. Raises `Mismatch` if they differ at every size.

    Dynamo may have fixed a size that the pattern leaves free, or the reverse, so numbers are compared call by call.
    """

    def __init__(self, subgraph: Subgraph, pattern: Pattern) -> None:
        self.pattern = pattern
        names = [each.name for each in pattern.ranges]
        own = {
            symbol: sympy.Symbol(f"_{place}", **symbol.assumptions0) for place, symbol in enumerate(subgraph.symbols)
        }

        def found(size: Any) -> str:
            return text_of(size.xreplace(own) if isinstance(size, sympy.Basic) else size)

        shapes = zip(pattern.inputs, map(shape_of, subgraph.inputs), strict=True)
        sizes = dict.fromkeys(pair for spec, shape in shapes for pair in zip(map(str, spec.shape), shape, strict=True))
        numbers = dict.fromkeys(zip(pattern.numbers.split(";"), subgraph.numbers, strict=False))
        self._pairs = {(wanted, found(size)): "shape" for wanted, size in sizes}  # each with the reason if they differ
        for wanted, number in numbers:
            self._pairs.setdefault((wanted, found(number)), "settings")
        for (wanted, text), reason in self._pairs.items():
            if not re.search(r"\b[A-Za-z_]", wanted + " " + text) and not function_of((), _equal(wanted, text))():
                raise _mismatch(reason, wanted, text)
        steps = [subgraph.places[node] for node in subgraph.outputs]
        if subgraph.written != pattern.written or not {*steps} <= {*pattern.output_steps}:
            raise Mismatch("computation", "it gives or changes other tensors than when it was optimised")
        self.outputs = [pattern.output_steps.index(step) for step in steps]

        self._symbols = list(own.values())
        solved = tuple_text(map(self._solution, names))
        self.sizes_of: Callable[..., tuple] = function_of(self._symbols, solved)
        open_pairs = [pair for pair in self._pairs if re.search(r"\b[A-Za-z_]", " ".join(pair))]
        agrees = " and ".join(["True", *(_equal(*pair) for pair in open_pairs)])
        self.agrees: Callable[..., bool] = function_of([*self._symbols, *names], agrees)
        self.is_covered = coverage_of(pattern)

    def _solution(self, name: str) -> str:
        """A range's size, from a number of the subgraph that is linear in it."""
        for wanted, text in sorted(self._pairs, key=lambda pair: len(pair[0])):
            if set(re.findall(r"[A-Za-z_.]\w*", wanted)) == {name}:
                at_zero, at_one, at_many = map(function_of([name], wanted), (0, 1, 1009))
                if (slope := at_one - at_zero) and at_many == at_zero + 1009 * slope and isinstance(slope, int):
                    return text if wanted == name else f"(({text}) - {at_zero}) // {slope}"
        raise Mismatch("computation", "its sizes cannot be told from its inputs")

    def __call__(self, symbols: Sequence[Any]) -> tuple | None:
        """The ranges' sizes for these values of the subgraph's symbols, or None where the pattern does not hold."""
        sizes = self.sizes_of(*symbols)
        return sizes if self.agrees(*symbols, *sizes) and self.is_covered(*sizes) else None

    def mismatch(self, symbols: Sequence[Any]) -> Mismatch:
        sizes = self.sizes_of(*symbols)
        names = [*self._symbols, *(each.name for each in self.pattern.ranges)]
        for (wanted, text), reason in self._pairs.items():
            values = function_of(names, f"({_equal(wanted, text)}, {wanted}, {text})")(*symbols, *sizes)
            if not values[0]:
                return _mismatch(reason, *values[1:])
        for each, size in zip(self.pattern.ranges, sizes, strict=True):
            if not each.low <= size <= each.high:
                advice = "record such a call, or raise max_length"
                return Mismatch("shape", f"a size is {size}, and only {each.low} to {each.high} were audited; {advice}")
        return Mismatch("shape", "its sizes are not among those that were audited")


def coverage_of(pattern: Pattern) -> Callable[..., bool]:
    bounds = [f"{each.low} <= {each.name} <= {each.high}" for each in pattern.ranges if each.high < _ANY_SIZE]
    conditions = [f"({condition})" for condition in pattern.conditions]
    return function_of([each.name for each in pattern.ranges], " and ".join(["True", *bounds, *conditions]))


def _equal(wanted: str, found: str) -> str:
    # Sympy and Python may round a float that comes from sizes differently in its last place.
    is_float = re.search(r"\.|\de|float", wanted)
    return f"math.isclose({wanted}, {found}, rel_tol=1e-14)" if is_float else f"({wanted}) == ({found})"


def _mismatch(reason: str, wanted: Any, found: Any) -> Mismatch:
    what = "a size" if reason == "shape" else "a number in its computation"
    return Mismatch(reason, f"{what} is {found}, where the kernels have {wanted}; optimise it on such calls")
