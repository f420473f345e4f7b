"""One task's pipeline: stages that receive from a bounded stream and send to the next.

    requests    > propose > screen > compile > measure > select
    knob moves  > breed   > screen > compile > measure > select

A stage that cannot send stops receiving, so a busy device ends up stopping the breeders, and parents are chosen only
when their child can move on. Each task has streams of its own and blocks no other. Tasks meet at the shared slots.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup

from kopt.engine.pipeline.loads import StageSlots
from kopt.engine.pipeline.stage import Inbox, start_stage
from kopt.engine.stages.admit import admit
from kopt.engine.stages.breed import breed
from kopt.engine.stages.compile import compile_kernels, is_compiled
from kopt.engine.stages.measure import measure
from kopt.engine.stages.propose import propose
from kopt.engine.stages.screen import screen
from kopt.engine.stages.select import select
from kopt.engine.state.job import Job
from kopt.engine.state.search import Search


class Pipeline:
    def __init__(self, search: Search, slots: StageSlots, tasks: TaskGroup, streams: ExitStack) -> None:
        """Stages start from the last, and each is given an inbox that exists already: no stream can point back."""
        start = partial(start_stage, tasks, streams)
        requests, breeding, screening = slots.propose.share(), slots.breed.share(), slots.screen.share()
        compilers, devices = slots.compile.share(), slots.measure.share(search.evaluator.width)

        verdicts = start(select, slots.select.share(), buffer=1)

        def judging(buffer: int) -> Inbox:
            to_measure = start(measure, devices, verdicts, has_standby=True)
            to_compile = start(
                compile_kernels, compilers, to_measure, verdicts=verdicts, has_standby=True, skips=is_compiled
            )
            return start(screen, screening, to_compile, verdicts=verdicts, buffer=buffer)

        # Two lines, so that new code never queues behind knob moves. The buffer absorbs bursts of replies.
        self._new_code = judging(buffer=requests.width // 2)
        self._requests = start(propose, requests, self._new_code)
        self._knob_moves = start(breed, breeding, judging(buffer=0))
        self.slots = slots
        self._worker_slots = compilers.width + 2 * devices.width

    def window(self, uses_llm: bool) -> int:
        """Requests may fill their line. Knob moves only feed the workers, as each is chosen blind to those ahead."""
        return self._requests.capacity if uses_llm else self._worker_slots

    async def submit(self, job: Job) -> None:
        """Wait until a stage takes the job, or it is refused. From then on it ends whatever the caller does."""
        try:
            with job.being_worked_on():
                await admit(job)
            if not job.ended.is_set():
                await self._entrance(job).send(job)
        except BaseException:
            if not job.is_started:
                job.end()
            raise

    def _entrance(self, job: Job) -> Inbox:
        if job.reply is not None or (job.proposal is not None and job.proposal.source is not None):
            return self._new_code  # a seed, or a reply that an earlier run stored
        return self._requests if job.uses_llm else self._knob_moves


@asynccontextmanager
async def open_pipeline(search: Search, slots: StageSlots) -> AsyncIterator[Pipeline]:
    # The streams outlive the stages, which may take another step after they are cancelled.
    with slots.searching(), ExitStack() as streams:
        async with anyio.create_task_group() as tasks:
            try:
                yield Pipeline(search, slots, tasks, streams)
            finally:
                search.abandon_all()  # no job may outlive its streams
            tasks.cancel_scope.cancel()
