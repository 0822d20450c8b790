"""What an adapter provides at run time. Any method may raise: the core retries where that is safe.

An adapter serves `gateway.app.Gateway(backend)` as an ASGI app. Its queue hands each `Ticket` to
`worker.Worker.run`, and its direct calls reach `worker.Worker.call`.
"""

from __future__ import annotations

import functools
import os
import sysconfig
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from synth_deploy.runtime.deployment import Revision
from synth_deploy.runtime.messages import Request, Response, Ticket
from synth_deploy.runtime.store import THREADS, AsyncStore, Purpose, Store

if TYPE_CHECKING:
    import asyncio  # Imported only on use, since it would be a sixth of a command such as `ls`.


@dataclass(frozen=True)
class Timing:
    """How long a platform waits for what, in seconds."""

    lease: float = 30
    """A worker that has been silent this long is lost. It renews its lease three times as often."""
    queue_limit: float = 6 * 3600
    """A rollout that nobody is running this long after its submit ends `failed`."""
    poll_hold: float = 0
    """How long a poll may wait for the rollout's end. It saves requests, and the result comes sooner."""
    sync_limit: float = 870
    """A sync submit that has waited this long is answered 202."""
    streams: bool = True
    """False where a client gets no part of a reply until all of it is written."""


class Backend(ABC):
    """The platform, as the gateway and the runner see it."""

    timing: Timing = Timing()
    packs_tickets = False
    """True if tickets that are queued in one call wake fewer workers. Otherwise each call has one ticket."""

    @abstractmethod
    def open(self, purpose: Purpose) -> Store:
        """The deployment's store for a purpose other than `LEASES`. Opening one makes no request."""

    @abstractmethod
    async def enqueue(self, revision: Revision, *tickets: Ticket) -> None:
        """Have workers of this revision run each ticket, at least once."""

    @abstractmethod
    async def call(self, revision: Revision, request: Request) -> Response:
        """Have a worker of this revision answer now, without waiting behind rollouts."""

    async def wait(self, rollout_id: str, seconds: float) -> None:
        """Pause before the next look at a rollout. A platform that learns of its end may return early."""
        import asyncio

        await asyncio.sleep(seconds)

    @functools.cached_property
    def store(self) -> AsyncStore:
        """The rollout records, for code on the event loop."""
        return AsyncStore(self.open(Purpose.ROLLOUTS))


class RunnerQueue(ABC):
    """Starts the runner of a deployment's sessions. Calls block, and come from any thread."""

    platform: ClassVar[str]
    has_libraries: ClassVar[bool] = False
    """True where the deployment runs on the deployer's own interpreter, so that nothing is uploaded."""

    @abstractmethod
    def send(self, message: str) -> None:
        """Have `sessions.entry_points.PlatformRunner.answer` get this message until it is done with it."""


def libraries_document(python: str = "", machine: str = "") -> str:
    """The name of the zip with the sessions' libraries for an interpreter; by default, for this process."""
    return f"libraries-{python or sysconfig.get_python_version()}-{machine or os.uname().machine}"


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    """An event loop on a thread of its own, through which blocking code calls async code."""
    import asyncio

    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
