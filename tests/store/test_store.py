import math
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from kopt.errors import InputError
from kopt.records import Candidate, Failure, Measurement, Reason, Reply, Trial, Usage
from kopt.store import Generation, Spend, TrialCounts, read_campaign, schema
from kopt.store.codec import FirstSource
from kopt.store.writer import open_store

TRIALS = [
    Trial(1, "a", "rejected", "seed", (), 1, "m", None, None, Failure(Reason.NO_CODE, "prose \ud800"), 0, 1.0),
    Trial(2, "b", "accepted", "seed", (), 2, "m", Candidate("x = 1\n", "s"), Measurement(4.0), None, 1, 2.0),
    Trial(3, "c", "accepted", "knobs", (2,), 2, None, Candidate("x = 2\n", "s"), Measurement(2.0), None, 2, 3.0),
    Trial(4, "d", "duplicate", "knobs", (3, 2), 3, None, Candidate("x=2", "s"), Measurement(2.0), None, 2, 4.0),
    Trial(5, "e';--", "accepted", "edit", (4,), 3, "m", Candidate("y\0é", "t"), Measurement(3, math.inf), None, 1, 5.0),
]


def fill(store):
    store.start_run({})
    task = store.enrol("task", "task.py")
    task.set_status("searching")
    for trial in TRIALS:
        task.add_trial(trial, improved=trial.number in (2, 3))
    return task


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_trials_come_back_as_they_went_in_and_add_up(tmp_path):
    with open_store(tmp_path) as store:
        fill(store)
    with read_campaign(tmp_path) as reader:
        task = reader.task("task")
        assert list(task.trials(sources=True)) == TRIALS
        assert [trial.number for trial in task.lineage(5)] == [5, 4, 3, 2]
        assert [trial.number for trial in task.improvements()] == [2, 3]
        assert [trial.number for trial in task.top(9)] == [3, 5, 2]
        assert [trial.number for trial in task.top(9, distinct=True)] == [3, 5]
        assert task.generations() == [Generation(1, None, 1, 1), Generation(2, 2, 3, 2), Generation(3, 2, 5, 2)]
        assert task.failures() == {Reason.NO_CODE: 1}
        assert task.record().trials == TrialCounts(3, 1, 1)
        assert [(each.name, each.trials.total, each.improvements) for each in task.payoffs("model")] == [("m", 3, 1)]


def test_cost_is_unknown_only_where_tokens_had_no_price(tmp_path):
    with open_store(tmp_path) as store:
        task = fill(store)
        task.add_reply("1", Reply("\ud800", "priced", usage=Usage(10, 4, 5, 0.5)))
        task.add_reply("2", Reply("", "priced", "error"))
        assert task.record().spend == Spend(2, 10, 4, 5, 0.5)
        task.add_reply("3", Reply("", "unpriced", usage=Usage(1, 0, 1)))
        assert (task.record().spend.cost_usd, task.spend_by_model()["priced"].cost_usd) == (None, 0.5)
        assert task.reply("1").text == "\ud800"


def test_a_trial_cannot_end_twice(tmp_path):
    with open_store(tmp_path) as store, pytest.raises(sqlite3.IntegrityError):
        fill(store).add_trial(TRIALS[1])


@pytest.mark.parametrize("seed", range(20))
def test_edits_rebuild_any_source(seed):
    rng = random.Random(seed)
    first, other = ("".join(rng.choices(["a", "b", "\n", "\n", "\r\n", "é"], k=rng.randrange(60))) for _ in range(2))
    stored = FirstSource(first)
    for source in (first, other, first + other, other + first, ""):
        assert stored.apply(stored.edits_for(source)) == source


def test_a_knob_variant_of_a_large_source_takes_a_few_bytes():
    lines = [f"KERNEL_{n}_KNOBS = {{'BLOCK': 64}}\n\n@triton.jit" for n in range(10_000)]
    first = "\n".join(lines)
    assert len(FirstSource(first).edits_for(first.replace("_77_KNOBS = {'BLOCK': 64", "_77_KNOBS = {'BLOCK': 8"))) < 100


def test_a_reader_sees_one_moment_of_a_running_campaign(tmp_path):
    with open_store(tmp_path) as store:
        task = fill(store)
        with read_campaign(tmp_path) as reader:
            task.add_trial(Trial(6, "f", "duplicate", "knobs"))
            record = reader.task("task").record()
            assert (reader.running, record.status, record.trials.total) == (True, "searching", 5)
    with read_campaign(tmp_path) as reader:
        record = reader.task("task").record()
        assert (reader.running, record.status, record.trials.total) == (False, "interrupted", 6)


def test_a_folder_copied_in_mid_run_is_readable_even_if_it_cannot_be_written(tmp_path):
    copy = tmp_path / "a copy?#%"
    with open_store(tmp_path / "live") as store:
        fill(store)
        shutil.copytree(tmp_path / "live", copy, ignore=shutil.ignore_patterns("*-shm"))
    copy.chmod(0o555)
    try:
        with read_campaign(copy) as reader:
            assert list(reader.task("task").trials(sources=True)) == TRIALS
    finally:
        copy.chmod(0o755)


def test_a_finished_store_is_one_file_that_reading_leaves_alone(tmp_path):
    with open_store(tmp_path) as store:
        fill(store)
    before = contents(tmp_path)
    with read_campaign(tmp_path) as reader:
        assert reader.names() == ["task"]
    assert contents(tmp_path) == before
    assert set(before) == {"campaign.db", ".lock"}


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize("opener", [open_store, read_campaign])
def test_a_newer_store_is_refused_untouched(tmp_path, opener, journal):
    with open_store(tmp_path) as store:
        fill(store)
    with closing(sqlite3.connect(tmp_path / "campaign.db")) as connection:
        connection.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA user_version = 99")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="version 99, from a newer kopt"), opener(tmp_path):
        pass
    assert contents(tmp_path) == before


def test_an_older_store_is_upgraded_by_a_run_and_not_by_a_reader(tmp_path, monkeypatch):
    with open_store(tmp_path) as store:
        fill(store)
    before = contents(tmp_path)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "UPDATE tasks SET name = name || '+'"])
    with read_campaign(tmp_path) as reader:
        assert reader.names() == ["task+"]
    assert contents(tmp_path) == before
    for _ in range(2):
        with open_store(tmp_path) as store:
            assert store.names() == ["task+"]


@pytest.mark.parametrize("opener", [open_store, read_campaign])
def test_other_files_are_refused(tmp_path, opener):
    with closing(sqlite3.connect(tmp_path / "campaign.db")) as connection:
        connection.execute("CREATE TABLE customers (name)")
    with pytest.raises(InputError, match="another program"), opener(tmp_path):
        pass
    (tmp_path / "campaign.db").write_text("not a database " * 100)
    with pytest.raises(InputError, match="damaged"), opener(tmp_path):
        pass
    with pytest.raises(InputError, match="campaign's folder"), opener(tmp_path / "campaign.db"):
        pass
