"""One task's seeders, and the seeds that they have made."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio

from kopt.engine.log import log
from kopt.engine.pools.local.device_judge import answer_of
from kopt.engine.pools.local.processes import Placement, Worker, WorkerKilled
from kopt.engine.pools.local.scratch import ScratchFault
from kopt.engine.pools.local.spawner import Spawner
from kopt.engine.pools.local.urgency import Urgency
from kopt.engine.retry import retrying
from kopt.engine.waiting import Changes
from kopt.errors import KoptError
from kopt.hw.worker import messages
from kopt.records import Seed
from kopt.records.trial import TRAILING

_SEED_LIMIT_S = 900.0


class Seeding:
    def __init__(self, on_seed: Callable[[Seed], None] = lambda _: None) -> None:
        self.plans_left = 0
        self._on_seed = on_seed
        self._seeds: list[Seed] = []
        self._best: dict[str, str] = {}  # by plan, the source of its first seed of the first rank
        self._plans: dict[str, str] = {}  # by source
        self._best_ms: dict[str, float] = {}  # by plan
        self._seeders: dict[str, Worker] = {}  # by plan, those that have made their best seed
        self._ended: set[str] = set()
        self._given = 0
        self._news = Changes()

    def add(self, seed: Seed) -> None:
        self._seeds.append(seed)
        self._on_seed(seed)
        self._news.announce()

    def urgency_of(self, source: str) -> Urgency:
        if source not in self._plans or source in self._best.values() or not self._best:
            return Urgency.FIRST
        return self._urgency_of_the_rest(self._plans[source])

    def note_time(self, source: str, latency_ms: float) -> None:
        """Of any source that has passed."""
        if (plan := self._plans.get(source)) is not None:
            self._best_ms[plan] = min(latency_ms, self._best_ms.get(plan, latency_ms))
            self._order_seeders()

    def _order_seeders(self) -> None:
        """Beside a recipe's seed, further schedules of the compiler's seldom win, and each takes seconds to make."""
        for plan, seeder in self._seeders.items():
            is_second = plan == "compiler" and len(self._best) > 1
            seeder.give_way(max(self._urgency_of_the_rest(plan), Urgency.TUNING if is_second else Urgency.FIRST))
            self._news.announce()

    def _urgency_of_the_rest(self, plan: str) -> Urgency:
        is_behind = self._best_ms.get(plan, 0.0) > TRAILING * min(self._best_ms.values(), default=0.0)
        return Urgency.TRAILING_SEEDS if is_behind and plan in self._best else Urgency.LATER_SEEDS

    async def follow(
        self, plan: str, spawner: Spawner, placement: Placement, turns: anyio.Semaphore, began: anyio.Event
    ) -> None:
        """Count it in `plans_left` first."""

        async def run_seeder() -> None:
            worker = await spawner.spawn("seeder", placement, spawner.cores)

            def take(seed: Seed) -> None:
                if seed.source:
                    self._plans.setdefault(seed.source, plan)
                if seed.source and seed.rank == 0 and plan not in self._best:
                    self._best[plan], self._seeders[plan] = seed.source, worker
                    self._order_seeders()
                self.add(seed)

            try:
                answer_of(await worker.ask(messages.MakeSeeds(plan), _SEED_LIMIT_S, take))
            finally:
                self._seeders.pop(plan, None)
                worker.end()

        try:
            async with turns:
                began.set()
                await retrying(run_seeder, spawner.task.name, "seeds", (WorkerKilled, ScratchFault))
        except (KoptError, RuntimeError, TimeoutError) as error:
            log.warning("seeds failed", task=spawner.task.name, plan=plan, error=str(error))
            cause = str(error).strip().rpartition("\n")[2] or "it took too long"
            self.add(Seed(f"plan:{plan}", None, f"The `{plan}` seeds could not be made: {cause}"))
        finally:
            self.plans_left -= 1
            self._ended.add(plan)
            self._news.announce()

    async def follow_after(self, first: str, *arguments: Any) -> None:
        """As `follow`, once another plan's best seed has passed, or that plan has ended."""
        await self._news.until(lambda: first in self._best_ms or first in self._ended)
        await self.follow(*arguments)

    async def seeds(self) -> AsyncIterator[Seed]:
        """Every call gives the same seeds in the same order: a Ray node is asked for them by number."""
        for index in itertools.count():
            while index == len(self._seeds) and self.plans_left:
                await self._news.next()
            if index == len(self._seeds):
                return
            if index == self._given:
                self._seeds[index:] = sorted(self._seeds[index:], key=lambda seed: seed.rank)
                self._given += 1
            yield self._seeds[index]
