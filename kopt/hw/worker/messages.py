"""What the engine and its workers say to each other: JSON, each message behind its length."""

from __future__ import annotations

import struct
from typing import Literal

from msgspec import Struct

from kopt.hw.checks import Check
from kopt.records import Briefing, Device, Failure, Measurement, Region, Seed, Task, TaskInfo, TensorSpec
from kopt.records.calls import ChosenCalls
from kopt.records.sweep import Reading

HEADER = struct.Struct("!I")
EXIT = struct.Struct("!ii")  # from the fork server: a worker's pid and its wait status
MAX_MESSAGE_BYTES = 64 * 2**20
COMPILE_LIMIT_S = 300.0

OWN_INPUTS = "its own inputs"  # the one risk that cannot be left out

Hold = Literal["none", "shared", "exclusive"]
Role = Literal[
    "fork_server",
    "referee",
    "runner",
    "baseline_runner",
    "compiler",
    "baseline_compiler",
    "sweeper",
    "seeder",
    "profiled",
    "doctor",
]


class Message(Struct, tag=True, frozen=True):
    pass


class Spawn(Message, frozen=True):
    """The first message on a connection to the fork server, which forks a worker to take the connection over."""

    role: Role
    device: Device
    cuda_selector: str
    cores: tuple[int, ...]
    timing_cores: tuple[int, ...]
    scratch: str
    kernel_cache: str
    hidden: tuple[str, ...] = ()  # what candidate code must not see
    task: Task | None = None
    ops: tuple[str, ...] = ()  # the torch functions of the reference, so that a runner can load their libraries
    reserve: int = 0  # bytes of GPU memory that a runner or a sweeper takes at once, and keeps


class Started(Message, frozen=True):
    pid: int


class RunnerAddress(Struct, frozen=True):
    pid: int
    socket: str
    log: str


class CallShape(Struct, frozen=True):
    """The reference's arguments without their values: enough to compile a candidate."""

    frame: bytes
    tensors: tuple[TensorSpec, ...]


# Jobs


class Preload(Message, frozen=True):
    """For a task's fork server: import these, with these variables set. Only installed libraries are imported."""

    names: tuple[str, ...]
    environment: dict[str, str] = {}


class Survey(Message, frozen=True):
    guesses: bool = True  # at the values that the task reads


class Record(Message, frozen=True):
    """Run an operator's tests, unless their calls are saved already, and choose among those."""

    left_out: tuple[str, ...] = ()  # the steps that earlier workers died of


class Prepare(Message, frozen=True):
    left_out: tuple[str, ...] = ()  # the risks that earlier referees of this task died of
    attention: dict[str, str] | None = None  # the baselines' backends, where an earlier referee has chosen them
    is_successor: bool = False  # an earlier referee has described the task, for the guard and for prompts
    reserve: int = 0  # as in `Spawn`


class TimeBaselines(Message, frozen=True):
    which: Literal["reference", "uncompiled", "all"] = "all"
    attention: dict[str, str] | None = None  # as in `Prepare`


class CompileBaselines(Message, frozen=True):
    """Fill Inductor's cache, in a process of its own beside the search, so that an audit builds them quickly."""

    families: tuple[str, ...]
    cudnn_benchmark: bool
    attention: dict[str, str]


class TryShape(Message, frozen=True):
    """Run an operator's original at the `number`th other shape, in a runner: it may well crash there."""

    runner: RunnerAddress
    number: int


class Judge(Message, frozen=True):
    runner: RunnerAddress
    source: str
    timeout_s: float
    anchor: str = ""  # the baseline to time in turns with it
    best_ratio: float | None = None  # the best candidate's time over the anchor's
    thorough: bool = True  # False for a knob variant of a source that passed
    audit: bool = False
    is_baseline: bool = False  # audits: the file is a baseline's, and needs no kernel
    ceded: tuple[Region, ...] = ()  # audits: where the file leaves the call to a baseline
    late_baselines: tuple[str, ...] = ()  # audits: the families that are slow to compile, and count too


class Compile(Message, frozen=True):
    sources: tuple[str, ...]  # several only of one structure
    calls: tuple[CallShape, ...]  # one for each point, the main one first
    width: int = 1  # how many kernels to compile at once
    limit_s: float = COMPILE_LIMIT_S  # for each
    for_sweep: bool = False


class Sweep(Message, frozen=True):
    sources: tuple[str, ...]
    launchers: tuple[str, ...]
    changed_state: tuple[str, ...]  # the module's tensors that a call changes


class MakeSeeds(Message, frozen=True):
    plan: str


class Describe(Message, frozen=True):
    """Find out what prompts say about the task. The rest is how to run the baseline whose kernels are timed."""

    baseline: str
    cudnn_benchmark: bool = False
    attention: str | None = None


class Exercise(Message, frozen=True):
    """Run a candidate for a profiler. This job is a file, read by a process that the profiler starts."""

    spawn: Spawn
    source: str


class Diagnose(Message, frozen=True):
    pass


Job = Record | Survey | Prepare | TimeBaselines | CompileBaselines | TryShape | Judge | Compile | MakeSeeds | Diagnose


# While a job runs


class WantDevice(Message, frozen=True):
    """Change the worker's hold on its device. The engine answers with `Granted`."""

    hold: Hold


class Granted(Message, frozen=True):
    is_contested: bool = False  # other workers were paused for it, and may have left work on the device


class Compiling(Message, frozen=True):
    """A compiler starts or stops. Its time does not count against the candidate's deadline."""

    active: bool


class Phase(Message, frozen=True):
    """What the set-up is doing now, in words for the progress display."""

    name: str


class Risking(Message, frozen=True):
    """The referee starts a step that it may not survive, or with no name has come through it."""

    name: str


class Seeded(Message, frozen=True):
    seed: Seed


# Results


class Footprint(Message, frozen=True):
    """Device memory that a task needs, in bytes."""

    resident: int = 2**28
    preparing: int = 2**30
    judging: int = 2**29
    weights: int = 2**26  # one set


class Surveyed(Message, frozen=True):
    footprint: Footprint
    libraries: Preload  # what loading the task imported, and its fork server had not
    plans: tuple[str, ...]  # of seeds


class Described(Message, frozen=True):
    briefing: Briefing


class KernelFault(Struct, frozen=True):
    kernel: str
    failure: Failure
    is_certain: bool  # whether a real run must fail too


class Compiled(Message, frozen=True):
    faults: tuple[tuple[KernelFault, ...], ...] = ()  # by source
    note: str = ""  # why a dry run ended early
    kernels: int = 0
    new_kernels: int = 0  # those that the cache lacked
    dry_run_s: float = 0.0


class Recorded(Message, frozen=True):
    chosen: ChosenCalls


class Swept(Message, frozen=True):
    outcomes: tuple[Reading | Failure, ...]


class Prepared(Message, frozen=True):
    info: TaskInfo
    calls: tuple[CallShape, ...]
    shapes_to_try: int = 0


class Verdict(Message, frozen=True):
    failure: Failure | None = None
    measurement: Measurement | None = None
    reusable: bool = False  # whether the runner may serve another knob variant
    note: str = ""  # for the log
    warnings: tuple[str, ...] = ()  # about the baselines, some of which are built only for an audit
    spent_s: dict[str, float] = {}  # in each kind of command to the runner, for the log


class Diagnosis(Message, frozen=True):
    checks: tuple[Check, ...]


class Refused(Message, frozen=True):
    """The task is at fault, or its surroundings are."""

    kind: Literal["input", "unfit", "memory", "device", "bug"]
    detail: str
    reason: str = ""


Result = Recorded | Surveyed | Described | Compiled | Swept | Prepared | Verdict | Diagnosis | Refused
Report = Started | WantDevice | Compiling | Phase | Risking | Seeded | Result
