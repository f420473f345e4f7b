"""Breeds a request, buys its reply, and stores that before anything reads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kopt.engine.interfaces import LLMsGone, SearchOver, Unanswered
from kopt.engine.llm import prompts
from kopt.engine.log import log
from kopt.engine.stages.breed import breed
from kopt.engine.state.job import Job
from kopt.engine.state.shared import is_mailbox
from kopt.errors import Stopped
from kopt.records import Reply, Request, digest
from kopt.store import Spend
from kopt.store.writer import Begun


async def propose(job: Job) -> None:
    """Breeding happens here, once the request has its place among those in flight, so its parents are the newest."""
    job.search.require_llms(job)
    if job.proposal is None:
        await breed(job)
    if job.proposal is not None and job.proposal.request is not None:
        with _unique_in_flight(job.proposal.request, job.search.shared.prompts_in_flight) as request:
            await _buy_reply(job, request)
    if job.is_advice:
        job.end()


@contextmanager
def _unique_in_flight(request: Request, in_flight: set[str]) -> Iterator[Request]:
    """A prompt that is already being answered would buy much the same reply, so it asks for another idea instead."""
    unique, rank = request, 1
    while (text := digest(unique.system + unique.prompt)) in in_flight:
        rank += 1
        unique = prompts.alternative(request, rank)
    in_flight.add(text)
    try:
        yield unique
    finally:
        in_flight.remove(text)


async def _buy_reply(job: Job, request: Request) -> None:
    shared = job.search.shared
    assert shared.proposer is not None
    if request.model not in shared.proposer.llms:  # it may have been lost, or be that of an earlier run
        request = replace(request, model=next(iter(shared.proposer.llms), None))
    try:
        async with shared.spend_budget.reserve(request, shared.proposer.worst_case) as affordable:
            shared.check_folder()
            job.search.require_llms(job)
            _begin(job, request)
            _store(job, await _ask(job, affordable))
    except LLMsGone as gone:
        if not job.search.llms_gone:
            shared.lose_llms(str(gone))
        raise


def _begin(job: Job, request: Request) -> None:
    proposal = job.proposal
    assert proposal is not None
    if not job.is_advice:
        parents = tuple(parent.number for parent in proposal.parents)
        job.search.store.begin(job.key, Begun(proposal.origin, parents, proposal.generation, request))
    job.search.folder.write_prompt(job.key, request)
    job.is_paid_for = not is_mailbox(request.model)  # which keeps a request across a stop


async def _ask(job: Job, request: Request) -> Reply:
    shared = job.search.shared
    assert shared.proposer is not None
    shared.requests.add(1)
    try:
        return await shared.proposer.complete(request, job.name)
    except SearchOver:
        job.search.requests_withdrawn += 1
        raise
    except Unanswered as silence:
        job.search.lose_llms(silence)
        raise LLMsGone(str(silence)) from silence
    except Stopped as stopped:
        if shared.builtin:
            raise LLMsGone(str(stopped)) from stopped
        shared.llms_gone = str(stopped)
        shared.stop(stopped)
        raise LLMsGone(str(stopped)) from stopped
    finally:
        shared.requests.add(-1)


def _store(job: Job, reply: Reply) -> None:
    search = job.search
    search.store.add_reply(job.key, reply)
    job.reply = reply
    job.reply_stored_at = search.shared.store.changes
    job.is_paid_for = True
    search.shared.spend_budget.charge(reply.usage)
    search.spend += Spend.of(reply.usage)
    search.replies += 1
    search.folder.write_reply(job.key, reply)
    log.info(
        "reply",
        task=search.task.name,
        key=job.key,
        model=reply.model,
        finish=reply.finish,
        latency_s=round(reply.latency_s, 3),
        **vars(reply.usage),
    )
