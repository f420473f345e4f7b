"""report.html: one file, with no scripts and nothing to fetch."""

from __future__ import annotations

import inspect
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from kopt import wording
from kopt.export import header
from kopt.report import charts, results
from kopt.report.model_view import ModelReport
from kopt.report.task_view import TaskView

MAX_TEXT = 2000


def _as_text(value: Any) -> Any:
    if isinstance(value, str) and not isinstance(value, Markup):
        return wording.printable(wording.shortened(value, MAX_TEXT), keep="\n\t")
    return value


def render_page(
    name: str, summary: results.Document, views: list[TaskView], running: bool, model: ModelReport | None = None
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kopt.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(inspect.getmembers(wording, inspect.isfunction))
    environment.filters.update(
        inputs=header.describe_inputs,
        noise_warning=results.noise_warning,
        over_reference=results.over_reference,
        percent=lambda share: f"{share:.0%}" if share == 0 or share >= 0.095 else f"{share:.1%}",
        number="{:,}".format,
        link=lambda folder: "./" + quote(folder, safe="", errors="surrogateescape"),
    )
    environment.globals["frame"] = charts
    environment.globals["places"] = {view.record.name: place for place, view in enumerate(views, 1)}
    page = environment.get_template("report.html")
    return page.render(name=name, summary=summary, views=views, running=running, model=model)
