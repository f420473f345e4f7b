"""Turns the timings at a workload's points into a measurement's figures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kopt.judge.reference import coverage
from kopt.judge.reference.measuring import TaskState
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.samples import CANDIDATE, TF32, Timings, interval, is_measured
from kopt.records import Measurement, PointTiming, Workload, geometric_mean

# Handing a part of the ranges to a baseline costs its compile time and its memory, so a near tie stays as it is.
_CLEAR_LOSS = 0.97
_USUAL_DRIFT = 1.015  # from a quiet timing's best turn to its median


def medians(timings: Timings) -> dict[str, float]:
    return {name: timings.median(name) for name in timings.turns if name != CANDIDATE}


def means(workload: Workload, times: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Over the points, of what was timed at them all."""
    weights = [point.weight for point in workload.points]
    names = [name for name in times[0] if all(name in each for each in times)]
    return {name: geometric_mean([each[name] for each in times], weights) for name in names}


def of_trial(measurement: Measurement, state: TaskState, timings: Sequence[Timings], anchor: str) -> Measurement:
    """Where the anchor could not run in turns with the candidate, its first times stand in."""
    known = [state.known_ms.get(repr(case.sizes), {}) for case in state.cases.points]
    if all(medians(each).keys() == medians(timings[0]).keys() != set() for each in timings):
        rivals = list(map(medians, timings))
    else:
        rivals = [
            {anchor: medians(each).get(anchor) or first[anchor]} for each, first in zip(timings, known, strict=True)
        ]
    typical = _undisturbed_ms if state.kind == "cuda" else _median_ms
    return _with_points(measurement, state.oracle.loaded.workload, timings, rivals, typical)


def _median_ms(timings: Timings) -> float:
    return timings.median(CANDIDATE)


def _undisturbed_ms(timings: Timings) -> float:
    """Compilers next door can slow a short call's host code for several turns. An audit takes the plain median."""
    return min(timings.median(CANDIDATE), _USUAL_DRIFT * timings.quietest(CANDIDATE))


def of_audit(
    measurement: Measurement, state: TaskState, timed: Sequence[tuple[Case, Timings]], *, finds_losses: bool
) -> Measurement:
    """`timed` holds the points, and then the probes between them."""
    workload = state.oracle.loaded.workload
    timings, weights = [each for _, each in timed[: len(workload.points)]], [point.weight for point in workload.points]
    tf32_ms = means(workload, list(map(medians, timings))).get(TF32)
    for each in timings:
        each.turns.pop(TF32, None)
    measurement = _with_points(measurement, workload, timings, list(map(medians, timings)))
    pairs = zip(measurement.points, timings, strict=True)
    probes = [probe_of(state, case, each) for case, each in timed] if finds_losses and workload.ranges else []
    return replace(
        measurement,
        points=tuple(replace(point, interval=interval([each], [1.0])) for point, each in pairs),
        interval=interval(timings, weights),
        disturbed=not is_measured(timings, weights),
        losing=coverage.losing_regions(workload.ranges, probes),
        tf32_ms=tf32_ms,
    )


def _with_points(
    measurement: Measurement,
    workload: Workload,
    timings: Sequence[Timings],
    rivals: Sequence[dict[str, float]],
    typical: Callable[[Timings], float] = _median_ms,
) -> Measurement:
    points = tuple(
        PointTiming(point.sizes, workload.shapes_at(point.sizes), typical(each), times, point.weight)
        for point, each, times in zip(workload.points, timings, rivals, strict=True)
    )
    return replace(
        measurement,
        latency_ms=geometric_mean([point.latency_ms for point in points], [point.weight for point in points]),
        baselines_ms=means(workload, rivals),
        spread=max(each.spread(CANDIDATE) for each in timings),
        samples=sum(len(each.samples(CANDIDATE)) for each in timings),
        cut_short=any(each.cut_short for each in timings),
        points=points,
    )


def probe_of(state: TaskState, case: Case, timings: Timings) -> coverage.Probe:
    serving = {name: ms for name, ms in medians(timings).items() if state.baselines.serves_ranges(name)}
    return coverage.Probe(case.sizes or {}, interval([timings], [1.0], list(serving))[1] < _CLEAR_LOSS, serving)
