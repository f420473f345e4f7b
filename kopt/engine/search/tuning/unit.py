"""The knobs of one kernel, or of kernels that share a knob, and what their settings have cost."""

from __future__ import annotations

import math
import random
import statistics
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice, product, zip_longest

from kopt.engine.search.knobs import Knob, Value, Values
from kopt.engine.search.tuning import ranges
from kopt.engine.search.tuning.ranges import Change, size
from kopt.engine.search.tuning.surrogate import most_promising

_FIRST_PRESETS = 8  # are tried in a row; later ones take turns with the surrogate's choices
_NEAR = 1.15  # of the best time
_HINTS = 3
_NOTED = 64  # the settings that a later run is told of
_MODELLED = 48  # the settings that the surrogate sees, so that a choice costs the same however long the search
_OPTIONS = 96
_ENUMERABLE = 20_000
_REMEMBERED = 2 * _ENUMERABLE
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
        self.launchers: frozenset[str] = frozenset()  # host functions whose whole work its knobs govern
        self.identity: tuple[str, ...] = ()  # the same for the same kernel in another structure
        self.first_guess = 0.0  # its cost until a sweep has timed it
        self.best = start
        self.costs: dict[Values, float] = {}
        self.at_points: dict[Values, tuple[float, ...]] = {}  # the parts of a cost
        self.tried = {start}
        self.accepted = {start}  # the settings that a trial has passed with
        self.pending: set[Values] = set()
        self.stale = 0  # settings since the last gain
        self.hints: list[Values] = []  # to be timed first: good settings from trials, other structures and earlier runs
        self.hinted_share = 1.0  # of its cost, what the best of those is known to leave
        self.exhausted = not self.free
        self._gpu = gpu
        self._readings: dict[Values, tuple[float, ...]] = {}
        self._leaders: list[Values] = []
        self._recent: deque[Values] = deque(maxlen=_MODELLED // 2)
        self._failed: set[Values] = set()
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
        return self.costs.get(self.best, self.first_guess)

    @property
    def promise(self) -> float:
        """From 1 for an untouched kernel towards 0: how much may still be gained."""
        if self.exhausted:
            return 0.0
        effort = (len(self.tried) - 1) / 4 + self.stale + len(self.pending)
        return 1 / math.sqrt(1 + effort * 3 / min(len(self.free) + 1, 6))

    @property
    def is_settled(self) -> bool:
        """Whether so many settings in a row have gained nothing that more are unlikely to."""
        return not self.hints and (self.exhausted or self.stale >= 4 + 3 * len(self.free))

    def near_best(self, within: float | None = None) -> list[Values]:
        """The runners-up, fastest first."""
        return [each for each in self._leaders[1:] if self.costs[each] <= (within or _NEAR) * self.cost]

    def best_at(self, point: int) -> Values:
        return min(self.at_points, key=lambda setting: self.at_points[setting][point])

    def within(self, values: Values) -> Values:
        return tuple(values[position] for position in self.positions)

    def filled(self, setting: Values) -> Values:
        """An autotune list that is not pinned yet counts as its first configuration."""
        return tuple(knob.initial if value is None else value for knob, value in zip(self.knobs, setting, strict=True))

    def claim(self, setting: Values) -> None:
        self.tried.add(setting)
        self.pending.add(setting)

    def release(self, setting: Values) -> None:
        self.tried.add(setting)
        self.pending.discard(setting)
        if len(self.tried) > _REMEMBERED:  # the study still knows every trial
            self.tried = {setting, *self._leaders, *self.pending}
            self.accepted &= self.tried
            self._failed.clear()
            self._keep_only(self.tried)

    def accept(self, setting: Values, *, leads: bool) -> None:
        """A trial with this setting has passed."""
        self.accepted.add(setting)
        if leads and not self.costs:
            self.best = setting
        elif leads and setting not in self.costs:
            self.hints = [setting, *(each for each in self.hints if each != setting)][:_HINTS]

    def credit(self, setting: Values, cost: float, at_points: tuple[float, ...] = ()) -> None:
        if setting in self._failed:
            return
        is_new, before = setting not in self.costs, self.costs.get(self.best)
        readings = self._readings[setting] = (*self._readings.get(setting, ())[-4:], cost)
        self.costs[setting] = statistics.median(readings)
        if len(at_points) > 1:
            self.at_points[setting] = at_points
        self._rank({*self._leaders, setting})
        self.hints = [each for each in self.hints if each != setting]
        self.hinted_share = self.hinted_share if self.hints else 1.0
        if is_new and before:
            self.stale = 0 if cost < 0.98 * before else self.stale + 1
        if is_new:
            self._recent.append(setting)
            self._proven.update(enumerate(setting))

    def blame(self, setting: Values, *, too_large: bool) -> None:
        self.release(setting)
        self.stale += 1
        self._recent.append(setting)
        self._failed.add(setting)
        if setting in self.costs:  # it was fast, and the judge has found it wrong
            self._keep_only(self.costs.keys() - {setting})
        if too_large:
            failed = self.filled(setting)
            self._too_large = [failed, *(other for other in self._too_large if not self._covers(other, failed))]
        else:
            self._strikes.update(enumerate(setting))

    def retire(self) -> None:
        self.first_guess, self.exhausted, self.hints = 0.0, True, []

    def learn(self, leaders: Sequence[Values], tried: Iterable[Values], stale: int) -> None:
        """From the same kernel's tuning elsewhere. Only the leaders are timed again here."""
        known = (self.costs, self._failed, self.pending, [self.best])
        self.hints = [each for each in leaders[:_HINTS] if not any(each in settings for settings in known)]
        self.tried.update(tried)
        self.stale = stale

    def learn_from(self, twin: Unit) -> None:
        if twin.costs and len(twin.tried) > len(self.tried):
            self.learn(twin._leaders, twin.tried, twin.stale)
            self.hinted_share = twin.cost / twin.costs.get(self.best, twin.cost) if self.hints else 1.0

    def notes(self) -> tuple[list[Values], list[Values], int]:
        """The arguments of `learn`, for a later run."""
        return self._leaders[:_HINTS], [*dict.fromkeys([*self._leaders, *self._recent])][:_NOTED], self.stale

    def _rank(self, settings: Iterable[Values]) -> None:
        self._leaders = sorted(settings, key=lambda each: (self.costs[each], repr(each)))[: _MODELLED // 2]
        self.best = self._leaders[0] if self._leaders else next(iter(self.accepted), self.best)

    def _keep_only(self, settings: Collection[Values]) -> None:
        self.costs = {each: cost for each, cost in self.costs.items() if each in settings}
        self.at_points = {each: parts for each, parts in self.at_points.items() if each in self.costs}
        self._readings = {each: self._readings[each] for each in self.costs}
        self._rank(self.costs)

    def admits(self, setting: Values) -> bool:
        """Whether nothing known so far rules it out."""
        suspect = any(self._strikes[pair] >= 2 and pair not in self._proven for pair in enumerate(setting))
        return not suspect and self._can_fit(setting)

    def suggest(self, rng: random.Random) -> Values | None:
        """The untried setting most worth a measurement, or None when there is none left."""
        if self.hints:
            return self.hints.pop(0)
        if self.exhausted:
            return None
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
        pending = sorted((each for each in self.pending if None not in each), key=repr)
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
