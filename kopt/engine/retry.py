"""A fault of the infrastructure is retried in place, and never counts against a candidate."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from kopt.engine.log import log
from kopt.errors import WorkerFault

T = TypeVar("T")
PAUSES_S = (0.1, 0.5, 2.0, 5.0)


async def retrying(
    call: Callable[[], Awaitable[T]], task: str, what: str, faults: tuple[type[WorkerFault], ...] = (WorkerFault,)
) -> T:
    """Raises the last of the `faults` when the retries are spent."""
    for pause_s in PAUSES_S:
        try:
            return await call()
        except faults as fault:
            log.warning("worker_fault", task=task, during=what, error=str(fault))
        await anyio.sleep(pause_s)
    return await call()
