"""The stages: one kind of change at a time, on the best candidates, each kept only if it is faster."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from kopt.engine.interfaces import Proposal
from kopt.engine.llm import prompts
from kopt.engine.search.knobs import is_persistent
from kopt.engine.search.operators import Breeding
from kopt.engine.search.population import structure
from kopt.engine.search.strategies.early_exit import reason_to_skip
from kopt.engine.search.strategies.knob_search import first_tuning
from kopt.engine.search.strategies.loops import together
from kopt.engine.search.strategies.repair import attempt_with_repairs
from kopt.engine.search.strategies.session import Session
from kopt.records import Profile, Trial

PERSISTENT = "the candidate is a persistent kernel, which the stages tend to wreck"


@dataclass(frozen=True)
class _Entry:
    trial: Trial
    lineage: int  # the starting candidate that it descends from


async def run_stages(session: Session, starts: Sequence[Trial], width: int = 1) -> None:
    beam = _survivors(session, [_Entry(trial, lineage) for lineage, trial in enumerate(starts)], width)
    for number, stage in enumerate(session.config.stage_names, 1):
        session.generation = number
        jobs = [partial(_run_stage, session, stage, lane, entry.trial) for lane, entry in enumerate(beam, 1)]
        outcomes = zip(beam, await together(jobs), strict=True)
        children = [_Entry(child, entry.lineage) for entry, child in outcomes if child is not None]
        beam = _survivors(session, beam + children, width)


def stage_proposal(session: Session, stage: str, parent: Trial, profile: Profile | None, llm: str | None) -> Proposal:
    return Proposal(f"llm:{stage}", (parent,), request=prompts.stage(session.context(llm), parent, stage, profile))


def is_persistent_trial(trial: Trial) -> bool:
    return trial.candidate is not None and is_persistent(trial.candidate.source)


def _survivors(session: Session, entries: list[_Entry], width: int) -> list[_Entry]:
    """The fastest, except that the best of another lineage outranks a close relative, unless it is far behind."""
    tuned = [_Entry(session.portfolio.best_variant(each.trial), each.lineage) for each in entries]
    distinct: dict[str, _Entry] = {}
    for entry in sorted(tuned, key=lambda entry: -entry.trial.score):
        if entry.trial.measurement is not None:
            distinct.setdefault(structure(entry.trial), entry)
    leaders: dict[int, _Entry] = {}
    floor = session.config.beam_keep_ratio * max((entry.trial.score for entry in tuned), default=0.0)
    for entry in distinct.values():
        if entry.trial.score >= floor:
            leaders.setdefault(entry.lineage, entry)
    return [*leaders.values(), *(entry for entry in distinct.values() if leaders.get(entry.lineage) is not entry)][
        :width
    ]


async def _run_stage(session: Session, stage: str, lane: int, parent: Trial) -> Trial | None:
    study, key = session.study, f"stage/{stage}/{lane}"
    name = stage if lane == 1 else f"{stage}/{lane}"
    recorded = study.recall(key)  # by an earlier run
    if recorded == "skipped" or not session.may_ask:
        return None
    profile = None
    if recorded is None:
        reason = PERSISTENT if is_persistent_trial(parent) else ""
        if not reason and (profile := await session.profile(parent)) is not None:
            reason = reason_to_skip(stage, profile, study.info.device, session.config)
        if reason:
            study.record_stage(name, skipped=True, reason=reason)
            study.remember(key, "skipped")
            return None

    def ask(parent: Trial, rng: random.Random) -> Proposal:
        return stage_proposal(session, stage, parent, profile, parent.model or session.llm(lane))

    child = await attempt_with_repairs(session, key, Breeding(True, ask, session.generation), parent)
    if child is not None and recorded is None:
        study.record_stage(name, skipped=False)
        study.remember(key, "executed")
    return child and await first_tuning(session, child)
