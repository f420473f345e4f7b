"""The compile pool: a confined process for each source, which forks another for each kernel that is new.

The compilers of knob settings serve again, as they have all but a few of the next variants' kernels at hand.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import anyio
import msgspec

from kopt.engine.log import log
from kopt.engine.pools.local.processes import Placement, Worker, WorkerGone
from kopt.engine.pools.local.spawner import Spawner
from kopt.engine.pools.local.urgency import Urgency
from kopt.hw.worker.messages import COMPILE_LIMIT_S, Compile, Compiled, KernelFault, Role
from kopt.records import Failure, Reason

_DRY_RUN_LIMIT_S = 30.0
_VARIANTS_A_WORKER = 200  # each leaves its kernels behind

Faults = tuple[tuple[KernelFault, ...], ...]  # by source


class Compilers:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.busy_s = 0.0
        self._running = 0
        # Jobs at a low priority must not keep the others from a slot.
        self._turns = {urgency: anyio.Semaphore(slots) for urgency in Urgency}
        self._variants: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    async def run(
        self, spawner: Spawner, placement: Placement, job: Compile, urgency: Urgency, role: Role = "compiler"
    ) -> Faults:
        async with self._turns[urgency]:
            start = anyio.current_time()
            self._running += 1
            try:
                return await self._run(spawner, placement, job, urgency, role)
            finally:
                self._running -= 1
                self.busy_s += anyio.current_time() - start

    async def _run(self, spawner: Spawner, placement: Placement, job: Compile, urgency: Urgency, role: Role) -> Faults:
        task, count = spawner.task, len(job.sources)
        worker = (job.for_sweep and spawner.take_idle_compiler()) or await spawner.spawn(role, placement, spawner.cores)
        worker.give_way(urgency)
        # Kernels differ so in their compile times that twice a fair share keeps the cores full.
        width = min(self.slots, -(-2 * self.slots // self._running))
        answer = None
        try:
            limit_s = count * min(_DRY_RUN_LIMIT_S, task.timeout_s or _DRY_RUN_LIMIT_S)
            answer = await worker.ask(msgspec.structs.replace(job, width=width), limit_s)
        except TimeoutError:
            slow = Failure(Reason.TIMEOUT, f"Compiling took more than {COMPILE_LIMIT_S:g} s; use smaller blocks.")
            return ((KernelFault("", slow, is_certain=True),) if worker.compiling else (),) * count
        except WorkerGone as error:  # with real tensors it may do better, and the judge will say more
            answer = Compiled(note=str(error))
        finally:
            variants = self._variants[worker] = self._variants.get(worker, 0) + count
            if job.for_sweep and isinstance(answer, Compiled) and answer.faults and variants < _VARIANTS_A_WORKER:
                spawner.idle_compilers.append(worker)
            else:
                worker.end()
        if isinstance(answer, Compiled) and answer.note:
            log.info("dry run incomplete", task=task.name, note=answer.note)
        return answer.faults if isinstance(answer, Compiled) and len(answer.faults) == count else ((),) * count
