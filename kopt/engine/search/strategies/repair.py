"""Second chances: repair for a candidate that fails, and rescue for one that is slow."""

from __future__ import annotations

import random
from typing import Any

from kopt.engine.interfaces import Proposal
from kopt.engine.llm import prompts
from kopt.engine.llm.replies import with_replay
from kopt.engine.search.operators import Breeding, numeric
from kopt.engine.search.strategies.session import Session
from kopt.engine.search.tuning import is_too_large
from kopt.records import Reason, Trial

_SHRINKS = 3
_BEYOND_REPAIR = (Reason.LLM_ERROR, Reason.REFUSED)  # the client has retried already, or the LLM would refuse again


async def attempt_with_repairs(session: Session, key: str, breeding: Breeding, shard: Any = None) -> Trial | None:
    """The last trial of the chain, which may still have failed."""
    trial = await _repaired(session, key, breeding, shard)
    return trial and await replayed_if_faster(session, trial)


async def replayed_if_faster(session: Session, trial: Trial) -> Trial:
    """An LLM's class or a frame gets graph replay in a further trial, as the copies can cost more than it saves."""
    study = session.study
    if trial.status != "accepted" or trial.candidate is None:
        return trial
    if (source := with_replay(trial.candidate.source, study.task, study.info)) is None:
        return trial
    proposal = Proposal(f"{trial.origin}+graph", (trial,), source)
    replayed = await session.attempt(f"{trial.key}/graph", Breeding(False, lambda *_: proposal, trial.generation))
    return replayed if replayed is not None and replayed.score > trial.score else trial


async def _repaired(session: Session, key: str, breeding: Breeding, shard: Any) -> Trial | None:
    trial = await session.attempt(key, breeding, shard)
    for number in range(session.config.repairs):
        if trial is None or trial.status != "rejected" or (trial.failure and trial.failure.reason in _BEYOND_REPAIR):
            break
        if number == 0 and (smaller := await shrunk(session, key, trial)).measurement is not None:
            return smaller
        breeding = _repair_of(session, trial, breeding)
        if (repaired := await session.attempt(f"{key}/repair/{number}", breeding, shard)) is None:
            break
        trial = repaired
    return trial


async def shrunk(session: Session, key: str, trial: Trial) -> Trial:
    """Tiles that are too large for the device need no LLM to mend them, and nor does a pipeline that races."""
    for number in range(_SHRINKS if session.study.builtin else 0):
        if not (is_too_large(trial.failure) or (trial.failure and trial.failure.reason is Reason.RACE)):
            break
        if (smaller := await session.attempt(f"{key}/shrink/{number}", _shrinking(session, trial), trial)) is None:
            break
        trial = smaller
    return trial


async def rescue(session: Session, key: str, slow: Trial) -> Trial | None:
    """Profile it, ask what holds it back, then ask for a rewrite by that plan."""
    if not session.may_ask:
        return None
    context = session.context(slow.model or session.llm(1))
    profile = await session.profile(slow)
    reply = await session.consult(f"{key}/analysis", prompts.rescue_analysis(context, slow, profile))
    if reply is None:
        return None
    analysis = prompts.parse_analysis(reply.text)

    def rewrite(parent: Trial, rng: random.Random) -> Proposal:
        return Proposal("llm:rescue", (parent,), request=prompts.rescue_rewrite(context, parent, analysis))

    return await attempt_with_repairs(session, key, Breeding(True, rewrite, session.generation), slow)


async def write_seed(session: Session, number: int) -> Trial | None:
    def ask(_: None, rng: random.Random) -> Proposal:
        return Proposal("llm:seed", request=prompts.seed(session.context(session.llm(number)), number))

    return await attempt_with_repairs(session, f"seed/{number}", Breeding(True, ask))


def _shrinking(session: Session, failed: Trial) -> Breeding:
    return Breeding(False, lambda parent, rng: numeric.shrink(parent, session.study.seen), failed.generation)


def _repair_of(session: Session, failed: Trial, before: Breeding) -> Breeding:
    def build(shard: Any, rng: random.Random) -> Proposal | None:
        asked = before.proposal
        if failed.candidate is not None:
            parent = asked.parents[0] if asked and asked.parents else None
            request = prompts.repair(session.context(failed.model, "debugger"), failed, parent)
            return Proposal("llm:repair", (failed,), request=request)
        asked = asked or before.build(shard, rng)  # a stored trial was bred by an earlier run
        if asked is None or asked.request is None or failed.failure is None:
            return None
        return Proposal("llm:repair", asked.parents, request=prompts.retry(asked.request, failed.failure))

    return Breeding(True, build, failed.generation, outlasts_silence=True)
