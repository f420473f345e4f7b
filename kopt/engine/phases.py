"""What a task is waiting for while it is set up and its baselines are built, for the progress display."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio

QUEUED = "waiting for its turn"
_current: ContextVar[Phases | None] = ContextVar("kopt_phases", default=None)


class Phases:
    def __init__(self) -> None:
        self.name = ""  # empty outside the set-up
        self.spent_s: dict[str, float] = {}
        self._since = 0.0

    @property
    def elapsed_s(self) -> float:
        return anyio.current_time() - self._since if self.name else 0.0

    @contextmanager
    def listening(self, first: str = "setting up") -> Iterator[None]:
        """Follow the `enter_phase` calls that are made from here, and from tasks that start here."""
        token = _current.set(self)
        self.enter(first)
        try:
            yield
        finally:
            self.enter("")
            _current.reset(token)

    def enter(self, name: str) -> None:
        if name != self.name:
            if self.name:
                self.spent_s[self.name] = self.spent_s.get(self.name, 0.0) + self.elapsed_s
            self.name, self._since = name, anyio.current_time()


def enter_phase(name: str) -> None:
    if (phases := _current.get()) and phases.name:
        phases.enter(name)
