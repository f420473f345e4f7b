"""Keeps the engine's own work, such as parsing sources and drawing plots, off the cores that time."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def keeping_to(cores: Collection[int]) -> Iterator[None]:
    """All its threads. The scheduler would move them to a timing's core, which is often idle."""
    own_cores, usual_cores = os.sched_getaffinity(0), {}
    for thread in psutil.Process().threads():
        with suppress(OSError):  # it has ended, or is bound to the timing's core alone
            usual_cores[thread.id] = os.sched_getaffinity(thread.id)
            os.sched_setaffinity(thread.id, usual_cores[thread.id].intersection(cores))
    try:
        yield
    finally:
        for thread in psutil.Process().threads():
            with suppress(OSError):
                os.sched_setaffinity(thread.id, usual_cores.get(thread.id, own_cores))
