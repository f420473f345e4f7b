"""Gives more trials to whatever has been paying off."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence

from kopt.engine.interfaces import Study

_MEMORY = 0.98  # what is left of an outcome after each later one, since payoffs change as a search goes on
_SAVE_EVERY = 10


class Payoff:
    """Thompson sampling over named choices."""

    def __init__(self, study: Study, name: str) -> None:
        self._lab = study
        self._name = f"payoff/{name}"
        self._records: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0], study.recall(self._name) or {})
        self._outcomes = 0

    def choose(self, choices: Sequence[str], rng: random.Random) -> str:
        def draw(choice: str) -> float:
            won, lost = self._records[choice]
            return rng.betavariate(1 + won, 4 + lost)  # most trials gain nothing

        return max(choices, key=draw)

    def reward(self, choice: str, amount: float) -> None:
        """`amount` runs from 0 to 1."""
        for record in self._records.values():
            record[:] = [_MEMORY * part for part in record]
        self._records[choice][0] += amount
        self._records[choice][1] += 1 - amount
        self._outcomes += 1
        if self._outcomes % _SAVE_EVERY == 0:
            self._lab.remember(self._name, dict(self._records))
