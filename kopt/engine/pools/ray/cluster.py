"""The nodes of a cluster as one pool. Nodes may leave and join while it runs."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec
import ray
from anyio.abc import TaskGroup

from kopt.config.settings import Settings
from kopt.engine.log import log
from kopt.engine.pools.ray.evaluator import ClusterEvaluator
from kopt.engine.pools.ray.node import Node
from kopt.engine.waiting import Changes
from kopt.errors import InputError, KoptError, WorkerFault
from kopt.records import Device, Task

_LOOK_EVERY_S = 5
_WAIT_FOR_A_NODE_S = 30


def _kind(node: Node) -> tuple[str, str, int]:
    device = node.capacity.devices[0]
    return device.kind, device.name, device.units


class Cluster:
    def __init__(self, settings: Settings, background: TaskGroup) -> None:
        self.background = background
        self.nodes: list[Node] = []  # those in use, and those that were lost
        self.warnings = ()
        self.notes: list[str] = []  # on nodes that are left out, for every task's report
        self.devices: tuple[Device, ...] = ()
        self.compile_slots = 0
        self.measure_slots = 0
        self._settings = settings
        self._wants_gpus = False
        self._claimed: dict[str, Node] = {}  # the latest agent of each node that has been tried
        self._refused: set[str] = set()
        self._changes = Changes()

    @property
    def live_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.is_alive]

    async def start(self) -> None:
        described = await self._describe()
        has_gpus = any(node["Resources"].get("GPU") for node in described)
        wanted = {name.lower() for name in self._settings.device}
        self._wants_gpus = has_gpus if wanted == {"auto"} else wanted != {"cpu"}
        if not self._wants_gpus:
            self._settings = msgspec.structs.replace(self._settings, device=("cpu",))

        started = await self._start_new(described)
        if not started:
            lack = f"No node offers Ray {'a GPU' if self._wants_gpus else 'a CPU'}."
            raise InputError(f"The cluster at {self._settings.ray} cannot be used. {' '.join(self.notes) or lack}")
        # A campaign tunes for one kind of device.
        ((self._kind, _),) = Counter(map(_kind, started)).most_common(1)
        await self._adopt(started)
        self.devices = tuple(device for node in self.nodes for device in node.capacity.devices)
        self.compile_slots = sum(node.capacity.compile_slots for node in self.nodes)
        self.measure_slots = sum(node.capacity.measure_slots for node in self.nodes)
        self._first_size = len(self.nodes)
        self.background.start_soon(self._watch)

    async def close(self) -> None:
        async with anyio.create_task_group() as group:
            for node in self._claimed.values():
                group.start_soon(node.stop)

    @asynccontextmanager
    async def open(self, task: Task, *, seeds: bool = True) -> AsyncIterator[ClusterEvaluator]:
        evaluator = ClusterEvaluator(self, task)
        try:
            await evaluator.start(seeds=seeds)
            yield evaluator
        finally:
            evaluator.close()

    def busy_seconds(self) -> dict[str, float]:
        totals = {"compile": 0.0, "device": 0.0}
        for node in self.nodes:
            for name, seconds in node.busy_seconds.items():
                totals[name] = totals.get(name, 0.0) + seconds / self._first_size
        return totals

    async def claim(self) -> Node:
        """The node with the fewest tasks, once one has room."""

        def with_room() -> list[Node]:
            return [node for node in self.live_nodes if node.tenants < node.capacity.measure_slots]

        while not with_room():
            with anyio.move_on_after(_WAIT_FOR_A_NODE_S) as patience:
                await self._changes.next()
            if patience.cancelled_caught and not self.live_nodes:
                raise WorkerFault("Every node of the cluster is lost.")
        node = min(with_room(), key=lambda node: node.tenants)
        node.tenants += 1
        return node

    def release(self, node: Node) -> None:
        node.tenants -= 1
        self._changes.announce()

    async def _describe(self) -> list[dict[str, Any]]:
        return [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]

    async def _watch(self) -> None:
        while True:
            await anyio.sleep(_LOOK_EVERY_S)
            try:
                described = await self._describe()
            except (ray.exceptions.RayError, ConnectionError) as error:
                log.warning("cluster_unreachable", error=str(error))
                continue
            for node in self.live_nodes:
                if node.id not in {description["NodeID"] for description in described}:
                    node.give_up("Ray no longer lists it")
            await self._adopt(await self._start_new(described))

    async def _start_new(self, described: list[dict[str, Any]]) -> list[Node]:
        started = []

        async def start(node: Node) -> None:
            try:
                await node.start(self._settings)
                started.append(node)
            except KoptError as error:
                await self._leave_out(node, str(error), for_good=isinstance(error, InputError))

        async with anyio.create_task_group() as group:
            for description in described:
                node_id = description["NodeID"]
                is_taken = node_id in self._refused or (node_id in self._claimed and self._claimed[node_id].is_alive)
                if not is_taken and description["Resources"].get("GPU" if self._wants_gpus else "CPU"):
                    self._claimed[node_id] = Node(description, self._wants_gpus)
                    group.start_soon(start, self._claimed[node_id])
        return sorted(started, key=lambda node: node.id)

    async def _adopt(self, started: list[Node]) -> None:
        for node in started:
            if _kind(node) == self._kind:
                log.info("node_joined", node=node.name, devices=len(node.capacity.devices))
                self.nodes.append(node)
                self._changes.announce()
            else:
                theirs, ours = (f"{name} with {units} units" for _, name, units in (_kind(node), self._kind))
                await self._leave_out(node, f"it has {theirs}, and the others have {ours}", for_good=True)

    async def _leave_out(self, node: Node, why: str, *, for_good: bool) -> None:
        log.warning("node_left_out", node=node.name, why=why)
        warning = f"Node {node.name} is left out: {why.rstrip('.')}."
        if warning not in self.notes:
            self.notes.append(warning)
        if for_good:
            self._refused.add(node.id)
        await node.stop()
