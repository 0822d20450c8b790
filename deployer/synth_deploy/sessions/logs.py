"""The two structures that sessions are stored in: a shared dict, and a journal. Standard library only.

Both are logs of numbered records. A writer claims the next number by creating its key, so the store's
put-if-absent decides between rival writers. A platform may let those keys expire, so what they hold is also
saved in the documents, which last. A reader starts from the documents, and reads the records after them.
"""

import base64
import functools
import json
import math
import os
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, TypeVar

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.retries import Tries
from synth_deploy.contract.json_values import Json
from synth_deploy.runtime.migrations import FORMAT, older_journal, upgrade
from synth_deploy.runtime.store import SHARED_PREFIX, Purpose, Store

T = TypeVar("T")

_RETRY_SECONDS = 5
_MOST_READS_AT_ONCE = 16
# The records that follow a copy older than this may have expired.
_TRUST_SECONDS = 3600
_SEGMENT_RECORDS = 500
_SEGMENT_BYTES = 2**20
# Rollouts that start together share one write.
_GATHER_SECONDS = 0.02


class StorageError(PlatformError):
    """A session's storage cannot be used just now. That is no fault of the session, so it does not fail."""


class Stores(NamedTuple):
    """Where sessions are stored. On this machine, both are one SQLite file."""

    log: Store
    documents: Store

    @classmethod
    def open(cls, open_store: Callable[[Purpose], Store]) -> "Stores":
        return cls(open_store(Purpose.SESSIONS), open_store(Purpose.DOCUMENTS))


class SharedDict:
    """A small dict that processes on any machine change atomically. Safe to share among threads."""

    def __init__(self, stores: Stores, name: str) -> None:
        self._stores = stores
        self._name = SHARED_PREFIX + name
        self._values: Json = {}
        self._number = self._saved_number = 0
        self._read_at = -math.inf
        self._lock = threading.RLock()

    def read(self, max_age: float = 0) -> Json:
        """The values, at most `max_age` seconds old. The returned dict never changes."""
        oldest = time.time() - max_age
        with self._lock:
            if self._read_at < oldest:
                self._catch_up()
            return self._values

    def change(self, decide: Callable[[Json], Json | None]) -> Json:
        """Set the values that `decide` returns, and return all. It is asked again if a rival wrote first."""
        with self._lock:
            values = self.read(max_age=1)
            while True:
                patch = decide(values)
                # `decide` may itself have read newer values, and then its patch rests on old ones.
                if patch and values is self._values and self._append(patch):
                    return self._values
                newest = self.read()
                if newest is values and not patch:
                    return values
                values = newest

    def save(self) -> None:
        """Write the values as a document, so that they outlast the log. Changes go on meanwhile."""
        # Ours may overwrite a later writer's document, so look again afterwards.
        for _ in range(3):
            with self._lock:
                values, number = self._values, self._number
            if number <= self._saved_number:
                return
            content = encode({"values": values, "number": number})
            retry(functools.partial(self._stores.documents.put, self._name, content))
            self._saved_number = number
            self.read()

    def _append(self, patch: Json) -> bool:
        """Write the next record. Returns False if another process has written since our last read."""
        began, content = time.time(), encode({"values": patch, "nonce": os.urandom(8).hex()})
        if not _create(self._stores.log, f"{self._name}/{self._number + 1}", content):
            return False
        self._apply(content)
        self._read_at = began
        return True

    def _catch_up(self) -> None:
        began = time.time()
        if began - self._read_at > _TRUST_SECONDS and (
            content := retry(lambda: self._stores.documents.get(self._name))
        ):
            document = decode(content)
            self._values, self._number = document["values"], document["number"]
            self._saved_number = self._number
        for content in _read_numbered(self._stores.log, f"{self._name}/", self._number + 1):
            self._apply(content)
        self._read_at = began

    def _apply(self, content: bytes) -> None:
        self._values = self._values | decode(content)["values"]
        self._number += 1


class JournalLog:
    """One session's journal: small entries by key, held in memory, and their bulky details, left in storage.

    Each record of the log names the segment that it belongs to. `save` writes every segment once, as one
    document of entries and one of details, so a save costs only what is new.

    Only the process that last called `take_over` can write. Whatever costs money is written before it is
    paid for, so two runners cannot both spend, whatever their clocks say. Safe to share among threads.
    """

    def __init__(self, stores: Stores, session_id: str) -> None:
        self.session_id = session_id
        self._stores = stores
        self._record_prefix, self._entries_prefix, self._details_prefix = (
            f"{SHARED_PREFIX}{part}-{session_id}{end}"
            for part, end in (("log", "/"), ("entries", "-"), ("details", "-"))
        )
        self._entries: dict[str, Json] = {}
        self._details_at: dict[str, str] = {}
        """For each entry with details, the key of the record or the document that holds them."""
        self._last_number = self._segment = self._segment_bytes = 0
        self._last_used_segment = -1
        """The latest segment with an entry. One without stays open, so an idle runner leaves no document."""
        self._unsaved: dict[int, list[int]] = {}
        """The numbers of the records in each segment that is not saved yet."""
        self._unwritten_entries: dict[str, Json] = {}
        self._unwritten_details: dict[str, str] = {}
        self._unconfirmed: bytes | None = None
        """A record whose write has not succeeded yet. Nothing else is written before it."""
        self._appended = self._flushed = 0
        self._lock, self._writing, self._saving = threading.Lock(), threading.RLock(), threading.Lock()
        self._cache = _DetailsCache()
        self._opened_at = time.time()
        self._read_segments()
        self.catch_up()

    @property
    def is_stale(self) -> bool:
        """Whether this was opened so long ago that records which it counts on may have expired."""
        return time.time() - self._opened_at > _TRUST_SECONDS

    def catch_up(self) -> None:
        """Read what the writer has added since."""
        with self._writing:
            self._read_records()
            if not self._last_number:
                self._entries = older_journal(
                    self.session_id, lambda name: SharedDict(self._stores, name).read()
                )

    def entries(self) -> dict[str, Json]:
        """The latest entry for each key."""
        with self._lock:
            return dict(self._entries)

    def details(self, key: str) -> Json | None:
        """Read an entry's details from storage. None if it has none."""
        with self._lock:
            packed, place = self._unwritten_details.get(key), self._details_at.get(key)
        if place and not packed:
            packed = self._cache.get(place, key, self._read_details)
        return json.loads(zlib.decompress(base64.b64decode(packed))) if packed else None

    def take_over(self) -> None:
        """Become the journal's only writer, by writing the next record."""
        while True:
            self._close_segment()
            migrated = {} if self._last_number else self._entries
            content = self._encode_record(migrated, {})
            if _create(self._stores.log, self._record_key(self._last_number + 1), content):
                return self._apply(content)
            self._read_records()

    def append(self, key: str, entry: Json, details: Json | None = None) -> None:
        """Add or replace an entry, which is stored at the next `flush`. Earlier details stay by default."""
        # Each is compressed alone, so that reading one does not parse its whole segment.
        packed = None if details is None else base64.b64encode(zlib.compress(json.dumps(details).encode()))
        with self._lock:
            self._entries[key] = self._unwritten_entries[key] = entry
            if packed:
                self._unwritten_details[key] = packed.decode()
            self._appended += 1

    def flush(self) -> None:
        """Return once all that was appended is in the log. Raises if another runner has taken over."""
        needed = self._appended
        with self._writing:
            self._confirm()
            if self._flushed >= needed:
                return
            if not self._stores.log.is_instant:
                time.sleep(_GATHER_SECONDS)
            with self._lock:
                self._unconfirmed = self._encode_record(self._unwritten_entries, self._unwritten_details)
                self._unwritten_entries, self._flushed = {}, self._appended
            self._confirm()

    def save(self) -> None:
        """Copy the unsaved segments to the documents. It is for the writer, whose writes go on meanwhile."""
        with self._saving:
            with self._writing:
                self.flush()
                self._close_segment()
                closed = [segment for segment in self._unsaved if segment < self._segment]
            for segment in closed:
                self._save_segment(segment)

    def copy_to(self, target: Store) -> None:
        """Write the journal among another store's documents. Saved segments are copied as they are."""
        for documents in self._all_documents():
            retry(functools.partial(target.put_many, documents))

    def _all_documents(self) -> Iterator[dict[str, bytes]]:
        """Yield the documents of each segment by key, whether or not it has been saved."""
        for segment in range(min(self._unsaved, default=self._segment)):
            keys = [f"{self._details_prefix}{segment}", f"{self._entries_prefix}{segment}"]
            contents = retry(functools.partial(self._stores.documents.get_many, keys))
            yield {key: content for key, content in zip(keys, contents, strict=True) if content}
        for segment, numbers in self._unsaved.items():
            yield self._encode_segment(segment, *self._merge_records(numbers), last=numbers[-1])
        if self._entries and not self._last_number:  # An earlier release's journal has no segments.
            yield self._encode_segment(0, self._entries, {}, last=1)

    def _encode_record(self, entries: dict[str, Json], details: dict[str, str]) -> bytes:
        record = {"segment": self._segment, "entries": entries, "details": details}
        return encode(record | {"nonce": os.urandom(8).hex()})

    def _confirm(self) -> None:
        """Write the record that `flush` has prepared, if its write has not succeeded yet."""
        if (content := self._unconfirmed) is None:
            return
        if not _create(self._stores.log, self._record_key(self._last_number + 1), content):
            raise StorageError("Another runner has taken the session over.")
        self._unconfirmed = None
        self._note_record(decode(content))
        self._segment_bytes += len(content)
        if self._segment_bytes > _SEGMENT_BYTES or len(self._unsaved[self._segment]) >= _SEGMENT_RECORDS:
            self._close_segment()

    def _close_segment(self) -> None:
        if self._segment == self._last_used_segment:
            self._segment, self._segment_bytes = self._segment + 1, 0

    def _save_segment(self, segment: int) -> None:
        numbers = self._unsaved[segment]
        entries, details = self._merge_records(numbers)
        documents = self._encode_segment(segment, entries, details, last=numbers[-1])
        retry(lambda: self._stores.documents.put_many(documents))
        records, document = set(map(self._record_key, numbers)), f"{self._details_prefix}{segment}"
        with self._writing, self._lock:
            del self._unsaved[segment]
            self._details_at |= {key: document for key in details if self._details_at[key] in records}

    def _merge_records(self, numbers: list[int]) -> tuple[dict[str, Json], dict[str, str]]:
        """Read these records of the log, and return the latest entry and details for each key."""
        entries: dict[str, Json] = {}
        details: dict[str, str] = {}
        for content in retry(lambda: self._stores.log.get_many(list(map(self._record_key, numbers)))):
            record = decode(content or b"")
            entries |= record["entries"]
            details |= record["details"]
        return entries, details

    def _encode_segment(
        self, segment: int, entries: dict[str, Json], details: dict[str, str], last: int
    ) -> dict[str, bytes]:
        """Encode a segment's documents. The details come first, so that no reader finds them missing."""
        documents = {f"{self._details_prefix}{segment}": encode({"details": details})} if details else {}
        listed = {"entries": entries, "details": list(details), "last": last}
        return documents | {f"{self._entries_prefix}{segment}": encode(listed)}

    def _read_segments(self) -> None:
        for content in _read_numbered(self._stores.documents, self._entries_prefix, 0):
            segment = decode(content)
            self._entries |= segment["entries"]
            self._details_at |= dict.fromkeys(segment["details"], f"{self._details_prefix}{self._segment}")
            self._last_number, self._segment = segment["last"], self._segment + 1

    def _read_records(self) -> None:
        for content in _read_numbered(self._stores.log, self._record_prefix, self._last_number + 1):
            self._apply(content)

    def _apply(self, content: bytes) -> None:
        record = decode(content)
        with self._lock:
            self._entries |= record["entries"]
        self._note_record(record)

    def _note_record(self, record: Json) -> None:
        """Remember where the log's next record is: in which segment, and with whose details."""
        with self._lock:
            self._last_number, self._segment = self._last_number + 1, record["segment"]
            self._unsaved.setdefault(self._segment, []).append(self._last_number)
            if record["entries"]:
                self._last_used_segment = self._segment
            for key, details in record["details"].items():
                self._details_at[key] = self._record_key(self._last_number)
                if self._unwritten_details.get(key) == details:
                    del self._unwritten_details[key]

    def _read_details(self, place: str) -> dict[str, str]:
        store = self._stores.log if place.startswith(self._record_prefix) else self._stores.documents
        if (content := retry(lambda: store.get(place))) is None:
            raise StorageError(f"The journal of {self.session_id} was removed while it was being read.")
        return dict(decode(content)["details"])

    def _record_key(self, number: int) -> str:
        return f"{self._record_prefix}{number}"


class _DetailsCache:
    """Holds fetched details in a temporary file, so that no order of reads fetches a segment twice."""

    def __init__(self) -> None:
        self._spans: dict[tuple[str, str], tuple[int, int]] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def get(self, place: str, key: str, fetch: Callable[[str], dict[str, str]]) -> str:
        """One entry's packed details. `fetch` returns all that are stored in the same place."""
        with self._lock:
            if (place, key) not in self._spans:
                for each, packed in fetch(place).items():
                    start = self._file.seek(0, os.SEEK_END)
                    self._spans[place, each] = start, self._file.write(packed.encode())
            start, length = self._spans[place, key]
            self._file.seek(start)
            return self._file.read(length).decode()


def retry(call: Callable[[], T]) -> T:
    """Repeat a call to the platform for a few seconds, until it succeeds. It must be safe to repeat."""
    try:
        return Tries(_RETRY_SECONDS, first_pause=0.02, longest_pause=1).call(call, retry_if=lambda _: True)
    except Exception as error:
        raise StorageError(
            "The storage of sessions is not answering.",
            detail=f"{type(error).__name__}: {error}",
            hint="Try again.",
        ) from error


def encode(fields: Json) -> bytes:
    """Turn JSON into a stored value. It is compressed, since DynamoDB bills each KB."""
    return zlib.compress(json.dumps({"format": FORMAT, **fields}).encode())


def decode(content: bytes) -> Json:
    return upgrade("log", json.loads(zlib.decompress(content)))


def _create(store: Store, key: str, content: bytes) -> bool:
    """Write a record unless its key is taken. After a lost reply, the record in our way is our own."""
    return retry(lambda: store.create(key, content) or store.get(key) == content)


def _read_numbered(store: Store, prefix: str, first: int) -> Iterator[bytes]:
    """Yield the values of the keys PREFIX + N from `first` on, up to the first gap.

    It reads ever more at once: one at a time, a distant reader would never catch up with a runner.
    """
    number = first
    while True:
        count = min(max(number - first, 1), _MOST_READS_AT_ONCE)
        keys = [f"{prefix}{each}" for each in range(number, number + count)]
        for content in retry(functools.partial(store.get_many, keys)):
            if content is None:
                return
            yield content
        number += count
