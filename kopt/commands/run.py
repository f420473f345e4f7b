"""`kopt run`."""

from typing import Annotated

import typer

from kopt.commands import options, output
from kopt.commands.options import flag

NO_MODEL = "No model is set. To add an LLM, pass --model PROVIDER/NAME."

Whole = int | None
Number = float | None
Text = str | None


def run(
    context: typer.Context,
    tasks: Annotated[list[str] | None, typer.Argument(metavar="TASK", help="Files, or folders of them.")] = None,
    out: Annotated[Text, flag("--out", "DIR", "The campaign's folder. Default: under runs/.")] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    time_limit: Annotated[Number, flag("--time-limit", "S", "Seconds a task; 0 is no limit. Default: 800.")] = None,
    trials: Annotated[Whole, flag("--trials", "N", "Finished trials a task, over all runs.")] = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    concurrency: Annotated[Whole, flag("--concurrency", "N", "LLM requests in flight. Default: 16.")] = None,
    token_budget: Annotated[Whole, flag("--token-budget", "N", "The campaign's cap on tokens.")] = None,
    max_cost: Annotated[Number, flag("--max-cost", "USD", "The campaign's cap on cost.")] = None,
    proposer: Annotated[Text, flag("--proposer", "P", "builtin, llm or both. Default: both with a model.")] = None,
    strategy: Annotated[
        Text,
        flag(
            "--strategy", "S", "auto (the default), regions, hill, ga, de, search, analysis, hybrid, adaptive or route."
        ),
    ] = None,
    population: Annotated[Whole, flag("--population", "N", "Trials in a generation. Default: 50.")] = None,
    generations: Annotated[Whole, flag("--generations", "N", "The limit of hill, ga and de. Default: 10.")] = None,
    num_seeds: Annotated[Whole, flag("--num-seeds", "N", "LLM seeds. Default: the strategy's own number.")] = None,
    stages: Annotated[Whole, flag("--stages", "N", "3 (the default) or 4 stages.")] = None,
    maco: Annotated[bool | None, flag("--maco/--no-maco", None, "LLM roles. Default: on with a model.")] = None,
    seed: options.Seed = None,
    entry: options.Entry = None,
    inputs: options.Inputs = None,
    mode: options.Mode = None,
    precision: options.Precision = None,
    allow_torch: options.AllowTorch = None,
    backward: options.Backward = None,
    max_memory: options.MaxMemory = None,
    max_autotune: options.MaxAutotune = None,
    timeout: options.Timeout = None,
    library: Annotated[
        Text,
        flag("--library", "DIR", "Where winners are kept between campaigns, or off. Default: in the user's cache."),
    ] = None,
    ray: Annotated[Text, flag("--ray", "ADDRESS", "Run the workers on this Ray cluster.")] = None,
    config: options.Config = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Optimise tasks. The same command again resumes.

    With no TASK, it takes those that kopt.toml lists.
    """
    settings = options.settings_from(context)

    from kopt.api.session import default_folder, run_tasks
    from kopt.commands.outcome import describe_run
    from kopt.errors import InputError
    from kopt.report import results
    from kopt.source.tasks import BrokenTask, load_tasks

    if not settings.tasks:
        raise InputError('name a task, as in `kopt run model.py`, or list some in kopt.toml: tasks = ["model.py"]')
    loaded = load_tasks(settings.tasks, settings)
    if len(loaded) == 1 and isinstance(loaded[0], BrokenTask):
        raise loaded[0].error
    result = run_tasks(loaded, settings, default_folder(settings), notices=() if settings.model else (NO_MODEL,))
    if as_json:
        ending = {"out": str(result.out), "exit_code": result.exit_code, "message": result.message or None}
        figures = {"elapsed_s": result.elapsed_s, "loads": results.pool_loads(result.loads)}
        tasks_done = {"tasks": [results.task_result(record) for record in result.tasks]}
        output.Document.print(ending | results.totals(result.tasks) | figures | tasks_done)
    else:
        output.say(describe_run(result))
    for record in result.tasks:
        if record.error and record.error != result.message:
            output.warn(f"kopt: {record.name}: {record.error}")
    if result.message:
        output.warn(f"kopt: {result.message}")
    raise typer.Exit(result.exit_code)
