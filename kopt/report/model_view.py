"""What `kopt.optimize_model` measured of a whole model, for model_report.json and the top of the page."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kopt.errors import InputError
from kopt.records import Measurement
from kopt.records.trial import Standing

MODEL_REPORT = "model_report.json"
_LITTLE_SHARE = 0.5  # of `run`, for its graphs


@dataclass(frozen=True)
class GraphRow:
    task: str
    calls: int  # in one `run`
    share: float  # of the time that the plain model spends in all its graphs
    seconds: float  # that time
    detail: str | None = None  # why it is left as it was
    ranges: Any = None  # this and the next five are as in the task's optimization_report.json
    best: dict[str, Any] | None = None
    baselines_ms: dict[str, float] | None = None
    speedup: dict[str, float] | None = None
    standing: Standing | None = None
    kernels: Any = None
    error: float | None = None  # of its kernels, on the real calls

    @property
    def seconds_after(self) -> float:
        """An estimate, from its audit."""
        return self.seconds / self.speedup["eager"] if self.speedup and not self.detail else self.seconds


@dataclass(frozen=True)
class ModelReport:
    model: str
    device: str
    latency_ms: float
    baselines_ms: dict[str, float]
    speedup: dict[str, float]
    interval: tuple[float, float] | None
    standing: Standing
    agrees: bool
    calls: dict[str, Any]  # `kopt.stats` of one `run`
    graphs: list[GraphRow]
    advice: tuple[str, ...] = ()

    @property
    def timing(self) -> Measurement:
        is_unmeasured = self.standing == "unmeasured"
        return Measurement(
            self.latency_ms, baselines_ms=self.baselines_ms, interval=self.interval, disturbed=is_unmeasured
        )


def next_steps(report: ModelReport) -> Iterator[str]:
    """Beyond what each graph's own section says."""
    if report.standing == "faster":
        return
    if report.standing == "unmeasured":
        yield "Other work disturbed the timing. Call optimize_model again on a quiet machine, with the same out=."
    elif (share := 1e3 * sum(each.seconds for each in report.graphs) / report.baselines_ms["eager"]) < _LITTLE_SHARE:
        yield (
            f"Only {share:.0%} of `run` is spent in graphs. The rest is Python or calls that torch.compile cannot "
            "trace; TORCH_LOGS=graph_breaks shows those. Keep loading and tokenising out of `run`."
        )
    if missed := sorted(report.calls["reasons"].keys() - {"baseline"}):
        yield f"Some calls ran the original code ({', '.join(missed)}). The warnings say why."
    if any(each.standing != "faster" for each in report.graphs):
        yield "The same call with the same out= goes on with the search. With model='PROVIDER/NAME' an LLM takes part."


def read_model_report(out: Path) -> ModelReport | None:
    try:
        return msgspec.json.decode((out / MODEL_REPORT).read_text(encoding="utf-8-sig"), type=ModelReport)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(
            f"Cannot read {out / MODEL_REPORT}: {error}. Delete it to report on the graphs alone."
        ) from None
