"""The running campaign's side of the store.

Every method commits before it returns, which survives a kill. `Store.sync` makes that survive a power cut too.
"""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kopt.errors import InputError
from kopt.records import Candidate, Device, Measurement, Profile, Reply, Request, Seed, Task, TaskInfo, Trial, digest
from kopt.store import lock, schema
from kopt.store.codec import compress, decompress, dump, load, plain
from kopt.store.damage import EmptyStore, naming_damage
from kopt.store.files import NO_ROOM, PARTIAL_SUFFIX, disk_full, sync_folder, writing
from kopt.store.reader import CampaignReader, TaskReader, read_campaign
from kopt.store.records import Audit, Loads, Spend, StageRecord, TaskStatus, Winner

_BUSY_TIMEOUT_S = 60
# Folding the log into the file waits for the disk twice. This does it every few hundred trials, at 16 MB.
_LOG_PAGES = 4000
_CACHE_KB = 512  # the pages that writes keep touching. The system caches the rest


@dataclass(frozen=True)
class Begun:
    """An LLM attempt that was bred, and has not ended."""

    origin: str
    parents: tuple[int, ...]
    generation: int
    request: Request


@dataclass(frozen=True)
class TaskIdentity:
    """What a task's trials depend on. They stop being comparable if it changes."""

    task: Task
    neighbours: dict[str, str]  # digests of the files beside it that it imports
    devices: tuple[Device, ...]


class TaskStore(TaskReader):
    def __init__(self, connection: sqlite3.Connection, task_id: int, run: int, path: Path) -> None:
        super().__init__(connection, task_id, run)
        self._path = path

    # The task

    def identity(self) -> TaskIdentity | None:
        """None while the task has no baselines, and so nothing to lose by changing."""
        row = self._query("SELECT task, neighbours, devices FROM tasks WHERE id = ?1 AND info IS NOT NULL").fetchone()
        if row is None:
            return None
        return TaskIdentity(
            load(row["task"], Task), json.loads(row["neighbours"]), load(row["devices"], tuple[Device, ...])
        )

    def set_identity(self, identity: TaskIdentity) -> None:
        self._update(
            path=plain(identity.task.path),
            task=dump(identity.task),
            neighbours=dump(identity.neighbours),
            devices=dump(identity.devices),
        )

    def set_status(self, status: TaskStatus, *, ended_by: str = "", error: str = "", exit_code: int = 0) -> None:
        self._update(status=status, run=self._live_run, ended_by=ended_by, error=plain(error), exit_code=exit_code)

    def set_info(self, info: TaskInfo) -> None:
        self._update(info=dump(info))

    def set_winner(self, winner: Winner) -> None:
        self._update(winner=dump(winner))

    def set_elapsed(self, elapsed_s: float) -> None:
        self._update(elapsed_s=elapsed_s)

    def add_note(self, note: str) -> bool:
        """Whether it is new."""
        return bool(self._write("INSERT OR IGNORE INTO notes VALUES (?1, ?2)", plain(note)).rowcount)

    # Trials

    def add_trial(self, trial: Trial, *, fingerprint: str | None = None, improved: bool = False) -> None:
        outcome = trial.measurement or trial.failure
        with writing(self._path), self._connection:
            self._connection.execute("BEGIN")
            structure, edits = self._store_source(trial.candidate) if trial.candidate else (None, None)
            values = (
                trial.number,
                plain(trial.key),
                trial.status,
                plain(trial.origin),
                json.dumps(trial.parents),
                trial.generation,
                trial.model and plain(trial.model),
                trial.score,
                trial.elapsed_s,
                trial.measurement and trial.measurement.latency_ms,
                improved,
                trial.failure and trial.failure.reason.value,
                structure,
                trial.candidate and digest(trial.candidate.source),
                fingerprint,
                outcome and dump(outcome),
                edits,
            )
            self._query(f"INSERT INTO trials VALUES (?1{', ?' * len(values)})", *values)
            self._query("DELETE FROM unfinished WHERE task = ?1 AND key = ?2", plain(trial.key))

    def trial_by_key(self, key: str) -> Trial | None:
        return self._find("key = ?2", plain(key))

    def original(self, fingerprint: str) -> Trial | None:
        """The trial that judged this program, without its source."""
        return self._find("fingerprint = ?2 AND status != 'duplicate'", fingerprint, source=False)

    def has_source(self, source_digest: str) -> bool:
        return bool(self._query("SELECT 1 FROM trials WHERE task = ?1 AND digest = ?2", source_digest).fetchone())

    def last_elapsed_s(self) -> float:
        row = self._query("SELECT elapsed_s FROM trials WHERE task = ?1 ORDER BY number DESC LIMIT 1").fetchone()
        return row["elapsed_s"] if row else 0.0

    def highest_index(self, prefix: str) -> int:
        """The highest N of any key `prefix/N...`, or 0."""
        # ":" follows "9", so the bounds select the numbered keys from the index. A cast reads leading digits.
        start = f"{plain(prefix)}/"
        statement = "SELECT max(CAST(substr(key, ?2) AS INTEGER)) FROM {} WHERE task = ?1 AND key >= ?3 AND key < ?4"
        return max(
            self._query(statement.format(table), len(start) + 1, f"{start}0", f"{start}:").fetchone()[0] or 0
            for table in ("trials", "unfinished", "replies")
        )

    def drop_cache(self) -> None:
        self._first_source.cache_clear()

    def _store_source(self, candidate: Candidate) -> tuple[int, bytes]:
        row = self._query("SELECT id FROM structures WHERE task = ?1 AND digest = ?2", candidate.structure).fetchone()
        if row:
            structure = row["id"]
        else:
            # A rolled-back transaction may have used this id for another source.
            self.drop_cache()
            inserted = self._query("INSERT INTO structures (task, digest) VALUES (?1, ?2)", candidate.structure)
            structure = inserted.lastrowid
            self._connection.execute("INSERT INTO first_sources VALUES (?, ?)", (structure, compress(candidate.source)))
        _, first = self._first_source(structure)
        return structure, first.edits_for(candidate.source)

    # Requests

    def begin(self, key: str, begun: Begun) -> None:
        self._write("INSERT OR REPLACE INTO unfinished VALUES (?1, ?2, ?3)", plain(key), dump(begun))

    def unfinished(self) -> dict[str, Begun]:
        rows = self._query("SELECT key, proposal FROM unfinished WHERE task = ?1 ORDER BY rowid")
        return {key: load(proposal, Begun) for key, proposal in rows}

    def add_reply(self, key: str, reply: Reply) -> None:
        spend = Spend.of(reply.usage)
        figures = (spend.input_tokens, spend.cached_tokens, spend.output_tokens, spend.cost_usd)
        statement = "INSERT INTO replies VALUES (?1, ?, ?, ?, ?, ?, ?, ?)"
        self._write(statement, plain(key), plain(reply.model), *figures, dump(reply))

    # What strategies and audits leave behind

    def seed_origins(self) -> list[str]:
        return [origin for (origin,) in self._query("SELECT origin FROM seeds WHERE task = ?1 ORDER BY rowid")]

    def seed(self, origin: str) -> Seed:
        (data,) = self._query("SELECT seed FROM seeds WHERE task = ?1 AND origin = ?2", origin).fetchone()
        return load(decompress(data), Seed)

    def add_seed(self, seed: Seed) -> None:
        self._write("INSERT INTO seeds VALUES (?1, ?2, ?3)", seed.origin, compress(dump(seed)))

    def has_all_seeds(self) -> bool:
        return bool(self._query("SELECT has_all_seeds FROM tasks WHERE id = ?1").fetchone()[0])

    def set_has_all_seeds(self) -> None:
        self._update(has_all_seeds=True)

    def add_audit(self, audit: Audit) -> None:
        passed = isinstance(audit.outcome, Measurement)
        statement = "INSERT INTO audits VALUES (?1, ?2, ?3, ?4, ?5)"
        self._write(statement, audit.trial, passed, dump(audit.outcome), audit.elapsed_s)

    def add_profile(self, number: int, profile: Profile) -> None:
        self._write("INSERT OR REPLACE INTO profiles VALUES (?1, ?2, ?3)", number, dump(profile))

    def add_stage(self, stage: StageRecord) -> None:
        """A resumed strategy passes through its stages again, so the first record of a name stands."""
        statement = "INSERT OR IGNORE INTO stages VALUES (?1, ?2, ?3, ?4)"
        self._write(statement, plain(stage.name), stage.skipped, plain(stage.reason))

    def recall(self, name: str) -> Any:
        row = self._query("SELECT value FROM memory WHERE task = ?1 AND name = ?2", plain(name)).fetchone()
        return row and json.loads(row["value"])

    def remember(self, name: str, value: Any) -> None:
        self._write("INSERT OR REPLACE INTO memory VALUES (?1, ?2, ?3)", plain(name), dump(value))

    def _update(self, **columns: Any) -> None:
        assignments = ", ".join(f"{column} = ?{place}" for place, column in enumerate(columns, 2))
        self._write(f"UPDATE tasks SET {assignments} WHERE id = ?1", *columns.values())

    def _write(self, statement: str, *values: Any) -> sqlite3.Cursor:
        with writing(self._path):
            return self._query(statement, *values)


class Store(CampaignReader):
    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        super().__init__(connection, folder, running=True)
        self._path = folder / schema.DATABASE
        self._run = len(self.runs()) + 1

    @property
    def changes(self) -> int:
        """Grows with every write."""
        return self._connection.total_changes

    def start_run(self, settings: Any) -> None:
        now = time.time()
        statement = "INSERT INTO runs (number, started_at, updated_at, settings) VALUES (?, ?, ?, ?)"
        self._write(statement, self._run, now, now, dump(settings))

    def update_run(self, loads: Loads, exit_code: int | None = None, message: str = "") -> None:
        statement = "UPDATE runs SET updated_at = ?, loads = ?, exit_code = ?, message = ? WHERE number = ?"
        self._write(statement, time.time(), dump(loads), exit_code, plain(message), self._run)

    def find(self, name: str) -> TaskStore | None:
        row = self._connection.execute("SELECT id FROM tasks WHERE name = ?", (plain(name),)).fetchone()
        return row and TaskStore(self._connection, row["id"], self._run, self._path)

    def enrol(self, name: str, path: str) -> TaskStore:
        statement = "INSERT OR IGNORE INTO tasks (name, path, run, status) VALUES (?, ?, ?, 'waiting')"
        self._write(statement, plain(name), plain(path), self._run)
        task = self.find(name)
        assert task is not None
        return task

    def sync(self) -> None:
        """Flush every commit so far to the disk. Safe to call from any thread."""
        # SQLite holds no locks on its log, so closing another descriptor of that file drops none.
        log = self._path.with_name(f"{self._path.name}-wal")
        with writing(self._path), suppress(FileNotFoundError), log.open("rb") as file:
            os.fsync(file.fileno())

    def _write(self, statement: str, *values: Any) -> None:
        with writing(self._path):
            self._connection.execute(statement, values)


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """Take the folder for one run, making or upgrading its store."""
    path = folder / schema.DATABASE
    with ExitStack() as stack:
        _take_folder(folder, stack)
        with writing(path):
            connection = stack.enter_context(closing(sqlite3.connect(path, _BUSY_TIMEOUT_S, isolation_level=None)))
            stack.callback(_fold_log, connection)
            (journal,) = connection.execute("PRAGMA journal_mode = WAL").fetchone()
            connection.execute(f"PRAGMA synchronous = {'NORMAL' if journal == 'wal' else 'FULL'}")
            connection.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
            schema.migrate(connection, path)
            sync_folder(folder)
            for pattern in ("*", "*/*"):
                for leftover in folder.glob(pattern + PARTIAL_SUFFIX):
                    leftover.unlink(missing_ok=True)
        connection.row_factory = sqlite3.Row
        with naming_damage(folder):
            yield Store(connection, folder)


def _take_folder(folder: Path, stack: ExitStack) -> None:
    try:
        if (folder / schema.DATABASE).exists():
            _require_resumable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock.hold_folder(folder))
    except OSError as error:
        if error.errno in NO_ROOM:
            raise disk_full(folder) from error
        raise InputError(f"Cannot use {folder} as a campaign's folder: {error.strerror}.") from error


def _require_resumable(folder: Path) -> None:
    """Refuse a newer, a foreign or a damaged store before anything is written."""
    try:
        with read_campaign(folder) as campaign:
            campaign.require_whole()
    except EmptyStore as empty:
        # A run that was killed at its start leaves one too, but no results.
        if (folder / "summary.json").exists() or any(folder.glob("*/best_operator.py")):
            advice = "A run would overwrite the results beside it. Put a copy of it back, or choose another --out."
            raise InputError(f"{empty} {advice}") from None


def _fold_log(connection: sqlite3.Connection) -> None:
    """Leave one plain file, which can be copied alone and read anywhere. A reader or a full disk may prevent it."""
    with suppress(sqlite3.Error):
        connection.execute("PRAGMA busy_timeout = 200")
        connection.execute("PRAGMA journal_mode = DELETE")
