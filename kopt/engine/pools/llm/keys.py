"""Decides which key, if any, may send now. It does no I/O and no waiting: the caller passes the time in."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from kopt.config.llm import LLMSettings
from kopt.engine.pools.llm.providers import KeySource

_MINUTE = 60.0
_LONGEST_BACKOFF_S = 30.0


def backoff(first_s: float, failures: int) -> float:
    return min(_LONGEST_BACKOFF_S, first_s * 2 ** min(failures - 1, 20)) * random.uniform(0.5, 1.0)


class Unusable(Exception):
    """An LLM cannot be asked, and waiting will not mend it."""


@dataclass(eq=False)
class KeyLease:
    key: Key
    started: float
    tokens: int  # an estimate at first, and the real count once it is over


@dataclass(eq=False)
class RateLimits:
    """The limits of one key, or of an account."""

    concurrency: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    in_flight: int = 0
    cool_until: float = -math.inf
    parked_until: float = -math.inf
    parked_for: str = ""
    recent: deque[KeyLease] = field(default_factory=deque)

    def free_at(self, tokens: int, now: float) -> float:
        """When it admits a request of this size. Infinite if one has to end first."""
        while self.recent and self.recent[0].started + _MINUTE <= now:
            self.recent.popleft()
        if self.concurrency and self.in_flight >= self.concurrency:
            return math.inf
        moment = max(now, self.cool_until, self.parked_until)
        if self.requests_per_minute and len(self.recent) >= self.requests_per_minute:
            moment = max(moment, self.recent[-self.requests_per_minute].started + _MINUTE)
        if self.tokens_per_minute:
            excess = sum(each.tokens for each in self.recent) + tokens - self.tokens_per_minute
            for each in self.recent:
                if excess > 0:
                    excess -= each.tokens
                    moment = max(moment, each.started + _MINUTE)
        return moment


@dataclass(eq=False)
class Key:
    secret: str = field(repr=False)  # empty for a server that is asked without one
    label: str
    limits: tuple[RateLimits, ...]  # its own, then its account's
    dropped_for: str = ""
    strikes: int = 0  # refusals since its last reply
    last_turn: int = 0

    def trouble(self, now: float) -> str:
        parked = (each.parked_for for each in self.limits if each.parked_until > now)
        return self.dropped_for or next(parked, "")

    def cool(self, until: float) -> None:
        for each in self.limits:
            each.cool_until = max(each.cool_until, until)

    def park(self, until: float, why: str, *, with_account: bool) -> None:
        for each in self.limits if with_account else self.limits[:1]:
            each.parked_until, each.parked_for = until, why


class KeyPool:
    def __init__(self, sources: Sequence[KeySource], settings: LLMSettings) -> None:
        self._longest_wait_s = max(settings.outage_s, _MINUTE)
        self._turns = 0
        self.keys: list[Key] = []
        for source in sources or [KeySource("", ("",))]:
            account = source.account
            shared = (
                [RateLimits(account.concurrency, account.requests_per_minute, account.tokens_per_minute)]
                if account
                else []
            )
            for number, secret in enumerate(source.keys, 1):
                own = RateLimits(
                    settings.key_concurrency, settings.key_requests_per_minute, settings.key_tokens_per_minute
                )
                label = f"key {number} of {source.variable}" if secret else "a request with no key"
                self.keys.append(Key(secret, label, (own, *shared)))

    def take(self, tokens: int, now: float, avoid: Sequence[Key] = ()) -> KeyLease | float:
        """The least busy key that is free, or else the time at which to ask again. Raises `Unusable`."""
        usable = [key for key in self.keys if not key.trouble(now)]
        if not usable:
            troubles = [f"{key.label} {key.trouble(now)}" for key in self.keys]
            raise Unusable("no usable key is left: " + "; ".join(troubles[:3]) + ("; ..." if troubles[3:] else ""))
        usable = [key for key in usable if key not in avoid] or usable
        moments = {key: max(each.free_at(tokens, now) for each in key.limits) for key in usable}
        soonest = min(moments.values())
        if now + self._longest_wait_s < soonest < math.inf and math.inf not in moments.values():
            raise Unusable(f"every key is told to wait for {soonest - now:.0f} s or more")
        if soonest > now:
            return soonest
        free = (key for key in usable if moments[key] <= now)
        key = min(free, key=lambda key: (key.limits[0].in_flight, key.last_turn))
        self._turns += 1
        key.last_turn = self._turns
        lease = KeyLease(key, now, tokens)
        for each in key.limits:
            each.in_flight += 1
            each.recent.append(lease)
        return lease

    def give_back(self, lease: KeyLease, tokens: int) -> None:
        lease.tokens = tokens
        for each in lease.key.limits:
            each.in_flight -= 1
