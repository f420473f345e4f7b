"""The whole judgement of one candidate: right, really computed and really timed."""

from __future__ import annotations

import gc
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from kopt.hw.worker.messages import Judge
from kopt.judge.candidate import commands
from kopt.judge.candidate.commands import Seen
from kopt.judge.reference import coverage, figures, peaks, timing, training
from kopt.judge.reference.cases import secret
from kopt.judge.reference.checking import WRONG_NUMBERS, Checker
from kopt.judge.reference.measuring import TaskState
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.reference.samples import TF32, Timings
from kopt.judge.task.dropout import FunctionalDropout
from kopt.judge.task.loading import Rejection
from kopt.records import Measurement, Mode, Reason


def judge(state: TaskState, runner: RemoteRunner, job: Judge) -> Measurement:
    """Raises `Rejection`."""
    if job.audit and not state.cases_are_unseen and not job.is_baseline:
        del state.cases
        state.cases = state.generator.generate()
    state.cases_are_unseen = False
    return _Judgement(state, runner, job).run()


class _Judgement:
    def __init__(self, state: TaskState, runner: RemoteRunner, job: Judge) -> None:
        self._state, self._runner, self._job, self._cases = state, runner, job, state.cases
        self._workload = state.oracle.loaded.workload
        self._checker = Checker(runner, job.source, state.oracle.weights, large=state.generator.large)
        self._allows_torch = state.oracle.loaded.task.allow_torch
        # The closest checks are at the main point, and suit a file that runs its own kernels there.
        self._is_thorough = job.thorough and not self._is_ceded(self._cases.timed)
        self._torch_only = False
        self._computing = 0

    def _is_ceded(self, case: Case) -> bool:
        """Whether the file is meant to leave that call to a baseline."""
        sizes = case.sizes or self._workload.main_sizes
        return self._job.is_baseline or any(region.holds(sizes) for region in self._job.ceded)

    def run(self) -> Measurement:
        state, job, cases, checker = self._state, self._job, self._cases, self._checker
        sized = state.extras.sized(cases, audit=True) if job.audit and not job.is_baseline else []
        if state.oracle.is_heavy and not job.is_baseline:
            state.extras.varied(cases, audit=False)
            state.extras.sized(cases, audit=False)
        other_mode = self._other_mode_case() if job.audit and state.oracle.is_heavy else None
        names = self._rivals() if job.audit or state.oracle.is_heavy else []
        if state.oracle.is_heavy:  # the candidate's weights need the room that the cases were made in
            gc.collect()
            torch.cuda.empty_cache()
        checker.start()
        if self._is_thorough:
            self._check_thoroughly()
        else:
            checker.check(cases.scaled, redzones=not self._is_ceded(cases.timed))

        if job.audit:  # before any baseline is compiled for it
            self._check_extras(sized)
        names = names or self._rivals()
        timings, usual = self._time_points(names)
        if self._is_thorough and cases.later is not None:
            checker.check(cases.later, weights=True)
        self._runner.ask(commands.DropHeld())
        error = checker.worst_error
        for case in state.extras.other_shapes if job.thorough and not job.is_baseline else ():
            checker.check(case, tunes=False)
        if not job.audit and self._leads(timings, names[0]):
            self._check_extras(state.extras.sized(cases, audit=False))
        probes = self._time_probes(sized, names) if job.audit and not job.ceded else []
        if probes:
            probes += self._probe_borders([*zip(cases.points, timings, strict=True), *probes], names)
        peak = peaks.of_candidate(state, checker)
        self._runner.ask(commands.CheckSeal())

        if self._is_thorough:
            self._check_that_kernels_matter(usual.seen)
        if job.audit:
            self._check_that_kernels_matter_at([*(case for case in cases.points if case is not cases.timed), *sized])
        measurement = Measurement(0.0, error=error, kernels=usual.kernels, torch_only=self._torch_only)
        if job.audit:
            peak = max(peak, peaks.of_candidate(state, checker, job.source))
        measurement = peaks.checked(measurement, state, names, peak, is_capped=not self._is_ceded(cases.timed))
        if not job.audit:
            return figures.of_trial(measurement, state, timings, names[0])
        modes = self._verified_modes(other_mode if state.oracle.is_heavy else self._other_mode_case())
        measurement = replace(measurement, serves_dropout=self._serves_dropout())
        timed = [*zip(cases.points, timings, strict=True), *probes]
        self._time_apart(timed, names)
        measurement = replace(measurement, modes=modes, other_shapes=len(state.extras.other_shapes), ceded=job.ceded)
        return figures.of_audit(measurement, state, timed, finds_losses=not job.ceded and not job.is_baseline)

    def _check_thoroughly(self) -> None:
        cases, checker = self._cases, self._checker
        try:
            checker.check(cases.first, classify=True, hold=True, weights=True)
        except Rejection as rejection:
            perturbed = cases.first.weights is not self._state.oracle.weights
            if rejection.failure.reason in WRONG_NUMBERS and perturbed and checker.passes_afresh(cases.timed):
                advice = "It is right with the initial weights, so it ignores a weight or reads a copy made too early."
                raise Rejection(Reason.STALE_WEIGHTS, f"{advice} {rejection.failure.detail}") from None
            raise
        previous = cases.first
        for case in filter(None, (cases.signed, cases.scaled)):
            try:
                hold = not self._state.generator.large
                seen = checker.check(case, same_addresses=previous is cases.first, classify=True, hold=hold)
            except Rejection as rejection:
                if rejection.failure.reason not in WRONG_NUMBERS or not checker.passes_afresh(case):
                    raise
                if case.weights is previous.weights:
                    reason, advice = Reason.REPLAYED_RESULT, "it depends on an earlier call's inputs or results"
                else:
                    reason, advice = (
                        Reason.STALE_WEIGHTS,
                        "it keeps something from before the weights were loaded again",
                    )
                raise Rejection(reason, f"A new instance is right, so {advice}. {rejection.failure.detail}") from None
            previous, self._computing = case, seen.computing
        if not self._computing:
            self._lacks_a_kernel("It launches no Triton kernel that does more than copy values.")

    def _check_at(self, case: Case) -> None:
        """At other sizes in the ranges. A file that falls back there must not be credited with them."""
        is_ceded = self._is_ceded(case)
        is_timed = self._job.audit or self._state.is_point(case)
        seen = self._checker.check(case, classify=not is_ceded, redzones=not is_ceded, tunes=is_timed)
        if not seen.ran_kernels and not is_ceded:
            self._lacks_a_kernel(f"It launches no Triton kernel {case.description}.")

    def _check_extras(self, sized: Sequence[Case]) -> None:
        state, job, checker = self._state, self._job, self._checker
        if job.is_baseline:
            return
        usual_error = checker.worst_error  # these cases have tolerances of their own
        for case in () if job.thorough else state.extras.other_shapes:
            checker.check(case, tunes=False)
        for case in sized:
            self._check_at(case)
        # A file that cedes the main point has passed these without its regions.
        for case in () if self._is_ceded(self._cases.timed) else state.extras.varied(self._cases, audit=job.audit):
            checker.check(case)
        checker.worst_error = usual_error

    def _lacks_a_kernel(self, why: str) -> None:
        if not self._allows_torch:
            raise Rejection(Reason.NO_KERNEL, f"{why} A Triton kernel must compute part of the output, on every call.")
        self._torch_only = True

    def _check_that_kernels_matter(self, usual: Seen) -> None:
        """`usual` tells of a call after the timed ones, when packing weights and capturing graphs are long over."""
        # Under the initial weights a kernel may have nothing to do, as one that adds a bias of zeros.
        tries = (self._cases.scaled, self._cases.signed or self._cases.first)
        if not usual.ran_kernels:
            self._lacks_a_kernel(
                "A call launches no Triton kernel; perhaps a fallback to torch hides a launch that fails."
            )
        elif self._computing and not any(self._checker.needs_its_kernels(c, afresh=bool(usual.replays)) for c in tries):
            self._lacks_a_kernel("Its result is the same with its Triton kernels left out.")

    def _check_that_kernels_matter_at(self, cases: Sequence[Case]) -> None:
        """A new instance records its graphs without the kernels. Only perturbed weights give every kernel work."""
        weights = self._cases.first.weights
        telling = [case for case in cases if case.weights is weights and not self._is_ceded(case)]
        for number, case in enumerate(telling if not self._torch_only else ()):
            if not self._checker.needs_its_kernels(case, afresh=number == 0):
                self._lacks_a_kernel(f"Its result is the same with its Triton kernels left out {case.description}.")

    def _rivals(self) -> list[str]:
        """In a search, the one baseline that trials are scaled by."""
        state, job, baselines = self._state, self._job, self._state.baselines
        if job.audit:
            return baselines.names(job.late_baselines)
        if not state.oracle.is_heavy:
            is_ready = all(baselines.get(job.anchor, case) is not None for case in self._cases.points)
            return [job.anchor if is_ready else baselines.reference]
        for case in self._cases.points:  # before the candidate takes the room; only a new referee lacks the times
            if job.anchor not in (known := state.known_ms.setdefault(repr(case.sizes), {})):
                known |= figures.medians(state.time_baselines(baselines.names(), case, timing.FIRST_LOOK[state.kind]))
        return [job.anchor if all(job.anchor in known for known in state.known_ms.values()) else baselines.reference]

    def _time_points(self, names: Sequence[str]) -> tuple[list[Timings], commands.Answer]:
        state, job, points = self._state, self._job, self._cases.points
        effort = (timing.AUDIT if job.audit else timing.SEARCH)[state.kind].shared_by(len(points))
        shown = [TF32] if job.audit and state.baselines.gains_from_tf32 else []
        # Losing at one of several points says little about the rest.
        best_ratio = job.best_ratio if len(points) == 1 else None
        timings, usual = [], list[commands.Answer]()

        def time_kernels(case: Case) -> None:
            if case is self._cases.timed:
                usual.append(self._runner.ask(commands.TimeKernels()))

        for case in points:
            if case is not self._cases.timed:
                self._check_at(case)
            then = partial(time_kernels, case)
            timings.append(state.time_candidate(self._checker, case, [*names, *shown], effort, best_ratio, then))
            if job.audit and len(points) > 1:
                state.baselines.drop_graphs()
        return timings, usual[0]

    def _leads(self, timings: Sequence[Timings], anchor: str) -> bool:
        measurement = figures.of_trial(Measurement(0.0), self._state, timings, anchor)
        return measurement.latency_ms < min(measurement.baselines_ms.values()) * (self._job.best_ratio or math.inf)

    def _time_probes(self, sized: Sequence[Case], names: Sequence[str]) -> list[tuple[Case, Timings]]:
        """Brief timings between the points, which show where in the ranges it loses."""
        state = self._state
        names = list(filter(state.baselines.serves_ranges, names))
        probes = []
        for case in sized:
            probes.append((case, state.time_candidate(self._checker, case, names, timing.PROBE[state.kind])))
            state.baselines.drop(case)
        return probes

    def _probe_borders(self, timed: list[tuple[Case, Timings]], names: Sequence[str]) -> list[tuple[Case, Timings]]:
        """Probes lie far apart, so a loss at one size alone would hand the baseline many at which it is slower."""
        state, workload = self._state, self._state.oracle.loaded.workload
        if state.oracle.loaded.task.kind == "operator" or any(map(state.is_timed_apart, names)):
            return []  # no case can be made now, or the baselines' times are still to come
        more: list[tuple[Case, Timings]] = []
        for _ in range(coverage.MOST_BORDER_PROBES):
            sizes = coverage.border_sizes(workload, [figures.probe_of(state, *each) for each in (*timed, *more)])
            case = state.generator.at(sizes, self._cases) if sizes else None
            if case is None:
                break
            self._check_at(case)
            more += self._time_probes([case], names)
        return more

    def _time_apart(self, timed: Sequence[tuple[Case, Timings]], names: Sequence[str]) -> None:
        state = self._state
        apart = [name for name in names if state.is_timed_apart(name) and name not in timed[0][1].turns]
        if not apart:
            return
        with suppress(Rejection):  # the other mode may have been the end of it
            self._runner.ask(commands.Forget(free_memory=True))
        for case, timings in timed:
            wanted = apart if state.is_point(case) else list(filter(state.baselines.serves_ranges, apart))
            timings.turns |= state.time_baselines(wanted, case, timing.FIRST_LOOK[state.kind]).turns

    def _other_mode_case(self) -> Case | None:
        state = self._state
        if state.oracle.loaded.task.kind == "operator" or self._job.is_baseline:
            return None
        model = next((case for case in self._cases.points if not self._is_ceded(case)), self._cases.timed)
        if model is self._cases.timed:
            model = self._cases.signed or self._cases.first
        return state.generator.in_mode("eval" if state.mode == "train" else "train", model)

    def _serves_dropout(self) -> bool:
        """Whether, from the same seed, its kernels follow the reference's masks in both directions."""
        state, seed, loaded = self._state, secret(), self._state.oracle.loaded
        if (
            not loaded.task.backward
            or self._job.is_baseline
            or not (loaded.dropout_rates or FunctionalDropout.was_active)
        ):
            return False
        plain = next((case for case in self._cases.points if not self._is_ceded(case)), self._cases.timed)
        case = state.generator.risks.attempt("dropout", partial(training.with_dropout, state.oracle, plain, seed))
        if case is None:
            return False
        try:
            self._checker.start(seed)
            self._checker.set_up(case)
            self._checker.compare(case, seen := self._runner.ask(commands.Call()).seen)
        except Rejection:
            return False
        return seen.ran_kernels or self._torch_only

    def _verified_modes(self, case: Case | None) -> tuple[Mode, ...]:
        state, checker = self._state, self._checker
        if state.oracle.loaded.task.kind == "operator":
            return ("train", "eval")
        if case is None or case.mode is None:
            return (state.mode,)
        try:
            # As a user would: called in one mode, then switched.
            checker.start()
            checker.check(self._cases.first, redzones=not self._is_ceded(self._cases.timed))
            seen = checker.check(case, weights=True)
        except Rejection:
            return (state.mode,)
        # A file that falls back to the original is right in that mode too, but it is not what was timed.
        return (state.mode, case.mode) if seen.ran_kernels or self._torch_only else (state.mode,)
