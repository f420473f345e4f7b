"""A population in motion: the loops that `hill`, `ga`, `de` and `auto` share."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from functools import partial

import anyio
from anyio.abc import TaskGroup

from kopt.engine.interfaces import Proposal
from kopt.engine.search.operators import Breeding, llm_edits, numeric
from kopt.engine.search.operators.selection import Mating, Method, choose, place
from kopt.engine.search.population import Population, Shard
from kopt.engine.search.strategies import knob_search
from kopt.engine.search.strategies.advisor import advise
from kopt.engine.search.strategies.loops import finish_unfinished, keep_busy
from kopt.engine.search.strategies.repair import attempt_with_repairs, replayed_if_faster
from kopt.engine.search.strategies.session import Numbering, Session
from kopt.engine.search.strategies.sweeps import sweep
from kopt.records import Trial

_FOUNDERS = 4  # a shard's first members come from guided moves: random ones would take a small budget whole


class Progress:
    """Generations and convergence, counted in finished trials over all runs."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._name = f"progress/{name}"
        finished, gained_at, mark = session.study.recall(self._name) or (0, 0, 0.0)
        self.finished, self._gained_at, self._mark = int(finished), int(gained_at), float(mark)
        self.limit = session.config.population * session.config.generations

    @property
    def converged(self) -> bool:
        config = self._session.config
        return self.finished - self._gained_at >= config.patience * config.population

    def generation(self, running: int) -> int:
        return 1 + (self.finished + running) // self._session.config.population

    def count(self) -> None:
        self.finished += 1
        best = self._session.study.best
        if best is not None and best.score > self._mark * (1 + self._session.config.min_gain):
            self._gained_at, self._mark = self.finished, best.score
        self._session.study.remember(self._name, [self.finished, self._gained_at, self._mark])


@dataclass
class Offspring:
    """One child in the making. What is chosen when it is bred decides where it goes when it returns."""

    number: int
    shard: Shard
    method: Method
    mating: Mating | None = None
    operator: str = ""
    llm: str | None = None


class Evolution:
    def __init__(self, session: Session, method: Method, *, uses_llm: bool) -> None:
        config = session.config
        self.session = session
        self.method = method
        self.population = Population(
            min(config.hill_size, config.population) if method == "hill" else config.population,
            config,
            distinct=uses_llm,
        )
        self.progress = Progress(session, "written" if uses_llm else "numeric")
        self.running = 0
        self._admitted = 0
        for trial in session.restored:
            self.population.admit(trial)

    def offspring(self, number: int) -> Offspring:
        shards = self.population.shards
        return Offspring(number, shards[number % len(shards)], self.method)

    def mate(self, offspring: Offspring, shard: Shard, rng: random.Random) -> Mating:
        self.admit_seeds()
        offspring.mating = choose(offspring.method, shard, self.session.config, rng)
        return offspring.mating

    def admit_seeds(self) -> None:
        for seed in self.session.seeds[self._admitted :]:
            self.population.admit(self.session.portfolio.best_variant(seed))
        self._admitted = len(self.session.seeds)

    def settle(self, offspring: Offspring, child: Trial) -> None:
        improved = child.score > offspring.shard.best_score * (1 + self.session.config.min_gain)
        if child.status == "accepted":
            place(offspring.method, offspring.shard, offspring.mating, child)
        self.population.count_child(offspring.shard, improved=improved)

    def is_finished(self) -> bool:
        return self.progress.finished >= self.progress.limit or (self.progress.converged and not self.session.seeding)

    def next_generation(self) -> int:
        self.session.generation = min(self.progress.generation(self.running), self.session.config.generations)
        return self.session.generation


class NumericEvolution(Evolution):
    """With no LLM, the members are knob variants."""

    def __init__(self, session: Session, method: Method) -> None:
        super().__init__(session, method, uses_llm=False)

    async def run(self) -> None:
        session = self.session
        await finish_unfinished(session, "knobs", uses_llm=False)
        await keep_busy(session, self._step, width=self._width, done=self.is_finished, fed=lambda: session.seeding)

    def _width(self, running: int) -> int:
        limit = self.progress.limit // 3 if self.session.seeding else self.progress.limit
        return min(knob_search.knob_width(self.session, running), limit - self.progress.finished)

    async def _step(self) -> bool:
        offspring = self.offspring(self.session.knob_keys.take())
        breeding = Breeding(False, partial(self._breed, offspring), self.next_generation())
        self.running += 1
        for newcomer in self.session.portfolio.newcomers()[:1]:
            await sweep(self.session, newcomer)
        child = await knob_search.attempt_knobs(self.session, offspring.number, breeding, offspring.shard)
        self.running -= 1
        if child is not None:
            self.settle(offspring, child)
            self.progress.count()
        return bool(child or breeding.proposal)

    def _breed(self, offspring: Offspring, shard: Shard, rng: random.Random) -> Proposal | None:
        session = self.session
        self.admit_seeds()
        tuners = session.portfolio.by_prospect()
        swept = [tuner for tuner in tuners if not tuner.is_blind and session.portfolio.can_win(tuner)]
        if proposal := knob_search.guided(session, rng, [*swept, *session.portfolio.newcomers()]):
            return proposal
        if shard.stalls or len(shard.members) >= min(_FOUNDERS, shard.capacity):
            mating, weight = self.mate(offspring, shard, rng), session.config.de_weight
            if proposal := numeric.breed(self.method, mating, session.portfolio, weight, session.study.seen, rng):
                return proposal
        offspring.mating = None
        return knob_search.guided(session, rng, tuners, explores=True)


class LLMEvolution(Evolution):
    """With an LLM, the members are structures, each at its best tuning so far."""

    def __init__(self, session: Session, method: Method) -> None:
        super().__init__(session, method, uses_llm=True)
        self.keys = Numbering(session.study, "child")
        self._breeding = True
        self._being_tuned = 0
        session.listeners.append(self._note)

    async def run(self) -> None:
        session = self.session
        async with anyio.create_task_group() as group:
            group.start_soon(self._resume)
            if self.wants_profiles():
                group.start_soon(advise, session, lambda: self.progress.finished, self._wants_advice)
            await keep_busy(
                session,
                lambda: self._step(group),
                width=self._width,
                done=lambda: session.llms_gone or self.is_finished(),
                fed=lambda: session.seeding,
            )
            self._breeding = False
            session.wake()

    def wants_profiles(self) -> bool:
        return self.session.config.maco is not False

    def room(self) -> float:
        """Trials left before the generation limit."""
        return self.progress.limit - self.progress.finished

    def breed(self, offspring: Offspring, shard: Shard, rng: random.Random) -> Proposal:
        session = self.session
        context = session.context(offspring.llm or session.llm(offspring.number))
        rewrite = offspring.operator == "rewrite" or (
            not offspring.operator and rng.random() < session.config.rewrite_share
        )
        number = offspring.number + (session.config.num_seeds or 2)
        origin = offspring.operator or offspring.method
        return llm_edits.breed(
            origin, self.mate(offspring, shard, rng), context, session.roles, rng, number=number, rewrite=rewrite
        )

    async def _resume(self) -> None:
        for child in await finish_unfinished(self.session, "child", uses_llm=True):
            if child.status == "accepted":
                self.population.admit(await replayed_if_faster(self.session, child))

    def _wants_advice(self) -> bool:
        return self._breeding and not self.is_finished()

    def _note(self, trial: Trial) -> None:
        if trial.model is not None and trial.key.startswith("child/"):
            self.progress.count()
        if trial.status == "accepted":
            for shard in self.population.shards:
                shard.refresh(trial)

    def _width(self, running: int) -> int:
        """A whole window, but not a whole small budget at once: repairs, seeds and children need their part."""
        session, budget = self.session, self.session.study.settings.trials
        share = math.inf if budget is None else math.ceil(budget / 2)
        if session.seeding and self.keys.taken >= share:
            return 0
        return int(min(session.study.window(True), share, self.room()))

    async def _step(self, group: TaskGroup) -> bool:
        offspring = self.offspring(self.keys.take())
        breeding = Breeding(True, partial(self.breed, offspring), self.next_generation())
        self.running += 1
        child = await attempt_with_repairs(self.session, f"child/{offspring.number}", breeding, offspring.shard)
        self.running -= 1
        if child is None:
            return breeding.proposal is not None
        # Replies can come faster than they are tuned. The surplus joins as it is, or the backlog would have no end.
        has_room = self._being_tuned < self.session.study.window(True)
        if self.session.study.builtin and child.status == "accepted" and has_room:
            self._being_tuned += 1
            group.start_soon(self._tune_and_settle, offspring, child)  # aside, so that the next request is not held up
        else:
            self.settle(offspring, child)
        return True

    async def _tune_and_settle(self, offspring: Offspring, child: Trial) -> None:
        self.settle(offspring, await knob_search.first_tuning(self.session, child))
        self._being_tuned -= 1
