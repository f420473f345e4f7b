"""Whether a stage has anything left to gain, by a candidate's counters."""

from __future__ import annotations

from kopt.config.rules import parse_rule
from kopt.config.search import SearchSettings
from kopt.records import Device, Profile

_LEAST_COVERAGE = 0.9  # a metric counts as missing unless the kernels that have it take this share of the time


def weighted_metrics(profile: Profile, device: Device) -> dict[str, float]:
    """Each metric's mean over the kernels, weighted by their time."""
    if not profile.kernels:
        return dict(profile.totals)
    import pandas as pd

    table = pd.DataFrame(list(profile.kernels)).drop(columns="name", errors="ignore")
    table = table.apply(pd.to_numeric, errors="coerce")
    if "launch__grid_size" in table:
        table["grid_fill_pct"] = (100 * table["launch__grid_size"] / device.units).clip(upper=100)
    times = table["time_ms"].fillna(0) if "time_ms" in table else pd.Series(0.0, index=table.index)
    weights = times / times.sum() if times.sum() > 0 else pd.Series(1 / len(table), index=table.index)
    coverage = table.notna().mul(weights, axis=0).sum()
    means = (table.mul(weights, axis=0).sum() / coverage)[coverage >= _LEAST_COVERAGE]
    return profile.totals | {str(metric): round(float(mean), 6) for metric, mean in means.items()}


def reason_to_skip(stage: str, profile: Profile, device: Device, config: SearchSettings) -> str:
    """Empty if the stage should run."""
    rule = config.rule_for(stage, device.name)
    metrics = weighted_metrics(profile, device)
    met = dict.fromkeys(parse_rule(rule).met_by(metrics))
    return f"{', '.join(f'{metric} is {metrics[metric]:.4g}' for metric in met)}, so `{rule}` holds" if met else ""
