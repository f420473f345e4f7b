"""Knob moves: all of the search without an LLM, and what fills the device's gaps with one."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio

from kopt.engine.interfaces import Proposal
from kopt.engine.search.operators import Breeding, numeric
from kopt.engine.search.operators.selection import Method, choose
from kopt.engine.search.strategies.loops import finish_unfinished, keep_busy
from kopt.engine.search.strategies.payoff import Payoff
from kopt.engine.search.strategies.session import Session
from kopt.engine.search.tuning import Portfolio, Tuner
from kopt.records import Trial

_GUIDED = "tune"
_NEWCOMER_TURN = 4  # every fourth trial goes to a new structure, even one with poor prospects


def knob_width(session: Session, running: int) -> int:
    """How many knob trials may be in flight.

    Each is chosen without the others' results, so few go at once while there is little to go on or to spend.
    """
    taken, budget = session.knob_keys.taken, session.study.settings.trials
    width = min(session.study.window(False), 2 + (taken - running) // 3)
    if budget is None:
        return width
    if session.seeding and taken >= budget // 3:
        return 0
    if session.asking and session.may_ask and taken >= budget * session.config.knob_share:
        return 0
    return min(width, max(2, budget // 12))


def guided(session: Session, rng: random.Random, tuners: Sequence[Tuner]) -> Proposal | None:
    """The best next move of the first of these structures that has one."""
    seen, budget = session.study.seen, session.study.settings.trials
    closing = budget is not None and budget - session.trials <= 3
    for tuner in tuners:
        proposal = tuner.assemble(seen, urgent=closing) or session.portfolio.carry_over(tuner, seen)
        proposal = proposal or (tuner.guess(rng, seen) if session.hurried else None)
        if proposal is None:
            started = anyio.current_time()
            proposal = tuner.explore(rng, seen)
            session.thinking_s += anyio.current_time() - started
        if proposal:
            return proposal
    return None


def candidates(portfolio: Portfolio, number: int) -> list[Tuner]:
    """The structures in the order in which trial `number` considers them."""
    newcomers = portfolio.newcomers() if number % _NEWCOMER_TURN == 0 else []
    return [*newcomers[:1], *portfolio.by_prospect()]


async def first_tuning(session: Session, trial: Trial) -> Trial:
    """A structure's best variant after a little tuning, so that unlucky block sizes do not sink a good idea."""
    tuner = session.portfolio.tuner_of(trial)
    if tuner is None or not session.study.builtin:
        return trial

    def move(tuner: Tuner, rng: random.Random) -> Proposal | None:
        return guided(session, rng, [tuner])

    while session.portfolio.needs_first_tuning(tuner) and knob_width(session, 0):
        breeding = Breeding(False, move, session.generation)
        if await attempt_knobs(session, session.knob_keys.take(), breeding, tuner) is None:
            break
    return session.portfolio.best_variant(trial)


async def attempt_knobs(session: Session, number: int, breeding: Breeding, shard: Any) -> Trial | None:
    trial = await session.attempt(f"knobs/{number}", breeding, shard)
    if trial is None and breeding.proposal is None:
        session.knob_keys.give_back(number)
    return trial


class KnobSearch:
    """Guided moves, and once a structure has had a population's worth, also `methods` on its shard, by their payoff."""

    def __init__(self, session: Session, methods: Sequence[Method] = (), *, to_the_end: bool = False) -> None:
        self._session = session
        self._methods = {str(method): method for method in methods}
        self._to_the_end = to_the_end
        self._payoff = Payoff(session.study, "knobs")
        mark, gained_at = session.study.recall("knobs/last_gain") or (0.0, 0)
        self._mark, self._gained_at = float(mark), int(gained_at)
        session.listeners.append(self._note_gain)

    async def run(self) -> None:
        session = self._session
        await finish_unfinished(session, "knobs", uses_llm=False)
        await keep_busy(
            session,
            self._step,
            width=lambda running: knob_width(session, running),
            done=self._converged,
            fed=lambda: session.seeding or session.asking,
        )

    def _note_gain(self, trial: Trial) -> None:
        if trial.score > self._mark * (1 + self._session.config.min_gain):
            self._mark, self._gained_at = trial.score, self._session.knob_keys.taken
            self._session.study.remember("knobs/last_gain", [self._mark, self._gained_at])

    def _converged(self) -> bool:
        session, config = self._session, self._session.config
        if self._to_the_end or session.seeding or session.asking:
            return False
        patience = config.patience * config.population if session.llms_gone else config.stall_trials
        return session.knob_keys.taken - self._gained_at >= patience

    async def _step(self) -> bool:
        session = self._session
        number = session.knob_keys.take()
        if not session.study.llms:
            session.generation = 1 + (number - 1) // session.config.population
        breeding = Breeding(False, partial(self._breed, number), session.generation)
        trial = await attempt_knobs(session, number, breeding, session.portfolio)
        if trial is not None and breeding.proposal is not None:
            tuner = session.portfolio.tuner_of(trial)
            self._payoff.reward(trial.origin.removeprefix("knobs:"), float(tuner is not None and tuner.best is trial))
        return bool(trial or breeding.proposal)

    def _breed(self, number: int, portfolio: Portfolio, rng: random.Random) -> Proposal | None:
        session, config = self._session, self._session.config
        tuners = candidates(portfolio, number)
        is_turn = number % (16 if session.hurried else 2) == 1
        if is_turn and tuners and tuners[0].has_moves and tuners[0].started >= config.population:
            choice = self._payoff.choose([_GUIDED, *self._methods], rng)
            if choice != _GUIDED:
                mating = choose(self._methods[choice], tuners[0].shard, config, rng)
                if proposal := numeric.breed(choice, mating, portfolio, config.de_weight, session.study.seen, rng):
                    return proposal
        return guided(session, rng, tuners)
