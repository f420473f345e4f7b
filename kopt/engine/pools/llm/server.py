"""One server's keys and health. Requests wait here for their turn, and report here how they fared."""

from __future__ import annotations

import math
from collections.abc import Sequence

import anyio

from kopt.config.llm import LLMSettings
from kopt.engine.log import log
from kopt.engine.pools.llm.faults import Fault, Kind
from kopt.engine.pools.llm.keys import Key, KeyLease, KeyPool, Unusable, backoff
from kopt.engine.pools.llm.providers import KeySource

_FAILURES_OF_AN_OUTAGE = 4
_STRIKES_TO_PARK = 3
# A server that has never answered is more likely a wrong address than an outage.
_FIRST_CONTACT_S = 30.0


class Server:
    def __init__(self, address: str, sources: Sequence[KeySource], settings: LLMSettings) -> None:
        self.address = address
        self.pool = KeyPool(sources, settings)
        self.has_answered = False
        self._settings = settings
        self._change = anyio.Event()
        self._failures = 0  # in a row
        self._last_failure = ""
        self._down_since: float | None = None
        self._probe: KeyLease | None = None
        self._probes = 0
        self._next_probe = 0.0

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    async def turn(self, tokens: int, avoid: Sequence[Key] = ()) -> KeyLease:
        """Wait for a key. In an outage, one request at a time goes ahead as a probe. Raises `Unusable`."""
        while True:
            now = anyio.current_time()
            outcome = self._paused_until(now) or self.pool.take(tokens, now, avoid)
            if isinstance(outcome, KeyLease):
                self._probe = outcome if self.is_down else None
                return outcome
            with anyio.move_on_after(outcome - now):
                await self._change.wait()

    def _paused_until(self, now: float) -> float | None:
        if self._down_since is None:
            return None
        if self._probe:
            return math.inf
        patience_s = self._settings.outage_s if self.has_answered else min(self._settings.outage_s, _FIRST_CONTACT_S)
        if now >= self._down_since + patience_s:
            raise Unusable(f"{self.address} has failed for {now - self._down_since:.0f} s ({self._last_failure})")
        return min(self._next_probe, self._down_since + patience_s) if now < self._next_probe else None

    def answering(self, lease: KeyLease) -> None:
        """A reply has begun to arrive."""
        lease.key.strikes = 0
        self.has_answered = True
        self._up()

    def _up(self) -> None:
        self._failures = 0
        if self.is_down:
            log.info("outage_over", server=self.address)
            self._down_since, self._probe, self._probes = None, None, 0
            self._announce()

    def finished(self, lease: KeyLease, tokens: int, fault: Fault | None) -> None:
        """The fault's message must be free of keys."""
        self.pool.give_back(lease, tokens)
        if fault and fault.kind is Kind.TRANSIENT:
            self._failed(lease, fault)
        elif fault:
            self._up()
            self._refused(lease.key, fault)
        if self._probe is lease:
            self._probe = None
        self._announce()

    def _failed(self, lease: KeyLease, fault: Fault) -> None:
        now = anyio.current_time()
        self._failures += 1
        self._last_failure = fault.message
        if fault.wait_s:
            lease.key.cool(now + fault.wait_s)
        begins = not self.is_down and self._failures >= _FAILURES_OF_AN_OUTAGE
        if begins:
            log.warning("outage", server=self.address, error=fault.message)
            self._down_since = now
        if begins or self._probe is lease:
            self._probes += 1
            self._next_probe = now + max(fault.wait_s or 0.0, backoff(2 * self._settings.backoff_s, self._probes))

    def _refused(self, key: Key, fault: Fault) -> None:
        now = anyio.current_time()
        if fault.kind is Kind.RATE_LIMIT:
            # Requests that were sent together are refused together, which is one refusal.
            key.strikes += key.limits[0].cool_until <= now
            key.cool(now + (fault.wait_s or backoff(self._settings.backoff_s, max(1, key.strikes))))
        elif key.trouble(now):
            return
        elif fault.kind is Kind.REVOKED:
            key.dropped_for = f"was refused ({fault.message})"
        elif fault.kind is Kind.NO_CREDIT:
            key.park(now + self._settings.park_s, f"is out of credit ({fault.message})", with_account=True)
        elif fault.kind is Kind.FORBIDDEN:
            key.strikes += 1
            if key.strikes >= _STRIKES_TO_PARK:
                key.park(now + self._settings.park_s, f"is not allowed ({fault.message})", with_account=False)
        if trouble := key.trouble(now):
            log.warning("key_dropped" if key.dropped_for else "key_parked", which=key.label, why=trouble)

    def _announce(self) -> None:
        self._change.set()
        self._change = anyio.Event()
