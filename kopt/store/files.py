"""Writing files so that a kill, a power cut or a full disk leaves the old one or the new one."""

import errno
import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kopt.errors import Stopped

PARTIAL_SUFFIX = ".kopt-partial"
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_SQLITE_SURROUNDINGS = {
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CORRUPT,
}


def disk_full(path: Path) -> Stopped:
    return Stopped(f"The disk is full: no room to write {path}. Free some space, and run the same command to go on.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the ways in which a disk refuses a write into `Stopped`."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise disk_full(path) from error
        raise Stopped(f"Cannot write {path}: {error.strerror or error}.") from error
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            raise disk_full(path) from error
        if code in _SQLITE_SURROUNDINGS:
            advice = "The disk may be full or failing. Mend that, and run the same command to go on."
            raise Stopped(f"Cannot write {path}: {error}. {advice}") from error
        raise


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    """Replace the file in one step, making its folder if need be. Raises `Stopped` if the disk refuses.

    Without `durable`, a power cut may leave it empty: that suits copies of what the store holds.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
            if durable:
                sync_folder(path.parent)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def sync_folder(folder: Path) -> None:
    # Some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
