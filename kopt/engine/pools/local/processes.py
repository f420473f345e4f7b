"""Starts, talks to and ends worker processes."""

from __future__ import annotations

import asyncio
import itertools
import os
import shutil
import signal
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import anyio
import msgspec
import psutil

from kopt.engine.log import log
from kopt.engine.phases import enter_phase
from kopt.engine.pools.local.crashes import crash_in
from kopt.engine.pools.local.environment import hidden_paths
from kopt.engine.pools.local.lease import DeviceLease, DeviceMemory
from kopt.engine.pools.local.parent import Parent, is_dying
from kopt.engine.pools.local.scratch import Scratch
from kopt.engine.pools.local.urgency import Urgency
from kopt.errors import WorkerFault
from kopt.hw.worker import messages
from kopt.hw.worker.messages import HEADER, Message, Role, RunnerAddress, Spawn
from kopt.records import Device, Failure, Seed, Task

T = TypeVar("T")

_STARTS_AT_ONCE, _LONGEST_TURN_S = 2, 1.5
_TRIM_EVERY = 250  # workers
_PHASES: dict[type, str] = {
    messages.Preload: "importing the task's libraries",
    messages.Survey: "loading the task",
    messages.Prepare: "checking the task",
    messages.TryShape: "trying the original at other shapes",
    messages.TimeBaselines: "timing baselines",
}


@dataclass
class Placement:
    """A device, with the cores and the rules that go with it."""

    device: Device
    cuda_selector: str
    cores: tuple[int, ...]  # for the processes that use the device
    timing_cores: tuple[int, ...]
    lease: DeviceLease
    memory: DeviceMemory
    _starts: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_STARTS_AT_ONCE))

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """A GPU's driver makes one context at a time, and each that queues there delays all other calls to it."""
        with ExitStack() as turn:
            if self.device.kind == "cuda":
                await self._starts.acquire()
                turn.callback(self._starts.release)
                # A start that is slow for reasons of its own, such as its task's imports, keeps no other waiting.
                turn.callback(asyncio.get_running_loop().call_later(_LONGEST_TURN_S, turn.close).cancel)
            yield


class WorkerGone(WorkerFault):
    pass


class WorkerKilled(WorkerGone):
    def __init__(self, message: str = "A worker was killed from outside, perhaps for want of memory.") -> None:
        super().__init__(message)


class Worker:
    def __init__(
        self,
        pid: int,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        scratch: Path,
        placement: Placement,
        parent: Parent,
    ) -> None:
        self.pid = pid
        self.was_killed = False  # from outside, during its referee's last job
        self._parent = parent
        parent.statuses[pid] = None
        self.scratch = scratch
        self.placement = placement
        self.partner: Worker | None = None  # a referee's present runner
        self.on_end: Callable[[Worker], None] = lambda _: None
        self._reader, self._writer = streams
        self._ended = False
        self.compiling = False
        self.risking = ""  # the step that a referee is in, and may not survive
        self.task_name = ""

    @property
    def address(self) -> RunnerAddress:
        return RunnerAddress(self.pid, str(self.scratch / "socket"), str(self.scratch / "output.log"))

    def send(self, message: Message) -> None:
        _write_message(self._writer, message)

    @property
    def is_alive(self) -> bool:
        return not self._ended and not is_dying(self.pid)

    async def receive(self) -> Any:
        """An answer, or the lack of one, counts only if nothing from outside can have caused it."""
        try:
            message = await _read_message(self._reader)
        except (EOFError, ConnectionError, msgspec.MsgspecError):
            last_words = tail_of(self.scratch / "output.log")
            self._require_sound_scratch(last_words)
            if await self._parent.was_killed(self.pid):
                raise WorkerKilled from None
            crash = crash_in(self.scratch / "output.log")
            raise WorkerGone(crash or f"a worker ended without an answer: {last_words}") from None
        if not isinstance(message, messages.WantDevice | messages.Compiling | messages.Phase):
            self._require_sound_scratch(_complaint_in(message))
        return message

    def _require_sound_scratch(self, complaint: str) -> None:
        folders = [worker.scratch for worker in (self, self.partner) if worker and not worker._ended]
        self._parent.scratch.require_sound(folders, complaint)

    async def ask(
        self, job: Message, limit_s: float, on_seed: Callable[[Seed], None] | None = None, memory: int = 0
    ) -> Any:
        """Run a job, and grant the device as it asks. The caller releases it. Raises `TimeoutError` or `WorkerGone`.

        `memory` is borrowed only while the device is held, so that a long compile keeps no other task waiting.
        """
        self.send(job)
        if phase := _PHASES.get(type(job)):
            enter_phase(phase)
        began, hold, seconds = anyio.current_time(), "none", defaultdict[str, float](float)
        cpu_before_s, self.compiling = self._cpu_s(), False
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
                    is_contested = await self.placement.lease.change(
                        self, message.hold, preempts=_may_preempt(job), is_brief=_is_a_variant(job)
                    )
                    hold = message.hold
                    self.send(messages.Granted(is_contested))
                elif isinstance(message, messages.Compiling) and not self.compiling:
                    limit_s, self.compiling = messages.COMPILE_LIMIT_S, True
                elif isinstance(message, messages.Seeded) and on_seed is not None:
                    on_seed(message.seed)
                elif isinstance(message, messages.Phase):
                    enter_phase(message.name)
                elif isinstance(message, messages.Risking):
                    self.risking = message.name
                else:
                    break
        if self.partner and await self._parent.was_killed(self.partner.pid):
            if not isinstance(job, messages.Judge):
                raise WorkerKilled
            self.partner.was_killed = True
        total_s = anyio.current_time() - began
        seconds |= {"queued_s": total_s - sum(seconds.values()), "total_s": total_s}
        seconds["cpu_s"] = max(0.0, self._cpu_s() - cpu_before_s)
        spent = {name: round(length, 3) for name, length in seconds.items()}
        log.info("job", task=self.task_name, kind=type(job).__name__, **spent, **_details_of(job, message))
        return message

    def give_way(self, urgency: Urgency) -> None:
        """From now on, it and its children leave the cores to more urgent workers."""
        with suppress(OSError):  # it has ended, or has given way further already
            os.setpriority(os.PRIO_PGRP, self.pid, os.nice(0) + urgency)

    def _cpu_s(self) -> float:
        """Its own, its children's and its partner's."""
        total_s = 0.0
        for worker in filter(None, (self, self.partner)):
            with suppress(psutil.Error):
                total_s += sum(psutil.Process(worker.pid).cpu_times()[:4])
        return total_s

    def signal(self, number: int) -> None:
        if not self._ended:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def pause(self, is_paused: bool) -> None:
        """With its runner, which it would wake if it were stopped second."""
        for worker in filter(None, (self, self.partner)):
            worker.signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def end(self) -> None:
        if self._ended:
            return
        self.signal(signal.SIGKILL)
        self._ended = True
        self._parent.statuses.pop(self.pid, None)
        self._writer.close()
        self.placement.lease.release(self)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.on_end(self)


def _may_preempt(job: Message) -> bool:
    """An audit's figures are reported, so its timing waits until every check has seen its own work end."""
    return isinstance(job, messages.Sweep | messages.TimeBaselines) or (
        isinstance(job, messages.Judge) and not job.audit
    )


def _is_a_variant(job: Message) -> bool:
    return isinstance(job, messages.Judge) and not job.thorough


def _details_of(job: Message, answer: Any) -> dict[str, Any]:
    """For the log, from which `kopt bench --real` tells where time goes."""
    match job, answer:
        case messages.Compile(for_sweep=for_sweep), messages.Compiled(kernels=kernels, new_kernels=new):
            return {"for_sweep": for_sweep, "kernels": kernels, "new": new, "dry_run_s": round(answer.dry_run_s, 3)}
        case messages.MakeSeeds(plan=plan), _:
            return {"plan": plan}
        case messages.Judge(audit=audit, thorough=thorough), messages.Verdict():
            commands = {name: round(seconds, 3) for name, seconds in answer.spent_s.items() if seconds >= 5e-4}
            return {"subject": "audit" if audit else "source" if thorough else "variant", "commands": commands}
    return {}


def _complaint_in(message: Any) -> str:
    match message:
        case messages.Refused():
            return message.detail
        case messages.Verdict(failure=failure) if failure:
            return failure.detail
        case messages.Swept():
            return " ".join(outcome.detail for outcome in message.outcomes if isinstance(outcome, Failure))
        case messages.Compiled():
            return " ".join(fault.failure.detail for faults in message.faults for fault in faults)
        case messages.Prepared():
            return " ".join(message.info.warnings)  # such as of a baseline that is left out
    return ""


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
        self.workers: set[Worker] = set()
        self._hidden = hidden_paths()
        self._numbers = itertools.count(1)
        self._background: set[asyncio.Future[Any]] = set()
        self._spared: set[object] | None = None
        self._parent = Parent()

    @property
    def scratch(self) -> Scratch:
        return self._parent.scratch

    def describe(
        self, role: Role, placement: Placement, cores: tuple[int, ...], task: Task | None, ops: tuple[str, ...] = ()
    ) -> Spawn:
        if not self._parent.is_usable:
            log.warning("fork_server_replaced", folder=str(self.scratch.folder))
            self._end_all()
            self._parent = Parent()
        self._parent.read_exits()
        scratch, number = self.scratch, next(self._numbers)
        if number % _TRIM_EVERY == 0:
            self.in_background(anyio.to_thread.run_sync(scratch.trim_kernel_cache))
        with scratch.writing():
            (scratch.folder / str(number)).mkdir()
        folders = str(scratch.folder / str(number)), str(scratch.kernel_cache), (str(scratch.folder), *self._hidden)
        device, selector = placement.device, placement.cuda_selector
        return Spawn(role, device, selector, cores, placement.timing_cores, *folders, task, ops)

    async def spawn(
        self,
        role: Role,
        placement: Placement,
        cores: tuple[int, ...],
        task: Task | None,
        ops: tuple[str, ...] = (),
        server: Worker | None = None,
        reserve: int = 0,
    ) -> Worker:
        """From a task's own fork `server`, if it has one that is still there."""
        spawn = msgspec.structs.replace(self.describe(role, placement, cores, task, ops), reserve=reserve)
        socket = Path(server.address.socket) if server and server.is_alive else self.scratch.socket
        worker = await _fork(self._parent, socket, spawn, placement)
        worker.task_name = task.name if task else ""
        worker.on_end = self.workers.discard
        self.workers.add(worker)
        if self._spared is not None:
            worker.signal(signal.SIGSTOP)
        return worker

    def pause_others(self, timing: object | None) -> None:
        """Where a timing needs every core, all other workers stand still for it."""
        self._spared = None if timing is None else {timing, getattr(timing, "partner", None)}
        for worker in self.workers:
            if self._spared is None:
                worker.signal(signal.SIGCONT)
            elif worker not in self._spared:
                worker.signal(signal.SIGSTOP)

    @property
    def is_pausing(self) -> bool:
        return self._spared is not None

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Work that outlives its caller's cancellation, but not the pool. Its error goes to whoever awaits it."""
        future = asyncio.ensure_future(work)
        self._background.add(future)
        future.add_done_callback(self._background.discard)
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def _end_all(self) -> None:
        for worker in list(self.workers):
            worker.end()
        self._parent.end()

    async def close(self) -> None:
        for future in self._background:
            future.cancel()
        self._end_all()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*self._background, return_exceptions=True)
        self.scratch.remove()  # what the dying workers wrote meanwhile


async def _fork(parent: Parent, socket: Path, spawn: Spawn, placement: Placement) -> Worker:
    scratch = Path(spawn.scratch)
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        try:
            reader, writer = await asyncio.open_unix_connection(socket)
            undo.callback(writer.close)
            _write_message(writer, spawn)
            started = await _read_message(reader)
        except (OSError, EOFError):
            raise WorkerFault(f"workers cannot start: {tail_of(parent.scratch.log)}") from None
        undo.pop_all()
    return Worker(started.pid, (reader, writer), scratch, placement, parent)


def _write_message(writer: asyncio.StreamWriter, message: Message) -> None:
    body = msgspec.json.encode(message)
    writer.write(HEADER.pack(len(body)) + body)


async def _read_message(reader: asyncio.StreamReader) -> Any:
    (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
    if size > messages.MAX_MESSAGE_BYTES:
        raise msgspec.DecodeError("the message is too long")
    return msgspec.json.decode(await reader.readexactly(size), type=messages.Report)
