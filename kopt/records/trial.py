"""A candidate, and what became of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from kopt.records.task import Mode
from kopt.records.workload import Region, Sizes, geometric_mean

Standing = Literal["faster", "tie", "slower", "unmeasured"]

# A seed that takes so many times as long as the leader makes its other forms unlikely to win.
TRAILING = 1.25
# From this rank on a seed is a long shot, such as the unreplayed form of one with many launches.
LONG_SHOT = 7


@dataclass(frozen=True)
class Seed:
    """A starting point that needs no LLM. With no source, `note` says why there is none."""

    origin: str  # "compiler", "compiler+graph", "recipe:recurrent"
    source: str | None
    note: str = ""
    example: str = ""  # a recipe's kernels and launcher, as a worked example for prompts
    rank: int = 0  # among seeds that are waiting, the lowest goes first
    is_mostly_compiled: bool = False  # its recipes leave the heavy calls alone, so it fares as the compiler's seed does

    @property
    def family(self) -> str:
        """What it shares with the seeds that differ from it only in layout, schedule or replay."""
        return "compiler" if self.is_mostly_compiled else self.origin.partition("+")[0]


@dataclass(frozen=True)
class Candidate:
    source: str  # a whole file, with its knob values in place
    structure: str  # a digest shared by sources that differ only in knob values


class Reason(StrEnum):
    """Why a trial failed. The values are stable."""

    # Before any worker
    LLM_ERROR = "llm_error"
    REFUSED = "refused"
    TRUNCATED = "truncated"
    NO_CODE = "no_code"
    UNCHANGED = "unchanged"
    TOO_LARGE = "too_large"
    SYNTAX_ERROR = "syntax_error"
    # It does not run
    INTERFACE = "interface"
    IMPORT_ERROR = "import_error"
    COMPILE_ERROR = "compile_error"
    UNSUPPORTED = "unsupported"
    RUNTIME_ERROR = "runtime_error"
    OUT_OF_MEMORY = "out_of_memory"
    OVER_MEMORY = "over_memory"
    CRASH = "crash"
    TIMEOUT = "timeout"
    # It is wrong
    WRONG_STRUCTURE = "wrong_structure"
    WRONG_SHAPE = "wrong_shape"
    WRONG_DTYPE = "wrong_dtype"
    WRONG_VALUES = "wrong_values"
    NON_FINITE = "non_finite"
    WRONG_STATE = "wrong_state"
    STALE_WEIGHTS = "stale_weights"
    INPUT_CHANGED = "input_changed"
    OUT_OF_BOUNDS = "out_of_bounds"
    RACE = "race"
    # It does not do the work
    NO_KERNEL = "no_kernel"
    REPLAYED_RESULT = "replayed_result"
    REUSED_OUTPUT = "reused_output"
    LAZY_OUTPUT = "lazy_output"
    ASYNC_WORK = "async_work"
    TAMPERING = "tampering"
    IMPOSSIBLE_TIME = "impossible_time"


@dataclass(frozen=True)
class Failure:
    reason: Reason
    detail: str


@dataclass(frozen=True)
class KernelUse:
    """One Triton kernel of a candidate, as its own process saw it. It guides the search and decides no verdict."""

    name: str
    launches: int = 1  # in one call
    time_ms: float = 0.0  # over those launches
    programs: int = 0  # the largest grid
    registers: int = 0
    spills: int = 0
    shared_bytes: int = 0
    num_warps: int = 0


@dataclass(frozen=True)
class PointTiming:
    """A candidate and its baselines at one point of the workload."""

    sizes: Sizes
    shapes: tuple[tuple[int, ...], ...]  # of the tensors among the arguments
    latency_ms: float
    baselines_ms: dict[str, float]
    weight: float = 1.0
    interval: tuple[float, float] | None = None  # 95%, of the speed-up over the strongest baseline

    @property
    def speedup(self) -> dict[str, float]:
        return _speedup(self.latency_ms, self.baselines_ms)


def _speedup(latency_ms: float, baselines_ms: dict[str, float]) -> dict[str, float]:
    rivals = {name: baselines_ms[name] for name in ("eager", "original") if name in baselines_ms}
    return {name: ms / latency_ms for name, ms in (rivals | {"strongest": min(baselines_ms.values())}).items()}


@dataclass(frozen=True)
class Measurement:
    """An accepted candidate's figures. Times are weighted geometric means over the points.

    In a search, `latency_ms` is the candidate's ratio to a baseline that ran in turns with it, times that
    baseline's entry in `TaskInfo`, so that trials compare across hours and devices. An audit gives raw times, and
    holds every baseline.
    """

    latency_ms: float
    spread: float = 0.0  # the interquartile range over the median
    error: float = 0.0  # the worst relative L2 error of any checked call
    samples: int = 0
    baselines_ms: dict[str, float] = field(default_factory=dict)  # as timed in turns with it
    kernels: tuple[KernelUse, ...] = ()
    cut_short: bool = False  # a clear loser, timed only briefly
    torch_only: bool = False  # admitted by `--allow-torch`
    modes: tuple[Mode, ...] = ()  # audits: the modes in which it is right
    other_shapes: int = 0  # audits of operators: further shapes on which it is right
    points: tuple[PointTiming, ...] = ()  # empty in what was stored before there were any
    interval: tuple[float, float] | None = None  # audits: 95%, of the speed-up over the strongest baseline
    disturbed: bool = False  # audits: other work kept the times from settling, so they prove nothing
    provisional: bool = False  # some baselines were still being compiled. Such a trial's latency is a raw time
    losing: tuple[Region, ...] = ()  # audits: where in the ranges a baseline is faster
    ceded: tuple[Region, ...] = ()  # audits: where the audited file already leaves the call to a baseline
    tf32_ms: float | None = None  # audits in float32 on a GPU: eager with TF32 on. It is less exact, so no baseline
    # With a backward pass or a cap: the most that a call at the main point allocates, beyond its weights and inputs.
    peak_bytes: int | None = None
    baselines_bytes: dict[str, int] = field(default_factory=dict)
    serves_dropout: bool = False  # audits with a backward pass: with dropout on, it follows the reference's masks

    @property
    def speedup(self) -> dict[str, float]:
        """Over `eager` or `original`, and over the `strongest` baseline, which may be another at each point."""
        if not self.points:
            return _speedup(self.latency_ms, self.baselines_ms)
        each, weights = [point.speedup for point in self.points], [point.weight for point in self.points]
        return {name: geometric_mean([speedup[name] for speedup in each], weights) for name in each[0]}

    @property
    def standing(self) -> Standing:
        """Against the strongest baseline. An interval that includes 1 is a tie."""
        if self.disturbed:
            return "unmeasured"
        low, high = self.interval or (self.speedup["strongest"],) * 2
        return "faster" if low > 1 else "slower" if high < 1 else "tie"


@dataclass(frozen=True)
class Profile:
    """Counters for a candidate. `kernels` has a row a kernel: `name`, `time_ms`, and metrics by the tool's names.

    GPU rows also hold `launch__grid_size`. A metric that could not be read is absent.
    """

    tool: Literal["ncu", "perf", "estimate"]
    kernels: tuple[dict[str, float | str], ...] = ()
    totals: dict[str, float] = field(default_factory=dict)  # ipc, cache_miss_pct, bandwidth_pct, flops_pct
    hot_spots: tuple[tuple[str, float], ...] = ()  # a symbol and its share of the samples
    flame_graph: str = ""  # SVG
    note: str = ""  # what was missing, and why

    def noting(self, cause: str) -> Profile:
        return replace(self, note=f"{cause} {self.note}".strip())


@dataclass(frozen=True)
class Trial:
    """One finished proposal."""

    number: int  # from 1 within its task
    key: str  # such as "rescue/1/repair/0"; a known key is never run twice
    status: Literal["accepted", "rejected", "duplicate"]
    origin: str  # the seed or the operator that made it
    parents: tuple[int, ...] = ()  # by number; the first is the one that was edited
    generation: int = 0
    model: str | None = None
    candidate: Candidate | None = None
    measurement: Measurement | None = None  # a duplicate carries its original's outcome, where that is known
    failure: Failure | None = None
    score: float = 0.0  # the speed-up over eager, or over the original; 0 without a measurement
    elapsed_s: float = 0.0  # the task's search time when it ended, over all runs
