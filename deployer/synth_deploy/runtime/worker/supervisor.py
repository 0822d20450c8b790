"""Answers what one revision's processes ask for while they run, and judges what they report."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from synth_deploy.contract.json_values import Json
from synth_deploy.contract.limits import RefusalError
from synth_deploy.runtime.deployment import withheld_message
from synth_deploy.runtime.worker.models.calls import NOTICEABLE_SECONDS, ModelCalls, gave_up
from synth_deploy.runtime.worker.processes import Process
from synth_deploy.runtime.worker.run import AttemptError, FinalError, Run, SlotConnection, VoidError
from synth_deploy.runtime.worker.sharing import Cores, SharedLock
from synth_deploy.runtime.worker.workspace import Workspace


@dataclass(frozen=True)
class Machine:
    """What all of a worker's revisions share."""

    lock: SharedLock
    cores: Cores


class Supervisor:
    """Grants the lock, follows model calls, and decides whether a run's result may stand."""

    def __init__(
        self, workspace: Workspace, machine: Machine, models: ModelCalls, log: Callable[[str], None]
    ) -> None:
        self.one_at_a_time: str | None = None
        """Why the task needs a single slot, which holds the lock for the whole of each request."""
        self.missing_variables: set[str] = set()
        self.lock = machine.lock
        self._cores = machine.cores
        self._workspace = workspace
        self._models = models
        self._log = log
        self._runs: dict[str, Run] = {}
        self._marker_of_session: dict[str, str] = {}
        """A child that lost its slot's marker gives its session's id, which is the slot's pid."""
        self._first_stale_at: dict[str, float] = {}
        self._callers: dict[Run, dict[SlotConnection, asyncio.Task[object]]] = {}

    async def start(self) -> None:
        """Listen on the socket to which the task's processes connect."""
        self._server = await asyncio.start_unix_server(
            self._answer, self._workspace.socket_path, limit=2**20, backlog=1024
        )

    def close(self) -> None:
        self._server.close()

    @asynccontextmanager
    async def watching(self, process: Process, run: Run) -> AsyncIterator[None]:
        """Supervise a run in a process during the block. Raise any verdict in place of how it ended."""
        spec = self._workspace.source.spec

        def may_have_children() -> bool:
            return bool(spec.command or spec.independent or self.lock.held_by(run))

        self._runs[str(process.marker)] = process.run = run
        self._marker_of_session[str(process.pid)] = str(process.marker)
        run.interrupt = process.begin_stop
        try:
            with self._cores.shared_by(run, lambda: process.pid, may_have_children):
                if self.one_at_a_time and not spec.independent:
                    await self.lock.take(run, self.one_at_a_time)
                yield
        except (AttemptError, RefusalError, TimeoutError) as error:
            if isinstance(error, TimeoutError):  # The task is still at work.
                await process.stop()
            if not await self._judge(process, run, has_result=False):
                raise
        except BaseException:
            await process.stop()
            raise
        else:
            await self._judge(process, run, has_result=True)
        finally:
            await self._leave(process, run)
        if run.verdict:
            raise run.verdict

    async def _leave(self, process: Process, run: Run) -> None:
        """Stop watching a run, and release the lock if it holds it."""
        del self._runs[str(process.marker)]
        self._marker_of_session.pop(str(process.pid), None)
        try:
            # What it left running must be gone before another run gets the lock.
            if process.spent or not process.alive:
                await process.stop()
        finally:
            self.lock.leave(run)

    async def _judge(self, process: Process, run: Run, has_result: bool) -> AttemptError | None:
        """Check what a finished run reported about variables, model calls and files. Return any verdict."""
        if open_calls := self._callers.get(run):
            for caller in open_calls:
                caller.stop_listening()
            await asyncio.wait(open_calls.values(), timeout=1)

        self.missing_variables |= process.missing_variables
        if withheld := sorted(process.missing_variables.intersection(self._workspace.source.spec.withheld)):
            run.end(FinalError(withheld_message(withheld[0]), error={"code": "variable_withheld"}))
            process.spent = True  # It may have cached a default in the variable's place.
        self._models.judge(run, has_result)
        if self.lock.others_held_it_during(run):
            self._judge_read(run, run.seen.get("stale_read"))
        elif (path := run.seen.get("unseen_write")) and not self.lock.held_by(run):
            if len(self._runs) > 1:
                run.void(VoidError(f"another rollout may have used {path} too"))
            is_command = self._workspace.source.spec.command
            how = ", which is too large to copy" if is_command else " from compiled code"
            self._go_one_at_a_time(f"writes {path}{how}", run)
        if (left := run.seen.get("left_open")) and not process.spent:
            self._go_one_at_a_time(f"keeps {left} open", run)
        return run.verdict

    def _judge_read(self, run: Run, path: str | None) -> None:
        """Void an attempt that read a path which another rollout then changed."""
        if path and run.attempt and self.lock.others_held_it_during(run):
            run.void(VoidError(f"another rollout changed {path} after this one had read it"))
            # A cache changes once. A path that goes on changing would waste attempts for good.
            if run.began_at > self._first_stale_at.setdefault(path, time.monotonic()):
                self._go_one_at_a_time(f"reads {path}, which other rollouts change", run)

    def _go_one_at_a_time(self, reason: str, because_of: Run) -> None:
        """Run this task's rollouts one at a time from now on, and void the others that are running."""
        if self.one_at_a_time:
            return
        self.one_at_a_time = reason
        self._log(f"Rollouts run one at a time in this worker, because the task {reason}.")
        for run in self._runs.values():
            if run is not because_of and not self.lock.held_by(run):
                run.void(VoidError(f"it ran beside others, and the task {reason}"))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection from a process of the task."""
        caller = SlotConnection(reader, writer)
        try:
            if message := await caller.receive():
                await self._serve(caller, *message)
        finally:
            caller.close()

    async def _serve(self, caller: SlotConnection, head: Json, body: bytes) -> None:
        """Act on a process's message, such as a model call or a request for the lock, and answer it."""
        # Between requests, a thread of the task may still ask. It holds the lock only for a moment.
        marker: str = self._marker_of_session.get(head["from"]) or head["from"]
        is_between = marker not in self._runs
        run = Run() if is_between else self._runs[marker]
        match head["matter"]:
            case "model_call":
                await self._follow_call(run, caller, head, body)
            case "no_connection":
                self._models.note_no_connection(run, head)
            case "cached_answer":
                run.calls.used_a_cache = True
            case "model_key":
                self._models.keys_read.add(head["name"])
            case "python_socket":
                self._models.python_sockets.add(head["name"])
            case "lock":
                with run.waiting():
                    await self.lock.take(run, head["reason"])
                    await self._cores.wait_for_a_core()
            case "loan" if head["even_if_free"] or self.lock.is_wanted:
                with run.waiting():
                    await self.lock.take(run)
            case "stale_read":
                self._judge_read(run, head["path"])
                if isinstance(run.verdict, VoidError):
                    await caller.next  # It must not go on to write what it worked out from that file.
            case "gave_up" if run.waited > NOTICEABLE_SECONDS:
                run.void(gave_up())
            case "fail":
                run.end(FinalError(head["cause"], error=head["error"]))
        if is_between:
            self.lock.leave(run)
        caller.answer(False)

    async def _follow_call(self, run: Run, caller: SlotConnection, head: Json, body: bytes) -> None:
        """Follow a model call to its end, and list it among the run's open calls meanwhile."""
        callers = self._callers.setdefault(run, {})
        callers[caller] = call = asyncio.create_task(self._models.follow(run, caller, head, body))
        try:
            await call
        finally:
            del callers[caller]
            if not callers:
                del self._callers[run]
