"""Launchers start a session's runner, and say whether it is alive: here, or on a deployment's platform."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Protocol

from synth_deploy.runtime.backend import RunnerQueue
from synth_deploy.sessions.logs import retry
from synth_deploy.sessions.record import ON_PLATFORM, SessionRecord
from synth_deploy.sessions.store import SessionStore


class Launcher(Protocol):
    name: str
    """Stored in a session's record, so that later commands know which launcher to ask."""

    def start(self, session: SessionRecord) -> None:
        """Have a runner work on the session's current run. It counts as alive once this returns."""

    def is_alive(self, session: SessionRecord) -> bool:
        """Whether a runner of this session is at work, or about to be."""


class PlatformLauncher:
    """Sends a message to the deployment's runner. The platform delivers it again after a crash."""

    name = ON_PLATFORM

    def __init__(
        self, store: SessionStore, queue: RunnerQueue, is_served: Callable[[], bool] = lambda: True
    ) -> None:
        self._store = store
        self._queue = queue
        self._is_served = is_served

    def start(self, session: SessionRecord) -> None:
        retry(lambda: self._queue.send(f"{session.id} {session.run}"))

    def is_alive(self, session: SessionRecord) -> bool:
        """Whether the platform is running the session. A runner that is overdue is asked for again."""
        if not self._is_served():
            return False
        if self._store.has_runner(session):
            return True
        if session.status == "running":
            self.start(self._store.update(session.id, lambda now: replace(now, started_at=time.time())))
        return session.status == "running"


class ProcessLauncher:
    """Starts a background process on this machine, which ends when its session stops running.

    The process takes its model key from the environment of whoever starts it, so no key is stored.
    It holds a file lock while it lives, because the system drops that however a process dies.
    """

    def __init__(self, machine_id: str, folder: Path) -> None:
        self.name = machine_id
        self._folder = folder

    def start(self, session: SessionRecord) -> None:
        with _open_private(self.log(session.id)) as log, self.mark_alive(session) as alive:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "synth_deploy.sessions", session.id, str(session.run)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[alive.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()

    def is_alive(self, session: SessionRecord) -> bool:
        with _open_private(self._folder / f"{session.id}.alive") as alive:
            try:
                fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    def mark_alive(self, session: SessionRecord) -> BinaryIO:
        """Make the session count as alive for as long as any process has the returned file open."""
        alive = _open_private(self._folder / f"{session.id}.alive")
        fcntl.flock(alive, fcntl.LOCK_SH)
        return alive

    def log(self, session_id: str) -> Path:
        """The file that gets the runner's output."""
        return self._folder / f"{session_id}.log"


def _open_private(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab")
