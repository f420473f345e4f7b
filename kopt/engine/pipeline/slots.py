"""A stage's slots, such as compile cores or requests in flight, shared equally by time between the tasks."""

from __future__ import annotations

from collections import deque

import anyio

from kopt.engine.state.gauges import Gauge, now
from kopt.engine.state.job import Job
from kopt.store import StageLoad

# When both kinds wait, a knob move goes after this many replies and seeds.
TURNS_BEFORE_A_KNOB_MOVE = 3


class Slots:
    def __init__(self, count: int, *, is_shared: bool = True) -> None:
        """Unless it `is_shared`, every task has `count` slots."""
        self.count = count
        self.active = Gauge()
        self.queued = Gauge()
        self.jobs = 0
        self._is_shared = is_shared
        self._taken = 0
        self._waiting: dict[Share, None] = {}
        self._served_s = 0.0

    def share(self, width: int | None = None) -> Share:
        """One task's claim to at most `width` of them."""
        return Share(self, min(self.count, width or self.count))

    def load(self, seconds: float) -> StageLoad:
        return StageLoad(
            slots=self.count,
            load=min(1.0, self.active.mean_over(seconds) / self.count),
            mean_queue=self.queued.mean_over(seconds),
            max_queue=self.queued.peak,
            jobs=self.jobs,
            active=self.active.value,
            queued=self.queued.value,
        )

    def try_take(self, share: Share) -> bool:
        if share not in self._waiting:
            # A task that has been away earns no credit for it.
            share.served_s = max(share.served_s, self._served_s)
        if not self._has_room_for(share):
            return False
        self._take(share)
        return True

    def enqueue(self, share: Share) -> None:
        self._waiting.setdefault(share)

    def give_back(self, share: Share) -> None:
        self._taken -= 1
        share.taken -= 1
        while shares := [each for each in self._waiting if self._has_room_for(each)]:
            neediest = min(shares, key=lambda each: (each.taken, each.served_s))
            del self._waiting[neediest]  # going to the back breaks ties in turn
            if turn := neediest.next_turn():
                self._take(neediest)
                turn.set()
            if neediest.is_waiting:
                self.enqueue(neediest)

    def _has_room_for(self, share: Share) -> bool:
        return share.taken < share.width and (self._taken < self.count or not self._is_shared)

    def _take(self, share: Share) -> None:
        self._taken += 1
        share.taken += 1
        self._served_s = max(self._served_s, share.served_s)


class Share:
    def __init__(self, slots: Slots, width: int) -> None:
        self.slots = slots
        self.width = width
        self.taken = 0
        self.served_s = 0.0
        self._new_code: deque[anyio.Event] = deque()
        self._knob_moves: deque[anyio.Event] = deque()
        self._passed_over = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._new_code or self._knob_moves)

    async def acquire(self, job: Job) -> float:
        """Wait for a slot. Returns the time at which it was taken."""
        if not self.slots.try_take(self):
            await self._wait_in(self._knob_moves if job.is_knob_move else self._new_code)
        self.slots.jobs += 1
        job.count_in(self.slots.active)
        return now()

    def release(self, job: Job, taken_at: float) -> None:
        job.count_in(None)
        self.served_s += now() - taken_at
        self.slots.give_back(self)

    def next_turn(self) -> anyio.Event | None:
        is_knob_moves_turn = self._knob_moves and self._passed_over >= TURNS_BEFORE_A_KNOB_MOVE
        if self._new_code and not is_knob_moves_turn:
            self._passed_over += bool(self._knob_moves)
            return self._new_code.popleft()
        self._passed_over = 0
        return self._knob_moves.popleft() if self._knob_moves else None

    async def _wait_in(self, queue: deque[anyio.Event]) -> None:
        queue.append(turn := anyio.Event())
        self.slots.enqueue(self)
        try:
            await turn.wait()
        except BaseException:
            if turn.is_set():
                self.slots.give_back(self)
            else:
                queue.remove(turn)
            raise
