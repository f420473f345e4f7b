"""The frame with recipes and Inductor in every region, and the library's regions tried in it."""

from __future__ import annotations

import msgspec

from kopt.engine.interfaces import Proposal, SearchOver
from kopt.engine.search.operators import Breeding
from kopt.engine.search.strategies.repair import replayed_if_faster, shrunk
from kopt.engine.search.strategies.session import Session
from kopt.records import Trial
from kopt.records.briefing import RECALLED_REGION, FramedRegion
from kopt.source.regions import regions_in, transplant

FRAME_KEY = "seed/regions"


async def generated_frame(session: Session) -> Trial | None:
    """It is made once a campaign, when it is first wanted."""
    async with session.framing:
        trial = await session.attempt(FRAME_KEY, Breeding(False, lambda shard, rng: None))  # a stored one
        if trial is None and not session.over:
            try:
                seed = await session.study.region_seed()
            except SearchOver:
                return None
            trial = await session.attempt_seed(FRAME_KEY, seed) if seed.source else None
        trial = trial and await replayed_if_faster(session, await shrunk(session, FRAME_KEY, trial))
        if trial is not None and trial.status == "accepted" and trial not in session.seeds:
            session.seeds.append(trial)
            session.wake()
        return trial


async def try_recalled_regions(session: Session) -> None:
    """What LLMs wrote for other models' regions goes wherever one has the same form, and stays if it is faster."""
    recalled = msgspec.convert(session.study.recall(RECALLED_REGION) or [], list[FramedRegion])
    best = await generated_frame(session) if recalled else None
    if best is None or best.candidate is None:
        return
    for region in regions_in(best.candidate.source):
        for number, donor in enumerate(recalled):
            if donor.form == region.form:
                trial = await _with_region(session, f"{FRAME_KEY}/{region.name}/library/{number}", best, region, donor)
                if trial is not None and trial.score > best.score:
                    session.seeds.append(best := trial)
                    session.wake()


async def _with_region(
    session: Session, key: str, base: Trial, region: FramedRegion, donor: FramedRegion
) -> Trial | None:
    assert base.candidate is not None
    proposal = Proposal(RECALLED_REGION, (base,), transplant(base.candidate.source, region, donor))
    trial = await session.attempt(key, Breeding(False, lambda *_: proposal))
    return trial and await replayed_if_faster(session, await shrunk(session, key, trial))
