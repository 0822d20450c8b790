"""A store in a SQLite file on this machine, which several processes may have open."""

import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.retries import Tries
from synth_deploy.runtime.store import Store

_BUSY_SECONDS = 30
_SCAN_ROWS = 64
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
"""
_UPSERT = """
INSERT INTO entries VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value"""


class Database:
    """A SQLite file that only its owner can read. The first write makes it. Threads may share this object."""

    def __init__(self, path: Path, schema: str = "") -> None:
        self.path = path
        self._schema = _SETUP + schema
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    def read(self, query: str, *values: object) -> list[Any]:
        """The rows of a query. There are none while the file does not exist."""
        with self._lock:
            try:
                return self._connect().execute(query, values).fetchall()
            except FileNotFoundError:
                return []
            except sqlite3.OperationalError:
                if self.path.exists():  # Otherwise `down` has just removed it.
                    raise
                return []

    def write(self, statement: str, *rows: tuple[object, ...]) -> int:
        """Run a statement for each row of values, in one transaction. Returns how many rows changed."""
        with self._lock:
            self.create_file()
            with self._connect() as connection:
                return connection.executemany(statement, rows).rowcount

    def create_file(self) -> None:
        """Make the file unless it exists. Its folder must exist."""
        if self.path.exists():
            return
        try:
            # Exclusively, because closing a file that is in use would drop this process's SQLite locks on it.
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        except FileNotFoundError:
            raise PlatformError(f"{self.path.parent} has been removed.") from None

    def _connect(self) -> sqlite3.Connection:
        """The connection to the file that is at the path now: `down` and a deploy may have replaced it."""
        inode = self.path.stat().st_ino
        if self._connection is None or inode != self._inode:
            uri = f"{self.path.absolute().as_uri()}?mode=rw"
            connection = sqlite3.connect(
                uri, _BUSY_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False, uri=True
            )
            weakref.finalize(self, connection.close).atexit = False
            self._set_up(connection)
            self._connection, self._inode = connection, inode
        return self._connection

    def _set_up(self, connection: sqlite3.Connection) -> None:
        """Turn WAL on and create the tables, on a new connection."""
        # SQLite does not wait for another process that is also turning WAL on.
        Tries(_BUSY_SECONDS, first_pause=0.01).call(
            lambda: connection.executescript(self._schema),
            retry_if=lambda error: getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY,
        )


class SqliteStore(Store):
    """Serves any purpose. Entries last for `retention` seconds after they are written."""

    poll_seconds = 0.05
    is_instant = True

    def __init__(self, file: Path | Database, retention: float = math.inf) -> None:
        self.database = file if isinstance(file, Database) else Database(file)
        self._retention = retention

    def get(self, key: str) -> bytes | None:
        rows = self.database.read("SELECT value FROM entries WHERE key = ? AND expires > ?", key, time.time())
        return rows[0][0] if rows else None

    def put(self, key: str, value: bytes) -> None:
        self.put_many({key: value})

    def put_many(self, values: Mapping[str, bytes]) -> None:
        expires = time.time() + self._retention
        self.database.write(_UPSERT, *((key, expires, value) for key, value in values.items()))

    def create(self, key: str, value: bytes) -> bool:
        now = time.time()
        return bool(
            self.database.write(f"{_UPSERT} WHERE expires <= ?", (key, now + self._retention, value, now))
        )

    def delete(self, key: str) -> None:
        self.database.write("DELETE FROM entries WHERE key = ?", (key,))

    def scan(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        query = (
            "SELECT key, value FROM entries WHERE key >= ? AND key < ? AND expires > ? ORDER BY key LIMIT ?"
        )
        for prefix in prefixes:
            start = prefix
            while rows := self.database.read(query, start, f"{prefix}\x7f", time.time(), _SCAN_ROWS):
                yield from rows
                start = f"{rows[-1][0]}\x01"  # The first key that can follow the last one read
