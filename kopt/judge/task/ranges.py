"""Finds the workload that some example calls stand for: which sizes vary, and which of them move together."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from kopt.errors import InputError
from kopt.records import Point, Range, Size, Sizes, TensorSpec, Workload, size_at

MOST_POINTS = 8  # each is timed in every trial

Signature = Sequence[TensorSpec]
_Series = tuple[int, ...]  # one size, in each example


def is_integer(spec: TensorSpec) -> bool:
    return spec.value is not None and re.fullmatch(r"-?\d+", spec.value) is not None


def kind_of(spec: TensorSpec) -> tuple:
    """What every example must agree on."""
    return spec.dtype, len(spec.shape), "an integer" if is_integer(spec) else re.sub(r" at 0x\w+", "", spec.value or "")


def infer(examples: Sequence[Signature]) -> tuple[Workload, list[Sizes]]:
    """The workload, and where in it each example lies."""
    columns = _columns(examples)
    finder = _Finder(len(examples), distinct=len(set(map(tuple, examples))))
    dimensions = [series for column in columns for series in _dimensions(column)]
    integers = [_values(column) for column in columns if is_integer(column[0])]
    for series in sorted(dimensions, key=sum):
        finder.add(series, [*dimensions, *integers])
    inputs = _signature(columns, finder)
    sizes = [{name: series[index] for name, series in finder.ranges.items()} for index in range(len(examples))]
    ranges = tuple(Range(name, min(series), max(series)) for name, series in finder.ranges.items())
    workload = Workload(inputs, ranges)
    return with_points(workload, _points(workload, sizes)), sizes


def fit(
    examples: Sequence[Signature], sizes: Sequence[Sizes], declared: Mapping[str, Sequence[Size] | Size]
) -> tuple[TensorSpec, ...]:
    """The signature of calls at known sizes. `declared` holds shapes and integers, by path, that need no guessing."""
    columns = _columns(examples)
    finder = _Finder(len(examples), distinct=len(examples), may_add_ranges=False)
    for name in sizes[0]:
        finder.ranges[name] = tuple(each[name] for each in sizes)
    texts = [size for shape in declared.values() for size in ([shape] if isinstance(shape, int | str) else shape)]
    for text in (*finder.ranges, *texts):
        finder.known.setdefault(tuple(size_at(text, each) for each in sizes), text)
    for series in sorted((series for column in columns for series in _dimensions(column)), key=sum):
        finder.add(series, [])
    return _signature(columns, finder)


def with_any_seed(workload: Workload, places: list[Sizes], paths: Sequence[str]) -> tuple[Workload, list[Sizes]]:
    """The same, with a range for the first of these arguments that is one integer in all examples."""
    seed = next((spec for spec in workload.inputs if spec.path in paths and is_integer(spec)), None)
    if seed is None:
        return workload, places
    value = int(str(seed.value))
    inputs = tuple(TensorSpec(spec.path, follows="seed") if spec is seed else spec for spec in workload.inputs)
    bounds = (*workload.ranges, Range("seed", min(0, value), max(2**31 - 1, value)))
    points = tuple(replace(point, sizes=point.sizes | {"seed": value}) for point in workload.points)
    return replace(workload, inputs=inputs, ranges=bounds, points=points), [at | {"seed": value} for at in places]


def with_points(workload: Workload, points: Sequence[Point]) -> Workload:
    main = max(range(len(points)), key=lambda index: elements_at(workload, points[index].sizes))
    return replace(workload, points=tuple(points), main=main)


def elements_at(workload: Workload, sizes: Mapping[str, int]) -> int:
    return sum(map(math.prod, workload.shapes_at(sizes)))


def _points(workload: Workload, sizes: Sequence[Sizes]) -> list[Point]:
    counts = Counter(tuple(each.items()) for each in sizes)
    if len(counts) <= MOST_POINTS:
        return [Point(dict(items), count) for items, count in counts.items()]
    # Equal shares of the examples, from small to large, each stood for by its middle one.
    ordered = sorted(sizes, key=lambda each: elements_at(workload, each))
    middles = [ordered[(2 * share + 1) * len(ordered) // (2 * MOST_POINTS)] for share in range(MOST_POINTS)]
    return _points(workload, middles)


def _columns(examples: Sequence[Signature]) -> list[list[TensorSpec]]:
    """For each leaf, what it is in each example."""
    by_path = [{spec.path: spec for spec in example} for example in examples]
    for number, example in enumerate(by_path[1:], 2):
        for path in by_path[0] | example:
            first, other = by_path[0].get(path), example.get(path)
            if first is None or other is None or kind_of(first) != kind_of(other):
                raise InputError(
                    f"the examples may differ only in sizes and integers, but {path} is {_shown(first)} in the first "
                    f"and {_shown(other)} in number {number}; make each kind of call a task of its own"
                )
    return [[example[path] for example in by_path] for path in by_path[0]]


def _shown(spec: TensorSpec | None) -> str:
    return "absent" if spec is None else f"{spec.dtype}{list(spec.shape)}" if spec.dtype else str(spec.value)


def _dimensions(column: Sequence[TensorSpec]) -> list[_Series]:
    return [tuple(map(int, series)) for series in zip(*(spec.shape for spec in column), strict=True)]


def _values(column: Sequence[TensorSpec]) -> _Series:
    return tuple(int(str(spec.value)) for spec in column)


def _signature(columns: Sequence[Sequence[TensorSpec]], finder: _Finder) -> tuple[TensorSpec, ...]:
    if all(len(set(column)) == 1 for column in columns):
        return tuple(column[0] for column in columns)
    specs = {column[0].path: _layout(column, finder) if column[0].dtype else column[0] for column in columns}
    for column in columns:  # after the tensors, whose lengths and strides they may repeat
        if is_integer(column[0]) and isinstance(size := finder.add(_values(column), [], combined=True), str):
            specs[column[0].path] = TensorSpec(column[0].path, follows=size)
    return tuple(specs.values())


def _layout(column: Sequence[TensorSpec], finder: _Finder) -> TensorSpec:
    dimensions = _dimensions(column)
    shape = tuple(finder.add(series, []) for series in dimensions)
    clearest = max(column, key=lambda spec: sum(int(size) > 1 for size in spec.shape))
    strides: dict[int, Size] = {}
    dense: Size = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (clearest.stride[axis], -axis)):
        series = tuple(int(spec.stride[axis]) for spec in column)
        # The stride of an axis of one element addresses nothing, and nor does any of an empty tensor.
        telling = [index for index, spec in enumerate(column) if dimensions[axis][index] > 1 and spec.numel]
        wanted = [series[index] for index in telling]
        guesses = [dense]
        if telling:
            gaps = wanted[0] // max(1, finder.series_of(dense)[telling[0]])
            guesses += [wanted[0], _product([gaps, dense]), *filter(None, [finder.express(series, combined=True)])]
        found = next((guess for guess in guesses if [finder.series_of(guess)[i] for i in telling] == wanted), None)
        if found is None:
            raise InputError(f"the examples lay {clearest.path} out in different ways; make it contiguous in all")
        strides[axis] = found
        if found != 0:
            dense = _product([found, shape[axis]])
            finder.known.setdefault(finder.series_of(dense), dense)
    return replace(column[0], shape=shape, stride=tuple(strides[axis] for axis in range(len(shape))))


def _product(factors: Iterable[Size]) -> Size:
    texts = [f"({factor})" if re.search(r"[-+/%]", str(factor)) else str(factor) for factor in factors]
    parts = [part for text in texts for part in ([text] if "(" in text else text.split("*"))]
    number = math.prod(int(part) for part in parts if part.isdigit())
    names = [part for part in parts if not part.isdigit()]
    return "*".join([str(number)] * (number != 1) + names) if names and number else number


def _are_proportional(one: _Series, other: _Series) -> bool:
    return sum(one) * sum(other) > 0 and all(a * sum(other) == b * sum(one) for a, b in zip(one, other, strict=True))


class _Finder:
    def __init__(self, examples: int, *, distinct: int, may_add_ranges: bool = True) -> None:
        self._distinct = distinct
        self._examples = examples
        self._may_add_ranges = may_add_ranges
        self.ranges: dict[str, _Series] = {}
        self.known: dict[_Series, Size] = {}

    def series_of(self, size: Size) -> _Series:
        return tuple(
            size_at(size, {name: series[index] for name, series in self.ranges.items()})
            for index in range(self._examples)
        )

    def add(self, series: _Series, others: Sequence[_Series], *, combined: bool = False) -> Size:
        """Its expression, in a new range if need be. That range also measures those of `others` at a ratio to it."""
        # With two examples, sizes are too often each other's sums by chance.
        found = self.express(series, combined=combined or self._distinct > 2)
        if found is None:
            if not self._may_add_ranges:
                raise InputError(f"no expression of the ranges gives the sizes {list(series)}; declare it in `shapes`")
            alike = [other for other in (series, *others) if other is series or _are_proportional(series, other)]
            base = tuple(map(math.gcd, *alike)) if len(set(alike)) > 1 else series
            if self.express(base, combined=False) is None:
                name = f"n{len(self.ranges)}"
                self.ranges[name], self.known[base] = base, name
            unit = self.add(base, [])
            found = unit if base == series else _product([sum(series) // sum(base), unit])
        self.known[series] = found
        return found

    def express(self, series: _Series, *, combined: bool) -> Size | None:
        if len(set(series)) == 1:
            return series[0]
        if series in self.known:
            return self.known[series]
        varying = {known: text for known, text in self.known.items() if isinstance(text, str)}
        for known, text in varying.items():
            if len(offsets := {new - old for new, old in zip(series, known, strict=True)}) == 1:
                return f"{text}{offsets.pop():+}"
        for known, text in itertools.chain(varying.items(), _combinations(varying) if combined else ()):
            if known == series:
                return text
            if _are_proportional(series, known) and sum(series) % sum(known) == 0:
                return _product([sum(series) // sum(known), text])
        return None


def _combinations(known: Mapping[_Series, str]) -> Iterator[tuple[_Series, str]]:
    for (one, first), (other, second) in itertools.combinations_with_replacement(known.items(), 2):
        yield tuple(a * b for a, b in zip(one, other, strict=True)), str(_product([first, second]))
        if one != other:
            yield tuple(a + b for a, b in zip(one, other, strict=True)), f"{first}+{second}"
