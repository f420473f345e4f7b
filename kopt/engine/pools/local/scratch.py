"""The workers' folder in TMPDIR: one for each of them, and the cache of compiled kernels."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kopt.engine.disk import trim
from kopt.errors import WorkerFault

KERNEL_CACHE_BYTES = 2 * 2**30
LEAST_FREE_BYTES = 4 * 2**20
_IN_USE_FOR_S = 600.0  # a kernel that is newer may be half written, or about to be loaded
_SOCKET_PATH_ROOM = 60  # a socket's whole path may have about 100 bytes
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class ScratchFault(WorkerFault):
    """What a worker said is void: its folder was deleted or full."""


class Scratch:
    def __init__(self) -> None:
        self._base = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < _SOCKET_PATH_ROOM else "/tmp")
        with self.writing():
            self._base.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix="kopt-", dir=self._base))
            self.kernel_cache = self.folder / "kernels"
            self.kernel_cache.mkdir()
        self.socket = self.folder / "parent"
        self.log = self.folder / "parent.log"

    @property
    def is_intact(self) -> bool:
        return self.socket.exists() and self.kernel_cache.exists()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise self._full() from error
            raise ScratchFault(f"The workers cannot write to {self._base}: {error.strerror}. Set TMPDIR.") from error

    def require_sound(self, folders: list[Path], complaint: str) -> None:
        """Raise if these workers' folders may be the real cause of what they said. A disk may be full only briefly."""
        if not (self.is_intact and all(folder.exists() for folder in folders)):
            raise ScratchFault(f"The workers' folder {self.folder} was deleted while they ran.")
        if self._is_full() or any(os.strerror(number) in complaint for number in _NO_ROOM):
            self.trim_kernel_cache(0)
            raise self._full()

    def trim_kernel_cache(self, most_bytes: int = KERNEL_CACHE_BYTES) -> None:
        """A campaign of days compiles more variants than a disk holds."""
        with suppress(OSError):
            trim(self.kernel_cache, most_bytes, min_age_s=_IN_USE_FOR_S)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _is_full(self) -> bool:
        with suppress(OSError):
            disk = os.statvfs(self.folder)
            # Some file systems report no size, or no count of files.
            has_no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES
            return bool(has_no_bytes or (disk.f_files and not disk.f_favail))
        return False

    def _full(self) -> ScratchFault:
        return ScratchFault(
            f"The disk of {self._base}, where the workers compile, is full. "
            "Free some space or set TMPDIR, and run the same command to go on."
        )
