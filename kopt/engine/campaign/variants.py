"""Shares a task's ranges among a few trials, each the fastest in its own part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kopt.records import Trial
from kopt.records.workload import Range, Sizes, Workload, geometric_mean
from kopt.store import Part

MOST_VARIANTS = 3
# The fastest of many trials at a point is often just the luckiest, so a variant must be well ahead there.
LEAST_GAIN_AT_A_POINT = 1.05
LEAST_GAIN_OVERALL = 1.02


def choose_parts(workload: Workload, lead: Trial, rivals: Sequence[Trial]) -> tuple[Part, ...]:
    """By the search's timings. `lead` comes last, and serves wherever no other is clearly faster."""
    # Relative to the baseline that ran in turns with each, since raw times from different moments do not compare.
    anchors = lead.measurement.baselines_ms.keys() if lead.measurement else None
    times = {
        trial.number: [1 / point.speedup["strongest"] for point in timing.points]
        for trial in (lead, *rivals)
        if (timing := trial.measurement) and not timing.cut_short and len(timing.points) == len(workload.points)
        if timing.baselines_ms.keys() == anchors
    }
    if lead.number not in times:
        return (Part(trial=lead.number),)
    weights = [point.weight for point in workload.points]

    def joined_by(number: int) -> list[int]:
        return [
            number if LEAST_GAIN_AT_A_POINT * times[number][index] < times[owner][index] else owner
            for index, owner in enumerate(owners)
        ]

    def mean_time(serving: list[int]) -> float:
        return geometric_mean([times[owner][index] for index, owner in enumerate(serving)], weights)

    owners = [lead.number] * len(weights)
    for _ in range(MOST_VARIANTS - 1):
        best = min(map(joined_by, times), key=mean_time)
        if LEAST_GAIN_OVERALL * mean_time(best) < mean_time(owners):
            owners = best
    owned = [(point.sizes, owner) for point, owner in zip(workload.points, owners, strict=True)]
    parts = [Part(bounds, owner) for bounds, owner in _boxes(workload.ranges, owned) if owner != lead.number]
    return (*parts, Part(trial=lead.number))


def _boxes(bounds: tuple[Range, ...], owned: list[tuple[Sizes, int]]) -> Iterator[tuple[tuple[Range, ...], int]]:
    """Cuts the box between its points, until the points in each piece have one owner."""

    def sides(cut: tuple[Range, int]) -> list[list[tuple[Sizes, int]]]:
        axis, last = cut
        return [[each for each in owned if (each[0][axis.name] <= last) == is_low] for is_low in (True, False)]

    cuts = []
    for axis in bounds:
        values = sorted({sizes[axis.name] for sizes, _ in owned})
        cuts += [(axis, max(low, math.isqrt(low * high))) for low, high in itertools.pairwise(values)]
    if not cuts or len({owner for _, owner in owned}) == 1:
        yield bounds, owned[0][1]
        return
    axis, last = cut = min(cuts, key=lambda cut: sum(len({owner for _, owner in side}) for side in sides(cut)))
    for piece, side in zip((replace(axis, high=last), replace(axis, low=last + 1)), sides(cut), strict=True):
        yield from _boxes(tuple(piece if each is axis else each for each in bounds), side)
