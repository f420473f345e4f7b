"""`kopt.stats`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stats:
    fast_calls: int
    fallback_calls: int  # those that ran the original code
    reasons: dict[str, int]  # the latter, by cause


def stats(optimized: Any) -> Stats:
    """The calls so far of an optimised module or function, or of all the optimised modules inside a model."""
    parts = optimized.modules() if hasattr(optimized, "named_modules") else [optimized]
    guards = [guard for part in parts if (guard := getattr(part, "_kopt_guard", None))]
    reasons = sum((guard.reasons for guard in guards), Counter[str]())
    return Stats(sum(guard.fast_calls for guard in guards), reasons.total(), dict(reasons))
