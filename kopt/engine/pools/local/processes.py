"""Starts, talks to and ends worker processes."""

from __future__ import annotations

import asyncio
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import anyio
import msgspec

from kopt.engine.log import log
from kopt.engine.pools.local.environment import hidden_paths, worker_environment
from kopt.engine.pools.local.lease import DeviceLease, DeviceMemory
from kopt.errors import WorkerFault
from kopt.hw.worker import messages
from kopt.hw.worker.messages import HEADER, Message, RunnerAddress, Spawn
from kopt.records import Device, Seed, Task

T = TypeVar("T")

_SOCKET_PATH_ROOM = 60  # a socket's whole path may have about 100 bytes
_CACHED_KERNELS = 4000
_TRIM_EVERY = 500


@dataclass
class Placement:
    """A device, with the cores and the rules that go with it."""

    device: Device
    cuda_selector: str
    cores: tuple[int, ...]  # for the processes that use the device
    timing_cores: tuple[int, ...]
    lease: DeviceLease
    memory: DeviceMemory


class WorkerGone(WorkerFault):
    pass


class Worker:
    def __init__(
        self, pid: int, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter], scratch: Path, placement: Placement
    ) -> None:
        self.pid = pid
        self.scratch = scratch
        self.placement = placement
        self.partner: Worker | None = None  # a referee's present runner
        self.on_end: Callable[[Worker], None] = lambda _: None
        self._reader, self._writer = streams
        self._ended = False
        self.compiling = False
        self.task_name = ""

    @property
    def address(self) -> RunnerAddress:
        return RunnerAddress(self.pid, str(self.scratch / "socket"), str(self.scratch / "output.log"))

    def send(self, message: Message) -> None:
        body = msgspec.json.encode(message)
        self._writer.write(HEADER.pack(len(body)) + body)

    async def receive(self) -> Any:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if size > messages.MAX_MESSAGE_BYTES:
                raise msgspec.DecodeError("the message is too long")
            return msgspec.json.decode(await self._reader.readexactly(size), type=messages.Report)
        except (EOFError, ConnectionError, msgspec.MsgspecError):
            raise WorkerGone(f"a worker ended without an answer: {tail_of(self.scratch / 'output.log')}") from None

    async def ask(
        self, job: Message, limit_s: float, on_seed: Callable[[Seed], None] | None = None, memory: int = 0
    ) -> Any:
        """Run a job, and grant the device as it asks. The caller releases it. Raises `TimeoutError` or `WorkerGone`.

        `memory` is borrowed only while the device is held, so that a long compile keeps no other task waiting.
        """
        self.send(job)
        began, hold, seconds = anyio.current_time(), "none", defaultdict[str, float](float)
        async with AsyncExitStack() as borrowed:
            while True:
                start = anyio.current_time()
                with anyio.fail_after(limit_s):
                    message = await self.receive()
                limit_s -= anyio.current_time() - start
                seconds[f"{hold}_s"] += anyio.current_time() - start
                if isinstance(message, messages.WantDevice) and not isinstance(job, messages.Compile):
                    if message.hold == "none":
                        await borrowed.aclose()
                    elif memory and hold == "none":
                        await borrowed.enter_async_context(self.placement.memory.borrow(memory))
                    await self.placement.lease.change(self, message.hold)
                    hold = message.hold
                    self.send(messages.Granted())
                elif isinstance(message, messages.Compiling) and not self.compiling:
                    limit_s, self.compiling = messages.COMPILE_LIMIT_S, True
                elif isinstance(message, messages.Seeded) and on_seed is not None:
                    on_seed(message.seed)
                else:
                    break
        seconds["total_s"] = anyio.current_time() - began
        spent = {name: round(length, 3) for name, length in seconds.items()}
        log.info("job", task=self.task_name, kind=type(job).__name__, **spent)
        return message

    def signal(self, number: int) -> None:
        if not self._ended:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def end(self) -> None:
        if self._ended:
            return
        self.signal(signal.SIGKILL)
        self._ended = True
        self._writer.close()
        self.placement.lease.release(self)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.on_end(self)


def tail_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1500))
            return file.read().decode(errors="replace").strip() or "it left no message"
    except OSError:
        return "it left no message"


class ForkServer:
    """Owns the fork server, and every worker forked from it."""

    def __init__(self) -> None:
        roomy = len(tempfile.gettempdir()) < _SOCKET_PATH_ROOM
        self.folder = Path(tempfile.mkdtemp(prefix="kopt-", dir=None if roomy else "/tmp"))
        self.workers: set[Worker] = set()
        self._kernel_cache = self.folder / "kernels"
        self._hidden = (str(self.folder), *hidden_paths())
        self._numbers = itertools.count(1)
        self._background: set[asyncio.Future[Any]] = set()
        self._spared: set[object] | None = None
        self._start_parent()

    def _start_parent(self) -> None:
        self._kernel_cache.mkdir(parents=True, exist_ok=True)
        (self.folder / "parent").unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, (self.folder / "parent.log").open("wb") as output:
            listener.bind(str(self.folder / "parent"))
            listener.listen(1024)
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-m", "kopt.worker", str(listener.fileno()), str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=worker_environment(),
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the engine alone
            )

    def describe(
        self, role: Any, placement: Placement, cores: tuple[int, ...], task: Task | None, ops: tuple[str, ...] = ()
    ) -> Spawn:
        number = next(self._numbers)
        if number % _TRIM_EVERY == 0:
            self.in_background(anyio.to_thread.run_sync(self._trim_kernel_cache))
        scratch = self.folder / str(number)
        scratch.mkdir(parents=True)
        folders = str(scratch), str(self._kernel_cache), self._hidden
        return Spawn(
            role, placement.device, placement.cuda_selector, cores, placement.timing_cores, *folders, task, ops
        )

    async def spawn(
        self, role: Any, placement: Placement, cores: tuple[int, ...], task: Task | None, ops: tuple[str, ...] = ()
    ) -> Worker:
        if self._parent.poll() is not None:
            self._start_parent()
        spawn = self.describe(role, placement, cores, task, ops)
        try:
            reader, writer = await asyncio.open_unix_connection(self.folder / "parent")
        except OSError:
            raise self._parent_failed() from None
        worker = Worker(0, (reader, writer), Path(spawn.scratch), placement)
        try:
            worker.pid = (await worker.receive()).pid
        except BaseException as error:
            writer.close()
            if isinstance(error, WorkerGone):
                raise self._parent_failed() from None
            raise
        worker.task_name = task.name if task else ""
        worker.on_end = self.workers.discard
        self.workers.add(worker)
        if self._spared is not None:
            worker.signal(signal.SIGSTOP)
        worker.send(spawn)
        return worker

    def _parent_failed(self) -> WorkerFault:
        return WorkerFault(f"workers cannot start: {tail_of(self.folder / 'parent.log')}")

    def pause_others(self, timing: object | None) -> None:
        """Where a timing needs every core, all other workers stand still for it."""
        self._spared = None if timing is None else {timing, getattr(timing, "partner", None)}
        for worker in self.workers:
            if self._spared is None:
                worker.signal(signal.SIGCONT)
            elif worker not in self._spared:
                worker.signal(signal.SIGSTOP)

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Work that outlives its caller's cancellation, but not the pool. Its error goes to whoever awaits it."""
        future = asyncio.ensure_future(work)
        self._background.add(future)
        future.add_done_callback(self._background.discard)
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def _trim_kernel_cache(self) -> None:
        """A campaign of days compiles more variants than a disk holds."""
        with suppress(OSError):
            entries = sorted(os.scandir(self._kernel_cache), key=lambda entry: entry.stat().st_atime)
            for entry in entries[:-_CACHED_KERNELS]:
                shutil.rmtree(entry.path, ignore_errors=True)

    async def close(self) -> None:
        for future in self._background:
            future.cancel()
        for worker in list(self.workers):
            worker.end()
        assert self._parent.stdin is not None
        self._parent.stdin.close()
        self._parent.kill()  # its children die with it; it may still be importing torch
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*self._background, return_exceptions=True)
        self._parent.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
