"""One task's life in a run: baselines, search, audit."""

from __future__ import annotations

import math
from contextlib import AsyncExitStack
from dataclasses import replace

import anyio

from kopt.engine.campaign import originals
from kopt.engine.campaign.auditor import Auditor
from kopt.engine.campaign.briefing import brief
from kopt.engine.campaign.housekeeping import keep_tidy
from kopt.engine.campaign.progress import INTERRUPTED, TaskProgress
from kopt.engine.campaign.recall import recall
from kopt.engine.campaign.resuming import check_computation
from kopt.engine.campaign.study import TaskStudy
from kopt.engine.interfaces import Evaluator, SearchOver, Strategy
from kopt.engine.log import log
from kopt.engine.phases import Phases
from kopt.engine.pipeline.flow import open_pipeline
from kopt.engine.pipeline.loads import StageSlots
from kopt.engine.retry import retrying
from kopt.engine.state import scale
from kopt.engine.state.artifacts import BEST_OPERATOR, CALLS
from kopt.engine.state.search import Search
from kopt.engine.state.shared import Shared
from kopt.errors import InputError, KoptError, Stopped, UnfitTask, WorkerFault
from kopt.records import Task
from kopt.source.operators import as_learnt
from kopt.store import TaskRecord, TaskStatus
from kopt.store.files import writing
from kopt.store.writer import TaskStore

# After an interrupt: how long work in flight may go on, and when the audit of the best trial is given up.
DRAIN_S = 5.0
LAST_AUDIT_S = 25.0
# How long a strategy may take to note its last results, once no attempt is left.
WIND_UP_S = 0.5


def first_leaf(group: BaseException) -> BaseException:
    while isinstance(group, BaseExceptionGroup):
        group = group.exceptions[0]
    return group


class TaskRun:
    def __init__(self, task: Task | None, store: TaskStore, shared: Shared) -> None:
        self.task = task  # None where it is refused
        self.store = store
        self.exit_code = 0
        self._shared = shared
        self._stored = store.record()
        self._status: TaskStatus = self._stored.status
        self._error = ""
        self._search: Search | None = None
        self._auditor: Auditor | None = None
        self._phases = Phases()
        self._scope = anyio.CancelScope()
        self._stop_cause: KoptError | None = None
        self._is_stopping = False
        self._has_all_baselines = False

    @property
    def is_under_way(self) -> bool:
        return self._status in ("waiting", "searching", "auditing")

    @property
    def name(self) -> str:
        return self._stored.name

    @property
    def earlier_s(self) -> float:
        return self._stored.elapsed_s

    def enlist(self) -> None:
        """Wait for a turn, unless an earlier run has left nothing to do."""
        stored, limit = self._stored, self._shared.settings.trials
        has_its_trials = limit is not None and stored.trials.total >= limit
        has_its_file = (self._shared.store.folder / stored.name / BEST_OPERATOR).exists()
        may_have_changed = stored.info and stored.info.conditions.imports_own_code  # only running it tells
        if may_have_changed or not (stored.status == "done" and has_its_trials and has_its_file):
            self._set_status("waiting")

    async def run(self, slots: StageSlots, strategy: Strategy) -> None:
        error: BaseException | None = None
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    await self._work(await self._open(stack), slots, strategy)
        except* (InputError, UnfitTask, WorkerFault) as group:
            error = first_leaf(group)
        if self._search:
            error = self._search.error or error
        self.finish(error if isinstance(error, KoptError) else None)

    def stop(self, cause: KoptError | None) -> None:
        """End early: for a `cause` in the surroundings, or with None for an interrupt."""
        if not self._is_stopping:
            self._stop_cause = cause
        self._is_stopping = True
        if self._search is None:
            self._scope.cancel()
            return
        self._search.close("error" if cause else "interrupt")
        if cause is None:
            self._search.give_up_after(DRAIN_S)
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + LAST_AUDIT_S)

    def finish(self, error: KoptError | None) -> None:
        ended_by = self._search.ended_by if self._search else ""
        error = error or self._stop_cause
        status: TaskStatus
        if error:
            status = "unfit" if isinstance(error, UnfitTask) else "stopped"
            status = "failed" if isinstance(error, InputError) else status
            self.exit_code, self._error, ended_by = error.exit_code, str(error), "error"
        elif self._is_stopping:
            status, self.exit_code, ended_by = "interrupted", INTERRUPTED, "interrupt"
        else:
            status = "done"
        if self._search and not self._has_all_baselines:
            self._shared.notify(f"{self._stored.name}: torch.compile's baseline was not ready, so nothing was audited.")
        self._status = status
        log.info("task_ended", task=self._stored.name, status=status, ended_by=ended_by, error=self._error)
        self.save_clock()
        self.store.set_status(status, ended_by=ended_by, error=self._error, exit_code=self.exit_code)
        # A batch may be long, and a search holds sources.
        self._stored, self._search, self._auditor = self.store.record(), None, None
        self.store.drop_cache()

    def record(self) -> TaskRecord:
        """How it ended, even where a full disk kept that out of the store."""
        return replace(self.store.record(), status=self._status, error=self._error, exit_code=self.exit_code)

    def save_clock(self) -> None:
        if self._search:
            self.store.set_elapsed(self._search.elapsed_s)

    def progress(self) -> TaskProgress:
        stored, search = self._stored, self._search
        progress = TaskProgress(
            name=stored.name,
            status=self._status,
            trials=stored.trials,
            spend=stored.spend,
            baselines_ms=stored.info.baselines_ms if stored.info else None,
            best_latency_ms=stored.best_latency_ms,
            winner=self._auditor.winner if self._auditor else stored.winner,
            elapsed_s=stored.elapsed_s,
            phase=self._phases.name,
            phase_s=self._phases.elapsed_s,
            error=self._error,
        )
        if search is None:
            return progress
        best = search.best
        is_timed = self._status == "searching" and math.isfinite(search.deadline)
        return replace(
            progress,
            trials=search.counts,
            spend=search.spend,
            baselines_ms=search.info.baselines_ms if self._has_all_baselines else None,
            best_latency_ms=best.measurement.latency_ms if best and best.measurement else None,
            best_origin=best.origin if best else None,
            elapsed_s=search.elapsed_s,
            time_left_s=max(0.0, search.deadline - anyio.current_time()) if is_timed else None,
            in_flight=len(search.jobs),
        )

    def _set_status(self, status: TaskStatus) -> None:
        self._status = status
        self.store.set_status(status)

    async def _open(self, stack: AsyncExitStack) -> Evaluator:
        task, shared = self.task, self._shared
        assert task is not None
        seeds = shared.builtin and not self.store.has_all_seeds()
        if task.calls is not None:
            task = replace(task, calls=str(shared.store.folder / task.name / CALLS))
        with self._phases.listening():
            evaluator = await retrying(
                lambda: stack.enter_async_context(shared.workers.open(task, seeds=seeds)), task.name, "baselines"
            )
        seconds = {phase: round(spent_s, 3) for phase, spent_s in self._phases.spent_s.items()}
        log.info("set_up", task=task.name, seconds=seconds)
        return evaluator

    async def _work(self, evaluator: Evaluator, slots: StageSlots, strategy: Strategy) -> None:
        assert self.task is not None
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.task = as_learnt(self.task, evaluator.info)
        check_computation(self.task, evaluator.info, self.store)
        with self._phases.listening():
            briefing = await brief(evaluator, self.store, self._shared)
        log.info("baselines", task=self.task.name, baselines_ms=evaluator.info.baselines_ms)
        self._search = search = Search(self.task, evaluator, self.store, self._shared)
        search.briefing = briefing
        self.store.set_info(search.info)
        with writing(search.folder.path):
            search.folder.make()
        for warning in (*evaluator.info.warnings, *briefing.notes):
            search.note(warning)
        self._has_all_baselines = evaluator.has_all_baselines
        self._auditor = auditor = Auditor(search)
        await auditor.start()
        await recall(search)
        self._set_status("searching")

        async with anyio.create_task_group() as audits:
            audits.start_soon(self._audit_when_possible, search, auditor)
            audits.start_soon(keep_tidy, search)
            async with open_pipeline(search, slots) as pipeline:
                await _explore(search, TaskStudy(search, pipeline), strategy)
            _report_loose_ends(search)
            self._set_status("auditing")
            if not self._has_all_baselines and (search.error or self._is_stopping) and search.best is None:
                audits.cancel_scope.cancel()  # there is nothing to wait for them for
        if self._has_all_baselines:
            originals.review(search)
            await auditor.settle(is_final=True)

    async def _audit_when_possible(self, search: Search, auditor: Auditor) -> None:
        evaluator = search.evaluator
        if not evaluator.has_all_baselines:
            began = anyio.current_time()
            with self._phases.listening("building the compile baseline"):
                await evaluator.all_baselines()
            seconds = round(anyio.current_time() - began, 3)
            log.info("baselines", task=search.task.name, baselines_ms=evaluator.info.baselines_ms, after_s=seconds)
        search.info = scale.with_further_baselines(evaluator.info, search.info)
        self._has_all_baselines = True
        self.store.set_info(search.info)
        for warning in evaluator.info.warnings:
            search.note(warning)
        await auditor.take_all_baselines()
        await auditor.keep_current()


async def _explore(search: Search, study: TaskStudy, strategy: Strategy) -> None:
    strategy_ended = anyio.Event()

    async def follow_strategy() -> None:
        shared = search.shared
        try:
            if (study.builtin or study.llms) and not search.ended_by:
                await strategy(study)
        except* SearchOver:
            pass
        except* InputError as group:
            search.fail(InputError(str(first_leaf(group))))
        search.close("budget" if shared.proposer and search.llms_gone and not study.builtin else "strategy")
        strategy_ended.set()

    if search.trial_budget.is_spent:
        search.close("trials")
    async with anyio.create_task_group() as tasks:
        study.start(tasks)
        tasks.start_soon(follow_strategy)
        await search.wait_until_over()
        with anyio.move_on_after(WIND_UP_S):
            await strategy_ended.wait()
        tasks.cancel_scope.cancel()


def _report_loose_ends(search: Search) -> None:
    if search.ended_by == "time" and search.shared.builtin and not search.store.has_all_seeds():
        advice = "The same command makes the rest; a longer --time-limit helps."
        search.shared.notify(f"{search.task.name}: Time ran out before every seed was made. {advice}")
    if unfinished := len(search.store.unfinished()):
        advice = "The same command takes them up again."
        search.shared.notify(f"{search.task.name}: Requests left unfinished: {unfinished}. {advice}")
    if search.ended_by == "time" and search.requests_withdrawn and not search.replies:
        silence = "No LLM could be reached within the time limit; kopt.log has the errors."
        if search.shared.builtin:
            search.note(silence)
        else:
            search.fail(Stopped(silence))
