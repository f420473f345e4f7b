"""The jobs that wait for a stage, and whose turn it is."""

from __future__ import annotations

import anyio

from kopt.engine.state.gauges import Gauge
from kopt.engine.state.job import Job

# When both kinds wait, a knob move goes after this many replies and seeds.
TURNS_BEFORE_A_FILLER = 3


class _Stream:
    def __init__(self, bound: int) -> None:
        self._sender, self._receiver = anyio.create_memory_object_stream[Job](bound)
        self.length = 0

    def put(self, job: Job) -> None:
        self._sender.send_nowait(job)
        self.length += 1

    def take(self) -> Job:
        self.length -= 1
        return self._receiver.receive_nowait()

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()


class Lane:
    """One task's way into a stage.

    Its streams are as deep as the task's windows. So a stage never blocks on the next one, a slow task holds up
    no other, and the backpressure lands on admission, before any parent is chosen.
    """

    def __init__(self, bound: int, width: int) -> None:
        self.width = width  # the most jobs of this task that the stage works on at once
        self.active = 0
        self.served_s = 0.0
        self._urgent = _Stream(bound)
        self._fillers = _Stream(bound)
        self._fillers_passed_over = 0

    def __len__(self) -> int:
        return self._urgent.length + self._fillers.length

    def put(self, job: Job) -> None:
        (self._fillers if job.is_knob_move else self._urgent).put(job)

    def take(self) -> Job:
        is_fillers_turn = self._fillers.length and self._fillers_passed_over >= TURNS_BEFORE_A_FILLER
        if self._urgent.length and not is_fillers_turn:
            self._fillers_passed_over += bool(self._fillers.length)
            return self._urgent.take()
        self._fillers_passed_over = 0
        return self._fillers.take()

    def close(self) -> None:
        self._urgent.close()
        self._fillers.close()


class Inbox:
    """Shares a stage's time equally between the tasks that want it."""

    def __init__(self) -> None:
        self.queued = Gauge()
        self._waiting: dict[Lane, None] = {}
        self._served_s = 0.0

    def put(self, lane: Lane, job: Job) -> None:
        if lane not in self._waiting:
            # A task that has been away earns no credit for it.
            lane.served_s = max(lane.served_s, self._served_s)
            self._waiting[lane] = None
        lane.put(job)
        self.queued.add(1)

    def take(self) -> tuple[Lane, Job] | None:
        while lanes := [lane for lane in self._waiting if lane.active < lane.width]:
            lane = min(lanes, key=lambda lane: (lane.active, lane.served_s))
            job = lane.take()
            self.queued.add(-1)
            # Going to the back breaks ties in turn.
            del self._waiting[lane]
            if len(lane):
                self._waiting[lane] = None
            if not job.ended.is_set():
                self._served_s = max(self._served_s, lane.served_s)
                return lane, job
        return None

    def remove(self, lane: Lane) -> None:
        self._waiting.pop(lane, None)
        self.queued.add(-len(lane))
        lane.close()
