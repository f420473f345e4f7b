"""`auto`: every source of candidates at once, with more trials for the operators and LLMs that pay off."""

from __future__ import annotations

import math
import random

import anyio

from kopt.engine.interfaces import Proposal, Study
from kopt.engine.search.operators.selection import Mating, Method
from kopt.engine.search.population import Shard, structure
from kopt.engine.search.strategies import loops
from kopt.engine.search.strategies.early_exit import reason_to_skip
from kopt.engine.search.strategies.evolution import LLMEvolution, Offspring
from kopt.engine.search.strategies.hot_regions import RegionSearch
from kopt.engine.search.strategies.knob_search import KnobSearch, first_tuning
from kopt.engine.search.strategies.payoff import Payoff
from kopt.engine.search.strategies.repair import rescue, write_seed
from kopt.engine.search.strategies.routing import family
from kopt.engine.search.strategies.session import Session
from kopt.engine.search.strategies.stage_beam import PERSISTENT, is_persistent_trial, stage_proposal
from kopt.records import Trial

_METHODS: dict[str, Method] = {"de": "de", "ga": "ga", "edit": "hill", "rewrite": "hill"}


async def auto(study: Study) -> None:
    session = Session(study)
    knobs = KnobSearch(session, ["de", "ga"], to_the_end=True)
    await loops.run(session, with_llm=lambda: _Mixture(session).run(), with_knobs=knobs.run)


async def regions(study: Study) -> None:
    """Only the part of `auto` that asks for a large model's regions. Any other task gets all of `auto`."""
    if study.briefing.regions:
        session = Session(study)
        await loops.run(session, with_llm=RegionSearch(session).run, with_knobs=KnobSearch(session).run)
    else:
        await auto(study)


class _Mixture(LLMEvolution):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "de")
        self._operators = Payoff(session.study, "operators")
        self._llms = Payoff(session.study, "models")
        self._stages: dict[str, list[str]] = {}  # by structure: those still to run on it
        self._barren = 0  # replies in a row that brought no new code
        self._openings = session.config.num_seeds or 2

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            RegionSearch(self.session).start(group)
            for number in range(1, self._openings + 1):
                group.start_soon(self._open_with_seed, number)
            await anyio.lowlevel.checkpoint()  # the seeds go first
            await super().run()

    def wants_profiles(self) -> bool:
        return True  # the stages need them, with the meta-agent or without

    def room(self) -> float:
        return math.inf

    def is_finished(self) -> bool:
        return self._barren >= self.session.config.population

    def next_generation(self) -> int:
        self.session.generation = self.progress.generation(self.running)
        return self.session.generation

    def breed(self, offspring: Offspring, shard: Shard, rng: random.Random) -> Proposal:
        session, best = self.session, self.session.study.best
        stages = self._open_stages(best) if best else []
        offspring.llm = self._llms.choose(session.study.llms, rng) if session.study.llms else None
        offspring.operator = self._operators.choose([*_METHODS, *(["stage"] if stages else [])], rng)
        if best is None or offspring.operator != "stage":
            offspring.method = _METHODS[offspring.operator]
            return super().breed(offspring, shard, rng)
        stage = stages.pop(0)
        offspring.mating = Mating("mutate", (best,))
        self._record(best, stage, reason="")
        return stage_proposal(session, stage, best, session.profiles[structure(best)], offspring.llm)

    def settle(self, offspring: Offspring, child: Trial) -> None:
        self._barren = 0 if child.candidate is not None and child.status != "duplicate" else self._barren + 1
        reward = self._reward(offspring, child)
        if offspring.llm is not None:
            self._llms.reward(offspring.llm, reward)
        if offspring.mating is not None and offspring.mating.parents:
            self._operators.reward(offspring.operator, reward)
        super().settle(offspring, child)

    def _reward(self, offspring: Offspring, child: Trial) -> float:
        """Most for a new best, some for beating its parent, and a little for running at all."""
        if child.status != "accepted":
            return 0.0
        best = self.session.study.best
        parent_score = offspring.mating.parents[0].score if offspring.mating and offspring.mating.parents else 0.0
        if child.score <= parent_score * (1 + self.session.config.min_gain):
            return 0.05
        return 1.0 if best is None or child.score >= best.score else 0.4

    def _open_stages(self, best: Trial) -> list[str]:
        session = self.session
        if (profile := session.profiles.get(structure(best))) is None:
            return []
        if structure(best) not in self._stages:
            persistent = is_persistent_trial(best)
            stages = self._stages[structure(best)] = []
            for stage in session.config.stage_names:
                if session.study.recall(f"stage/{stage}/{structure(best)}"):
                    continue
                reason = (
                    PERSISTENT
                    if persistent
                    else reason_to_skip(stage, profile, session.study.info.device, session.config)
                )
                if reason:
                    self._record(best, stage, reason)
                else:
                    stages.append(stage)
        return self._stages[structure(best)]

    def _record(self, trial: Trial, stage: str, reason: str) -> None:
        self.session.study.record_stage(f"{stage}/{trial.number}", skipped=bool(reason), reason=reason)
        self.session.study.remember(f"stage/{stage}/{structure(trial)}", True)

    async def _open_with_seed(self, number: int) -> None:
        session = self.session
        seed = await write_seed(session, number)
        if seed is None or seed.status != "accepted":
            return
        seed = await first_tuning(session, seed)
        self.population.admit(seed)
        if (
            seed.score < session.config.hybrid_rescue_below
            and family(session.study.task, session.study.info) != "single"
        ):
            rescued = await rescue(session, f"rescue/{number}", seed)
            if rescued is not None and rescued.status == "accepted":
                self.population.admit(await first_tuning(session, rescued))
