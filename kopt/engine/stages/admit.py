"""Holds an attempt back until its task's budget of trials has room."""

from kopt.engine.state.job import Job


async def admit(job: Job) -> None:
    search = job.search
    if job.reply is None:
        search.require_open()
        if job.uses_llm:
            search.require_llms(job)
    if not job.is_advice:
        await search.trial_budget.reserve()
        job.holdings.callback(search.trial_budget.release)
    search.claim_source(job)
