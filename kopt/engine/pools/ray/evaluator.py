"""One task's place on a cluster: a branch on each node that it uses, each with baselines of its own."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import anyio

from kopt.engine.log import log
from kopt.engine.pools.ray.node import Node
from kopt.engine.state import scale
from kopt.errors import KoptError, WorkerFault
from kopt.records import Briefing, Candidate, Failure, Measurement, Profile, Region, Seed, Task, TaskInfo
from kopt.records.sweep import Reading
from kopt.source.neighbours import neighbours

if TYPE_CHECKING:
    from kopt.engine.pools.ray.cluster import Cluster

_tickets = itertools.count()


@dataclass(eq=False)
class Branch:
    node: Node
    ticket: int
    info: TaskInfo
    has_seeds: bool
    candidates: set[Candidate] = field(default_factory=set)  # sent here to compile, and not yet measured
    chosen_at: float = 0.0  # among equals, they take turns

    async def work(self, method: str, *arguments: Any) -> Any:
        return await self.node.call("work", self.ticket, method, *arguments)


class ClusterEvaluator:
    """Its `info` is that of its first branch, and every latency is brought to that scale."""

    info: TaskInfo
    has_all_baselines = True

    def __init__(self, cluster: Cluster, task: Task) -> None:
        self._cluster = cluster
        self._task = task
        self._files = neighbours(task)
        self._branches: list[Branch] = []
        self._tried: set[Node] = set()
        self._is_closed = False
        self._reopening = anyio.Lock()
        self._spreading: list[anyio.CancelScope] = []
        # A candidate is measured where its kernels were built, so each device needs one more in waiting.
        self.width = 2 * len(cluster.devices)

    async def start(self, *, seeds: bool) -> None:
        node = await self._cluster.claim()
        self._cluster.background.start_soon(self._spread_soon)
        info = (await self._open_on(node, seeds=seeds)).info
        self.info = replace(info, warnings=(*info.warnings, *self._cluster.notes))

    async def all_baselines(self) -> None:
        """A branch opens with them all."""

    def close(self) -> None:
        self._is_closed = True
        for scope in self._spreading:
            scope.cancel()
        for branch in self._branches:
            self._cluster.background.start_soon(self._vacate, branch.node, branch.ticket)
        self._branches = []

    async def seeds(self) -> AsyncIterator[Seed]:
        branch = await self._branch_with_seeds()
        for index in itertools.count():
            seed = await branch.node.call("next_seed", branch.ticket, index)
            if seed is None:
                return
            yield seed

    async def briefing(self) -> Briefing:
        briefing: Briefing = await (await self._least_busy()).work("briefing")
        return briefing

    async def region_seed(self) -> Seed:
        seed: Seed = await (await self._least_busy()).work("region_seed")
        return seed

    async def compile(self, candidate: Candidate) -> Failure | None:
        branch = await self._place(candidate)
        try:
            failure: Failure | None = await branch.work("compile", candidate)
        except BaseException:
            branch.candidates.discard(candidate)
            raise
        if failure:
            branch.candidates.discard(candidate)
        return failure

    async def compile_settings(self, sources: Sequence[str]) -> list[dict[str, Failure]]:
        faults: list[dict[str, Failure]] = await (await self._sweeping_branch()).work("compile_settings", sources)
        return faults

    async def sweep(self, sources: Sequence[str], launchers: tuple[str, ...]) -> list[Reading | Failure]:
        outcomes: list[Reading | Failure] = await (await self._sweeping_branch()).work("sweep", sources, launchers)
        return outcomes

    async def measure(self, candidate: Candidate, best_ms: float | None = None) -> Measurement | Failure:
        branch = await self._place(candidate)
        best_there = None if best_ms is None else best_ms / scale.factor(branch.info, self.info)
        try:
            outcome: Measurement | Failure = await branch.work("measure", candidate, best_there)
        finally:
            branch.candidates.discard(candidate)
        log.debug("measured", task=self._task.name, node=branch.node.name)
        return scale.rescale(outcome, branch.info, self.info) if isinstance(outcome, Measurement) else outcome

    async def audit(
        self, source: str, ceded: tuple[Region, ...] = (), is_baseline: bool = False, final: bool = False
    ) -> Measurement | Failure:
        outcome: Measurement | Failure = await (await self._least_busy()).work(
            "audit", source, ceded, is_baseline, final
        )
        return outcome

    async def profile(self, candidate: Candidate) -> Profile:
        profile: Profile = await (await self._least_busy()).work("profile", candidate)
        return profile

    def _live(self) -> list[Branch]:
        return [branch for branch in self._branches if branch.node.is_alive]

    async def _place(self, candidate: Candidate) -> Branch:
        self._spread()
        branch = next((each for each in self._live() if candidate in each.candidates), None) or await self._least_busy()
        branch.candidates.add(candidate)
        branch.chosen_at = anyio.current_time()
        return branch

    async def _least_busy(self) -> Branch:
        while not self._live():
            async with self._reopening:
                if not self._live():
                    await self._open_on(await self._cluster.claim(), seeds=False)
        return min(
            self._live(), key=lambda each: (len(each.candidates) / len(each.node.capacity.devices), each.chosen_at)
        )

    async def _sweeping_branch(self) -> Branch:
        """Always the same one, as its node has the kernels."""
        return self._live()[0] if self._live() else await self._least_busy()

    async def _branch_with_seeds(self) -> Branch:
        """Seeds are made as a branch opens. If their node is lost, another branch is opened afresh."""
        async with self._reopening:
            if branch := next((each for each in self._live() if each.has_seeds), None):
                return branch
            if self._live():
                branch = self._live()[0]
                self._branches.remove(branch)
                await self._vacate(branch.node, branch.ticket)
            return await self._open_on(await self._cluster.claim(), seeds=True)

    async def _spread_soon(self) -> None:
        await anyio.sleep(1)  # the other tasks of a batch claim their nodes first
        self._spread()

    def _spread(self) -> None:
        """Open a branch on each node that no task uses."""
        for node in self._cluster.live_nodes:
            if not self._is_closed and not node.tenants and node not in self._tried:
                node.tenants += 1
                self._spreading.append(anyio.CancelScope())
                self._cluster.background.start_soon(self._spread_to, node, self._spreading[-1])

    async def _spread_to(self, node: Node, scope: anyio.CancelScope) -> None:
        with scope:
            try:
                await self._open_on(node, seeds=False)
            except KoptError as error:
                log.warning("branch_failed", task=self._task.name, node=node.name, error=str(error))

    async def _open_on(self, node: Node, *, seeds: bool) -> Branch:
        """The node has been claimed already."""
        ticket = next(_tickets)
        self._tried.add(node)
        try:
            info = await node.call("open", ticket, self._task, self._files, seeds)
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            self._cluster.background.start_soon(self._vacate, node, ticket)
            raise
        log.info("branch_opened", task=self._task.name, node=node.name, baselines_ms=info.baselines_ms)
        self._branches.append(Branch(node, ticket, info, seeds))
        return self._branches[-1]

    async def _vacate(self, node: Node, ticket: int) -> None:
        try:
            with suppress(WorkerFault):
                await node.call("close", ticket)
        finally:
            self._cluster.release(node)
