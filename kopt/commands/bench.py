"""The `kopt bench` command."""

from typing import Annotated

import typer

from kopt.commands.options import flag
from kopt.errors import InputError


def bench(
    tasks: Annotated[
        list[str] | None,
        typer.Argument(metavar="TASK", help="With --real: search these with no key. A campaign's folder is only read."),
    ] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="Requests in flight; repeatable.", show_default="1, 4, 16")
    ] = None,
    latency: Annotated[float, typer.Option(min=0, help="The median of the replies' latency, in seconds.")] = 2.0,
    sigma: Annotated[float, typer.Option(min=0, max=3, help="The spread of that log-normal latency.")] = 0.6,
    device_time: Annotated[float, typer.Option(min=0, help="Seconds for which a candidate holds a device.")] = 0.15,
    compile_time: Annotated[float, typer.Option(min=0, help="Seconds that a candidate takes to compile.")] = 0.0,
    devices: Annotated[int, typer.Option(min=1, max=1024, help="Simulated devices.")] = 1,
    faults: Annotated[float, typer.Option(min=0, max=1, help="The share of replies that are faulty.")] = 0.0,
    keys: Annotated[int, typer.Option(min=1, max=1024, help="Keys to rotate over.")] = 2,
    revoked: Annotated[int, typer.Option(min=0, help="How many of the keys the server refuses.")] = 0,
    duration: Annotated[
        float, typer.Option("--duration", "--time-limit", min=0.1, help="Seconds for each row, or each TASK's search.")
    ] = 60.0,
    real: Annotated[bool, typer.Option("--real", help="Compile, judge and time real kernels.")] = False,
    device: Annotated[list[str] | None, typer.Option(help="The devices of --real, as in `kopt run`.")] = None,
    out: Annotated[str | None, flag("--out", "DIR", "Keep the campaign of the TASKs in this folder.")] = None,
    loops: Annotated[bool, typer.Option(help="Also run a serial loop, and one with generation barriers.")] = True,
    strategy: Annotated[str, typer.Option(help="The strategy that drives the pipeline.")] = "auto",
    seed: Annotated[int, typer.Option(help="Fixes the latencies and the faults.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Measure the pipeline's throughput, with no key and no network."""
    if tasks or out:
        from kopt.commands.bench_tasks import bench_tasks

        if not (tasks and real):
            raise InputError(
                "to measure the search of a task, name it after --real, as in `kopt bench --real model.py`"
            )
        given = {"tasks": tasks, "out": out, "device": device, "time_limit": duration, "strategy": strategy}
        raise typer.Exit(bench_tasks(given | {"seed": seed}, as_json=as_json))

    from kopt.bench.scenario import Scenario
    from kopt.bench.sweep import sweep
    from kopt.commands.bench_table import as_document, as_text
    from kopt.commands.output import Document, say, warn

    scenario = Scenario(
        concurrency=tuple(sorted(set(concurrency or (1, 4, 16)))),
        latency_s=latency,
        sigma=sigma,
        device_s=device_time,
        compile_s=compile_time,
        devices=devices,
        faults=faults,
        keys=keys,
        revoked=revoked,
        duration_s=duration,
        real=real,
        device=tuple(device or ("auto",)),
        loops=loops,
        strategy=strategy,
        seed=seed,
    )
    rows = sweep(scenario, announce=warn)
    if as_json:
        Document.print(as_document(scenario, rows))
    else:
        say(as_text(scenario, rows))
