"""One task's search in this run: its jobs in flight, its budgets, its best trial, and how it ends."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import anyio

from kopt.engine.interfaces import Evaluator, LLMsGone, SearchOver, Unanswered, Withdrawing
from kopt.engine.log import log
from kopt.engine.state.artifacts import TaskFolder
from kopt.engine.state.budget import TrialBudget
from kopt.engine.state.job import Job
from kopt.engine.state.shared import Shared
from kopt.engine.waiting import Changes
from kopt.errors import KoptError, WorkerFault
from kopt.records import Briefing, Task, Trial, digest
from kopt.store.writer import TaskStore

# How long a knob move that is being timed may run past the end of the search.
GRACE_S = 5.0
# Of the time limit, how much longer seeds of the first rank get.
FIRST_SEEDS_GRACE = 0.5
# How long past its end a model's graph waits for a first accepted seed, which takes long for a deep one.
FIRST_SEED_S = 600.0
MOST_JOBS_LOST_IN_A_ROW = 3


class Search:
    def __init__(self, task: Task, evaluator: Evaluator, store: TaskStore, shared: Shared) -> None:
        self.task = task
        self.evaluator = evaluator
        self.store = store
        self.shared = shared
        self.folder = TaskFolder(shared.store.folder / task.name)

        record = store.record()
        # Every run keeps the first run's baselines as its scale, so that old and new trials compare.
        self.info = replace(evaluator.info, baselines_ms=(record.info or evaluator.info).baselines_ms)
        self.briefing = Briefing()
        self.counts = record.trials
        self.spend = record.spend
        self.replies = 0  # in this run
        self.requests_withdrawn = 0
        self.best: Trial | None = None
        self.find_best()

        settings = shared.settings
        self.trial_budget = TrialBudget(settings.trials, record.trials.total)

        self.jobs: dict[str, Job] = {}
        self.digests_in_flight: Counter[str] = Counter()
        self.fingerprints_in_flight: set[str] = set()
        self.changes = Changes()
        self.ended_by = ""
        self.error: KoptError | None = None
        self._unanswered = ""
        self._jobs_lost = 0
        self._patience = anyio.CancelScope()

        self._earlier_s = max(record.elapsed_s, store.last_elapsed_s())
        self._started = anyio.current_time()
        self._stopped: float | None = None
        limit = settings.time_limit or math.inf
        self._share_ends = self._started + limit * (task.share or 1)
        shared.first_search_began = min(shared.first_search_began, self._started)
        self.deadline = max(self._share_ends, shared.first_search_began + limit)

    @property
    def elapsed_s(self) -> float:
        now = anyio.current_time() if self._stopped is None else self._stopped
        return self._earlier_s + now - self._started

    @property
    def llms_gone(self) -> str:
        """Why this task may send no request, if it may not."""
        return self._unanswered or self.shared.llms_gone

    def require_llms(self, job: Job) -> None:
        if cause := self.shared.llms_gone if job.outlasts_silence else self.llms_gone:
            raise LLMsGone(cause)

    def lose_llms(self, silence: Unanswered) -> None:
        """For this task alone: the others of a batch have yet to leave their prompts."""
        if self._unanswered:
            return
        self._unanswered = str(silence)
        if self.shared.builtin:
            self.shared.notify(f"{self.task.name}: {silence} The built-in search goes on.")
        else:  # the strategy ends once it has followed up the replies that did come
            self.error, self.shared.unanswered = self.error or silence, str(silence)

    def find_best(self) -> None:
        self.best = next(iter(self.store.top(1)), None)
        self._discredited = self.store.discredited()

    def is_new_best(self, trial: Trial) -> bool:
        if trial.status != "accepted" or trial.candidate is None or trial.candidate.structure in self._discredited:
            return False
        return self.best is None or trial.score > self.best.score

    def note(self, text: str) -> None:
        if self.store.add_note(text):
            self.shared.notify(f"{self.task.name}: {text}")

    def track(self, job: Job) -> None:
        self.jobs[job.key] = job
        job.holdings.callback(self._untrack, job)

    def claim_source(self, job: Job) -> None:
        """Let operators see that the job's source, if it has one, is on its way."""
        if job.proposal is not None and job.proposal.source is not None:
            source_digest = digest(job.proposal.source)
            self.digests_in_flight[source_digest] += 1
            job.holdings.callback(self._release_source, source_digest)

    def _release_source(self, source_digest: str) -> None:
        self.digests_in_flight[source_digest] -= 1
        if not self.digests_in_flight[source_digest]:
            del self.digests_in_flight[source_digest]

    def _untrack(self, job: Job) -> None:
        del self.jobs[job.key]
        if job.trial and job.candidate and not job.is_duplicate:
            self._jobs_lost = 0
        if not self.jobs or job.is_first_seed:
            self.changes.announce()

    def lose(self, job: Job, fault: WorkerFault) -> None:
        """Give a job up with no trial. Its reply stays in the store, for the next run."""
        log.error("job_lost", task=self.task.name, key=job.key, error=str(fault))
        self.note(f"The workers kept failing on a candidate, which was left out: {fault}")
        self._jobs_lost += 1
        if self._jobs_lost >= MOST_JOBS_LOST_IN_A_ROW:
            self.fail(fault)

    def require_open(self) -> None:
        if self.ended_by:
            raise SearchOver(self.ended_by)

    def close(self, ended_by: str) -> None:
        """Admit nothing more, and drop what has cost nothing yet. Seeds and paid replies are still judged."""
        if self.ended_by:
            return
        self.ended_by = ended_by
        log.info("search_closed", task=self.task.name, ended_by=ended_by, in_flight=len(self.jobs))
        self._abandon(_has_cost_nothing)
        awaited = [job for job in self.jobs.values() if job.is_paid_for and job.reply is None]
        if isinstance(self.shared.proposer, Withdrawing):
            for job in awaited:
                self.shared.proposer.withdraw(job.name)
        if awaited and ended_by == "time":
            self.shared.notify(
                f"{self.task.name}: Time is up. Replies still to come, and to be judged: {len(awaited)}."
            )
        self.changes.announce()

    def fail(self, error: KoptError) -> None:
        self.error = self.error or error
        self.close("error")
        self.abandon_all()

    def give_up_after(self, seconds: float) -> None:
        """Wait no longer than this for what is in flight. Stored replies are judged by the next run."""
        self._patience.deadline = min(self._patience.deadline, anyio.current_time() + seconds)

    def abandon_all(self) -> None:
        self._abandon(lambda job: True)

    async def wait_until_over(self) -> None:
        with anyio.CancelScope(deadline=self._share_ends):
            await self.changes.until(lambda: self.ended_by)
        with anyio.CancelScope(deadline=self.deadline):
            await self.changes.until(lambda: self.ended_by or self._gives_way())
        if self.task.share and self.shared.builtin and not self.shared.llms:
            with anyio.move_on_after(FIRST_SEED_S):
                await self.changes.until(lambda: self.ended_by or self.best or self.store.has_all_seeds())
        self.close("time")
        with self._patience:
            if self.ended_by == "time":
                # Seeds that still queue are stored for the next run, and are judged late only for want of any result.
                await self.changes.until(lambda: self.best or not self.jobs)
                self._abandon(lambda job: not (job.uses_llm or job.is_first_seed or _is_being_measured(job)))
                with anyio.CancelScope(deadline=self.deadline + FIRST_SEEDS_GRACE * (self._share_ends - self._started)):
                    await self.changes.until(lambda: not any(job.is_first_seed for job in self.jobs.values()))
                self._abandon(lambda job: not job.uses_llm and not _is_being_measured(job))
            with anyio.move_on_after(GRACE_S):
                await self.changes.until(lambda: not self.jobs)
            self._abandon(lambda job: job.is_knob_move)
            await self.changes.until(lambda: not self.jobs)
        self.abandon_all()
        await self.changes.until(lambda: not self.jobs)
        self._stopped = anyio.current_time()

    def _gives_way(self) -> bool:
        """A model's graphs have one time limit. Past its own share, each goes on unless another needs the time more."""
        if self.task.share is None:
            return True
        if self.best is None or self.best.measurement is None:
            return False
        others = [each.record() for each in self.shared.store.tasks()]
        if any(each.status == "waiting" for each in others):
            return True
        is_ahead = self.best.measurement.latency_ms < min(self.info.baselines_ms.values())
        shares = [each.task.share or 0 for each in others if each.task and each.status == "searching"]
        return is_ahead and max(shares, default=0) > self.task.share

    def _abandon(self, condition: Callable[[Job], bool]) -> None:
        for job in list(self.jobs.values()):
            if condition(job):
                job.abandon(SearchOver(self.ended_by))


def _has_cost_nothing(job: Job) -> bool:
    if job.has_verdict:
        return False
    if job.uses_llm:
        return not job.is_paid_for
    return job.is_knob_move and not _is_being_measured(job)


def _is_being_measured(job: Job) -> bool:
    return job.has_verdict or job.has_reached_device
