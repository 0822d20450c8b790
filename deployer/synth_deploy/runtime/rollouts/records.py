"""What the store holds for each rollout (one job, its attempts and one end), and reading and writing it."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, ClassVar, Literal, Self, TypeVar

from synth_deploy.common.retries import Tries
from synth_deploy.contract.model_calls import ModelUsage
from synth_deploy.runtime.messages import Ticket
from synth_deploy.runtime.migrations import FORMAT, upgrade
from synth_deploy.runtime.slot.wire import pack, unpack
from synth_deploy.runtime.store import BLOB_PREFIX, RETENTION_SECONDS, AsyncStore

# A larger request or result gets a key of its own, so that polls and listings stay small.
INLINE_BYTES = 32 * 1024

T = TypeVar("T")
R = TypeVar("R", bound="Record")


@dataclass(frozen=True, kw_only=True)
class Record:
    """A stored value: its fields as one line of JSON, and then a body. Its key starts with `PREFIX`."""

    PREFIX: ClassVar[str]

    body: bytes = field(default=b"", repr=False)
    blob: str | None = None
    """The key that holds the body in its place."""
    size: int = 0

    def encode(self) -> bytes:
        head = {"format": FORMAT, **vars(self)}
        del head["body"]
        return pack(head, self.body)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        head, body = unpack(content)
        return cls(**upgrade("rollout", head), body=body)


@dataclass(frozen=True, kw_only=True)
class Job(Record):
    """A submitted rollout, written once before the submit is answered. Its body is the request."""

    PREFIX = "job/"

    rollout_id: str
    nonce: str
    fingerprint: str
    revision: str
    created_at: float
    timeout: float
    attempts: int
    slots: int
    trial: bool = False
    route: str | None = None
    """Where the client sent it, unless that was `/rollout`. Some tasks take another request on each."""

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.rollout_id, self.revision, self.slots, self.timeout, self.nonce)

    def has_expired(self, now: float) -> bool:
        """Whether it is older than records last. If a store still has it, it counts as gone."""
        return now - self.created_at >= RETENTION_SECONDS


@dataclass(frozen=True, kw_only=True)
class Attempt(Record):
    """One try at a job, created by the worker that wins it. Only that worker writes it again."""

    PREFIX = "attempt/"

    rollout_id: str
    number: int
    holder: str
    until: float
    """No other attempt starts before this time: the end of the lease, or of the backoff."""
    state: Literal["running", "failed", "returned"] = "running"
    failures: int = 0
    """Earlier attempts that count against the job's limit. One that was returned unspent does not."""
    cause: str = ""
    killed: bool = False
    """This attempt or an earlier one died in a way that crowding can cause."""
    model_usage: list[ModelUsage] = field(default_factory=list)
    """What this attempt and the earlier ones have spent."""


@dataclass(frozen=True, kw_only=True)
class End(Record):
    """How a rollout ended, written once. Its body is what `GET /rollouts/{id}` answers."""

    PREFIX = "end/"

    rollout_id: str
    fingerprint: str
    revision: str
    status: str
    success_status: str
    detail: str
    has_result: bool
    reward: float | None
    attempts: int
    created_at: float
    ended_at: float
    seconds: float
    """How long the last attempt held its slot."""
    brief: dict[str, Any] = field(default_factory=dict)
    """The parts of the result that a state poll repeats, where they are small."""
    model_usage: list[ModelUsage] = field(default_factory=list)


class UnavailableError(Exception):
    """The platform kept failing for as long as we could wait."""


def nonce() -> str:
    """Return a random id that no other writer will have."""
    return os.urandom(12).hex()


async def retry(action: Callable[[], Awaitable[T]], patience: float) -> T:
    """Repeat an action that is safe to repeat until it works. Give up after `patience` seconds."""
    async for _ in Tries(patience, first_pause=0.005, longest_pause=1):
        try:
            return await action()
        except Exception as error:
            last = error
    raise UnavailableError(f"{type(last).__name__}: {last}") from last


class Records:
    """Reads and writes records in a store, retrying each call for up to `patience` seconds."""

    def __init__(self, store: AsyncStore, patience: float) -> None:
        self._store = store
        self._patience = patience

    async def get(self, kind: type[R], name: str) -> R | None:
        content = await retry(lambda: self._store.get(kind.PREFIX + name), self._patience)
        return None if content is None else kind.decode(content)

    async def put(self, name: str, record: Record) -> None:
        """Write a record, replacing any earlier one of that name."""
        # One key for all versions of the body, which would otherwise pile up.
        content = (await self._spill(record, sha256(f"{record.PREFIX}{name}".encode()).hexdigest())).encode()
        await retry(lambda: self._store.put(record.PREFIX + name, content), self._patience)

    async def create(self, name: str, record: R) -> R:
        """Write a record unless the name is taken, and return the record that stands."""
        record = await self._spill(record, nonce())
        while not await self.mark(record.PREFIX + name, record.encode()):
            # After a lost reply, the record in our way is our own.
            if standing := await self.get(type(record), name):
                return standing
        return record

    async def mark(self, key: str, value: bytes) -> bool:
        """Write a raw value unless the key exists. Return whether it was written."""
        return await retry(lambda: self._store.create(key, value), self._patience)

    async def body(self, record: Record) -> bytes | None:
        """Return a record's body, or None if a large body has expired ahead of its record."""
        if (key := record.blob) is None:
            return record.body
        return await retry(lambda: self._store.get(key), self._patience)

    async def link(self, record: Record) -> str | None:
        """Return a short-lived URL for a record's body, if that is too large for the gateway's own reply."""
        if (key := record.blob) is None:
            return None
        return await retry(lambda: self._store.link(key, record.size), self._patience)

    async def _spill(self, record: R, name: str) -> R:
        """Store a large body under a key of its own, and return the record that points to it."""
        if len(record.body) <= INLINE_BYTES:
            return record
        key = BLOB_PREFIX + name
        await retry(lambda: self._store.put(key, record.body), self._patience)
        return replace(record, body=b"", blob=key, size=len(record.body))
