"""What happens to a campaign's folder over days, and behind its back."""

import gc
import itertools
import json
import os
import shutil
import sqlite3
import weakref
from contextlib import closing
from types import SimpleNamespace

import anyio
import pytest

from kopt.engine import log
from kopt.engine.campaign import housekeeping, memory
from kopt.engine.disk import trim
from kopt.errors import InputError
from kopt.report import write_reports
from tests.engine.fakes import FakeProposer, campaign, loops, make_task, workers


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("loss", ["deleted", "moved", "store deleted"])
def test_a_folder_that_is_gone_stops_the_run_and_its_spending_at_once(tmp_path, loss):
    out, proposer, asked_by_then = tmp_path / "out", FakeProposer(1), []

    async def take_away(scope):
        await anyio.sleep(10.9)
        asked_by_then.extend(proposer.asked)
        if loss == "deleted":
            shutil.rmtree(out)
        else:
            out.rename(tmp_path / "elsewhere") if loss == "moved" else (out / "campaign.db").unlink()

    options = {"proposer": proposer, "concurrency": 2, "pool": workers(device_s=0.3), "run": {"reports": True}}
    result = campaign(out, loops(), alongside=take_away, **options)
    assert (result.exit_code, proposer.asked) == (4, asked_by_then)
    assert "was deleted or moved" in result.message and result.elapsed_s < 12
    assert not (out / "summary.json").exists()


def overwrite_pages(path):
    with closing(sqlite3.connect(path)) as database:
        pages = database.execute("SELECT rootpage FROM sqlite_master WHERE tbl_name = 'trials'").fetchall()
    with path.open("r+b") as file:
        for (page,) in pages:
            file.seek((page - 1) * 4096)
            file.write(b"\xff" * 4096)


def execute(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return damage


DAMAGE = {
    "pages": overwrite_pages,
    "cut short": lambda path: os.truncate(path, 20_000),
    "text": lambda path: path.write_text("not a database, " * 100),
    "a record": execute("UPDATE tasks SET info = '{\"dev'"),
    "a source": execute("UPDATE first_sources SET source = x'00ff'"),
    "empty": lambda path: os.truncate(path, 0),
    "no rows": execute("DELETE FROM tasks"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_empty_store_is_named_and_the_results_beside_it_stay(tmp_path, damage):
    campaign(tmp_path, loops(), trials=10)
    (tmp_path / "summary.json").write_text('{"good": true}')
    damage(tmp_path / "campaign.db")
    results = {path: content for path, content in contents(tmp_path).items() if path.suffix in (".py", ".json")}
    for command in (lambda: campaign(tmp_path, loops(), trials=20), lambda: write_reports(tmp_path)):
        with pytest.raises(InputError, match=r"campaign\.db is (damaged|empty)"):
            command()
    assert results.items() <= contents(tmp_path).items()


def test_the_empty_store_of_a_run_that_was_killed_at_its_start_is_used(tmp_path):
    (tmp_path / "campaign.db").touch()
    assert campaign(tmp_path, loops(), trials=2).exit_code == 0


def test_copies_and_the_log_stay_within_their_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(housekeeping, "MOST_BYTES_A_FOLDER", 40_000)
    monkeypatch.setattr(log, "MOST_BYTES", 5000)
    (task,) = campaign(tmp_path, loops(knobs=False), proposer=FakeProposer(20), concurrency=2, trials=60).tasks
    for name in ("code", "llm_io"):
        assert 1 < len(list((tmp_path / "double" / name).iterdir())) <= 11
    assert list(tmp_path.glob(f"double/code/{task.winner.trial:05d}_*"))
    assert (tmp_path / "double/llm_io/ask-60.reply.md").exists()
    assert sorted(path.name for path in tmp_path.glob("kopt.log*")) == ["kopt.log", "kopt.log.1"]
    assert all(path.stat().st_size < 6000 for path in tmp_path.glob("kopt.log*"))
    assert json.loads((tmp_path / "kopt.log").read_text().splitlines()[-1])["event"] == "run_ended"


def test_a_cache_loses_its_oldest_entries_but_none_that_may_be_in_use(tmp_path):
    for name, time in (("old", 1), ("older", 0), ("new", None), ("newer", None)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernel").write_bytes(bytes(100_000))
        os.utime(tmp_path / name / "kernel", time if time is None else (time, time))
    trim(tmp_path, 350_000, min_age_s=600)
    assert sorted(os.listdir(tmp_path)) == ["new", "newer", "old"]
    trim(tmp_path, 0, min_age_s=600)
    assert sorted(os.listdir(tmp_path)) == ["new", "newer"]


def test_progress_names_each_phase_of_the_set_up_and_its_time(tmp_path):
    snapshots = {}
    run = {"on_progress": lambda progress: snapshots.setdefault(int(progress.elapsed_s), progress.tasks)}
    tasks = [make_task("first"), make_task("second")]
    campaign(tmp_path, loops(), tasks=tasks, pool=workers(baselines_s=20, open_tasks=1), trials=1, run=run)
    assert [(task.phase, task.phase_s) for task in snapshots[5]] == [
        ("timing baselines", 5),
        ("waiting for its turn", 5),
    ]
    assert [(task.phase, round(task.phase_s)) for task in snapshots[27]] == [("", 0), ("timing baselines", 7)]


def test_a_finished_task_has_its_report_while_the_batch_goes_on(tmp_path):
    seen = []

    async def strategy(study):
        if study.task.name == "slow":
            await anyio.sleep(10)
            seen.append(json.loads((tmp_path / "quick/optimization_report.json").read_text())["status"])

    campaign(tmp_path, strategy, tasks=[make_task("quick"), make_task("slow")], run={"reports": True})
    assert seen == ["done"]


def test_a_long_search_has_its_page_written_by_another_process(tmp_path, monkeypatch):
    here, seen = [], []
    monkeypatch.setattr("kopt.report.write_reports", here.append)

    async def strategy(study):
        await anyio.sleep(70)
        seen.extend([(tmp_path / "report.html").is_file(), len(here)])

    campaign(tmp_path, strategy, run={"reports": True})
    assert seen == [True, 0]


def test_a_page_that_cannot_be_written_stops_a_long_search_with_the_cause(tmp_path):
    async def strategy(study):
        (tmp_path / "report.html").mkdir()
        await anyio.sleep(500)

    result = campaign(tmp_path, strategy, run={"reports": True})
    assert result.exit_code == 4 and "Cannot write" in result.message and result.elapsed_s < 70


def test_a_long_run_collects_its_old_cycles(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=itertools.count(0, 60).__next__))
    is_held = []

    async def strategy(study):
        cycle = FakeProposer()
        cycle.itself, watched = cycle, weakref.ref(cycle)
        del cycle
        for seconds in (1, memory.INTERVAL_S):
            await anyio.sleep(seconds)
            is_held.append(watched() is not None)

    gc.disable()
    try:
        campaign(tmp_path, strategy, time_limit=100)
    finally:
        gc.enable()
    assert is_held == [True, False]
