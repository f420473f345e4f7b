"""The store's tables, its format version, and the way up from older versions."""

import sqlite3
from pathlib import Path

from kopt.errors import InputError

DATABASE = "campaign.db"
APPLICATION_ID = int.from_bytes(b"kopt")

_VERSION_1 = """
CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    started_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    settings TEXT NOT NULL,
    loads TEXT,
    exit_code INTEGER,
    message TEXT NOT NULL DEFAULT ''
);
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    path TEXT NOT NULL,
    run INTEGER NOT NULL,
    status TEXT NOT NULL,
    task TEXT,
    neighbours TEXT,
    devices TEXT,
    info TEXT,
    winner TEXT,
    has_all_seeds INTEGER NOT NULL DEFAULT 0,
    elapsed_s REAL NOT NULL DEFAULT 0,
    ended_by TEXT NOT NULL DEFAULT '',
    error TEXT NOT NULL DEFAULT '',
    exit_code INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE structures (
    id INTEGER PRIMARY KEY,
    task INTEGER NOT NULL,
    digest TEXT NOT NULL,
    UNIQUE (task, digest)
);
CREATE TABLE first_sources (structure INTEGER PRIMARY KEY, source BLOB NOT NULL);
CREATE TABLE trials (
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    key TEXT NOT NULL,
    status TEXT NOT NULL,
    origin TEXT NOT NULL,
    parents TEXT NOT NULL,
    generation INTEGER NOT NULL,
    model TEXT,
    score REAL NOT NULL,
    elapsed_s REAL NOT NULL,
    latency_ms REAL,
    improved INTEGER NOT NULL,
    reason TEXT,
    structure INTEGER,
    digest TEXT,
    fingerprint TEXT,
    outcome TEXT,
    edits BLOB
);
CREATE UNIQUE INDEX trials_by_number ON trials (task, number);
CREATE UNIQUE INDEX trials_by_key ON trials (task, key);
CREATE INDEX trials_by_digest ON trials (task, digest);
CREATE INDEX trials_by_fingerprint ON trials (task, fingerprint) WHERE status != 'duplicate';
CREATE INDEX trials_by_latency ON trials (task, latency_ms, number, structure) WHERE status = 'accepted';
CREATE TABLE unfinished (task INTEGER NOT NULL, key TEXT NOT NULL, proposal TEXT NOT NULL, UNIQUE (task, key));
CREATE TABLE replies (
    task INTEGER NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost_usd REAL,
    reply TEXT NOT NULL,
    UNIQUE (task, key)
);
CREATE TABLE seeds (task INTEGER NOT NULL, origin TEXT NOT NULL, seed BLOB NOT NULL, UNIQUE (task, origin));
CREATE TABLE audits (
    task INTEGER NOT NULL,
    trial INTEGER NOT NULL,
    passed INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    elapsed_s REAL NOT NULL
);
CREATE TABLE profiles (task INTEGER NOT NULL, trial INTEGER NOT NULL, profile TEXT NOT NULL, UNIQUE (task, trial));
CREATE TABLE stages (
    task INTEGER NOT NULL,
    name TEXT NOT NULL,
    skipped INTEGER NOT NULL,
    reason TEXT NOT NULL,
    UNIQUE (task, name)
);
CREATE TABLE notes (task INTEGER NOT NULL, note TEXT NOT NULL, UNIQUE (task, note));
CREATE TABLE memory (task INTEGER NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, UNIQUE (task, name));
"""

# Entry N takes a store from version N to N + 1. Append to this list, and never edit what is in it.
MIGRATIONS = [_VERSION_1]


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """The format version, 0 for an empty file. Refuses what this kopt must not touch."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (tables,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
    if application != APPLICATION_ID and (tables or version):
        raise InputError(f"{path} is a database of another program, not a kopt campaign.")
    if version > len(MIGRATIONS):
        raise InputError(
            f"{path} has format version {version}, from a newer kopt; this one reads up to version "
            f"{len(MIGRATIONS)}. Upgrade kopt, or choose another --out."
        )
    return version


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the store to the current version. Each step is one transaction, so a kill leaves a whole version."""
    for version in range(version_of(connection, path), len(MIGRATIONS)):
        stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version + 1};"
        connection.executescript(f"BEGIN; {MIGRATIONS[version]}; {stamp} COMMIT;")
