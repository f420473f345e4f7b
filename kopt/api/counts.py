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
    from kopt.backend.hooks import hook_of
    from kopt.backend.registry import tally_of

    optimized = getattr(optimized, "_kopt_module", optimized)
    parts = list(optimized.modules()) if hasattr(optimized, "named_modules") else [optimized]
    exported = [getattr(part, "__dict__", {}).get("_kopt_guard") for part in parts]
    applied = [getattr(hook.handler, "tally", None) for part in parts if (hook := hook_of(part))]
    counters = {id(each): each for each in (*exported, *applied, *map(tally_of, parts)) if each}.values()
    reasons = sum((each.reasons for each in counters), Counter[str]())
    return Stats(sum(each.fast_calls for each in counters), reasons.total(), dict(reasons))
