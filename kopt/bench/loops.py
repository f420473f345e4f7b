"""The plain way to search, on the same client and the same workers, for comparison with the pipeline."""

from __future__ import annotations

import itertools

import anyio

from kopt.engine.interfaces import Proposer, Workers
from kopt.engine.llm import prompts
from kopt.engine.llm.replies import read_candidate
from kopt.records import Candidate, Failure, Task, digest


async def in_generations(task: Task, workers: Workers, proposer: Proposer, size: int) -> None:
    """Runs until it is cancelled. A generation starts when the last has ended, so a size of one is a serial loop."""
    async with workers.open(task, seeds=False) as evaluator:
        request = prompts.seed(prompts.Context(task, evaluator.info))

        async def trial(name: str) -> None:
            source = read_candidate(await proposer.complete(request, name), task)
            if not isinstance(source, Failure):
                candidate = Candidate(source, digest(source))
                if await evaluator.compile(candidate) is None:
                    await evaluator.measure(candidate)

        for generation in itertools.count():
            async with anyio.create_task_group() as group:
                for member in range(size):
                    group.start_soon(trial, f"{generation}/{member}")
