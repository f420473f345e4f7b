"""Applies a job's operator to its shard, as that is at this moment."""

import random

from kopt.engine.state.job import Job


async def breed(job: Job) -> None:
    assert job.operator is not None
    rng = random.Random(f"{job.search.shared.settings.seed}/{job.key}")
    job.proposal = job.operator.breed(job.shard, rng)
    if job.proposal is None:
        job.end()
    job.search.claim_source(job)
