"""The engine's handle on one node's agent."""

from __future__ import annotations

from typing import Any

import anyio
import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kopt.config.llm import LLMSettings
from kopt.config.settings import Settings
from kopt.engine.log import log
from kopt.engine.pools.ray.agent import Agent, Answer, Capacity, kopt_version
from kopt.errors import InputError, WorkerFault

_START_S = 120
_STOP_S = 10


class Node:
    capacity: Capacity

    def __init__(self, description: dict[str, Any], wants_gpus: bool) -> None:
        self.id: str = description["NodeID"]
        self.name = f"{description['NodeManagerAddress']} ({self.id[:8]})"
        self.is_alive = True
        self.tenants = 0
        self.busy_seconds: dict[str, float] = {}
        resources = description["Resources"]
        # It takes the whole node, so that Ray puts nothing beside a timing.
        options = {
            "num_cpus": resources.get("CPU", 0),
            "num_gpus": resources.get("GPU", 0) if wants_gpus else 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False),
        }
        self._actor = ray.remote(Agent).options(**options).remote()

    async def start(self, settings: Settings) -> None:
        # A node has no use for anything about the LLMs, and an address may hold a password.
        settings = msgspec.structs.replace(settings, model=(), base_url=None, llm=LLMSettings())
        try:
            with anyio.fail_after(_START_S):
                self.capacity = await self.call("start", settings)
        except TimeoutError:
            raise WorkerFault(f"it did not start within {_START_S} s; other Ray work may be holding it") from None
        except RuntimeError as error:
            raise InputError(f"kopt does not run there: {str(error).strip().splitlines()[-1]}") from None
        if self.capacity.kopt_version != kopt_version():
            raise InputError(f"it has kopt {self.capacity.kopt_version}, and this machine has {kopt_version()}")

    async def call(self, method: str, *arguments: Any) -> Any:
        if not self.is_alive:
            raise WorkerFault(f"Node {self.name} is lost.")
        pending = self._actor.call.remote(method, *arguments)
        try:
            answer: Answer = await pending
        except anyio.get_cancelled_exc_class():
            ray.cancel(pending)
            raise
        except ray.exceptions.RayTaskError as error:
            raise RuntimeError(f"on node {self.name}: {error}") from None
        except ray.exceptions.RayError as error:
            self.give_up(str(error))
            raise WorkerFault(f"Node {self.name} is lost: {str(error).strip().splitlines()[-1]}") from None
        self.busy_seconds = answer.busy_seconds
        if answer.error:
            raise answer.error
        return answer.value

    def give_up(self, why: str) -> None:
        if self.is_alive:
            log.warning("node_lost", node=self.name, why=why)
            self._kill()

    async def stop(self) -> None:
        try:
            with anyio.move_on_after(_STOP_S):
                await self.call("stop")
        except (WorkerFault, RuntimeError):
            pass  # its workers die with it
        self._kill()

    def _kill(self) -> None:
        self.is_alive = False
        ray.kill(self._actor)
