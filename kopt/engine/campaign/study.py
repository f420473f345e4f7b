"""The `Study` that a strategy is given."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from kopt.config.settings import Settings
from kopt.engine.campaign.recall import with_recalled_knobs
from kopt.engine.interfaces import Describing, Operator, Proposal, SearchOver
from kopt.engine.log import log
from kopt.engine.pipeline.flow import Pipeline
from kopt.engine.retry import retrying
from kopt.engine.state.job import Job
from kopt.engine.state.search import Search
from kopt.errors import WorkerFault
from kopt.records import Briefing, Failure, Profile, Reason, Reply, Request, Seed, Task, TaskInfo, Trial, digest
from kopt.records.sweep import Reading
from kopt.store import StageRecord

# Advice shares the table of replies with trials, and a strategy may give both the same key.
_ADVICE = ".advice"


class TaskStudy:
    def __init__(self, search: Search, pipeline: Pipeline) -> None:
        self._search = search
        self._pipeline = pipeline
        self._store = search.store
        self._unfinished: list[str] = []
        self._highest_indexes: dict[str, int] = {}
        self._seed_origins = self._store.seed_origins()
        self._expects_seeds = self.builtin and not self._store.has_all_seeds()
        self._profiling = anyio.Lock()

    @property
    def task(self) -> Task:
        return self._search.task

    @property
    def info(self) -> TaskInfo:
        return self._search.info

    @property
    def briefing(self) -> Briefing:
        return self._search.briefing

    @property
    def settings(self) -> Settings:
        return self._search.shared.settings

    @property
    def llms(self) -> tuple[str, ...]:
        return () if self._search.llms_gone else self._search.shared.llms

    @property
    def builtin(self) -> bool:
        return self._search.shared.builtin

    @property
    def best(self) -> Trial | None:
        return self._search.best

    def window(self, uses_llm: bool) -> int:
        return self._pipeline.window(uses_llm)

    @property
    def compile_cores(self) -> float:
        return self._pipeline.slots.cores_a_search

    async def compile_settings(self, sources: Sequence[str]) -> list[dict[str, Failure]]:
        self._search.require_open()
        try:
            return await retrying(lambda: self._search.evaluator.compile_settings(sources), self.task.name, "compile")
        except WorkerFault:
            return [{} for _ in sources]

    async def sweep(self, sources: Sequence[str], launchers: tuple[str, ...], settings: int) -> list[Reading | Failure]:
        search = self._search
        search.require_open()
        try:
            outcomes = await retrying(lambda: search.evaluator.sweep(sources, launchers), self.task.name, "sweep")
        except WorkerFault as fault:
            outcomes = [Failure(Reason.CRASH, str(fault))] * len(sources)
        failures = [outcome.detail[:300] for outcome in outcomes if isinstance(outcome, Failure)]
        timed = 0 if isinstance(outcomes[0], Failure) else settings
        search.shared.settings_timed += timed
        log.info("sweep", task=self.task.name, variants=len(sources) - 1, settings=timed, failures=failures)
        return outcomes

    def start(self, tasks: TaskGroup) -> None:
        """Take up what an earlier run left, ahead of anything new, and begin to make seeds."""
        jobs = []
        for key, begun in self._store.unfinished().items():
            parents = tuple(self._store.trial(number) for number in begun.parents)
            proposal = Proposal(begun.origin, parents, request=begun.request, generation=begun.generation)
            reply = self._store.reply(key)
            jobs.append(Job(self._search, key, True, proposal=proposal, reply=reply, is_paid_for=reply is not None))
            self._unfinished.append(key)
            if reply:
                self._search.folder.write_reply(key, reply)
        for job in sorted(jobs, key=lambda job: not job.is_paid_for):
            self._search.track(job)
            tasks.start_soon(self._pipeline.submit, job)
        if self._expects_seeds:
            tasks.start_soon(self._collect_seeds)

    async def seeds(self) -> AsyncIterator[Seed]:
        search = self._search
        given = 0
        while self.builtin and not search.ended_by:
            if given < len(self._seed_origins):
                given += 1
                yield self._store.seed(self._seed_origins[given - 1])
            elif self._expects_seeds:
                await search.changes.next()
            else:
                return

    async def _collect_seeds(self) -> None:
        try:
            await retrying(self._store_seeds, self.task.name, "seeds")
            self._store.set_has_all_seeds()
        except WorkerFault as fault:
            self.note(f"Some seeds could not be made: {fault}")
        self._expects_seeds = False
        self._search.changes.announce()

    async def _store_seeds(self) -> None:
        async for seed in self._search.evaluator.seeds():
            if seed.origin in self._seed_origins:
                continue
            log.info("seed", task=self.task.name, origin=seed.origin, has_source=bool(seed.source), note=seed.note)
            if seed.source is None and seed.note:
                self.note(f"No {seed.origin} seed: {seed.note}")
            for each in filter(None, [with_recalled_knobs(seed, self._store), seed]):
                if each.origin not in self._seed_origins:
                    self._store.add_seed(each)
                    self._seed_origins.append(each.origin)
            self._search.changes.announce()

    async def region_seed(self) -> Seed:
        evaluator = self._search.evaluator
        if not isinstance(evaluator, Describing):
            return Seed("regions", None)
        self._search.require_open()
        try:
            seed = await retrying(evaluator.region_seed, self.task.name, "seeds")
        except WorkerFault as fault:
            seed = Seed("regions", None, str(fault))
        if seed.source is None:
            self.note(f"No regions seed: {seed.note}")
        return seed

    async def attempt(self, key: str, operator: Operator, shard: Any = None) -> Trial | None:
        return await self._attempt(Job(self._search, key, operator.uses_llm, operator, shard))

    async def attempt_seed(self, key: str, seed: Seed) -> Trial | None:
        proposal = Proposal(seed.origin, source=seed.source)
        return await self._attempt(Job(self._search, key, False, proposal=proposal, is_first_seed=not seed.rank))

    async def _attempt(self, job: Job) -> Trial | None:
        if trial := self._store.trial_by_key(job.key):
            await anyio.lowlevel.checkpoint()
            return trial
        return (await self._run(self._search.jobs.get(job.key, job))).trial

    async def consult(self, key: str, request: Request) -> Reply:
        key += _ADVICE
        reply = self._store.reply(key)
        if reply is None:
            job = Job(self._search, key, True, is_advice=True, proposal=Proposal("advice", request=request))
            job = await self._run(self._search.jobs.get(key, job))
            await self._search.shared.make_durable(job.reply_stored_at)
            reply = job.reply
        if reply is None:
            raise SearchOver(self._search.ended_by)
        return reply

    async def _run(self, job: Job) -> Job:
        if job.key not in self._search.jobs:
            self._search.track(job)
            self._count_key(job.key)
            await self._pipeline.submit(job)
        await job.ended.wait()
        if job.refusal and not job.trial:
            raise type(job.refusal)(*job.refusal.args)
        return job

    async def profile(self, trial: Trial) -> Profile:
        candidate = trial.candidate
        if candidate is None:
            return Profile("estimate", note="The trial has no code to profile.")
        async with self._profiling:
            if profile := self._store.profile(trial.number):
                return profile
            self._search.require_open()
            try:
                profile = await retrying(lambda: self._search.evaluator.profile(candidate), self.task.name, "profile")
            except WorkerFault as fault:
                return Profile("estimate", note=f"Profiling failed: {fault}")
            self._store.add_profile(trial.number, profile)
        log.info("profile", task=self.task.name, trial=trial.number, tool=profile.tool, note=profile.note)
        if profile.note:
            self.note(profile.note)
        if profile.flame_graph:
            self._search.folder.write_flame_graph(profile.flame_graph)
        return profile

    def seen(self, source: str) -> bool:
        source_digest = digest(source)
        return source_digest in self._search.digests_in_flight or self._store.has_source(source_digest)

    def top(self, count: int, *, distinct: bool = False) -> list[Trial]:
        return self._store.top(count, distinct=distinct)

    def next_index(self, prefix: str) -> int:
        if prefix not in self._highest_indexes:
            self._highest_indexes[prefix] = self._store.highest_index(prefix)
            for key in self._search.jobs:
                self._count_key(key)
        return self._highest_indexes[prefix] + 1

    def _count_key(self, key: str) -> None:
        for numbered in re.finditer(r"/([0-9]+)", key):
            prefix = key[: numbered.start()]
            if prefix in self._highest_indexes:
                self._highest_indexes[prefix] = max(self._highest_indexes[prefix], int(numbered[1]))

    def unfinished(self, prefix: str) -> list[str]:
        return [key for key in self._unfinished if key.startswith(f"{prefix}/")]

    def recall(self, name: str) -> Any:
        return self._store.recall(name)

    def remember(self, name: str, value: Any) -> None:
        self._store.remember(name, value)

    def record_stage(self, name: str, *, skipped: bool, reason: str = "") -> None:
        log.info("stage_skipped" if skipped else "stage", task=self.task.name, stage=name, reason=reason)
        self._store.add_stage(StageRecord(name, skipped, reason))

    def note(self, text: str) -> None:
        self._search.note(text)
