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


class _NotCached(BaseException):
    pass


class Builder:
    def __init__(self, device: Device, cache: str) -> None:
        self._target = target_of(device.arch) if device.kind == "cuda" else None
        self._locks = os.open(Path(cache, ".locks"), os.O_WRONLY | os.O_CREAT)
        self.faults: list[KernelFault] = []

    def missing(self, launches: Sequence[Launch]) -> list[tuple[Launch, str]]:
        """Those that the cache lacks, each with a key that every process agrees on."""

        def kernel_is_missing(source: Any, target: Any, options: Any, *_: Any) -> None:
            raise _NotCached(source.hash() + options.hash())

        def launcher_is_missing(*_: Any) -> None:
            raise _NotCached("")

        missing: dict[object, tuple[Launch, str]] = {}
        with ExitStack() as patches:
            for source in SOURCE_CLASSES:
                patches.enter_context(mock.patch.object(source, "make_ir", kernel_is_missing))
            patches.enter_context(mock.patch.object(build, "_build", launcher_is_missing))
            for launch in launches:
                try:
                    self._note(self._build(launch))
                except _NotCached as absence:
                    missing.setdefault(str(absence) or id(launch), (launch, str(absence)))
        return list(missing.values())

    def build(self, missing: Sequence[tuple[Launch, str]], width: int, limit_s: float) -> None:
        """`width` at a time. `limit_s` is of processor time, which a loaded machine does not add to."""
        waiting, running = list(missing), dict[Any, tuple[Launch, int]]()
        while waiting or running:
            while waiting and len(running) < width:
                launch, key = waiting.pop(0)
                reading, writing = os.pipe()
                if not (pid := os.fork()):
                    self._build_and_exit(launch, key, limit_s, writing)
                os.close(writing)
                running[os.fdopen(reading, "rb")] = launch, pid
            for pipe in select.select(list(running), [], [])[0]:
                with pipe:
                    answer = pipe.read()
                launch, pid = running.pop(pipe)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                self._note(msgspec.json.decode(answer, type=KernelFault | None) if answer else _lost(launch, status))

    def _note(self, fault: KernelFault | None) -> None:
        self.faults += filter(None, [fault])

    def _build_and_exit(self, launch: Launch, key: str, limit_s: float, pipe: int) -> None:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(limit_s), resource.getrlimit(resource.RLIMIT_CPU)[1]))
            with self._alone(key or launch.name), os.fdopen(pipe, "wb") as answer:
                answer.write(msgspec.json.encode(self._build(launch)))
        finally:
            os._exit(0)

    def _build(self, launch: Launch) -> KernelFault | None:
        try:
            kernel = launch.compile()
            self._require_room(kernel.metadata)
            with self._alone(repr(list(kernel.src.signature.values()))):  # Triton 3.6 builds a launcher for each
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        except Exception as error:
            failure = loading.failure_of(error)
            is_certain = isinstance(error, CompilationError) or failure.reason == Reason.UNSUPPORTED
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


def _fault(launch: Launch, reason: Reason, detail: str, is_certain: bool = False) -> KernelFault:
    return KernelFault(launch.name, Failure(reason, f"In the kernel `{launch.name}`: {detail}"), is_certain)


def _lost(launch: Launch, status: int) -> KernelFault | None:
    if status == -signal.SIGXCPU:
        return _fault(launch, Reason.TIMEOUT, "Compiling takes too long; use smaller blocks and less unrolling.", True)
    return None if launch.is_autotuned else _fault(launch, Reason.COMPILE_ERROR, "The compiler crashed.")
