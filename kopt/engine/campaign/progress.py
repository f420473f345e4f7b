"""What a run tells its caller: snapshots while it runs, and its result."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from kopt.engine.phases import QUEUED
from kopt.store import Loads, Spend, TaskRecord, TaskStatus, TrialCounts, Winner

INTERRUPTED = 130


@dataclass(frozen=True)
class TaskProgress:
    name: str
    status: TaskStatus
    trials: TrialCounts = field(default_factory=TrialCounts)
    spend: Spend = field(default_factory=Spend)
    baselines_ms: dict[str, float] | None = None  # None until they are all timed
    best_latency_ms: float | None = None  # the search's best, before any audit
    best_origin: str | None = None
    winner: Winner | None = None
    elapsed_s: float = 0.0  # search time, over all runs
    time_left_s: float | None = None  # None with no limit, and outside the search
    in_flight: int = 0
    phase: str = ""  # of the set-up, and then of the baselines that are built beside the search
    phase_s: float = 0.0  # how long that has lasted
    error: str = ""

    @property
    def is_queued(self) -> bool:
        return self.phase == QUEUED


@dataclass(frozen=True)
class Progress:
    elapsed_s: float  # of this run
    tasks: tuple[TaskProgress, ...]
    spend: Spend  # of the campaign
    loads: Loads
    stopping: bool = False
    notices: tuple[str, ...] = ()  # lines for the user that are new since the last snapshot


@dataclass(frozen=True)
class CampaignResult:
    out: Path
    exit_code: int
    tasks: tuple[TaskRecord, ...]  # those given to this run, in that order
    spend: Spend  # of the campaign
    loads: Loads
    elapsed_s: float  # of this run
    message: str = ""  # why it ended early, if it did
