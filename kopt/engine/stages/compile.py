"""Builds a candidate's kernels, holding no device."""

from kopt.engine.retry import retrying
from kopt.engine.state.job import Job


async def compile_kernels(job: Job) -> None:
    search, candidate = job.search, job.candidate
    assert candidate is not None
    job.outcome = await retrying(lambda: search.evaluator.compile(candidate), search.task.name, "compile")
