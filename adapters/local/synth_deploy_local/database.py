"""One SQLite file for each deployment: its stores, its runner's queue and its log."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from synth_deploy.runtime.backend import RunnerQueue
from synth_deploy.runtime.deployment import Revision
from synth_deploy.runtime.rollouts.records import End, Job
from synth_deploy.runtime.sqlite import Database, SqliteStore
from synth_deploy.runtime.store import RETENTION_SECONDS, Purpose, Submitted

MAX_LOG_LINES = 200_000
# A laptop may sleep for days with work queued.
QUEUE_LIMIT = RETENTION_SECONDS

_SCHEMA = """
CREATE TABLE IF NOT EXISTS documents (name TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, time REAL NOT NULL, text TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS jobs ON entries (expires, key) WHERE key GLOB 'job/*';
CREATE INDEX IF NOT EXISTS log_times ON log (time);
"""


def database_path(folder: Path) -> Path:
    return folder / "deployment.sqlite"


def open_database(folder: Path) -> Database:
    return Database(database_path(folder), _SCHEMA)


def open_store(folder: Path, purpose: Purpose) -> SqliteStore:
    """The store for a purpose, of the deployment whose state is in this folder."""
    database = open_database(folder)
    if purpose is Purpose.ROLLOUTS:
        return RolloutStore(database)
    return DocumentStore(database) if purpose is Purpose.DOCUMENTS else SqliteStore(database)


def read_secrets(folder: Path, revision: Revision) -> dict[str, str]:
    """A revision's secrets. Empty if it has none, or they are gone."""
    content = open_store(folder, Purpose.DOCUMENTS).get(secrets_document(revision.secrets_id))
    return dict(json.loads(content or "{}"))


def secrets_document(secrets_id: str) -> str:
    """The name of the document that holds a revision's secrets."""
    return f"secrets-{secrets_id}"


class RolloutStore(SqliteStore):
    """Rollout records, which expire. A job's expiry also gives its place in the order of submits."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, RETENTION_SECONDS)

    def submitted(self, after: float, most: int) -> list[Submitted]:
        query = """
            SELECT expires, key FROM entries INDEXED BY jobs
            WHERE key GLOB 'job/*' AND expires > ? ORDER BY expires LIMIT ?"""
        return [
            Submitted(expires, key.removeprefix(Job.PREFIX), expires - RETENTION_SECONDS)
            for expires, key in self.database.read(query, max(after, time.time()), most)
        ]

    def open_jobs(self) -> list[Job]:
        """The jobs that have no end, oldest first."""
        query = """
            SELECT value FROM entries AS job WHERE key GLOB 'job/*' AND expires > ? AND NOT EXISTS
                (SELECT 1 FROM entries WHERE key = ? || substr(job.key, length('job/') + 1))
            ORDER BY expires"""
        return [Job.decode(value) for (value,) in self.database.read(query, time.time(), End.PREFIX)]

    def delete_expired(self) -> None:
        self.database.write("DELETE FROM entries WHERE expires <= ?", (time.time(),))


class DocumentStore(SqliteStore):
    """The deployment's documents, which have a table of their own."""

    def get(self, key: str) -> bytes | None:
        rows = self.database.read("SELECT content FROM documents WHERE name = ?", key)
        return rows[0][0] if rows else None

    def put_many(self, values: Mapping[str, bytes]) -> None:
        self.database.write("REPLACE INTO documents VALUES (?, ?)", *values.items())

    def create(self, key: str, value: bytes) -> bool:
        return bool(self.database.write("INSERT OR IGNORE INTO documents VALUES (?, ?)", (key, value)))

    def delete(self, key: str) -> None:
        self.database.write("DELETE FROM documents WHERE name = ?", (key,))

    def scan(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        query = "SELECT name, content FROM documents WHERE name >= ? AND name < ?"
        for prefix in prefixes:
            yield from self.database.read(query, prefix, f"{prefix}\x7f")


class LocalRunnerQueue(RunnerQueue):
    """Each message is a document until its session has stopped, so that the next server finds it too."""

    platform = "local"
    has_libraries = True
    _PREFIX = "wake-"

    def __init__(self, folder: Path) -> None:
        self._documents = open_store(folder, Purpose.DOCUMENTS)

    def send(self, message: str) -> None:
        self._documents.put(self._PREFIX + message, b"")

    def messages(self) -> set[str]:
        return {key.removeprefix(self._PREFIX) for key, _ in self._documents.scan((self._PREFIX,))}

    def remove(self, message: str) -> None:
        self._documents.delete(self._PREFIX + message)


class LogTable:
    """What the server and its tasks have printed, as numbered lines."""

    def __init__(self, folder: Path) -> None:
        self._database = open_database(folder)

    def append(self, lines: list[tuple[float, str]]) -> None:
        self._database.write("INSERT INTO log (time, text) VALUES (?, ?)", *lines)

    def read(
        self, since: float, until: float | None, containing: str, follow: bool
    ) -> Iterator[tuple[float, str]]:
        """The time and text of each matching line. With `follow`, go on until the deployment is removed."""
        id_range = """
            SELECT coalesce(min(id) - 1, (SELECT max(id) FROM log), 0), coalesce(max(id), 0)
            FROM log INDEXED BY log_times WHERE time BETWEEN ? AND ?"""
        batch = """
            SELECT id, time, text FROM log
            WHERE id > ? AND id <= ? AND instr(text, ?) ORDER BY id LIMIT 5000"""
        after, last = (self._database.read(id_range, since, until or math.inf) or [(0, 0)])[0]
        while True:
            if rows := self._database.read(batch, after, last if until else math.inf, containing):
                yield from ((moment, text) for _, moment, text in rows)
                after = rows[-1][0]
            elif follow and self._database.path.exists():
                time.sleep(0.1)
            else:
                return

    def delete_oldest(self) -> None:
        self._database.write("DELETE FROM log WHERE id <= (SELECT max(id) FROM log) - ?", (MAX_LOG_LINES,))
