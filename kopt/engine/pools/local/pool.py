"""This machine's workers: its devices, how its cores are shared out, and how many tasks overlap."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import anyio

from kopt.config.settings import Settings
from kopt.engine.interfaces import CORES_A_TASK
from kopt.engine.phases import QUEUED, enter_phase
from kopt.engine.pools.local.compilers import Compilers
from kopt.engine.pools.local.evaluator import LocalEvaluator
from kopt.engine.pools.local.lease import DeviceLease, DeviceMemory
from kopt.engine.pools.local.processes import ForkServer, Placement, Worker
from kopt.engine.pools.local.profiling import Profiler
from kopt.engine.pools.local.recording import with_calls
from kopt.engine.pools.local.spawner import SharedImports
from kopt.hw import devices as hardware
from kopt.records import Device, Task

# Left for what is not counted: seeders, spare runners and the allocators' slack.
_MEMORY_SHARE = 0.85
_LONG_SEARCH_S = 600.0
_MOST_SPARES = 6
_TASKS_A_GPU = 7


def share_cores(cores: list[int], devices: list[Device]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The cores that compile, and for each device the cores that time. They overlap only where they must."""
    if devices[0].kind == "cpu":
        timing = [tuple(cores[-devices[0].units :])]
    else:
        timing = [(cores[-1 - index % len(cores)],) for index in range(len(devices))]
    timed = {core for group in timing for core in group}
    # A compiler on the other half of a timing's core would slow its launches down.
    beside = {sibling for core in timed for sibling in hardware.siblings_of(core)}
    rest = tuple(core for core in cores if core not in beside) or tuple(core for core in cores if core not in timed)
    return rest or tuple(cores), timing


def _overlapping(devices: list[Device], with_cores: int) -> int:
    """How many tasks are open at once. They share the device and the cores, but each has only its own time limit."""
    on_gpus = min(_TASKS_A_GPU * len(devices), with_cores) if devices[0].kind == "cuda" else 0
    return max(2, on_gpus, len(devices))


def _autotune_delay_s(settings: Settings, lazy_baselines: bool) -> float | None:
    """When max-autotune starts to compile, if ever. A search with a number of trials shows its length as it goes."""
    if settings.max_autotune is not None:
        return 0.0 if settings.max_autotune else None
    if lazy_baselines or 0 < settings.time_limit < _LONG_SEARCH_S:
        return None
    return 0.0 if settings.trials is None else _LONG_SEARCH_S


class LocalWorkers:
    def __init__(
        self,
        settings: Settings,
        devices: list[Device],
        fork_server: ForkServer,
        warnings: list[str],
        *,
        lazy_baselines: bool,
        goes_ahead: bool,
    ) -> None:
        self.fork_server = fork_server
        self.devices = tuple(devices)
        self.warnings = warnings
        self.profiler = Profiler(fork_server, settings.search.rule_metrics)
        self.compile_cores, timing_cores = share_cores(hardware.allowed_cores(), devices)
        self.placements = [self._placement(device, cores) for device, cores in zip(devices, timing_cores, strict=True)]
        self.compile_slots = len(self.compile_cores)
        self.seeding = anyio.Semaphore(max(2, self.compile_slots))
        self.measure_slots = settings.overlap or _overlapping(devices, self.compile_slots // 2)
        self.autotune_delay_s = _autotune_delay_s(settings, lazy_baselines)
        self.lazy_baselines = lazy_baselines
        self.goes_ahead = goes_ahead
        # An operator has no seeders and no compiled baselines, so one core keeps it going, where a module needs two.
        self._open_tasks = anyio.Semaphore(settings.overlap or _overlapping(devices, self.compile_slots))
        self._open_modules = anyio.Semaphore(self.measure_slots)
        self.shared_imports = SharedImports(fork_server, self.compile_cores)
        self.compilers = Compilers(self.compile_slots)
        self._tenants: Counter[int] = Counter()  # tasks by device index

    def _placement(self, device: Device, timing_cores: tuple[int, ...]) -> Placement:
        crowded = bool(set(timing_cores) & set(self.compile_cores))
        stops_all = crowded and len(self.devices) == 1
        lease = DeviceLease(self.fork_server.pause_others) if stops_all else DeviceLease(pause=Worker.pause)
        memory = DeviceMemory(int(_MEMORY_SHARE * hardware.free_memory(device)))
        cores = timing_cores if device.kind == "cpu" else self.compile_cores
        return Placement(device, hardware.cuda_selector(device), cores, timing_cores, lease, memory)

    @asynccontextmanager
    async def open(self, task: Task, *, seeds: bool = True) -> AsyncIterator[LocalEvaluator]:
        enter_phase(QUEUED)
        async with AsyncExitStack() as exits:
            turn = exits.enter_context(ExitStack())
            for places in [self._open_modules] * (task.kind == "module") + [self._open_tasks]:
                await places.acquire()
                turn.callback(places.release)
            enter_phase("starting the workers")
            placement = min(self.placements, key=lambda placement: self._tenants[placement.device.index])
            self._claim(placement, exits)
            evaluator = LocalEvaluator(self, await with_calls(task, self.fork_server, placement, exits), exits)
            if placement.device.kind == "cuda":  # an audit takes one core, and the next task's set-up no more
                evaluator.on_final_audit = turn.close
            await evaluator.start(placement, seeds=seeds)
            yield evaluator

    def claim_idle_placement(self, exits: AsyncExitStack) -> Placement | None:
        placement = next(
            (placement for placement in self.placements if not self._tenants[placement.device.index]), None
        )
        if placement is not None:
            self._claim(placement, exits)
        return placement

    def _claim(self, placement: Placement, exits: AsyncExitStack) -> None:
        self._tenants[placement.device.index] += 1
        exits.callback(self._tenants.subtract, [placement.device.index])

    @property
    def is_crowded(self) -> bool:
        """Whether the open tasks keep a GPU's cores and its driver busy, so that work done in vain delays them all."""
        return self.devices[0].kind == "cuda" and self.compile_slots < CORES_A_TASK * self._tenants.total()

    def spares_a_task(self) -> int:
        if self.devices[0].kind == "cpu" or self.lazy_baselines:
            return 1
        return max(1, min(_MOST_SPARES, self.compile_slots // (2 * max(1, self._tenants.total()))))

    def busy_seconds(self) -> dict[str, float]:
        device_s = sum(placement.lease.busy_seconds() for placement in self.placements) / len(self.placements)
        return {"compile": self.compilers.busy_s / self.compile_slots, "device": device_s}
