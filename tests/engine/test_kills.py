"""Real runs, killed at random moments."""

import ast
import json
import random
import signal
import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from kopt.bench.server import LoopbackServer
from kopt.store import read_campaign
from tests.engine.fakes import TASK_SOURCE, kernel
from tests.engine.processes import PATIENCE_S, events, is_gone, running, wait_for

pytestmark = pytest.mark.slow
CONCURRENCY = 4


class Witness:
    """Checks, after each run, that the folder is usable and has lost nothing."""

    def __init__(self, out):
        self.out = out
        self.trials = []
        self.replies = {}

    def check(self):
        with read_campaign(self.out) as reader:
            assert not reader.running
            task = reader.task("double")
            trials, record = list(task.trials(sources=True)), task.record()
            assert record.status in ("interrupted", "done")
        assert trials[: len(self.trials)] == self.trials
        assert [trial.number for trial in trials] == list(range(1, len(trials) + 1))
        assert {entry["key"] for entry in events(self.out, "trial")} <= {trial.key for trial in trials}
        self.trials = trials

        with closing(sqlite3.connect(self.out / "campaign.db")) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            replies = dict(connection.execute("SELECT key, reply FROM replies"))
        assert self.replies.items() <= replies.items()
        bought = [entry["key"] for entry in events(self.out, "reply")]
        assert len(bought) == len(set(bought))
        assert set(bought) <= set(replies)
        self.replies = replies

        if record.winner:
            text = (self.out / "double/best_operator.py").read_text()
            assert "ModelNew" in {getattr(node, "name", None) for node in ast.parse(text).body}
        for report in self.out.rglob("*.json"):
            json.loads(report.read_text())


@pytest.fixture
def server():
    def respond(call):
        return f"```python\n{kernel(round(random.Random(call.number).uniform(0.3, 2), 5), variant=call.number)}```"

    with LoopbackServer(respond, median_s=0.2, sigma=0.6) as server:
        yield server


@pytest.fixture
def arguments(tmp_path, server):
    (tmp_path / "double.py").write_text(TASK_SOURCE)
    model = ["--model", "openai/mock", "--base-url", server.url, "--concurrency", CONCURRENCY]
    return [tmp_path / "double.py", "--out", tmp_path / "out", "--time-limit", 0, *model]


def test_ten_kills_and_three_interrupts_lose_nothing(tmp_path, server, arguments):
    out, rng = tmp_path / "out", random.Random(0)
    witness = Witness(out)
    endings = [[signal.SIGKILL]] * 10 + [[signal.SIGINT], [signal.SIGTERM], [signal.SIGINT, signal.SIGINT]]
    rng.shuffle(endings)
    for runs_before, signals in enumerate(endings):
        with running(*arguments, module="tests.engine.simulated_cli") as process:
            wait_for(lambda: len(events(out, "run_started")) > runs_before, process)  # noqa: B023
            time.sleep(rng.uniform(0, 1))
            for number in signals:
                process.send_signal(number)
                time.sleep(0.05)
            assert process.wait(PATIENCE_S) == (-signal.SIGKILL if signal.SIGKILL in signals else 130)
        witness.check()
        if signals in ([signal.SIGINT], [signal.SIGTERM]):
            report = json.loads((out / "double/optimization_report.json").read_text())
            assert report["trials"]["total"] == len(witness.trials)

    limit = len(witness.trials) + 50
    with running(*arguments, "--trials", limit, module="tests.engine.simulated_cli") as process:
        assert process.wait(PATIENCE_S) == 0
    witness.check()
    assert len(witness.trials) == limit
    assert {key for key in witness.replies if not key.endswith(".advice")} <= {trial.key for trial in witness.trials}
    # Only a request that was on the wire at a kill is sent again.
    assert 0 < len(witness.replies) <= len(server.calls) <= len(witness.replies) + CONCURRENCY * len(endings)


def test_kills_leave_no_real_worker_behind(tmp_path, arguments):
    out, rng = tmp_path / "out", random.Random(0)
    witness = Witness(out)
    arguments += ["--device", "cpu", "--threads", 1, "--proposer", "llm"]
    # While the baselines are timed, and then in the middle of the search.
    for moment in ("run_started", "trial"):
        with running(*arguments) as process:
            engine = psutil.Process(process.pid)
            wait_for(lambda: events(out, moment) and len(engine.children(recursive=True)) > 1, process)  # noqa: B023
            time.sleep(rng.uniform(0, 2))
            with running(*arguments) as intruder:
                assert intruder.wait(PATIENCE_S) == 2
            engine.suspend()
            workers = engine.children(recursive=True)
        wait_for(lambda: all(map(is_gone, workers)))  # noqa: B023
        witness.check()
    assert witness.trials
