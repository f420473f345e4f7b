"""Asks for one region of a large model at a time, and splices each winner into the fastest frame."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup

from kopt.engine.interfaces import Proposal
from kopt.engine.llm import prompts
from kopt.engine.search.knobs import structure_of
from kopt.engine.search.operators import Breeding
from kopt.engine.search.population import structure
from kopt.engine.search.strategies.frames import FRAME_KEY, generated_frame
from kopt.engine.search.strategies.knob_search import first_tuning
from kopt.engine.search.strategies.repair import attempt_with_repairs, replayed_if_faster
from kopt.engine.search.strategies.session import Session
from kopt.records import Failure, HotRegion, Trial
from kopt.records.sweep import KernelTime
from kopt.source.outline import same_code
from kopt.source.regions import code_of, graft, is_frame, is_written

_LEAST_SHARE = 0.05
_MOST_REGIONS = 4


@dataclass
class _Shown:
    """The frames that a prompt tells of."""

    parent: Trial | None  # the one to improve on
    faster: Trial | None  # one that beats it with no LLM's code in the region
    times: dict[int, tuple[KernelTime, ...]] = field(default_factory=dict)  # of their steps, by their numbers


class RegionSearch:
    """Regions are asked for side by side. Each gets its next request once its last answer has been spliced."""

    def __init__(self, session: Session) -> None:
        self._session, self._briefing = session, session.study.briefing
        self._frames: dict[str, Trial] = {}  # the best of each structure
        self._winners: dict[HotRegion, Trial] = {}  # for each, the frame in which its latest answer gained
        self._splicing = anyio.Lock()
        self._has_base = anyio.Event()
        for trial in session.restored:
            self._note(trial)
        session.listeners.append(self._note)

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            self.start(group)

    def start(self, group: TaskGroup) -> None:
        hot = [each for each in self._briefing.regions[:_MOST_REGIONS] if each.share >= _LEAST_SHARE]
        for region in hot:
            group.start_soon(self._improve, region)
        if hot:
            group.start_soon(self._add_generated_code)

    def _note(self, trial: Trial) -> None:
        if trial.status == "accepted" and is_frame(_source(trial), self._briefing.regions):
            known = self._frames.get(structure(trial), trial)
            self._frames[structure(trial)] = max(trial, known, key=lambda each: each.score)

    def _leader(self, where: Callable[[str], bool] = bool) -> Trial | None:
        """The fastest frame of whose source this is true."""
        best = self._session.study.best  # a faster one has failed its audit
        frames = [each for each in self._frames.values() if best and each.score <= best.score * (1 + 1e-9)]
        frames.sort(key=lambda each: each.score, reverse=True)
        return next((each for each in frames if where(_source(each))), None)

    async def _add_generated_code(self) -> None:
        """The frame with recipes and Inductor in every region. It serves wherever an LLM's code is no faster."""
        session = self._session
        try:
            seed = await generated_frame(session) if session.study.builtin else None
        finally:
            self._has_base.set()
        if seed is None or seed.status != "accepted":
            return
        async with self._splicing:
            best = seed
            for region in self._briefing.regions:
                if donor := self._leader(partial(is_written, region=region)):
                    spliced = await self._splice(f"{FRAME_KEY}/{region.name}", best, donor, region)
                    best = spliced if spliced and spliced.score > best.score else best

    async def _improve(self, region: HotRegion) -> None:
        session, stalls = self._session, 0
        if not self._briefing.frame:
            await self._has_base.wait()
        for number in itertools.count(1):
            if stalls >= session.config.patience:
                return
            key = prompts.region_key(region, number)
            shown = self._frames_to_show(region, number)
            if session.study.recall(f"{key}/gained") is None and key not in session.study.unfinished("region"):
                await self._time_steps(shown)
            ask = partial(self._ask, region, number, shown)
            breeding = Breeding(True, ask, session.generation, outlasts_silence=True)
            trial = await attempt_with_repairs(session, key, breeding)
            if trial is None or (trial.status == "rejected" and not session.may_ask):  # its repair may yet be answered
                return
            if (has_gained := session.study.recall(f"{key}/gained")) is None:
                has_gained = trial.status == "accepted" and await self._adopt(key, trial, region)
                if session.over:
                    return
                session.study.remember(f"{key}/gained", has_gained)
            stalls = 0 if has_gained else stalls + 1

    def _frames_to_show(self, region: HotRegion, number: int) -> _Shown:
        parent = leader = self._leader()
        if leader and number % 2 == 0 and not is_written(_source(leader), region):  # mend a slow answer, by turns
            parent = self._leader(partial(is_written, region=region)) or leader
        return _Shown(parent, None if parent is leader else leader)

    async def _time_steps(self, shown: _Shown) -> None:
        """A trial's own times leave out PyTorch's calls, and those of a replayed frame are of its first call."""
        study, names = self._session.study, tuple(each.name for each in self._briefing.regions)
        for frame in filter(None, [shown.parent, shown.faster]):
            with self._session.refusals():
                [reading] = await study.sweep([_source(frame)], names, 0)
                if reading and not isinstance(reading, Failure):
                    shown.times[frame.number] = reading[study.info.workload.main]

    def _ask(self, region: HotRegion, number: int, shown: _Shown, _: None, rng: random.Random) -> Proposal | None:
        shown = shown if shown.times else self._frames_to_show(region, number)
        parent, context = shown.parent, self._session.context(self._session.llm(number))
        if parent is None and not self._briefing.frame:
            return None
        request = prompts.region(context, region, parent, number, shown.faster, shown.times)
        return Proposal("llm:region", (parent,) if parent else (), request=request)

    async def _adopt(self, key: str, trial: Trial, region: HotRegion) -> bool:
        """Whether its code for the region beats the fastest other frame, which may have changed since it was asked."""
        session = self._session
        rival = None
        if is_frame(_source(trial), self._briefing.regions):  # the answer may have been a whole file
            own = _design(_source(trial), region)
            async with self._splicing:
                rival = self._leader(lambda source: _design(source, region) != own)
                spliced = rival and await self._splice(f"{key}/splice", rival, trial, region)
            trial = spliced if spliced and spliced.score > trial.score else trial
        # Only now is it tuned: among slower regions it would have had no prospects, and so no sweep.
        trial = await first_tuning(session, trial)
        session.seeds.append(trial)  # other operators may breed from it
        if rival is None:
            return is_frame(_source(trial), self._briefing.regions)
        if has_gained := trial.score > rival.score * (1 + session.config.min_gain):
            self._winners[region] = trial
            await self._merge_winners(key)
        return has_gained

    async def _merge_winners(self, key: str) -> None:
        """Answers that won only once they were tuned may each have done so in a frame that lacks the others."""
        async with self._splicing:
            for region, winner in list(self._winners.items()):
                leader = self._leader()
                if leader and _design(_source(leader), region) != _design(_source(winner), region):
                    merged = await self._splice(f"{key}/merge/{region.name}", leader, winner, region)
                    if (merged is None or merged.score <= leader.score) and self._winners[region] is winner:
                        del self._winners[region]

    async def _splice(self, key: str, base: Trial, donor: Trial, region: HotRegion) -> Trial | None:
        def build(_: None, rng: random.Random) -> Proposal | None:
            others = [name for each in self._briefing.regions if each != region for name in each.functions]
            if same_code(code_of(_source(base), others), code_of(_source(donor), others)):
                return None  # the donor is that very frame already
            source = graft(_source(base), _source(donor), region)
            return Proposal("splice", (donor, base), source)

        spliced = await self._session.attempt(key, Breeding(False, build, self._session.generation))
        if spliced is not None and spliced.status == "accepted":
            spliced = await replayed_if_faster(self._session, spliced)
            self._session.seeds.append(spliced)
        return spliced


def _design(source: str, region: HotRegion) -> str:
    """The same for all values of the knobs of the region's code."""
    return structure_of(code_of(source, region.functions))


def _source(trial: Trial) -> str:
    return trial.candidate.source if trial.candidate else ""
