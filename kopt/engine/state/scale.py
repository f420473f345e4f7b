"""Keeps latencies comparable across runs and machines.

An evaluator reports a candidate's ratio to a baseline that ran in turns with it, times that baseline's own time on
that evaluator. Only the ratio carries over to another timing of the baselines.
"""

from dataclasses import replace

from kopt.records import Measurement, TaskInfo


def factor(source: TaskInfo, target: TaskInfo, baseline: str | None = None) -> float:
    """What turns a latency on the scale of `source` into one on the scale of `target`."""
    name = baseline or source.strongest
    if name in source.baselines_ms and name in target.baselines_ms:
        return target.baselines_ms[name] / source.baselines_ms[name]
    return target.reference_ms / source.reference_ms


def with_further_baselines(source: TaskInfo, target: TaskInfo) -> TaskInfo:
    """`source` on the scale of `target`, which keeps the times that it has."""
    common = min(source.baselines_ms.keys() & target.baselines_ms.keys(), key=source.baselines_ms.__getitem__)
    further = {name: ms * factor(source, target, common) for name, ms in source.baselines_ms.items()}
    return replace(source, baselines_ms=further | target.baselines_ms)


def rescale(measurement: Measurement, source: TaskInfo, target: TaskInfo) -> Measurement:
    if source.baselines_ms == target.baselines_ms or measurement.provisional:
        return measurement
    partner = min(measurement.baselines_ms, key=measurement.baselines_ms.__getitem__, default=None)
    return replace(measurement, latency_ms=measurement.latency_ms * factor(source, target, partner))
