"""Has a candidate judged and timed."""

from kopt.engine.retry import retrying
from kopt.engine.state import scale
from kopt.engine.state.job import Job
from kopt.records import Measurement


async def measure(job: Job) -> None:
    search, candidate = job.search, job.candidate
    assert candidate is not None
    job.has_reached_device = True
    evaluator = search.evaluator
    best_ms = None
    if search.best and search.best.measurement:
        best_ms = search.best.measurement.latency_ms / scale.factor(evaluator.info, search.info)
    outcome = await retrying(lambda: evaluator.measure(candidate, best_ms), search.task.name, "measure")
    job.outcome = scale.rescale(outcome, evaluator.info, search.info) if isinstance(outcome, Measurement) else outcome
