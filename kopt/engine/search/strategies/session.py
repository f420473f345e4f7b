"""What a strategy knows about its task while it runs."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import anyio

from kopt.engine.interfaces import LLMsGone, SearchOver, Study
from kopt.engine.llm import prompts
from kopt.engine.search.operators import Breeding
from kopt.engine.search.operators.llm_edits import roles_with
from kopt.engine.search.population import structure
from kopt.engine.search.tuning import Portfolio, Tuner
from kopt.records import Profile, Reply, Request, Seed, Trial

_RESTORED = 200  # the trials that a resume reads back, however many there were
_HISTORY = 24


class Numbering:
    """The keys `prefix/1`, `prefix/2` and so on, over all runs of a campaign."""

    def __init__(self, study: Study, prefix: str) -> None:
        self.prefix = prefix
        self._next = study.next_index(prefix)
        self._unused: list[int] = []

    @property
    def taken(self) -> int:
        return self._next - 1 - len(self._unused)

    def take(self) -> int:
        if self._unused:
            return heapq.heappop(self._unused)
        self._next += 1
        return self._next - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._unused, number)


class Session:
    """A study whose refusals are flags: raised inside a task group, they would cancel attempts that are paid for."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.config = study.settings.search
        self.portfolio = Portfolio(
            self.config, study.info.device.kind == "cuda", lambda key: study.recall(f"sweeps/{key}")
        )
        self.roles = roles_with(self.config.roles) if self.config.maco is not False else {}
        self.knob_keys = Numbering(study, "knobs")
        self.over = False
        self.seeding = study.builtin  # more built-in seeds may come
        self.asking = bool(study.llms)  # more LLM-written candidates may come
        self.llms_gone = not study.llms
        self.seeds: list[Trial] = []  # the built-in ones that ran, and the frames made of regions
        self.examples: list[str] = study.recall("examples") or []  # the library's, and then the seeds'
        self.advice: str = study.recall("advice") or ""
        self.profiles: dict[str, Profile] = {}  # by structure
        self.generation = 0
        self.trials = 0  # finished, over all runs, as far as their numbers show
        self.news = 0  # rises with everything that may give an idle loop something to breed
        self.listeners: list[Callable[[Trial], None]] = []
        self.framing = anyio.Lock()  # held while the frame of generated regions is made
        self.seed_scope = anyio.CancelScope()
        self._history: deque[Trial] = deque(maxlen=_HISTORY)
        self.first_seeds = 0  # those of the first rank that are in flight
        self.sweeping: list[Tuner] = []  # for each sweep in flight
        self.trials_owed = 0  # to combinations of the settings that sweeps have timed
        self._wakeup = anyio.Event()
        self.restored = self._leaders()
        self._known = {trial.number for trial in self.restored}
        for trial in sorted(self.restored, key=lambda trial: trial.number):
            self.portfolio.observe(trial)

    @property
    def may_ask(self) -> bool:
        return not (self.over or self.llms_gone)

    async def attempt(self, key: str, breeding: Breeding, shard: Any = None) -> Trial | None:
        """None if nothing was bred, or nothing more is admitted."""
        if self.over or (breeding.uses_llm and self.llms_gone and not breeding.outlasts_silence):
            return None
        return await self._observed(self.study.attempt(key, breeding, shard))

    async def attempt_seed(self, key: str, seed: Seed) -> Trial | None:
        return None if self.over else await self._observed(self.study.attempt_seed(key, seed))

    async def _observed(self, attempt: Awaitable[Trial | None]) -> Trial | None:
        trial = None
        with self.refusals():
            trial = await attempt
        if trial is not None:
            self._observe(trial)
        return trial

    async def consult(self, key: str, request: Request) -> Reply | None:
        with self.refusals():
            return await self.study.consult(key, request)
        return None

    async def profile(self, trial: Trial) -> Profile | None:
        with self.refusals():
            # The picture is for people, and too large to keep for every leader of a long search.
            self.profiles[structure(trial)] = replace(await self.study.profile(trial), flame_graph="")
            return self.profiles[structure(trial)]
        return None

    def context(self, llm: str | None, role: str = "") -> prompts.Context:
        history, examples = tuple(self._history), tuple(self.examples)
        study, chosen = self.study, self.roles.get(role)
        return prompts.Context(study.task, study.info, llm, chosen, self.advice, examples, history, study.briefing)

    def llm(self, number: int) -> str | None:
        """The configured LLMs in turn."""
        llms = self.study.llms
        return llms[(number - 1) % len(llms)] if llms else None

    def wake(self, *, news: bool = True) -> None:
        self.news += news
        self._wakeup.set()
        self._wakeup = anyio.Event()

    async def wait(self) -> None:
        await self._wakeup.wait()

    def _leaders(self) -> list[Trial]:
        """The fastest trials, and the best of the other structures, which knob variants would crowd out."""
        trials = [*self.study.top(_RESTORED), *self.study.top(min(self.config.population, _RESTORED), distinct=True)]
        return list({trial.number: trial for trial in trials}.values())

    def _observe(self, trial: Trial) -> None:
        self.trials = max(self.trials, trial.number)
        if trial.number not in self._known:
            self.portfolio.observe(trial)
        self._forget_discredited()
        if trial.model is not None:
            self._history.append(trial)
        for listener in self.listeners:
            listener(trial)
        self.wake()

    def _forget_discredited(self) -> None:
        """A trial faster than the study's best has failed its audit, and must not lead the search."""
        best = self.study.best
        self.portfolio.forget_above(best.score * (1 + 1e-9) if best else 0.0, self._leaders)

    @contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except LLMsGone:
            self.llms_gone = True
            self.wake()
        except SearchOver:
            self.over = True
            self.seed_scope.cancel()
            self.wake()
