"""Keeps the engine's own memory from creeping up over a long run."""

import ctypes
import gc
import time

import anyio

INTERVAL_S = 60.0


async def keep_releasing_memory() -> None:
    """Python seldom collects old cycles, such as finished jobs', and malloc keeps what an export or a listing freed."""
    last = time.monotonic()
    while True:
        await anyio.sleep(INTERVAL_S)
        if time.monotonic() - last > INTERVAL_S / 2:  # on a simulated clock, days pass in seconds
            release_memory()
            last = time.monotonic()


def release_memory() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
