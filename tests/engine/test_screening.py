"""What never reaches a worker: code that cannot run, and duplicates."""

import anyio
import pytest

from kopt.engine.interfaces import Proposal
from kopt.records import Reason
from kopt.source.tasks import MAX_SOURCE_BYTES
from tests.engine.fakes import (
    Ask,
    FakeProposer,
    Given,
    campaign,
    kernel,
    stored_trials,
    workers,
)


def judged(tmp_path, *sources, **options):
    reached_a_worker = []

    def judge(task, source):
        reached_a_worker.append(source)
        return 2.0

    async def strategy(study):
        for number, source in enumerate(sources):
            await study.attempt(f"given/{number}", Given(source))

    campaign(tmp_path, strategy, pool=workers(judge=judge), **options)
    return stored_trials(tmp_path), reached_a_worker


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("class ModelNew(:\n", Reason.SYNTAX_ERROR),
        ("class ModelNew: pass\0", Reason.SYNTAX_ERROR),
        ("class ModelNew: name = '\ud800'", Reason.SYNTAX_ERROR),
        ("x = " + "(" * 5000, Reason.SYNTAX_ERROR),
        ("class Model: pass  # ModelNew", Reason.INTERFACE),
        ("class ModelNew: pass\n#" + "x" * MAX_SOURCE_BYTES, Reason.TOO_LARGE),
    ],
    ids=["syntax", "null", "surrogate", "deep", "interface", "size"],
)
def test_what_cannot_run_reaches_no_worker(tmp_path, source, reason):
    (trial,), reached_a_worker = judged(tmp_path, source)
    assert (trial.status, trial.failure.reason, reached_a_worker) == ("rejected", reason, [])


@pytest.mark.parametrize("line", ["X = 0x" + "f" * 6000, "X = torch" + ".a" * 1500], ids=["number", "nesting"])
@pytest.mark.parametrize("is_reply", [False, True])
def test_code_beyond_the_limits_of_python_costs_only_its_trial(tmp_path, line, is_reply):
    source = f"{kernel()}\n{line}\n"
    proposer = FakeProposer(respond=lambda request, name: f"```python\n{source}```")
    operator = Ask() if is_reply else Given(source)
    (task,) = campaign(tmp_path, lambda study: study.attempt("odd", operator), proposer=proposer).tasks
    assert (task.status, task.trials.total) == ("done", 1)


def test_duplicates_are_found_through_comments_and_format(tmp_path):
    restyled = '"""Doubles 7 times."""\n# 12 warps\n' + kernel().replace('"BLOCK": 64', "'BLOCK':64,").replace(
        " * ", "*"
    )
    trials, reached_a_worker = judged(tmp_path, kernel(), restyled, kernel(block=32))
    assert [trial.status for trial in trials] == ["accepted", "duplicate", "accepted"]
    assert trials[1].measurement == trials[0].measurement
    assert trials[1].candidate.source == restyled
    assert reached_a_worker == [kernel(), kernel(block=32)]


def test_a_duplicate_of_a_candidate_in_flight_is_not_timed(tmp_path):
    async def twice(study):
        async with anyio.create_task_group() as group:
            group.start_soon(study.attempt, "a", Given(kernel(2)))
            group.start_soon(study.attempt, "b", Given(kernel(2)))
            await anyio.sleep(1)
            assert study.seen(kernel(2))
            assert not study.seen(kernel(3))

    pool = workers(device_s=5)
    counts = campaign(tmp_path, twice, pool=pool).tasks[0].trials
    assert (counts.accepted, counts.duplicate, len(pool.timings)) == (1, 1, 2)  # and the exported file's audit


def test_one_key_attempted_twice_at_once_is_bought_once(tmp_path):
    async def twice(study):
        async with anyio.create_task_group() as group:
            group.start_soon(study.attempt, "ask/1", Ask())
            group.start_soon(study.attempt, "ask/1", Ask())

    proposer = FakeProposer()
    assert campaign(tmp_path, twice, proposer=proposer).tasks[0].trials.total == len(proposer.asked) == 1


def test_breeding_depends_on_the_seed_and_the_key_alone(tmp_path):
    class Random:
        uses_llm = False

        def breed(self, shard, rng):
            return Proposal("random", source=kernel(rng.random() + 1))

    def sources(folder, keys, seed):
        async def strategy(study):
            for key in keys:
                await study.attempt(key, Random())

        campaign(tmp_path / folder, strategy, seed=seed)
        return {trial.key: trial.candidate.source for trial in stored_trials(tmp_path / folder)}

    first = sources("first", "ab", 1)
    assert first == sources("reversed", "ba", 1) != sources("reseeded", "ab", 2)
    assert first["a"] != first["b"]
