"""The narrow interfaces between the engine's parts. Tests and `kopt bench` put their own behind them."""

from __future__ import annotations

import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from kopt.config.settings import Settings
from kopt.errors import Stopped
from kopt.records import (
    Briefing,
    Candidate,
    Device,
    Failure,
    Measurement,
    Profile,
    Region,
    Reply,
    Request,
    Seed,
    Task,
    TaskInfo,
    Trial,
    Usage,
)
from kopt.records.sweep import Reading

# With fewer compile cores than this for each, a GPU's tasks crowd each other.
CORES_A_TASK = 3


class Evaluator(Protocol):
    """One task's place on the workers. A candidate's failure is returned; `WorkerFault` is raised, and is retryable.

    Any call may be cancelled, and the evaluator must then go on serving.
    """

    @property
    def info(self) -> TaskInfo: ...

    @property
    def width(self) -> int:
        """How many candidates it measures at once: 1, unless it stands on several devices."""

    @property
    def has_all_baselines(self) -> bool:
        """Until then `info` lacks those that are being compiled. Trials can be measured, and audits wait."""

    async def all_baselines(self) -> None:
        """Wait until it has them all. Raises as `Workers.open` does."""

    def seeds(self) -> AsyncIterator[Seed]:
        """Compiler seeds and recipes, each as soon as it is ready. Every call gives them all, in the same order."""

    async def compile(self, candidate: Candidate) -> Failure | None:
        """Build its kernels, holding no device."""

    async def compile_settings(self, sources: Sequence[str]) -> list[dict[str, Failure]]:
        """The same for knob variants, behind other work. Gives each one's kernels that do not compile or fit."""

    async def sweep(self, sources: Sequence[str], launchers: tuple[str, ...]) -> list[Reading | Failure]:
        """Time each kernel of these variants of an accepted source, in turns. The first is known to be sound.

        Torch calls are timed too inside the `launchers`, which are names of functions. A source that comes alone
        also gets its kernels' anatomies.
        """

    async def measure(self, candidate: Candidate, best_ms: float | None = None) -> Measurement | Failure:
        """Judge and time it. Timing stops early if it is clearly slower than `best_ms`."""

    async def audit(
        self, source: str, ceded: tuple[Region, ...] = (), is_baseline: bool = False, final: bool = False
    ) -> Measurement | Failure:
        """Judge a file in a fresh process, on unseen inputs, in both modes, in turns with every baseline.

        It needs no kernel in the `ceded` regions, nor anywhere if it `is_baseline`. A `final` audit waits for the
        baselines that are still being compiled; any other goes without them, and is `provisional`.
        """

    async def profile(self, candidate: Candidate) -> Profile: ...


@runtime_checkable
class Describing(Protocol):
    """An evaluator whose workers can look into the task for an LLM. Each call starts a process."""

    async def briefing(self) -> Briefing:
        """Its kernels are those of the strongest baseline so far."""

    async def region_seed(self) -> Seed:
        """The briefing's frame, with recipes and the compiler in every region."""


class Workers(Protocol):
    """Compile and measuring workers. They queue their own jobs, and keep timings apart on each device."""

    @property
    def devices(self) -> tuple[Device, ...]: ...

    @property
    def warnings(self) -> Sequence[str]:
        """What the user should know about the machine, such as why its GPU is not used."""

    @property
    def compile_slots(self) -> int: ...

    @property
    def measure_slots(self) -> int: ...

    def open(self, task: Task, *, seeds: bool = True) -> AbstractAsyncContextManager[Evaluator]:
        """Wait for room, check the task and time its baselines. Raises `InputError` or `UnfitTask`."""

    def busy_seconds(self) -> dict[str, float]:
        """Time in use so far, a slot: `compile`, and `device` for the leases."""


class Proposer(Protocol):
    """The LLM pool, with its keys and its one retry layer."""

    @property
    def llms(self) -> tuple[str, ...]: ...

    def worst_case(self, request: Request) -> Usage:
        """The most that `complete` can spend on it, for budgets to reserve."""

    async def complete(self, request: Request, name: str) -> Reply:
        """A request that fails is a reply whose `finish` is "error". Raises `Stopped` when no usable key is left.

        `name` is the same after a resume, and unique in the campaign.
        """


@runtime_checkable
class Withdrawing(Protocol):
    """A proposer in which requests may wait, for a key or for the end of an outage."""

    def withdraw(self, name: str) -> None:
        """Let the request finish if it is on the wire. Otherwise its `complete` raises `SearchOver`."""


@dataclass(frozen=True)
class Proposal:
    """What an operator bred: a finished `source`, or a `request` whose reply is read against the first parent."""

    origin: str
    parents: tuple[Trial, ...] = ()
    source: str | None = None
    request: Request | None = None
    structure: str | None = None  # of `source`, where the operator knows it; saves parsing it again
    generation: int = 0
    is_compiled: bool = False  # a sweep has built its kernels
    # For new knob settings: it hears which kernels do not compile or fit, and the attempt then ends with no trial.
    withdraw: Callable[[Mapping[str, Failure]], None] | None = None


class Operator(Protocol):
    @property
    def uses_llm(self) -> bool: ...

    def breed(self, shard: Any, rng: random.Random) -> Proposal | None:
        """Choose parents from the live shard, now that their child can move on. None if there is nothing to try."""


class SearchOver(Exception):
    """A budget is spent or the run is stopping, so no new work is admitted."""


class LLMsGone(SearchOver):
    """No more LLM requests are admitted (no usable key, or no tokens or money left), but built-in moves still are."""


class Unanswered(Stopped):
    """A mailbox has gone quiet. That ends the requests of the task that waited, and of no other."""


class Study(Protocol):
    """All that a strategy sees of one task."""

    @property
    def task(self) -> Task: ...

    @property
    def info(self) -> TaskInfo: ...

    @property
    def briefing(self) -> Briefing:
        """Empty without an LLM."""

    @property
    def settings(self) -> Settings: ...

    @property
    def llms(self) -> tuple[str, ...]:
        """Empty when no request may be sent."""

    @property
    def builtin(self) -> bool:
        """Whether seeds and knob moves are on."""

    @property
    def best(self) -> Trial | None: ...

    def window(self, uses_llm: bool) -> int:
        """How many concurrent attempts of this kind keep the pipeline full."""

    @property
    def compile_cores(self) -> float:
        """This task's share of them."""

    async def compile_settings(self, sources: Sequence[str]) -> list[dict[str, Failure]]:
        """As the evaluator's. Raises `SearchOver`."""

    async def sweep(self, sources: Sequence[str], launchers: tuple[str, ...], settings: int) -> list[Reading | Failure]:
        """As the evaluator's. Its new `settings` are counted apart from trials. Raises `SearchOver`."""

    def seeds(self) -> AsyncIterator[Seed]:
        """Stored seeds, then new ones as they are made. Their origins are unique."""

    async def region_seed(self) -> Seed:
        """As `Describing.region_seed`. Raises `SearchOver`."""

    async def attempt(self, key: str, operator: Operator, shard: Any = None) -> Trial | None:
        """Run one trial, or return the stored one, or go on from its last step. None if nothing was bred.

        Raises `SearchOver` instead of admitting it, or when the search ends before the attempt has cost anything.
        Also None, with no trial, if the workers keep failing on it.
        """

    async def attempt_seed(self, key: str, seed: Seed) -> Trial | None:
        """As `attempt`, for a seed that has a source. It does not queue behind knob moves."""

    async def consult(self, key: str, request: Request) -> Reply:
        """Ask for advice, once for each key. Raises `SearchOver`."""

    async def profile(self, trial: Trial) -> Profile: ...

    def seen(self, source: str) -> bool:
        """Whether this exact source is finished or in flight."""

    def top(self, count: int, *, distinct: bool = False) -> list[Trial]:
        """The fastest accepted trials that no audit has ruled out; with `distinct`, one a structure."""

    def next_index(self, prefix: str) -> int:
        """One more than the highest N of any stored key `prefix/N...`, or 1."""

    def unfinished(self, prefix: str) -> list[str]:
        """Keys under `prefix/` that an earlier run began. Attempting them again finishes them with no new breeding."""

    def recall(self, name: str) -> Any:
        """What `remember` stored, or None."""

    def remember(self, name: str, value: Any) -> None:
        """Store a small JSON value that must outlast the run."""

    def record_stage(self, name: str, *, skipped: bool, reason: str = "") -> None:
        """The first record of a name stands, so a resume counts no stage twice."""

    def note(self, text: str) -> None:
        """Tell the user something, once."""


Strategy = Callable[[Study], Awaitable[None]]
