"""Trials, tokens and dollars. Each is reserved before it is spent, so that concurrency cannot overshoot it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio

from kopt.config.settings import Settings
from kopt.engine.interfaces import LLMsGone, Proposer, SearchOver
from kopt.engine.waiting import Changes
from kopt.errors import InputError
from kopt.records import Request, Usage
from kopt.store import Spend

# A reply with less room than this, or than replies have needed on average, would be paid for and cut off.
LEAST_USEFUL_TOKENS = 256


class TrialBudget:
    def __init__(self, limit: int | None, finished: int) -> None:
        self._limit = math.inf if limit is None else limit
        self._reserved = 0
        self._changes = Changes()
        self.finished = finished

    @property
    def is_spent(self) -> bool:
        return self.finished >= self._limit

    async def reserve(self) -> None:
        # An attempt in flight may breed nothing and give its place back, so a full budget is not yet a spent one.
        await self._changes.until(lambda: self.is_spent or self.finished + self._reserved < self._limit)
        if self.is_spent:
            raise SearchOver("the trials are spent")
        self._reserved += 1

    def release(self) -> None:
        self._reserved -= 1
        self._changes.announce()


def require_prices(settings: Settings, proposer: Proposer) -> None:
    if settings.max_cost is None:
        return
    for llm in proposer.llms:
        if proposer.worst_case(Request("", "", llm)).cost_usd is None:
            raise InputError(
                f"--max-cost needs the price of {llm}, which is not known. Give it in kopt.toml, or use --token-budget."
            )


class SpendBudget:
    """The campaign's tokens and dollars, over all its tasks and runs."""

    def __init__(self, settings: Settings, spent: Spend, known_cost_usd: float) -> None:
        self._token_limit = math.inf if settings.token_budget is None else settings.token_budget
        self._cost_limit = math.inf if settings.max_cost is None else settings.max_cost
        self._known_cost_usd = known_cost_usd
        self._reservations: list[Usage] = []
        self._turn = anyio.Lock(fast_acquire=True)
        self._changes = Changes()
        self.spent = spent

    def charge(self, usage: Usage) -> None:
        self.spent += Spend.of(usage)
        self._known_cost_usd += usage.cost_usd or 0.0

    @asynccontextmanager
    async def reserve(self, request: Request, worst_case: Callable[[Request], Usage]) -> AsyncIterator[Request]:
        """Hold the most that the request can cost. Yields it, with a lower `max_tokens` if only that fits.

        Raises `LLMsGone` when no useful request fits.
        """
        async with self._turn:
            reservation = worst_case(request)
            # Requests mostly cost far less than their worst case, so waiting for them makes room.
            await self._changes.until(lambda: not self._reservations or not self._exceeded_by(reservation))
            if self._exceeded_by(reservation):
                request = self._shrink(request, worst_case)
                reservation = worst_case(request)
            self._reservations.append(reservation)
        try:
            yield replace(request, max_tokens=reservation.output_tokens)  # the LLM's limit may rise meanwhile
        finally:
            self._reservations.remove(reservation)
            self._changes.announce()

    def _exceeded_by(self, usage: Usage) -> str | None:
        """The flag of the limit that it would pass."""
        held = [usage, *self._reservations]
        if self.spent.tokens + sum(each.input_tokens + each.output_tokens for each in held) > self._token_limit:
            return "--token-budget"
        if self._known_cost_usd + sum(each.cost_usd or 0.0 for each in held) > self._cost_limit:
            return "--max-cost"
        return None

    def _shrink(self, request: Request, worst_case: Callable[[Request], Usage]) -> Request:
        def exceeded_at(max_tokens: int) -> str | None:
            return self._exceeded_by(worst_case(replace(request, max_tokens=max_tokens)))

        most = worst_case(request).output_tokens
        least = min(most, max(LEAST_USEFUL_TOKENS, self.spent.output_tokens // max(self.spent.calls, 1)))
        if flag := exceeded_at(least):
            raise LLMsGone(f"What is left of {flag} does not cover another request.")
        sizes = range(least, most + 1)
        first_too_large = bisect_left(sizes, True, key=lambda size: exceeded_at(size) is not None)
        return replace(request, max_tokens=sizes[first_too_large - 1])
