"""The operators' numeric forms, which move knobs along their ladders."""

from __future__ import annotations

import math
import random

from kopt.engine.interfaces import Proposal
from kopt.engine.search.knobs import Value, Values, space_of
from kopt.engine.search.operators.selection import Mating
from kopt.engine.search.tuning import Portfolio, Tuner, ranges
from kopt.engine.search.tuning.tuner import Seen
from kopt.engine.search.tuning.unit import Unit
from kopt.records import Trial

Settings = dict[Unit, Values]

_REBREEDS = 24


def breed(
    origin: str, mating: Mating, portfolio: Portfolio, weight: float, seen: Seen, rng: random.Random
) -> Proposal | None:
    """A child with its first parent's structure. One that is known or cannot work is mutated until it is neither."""
    tuner = portfolio.tuner_of(mating.parents[0]) if mating.parents else next(iter(portfolio.by_prospect()), None)
    if tuner is None or not (units := [unit for unit in tuner.units if unit.free]):
        return None
    parents = [_settings(tuner, portfolio.tuner_of(parent), parent) for parent in mating.parents]
    heat = [unit.cost or 1e-9 for unit in units]
    for attempt in range(_REBREEDS):
        child = {unit: _combine(mating, unit, [parent[unit] for parent in parents], weight, rng) for unit in units}
        if attempt or mating.then_mutate or mating.kind == "mutate":
            unit = rng.choices(units, heat)[0]
            child[unit] = unit.nudged(child[unit], rng, radius=1 + attempt // 6 + (rng.random() < 0.3))
        workable = all(setting in unit.costs or unit.admits(setting) for unit, setting in child.items())
        if workable and (proposal := tuner.propose(origin, child, seen, mating.parents)):
            return proposal
    return None


def _settings(tuner: Tuner, owner: Tuner | None, parent: Trial) -> Settings:
    """A parent's values for a tuner's knobs. One of another structure lends those that have the same names."""
    values = owner.values_of(parent) if owner else None
    by_id = dict(zip((knob.id for knob in owner.space.knobs), values, strict=True)) if owner and values else {}
    settings = {}
    for unit in tuner.units:
        lent = [by_id.get(knob.id) for knob in unit.knobs]
        options = zip(lent, unit.ladders, unit.filled(unit.best), strict=True)
        settings[unit] = tuple(value if value in ladder else best for value, ladder, best in options)
    return settings


def _combine(mating: Mating, unit: Unit, parents: list[Values], weight: float, rng: random.Random) -> Values:
    if mating.kind == "fresh":
        return unit.scattered(rng)
    if mating.kind == "differ":
        return tuple(
            _differ(unit, index, values, weight, rng) for index, values in enumerate(zip(*parents, strict=True))
        )
    return tuple(rng.choice(values) for values in zip(*parents, strict=True))


def _differ(unit: Unit, index: int, values: Values, weight: float, rng: random.Random) -> Value:
    """target + weight x (best - random), in rungs. Rounding at random keeps half steps from vanishing."""
    target, best, other = (unit.rung(index, value) for value in values)
    return unit.at_rung(index, math.floor(target + weight * (best - other) + rng.random()))


def shrink(failed: Trial, seen: Seen) -> Proposal | None:
    """Halve the largest tile, and drop a pipeline stage, of the kernels that did not fit the device."""
    if failed.candidate is None or failed.failure is None:
        return None
    space = space_of(failed.candidate.source)
    values = dict(zip(space.knobs, space.read(failed.candidate.source) or (), strict=False))
    suspects = [knob for knob in values if any(kernel in failed.failure.detail for kernel in knob.kernels)]
    suspects = suspects or [knob for knob in values if knob.feeds_dot] or list(values)
    for site in dict.fromkeys(knob.site for knob in suspects):
        for kind in ("block", "stages"):
            smaller = {}
            for knob in (knob for knob in suspects if knob.site == site and knob.kind == kind):
                ladder = ranges.ladder(knob, gpu=True, current=values[knob])
                if values[knob] in ladder[1:]:
                    smaller[knob] = ladder[ladder.index(values[knob]) - 1]
            if smaller:
                largest = max(smaller, key=lambda knob: ranges.size(values[knob]))
                values[largest] = smaller[largest]
    source = space.render(tuple(values.values())) if values else failed.candidate.source
    return None if seen(source) else Proposal("knobs:shrink", (failed,), source, structure=space.structure)
