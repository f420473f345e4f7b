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
from kopt.engine.search.strategies.sweeps import is_crowded, is_thrifty, sweep, sweeps_at_once
from kopt.engine.search.tuning import Portfolio, Tuner
from kopt.records import Trial
from kopt.records.trial import TRAILING

_GUIDED = "combine"
_NEWCOMER_TURN = 4  # every fourth turn goes to a new structure, even one with poor prospects
_CONTENDS_WITHIN = 1.05  # of the leader's latency
_MOST_TRIALS_WAITING = 2
_MOST_COMBINATIONS_WAITING = 3  # enough to keep a device busy; more would only be chosen on older results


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


def guided(session: Session, rng: random.Random, tuners: Sequence[Tuner], *, explores: bool = False) -> Proposal | None:
    """What sweeps have found for one of these structures, or else a new setting for one that has no sweeps."""
    seen = session.study.seen
    for tuner in tuners:
        if proposal := tuner.assemble(seen):
            return proposal
    new = (tuner.explore(rng, seen) for tuner in tuners if explores or tuner.is_blind)
    return next(filter(None, new), None)


def candidates(portfolio: Portfolio, number: int) -> list[Tuner]:
    """The structures in the order in which turn `number` considers them."""
    newcomers = portfolio.newcomers() if number % _NEWCOMER_TURN == 0 else []
    return [*newcomers[:1], *portfolio.by_prospect()]


async def first_tuning(session: Session, trial: Trial) -> Trial:
    """A structure's best variant after a little tuning, so that unlucky block sizes do not sink a good idea."""
    tuner = session.portfolio.tuner_of(trial)
    if tuner is None or not session.study.builtin:
        return trial

    def move(tuner: Tuner, rng: random.Random) -> Proposal | None:
        return guided(session, rng, [tuner])

    while session.portfolio.needs_first_tuning(tuner) and knob_width(session, 0) and not session.over:
        has_swept = await sweep(session, tuner)
        breeding = Breeding(False, move, session.generation)
        await attempt_knobs(session, session.knob_keys.take(), breeding, tuner)
        if not has_swept and breeding.proposal is None:
            break
    return session.portfolio.best_variant(trial)


async def attempt_knobs(session: Session, number: int, breeding: Breeding, shard: Any) -> Trial | None:
    trial = await session.attempt(f"knobs/{number}", breeding, shard)
    if trial is None and breeding.proposal is None:
        session.knob_keys.give_back(number)
    return trial


class KnobSearch:
    """Sweeps, and beside them trials of what they find.

    Once a structure has had a population's worth of variants, `methods` breed on its shard too, by their payoff.
    """

    def __init__(self, session: Session, methods: Sequence[Method] = (), *, to_the_end: bool = False) -> None:
        self._session = session
        self._methods = {str(method): method for method in methods}
        self._to_the_end = to_the_end
        self._payoff = Payoff(session.study, "knobs")
        self._sweeps = 0
        self._combining: set[int] = set()  # the knob trials in flight that are combinations
        mark, gained_at = session.study.recall("knobs/last_gain") or (0.0, 0)
        self._mark, self._gained_at = float(mark), int(gained_at)
        session.listeners.append(self._note_gain)

    async def run(self) -> None:
        session = self._session
        await finish_unfinished(session, "knobs", uses_llm=False)
        async with anyio.create_task_group() as group:
            group.start_soon(self._keep_sweeping)
            await keep_busy(
                session,
                self._step,
                width=lambda running: knob_width(session, running),
                done=self._converged,
                fed=lambda: session.seeding or session.asking or bool(session.sweeping or self._next_to_sweep(1)),
            )
            group.cancel_scope.cancel()

    # Sweeps

    async def _keep_sweeping(self) -> None:
        await keep_busy(self._session, self._sweep, width=self._sweep_width, done=lambda: False, fed=lambda: True)

    def _next_to_sweep(self, number: int) -> Tuner | None:
        """Tuning that has stopped paying goes on only where there is no new structure to give the time to."""
        session = self._session
        tuners = [tuner for tuner in candidates(session.portfolio, number) if tuner.has_moves and not tuner.is_blind]
        # Only the best prospect may fill every place, and not while a likely winner is yet to be judged.
        leader = None if session.first_seeds else next(iter(session.portfolio.by_prospect()), None)
        tuners = [tuner for tuner in tuners if tuner is leader or tuner not in session.sweeping]
        if is_crowded(session):
            tuners = list(filter(self._is_in_the_running, tuners))
        if paying := [tuner for tuner in tuners if tuner.is_paying and session.portfolio.can_win(tuner)]:
            return paying[0]
        goes_on = self._to_the_end and not (session.seeding or session.asking or session.sweeping)
        return tuners[0] if tuners and goes_on else None

    def _is_in_the_running(self, tuner: Tuner) -> bool:
        """The compiler's seed is quick to build, so it may lead only because no recipe's has been judged yet."""
        session = self._session
        is_early = session.first_seeds > 0 and tuner.best.origin.startswith("compiler")
        return not is_early and tuner.latency_ms <= TRAILING * session.portfolio.by_latency()[0].latency_ms

    def _sweep_width(self, running: int) -> int:
        session = self._session
        is_ahead = is_thrifty(session) and session.trials_owed + running >= _MOST_TRIALS_WAITING
        return 0 if is_ahead or not knob_width(session, 0) else sweeps_at_once(session)

    async def _sweep(self) -> bool:
        self._sweeps += 1
        while tuner := self._next_to_sweep(self._sweeps):
            if await sweep(self._session, tuner):
                return True
            if tuner.has_moves:
                break
        return False

    # Trials

    def _note_gain(self, trial: Trial) -> None:
        if trial.score > self._mark * (1 + self._session.config.min_gain):
            self._mark, self._gained_at = trial.score, self._session.knob_keys.taken
            self._session.study.remember("knobs/last_gain", [self._mark, self._gained_at])

    def _converged(self) -> bool:
        session, config = self._session, self._session.config
        if self._to_the_end or session.seeding or session.asking:
            return False
        patience = config.patience * config.population if session.llms_gone else config.stall_trials
        return session.knob_keys.taken - self._gained_at >= patience and not session.sweeping

    async def _step(self) -> bool:
        session = self._session
        number = session.knob_keys.take()
        if not session.study.llms:
            session.generation = 1 + (number - 1) // session.config.population
        breeding = Breeding(False, partial(self._breed, number), session.generation)
        trial = await attempt_knobs(session, number, breeding, session.portfolio)
        self._combining.discard(number)
        if trial is not None and breeding.proposal is not None:
            tuner = session.portfolio.tuner_of(trial)
            self._payoff.reward(trial.origin.removeprefix("knobs:"), float(tuner is not None and tuner.best is trial))
        return bool(trial or breeding.proposal)

    def _breed(self, number: int, portfolio: Portfolio, rng: random.Random) -> Proposal | None:
        session = self._session
        tuners = candidates(portfolio, number)
        has_room = len(self._combining) < _MOST_COMBINATIONS_WAITING
        is_owed = session.trials_owed > 0 and has_room
        session.trials_owed -= is_owed
        fills_in = self._to_the_end and has_room and not is_thrifty(session)
        hopeful = [tuner for tuner in tuners if not tuner.is_blind and portfolio.can_win(tuner)]
        proposal = guided(session, rng, hopeful)
        if proposal is None and tuners and (is_owed or tuners[0].is_blind) and number % 2:
            proposal = self._by_method(tuners[0], rng)
        if proposal is None and (is_owed or fills_in) and (proposal := self._combination(rng)):
            self._combining.add(number)
        blind = [each for each in tuners if each.is_blind and self._is_due(each, tuners)]
        if (proposal := proposal or guided(session, rng, blind)) is None and has_room:
            session.trials_owed = 0  # there is nothing to spend them on, and sweeps may be waiting for that
        return proposal

    def _is_due(self, tuner: Tuner, tuners: Sequence[Tuner]) -> bool:
        return self._session.portfolio.can_win(tuner) or all(each.is_blind or not each.has_moves for each in tuners)

    def _by_method(self, tuner: Tuner, rng: random.Random) -> Proposal | None:
        session, config = self._session, self._session.config
        if not tuner.has_moves or tuner.started < config.population:
            return None
        if (choice := self._payoff.choose([_GUIDED, *self._methods], rng)) == _GUIDED:
            return None
        mating = choose(self._methods[choice], tuner.shard, config, rng)
        return numeric.breed(choice, mating, session.portfolio, config.de_weight, session.study.seen, rng)

    def _combination(self, rng: random.Random) -> Proposal | None:
        """A number of trials that the user has asked for is spent even where no runner-up is close."""
        study, tuners = self._session.study, self._session.portfolio.by_latency()
        is_choosy = study.settings.trials is None
        near = [each for each in tuners if not is_choosy or each.latency_ms <= _CONTENDS_WITHIN * tuners[0].latency_ms]
        proposals = (each.combine(rng, study.seen, is_choosy=is_choosy) for each in near if not each.is_blind)
        return next(filter(None, proposals), None)
