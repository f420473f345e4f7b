"""Reading a campaign: while it runs, after a kill, or from a folder that cannot be written."""

from __future__ import annotations

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from kopt.errors import InputError
from kopt.records import Candidate, Failure, Measurement, Profile, Reason, Reply, Task, TaskInfo, Trial
from kopt.store import lock, schema
from kopt.store.codec import FirstSource, decompress, load, plain
from kopt.store.damage import EmptyStore, damaged, naming_damage
from kopt.store.records import (
    Audit,
    Generation,
    Loads,
    Payoff,
    Run,
    Spend,
    StageRecord,
    TaskRecord,
    TrialCounts,
    Winner,
)

_UNDER_WAY = ("waiting", "searching", "auditing")
_COUNTS = "total(status = 'accepted'), total(status = 'rejected'), total(status = 'duplicate')"
_CACHED_STRUCTURES = 16
_FAILED_AUDIT = "SELECT trial FROM audits WHERE task = ?1 AND NOT passed"
# One failed audit may be the fault of a knob value. Two discredit every variant of that source.
_DISCREDITED = f"""
    SELECT structure FROM trials INDEXED BY trials_by_number
    WHERE task = ?1 AND number IN ({_FAILED_AUDIT}) GROUP BY structure HAVING count(*) > 1
"""


class TaskReader:
    def __init__(self, connection: sqlite3.Connection, task_id: int, live_run: int | None) -> None:
        self._connection = connection
        self._id = task_id
        self._live_run = live_run
        self._first_source = lru_cache(_CACHED_STRUCTURES)(self._load_first_source)

    def record(self) -> TaskRecord:
        row = self._query("SELECT * FROM tasks WHERE id = ?1").fetchone()
        was_killed = row["status"] in _UNDER_WAY and row["run"] != self._live_run
        return TaskRecord(
            name=row["name"],
            path=row["path"],
            status="interrupted" if was_killed else row["status"],
            task=row["task"] and load(row["task"], Task),
            info=row["info"] and load(row["info"], TaskInfo),
            winner=row["winner"] and load(row["winner"], Winner),
            trials=self._counts(),
            spend=sum(self.spend_by_model().values(), Spend()),
            best_latency_ms=next((latency for _, latency, _ in self._ranking()), None),
            elapsed_s=row["elapsed_s"],
            ended_by=row["ended_by"],
            error=row["error"],
            exit_code=row["exit_code"],
            notes=tuple(note for (note,) in self._query("SELECT note FROM notes WHERE task = ?1 ORDER BY rowid")),
        )

    def trial(self, number: int, *, source: bool = True) -> Trial:
        trial = self._find("number = ?2", number, source=source)
        if trial is None:
            raise KeyError(number)
        return trial

    def trials(self, *, sources: bool = False) -> Iterator[Trial]:
        """In the order in which they ended, one at a time. Without `sources` they have no `candidate`."""
        for row in self._query("SELECT * FROM trials WHERE task = ?1 ORDER BY number"):
            yield self._to_trial(row, sources)

    def improvements(self) -> Iterator[Trial]:
        """The trials that were the fastest when they ended, without sources: best latency by wall time."""
        for row in self._query("SELECT * FROM trials WHERE task = ?1 AND improved ORDER BY number"):
            yield self._to_trial(row, False)

    def lineage(self, number: int) -> Iterator[Trial]:
        """The trial, its first parent, and so on back to a seed, without sources."""
        trial = self.trial(number, source=False)
        yield trial
        while trial.parents:
            trial = self.trial(trial.parents[0], source=False)
            yield trial

    def top(self, count: int, *, distinct: bool = False) -> list[Trial]:
        """The fastest accepted trials that no audit has discredited; with `distinct`, one a structure."""
        if distinct:
            count = min(count, self._query("SELECT count(*) FROM structures WHERE task = ?1").fetchone()[0])
        chosen: dict[int, int] = {}
        for number, _, structure in self._ranking():
            if len(chosen) >= count:
                break
            chosen.setdefault(structure if distinct else number, number)
        return [self.trial(number) for number in chosen.values()]

    def discredited(self) -> set[str]:
        """The structures that audits have ruled out."""
        return {digest for (digest,) in self._query(f"SELECT digest FROM structures WHERE id IN ({_DISCREDITED})")}

    def generations(self) -> list[Generation]:
        rows = self._query(
            """SELECT generation, min(latency_ms) FILTER (WHERE status = 'accepted'), max(elapsed_s), count(*)
               FROM trials WHERE task = ?1 GROUP BY generation ORDER BY generation"""
        )
        generations = []
        best: float | None = None
        elapsed_s = 0.0
        for generation, latency, ended_s, trials in rows:
            if latency is not None and (best is None or latency < best):
                best = latency
            elapsed_s = max(elapsed_s, ended_s)
            generations.append(Generation(generation, best, elapsed_s, trials))
        return generations

    def payoffs(self, by: Literal["origin", "model"]) -> list[Payoff]:
        column = {"origin": "origin", "model": "model"}[by]
        rows = self._query(
            f"""SELECT {column}, sum(improved), max(score * (status = 'accepted')), {_COUNTS} FROM trials
                WHERE task = ?1 AND {column} IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 3 DESC"""
        )
        return [Payoff(name, TrialCounts(*map(int, counts)), gains, score) for name, gains, score, *counts in rows]

    def failures(self) -> dict[Reason, int]:
        """Rejected trials by cause, the commonest first."""
        rows = self._query(
            "SELECT reason, count(*) FROM trials WHERE task = ?1 AND status = 'rejected' GROUP BY 1 ORDER BY 2 DESC"
        )
        return {Reason(reason): count for reason, count in rows}

    def spend_by_model(self) -> dict[str, Spend]:
        rows = self._query(
            """SELECT model, count(*), sum(input_tokens), sum(cached_tokens), sum(output_tokens),
                      CASE WHEN count(cost_usd) = count(*) THEN total(cost_usd) END
               FROM replies WHERE task = ?1 GROUP BY model"""
        )
        return {model: Spend(*figures) for model, *figures in rows}

    def reply(self, key: str) -> Reply | None:
        row = self._query("SELECT reply FROM replies WHERE task = ?1 AND key = ?2", plain(key)).fetchone()
        return row and load(row["reply"], Reply)

    def stages(self) -> list[StageRecord]:
        rows = self._query("SELECT name, skipped, reason FROM stages WHERE task = ?1 ORDER BY rowid")
        return [StageRecord(name, bool(skipped), reason) for name, skipped, reason in rows]

    def audits(self) -> list[Audit]:
        rows = self._query("SELECT trial, passed, outcome, elapsed_s FROM audits WHERE task = ?1 ORDER BY rowid")
        return [
            Audit(trial, load(outcome, Measurement) if passed else load(outcome, Failure), elapsed_s)
            for trial, passed, outcome, elapsed_s in rows
        ]

    def profiled(self) -> list[int]:
        """The numbers of the trials that have a profile, the latest last."""
        return [trial for (trial,) in self._query("SELECT trial FROM profiles WHERE task = ?1 ORDER BY rowid")]

    def profile(self, number: int) -> Profile | None:
        row = self._query("SELECT profile FROM profiles WHERE task = ?1 AND trial = ?2", number).fetchone()
        return row and load(row["profile"], Profile)

    def _query(self, statement: str, *values: Any) -> sqlite3.Cursor:
        """In every statement, `?1` is the task."""
        return self._connection.execute(statement, (self._id, *values))

    def _counts(self) -> TrialCounts:
        # Each is read from an index alone, which keeps resuming a long campaign quick.
        total, accepted, judged = self._query(
            """SELECT (SELECT coalesce(max(number), 0) FROM trials WHERE task = ?1),
                      (SELECT count(*) FROM trials INDEXED BY trials_by_latency
                       WHERE task = ?1 AND status = 'accepted'),
                      (SELECT count(*) FROM trials INDEXED BY trials_by_fingerprint
                       WHERE task = ?1 AND status != 'duplicate')"""
        ).fetchone()
        return TrialCounts(accepted, judged - accepted, total - judged)

    def _ranking(self) -> sqlite3.Cursor:
        return self._query(
            f"""SELECT number, latency_ms, structure FROM trials
                WHERE task = ?1 AND status = 'accepted'
                AND number NOT IN ({_FAILED_AUDIT}) AND structure NOT IN ({_DISCREDITED})
                ORDER BY latency_ms, number"""
        )

    def _find(self, condition: str, value: Any, *, source: bool = True) -> Trial | None:
        row = self._query(f"SELECT * FROM trials WHERE task = ?1 AND {condition} LIMIT 1", value).fetchone()
        return row and self._to_trial(row, source)

    def _to_trial(self, row: sqlite3.Row, with_source: bool) -> Trial:
        candidate = None
        if with_source and row["structure"] is not None:
            structure, first = self._first_source(row["structure"])
            candidate = Candidate(first.apply(row["edits"]), structure)
        return Trial(
            number=row["number"],
            key=row["key"],
            status=row["status"],
            origin=row["origin"],
            parents=tuple(json.loads(row["parents"])),
            generation=row["generation"],
            model=row["model"],
            candidate=candidate,
            measurement=None if row["latency_ms"] is None else load(row["outcome"], Measurement),
            failure=None if row["reason"] is None else load(row["outcome"], Failure),
            score=row["score"],
            elapsed_s=row["elapsed_s"],
        )

    def _load_first_source(self, structure_id: int) -> tuple[str, FirstSource]:
        digest, source = self._query(
            "SELECT digest, source FROM structures JOIN first_sources ON structure = id WHERE task = ?1 AND id = ?2",
            structure_id,
        ).fetchone()
        return digest, FirstSource(decompress(source))


class CampaignReader:
    def __init__(self, connection: sqlite3.Connection, folder: Path, running: bool) -> None:
        self._connection = connection
        self.folder = folder
        self.running = running

    def runs(self) -> list[Run]:
        return [
            Run(
                number=row["number"],
                started_at=row["started_at"],
                updated_at=row["updated_at"],
                settings=json.loads(row["settings"]),
                loads=load(row["loads"], Loads) if row["loads"] else Loads(),
                exit_code=row["exit_code"],
                message=row["message"],
            )
            for row in self._connection.execute("SELECT * FROM runs ORDER BY number")
        ]

    def require_whole(self) -> None:
        """Read every page, which takes about as long as copying the file."""
        (finding,) = self._connection.execute("PRAGMA quick_check(1)").fetchone()
        if finding != "ok":
            raise damaged(self.folder, finding.splitlines()[-1])

    def names(self) -> list[str]:
        """The tasks, in the order in which they joined."""
        return [name for (name,) in self._connection.execute("SELECT name FROM tasks ORDER BY id")]

    def task(self, name: str) -> TaskReader:
        row = self._connection.execute("SELECT id FROM tasks WHERE name = ?", (plain(name),)).fetchone()
        if row is None:
            raise KeyError(name)
        (latest,) = self._connection.execute("SELECT max(number) FROM runs").fetchone()
        return TaskReader(self._connection, row["id"], latest if self.running else None)

    def tasks(self) -> Iterator[TaskReader]:
        return (self.task(name) for name in self.names())


@contextmanager
def read_campaign(folder: Path | str) -> Iterator[CampaignReader]:
    """One consistent view of the campaign, which it never changes. Raises `InputError` where there is none."""
    folder = Path(folder)
    path = folder / schema.DATABASE
    try:
        if not path.is_file():
            raise InputError(f"{folder} is not a campaign's folder: it holds no {schema.DATABASE}.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    with naming_damage(folder), ExitStack() as stack:
        is_running = lock.is_held(folder)
        campaign = CampaignReader(_snapshot(path, stack, is_running), folder, is_running)
        if not (is_running or campaign.names()):
            raise EmptyStore(f"{path} is empty: it holds no task.")
        yield campaign


def _would_start_a_log(path: Path) -> bool:
    """Whether the file is marked for a write-ahead log and has none, so that even a reader would make one."""
    with path.open("rb") as file:
        return file.read(19)[18:] == b"\x02" and not path.with_name(f"{path.name}-wal").exists()


def _snapshot(path: Path, stack: ExitStack, is_running: bool) -> sqlite3.Connection:
    with suppress(sqlite3.OperationalError, OSError):
        # Closing any descriptor of the file would drop the locks of a run in this process.
        if is_running or not _would_start_a_log(path):
            connection = stack.enter_context(closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)))
            connection.execute("BEGIN")
            if schema.version_of(connection, path) == len(schema.MIGRATIONS):
                connection.row_factory = sqlite3.Row
                return connection
    # An older format, and the journal that a kill left, can only be read by writing. Do that to a copy.
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kopt-")))
    try:
        for suffix in ("", "-wal", "-journal"):
            part = path.with_name(path.name + suffix)
            if part.exists():
                shutil.copyfile(part, scratch / part.name)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    connection = stack.enter_context(closing(sqlite3.connect(scratch / path.name, isolation_level=None)))
    schema.migrate(connection, path)
    connection.row_factory = sqlite3.Row
    return connection
