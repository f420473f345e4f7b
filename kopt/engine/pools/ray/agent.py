"""What runs on a node: the local pool, and the evaluators that the engine has opened on it."""

from __future__ import annotations

import asyncio
import itertools
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from kopt.config.settings import Settings
from kopt.engine.interfaces import Evaluator, Workers
from kopt.engine.pools.local import open_local_workers
from kopt.errors import InputError, KoptError, WorkerFault
from kopt.records import Device, Seed, Task, TaskInfo


@dataclass(frozen=True)
class Capacity:
    devices: tuple[Device, ...]
    compile_slots: int
    measure_slots: int
    kopt_version: str


@dataclass(frozen=True)
class Answer:
    """An error of kopt's own travels as a value, so that whatever Ray raises is about Ray or is a bug."""

    value: Any
    error: KoptError | None
    busy_seconds: dict[str, float]


def kopt_version() -> str:
    try:
        return metadata.version("kopt")
    except metadata.PackageNotFoundError:
        return "unknown"


@dataclass
class _Tenant:
    opened: asyncio.Future[Evaluator]
    holder: asyncio.Task[None]
    calls: set[asyncio.Future[Any]] = field(default_factory=set)


class Agent:
    def __init__(self) -> None:
        self._exits = AsyncExitStack()
        self._pool: Workers | None = None
        self._tenants: dict[int, _Tenant] = {}

    async def call(self, method: str, *arguments: Any) -> Answer:
        value = error = None
        try:
            value = await getattr(self, f"_{method}")(*arguments)
        except KoptError as raised:
            error = raised
        return Answer(value, error, self._pool.busy_seconds() if self._pool else {})

    async def _start(self, settings: Settings) -> Capacity:
        # The engine brings each node's times to one scale by its baselines, so they must all be there.
        self._pool = pool = await self._exits.enter_async_context(open_local_workers(settings, goes_ahead=False))
        return Capacity(pool.devices, pool.compile_slots, pool.measure_slots, kopt_version())

    async def _stop(self) -> None:
        for ticket in list(self._tenants):
            await self._close(ticket)
        await self._exits.aclose()

    async def _open(self, ticket: int, task: Task, files: dict[str, bytes], seeds: bool) -> TaskInfo:
        opened: asyncio.Future[Evaluator] = asyncio.get_running_loop().create_future()
        # Each call is a task of its own, and a context must be left by the task that entered it.
        holder = asyncio.create_task(self._hold(task, files, seeds, opened))
        self._tenants[ticket] = _Tenant(opened, holder)
        return (await opened).info

    async def _hold(self, task: Task, files: dict[str, bytes], seeds: bool, opened: asyncio.Future[Evaluator]) -> None:
        assert self._pool is not None
        with tempfile.TemporaryDirectory(prefix="kopt-task-") as folder:
            here = unpack(task, files, Path(folder))
            try:
                async with self._pool.open(here, seeds=seeds) as evaluator:
                    opened.set_result(evaluator)
                    await asyncio.Event().wait()
            except Exception as error:
                if isinstance(error, InputError):
                    error = InputError(str(error).replace(here.path, task.path))
                if not opened.done():
                    opened.set_exception(error)
            finally:
                opened.cancel()

    async def _close(self, ticket: int) -> None:
        if tenant := self._tenants.pop(ticket, None):
            running = [*tenant.calls, tenant.holder]
            for each in running:
                each.cancel()
            await asyncio.wait(running)

    async def _next_seed(self, ticket: int, index: int) -> Seed | None:
        async def nth(evaluator: Evaluator) -> Seed | None:
            count = itertools.count()
            async for seed in evaluator.seeds():
                if next(count) == index:
                    return seed
            return None

        return await self._at_evaluator(ticket, nth)

    async def _work(self, ticket: int, method: str, *arguments: Any) -> Any:
        return await self._at_evaluator(ticket, lambda evaluator: getattr(evaluator, method)(*arguments))

    async def _at_evaluator(self, ticket: int, work: Callable[[Evaluator], Awaitable[Any]]) -> Any:
        if tenant := self._tenants.get(ticket):
            call = asyncio.ensure_future(work(tenant.opened.result()))
            tenant.calls.add(call)
            try:
                await asyncio.wait([call])
            finally:
                tenant.calls.discard(call)
                call.cancel()
            if not call.cancelled():
                return call.result()
        raise WorkerFault("The task's place on this node was closed.")


def unpack(task: Task, files: dict[str, bytes], folder: Path) -> Task:
    """The task as this node finds it. On a shared file system that is where it stands, beside its data files."""
    path, task = Path(task.path), replace(task, calls=None if task.calls is None else "")  # each node records its own
    with suppress(OSError):
        if path.exists() and all((path.parent / name).read_bytes() == content for name, content in files.items()):
            return task
    home = folder.joinpath(*path.parent.parts[1:])  # its package may lie above it
    for name, content in {path.name: task.text.encode(), **files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(content)
    return replace(task, path=str(home / path.name))
