"""What the first release stored still opens, and programs written against it still work. record.py made stored/."""

import csv
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest

import kopt
from kopt.cli import execute
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.hw.devices import discover
from kopt.store import read_campaign
from tests.released import surface

STORED = Path(__file__).with_name("stored")
SURFACE = json.loads((STORED / "surface.json").read_text())
CPU = ["--device", "cpu", "--threads", "1"]
BUILTIN = ["run", "gate.py", "scale.py", "--out", "builtin", *CPU]
ASKED = ["run", "scale.py", "--out", "asked", "--model=mailbox/box", "--proposer=llm", "--concurrency=1", *CPU]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Call it to put the stored tasks and campaigns in the current folder, as if they had been made there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(kopt.__file__).parent.parent), prepend=os.pathsep)

    def put(processor="simulated"):
        for stored in filter(Path.is_file, STORED.rglob("*")):
            text = stored.read_text().replace("@FOLDER@", str(tmp_path)).replace("@PROCESSOR@", processor)
            path = tmp_path / str(stored.relative_to(STORED)).removesuffix(".txt")
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".sql":
                with closing(sqlite3.connect(path.with_suffix(".db"))) as store:
                    store.executescript(text)
            else:
                path.write_text(text)

    return put


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("kopt.report.charts.png", lambda chart, name: b"\x89PNG")

    def run(*arguments):
        code = execute([*arguments, "--json"])
        captured = capsys.readouterr()
        assert code == 0, captured.err
        return json.loads(captured.out)

    return run


class WorkersOfBothKinds(SimulatedWorkers):
    def open(self, task, **options):
        baselines_ms = {"original": 4.0} if task.kind == "operator" else {"eager": 4.0, "compile": 3.0}
        return SimulatedWorkers(baselines_ms=baselines_ms).open(task, **options)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.slow)])
def workers(request, unpack, monkeypatch):
    @asynccontextmanager
    async def simulated(settings, **options):
        yield WorkersOfBothKinds()

    if request.param == "real":
        unpack(discover(["cpu"])[0].name)
    else:
        monkeypatch.setattr("kopt.engine.pools.local.open_local_workers", simulated)
        unpack()


def lost(old, new, path=""):
    """Where `new` lacks something of `old`, or has another value for it."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key, ...), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [
            place for index, pair in enumerate(zip(old, new, strict=True)) for place in lost(*pair, f"{path}[{index}]")
        ]
    return [] if new == (pytest.approx(old) if isinstance(old, float) else old) else [f"{path}: {old!r} is now {new!r}"]


def lost_keys(name, document):
    return set(SURFACE["keys"][name]) - surface.keys(document)


def contents(out):
    with read_campaign(out) as campaign:
        return {
            reader.record().name: (list(reader.trials(sources=True)), reader.audits(), reader.reply("seed/1"))
            for reader in campaign.tasks()
        }


def test_commands_flags_settings_and_parameters_remain():
    assert lost(SURFACE["settings"], surface.settings()) == []
    flags, parameters = surface.flags(), surface.parameters()
    for flag, (takes_value, repeats) in SURFACE["flags"].items():
        assert flags[flag][0] == takes_value, flag
        assert flags[flag][1] >= repeats, flag
    for name, positional in SURFACE["parameters"].items():
        assert parameters[name][: len(positional)] == positional


@pytest.mark.parametrize("out", ["builtin", "asked"])
def test_a_stored_campaign_gives_the_reports_that_it_gave(unpack, command, out):
    unpack()
    reports = {path: json.loads(path.read_text()) for path in Path(out).rglob("*.json")}
    table = list(csv.DictReader(Path(out, "summary.csv").read_text().splitlines()))
    for path in (*reports, Path(out, "summary.csv")):
        path.unlink()
    store = Path(out, "campaign.db").read_bytes()

    for name in ("status", "report"):
        assert not lost_keys(f"{name} {out}", command(name, out))
    for path, report in reports.items():
        assert lost(report, json.loads(path.read_text())) == [], path
    assert lost(table, list(csv.DictReader(Path(out, "summary.csv").read_text().splitlines()))) == []
    assert "scale_kernel" in Path(out, "report.html").read_text()
    assert Path(out, "campaign.db").read_bytes() == store
    assert not lost_keys("compare", command("compare", "builtin", "asked"))


def test_a_stored_campaign_resumes_whole(workers, command):
    before = contents("builtin")
    document = command(*BUILTIN, "--trials", "7")
    assert not lost_keys("run builtin", document)
    assert [task["trials"]["total"] for task in document["tasks"]] == [7, 7]
    assert document["tasks"][1]["best"]["trial"] is not None
    for name, (trials, audits, _) in contents("builtin").items():
        assert (trials[:6], audits[: len(before[name][1])]) == before[name][:2]


def test_its_replies_are_kept_and_its_unfinished_request_is_taken_up(workers, command):
    trials, _, reply = contents("asked")["scale"]
    assert [trial.status for trial in trials] == ["accepted", "rejected"]
    Path("box").mkdir()
    Path("box/scale.child.1.reply.md").write_text(reply.text.replace("2048", "4096"))

    document = command(*ASKED, "--trials", "3")
    assert not lost_keys("run asked", document)
    assert document["llm"]["calls"] == 3
    resumed, _, kept = contents("asked")["scale"]
    assert (resumed[:2], kept) == (trials, reply)
    assert (resumed[2].key, resumed[2].status) == ("child/1", "accepted")


@pytest.mark.slow
def test_the_other_commands_keep_their_keys(unpack, command):
    unpack()
    assert not lost_keys("eval", command("eval", "scale.py", "builtin/scale/best_operator.py", *CPU))
    assert not lost_keys("doctor", command("doctor"))
    assert not lost_keys("bench", command("bench", "--concurrency=1", "--latency=0.01", "--duration=0.3"))


USES_EXPORTS = """
import runpy, warnings, torch

gate, scale = (runpy.run_path(f"builtin/{name}/best_operator.py") for name in ("gate", "scale"))
new, old = gate["ModelNew"](256), gate["Model"](256)
new.load_state_dict(old.state_dict())
x, y = gate["get_inputs"]()
z, factor = scale["get_inputs"]()
with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.testing.assert_close(new(x, y), old(x, y))
    torch.testing.assert_close(scale["scale"](z, factor), z * factor)
    assert not [each for each in caught if "original code" in str(each.message)]
    torch.testing.assert_close(new(x[:3], y[:3]), old(x[:3], y[:3]))
    assert [each for each in caught if "original code" in str(each.message)]
"""

USES_API = """
import json, pathlib, torch
import kopt, kopt.hw.cpu

kopt.hw.cpu.activate()
assert isinstance(kopt.__version__, str) and len(kopt.hw.cpu.describe()) == 3
assert all(issubclass(error, kopt.KoptError) for error in (kopt.InputError, kopt.UnfitTask, kopt.Stopped))

class Block(torch.nn.Module):
    def forward(self, x, gain):
        return (x * x).tanh().sigmoid() * gain + x

block, x = Block(), torch.randn(16, 64)
result = kopt.optimize(block, (x,), {"gain": 2.0}, trials=1, threads=1, progress=False)
assert isinstance(result, kopt.Result) and isinstance(result.module, Block)
with torch.no_grad():
    torch.testing.assert_close(result.module(x, gain=2.0), block(x, gain=2.0))
assert result.speedup == result.report["speedup"]["strongest"] <= result.speedup_over_eager
assert "ModelNew" in result.source and (result.out / "report.html").is_file()

optimizer = kopt.TritonOptimizer(
    algo_choice="DE", use_maco=False, baseline_code_path="scale.py", max_generations=1, population_size=4,
    trials=2, device="cpu", threads=1,
)
best_code, report = optimizer.run()
optimizer.save_result(best_code, report, save_path="results/")
assert json.loads(pathlib.Path("results/optimization_report.json").read_text())["trials"]["total"] == 2
assert pathlib.Path("results/best_operator.py").read_text() == best_code and "def scale(" in best_code
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [USES_EXPORTS, USES_API], ids=["exported files", "python api"])
def test_a_program_written_for_the_release_runs(unpack, program):
    unpack()
    Path("program.py").write_text(program)
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
