"""Takes the worker's one turn before the task does something that another rollout could notice.

That is: starting a process, binding a fixed port, opening a database, or writing outside its own temporary
folder other than by appending. Python announces each of these as an audit event.

Reading needs no turn. But a path that has changed may be halfway through another rollout's work, so its
reader borrows the turn, and keeps it by going on to write. A rollout whose reads went stale runs again.
"""

import _posixsubprocess
import gc
import os
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from .. import line, processes
from ..models.calls import ONLY_READING
from .files import (
    Aspect,
    Reads,
    UnseenWrites,
    content,
    entries,
    is_inside,
    open_for_writing,
    path_of,
    presence,
)
from .looks import LOOK_EVENT, SEEN_EVENT, looking_file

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
_LOOKS = {LOOK_EVENT: presence, "os.listdir": entries, "os.scandir": entries}
_OTHERS = {
    SEEN_EVENT,
    "open",
    "os.truncate",
    "shutil.rmtree",
    "sqlite3.connect",
    "socket.bind",
    "socket.connect",
    "fcntl.flock",
    "fcntl.lockf",
}
_EVENTS = {*_STARTS_A_PROCESS, *_CHANGES, *_LOOKS, *_OTHERS}
# They run a program such as `uname` to learn about the machine. Model clients do that on their first call.
_HARMLESS_STARTERS = {"platform", "uuid", "ctypes.util"}
# A loan checks only these, since a task may read thousands of files.
_RECENT_READS = 8
_NOT_FILES = ("/dev/null", "/dev/fd", "/dev/std", "/dev/tty", "/dev/urandom", "/proc/", "/sys/")


class Sharing:
    """Watches one process: first the import, and then the slot that it becomes."""

    def __init__(self, files: str) -> None:
        self._files = files
        self._thread = threading.local()
        self._listeners: weakref.WeakKeyDictionary[socket.socket, Any] = weakref.WeakKeyDictionary()
        self._reads = Reads()
        self._writes = UnseenWrites(files)
        self._has_turn = False
        self._watching = 0
        """The id of the process that is being watched. Its forks are not."""
        self._own_folder = ""

    def start(self, own_folder: str) -> None:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and self._watching == os.getpid() and not hasattr(self._thread, "is_ours"):
                with self._unwatched():
                    if event == "socket.bind" and self._is_shared_address(arguments[1]):
                        self._note_listener(*arguments)
                    if not self._has_turn:
                        self._see(event, arguments)

        def fork_exec(*arguments: Any, unwatched: Any = _posixsubprocess.fork_exec) -> Any:
            hook("os.fork", ())  # multiprocessing starts its processes here, with no event.
            return unwatched(*arguments)

        sys.addaudithook(hook)
        _posixsubprocess.fork_exec = fork_exec
        self.begin_slot(own_folder)

    def end_import(self) -> None:
        self._watching = 0
        self._reads.settle()
        self._reads.forget()  # Now, and not in each fork, which would have to copy the pages to free them.

    def begin_slot(self, own_folder: str) -> None:
        self._watching, self._own_folder = os.getpid(), own_folder
        self.begin(has_turn=False)

    def begin(self, has_turn: bool) -> None:
        self._has_turn = has_turn
        self._reads.forget()
        self._writes.begin()

    def end(self, thorough: bool) -> dict[str, str]:
        """What the worker should know of the request that is ending."""
        with self._unwatched():
            report = {"left_open": self._left_open()}
            if report["left_open"]:
                gc.collect()  # A connection that the task dropped without closing it is not in use.
                report["left_open"] = self._left_open()
            if not self._has_turn:
                # A look is over at once, but a file may have changed while it was being read.
                report["stale_read"] = self._reads.changed(self._reads.paths, only=content)
                report["unseen_write"] = self._writes.found(thorough)
        return {name: fact.removeprefix(f"{self._files}/") for name, fact in report.items() if fact}

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For our own look around. The task's other threads are still watched."""
        self._thread.is_ours = True
        try:
            yield
        finally:
            del self._thread.is_ours

    def _see(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "open", (path, _, flags) if shared := self._shared(path):
                if flags & os.O_APPEND:
                    self._reads.ignore(shared)
                    self._writes.expect(shared)
                elif not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
                    self._read(shared, content)
                else:
                    self._take_turn(f"writes {shared}")
            case "open", (_, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
                self._writes.excuse()
            case _, (path,) if event in _LOOKS:
                if shared := self._looked_at(path):
                    self._read(shared, _LOOKS[event])
            case _, (path, is_there) if event == SEEN_EVENT:
                if shared := self._looked_at(path):
                    self._reads.confirm(shared, is_there)
            case "sqlite3.connect", (name,):
                self._connect(os.fsdecode(name))
            case "socket.bind", (_, address) if self._is_shared_address(address):
                self._take_turn(f"listens on {_describe(address)}")
            case "socket.connect", (_, (_, port, *_)) if os.path.exists(_port_note(port)):
                self._take_turn(f"connects to port {port}")  # Otherwise another rollout's server may answer.
            case "fcntl.flock" | "fcntl.lockf", (descriptor, *_):
                # Otherwise a rollout could hold the task's lock while it waits for the turn, and deadlock.
                if shared := self._shared(path_of(descriptor)):
                    self._take_turn(f"locks {shared}")
            case "os.mkdir", (path, _, -1) if self._is_made_already(path):
                pass
            case "os.truncate" | "shutil.rmtree", (path, *_) if shared := self._shared(path):
                self._take_turn(f"writes {shared}")
            case _ if event in _CHANGES:
                for path, folder in _CHANGES[event]:
                    if arguments[folder] == -1 and (shared := self._shared(arguments[path])):
                        self._take_turn(f"writes {shared}")
            case _ if event in _STARTS_A_PROCESS:
                self._start_a_process()

    def _start_a_process(self) -> None:
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if not callers & _HARMLESS_STARTERS:
            self._take_turn("starts a process")

    def _connect(self, name: str) -> None:
        path, _, options = unquote(name[5:]).partition("?") if name.startswith("file:") else (name, "", "")
        if path in ("", ":memory:") or "mode=memory" in options or not (shared := self._shared(path)):
            self._writes.excuse()
        elif "mode=ro" in options or "immutable=1" in options:
            self._read(shared, content)
        else:
            self._take_turn(f"opens the database {shared}")

    def _looked_at(self, path: Any) -> str | None:
        """Libraries look at many paths of their own, so only the task's looks count."""
        is_path = path is None or isinstance(path, str | bytes | os.PathLike)
        if not is_path or not is_inside(looking_file(), self._files):
            return None
        return self._shared(path or ".")

    def _read(self, path: str, aspect: Aspect) -> None:
        if ONLY_READING.get(None) is None:  # What we ask of its other routes is no part of the rollout.
            self._reads.note(path, aspect, if_news=lambda: self._borrow_turn(path, even_if_free=False))

    def _is_made_already(self, folder: Any) -> bool:
        """Then making it is only a look. That is so too if another rollout makes it while we wait."""
        if (shared := self._shared(folder)) and not os.path.isdir(shared):
            self._borrow_turn(shared, even_if_free=True)
        if shared and os.path.isdir(shared):
            self._read(shared, presence)
        return os.path.isdir(folder)

    def _borrow_turn(self, path: str, *, even_if_free: bool) -> None:
        with self._checking([*self._reads.paths[-_RECENT_READS:], path]):
            line.ask("loan", even_if_free=even_if_free)

    def _take_turn(self, reason: str) -> None:
        with self._checking(self._reads.paths):
            line.ask("turn", reason=reason.replace(f"{self._files}/", ""))
        self._has_turn = True

    @contextmanager
    def _checking(self, paths: list[str]) -> Iterator[None]:
        """That what the rollout has read still holds after a wait."""
        raced = self._reads.changed(paths, just_read=True)  # The task may have seen either state.
        yield
        if not self._has_turn and (path := raced or self._reads.changed(paths)):
            line.ask("stale_read", path=path.removeprefix(f"{self._files}/"))

    def _note_listener(self, listener: socket.socket, address: Any) -> None:
        self._listeners[listener] = address
        if isinstance(address, tuple):
            os.close(os.open(_port_note(address[1]), os.O_CREAT, 0o600))

    def _shared(self, path: Any) -> str | None:
        """The file's real path, unless no other rollout has a use for it."""
        if isinstance(path, int) or "__pycache__" in (named := os.fsdecode(path)):
            return None
        if named.startswith(_NOT_FILES) or (real := os.path.realpath(named)).startswith(_NOT_FILES):
            return None
        return None if is_inside(real, self._own_folder) else real

    def _is_shared_address(self, address: Any) -> bool:
        if isinstance(address, tuple):
            return bool(address[1])
        return bool(address) and (os.fsdecode(address).startswith("\0") or bool(self._shared(address)))

    def _left_open(self) -> str | None:
        for listener, address in self._listeners.items():
            if listener.fileno() != -1:
                return _describe(address)
        if processes.running_children():
            return "a process"
        return next(filter(None, map(self._shared, open_for_writing())), None)


def _port_note(port: int) -> str:
    """It exists once some slot has listened on the port."""
    return line.note_path(f"port-{port}")


def _describe(address: Any) -> str:
    return f"port {address[1]}" if isinstance(address, tuple) else repr(os.fsdecode(address))
