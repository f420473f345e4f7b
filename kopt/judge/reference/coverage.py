"""Chooses secret sizes that cover a workload's ranges, and outlines the parts in which a candidate loses."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kopt.judge.task.ranges import elements_at
from kopt.records import Range, Region, Sizes, Workload

SIZES_FOR_LEADERS = 4  # the first of `secret_sizes`
MOST_BORDER_PROBES = 3
_BETWEEN = 6
# Ranges that are each large in a different example would be far too large together.
_MOST_GROWTH, _ALWAYS_FITS = 4, 2**22


def secret_sizes(workload: Workload, chance: random.Random) -> list[Sizes]:
    """Both ends, then sizes between them from every part of each range, then the mixed corners. None is a point."""
    ranges = workload.ranges
    count = _BETWEEN + 2 * (len(ranges) > 1)
    strata = {each.name: chance.sample(range(count), count) for each in ranges}

    def between(each: Range, number: int) -> int:
        share = (strata[each.name][number] + chance.random()) / count
        size = each.low - 1 + round((each.high - each.low + 1) ** share)
        if each.low > 0:
            size = round(each.low * (each.high / each.low) ** share)
        # Most are odd. The rest are as round as the examples, in case the reference takes no others.
        unit = math.gcd(each.low, each.high, *(point.sizes[each.name] for point in workload.points)) or 1
        size = round(size / unit) * unit if number % 3 == 1 else size | 1
        return min(max(size, each.low), each.high)

    ends = [{each.name: each.low for each in ranges}, {each.name: each.high for each in ranges}]
    inside = [{each.name: between(each, number) for each in ranges} for number in range(count)]
    corners = [ends[0] | {each.name: each.high} for each in ranges[:3]]
    known = [point.sizes for point in workload.points]
    for sizes in (*ends, *inside, *corners):
        if (fitting := _shrunk(workload, sizes)) not in known:
            known.append(fitting)
    return known[len(workload.points) :]


def largest_drawn(workload: Workload) -> int:
    """The most elements that the inputs at any secret sizes have."""
    return max(_ALWAYS_FITS, _MOST_GROWTH * elements_at(workload, workload.main_sizes))


def _shrunk(workload: Workload, sizes: Sizes) -> Sizes:
    limit, main = largest_drawn(workload), workload.main_sizes
    while elements_at(workload, sizes) > limit and any(size > main[name] for name, size in sizes.items()):
        name = max(sizes, key=lambda name: (sizes[name] - main[name]) / (abs(main[name]) + 1))
        sizes = sizes | {name: max(main[name], sizes[name] // 2)}
    return sizes


@dataclass(frozen=True)
class Probe:
    sizes: Sizes
    loses: bool
    baselines_ms: Mapping[str, float]  # those that can serve a range


def losing_regions(ranges: Sequence[Range], probes: Sequence[Probe]) -> tuple[Region, ...]:
    """Cuts the ranges into boxes, each halfway between probes that disagree, until every box is of one kind."""
    losing = [probe for probe in probes if probe.loses]
    if not losing:
        return ()
    cuts = list(_cuts(ranges, probes))
    if len(losing) == len(probes) or not cuts:
        shared = [name for name in losing[0].baselines_ms if all(name in each.baselines_ms for each in losing)]
        fastest = min(shared, key=lambda name: sum(math.log(each.baselines_ms[name]) for each in losing))
        return (Region(tuple(ranges), fastest),)

    def sides(cut: tuple[Range, int]) -> list[list[Probe]]:
        return [[each for each in probes if (each.sizes[cut[0].name] > cut[1]) == above] for above in (False, True)]

    axis, last = cut = min(cuts, key=lambda cut: sum(map(_impurity, sides(cut))))
    halves = (replace(axis, high=last), replace(axis, low=last + 1))
    return tuple(
        region
        for half, inside in zip(halves, sides(cut), strict=True)
        for region in losing_regions([half if each == axis else each for each in ranges], inside)
    )


def border_sizes(workload: Workload, probes: Sequence[Probe]) -> Sizes | None:
    """Where a losing region reaches furthest beyond its probes. A probe there confirms it, or moves its border."""
    reaches: list[tuple[float, Sizes]] = []
    for region in losing_regions(workload.ranges, probes):
        inside = [probe.sizes for probe in probes if region.holds(probe.sizes)]
        for bound, whole in zip(region.bounds, workload.ranges, strict=True):
            for border in {bound.low, bound.high} - {whole.low, whole.high}:
                below = whole.low - 2
                gaps = [abs(math.log((each[bound.name] - below) / (border - below))) for each in inside]
                sizes = inside[gaps.index(min(gaps))] | {bound.name: border}
                if min(gaps) and elements_at(workload, sizes) <= largest_drawn(workload):
                    reaches.append((min(gaps), sizes))
    return max(reaches, key=lambda each: each[0])[1] if reaches else None


def _cuts(ranges: Sequence[Range], probes: Sequence[Probe]) -> Iterator[tuple[Range, int]]:
    """A range, and the last size of its lower part."""
    for each in ranges:
        sizes = sorted({probe.sizes[each.name] for probe in probes})
        for low, high in itertools.pairwise(sizes):
            yield each, math.isqrt(low * high) if low > 0 else (low + high) // 2


def _impurity(probes: Sequence[Probe]) -> float:
    losses = sum(probe.loses for probe in probes)
    return losses * (len(probes) - losses) / len(probes)
