"""The runtime in one process: SQLite is the store, and the queue is a set of asyncio tasks."""

import asyncio
import os
import time
from pathlib import Path

from synth_deploy.runtime.backend import Backend, Timing
from synth_deploy.runtime.deployment import RECORD_DOCUMENT, STAGED_KEY, DeploymentRecord, Revision
from synth_deploy.runtime.messages import Request, Response, Ticket
from synth_deploy.runtime.rollouts.records import End
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy.runtime.worker.processes import Log
from synth_deploy.runtime.worker.worker import Worker
from synth_deploy.runtime.worker.workspace import TaskSource
from synth_deploy_local.database import QUEUE_LIMIT, RolloutStore, open_database, open_store, read_secrets
from synth_deploy_local.instances import written_folder

# The task shares this machine's way out to the network.
_NETWORK_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "node_extra_ca_certs")


class _WatchedRollouts(RolloutStore):
    """Wakes the polls that wait for a key, as soon as this process creates it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(open_database(folder))
        self.watchers: dict[str, set[asyncio.Future[None]]] = {}

    def create(self, key: str, value: bytes) -> bool:
        created = super().create(key, value)
        for watcher in self.watchers.get(key, ()):
            _wake(watcher)
        return created


def _wake(watcher: asyncio.Future[None]) -> None:
    if not watcher.done():
        watcher.set_result(None)


class LocalBackend(Backend):
    """The gateway's backend and the one worker behind it."""

    # A short lease lets a restart take over quickly.
    timing = Timing(lease=6, queue_limit=QUEUE_LIMIT, poll_hold=1, sync_limit=24 * 3600)

    def __init__(self, folder: Path, scratch: Path, log: Log) -> None:
        self.rollouts = _WatchedRollouts(folder)
        self._folder = folder
        self._documents = open_store(folder, Purpose.DOCUMENTS)
        self._worker = Worker(self.store, self._open_task, self.timing, log, scratch)
        self._queue: dict[Ticket, asyncio.Task[None]] = {}

    def open(self, purpose: Purpose) -> Store:
        return self.rollouts if purpose is Purpose.ROLLOUTS else open_store(self._folder, purpose)

    async def enqueue(self, revision: Revision, *tickets: Ticket) -> None:
        for ticket in tickets:
            self._start(ticket)

    async def call(self, revision: Revision, request: Request) -> Response:
        return await self._worker.call(revision.id, request)

    async def wait(self, rollout_id: str, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        watchers = self.rollouts.watchers.setdefault(key := End.PREFIX + rollout_id, set())
        watchers.add(watcher := loop.create_future())
        timer = loop.call_later(seconds, _wake, watcher)
        try:
            await watcher
        finally:
            timer.cancel()
            watchers.discard(watcher)
            if not watchers:
                self.rollouts.watchers.pop(key, None)

    async def resume(self) -> None:
        """Queue what an earlier process left unfinished, and have the task ready."""
        for job in self.rollouts.open_jobs():
            self._start(job.ticket)
        if (record := self._record()) and record.current:
            await self._worker.warm(record.current)

    async def close(self) -> None:
        """Cancel the rollouts under way, and end the task's processes."""
        for task in self._queue.values():
            task.cancel()
        await asyncio.gather(*self._queue.values(), return_exceptions=True)
        await self._worker.close()

    def _start(self, ticket: Ticket) -> None:
        """Start on a ticket, unless its rollout is under way already."""
        if ticket not in self._queue:
            self._queue[ticket] = asyncio.create_task(self._run_to_end(ticket))

    async def _run_to_end(self, ticket: Ticket) -> None:
        """Make attempts at a rollout, with the pauses that the worker asks for, until it ends."""
        try:
            while later := await self._worker.run(ticket):
                await asyncio.sleep(later.seconds)
        finally:
            del self._queue[ticket]

    def _record(self) -> DeploymentRecord | None:
        content = self._documents.get(RECORD_DOCUMENT)
        return DeploymentRecord.decode(content) if content else None

    async def _open_task(self, revision_id: str) -> TaskSource:
        """Say where a revision's files and packages are, and how to start its task."""
        record, staged = self._record(), self.open(Purpose.SESSIONS).get(STAGED_KEY)
        known = [*([Revision.decode(staged)] if staged else []), *(record.revisions if record else [])]
        if (revision := next((each for each in known if each.id == revision_id), None)) is None:
            raise LookupError("the deployment no longer has it")
        network = {name: value for name, value in os.environ.items() if name.lower() in _NETWORK_VARIABLES}
        return TaskSource(
            spec=revision.task,
            files=self._folder / "code" / revision.placement["code"],
            packages=self._folder / "packages" / revision.placement["packages"],
            env=network | revision.env,
            secrets=read_secrets(self._folder, revision),
            python=Path(revision.placement["python"]),
            python_version=revision.placement["python_version"],
            home=self._folder / "home",
            save_written_in=written_folder(self._folder) / f"{time.strftime('%Y%m%d-%H%M%S')}-{revision_id}",
        )
