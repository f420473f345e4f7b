"""What `kopt bench` is asked to measure, and what it finds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from kopt.errors import InputError
from kopt.store import StageLoad

Loop = Literal["pipeline", "barrier", "serial"]
COMPILE_SLOTS = 4  # of a simulated machine


@dataclass(frozen=True)
class Scenario:
    concurrency: tuple[int, ...] = (16,)
    latency_s: float = 2.0
    sigma: float = 0.6
    device_s: float = 0.15
    compile_s: float = 0.0
    devices: int = 1
    faults: float = 0.0
    keys: int = 2
    revoked: int = 0
    duration_s: float = 60.0
    real: bool = False
    device: tuple[str, ...] = ("auto",)
    loops: bool = True
    strategy: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        numbers = (self.latency_s, self.sigma, self.device_s, self.compile_s, self.faults, self.duration_s)
        if not all(map(math.isfinite, numbers)):
            raise InputError("The times and shares of `kopt bench` must be finite numbers.")
        if self.revoked >= self.keys:
            raise InputError(f"--revoked {self.revoked} leaves none of the {self.keys} keys. Raise --keys.")

    @property
    def mean_latency_s(self) -> float:
        return self.latency_s * math.exp(self.sigma**2 / 2)

    @property
    def warm_up_s(self) -> float:
        """From the first timing to the start of the measurement: long enough for the queues to fill."""
        return min(self.duration_s / 2, 5 * (self.mean_latency_s + self.compile_s + self.device_s))

    def limits(self, concurrency: int) -> dict[str, float]:
        """The candidates a second that each simulated pool could pass, were it never idle and nothing faulty."""
        pools = {
            "llm": (concurrency, self.mean_latency_s),
            "compile": (COMPILE_SLOTS, self.compile_s),
            "device": (self.devices, self.device_s),
        }
        return {name: slots / seconds for name, (slots, seconds) in pools.items() if seconds}


@dataclass(frozen=True)
class Row:
    loop: Loop
    concurrency: int
    candidates: int  # judged and timed, within the measurement
    seconds: float
    candidates_per_s: float
    ideal_per_s: float | None  # None where nothing takes any time
    share_of_ideal: float | None
    mean_requests_in_flight: float  # as the server saw them
    max_requests_in_flight: int
    pools: dict[str, float]  # llm, compile, device: the share of the time in use
    bottleneck: str
    overlapping_timings: int | None  # None with real workers, whose leases are taken in other processes
    stages: dict[str, StageLoad] = field(default_factory=dict)  # the pipeline's, over its whole run
