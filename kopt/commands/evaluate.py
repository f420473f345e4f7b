"""`kopt eval`."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from kopt import wording
from kopt.commands import options, output
from kopt.errors import UnfitTask
from kopt.records.trial import PointTiming

if TYPE_CHECKING:
    from kopt.config.settings import Settings
    from kopt.records import Task

EXIT_CODES = {"accepted": 0, "rejected": 1, "unfit": UnfitTask.exit_code}


def evaluate(
    context: typer.Context,
    task: Annotated[str, typer.Argument(metavar="TASK", help="The task's file.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="A file with ModelNew, or with the entry.")],
    device: options.Device = None,
    threads: options.Threads = None,
    entry: options.Entry = None,
    inputs: options.Inputs = None,
    mode: options.Mode = None,
    precision: options.Precision = None,
    allow_torch: options.AllowTorch = None,
    backward: options.Backward = None,
    max_memory: options.MaxMemory = None,
    max_autotune: options.MaxAutotune = None,
    timeout: options.Timeout = None,
    seed: options.Seed = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Judge and time one candidate."""
    settings = options.settings_from(context)

    import anyio

    from kopt.source.functions import with_function_as_module
    from kopt.source.splice import Section
    from kopt.source.tasks import load_task, read_source

    loaded, source = load_task(task, settings), read_source(candidate)
    if "ModelNew" in Section(source).bound:  # as in the files that `kopt run` exports for a plain function
        loaded = with_function_as_module(loaded)
    verdict = anyio.run(_judge, loaded, source, settings)
    for warning in verdict.get("warnings", ()):
        output.warn(f"kopt: {warning}")
    if as_json:
        output.Document.print(verdict)
    elif verdict["verdict"] == "accepted":
        times = {"candidate": verdict["latency_ms"]} | verdict["baselines_ms"]
        rows = [[f"  {wording.baseline(name)}", wording.latency(ms)] for name, ms in times.items()]
        output.say(f"accepted: {verdict['detail']}\n{output.table(rows, right=(1,))}")
        for point in verdict["points"] if verdict["points"][1:] and verdict["standing"] != "unmeasured" else ():
            output.say(f"  {wording.point(msgspec.convert(point, PointTiming))}")
    else:
        output.say(f"{verdict['verdict']} ({verdict['reason']}): {verdict['detail']}")
    raise typer.Exit(EXIT_CODES[verdict["verdict"]])


async def _judge(task: "Task", source: str, settings: "Settings") -> dict[str, Any]:
    from dataclasses import asdict

    from kopt.engine.pools.local import open_local_workers
    from kopt.records import Candidate, Failure
    from kopt.report.results import evaluation, noise_warning
    from kopt.source.operators import as_candidate_of, as_learnt

    try:
        async with open_local_workers(settings, lazy_baselines=True) as workers:
            for warning in workers.warnings:
                output.warn(f"kopt: {warning}")
            async with workers.open(task, seeds=False) as evaluator:
                if workers.compile_slots > 1:  # its kernels side by side; the verdict is the audit's alone
                    await evaluator.compile(Candidate(source, ""))
                outcome = await evaluator.audit(as_candidate_of(as_learnt(task, evaluator.info), source))
                info = evaluator.info
    except BaseException as error:
        cause = output.first_cause(error)
        if not isinstance(cause, UnfitTask):
            raise
        return {"verdict": "unfit", "reason": cause.reason, "detail": cause.detail}

    conditions = {
        "device": info.device.kind,
        "hardware": asdict(info.device),
        "precision": task.precision,
        "tolerance": info.tolerance,
        "warnings": info.warnings,
    }
    if isinstance(outcome, Failure):
        return {"verdict": "rejected", "reason": str(outcome.reason), "detail": outcome.detail} | conditions
    figures = evaluation(outcome)
    conditions["warnings"] = (*info.warnings, *filter(None, [noise_warning(outcome)]))
    detail = (
        f"Its speed is {wording.claim(outcome)}. "
        f"Its relative error is {outcome.error:.1e}, of {info.tolerance:.1e} allowed."
    )
    if outcome.tf32_ms is not None:
        detail += f" For comparison, {wording.tf32(outcome.tf32_ms)}."
    if outcome.peak_bytes is not None:
        detail += f" Its peak memory is {wording.peak(outcome)}."
    if outcome.torch_only:
        detail += " It is a PyTorch rewrite with no Triton kernel."
    return {"verdict": "accepted", "reason": "ok", "detail": detail} | figures | conditions
