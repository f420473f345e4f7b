"""Runs each loop at each concurrency against a loopback server, and measures it once it is in its stride."""

from __future__ import annotations

import asyncio
import itertools
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import anyio

from kopt.bench import workload
from kopt.bench.loops import in_generations
from kopt.bench.meter import MeteredWorkers
from kopt.bench.scenario import COMPILE_SLOTS, Loop, Row, Scenario
from kopt.bench.server import LoopbackServer
from kopt.config.search import SearchSettings
from kopt.config.settings import Settings
from kopt.engine.campaign.interrupt import Interrupt
from kopt.engine.campaign.run import run_campaign
from kopt.engine.campaign.task_run import first_leaf
from kopt.engine.interfaces import Workers
from kopt.engine.pools.llm import open_proposer
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.engine.search import strategies
from kopt.errors import KoptError, Stopped
from kopt.store import StageLoad

# Simulated rows mostly sleep. Under this many candidates a second in all, they can share the process unharmed.
_SIDE_BY_SIDE_RATE = 50
_LOOK_S = 0.05
_ENDLESS = 10**9
# No pool that is idle for half the time is what holds a run back.
_BUSY = 0.5


def sweep(scenario: Scenario, announce: Callable[[str], None] = lambda line: None) -> list[Row]:
    strategies.get(scenario.strategy)
    plans: list[tuple[Loop, int]] = [("pipeline", count) for count in scenario.concurrency]
    if scenario.loops:
        plans += [("barrier", count) for count in scenario.concurrency if count > 1]
        plans.append(("serial", 1))
    rate = sum(min(scenario.limits(count).values(), default=_ENDLESS) for _, count in plans)
    together = not scenario.real and rate < _SIDE_BY_SIDE_RATE
    seconds = (scenario.warm_up_s + scenario.duration_s) * (1 if together else len(plans))
    announce(f"Measuring {len(plans)} row(s), which takes at least {seconds:.0f} s.")
    stop = threading.Event()
    with ThreadPoolExecutor(len(plans) if together else 1) as threads:
        futures = [threads.submit(_run_row, scenario, loop, count, stop) for loop, count in plans]
        try:
            return [future.result() for future in futures]
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)


def _run_row(scenario: Scenario, loop: Loop, concurrency: int, stop: threading.Event) -> Row:
    keys = [f"bench-key-{number}" for number in range(scenario.keys)]
    server = LoopbackServer(
        workload.respond,
        median_s=scenario.latency_s,
        sigma=scenario.sigma,
        fault_rate=scenario.faults,
        revoked=keys[: scenario.revoked],
        seed=scenario.seed,
        keep_calls=False,
    )
    with server, tempfile.TemporaryDirectory(prefix="kopt-bench-") as folder:
        try:
            return asyncio.run(_Run(scenario, loop, concurrency, server, stop).measure(keys, Path(folder)))
        except ExceptionGroup as group:
            raise first_leaf(group.split(KoptError)[1] or group) from None


@dataclass(frozen=True)
class _Reading:
    time: float
    timed: int
    request_seconds: float
    busy_seconds: dict[str, float]


@dataclass
class _Run:
    scenario: Scenario
    loop: Loop
    concurrency: int
    server: LoopbackServer
    stop: threading.Event
    is_over: bool = False

    async def measure(self, keys: list[str], folder: Path) -> Row:
        settings = Settings(
            model=("openai/bench",),
            base_url=self.server.url,
            concurrency=self.concurrency,
            proposer="llm",
            strategy=self.scenario.strategy,
            device=self.scenario.device,
            seed=self.scenario.seed,
            time_limit=0,
            search=SearchSettings(generations=_ENDLESS),
        )
        task = workload.write_task(folder)
        stages: dict[str, StageLoad] = {}
        interrupt = Interrupt()
        async with AsyncExitStack() as stack:
            proposer = await stack.enter_async_context(open_proposer(settings, {"KOPT_API_KEYS": ",".join(keys)}))
            workers = await self._open_workers(settings, stack)
            meter = MeteredWorkers(workers)

            async def pipeline() -> None:
                result = await run_campaign(
                    [task],
                    settings,
                    folder / "out",
                    workers=meter,
                    proposer=proposer,
                    interrupt=interrupt,
                    reports=False,
                )
                if result.exit_code and not interrupt.requests:
                    raise Stopped(result.message or result.tasks[0].error)
                stages.update(result.loads.stages)
                self.is_over = True

            async with anyio.create_task_group() as group:
                if self.loop == "pipeline":
                    group.start_soon(pipeline)
                else:
                    group.start_soon(in_generations, task, meter, proposer, self.concurrency)
                first, last = await self._watch(meter)
                if self.loop == "pipeline":
                    interrupt.request()
                    interrupt.request()
                else:
                    group.cancel_scope.cancel()
        return self._row(first, last, workers, stages)

    async def _open_workers(self, settings: Settings, stack: AsyncExitStack) -> Workers:
        scenario = self.scenario
        if scenario.real:
            from kopt.engine.pools.local import open_local_workers

            return await stack.enter_async_context(open_local_workers(settings))
        return SimulatedWorkers(
            device_s=scenario.device_s,
            compile_s=scenario.compile_s,
            devices=scenario.devices,
            compile_slots=COMPILE_SLOTS,
        )

    async def _watch(self, meter: MeteredWorkers) -> tuple[_Reading, _Reading]:
        """A strategy that ends during the warm-up is measured from its start."""

        def read() -> _Reading:
            return _Reading(anyio.current_time(), meter.timed, self.server.request_seconds(), meter.busy_seconds())

        await self._wait(_ENDLESS, lambda: meter.is_open)
        opened = read()
        await self._wait(self.scenario.duration_s, lambda: meter.timed > 0)
        await self._wait(self.scenario.warm_up_s)
        first = opened if self.is_over else read()
        await self._wait(self.scenario.duration_s)
        return first, read()

    async def _wait(self, seconds: float, condition: Callable[[], bool] = lambda: False) -> None:
        with anyio.move_on_after(seconds):
            while not (condition() or self.is_over or self.stop.is_set()):
                await anyio.sleep(_LOOK_S)

    def _row(self, first: _Reading, last: _Reading, workers: Workers, stages: dict[str, StageLoad]) -> Row:
        seconds = max(last.time - first.time, 1e-9)
        count = last.timed - first.timed
        in_flight = (last.request_seconds - first.request_seconds) / seconds
        busy = {name: total - first.busy_seconds.get(name, 0.0) for name, total in last.busy_seconds.items()}
        pools = {"llm": in_flight / self.concurrency, **{name: total / seconds for name, total in busy.items()}}
        # A serial loop is held to what the same machine could do at the largest concurrency of the sweep.
        limits = self.scenario.limits(max(self.scenario.concurrency) if self.loop == "serial" else self.concurrency)
        if self.scenario.real:
            limits = {"llm": limits.get("llm", 0.0), **{name: count / total for name, total in busy.items() if total}}
        ideal = min(filter(None, limits.values()), default=None)
        busiest = max(pools, key=pools.__getitem__)
        otherwise = "engine" if self.loop == "pipeline" else "waiting"
        return Row(
            loop=self.loop,
            concurrency=self.concurrency,
            candidates=count,
            seconds=seconds,
            candidates_per_s=count / seconds,
            ideal_per_s=ideal,
            share_of_ideal=count / seconds / ideal if ideal else None,
            mean_requests_in_flight=in_flight,
            max_requests_in_flight=self.server.peak_in_flight,
            pools={name: min(1.0, share) for name, share in pools.items()},
            bottleneck=busiest if pools[busiest] >= _BUSY else otherwise,
            overlapping_timings=overlaps(workers) if isinstance(workers, SimulatedWorkers) else None,
            stages=stages,
        )


def overlaps(workers: SimulatedWorkers) -> int:
    timings = sorted(workers.timings, key=lambda timing: (timing.device, timing.start, timing.end))
    return sum(one.device == other.device and other.start < one.end for one, other in itertools.pairwise(timings))
