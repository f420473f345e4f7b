"""What to optimise, and what running it revealed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from kopt.records.calls import SeenLaunch
from kopt.records.conditions import Conditions
from kopt.records.device import Device
from kopt.records.signature import TensorSpec
from kopt.records.workload import Workload

Mode = Literal["train", "eval"]
Precision = Literal["reference", "tf32", "fp16", "bf16"]
TaskKind = Literal["module", "operator"]

# The worst of many elements lies far out in the tail of the errors whose norm the tolerance bounds.
WORST_ELEMENT_FACTOR = 20


@dataclass(frozen=True)
class Task:
    """What to optimise, and how candidates are judged."""

    name: str  # unique within a campaign, and the name of the task's folder
    path: str  # its folder serves imports of neighbouring files
    source: str  # with absolute imports, and an operator's without its tests
    kind: TaskKind = "module"
    entry: str | None = (
        None  # an operator's function, or the one that `Model` calls; None while only the file's calls can tell
    )
    inputs: str | tuple[str, ...] | None = None  # the text of `--inputs`, or of each where there are several
    mode: Mode | None = None  # None keeps the mode that the constructor leaves
    precision: Precision = "reference"
    allow_torch: bool = False
    timeout_s: float | None = None  # None derives it from the baseline's time
    backward: bool = False  # whether a call is the forward pass and the gradients of all inputs and weights
    max_memory: str | None = None  # as `cap_in_bytes` reads it
    share: float | None = None  # for one of a model's graphs: its part of the time limit
    against_compile: bool = True  # whether torch.compile is among its baselines
    script: str = ""  # the file as it was read, where `source` differs from that
    # For an operator whose arguments come from its tests: the folder that keeps those calls, or "" while it has none.
    calls: str | None = None

    @property
    def text(self) -> str:
        """The user's file."""
        return self.script or self.source


@dataclass(frozen=True)
class TaskInfo:
    """What running the reference revealed. Baselines' times are geometric means; all else is of the main point."""

    device: Device
    baselines_ms: dict[str, float]  # eager, compile or compile_dynamic, and their graphs; or original
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    state: tuple[TensorSpec, ...] = ()  # the `state_dict`, by key
    mode: Mode = "train"
    dropout: Literal["none", "modules", "functional"] = "none"  # how the dropout that was turned off is written
    ops: dict[str, int] = field(default_factory=dict)  # calls by torch function: {"conv2d": 13, "relu": 15}
    tolerance: float = 1e-5  # the relative error that a candidate may have
    reference_error: float = 0.0
    flops: int = 0  # of matmuls, convolutions and attention; 0 where they could not all be counted
    bytes_moved: int = 0  # inputs, weights and outputs, once each
    peak_flops: float = 0.0  # a second, measured on this device with its fastest admissible arithmetic
    peak_bandwidth: float = 0.0  # bytes a second, measured
    warnings: tuple[str, ...] = ()
    workload: Workload = field(default_factory=Workload)  # without inputs in a campaign stored before there were any
    entry: str = ""  # an operator's, as its file's calls showed it: a function, or `Class.method`
    launches: tuple[SeenLaunch, ...] = ()  # of an operator's original
    op_times: tuple[tuple[str, int, float], ...] = ()  # the costliest torch functions in eager: name, calls, ms
    cudnn_benchmark: bool = False  # whether the baselines run with it on
    attention: dict[str, str] = field(default_factory=dict)  # by baseline: the `SDPBackend` that it tries first
    computation: str = ""  # a digest of the code and its settings, without the weights' values; empty if there is none
    conditions: Conditions = field(default_factory=Conditions)

    @property
    def reference_ms(self) -> float:
        """The time that scores are relative to."""
        return self.baselines_ms["original" if "original" in self.baselines_ms else "eager"]

    @property
    def strongest(self) -> str:
        return min(self.baselines_ms, key=self.baselines_ms.__getitem__)
