"""What the store says about a campaign, beyond the records of `kopt.records`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from kopt.records import Failure, Measurement, Task, TaskInfo, Usage
from kopt.records.trial import Standing
from kopt.records.workload import Range

TaskStatus = Literal[
    "waiting",  # for room on the workers, or for its baselines
    "searching",
    "auditing",
    "done",
    "interrupted",  # by a signal, or by a kill
    "stopped",  # by its surroundings
    "failed",  # it does not load
    "unfit",
]


@dataclass(frozen=True)
class TrialCounts:
    accepted: int = 0
    rejected: int = 0
    duplicate: int = 0

    @property
    def total(self) -> int:
        return self.accepted + self.rejected + self.duplicate


@dataclass(frozen=True)
class Spend:
    calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0  # None once any tokens were bought at an unknown price

    @classmethod
    def of(cls, usage: Usage) -> Spend:
        # A request that failed before it used a token is free at any price.
        is_free = usage.cost_usd is None and not usage.input_tokens and not usage.output_tokens
        cost = 0.0 if is_free else usage.cost_usd
        return cls(1, usage.input_tokens, usage.cached_tokens, usage.output_tokens, cost)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Spend) -> Spend:
        return Spend(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
        )


@dataclass(frozen=True)
class Part:
    """What serves within `bounds`: a trial, or else a baseline."""

    bounds: tuple[Range, ...] = ()
    trial: int | None = None
    baseline: str | None = None


@dataclass(frozen=True)
class Winner:
    """What best_operator.py holds. Its times were taken in turns with each other."""

    trial: int | None  # None where no kernel beat the strongest baseline; with several parts, the last one's
    origin: str  # "baseline" then
    latency_ms: float  # with no audit, the baseline's own time stands in for the file's
    baselines_ms: dict[str, float]
    audit: Measurement | None = None  # of the file. One that holds a baseline is audited when the search ends
    parts: tuple[Part, ...] = ()  # in the order of a bundle's variants; empty for one trial, or the strongest baseline

    @property
    def strongest(self) -> str:
        return min(self.baselines_ms, key=self.baselines_ms.__getitem__)

    @property
    def plan(self) -> tuple[Part, ...]:
        return self.parts or (Part(trial=self.trial) if self.trial else Part(baseline=self.strongest),)

    @property
    def baseline(self) -> str:
        """The one that the file holds, where it holds no kernel."""
        return self.plan[-1].baseline or self.strongest

    @property
    def speedup(self) -> dict[str, float]:
        """Over `eager` (`original` for an operator), and over the `strongest` baseline."""
        return (self.audit or Measurement(self.latency_ms, baselines_ms=self.baselines_ms)).speedup

    def main_ms(self, info: TaskInfo) -> float:
        """Its time at the point that `info` describes."""
        return self.audit.points[info.workload.main].latency_ms if self.audit and self.audit.points else self.latency_ms

    @property
    def standing(self) -> Standing:
        return self.audit.standing if self.audit else "unmeasured"

    @property
    def is_gain(self) -> bool:
        """Whether a kernel was shown to be faster than the strongest baseline."""
        return self.trial is not None and self.standing == "faster"


@dataclass(frozen=True)
class TaskRecord:
    name: str
    path: str
    status: TaskStatus
    task: Task | None = None  # None where its file could not be read
    info: TaskInfo | None = None  # trials are timed against these baselines, in every run
    winner: Winner | None = None  # None until the baselines are ready
    trials: TrialCounts = TrialCounts()
    spend: Spend = Spend()
    best_latency_ms: float | None = None  # the search's fastest trial, before any audit
    elapsed_s: float = 0.0  # search time, over all runs
    ended_by: str = ""  # "time", "trials", "strategy", "budget", "interrupt" or "error"
    error: str = ""
    exit_code: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Audit:
    trial: int
    outcome: Measurement | Failure
    elapsed_s: float


@dataclass(frozen=True)
class Generation:
    generation: int
    best_latency_ms: float | None  # the best so far; None until a trial is accepted
    elapsed_s: float
    trials: int


@dataclass(frozen=True)
class Payoff:
    """What one operator, or one LLM, achieved."""

    name: str
    trials: TrialCounts
    improvements: int  # trials that were the task's fastest when they ended
    best_score: float


@dataclass(frozen=True)
class StageRecord:
    """A step of a staged strategy."""

    name: str
    skipped: bool
    reason: str


@dataclass(frozen=True)
class StageLoad:
    """A stage of the pipeline, averaged over a run so far."""

    slots: int
    load: float  # the share of its slots in use, from 0 to 1
    mean_queue: float
    max_queue: int
    jobs: int
    active: int = 0  # at this moment
    queued: int = 0


@dataclass(frozen=True)
class Loads:
    """How busy a run has been, from when its first task's baselines were ready until its last search ended."""

    elapsed_s: float = 0.0
    trials: int = 0
    stages: dict[str, StageLoad] = field(default_factory=dict)  # in the pipeline's order
    pools: dict[str, float] = field(default_factory=dict)  # llm, compile, device: the share of the time in use
    requests_in_flight: int = 0  # at this moment
    mean_requests_in_flight: float = 0.0
    max_requests_in_flight: int = 0
    settings_timed: int = 0  # of single kernels, by sweeps; they are no trials

    @property
    def trials_per_s(self) -> float:
        return self.trials / self.elapsed_s if self.elapsed_s else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The busiest pool."""
        return max(self.pools, key=self.pools.__getitem__) if any(self.pools.values()) else None


@dataclass(frozen=True)
class Run:
    """One `kopt run` on the campaign."""

    number: int
    started_at: float  # seconds since the epoch
    updated_at: float
    settings: dict[str, Any]
    loads: Loads = Loads()
    exit_code: int | None = None  # None while it runs, and after a kill
    message: str = ""
