"""The task's processes, as the worker sees them: fork servers and slots. Their own code is `runtime.slot`."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from synth_deploy.contract.limits import MAX_RESULT_BYTES, RefusalError
from synth_deploy.contract.routes import RolloutRoutes
from synth_deploy.runtime.messages import Request, Response
from synth_deploy.runtime.slot import wire
from synth_deploy.runtime.slot.processes import kill_trees, prctl
from synth_deploy.runtime.worker.run import AttemptError, Run
from synth_deploy.runtime.worker.workspace import Workspace, save_written_files

_LONGEST_LINE = 64 * 1024
_LAUNCH = "from _slot.main import main; main()"
_PR_SET_DUMPABLE = 4


Log = Callable[[str], None]

_to_kill: deque[tuple[int, str]] = deque()
_killing = threading.Lock()


def _kill_queued() -> None:
    """Kill all the queued process trees at once, since finding a tree means reading all of /proc."""
    with _killing:
        if markers := dict(_to_kill.popleft() for _ in range(len(_to_kill))):
            kill_trees(markers)


class Process:
    """A fork server or a slot: its socket, its output, and a pipe that kills it if the worker dies."""

    def __init__(self, marker: Path, tmp: Path, log: Log) -> None:
        self.marker = marker
        """Its own folder, whose name also marks the processes that it starts."""
        self.tmp = tmp
        self.label = ""
        self.pid = 0
        self.run = Run()
        """Its current run, or its last one."""
        self.missing_variables: set[str] = set()
        self.spent = False
        """It left processes behind or lost its server, so it should not serve again."""
        self.has_own_packages = False
        """It runs on a writable copy of the packages, so another copy would mend no failure to write."""
        self.reap: Callable[[], Awaitable[int | None]] | None = None
        self._log = log
        self._socket, theirs = socket.socketpair()
        self._output, output = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self.child_fds = [theirs.detach(), output, lifeline]
        self._partial = b""
        self._tail: deque[str] = deque(maxlen=15)
        self._stopping: asyncio.Task[int | None] | None = None

    async def connect(self) -> None:
        """Start reading the process's socket and output."""
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket.dup(), limit=2**20)

    def close_child_fds(self) -> None:
        """Close our copies of the descriptors that belong to the child."""
        while self.child_fds:
            os.close(self.child_fds.pop())

    @property
    def alive(self) -> bool:
        return self._stopping is None and not self._reader.at_eof()

    def send(self, head: dict[str, Any], body: bytes = b"") -> None:
        self._writer.write(wire.frame(head, body))

    async def receive(self) -> tuple[dict[str, Any], bytes]:
        """Wait for the process's next message, and note what it reports. Raise if it failed or died."""
        if (message := await wire.read_frame(self._reader)) is None:
            raise self._death_error(await self.stop())
        self._read_output()
        head = message[0]
        if seen := head.get("seen"):
            self.spent = head.get("spent", False)
            self.missing_variables.update(seen.pop("missing_variables"))
            self.run.seen |= {"left_open": ""} | seen  # Only what is open at the end matters.
        if "error" in head:
            raise AttemptError(
                head["error"], unwritable=None if self.has_own_packages else head.get("unwritable")
            )
        return message

    async def stop(self, grace: float = 0) -> int | None:
        """Kill the process and all that it started, after `grace` seconds to exit. Return its exit code."""
        return await asyncio.shield(self.begin_stop(grace))

    def begin_stop(self, grace: float = 0) -> asyncio.Task[int | None]:
        """Start stopping the process, unless that has begun. Return the task that does it."""
        self._stopping = self._stopping or asyncio.create_task(self._stop(grace))
        return self._stopping

    def remove_folders(self) -> None:
        for folder in (self.marker, self.tmp):
            shutil.rmtree(folder, ignore_errors=True)

    async def _stop(self, grace: float) -> int | None:
        """Kill the process, log the rest of its output, and close our ends of its socket and pipes."""
        self.close_child_fds()
        if grace:  # The task's shutdown hooks run when its socket closes.
            with suppress(OSError, RuntimeError, TimeoutError):
                self._writer.write_eof()
                await asyncio.wait_for(self._reader.read(), grace)
        if self.pid:
            _to_kill.append((self.pid, str(self.marker)))
            await asyncio.to_thread(_kill_queued)
        code = await self.reap() if self.reap else None
        self._read_output()
        self._log_line(self._partial)
        asyncio.get_running_loop().remove_reader(self._output)
        self._writer.close()
        self._socket.close()
        os.close(self._output)
        os.close(self._lifeline)
        self._output = -1
        return code

    def _death_error(self, code: int | None) -> AttemptError:
        """Return the error that says how the process died, with its last output."""
        if code is None:
            how = "ended"
        elif code >= 0:
            how = f"exited with code {code}"
        else:
            name = (
                signal.Signals(-code).name
                if -code in signal.Signals.__members__.values()
                else f"signal {-code}"
            )
            how = f"was killed by {name}" + (" (often a lack of memory)" if -code == signal.SIGKILL else "")
        output = "".join(f"\n{line}" for line in self._tail)
        cause = f"the task's process {how}" + (f". Its last output:{output}" if output else "")
        return AttemptError(cause, killed=code == -signal.SIGKILL)

    def _read_output(self) -> None:
        """Log the whole lines that the process has printed since the last call."""
        try:
            chunk = os.read(self._output, 2**16)
        except OSError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(self._output)
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        if len(self._partial) > _LONGEST_LINE:
            lines.append(self._partial)
            self._partial = b""
        for line in lines:
            self._log_line(line)

    def _log_line(self, line: bytes) -> None:
        """Log a line of output under the current label, and remember it in case the process dies."""
        if text := line.decode(errors="replace").rstrip():
            self._tail.append(text)
            self._log(f"[{self.label}] {text}" if self.label else text)

    def relabel(self, label: str) -> None:
        """Log the process's output from now on under another label, such as a rollout's id."""
        self._log_line(self._partial)
        self._partial = b""
        self._tail.clear()
        self.label = label


class Slot(Process):
    """A process with the task loaded. It serves one request at a time."""

    def __init__(self, server: "ForkServer", name: str, log: Log, *, forked: bool) -> None:
        super().__init__(server.marker / name, server.tmp.with_name(name), log)
        self.fork_server = server
        self.forked = forked
        self.waits_file = Path(server.reads).with_name(f"waits-{name}")
        self.has_own_packages = server.has_own_packages
        self._last_served: Run | None = None

    async def request(self, request: Request, *, has_lock: bool) -> Response:
        """Have the task answer a request as part of the current run."""
        facts = {"has_lock": has_lock, "is_rollout": bool(self.run.attempt), "is_trial": self.run.is_trial}
        facts["is_first"], self._last_served = self.run is not self._last_served, self.run
        self.send(request.head() | facts, request.body)
        return _response(*await self.receive())

    async def read(self, request: Request, *, stream_seconds: float, has_ended: bool) -> Response:
        """Have the task answer a request beside whatever the slot is doing. It may make no model call."""
        reader, writer = await asyncio.open_unix_connection(
            self.fork_server.reads.format(pid=self.pid), limit=2**20
        )
        with closing(writer):
            facts = {"stream_seconds": stream_seconds, "has_ended": has_ended}
            writer.write(wire.frame(request.head() | facts, request.body))
            head, body = await wire.read_frame(reader) or ({"error": "the task's process ended"}, b"")
        if head.get("calls_a_model"):
            raise RefusalError(501, "the task calls a model to answer it, which nobody had asked for")
        if "error" in head:
            raise RefusalError(500, head["error"])
        return _response(head, body)

    def remove_folders(self) -> None:
        super().remove_folders()
        self.waits_file.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            os.remove(self.fork_server.reads.format(pid=self.pid))

    async def usage(self) -> dict[str, Any]:
        """Ask the slot for the CPU time and memory that it has used so far."""
        self.send({"usage": True})
        return (await self.receive())[0]


def _response(head: dict[str, Any], body: bytes) -> Response:
    """Turn a slot's reply into a `Response`, refusing one that was too large."""
    if head.get("too_large"):
        raise RefusalError(502, f"the task's answer is larger than the limit of {MAX_RESULT_BYTES >> 20} MiB")
    return Response(head["status"], [(name, value) for name, value in head["headers"]], body)


class ForkServer(Process):
    """A process that has imported the task. It forks slots, or becomes one."""

    def __init__(self, workspace: Workspace, name: str, log: Log) -> None:
        super().__init__(workspace.root / name, workspace.tmp / name, log)
        self.has_own_packages = workspace.has_copied_packages
        self.forks = False
        self.is_command = bool(workspace.source.spec.command)
        self.default_mode = "sync"
        self.rollout_routes: RolloutRoutes | None = None
        """None if its app does not list its routes."""
        self.reads = str(workspace.socket_path.with_name("{pid}"))
        """Where each of its slots listens for reads."""
        self._workspace = workspace
        self._asking = asyncio.Lock()

    async def start(self, import_seed: str) -> None:
        """Launch the process, and wait until it has imported the task."""
        workspace = self._workspace
        files = await asyncio.to_thread(workspace.files_for, self.marker)
        self.tmp.mkdir(mode=0o700, parents=True)
        config = {
            "spec": asdict(workspace.source.spec),
            "files": str(files),
            "import_seed": import_seed,
            "marker": str(self.marker),
            "tmp": str(self.tmp),
            "locks": str(workspace.root / "ports"),
            "max_bytes": MAX_RESULT_BYTES,
            "fds": self.child_fds,
        }
        child = subprocess.Popen(
            [workspace.venv.python, "-P", "-c", _LAUNCH, json.dumps(config)],
            cwd=files / workspace.source.spec.cwd,
            env=workspace.environment(files, self.tmp, self.marker),
            stdin=subprocess.DEVNULL,
            stdout=self.child_fds[1],
            stderr=self.child_fds[1],
            pass_fds=self.child_fds,
            start_new_session=True,
        )
        self.pid, self.reap = child.pid, lambda: asyncio.to_thread(child.wait)
        self.close_child_fds()
        ready, _ = await self.receive()
        self.forks, self.default_mode = ready["no_fork"] is None, ready["default_mode"]
        self.rollout_routes = None if ready["routes"] is None else RolloutRoutes.among(ready["routes"])
        if not self.forks:
            self._log(f"This slot imported the task afresh, because {ready['no_fork']}.")

    def remove_folders(self) -> None:
        save_written_files(self._workspace.root, self.marker.name)
        super().remove_folders()

    async def start_slot(self, slot: Slot) -> None:
        """Fork a process for the slot, or become it, and wait until the task has started in it."""
        order = {"slot": str(slot.marker), "tmp": str(slot.tmp), "forked": slot.forked}
        order["waits"] = str(slot.waits_file)
        order["reads"] = self.reads if self.rollout_routes != RolloutRoutes() else None
        slot.pid = (await self._ask(order, slot.child_fds))["pid"]
        slot.close_child_fds()
        slot.reap = (lambda: self._exit_code(slot.pid)) if slot.forked else self.stop
        await slot.receive()

    async def _exit_code(self, pid: int) -> int | None:
        """Have the fork server reap one of its slots, and return that slot's exit code."""
        with suppress(AttemptError):
            code: int = (await self._ask({"reap": pid}, []))["code"]
            return code
        return None

    async def _ask(self, head: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        """Send the fork server one order, and return its reply."""
        async with self._asking:
            if not self.alive:
                raise AttemptError("the process that holds the imported task has ended")
            with suppress(ConnectionError):  # `receive` then says how it died.
                socket.send_fds(self._socket, [wire.frame(head)], fds)
            return (await self.receive())[0]


def hide_environment() -> None:
    """Hide the worker's environment and memory from the task, unless the task runs as root."""
    prctl(_PR_SET_DUMPABLE, 0)
