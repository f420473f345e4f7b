"""The knobs of one kernel, or of kernels that share a knob, and what their settings have cost."""

from __future__ import annotations

import math
import random
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product, zip_longest

from kopt.engine.search.knobs import Knob, Value, Values
from kopt.engine.search.tuning import ranges
from kopt.engine.search.tuning.ranges import Change, size
from kopt.engine.search.tuning.surrogate import most_promising

_FIRST_PRESETS = 4  # are tried in a row; later ones take turns with the surrogate's choices
_MODELLED = 48  # the settings that the surrogate sees, so that a choice costs the same however long the search
_OPTIONS = 96
_ENUMERABLE = 20_000
_REACH = {"block": 4.0, "warps": 4.0, "stages": 6.0, "count": 6.0}  # the distance over which times stay alike


class Unit:
    def __init__(
        self,
        knobs: Sequence[Knob],
        positions: Sequence[int],
        start: Values,
        presets: Mapping[str, list[dict[str, Value]]],
        gpu: bool,
    ) -> None:
        self.knobs = knobs
        self.positions = positions  # of its knobs among the structure's
        self.kernels = frozenset(kernel for knob in knobs for kernel in knob.kernels)
        self.ladders = [ranges.ladder(knob, gpu, value) for knob, value in zip(knobs, start, strict=True)]
        self.free = [index for index, values in enumerate(self.ladders) if len(values) > 1]
        self.first = self.best = start
        self.costs: dict[Values, float] = {}
        self.tried = {start}
        self.pending: set[Values] = set()
        self.stale = 0  # settings since the last gain
        self.borrowed = 0  # settings that the same kernel has had in another structure
        self.hint = start  # the best of those
        self.exhausted = not self.free
        self._gpu = gpu
        self._readings: dict[Values, tuple[float, ...]] = {}
        self._leaders: list[Values] = []
        self._recent: deque[Values] = deque(maxlen=_MODELLED // 2)
        self._too_large: list[Values] = []
        self._strikes: Counter[tuple[int, Value]] = Counter()
        self._proven: set[tuple[int, Value]] = set()
        by_site: dict[str, list[int]] = {}
        for index, knob in enumerate(knobs):
            by_site.setdefault(knob.site, []).append(index)
        self._sites = list(by_site.values())
        origin = self.filled(start)
        self._most_load = [max(1.0, ranges.load(knobs, origin, site, gpu)) for site in self._sites]
        self._openers = deque(self._opening_moves(origin, presets))

    @property
    def cost(self) -> float:
        return self.costs.get(self.best, 0.0)

    @property
    def gain(self) -> float:
        """Its cost at the start over its best."""
        return self.costs[self.first] / self.cost if self.first in self.costs else 1.0

    @property
    def promise(self) -> float:
        """From 1 for an untouched kernel towards 0: how much may still be gained."""
        if self.exhausted:
            return 0.0
        effort = (len(self.tried) - 1 + self.borrowed) / 4 + self.stale + len(self.pending)
        return 1 / math.sqrt(1 + effort * 3 / min(len(self.free) + 1, 6))

    def within(self, values: Values) -> Values:
        return tuple(values[position] for position in self.positions)

    def filled(self, setting: Values) -> Values:
        """An autotune list that is not pinned yet counts as its first configuration."""
        return tuple(knob.initial if value is None else value for knob, value in zip(self.knobs, setting, strict=True))

    def claim(self, setting: Values) -> None:
        if setting not in self.tried:
            self.tried.add(setting)
            self.pending.add(setting)

    def release(self, setting: Values) -> None:
        self.tried.add(setting)
        self.pending.discard(setting)
        if len(self.tried) > 2 * _ENUMERABLE:  # the study still knows them all
            self.tried = {self.first, setting, *self._leaders, *self.pending}
            self.costs = {each: cost for each, cost in self.costs.items() if each in self.tried}
            self._readings = {each: self._readings[each] for each in self.costs}

    def credit(self, setting: Values, cost: float) -> None:
        is_new, before = setting not in self.costs, self.cost
        readings = self._readings[setting] = (*self._readings.get(setting, ())[-4:], cost)
        self.costs[setting] = statistics.median(readings)
        if setting not in self._leaders:
            self._leaders.append(setting)
        self._leaders.sort(key=self.costs.__getitem__)
        del self._leaders[_MODELLED // 2 :]
        self.best = self._leaders[0]
        if is_new and before:
            self.stale = 0 if cost < 0.98 * before else self.stale + 1
        if is_new:
            self._recent.append(setting)
            self._proven.update(enumerate(setting))

    def blame(self, setting: Values, *, too_large: bool) -> None:
        self.stale += 1
        self._recent.append(setting)
        if too_large:
            failed = self.filled(setting)
            self._too_large = [failed, *(other for other in self._too_large if not self._covers(other, failed))]
        else:
            self._strikes.update(enumerate(setting))

    def admits(self, setting: Values) -> bool:
        """Whether nothing known so far rules it out."""
        suspect = any(self._strikes[pair] >= 2 and pair not in self._proven for pair in enumerate(setting))
        return not suspect and self._can_fit(setting)

    def suggest(self, rng: random.Random) -> Values | None:
        """The untried setting most worth a measurement, or None when there is none left."""
        if self.exhausted:
            return None
        if self.hint not in self.tried and not self._outgrows_failure(self.filled(self.hint)):
            return self.hint
        centre = self.filled(next((each for each in self._leaders if None not in each), self.best))
        while self._openers and (len(self.tried) <= _FIRST_PRESETS or len(self.tried) % 2):
            change = self._openers.popleft()
            setting = tuple(change.get(index, value) for index, value in enumerate(centre))
            if setting not in self.tried and not self._outgrows_failure(setting):
                return setting
        options = self._options(centre, rng) or self._leftovers(rng)
        known = [setting for setting in dict.fromkeys([*self._leaders, *self._recent]) if None not in setting]
        self.exhausted = not options
        if not options or not any(setting in self.costs for setting in known):
            return options[0] if options else None
        costs = [self.costs.get(setting, math.inf) for setting in known]
        pending = sorted(self.pending, key=repr)
        return options[most_promising(self._points(known), costs, self._points(pending), self._points(options))]

    def guess(self, rng: random.Random, steps: int) -> Values:
        """A neighbour of a good setting, at a hundredth of the cost of `suggest`. It may have been tried."""
        setting = rng.choice(self._leaders[:4] or [self.best])
        for _ in range(steps):
            setting = self.nudged(setting, rng, radius=rng.choice((1, 1, 2)))
        return setting if setting in self.costs or self.admits(setting) else self.best

    def nudged(self, setting: Values, rng: random.Random, radius: int) -> Values:
        """A setting a few rungs away, in one to three knobs."""
        values = list(self.filled(setting))
        for index in rng.sample(self.free, min(len(self.free), rng.choice((1, 1, 2, 2, 3)))):
            steps = rng.randint(1, radius) * rng.choice((-1, 1))
            values[index] = self.at_rung(index, self.rung(index, values[index]) + steps)
        return tuple(values)

    def scattered(self, rng: random.Random) -> Values:
        return tuple(rng.choice(values) for values in self.ladders)

    def rung(self, index: int, value: Value) -> int:
        values = self.ladders[index]
        return values.index(value if value in values else ranges.nearest(values, size(value)))

    def at_rung(self, index: int, rung: int) -> Value:
        return self.ladders[index][min(max(rung, 0), len(self.ladders[index]) - 1)]

    def _opening_moves(self, start: Values, presets: Mapping[str, list[dict[str, Value]]]) -> list[Change]:
        by_site = []
        for site in self._sites:
            names = {self.knobs[index].name: index for index in site if index in self.free}
            listed = presets.get(self.knobs[site[0]].site, [])
            changes = [{names[name]: value for name, value in preset.items() if name in names} for preset in listed]
            if len(changes) < 2:
                changes += self._fitting(start, ranges.opening_moves(self.knobs, self.ladders, start, site, self._gpu))
            by_site.append(changes)
        together = zip_longest(*by_site, fillvalue={})
        return [{index: value for change in changes for index, value in change.items()} for changes in together]

    def _fitting(self, start: Values, changes: list[Change]) -> list[Change]:
        return [each for each in changes if self._can_fit(tuple(each.get(*pair) for pair in enumerate(start)))]

    def _can_fit(self, setting: Values) -> bool:
        loads = (ranges.load(self.knobs, setting, site, self._gpu) for site in self._sites)
        within = all(load <= most for load, most in zip(loads, self._most_load, strict=True))
        return within and not self._outgrows_failure(setting)

    def _outgrows_failure(self, setting: Values) -> bool:
        return any(self._covers(setting, failed) for failed in self._too_large)

    def _covers(self, setting: Values, other: Values) -> bool:
        sized = [index for index in self.free if self.knobs[index].kind in ("block", "stages")]
        return bool(sized) and all(size(setting[index]) >= size(other[index]) for index in sized)

    def _options(self, centre: Values, rng: random.Random) -> list[Values]:
        """Long steps while gains come easily, then short ones, and longer again once those are used up."""
        centres = [centre, centre, *self._leaders[:3]]
        for radius in (2 if self.stale < 3 or len(self.tried) < 8 else 1, 2, 4):
            nearby = dict.fromkeys(self.nudged(rng.choice(centres), rng, radius) for _ in range(_OPTIONS))
            options = [setting for setting in nearby if setting not in self.tried and self.admits(setting)]
            if len(options) >= 4 or (options and radius == 4):
                return options
        return []

    def _leftovers(self, rng: random.Random) -> list[Values]:
        settings: Iterable[Values] = product(*self.ladders)
        if math.prod(map(len, self.ladders)) > _ENUMERABLE:
            settings = (self.scattered(rng) for _ in range(20 * _OPTIONS))
        return list(islice((each for each in settings if each not in self.tried and self.admits(each)), _OPTIONS))

    def _points(self, settings: Iterable[Values]) -> list[list[float]]:
        """A setting's rungs, with the size of each tile and a warp's share of it, which often matter more."""
        points = []
        for setting in settings:
            point = [self.rung(index, setting[index]) / _REACH[self.knobs[index].kind] for index in self.free]
            for site in self._sites:
                elements = ranges.tile_size(self.knobs, setting, site)
                point.append(math.log2(elements) / 6)
                if self._gpu:
                    point.append(math.log2(elements / ranges.warps(self.knobs, setting, site)) / 6)
            points.append(point)
        return points
