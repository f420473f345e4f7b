"""Shards of accepted trials. There is no barrier: each child is placed as it arrives."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable

from kopt.config.search import SearchSettings
from kopt.records import Trial

_SMALLEST_SHARD = 4  # a target, the best and another, with one to spare


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Fastest first, and of equals the earliest."""
    return sorted(trials, key=lambda trial: (-trial.score, trial.number))


def structure(trial: Trial) -> str:
    return trial.candidate.structure if trial.candidate else ""


class Shard:
    def __init__(self, capacity: int, elite_share: float = 0.0, *, distinct: bool = False) -> None:
        self.capacity = capacity
        self.members: list[Trial] = []  # a member's index is its slot
        self.forced = 0  # children still owed to a stall: crossed and mutated from the top few
        self.fresh = 0  # children still owed to a restart: bred from no parent
        self.stale = 0  # children since its best last improved
        self.stalls = 0
        self._elite_share = elite_share
        self._distinct = distinct  # one member a structure, so that knob variants cannot crowd out new code
        self._turn = -1

    @property
    def best_score(self) -> float:
        return max((member.score for member in self.members), default=0.0)

    def top(self, count: int) -> list[Trial]:
        return ranked(self.members)[:count]

    def elites(self) -> list[Trial]:
        return self.top(max(1, math.ceil(self._elite_share * self.capacity)))

    def next_slot(self) -> int:
        """Every member in turn."""
        self._turn += 1
        return self._turn % len(self.members)

    def tournament(self, rng: random.Random, size: int, without: Trial | None = None) -> Trial:
        entrants = [member for member in self.members if member is not without] or self.members
        return ranked(rng.sample(entrants, min(size, len(entrants))))[0]

    def keep_best(self, child: Trial) -> None:
        if not self._fits(child):
            self.challenge(self.members.index(ranked(self.members)[-1]), child)

    def replace_oldest(self, child: Trial) -> None:
        """Every child gets a place, at the cost of the oldest member that is not an elite."""
        if self._fits(child):
            return
        elites = {elite.number for elite in self.elites()}
        ages = {slot: member.number for slot, member in enumerate(self.members) if member.number not in elites}
        if ages:
            self.members[min(ages, key=ages.__getitem__)] = child
        else:
            self.keep_best(child)

    def challenge(self, slot: int, child: Trial) -> None:
        """The child competes with whoever holds the slot now."""
        if not self._fits(child) and child.score > self.members[slot % len(self.members)].score:
            self.members[slot % len(self.members)] = child

    def refresh(self, variant: Trial) -> bool:
        """Take a better tuning of a member. False if it has no counterpart here."""
        for slot, member in enumerate(self.members):
            if member.number == variant.number or (self._distinct and structure(member) == structure(variant)):
                if variant.score > member.score:
                    self.members[slot] = variant
                return True
        return False

    def _fits(self, child: Trial) -> bool:
        """Place a child that displaces nobody."""
        if self.refresh(child):
            return True
        if len(self.members) >= self.capacity:
            return False
        self.members.append(child)
        return True


class Population:
    def __init__(self, size: int, config: SearchSettings, *, distinct: bool = False) -> None:
        count = max(1, min(config.shards, size // _SMALLEST_SHARD))
        capacities = [size // count + (index < size % count) for index in range(count)]
        self.shards = [Shard(capacity, config.elite_share, distinct=distinct) for capacity in capacities]
        self._config = config
        self._largest = 2 * capacities[0]
        self._children = 0

    def admit(self, trial: Trial) -> None:
        """Offer every shard a trial that none of them bred."""
        for shard in self.shards:
            shard.keep_best(trial)

    def count_child(self, shard: Shard, *, improved: bool) -> None:
        self._children += 1
        shard.stale += 1
        if improved:
            shard.stale = shard.stalls = 0
        elif shard.stale >= self._config.stall_trials:
            self._unstick(shard)
        if self._children % self._config.trade_every == 0:
            self._trade()

    def _trade(self) -> None:
        offers = [shard.elites() for shard in self.shards]
        for index, shard in enumerate(self.shards):
            for elite in offers[index - 1]:
                shard.keep_best(elite)

    def _unstick(self, shard: Shard) -> None:
        shard.stale = 0
        shard.stalls += 1
        if shard.stalls % 2:
            shard.forced = self._config.stall_top
            return
        shard.fresh = self._config.stall_top
        if shard is max(self.shards, key=lambda each: each.best_score):  # it holds the best trial, so it stays
            shard.capacity = min(self._largest, shard.capacity + self._config.stall_top)
        else:
            shard.members.clear()
