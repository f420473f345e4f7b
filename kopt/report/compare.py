"""Tasks by strategies over several campaigns, with the spread between seeds."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kopt.errors import InputError
from kopt.records import digest
from kopt.report import results
from kopt.store import DATABASE, TaskRecord, read_campaign

# Campaigns that differ in any of these, or in the [search] table, are different columns and not different seeds.
COMPARED = (
    "proposer",
    "model",
    "precision",
    "mode",
    "allow_torch",
    "backward",
    "max_memory",
    "trials",
    "time_limit",
    "token_budget",
    "max_cost",
)


@dataclass(frozen=True)
class _Campaign:
    folder: Path
    strategy: str
    seed: int
    settings: dict[str, str]
    records: list[TaskRecord]


def compare(folders: Sequence[Path]) -> results.Document:
    campaigns = [_read(folder) for folder in _campaign_folders(folders)]
    names = dict.fromkeys(name for campaign in campaigns for name in campaign.settings)
    values = {name: [campaign.settings.get(name) for campaign in campaigns] for name in names}
    usual = {name: statistics.mode(found) for name, found in values.items() if len(set(found)) > 1}
    versions = defaultdict(set)
    for record in (record for campaign in campaigns for record in campaign.records if record.task):
        versions[record.name].add(_version(record))

    columns: dict[str, list[str]] = defaultdict(list)
    cells: dict[str, dict[str, list[results.Document]]] = defaultdict(lambda: defaultdict(list))
    for campaign in campaigns:
        unusual = [
            f"{name}={campaign.settings.get(name)}" for name in usual if campaign.settings.get(name) != usual[name]
        ]
        label = " ".join([campaign.strategy, *unusual])
        columns[label].append(str(campaign.folder))
        for record in campaign.records:
            name = f"{record.name}@{_version(record)}" if len(versions[record.name]) > 1 else record.name
            cells[name][label].append({"out": str(campaign.folder), "seed": campaign.seed} | _outcome(record))

    tasks = {name: {label: _cell(runs) for label, runs in row.items()} for name, row in cells.items()}
    # Means over different sets of tasks would not compare.
    common = [row for row in tasks.values() if all(row.get(label, {}).get("speedup") for label in columns)]
    means = {label: _mean([row[label]["speedup"]["strongest"] for row in common]) for label in columns}
    return {
        "strategies": dict(columns),
        "usual_settings": usual,
        "tasks": tasks,
        "geomean_speedup": means,
        "common_tasks": len(common),
    }


def _campaign_folders(folders: Sequence[Path]) -> list[Path]:
    """A folder of campaigns, such as runs/, stands for all of them."""
    found = []
    for folder in folders:
        inner = [] if (folder / DATABASE).exists() else sorted(path.parent for path in folder.glob(f"*/{DATABASE}"))
        found += inner or [folder]
    return list({folder.resolve(): folder for folder in found}.values())


def _read(folder: Path) -> _Campaign:
    with read_campaign(folder) as campaign:
        runs = campaign.runs()
        records = [reader.record() for reader in campaign.tasks()]
        # A search that began at an earlier winner says little about its strategy.
        had_help = any("library" in each.name for reader in campaign.tasks() for each in reader.payoffs("origin"))
    if not runs:
        raise InputError(f"{folder} holds no run yet")
    given = runs[-1].settings
    settings = {name: given.get(name) for name in COMPARED} | given.get("search", {})
    settings["proposer"] = settings["proposer"] or ("both" if settings["model"] else "builtin")
    settings["library"] = "on" if had_help else "off"
    device = next((record.info.device for record in records if record.info), None)
    settings |= {"device": device and device.name, "threads": device.units if device and device.kind == "cpu" else None}
    texts = {name: _as_text(value) for name, value in settings.items()}
    return _Campaign(folder, given["strategy"], given["seed"], texts, records)


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "+".join(value) or "none"
    if isinstance(value, (dict, list)):
        return digest(repr(value))[:6]
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _version(record: TaskRecord) -> str:
    return digest(f"{record.task.text}{record.task.entry}{record.task.inputs}")[:6] if record.task else "broken"


def _outcome(record: TaskRecord) -> results.Document:
    result = results.task_result(record)
    return {name: result[name] for name in ("status", "speedup", "standing", "interval", "trials", "llm", "elapsed_s")}


def _mean(values: list[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _cell(runs: list[results.Document]) -> results.Document:
    speedups = [run["speedup"] for run in runs if run["speedup"]]
    gains = [speedup["strongest"] for speedup in speedups]
    return {
        "speedup": {"eager": _mean([*map(results.over_reference, speedups)]), "strongest": _mean(gains)}
        if gains
        else None,
        "min": min(gains, default=None),
        "max": max(gains, default=None),
        "spread": statistics.stdev(gains) / statistics.mean(gains) if len(gains) > 1 else None,
        "runs": runs,
    }
