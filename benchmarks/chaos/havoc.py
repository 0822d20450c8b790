"""The faults, on each platform."""

import itertools
import random
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

STORE_FAILURES = 0.05
REPEATS = 0.1


class LocalTarget:
    """Two servers on one database. Each is a gateway and a worker, and either may be handed any rollout."""

    def __init__(self, deployed):
        deployed.stop()
        self._folder = deployed.site.home / "state/local" / deployed.name
        self._env = deployed.site.env
        self._listeners = [socket.create_server(("127.0.0.1", 0), backlog=2048) for _ in range(2)]
        self._servers = [self._start(listener) for listener in self._listeners]
        self._turns = itertools.cycle((0, 1))
        self.urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in self._listeners]

    def _start(self, listener):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        script, fd = Path(__file__).with_name("flaky_server.py"), listener.fileno()
        command = [sys.executable, script, self._folder, str(fd), str(STORE_FAILURES)]
        return subprocess.Popen(command, env=self._env, stdin=subprocess.PIPE, pass_fds=[fd])

    def strike(self):
        turn = next(self._turns)
        self._servers[turn].kill()
        self._servers[turn].communicate()
        self._servers[turn] = self._start(self._listeners[turn])

    def close(self):
        for server, listener in zip(self._servers, self._listeners, strict=True):
            server.communicate()
            listener.close()


class CloudTarget:
    def __init__(self, deployed, resends_502):
        self._cloud = deployed.site.stand_in
        self._cloud.set_faults(store_failures=STORE_FAILURES, repeated_messages=REPEATS, seed=1)
        # Lambda itself answers 502 for a gateway that dies in a request, and no code of ours can prevent it.
        gentle = deployed.site.platform == "lambda" and not resends_502
        end_gateways = self._cloud.recycle_gateways if gentle else self._cloud.kill_gateways
        self._kills = itertools.cycle((self._cloud.kill_workers, end_gateways))
        self.urls = [deployed.url]

    def strike(self):
        next(self._kills)()

    def close(self):
        self._cloud.set_faults()


class Havoc:
    def __init__(self, urls):
        self.urls = urls
        self.kills = 0
        self.memory_mb = []
        """The largest gateway's or worker's resident memory, just before each kill and at the end."""


@contextmanager
def havoc(deployed, seconds_between_kills, resends_502):
    target = CloudTarget(deployed, resends_502) if deployed.site.stand_in else LocalTarget(deployed)
    state, over = Havoc(target.urls), threading.Event()

    def strike_repeatedly():
        # Kills that came exactly a lease apart would hit every retry of the same rollouts.
        chance = random.Random(1)
        while not over.wait(seconds_between_kills * chance.uniform(0.5, 1.5)):
            state.memory_mb.append(_largest_runtime_mb())
            target.strike()
            state.kills += 1

    striker = threading.Thread(target=strike_repeatedly)
    striker.start()
    try:
        yield state
    finally:
        over.set()
        striker.join()
        state.memory_mb.append(_largest_runtime_mb())
        target.close()


def _largest_runtime_mb():
    sizes = [0]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if any(name in command for name in ("flaky_server", "_container_entrypoint", "_worker.py")):
                sizes.append(process.memory_info().rss >> 20)
    return max(sizes)
