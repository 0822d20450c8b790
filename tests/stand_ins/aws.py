"""AWS on loopback: ministack, with role policies enforced and the changes in `aws_server`."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import httpx
from filelock import FileLock
from uv import find_uv_bin

from tests.support.harness import ROOT, TRUST, unused_port
from tests.support.pins import pinned_by
from tests.support.tools import find_python, installed_python, tool_dir

MINISTACK = ("ministack==1.5.33", "uvicorn", "uvloop", "httptools")
REGION = "us-east-1"
DESCRIPTORS = 1024
# The mounts are private to this one process and its children. A folder follows, and then a command.
_AS_ON_LAMBDA = (
    *("unshare", "-rm", "sh", "-c"),
    'mount -t tmpfs -o ro none /dev/shm && mount --bind -o ro "$0" "$0" && exec "$@"',
)
_SERVE = f"import sys; sys.path.append({str(ROOT)!r}); import tests.stand_ins.aws_server"
# One for all clients, since each session parses the services' models again.
_SESSION = boto3.Session("test", "test")


class Aws:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def client(self, service, region=REGION):
        return _SESSION.client(service, region, endpoint_url=self.endpoint)

    def kill_workers(self):
        return self._control("kill", role="worker")

    def kill_gateways(self):
        return self._control("kill", role="gateway")

    def kill_runners(self):
        return self._control("kill", role="runner")

    def limit_runners(self, seconds):
        """Tell runners that an invocation has this long. A slow start on a busy machine is let off."""
        self._control("limits", runner_seconds=seconds)
        self.kill_runners()

    def limit_timeouts(self, seconds=1800):
        """Refuse to create a function with a longer timeout, as Lambda long did past 900 s."""
        self._control("limits", function_seconds=seconds)

    def runner_calls(self):
        """How many have ended since the last call, or that of `invocations`."""
        return sum(each["role"] == "runner" for each in self.invocations())

    def recycle_gateways(self):
        """End them between requests, as Lambda does."""
        return self._control("kill", role="gateway", only_idle=True)

    def set_faults(self, store_failures=0.0, repeated_messages=0.0, seed=0):
        self._control("faults", store_failures=store_failures, repeated_messages=repeated_messages, seed=seed)

    def set_latency(self, seconds):
        """Added to every call from now on, whoever makes it."""
        self._control("network", latency=seconds)

    def refuse_once(self, call, code, message=""):
        """`call` is named as in `calls`. Not for DynamoDB, SQS or SSM, whose errors have another form."""
        self._control("refuse", call=call, code=code, message=message)

    def forbid_public_urls(self, forbidden=True):
        """As Control Tower's CT.LAMBDA.PV.1 does, with a service control policy."""
        self._control("organization", forbids_public_urls=forbidden)

    def limit_descriptors(self, count=DESCRIPTORS):
        """For the instances that start from now on."""
        self._control("limits", descriptors=count)

    def invocations(self):
        """Those that ended since the last call: function, role, memory_mb, started, seconds, throttled."""
        return self._control("invocations")

    def calls(self):
        """API calls since the last call, as {"deployer" or "function": {"service:Action": count}}."""
        return self._control("calls")

    def table_units(self):
        """What DynamoDB would bill since the last call, as {"write job": units, "read end": units, ...}."""
        return self._control("table_units")

    def _control(self, action, **options):
        url = f"{self.endpoint}/_stand_in/{action}"
        reply = httpx.post(url, json=options, trust_env=False, verify=TRUST, timeout=60)
        return reply.raise_for_status().json()


@contextmanager
def running(folder, account_concurrency=1000, quick_starts=False, unpacked=None):
    """`quick_starts` saves CPU time in ways that AWS does not, so it is for tests and not for benchmarks.

    `unpacked` is a folder for unpacked zips, which several stand-ins may share.
    """
    folder = Path(folder).absolute()
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    python = tool_python(sysconfig.get_python_version(), *MINISTACK)
    aws = Aws(port := unused_port())
    # Functions inherit all of this, so none of it comes from the caller's environment.
    env = aws.env | {
        "PATH": "/usr/bin:/bin",
        "HOME": str(folder),
        "TMPDIR": str(folder / "tmp"),
        "AUTH": "true",
        "GATEWAY_PORT": str(port),
        "BIND_HOST": "127.0.0.1",
        "MINISTACK_HOST": "127.0.0.1",
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        "DOCKER_HOST": f"unix://{folder}/no-docker.sock",
        "LOG_LEVEL": "WARNING",
        "LAMBDA_ACCOUNT_CONCURRENCY": str(account_concurrency),
    }
    (unpacked := unpacked or folder / "unpacked").mkdir(exist_ok=True)
    settings = {"quick_starts": quick_starts, "unpacked": unpacked, "is_read_only": can_mount()}
    settings["limits"] = {"descriptors": DESCRIPTORS, "runner_seconds": 1800, "function_seconds": 1800}
    settings["launchers"] = [*_runtimes(folder, unpacked if settings["is_read_only"] else None)]
    command = [python, "-P", "-c", _SERVE, json.dumps(settings, default=str)]
    log = folder / "ministack.log"
    with log.open("ab") as output:
        server = subprocess.Popen(
            command,
            env=env,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        _wait_until_up(aws, server, log)
        yield aws
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


def tool_python(version, *requirements):
    """The interpreter of a cached environment that holds only these requirements."""
    home = tool_dir("-".join([*requirements, version]).replace("==", "-"))
    python = home / "venv/bin/python"
    with FileLock(home / "lock"):
        if not (home / "ready").exists():
            uv = [find_uv_bin(), "--quiet"]
            subprocess.run(
                [*uv, "venv", "--clear", "--python", find_python(version), home / "venv"], check=True
            )
            install = [*uv, "pip", "install", "--compile", "--python", python, *requirements]
            subprocess.run(install, env=os.environ | pinned_by("aws-tools"), check=True)
            (home / "ready").touch()
    return python


def can_mount(**user):
    """It takes user namespaces, which some machines turn off."""
    command = [*_AS_ON_LAMBDA, tempfile.gettempdir(), "true"]
    return (
        bool(shutil.which("unshare")) and not subprocess.run(command, capture_output=True, **user).returncode
    )


def _runtimes(folder, read_only):
    """A launcher for each Python on this machine.

    As on Lambda, it has no installed packages. Given a `read_only` folder, it has no /dev/shm either.
    """
    mounting = shlex.join([*_AS_ON_LAMBDA, str(read_only)]) if read_only else ""
    for version in ("3.11", "3.12", "3.13", "3.14"):
        if python := installed_python(version):
            launcher = folder / f"python{version}"
            launcher.write_text(f'#!/bin/sh\nexec {mounting} "{python}" -S "$@"\n')
            launcher.chmod(0o755)
            yield launcher


def _wait_until_up(aws, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            aws.calls()
            return
        time.sleep(0.1)
    raise RuntimeError(f"ministack did not start:\n{log.read_text()}")
