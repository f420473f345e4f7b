import csv
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from kopt.report import write_reports
from kopt.report.compare import compare
from tests.front.campaigns import MARKUP, write_campaign

ODD = "=1+1 <b>中 #$x_$"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = write_campaign(tmp_path_factory.mktemp("out"), {ODD: 1.0, "lost": None}, broken=["@broken"])
    write_reports(folder)
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_a_task_report_holds_the_interface(out):
    report = json.loads((out / ODD / "optimization_report.json").read_text())
    assert (report["task"], report["device"], report["elapsed_s"]) == (ODD, "cpu", 30)
    assert report["best"].items() >= {"origin": "knobs", "latency_ms": 1.0, "error": 3e-7}.items()
    assert report["speedup"] == {"eager": 8.0, "strongest": 4.0}
    assert report["trials"] == {"total": 60, "accepted": 48, "rejected": 12, "duplicate": 0}
    assert report["llm"].items() >= {"calls": 1, "input_tokens": 1000, "output_tokens": 200, "cost_usd": 0.25}.items()
    assert (report["stages"]["executed"], report["stages"]["skipped"]) == (1, 1)
    assert [entry["generation"] for entry in report["generations"]] == list(range(7))
    assert report["roofline"] == {"bound": "compute", "floor_ms": 1.0, "share": 1.0}
    assert [plot.read_bytes()[:4] for plot in (out / ODD).glob("*.png")] == [b"\x89PNG"] * 2


def test_the_summary_counts_a_broken_task_against_fast_p_only(out):
    summary = json.loads((out / "summary.json").read_text())
    assert summary["geomean_speedup"] == pytest.approx({"eager": 4.0, "strongest": 2.0})
    assert summary["fast_p"]["strongest"]["1"] == pytest.approx(1 / 3)
    assert summary["fast_p"]["eager"]["2"] == pytest.approx(1 / 3)
    assert [task["best"] and task["best"]["origin"] for task in summary["tasks"]] == ["knobs", "baseline", None]


def test_the_csv_holds_no_formula(out):
    with (out / "summary.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["task"] for row in rows] == [f"'{ODD}", "lost", "'@broken"]
    assert rows[2]["detail"].startswith("'=line 3")
    assert [row["speedup_strongest"] for row in rows] == ["4", "1", ""]
    assert rows[0]["geomean_speedup_strongest"] == "2"


def test_the_page_keeps_text_as_text_and_fetches_nothing(out):
    html = (out / "report.html").read_text()
    page = Page(html)
    assert not page.tags & {"script", "img"}
    assert "\x1b" not in html
    assert MARKUP[:40] in page.text
    assert f"{ODD} runs 4.00x as fast as torch.compile" in page.text
    assert "No kernel beat torch.compile on lost" in page.text
    assert "+KNOBS = " in page.text
    assert all(link.startswith(("#", "./", "data:")) for link in page.links)


def test_plots_are_drawn_again_only_when_needed(out):
    plots = sorted(out.glob("*/*.png"))
    plots[0].unlink()
    before = plots[-1].stat().st_mtime_ns
    write_reports(out)
    assert plots[0].exists()
    assert plots[-1].stat().st_mtime_ns == before


@pytest.mark.slow
def test_the_page_does_not_grow_with_the_trials(tmp_path):
    write_reports(write_campaign(tmp_path, {"long": 1.0}, trials=30_000))
    assert (tmp_path / "report.html").stat().st_size < 100_000
    assert (tmp_path / "long" / "optimization_report.json").stat().st_size < 400_000


def test_compare_groups_seeds_and_tells_settings_apart(tmp_path):
    write_campaign(tmp_path / "1", {"a": 1.0, "b": 2.0}, trials=3, strategy="de", seed=1)
    write_campaign(tmp_path / "2", {"a": 4.0}, trials=3, strategy="de", seed=2)
    write_campaign(tmp_path / "3", {"a": None}, trials=3, strategy="ga")
    document = compare([tmp_path])
    cell = document["tasks"]["a"]["de"]
    assert (cell["speedup"]["strongest"], cell["min"], cell["max"]) == pytest.approx((2, 1, 4))
    assert cell["spread"] == pytest.approx(0.8485, abs=1e-4)
    assert document["geomean_speedup"] == pytest.approx({"de": 2, "ga": 1})
    write_campaign(tmp_path / "4", {"a": 1.0}, trials=3, strategy="ga", precision="bf16")
    assert "ga precision=bf16" in compare([tmp_path])["strategies"]


MEASURE = """
<iframe src="report.html" style="width: {width}px; height: 800px"></iframe>
<script>
document.querySelector("iframe").onload = event => {{
  const page = event.target.contentDocument, root = page.documentElement;
  const lines = [...page.querySelectorAll("path.best")].map(line => line.getBoundingClientRect().width);
  document.title = JSON.stringify({{
    title: page.title, overflow: root.scrollWidth - root.clientWidth, lines,
    answer: page.querySelector(".figures").getBoundingClientRect().top,
  }});
}};
</script>
"""


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_in_a_browser(out, tmp_path, width):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium")
    shutil.copy(out / "report.html", tmp_path)
    (tmp_path / "frame.html").write_text(MEASURE.format(width=width))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, check=True)
    seen = json.loads(dom.stdout.partition("<title>")[2].partition("</title>")[0])
    assert seen["title"].startswith("kopt: ")
    assert seen["overflow"] == 0
    assert seen["answer"] < 300
    assert len(seen["lines"]) == 4
    assert min(seen["lines"]) > 200
