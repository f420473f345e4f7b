"""One task from Python: keyword settings in, and a report or an exception out."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
import warnings
from pathlib import Path
from typing import Any

import msgspec

from kopt.api.session import RUNS, run_tasks
from kopt.config.load import load_settings
from kopt.config.search import SearchSettings
from kopt.config.settings import Settings
from kopt.engine.campaign.progress import INTERRUPTED
from kopt.errors import InputError, Stopped, UnfitTask
from kopt.records import Task

MODEL_STRATEGIES = ("search", "analysis", "hybrid", "adaptive", "route")


def settings_from(given: dict[str, Any], **fixed: Any) -> Settings:
    """The settings of `kopt run`, as keywords. An option that needs a model is dropped, with a warning, without one."""
    given = dict(given)
    config = given.pop("config", None)
    given = {f"search.{name}" if name in SearchSettings.__struct_fields__ else name: given[name] for name in given}
    given |= fixed
    settings = load_settings(given, config)
    if settings.model:
        return settings
    search = settings.search
    needy = {
        "maco (use_maco)": search.maco and {"search.maco": False},
        f"proposer={settings.proposer!r}": settings.proposer in ("llm", "both") and {"proposer": "builtin"},
        f"strategy={settings.strategy!r}": settings.strategy in MODEL_STRATEGIES and {"strategy": "auto"},
        "base_url": given.get("base_url") and {"base_url": settings.base_url},
        "num_seeds": given.get("search.num_seeds") and {"search.num_seeds": search.num_seeds},
    }
    for option, instead in needy.items():
        if instead:
            advice = "pass model='PROVIDER/NAME' or set KOPT_MODEL"
            warnings.warn(f"{option} needs a model and there is none, so it has no effect: {advice}", stacklevel=3)
            given |= instead
    return load_settings(given, config)


def live_settings(given: dict[str, Any], device: str | None, module: Any) -> Settings:
    """For a module in this process, on `device` if that is known yet."""
    if device and given.get("device") in (None, "auto"):
        given = given | {"device": device}
    with contextlib.nullcontext() if device else warnings.catch_warnings(action="ignore"):
        chosen = settings_from(given)
    if device and any((name == "cpu") != (device == "cpu") for name in chosen.device):
        raise InputError(f"the module is on {device}; move it and its inputs to the device that it should be fast on")
    if given.get("mode") and chosen.mode != ("train" if module.training else "eval"):
        raise InputError(f"a live module keeps the mode that it has; call .{chosen.mode}() on it first")
    # What kopt.toml says about its own tasks is not about this module.
    return msgspec.structs.replace(chosen, mode=None, entry=None, inputs=None)


def campaign_folder(given: dict[str, Any], name: str) -> Path:
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return Path(given.get("out") or RUNS / f"{name}-{stamp}").expanduser()


def run_one(task: Task, settings: Settings, out: Path, progress: bool) -> tuple[str, dict[str, Any]]:
    """The text of best_operator.py, and optimization_report.json."""
    result = run_tasks([task], settings, out, progress=progress)
    if result.exit_code == INTERRUPTED:
        raise KeyboardInterrupt(f"the results so far are in {out}")
    (record,) = result.tasks
    if record.status == "unfit":
        raise UnfitTask("unfit", record.error)
    if record.status == "failed":
        raise InputError(record.error)
    if result.exit_code or record.winner is None:
        raise Stopped(f"{result.message or record.error} The results so far are in {out}.")
    folder = out / task.name
    report = json.loads((folder / "optimization_report.json").read_bytes())
    return (folder / "best_operator.py").read_text(encoding="utf-8"), report
