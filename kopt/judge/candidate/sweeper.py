"""Times the kernels of several knob variants of an accepted source, in turns, in one hold of the device.

It runs candidate code, so it is confined and holds no answers. What it says guides the tuner, and decides no verdict.
"""

from __future__ import annotations

import gc
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kopt.hw.worker.channel import Channel, Lease
from kopt.hw.worker.messages import Risking, Sweep, Swept
from kopt.judge.candidate.kernel_clock import KernelClock, Step
from kopt.judge.candidate.launches import Watcher
from kopt.judge.task import loading, state
from kopt.judge.task.compiling import report_compiles
from kopt.judge.task.loading import Rejection
from kopt.judge.task.reserve import Reserve
from kopt.judge.task.step import COTANGENTS, as_judged, cotangents_for
from kopt.judge.task.stopwatch import Round, Stir, Stopwatch, stir
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import Inputs, result_leaves, sample, synchronize
from kopt.records import Failure, Reason, Sizes
from kopt.records.sweep import KernelTime, Reading

_WARM_CALLS = {"cuda": 3, "cpu": 1}  # a graph may be recorded in each of the first two
_ROUNDS = {"cuda": range(3, 7), "cpu": range(3, 16)}
_HOLD_S = {"cuda": 0.04, "cpu": 0.3}  # after which no more than the least rounds are played
# A variant may take so many times as long as the first source to load and run, before it counts as hung.
_PATIENCE, _LEAST_PATIENCE_S = 10, 5.0
# Only gross errors show here: those of a setting that is fast because it skips work.
_FAR_OFF, _MOST_FAR_OFF = 0.25, 0.05
_FREE_MEMORY_ABOVE = 2**28


@dataclass
class _Variant:
    model: nn.Module
    call: Callable[..., Any]
    reset: Callable[[], None]
    samples: list[Tensor] = field(default_factory=list)  # of its results
    rounds: dict[int, list[dict[Step, list[float]]]] = field(default_factory=dict)  # by point


class Sweeper:
    def __init__(self, loaded: LoadedTask, timing_cores: Sequence[int], engine: Channel, reserve: int = 0) -> None:
        self._loaded, self._device = loaded, loaded.device
        self._engine, self._lease = engine, Lease(engine, timing_cores)
        self._reserve = Reserve(loaded.device, reserve)
        self._stopwatch = Stopwatch(loaded.device, timing_cores)
        self._watcher, self._clock = Watcher(), KernelClock(loaded.device)
        self._limit_s = 0.0
        report_compiles(self._give_way)

    def sweep(self, job: Sweep) -> Swept:
        """Raises if the device is lost."""
        self._clock.anatomies.clear()
        with self._watcher.watching(self._clock):
            outcomes = self._sweep(job)
        synchronize(self._device)
        self._lease.change("none")
        loading.drop_candidates()
        gc.collect()
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _FREE_MEMORY_ABOVE:
            self._reserve.release()
        return Swept(tuple(outcomes))

    def _sweep(self, job: Sweep) -> list[Reading | Failure]:
        points: list[tuple[Inputs, Inputs]] = []
        staged: list[_Variant | Failure] = []
        limit_s = 0.0
        for index, source in enumerate(job.sources):
            synchronize(self._device)
            self._lease.change("none")  # importing is the host's work, and timings need not wait for it
            self._engine.send(Risking(str(index)))
            began = time.process_time()
            with self._limited_to(limit_s):
                staged.append(self._stage(source, job, points, staged[0] if staged else None))
            if isinstance(staged[0], Failure):
                return [staged[0]] * len(job.sources)
            limit_s = limit_s or _LEAST_PATIENCE_S * torch.get_num_threads() + _PATIENCE * (time.process_time() - began)
        self._engine.send(Risking(""))
        synchronize(self._device)
        self._lease.change("exclusive")
        with self._limited_to(limit_s * len(staged)):
            self._time([each for each in staged if isinstance(each, _Variant)], points)
        return [each if isinstance(each, Failure) else self._reading_of(each) for each in staged]

    def _stage(
        self, source: str, job: Sweep, points: list[tuple[Inputs, Inputs]], first: _Variant | Failure | None
    ) -> _Variant | Failure:
        """Build it, and call it until it has recorded its graphs."""
        try:
            variant = self._build(source, job, first.model if isinstance(first, _Variant) else None)
            points += [] if points else [self._draw(variant, point.sizes) for point in self._loaded.workload.points]
            for point, (base, work) in enumerate(points):
                self._clock.notes_anatomies = len(job.sources) == 1 and point == self._loaded.workload.main
                for _ in range(_WARM_CALLS[self._device.type]):
                    self._lease.offer(lambda: synchronize(self._device))
                    stir(base.tensors, work.tensors, _round(base).stirs, None)
                    variant.reset()
                    args, kwargs = work.arguments()
                    result = variant.call(*args, **kwargs)
                variant.samples += _samples_of(result)
            if isinstance(first, _Variant) and not all(map(_is_near, variant.samples, first.samples)):
                raise Rejection(Reason.WRONG_VALUES, "Its result is far from that of the other settings.")
        except Exception as error:
            if loading.is_device_fault(error):
                raise
            failure, launcher = loading.failure_of(error), self._clock.launcher
            return Failure(failure.reason, f"In `{launcher}`: {failure.detail}") if launcher else failure
        finally:
            self._clock.reset()
        return variant

    def _build(self, source: str, job: Sweep, first: nn.Module | None) -> _Variant:
        build = self._loaded.candidate(source)
        scope = vars(sys.modules[loading.CANDIDATE_MODULE])
        scope.update({name: self._clock.following(scope[name]) for name in job.launchers if name in scope})
        self._lease.change("shared")
        shares = first is not None and state.carried_state(first).keys().isdisjoint(job.changed_state)
        model = self._loaded.with_weights(build(), first if shares else None)
        start = {name: each.clone() for name, each in state.carried_state(model).items() if name in job.changed_state}
        return _Variant(
            model, as_judged(self._loaded.task, model), lambda: state.restore(model, start) if start else None
        )

    def _draw(self, first: _Variant, sizes: Sizes) -> tuple[Inputs, Inputs]:
        """Inputs, and the copy of them that calls are given."""
        inputs = self._loaded.draw(0, sizes)
        if self._loaded.task.backward:
            args, kwargs = inputs.arguments()
            inputs = Inputs.of((args, kwargs | {COTANGENTS: cotangents_for(first.call, inputs.copy().arguments(), 0)}))
        return inputs, inputs.copy()

    def _time(self, variants: Sequence[_Variant], points: Sequence[tuple[Inputs, Inputs]]) -> None:
        rounds, deadline = _ROUNDS[self._device.type], time.monotonic() + _HOLD_S[self._device.type]
        for number in range(rounds[-1]):
            if number >= rounds.start and time.monotonic() > deadline:
                return
            for point, (base, work) in enumerate(points):
                for variant in variants[:: -1 if number % 2 else 1]:
                    self._stopwatch.run(variant.call, base, work, _round(base), variant.reset)
                    variant.rounds.setdefault(point, []).append(self._clock.read())

    def _reading_of(self, variant: _Variant) -> Reading:
        # On a CPU other programs only ever add time. On a GPU the first round, after other contexts, is the odd one.
        typical = statistics.median if self._device.type == "cuda" else min
        anatomies = self._clock.anatomies

        def time_of(step: Step, rounds: list[dict[Step, list[float]]]) -> KernelTime:
            ms, launches = typical([sum(each.get(step, ())) for each in rounds]), len(rounds[-1][step])
            return KernelTime(step.kernel, step.launcher, ms, launches, step.operation, anatomies.get(step))

        return tuple(tuple(time_of(step, rounds) for step in rounds[-1]) for rounds in variant.rounds.values())

    @contextmanager
    def _limited_to(self, seconds: float) -> Iterator[None]:
        """Of processor time, which waiting for a GPU uses too; then the process is killed. Zero sets no limit."""
        self._limit_s = seconds
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            yield
        finally:
            self._limit_s = 0.0
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _give_way(self, is_compiling: bool) -> None:
        """For a kernel that the dry run did not reach."""
        signal.setitimer(signal.ITIMER_PROF, 0 if is_compiling else self._limit_s)
        if self._lease.held != "exclusive":
            self._lease.change("none" if is_compiling else "shared")


def _round(inputs: Inputs) -> Round:
    """One call, on the inputs as they were drawn."""
    return Round(1, (Stir(False, None),) * len(inputs.tensors), 0, ())


def _samples_of(result: Any) -> list[Tensor]:
    tensors = [leaf for _, leaf in result_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return [sample(tensor.contiguous()).float().nan_to_num() for tensor in tensors if tensor.numel()]


def _is_near(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    far_off = (found - expected).abs() > _FAR_OFF * (expected.abs() + expected.abs().median())
    return float(far_off.float().mean()) <= _MOST_FAR_OFF
