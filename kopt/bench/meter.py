"""Counts what reaches the end of a device, in the same way for every loop."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from kopt.engine.interfaces import Evaluator, Workers
from kopt.records import Candidate, Failure, Measurement, Task


class MeteredWorkers:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.timed = 0
        self.is_open = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._workers, name)

    @asynccontextmanager
    async def open(self, task: Task, *, seeds: bool = True) -> AsyncIterator[_MeteredEvaluator]:
        async with self._workers.open(task, seeds=seeds) as evaluator:
            self.is_open = True
            yield _MeteredEvaluator(evaluator, self)


class _MeteredEvaluator:
    def __init__(self, evaluator: Evaluator, meter: MeteredWorkers) -> None:
        self._evaluator = evaluator
        self._meter = meter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)

    async def measure(self, candidate: Candidate, best_ms: float | None = None) -> Measurement | Failure:
        outcome = await self._evaluator.measure(candidate, best_ms)
        self._meter.timed += isinstance(outcome, Measurement)
        return outcome
