"""A figure is shown with how far it can be trusted: in the terminal, the files, the page and Python."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kopt
from kopt.cli import execute
from kopt.engine.pools.simulated import SimulatedEvaluator
from kopt.records import KernelUse, Measurement, Seed
from tests.engine.test_variants import timing
from tests.export.samples import ORIGINAL, ROWS, WINNER
from tests.front.test_reports import Page

BASELINES = {"eager": 4.0, "compile": 2.0}


@pytest.fixture
def shown(simulate, capsys, monkeypatch):
    """Runs a campaign whose audit gives `audit`, and returns the texts that a user sees, and the report."""

    def run(audit, search_ms=1.0, **info):
        start = SimulatedEvaluator.__init__

        def described(self, *arguments):
            start(self, *arguments)
            self.info = replace(self.info, **info)

        monkeypatch.setattr(SimulatedEvaluator, "__init__", described)
        simulate(
            seeds=[Seed("compiler", WINNER)], baselines_ms=BASELINES, judge=lambda *_: search_ms, audit=lambda *_: audit
        )
        Path("double.py").write_text(ORIGINAL)
        assert execute(["run", "double.py", "--out", "out", "--trials", "1"]) == 0
        header = Path("out/double/best_operator.py").read_text().partition("\n\n")[0]
        texts = {
            "terminal": capsys.readouterr().out,
            "header": " ".join(header.replace("#", "").split()),
            "page": Page(Path("out/report.html").read_text()).text.partition("Lineage")[0],
        }
        return texts, json.loads(Path("out/double/optimization_report.json").read_text())

    return run


def missing(phrase, texts):
    return [place for place, text in texts.items() if phrase not in text]


def won():
    summary = json.loads(Path("out/summary.json").read_text())
    return summary["won"], summary["fast_p"]["strongest"]["1"]


def test_a_gain_comes_with_its_interval_and_with_where_the_time_went(shown):
    kernels = (KernelUse("scale_kernel", time_ms=0.75),)
    audit = Measurement(1.0, baselines_ms=BASELINES, interval=(1.9, 2.1), tf32_ms=0.9, kernels=kernels)
    texts, report = shown(audit, op_times=(("mul", 1, 3.5),))
    assert (
        missing("95% interval 1.90 to 2.10", texts) == missing("900 us with TF32 on, which is less exact", texts) == []
    )
    assert (report["standing"], report["interval"], report["eager_tf32_ms"]) == ("faster", [1.9, 2.1], 0.9)
    assert (report["flops"], report["advice"], won()) == (None, [], (1, 1))
    assert report["operations"] == [{"name": "mul", "calls": 1, "time_ms": 3.5}]
    for fact in ("3.5 ms", "Fuses abs, maximum", "The other 250 us"):
        assert fact in texts["page"]


def test_a_tie_says_so(shown):
    texts, report = shown(Measurement(1.9, baselines_ms=BASELINES, interval=(0.98, 1.12)))
    assert missing("a tie with torch.compile", texts) == missing("0.98 to 1.12", texts) == []
    assert len(missing("1.05x", texts)) == 3
    assert (report["standing"], won()) == ("tie", (0, 0))


def test_a_disturbed_timing_claims_no_speed_up(shown):
    texts, report = shown(Measurement(0.4, baselines_ms=BASELINES, interval=(2.0, 9.0), disturbed=True))
    assert missing("unmeasured", texts) == []
    assert len(missing("5.00x", texts)) == len(missing("10.00x", texts)) == 3
    assert (report["standing"], won()) == ("unmeasured", (0, 0))


def test_with_no_gain_the_files_own_time_is_shown_and_what_to_try(shown):
    audit = Measurement(2.2, baselines_ms=BASELINES, interval=(0.89, 0.93))
    texts, report = shown(audit, search_ms=2.1, ops={"batch_norm": 1})
    assert missing("2.2 ms", texts) == missing("0.91x", texts) == []
    assert (report["best"]["origin"], report["best"]["latency_ms"]) == ("baseline", 2.2)
    assert missing("a greater --trials", texts) == missing("--model", texts) == ["header"]
    assert "--mode eval" in report["advice"][-1]


def test_each_point_is_shown(shown):
    audit = timing((0.5, 0.25, 0.125))
    audit = replace(audit, points=tuple(replace(each, shapes=((each.sizes["n"], 8),)) for each in audit.points))
    texts, report = shown(audit, workload=ROWS)
    assert missing("n = 4096", texts) == missing("8.00x", texts) == []
    assert report["speedup"]["strongest"] == pytest.approx(4)
    expected = {
        "shapes": [[64, 8]],
        "latency_ms": 0.25,
        "baselines_ms": {"eager": 1},
        "speedup": {"eager": 4, "strongest": 4},
    }
    assert report["points"][1].items() >= expected.items()


def test_python_is_told_of_a_tie(simulate):
    simulate(audit=lambda *_: Measurement(0.99, baselines_ms={"eager": 1.0}, interval=(0.97, 1.04)))
    result = kopt.optimize(torch.nn.ReLU(), torch.ones(2), progress=False)
    assert (result.standing, result.interval) == ("tie", (0.97, 1.04))
    assert "standing='tie'" in repr(result)
