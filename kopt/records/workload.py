"""The calls that a task must serve: ranges of sizes, and a few points in them that are timed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kopt.records.signature import TensorSpec

Sizes = dict[str, int]  # a value for each range


@dataclass(frozen=True)
class Range:
    """Every whole number from `low` to `high`, both included. Sizes that are all even, say, are written `2*n`."""

    name: str  # an identifier
    low: int
    high: int


@dataclass(frozen=True)
class Point:
    sizes: Sizes = field(default_factory=dict)
    weight: float = 1.0  # its share in geometric means, relative to the other points


@dataclass(frozen=True)
class Workload:
    """A task at one shape has no ranges, and one point."""

    inputs: tuple[TensorSpec, ...] = ()  # the signature; its sizes may be expressions of the ranges
    ranges: tuple[Range, ...] = ()
    points: tuple[Point, ...] = (Point(),)
    main: int = 0  # the point with the most data, at which the task is described, profiled and checked most closely

    @property
    def main_sizes(self) -> Sizes:
        return self.points[self.main].sizes

    def inputs_at(self, sizes: Mapping[str, int]) -> tuple[TensorSpec, ...]:
        return tuple(spec.at(sizes) for spec in self.inputs)

    def shapes_at(self, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], ...]:
        """Those of the tensors among the arguments."""
        return tuple(tuple(map(int, spec.shape)) for spec in self.inputs_at(sizes) if spec.dtype)


@dataclass(frozen=True)
class Region:
    """A part of the ranges in which a baseline is faster than the winner, and serves in its place."""

    bounds: tuple[Range, ...]  # one for each of the workload's ranges
    baseline: str

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(bound.low <= sizes[bound.name] <= bound.high for bound in self.bounds)


def geometric_mean(values: Iterable[float], weights: Iterable[float]) -> float:
    pairs = list(zip(values, weights, strict=True))
    if len(pairs) == 1:
        return pairs[0][0]
    return math.exp(sum(weight * math.log(value) for value, weight in pairs) / sum(weight for _, weight in pairs))
