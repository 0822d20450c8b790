"""Starts Python programs as forks of a process that has done their imports, which are most of their cost."""

import atexit
import json
import os
import re
import select
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# The interpreter and C libraries read these, unseen by `os.environ`.
_READ_AT_START = re.compile("PYTHON(?!_VERSION)|LANG|LC_|LD_|TZ|SSL_")


class Parent:
    """An interpreter that has imported `modules`."""

    def __init__(self, python, modules, env):
        self._env = env
        self.orders, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", Path(__file__).with_name("server.py"), *modules],
                env=env,
                cwd="/",
                stdin=theirs,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,  # It must outlast a Ctrl-C, to clean up after it.
            )
        with self.orders.makefile() as reader:
            said = reader.readline()
        assert said.startswith("["), f"The imports printed what no fork would show: {said}"
        self._read_by_imports = json.loads(said)
        atexit.register(self._close)

    def suits(self, env):
        """Whether a fresh process with these variables would have started and imported as this one did."""
        read_at_start = (name for name in env | self._env if _READ_AT_START.match(name))
        return all(env.get(name) == self._env.get(name) for name in (*read_at_start, *self._read_by_imports))

    def fork(self, code, argv, *, env, cwd, stdin, stdout, stderr):
        """Run `code` as the main program. The streams are file descriptors."""
        return Fork(self.orders, code, argv, env, cwd, [stdin, stdout, stderr])

    def fork_with_pipes(self, code, argv, *, env, cwd):
        """Its `stdin`, `stdout` and `stderr` are open as text."""
        (stdin, keys), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        fork = self.fork(code, argv, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr)
        for fd in (stdin, stdout, stderr):
            os.close(fd)
        fork.stdin, fork.stdout, fork.stderr = os.fdopen(keys, "w"), os.fdopen(out), os.fdopen(err)
        return fork

    def run(self, code, argv, *, env, cwd, input, timeout):
        """As `subprocess.run` with its output captured as text."""
        fork = self.fork_with_pipes(code, argv, env=env, cwd=cwd)
        stdout, stderr = fork.communicate(input, timeout)
        return subprocess.CompletedProcess(argv, fork.returncode, stdout, stderr)

    def _close(self):
        self.orders.close()
        self._process.wait()


def _read_to_the_end(pipe):
    with pipe:
        return pipe.read()


class Fork:
    """Orders a fork, and then answers as a `subprocess.Popen` does. `fds` begins with its streams."""

    stdin = stdout = stderr = None

    def __init__(self, orders, code, args, env, cwd, fds):
        line, theirs = socket.socketpair()
        order = {"code": code, "argv": args, "env": env, "cwd": os.path.abspath(cwd)}
        with line, theirs:
            line.sendall(json.dumps(order, default=os.fspath).encode() + b"\n")
            socket.send_fds(orders, [b"."], [theirs.fileno(), *fds])
            self._line = line.makefile("rb", buffering=0)
        self.args, self.pid, self.returncode = args, int(self._line.readline()), None
        self._reading = threading.Lock()

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._line, select.POLLIN)
            if not waiting.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reading:
                if self.returncode is None:
                    self.returncode = int(self._line.read())
        return self.returncode

    def communicate(self, input="", timeout=None):
        """Unlike `Popen`, it kills a process that runs out of time. With no pipes, it works at exit too."""
        with ThreadPoolExecutor() as readers:
            try:
                texts = [
                    pipe and readers.submit(_read_to_the_end, pipe) for pipe in (self.stdout, self.stderr)
                ]
                if self.stdin and not self.stdin.closed:
                    with suppress(BrokenPipeError), self.stdin:
                        if input:
                            self.stdin.write(input)
                self.wait(timeout)
                return tuple(text and text.result() for text in texts)
            finally:
                self.kill()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
