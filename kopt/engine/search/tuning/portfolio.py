"""Shares tuning among a task's structures, in favour of those that can win."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kopt.config.search import SearchSettings
from kopt.engine.search.knobs import space_of
from kopt.engine.search.population import structure
from kopt.engine.search.tuning.tuner import Tuner
from kopt.engine.search.tuning.unit import Unit
from kopt.records import Trial

_MOST_STRUCTURES = 64
_BOUNDLESS = 2.5  # optimism that allows an untouched kernel twelve times its speed
_HOPEFUL = 0.7  # and twice its speed


class Portfolio:
    def __init__(self, config: SearchSettings, gpu: bool, recall: Callable[[str], Any] = lambda _: None) -> None:
        """`recall` gives what an earlier run noted of a structure's tuning."""
        self._recall = recall
        self._config = config
        self._gpu = gpu
        self._banned: set[str] = set()
        self._tuners: dict[str, Tuner] = {}
        self._twins: dict[tuple[str, ...], list[Unit]] = {}  # one kernel, in each structure that has it

    def observe(self, trial: Trial) -> None:
        if trial.candidate is None or structure(trial) in self._banned:
            return
        if structure(trial) not in self._tuners and trial.measurement is not None:
            self._add(trial.candidate.source, trial)
        if tuner := self.tuner_of(trial):
            tuner.observe(trial)

    def forget_above(self, score: float, trusted: Callable[[], list[Trial]]) -> None:
        """Start again, from its `trusted` trials, each structure whose best is above this score; with none, ban it."""
        dropped = {key for key, tuner in self._tuners.items() if tuner.best.score > score}
        for key in dropped:
            self._drop(key)
        for trial in trusted() if dropped else ():
            if structure(trial) in dropped:
                self.observe(trial)
        self._banned |= dropped - self._tuners.keys()

    def tuner_of(self, trial: Trial) -> Tuner | None:
        return self._tuners.get(structure(trial))

    def best_variant(self, trial: Trial) -> Trial:
        tuner = self.tuner_of(trial)
        return tuner.best if tuner and tuner.best.score > trial.score else trial

    def needs_first_tuning(self, tuner: Tuner) -> bool:
        """Whether it is new, and near enough to the leader that its knobs could close the gap."""
        if tuner.started >= self._config.tune_trials or not tuner.has_moves:
            return False
        return tuner.hope_ms(_BOUNDLESS) <= min((each.latency_ms for each in self._tuners.values()), default=0)

    def newcomers(self) -> list[Tuner]:
        return sorted(filter(self.needs_first_tuning, self._tuners.values()), key=lambda tuner: tuner.latency_ms)

    def can_win(self, tuner: Tuner) -> bool:
        leading_ms = min((each.latency_ms for each in self._tuners.values()), default=0)
        return tuner.hope_ms(_BOUNDLESS if not tuner.started else _HOPEFUL) <= leading_ms

    def by_latency(self) -> list[Tuner]:
        return sorted(self._tuners.values(), key=lambda tuner: tuner.latency_ms)

    def by_prospect(self) -> list[Tuner]:
        """Lowest reachable latency first. Optimism grows slowly, so that a long search returns to the runners-up."""
        variants = sum(tuner.started for tuner in self._tuners.values())
        optimism = 0.4 * math.sqrt(math.log(8 + variants))
        return sorted(self._tuners.values(), key=lambda tuner: tuner.hope_ms(optimism))

    def share(self, tuner: Tuner) -> None:
        """Tell the structures that hold the same kernels what its sweeps have found."""
        for unit in tuner.units:
            for twin in self._twins.get(unit.identity, ()):
                twin.learn_from(unit)

    def _drop(self, key: str) -> None:
        del self._tuners[key]
        kept = {unit for tuner in self._tuners.values() for unit in tuner.units}
        twins = {identity: [unit for unit in units if unit in kept] for identity, units in self._twins.items()}
        self._twins = {identity: units for identity, units in twins.items() if units}

    def _add(self, source: str, trial: Trial) -> None:
        if len(self._tuners) >= _MOST_STRUCTURES:
            self._drop(max(self._tuners, key=lambda key: self._tuners[key].latency_ms))
        tuner = self._tuners[structure(trial)] = Tuner(space_of(source), trial, self._config, self._gpu)
        tuner.take_notes(self._recall(tuner.space.structure) or {})
        for unit in tuner.units:
            for twin in (twins := self._twins.setdefault(unit.identity, [])):
                unit.learn_from(twin)
            twins.append(unit)
