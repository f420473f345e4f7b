"""Writes every report of a campaign from its store."""

from __future__ import annotations

from pathlib import Path

from kopt.report import charts, results
from kopt.report.model_view import read_model_report
from kopt.report.page import render_page
from kopt.report.task_view import TaskView, view_of
from kopt.store import read_campaign, write_atomically

TASK_REPORT = "optimization_report.json"
LISTED_LINES = 8000  # of code, shared among all the tasks on the page


def write_all(out: Path, redraw: bool) -> results.Document:
    with read_campaign(out) as campaign:
        readers = list(campaign.tasks())
        records = [reader.record() for reader in readers]
        max_lines = min(max(LISTED_LINES // max(len(records), 1), 30), 400)
        views = [view_of(reader, record, max_lines) for reader, record in zip(readers, records, strict=True)]
        summary = results.summary(campaign, records)
        running = campaign.running and any(record.status in results.UNDER_WAY for record in records)

    # Plots take the longest, so they come last: a kill in between leaves everything else up to date.
    stale = [view for view in views if _write_task_report(out / view.record.name, view) or redraw]
    write_atomically(out / "summary.json", results.to_json(summary))
    write_atomically(out / "summary.csv", results.summary_csv(summary))
    write_atomically(
        out / "report.html", render_page(out.resolve().name, summary, views, running, read_model_report(out))
    )
    for view in stale:
        for chart in view.charts:
            write_atomically(out / view.record.name / f"{chart.name}.png", charts.png(chart, view.record.name))
    return summary


def write_one(out: Path, name: str) -> None:
    with read_campaign(out) as campaign:
        for reader in campaign.tasks():
            if (record := reader.record()).name == name:
                _write_if_changed(out / name / TASK_REPORT, results.task_report(reader, record))


def _write_if_changed(path: Path, report: results.Document) -> None:
    text = results.to_json(report)
    if not path.is_file() or path.read_bytes() != text.encode():
        write_atomically(path, text)


def _write_task_report(folder: Path, view: TaskView) -> bool:
    """Returns whether the task's plots are out of date."""
    path = folder / TASK_REPORT
    _write_if_changed(path, view.report)
    plots = [folder / f"{chart.name}.png" for chart in view.charts]
    return any(not plot.is_file() or plot.stat().st_mtime_ns < path.stat().st_mtime_ns for plot in plots)
