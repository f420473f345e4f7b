"""Holds an attempt back until its task's window and its budget of trials have room."""

from kopt.engine.interfaces import LLMsGone
from kopt.engine.state.job import Job, Step


async def admit(job: Job) -> Step:
    search = job.search
    if job.reply is None:
        search.require_open()
        if job.uses_llm and search.shared.llms_gone:
            raise LLMsGone(search.shared.llms_gone)

    permits = search.permits[job.uses_llm]
    await permits.acquire()
    job.holdings.callback(permits.release)
    if not job.is_advice:
        await search.trial_budget.reserve()
        job.holdings.callback(search.trial_budget.release)

    if job.reply is not None:
        return Step.SCREEN
    return Step.PROPOSE if job.uses_llm else Step.BREED
