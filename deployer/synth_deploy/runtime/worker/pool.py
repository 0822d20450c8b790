"""One revision's slots: started on demand, reused while they are clean."""

import asyncio
import itertools
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from synth_deploy.contract.limits import START_SECONDS
from synth_deploy.runtime.worker.processes import ForkServer, Log, Process, Slot
from synth_deploy.runtime.worker.run import AttemptError, Run
from synth_deploy.runtime.worker.supervisor import Supervisor
from synth_deploy.runtime.worker.workspace import Workspace

SHUTDOWN_SECONDS = 1
# How long to make do with the slots that we have, after one more has failed to start
FULL_SECONDS = 30
P = TypeVar("P", bound=Process)


class Pool:
    """Lends out one revision's slots. It forks them from one import where it can, or else imports again."""

    def __init__(self, workspace: Workspace, supervisor: Supervisor, import_seed: str, log: Log) -> None:
        self._supervisor = supervisor
        self._import_seed = import_seed
        self._workspace = workspace
        self._log = log
        self._numbers = itertools.count(1)
        self._first_server: asyncio.Task[ForkServer] | None = None
        self._first_server_taken = False
        self._imports = asyncio.Semaphore(max(4, os.cpu_count() or 1))
        self._relocating = asyncio.Lock()
        self._outdated: set[Process] = set()
        self._processes: set[Process] = set()
        self._slots: set[Slot] = set()
        self._idle: list[Slot] = []
        self._only: Slot | None = None
        """The slot that serves, when there must be just one."""
        self._waiting: deque[asyncio.Future[Slot]] = deque()
        self._starting = 0
        self._slots_ended = 0
        self._full_until = 0.0
        self._background: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def slot(self, run: Run) -> AsyncIterator[Slot]:
        """Lend a slot to a run for the length of the block, under the supervisor's watch."""
        slot = await self._acquire()
        slot.relabel(run.label)
        run.began_at = time.monotonic()
        run.report_waits_in(slot.waits_file)
        try:
            async with self._supervisor.watching(slot, run):
                yield slot
        finally:
            run.stop_reporting_waits()
            self._release(slot)

    async def restart(self) -> None:
        """Retire all slots, so that later requests get a fresh import of the task."""
        self._outdated |= self._processes
        server, self._first_server, self._first_server_taken = self._first_server, None, False
        await self.stop_idle()
        if server and server.done() and not server.exception() and not (self._slots or self._starting):
            await self._discard(server.result())

    async def stop_idle(self) -> None:
        """Stop the slots that are not in use."""
        idle, self._idle = self._idle, []
        await asyncio.gather(*map(self._discard, idle))

    async def allow_write(self, error: AttemptError) -> bool:
        """Switch to a writable copy of the packages if the task failed to write into them.

        Return whether that was the failure, in which case another try will work.
        """
        if not (error.unwritable and self._workspace.is_packaged(error.unwritable)):
            return False
        async with self._relocating:
            if await asyncio.to_thread(self._workspace.make_packages_writable):
                await self.restart()
        return True

    async def close(self) -> None:
        """Stop all processes, letting slots run their shutdown hooks, and remove the workspace."""
        for task in [*self._background, *([self._first_server] if self._first_server else [])]:
            task.cancel()
        await asyncio.gather(*(slot.stop(SHUTDOWN_SECONDS) for slot in self._slots))
        await asyncio.gather(*(process.stop() for process in self._processes))
        await asyncio.to_thread(self._workspace.remove)

    async def _acquire(self) -> Slot:
        """Take an idle slot, or wait for a new or a released one."""
        while self._idle:
            if self._usable(slot := self._idle.pop()):
                return slot
            self._in_background(self._discard(slot))
        # Whichever comes first serves: a new slot, or one that another request is done with.
        waiter: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._start_slots_as_needed()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                self._release(waiter.result())
            raise

    def _usable(self, slot: Slot) -> bool:
        """Whether a slot may serve another request."""
        return slot.alive and not slot.spent and slot.fork_server not in self._outdated

    def _release(self, slot: Slot) -> None:
        """Hand a free slot to the next waiter, or else leave it idle.

        Discard one that must not serve again.
        """
        slot.relabel("")
        if self._supervisor.one_at_a_time and not (self._only and self._usable(self._only)):
            self._only = slot
            while self._idle:
                self._in_background(self._discard(self._idle.pop()))
        if not self._usable(slot) or self._only not in (None, slot):
            self._in_background(self._discard(slot))
        elif waiter := self._next_waiter():
            waiter.set_result(slot)
        else:
            self._idle.append(slot)

    def _next_waiter(self) -> asyncio.Future[Slot] | None:
        """Remove and return the oldest request that is still waiting for a slot."""
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                return waiter
        return None

    def _start_slots_as_needed(self) -> None:
        """Start a slot for each waiting request, unless the pool cannot have more."""
        while self._starting < len(self._waiting):
            is_full = self._supervisor.one_at_a_time or time.monotonic() < self._full_until
            # The first slot starts by itself, since its start may show that there can be no other.
            if (self._slots and is_full) or (self._starting and not self._slots):
                return
            self._starting += 1
            self._in_background(self._add_slot())

    async def _add_slot(self) -> None:
        """Start one slot and put it to use, or deal with its failure to start."""
        ended_before = self._slots_ended
        try:
            if slot := await self._start_slot():
                self._slots.add(slot)
                self._release(slot)
        except Exception as error:
            failure = error if isinstance(error, AttemptError) else AttemptError(repr(error))
            # A slot that has ended meanwhile may have been in the way, so this start is tried again.
            if not await self.allow_write(failure) and self._slots_ended == ended_before:
                self._start_failed(failure)
        finally:
            self._starting -= 1
        self._start_slots_as_needed()

    def _start_failed(self, failure: AttemptError) -> None:
        """Stop growing for a while if other slots work. Otherwise fail the waiting requests."""
        # A task may run once but not twice, as when it listens on a fixed port. That fails no rollout.
        if self._slots or self._starting > 1:
            self._full_until = time.monotonic() + FULL_SECONDS
            if self._slots:
                self._log(f"Keeping to {len(self._slots)} slots, because with one more {failure}")
            return
        while waiter := self._next_waiter():
            waiter.set_exception(failure)

    async def _start_slot(self) -> Slot | None:
        """Start a slot by a fork, or else by a new import. Return None if none is needed any more."""
        # The first import runs by itself, since it may fill caches that the others read.
        if not self._first_server_taken:
            server = self._first_server
            if server is None or (server.done() and (server.exception() or not server.result().alive)):
                server = self._first_server = asyncio.create_task(self._start_server())
            first = await asyncio.shield(server)
            if first.forks and not first.is_command:
                return await self._make_slot(first, fork=True)
            if not self._first_server_taken:
                self._first_server_taken = True
                return await self._make_slot(first, fork=False)
        async with self._imports:
            return await self._make_slot(await self._start_server(), fork=False) if self._waiting else None

    async def _start_server(self) -> ForkServer:
        """Start a fork server, and wait until it has imported the task."""
        async with self._started(ForkServer(self._workspace, str(next(self._numbers)), self._log)) as server:
            await server.start(self._import_seed)
        return server

    async def _make_slot(self, server: ForkServer, fork: bool) -> Slot:
        """Have a fork server fork a slot, or become one."""
        slot = Slot(server, str(next(self._numbers)), self._log, forked=fork)
        async with self._started(slot):
            await server.start_slot(slot)
        return slot

    @asynccontextmanager
    async def _started(self, process: P) -> AsyncIterator[P]:
        """Watch a process while the block starts it, and discard it if it fails or takes too long."""
        await process.connect()
        self._processes.add(process)
        try:
            async with self._supervisor.watching(process, run := Run()), run.time_limit(START_SECONDS):
                yield process
        except Exception as error:
            await self._discard(process)
            if isinstance(error, TimeoutError):
                raise AttemptError(f"the task did not start within {START_SECONDS} s") from None
            raise

    async def _discard(self, process: Process) -> None:
        """Stop a process and remove its folders."""
        await process.stop()
        self._processes.discard(process)
        if isinstance(process, Slot):
            if process in self._slots:
                self._slots.remove(process)
                self._slots_ended += 1
                self._full_until = 0
                self._start_slots_as_needed()
            if not process.forked:
                await self._discard(process.fork_server)
        await asyncio.to_thread(process.remove_folders)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine without waiting for it. `close` cancels it."""
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)
