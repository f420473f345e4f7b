"""The slots of every stage, for a whole run, and how busy they have been."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kopt.engine.pipeline.slots import Slots
from kopt.engine.state.gauges import now
from kopt.engine.state.shared import Shared, is_mailbox
from kopt.store import Loads

_STAGES = ("breed", "propose", "screen", "compile", "measure", "select")


class StageSlots:
    def __init__(self, shared: Shared) -> None:
        self.breed = Slots(1)
        # A prompt may lie in a mailbox for a day, and must not keep another task from asking.
        self.propose = Slots(shared.settings.concurrency, is_shared=not any(map(is_mailbox, shared.llms)))
        self.screen = Slots(1)
        self.compile = Slots(shared.workers.compile_slots)
        self.measure = Slots(shared.workers.measure_slots)
        self.select = Slots(1)
        self._shared = shared
        self._searches = 0
        self._totals = {"seconds": 0.0}
        self._readings: dict[str, float] = {}

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Loads cover only the time in which some task was searching."""
        self._count_searches(+1)
        try:
            yield
        finally:
            self._count_searches(-1)

    @property
    def cores_a_search(self) -> float:
        return self.compile.count / max(1, self._searches)

    def loads(self) -> Loads:
        self._count_searches(0)
        seconds = self._totals["seconds"]
        requests = self._shared.requests
        pools = {name: total / seconds for name, total in self._totals.items() if name != "seconds" and seconds}
        if self._shared.proposer:
            pools = {"llm": requests.mean_over(seconds) / self._shared.settings.concurrency, **pools}
        return Loads(
            elapsed_s=seconds,
            trials=self.select.jobs,
            settings_timed=self._shared.settings_timed,
            stages={name: getattr(self, name).load(seconds) for name in _STAGES},
            pools={name: min(1.0, share) for name, share in pools.items()},
            requests_in_flight=requests.value,
            mean_requests_in_flight=requests.mean_over(seconds),
            max_requests_in_flight=requests.peak,
        )

    def _count_searches(self, change: int) -> None:
        readings = {"seconds": now(), **self._shared.workers.busy_seconds()}
        if self._searches:
            for name, value in readings.items():
                self._totals[name] = self._totals.get(name, 0.0) + value - self._readings.get(name, 0.0)
        self._readings = readings
        self._searches += change
