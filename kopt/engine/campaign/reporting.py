"""Keeps the reports current, off the event loop, without taking much time from the search."""

import asyncio
import ctypes
import gc
import threading
from pathlib import Path

import anyio

from kopt.errors import InputError, Stopped
from kopt.store.files import writing

FIRST_INTERVAL_S = 60.0
LONGEST_INTERVAL_S = 900.0
MOST_TIME_REPORTING = 0.02
# Plotting is not safe in two threads, and a cancelled write runs on in its own.
_one_at_a_time = threading.Lock()


class Reporter:
    def __init__(self, out: Path, is_on: bool) -> None:
        self._out = out
        self._is_on = is_on
        self._task_ended = anyio.Event()

    async def task_ended(self, name: str) -> None:
        """Its own report is brought up to date now, and the campaign's in their turn."""
        self._task_ended.set()
        if self._is_on:
            await asyncio.to_thread(self._write, name)

    async def keep_current(self) -> None:
        interval_s = FIRST_INTERVAL_S
        rest_s = FIRST_INTERVAL_S / 2
        while self._is_on:
            await anyio.sleep(rest_s)
            with anyio.move_on_after(interval_s - rest_s):
                await self._task_ended.wait()
                await anyio.sleep(1)  # if that was the last task, the run writes them itself
            self._task_ended = anyio.Event()
            started = anyio.current_time()
            await self.write()
            await asyncio.to_thread(_free_memory)
            rest_s = max(FIRST_INTERVAL_S / 2, (anyio.current_time() - started) / MOST_TIME_REPORTING)
            interval_s = min(2 * interval_s, LONGEST_INTERVAL_S)

    async def write(self) -> None:
        if self._is_on:
            await asyncio.to_thread(self._write)

    def _write(self, task: str | None = None) -> None:
        from kopt.report import write_reports, write_task_report

        with _one_at_a_time, writing(self._out):
            try:
                write_reports(self._out) if task is None else write_task_report(self._out, task)
            except InputError as error:  # the store has gone, or gone bad, since the run opened it
                raise Stopped(str(error)) from error


def _free_memory() -> None:
    """Plots are cycles that hold megabytes until a full collection, and malloc keeps what each thread has freed."""
    if gc.isenabled():  # it is off while a CUDA graph is captured
        gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
