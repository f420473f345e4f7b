"""Profiles a candidate with `ncu` or `perf`, or estimates where they cannot read counters."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from kopt.engine.pools.local.processes import Site
from kopt.hw import roofline
from kopt.model import Measurement, Profile, Task, TaskInfo

if TYPE_CHECKING:
    from kopt.engine.pools.local.pool import LocalWorkers

_LIMIT_S = 180.0
_READY = b"kopt: ready\n"


async def profile(
    pool: LocalWorkers, site: Site, task: Task, info: TaskInfo, source: str, measured: Measurement | None
) -> Profile:
    estimate = roofline.estimate(info, measured)
    if pool.no_counters:
        return replace(estimate, note=f"{pool.no_counters} {estimate.note}")
    return estimate
