"""Records the trial. The strategy that awaits it decides what it is worth."""

from dataclasses import replace
from typing import Literal

from kopt.engine.log import log
from kopt.engine.state.job import Job
from kopt.records import Failure, Measurement, Trial


async def select(job: Job) -> None:
    search = job.search
    trial = _trial_of(job)
    improved = search.is_new_best(trial)
    search.store.add_trial(trial, fingerprint=job.fingerprint, improved=improved)

    job.trial = trial
    search.trial_budget.finished += 1
    search.counts = replace(search.counts, **{trial.status: getattr(search.counts, trial.status) + 1})
    if improved:
        search.best = trial
    # Knob moves come by the hundred thousand. The store has them all; only their records get a file.
    if trial.candidate and trial.status != "duplicate" and (improved or not job.is_knob_move):
        search.folder.write_code(trial)
    log.info(
        "trial",
        task=search.task.name,
        number=trial.number,
        key=trial.key,
        status=trial.status,
        origin=trial.origin,
        score=round(trial.score, 4),
        reason=trial.failure and trial.failure.reason.value,
    )
    if search.trial_budget.is_spent:
        search.close("trials")


def _trial_of(job: Job) -> Trial:
    search, proposal, outcome = job.search, job.proposal, job.outcome
    assert proposal is not None
    status: Literal["accepted", "rejected", "duplicate"]
    if job.is_duplicate:
        status = "duplicate"
        original = search.store.original(str(job.fingerprint))
        outcome = (original.measurement or original.failure) if original else None
    else:
        status = "accepted" if isinstance(outcome, Measurement) else "rejected"
    measurement = outcome if isinstance(outcome, Measurement) else None
    return Trial(
        number=search.trial_budget.finished + 1,
        key=job.key,
        status=status,
        origin=proposal.origin,
        parents=tuple(parent.number for parent in proposal.parents),
        generation=proposal.generation,
        model=job.reply.model if job.reply else None,
        candidate=job.candidate,
        measurement=measurement,
        failure=outcome if isinstance(outcome, Failure) else None,
        score=search.info.reference_ms / measurement.latency_ms if measurement else 0.0,
        elapsed_s=search.elapsed_s,
    )
