"""Holds an attempt back until its task's window and its budget of trials have room."""

from kopt.engine.interfaces import ModelsGone
from kopt.engine.state.job import Job, Step


async def admit(job: Job) -> Step:
    search = job.search
    if job.reply is None:
        search.require_open()
        if job.uses_model and search.shared.models_gone:
            raise ModelsGone(search.shared.models_gone)

    permits = search.permits[job.uses_model]
    await permits.acquire()
    job.holdings.callback(permits.release)
    if not job.is_advice:
        await search.trial_budget.reserve()
        job.holdings.callback(search.trial_budget.release)

    if job.reply is not None:
        return Step.SCREEN
    return Step.PROPOSE if job.uses_model else Step.BREED
