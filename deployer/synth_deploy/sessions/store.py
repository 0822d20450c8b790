"""Where sessions are stored: their records, events and journals, and the index that lists them.

A deployment stores its own sessions, so every machine with the account sees the same ones. This machine
stores those of any other URL. Both use this class, over their own `Stores`.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

from synth_deploy.common.errors import SessionError
from synth_deploy.common.retries import Tries
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import masked
from synth_deploy.runtime.lease import LEASE_SECONDS, Holder, Lease, read_holder
from synth_deploy.runtime.store import SHARED_PREFIX
from synth_deploy.search.shapes import LIVE, Event, State
from synth_deploy.sessions.logs import JournalLog, SharedDict, StorageError, Stores, decode, encode, retry
from synth_deploy.sessions.record import Link, SessionRecord

Change = Callable[[SessionRecord], SessionRecord | None]
"""Returns the new record, or None to leave it. It is called again if another writer came first."""

_EVENT = "event/"
_LISTED = "session/"
_LOCK_SECONDS = 15
_READS_AT_ONCE = 8
_RUNNER_START_SECONDS = 120


class UnknownSessionError(SessionError):
    pass


class SessionStore:
    def __init__(self, stores: Stores, link: Link | None = None) -> None:
        """`link` says how this process reaches the deployment. It is None for this machine's own store."""
        self.link = link
        self.poll_seconds = stores.log.poll_seconds
        self.index = SharedDict(stores, "sessions")
        """The sessions by id, the `latest` one, their `settings`, and the libraries that are uploaded."""
        self.stores = stores
        self._state = functools.lru_cache(16)(lambda session_id: SharedDict(stores, f"state-{session_id}"))
        self._max_age = self.poll_seconds if link else 0
        self._last_journal: JournalLog | None = None

    # Records and events

    def find(self, session_id: str) -> SessionRecord | None:
        """The listed session with this id, which may be the one that the hosted service gave it."""
        key = _LISTED + session_id
        ours = self.index.read(max_age=60).get(key) or self.index.read().get(key)
        return self.read(ours) if ours else None

    def get(self, session_id: str) -> SessionRecord:
        if session := self.find(session_id):
            return session
        raise UnknownSessionError(
            f"There is no session {session_id!r:.80}.", hint="See what there is: synth-deploy session ls"
        )

    def read(self, session_id: str) -> SessionRecord:
        """The record with our own id, whether or not the index lists it."""
        return self._record(self._state(session_id).read())

    def sessions(self) -> list[SessionRecord]:
        """Every listed session, newest first."""
        ids = {ours for key, ours in self.index.read().items() if key.startswith(_LISTED)}
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            return sorted(pool.map(self.read, ids), key=lambda session: session.created_at, reverse=True)

    def latest(self) -> SessionRecord | None:
        """The deployment's live session, or else the last that was made or started. Never an evaluation."""
        latest = self.index.read().get("latest")
        return self.read(latest) if latest else None

    def add(self, session: SessionRecord) -> None:
        """Store and list a new session."""
        self.write(session)
        self.add_to_index(session)

    def write(self, session: SessionRecord, events: Mapping[str, Event] = {}) -> None:
        """Store a whole record and its events by key, without listing the session."""
        values = session.fields() | {_EVENT + key: event for key, event in events.items()}
        (state := self._state(session.id)).change(lambda _: values)
        state.save()

    def add_to_index(self, session: SessionRecord) -> None:
        """List a stored session. It becomes a deployment's latest, unless a live or newer one is."""
        names = {_LISTED + name: session.id for name in (session.id, session.public_id)}
        if self.link is None or session.is_evaluation:
            return self.set_in_index(names)
        with self.lock():
            latest = self.latest()
            is_taken = latest and (latest.status in LIVE or latest.created_at > session.created_at)
            return self.set_in_index(names if is_taken else names | {"latest": session.id})

    def set_in_index(self, values: Json) -> None:
        """Set these keys of the index, and save it."""
        self.index.change(lambda now: None if now | values == now else values)
        self.index.save()

    def update(self, session_id: str, change: Change, events: Mapping[str, Event] = {}) -> SessionRecord:
        """Store a change together with events by key, and return the record as it then is.

        Nothing is stored if the change returns None, or if one of the events' keys is taken.
        """
        added = {_EVENT + key: event for key, event in events.items()}

        def decide(values: Json) -> Json | None:
            if (changed := change(self._record(values))) is None or added.keys() & values.keys():
                return None
            return {
                name: value for name, value in changed.fields().items() if value != values.get(name)
            } | added

        session = self._record(self._state(session_id).change(decide))
        if session.hosted:
            self.set_in_index({_LISTED + session.public_id: session.id})
        if session.status != "running" or session.hosted:  # Otherwise its runner saves it.
            with suppress(StorageError):  # The change is in the log, and the next save takes it along.
                self.save_record(session_id)
        return session

    def save_record(self, session_id: str) -> None:
        """Save the record and the events as a document, which outlasts the log."""
        self._state(session_id).save()

    def status(self, session_id: str) -> tuple[State, int]:
        """The session's status and run. It is cheap, since a runner asks before every paid call."""
        values = self._state(session_id).read(self._max_age)
        return values["status"], values["run"]

    def events(self, session_id: str, after: int) -> list[Event]:
        """The events after this number. They are numbered from 1 with no gap, and carry that as `id`."""
        events = list(self._events_by_key(session_id).values())
        return [{**event, "id": str(number)} for number, event in enumerate(events[after:], after + 1)]

    # A session's work

    def journal(self, session_id: str) -> JournalLog:
        """The session's journal, for reading. Asking for the same one again reads only what is new."""
        journal = self._last_journal
        if journal and journal.session_id == session_id and not journal.is_stale:
            journal.catch_up()
        else:
            journal = self._last_journal = JournalLog(self.stores, session_id)
        return journal

    def open_journal(self, session_id: str) -> JournalLog:
        """The session's journal, for writing. Its earlier writer can write no more."""
        (journal := JournalLog(self.stores, session_id)).take_over()
        return journal

    def rollout_list(self, session_id: str) -> Json:
        """What an evaluation is to run. It holds every row, and so is stored apart from the record."""
        return decode(retry(lambda: self.stores.documents.get(_list_key(session_id))) or b"")

    def save_rollout_list(self, session_id: str, rollouts: Json) -> None:
        retry(lambda: self.stores.documents.put(_list_key(session_id), encode(rollouts)))

    def copy_from(self, source: "SessionStore", session: SessionRecord) -> None:
        """Store this record with the events and the work that it has in `source`, without listing it."""
        JournalLog(source.stores, session.id).copy_to(self.stores.documents)
        self._last_journal = None
        if session.is_evaluation:
            self.save_rollout_list(session.id, source.rollout_list(session.id))
        self.write(session, source._events_by_key(session.id))

    def save_copy(self, source: "SessionStore", session: SessionRecord) -> None:
        """Store and list a copy of another store's session, unless a later run of it is here."""
        saved, copy = self.find(session.id), detached(session)
        if not saved or (saved.run <= copy.run and saved != copy):
            self.copy_from(source, copy)
            self.add_to_index(copy)

    # Locks and leases

    @contextmanager
    def lock(self, *, wait: bool = True) -> Iterator[bool]:
        """Exclude other starts and cancels in this store. Yields whether the lock was taken."""
        lease = Lease(self.stores.log, f"{SHARED_PREFIX}lock", _LOCK_SECONDS)
        tries = Tries(first_pause=0.02, longest_pause=1) if wait else Tries(count=1)
        is_taken = any(retry(lambda: lease.try_acquire(lambda holder: holder.is_expired)) for _ in tries)
        try:
            yield is_taken
        finally:
            if is_taken:
                release_lease(lease)

    def runner_lease(self, session_id: str, seconds: float = LEASE_SECONDS) -> Lease:
        """The lease that makes its holder the session's only runner."""
        return Lease(self.stores.log, _runner_key(session_id), seconds)

    def has_runner(self, session: SessionRecord) -> bool:
        """Whether a runner holds the session's lease, or was asked for so lately that it may yet take it."""
        holder = self.runner_holder(session.id)
        if holder and not holder.is_expired:
            return True
        asked_at = max(session.started_at, holder.at + holder.seconds if holder else 0)
        return session.status == "running" and time.time() < asked_at + _RUNNER_START_SECONDS

    def clear_dead_runner(self, session_id: str) -> None:
        """Save the journal of a runner that is known to be dead, and free its lease for the next one."""
        if (dead := self.runner_holder(session_id)) is None:
            return
        lease = self.runner_lease(session_id)
        if retry(lambda: lease.try_acquire(lambda holder: holder.id == dead.id)):
            try:
                self.open_journal(session_id).save()
            finally:
                release_lease(lease)

    def runner_holder(self, session_id: str) -> Holder | None:
        """Who holds the session's lease, or held it last without giving it up."""
        return retry(lambda: read_holder(self.stores.log, _runner_key(session_id)))

    def _events_by_key(self, session_id: str) -> dict[str, Event]:
        values = self._state(session_id).read(self._max_age)
        return {key.removeprefix(_EVENT): each for key, each in values.items() if key.startswith(_EVENT)}

    def _record(self, values: Json) -> SessionRecord:
        session = SessionRecord.from_fields(values)
        if not (self.link and session.link and session.link.url):
            return session
        # Another machine may know the same account by another profile.
        link = replace(session.link, platform=self.link.platform, account=self.link.account)
        return replace(session, link=link)


def detached(session: SessionRecord) -> SessionRecord:
    """Strip a record of its URL key and its deployment's URL, for a copy in another store."""
    request = session.request.model_copy(update={"container_url": masked(session.request.container_url)})
    link = session.link and replace(session.link, url=None)
    return replace(session, request=request, link=link, key_id=None, keyed_url=None)


def release_lease(lease: Lease) -> None:
    """Give a lease up. If the store refuses, the lease expires by itself."""
    with suppress(StorageError):
        retry(lease.release)


def _runner_key(session_id: str) -> str:
    return f"{SHARED_PREFIX}runner-{session_id}"


def _list_key(session_id: str) -> str:
    return f"{SHARED_PREFIX}rollouts-{session_id}"
