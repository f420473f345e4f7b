"""Shares knob trials among a task's structures, in favour of those that can win."""

from __future__ import annotations

import math
from collections.abc import Callable

from kopt.config.search import SearchSettings
from kopt.engine.interfaces import Proposal
from kopt.engine.search.knobs import space_of
from kopt.engine.search.population import structure
from kopt.engine.search.tuning.tuner import Changes, Seen, Tuner
from kopt.engine.search.tuning.unit import Unit
from kopt.records import Trial

_MOST_STRUCTURES = 64
_WORTH_CARRYING = 0.03  # of the latency, for a trial that does nothing else
_BOUNDLESS = 2.5  # optimism that allows an untouched kernel twelve times its speed


class Portfolio:
    def __init__(self, config: SearchSettings, gpu: bool) -> None:
        self._config = config
        self._gpu = gpu
        self._banned: set[str] = set()
        self._tuners: dict[str, Tuner] = {}
        self._twins: dict[tuple[str, ...], list[Unit]] = {}  # one kernel, in each structure that has it
        self._leading_twins: dict[tuple[str, ...], Unit] = {}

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

    def by_prospect(self) -> list[Tuner]:
        """Lowest reachable latency first. Optimism grows slowly, so that a long search returns to the runners-up."""
        trials = sum(tuner.started for tuner in self._tuners.values())
        optimism = 0.8 * math.sqrt(math.log(8 + trials))
        self._leading_twins = {key: max(twins, key=lambda twin: twin.gain) for key, twins in self._twins.items()}
        return sorted(self._tuners.values(), key=lambda tuner: tuner.hope_ms(optimism) - self._carry_saving_ms(tuner))

    def carry_over(self, tuner: Tuner, seen: Seen) -> Proposal | None:
        """Settings that paid off for the same kernels in other structures."""
        donors = self._donors(tuner)
        for unit, donor in donors.items():
            unit.borrowed = max(unit.borrowed, len(donor.tried))
            unit.hint = donor.best
        if self._carry_saving_ms(tuner) < _WORTH_CARRYING * tuner.latency_ms:
            return None  # each kernel tries its hint when its turn comes
        changes: Changes = {unit: donor.best for unit, donor in donors.items()}
        return tuner.propose("carry", changes, seen)

    def _donors(self, tuner: Tuner) -> dict[Unit, Unit]:
        donors = {}
        for unit in tuner.units:
            donor = self._leading_twins.get(tuner.identities[unit], unit)
            if donor.gain > 1.02 * unit.gain and donor.best not in unit.tried and None not in donor.best:
                donors[unit] = donor
        return donors

    def _carry_saving_ms(self, tuner: Tuner) -> float:
        saved = sum(unit.cost * (1 - unit.gain / donor.gain) for unit, donor in self._donors(tuner).items())
        return min(saved, tuner.latency_ms) / 2

    def _drop(self, key: str) -> None:
        for unit, identity in self._tuners.pop(key).identities.items():
            self._twins[identity].remove(unit)
        self._twins = {identity: twins for identity, twins in self._twins.items() if twins}
        self._leading_twins = {}

    def _add(self, source: str, trial: Trial) -> None:
        if len(self._tuners) >= _MOST_STRUCTURES:
            self._drop(max(self._tuners, key=lambda key: self._tuners[key].latency_ms))
        tuner = self._tuners[structure(trial)] = Tuner(space_of(source), trial, self._config, self._gpu)
        for unit, identity in tuner.identities.items():
            self._twins.setdefault(identity, []).append(unit)
