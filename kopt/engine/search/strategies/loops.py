"""The frame that every strategy runs in: seeds, an LLM's work and knob moves, side by side."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

import anyio

from kopt.engine.log import log
from kopt.engine.search.operators import Breeding
from kopt.engine.search.strategies.seed_queue import SeedQueue
from kopt.engine.search.strategies.session import Session
from kopt.records import Trial

T = TypeVar("T")
Job = Callable[[], Coroutine[Any, Any, None]]


async def run(session: Session, *, with_llm: Job, with_knobs: Job) -> None:
    async def ask() -> None:
        await with_llm()
        session.asking = False
        session.wake()

    async def tune() -> None:
        try:
            await with_knobs()
        except* (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            # Knobs come from any source, and their times from candidate code. The seeds and other tasks still count.
            log.exception("tuning_failed", task=session.study.task.name)
            session.study.note("Tuning stopped at a bug in kopt, which kopt.log shows.")

    async with anyio.create_task_group() as group:
        if session.study.builtin:
            group.start_soon(SeedQueue(session).run)
            group.start_soon(tune)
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
