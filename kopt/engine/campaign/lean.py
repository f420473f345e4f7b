"""Memory's say in the choice of a winner: it must keep to the cap, and of two about as fast the leaner is better."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kopt.records import Measurement, Trial
from kopt.records.memory import cap_in_bytes

_AS_FAST = 1.015  # what two timings of one code differ by. It is for a tenth less memory, and in proportion for less
_LEANER, _BARELY_LEANER = 0.9, 0.97


def over_cap(cap: str | None, baselines_bytes: Mapping[str, int]) -> set[str]:
    if cap is None or not baselines_bytes:
        return set()
    limit = cap_in_bytes(cap, min(baselines_bytes.values()))
    return {name for name, peak in baselines_bytes.items() if peak > limit}


def slowdown_allowed(one: Measurement, other: Measurement) -> float:
    """How many times as long the first may take, for the memory that it saves. Zero if it saves next to none."""
    if one.peak_bytes is None or not other.peak_bytes or (share := one.peak_bytes / other.peak_bytes) > _BARELY_LEANER:
        return 0.0
    return 1 + (_AS_FAST - 1) * min(1.0, (1 - share) / (1 - _LEANER))


def leaner_rival(lead: Trial, rivals: Iterable[Trial]) -> Trial | None:
    """By the search's figures."""
    if (own := lead.measurement) is None:
        return None
    peaks = [
        (figures.peak_bytes, trial.number, trial)
        for trial in rivals
        if (figures := trial.measurement) and figures.latency_ms <= slowdown_allowed(figures, own) * own.latency_ms
    ]
    return min(peaks)[2] if peaks else None
