"""Which work comes first when there are too few cores for all of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import anyio

from kopt.engine.waiting import Changes

_LONGEST_WAIT_S = 10.0  # one seed that takes minutes must not stop every task's tuning


class Urgency(IntEnum):
    """As nice values."""

    FIRST = 0  # set-up, baselines, judging, each plan's best seed, and LLMs' candidates
    LATER_SEEDS = 5
    TUNING = 10
    TRAILING_SEEDS = 15  # the rest of a plan whose best is far behind another's


class BestSeeds:
    """Counts the plans' best seeds that are being compiled or judged, over all tasks. Tuning waits for them."""

    def __init__(self) -> None:
        self._count = 0
        self._changes = Changes()

    @contextmanager
    def in_hand(self) -> Iterator[None]:
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1
            self._changes.announce()

    async def until_judged(self) -> None:
        with anyio.move_on_after(_LONGEST_WAIT_S):
            await self._changes.until(lambda: not self._count)
