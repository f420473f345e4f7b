"""What a referee keeps about its task, and how it times baselines and candidates at one point of the workload."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from kopt.hw.worker.channel import Lease
from kopt.judge.candidate import commands
from kopt.judge.reference import timing
from kopt.judge.reference.baselines import ATTENTION_BACKENDS, Baselines, is_graph
from kopt.judge.reference.cases import CaseGenerator, Cases
from kopt.judge.reference.checking import Checker, in_context, least_time_ms
from kopt.judge.reference.extras import Extras
from kopt.judge.reference.operations import AttentionClock
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.reference.samples import CANDIDATE, Timings, is_harmless
from kopt.judge.task import run_queue
from kopt.judge.task.loading import Rejection, is_device_fault
from kopt.judge.task.stopwatch import Round, Sample, Stopwatch
from kopt.judge.task.values import Inputs, size_of, span, spec_of, synchronize
from kopt.records import Mode, Reason

# Faster than any cache: of a whole GPU, and of one CPU core.
_CACHE_BYTES_A_SECOND = {"cuda": 40e12, "cpu": 600e9}
# Long enough for the other side's OpenMP threads to stop spinning.
_CPU_PAUSE_S = 0.002
_CLEARLY_FASTER = 0.98
_ATTENTION_RUNS = 3
_KEEP_WORK_BELOW = 2**26
_CALLS_TO_RECORD = 2  # on the same addresses


@dataclass
class TaskState:
    oracle: Oracle
    generator: CaseGenerator
    cases: Cases
    extras: Extras
    baselines: Baselines
    stopwatch: Stopwatch
    lease: Lease
    threads: int
    cases_are_unseen: bool = True
    known_ms: dict[str, dict[str, float]] = field(default_factory=dict)  # the baselines as first timed, by sizes
    known_bytes: dict[str, int] = field(default_factory=dict)  # their peaks at the main point
    _work: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # by sizes

    @property
    def mode(self) -> Mode:
        return "train" if self.oracle.model.training else "eval"

    @property
    def kind(self) -> str:
        return str(self.oracle.loaded.device.type)

    @contextmanager
    def alone(self) -> Iterator[None]:
        synchronize(self.oracle.loaded.device)
        with self.lease.holding("exclusive"):
            yield

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """For long work that other tasks' timings need not wait for."""
        synchronize(self.oracle.loaded.device)
        with self.lease.holding("none"):
            yield

    def is_timed_apart(self, name: str) -> bool:
        """Sides run in turns, unless there is no room: for a large task's graphs, or for a heavy model twice."""
        return self.oracle.is_heavy or (is_graph(name) and self.generator.large)

    def is_point(self, case: Case) -> bool:
        return any(case is point for point in self.cases.points)

    def _round(self, case: Case, inputs: Inputs) -> Round:
        contiguous = tuple(spec.path for spec in case.structure if spec.dtype and spec.is_contiguous)
        return Round(1, self.generator.stirs(inputs), 0, contiguous)

    def _work_for(self, case: Case, base: Inputs) -> Inputs:
        """A copy for the baselines to run on. At the same addresses as before, their graphs need no new recording."""
        if self.kind != "cuda" or not self.is_point(case) or size_of(base.tensors) > _KEEP_WORK_BELOW:
            return base.copy()
        kept = self._work.get(repr(case.sizes))
        if kept is None or [spec_of("", each) for each in kept] != [spec_of("", each) for each in base.tensors]:
            kept = self._work[repr(case.sizes)] = base.copy().tensors
        for work, own in zip(kept, base.tensors, strict=True):
            span(work).copy_(span(own))
        return base.holding(kept)

    def _sides(self, names: Sequence[str], case: Case, base: Inputs) -> dict[str, timing.Side]:
        work, is_point = self._work_for(case, base) if names else base, self.is_point(case)
        calls = {name: self.baselines.ready_for(name, case, work, is_point=is_point) for name in names}
        ready = {name: call for name, call in calls.items() if call is not None}
        return {name: _BaselineSide(self, name, call, case, base, work) for name, call in ready.items()}

    def time_baselines(self, names: Sequence[str], case: Case, effort: timing.Effort) -> Timings:
        timings = Timings(on_gpu=self.kind == "cuda")
        apart = [[name] for name in names if is_graph(name) and self.generator.large]
        with self.oracle.weights_on_device():
            for group in filter(None, ([name for name in names if [name] not in apart], *apart)):
                base = case.inputs()
                if sides := self._sides(group, case, base):
                    plan = self._round(case, base)
                    with self.alone():
                        timings.turns |= timing.take_turns(sides, plan, effort, on_gpu=timings.on_gpu).turns
                del sides, base
                if self.generator.large or self.oracle.is_heavy:
                    self.baselines.drop_graphs()
                    torch.cuda.empty_cache()
        return timings

    def choose_attention(self) -> None:
        """Eager gets the backend that is fastest for it, and the others the fastest with no launch costs."""
        baselines, case = self.baselines, self.cases.timed
        whole: dict[str | None, float] = {}
        on_device: dict[str | None, float] = {}

        def works(backend: str | None) -> bool:
            baselines.attention = {"eager": backend} if backend else {}
            return self.kind != "cuda" or self._warms_up("eager", case)

        baselines.is_choosing = True
        backends = list(filter(works, (None, *ATTENTION_BACKENDS[self.kind])))
        with self.alone() if self.kind == "cuda" else nullcontext():  # each further hold would wait for all checks
            for backend in backends:
                baselines.attention = {"eager": backend} if backend else {}
                if (timings := self._try_timing("eager", case)).turns:
                    margin = _CLEARLY_FASTER if backend else 1
                    whole[backend] = timings.median("eager") / margin
                    on_device[backend] = self._attention_ms(case) / margin if self.kind == "cuda" else whole[backend]
        baselines.is_choosing = False
        eager, others = (min(times, key=times.__getitem__, default=None) for times in (whole, on_device))
        names = dict.fromkeys(baselines.names(("compile", "max_autotune")), others) | {"eager": eager}
        baselines.attention = {name: backend for name, backend in names.items() if backend}

    def _attention_ms(self, case: Case) -> float:
        """A graph's replay would tell as much, but many models can be captured only once they are compiled."""
        call = self.baselines.get("eager", case)
        assert call is not None
        times = []
        with self.oracle.weights_on_device(), self.alone():
            for _ in range(_ATTENTION_RUNS):
                self.baselines.reset(case)
                args, kwargs = case.inputs().copy().arguments()
                with AttentionClock() as clock:
                    self.baselines.under_options("eager", call)(*args, **kwargs)
                times.append(clock.total_ms())
        return min(times)

    def _warms_up(self, name: str, case: Case) -> bool:
        """A backend's first call loads or builds its kernels, which other tasks need not wait for."""
        with _unless_backend_fails(), self.oracle.weights_on_device():
            if (call := self.baselines.get(name, case)) is not None:
                self.baselines.reset(case)
                args, kwargs = case.inputs().copy().arguments()
                self.baselines.under_options(name, call)(*args, **kwargs)
                return True
        return False

    def _try_timing(self, name: str, case: Case) -> Timings:
        with _unless_backend_fails():
            return self.time_baselines([name], case, timing.SEARCH[self.kind])
        return Timings()

    def time_candidate(
        self,
        checker: Checker,
        case: Case,
        names: Sequence[str],
        effort: timing.Effort,
        best_ratio: float | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> Timings:
        """In turns with those of the baselines that there is room for. Raises `Rejection`.

        `then` runs in the same hold of the device, as another would have to wait for every task's checks.
        """
        base = case.inputs()
        apart = [name for name in names if self.is_timed_apart(name) and (len(names) > 1 or self.oracle.is_heavy)]
        sides = self._sides([name for name in names if name not in apart], case, base)
        if not sides and not self.oracle.is_heavy:
            sides = self._sides([self.baselines.reference], case, base)
        plan = self._round(case, base)
        del base
        if self.generator.large:
            checker.runner.ask(commands.DropHeld(free_memory=True))
        checker.set_up(case)
        candidate = _CandidateSide(self, checker.runner)
        if self.kind == "cuda":  # recording its graphs is the host's work, and nobody else need stand still for that
            candidate.run(replace(plan, calls=_CALLS_TO_RECORD))

        def check_last() -> None:
            try:
                checker.compare(case, candidate.seen)
            except Rejection as rejection:
                raise in_context(rejection, case) from None

        with self.alone(), self.stopwatch.keeping_close(checker.runner.pid):
            timings = timing.take_turns(
                {CANDIDATE: candidate, **sides},
                plan,
                effort,
                check_last=check_last,
                give_up_above=best_ratio if sides else None,
                on_gpu=self.kind == "cuda",
                empty_launch=self.stopwatch.empty_launch_ms if self.kind == "cuda" and effort.patience else None,
                known_ms=self.known_ms.get(repr(case.sizes)),
            )
            then()
        latency_ms = timings.median(CANDIDATE)
        least_ms = least_time_ms(case, _CACHE_BYTES_A_SECOND[self.kind] * (self.threads if self.kind == "cpu" else 1))
        if latency_ms < least_ms:
            raise Rejection(
                Reason.IMPOSSIBLE_TIME,
                f"It takes {latency_ms:.3g} ms, and merely writing the result takes {least_ms:.3g} ms at cache speed.",
            )
        return timings

    def let_threads_settle(self) -> None:
        if self.threads > 1 and self.kind == "cpu":
            time.sleep(_CPU_PAUSE_S)


@contextmanager
def _unless_backend_fails() -> Iterator[None]:
    """An attention backend may claim inputs that it then fails on."""
    try:
        yield
    except RuntimeError as error:
        if is_device_fault(error):
            raise


@dataclass
class _BaselineSide:
    state: TaskState
    name: str
    call: Callable[..., object]
    case: Case
    base: Inputs
    work: Inputs

    def run(self, plan: Round) -> list[Sample]:
        state = self.state
        state.let_threads_settle()
        reset = (lambda: state.baselines.reset(self.case)) if state.generator.stateful else None
        run = state.baselines.under_options(self.name, state.stopwatch.run)
        samples: list[Sample] = run(self.call, self.base, self.work, plan, reset)
        return samples


@dataclass
class _CandidateSide:
    state: TaskState
    runner: RemoteRunner
    seen: commands.Seen = field(default_factory=commands.Seen)
    waited_ms: float = 0.0

    def run(self, plan: Round) -> list[Sample]:
        self.state.let_threads_settle()
        answer = self.runner.ask(commands.Time(plan, self.state.generator.stateful))
        samples, self.seen = list(answer.samples), answer.seen
        if len(samples) != plan.calls or not all(0 <= waited <= ms < math.inf and ms for ms, waited in samples):
            raise Rejection(Reason.TAMPERING, "It reports times that no clock gives.")
        # Waiting for a core excuses a slow sample, so the kernel's own count must bear the claim out.
        if claimed := sum(sample.waited_ms for sample in samples if not is_harmless(sample)):
            self.waited_ms += claimed
            if self.waited_ms > run_queue.total_wait_ms(self.runner.pid) + 1:
                return [Sample(sample.ms) for sample in samples]
        return samples
