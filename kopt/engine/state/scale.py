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


def rescale(measurement: Measurement, source: TaskInfo, target: TaskInfo) -> Measurement:
    if source.baselines_ms == target.baselines_ms:
        return measurement
    partner = min(measurement.baselines_ms, key=measurement.baselines_ms.__getitem__, default=None)
    return replace(measurement, latency_ms=measurement.latency_ms * factor(source, target, partner))
