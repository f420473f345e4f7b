"""Runs a batch of tasks on shared pools, into a folder from which the same call goes on."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import msgspec

from kopt.config.settings import Settings
from kopt.engine.campaign.interrupt import Interrupt
from kopt.engine.campaign.memory import keep_releasing_memory
from kopt.engine.campaign.progress import INTERRUPTED, CampaignResult, Progress
from kopt.engine.campaign.reporting import Reporter
from kopt.engine.campaign.resuming import identity_of, refusal
from kopt.engine.campaign.task_run import TaskRun, first_leaf
from kopt.engine.interfaces import Proposer, Strategy, Workers
from kopt.engine.log import log, own_log
from kopt.engine.pipeline.loads import StageSlots
from kopt.engine.search import strategies
from kopt.engine.state.budget import require_prices
from kopt.engine.state.shared import FolderGone, Shared, proposer_kind
from kopt.errors import InputError, KoptError, Stopped
from kopt.records import Task
from kopt.source.tasks import BrokenTask
from kopt.store import Loads, Spend
from kopt.store.damage import damaged, is_damage
from kopt.store.files import disk_full
from kopt.store.writer import Store, open_store

TICK_S = 0.25
TICKS_A_SAVE = 8
# With less room than this no more replies are bought, so that those on their way can still be stored.
LEAST_FREE_BYTES = 4 * 2**20


async def run_campaign(
    tasks: Sequence[Task | BrokenTask],
    settings: Settings,
    out: Path,
    *,
    workers: Workers | None = None,
    proposer: Proposer | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    interrupt: Interrupt | None = None,
    strategy: Strategy | None = None,
    reports: bool = True,
) -> CampaignResult:
    """Optimise the tasks, going on from what `out` holds. The pools and the strategy default to the settings' own.

    Raises a `KoptError` if it cannot start. After that, how it ended is in the result, and only a bug is raised.
    """
    strategy = strategy or strategies.get(settings.strategy)
    if not any(isinstance(task, Task) for task in tasks):
        raise _nothing_to_run([task.error for task in tasks if isinstance(task, BrokenTask)])
    interrupt = interrupt or Interrupt()
    starting = anyio.CancelScope()
    campaign: Campaign | None = None
    result = CampaignResult(out, INTERRUPTED, (), Spend(), Loads(), 0.0, "Interrupted before it began.")

    def on_interrupt() -> None:
        if campaign:
            campaign.interrupt(at_once=interrupt.requests > 1)
        else:
            starting.cancel()

    try:
        with own_log() as log_file, interrupt.delivered_to(on_interrupt), starting:
            async with AsyncExitStack() as stack:
                proposer = await _open_proposer(settings, proposer, stack)
                workers = workers or await _open_workers(settings, stack)
                await anyio.lowlevel.checkpoint()
                store = stack.enter_context(open_store(out))
                campaign = Campaign(settings, store, workers, proposer, on_progress, Reporter(out, reports))
                campaign.enrol(tasks)
                log_file.open(out / "kopt.log")
                result = await campaign.run(strategy)
    except ExceptionGroup as group:
        # Task groups wrap what passes through them.
        bugs = group.split(KoptError)[1]
        cause = first_leaf(bugs or group)
        raise cause from cause.__cause__
    return result


async def _open_proposer(settings: Settings, given: Proposer | None, stack: AsyncExitStack) -> Proposer | None:
    has_llm = bool(given or settings.model)
    kind = proposer_kind(settings, has_llm)
    if kind == "builtin" or (kind == "both" and not has_llm):
        return None
    if not has_llm:
        raise InputError("--proposer llm needs an LLM. Pass --model PROVIDER/NAME, or set KOPT_MODEL.")
    if given is None:
        from kopt.engine.pools.llm import open_proposer

        given = await stack.enter_async_context(open_proposer(settings))
    require_prices(settings, given)
    return given


async def _open_workers(settings: Settings, stack: AsyncExitStack) -> Workers:
    if settings.ray:
        from kopt.engine.pools.ray import open_ray_workers

        return await stack.enter_async_context(open_ray_workers(settings))
    from kopt.engine.pools.local import open_local_workers

    return await stack.enter_async_context(open_local_workers(settings))


def _nothing_to_run(errors: Sequence[InputError]) -> InputError:
    return InputError("\n".join(map(str, errors)) or "There is no task to run.")


def _without_secrets(settings: Settings) -> Settings:
    """A server's address may carry a password or a token."""
    if settings.base_url is None:
        return settings
    url = urlsplit(settings.base_url)
    bare = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="")
    return msgspec.structs.replace(settings, base_url=bare.geturl())


class Campaign:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        workers: Workers,
        proposer: Proposer | None,
        on_progress: Callable[[Progress], None] | None,
        reporter: Reporter,
    ) -> None:
        self._shared = Shared(settings, store, workers, proposer, self._stop)
        self._store = store
        self._on_progress = on_progress
        self._reporter = reporter
        self._runs: list[TaskRun] = []
        self._slots = StageSlots(self._shared)
        self._started = anyio.current_time()
        self._at_once = anyio.CancelScope()
        self._stopped: Stopped | None = None
        self._is_interrupted = False

    def enrol(self, tasks: Sequence[Task | BrokenTask]) -> None:
        """If no task can run, raises before it has changed anything."""
        devices = self._shared.workers.devices
        identities = {}
        errors = {}
        for task in tasks:
            if isinstance(task, BrokenTask):
                errors[task.name] = task.error
                continue
            stored = found.identity() if (found := self._store.find(task.name)) else None
            identities[task.name] = identity_of(task, devices, stored, self._shared.settings.entry is not None)
            if error := refusal(stored, identities[task.name]):
                errors[task.name] = error
        if len(errors) == len(tasks):
            raise _nothing_to_run(list(errors.values()))

        self._store.start_run(_without_secrets(self._shared.settings))
        for task in tasks:
            store = self._store.enrol(task.name, task.path)
            if task.name in errors:
                run = TaskRun(None, store, self._shared)
                run.finish(errors[task.name])
            else:
                store.set_identity(identities[task.name])
                run = TaskRun(identities[task.name].task, store, self._shared)
                run.enlist()
            self._runs.append(run)

    async def run(self, strategy: Strategy) -> CampaignResult:
        settings = self._shared.settings
        log.info("run_started", tasks=len(self._runs), strategy=settings.strategy, models=self._shared.llms)
        for warning in self._shared.workers.warnings:
            self._shared.notify(warning)
        with self._at_once:
            try:
                await self._run_tasks(strategy)
            except* Stopped as group:
                self._stop(Stopped(str(first_leaf(group))))
            except* Exception as group:
                if is_damage(damage := first_leaf(group)):
                    raise damaged(self._store.folder, damage) from damage
                log.exception("bug")
                with suppress(Stopped):
                    self._store.update_run(self._slots.loads(), 1, f"A bug in kopt: {first_leaf(group)!r}")
                raise
        self._shared.check_folder()
        self._close_books()
        if not self._at_once.cancel_called:
            self._publish()
            with anyio.CancelScope() as self._at_once:
                try:
                    await self._reporter.write()
                except Stopped as stopped:
                    self._stop(stopped)
                    self._close_books()
        exit_code, message = self._verdict()
        log.info("run_ended", exit_code=exit_code, message=message)
        self._publish()
        return CampaignResult(
            out=self._store.folder,
            exit_code=exit_code,
            tasks=tuple(run.record() for run in self._runs),
            spend=self._shared.spend_budget.spent,
            loads=self._slots.loads(),
            elapsed_s=anyio.current_time() - self._started,
            message=message,
        )

    async def _run_tasks(self, strategy: Strategy) -> None:
        async def run_task(run: TaskRun) -> None:
            await run.run(self._slots, strategy)
            if any(each.is_under_way for each in self._runs):  # or else all reports follow at once
                await self._reporter.task_ended(run.name)

        async with anyio.create_task_group() as background:
            background.start_soon(self._tick)
            background.start_soon(self._reporter.keep_current)
            background.start_soon(keep_releasing_memory)
            async with anyio.create_task_group() as tasks:
                # After a kill, the tasks that had no turn come first.
                for run in sorted(self._runs, key=lambda run: run.earlier_s):
                    if run.is_under_way:
                        tasks.start_soon(run_task, run)
            background.cancel_scope.cancel()

    def interrupt(self, *, at_once: bool) -> None:
        log.info("interrupt", at_once=at_once)
        if not self._is_interrupted:
            self._shared.notify("Stopping, and writing the results. Interrupt again to stop at once.")
        self._is_interrupted = True
        for run in self._runs:
            run.stop(None)
        if at_once:
            self._at_once.cancel()

    def _stop(self, cause: Stopped) -> None:
        if isinstance(cause, FolderGone):
            self._at_once.cancel()
        if self._stopped is None:
            log.error("stopped", error=str(cause))
            self._stopped = cause
            for run in self._runs:
                run.stop(cause)

    def _verdict(self) -> tuple[int, str]:
        codes = [run.exit_code for run in self._runs]
        if self._is_interrupted:
            return INTERRUPTED, "Interrupted. The same command goes on from here."
        if self._stopped:
            return max(self._stopped.exit_code, *codes), str(self._stopped)
        return max(codes), self._shared.unanswered

    def _close_books(self) -> None:
        """Record how everything ended, as far as the disk allows."""
        for run in self._runs:
            if run.is_under_way:
                with suppress(Stopped):
                    run.finish(None)
        try:
            self._store.update_run(self._slots.loads(), *self._verdict())
            self._store.sync()
        except Stopped as stopped:
            self._stop(stopped)

    async def _tick(self) -> None:
        while True:
            self._save()
            for _ in range(TICKS_A_SAVE):
                self._shared.check_folder()
                # What the user is shown is on the disk.
                progress = self._progress()
                await self._shared.make_durable()
                self._publish(progress)
                await anyio.sleep(TICK_S)

    def _save(self) -> None:
        self._store.update_run(self._slots.loads())
        for run in self._runs:
            run.save_clock()
        with suppress(OSError):
            disk = shutil.disk_usage(self._store.folder)
            # Some network file systems report no size at all.
            if self._shared.llms and disk.total and disk.free < LEAST_FREE_BYTES:
                self._stop(disk_full(self._store.folder))

    def _progress(self) -> Progress:
        return Progress(
            elapsed_s=anyio.current_time() - self._started,
            tasks=tuple(run.progress() for run in self._runs),
            spend=self._shared.spend_budget.spent,
            loads=self._slots.loads(),
            stopping=self._is_interrupted or self._stopped is not None,
        )

    def _publish(self, progress: Progress | None = None) -> None:
        notices = tuple(self._shared.notices)
        self._shared.notices.clear()
        if self._on_progress:
            self._on_progress(replace(progress or self._progress(), notices=notices))
