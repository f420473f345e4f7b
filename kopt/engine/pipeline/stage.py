"""A stage: tasks that receive jobs from a bounded stream, work on each in a shared slot, and send it on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import anyio
from anyio.abc import TaskGroup

from kopt.engine.pipeline.slots import Share
from kopt.engine.state.gauges import Gauge
from kopt.engine.state.job import Job
from kopt.errors import InputError, UnfitTask, WorkerFault

Work = Callable[[Job], Awaitable[None]]


class Inbox:
    """A stage's stream. Both calls try first without waiting, as two trips round the event loop cost more than most
    stages' work. That cannot starve the loop: a stream holds few jobs, and whoever submits one waits for its end.
    """

    def __init__(self, buffer: int, queued: Gauge, capacity: int) -> None:
        self.capacity = capacity  # the jobs that fit from here on, before a sender has to wait
        self._sender, self._receiver = anyio.create_memory_object_stream[Job](buffer)
        self._queued = queued

    async def send(self, job: Job) -> None:
        job.count_in(self._queued)
        try:
            self._sender.send_nowait(job)
        except anyio.WouldBlock:
            await self._sender.send(job)

    async def receive(self) -> Job:
        try:
            return self._receiver.receive_nowait()
        except anyio.WouldBlock:
            return await self._receiver.receive()

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()


def start_stage(
    tasks: TaskGroup,
    streams: ExitStack,
    work: Work,
    share: Share,
    outbox: Inbox | None = None,
    *,
    verdicts: Inbox | None = None,
    buffer: int = 0,
    has_standby: bool = False,
    skips: Callable[[Job], bool] = lambda _: False,
) -> Inbox:
    """Start a task for each slot of the share, and return the stream that feeds them.

    A job that has its verdict early, such as one that does not compile, goes straight to `verdicts`. A standby is one
    task more, whose job contends for a slot at the moment that it is freed: without it, rivals could only alternate.
    A job that the stage `skips` passes through without a slot.
    """
    servers = share.width + has_standby
    inbox = Inbox(buffer, share.slots.queued, buffer + servers + (outbox.capacity if outbox else 0))

    async def serve() -> None:
        while True:
            job = await inbox.receive()
            if not job.ended.is_set() and not skips(job):
                await _work_on(job, work, share)
            if outbox is None:
                job.end()
            elif not job.ended.is_set():
                # The slot is free by now, so a full stream holds up this task alone.
                await (verdicts if verdicts and job.has_verdict else outbox).send(job)

    streams.callback(inbox.close)
    for _ in range(servers):
        tasks.start_soon(serve, name=f"kopt {work.__name__}")
    return inbox


async def _work_on(job: Job, work: Work, share: Share) -> None:
    job.is_started = True
    with job.being_worked_on():
        taken_at = await share.acquire(job)
        try:
            await work(job)
        except WorkerFault as fault:
            job.search.lose(job, fault)
            job.end()
        except (InputError, UnfitTask) as error:
            job.search.fail(error)
        finally:
            share.release(job, taken_at)
