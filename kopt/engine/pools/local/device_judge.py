"""One task on one device: its referee, and the runners that candidates run in."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio

from kopt.engine.log import log
from kopt.engine.pools.local.processes import Placement, Worker, WorkerGone, WorkerKilled
from kopt.engine.pools.local.spawner import Spawner
from kopt.errors import InputError, KoptError, UnfitTask, WorkerFault
from kopt.hw.worker import messages
from kopt.hw.worker.messages import Footprint, Judge, Message, Prepared, Refused, Role, Surveyed, Verdict
from kopt.records import Reason, Region

# Backstops for the referee itself. It keeps the candidates' own deadlines.
_PREPARE_LIMIT_S = 3600.0
_START_LIMIT_S = 300.0
# Each variant leaves loaded kernels behind.
_JOBS_A_RUNNER = 400
# A candidate whose runner is killed more often than this brings it on itself.
_KILLS_FORGIVEN = 2


class NoRoom(WorkerFault):
    pass


class _RiskLeftOut(WorkerFault):
    """The referee died of a step that the next one will do without."""


@dataclass(frozen=True)
class Order:
    """All of a `Judge` job but its runner."""

    source: str
    timeout_s: float
    anchor: str = ""
    best_ratio: float | None = None
    thorough: bool = True
    audit: bool = False
    is_baseline: bool = False
    ceded: tuple[Region, ...] = ()
    late_baselines: tuple[str, ...] = ()


def answer_of(message: Any) -> Any:
    if not isinstance(message, Refused):
        return message
    match message.kind:
        case "input":
            raise InputError(message.detail)
        case "unfit":
            raise UnfitTask(message.reason, message.detail)
        case "memory":
            raise NoRoom(f"the device has too little free memory for this task: {message.detail}")
        case "device":
            raise WorkerGone(message.detail)
    raise RuntimeError(f"a worker failed:\n{message.detail}")


class DeviceJudge:
    def __init__(self, spawner: Spawner, placement: Placement, spares: Callable[[], int]) -> None:
        self.placement = placement
        self.footprint = Footprint()
        self.waiting = 0
        self._spawner = spawner
        self._fork_server = spawner.fork_server
        self._task = spawner.task
        self._spares_wanted = spares
        self._referee: Worker | None = None
        self._prepared: Prepared | None = None
        self._left_out: tuple[str, ...] = ()
        self._attention: dict[str, str] | None = None
        self._is_successor = False
        self._warm: Worker | None = None
        self._warm_jobs = 0
        self._spares: deque[asyncio.Future[Worker]] = deque()
        self._turn = anyio.Lock()
        self._closed = False

    async def survey(self) -> tuple[str, ...]:
        """Find out what memory and libraries the task needs. Returns its plans of seeds."""
        try:
            surveyed: Surveyed = await self._ask(messages.Survey(), _START_LIMIT_S)
        except WorkerKilled:
            raise
        except WorkerGone:  # a guessed value may have led where the task's own inputs never do
            surveyed = await self._ask(messages.Survey(guesses=False), _START_LIMIT_S)
        self.footprint = surveyed.footprint
        self._spawner.preload(surveyed.libraries)
        return surveyed.plans

    async def prepare(self) -> Prepared:
        """Check the task, and draw its cases."""
        try:
            reserve = self._spawner.reserve_for(self.placement, self.footprint, self.footprint.preparing)
            job = messages.Prepare(self._left_out, self._attention, self._is_successor, reserve)
            self._prepared = prepared = await self._ask_with_room(job, self.footprint.preparing)
        except _RiskLeftOut:
            return await self.prepare()
        except WorkerKilled:
            raise
        except WorkerGone as error:
            raise InputError(f"{self._task.path} crashes or never ends on its own inputs: {error}") from None
        runner = None
        try:
            for number in range(prepared.shapes_to_try):
                runner = runner if runner is not None and runner.is_alive else await self._fresh_runner()
                await self._ask(messages.TryShape(runner.address, number), _PREPARE_LIMIT_S, runner)
        finally:
            if runner is not None:
                runner.end()
        return prepared

    def successor(self) -> DeviceJudge:
        """A judge that knows what this one has found out about the task."""
        judge = DeviceJudge(self._spawner, self.placement, self._spares_wanted)
        judge.footprint, judge._left_out, judge._attention = self.footprint, self._left_out, self._attention
        judge._is_successor = True
        return judge

    async def hand_over(self, successor: DeviceJudge) -> None:
        """Give it the spare runners, finish the jobs that wait here, and close."""
        successor._spares += self._spares
        self._spares, self._spares_wanted = deque(), lambda: 0
        async with self._turn:
            self.close()

    async def time_baselines(self, job: messages.TimeBaselines) -> Prepared:
        try:
            prepared: Prepared = await self._ask_with_room(job, self.footprint.judging)
        except _RiskLeftOut:
            await self.prepare()
            return await self.time_baselines(job)
        self._attention = prepared.info.attention
        return prepared

    async def compile_baselines(self, job: messages.CompileBaselines) -> None:
        """If this fails, or there is no room for it, an audit compiles them itself."""
        need = self.footprint.judging
        if self.footprint.resident + 2 * need > self.placement.memory.capacity:
            return
        worker = await self._spawner.spawn("referee", self.placement)
        try:
            answer_of(await worker.ask(job, _PREPARE_LIMIT_S, memory=need))
        except (KoptError, RuntimeError, TimeoutError) as error:
            log.warning("baselines_not_compiled_ahead", task=self._task.name, error=str(error))
        finally:
            worker.end()

    async def judge(self, order: Order) -> Verdict:
        """If the caller is cancelled, the runner is killed, and the referee finishes the job in its own time."""
        self.waiting += 1
        runners: list[Worker] = []
        job = self._fork_server.in_background(self._judge(order, runners))
        try:
            return await asyncio.shield(job)
        finally:
            self.waiting -= 1
            if not job.done():
                withdraw = runners[-1].end if runners else job.cancel
                withdraw()

    async def _judge(self, order: Order, runners: list[Worker]) -> Verdict:
        async with self._turn:
            need = max(self.footprint.preparing, self.footprint.judging) if order.audit else self.footprint.judging
            try:
                verdict = await self._judge_within(need, order, runners)
                starved = verdict.failure is not None and verdict.failure.reason == Reason.OUT_OF_MEMORY
            except NoRoom:
                if self.placement.memory.tasks == 1:
                    raise
                starved = True
            if starved and self.placement.memory.tasks > 1:  # a neighbour's appetite is no fault of the candidate's
                verdict = await self._judge_within(self.placement.memory.capacity, order, runners)
            return verdict

    async def _judge_within(self, memory: int, order: Order, runners: list[Worker]) -> Verdict:
        for _ in range(_KILLS_FORGIVEN + 1):
            verdict = await self._judge_once(memory, order, runners)
            if verdict.failure is None or not runners[-1].was_killed:
                break
            log.warning("runner_killed", task=self._task.name)
        return verdict

    async def _judge_once(self, memory: int, order: Order, runners: list[Worker]) -> Verdict:
        if self._referee is not None and not self._referee.is_alive:
            self._dismiss()
        if self._referee is None:
            await self.prepare()
        if order.is_baseline:
            runner = await self._start_runner("baseline_runner")
        else:
            warm = None if order.thorough else self._warm
            runner = warm or await self._fresh_runner(refills=not order.audit)  # an audit is mostly the last job
        job = Judge(runner.address, **vars(order))
        verdict = Verdict()
        try:
            async with self.placement.memory.borrow(memory):
                runners.append(runner)
                limit_s = _PREPARE_LIMIT_S + order.timeout_s
                verdict = await self._ask(job, limit_s, runner)
        except _RiskLeftOut:
            pass
        else:
            return verdict
        finally:
            self._keep_or_end(runner, verdict)
        return await self._judge_once(memory, order, runners)

    def _keep_or_end(self, runner: Worker, verdict: Verdict) -> None:
        """Only a runner whose every source has passed the thorough check serves again."""
        if self._warm is None and verdict.reusable and verdict.failure is None:
            self._warm, self._warm_jobs = runner, 0
        self._warm_jobs += runner is self._warm
        if runner is not self._warm or not verdict.reusable or self._warm_jobs > _JOBS_A_RUNNER:
            runner.end()
        if self._warm is not None and self._warm not in self._fork_server.workers:
            self._warm = None

    async def _ask_with_room(self, job: Message, memory: int) -> Any:
        try:
            return await self._ask(job, _PREPARE_LIMIT_S, memory=memory)
        except NoRoom:
            if self.placement.memory.tasks == 1:
                raise
        return await self._ask(job, _PREPARE_LIMIT_S, memory=self.placement.memory.capacity)

    async def _ask(self, job: Message, limit_s: float, runner: Worker | None = None, memory: int = 0) -> Any:
        if self._closed:
            raise WorkerFault("the task is closed")
        if self._referee is None:
            self._referee = await self._spawner.spawn("referee", self.placement)
        referee = self._referee
        referee.partner = runner
        try:
            answer = await referee.ask(job, limit_s, memory=memory)
            if runner is not None and not getattr(answer, "reusable", False):
                runner.end()  # before the device is released: its kernel may still be running
            if isinstance(answer, Refused) and answer.kind == "bug" and runner is None:
                raise self._cannot_handle(answer.detail)
            return answer_of(answer)
        except BaseException as error:
            if not isinstance(error, NoRoom) or isinstance(job, messages.Prepare | messages.Judge):
                self._dismiss()
            is_own_fault = isinstance(error, WorkerGone) and not isinstance(error, WorkerKilled)
            if is_own_fault and referee.risking not in ("", messages.OWN_INPUTS, *self._left_out):
                log.warning("reference_crashed", task=self._task.name, on=referee.risking, error=str(error))
                self._left_out += (referee.risking,)
                raise _RiskLeftOut(referee.risking) from None
            if isinstance(error, TimeoutError):
                raise InputError(f"{self._task.path} does not finish within {limit_s:g} s") from None
            raise
        finally:
            self.placement.lease.release(referee)

    def _cannot_handle(self, traceback: str) -> InputError:
        """Before any candidate has run, the cause is something in this task, and the rest of a batch can go on."""
        log.error("task not handled", task=self._task.name, error=traceback)
        cause = traceback.strip().rpartition("\n")[2]
        return InputError(f"{self._task.path} does something that kopt cannot handle: {cause}")

    def _dismiss(self) -> None:
        """The next job starts with a new referee."""
        for worker in filter(None, (self._referee, self._warm)):
            worker.end()
        self._referee = self._warm = None

    async def _fresh_runner(self, *, refills: bool = True) -> Worker:
        if self._closed:
            raise WorkerFault("the task is closed")
        # Those that waited may have been killed, or have lost their folder, all at once.
        while self._spares and self._spares[0].done() and not _is_ready(self._spares[0]):
            _discard(self._spares.popleft())
        spare = self._spares.popleft() if self._spares else self._fork_server.in_background(self._start_runner())
        if refills:
            self.fill_spares()
        return await spare

    async def wait_for_a_spare(self) -> None:
        if self._spares:
            await asyncio.wait([self._spares[0]])

    def fill_spares(self) -> None:
        """A CUDA context takes longer to make than a small candidate takes to judge, so some are made ahead."""
        while len(self._spares) < self._spares_wanted() and not self._closed:
            self._spares.append(self._fork_server.in_background(self._start_runner()))

    async def _start_runner(self, role: Role = "runner") -> Worker:
        async with self.placement.starting():
            return await self._started_runner(role)

    async def _started_runner(self, role: Role) -> Worker:
        ops = tuple(self._prepared.info.ops) if self._prepared else ()
        reserve = self._spawner.reserve_for(self.placement, self.footprint, self.footprint.judging)
        began = anyio.current_time()
        runner = await self._spawner.spawn(role, self.placement, ops=ops, reserve=reserve)
        try:
            with anyio.move_on_after(_START_LIMIT_S):
                answer_of(await runner.receive())
                log.info("job", task=self._task.name, kind="Start", total_s=round(anyio.current_time() - began, 3))
                return runner
            raise WorkerFault("a worker did not start")
        except BaseException:
            runner.end()
            raise

    def close(self) -> None:
        self._closed = True
        self._dismiss()
        for spare in self._spares:
            _discard(spare)


def _is_ready(spare: asyncio.Future[Worker]) -> bool:
    return not spare.cancelled() and spare.exception() is None and spare.result().is_alive


def _discard(spare: asyncio.Future[Worker]) -> None:
    if not spare.cancel() and not spare.cancelled() and spare.exception() is None:
        spare.result().end()
