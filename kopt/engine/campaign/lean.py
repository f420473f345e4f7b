"""Of two candidates that are about as fast, the one that needs clearly less memory is the better."""

from __future__ import annotations

from collections.abc import Iterable

from kopt.records import Measurement, Trial

AS_FAST = 1.03
_LEANER = 0.9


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
