import errno
import os
import random
import shutil
import signal
import sqlite3
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from kopt.engine.campaign.interrupt import Interrupt
from kopt.errors import InputError, UnfitTask
from kopt.records import Seed
from kopt.source.tasks import BrokenTask
from kopt.store import read_campaign, writer
from tests.engine.fakes import (
    TASK_SOURCE,
    FakeProposer,
    Given,
    campaign,
    kernel,
    loops,
    make_task,
    stated_latency,
    stored_trials,
    workers,
)


def killed_after(seconds):
    async def kill(scope):
        await anyio.sleep(seconds)
        scope.cancel()

    return kill


def interrupted_at(*times):
    interrupt = Interrupt()

    async def press(scope):
        for time in times:
            await anyio.sleep_until(time)
            interrupt.request()

    return {"alongside": press, "run": {"interrupt": interrupt}}


@pytest.mark.parametrize("seed", range(3))
def test_sudden_stops_lose_no_reply_and_no_trial(tmp_path, seed):
    rng = random.Random(seed)
    proposer = FakeProposer(lambda: rng.uniform(0.1, 3))
    options = {"proposer": proposer, "concurrency": 4, "trials": 60}
    earlier = []
    for _ in range(6):
        campaign(tmp_path, loops(), pool=workers(device_s=0.5), alongside=killed_after(rng.uniform(0.1, 5)), **options)
        trials = stored_trials(tmp_path)
        assert trials[: len(earlier)] == earlier
        earlier = trials
    with read_campaign(tmp_path) as reader:
        assert reader.task("double").record().status == "interrupted"

    result = campaign(tmp_path, loops(), pool=workers(device_s=0.5), **options)
    judged = [f"double/{trial.key}" for trial in stored_trials(tmp_path) if trial.model]
    assert sorted(proposer.answered) == sorted(judged)
    assert (result.tasks[0].trials.total, result.spend.calls) == (60, len(judged))
    assert len(list((tmp_path / "double/llm_io").glob("*.reply.md"))) == len(judged)


def test_a_reply_is_on_the_disk_before_it_is_read(tmp_path, monkeypatch):
    events = []
    sync = writer.Store.sync
    monkeypatch.setattr(
        writer.Store, "sync", lambda store: (events.append(store.task("double").reply("ask/1")), sync(store))
    )
    monkeypatch.setattr("kopt.engine.stages.screen.read_candidate", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        campaign(tmp_path, loops(knobs=False), proposer=FakeProposer(1.1), trials=1)
    assert "ModelNew" in events[-1].text


def test_a_mailbox_request_outlasts_the_run_under_its_name(tmp_path):
    options = {"concurrency": 2, "time_limit": 10}
    waiting = FakeProposer(1e6, llms=("mailbox/box",))
    result = campaign(tmp_path, loops(knobs=False), proposer=waiting, **options)
    assert (result.tasks[0].trials.total, result.tasks[0].elapsed_s) == (0, pytest.approx(10))

    answering = FakeProposer(llms=("mailbox/box",))
    assert campaign(tmp_path, loops(knobs=False), proposer=answering, trials=2, **options).tasks[0].trials.total == 2
    assert answering.asked == waiting.asked


def test_seeds_are_made_once(tmp_path):
    origins = []

    async def list_seeds(study):
        origins.append([seed.origin async for seed in study.seeds()])

    seeds = [Seed("compiler", None, "It emits no Triton."), Seed("first", kernel()), Seed("second", kernel(2))]
    campaign(tmp_path, list_seeds, pool=workers(seeds=seeds, compile_s=4), time_limit=10)
    campaign(tmp_path, list_seeds, pool=workers(seeds=seeds))
    result = campaign(tmp_path, list_seeds, pool=workers(seeds=[Seed("unwanted", kernel())]))
    assert origins == [["compiler", "first"], ["compiler", "first", "second"], ["compiler", "first", "second"]]
    assert result.tasks[0].notes == ("No compiler seed: It emits no Triton.",)


def test_a_strategy_finds_its_place_again(tmp_path):
    async def first(study):
        assert study.next_index("ga") == 1
        for key, latency in (("ga/9", 2), ("ga/10/repair/77", 3), ("gap/50", 1.5), ("ga/x", 4)):
            await study.attempt(key, Given(kernel(latency)))
        assert study.next_index("ga") == 11
        study.remember("shards", {"stalled": [1, 2]})
        study.record_stage("tiling", skipped=True, reason="full")

    async def second(study):
        assert (study.next_index("ga"), study.next_index("ga/10/repair"), study.next_index("g_")) == (11, 78, 1)
        assert [trial.key for trial in study.top(2)] == ["gap/50", "ga/9"]
        assert study.best.candidate.source == kernel(1.5)
        assert (study.recall("shards"), study.recall("other")) == ({"stalled": [1, 2]}, None)
        assert (await study.attempt("ga/9", Given("unused"))).number == 1
        study.record_stage("tiling", skipped=True, reason="full")

    campaign(tmp_path, first)
    campaign(tmp_path, second)
    with read_campaign(tmp_path) as reader:
        assert len(reader.task("double").stages()) == 1


def test_a_moved_campaign_on_a_slower_day_keeps_its_scale(tmp_path):
    def one(key, latency_ms):
        return lambda study: study.attempt(key, Given(kernel(latency_ms)))

    campaign(tmp_path / "here", one("first", 0.5), pool=workers(baselines_ms={"eager": 2, "compile": 1}))
    shutil.move(tmp_path / "here", tmp_path / "there")
    slower = workers(baselines_ms={"eager": 7, "compile": 3}, judge=lambda *job: 3 * stated_latency(*job))
    moved = replace(make_task(), path="/elsewhere/double.py")
    (task,) = campaign(tmp_path / "there", one("second", 0.4), pool=slower, tasks=[moved]).tasks
    assert [trial.score for trial in stored_trials(tmp_path / "there")] == pytest.approx([4, 5])
    assert (task.winner.trial, task.winner.speedup["strongest"]) == (2, pytest.approx(2.5))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tasks": [make_task(source=TASK_SOURCE.replace("64", "65"))]}, "double.py has changed"),
        ({"tasks": [make_task(precision="fp16")]}, "--precision has changed from reference to fp16"),
        ({"tasks": [make_task(mode="eval")]}, "--mode has changed from unset to eval"),
        ({"device_name": "other"}, r"from simulated \(cpu\) to other \(cpu\)"),
    ],
)
def test_a_changed_task_or_flag_is_refused_and_nothing_is_lost(tmp_path, change, cause):
    campaign(tmp_path, loops(), trials=3)
    pool = workers(device_name=change.get("device_name", "simulated"))
    with pytest.raises(InputError, match=cause):
        campaign(tmp_path, loops(), tasks=change.get("tasks"), pool=pool, trials=6)
    with read_campaign(tmp_path) as reader:
        assert (len(reader.runs()), reader.task("double").record().status) == (1, "done")
    assert campaign(tmp_path, loops(), tasks=[make_task(timeout_s=9)], trials=6).tasks[0].trials.total == 6


def test_a_changed_neighbour_is_a_changed_task(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/__init__.py").write_text("from . import sizes\n")
    (tmp_path / "parts/sizes.py").write_text("WIDTH = 64\n")
    task = replace(make_task(source="import parts\n" + TASK_SOURCE), path=str(tmp_path / "double.py"))
    campaign(tmp_path / "out", loops(), tasks=[task], trials=1)
    (tmp_path / "unrelated.py").write_text("")
    campaign(tmp_path / "out", loops(), tasks=[task], trials=2)
    (tmp_path / "parts/sizes.py").write_text("WIDTH = 128\n")
    with pytest.raises(InputError, match=r"parts/sizes\.py, which the task imports, has changed"):
        campaign(tmp_path / "out", loops(), tasks=[task], trials=3)


class Choosy:
    """Workers on which tasks called "unfit" and "unloadable" fail until their source says "mended"."""

    def __init__(self):
        self._pool = workers()

    def __getattr__(self, name):
        return getattr(self._pool, name)

    def open(self, task, *, seeds=True):
        errors = {
            "unfit": UnfitTask("constant", "Its output is constant."),
            "unloadable": InputError("No such module."),
        }
        if task.name in errors and "mended" not in task.source:
            raise errors[task.name]
        return self._pool.open(task, seeds=seeds)


def test_a_batch_goes_on_past_broken_tasks_and_exits_with_the_highest_code(tmp_path):
    tasks = [BrokenTask("typo", "typo.py", InputError("line 3")), *map(make_task, ("unfit", "unloadable", "good"))]
    result = campaign(tmp_path, loops(), tasks=tasks, pool=Choosy(), trials=4)
    assert result.exit_code == 3
    assert [(task.status, task.exit_code, task.error, task.trials.total) for task in result.tasks] == [
        ("failed", 2, "line 3", 0),
        ("unfit", 3, "Its output is constant.", 0),
        ("failed", 2, "No such module.", 0),
        ("done", 0, "", 4),
    ]

    edited = [make_task(task.name, TASK_SOURCE + "# mended\n") for task in tasks]
    result = campaign(tmp_path, loops(), tasks=edited, pool=Choosy(), trials=5)
    assert [(task.exit_code, task.trials.total) for task in result.tasks] == [(0, 5), (0, 5), (0, 5), (2, 4)]


def test_a_resumed_batch_starts_with_the_tasks_that_had_no_turn(tmp_path):
    options = {"tasks": [make_task("a"), make_task("b")], "time_limit": 10}
    campaign(tmp_path, loops(), pool=workers(device_s=1, open_tasks=1), alongside=killed_after(8), **options)
    pool = workers(device_s=1, open_tasks=1)
    campaign(tmp_path, loops(), pool=pool, **options)
    assert pool.timings[0].task == "b"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with writer.open_store(tmp_path), pytest.raises(InputError, match=f"in use.*process {os.getpid()}"):
        campaign(tmp_path, loops(), trials=1)
    assert campaign(tmp_path, loops(), trials=1).exit_code == 0


def test_the_first_interrupt_drains_briefly_and_exports_the_best(tmp_path):
    latencies = iter([12, 600])
    proposer = FakeProposer(lambda: next(latencies))
    options = {"proposer": proposer, "concurrency": 2, "pool": workers(device_s=0.5)}
    result = campaign(tmp_path, loops(), **options, **interrupted_at(10))
    assert (result.exit_code, result.tasks[0].status, result.spend.calls) == (130, "interrupted", 1)
    assert result.elapsed_s < 20
    trials = stored_trials(tmp_path)
    assert trials[-1].origin == "ask"
    assert result.tasks[0].winner.trial == max(trials, key=lambda trial: trial.score).number


def test_the_second_interrupt_stops_at_once(tmp_path):
    result = campaign(tmp_path, loops(), proposer=FakeProposer(600), pool=workers(device_s=3), **interrupted_at(10, 11))
    assert (result.exit_code, result.tasks[0].status, result.elapsed_s) == (130, "interrupted", pytest.approx(11))
    assert "class ModelNew" in (tmp_path / "double/best_operator.py").read_text()


def test_an_interrupt_does_not_wait_for_baselines_or_a_long_audit(tmp_path):
    pool = workers(baselines_s=lambda task: 0 if task.name == "early" else 500, device_s=lambda task: next(times, 900))
    times = iter([1] * 9)
    result = campaign(tmp_path, loops(), tasks=[make_task("early"), make_task("late")], pool=pool, **interrupted_at(10))
    assert [task.status for task in result.tasks] == ["interrupted", "interrupted"]
    assert result.elapsed_s < 40


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_interrupt_and_their_handlers_are_put_back(tmp_path, number):
    async def send(scope):
        await anyio.sleep(5)
        signal.raise_signal(number)

    before = signal.getsignal(number)
    assert campaign(tmp_path, loops(), pool=workers(device_s=1), alongside=send).exit_code == 130
    assert signal.getsignal(number) == before


def test_a_full_store_stops_the_run_cleanly(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def cramped(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 45")
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", cramped)
        result = campaign(tmp_path, loops(), trials=300)
    assert (result.exit_code, result.tasks[0].status) == (4, "stopped")
    assert "disk is full" in result.message
    kept = stored_trials(tmp_path)
    assert 0 < len(kept) < 300

    assert campaign(tmp_path, loops(), trials=len(kept) + 5).exit_code == 0
    assert stored_trials(tmp_path)[: len(kept)] == kept


def test_a_full_disk_leaves_the_last_good_file(tmp_path, monkeypatch):
    campaign(tmp_path, loops(), trials=10)
    before = (tmp_path / "double/best_operator.py").read_text()

    def no_room(path, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", no_room)
    assert campaign(tmp_path, loops(), trials=50).exit_code == 4
    assert (tmp_path / "double/best_operator.py").read_text() == before
    assert not list(tmp_path.rglob("*partial"))


def test_no_reply_is_bought_that_could_not_be_stored(tmp_path, monkeypatch):
    async def fill(scope):
        await anyio.sleep(3)
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**6))

    proposer = FakeProposer(10)
    result = campaign(tmp_path, loops(knobs=False), proposer=proposer, concurrency=2, alongside=fill)
    assert (result.exit_code, len(proposer.asked), result.tasks[0].trials.total) == (4, 2, 2)


def test_a_password_in_the_base_url_is_not_stored(tmp_path):
    campaign(tmp_path, loops(), trials=1, base_url="http://me:hunter2@127.0.0.1:9/v1?key=hunter2")
    assert b"hunter2" not in (tmp_path / "campaign.db").read_bytes()
