"""Keeps the reports current, off the event loop, without taking much time from the search."""

import asyncio
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import anyio

from kopt.engine.log import log
from kopt.engine.pools.local.environment import worker_environment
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
        self._turn = anyio.Lock()  # or an older report could replace a newer one

    async def task_ended(self, name: str) -> None:
        """Its own report is brought up to date now, and the campaign's in their turn."""
        self._task_ended.set()
        if self._is_on:
            async with self._turn:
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
            async with self._turn:
                await self._write_elsewhere()
            rest_s = max(FIRST_INTERVAL_S / 2, (anyio.current_time() - started) / MOST_TIME_REPORTING)
            interval_s = min(2 * interval_s, LONGEST_INTERVAL_S)

    async def write(self) -> None:
        if self._is_on:
            await asyncio.to_thread(self._write)

    async def _write_elsewhere(self) -> None:
        """Plotting would hold the interpreter's lock for seconds, and its memory for good."""
        with writing(self._out), tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kopt.report", str(self._out)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=worker_environment(),
                start_new_session=True,  # Ctrl-C is for the engine alone
            )
            try:
                await asyncio.to_thread(process.wait)
            finally:
                process.send_signal(signal.SIGINT)  # it then leaves no file half written
                process.wait()
            output.seek(0)
            said = output.read()
        if process.returncode == Stopped.exit_code:
            raise Stopped(said.splitlines()[-1])
        if process.returncode:  # it may have been killed for memory, and the next may do better
            log.warning("report_failed", status=process.returncode, output=said[-2000:])

    def _write(self, task: str | None = None) -> None:
        from kopt.report import write_reports, write_task_report

        with _one_at_a_time, writing(self._out):
            try:
                write_reports(self._out) if task is None else write_task_report(self._out, task)
            except InputError as error:  # the store has gone, or gone bad, since the run opened it
                raise Stopped(str(error)) from error
