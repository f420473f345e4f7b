"""The results of `kopt bench`, for people and for programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kopt.bench.scenario import Row, Scenario
from kopt.commands.output import table

_HEADER = (
    "loop",
    "requests",
    "candidates/s",
    "ideal",
    "share",
    "in flight",
    "compile",
    "device",
    "overlaps",
    "bottleneck",
)


def as_document(scenario: Scenario, rows: Sequence[Row]) -> dict[str, Any]:
    return {"scenario": asdict(scenario), "rows": [asdict(row) for row in rows]}


def as_text(scenario: Scenario, rows: Sequence[Row]) -> str:
    workers = (
        "real kernels" if scenario.real else f"{scenario.devices} device(s) held {scenario.device_s:g} s a candidate"
    )
    parts = [
        f"Replies take {scenario.latency_s:g} s (median; sigma {scenario.sigma:g}), {scenario.faults:.0%} are faulty, "
        f"and {scenario.revoked} of {scenario.keys} keys are revoked; {workers}.",
        table([_HEADER, *map(_cells, rows)], right=range(1, len(_HEADER) - 1)),
    ]
    for row in rows:
        if row.stages:
            header = (f"stage, with {row.concurrency} request(s)", "slots", "load", "mean queue", "longest queue")
            lines = [
                (name, str(stage.slots), f"{stage.load:.0%}", f"{stage.mean_queue:.1f}", str(stage.max_queue))
                for name, stage in row.stages.items()
            ]
            parts.append(table([header, *lines], right=range(1, len(header))))
    return "\n\n".join(parts)


def _cells(row: Row) -> tuple[str, ...]:
    return (
        row.loop,
        str(row.concurrency),
        f"{row.candidates_per_s:.2f}",
        "-" if row.ideal_per_s is None else f"{row.ideal_per_s:.2f}",
        "-" if row.share_of_ideal is None else f"{row.share_of_ideal:.1%}",
        f"{row.mean_requests_in_flight:.1f}",
        f"{row.pools.get('compile', 0):.0%}",
        f"{row.pools.get('device', 0):.0%}",
        "-" if row.overlapping_timings is None else str(row.overlapping_timings),
        row.bottleneck,
    )
