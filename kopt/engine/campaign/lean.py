"""Memory's say in the choice of a winner: it must keep to the cap, and of two about as fast the leaner is better."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kopt.records import Measurement, Trial
from kopt.records.memory import cap_in_bytes

AS_FAST = 1.03
_LEANER = 0.9


def over_cap(cap: str | None, baselines_bytes: Mapping[str, int]) -> set[str]:
    if cap is None or not baselines_bytes:
        return set()
    limit = cap_in_bytes(cap, min(baselines_bytes.values()))
    return {name for name, peak in baselines_bytes.items() if peak > limit}


def is_leaner(one: Measurement, other: Measurement) -> bool:
    return one.peak_bytes is not None and one.peak_bytes < _LEANER * (other.peak_bytes or 0)


def leaner_rival(lead: Trial, rivals: Iterable[Trial]) -> Trial | None:
    """By the search's figures."""
    if (own := lead.measurement) is None:
        return None
    peaks = [
        (figures.peak_bytes, trial.number, trial)
        for trial in rivals
        if (figures := trial.measurement) and figures.latency_ms <= AS_FAST * own.latency_ms and is_leaner(figures, own)
    ]
    return min(peaks)[2] if peaks else None
