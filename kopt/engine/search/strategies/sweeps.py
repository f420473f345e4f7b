"""Sweeps: new settings for a structure's kernels, compiled side by side and then timed in one hold of the device."""

from __future__ import annotations

import random

from kopt.engine.interfaces import CORES_A_TASK
from kopt.engine.search.knobs import Values
from kopt.engine.search.strategies.session import Session
from kopt.engine.search.tuning import Tuner
from kopt.engine.search.tuning.unit import Unit

_COMPILES = range(4, 17)  # of one sweep
_LEAST_ON_A_GPU = 7  # where loading the variants takes as long as several compiles
_COMPILES_A_CORE = 1.5
_CORES_FOR_A_THIRD = 8
# On a GPU a trial costs a tenth of a compile, and sees how kernels overlap, which no sweep does.
_TRIALS_A_SETTING = 2
_MOST_TRIALS_OWED = 64


def sweeps_at_once(session: Session) -> int:
    """One compiles while another is timed, or waits for its slowest kernel."""
    cores = session.study.compile_cores
    return 1 + (cores > 1) + (cores >= _CORES_FOR_A_THIRD)


def is_thrifty(session: Session) -> bool:
    """Whether a sweep earns just one trial: where trials are counted, or take the cores that sweeps need."""
    return session.study.settings.trials is not None or session.study.info.device.kind != "cuda"


def is_crowded(session: Session) -> bool:
    """Whether other tasks on its GPU wait for each core, and each CUDA context, that this one takes."""
    return session.study.compile_cores < CORES_A_TASK and not is_thrifty(session)


async def sweep(session: Session, tuner: Tuner) -> bool:
    """False if it had nothing to try."""
    study = session.study
    rng = random.Random(f"{study.settings.seed}/{tuner.space.structure}/{tuner.started}")
    compiles = _COMPILES_A_CORE * study.compile_cores * (1 if study.settings.trials is None else 2)
    compiles = min(max(compiles, _COMPILES[0] if is_thrifty(session) else _LEAST_ON_A_GPU), _COMPILES[-1])
    if not (variants := tuner.plan(rng, compiles)):
        return False
    session.sweeping.append(tuner)
    try:
        if variants := await _compiled(session, tuner, variants):
            await _time(session, tuner, variants)
    finally:
        session.sweeping.remove(tuner)
    session.portfolio.share(tuner)
    study.remember(f"sweeps/{tuner.space.structure}", tuner.notes())
    earned = 1 if is_thrifty(session) else _TRIALS_A_SETTING * sum(map(len, variants))
    session.trials_owed = min(session.trials_owed + earned, _MOST_TRIALS_OWED)
    session.wake()
    return True


async def _compiled(session: Session, tuner: Tuner, variants: list[dict[Unit, Values]]) -> list[dict[Unit, Values]]:
    """The changes that compile, and fit the device."""
    with session.refusals():
        faults = await session.study.compile_settings(list(map(tuner.render, variants)))
        return list(filter(None, map(tuner.rule_out, variants, faults)))
    return []


async def _time(session: Session, tuner: Tuner, variants: list[dict[Unit, Values]]) -> None:
    base = {unit: unit.best for unit in tuner.units}
    settings = sum(map(len, variants))
    variants = [dict(tuner.second_looks(variants[0])) | variants[0], *variants[1:]]
    sources = [tuner.render(base | changes) for changes in ({}, *variants)]
    with session.refusals():
        tuner.credit(base, variants, await session.study.sweep(sources, tuner.launchers, settings))
