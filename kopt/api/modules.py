"""`kopt.optimize`."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from kopt.api.session import RUNS
from kopt.api.single import run_one, settings_from
from kopt.errors import InputError
from kopt.records.trial import Standing
from kopt.source.tasks import load_task

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Result:
    module: torch.nn.Module = field(repr=False)  # shares its weights with the module that was given
    speedup: float  # over the strongest baseline; about 1 where nothing beat it
    speedup_over_eager: float
    out: Path  # the campaign's folder, with report.html
    source: str = field(repr=False)  # the text of best_operator.py
    report: dict[str, Any] = field(repr=False)  # optimization_report.json
    standing: Standing = "unmeasured"  # `speedup` is a gain only if this is "faster"
    interval: tuple[float, float] | None = None  # 95%, of `speedup`


def optimize(
    module: torch.nn.Module,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] = (),
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Search for a faster `module`, on the device and in the mode that it has now. `module` is left as it is.

    `example_inputs` is a tensor, a tuple or list of arguments, or a dict of keyword arguments.
    `examples` is a list of such, and a size that differs among them becomes a range.
    `settings` are those of `kopt run`, such as `time_limit=120` or `model="deepseek/deepseek-chat"`.
    Raises `InputError`, `UnfitTask` or `Stopped`.
    """
    from kopt.api.live import LiveTask

    given = [*([] if example_inputs is None and examples else [example_inputs]), *examples]
    live = LiveTask(module, [_as_call(each, dict(example_kwargs or {})) for each in given])

    device = live.device
    if settings.get("device") in (None, "auto"):
        settings["device"] = device
    chosen = settings_from(settings)
    if any((name == "cpu") != (device == "cpu") for name in chosen.device):
        raise InputError(f"the module is on {device}; move it and its inputs to the device that it should be fast on")
    if settings.get("mode") and chosen.mode != ("train" if module.training else "eval"):
        raise InputError(f"a live module keeps the mode that it has; call .{chosen.mode}() on it first")
    # What kopt.toml says about its own tasks is not about this module.
    chosen = msgspec.structs.replace(chosen, mode=None, entry=None, inputs=None)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    out = Path(settings.get("out") or RUNS / f"{live.name}-{stamp}").expanduser()

    task = replace(load_task(live.write(out / live.name), chosen), name=live.name)
    source, report = run_one(task, chosen, out, progress)
    fast = live.adopt(source)
    speedup, interval = report["speedup"], report["interval"] and tuple(report["interval"])
    return Result(fast, speedup["strongest"], speedup["eager"], out, source, report, report["standing"], interval)


def _as_call(example: Any, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), {**example, **kwargs}
    return tuple(example) if isinstance(example, (tuple, list)) else (example,), kwargs
