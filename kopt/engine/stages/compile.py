"""Builds a candidate's kernels, holding no device."""

from kopt.engine.retry import retrying
from kopt.engine.state.job import Job


def is_compiled(job: Job) -> bool:
    """A sweep has built all its kernels."""
    return job.proposal is not None and job.proposal.is_compiled


async def compile_kernels(job: Job) -> None:
    search, candidate, proposal = job.search, job.candidate, job.proposal
    assert candidate is not None
    assert proposal is not None
    evaluator, name = search.evaluator, search.task.name
    if proposal.withdraw is not None:
        [faults] = await retrying(lambda: evaluator.compile_settings([candidate.source]), name, "compile")
        if faults:
            proposal.withdraw(faults)
            job.end()
    else:
        job.outcome = await retrying(lambda: evaluator.compile(candidate), name, "compile")
