"""Which members of a shard breed, and where their child goes."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Literal

from kopt.config.search import SearchSettings
from kopt.engine.search.population import Shard
from kopt.records import Trial

Method = Literal["hill", "ga", "de"]


@dataclass(frozen=True)
class Mating:
    """`fresh` has no parent, `mutate` one, `cross` two, and `differ` three: the target, the best and a random one."""

    kind: Literal["fresh", "mutate", "cross", "differ"]
    parents: tuple[Trial, ...] = ()
    then_mutate: bool = False
    slot: int | None = None  # that the child competes for


def choose(method: Method, shard: Shard, config: SearchSettings, rng: random.Random) -> Mating:
    """A shard too small for its method falls back on one that needs fewer parents."""
    members = shard.members
    if shard.fresh or not members:
        shard.fresh = max(0, shard.fresh - 1)
        return Mating("fresh")
    if shard.forced and len(members) > 1:
        shard.forced -= 1
        return Mating("cross", tuple(rng.sample(shard.top(max(2, config.stall_top)), 2)), then_mutate=True)
    if method == "de" and len(members) > 2:
        slot = shard.next_slot()
        target, best = members[slot], shard.top(1)[0]
        other = rng.choice([member for member in members if member is not target and member is not best])
        return Mating("differ", (target, best, other), slot=slot)
    if method == "ga" and len(members) > 1:
        first = shard.tournament(rng, config.tournament)
        second = shard.tournament(rng, config.tournament, without=first)
        return Mating("cross", (first, second), then_mutate=rng.random() < config.mutation_rate)
    top = shard.top(config.hill_size)
    return Mating("mutate", (top[shard.next_slot() % len(top)],))


def place(method: Method, shard: Shard, mating: Mating | None, child: Trial) -> None:
    if mating is not None and mating.slot is not None:
        shard.challenge(mating.slot, child)
    elif method == "ga":
        shard.replace_oldest(child)
    else:
        shard.keep_best(child)
