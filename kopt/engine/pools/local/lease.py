"""Who may use a device now, and how much of its memory."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from kopt.engine.waiting import Changes
from kopt.hw.worker.messages import Hold

_PATIENCE_OF_A_MINORITY = 4


class DeviceLease:
    """One timing at a time has the device to itself; checks share it with each other.

    The two kinds take turns in batches, so that neither starves and the device seldom waits for a last straggler.
    Checks may join a batch for `latecomers_s` even while timings wait, and for longer while they outnumber them: most
    of a check is the host's work. A long check asks again now and then, and so waits for those timings.
    `on_exclusive` hears of each timing's owner as it starts, and of None as it ends.
    """

    def __init__(
        self, on_exclusive: Callable[[object | None], None] = lambda _: None, latecomers_s: float = 0.25
    ) -> None:
        self._latecomers_s = latecomers_s
        self._checks_began = 0.0
        self._on_exclusive = on_exclusive
        self._holders: dict[object, Hold] = {}
        self._waiting: dict[object, Hold] = {}
        self._batch: deque[object] = deque()  # timings that go before any waiting check
        self._checks_went_last = False
        self._changes = Changes()
        self._busy_s = 0.0
        self._busy_since: float | None = None

    async def change(self, owner: object, hold: Hold) -> None:
        self.release(owner, hand_on=False)
        if hold != "none":
            self._waiting[owner] = hold
        self._hand_on()
        try:
            await self._changes.until(lambda: owner not in self._waiting)
        except BaseException:
            self.release(owner)
            raise

    def release(self, owner: object, *, hand_on: bool = True) -> None:
        self._waiting.pop(owner, None)
        if owner in self._batch:
            self._batch.remove(owner)
        if self._holders.pop(owner, None) == "exclusive":
            self._on_exclusive(None)
        if hand_on:
            self._hand_on()

    def busy_seconds(self) -> float:
        return self._busy_s + (0.0 if self._busy_since is None else anyio.current_time() - self._busy_since)

    def _hand_on(self) -> None:
        checks = [owner for owner, hold in self._waiting.items() if hold == "shared"]
        timings = [owner for owner, hold in self._waiting.items() if hold == "exclusive"]
        patience = _PATIENCE_OF_A_MINORITY if len(timings) < len(self._holders) else 1
        batch_is_young = anyio.current_time() - self._checks_began < patience * self._latecomers_s
        if not self._holders:
            if not self._batch and (self._checks_went_last or not checks):
                self._batch.extend(timings)
            self._grant([self._batch.popleft()] if self._batch else checks)
            self._checks_began = anyio.current_time()
        elif "exclusive" not in self._holders.values() and (not timings or batch_is_young):
            self._grant(checks)
        self._busy_s = self.busy_seconds()
        self._busy_since = anyio.current_time() if self._holders else None

    def _grant(self, owners: list[object]) -> None:
        for owner in owners:
            hold = self._holders[owner] = self._waiting.pop(owner)
            self._checks_went_last = hold == "shared"
            if hold == "exclusive":
                self._on_exclusive(owner)
        self._changes.announce()


class DeviceMemory:
    """Admits tasks by what they keep, and their jobs by what they need for a while.

    Whatever is alone is always admitted: an estimate must not refuse a task that would have fitted.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._tasks: list[tuple[int, int]] = []
        self._kept = 0
        self._in_use: list[int] = []
        self._queue: deque[object] = deque()
        self._changes = Changes()

    @property
    def tasks(self) -> int:
        return len(self._tasks)

    def _left(self) -> int:
        return self.capacity - sum(resident for resident, _ in self._tasks) - self._kept

    def fits(self, resident: int, peak: int) -> bool:
        largest_job = max(peak, sum(self._in_use), *(other for _, other in self._tasks))
        return resident + largest_job <= self._left()

    @asynccontextmanager
    async def admit(self, resident: int, peak: int) -> AsyncIterator[None]:
        await self._changes.until(lambda: not self._tasks or self.fits(resident, peak))
        self._tasks.append((resident, peak))
        try:
            yield
        finally:
            self._tasks.remove((resident, peak))
            self._changes.announce()

    @contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        """More for a task that has been admitted, which has seen that it `fits`."""
        self._kept += size
        try:
            yield
        finally:
            self._kept -= size
            self._changes.announce()

    @asynccontextmanager
    async def borrow(self, size: int) -> AsyncIterator[None]:
        """First come, first served, so that a large job is not passed by small ones for ever."""
        self._queue.append(ticket := object())
        try:
            await self._changes.until(
                lambda: self._queue[0] is ticket and (not self._in_use or sum(self._in_use) + size <= self._left())
            )
        finally:
            self._queue.remove(ticket)
            self._changes.announce()
        self._in_use.append(size)
        try:
            yield
        finally:
            self._in_use.remove(size)
            self._changes.announce()
