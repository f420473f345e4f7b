"""Tunes one structure: sweeps time new settings kernel by kernel, and trials judge the best of them together."""

from __future__ import annotations

import math
import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from kopt.config.search import SearchSettings
from kopt.engine.interfaces import Proposal
from kopt.engine.search.knobs import Space, Values, space_of
from kopt.engine.search.population import Shard
from kopt.engine.search.tuning.division import divide
from kopt.engine.search.tuning.effects import Effects
from kopt.engine.search.tuning.unit import Unit
from kopt.records import Failure, Measurement, Reason, Trial, geometric_mean
from kopt.records.sweep import Reading

Seen = Callable[[str], bool]
Changes = Mapping[Unit, Values]

_TOO_LARGE = re.compile(r"out ?of ?resource|shared memory|too many resources|exceeds triton maximum", re.IGNORECASE)
_MOST_VARIANTS = 6  # of one sweep
_PLAIN_COMPILE = 1 / 3  # what a kernel with no dot costs to compile, against one that has
_WORTH_A_TRIAL = 0.003  # of the latency
_WORTH_A_VARIANT = 0.05  # of the time at one point of the workload
_SMALL_LOSS = 0.015  # of the latency. A short kernel may be far behind in a sweep, and hidden in the whole call
_WORTH_TUNING = 0.01  # of the latency
_FAILED_SWEEPS = 2  # in a row, after which trials take their place
_CAREFUL_TRIALS = 64  # then, with no sweeps, settings are guessed
_TRIES = 24
# How far each try strays from the likeliest combination, in deviations.
_CHOOSY, _RECKLESS = ([growth**attempt for attempt in range(_TRIES)] for growth in (1.1, 1.5))


def is_too_large(failure: Failure | None) -> bool:
    """Whether smaller tiles are the likely cure."""
    return failure is not None and bool(_TOO_LARGE.search(failure.detail))


class Tuner:
    def __init__(self, space: Space, first: Trial, config: SearchSettings, gpu: bool) -> None:
        assert first.candidate is not None
        assert first.measurement is not None
        self.space = space
        self.best = first
        self.shard = Shard(max(4, config.population // config.shards), config.elite_share)
        self.started = 0  # variants, in sweeps and in trials
        self._gpu = gpu
        self._start = self._best_values = space.read(first.candidate.source) or ()
        self._most_changes = config.kernels_per_trial
        self._in_flight: dict[str, Values] = {}  # by source
        self._retries: deque[Changes] = deque()  # halves of variants that failed for no one kernel's fault
        self._unexplained: deque[Values] = deque(maxlen=16)  # likewise, of trials
        self._failed_sweeps = 0
        self._effects = Effects()
        self._point_weights = _point_weights(first.measurement)
        self.units = divide(space, first.candidate.source, self._start, first.measurement, gpu)
        self.launchers = tuple(sorted({name for unit in self.units for name in unit.launchers}))

    @property
    def latency_ms(self) -> float:
        return self.best.measurement.latency_ms if self.best.measurement else math.inf

    @property
    def is_blind(self) -> bool:
        """Whether its kernels cannot be timed. Then all its knobs are one unit, which trials' latencies guide."""
        return self._failed_sweeps >= _FAILED_SWEEPS

    @property
    def has_moves(self) -> bool:
        return bool(self._retries) or any(unit.hints or not unit.exhausted for unit in self.units)

    @property
    def is_paying(self) -> bool:
        """Whether a kernel that matters has gained lately, or has yet to be tried enough."""
        return any(not unit.is_settled and unit.cost >= _WORTH_TUNING * self.latency_ms for unit in self.units)

    def hope_ms(self, optimism: float) -> float:
        """A latency that further tuning might reach."""
        total = sum(unit.cost for unit in self.units)
        left = sum(unit.cost * unit.hinted_share * math.exp(-optimism * unit.promise) for unit in self.units)
        found = sum(map(self._saved_ms, self.units))
        return self.latency_ms - (total + found - left) * min(1.0, self.latency_ms / (total + found or 1))

    def _saved_ms(self, unit: Unit) -> float:
        """By its best setting, over the one that the best trial has."""
        return unit.costs.get(unit.within(self._best_values), unit.cost) - unit.cost

    def render(self, changes: Changes) -> str:
        """Each kernel's best setting, apart from `changes`."""
        return self.space.render(self._with({unit: unit.best for unit in self.units} | dict(changes)))

    # Sweeps

    def plan(self, rng: random.Random, compiles: float) -> list[dict[Unit, Values]]:
        """Variants with new settings for the kernels that have the most time to gain, at about this many compiles."""
        retries = [dict(self._retries.popleft()) for _ in range(min(len(self._retries), _MOST_VARIANTS // 2))]
        variants: list[dict[Unit, Values]] = [{} for _ in range(_MOST_VARIANTS - len(retries))]
        units, floor = [] if self.is_blind else list(self.units), 0.0
        while units and compiles > 0:
            unit = max(units, key=_worth)
            room = next((each for each in variants if unit not in each and len(each) < self._most_changes), None)
            is_compiled = bool(unit.hints)
            if room is None or _worth(unit) < floor or (setting := unit.suggest(rng)) is None:
                units.remove(unit)
                continue
            floor = floor or _worth(unit) / 20
            unit.claim(setting)
            room[unit] = setting
            compiles -= 0 if is_compiled else 1 if unit.knobs[0].feeds_dot else _PLAIN_COMPILE
        variants = [*retries, *filter(None, variants)]
        self.started += len(variants)
        return variants

    def second_looks(self, changes: Changes) -> Changes:
        """The kernels that a variant leaves alone run their runners-up, in case the best was only lucky."""
        return {unit: near[0] for unit in self.units if unit not in changes and (near := unit.near_best())}

    def rule_out(self, changes: Changes, faults: Mapping[str, Failure]) -> dict[Unit, Values]:
        """The changes that are left, without those of the kernels that do not compile or fit."""
        left = dict(changes)
        for kernel, failure in faults.items():
            for unit in [unit for unit in left if kernel in unit.kernels]:
                unit.blame(left.pop(unit), too_large=is_too_large(failure) or failure.reason is Reason.TIMEOUT)
        if faults and len(left) == len(changes):  # a kernel that some other kernel's knobs govern
            self._divide_blame(changes, next(iter(faults.values())))
            return {}
        return left

    def credit(self, base: Changes, variants: Sequence[Changes], outcomes: Sequence[Reading | Failure]) -> None:
        """`outcomes` are those of `base`, which holds a setting for every unit, and then of the variants."""
        if self.is_blind:
            return
        first, *others = outcomes
        usual = {} if isinstance(first, Failure) else self._costs(first)
        self._failed_sweeps = 0 if usual else self._failed_sweeps + 1
        if not usual:
            self._retries.extend(variants)
            if self.is_blind:
                self._go_blind()
            return
        for unit in self.units:
            if unit not in usual:  # it runs only while the weights are prepared
                unit.retire()
            elif base[unit] not in unit.costs:
                unit.credit(base[unit], sum(usual[unit]), usual[unit])
        for changes, outcome in zip(variants, others, strict=True):
            if isinstance(outcome, Failure):
                self._divide_blame({unit: new for unit, new in changes.items() if new not in unit.costs}, outcome)
                continue
            costs = self._costs(outcome)
            for unit, setting in changes.items():
                if unit in costs and unit in usual and base[unit] in unit.costs:
                    # Only ratios carry over from one hold of the device to another.
                    drift = unit.costs[base[unit]] / sum(usual[unit])
                    unit.credit(setting, drift * sum(costs[unit]), tuple(drift * each for each in costs[unit]))
                unit.release(setting)

    def _costs(self, reading: Reading) -> dict[Unit, tuple[float, ...]]:
        """Each unit's time at each point, weighted so that their sum moves as the latency does."""
        tuned = {kernel for unit in self.units for kernel in unit.kernels}
        weights = self._point_weights if len(self._point_weights) == len(reading) else [1.0] * len(reading)

        def time_ms(unit: Unit, point: int) -> float:
            return sum(
                each.time_ms
                for each in reading[point]
                if each.kernel in unit.kernels or (each.launcher in unit.launchers and each.kernel not in tuned)
            )

        costs = {unit: tuple(w * time_ms(unit, point) for point, w in enumerate(weights)) for unit in self.units}
        return {unit: each for unit, each in costs.items() if 0 < sum(each) < math.inf}

    def _divide_blame(self, changes: Changes, failure: Failure) -> None:
        words = set(re.findall(r"\w+", failure.detail))
        suspects = [unit for unit in changes if (unit.kernels | unit.launchers) & words] or list(changes)
        if len(suspects) == 1:
            suspects[0].blame(changes[suspects[0]], too_large=is_too_large(failure))
            halves = [[unit for unit in changes if unit not in suspects]]
        else:
            halves = [[unit for unit in changes if unit not in suspects[::2]], suspects[::2]]
        self._retries.extend({unit: changes[unit] for unit in half} for half in halves if half)

    def _go_blind(self) -> None:
        knobs = self.space.knobs
        whole = Unit(knobs, range(len(knobs)), self._best_values, self.space.presets, self._gpu)
        whole.credit(self._best_values, self.latency_ms)
        self.units, self.started = [whole], 0
        self._retries.clear()

    # Trials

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
        is_best = trial.score > self.best.score
        if is_best:
            self.best, self._best_values = trial, values
        for unit in self.units:
            setting = unit.within(values)
            unit.release(setting)
            if trial.measurement is not None:
                unit.accept(setting, leads=is_best)
            if trial.measurement is not None and self.is_blind:
                unit.credit(setting, trial.measurement.latency_ms)
        if trial.measurement is not None:
            self.shard.keep_best(trial)
            self._effects.observe(values, trial.measurement)
        elif trial.failure is not None:
            self._unexplained.append(values)
        self._explain_failures(trial.failure)

    def _suspects(self, values: Values) -> list[Unit]:
        return [unit for unit in self.units if unit.within(values) not in unit.accepted]

    def _explain_failures(self, latest: Failure | None) -> None:
        """A trial's failure lies with the one setting of it that no accepted trial has had."""
        for values in list(self._unexplained):
            if len(suspects := self._suspects(values)) <= 1:
                too_large = values is self._unexplained[-1] and is_too_large(latest)
                self._unexplained.remove(values)
                for unit in suspects:
                    unit.blame(unit.within(values), too_large=too_large)

    def propose(self, origin: str, changes: Changes, seen: Seen, parents: tuple[Trial, ...] = ()) -> Proposal | None:
        """The best trial's settings, apart from `changes`. None if that file is known, or is sure to fail."""
        values = self._with(changes)
        source = self.space.render(values)
        new = {unit: setting for unit, setting in changes.items() if setting not in unit.costs}
        if seen(source) or any(self._repeats(values, failed) for failed in self._unexplained):
            for unit, setting in new.items():
                unit.tried.add(setting)
            return None
        for unit, setting in new.items():
            unit.claim(setting)
        self._in_flight[source] = values
        self.started += bool(new)
        withdraw = partial(self._withdraw, source, new) if new else None
        parents, structure = parents or (self.best,), self.space.structure
        return Proposal(f"knobs:{origin}", parents, source, None, structure, is_compiled=not new, withdraw=withdraw)

    def _repeats(self, values: Values, failed: Values) -> bool:
        return all(unit.within(values) == unit.within(failed) for unit in self._suspects(failed))

    def _withdraw(self, source: str, new: Changes, faults: Mapping[str, Failure]) -> None:
        del self._in_flight[source]
        self.rule_out(new, faults)
        for unit, setting in new.items():
            unit.release(setting)
        if self.is_blind:
            self._retries.clear()

    def assemble(self, seen: Seen) -> Proposal | None:
        """Every kernel's best setting together, overall or at one point, where that promises enough."""
        return next(filter(None, (self.propose("assemble", changes, seen) for changes in self._assemblies())), None)

    def _assemblies(self) -> Iterator[Changes]:
        saved_ms = self._saved_ms
        gaining = sorted((unit for unit in self.units if saved_ms(unit) > 0), key=saved_ms, reverse=True)
        # After a failure, fewer kernels change, until it is clear whose it was.
        while sum(map(saved_ms, gaining)) > _WORTH_A_TRIAL * self.latency_ms:
            yield {unit: unit.best for unit in gaining}
            gaining = gaining[: len(gaining) // 2 if self._unexplained else 0]
        timed = [unit for unit in self.units if unit.best in unit.at_points]
        for point in range(len(self._point_weights) if len(self._point_weights) > 1 else 0):
            there = {unit: unit.best_at(point) for unit in timed}
            gain = sum(unit.at_points[unit.best][point] - unit.at_points[there[unit]][point] for unit in timed)
            if gain > _WORTH_A_VARIANT * self.latency_ms / len(self._point_weights):
                yield there

    def combine(self, rng: random.Random, seen: Seen, *, is_choosy: bool) -> Proposal | None:
        """Settings that sweeps have timed, in a combination that may be the best in a whole call."""

        def near(unit: Unit, nearness: float | None) -> list[Values]:
            affordable = unit.near_best(1 + _SMALL_LOSS * self.latency_ms / unit.cost)
            return max(unit.near_best(nearness), affordable, key=len)

        for nearness, boldness in [(None, _CHOOSY)] + [(math.inf, _RECKLESS)] * (not is_choosy):
            options = {unit: [unit.best, *near(unit, nearness)] for unit in self.units if unit.best in unit.costs}
            if any(len(settings) > 1 for settings in options.values()):
                draws = {
                    tuple(each.values()): each for each in self._effects.draws(options, self.latency_ms, rng, boldness)
                }
                if proposal := next(
                    filter(None, (self.propose("combine", each, seen) for each in draws.values())), None
                ):
                    return proposal
        return None

    def explore(self, rng: random.Random, seen: Seen) -> Proposal | None:
        """A setting that no sweep has timed, for the kernel with the most time to gain."""
        for attempt in range(_TRIES * 3):
            if (unit := max((each for each in self.units if not each.exhausted), key=_worth, default=None)) is None:
                break
            is_guess = self.started > _CAREFUL_TRIALS and attempt < _TRIES
            setting = unit.guess(rng, 1 + attempt // 2) if is_guess else unit.suggest(rng)
            if setting is not None and (proposal := self.propose("tune", {unit: setting}, seen)):
                return proposal
        return None

    def _with(self, changes: Changes) -> Values:
        values = list(self._best_values)
        for unit, setting in changes.items():
            for position, value in zip(unit.positions, setting, strict=True):
                values[position] = value
        return tuple(values)

    # Across runs

    def notes(self) -> dict[str, Any]:
        return {unit.knobs[0].id: unit.notes() for unit in self.units}

    def take_notes(self, notes: Mapping[str, Any]) -> None:
        for unit in self.units:
            if (own := notes.get(unit.knobs[0].id)) is not None:
                leaders, tried = ([tuple(each) for each in many if len(each) == len(unit.knobs)] for many in own[:2])
                unit.learn(leaders, tried, own[2])


def _worth(unit: Unit) -> float:
    return unit.cost * (1.0 if unit.hints else unit.promise)


def _point_weights(measurement: Measurement) -> list[float]:
    """The latency is a geometric mean, so a millisecond counts for more at a point that takes few."""
    times, weights = [point.latency_ms for point in measurement.points], [point.weight for point in measurement.points]
    if not times:
        return [1.0]
    mean_ms = geometric_mean(times, weights)
    return [weight / sum(weights) * mean_ms / ms for weight, ms in zip(weights, times, strict=True)]
