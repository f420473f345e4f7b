"""Lets the operator choose its parents from the live population."""

import random
from collections import Counter

from kopt.engine.state.job import Job, Step
from kopt.records import digest


async def breed(job: Job) -> Step | None:
    search = job.search
    assert job.operator is not None
    rng = random.Random(f"{search.shared.settings.seed}/{job.key}")
    job.proposal = proposal = job.operator.breed(job.shard, rng)
    if proposal is None:
        return None
    if proposal.source is None:
        return Step.PROPOSE
    source_digest = digest(proposal.source)
    search.digests_in_flight[source_digest] += 1
    job.holdings.callback(_forget, search.digests_in_flight, source_digest)
    return Step.SCREEN


def _forget(digests: Counter[str], source_digest: str) -> None:
    digests[source_digest] -= 1
    if not digests[source_digest]:
        del digests[source_digest]
