"""Workers on this machine.

A fork server forks them all. Each task has a referee, which holds its answers and baselines; candidates run in
runners; compilers fill the kernel cache ahead of them; seeders make compiler seeds and recipes.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from kopt.config.settings import Settings
from kopt.engine.pools.local.affinity import keeping_to
from kopt.engine.pools.local.device_judge import answer_of
from kopt.engine.pools.local.pool import LocalWorkers
from kopt.engine.pools.local.processes import ForkServer
from kopt.errors import InputError, KoptError
from kopt.hw.checks import Check
from kopt.hw.devices import discover


@asynccontextmanager
async def open_local_workers(
    settings: Settings, *, lazy_baselines: bool = False, goes_ahead: bool = True
) -> AsyncIterator[LocalWorkers]:
    """With `lazy_baselines`, only an audit builds the compiled and graph baselines, and only for a right candidate.

    With `goes_ahead`, a task is opened before its compiled baselines are ready, if there is room for a second referee.
    """
    warnings: list[str] = []
    devices = discover(settings.device, settings.threads, warnings.append)
    fork_server = ForkServer()
    try:
        pool = LocalWorkers(
            settings, devices, fork_server, warnings, lazy_baselines=lazy_baselines, goes_ahead=goes_ahead
        )
        with keeping_to(pool.compile_cores) if devices[0].kind == "cuda" else nullcontext():
            yield pool
    finally:
        await fork_server.close()


async def diagnose(settings: Settings) -> list[Check]:
    """Run a kernel on each device, in a worker that is confined as a candidate's would be."""
    checks: dict[str, Check] = {}
    try:
        async with open_local_workers(settings) as pool:
            if pool.warnings:
                checks["device"] = Check("device", False, " ".join(pool.warnings), "Runs work all the same.")
            for placement in pool.placements:
                worker = await pool.fork_server.spawn("doctor", placement, placement.cores, None)
                checks |= {check.name: check for check in answer_of(await worker.receive()).checks}
    except InputError as error:
        checks["device"] = Check("device", False, str(error), "No task can run on that device until this is mended.")
    except KoptError as error:
        checks["workers"] = Check("workers", False, str(error), "check that torch and triton import")
    return list(checks.values())
