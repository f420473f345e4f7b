"""`kopt bench --real` on tasks: what it makes of a run's log."""

import json
from datetime import UTC, datetime

import pytest

from kopt.cli import execute


def write_log(out, *events):
    lines = [
        json.dumps({"event": name, "timestamp": datetime.fromtimestamp(at_s, UTC).isoformat(), **fields})
        for at_s, name, fields in events
    ]
    (out / "campaign.db").touch()
    (out / "kopt.log").write_text("\n".join([*lines, '{"event": "torn']))


def trial(task, reason=None):
    return {"task": task, "status": "rejected" if reason else "accepted", "reason": reason}


def judged(total_s, load_s):
    return {"task": "a", "kind": "Judge", "subject": "variant", "total_s": total_s, "commands": {"Load": load_s}}


def test_the_latest_run_is_summed_up_with_swept_settings_apart_from_trials(tmp_path, capsys):
    write_log(
        tmp_path,
        (0, "run_started", {}),
        (1, "trial", trial("a")),
        (100, "run_started", {}),
        (110, "set_up", {"task": "a", "seconds": {"checking the task": 4.0}}),
        (112, "trial", trial("a", "compile_error")),
        (113, "job", judged(1.0, 0.25)),
        (114, "trial", trial("a")),
        (115, "set_up", {"task": "b", "seconds": {}}),
        (116, "sweep", {"task": "a", "settings": 30}),
        (117, "job", judged(3.0, 0.75)),
        (120, "search_closed", {"task": "a"}),
        (125, "search_closed", {"task": "b"}),
        (126, "trial", trial("b")),
        (130, "task_ended", {"task": "never began"}),
    )
    assert execute(["bench", "--real", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["trials"], found["search_s"], found["trials_per_s"], found["elapsed_s"]) == (3, 16, 3 / 16, 30)
    first = found["tasks"][0]
    assert (first["trials"], first["failed_to_compile"], first["settings_timed"]) == (2, 1, 30)
    assert first["milestones_s"] == {"searching": 10, "first result": 14, "search over": 20}
    [step] = found["steps"]
    assert (step["name"], step["mean_s"], step["parts_s"]) == ("judge a knob variant", 2, {"Load": 0.5})
    assert execute(["bench", "--real", str(tmp_path)]) == 0
    assert "3 trials in 16.0 s of search" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["model.py"], ["--real", "--out", "x"], ["--real", "no_such_task.py"]])
def test_a_task_needs_the_flag_and_must_exist(arguments):
    assert execute(["bench", *arguments]) == 2
