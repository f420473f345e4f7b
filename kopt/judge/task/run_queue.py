"""How long threads have waited for a core, by the kernel's own count. That is what other work costs a timing."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


class Waits:
    """Reads some threads of this process, quickly. Where the kernel keeps no count, there are never any waits."""

    def __init__(self, threads: Iterable[int]) -> None:
        self._files: list[int] = []
        for thread in threads:
            with suppress(OSError):
                self._files.append(os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY))

    def read_ms(self) -> list[float]:
        return [_waited_ms(os.pread(file, 80, 0)) for file in self._files]

    def close(self) -> None:
        for file in self._files:
            os.close(file)


def total_wait_ms(process: int) -> float:
    total = 0.0
    for path in Path(f"/proc/{process}/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            total += _waited_ms(path.read_bytes())
    return total


def _waited_ms(schedstat: bytes) -> float:
    return int(schedstat.split()[1]) / 1e6
