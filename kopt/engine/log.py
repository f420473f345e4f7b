"""kopt.log: JSON lines, through structlog, leaving the host program's own logging as it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import structlog

from kopt.store.files import writing

MOST_BYTES = 64 * 2**20  # then it becomes kopt.log.1, in the place of the one before


class LogFile:
    """A run's log. The pools start before the campaign's folder is known to be ours, so it opens late."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._early: list[str] = []
        self._size = 0

    def open(self, path: Path) -> None:
        with writing(path):
            self._file = file = path.open("a+b", buffering=0)
            self._size = file.tell()
            if self._size:
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a power cut or a full disk tore the last line
                    file.write(b"\n")
        for line in self._early:
            self.write(line)

    def write(self, line: str) -> None:
        if self._file is None:
            self._early.append(line)
            return
        # The store reports a full disk. The log must not hide that behind an error of its own.
        with suppress(OSError, ValueError):
            if self._size >= MOST_BYTES:
                self._file, self._size = _rotated(self._file), 0
            self._size += self._file.write(f"{line}\n".encode())

    def close(self) -> None:
        if self._file:
            self._file.close()


def _rotated(file: BinaryIO) -> BinaryIO:
    path = Path(file.name)
    with suppress(FileNotFoundError):  # someone has cleared it away
        path.replace(f"{path}.1")
    fresh = path.open("ab", buffering=0)
    file.close()
    return fresh


_current: ContextVar[LogFile | None] = ContextVar("kopt_log", default=None)


class _CurrentFile:
    def msg(self, line: str) -> None:
        if file := _current.get():
            file.write(line)

    debug = info = warning = error = critical = exception = msg


log = structlog.wrap_logger(
    _CurrentFile(),
    processors=[
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ],
    wrapper_class=structlog.make_filtering_bound_logger("debug"),
    context_class=dict,
).bind()
"""Writes to the campaign that the calling task belongs to, and nowhere outside one."""


@contextmanager
def own_log() -> Iterator[LogFile]:
    """Send what is logged from here, and from tasks started from here, to a file of its own."""
    file = LogFile()
    token = _current.set(file)
    try:
        yield file
    finally:
        _current.reset(token)
        file.close()
