"""Workers that fail, and bugs in the pipeline itself."""

import json

import anyio
import pytest

from kopt.errors import WorkerFault
from tests.engine.fakes import (
    FakeProposer,
    Given,
    campaign,
    kernel,
    loops,
    stored_trials,
    workers,
)


def test_worker_faults_are_retried_and_never_count(tmp_path):
    (task,) = campaign(tmp_path, loops(), pool=workers(fault_rate=0.15), trials=60).tasks
    assert (task.status, task.trials.accepted) == ("done", 60)
    events = [json.loads(line)["event"] for line in (tmp_path / "kopt.log").read_text().splitlines()]
    assert events.count("trial") == 60
    assert "worker_fault" in events


def test_a_candidate_that_always_breaks_the_workers_is_left_out(tmp_path):
    def judge(task, source):
        if "out_13" in source:
            raise WorkerFault("the pipe broke")
        return 2.0

    async def strategy(study):
        assert await study.attempt("bad", Given(kernel(variant=13))) is None
        await study.attempt("good", Given(kernel()))

    (task,) = campaign(tmp_path, strategy, pool=workers(judge=judge)).tasks
    assert (task.status, task.trials.total) == ("done", 1)
    assert "the pipe broke" in task.notes[0]


def test_workers_that_never_recover_stop_the_task_and_keep_its_replies(tmp_path):
    proposer = FakeProposer()
    result = campaign(tmp_path, loops(knobs=False), pool=workers(fault_rate=1), proposer=proposer, concurrency=1)
    assert (result.exit_code, result.tasks[0].status, result.tasks[0].trials.total) == (4, "stopped", 0)

    async def nothing(study):
        pass

    assert campaign(tmp_path, nothing).tasks[0].trials.accepted == len(proposer.answered) > 0


@pytest.mark.parametrize("place", ["strategy", "operator", "workers"])
def test_a_bug_stops_the_run_loudly(tmp_path, place):
    class Buggy(Given):
        def breed(self, shard, rng):
            return super().breed(shard, rng) if place != "operator" else 1 / 0

    async def strategy(study):
        await study.attempt("a", Buggy(kernel()))
        return 1 / 0 if place == "strategy" else None

    with pytest.raises(ZeroDivisionError):
        campaign(tmp_path, strategy, pool=workers(judge=lambda task, source: 1 / (place != "workers")))
    assert "ZeroDivisionError" in (tmp_path / "kopt.log").read_text()


def test_a_stage_may_finish_its_step_after_the_run_is_cancelled(tmp_path):
    async def finish_regardless(task):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)

    async def cancel(scope):
        await anyio.sleep(1)
        scope.cancel()

    pool = workers()
    pool.hold_compiler = finish_regardless
    assert campaign(tmp_path, loops(), pool=pool, alongside=cancel) is None
    assert stored_trials(tmp_path) == []
