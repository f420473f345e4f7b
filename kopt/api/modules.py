"""`kopt.optimize`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from kopt.api import saved
from kopt.api.single import campaign_folder, live_settings, run_one
from kopt.records import Bundle
from kopt.records.trial import Standing
from kopt.source.tasks import load_task


@dataclass(frozen=True)
class Result:
    module: Any = field(repr=False)  # of the class and on the weights of the module that was given; or a function
    speedup: float  # over the strongest baseline; about 1 where nothing beat it
    speedup_over_eager: float
    out: Path  # the campaign's folder, with report.html
    source: str = field(repr=False)  # the text of best_operator.py
    report: dict[str, Any] = field(repr=False)  # optimization_report.json
    standing: Standing = "unmeasured"  # `speedup` is a gain only if this is "faster"
    interval: tuple[float, float] | None = None  # 95%, of `speedup`
    bundles: tuple[Bundle, ...] = field(default=(), repr=False)

    def save(self, folder: saved.Folder) -> Path:
        """Add the kernels to a folder, as text, for `kopt.apply`."""
        return saved.save(self.bundles, folder)


def optimize(
    module: Callable,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] = (),
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Search for a faster module or function of tensors, on its present device and in its mode. It is left as it is.

    `example_inputs` is a tensor, a tuple or list of arguments, or a dict of keyword arguments.
    `examples` is a list of such, and a size that differs among them becomes a range.
    `settings` are those of `kopt run`, such as `time_limit=120` or `model="deepseek/deepseek-chat"`.
    Raises `InputError`, `UnfitTask` or `Stopped`.
    """
    from kopt.api.live import LiveTask
    from kopt.backend.recording.session import without_kernels

    given = [*([] if example_inputs is None and examples else [example_inputs]), *examples]
    live = LiveTask(module, [_as_call(each, dict(example_kwargs or {})) for each in given])
    chosen = live_settings(settings, live.device, live.module)
    if chosen.backward and "precision" not in settings and (precision := _autocast_precision(live.device)):
        chosen = msgspec.structs.replace(chosen, precision=precision)
    out = campaign_folder(settings, live.name)
    with without_kernels(live.module):
        task = replace(load_task(live.write(out / live.name), chosen), name=live.name)
        source, report = run_one(task, chosen, out, progress)
        bundle = live.with_pattern(saved.bundle_of(out / live.name))
        fast = live.adopt(bundle)
    speedup, interval = report["speedup"], report["interval"] and tuple(report["interval"])
    figures = speedup["strongest"], speedup["eager"], out, source, report, report["standing"], interval
    return Result(fast, *figures, (bundle,))


def _autocast_precision(device: str) -> str | None:
    import torch

    kind = torch.device(device).type
    names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
    return names.get(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None


def _as_call(example: Any, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), {**example, **kwargs}
    return tuple(example) if isinstance(example, (tuple, list)) else (example,), kwargs
