"""One task's sweeper: the worker that times knob settings kernel by kernel."""

from __future__ import annotations

import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio

from kopt.engine.pools.local.processes import Placement, Worker, WorkerGone, WorkerKilled
from kopt.engine.pools.local.spawner import Spawner
from kopt.hw.worker.messages import COMPILE_LIMIT_S, Footprint, Sweep, Swept
from kopt.records import Failure, Reason, TaskInfo
from kopt.records.sweep import Reading

_VARIANTS_A_WORKER = 400  # each leaves loaded kernels behind
_WEIGHTS_A_SWEEP = 8
_SHARE_OF_MEMORY = 0.1  # for the variants of one sweep; more of them take several holds


class Sweeping:
    def __init__(self, spawner: Spawner, placement: Placement, footprint: Footprint, info: TaskInfo) -> None:
        self._spawner, self._placement, self._footprint, self._info = spawner, placement, footprint, info
        self._worker: Worker | None = None
        self._variants = 0
        self._turn = anyio.Lock()

    async def get_ready(self) -> None:
        """The first worker makes its CUDA context while the first settings compile."""
        if self._worker is None and not self._turn.locked():
            async with self._turn:
                await self._ready_worker()

    async def sweep(
        self, sources: Sequence[str], launchers: tuple[str, ...], limit_s: float
    ) -> list[Reading | Failure]:
        """`limit_s` is for each source."""
        # Each has its weights, and may have packed a copy of them.
        most = max(1, int(_SHARE_OF_MEMORY * self._placement.memory.capacity / (2 * self._footprint.weights + 1)))
        outcomes: dict[int, Reading | Failure] = {}
        async with self._turn:
            while len(outcomes) < len(sources):
                group = [0, *[index for index in range(1, len(sources)) if index not in outcomes][:most]]
                found = await self._sweep([sources[index] for index in group], launchers, limit_s)
                outcomes = {group[place]: outcome for place, outcome in found.items()} | outcomes
        return [outcomes[index] for index in range(len(sources))]

    async def _sweep(
        self, sources: Sequence[str], launchers: tuple[str, ...], limit_s: float
    ) -> dict[int, Reading | Failure]:
        """By the sources' places. Where a variant ends the worker, it has only that one's failure."""
        conditions = self._info.conditions
        job = Sweep(tuple(sources), launchers, (*conditions.written, *conditions.varying))
        memory = self._footprint.judging + 2 * len(sources) * self._footprint.weights
        worker = await self._ready_worker()
        self._variants += len(sources)
        try:
            answer = await worker.ask(job, COMPILE_LIMIT_S + limit_s * len(sources), memory=memory)
            if isinstance(answer, Swept) and len(answer.outcomes) == len(sources):
                worker.signal(signal.SIGSTOP)  # between sweeps, candidate code must not disturb a timing
                self._placement.lease.release(worker)
                return dict(enumerate(answer.outcomes))
            failure = Failure(Reason.CRASH, getattr(answer, "detail", "Its worker gave no times."))
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerKilled) or not isinstance(error, WorkerGone | TimeoutError):
                raise
            failure = Failure(Reason.CRASH, f"It crashes or never ends: {error}")
        self.close()
        culprits = [place for place in range(1, len(sources)) if worker.risking == str(place)]
        return dict.fromkeys(culprits or range(len(sources)), failure)

    async def _ready_worker(self) -> Worker:
        if self._worker is None or not self._worker.is_alive or self._variants > _VARIANTS_A_WORKER:
            self.close()
            footprint, ops = self._footprint, tuple(self._info.ops)
            wanted = footprint.judging + _WEIGHTS_A_SWEEP * footprint.weights
            reserve = self._spawner.reserve_for(self._placement, footprint, wanted)
            self._worker = await self._spawner.spawn("sweeper", self._placement, ops=ops, reserve=reserve)
            self._variants = 0
        elif not self._spawner.fork_server.is_pausing:
            self._worker.signal(signal.SIGCONT)
        return self._worker

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """While it has a job a sweeper can use the device unasked, and so could sway an audit."""
        async with self._turn:
            yield

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
        self._worker = None
