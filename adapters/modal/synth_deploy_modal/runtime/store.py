"""A deployment's stores on Modal: Dicts, whose entries expire after a week unused, and a Volume."""

import asyncio
import io
import json
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

import modal
from modal.config import config
from modal.exception import AlreadyExistsError, InvalidError, NotFoundError

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.overlap import together
from synth_deploy.runtime.backend import background_loop
from synth_deploy.runtime.deployment import RECORD_DOCUMENT
from synth_deploy.runtime.messages import to_json
from synth_deploy.runtime.rollouts.records import Job
from synth_deploy.runtime.store import (
    BLOB_PREFIX,
    RETENTION_SECONDS,
    SETTLE_SECONDS,
    Purpose,
    Store,
    Submitted,
)
from synth_deploy_modal.runtime.errors import RATE_LIMIT_SECONDS, retry_refused, translate_errors
from synth_deploy_modal.runtime.layout import Names

T = TypeVar("T")
H = TypeVar("H", modal.Dict, modal.Volume)

# The SDK puts no deadline on these calls.
_RECORD_SECONDS = 15
_BLOB_SECONDS = 120
_UPLOAD_SECONDS = 600


def open_store(names: Names, purpose: Purpose) -> Store:
    if purpose is Purpose.ROLLOUTS:
        return RolloutStore(names)
    if purpose is Purpose.DOCUMENTS:
        return VolumeStore(names)
    if purpose is Purpose.LEASES:
        return DictStore(names.leases, _RECORD_SECONDS, make=True)
    # Sessions lie among the large bodies, which no listing of rollouts reads.
    return DictStore(names.blobs, _BLOB_SECONDS, key_prefix=BLOB_PREFIX)


class _NamedObject(Generic[H]):
    """Calls a Dict or a Volume from blocking code, with a deadline and through Modal's rate limits."""

    def __init__(self, from_name: Callable[[], H]) -> None:
        self._from_name: Callable[[], H] = from_name
        self._found: H | None = None

    @property
    def handle(self) -> H:
        """The object that the last call found, or else one that will look itself up."""
        return self._from_name() if self._found is None else self._found

    def look_up(self) -> bool:
        """Find the object now, so that its first call need not. If this fails, that call says why."""
        with suppress(PlatformError):
            self.try_call(lambda handle: asyncio.sleep(0), _RECORD_SECONDS)
        return self._found is not None

    def call(self, action: Callable[[H], Awaitable[T]], seconds: float) -> T:
        """Run an action on the object. Raises `PlatformError`, also if the object does not exist."""
        with translate_errors():
            return self._call(action, seconds)

    def try_call(self, action: Callable[[H], Awaitable[T]], seconds: float) -> T | None:
        """As `call`, but gives None if the object, or the file on a Volume, does not exist."""
        with translate_errors(), suppress(NotFoundError, FileNotFoundError):
            return self._call(action, seconds)
        return None

    def _call(self, action: Callable[[H], Awaitable[T]], seconds: float) -> T:
        """Run an action and wait for it, looking the object up again if it seems to be gone."""

        async def run() -> T:
            async with asyncio.timeout(seconds):
                if (handle := self._found) is None:
                    return await action(await self._find())
                try:
                    return await action(handle)
                except (NotFoundError, FileNotFoundError):
                    # A handle stands for the object that first had the name, which may have been made anew.
                    if (latest := await self._find()).object_id == handle.object_id:
                        raise
                return await action(latest)

        def wait() -> T:
            running = asyncio.run_coroutine_threadsafe(run(), background_loop())
            try:
                return running.result()
            finally:
                running.cancel()  # After Ctrl-C

        return retry_refused(wait, min(seconds, RATE_LIMIT_SECONDS))

    async def _find(self) -> H:
        """Ask Modal which object has the name now, and cache the answer. Raises if there is none."""
        try:
            await (handle := self._from_name()).hydrate.aio()
        except NotFoundError:
            self._found = None
            raise
        self._found = handle
        return handle


@cache
def _shared(kind: type[H], name: str, environment: str | None, make: bool) -> _NamedObject[H]:
    """The one object that all the stores of a process use for this name, since a look-up is a round trip."""
    return _NamedObject(partial(kind.from_name, name, environment_name=environment, create_if_missing=make))


def _dict(name: str, make: bool) -> _NamedObject[modal.Dict]:
    return _shared(modal.Dict, name, config.get("environment"), make)


def _volume(name: str) -> _NamedObject[modal.Volume]:
    return _shared(modal.Volume, name, config.get("environment"), False)


def look_up_stores(names: Names) -> bool:
    """Look up the Volume and all the Dicts of a deployment, in one round trip. False if one is missing."""
    dicts = _dict(names.base, False), _dict(names.blobs, False), _dict(names.leases, True)
    return all(together(_volume(names.base).look_up, *(each.look_up for each in dicts)))


class DictStore(Store):
    """A store in one Dict. With `make`, the Dict is made when it is first used."""

    def __init__(self, name: str, seconds: float, key_prefix: str = "", make: bool = False) -> None:
        self.dict = _dict(name, make)
        self._seconds, self._prefix, self._make = seconds, key_prefix, make

    def get(self, key: str) -> bytes | None:
        return self.dict.try_call(lambda handle: handle.get.aio(self._prefix + key), self._seconds)

    def put(self, key: str, value: bytes) -> None:
        self.dict.call(lambda handle: handle.put.aio(self._prefix + key, value), self._seconds)

    def create(self, key: str, value: bytes) -> bool:
        async def put_if_absent(handle: modal.Dict) -> bool:
            with suppress(AlreadyExistsError):  # Another command is making the Dict at this moment.
                return await handle.put.aio(self._prefix + key, value, skip_if_exists=True)
            return False

        # A Dict that is made on use is missing only while another command removes it.
        return bool((self.dict.try_call if self._make else self.dict.call)(put_if_absent, self._seconds))

    def delete(self, key: str) -> None:
        self.dict.try_call(lambda handle: handle.pop.aio(self._prefix + key, None), self._seconds)


class RolloutStore(Store):
    """Rollout records. Large bodies have a Dict of their own, because a Dict can only be listed whole."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self.records = DictStore(names.base, _RECORD_SECONDS)
        self._blobs = DictStore(names.blobs, _BLOB_SECONDS)
        self._order = _SubmitOrder(self.records)

    def get(self, key: str) -> bytes | None:
        return self._store_of(key).get(key)

    def put(self, key: str, value: bytes) -> None:
        self._store_of(key).put(key, value)

    def create(self, key: str, value: bytes) -> bool:
        create = partial(self._store_of(key).create, key, value)
        if not key.startswith(Job.PREFIX):
            return create()
        job = Job.decode(value)
        return bool(together(create, partial(self._order.add, job.rollout_id, job.created_at))[0])

    def delete(self, key: str) -> None:
        self._store_of(key).delete(key)

    def scan(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        records, blobs = map(modal.Dict.from_name, (self._names.base, self._names.blobs))
        with translate_errors(), suppress(NotFoundError):
            yield from ((key, value) for key, value in records.items() if key.startswith(prefixes))
            if any(each.startswith(BLOB_PREFIX) or BLOB_PREFIX.startswith(each) for each in prefixes):
                yield from ((key, blobs[key]) for key in blobs.keys() if key.startswith(prefixes))  # noqa: SIM118

    def submitted(self, after: float, most: int) -> list[Submitted]:
        return self._order.after(after, most)

    def _store_of(self, key: str) -> DictStore:
        """The Dict that holds this key."""
        return self._blobs if key.startswith(BLOB_PREFIX) else self.records


_DAY_SECONDS = 86_400
_PAGES_A_DAY = 10**9
_REMEMBERED_SUBMITS = 1024


class _SubmitOrder:
    """The order of submits, which a Dict does not have: numbered pages for each day, each written once.

    A page's position is one number, made of its day and its number within that day.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_position = 0
        self._waiting: list[tuple[str, float]] = []
        self._written: deque[tuple[str, float]] = deque(maxlen=_REMEMBERED_SUBMITS)
        self._unconfirmed_page: tuple[bytes, int] | None = None
        self._lists_lock, self._write_lock = threading.Lock(), threading.Lock()

    def add(self, rollout_id: str, created_at: float) -> None:
        """Record a submit, once however often it is repeated. Submits that wait share the next page."""
        with self._lists_lock:
            if (entry := (rollout_id, created_at)) not in self._written and entry not in self._waiting:
                self._waiting.append(entry)
        with self._write_lock:
            while entry in self._waiting:
                self._write_page()

    def after(self, position: float, most: int) -> list[Submitted]:
        """The submits after a position: for each day all of them, or `most` at least."""
        oldest_day = _first_position_of_day(time.time() - RETENTION_SECONDS)
        tomorrow = _first_position_of_day(time.time()) + _PAGES_A_DAY
        days = range(
            max(oldest_day, int(position) // _PAGES_A_DAY * _PAGES_A_DAY), tomorrow + 1, _PAGES_A_DAY
        )
        reads = [partial(self._read_day, max(day, int(position) + 1), most) for day in days]
        return [each for day in together(list, *reads) for each in day]

    def _read_day(self, position: int, most: int) -> list[Submitted]:
        """Read submits from a position until its day ends, or a batch of pages brings them to `most`."""
        found: list[Submitted] = []
        width = 1
        while len(found) < most:
            for content in self._store.get_many([_page_key(position + n) for n in range(width)]):
                if content is None:
                    return found
                # Just after midnight, a page of the day before may still be on its way.
                settled = time.time() - position // _PAGES_A_DAY * _DAY_SECONDS > SETTLE_SECONDS
                submits = json.loads(content)["submits"]
                found += [Submitted(position, name, at, settled, is_attempt=True) for name, at in submits]
                position += 1
            width = min(8 * width, 128)
        return found

    def _write_page(self) -> None:
        """Write the waiting submits to the first free position."""
        if self._unconfirmed_page is None:  # Otherwise a write failed, and may have taken effect: repeat it.
            self._next_position = max(self._next_position, _first_position_of_day(time.time()))
            submits = list(self._waiting)
            self._unconfirmed_page = to_json({"id": os.urandom(12).hex(), "submits": submits}), len(submits)
        page, count = self._unconfirmed_page
        while not self._store.create(key := _page_key(self._next_position), page):
            if self._store.get(key) == page:
                break
            self._next_position = self._first_free_after(self._next_position)
        with self._lists_lock:
            self._written += self._waiting[:count]
            self._waiting = self._waiting[count:]
        self._next_position, self._unconfirmed_page = self._next_position + 1, None

    def _first_free_after(self, taken: int) -> int:
        """Find the first position without a page, by doubling the step and then halving it."""
        step = 1
        while self._store.get(_page_key(taken + step)):
            taken, step = taken + step, 2 * step
        while step := step // 2:
            taken += step if self._store.get(_page_key(taken + step)) else 0
        return taken + 1


def _first_position_of_day(moment: float) -> int:
    """The position of the first page of submits on the day of this moment."""
    return int(moment // _DAY_SECONDS) * _PAGES_A_DAY


def _page_key(position: int) -> str:
    return f"submits/{position}"


_STAMP_KEY = f"stamp/{RECORD_DOCUMENT}"
_STAMP_TIME = struct.Struct("!d")
# Bounds the age of a cached record whose writer was killed before it could change the stamp.
_TRUST_SECONDS = 15
# Every request to the gateway waits for this read.
_RECHECK_SECONDS = 3


class VolumeStore(Store):
    """Documents, as files on the deployment's Volume.

    A Volume is slow to read. So each write of the deployment's record is followed by a stamp in the Dict,
    which holds the time and a copy of the record, for `CachedVolumeStore`.
    """

    def __init__(self, names: Names) -> None:
        self.volume = _volume(names.base)
        self.stamps = _dict(names.base, False)

    def get(self, key: str) -> bytes | None:
        return self._download(key, _UPLOAD_SECONDS)

    def put(self, key: str, value: bytes) -> None:
        self.put_many({key: value})

    def put_many(self, values: Mapping[str, bytes]) -> None:
        async def upload(volume: modal.Volume) -> None:
            async with volume.batch_upload.aio(force=True) as batch:
                for key, value in values.items():
                    batch.put_file(io.BytesIO(value), _document_path(key))

        write = partial(self.volume.call, upload, _UPLOAD_SECONDS)
        if (record := values.get(RECORD_DOCUMENT)) is None:
            write()
            return
        together(write, self.stamps.look_up)
        stamp = _STAMP_TIME.pack(time.time()) + record
        self.stamps.try_call(lambda stamps: stamps.put.aio(_STAMP_KEY, stamp), _RECORD_SECONDS)

    def create(self, key: str, value: bytes) -> bool:
        """Always raise. Documents are only ever overwritten, so nothing calls this."""
        raise NotImplementedError("A Volume has no put-if-absent.")

    def delete(self, key: str) -> None:
        self.remove_file(_document_path(key))

    def remove_file(self, path: str) -> None:
        """Remove any file of the Volume, if it exists."""

        async def remove(volume: modal.Volume) -> None:
            # The SDK means to raise FileNotFoundError for a missing file, but Modal calls the path invalid.
            with suppress(InvalidError):
                await volume.remove_file.aio(path)

        self.volume.try_call(remove, _UPLOAD_SECONDS)

    def _download(self, key: str, seconds: float) -> bytes | None:
        async def read(volume: modal.Volume) -> bytes:
            # Through the API: a mounted Volume shows changes only after a reload, which hides it meanwhile.
            return b"".join([block async for block in volume.read_file.aio(_document_path(key))])

        return self.volume.try_call(read, seconds)


class _CachedRecord(NamedTuple):
    stamp: bytes | None
    content: bytes
    read_at: float


class CachedVolumeStore(VolumeStore):
    """The documents as a container reads them: the deployment's record is downloaded as seldom as is safe.

    A stamp's copy counts only while it is new, so whatever becomes of the Dict, no old record comes back.
    """

    _cached: _CachedRecord | None = None

    def get(self, key: str) -> bytes | None:
        if key != RECORD_DOCUMENT:
            return super().get(key)
        now, cached = time.monotonic(), self._cached
        stamp: bytes | None = self.stamps.try_call(lambda stamps: stamps.get.aio(_STAMP_KEY), _RECORD_SECONDS)
        content: bytes | None
        if cached is None or cached.stamp != stamp:
            if stamp and (age := abs(time.time() - _STAMP_TIME.unpack_from(stamp)[0])) < _TRUST_SECONDS:
                content, now = stamp[_STAMP_TIME.size :], now - age
            else:
                content = self._download(key, 2 * _RECORD_SECONDS)
        elif now - cached.read_at < _TRUST_SECONDS:
            return cached.content
        else:
            try:
                content = self._download(key, _RECHECK_SECONDS)
            except Exception:  # The stamp vouches for the copy, so an outage of Volumes stops no rollout.
                content = cached.content
        self._cached = _CachedRecord(stamp, content, now) if content else None
        return content


def _document_path(key: str) -> str:
    return f"documents/{key}"
