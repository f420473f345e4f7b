"""Who may use a device now, and how much of its memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio

from kopt.engine.waiting import Changes
from kopt.hw.worker.messages import Hold

_PATIENCE_OF_A_MINORITY = 4
_LOOK_EVERY_S = 0.02
_CHECKING_PER_TIMING = 2  # how much longer checks run than they were last paused for


class DeviceLease:
    """One timing at a time has the device to itself; checks share it with each other.

    The two kinds take turns in batches, so that neither starves. Most of a check is the host's work, which can go on
    for seconds between two chances to give way. So once the checks have had their share, of up to
    `latecomers_s`, timings that may preempt them go ahead, while `pause` holds them still. Any other timing waits until
    they have all asked again or left, and more checks may join meanwhile: for `latecomers_s`, or longer while they
    outnumber the timings. Brief checks may join for as long as it has a slow one to wait for.
    `on_exclusive` hears of each timing's owner as it starts, and of None as it ends.
    """

    def __init__(
        self,
        on_exclusive: Callable[[object | None], None] = lambda _: None,
        latecomers_s: float = 0.25,
        pause: Callable[[Any, bool], None] = lambda owner, is_paused: None,
    ) -> None:
        self._latecomers_s = latecomers_s
        self._batch_began = self._checks_began = 0.0  # the latter is when they were last resumed, too
        self._paused_at, self._checks_share_s = 0.0, latecomers_s
        self._on_exclusive, self._pause = on_exclusive, pause
        self._holders: dict[object, Hold] = {}
        self._waiting: dict[object, Hold] = {}
        self._preempting: set[object] = set()
        self._brief: set[object] = set()
        self._paused: list[object] = []
        self._batch: deque[object] = deque()  # timings that go before any waiting check
        self._checks_went_last = False
        self._changes = Changes()
        self._busy_s = 0.0
        self._busy_since: float | None = None

    async def change(self, owner: object, hold: Hold, *, preempts: bool = False, is_brief: bool = False) -> bool:
        """Whether checks were paused for it. What they had queued on the device may still be running."""
        self.release(owner, hand_on=False)
        if hold != "none":
            self._waiting[owner] = hold
        if is_brief and hold == "shared":
            self._brief.add(owner)
        if preempts and hold == "exclusive":
            self._preempting.add(owner)
        self._hand_on()
        try:
            while owner in self._waiting:
                with anyio.move_on_after(_LOOK_EVERY_S if owner in self._preempting else math.inf) as look:
                    await self._changes.next()
                if look.cancelled_caught:
                    self._hand_on()
        except BaseException:
            self.release(owner)
            raise
        return hold == "exclusive" and bool(self._paused)

    def release(self, owner: object, *, hand_on: bool = True) -> None:
        self._waiting.pop(owner, None)
        self._preempting.discard(owner)
        self._brief.discard(owner)
        if owner in self._batch:
            self._batch.remove(owner)
        if owner in self._paused:  # it had spoken just before
            self._paused.remove(owner)
            self._pause(owner, False)
        if self._holders.pop(owner, None) == "exclusive":
            self._on_exclusive(None)
        if hand_on:
            self._hand_on()

    def busy_seconds(self) -> float:
        return self._busy_s + (0.0 if self._busy_since is None else anyio.current_time() - self._busy_since)

    def _hand_on(self) -> None:
        if "exclusive" not in self._holders.values():
            if self._paused and not self._batch:
                self._resume_checks()
            self._grant(self._next_in_turn())
        self._busy_s = self.busy_seconds()
        self._busy_since = anyio.current_time() if self._holders else None

    def _next_in_turn(self) -> list[object]:
        checks = [owner for owner, hold in self._waiting.items() if hold == "shared"]
        timings = [owner for owner, hold in self._waiting.items() if hold == "exclusive"]
        checked_s = anyio.current_time() - self._checks_began
        if not self._batch and not self._holders and (self._checks_went_last or not checks):
            self._batch.extend(timings)
        elif not self._batch and self._holders and checked_s >= self._checks_share_s:
            self._batch.extend(owner for owner in timings if owner in self._preempting)
            self._paused, self._paused_at = list(self._holders) if self._batch else [], anyio.current_time()
            for owner in self._paused:
                self._pause(owner, True)
        if self._batch:
            return [self._batch.popleft()]
        if not self._holders:
            self._checks_began = self._batch_began = anyio.current_time()
            return checks
        if self._preempting.issuperset(timings):
            return checks
        patience = _PATIENCE_OF_A_MINORITY if len(timings) < len(self._holders) else 1
        if anyio.current_time() - self._batch_began < patience * self._latecomers_s:
            return checks
        return [] if self._brief.issuperset(self._holders) else [owner for owner in checks if owner in self._brief]

    def _resume_checks(self) -> None:
        for owner in self._paused:
            self._pause(owner, False)
        earned_s = _CHECKING_PER_TIMING * (anyio.current_time() - self._paused_at)
        self._checks_share_s = min(earned_s, self._latecomers_s)
        self._paused, self._checks_began, self._checks_went_last = [], anyio.current_time(), True

    def _grant(self, owners: list[object]) -> None:
        for owner in owners:
            hold = self._holders[owner] = self._waiting.pop(owner)
            self._checks_went_last = hold == "shared"
            if hold == "exclusive":
                self._on_exclusive(owner)
        if owners:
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
