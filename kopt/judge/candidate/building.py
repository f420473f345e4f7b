"""Compiles recorded launches into Triton's cache, each in a process of its own.

Threads would take turns at Triton's front end, and one that crashes LLVM or never ends would take the rest with it.
"""

from __future__ import annotations

import fcntl
import math
import os
import resource
import select
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import triton
from triton.compiler.errors import CompilationError
from triton.runtime import build

from kopt.hw import hazards
from kopt.hw.worker.messages import KernelFault
from kopt.judge.task import loading
from kopt.judge.task.compiling import SOURCE_CLASSES
from kopt.records import Device, Failure, Reason, digest
from kopt.records.target import target_of


@dataclass
class Launch:
    name: str
    compile: Callable[[], Any]  # gives Triton's compiled kernel
    is_autotuned: bool  # then it is one of several settings, and the others may do
    may_race: bool = False  # as the user's own kernel may, which is not ours to refuse


class _NotCached(BaseException):
    pass


class Builder:
    def __init__(self, device: Device, cache: str) -> None:
        self._target = target_of(device.arch) if device.kind == "cuda" else None
        self._locks = os.open(Path(cache, ".locks"), os.O_WRONLY | os.O_CREAT)

    def look_up(self, launches: Sequence[Launch]) -> list[KernelFault | str | None]:
        """Each one's fault, or if the cache lacks it a key that every process agrees on."""

        def kernel_is_missing(source: Any, target: Any, options: Any, *_: Any) -> None:
            raise _NotCached(source.hash() + options.hash())

        def launcher_is_missing(*_: Any) -> None:
            raise _NotCached("")

        found: list[KernelFault | str | None] = []
        with ExitStack() as patches:
            for source in SOURCE_CLASSES:
                patches.enter_context(mock.patch.object(source, "make_ir", kernel_is_missing))
            patches.enter_context(mock.patch.object(build, "_build", launcher_is_missing))
            for launch in launches:
                try:
                    found.append(self._build(launch))
                except _NotCached as absence:
                    found.append(str(absence) or f"{launch.name} at {id(launch)}")
        return found

    def build_and_exit(self, launch: Launch, key: str, limit_s: float, pipe: int) -> None:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(limit_s), resource.getrlimit(resource.RLIMIT_CPU)[1]))
            with self._alone(key), os.fdopen(pipe, "wb") as answer:
                answer.write(msgspec.json.encode(self._build(launch)))
        finally:
            os._exit(0)

    def _build(self, launch: Launch) -> KernelFault | None:
        try:
            kernel = launch.compile()
            self._require_room(kernel.metadata)
            if not launch.may_race and hazards.has_register_race(kernel):
                raise loading.Rejection(Reason.RACE, hazards.ADVICE)
            with self._alone(repr(list(kernel.src.signature.values()))):  # Triton 3.6 builds a launcher for each
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        except Exception as error:
            failure = loading.failure_of(error)
            is_certain = isinstance(error, CompilationError) or failure.reason in (Reason.UNSUPPORTED, Reason.RACE)
            return None if launch.is_autotuned else _fault(launch, failure.reason, failure.detail, is_certain)
        return None

    def _require_room(self, metadata: Any) -> None:
        if target := self._target:
            if metadata.shared > target.shared_bytes:
                raise triton.OutOfResources(metadata.shared, target.shared_bytes, "shared memory")
            if (columns := getattr(metadata, "tmem_size", 0) or 0) > target.tensor_memory_columns:
                raise triton.OutOfResources(columns, target.tensor_memory_columns, "tensor memory")

    @contextmanager
    def _alone(self, key: str) -> Iterator[None]:
        """A process that wants the same thing waits here, and then finds it in the cache."""
        place = int(digest(key)[:12], 16)
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, place)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, place)


class Batch:
    """Builds `width` kernels at a time. `limit_s` is of processor time, which a loaded machine does not add to."""

    def __init__(self, builder: Builder, width: int, limit_s: float) -> None:
        self._builder, self._width, self._limit_s = builder, width, limit_s
        self._sources: list[list[KernelFault | str | None]] = []
        self._faults: dict[str, KernelFault | None] = {}  # of the new kernels, by key
        self._waiting: list[tuple[Launch, str]] = []
        self._running: dict[Any, tuple[Launch, str, int]] = {}  # by the pipe that its answer comes through

    @property
    def new_kernels(self) -> int:
        return len(self._faults)

    def add(self, launches: Sequence[Launch]) -> None:
        """Those of one source."""
        self._sources.append(self._builder.look_up(launches))
        for launch, key in zip(launches, self._sources[-1], strict=True):
            if isinstance(key, str) and key not in self._faults:
                self._faults[key] = None
                self._waiting.append((launch, key))
        self._go_on(timeout_s=0)

    def finish(self) -> tuple[tuple[KernelFault, ...], ...]:
        """Each source's faults."""
        while self._running:
            self._go_on(timeout_s=None)
        faults = ((self._faults[each] if isinstance(each, str) else each for each in own) for own in self._sources)
        return tuple(tuple(dict.fromkeys(filter(None, own))) for own in faults)

    def _go_on(self, timeout_s: float | None) -> None:
        for pipe in select.select(list(self._running), [], [], timeout_s)[0]:
            with pipe:
                answer = pipe.read()
            launch, key, pid = self._running.pop(pipe)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._faults[key] = (
                msgspec.json.decode(answer, type=KernelFault | None) if answer else _lost(launch, status)
            )
        while self._waiting and len(self._running) < self._width:
            launch, key = self._waiting.pop(0)
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                self._builder.build_and_exit(launch, key, self._limit_s, writing)
            os.close(writing)
            self._running[os.fdopen(reading, "rb")] = launch, key, pid


def _fault(launch: Launch, reason: Reason, detail: str, is_certain: bool = False) -> KernelFault:
    return KernelFault(launch.name, Failure(reason, f"In the kernel `{launch.name}`: {detail}"), is_certain)


def _lost(launch: Launch, status: int) -> KernelFault | None:
    if status == -signal.SIGXCPU:
        return _fault(launch, Reason.TIMEOUT, "Compiling takes too long; use smaller blocks and less unrolling.", True)
    return None if launch.is_autotuned else _fault(launch, Reason.COMPILE_ERROR, "The compiler crashed.")
