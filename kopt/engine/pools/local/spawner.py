"""Starts one task's workers, from a fork server that has imported its libraries."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence

from kopt.engine.log import log
from kopt.engine.pools.local.processes import ForkServer, Placement, Worker, WorkerGone, WorkerKilled
from kopt.errors import WorkerFault
from kopt.hw.worker.messages import Footprint, Preload, Role
from kopt.records import Task
from kopt.source.libraries import library_names

_IMPORT_LIMIT_S = 300.0
_ALWAYS_AT_HAND = {"torch", "triton", "numpy", "kopt", *sys.stdlib_module_names}
_MOST_SHARED = 4
_SMALL_TASK, _MOST_RESERVED = 0.04, 0.012  # of a device's memory


class SharedImports:
    """Fork servers that outlive a task. The next that names the same packages forks its own from one of them."""

    def __init__(self, fork_server: ForkServer, cores: tuple[int, ...]) -> None:
        self._fork_server, self._cores = fork_server, cores
        self._spawners: dict[tuple[object, ...], Spawner] = {}

    async def server_for(self, task: Task, names: Sequence[str], placement: Placement) -> Worker | None:
        packages = frozenset(name.partition(".")[0] for name in names) - _ALWAYS_AT_HAND
        key = packages, task.precision
        if packages and key not in self._spawners and len(self._spawners) < _MOST_SHARED:
            self._spawners[key] = Spawner(self._fork_server, task, self._cores)
        return await self._spawners[key].server(placement) if key in self._spawners else None


class Spawner:
    def __init__(
        self, fork_server: ForkServer, task: Task, cores: tuple[int, ...], shared: SharedImports | None = None
    ) -> None:
        self.fork_server, self._shared = fork_server, shared
        self.task = task
        self.cores = cores  # those that compile
        self.idle_compilers: list[Worker] = []
        self._server: Worker | None = None
        self._wanted = [Preload(library_names(task))]
        self._loaded = 0  # how many of those the server has imported
        self._is_unfit = False  # then each worker imports the libraries itself
        self._is_closed = False
        self._updating: asyncio.Future[None] | None = None

    def preload(self, libraries: Preload) -> None:
        """Later workers are born with these too."""
        if libraries.names:
            self._wanted.append(libraries)

    def reserve_for(self, placement: Placement, footprint: Footprint, wanted: int) -> int:
        """Only a small module's workers keep memory, and not where its use is measured."""
        device, task = placement.device, self.task
        is_small = device.kind == "cuda" and footprint.judging < _SMALL_TASK * placement.memory.capacity
        is_plain = task.kind == "module" and not task.backward and task.max_memory is None
        return min(wanted, int(_MOST_RESERVED * placement.memory.capacity)) if is_small and is_plain else 0

    def take_idle_compiler(self) -> Worker | None:
        while self.idle_compilers:
            if (worker := self.idle_compilers.pop()).is_alive and worker.scratch.exists():
                return worker
            worker.end()
        return None

    async def spawn(
        self, role: Role, placement: Placement, cores: tuple[int, ...] = (), ops: tuple[str, ...] = (), reserve: int = 0
    ) -> Worker:
        server = await self.server(placement)
        return await self.fork_server.spawn(role, placement, cores or placement.cores, self.task, ops, server, reserve)

    async def server(self, placement: Placement) -> Worker | None:
        if self._is_closed:
            raise WorkerFault("the task is closed")
        if not self._is_unfit:
            if self._updating is None or self._updating.done():
                self._updating = self.fork_server.in_background(self._bring_up_to_date(placement))
            await asyncio.shield(self._updating)  # a job that is left half done would put its answers out of step
        return None if self._is_unfit else self._server

    async def _bring_up_to_date(self, placement: Placement) -> None:
        if self._server is None or not self._server.is_alive or not self._server.scratch.exists():
            self._end_server()
            parent = (
                await self._shared.server_for(self.task, self._wanted[0].names, placement) if self._shared else None
            )
            self._server = await self.fork_server.spawn("fork_server", placement, self.cores, self.task, server=parent)
            self._loaded = 0
        while self._loaded < len(self._wanted) and not self._is_unfit:
            self._loaded += 1
            try:
                verdict = await self._server.ask(self._wanted[self._loaded - 1], _IMPORT_LIMIT_S)
                cause = "" if verdict.reusable else f"importing {verdict.note} starts CUDA or threads"
            except WorkerKilled:
                raise
            except (WorkerGone, TimeoutError) as error:
                cause = str(error) or "importing them takes too long"
            if cause:
                log.warning("libraries_not_preloaded", task=self.task.name, cause=cause)
                self._is_unfit = True

    def close(self) -> None:
        """The task's workers end with it."""
        self._is_closed = True
        while self.idle_compilers:
            self.idle_compilers.pop().end()
        if self._updating is not None:
            self._updating.cancel()
        self._end_server()

    def _end_server(self) -> None:
        if self._server is not None:
            self._server.end()
