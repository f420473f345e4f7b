"""Judges the built-in seeds, the likeliest winners first."""

from __future__ import annotations

import math
from collections import Counter
from typing import Literal

import anyio

from kopt.engine.interfaces import SearchOver
from kopt.engine.search.strategies.frames import try_recalled_regions
from kopt.engine.search.strategies.repair import shrunk
from kopt.engine.search.strategies.session import Session
from kopt.engine.search.strategies.sweeps import is_crowded
from kopt.engine.waiting import Changes
from kopt.records import Seed
from kopt.records.trial import LONG_SHOT, TRAILING

Lane = Literal["first", "later", "trailing"]

_MOST_AT_ONCE = 4  # in one lane
_CORES_A_LATER_SEED = 3
# On a crowded GPU, a new source keeps its task's referee from a dozen knob trials, and slows every other task's.
_UNLIKELY_SEED_GAP_S = 30.0


class SeedQueue:
    """A few at a time: a long list queued at once would leave no trial, and no time, to tune the best of it.

    Each lane has turns of its own, so that no seed waits for a slow one that is less likely to win. Trailing seeds
    start only when no later one is left.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: list[Seed] = []
        self._running: list[tuple[Lane, Seed]] = []
        self._best_ms: dict[str, float] = {}  # by family
        self._has_all = False
        self._changes = Changes()

    async def run(self) -> None:
        session = self._session
        async with anyio.create_task_group() as group:
            group.start_soon(try_recalled_regions, session)
            with session.seed_scope:
                async with anyio.create_task_group() as collecting:
                    collecting.start_soon(self._collect)
                    while self._waiting or not self._has_all:
                        if (turn := self._next()) is None:
                            await self._changes.next()
                            continue
                        self._waiting.remove(turn[1])
                        self._running.append(turn)
                        session.first_seeds += turn[0] == "first"
                        group.start_soon(self._judge, *turn)
        session.seeding = False
        session.wake()

    async def _collect(self) -> None:
        try:
            async for seed in self._session.study.seeds():
                if seed.example:
                    self._session.examples.append(seed.example)
                if seed.source is not None:
                    self._waiting.append(seed)
                    self._changes.announce()
        except SearchOver:
            pass  # the next attempt is refused as well
        self._has_all = True
        self._changes.announce()

    def _next(self) -> tuple[Lane, Seed] | None:
        study, busy = self._session.study, Counter(lane for lane, _ in self._running)
        most = min(study.window(False), _MOST_AT_ONCE)
        if (budget := study.settings.trials) is not None and len(self._running) >= min(most, max(2, budget // 4)):
            return None
        later = min(most, math.ceil(study.compile_cores / _CORES_A_LATER_SEED))
        widths = {"first": most, "later": later, "trailing": int(not busy["later"])}
        # How its family's first seed does decides a later one's lane.
        unjudged = {seed.family for lane, seed in self._running if lane == "first"} - self._best_ms.keys()
        turns = [(self._lane_of(seed), seed) for seed in self._waiting if not seed.rank or seed.family not in unjudged]
        turns.sort(key=lambda turn: (turn[0] == "trailing", turn[1].rank))
        return next((turn for turn in turns if busy[turn[0]] < widths[turn[0]]), None)

    @property
    def _is_crowded(self) -> bool:
        return is_crowded(self._session)

    def _lane_of(self, seed: Seed) -> Lane:
        if not seed.rank:
            return "first"
        if seed.rank >= LONG_SHOT and self._is_crowded:
            return "trailing"
        leading_ms = min(self._best_ms.values(), default=0.0)
        return "trailing" if self._best_ms.get(seed.family, 0.0) > TRAILING * leading_ms else "later"

    async def _judge(self, lane: Lane, seed: Seed) -> None:
        session, key = self._session, f"seed/{seed.origin}"
        if lane == "trailing" and seed.rank > 1 and self._is_crowded:
            await anyio.sleep(_UNLIKELY_SEED_GAP_S)
        trial = await session.attempt_seed(key, seed)
        trial = trial and await shrunk(session, key, trial)
        if trial is not None and trial.measurement is not None:
            self._best_ms[seed.family] = min(trial.measurement.latency_ms, self._best_ms.get(seed.family, math.inf))
            session.seeds.append(trial)
        session.first_seeds -= lane == "first"
        session.wake()
        self._running.remove((lane, seed))
        self._changes.announce()
