"""The compile pool: a confined process for each source, which forks another for each kernel that is new."""

from __future__ import annotations

import anyio

from kopt.engine.log import log
from kopt.engine.pools.local.processes import Placement, WorkerGone
from kopt.engine.pools.local.spawner import Spawner
from kopt.hw.worker.messages import COMPILE_LIMIT_S, Compile, Compiled, KernelFault
from kopt.records import Failure, Reason

_DRY_RUN_LIMIT_S = 30.0


class Compilers:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.busy_s = 0.0
        self._running = 0
        # By whether the job can wait. Those that can run at a low priority, and must not keep the others from a slot.
        self._turns = {False: anyio.Semaphore(slots), True: anyio.Semaphore(slots)}

    async def run(self, spawner: Spawner, placement: Placement, job: Compile) -> tuple[KernelFault, ...]:
        async with self._turns[job.can_wait]:
            start = anyio.current_time()
            self._running += 1
            try:
                return await self._run(spawner, placement, job)
            finally:
                self._running -= 1
                self.busy_s += anyio.current_time() - start

    async def _run(self, spawner: Spawner, placement: Placement, job: Compile) -> tuple[KernelFault, ...]:
        task = spawner.task
        worker = await spawner.spawn("compiler", placement, spawner.cores)
        # Kernels differ so in their compile times that twice a fair share keeps the cores full.
        width = min(self.slots, -(-2 * self.slots // self._running)) if job.can_wait else self.slots
        try:
            job = Compile(job.source, job.calls, width, job.limit_s, job.can_wait)
            answer = await worker.ask(job, min(_DRY_RUN_LIMIT_S, task.timeout_s or _DRY_RUN_LIMIT_S))
        except TimeoutError:
            slow = Failure(Reason.TIMEOUT, f"Compiling took more than {COMPILE_LIMIT_S:g} s; use smaller blocks.")
            return (KernelFault("", slow, is_certain=True),) if worker.compiling else ()
        except WorkerGone as error:  # with real tensors it may do better, and the judge will say more
            answer = Compiled(note=str(error))
        finally:
            worker.end()
        if not isinstance(answer, Compiled):
            return ()
        if answer.note:
            log.info("dry run incomplete", task=task.name, note=answer.note)
        return answer.faults
