"""The frame that every strategy runs in: seeds, an LLM's work and knob moves, side by side."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

import anyio

from kopt.engine.interfaces import SearchOver
from kopt.engine.search.operators import Breeding
from kopt.engine.search.strategies.frames import try_recalled_regions
from kopt.engine.search.strategies.repair import shrunk
from kopt.engine.search.strategies.session import Session
from kopt.records import Seed, Trial

T = TypeVar("T")
Job = Callable[[], Coroutine[Any, Any, None]]

_SEEDS_AT_ONCE = 4


async def run(session: Session, *, with_llm: Job, with_knobs: Job) -> None:
    async def ask() -> None:
        await with_llm()
        session.asking = False
        session.wake()

    async with anyio.create_task_group() as group:
        if session.study.builtin:
            group.start_soon(_measure_seeds, session)
            group.start_soon(with_knobs)
        if session.asking:
            group.start_soon(ask)


async def keep_busy(
    session: Session,
    step: Callable[[], Awaitable[bool]],
    *,
    width: Callable[[int], int],
    done: Callable[[], bool],
    fed: Callable[[], bool],
) -> None:
    """Keep `width(running)` steps in flight until `done`.

    A step returns False when it had nothing to breed. The loop then sleeps until there is news, and ends if
    nothing is running and it is not `fed` from elsewhere.
    """
    running = 0
    dry_at = -1

    async def run_step(news: int) -> None:
        nonlocal running, dry_at
        if not await step():
            dry_at = max(dry_at, news)
        running -= 1
        session.wake(news=False)

    async with anyio.create_task_group() as group:
        while not session.over and (running or not done()):
            if not done() and dry_at != session.news and running < width(running):
                running += 1
                group.start_soon(run_step, session.news)
                await anyio.lowlevel.checkpoint()  # it takes its key, which the next `width` may count
            elif running or fed():
                await session.wait()
            else:
                break


async def together(jobs: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    results: dict[int, T] = {}

    async def run_job(index: int, job: Callable[[], Awaitable[T]]) -> None:
        results[index] = await job()

    async with anyio.create_task_group() as group:
        for index, job in enumerate(jobs):
            group.start_soon(run_job, index, job)
    return [results[index] for index in sorted(results)]


async def finish_unfinished(session: Session, prefix: str, *, uses_llm: bool) -> list[Trial]:
    """Attempts that an earlier run began. Their replies may be paid for already."""
    nothing_new = Breeding(uses_llm, lambda shard, rng: None)
    trials = await together(partial(session.attempt, key, nothing_new) for key in session.study.unfinished(prefix))
    return [trial for trial in trials if trial is not None]


async def _measure_seeds(session: Session) -> None:
    """A few at a time: a long list queued at once would leave no trial, and no time, to tune the best of it."""
    budget = session.study.settings.trials
    window = min(session.study.window(False), _SEEDS_AT_ONCE)
    turns = anyio.Semaphore(window if budget is None else min(window, max(2, budget // 4)))

    async def measure(seed: Seed) -> None:
        await _measure_seed(session, seed)
        turns.release()

    async with anyio.create_task_group() as group:
        group.start_soon(try_recalled_regions, session)
        with session.seed_scope:
            try:
                async for seed in session.study.seeds():
                    if seed.example:
                        session.examples.append(seed.example)
                    if seed.source is not None:
                        await turns.acquire()
                        group.start_soon(measure, seed)
            except SearchOver:
                pass  # the next attempt is refused as well
    session.seeding = False
    session.wake()


async def _measure_seed(session: Session, seed: Seed) -> None:
    key = f"seed/{seed.origin}"
    trial = await session.attempt_seed(key, seed)
    trial = trial and await shrunk(session, key, trial)
    if trial is not None and trial.measurement is not None:
        session.seeds.append(trial)
        session.wake()
