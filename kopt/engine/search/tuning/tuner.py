"""Tunes one structure. A measurement times every kernel, so one trial tries a new setting for several of them."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Mapping

from kopt.config.search import SearchSettings
from kopt.engine.interfaces import Proposal
from kopt.engine.search.knobs import Space, Values, space_of
from kopt.engine.search.population import Shard
from kopt.engine.search.tuning.unit import Unit
from kopt.records import Failure, Measurement, Reason, Trial

Seen = Callable[[str], bool]
Changes = Mapping[Unit, Values]

_TOO_LARGE = re.compile(r"out ?of ?resource|shared memory|too many resources|exceeds triton maximum", re.IGNORECASE)
_DOMINANT = 0.7  # of the latency; such a kernel is judged by the latency, which is measured far more carefully
_MISSES_BEFORE_GUESSING = 2
_REBREEDS = 64
_GUESSES = 8


def is_too_large(failure: Failure | None) -> bool:
    """Whether smaller tiles are the likely cure."""
    return failure is not None and bool(_TOO_LARGE.search(failure.detail))


def _kernel_times(measurement: Measurement) -> dict[str, float]:
    times: dict[str, float] = {}
    for kernel in measurement.kernels:
        if kernel.time_ms > 0:
            times[kernel.name] = times.get(kernel.name, 0.0) + kernel.time_ms
    return times


class Tuner:
    def __init__(self, space: Space, first: Trial, config: SearchSettings, gpu: bool) -> None:
        assert first.candidate is not None
        assert first.measurement is not None
        self.space = space
        self.best = first
        self.shard = Shard(max(4, config.population // config.shards), config.elite_share)
        self.started = 0
        self.finished = -1  # variants; the first trial is not one
        self._start = self._best_values = space.read(first.candidate.source) or ()
        self._most_changes = self._changes = config.kernels_per_trial
        self._in_flight: dict[str, Values] = {}  # by source
        self._first_baselines_ms = {} if gpu else first.measurement.baselines_ms
        self._retry: Changes = {}
        self._assembling: Values | None = None
        self._since_assembly = 0
        times = _kernel_times(first.measurement)
        self.units = self._split(times, gpu)
        self.identities = {unit: self._identity(unit) for unit in self.units}
        hottest = max(self.units, key=lambda unit: self._own_time(unit, times), default=None)
        share = self._own_time(hottest, times) / first.measurement.latency_ms if hottest else 0.0
        self._dominant = hottest if share == 0 or share >= _DOMINANT else None

    @property
    def latency_ms(self) -> float:
        return self.best.measurement.latency_ms if self.best.measurement else math.inf

    @property
    def has_moves(self) -> bool:
        return any(not unit.exhausted for unit in self.units)

    def hope_ms(self, optimism: float) -> float:
        """A latency that further tuning might reach."""
        total = sum(unit.cost for unit in self.units)
        saved = sum(unit.cost * (1 - math.exp(-optimism * unit.promise)) for unit in self.units)
        return self.latency_ms - saved * min(1.0, self.latency_ms / total) if total else self.latency_ms

    def values_of(self, trial: Trial) -> Values | None:
        if trial.candidate is None:
            return None
        if (values := self.space.read(trial.candidate.source)) is not None:
            return values
        reformatted = space_of(trial.candidate.source)
        alike = [knob.id for knob in reformatted.knobs] == [knob.id for knob in self.space.knobs]
        return reformatted.read(trial.candidate.source) if alike else None

    def observe(self, trial: Trial) -> None:
        values = self._in_flight.pop(trial.candidate.source, None) if trial.candidate else None
        if values is None and (values := self.values_of(trial)) is None:
            return
        self.finished += 1
        self.started = max(self.started, self.finished)
        if values == self._assembling:
            self._assembling = None
        for unit in self.units:
            unit.release(unit.within(values))
        if trial.measurement is not None:
            self._credit(values, trial.measurement)
            self._changes = min(self._changes + 1, self._most_changes)
            self.shard.keep_best(trial)
            if trial.score > self.best.score:
                self.best, self._best_values = trial, values
        elif trial.failure is not None:
            self._blame(values, trial.failure)

    def propose(self, origin: str, changes: Changes, seen: Seen, parents: tuple[Trial, ...] = ()) -> Proposal | None:
        """Each kernel's best setting, apart from `changes`. None if that file is known already."""
        values = self._assembled(changes)
        source = self.space.render(values)
        if seen(source):
            for unit, setting in changes.items():
                unit.tried.add(setting)
            return None
        for unit, setting in changes.items():
            unit.claim(setting)
        self._in_flight[source] = values
        self.started += 1
        self._since_assembly += 1
        return Proposal(f"knobs:{origin}", parents or (self.best,), source, structure=self.space.structure)

    def assemble(self, seen: Seen, *, urgent: bool = False) -> Proposal | None:
        """Every kernel's best setting together, once that promises enough to be worth a trial."""
        saved = sum(unit.costs.get(unit.within(self._best_values), unit.cost) - unit.cost for unit in self.units)
        share = saved / self.latency_ms
        due = share > 0.1 or (share > 0.01 and self._since_assembly >= 3)
        if not ((urgent and share > 0) or (due and self._assembling is None)):
            return None
        if proposal := self.propose("assemble", {}, seen):
            self._assembling, self._since_assembly = self._assembled({}), 0
        return proposal

    def explore(self, rng: random.Random, seen: Seen) -> Proposal | None:
        """New settings for the kernels with the most time to gain."""
        retry, self._retry = self._retry, {}
        if retry and (proposal := self.propose("tune", retry, seen)):
            return proposal
        for misses in range(_REBREEDS):
            # A resumed or very long search has forgotten what it tried, and relearning that by suggestions is slow.
            if misses == _MISSES_BEFORE_GUESSING and (proposal := self.guess(rng, seen)):
                return proposal
            changes: dict[Unit, Values] = {}
            floor = 0.0
            for unit in sorted(self.units, key=lambda unit: -unit.cost * unit.promise):
                worth = unit.cost * unit.promise
                if len(changes) >= self._changes or worth < floor:
                    break
                if (setting := unit.suggest(rng)) is not None:
                    changes[unit] = setting
                    floor = floor or worth / 20  # each change costs a compile, and may fail the whole trial
            if not changes:
                break
            if proposal := self.propose("tune", changes, seen):
                return proposal
        return self.assemble(seen, urgent=True)

    def guess(self, rng: random.Random, seen: Seen) -> Proposal | None:
        """A random step for a kernel or two, for when trials cost less than thinking about them."""
        units = [unit for unit in self.units if not unit.exhausted]
        heat = [unit.cost or 1e-9 for unit in units]
        for attempt in range(_GUESSES if units else 0):
            # Each miss goes further afield: a long search uses up the neighbourhood of its best settings.
            changes = {unit: unit.guess(rng, 1 + attempt) for unit in rng.choices(units, heat, k=2 + attempt // 2)}
            if proposal := self.propose("tune", changes, seen):
                return proposal
        return None

    def _identity(self, unit: Unit) -> tuple[str, ...]:
        """The same for the same kernel in another structure."""
        kernels = sorted(self.space.fingerprints[kernel] for kernel in unit.kernels)
        return (*kernels, *(knob.name for knob in unit.knobs), repr(unit.ladders))

    def _split(self, times: Mapping[str, float], gpu: bool) -> list[Unit]:
        """A unit for each set of kernels that share knobs; with no kernel times, one unit for all."""
        knobs = self.space.knobs
        timed = any(kernel in times for knob in knobs for kernel in knob.kernels)
        groups: list[tuple[set[str], list[int]]] = []
        for position, knob in enumerate(knobs):
            if timed and times.keys().isdisjoint(knob.kernels):
                continue  # on these inputs it never runs
            kernels, positions = set(knob.kernels), [position]
            for group in [group for group in groups if not timed or group[0] & kernels]:
                groups.remove(group)
                kernels, positions = kernels | group[0], sorted(positions + group[1])
            groups.append((kernels, positions))
        return [
            Unit(
                [knobs[at] for at in positions],
                positions,
                tuple(self._start[at] for at in positions),
                self.space.presets,
                gpu,
            )
            for _, positions in groups
        ]

    def _assembled(self, changes: Changes) -> Values:
        values = list(self._start)
        for unit in self.units:
            for position, value in zip(unit.positions, changes.get(unit, unit.best), strict=True):
                values[position] = value
        return tuple(values)

    @staticmethod
    def _own_time(unit: Unit, times: Mapping[str, float]) -> float:
        return sum(times.get(kernel, 0.0) for kernel in unit.kernels)

    def _drift(self, measurement: Measurement) -> float:
        """How much slower the machine was than at first. Kernel times are raw, and a CPU is shared with others."""
        then, now = self._first_baselines_ms, measurement.baselines_ms
        return next((now[name] / then[name] for name in now if then.get(name) and now[name]), 1.0)

    def _credit(self, values: Values, measurement: Measurement) -> None:
        times, drift = _kernel_times(measurement), self._drift(measurement)
        own = {unit: self._own_time(unit, times) / drift for unit in self.units}
        if self._dominant is not None:
            others = sum(own.values()) - own[self._dominant]
            own[self._dominant] = max(measurement.latency_ms - others, measurement.latency_ms / 20)
        for unit, cost in own.items():
            if cost > 0:
                unit.credit(unit.within(values), cost)

    def _blame(self, values: Values, failure: Failure) -> None:
        changed = [unit for unit in self.units if unit.within(values) not in unit.costs]
        words = set(re.findall(r"\w+", failure.detail))
        suspects = [unit for unit in changed if unit.kernels & words] or changed
        if len(suspects) == 1:
            too_large = is_too_large(failure) or failure.reason is Reason.TIMEOUT
            suspects[0].blame(suspects[0].within(values), too_large=too_large)
            self._retry = {unit: unit.within(values) for unit in changed if unit is not suspects[0]}
        elif suspects:
            hottest = max(suspects, key=lambda unit: unit.cost)
            self._retry = {hottest: hottest.within(values)}
            self._changes = max(1, len(suspects) // 2)
