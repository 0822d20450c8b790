"""A deployment's record and other documents, as the deployer reads them and changes them under a lock."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import IO, Any

from synth_deploy.common.errors import PlatformError, SynthDeployError, UsageError
from synth_deploy.common.home import exclusively, state_dir
from synth_deploy.common.reporter import Reporter
from synth_deploy.common.retries import Tries
from synth_deploy.platform.base import LEASE_KEY, OWNER_DOCUMENT, Platform
from synth_deploy.runtime.deployment import (
    RECORD_DOCUMENT,
    ROUTING_SECONDS,
    STAGED_KEY,
    DeploymentRecord,
    Description,
    Revision,
    description_document,
    digest,
)
from synth_deploy.runtime.lease import LEASE_SECONDS, Lease, read_holder
from synth_deploy.runtime.messages import to_json
from synth_deploy.runtime.migrations import FORMAT, upgrade
from synth_deploy.runtime.store import Purpose, Store

_HOLDER_KEY = "holder"
_HOLDER_SECONDS = 300


def new_credential(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


@dataclass(frozen=True, repr=False)
class Owner:
    """What only the deployment's owner may read."""

    token: str = field(default_factory=lambda: new_credential("sdt"))
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    """Stops a revision's id from revealing anything about its secrets."""

    def encode(self) -> bytes:
        return to_json({"format": FORMAT, **asdict(self)})


@dataclass
class ChangeLock:
    """The right to change one deployment: a file lock on this machine, and a lease against other machines."""

    name: str
    lease: Lease | None = None
    record: bytes | None = None
    """The stored record, once it has been read. Nobody else can change it while the lock is held."""
    gateways_know_at: float = 0
    """From this reading of the monotonic clock on, no gateway goes by an older record."""

    def confirm(self) -> None:
        """Fail if another command has taken the lock over, as it may while this machine sleeps."""
        if self.lease and not self.lease.is_held():
            raise PlatformError(
                f"This command was silent for too long, and another has changed {self.name} meanwhile.",
                hint="Run it again.",
            )


# By process, thread and lock file. A thread may hold a lock through several `Registry` objects.
_held_locks: dict[tuple[int, int, str], ChangeLock] = {}


class Registry:
    """Reads and writes one deployment's documents. Every change is made under `lock`."""

    def __init__(self, platform: Platform, name: str) -> None:
        self._platform, self._name = platform, name

    @cached_property
    def _documents(self) -> Store:
        return self._platform.store(self._name, Purpose.DOCUMENTS)

    def find(self) -> DeploymentRecord | None:
        """The deployment's record, or None if it has none."""
        lock = _held_locks.get(self._lock_id()) or ChangeLock(self._name)
        lock.record = content = lock.record or self._documents.get(RECORD_DOCUMENT)
        return DeploymentRecord.decode(content) if content else None

    def record(self) -> DeploymentRecord:
        """The deployment's record. Fails if there is no such deployment."""
        if record := self.find():
            return record
        raise UsageError(
            f"There is no deployment named {self._name!r} on {self._platform.name}.",
            hint="`synth-deploy ls` lists what there is.",
        )

    def owner(self) -> Owner | None:
        content = self._documents.get(OWNER_DOCUMENT)
        return Owner(**upgrade("owner", json.loads(content))) if content else None

    def description(self, revision_id: str) -> Description:
        """What the check learned about a revision. Empty if it has not been checked."""
        content = self._documents.get(description_document(revision_id))
        return Description.decode(content) if content else Description()

    def write(self, record: DeploymentRecord, first: Mapping[str, bytes] = {}) -> None:
        """Store the record, after the documents in `first`, which it relies on."""
        with self.lock() as lock:
            lock.confirm()
            old, content = DeploymentRecord.decode(lock.record) if lock.record else None, record.encode()
            # Compared in today's format, so that an older record is not rewritten when nothing changed.
            is_same = old and old.encode() == content
            lock.record = None  # A write that fails may have taken effect.
            if documents := {**first, **({} if is_same else {RECORD_DOCUMENT: content})}:
                self._documents.put_many(documents)
            lock.record = content
            if not is_same:
                lock.gateways_know_at = time.monotonic() + ROUTING_SECONDS

    def stage(self, revision: Revision | None) -> None:
        """Let requests that name this revision reach it, in place of the one that was staged before."""
        store = self._platform.store(self._name, Purpose.SESSIONS)
        if revision:
            store.put(STAGED_KEY, revision.encode())
        else:
            store.delete(STAGED_KEY)

    def delete_description(self, revision_id: str) -> None:
        self._documents.delete(description_document(revision_id))

    def destroy(self, reporter: Reporter | None = None) -> None:
        """Remove the deployment and all that it has stored."""
        with self.lock(reporter) as lock:
            lock.record = None
            self._platform.destroy(self._name)

    @contextmanager
    def lock(self, reporter: Reporter | None = None) -> Iterator[ChangeLock]:
        """Hold the deployment's lock, after waiting for any other command that has it. It is re-entrant.

        Once the outermost block has ended, every gateway goes by what was written in it.
        """
        if lock := _held_locks.get(lock_id := self._lock_id()):
            yield lock
            return
        lock, reporter = ChangeLock(self._name), reporter or Reporter()
        waiting = f"Waiting for another command on this machine, which is changing {self._name}."
        path = state_dir("turns") / lock_id[2]
        with exclusively(path, before_waiting=lambda: reporter.note(waiting)) as file:
            if self._platform.is_remote:
                lock.lease = self._acquire_lease(file, reporter)
            _held_locks[lock_id] = lock
            try:
                yield lock
            finally:
                del _held_locks[lock_id]
                with suppress(SynthDeployError):  # The lease expires by itself.
                    self._release_lease(lock)
                    file.truncate(0)
        time.sleep(max(0, lock.gateways_know_at - time.monotonic()))

    def _lock_id(self) -> tuple[int, int, str]:
        """The key of this thread's lock in `_held_locks`. Its last part names the lock file."""
        account = digest(json.dumps(self._platform.own.values("account")))[:8]
        return os.getpid(), threading.get_ident(), f"{self._platform.name}-{account}-{self._name}"

    def _acquire_lease(self, lock_file: IO[bytes], reporter: Reporter) -> Lease:
        """Wait for the deployment's lease. One that a dead command of this machine left is taken at once."""
        lease = Lease(self._platform.store(self._name, Purpose.LEASES), LEASE_KEY, LEASE_SECONDS)
        lock_file.seek(0)
        ended = lock_file.read().decode().split()  # The leases of commands that held the file lock before
        with suppress(OSError):  # A full disk must not stop `down`.
            lock_file.write(f"{lease.id}\n".encode())
        waiting_for = ""
        for _ in Tries(longest_pause=2):
            if lease.try_acquire(lambda holder: holder.id in ended):
                break
            if lease.other and lease.other.host != waiting_for:
                waiting_for = lease.other.host
                reporter.note(f"Waiting for a command on {waiting_for}, which is changing {self._name}.")
        return lease

    def _release_lease(self, lock: ChangeLock) -> None:
        """Give the lease up. If the deployment does not exist, leave no trace of the lease either."""
        if lock.lease is None:
            return
        lock.lease.abandon()
        exists = True
        with suppress(SynthDeployError):
            exists = bool(lock.record or self._documents.get(RECORD_DOCUMENT))
        if exists:
            lock.lease.release()
        elif lock.lease.is_held():
            self._platform.remove_leases(self._name)


# A temporary deployment is held by the process that is to remove it.


def temporary_name(task_name: str, suffix: str = "") -> str:
    """A temporary deployment's name. It ends in the `suffix`, or else in random digits."""
    return f"{task_name[:23].rstrip('-')}-{suffix or secrets.token_hex(4)}"


def this_process() -> dict[str, Any]:
    """This process, as `DeploymentRecord.holder` names it."""
    return {"host": socket.gethostname(), "pid": os.getpid()}


def hold_temporary(platform: Platform, name: str) -> Lease:
    """Take the lease that shows other machines that a temporary deployment is still in use."""
    lease = Lease(platform.store(name, Purpose.SESSIONS), _HOLDER_KEY, _HOLDER_SECONDS)
    with suppress(SynthDeployError):  # At worst `ls` calls the deployment left over.
        lease.try_acquire(lambda holder: True)  # Any holder is the interrupted command that this one resumes.
    return lease


def is_left_over(platform: Platform, record: DeploymentRecord) -> bool:
    """Whether this is a temporary deployment whose process ended without removing it."""
    if record.holder is None:
        return False
    if record.holder["host"] == socket.gethostname() and not _process_exists(record.holder["pid"]):
        return True
    holder = read_holder(platform.store(record.name, Purpose.SESSIONS), _HOLDER_KEY)
    return holder.is_expired if holder else time.time() - record.created_at > _HOLDER_SECONDS


def _process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
