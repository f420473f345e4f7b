"""What flows through the pipeline: a shard and an operator at first, a trial at the end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import anyio

from kopt.engine.interfaces import Operator, Proposal, SearchOver
from kopt.engine.state.gauges import Gauge
from kopt.records import Candidate, Failure, Measurement, Reply, Trial

if TYPE_CHECKING:
    from kopt.engine.state.search import Search


@dataclass(eq=False)
class Job:
    search: Search
    key: str
    uses_llm: bool
    operator: Operator | None = None  # None where the proposal is given
    shard: Any = None
    is_advice: bool = False  # it ends with its reply, and is no trial
    is_first_seed: bool = False  # of the first rank, and so a likely winner

    # What the stages fill in
    is_started: bool = False
    proposal: Proposal | None = None
    is_paid_for: bool = False  # giving it up now would waste a reply
    reply: Reply | None = None
    reply_stored_at: int = 0  # the store's count of changes, once it held the reply
    candidate: Candidate | None = None
    fingerprint: str | None = None
    is_duplicate: bool = False
    has_reached_device: bool = False
    outcome: Measurement | Failure | None = None

    # How it ends
    trial: Trial | None = None
    refusal: SearchOver | None = None
    holdings: ExitStack = field(default_factory=ExitStack)  # its claims, given back at its end
    ended: anyio.Event = field(default_factory=anyio.Event)
    _scope: anyio.CancelScope | None = None
    _gauge: Gauge | None = None

    @property
    def name(self) -> str:
        """Unique in the campaign, and the same after a resume."""
        return f"{self.search.task.name}/{self.key}"

    @property
    def is_knob_move(self) -> bool:
        """It costs nothing to breed again, so it yields to replies and seeds."""
        return not self.uses_llm and (self.proposal is None or bool(self.proposal.parents))

    @property
    def outlasts_silence(self) -> bool:
        """Whether its prompt is still left in a mailbox that has gone quiet, as is one that follows from a reply."""
        return getattr(self.operator, "outlasts_silence", False)

    @property
    def has_verdict(self) -> bool:
        return self.outcome is not None or self.is_duplicate

    def count_in(self, gauge: Gauge | None) -> None:
        """Leave the queue or the slot that it is counted in, for another."""
        if self._gauge:
            self._gauge.add(-1)
        self._gauge = gauge
        if gauge:
            gauge.add(1)

    @contextmanager
    def being_worked_on(self) -> Iterator[None]:
        """A refusal, raised inside or sent by `abandon`, stops the work and ends the job."""
        try:
            with anyio.CancelScope() as self._scope:
                yield
        except SearchOver as refusal:
            self.refusal = refusal
        finally:
            self._scope = None
        if self.refusal:
            self.end()

    def abandon(self, refusal: SearchOver) -> None:
        """End it without a trial, as soon as any work on it has unwound."""
        if self.ended.is_set():
            return
        self.refusal = refusal
        if self._scope:
            self._scope.cancel()
        else:
            self.end()

    def end(self) -> None:
        if not self.ended.is_set():
            self.count_in(None)
            self.holdings.close()
            self.ended.set()
