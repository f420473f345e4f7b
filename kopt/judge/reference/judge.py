"""The whole judgement of one candidate: right, really computed and really timed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch

from kopt.hw.worker.channel import Lease
from kopt.hw.worker.messages import Judge
from kopt.judge.candidate.runner import Seen
from kopt.judge.reference import timing
from kopt.judge.reference.baselines import Baselines
from kopt.judge.reference.cases import CaseGenerator, Cases
from kopt.judge.reference.checking import WRONG_NUMBERS, Checker, in_context, least_time_ms
from kopt.judge.reference.oracle import Case, Oracle
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.reference.timing import CANDIDATE
from kopt.judge.task.loading import Rejection
from kopt.judge.task.stopwatch import Round, Stopwatch
from kopt.judge.task.values import Inputs, synchronize
from kopt.records import Measurement, Mode, Reason

# Faster than any cache: of a whole GPU, and of one CPU core.
_CACHE_BYTES_A_SECOND = {"cuda": 40e12, "cpu": 600e9}
# Long enough for the other side's OpenMP threads to stop spinning.
_CPU_PAUSE_S = 0.002


@dataclass
class TaskState:
    """What a referee keeps about its task."""

    oracle: Oracle
    generator: CaseGenerator
    cases: Cases
    baselines: Baselines
    stopwatch: Stopwatch
    lease: Lease
    threads: int
    cases_are_unseen: bool = True
    known_ms: dict[str, float] = field(default_factory=dict)  # the baselines, as first timed
    other_shapes: list[Case] = field(default_factory=list)

    @property
    def mode(self) -> Mode:
        return "train" if self.oracle.model.training else "eval"

    def round(self) -> Round:
        layouts = tuple(spec.is_contiguous for spec in self.cases.timed.structure if spec.dtype)
        return Round(1, self.generator.stirs, 0, layouts)

    def sides(self, names: list[str]) -> dict[str, timing.Side]:
        case = self.cases.timed
        calls = {name: call for name in names if (call := self.baselines.get(name, case)) is not None}
        if not calls:
            return {}
        base = case.inputs()
        work = base.copy()
        return {name: _BaselineSide(self, name, call, base, work) for name, call in calls.items()}

    @contextmanager
    def alone(self) -> Iterator[None]:
        synchronize(self.oracle.loaded.device)
        with self.lease.holding("exclusive"):
            yield

    def is_timed_apart(self, name: str) -> bool:
        """Baselines run in turns with each other, except that a large task has room for only one graph at a time."""
        return "graph" in name and self.generator.large

    def time_baselines(self, names: list[str], effort: timing.Effort) -> dict[str, float]:
        apart = [[name] for name in names if self.is_timed_apart(name)]
        times: dict[str, float] = {}
        for group in ([name for name in names if [name] not in apart], *apart):
            if sides := self.sides(group):
                with self.alone():
                    timings = timing.take_turns(sides, self.round(), effort)
                times |= {name: timings.median(name) for name in sides}
            del sides
            if self.generator.large:
                self.baselines.drop_graphs()
                torch.cuda.empty_cache()
        return times


@dataclass
class _BaselineSide:
    state: TaskState
    name: str
    call: Callable[..., object]
    base: Inputs
    work: Inputs

    def run(self, plan: Round) -> list[float]:
        state = self.state
        _let_threads_settle(state)
        reset = (lambda: state.baselines.reset(self.name, state.cases.timed)) if state.generator.stateful else None
        return state.stopwatch.run(self.call, self.base, self.work, plan, reset)


@dataclass
class _CandidateSide:
    state: TaskState
    runner: RemoteRunner
    seen: Seen = field(default_factory=Seen)

    def run(self, plan: Round) -> list[float]:
        _let_threads_settle(self.state)
        answer = self.runner.ask("time", plan, self.state.generator.stateful)
        if len(answer.times) != plan.calls or not all(0 < sample < math.inf for sample in answer.times):
            raise Rejection(Reason.TAMPERING, "It reports times that no clock gives.")
        self.seen = answer.seen
        return list(answer.times)


def _let_threads_settle(state: TaskState) -> None:
    if state.threads > 1 and state.oracle.loaded.device.type == "cpu":
        time.sleep(_CPU_PAUSE_S)


def judge(state: TaskState, runner: RemoteRunner, job: Judge) -> Measurement:
    """Raises `Rejection`."""
    if job.audit and not state.cases_are_unseen:
        del state.cases
        state.cases = state.generator.generate()
    state.cases_are_unseen = False
    cases = state.cases
    checker = Checker(runner, job.source, state.oracle.weights, large=state.generator.large)
    checker.start()
    computing = 0
    if job.thorough:
        computing = _check_thoroughly(state, checker)
    else:
        checker.check(cases.scaled)
    if job.thorough and not computing and not state.oracle.loaded.task.allow_torch:
        raise _no_kernel("It launches no Triton kernel that does more than copy values.")

    measurement, usual = _measure(state, checker, job)
    if job.thorough:
        if cases.later is not None:
            checker.check(cases.later, weights=True)
        runner.ask("drop_held")
    anchor_ms = measurement.baselines_ms.get(job.anchor, math.inf)
    if job.thorough or measurement.latency_ms < anchor_ms * (job.best_ratio or math.inf):
        for case in state.other_shapes:
            checker.check(case)
    runner.ask("check_seal")

    torch_only = _why_torch_only(checker, cases, computing, usual) if job.thorough else None
    if torch_only and not state.oracle.loaded.task.allow_torch:
        raise _no_kernel(torch_only)
    measurement = replace(measurement, error=checker.worst_error, torch_only=bool(torch_only))
    if not job.audit:
        return measurement
    modes = _verified_modes(state, checker, measurement.torch_only)
    baselines_ms = measurement.baselines_ms
    if apart := list(filter(state.is_timed_apart, state.baselines.names())):
        with suppress(Rejection):  # the other mode may have been the end of it
            runner.ask("forget", True)
        baselines_ms = baselines_ms | state.time_baselines(apart, timing.SEARCH["cuda"])
    return replace(measurement, modes=modes, other_shapes=len(state.other_shapes), baselines_ms=baselines_ms)


def _no_kernel(why: str) -> Rejection:
    return Rejection(Reason.NO_KERNEL, f"{why} A Triton kernel must compute part of the output, on every call.")


def _check_thoroughly(state: TaskState, checker: Checker) -> int:
    """Returns how many of its kernels were seen to compute."""
    cases, large = state.cases, state.generator.large
    try:
        checker.check(cases.first, classify=True, hold=True, weights=True)
    except Rejection as rejection:
        perturbed = cases.first.weights is not state.oracle.weights
        if rejection.failure.reason in WRONG_NUMBERS and perturbed and checker.passes_afresh(cases.timed):
            advice = "It is right with the initial weights, so it ignores a weight or reads a copy made too early."
            raise Rejection(Reason.STALE_WEIGHTS, f"{advice} {rejection.failure.detail}") from None
        raise
    previous = cases.first
    calls: list[Seen] = []
    for case in filter(None, (cases.signed, cases.scaled)):
        try:
            calls.append(checker.check(case, same_addresses=not calls, classify=True, hold=not large))
        except Rejection as rejection:
            if rejection.failure.reason not in WRONG_NUMBERS or not checker.passes_afresh(case):
                raise
            if case.weights is previous.weights:
                reason, advice = Reason.REPLAYED_RESULT, "it depends on an earlier call's inputs or results"
            else:
                reason, advice = Reason.STALE_WEIGHTS, "it keeps something from before the weights were loaded again"
            raise Rejection(reason, f"A new instance is right, so {advice}. {rejection.failure.detail}") from None
        previous = case
    return calls[-1].computing


def _why_torch_only(checker: Checker, cases: Cases, computing: int, usual: Seen) -> str | None:
    """`usual` tells of a call after the timed ones, when packing weights and capturing graphs are long over."""
    if not usual.launches and not usual.replays:
        return "A call launches no Triton kernel; perhaps a fallback to torch hides a launch that fails."
    if not computing:
        return "Its Triton kernels only copy values."
    # Under the initial weights a kernel may have nothing to do, as one that adds a bias of zeros.
    tries = (cases.scaled, cases.signed or cases.first)
    if not any(checker.needs_its_kernels(case, afresh=bool(usual.replays)) for case in tries):
        return "Its result is the same with its Triton kernels left out."
    return None


def _measure(state: TaskState, checker: Checker, job: Judge) -> tuple[Measurement, Seen]:
    case, kind = state.cases.timed, state.oracle.loaded.device.type
    names = [name for name in state.baselines.names() if not state.is_timed_apart(name)] if job.audit else [job.anchor]
    sides = state.sides(names) or state.sides([state.baselines.reference])
    if state.generator.large:
        checker.runner.ask("drop_held", True)
    checker.set_up(case)
    candidate = _CandidateSide(state, checker.runner)

    def check_last() -> None:
        try:
            checker.compare(case, candidate.seen)
        except Rejection as rejection:
            raise in_context(rejection, case) from None

    effort = (timing.AUDIT if job.audit else timing.SEARCH)[kind]
    with state.alone(), state.stopwatch.keeping_close(checker.runner.pid):
        timings = timing.take_turns(
            {CANDIDATE: candidate, **sides},
            state.round(),
            effort,
            check_last=check_last,
            give_up_above=job.best_ratio,
            known_ms=state.known_ms,
        )
        watched = checker.runner.ask("time_kernels")
    latency_ms = timings.median(CANDIDATE)
    least_ms = least_time_ms(case, _CACHE_BYTES_A_SECOND[kind] * (state.threads if kind == "cpu" else 1))
    if latency_ms < least_ms:
        raise Rejection(
            Reason.IMPOSSIBLE_TIME,
            f"It takes {latency_ms:.3g} ms, and merely writing the result takes {least_ms:.3g} ms at cache speed.",
        )
    measurement = Measurement(
        latency_ms,
        spread=timings.spread(CANDIDATE),
        samples=len(timings.samples[CANDIDATE]),
        baselines_ms={name: timings.median(name) for name in sides},
        kernels=watched.kernels,
        cut_short=timings.cut_short,
    )
    return measurement, watched.seen


def _verified_modes(state: TaskState, checker: Checker, torch_only: bool) -> tuple[Mode, ...]:
    if state.oracle.loaded.task.kind == "operator":
        return ("train", "eval")
    other: Mode = "eval" if state.mode == "train" else "train"
    if (case := state.generator.in_mode(other, state.cases)) is None:
        return (state.mode,)
    try:
        # As a user would: called in one mode, then switched.
        checker.start()
        checker.check(state.cases.first)
        seen = checker.check(case, weights=True)
    except Rejection:
        return (state.mode,)
    # A file that falls back to the original is right in that mode too, but it is not what was timed.
    return (state.mode, other) if seen.launches or seen.replays or torch_only else (state.mode,)
