"""kopt.log: JSON lines, through structlog, leaving the host program's own logging as it is."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import structlog

from kopt.store.files import writing

_file: ContextVar[BinaryIO | None] = ContextVar("kopt_log", default=None)


class _CurrentFile:
    def msg(self, line: str) -> None:
        if file := _file.get():
            # The store reports a full disk. The log must not hide that behind an error of its own.
            with suppress(OSError, ValueError):
                file.write(f"{line}\n".encode())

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
def logging_to(path: Path) -> Iterator[None]:
    with writing(path):
        file = path.open("a+b", buffering=0)
    with file:
        with suppress(OSError):
            if file.tell():
                file.seek(-1, 2)
                if file.read(1) != b"\n":  # a power cut tore the last line
                    file.write(b"\n")
        token = _file.set(file)
        try:
            yield
        finally:
            _file.reset(token)
