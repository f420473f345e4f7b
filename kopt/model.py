"""The records that every layer shares. They are frozen, and cross process borders as JSON."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

Mode = Literal["train", "eval"]
Precision = Literal["reference", "tf32", "fp16", "bf16"]
TaskKind = Literal["module", "operator"]


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Task:
    """What to optimise, and the terms on which candidates are judged."""

    name: str  # unique within a campaign, and the name of the task's folder
    path: str  # its folder serves imports of neighbouring files
    source: str
    kind: TaskKind = "module"
    entry: str | None = None  # an operator's function
    inputs: str | None = None  # an operator's arguments, as `--inputs` spells them
    mode: Mode | None = None  # None keeps the mode that the constructor leaves
    precision: Precision = "reference"
    allow_torch: bool = False
    timeout_s: float | None = None  # None derives it from the baseline's time


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    name: str  # the processor's model; a campaign resumes only on the same one
    index: int = 0  # among the visible GPUs
    arch: str = ""  # "sm_90", "avx512"
    units: int = 1  # multiprocessors of a GPU, threads of a CPU target
    memory_bytes: int = 0
    cache_bytes: int = 0  # the last level
    backend: str = ""  # "cuda", "kopt-cpu" or "triton-cpu"
    torch_version: str = ""
    triton_version: str = ""


@dataclass(frozen=True)
class ValueSpec:
    """One leaf of a call's arguments or result: a tensor's layout, or a plain value's `repr`."""

    path: str  # "args[0]", "kwargs['mask']", "output[1]"
    dtype: str | None = None  # "float32"; None for what is not a tensor
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    value: str | None = None

    @property
    def is_contiguous(self) -> bool:
        axes = enumerate(zip(self.shape, self.stride, strict=False))
        return all(size <= 1 or step == math.prod(self.shape[axis + 1 :]) for axis, (size, step) in axes)


@dataclass(frozen=True)
class TaskInfo:
    """What running the reference revealed."""

    device: Device
    baselines_ms: dict[str, float]  # eager, compile, graph, compile_graph; or original
    inputs: tuple[ValueSpec, ...] = ()
    outputs: tuple[ValueSpec, ...] = ()
    state: tuple[ValueSpec, ...] = ()  # the `state_dict`, by key
    mode: Mode = "train"
    dropout: Literal["none", "modules", "functional"] = "none"  # how the dropout that was turned off is written
    ops: dict[str, int] = field(default_factory=dict)  # calls by torch function: {"conv2d": 13, "relu": 15}
    tolerance: float = 1e-5  # the relative error that a candidate may have
    reference_error: float = 0.0
    flops: int = 0
    bytes_moved: int = 0  # inputs, weights and outputs, once each
    peak_flops: float = 0.0  # a second, measured on this device with its fastest admissible arithmetic
    peak_bandwidth: float = 0.0  # bytes a second, measured
    warnings: tuple[str, ...] = ()

    @property
    def reference_ms(self) -> float:
        """The time that scores are relative to."""
        return self.baselines_ms["original" if "original" in self.baselines_ms else "eager"]

    @property
    def strongest(self) -> str:
        return min(self.baselines_ms, key=self.baselines_ms.__getitem__)


@dataclass(frozen=True)
class Seed:
    """A starting point that needs no LLM. With no source, `note` says why there is none."""

    origin: str  # "compiler", "compiler+graph", "recipe:recurrent"
    source: str | None
    note: str = ""
    example: str = ""  # a recipe's kernels and launcher, as a worked example for prompts
    rank: int = 0  # among seeds that are waiting, the lowest goes first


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
class Measurement:
    """An accepted candidate's figures.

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
class Request:
    system: str
    prompt: str
    model: str | None = None  # PROVIDER/NAME; None takes the first configured one
    short_prompt: str | None = None  # sent instead if `prompt` overflows the context
    max_tokens: int | None = None  # None takes the configured limit


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0  # reasoning included
    cost_usd: float | None = None  # None where the price is unknown


@dataclass(frozen=True)
class Reply:
    text: str
    model: str
    finish: Literal["stop", "length", "refusal", "error"] = "stop"
    usage: Usage = Usage()
    reasoning: str = ""
    error: str = ""
    latency_s: float = 0.0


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
