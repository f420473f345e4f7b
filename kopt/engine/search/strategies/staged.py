"""`search`, `analysis`, `hybrid` and `adaptive`: seeds, perhaps a rescue, then the stages."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from kopt.engine.interfaces import Study
from kopt.engine.search.population import ranked, structure
from kopt.engine.search.strategies import loops
from kopt.engine.search.strategies.knob_search import KnobSearch, first_tuning
from kopt.engine.search.strategies.repair import rescue, write_seed
from kopt.engine.search.strategies.session import Session
from kopt.engine.search.strategies.stage_beam import run_stages
from kopt.records import Trial


async def search(study: Study) -> None:
    await _run(study, _search)


async def analysis(study: Study) -> None:
    await _run(study, partial(_rescue_slow_seeds, count=1, below=study.settings.search.analysis_rescue_below))


async def hybrid(study: Study) -> None:
    await _run(study, partial(_rescue_slow_seeds, count=2, below=study.settings.search.hybrid_rescue_below))


async def adaptive(study: Study) -> None:
    await _run(study, _adaptive)


async def _search(session: Session) -> None:
    seeds = await _write_seeds(session, 2)
    await run_stages(session, await _with_builtin(session, seeds), session.config.beam)


async def _rescue_slow_seeds(session: Session, count: int, below: float) -> None:
    seeds = await _write_seeds(session, count)
    # Of two equal seeds either may be the duplicate, which has no time if it ended first.
    timed = [(number, seed) for number, seed in enumerate(seeds, 1) if seed and seed.measurement]
    distinct = {structure(seed): (number, seed) for number, seed in reversed(timed)}
    slow = [(number, seed) for number, seed in sorted(distinct.values()) if seed.score < below]
    rescues = await loops.together(partial(_rescued, session, number, seed) for number, seed in slow)
    await run_stages(session, await _with_builtin(session, [*seeds, *rescues]))


async def _adaptive(session: Session) -> None:
    config = session.config
    seeds = await _write_seeds(session, 3)
    starts = await _with_builtin(session, seeds)
    if not starts or not session.may_ask:
        return
    best, scores = starts[0], [seed.score if seed else 0.0 for seed in seeds]
    if (branch := session.study.recall("adaptive")) is None:  # by a resume, tuning may have moved the scores
        varied = len(scores) > 1 and statistics.variance(scores) > config.adaptive_variance
        promising = varied and best.score >= config.adaptive_fair
        branch = "stages" if best.score >= config.adaptive_good else "search" if promising else "rescue"
        session.study.remember("adaptive", branch)
    if branch == "search":
        await run_stages(session, starts, config.beam)
        return
    rescued = await _rescued(session, 1, best) if branch == "rescue" else None
    await run_stages(
        session, [rescued if rescued and rescued.score > config.adaptive_rescue_gain * best.score else best]
    )


async def _run(study: Study, steps: Callable[[Session], Coroutine[Any, Any, None]]) -> None:
    """With no LLM there is nobody to ask, and what remains is to tune the built-in seeds until they converge."""
    session = Session(study)
    await loops.run(session, with_llm=partial(steps, session), with_knobs=KnobSearch(session).run)


async def _write_seeds(session: Session, count: int) -> list[Trial | None]:
    async def tuned_seed(number: int) -> Trial | None:
        seed = await write_seed(session, number)
        return seed and await first_tuning(session, seed)

    return await loops.together(
        partial(tuned_seed, number) for number in range(1, (session.config.num_seeds or count) + 1)
    )


async def _rescued(session: Session, number: int, slow: Trial) -> Trial | None:
    trial = await rescue(session, f"rescue/{number}", slow)
    return trial and await first_tuning(session, trial)


async def _with_builtin(session: Session, written: list[Trial | None]) -> list[Trial]:
    """Those that run, and the built-in seeds once all have come, at their best tuning so far; the fastest first."""
    while session.seeding:
        await session.wait()
    running = [trial for trial in [*written, *session.seeds] if trial and trial.measurement]
    return ranked(map(session.portfolio.best_variant, running))
