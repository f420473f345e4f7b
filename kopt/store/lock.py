"""One run to a folder. The kernel drops the lock when its holder dies, so it never goes stale."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from kopt.errors import InputError

LOCK_FILE = ".lock"
_TRIES = 10
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    with (folder / LOCK_FILE).open("a+", errors="replace") as file:
        if not _acquire(file):
            file.seek(0)
            holder = file.read(200).strip() or "another process"
            raise InputError(f"{folder} is in use by another kopt run ({holder}). Stop it, or choose another --out.")
        with suppress(OSError):
            os.ftruncate(file.fileno(), 0)
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        try:
            yield
        finally:
            # Closing is not enough where the caller has forked meanwhile.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def _acquire(file: TextIO) -> bool:
    # `is_held` takes the lock for an instant, so one refusal proves nothing.
    for _ in range(_TRIES):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise InputError(f"The file system of {file.name} has no locks. Choose another --out.") from error
            raise
        else:
            return True
    return False


def is_held(folder: Path) -> bool:
    try:
        with (folder / LOCK_FILE).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
