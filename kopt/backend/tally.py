"""Counts a model's calls by the way that they went, and says once why each kind missed the kernels."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from kopt.errors import FellBack

BASELINE = "baseline"  # the original is the fastest there, so it is no fault


class _Open(threading.local):
    outcomes: list[tuple[str, str] | None] | None = None  # of the graphs of this thread's call; None for kernels


class Tally:
    """A call of a model may run several graphs. It is fast if kernels ran, and no graph missed its own."""

    def __init__(self, name: str, strict: bool = False) -> None:
        self.name, self.strict = name, strict
        self.fast_calls = 0
        self.reasons: Counter[str] = Counter()
        self._open = _Open()

    @property
    def is_counting(self) -> bool:
        """Whether this thread is inside a call."""
        return self._open.outcomes is not None

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._open.outcomes is not None:
            return function(*args, **kwargs)
        outcomes = self._open.outcomes = []
        try:
            result = function(*args, **kwargs)
        finally:
            self._open.outcomes = None
        if missed := next((each for each in outcomes if each and each[0] != BASELINE), None):
            self.miss(*missed)
        elif None in outcomes:
            self.fast_calls += 1
        elif outcomes:
            self.miss(BASELINE, "")
        else:
            self.miss("computation", "no part of this call is a graph that has kernels; optimise it on such calls")
        return result

    def hit(self) -> None:
        if self._open.outcomes is None:
            self.fast_calls += 1
        else:
            self._open.outcomes.append(None)

    def miss(self, reason: str, advice: str) -> None:
        """Call it before the original runs. With no advice it is only counted."""
        if self._open.outcomes is not None and not (self.strict and advice):
            self._open.outcomes.append((reason, advice))
            return
        self.reasons[reason] += 1
        if self.strict and advice:
            raise FellBack(reason, f"{self.name} cannot take kopt's fast path, because {advice}.")
        if self.reasons[reason] == 1 and advice:
            warnings.warn(f"{self.name} runs its original code, not kopt's fast path, because {advice}.", stacklevel=2)
