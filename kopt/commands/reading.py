"""`kopt status`, `kopt report` and `kopt compare`, which read campaigns and never change their stores."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kopt import wording
from kopt.commands import options, output

Out = Annotated[str, typer.Argument(metavar="OUT", help="A campaign's folder.")]


def status(out: Out, as_json: options.Json = False) -> None:
    """Show where a campaign stands, running or not."""
    from kopt.commands.outcome import describe_tasks
    from kopt.report import results
    from kopt.report.progress import describe_loads
    from kopt.store import Spend, read_campaign

    folder = Path(out).expanduser()
    with read_campaign(folder) as campaign:
        records = [reader.record() for reader in campaign.tasks()]
        summary = results.summary(campaign, records)
        runs = campaign.runs()
    last = runs[-1] if runs else None
    ending = {"exit_code": last and last.exit_code, "message": last and (last.message or None)}
    if as_json:
        output.Document.print({"out": str(folder), "running": campaign.running, "last_run": ending} | summary)
        return
    if campaign.running:
        state = "running"
    elif last is None or last.exit_code is None:
        state = "not running; its last run was killed, and the same command resumes it"
    else:
        state = f"not running; its last run ended with exit code {last.exit_code}. {last.message}".rstrip()
    output.say(f"{folder}: {state}\n")
    output.say(describe_tasks(records, folder, sum((record.spend for record in records), Spend())))
    if last and last.loads.trials:
        output.say(f"Pools:  {describe_loads(last.loads)}")
    if len(records) == 1 and records[0].error:
        output.say(f"Cause:  {records[0].error}")


def report(out: Out, as_json: options.Json = False) -> None:
    """Rebuild a campaign's page, tables and plots from its store."""
    from kopt.report import write_reports

    folder = Path(out).expanduser()
    summary = write_reports(folder, redraw=True)
    if as_json:
        output.Document.print({"out": str(folder), "report": str(folder / "report.html")} | summary)
    else:
        output.say(f"Report: {folder / 'report.html'}")


def compare(
    outs: Annotated[list[str], typer.Argument(metavar="OUT", help="Campaigns' folders, or a folder of them.")],
    as_json: options.Json = False,
) -> None:
    """Tasks by strategies, and the spread between seeds."""
    from kopt.report import compare as comparison

    document = comparison.compare([Path(out).expanduser() for out in outs])
    if as_json:
        output.Document.print(document)
        return
    labels = list(document["strategies"])
    rows = [[name, *(_cell(row.get(label)) for label in labels)] for name, row in document["tasks"].items()]
    if len(rows) > 1 and document["common_tasks"]:
        means = (wording.ratio(document["geomean_speedup"][label]) for label in labels)
        rows.append([f"geometric mean of {document['common_tasks']}", *means])
    output.say("Speed-up over the strongest baseline; with several runs, their mean, range and relative deviation.\n")
    output.say(output.table([["task", *labels], *rows]))
    if usual := document["usual_settings"]:
        output.say("\nUnless a column says otherwise: " + " ".join(f"{name}={value}" for name, value in usual.items()))


def _cell(cell: dict[str, Any] | None) -> str:
    if cell is None:
        return "-"
    if cell["speedup"] is None:
        return cell["runs"][0]["status"]
    text = wording.ratio(cell["speedup"]["strongest"])
    if cell["spread"] is None:
        return text
    runs = sum(bool(run["speedup"]) for run in cell["runs"])
    return f"{text} ({cell['min']:.2f} to {cell['max']:.2f}, {cell['spread']:.1%}, {runs} runs)"
