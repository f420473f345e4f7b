"""`kopt.optimize_model`."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from kopt import wording
from kopt.api import saved
from kopt.api.counts import Stats
from kopt.api.single import campaign_folder, live_settings
from kopt.errors import InputError, UnfitTask
from kopt.hw.devices import allowed_cores
from kopt.records import Bundle
from kopt.records.trial import Standing
from kopt.report import write_reports
from kopt.report.model_view import MODEL_REPORT, GraphRow, ModelReport, next_steps
from kopt.report.results import to_json
from kopt.store import write_atomically

if TYPE_CHECKING:
    import torch

    from kopt.api.parts import Parts
    from kopt.backend.recording.session import Survey


@dataclass(frozen=True)
class ModelResult:
    speedup: float  # of the whole of `run`, over the faster of eager and torch.compile
    speedup_over_eager: float  # with any torch.compile inside `run` turned off
    standing: Standing  # `speedup` is a gain only if this is "faster"
    interval: tuple[float, float] | None  # 95%, of `speedup`
    latency_ms: float  # of `run`, with the kernels
    baselines_ms: dict[str, float]  # of `run`: "eager", and "compile" unless it failed or was left out
    agrees: bool  # whether `run` returned the same with the kernels
    stats: Stats  # of one `run` with the kernels
    out: Path  # the campaign's folder, with report.html and model_report.json
    report: dict[str, Any] = field(repr=False)
    bundles: tuple[Bundle, ...] = field(repr=False)

    def save(self, folder: saved.Folder) -> Path:
        """Add the kernels to a folder, as text, for `kopt.apply`."""
        return saved.save(self.bundles, folder)


def optimize_model(
    model: torch.nn.Module,
    /,
    run: Callable[[Any], Any],
    *,
    max_length: int | None = None,
    compare: bool = True,
    progress: bool = True,
    **settings: Any,
) -> ModelResult:
    """Search for kernels for the calls that `run(model)` makes. It runs several times, and `model` is left as it is.

    `max_length` is the longest sequence that the kernels are to serve. `compare=False` saves minutes, as it leaves
    torch.compile out of the baselines. `settings` are those of `kopt run`, and `time_limit` is for the whole search.
    Raises `InputError`, `UnfitTask` or `Stopped`.
    """
    import torch

    from kopt.api.parts import Parts
    from kopt.backend.recording.session import survey, without_kernels

    if not isinstance(saved.plain(model, "kopt.optimize_model"), torch.nn.Module):
        raise InputError(f"kopt.optimize_model takes an nn.Module, not a {type(model).__name__}; see kopt.optimize")
    if not callable(run):
        raise InputError(f"`run` must be a function that calls the model, such as `lambda m: m(x)`, not {run!r:.80}")
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise InputError(f"max_length must be a positive whole number, not {max_length!r}")
    live_settings(settings, None, model)  # a mistake shows before the slow part
    name = type(model).__name__
    say = functools.partial(print, file=sys.stderr, flush=True) if progress else lambda text: None

    with without_kernels(model), contextlib.ExitStack() as exits:
        seen = survey(model, run)
        if not seen.entries and not seen.recurrent:
            raise InputError("`run` never calls the model that it is given, or any of its submodules")
        if seen.saves_for_backward and not seen.runs_backward:
            advice = "`run` records gradients and never uses them, so it is run under torch.no_grad()."
            warnings.warn(f"{advice} The kernels serve only such calls.", stacklevel=2)
            run = torch.no_grad()(run)
        if not seen.runs_backward and any(map(_drops_out, model.modules())):
            warnings.warn(
                f"{name}'s dropout is active, and no kernel spans it. For inference, call .eval().", stacklevel=2
            )
        say(f"Recording the graphs of {name}.")
        parts = Parts(model, run, seen, max_length, exits)
        chosen = live_settings(settings, str(parts.device), model)
        if parts.device.type == "cpu" and chosen.threads is None and torch.get_num_threads() < len(allowed_cores()):
            chosen = msgspec.structs.replace(chosen, threads=torch.get_num_threads())  # as the model will run
        out = campaign_folder(settings, name)
        bundles, rows = parts.search(chosen, out, progress, compare)
        say(f"Timing `run` with the kernels{', beside torch.compile' * compare}.")
        report, bundles = _judged(model, run, seen, bundles, rows, parts, compare)
    write_atomically(out / MODEL_REPORT, text := to_json(asdict(report)))
    write_reports(out)
    claim = f"{wording.latency(report.latency_ms)}, {wording.claim(report.timing)}"
    say("\n".join([f"{name}: `run` takes {claim}. See {out / 'report.html'}", *report.advice]))
    return ModelResult(
        speedup=report.speedup["strongest"],
        speedup_over_eager=report.speedup["eager"],
        standing=report.standing,
        interval=report.interval,
        latency_ms=report.latency_ms,
        baselines_ms=report.baselines_ms,
        agrees=report.agrees,
        stats=Stats(**report.calls),
        out=out,
        report=json.loads(text),
        bundles=tuple(bundles),
    )


def _drops_out(module: torch.nn.Module) -> bool:
    from kopt.export.runtime.settings import _dropout_field

    return module.training and bool(getattr(module, _dropout_field(module) or "", 0))


def _judged(
    model: torch.nn.Module,
    run: Callable[[Any], Any],
    seen: Survey,
    bundles: list[Bundle],
    rows: list[GraphRow],
    parts: Parts,
    compare: bool,
) -> tuple[ModelReport, list[Bundle]]:
    """Applies the kernels as a user would. Any that disagree with their graph on the real calls are left out."""
    from kopt.api import comparison

    name, device = type(model).__name__, parts.device
    with contextlib.ExitStack() as exits:
        contest = comparison.Contest(model, run, device, exits, seen.runs_backward)
        while True:
            if not bundles:
                causes = "; ".join(f"{row.task}: {row.detail}" for row in rows)
                raise UnfitTask("no_graph", f"No graph of {name} could be optimised. {causes}")
            contest.add_kernels(application := parts.application(bundles))
            with comparison.checking(application) as errors:
                returned, _ = contest.once()
            wrong = [each for each in bundles if errors.get(each.name, 0) > comparison.ALLOWANCE * each.info.tolerance]
            if not wrong:
                break
            for bundle in wrong:
                detail = f"its kernels are off by {errors[bundle.name]:.2g} on the real calls"
                warnings.warn(f"{bundle.name} is left as it was: {detail}.", stacklevel=3)
                rows = [replace(row, detail=detail) if row.task == bundle.name else row for row in rows]
            bundles = [bundle for bundle in bundles if bundle not in wrong]
        tally = application.tally
        stats = Stats(tally.fast_calls, tally.reasons.total(), dict(tally.reasons))
        error = comparison.error_between(returned, seen.result)
        agrees = error <= comparison.ALLOWANCE * sum(bundle.info.tolerance for bundle in bundles)
        if not agrees:
            warnings.warn(
                f"`run` returns something else with the kernels, though each graph of {name} agrees within rounding. "
                "That happens where two tokens all but tie, or where `run` itself differs from call to call.",
                stacklevel=3,
            )
        if compare:
            contest.add_compile(seen.entries or seen.recurrent)
        timing = contest.measure()
    report = ModelReport(
        model=name,
        device=device.type,
        latency_ms=timing.latency_ms,
        baselines_ms=timing.baselines_ms,
        speedup=timing.speedup,
        interval=timing.interval,
        standing=timing.standing,
        agrees=agrees,
        calls=asdict(stats),
        graphs=[replace(row, error=errors.get(row.task)) for row in rows],
    )
    return replace(report, advice=tuple(next_steps(report))), bundles
