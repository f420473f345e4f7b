"""Workers that only take time, for measuring and testing the engine without a device."""

from __future__ import annotations

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import anyio

from kopt.engine.phases import QUEUED, enter_phase
from kopt.engine.state.gauges import Gauge
from kopt.errors import WorkerFault
from kopt.records import Candidate, Device, Failure, Measurement, Profile, Region, Seed, Task, TaskInfo, digest
from kopt.records.sweep import Reading

Seconds = float | Callable[[Task], float]
Judge = Callable[[Task, str], float | Measurement | Failure]
_KEPT_TIMINGS = 10_000


def arbitrary_latency(task: Task, source: str) -> float:
    """Between 0.5 and 1.5 ms, and always the same for one source."""
    return 0.5 + int(digest(source)[:8], 16) / 2**32


@dataclass(frozen=True)
class Timing:
    device: int
    task: str
    start: float
    end: float


class SimulatedWorkers:
    """`judge` gives a source's latency in ms, or its whole outcome. An audit is given the exported file."""

    def __init__(
        self,
        *,
        device_s: Seconds = 0.0,
        compile_s: Seconds = 0.0,
        baselines_s: Seconds = 0.0,
        devices: int = 1,
        compile_slots: int = 4,
        measure_slots: int | None = None,
        open_tasks: int = 1000,
        baselines_ms: dict[str, float] | None = None,
        compiled_ms: dict[str, float] | None = None,  # further baselines, which take `compiled_s` more
        compiled_s: float = 0.0,
        seeds: Sequence[Seed] = (),
        judge: Judge = arbitrary_latency,
        audit: Judge | None = None,
        kernel_faults: Callable[[Task, str], dict[str, Failure]] = lambda task, source: {},
        kernel_times: Callable[[Task, str], Reading | Failure] = lambda task, source: (),
        profile: Callable[[Task, str], Profile] = lambda task, source: Profile("estimate"),
        fault_rate: float = 0.0,
        seed: int = 0,
        device_name: str = "simulated",
    ) -> None:
        self.devices = tuple(Device("cpu", device_name, index) for index in range(devices))
        self.warnings: list[str] = []
        self.compile_slots = compile_slots
        self.measure_slots = measure_slots or devices
        self.device_s = device_s
        self.compile_s = compile_s
        self.baselines_s = baselines_s
        self.baselines_ms = baselines_ms or {"eager": 1.0}
        self.compiled_ms = compiled_ms or {}
        self.compiled_s = compiled_s
        self.seeds = seeds
        self.judge = judge
        self.audit = audit
        self.kernel_faults = kernel_faults
        self.kernel_times = kernel_times
        self.profile = profile
        self.timings: deque[Timing] = deque(maxlen=_KEPT_TIMINGS)  # the latest
        self.compiling = Gauge()
        self.timing = Gauge()
        self._fault_rate = fault_rate
        self._rng = random.Random(seed)
        self._room = anyio.Semaphore(open_tasks)
        self._compilers = anyio.Semaphore(compile_slots, fast_acquire=True)
        self._leases = anyio.Semaphore(devices, fast_acquire=True)
        self._free_devices = list(range(devices))

    @asynccontextmanager
    async def open(self, task: Task, *, seeds: bool = True) -> AsyncIterator[SimulatedEvaluator]:
        enter_phase(QUEUED)
        async with self._room:
            enter_phase("timing baselines")
            await _take(self.baselines_s, task)
            yield SimulatedEvaluator(self, task, self.seeds if seeds else ())

    def busy_seconds(self) -> dict[str, float]:
        return {
            "compile": self.compiling.mean_over(self.compile_slots),
            "device": self.timing.mean_over(len(self.devices)),
        }

    async def hold_compiler(self, task: Task) -> None:
        async with self._compilers:
            self.compiling.add(1)
            try:
                await _take(self.compile_s, task)
            finally:
                self.compiling.add(-1)
        self._maybe_fail()

    async def hold_device(self, task: Task) -> None:
        async with self._leases:
            device = self._free_devices.pop()
            start = anyio.current_time()
            self.timing.add(1)
            try:
                await _take(self.device_s, task)
            finally:
                self.timing.add(-1)
                self.timings.append(Timing(device, task.name, start, anyio.current_time()))
                self._free_devices.append(device)
        self._maybe_fail()

    def _maybe_fail(self) -> None:
        if self._rng.random() < self._fault_rate:
            raise WorkerFault("A simulated worker was lost.")


class SimulatedEvaluator:
    def __init__(self, workers: SimulatedWorkers, task: Task, seeds: Sequence[Seed]) -> None:
        self.info = TaskInfo(workers.devices[0], dict(workers.baselines_ms))
        self.width = len(workers.devices)
        self._workers = workers
        self._task = task
        self._seeds = seeds
        self._complete_at = anyio.current_time() + workers.compiled_s
        self.has_all_baselines = not workers.compiled_ms

    async def all_baselines(self) -> None:
        if not self.has_all_baselines:
            await anyio.sleep_until(self._complete_at)
            self.info = replace(self.info, baselines_ms=self.info.baselines_ms | self._workers.compiled_ms)
            self.has_all_baselines = True

    async def seeds(self) -> AsyncIterator[Seed]:
        for seed in self._seeds:
            await self._workers.hold_compiler(self._task)
            yield seed

    async def compile(self, candidate: Candidate) -> Failure | None:
        await self._workers.hold_compiler(self._task)
        return None

    async def compile_settings(self, sources: Sequence[str]) -> list[dict[str, Failure]]:
        await asyncio.gather(*(self._workers.hold_compiler(self._task) for _ in sources))
        return [self._workers.kernel_faults(self._task, source) for source in sources]

    async def sweep(self, sources: Sequence[str], launchers: tuple[str, ...]) -> list[Reading | Failure]:
        await self._workers.hold_device(self._task)
        return [self._workers.kernel_times(self._task, source) for source in sources]

    async def measure(self, candidate: Candidate, best_ms: float | None = None) -> Measurement | Failure:
        await self._workers.hold_device(self._task)
        return self._outcome(self._workers.judge(self._task, candidate.source))

    async def audit(
        self, source: str, ceded: tuple[Region, ...] = (), is_baseline: bool = False, final: bool = False
    ) -> Measurement | Failure:
        await self.all_baselines()
        await self._workers.hold_device(self._task)
        if is_baseline and self._workers.audit is None:
            return self._outcome(min(self.info.baselines_ms.values()))
        return self._outcome((self._workers.audit or self._workers.judge)(self._task, source))

    async def profile(self, candidate: Candidate) -> Profile:
        await self._workers.hold_device(self._task)
        return self._workers.profile(self._task, candidate.source)

    def _outcome(self, verdict: float | Measurement | Failure) -> Measurement | Failure:
        if isinstance(verdict, Measurement | Failure):
            return verdict
        return Measurement(verdict, samples=1, baselines_ms=self.info.baselines_ms, modes=("train", "eval"))


async def _take(seconds: Seconds, task: Task) -> None:
    await anyio.sleep(seconds(task) if callable(seconds) else seconds)
