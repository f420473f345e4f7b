"""The stages that all tasks share: admit > breed > propose > screen > compile > measure > select."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from anyio.abc import TaskGroup

from kopt.engine.interfaces import LLMsGone
from kopt.engine.pipeline.inbox import Inbox, Lane
from kopt.engine.stages.admit import admit
from kopt.engine.stages.breed import breed
from kopt.engine.stages.compile import compile_kernels
from kopt.engine.stages.measure import measure
from kopt.engine.stages.propose import propose
from kopt.engine.stages.screen import screen
from kopt.engine.stages.select import select
from kopt.engine.state.gauges import Gauge, now
from kopt.engine.state.job import Job, Step
from kopt.engine.state.search import Search
from kopt.engine.state.shared import Shared
from kopt.errors import InputError, UnfitTask, WorkerFault
from kopt.store import Loads, StageLoad

Work = Callable[[Job], Awaitable[Step | None]]


class Stage:
    def __init__(self, work: Work, slots: int) -> None:
        self.work = work
        self.slots = slots
        self.inbox = Inbox()
        self.lanes: dict[Search, Lane] = {}
        self.active = Gauge()
        self.jobs = 0

    def fill_slots(self) -> list[Turn]:
        turns = []
        while self.active.value < self.slots and (taken := self.inbox.take()):
            lane, job = taken
            lane.active += 1
            self.active.add(1)
            turns.append(Turn(self, lane, job))
        return turns

    def load(self, seconds: float) -> StageLoad:
        queued = self.inbox.queued
        return StageLoad(
            slots=self.slots,
            load=min(1.0, self.active.mean_over(seconds) / self.slots),
            mean_queue=queued.mean_over(seconds),
            max_queue=queued.peak,
            jobs=self.jobs,
            active=self.active.value,
            queued=queued.value,
        )


class Turn(NamedTuple):
    """A job that holds one of a stage's slots."""

    stage: Stage
    lane: Lane
    job: Job

    async def take(self) -> Step | None:
        """Do the work and give the slot back."""
        stage, lane, job = self
        started = now()
        step = None
        if not job.ended.is_set():
            stage.jobs += 1
            with job.being_worked_on():
                try:
                    step = await stage.work(job)
                except WorkerFault as fault:
                    job.search.lose(job, fault)
                except (InputError, UnfitTask) as error:
                    job.search.fail(error)
        lane.served_s += now() - started
        lane.active -= 1
        stage.active.add(-1)
        return step


class Pipeline:
    def __init__(self, shared: Shared, tasks: TaskGroup) -> None:
        self._shared = shared
        self._tasks = tasks
        self._stages = {
            Step.BREED: Stage(breed, 1),
            Step.PROPOSE: Stage(_breed_and_propose, shared.settings.concurrency),
            Step.SCREEN: Stage(screen, 1),
            Step.COMPILE: Stage(compile_kernels, shared.workers.compile_slots),
            Step.MEASURE: Stage(measure, shared.workers.measure_slots),
            Step.SELECT: Stage(select, 1),
        }
        self._searches = 0
        self._totals = {"seconds": 0.0}
        self._readings: dict[str, float] = {}

    @contextmanager
    def serving(self, search: Search) -> Iterator[None]:
        self._count_searches(+1)
        for step, stage in self._stages.items():
            width = search.evaluator.width if step == Step.MEASURE else stage.slots
            stage.lanes[search] = Lane(sum(search.window.values()), width)
        try:
            yield
        finally:
            for stage in self._stages.values():
                stage.inbox.remove(stage.lanes.pop(search))
            self._count_searches(-1)

    async def submit(self, job: Job) -> None:
        """Wait until the job is admitted or refused. From then on it is the pipeline's, whatever the caller does."""
        step = None
        try:
            if not job.ended.is_set():
                with job.being_worked_on():
                    step = await admit(job)
        finally:
            self._start(self._forward(job, step))

    def loads(self) -> Loads:
        self._count_searches(0)
        seconds = self._totals["seconds"]
        requests = self._shared.requests
        pools = {name: total / seconds for name, total in self._totals.items() if name != "seconds" and seconds}
        if self._shared.proposer:
            pools = {"llm": requests.mean_over(seconds) / self._shared.settings.concurrency, **pools}
        return Loads(
            elapsed_s=seconds,
            trials=self._stages[Step.SELECT].jobs,
            stages={step.name.lower(): stage.load(seconds) for step, stage in self._stages.items()},
            pools={name: min(1.0, share) for name, share in pools.items()},
            requests_in_flight=requests.value,
            mean_requests_in_flight=requests.mean_over(seconds),
            max_requests_in_flight=requests.peak,
        )

    def _count_searches(self, change: int) -> None:
        """Loads cover only the time in which some task was searching."""
        readings = {"seconds": now(), **self._shared.workers.busy_seconds()}
        if self._searches:
            for name, value in readings.items():
                self._totals[name] = self._totals.get(name, 0.0) + value - self._readings.get(name, 0.0)
        self._readings = readings
        self._searches += change

    def _forward(self, job: Job, step: Step | None) -> list[Turn]:
        if step is None or job.ended.is_set():
            job.end()
            return []
        assert step > job.step, "a stream that points backwards can deadlock"
        job.step = step
        stage = self._stages[step]
        stage.inbox.put(stage.lanes[job.search], job)
        return stage.fill_slots()

    def _start(self, turns: list[Turn]) -> None:
        for turn in turns:
            self._tasks.start_soon(self._work, turn)

    async def _work(self, turn: Turn) -> None:
        while True:
            step = await turn.take()
            following = self._forward(turn.job, step)
            self._start(following[1:] + turn.stage.fill_slots())
            if not following:
                return
            # Carrying on in this task saves starting one, which costs more than most stages do.
            turn = following[0]


async def _breed_and_propose(job: Job) -> Step | None:
    """A request is bred once it has a place among those in flight, so that its parents are the newest there are."""
    if gone := job.search.shared.llms_gone:
        raise LLMsGone(gone)
    step = await breed(job) if job.proposal is None else Step.PROPOSE
    return await propose(job) if step == Step.PROPOSE else step
