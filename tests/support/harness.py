"""Runs the real command against a platform, and talks to what it deployed."""

import functools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.forking import Parent
from tests.support.pins import PINNED
from tests.support.tools import search_path, tool_dir

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("synth-deploy"))
PLATFORMS = ("local", "lambda", "modal")
NO_FILE = "/nonexistent/none"
OPEN = ("queued", "pending", "running")
# Each new client would read all the certificates again.
TRUST = httpx.create_ssl_context()

# Nothing that could name a real account reaches a test's processes.
_FOREIGN = ("AWS_", "MODAL_", "SYNTH_", "OPENAI_", "ANTHROPIC_", "PYTHON", "VIRTUAL_ENV", "PYTEST_", "COV_")
_NOWHERE = "http://127.0.0.1:1"
_COMMAND_IMPORTS = (
    *(f"synth_deploy.{folder}.*" for folder in ("cli", "api", "operations", "deploying", "packaging")),
    *(f"synth_deploy_{adapter}.platform" for adapter in ("local", "lambda", "modal")),
    *("aiohttp", "boto3.crt", "boto3.s3.inject", "modal.runner"),
    *("httpcore", "psutil", "pydantic.dataclasses", "rich.console", "rich.table", "tomlkit"),
    *(
        "encodings.idna",
        "synth_deploy.sessions.runner",
        "synth_deploy_local.server",
        "uvicorn.protocols.http.auto",
    ),
    *("uvicorn.lifespan.off", "tests.support.forking.commands"),
)
_RUN_THE_FILE = """
import os, runpy, sys
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# A shell's background job ignores Ctrl-C, nohup ignores hang-ups, and so would the commands that we stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def clean_environment():
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    return env | {
        "PATH": search_path(),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": _NOWHERE,
        "MODAL_CONFIG_PATH": NO_FILE,
        "MODAL_SERVER_URL": _NOWHERE,
        "SYNTH_BACKEND_URL": _NOWHERE,
        "NO_COLOR": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        **PINNED,
    }


_AT_THE_START = clean_environment()


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return Path(folder)


def eventually(condition, seconds=120):
    """The condition's first true value."""
    began = asked = time.monotonic()
    while not (value := condition()):
        now = time.monotonic()
        assert now - began < seconds, f"still false after {seconds} s"
        # Asking takes CPU time from what is waited for, so a slow question is asked less often.
        time.sleep(min(0.05 + (now - began) / 10 + 2 * (now - asked), 1))
        asked = time.monotonic()
    return value


def stand_in(platform, folder, **options):
    if platform == "lambda":
        from tests.stand_ins.aws import running
    else:
        from tests.stand_ins.modal_cloud import running
    return running(Path(folder), **options)


@functools.cache
def _start_parent(*imports):
    return Parent(sys.executable, (*_COMMAND_IMPORTS, *imports), _AT_THE_START)


class Site:
    """One account on one platform, as one user's machine sees it."""

    forks = False
    """Whether commands skip their imports. Tests of the start itself, or of its hash seed, pass `fresh`."""

    def __init__(self, platform, home, stand_in=None, account=None):
        self.platform = platform
        self.stand_in = stand_in
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        if not (self.home / "cache").exists():
            (self.home / "cache").symlink_to(tool_dir("builds"))
        self.env = account or clean_environment() | (stand_in.env if stand_in else {})
        self.env["SYNTH_DEPLOY_HOME"] = str(home)
        self.deploy_flags = []
        self.deployed = []

    def run(self, *args, **options):
        return self.run_script(COMMAND, *args, **options)

    def run_script(self, *args, imports=(), env=None, cwd=None, input="", timeout=500, fresh=False):
        """`imports` are the slow ones that it has beyond the command's."""
        command, env = [*map(str, args)], self.env | (env or {})
        options = {"env": env, "cwd": cwd or self.home, "input": input, "timeout": timeout}
        if parent := not fresh and self._parent(env, imports):
            return parent.run(_RUN_THE_FILE, command, **options)
        python = [] if command[0] == COMMAND else [sys.executable]
        return subprocess.run(python + command, capture_output=True, text=True, **options)

    def start(self, *args, stdout, stderr, env=None, cwd=None, fresh=False):
        """Leaves the command running, with its output going to these file descriptors."""
        command, env = [COMMAND, *map(str, args)], self.env | (env or {})
        parent = not fresh and self._parent(env)
        start = functools.partial(parent.fork, _RUN_THE_FILE) if parent else subprocess.Popen
        with open(os.devnull) as nothing:
            streams = {"stdin": nothing.fileno(), "stdout": stdout, "stderr": stderr}
            return start(command, env=env, cwd=cwd or self.home, **streams)

    def start_piped(self, *args):
        """Leaves the command or a script running, with its three streams open as text."""
        command = [*map(str, args)]
        if parent := self._parent(self.env):
            return parent.fork_with_pipes(_RUN_THE_FILE, command, env=self.env, cwd=self.home)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, *command], env=self.env, cwd=self.home, text=True, **pipes)

    def orders(self, env):
        """The socket on which to order a fork with these variables. None if it must start afresh."""
        return (parent := self._parent(env)) and parent.orders

    def _parent(self, env, imports=()):
        return parent if self.forks and (parent := _start_parent(*imports)).suits(env) else None

    def deploy(self, task, *flags, session=False, arguments=(), **options):
        flags = [*map(str, flags), *self.deploy_flags, "--json", *([] if session else ["--no-session"])]
        if "--name" not in flags:
            flags += ["--name", fresh_name()]
        flags += ["--", *arguments] if arguments else []
        output, stdout = os.pipe()
        with tempfile.NamedTemporaryFile(dir=self.home, suffix=".stderr", delete=False) as stderr:
            process = self.start(
                self.platform, task, *flags, stdout=stdout, stderr=stderr.fileno(), **options
            )
        os.close(stdout)
        process.stdout = os.fdopen(output, "rb")
        deployed = Deployed(self, process, flags[flags.index("--name") + 1], Path(stderr.name))
        self.deployed.append(deployed)
        deployed.await_url()
        return deployed

    def clean_up(self, keep=0):
        """Remove what was deployed after the first `keep` deployments."""
        kept = {deployed.name for deployed in self.deployed[:keep]}
        going, self.deployed = self.deployed[keep:], self.deployed[:keep]
        for deployed in going:
            deployed.stop()
        for name in {deployed.name for deployed in going} - kept:
            self.run("down", name, "--on", self.platform, "--yes")


class Deployed:
    def __init__(self, site, process, name, stderr):
        self.site, self.process, self.name, self._stderr = site, process, name, stderr
        self.http = None

    def await_url(self):
        line = self.process.stdout.readline()
        if not line or self.site.platform != "local":
            assert self.process.wait() == 0, self.stderr
        self.connect(json.loads(line))

    def connect(self, info):
        self.info = info
        self.url, self.token, self.revision = self.info["url"], self.info["token"], self.info["revision"]
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {self.token}"},
            follow_redirects=True,
            timeout=200,
            limits=httpx.Limits(max_connections=None),
            verify=TRUST,
        )

    @property
    def stderr(self):
        return self._stderr.read_text()

    def rollout(self, **body):
        response = self.http.post("/rollout", json=_request("sync", body))
        assert response.status_code == 200, response.text
        return response.json()

    def submit(self, **body):
        response = self.http.post("/rollout", json=_request("async", body))
        assert response.status_code == 202, response.text
        return response.json()["rollout_id"]

    def state(self, rollout_id):
        return self.http.get(f"/rollouts/{rollout_id}/state").raise_for_status().json()

    def wait(self, rollout_id, seconds=120):
        eventually(lambda: self.state(rollout_id)["status"] not in OPEN, seconds)
        return self.http.get(f"/rollouts/{rollout_id}").raise_for_status().json()

    def stop(self, how=signal.SIGINT):
        """End the command, as Ctrl-C does. Only a local deployment stops serving with it."""
        if self.process.poll() is None:
            self.process.send_signal(how)
            self.process.wait(60)
        self.process.stdout.close()
        if self.http:
            self.http.close()


def unused_port():
    """One below those that the system hands out, which any other process could get in the meantime."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(20_000))) as free,
        ):
            return free.getsockname()[1]


def fresh_name():
    return f"test-{secrets.token_hex(4)}"


def _request(mode, body):
    return {"rollout_id": f"r_{secrets.token_hex(6)}", "submission_mode": mode, **body}
