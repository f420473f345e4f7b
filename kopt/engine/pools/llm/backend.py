"""What the pool needs of an LLM, however it is reached."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import anyio

from kopt.engine.interfaces import SearchOver
from kopt.records import Reply, Request


@dataclass
class Ticket:
    """One request in the pool."""

    name: str
    is_withdrawn: bool = False
    _wait: anyio.CancelScope | None = None

    def withdraw(self) -> None:
        self.is_withdrawn = True
        if self._wait:
            self._wait.cancel()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait in which nothing is being paid for, so that withdrawing ends it with `SearchOver`."""
        if not self.is_withdrawn:
            with anyio.CancelScope() as self._wait:
                yield
            was_cut_short, self._wait = self._wait.cancelled_caught, None
            if not was_cut_short:
                return
        raise SearchOver("the request was withdrawn before it could be sent")


class Backend(Protocol):
    async def ask(self, request: Request, max_tokens: int, ticket: Ticket) -> Reply:
        """Raises `Unusable`. The reply's error is free of keys; its text may not be."""


def as_text(request: Request) -> str:
    """A request for readers that have no notion of a system prompt."""
    return "\n\n".join(filter(None, (request.system, request.prompt))) + "\n"
