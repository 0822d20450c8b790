"""Takes the worker's shared lock before the task does something that another rollout could notice.

That is: starting a process, binding a fixed port, opening a database, or writing outside its own temporary
folder other than by appending. Python announces each of these as an audit event.

Reading needs no lock. But a path that has changed may be halfway through another rollout's work, so its
reader borrows the lock for a moment, in which it may go on to write. A rollout whose reads went stale
runs again.
"""

import _posixsubprocess
import gc
import os
import re
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from .. import processes, worker_client
from ..models.calls import ONLY_READING
from ..wire import FILES_VARIABLE, SERVER_PORT_VARIABLE
from .files import (
    STAT_EVENT,
    STAT_RESULT_EVENT,
    Aspect,
    Reads,
    UnseenWrites,
    calling_file,
    content,
    entries,
    is_inside,
    open_for_writing,
    path_of,
    presence,
)

_STARTS_A_PROCESS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty"}
# For each event, which arguments are a path that it changes, and the folder that the path is relative to
_CHANGES = {
    "os.chmod": [(0, 2)],
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
}
_ASPECT_OF_EVENT = {STAT_EVENT: presence, "os.listdir": entries, "os.scandir": entries}
_OTHERS = {
    STAT_RESULT_EVENT,
    "open",
    "os.truncate",
    "shutil.rmtree",
    "sqlite3.connect",
    "socket.bind",
    "socket.connect",
    "fcntl.flock",
    "fcntl.lockf",
}
_EVENTS = {*_STARTS_A_PROCESS, *_CHANGES, *_ASPECT_OF_EVENT, *_OTHERS}
# They run a program such as `uname` to learn about the machine. Model clients do that on their first call.
_HARMLESS_STARTERS = {"platform", "uuid", "ctypes.util"}
# A loan checks only these, since a task may read thousands of files.
_RECENT_READS = 8
_NOT_FILES = ("/dev/null", "/dev/fd", "/dev/std", "/dev/tty", "/dev/urandom", "/proc/", "/sys/")


class SharingWatcher:
    """Takes the shared lock for one process: during its import, and then in the slot that it becomes."""

    def __init__(self, files: str) -> None:
        self._files = files
        self._thread = threading.local()
        self._listeners: weakref.WeakKeyDictionary[socket.socket, Any] = weakref.WeakKeyDictionary()
        self._reads = Reads()
        self._writes = UnseenWrites(files)
        self._has_lock = False
        self._watching = 0
        """The id of the process that is being watched. Its forks are not."""
        self._own_folder = ""

    def start(self, own_folder: str) -> None:
        """Install the audit hook, and begin to watch. Nothing under `own_folder` counts as shared."""

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and self._watching == os.getpid() and not hasattr(self._thread, "is_ours"):
                with self._unwatched():
                    if event == "socket.bind" and self._is_shared_address(arguments[1]):
                        self._note_listener(*arguments)
                    if not self._has_lock:
                        self._on_event(event, arguments)

        def fork_exec(*arguments: Any, unwatched: Any = _posixsubprocess.fork_exec) -> Any:
            hook("os.fork", ())  # multiprocessing starts its processes here, with no event.
            return unwatched(*arguments)

        sys.addaudithook(hook)
        _posixsubprocess.fork_exec = fork_exec
        self.begin_slot(own_folder)

    def end_import(self) -> None:
        """Stop watching until a slot begins, and forget the import's reads."""
        self._watching = 0
        self._reads.end_import()
        self._reads.forget()  # Now, and not in each fork, which would have to copy the pages to free them.

    def begin_slot(self, own_folder: str) -> None:
        """Watch this process as a slot, whose private temporary folder is `own_folder`."""
        self._watching, self._own_folder = os.getpid(), own_folder
        self.begin(has_lock=False)

    def begin(self, has_lock: bool) -> None:
        """Start a new run, which may hold the lock from its start."""
        self._has_lock = has_lock
        self._reads.forget()
        self._writes.begin()

    def end(self, thorough: bool) -> dict[str, str]:
        """Report what the ending request left open, any stale read, and any write by compiled code."""
        with self._unwatched():
            report = {"left_open": self._left_open()}
            if report["left_open"]:
                gc.collect()  # A connection that the task dropped without closing it is not in use.
                report["left_open"] = self._left_open()
            if not self._has_lock:
                # A `stat` is over at once, but a file may have changed while it was being read.
                report["stale_read"] = self._reads.changed(self._reads.paths, only=content)
                report["unseen_write"] = self._writes.found(thorough)
        return {name: fact.removeprefix(f"{self._files}/") for name, fact in report.items() if fact}

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Ignore this thread's audit events during the block, for our own use of files."""
        self._thread.is_ours = True
        try:
            yield
        finally:
            del self._thread.is_ours

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take the lock, or note a read, as an audit event calls for."""
        match event, arguments:
            case "open", (path, _, flags) if shared := self._shared(path):
                if flags & os.O_APPEND:
                    self._reads.ignore(shared)
                    self._writes.expect(shared)
                elif not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
                    self._read(shared, content)
                else:
                    self._take_lock(f"writes {shared}")
            case "open", (_, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
                self._writes.note_harmless_write()
            case _, (path,) if event in _ASPECT_OF_EVENT:
                if shared := self._checked_path(path):
                    self._read(shared, _ASPECT_OF_EVENT[event])
            case _, (path, is_there) if event == STAT_RESULT_EVENT:
                if shared := self._checked_path(path):
                    self._reads.confirm(shared, is_there)
            case "sqlite3.connect", (name,):
                self._on_database(os.fsdecode(name))
            case "socket.bind", (_, address) if self._is_shared_address(address):
                self._take_lock(f"listens on {_describe(address)}")
            case "socket.connect", (_, (_, port, *_)) if os.path.exists(_port_marker(port)):
                self._take_lock(f"connects to port {port}")  # Otherwise another rollout's server may answer.
            case "fcntl.flock" | "fcntl.lockf", (descriptor, *_):
                # Otherwise a rollout could hold the task's lock while it waits for ours, and deadlock.
                if shared := self._shared(path_of(descriptor)):
                    self._take_lock(f"locks {shared}")
            case "os.mkdir", (path, _, -1) if self._is_made_already(path):
                pass
            case "os.truncate" | "shutil.rmtree", (path, *_) if shared := self._shared(path):
                self._take_lock(f"writes {shared}")
            case _ if event in _CHANGES:
                for path, folder in _CHANGES[event]:
                    if arguments[folder] == -1 and (shared := self._shared(arguments[path])):
                        self._take_lock(f"writes {shared}")
            case _ if event in _STARTS_A_PROCESS:
                self._on_new_process()

    def _on_new_process(self) -> None:
        """Take the lock before a child process starts, unless it only asks about the machine."""
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if not callers & _HARMLESS_STARTERS:
            self._take_lock("starts a process")

    def _on_database(self, name: str) -> None:
        """Take the lock before a shared SQLite database is opened, unless it is opened read-only."""
        path, _, options = unquote(name[5:]).partition("?") if name.startswith("file:") else (name, "", "")
        if path in ("", ":memory:") or "mode=memory" in options or not (shared := self._shared(path)):
            self._writes.note_harmless_write()
        elif "mode=ro" in options or "immutable=1" in options:
            self._read(shared, content)
        else:
            self._take_lock(f"opens the database {shared}")

    def _checked_path(self, path: Any) -> str | None:
        """Return the shared path that the task's own code is checking. A library's checks give None."""
        is_path = path is None or isinstance(path, str | bytes | os.PathLike)
        if not is_path or not is_inside(calling_file(), self._files):
            return None
        return self._shared(path or ".")

    def _read(self, path: str, aspect: Aspect) -> None:
        """Note a read of a shared path.

        If the path has changed, first wait for the lock's holder to finish.
        """
        if ONLY_READING.get(None) is None:  # What we ask of its other routes is no part of the rollout.
            self._reads.note(path, aspect, if_changed=lambda: self._borrow_lock(path, even_if_free=False))

    def _is_made_already(self, folder: Any) -> bool:
        """Whether a folder that the task is making exists, once any holder of the lock has finished."""
        if (shared := self._shared(folder)) and not os.path.isdir(shared):
            self._borrow_lock(shared, even_if_free=True)
        if shared and os.path.isdir(shared):
            self._read(shared, presence)
        return os.path.isdir(folder)

    def _borrow_lock(self, path: str, *, even_if_free: bool) -> None:
        """Hold the lock for a moment, so that no other rollout is halfway through changing the path."""
        with self._revalidating([*self._reads.paths[-_RECENT_READS:], path]):
            worker_client.ask("loan", even_if_free=even_if_free)

    def _take_lock(self, reason: str) -> None:
        """Wait for the lock, which the run then holds to its end."""
        with self._revalidating(self._reads.paths):
            worker_client.ask("lock", reason=reason.replace(f"{self._files}/", ""))
        self._has_lock = True

    @contextmanager
    def _revalidating(self, paths: list[str]) -> Iterator[None]:
        """Tell the worker if any of the paths changed, after it was read, by the time the block ends."""
        raced = self._reads.changed(paths, just_read=True)  # The task may have seen either state.
        yield
        if not self._has_lock and (path := raced or self._reads.changed(paths)):
            worker_client.ask("stale_read", path=path.removeprefix(f"{self._files}/"))

    def _note_listener(self, listener: socket.socket, address: Any) -> None:
        """Remember a socket on a fixed address, and let other slots know that its port is in use."""
        self._listeners[listener] = address
        if isinstance(address, tuple):
            os.close(os.open(_port_marker(address[1]), os.O_CREAT, 0o600))

    def _shared(self, path: Any) -> str | None:
        """Return a file's real path, or None if no other rollout has a use for it."""
        if isinstance(path, int) or "__pycache__" in (named := os.fsdecode(path)):
            return None
        if named.startswith(_NOT_FILES) or (real := os.path.realpath(named)).startswith(_NOT_FILES):
            return None
        return None if is_inside(real, self._own_folder) else real

    def _is_shared_address(self, address: Any) -> bool:
        """Whether a socket's address is one that another rollout could use too."""
        if isinstance(address, tuple):
            return bool(address[1])
        return bool(address) and (os.fsdecode(address).startswith("\0") or bool(self._shared(address)))

    def _left_open(self) -> str | None:
        """Name a port, process or shared file that this process still has open, or return None."""
        for listener, address in self._listeners.items():
            if listener.fileno() != -1:
                return _describe(address)
        if processes.running_children():
            return "a process"
        return next(filter(None, map(self._shared, open_for_writing())), None)


def _port_marker(port: int) -> str:
    """Return the path of a file that exists once some slot has listened on the port."""
    return worker_client.note_path(f"port-{port}")


def _describe(address: Any) -> str:
    """Name a socket's address for a message: `port 8000`, or a Unix socket's path."""
    return f"port {address[1]}" if isinstance(address, tuple) else repr(os.fsdecode(address))


class CommandFiles:
    """Watches the files of a server in any language, from outside. Create it before the server starts."""

    def __init__(self, files: str) -> None:
        self._files = files
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(files) for name in names)
        self._too_large_to_copy = {path: content(path) for path in paths if os.path.islink(path)}

    def report(self) -> dict[str, str]:
        """Report a change to a file that was too large to copy, and a shared file left open for writing."""
        before = self._too_large_to_copy
        self._too_large_to_copy = now = {path: content(path) for path in before}
        kept = (path for pid in processes.descendants(os.getpid()) for path in _being_written(pid))
        own = self._files, os.environ["TMPDIR"]
        report = {
            "unseen_write": next((path for path in now if now[path] != before[path]), None),
            "left_open": next(
                (path for path in kept if not any(is_inside(path, each) for each in own)), None
            ),
        }
        return {name: path.removeprefix(f"{self._files}/") for name, path in report.items() if path}


class CommandWatcher(SharingWatcher):
    """Takes the shared lock from inside a Python server, when it uses a fixed path or port.

    The server is not told where rollouts begin and end. So it asks each time, and does not track its reads.
    """

    def _read(self, path: str, aspect: Aspect) -> None:
        pass

    def _on_new_process(self) -> None:
        """Do nothing, since a child normally works in the server's own copy of the files."""

    def _take_lock(self, reason: str) -> None:
        worker_client.ask("lock", reason=reason)

    def _shared(self, path: Any) -> str | None:
        shared = super()._shared(path)
        return None if shared is None or is_inside(shared, self._files) else shared

    def _is_shared_address(self, address: Any) -> bool:
        is_own = isinstance(address, tuple) and str(address[1]) == os.environ.get(SERVER_PORT_VARIABLE)
        return not is_own and super()._is_shared_address(address)


def watch_this_server() -> None:
    """Start a `CommandWatcher`. Each Python process of a command calls this as it starts."""
    if worker_client.is_open():
        CommandWatcher(os.environ[FILES_VARIABLE]).start(own_folder=os.environ.get("TMPDIR", os.devnull))


def _being_written(pid: int) -> Iterator[str]:
    """Yield the files that a process has open for writing, less logs and empty lock files."""
    for descriptor in processes.listing(f"/proc/{pid}/fd"):
        found = re.search(rb"flags:\s*([0-7]+)", processes.read(f"/proc/{pid}/fdinfo/{descriptor}"))
        flags = int(found[1], 8) if found else 0
        if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
            with suppress(OSError):
                if os.path.isfile(path := os.readlink(f"/proc/{pid}/fd/{descriptor}")) and os.path.getsize(
                    path
                ):
                    yield path
