"""Sessions for async code, in the form of the sessions API's own Python example."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Self

from synth_deploy.common.overlap import in_background
from synth_deploy.search.shapes import Event, Results, Status
from synth_deploy.sessions.registration import start_from_fields
from synth_deploy.sessions.session import Session


class OfflineJob:
    """A session on any URL that serves the container contract.

    >>> job = await OfflineJob.create(algorithm="gepa", container_url=url, policy={"model": "gpt-4o-mini"})
    >>> async for event in job.stream():
    ...     print(event)
    """

    def __init__(self, session: Session) -> None:
        self.session = session

    @classmethod
    async def create(cls, *, container_url: str, policy: dict[str, Any], **fields: Any) -> Self:
        """Create and start it. `fields` are the rest of `policy_optimization`: `algorithm`, `gepa`, ..."""
        request = {"container_url": container_url, "policy": policy, **fields}
        return cls(await asyncio.to_thread(start_from_fields, request))

    @property
    def session_id(self) -> str:
        return self.session.session_id

    async def status(self) -> Status:
        return await asyncio.to_thread(self.session.status)

    async def pause(self) -> Status:
        return await asyncio.to_thread(self.session.pause)

    async def resume(self) -> Status:
        return await asyncio.to_thread(self.session.resume)

    async def cancel(self) -> Status:
        return await asyncio.to_thread(self.session.cancel)

    async def results(self) -> Results:
        return await asyncio.to_thread(self.session.results)

    async def stream(self) -> AsyncIterator[Event]:
        """See `Session.stream`."""
        next_event = partial(next, self.session.stream(), None)
        # Not `to_thread`: the loop would wait for that thread, and so for the next event, on Ctrl-C.
        while event := await asyncio.wrap_future(in_background(next_event)):
            yield event
