"""What a campaign leaves for people: the exported file, tables, plots and the page."""

from pathlib import Path
from typing import Any


def write_reports(out: Path | str, *, redraw: bool = False) -> dict[str, Any]:
    """Write the summaries, the page and each task's report and plots, and return the summary.

    Plots are drawn again only for tasks that have changed, unless `redraw` is set.
    """
    from kopt.report.writing import write_all

    return write_all(Path(out), redraw)


def write_task_report(out: Path, name: str) -> None:
    """Only this task's optimization_report.json, which is quick."""
    from kopt.report.writing import write_one

    write_one(out, name)
