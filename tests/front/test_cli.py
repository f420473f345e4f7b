import json
import subprocess
import sys
from unittest.mock import Mock

import pytest

from kopt.cli import execute
from kopt.errors import UnfitTask
from kopt.records import Failure, Reason, Seed
from tests.front.campaigns import write_campaign

TASK = "class Model:\n    pass\n\ndef get_inputs():\n    return []\n"
SEEDS = [Seed("compiler", "class ModelNew:\n    pass\n")]
BASELINES = {"eager": 4.0, "compile": 2.0}


@pytest.fixture
def kopt(workspace, capsys):
    (workspace / "task.py").write_text(TASK)
    (workspace / "candidate.py").write_text(SEEDS[0].source)

    def run(*arguments):
        code = execute(arguments)
        captured = capsys.readouterr()
        assert "Traceback" not in captured.err
        return code, json.loads(captured.out) if "--json" in arguments else captured.out, captured.err

    return run


def test_a_run_ends_with_what_was_won_and_where_it_is(kopt, simulate, workspace):
    simulate(seeds=SEEDS, baselines_ms=BASELINES, judge=lambda *_: 1.0)
    code, out, err = kopt("run", "task.py")
    (file,) = workspace.glob("runs/task-*/task/best_operator.py")
    assert code == 0
    assert "task: 1 ms, 2.00x torch.compile, the strongest baseline; 4.00x eager PyTorch" in out
    assert str(file.relative_to(workspace)) in out
    assert err.count("--model") == 1
    assert "\x1b" not in out + err


def test_a_run_with_no_gain_names_the_strongest_baseline(kopt, simulate):
    simulate(seeds=SEEDS, baselines_ms=BASELINES, judge=lambda *_: 3.0)
    code, out, _ = kopt("run", "task.py")
    assert code == 0
    assert "nothing beat the strongest baseline, torch.compile (2 ms)" in out


def test_the_same_command_resumes_and_another_seed_does_not(kopt, simulate):
    simulate(seeds=SEEDS)
    first = kopt("run", "task.py", "--json")[1]
    again = kopt("run", "./task.py", "--time-limit", "5", "--json")[1]
    assert (again["out"], again["trials"]) == (first["out"], first["trials"])
    assert kopt("status", first["out"], "--json")[1]["runs"] == 2
    assert kopt("run", "task.py", "--seed", "1", "--json")[1]["out"] != first["out"]


def test_a_batch_from_the_settings_file_outlives_a_broken_task(kopt, simulate, workspace):
    simulate(seeds=SEEDS)
    (workspace / "broken.py").write_text("x = 1\ndef (")
    (workspace / "kopt.toml").write_text('tasks = ["broken.py", "task.py"]\nout = "batch"')
    code, document, err = kopt("run", "--set", "search.population=4", "--json")
    assert code == document["exit_code"] == 2
    assert [task["status"] for task in document["tasks"]] == ["failed", "done"]
    assert "broken.py, line 2" in err
    assert (workspace / "batch" / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run"], "name a task"),
        (["run", "absent.py"], "absent.py"),
        (["run", "candidate.py"], "not a task"),
        (["run", "task.py", "--trails", "3"], "--trials"),
        (["run", "task.py", "--trials", "few"], "--trials"),
        (["run", "task.py", "--concurrency", "0"], "--concurrency"),
        (["run", "task.py", "--stages", "7"], "--stages must be one of 3, 4"),
        (["run", "task.py", "--strategy", "genetic"], "genetic"),
        (["run", "task.py", "--set", "search.beem=2"], "did you mean 'beam'"),
        (["run", "task.py", "--config", "absent.toml"], "absent.toml"),
        (["eval", "task.py"], "CANDIDATE"),
        (["eval", "task.py", "absent.py"], "absent.py"),
        (["status", "."], "campaign.db"),
        (["report", "absent"], "campaign.db"),
        (["compare", "task.py"], "campaign.db"),
        (["optimise"], "optimise"),
    ],
)
def test_bad_input_is_exit_2_and_one_document(kopt, workspace, arguments, cause):
    code, document, err = kopt(*arguments, "--json")
    assert code == document["exit_code"] == 2
    assert cause in document["error"]
    assert cause in err
    assert not (workspace / "runs").exists()


def test_eval_gives_each_verdict_its_code(kopt, simulate):
    def unfit(task):
        raise UnfitTask("constant", "Its output is constant.")

    command = "eval", "task.py", "candidate.py", "--json"
    simulate(baselines_ms=BASELINES, judge=lambda *_: 0.5)
    code, document, _ = kopt(*command)
    assert (code, document["verdict"], document["speedup"]) == (0, "accepted", {"eager": 8, "strongest": 4})
    simulate(judge=lambda *_: Failure(Reason.WRONG_VALUES, "It differs\x1b[2J."))
    code, document, _ = kopt(*command)
    assert (code, document["verdict"], document["reason"]) == (1, "rejected", "wrong_values")
    assert kopt(*command[:-1])[1] == "rejected (wrong_values): It differs\\x1b[2J.\n"
    simulate(baselines_s=unfit)
    assert kopt(*command)[:2] == (3, {"verdict": "unfit", "reason": "constant", "detail": "Its output is constant."})


def test_an_interrupt_and_a_bug_have_codes_of_their_own(workspace, monkeypatch, capsys):
    for error, code in ((KeyboardInterrupt(), 130), (KeyError("oops"), 70)):
        monkeypatch.setattr("kopt.report.write_reports", Mock(side_effect=error))
        assert execute(["report", "out", "--json"]) == code
        assert json.loads(capsys.readouterr().out)["exit_code"] == code


def test_status_report_and_compare_read_a_campaign(kopt, simulate, workspace):
    for seed, latency_ms in enumerate((1.0, 4.0)):
        write_campaign(workspace / "runs" / str(seed), {"a": latency_ms, "b": None}, trials=4, broken=["c"], seed=seed)
    code, out, _ = kopt("status", "runs/0")
    assert code == 0
    assert "not running" in out
    assert "Won:    1 of 3 tasks; geometric mean 2.00x" in out
    assert "\x1b" not in out
    assert kopt("report", "runs/0", "--json")[1]["won"] == 1
    assert (workspace / "runs" / "0" / "summary.csv").exists()
    assert "2.00x (1.00 to 4.00, 84.9%, 2 runs)" in kopt("compare", "runs")[1]


def test_help_loads_nothing_heavy():
    heavy = {"torch", "triton", "pandas", "matplotlib", "httpx", "anyio", "jinja2", "numpy"}
    script = f"import sys, kopt.cli; kopt.cli.execute(['run', '--help']); print(sys.modules.keys() & {heavy})"
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--time-limit" in out
    assert out.endswith("set()\n")


@pytest.mark.slow
def test_doctor_reports_bad_settings_beside_the_machine(kopt, workspace):
    (workspace / "kopt.toml").write_text("sead = 1")
    code, document, _ = kopt("doctor", "--json")
    checks = {check["name"].lower(): check for check in document["checks"]}
    assert code == 0
    assert not checks["settings"]["ok"]
    assert "'seed'" in checks["settings"]["detail"]
    assert checks["libraries"]["ok"]
    assert all(check["remedy"] for check in checks.values() if not check["ok"])
