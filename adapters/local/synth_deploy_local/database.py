"""One SQLite file for each deployment: its documents, rollout records and log."""

import math
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from synth_deploy.runtime.backend import RETENTION_SECONDS

KEPT_LOG_LINES = 200_000
# A laptop may sleep for days with work queued.
QUEUE_LIMIT = RETENTION_SECONDS

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
CREATE TABLE IF NOT EXISTS documents (name TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, time REAL NOT NULL, text TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS jobs ON entries (expires, key) WHERE key GLOB 'job/*';
CREATE INDEX IF NOT EXISTS log_times ON log (time);
"""
_UPSERT = """
INSERT INTO entries VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value"""


class Database:
    """Several processes may have it open. Each call is one short transaction."""

    def __init__(self, folder: Path) -> None:
        path = database_path(folder)
        if not path.exists():  # Opening it a second time would drop this process's SQLite locks.
            os.close(os.open(path, os.O_CREAT, 0o600))
        self._sql = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
        self._sql.executescript(_SCHEMA)

    def close(self) -> None:
        self._sql.close()

    def read(self, name: str) -> bytes | None:
        return self._one("SELECT content FROM documents WHERE name = ?", name)

    def write(self, name: str, content: bytes) -> None:
        self._sql.execute("REPLACE INTO documents VALUES (?, ?)", (name, content))

    def delete(self, name: str) -> None:
        self._sql.execute("DELETE FROM documents WHERE name = ?", (name,))

    def document_names(self) -> list[str]:
        return [name for (name,) in self._sql.execute("SELECT name FROM documents")]

    def get(self, key: str) -> bytes | None:
        return self._one("SELECT value FROM entries WHERE key = ? AND expires > ?", key, time.time())

    def put(self, key: str, value: bytes) -> None:
        self._sql.execute(_UPSERT, (key, time.time() + RETENTION_SECONDS, value))

    def create(self, key: str, value: bytes, lasts: float = RETENTION_SECONDS) -> bool:
        now = time.time()
        return (
            self._sql.execute(f"{_UPSERT} WHERE expires <= ?", (key, now + lasts, value, now)).rowcount == 1
        )

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        query = "SELECT key, value FROM entries WHERE key >= ? AND key < ? AND expires > ?"
        yield from self._sql.execute(query, (prefix, f"{prefix}\x7f", time.time()))

    def jobs_expiring_after(self, moment: float, most: int) -> list[tuple[float, str]]:
        query = """
            SELECT expires, key FROM entries INDEXED BY jobs
            WHERE key GLOB 'job/*' AND expires > ? ORDER BY expires LIMIT ?"""
        return self._sql.execute(query, (max(moment, time.time()), most)).fetchall()

    def unanswered(self, prefix: str, answer_prefix: str) -> list[bytes]:
        """Values under one prefix whose names are missing under another, oldest first."""
        query = """
            SELECT value FROM entries AS asked
            WHERE key >= :prefix AND key < :prefix || x'7f' AND expires > :now AND NOT EXISTS
                (SELECT 1 FROM entries WHERE key = :answer || substr(asked.key, length(:prefix) + 1))
            ORDER BY expires"""
        values = {"prefix": prefix, "answer": answer_prefix, "now": time.time()}
        return [value for (value,) in self._sql.execute(query, values)]

    def log(self, lines: list[tuple[float, str]]) -> None:
        with self._sql:
            self._sql.execute("BEGIN IMMEDIATE")
            self._sql.executemany("INSERT INTO log (time, text) VALUES (?, ?)", lines)

    def log_ids(self, since: float, until: float | None) -> tuple[int, float]:
        """The lines of that time have ids after the first of these, and up to the second."""
        query = """
            SELECT coalesce(min(id) - 1, (SELECT max(id) FROM log), 0), coalesce(max(id), 0)
            FROM log INDEXED BY log_times WHERE time BETWEEN ? AND ?"""
        after, last = self._sql.execute(query, (since, until or math.inf)).fetchone()
        return after, last if until else math.inf

    def log_lines(self, after_id: int, last_id: float, containing: str) -> list[tuple[int, float, str]]:
        query = """
            SELECT id, time, text FROM log
            WHERE id > ? AND id <= ? AND instr(text, ?) ORDER BY id LIMIT 5000"""
        return self._sql.execute(query, (after_id, last_id, containing)).fetchall()

    def sweep(self) -> None:
        self._sql.execute("DELETE FROM entries WHERE expires <= ?", (time.time(),))
        self._sql.execute("DELETE FROM log WHERE id <= (SELECT max(id) FROM log) - ?", (KEPT_LOG_LINES,))

    def _one(self, query: str, *values: object) -> bytes | None:
        rows: list[tuple[bytes]] = self._sql.execute(query, values).fetchall()
        return rows[0][0] if rows else None


def secrets_document(secrets_id: str) -> str:
    return f"secrets-{secrets_id}"


def database_path(folder: Path) -> Path:
    return folder / "deployment.sqlite"
