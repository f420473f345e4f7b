"""Keeps the engine's own work, such as parsing sources and drawing plots, out of the workers' way."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# Each change of a lease needs the event loop, which waits this long for the interpreter at every step beside a thread.
_SWITCH_S = 5e-4


@contextmanager
def keeping_to(cores: Collection[int]) -> Iterator[None]:
    """This thread, and those it starts. The scheduler would move them to a timing's core, which is often idle."""
    usual_cores, usual_switch_s = os.sched_getaffinity(0), sys.getswitchinterval()
    os.sched_setaffinity(0, cores)
    sys.setswitchinterval(_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(usual_switch_s)
        os.sched_setaffinity(0, usual_cores)
