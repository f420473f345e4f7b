"""Buys a reply, and stores it before anything reads it."""

from dataclasses import replace

from kopt.engine.interfaces import LLMsGone, SearchOver
from kopt.engine.log import log
from kopt.engine.state.job import Job, Step
from kopt.errors import Stopped
from kopt.records import Reply, Request
from kopt.store import Spend
from kopt.store.writer import Begun

# A mailbox keeps a request across a stop, so giving one up wastes nothing.
_KEEPS_REQUESTS = "mailbox/"


async def propose(job: Job) -> Step | None:
    shared = job.search.shared
    assert job.proposal is not None and job.proposal.request is not None
    if shared.proposer is None:
        raise LLMsGone(shared.llms_gone)
    request = job.proposal.request
    if request.model not in shared.proposer.llms:  # it may have been lost, or be that of an earlier run
        request = replace(request, model=next(iter(shared.proposer.llms), None))
    try:
        async with shared.spend_budget.reserve(request, shared.proposer.worst_case) as affordable:
            if shared.llms_gone:
                raise LLMsGone(shared.llms_gone)
            _begin(job, request)
            _store(job, await _ask(job, affordable))
    except LLMsGone as gone:
        shared.lose_llms(str(gone))
        raise
    return None if job.is_advice else Step.SCREEN


def _begin(job: Job, request: Request) -> None:
    proposal = job.proposal
    assert proposal is not None
    if not job.is_advice:
        parents = tuple(parent.number for parent in proposal.parents)
        job.search.store.begin(job.key, Begun(proposal.origin, parents, proposal.generation, request))
    job.search.folder.write_prompt(job.key, request)
    job.is_paid_for = not str(request.model).startswith(_KEEPS_REQUESTS)


async def _ask(job: Job, request: Request) -> Reply:
    shared = job.search.shared
    assert shared.proposer is not None
    shared.requests.add(1)
    try:
        return await shared.proposer.complete(request, job.name)
    except SearchOver:
        job.search.requests_withdrawn += 1
        raise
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
