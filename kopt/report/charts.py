"""Best latency by generation and by wall time, drawn as PNG files and laid out for the page's SVG."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from dataclasses import dataclass

from kopt import wording
from kopt.records import Trial
from kopt.report.results import thinned
from kopt.store import TaskReader, TaskRecord

Point = tuple[float, float]

MAX_POINTS = 200
WIDTH, HEIGHT = 520, 270
LEFT, RIGHT, TOP, BOTTOM = 58, 508, 12, 228
ACCENT, GREY = "#0b7a5e", "#6b7280"
BASELINE_COLOURS = ("#b45309", "#2563eb", "#9333ea", "#be185d")


@dataclass(frozen=True)
class Chart:
    name: str  # of its PNG file
    title: str
    x_label: str
    steps: list[Point]  # the best so far, in ms
    dots: list[Point]  # other accepted trials
    baselines_ms: dict[str, float]
    x_end: float
    whole_x: bool = False

    @property
    def y_range(self) -> tuple[float, float]:
        """Slow trials may lie above it: they would flatten the part that matters."""
        values = [*(y for _, y in self.steps), *self.baselines_ms.values()]
        slowest = max([*values, *(y for _, y in self.dots)])
        return min(values) / 1.15, min(slowest, max(values) * 2) * 1.15

    @property
    def y_ticks(self) -> list[float]:
        low, high = self.y_range
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for multiples in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            ticks = [m * 10.0**decade for decade in decades for m in multiples if low <= m * 10.0**decade <= high]
            if len(ticks) <= 7:
                break
        return ticks

    @property
    def x_ticks(self) -> list[float]:
        magnitude = 10.0 ** math.floor(math.log10(self.x_end / 6))
        step = next(m * magnitude for m in (1, 2, 5, 10) if self.x_end / (m * magnitude) <= 7)
        step = max(step, 1) if self.whole_x else step
        return [index * step for index in range(int(self.x_end / step) + 1)]

    @property
    def visible_dots(self) -> list[Point]:
        low, high = self.y_range
        return [(x, y) for x, y in self.dots if low <= y <= high]

    def x(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / self.x_end, 1)

    def y(self, ms: float) -> float:
        low, high = self.y_range
        return round(BOTTOM - (BOTTOM - TOP) * math.log(ms / low) / math.log(high / low), 1)

    @property
    def path(self) -> str:
        (x, y), *rest = self.steps
        corners = "".join(f"H{self.x(x)}V{self.y(y)}" for x, y in rest)
        return f"M{self.x(x)} {self.y(y)}{corners}H{RIGHT}"


def charts_of(reader: TaskReader, record: TaskRecord, sample: list[Trial]) -> list[Chart]:
    """`sample` is the task's first trials; they are drawn only if they are all of them."""
    if record.info is None:
        return []
    baselines = record.info.baselines_ms
    generations = reader.generations()
    by_generation: list[Point] = [(g.generation, g.best_latency_ms) for g in generations if g.best_latency_ms]
    changes = [next(run) for _, run in itertools.groupby(by_generation, key=lambda point: point[1])]
    last_generation = max((g.generation for g in generations), default=0)

    seconds = max([record.elapsed_s, 1.0, *(g.elapsed_s for g in generations[-1:])])
    unit, scale = ("hours", 3600) if seconds > 10_800 else ("minutes", 60) if seconds > 300 else ("seconds", 1)
    by_time = [(t.elapsed_s / scale, t.measurement.latency_ms) for t in reader.improvements() if t.measurement]
    accepted = [t for t in sample if t.status == "accepted"] if len(sample) == record.trials.total else []
    dots = [(t.elapsed_s / scale, t.measurement.latency_ms) for t in thinned(accepted, MAX_POINTS) if t.measurement]
    return [
        Chart(
            name="latency_by_time",
            title="Best latency by wall time",
            x_label=f"{unit} of search",
            steps=thinned(by_time, MAX_POINTS),
            dots=dots,
            baselines_ms=baselines,
            x_end=seconds / scale,
        ),
        Chart(
            name="latency_by_generation",
            title="Best latency by generation",
            x_label="generation",
            steps=thinned(changes, MAX_POINTS),
            dots=[],
            baselines_ms=baselines,
            x_end=max(last_generation, 1),
            whole_x=True,
        ),
    ]


def png(chart: Chart, task_name: str) -> bytes:
    from matplotlib.figure import Figure  # not pyplot, whose global state belongs to the user's own plots

    figure = Figure(figsize=(7.2, 4.2), dpi=110)
    figure.subplots_adjust(left=0.12, right=0.97, top=0.91, bottom=0.24)
    axes = figure.add_subplot(yscale="log", xlabel=chart.x_label, xlim=(0, chart.x_end), ylim=chart.y_range)
    axes.set_title(f"{wording.printable(task_name)[:40]}: {chart.title.lower()}", loc="left", parse_math=False)
    for (name, ms), colour in zip(chart.baselines_ms.items(), itertools.cycle(BASELINE_COLOURS)):
        axes.axhline(ms, color=colour, linestyle="--", linewidth=1, label=wording.baseline(name))
    if chart.visible_dots:
        axes.scatter(*zip(*chart.visible_dots, strict=True), s=9, color=GREY, alpha=0.4, linewidths=0, label="trials")
    if chart.steps:
        points = [*chart.steps, (chart.x_end, chart.steps[-1][1])]
        axes.step(*zip(*points, strict=True), where="post", color=ACCENT, linewidth=2, label="best so far")
    axes.minorticks_off()
    axes.set_yticks(chart.y_ticks, [wording.latency(tick) for tick in chart.y_ticks])
    axes.set_xticks(chart.x_ticks)
    axes.grid(axis="y", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="lower center", ncols=3, frameon=False, fontsize=9)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a task's name may be in a script that the font lacks
        figure.savefig(image, format="png")
    return image.getvalue()
