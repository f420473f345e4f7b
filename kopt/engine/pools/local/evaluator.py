"""One task's place on this machine's workers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from kopt.engine.log import log
from kopt.engine.phases import enter_phase
from kopt.engine.pools.local.anchor import Anchor
from kopt.engine.pools.local.device_judge import DeviceJudge, Order, answer_of
from kopt.engine.pools.local.processes import Placement
from kopt.engine.pools.local.seeding import Seeding
from kopt.engine.pools.local.spawner import Spawner
from kopt.engine.pools.local.sweeping import Sweeping
from kopt.engine.pools.local.urgency import Urgency
from kopt.engine.retry import retrying
from kopt.engine.search.knobs.original import operator_seeds
from kopt.errors import KoptError
from kopt.hw.worker import messages
from kopt.records import Briefing, Candidate, Failure, Measurement, Profile, Region, Seed, Task, TaskInfo
from kopt.records.sweep import Reading

if TYPE_CHECKING:
    from kopt.engine.pools.local.pool import LocalWorkers

T = TypeVar("T")

# A setting that compiles far more slowly than its task's candidates has spilled, and would be slow to run too.
_LEAST_SETTING_LIMIT_S = 20.0
_EARLY_SWEEPS = 3  # until they are done, there is nothing for knob trials to try
_MEASUREMENTS_KEPT = 64  # for profiles, which only leaders get
# A candidate's deadline: time to build it and to load libraries, and so many calls of the reference.
_BASE_DEADLINE_S = 30.0
_DEADLINE_CALLS = 300
_BRIEFING_LIMIT_S = 600.0
_QUICKLY_COMPILED_CALLS = 500  # of torch functions. torch.compile takes about ten seconds of a core for them
_MOST_EXPECTED = 3
# The contexts of a referee, two runners and a seeder or a sweeper, with their libraries and buffers.
_PROCESS_BYTES = {"cuda": 7 * 2**29, "cpu": 2**29}


class LocalEvaluator:
    info: TaskInfo

    def __init__(self, pool: LocalWorkers, task: Task, exits: AsyncExitStack) -> None:
        self._pool = pool
        self._task = task
        self._exits = exits
        self._judges: list[DeviceJudge] = []
        self._jobs: list[asyncio.Future[Any]] = []
        self._spawner = Spawner(pool.fork_server, task, pool.compile_cores, pool.shared_imports)
        self._seeding = Seeding(self._compile_ahead)
        self._is_prepared, self._is_timed = anyio.Event(), anyio.Event()
        self._completion: asyncio.Future[None] | None = None  # of the baselines, where the search goes ahead of it
        self._compiled_ahead: dict[str, asyncio.Future[Failure | None]] = {}  # by source
        self._expected: set[str] = set()  # sources that have come to be compiled, and not yet to be judged
        self._longest_compile_s = 0.0
        self._settings_compiled = 0  # jobs
        self._anchor = Anchor()
        self.has_all_baselines = False
        self.on_final_audit: Callable[[], None] = lambda: None
        self._passed: dict[str, bool] = {}  # structures that passed the thorough check, and whether by --allow-torch
        self._last: dict[str, Measurement] = {}  # by structure
        self._late: dict[str, anyio.Event] = {}  # families of baselines, each set once it has been compiled
        exits.callback(self._spawner.close)
        exits.callback(self._cancel_jobs)

    @property
    def width(self) -> int:
        return len(self._pool.placements)

    async def start(self, placement: Placement, *, seeds: bool) -> None:
        judge, plans = await self._admit(placement)
        seeders_began = self._start_seeds(placement, plans) if seeds else []
        prepared = await judge.prepare()
        self._calls, self._compile_placement = prepared.calls, replace(placement, device=prepared.info.device)
        self._home = judge
        self._is_prepared.set()
        if self._task.kind == "operator" and "autotune" in self._task.source:
            await self._compile_the_original()
        for seed in operator_seeds(self._task, prepared.info) if seeds and self._task.kind == "operator" else ():
            self._seeding.add(seed)
        self._sweeping = Sweeping(self._spawner, placement, judge.footprint, prepared.info)
        self._exits.callback(self._sweeping.close)
        judge.fill_spares()
        is_lazy = self._pool.lazy_baselines
        resident, peak = self._needs(judge)
        resident -= _PROCESS_BYTES[placement.device.kind] * 3 // 4  # a second referee is one process of the four
        has_room = placement.memory.fits(resident, 2 * peak)
        goes_ahead = self._pool.goes_ahead and self._task.kind == "module" and not is_lazy and has_room
        goes_ahead &= self._task.against_compile
        room = self._exits.enter_context(ExitStack())
        if goes_ahead and self._pool.is_crowded and sum(prepared.info.ops.values()) < _QUICKLY_COMPILED_CALLS:
            # The seeds are waiting for cores as it is. A second referee would only take those, and two more contexts.
            goes_ahead = False
            if seeds:
                self._in_background(self._sweeping.get_ready())
        job = messages.TimeBaselines("reference" if is_lazy else "uncompiled" if goes_ahead else "all")
        if goes_ahead:
            room.enter_context(placement.memory.keeping(resident))
            self._completion = self._in_background(self._complete(judge, room))
        self.info = (await judge.time_baselines(job)).info
        self._is_timed.set()
        if not goes_ahead:
            self._settle_on(judge)
        enter_phase("waiting for a core to make seeds on")
        for began in seeders_began:  # the search's time must not run out while they queue behind other tasks'
            await began.wait()
        self._judges = self._judges or [judge]

    async def all_baselines(self) -> None:
        if self._completion is not None:
            await asyncio.shield(self._completion)

    async def _complete(self, first: DeviceJudge, room: ExitStack) -> None:
        """A second referee builds the compiled baselines while the first judges trials, and then takes its place."""
        if first.placement.device.kind == "cpu":  # its cores are needed for the first one's timings
            await self._is_timed.wait()
        judge = first.successor()
        self._exits.callback(judge.close)

        async def time_baselines() -> TaskInfo:
            await judge.prepare()
            await self._is_timed.wait()
            return (await judge.time_baselines(messages.TimeBaselines(attention=self.info.attention))).info

        with room:
            full = await retrying(time_baselines, self._task.name, "baselines")
            # Times from a GPU that is held alone stand as they are. A CPU's speed drifts.
            factor = 1.0 if full.device.kind == "cuda" else self.info.reference_ms / full.reference_ms
            baselines_ms = {
                name: self.info.baselines_ms.get(name, factor * ms) for name, ms in full.baselines_ms.items()
            }
            self.info = replace(self.info, baselines_ms=baselines_ms, warnings=full.warnings, attention=full.attention)
            self._settle_on(judge)
            await first.hand_over(judge)

    def _settle_on(self, judge: DeviceJudge) -> None:
        self._home, self._judges, self.has_all_baselines = judge, [judge], True
        self._plan_late_baselines(judge, lazily=self._pool.lazy_baselines)

    def _plan_late_baselines(self, judge: DeviceJudge, *, lazily: bool) -> None:
        """Some are slow to compile, and only audits need them: one for each shape of a range, and max-autotune."""
        if self._task.kind == "operator" or not self._task.against_compile:
            return
        # Nobody would compile a whole model for each of its shapes.
        is_per_shape = self.info.workload.ranges and self._task.share is None
        delays = {"compile": 0.0 if is_per_shape else None, "max_autotune": self._pool.autotune_delay_s}
        one_at_a_time = anyio.Lock()

        async def compile_beside_the_search(family: str, delay_s: float) -> None:
            await anyio.sleep(delay_s)
            ready = self._late.setdefault(family, anyio.Event())
            try:
                async with one_at_a_time:
                    job = messages.CompileBaselines((family,), self.info.cudnn_benchmark, self.info.attention)
                    await judge.compile_baselines(job)
            finally:
                ready.set()

        for family, delay_s in delays.items():
            if delay_s == 0:
                self._late[family] = anyio.Event()
                if lazily:
                    self._late[family].set()
            if delay_s is not None and not lazily:
                self._in_background(compile_beside_the_search(family, delay_s))

    async def _admit(self, placement: Placement) -> tuple[DeviceJudge, Sequence[str]]:
        judge = DeviceJudge(self._spawner, placement, self._spares_wanted)
        self._exits.callback(judge.close)
        plans = await judge.survey()
        enter_phase("waiting for memory")
        await self._exits.enter_async_context(placement.memory.admit(*self._needs(judge)))
        self._exits.callback(judge.close)  # its memory must be free before the next task is let in
        return judge, plans

    def _spares_wanted(self) -> int:
        return min(len(self._expected), _MOST_EXPECTED) if self._pool.is_crowded else self._pool.spares_a_task()

    @staticmethod
    def _needs(judge: DeviceJudge) -> tuple[int, int]:
        """The memory that it keeps, and the most that one of its jobs borrows."""
        need = judge.footprint
        return need.resident + _PROCESS_BYTES[judge.placement.device.kind], max(need.preparing, need.judging)

    def _cancel_jobs(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        self._jobs = [job for job in self._jobs if not job.done()]
        self._jobs.append(self._pool.fork_server.in_background(work))
        return self._jobs[-1]

    def _start_seeds(self, placement: Placement, plans: Sequence[str]) -> list[anyio.Event]:
        self._seeding.plans_left = len(plans)
        # A deep model's seeds take long to judge, and its search may end with the first that passes.
        later = plans[1:] if self._task.share is not None and placement.device.kind == "cuda" else ()
        for plan in later:
            arguments = plan, self._spawner, placement, self._pool.seeding, anyio.Event()
            self._in_background(self._seeding.follow_after(plans[0], *arguments))
        began = {plan: anyio.Event() for plan in plans if plan not in later}
        for plan, event in began.items():
            self._in_background(self._seeding.follow(plan, self._spawner, placement, self._pool.seeding, event))
        return list(began.values())

    async def _compile_the_original(self) -> None:
        """Side by side. Its autotuner would compile each configuration in turn, when the baseline is first called."""
        enter_phase("compiling the original")
        job = messages.Compile((self._task.source,), self._calls)
        await self._pool.compilers.run(self._spawner, self._compile_placement, job, Urgency.FIRST, "baseline_compiler")

    def _compile_ahead(self, seed: Seed) -> None:
        if seed.source and seed.rank == 0 and not self._judges:  # the search has not begun
            self._compiled_ahead[seed.source] = self._in_background(self._compile(seed.source))

    def seeds(self) -> AsyncIterator[Seed]:
        return self._seeding.seeds()

    async def briefing(self) -> Briefing:
        info, judge = self.info, self._judges[0]
        job = messages.Describe(info.strongest, info.cudnn_benchmark, info.attention.get(info.strongest))
        worker = await self._spawner.spawn("seeder", judge.placement, self._spawner.cores)
        try:
            described = answer_of(await worker.ask(job, _BRIEFING_LIMIT_S, memory=judge.footprint.judging))
        except TimeoutError:
            return Briefing(notes=("Prompts lack the traced graph and the kernels' times, which took too long.",))
        finally:
            worker.end()
        briefing: Briefing = described.briefing
        return briefing

    async def region_seed(self) -> Seed:
        seeding = Seeding()
        seeding.plans_left = 1
        await seeding.follow("regions", self._spawner, self._judges[0].placement, anyio.Semaphore(1), anyio.Event())
        return await anext(seeding.seeds(), Seed("regions", None, "The forward pass cannot be traced whole."))

    async def compile(self, candidate: Candidate) -> Failure | None:
        ahead = self._compiled_ahead.pop(candidate.source, None)
        failure = await (ahead or self._compile(candidate.source, candidate.structure not in self._passed))
        if failure is not None:
            self._expected.discard(candidate.source)
        elif self._passed and self.info.device.kind == "cuda":
            await self._judges[0].wait_for_a_spare()  # or it would wait in the referee's line, ahead of knob variants
        return failure

    async def _compile(self, source: str, needs_a_runner: bool = True) -> Failure | None:
        await self._is_prepared.wait()
        if needs_a_runner:
            self._expected.add(source)
            self._home.fill_spares()
        began, job = anyio.current_time(), messages.Compile((source,), self._calls)
        urgency = self._seeding.urgency_of(source)
        [faults] = await self._pool.compilers.run(self._spawner, self._compile_placement, job, urgency)
        self._longest_compile_s = max(self._longest_compile_s, anyio.current_time() - began)
        return next((fault.failure for fault in faults if fault.is_certain), None)

    async def compile_settings(self, sources: Sequence[str]) -> list[dict[str, Failure]]:
        limit_s = min(max(_LEAST_SETTING_LIMIT_S, 2 * self._longest_compile_s), messages.COMPILE_LIMIT_S)
        job = messages.Compile(tuple(sources), self._calls, limit_s=limit_s, for_sweep=True)
        self._settings_compiled += 1
        urgency = Urgency.TUNING if self._settings_compiled > _EARLY_SWEEPS else Urgency.LATER_SEEDS
        await self._sweeping.get_ready()
        found = await self._pool.compilers.run(self._spawner, self._compile_placement, job, urgency)
        return [{fault.kernel: fault.failure for fault in faults} for faults in found]

    async def sweep(self, sources: Sequence[str], launchers: tuple[str, ...]) -> list[Reading | Failure]:
        return await self._sweeping.sweep(sources, launchers, self._deadline_s)

    @property
    def _deadline_s(self) -> float:
        usual_s = _BASE_DEADLINE_S + _DEADLINE_CALLS * self.info.reference_ms / 1e3
        return (self._task.timeout_s or usual_s) * len(self.info.workload.points)

    async def measure(self, candidate: Candidate, best_ms: float | None = None) -> Measurement | Failure:
        anchor, is_provisional = self.info.strongest, not self.has_all_baselines
        best_ratio = None if best_ms is None else best_ms / self._anchor.usual_ms(self.info, anchor)
        thorough = candidate.structure not in self._passed
        self._expected.discard(candidate.source)
        order = Order(candidate.source, self._deadline_s, anchor, best_ratio, thorough)
        verdict = await self._free_judge().judge(order)
        if (found := verdict.measurement) is None:
            assert verdict.failure is not None
            return verdict.failure
        # Eager's time on a GPU is mostly the host's, and far less steady than the candidate's own.
        is_raw = is_provisional and self.info.device.kind == "cuda"
        if is_raw:
            self._anchor.leave_raw()
        scale = 1.0 if is_raw else self._anchor.scale(self.info, found)
        self._last[candidate.structure] = measurement = replace(
            found,
            latency_ms=found.latency_ms * scale,
            provisional=is_raw,
            torch_only=self._passed.setdefault(candidate.structure, found.torch_only),
        )
        self._seeding.note_time(candidate.source, measurement.latency_ms)
        if len(self._last) > _MEASUREMENTS_KEPT:
            del self._last[max(self._last, key=lambda structure: self._last[structure].latency_ms)]
        return measurement

    async def audit(
        self, source: str, ceded: tuple[Region, ...] = (), is_baseline: bool = False, final: bool = False
    ) -> Measurement | Failure:
        await self.all_baselines()
        for ready in list(self._late.values()) if final else ():
            await ready.wait()
        late = tuple(family for family, ready in self._late.items() if ready.is_set())
        if final:
            self.on_final_audit()
        timeout_s = self._deadline_s * (1 if self._task.timeout_s else 2)
        order = Order(source, timeout_s, audit=True, is_baseline=is_baseline, ceded=ceded, late_baselines=late)
        async with self._sweeping.suspended():
            verdict = await self._judges[0].judge(order)
        for warning in dict.fromkeys(each for each in verdict.warnings if each not in self.info.warnings):
            log.warning("baseline", task=self._task.name, warning=warning)
            self.info = replace(self.info, warnings=(*self.info.warnings, warning))
        if verdict.measurement is not None:
            return replace(verdict.measurement, provisional=len(late) < len(self._late))
        assert verdict.failure is not None
        return verdict.failure

    async def profile(self, candidate: Candidate) -> Profile:
        judge = self._judges[0]
        measured = self._last.get(candidate.structure)
        async with judge.placement.memory.borrow(judge.footprint.judging):
            return await self._pool.profiler.profile(judge.placement, self._task, self.info, candidate.source, measured)

    def _free_judge(self) -> DeviceJudge:
        """The least busy one. While all are busy, a device that no task uses gets a judge too."""
        judge = min(self._judges, key=lambda judge: judge.waiting)
        may_spread = judge.waiting and self.has_all_baselines
        if may_spread and (placement := self._pool.claim_idle_placement(self._exits)) is not None:
            self._in_background(self._spread_to(placement))
        return judge

    async def _spread_to(self, placement: Placement) -> None:
        try:
            judge, _ = await self._admit(placement)
            await judge.prepare()
            judge.fill_spares()
            await judge.time_baselines(messages.TimeBaselines())
        except KoptError as error:
            log.warning("device left out", task=self._task.name, device=placement.device.index, error=str(error))
        else:
            self._judges.append(judge)
