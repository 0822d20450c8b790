"""Reads the deployment's documents from its Volume, as seldom as it safely can.

After each write of the record, the deployer puts a stamp in the Dict, which is quick to read: the time, and
a copy. That counts only while it is new, so whatever becomes of the Dict, it cannot bring back an old record.
"""

import asyncio
import struct
import time
from dataclasses import dataclass

import modal

from synth_deploy.runtime.backend import Store
from synth_deploy.runtime.deployment import RECORD_DOCUMENT
from synth_deploy_modal.runtime.layout import Names, document_path

# Bounds the age of a record whose writer was killed before it could change the stamp.
TRUST_SECONDS = 15
READ_SECONDS = 30
# Every request waits for this one.
RECHECK_SECONDS = 3
STAMP_KEY = f"stamp/{RECORD_DOCUMENT}"
_TIME = struct.Struct("!d")


def stamp_of(record: bytes) -> bytes:
    return _TIME.pack(time.time()) + record


@dataclass(frozen=True)
class _Copy:
    stamp: bytes | None
    content: bytes
    read_at: float


class DocumentReader:
    def __init__(self, names: Names, store: Store) -> None:
        self.volume = modal.Volume.from_name(names.base)
        self._store = store
        self._record: _Copy | None = None

    async def read(self, name: str) -> bytes | None:
        if name != RECORD_DOCUMENT:
            return await self._download(name)
        now, stamp = time.monotonic(), await self._store.get(STAMP_KEY)
        content: bytes | None
        if not (copy := self._record) or copy.stamp != stamp:
            if stamp and (age := abs(time.time() - _TIME.unpack_from(stamp)[0])) < TRUST_SECONDS:
                content, now = stamp[_TIME.size :] or None, now - age
            else:
                content = await self._download(name)
        elif now - copy.read_at < TRUST_SECONDS:
            return copy.content
        else:
            try:
                content = await self._download(name, RECHECK_SECONDS)
            except Exception:  # The stamp vouches for the copy, so an outage of Volumes stops no rollout.
                content = copy.content
        self._record = _Copy(stamp, content, now) if content else None
        return content

    async def _download(self, name: str, seconds: float = READ_SECONDS) -> bytes | None:
        # Through the API: a mounted Volume shows changes only after a reload, which hides it meanwhile.
        try:
            async with asyncio.timeout(seconds):
                return b"".join([block async for block in self.volume.read_file.aio(document_path(name))])
        except FileNotFoundError:
            return None
