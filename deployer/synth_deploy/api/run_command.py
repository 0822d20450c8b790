"""Running another program against a temporary deployment."""

import glob
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomlkit

from synth_deploy.api.deployment import Deployment
from synth_deploy.api.lasting import TOKEN_VARIABLE
from synth_deploy.api.public import Handle
from synth_deploy.api.temporary import Temporary
from synth_deploy.common.errors import UsageError
from synth_deploy.common.process import Terminated
from synth_deploy.common.reporter import Reporter
from synth_deploy.platform.base import platform_class
from synth_deploy.project.gepa_config import write_gepa_config
from synth_deploy.project.project import TaskReference
from synth_deploy.project.text import read_toml

_CONFIG_FLAG = "--config"
_GRACE_SECONDS = 10


def run_command(
    task: str, on: str, overrides: Mapping[str, Any], command: Sequence[str], reporter: Reporter
) -> int:
    """Deploy, run the command against the URL, remove the deployment, and return the command's status."""
    platform_class(on)  # With the platform left out, every argument is one place off.
    if not shutil.which(command[0]):
        raise UsageError(f"There is no command {command[0]!r} to run.", hint="Install it, or give its path.")
    named = _named_config(command)
    config = Path(named).expanduser().absolute() if named else None
    if config and not config.exists():
        raise UsageError(f"There is no file {config}.", hint=f"Check the path after {_CONFIG_FLAG}.")
    tables = read_toml(config).keys() if config else set()
    if not tables & {"container", "gepa"}:  # Some other program's settings
        config = None
    if "container" in tables:
        overrides = {"gepa_config": config, **overrides}
    with ExitStack() as stack:
        handle = stack.enter_context(Handle(Temporary(TaskReference(task), on, overrides, reporter)))
        deployment = handle.deployment
        arguments = [each.replace("{url}", handle.url) for each in command]
        if config:
            # Beside the original, since the optimizer reads paths as relative to its config.
            copy = config.with_name(f".{config.stem}.{deployment.name}.toml")
            stack.callback(_remove_config_copies, copy)
            _write_config_copy(config, copy, deployment)
            swapped = {named: str(copy), f"{_CONFIG_FLAG}={named}": f"{_CONFIG_FLAG}={copy}"}
            arguments = [swapped.get(each, each) for each in arguments]
        variables = {
            "SYNTH_DEPLOY_URL": handle.url,
            "CONTAINER_URL": handle.url,
            TOKEN_VARIABLE: deployment.token,
            "SYNTH_DEPLOY_NAME": deployment.name,
            "SYNTH_DEPLOY_CONCURRENCY": str(deployment.client_concurrency),
        }
        reporter.note(f"Running {command[0]} against {deployment.name} at {deployment.url}")
        return _run_child(arguments, os.environ | variables)


def _named_config(command: Sequence[str]) -> str | None:
    """The file in the command's `--config FILE.toml` or `--config=FILE.toml`, as it is written."""
    for before, argument in pairwise(command):
        is_named = before == _CONFIG_FLAG or argument.startswith(f"{_CONFIG_FLAG}=")
        if is_named and argument.lower().endswith(".toml"):
            return argument.removeprefix(f"{_CONFIG_FLAG}=")
    return None


def _write_config_copy(config: Path, copy: Path, deployment: Deployment) -> None:
    """Copy a gepa.toml, and give the copy the deployment's URL and concurrency."""
    try:
        copy.touch(0o600)
        shutil.copyfile(config, copy)
    except OSError as error:
        raise UsageError(
            f"Cannot write a copy of {config.name} beside it: {error.strerror}.",
            hint="Move it to a writable folder.",
        ) from None
    write_gepa_config(copy, deployment.url, TOKEN_VARIABLE)
    document = read_toml(copy)
    workers = document.setdefault("gepa", {}).setdefault("pipeline", {}).setdefault("workers", {})
    workers.setdefault("rollout", deployment.client_concurrency)
    copy.write_text(tomlkit.dumps(document), "utf-8")


def _remove_config_copies(copy: Path) -> None:
    # synth-optimizers writes one more of its own, named after ours.
    for each in copy.parent.glob(f"{glob.escape(copy.stem)}.*"):
        each.unlink()


def _run_child(arguments: list[str], env: Mapping[str, str]) -> int:
    """Run a command, and return its exit status as a shell would report it."""
    try:
        child = subprocess.Popen(arguments, env=env)
    except OSError as error:
        raise UsageError(f"Cannot run {arguments[0]}: {error.strerror}.") from None
    try:
        status = child.wait()
    except (KeyboardInterrupt, Terminated) as stop:
        _stop_child(child, interrupted=isinstance(stop, KeyboardInterrupt))
        raise
    return status if status >= 0 else 128 - status


def _stop_child(child: subprocess.Popen[bytes], *, interrupted: bool) -> None:
    """Pass our signal on to the command, give it time to save its work, and then kill it."""
    if not (interrupted and _in_foreground()):  # A terminal sends Ctrl-C to the command too.
        child.send_signal(signal.SIGINT if interrupted else signal.SIGTERM)
    try:
        child.wait(_GRACE_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        child.kill()
        child.wait()


def _in_foreground() -> bool:
    """Whether this process is in its terminal's foreground group, which receives Ctrl-C."""
    for stream in range(3):
        with suppress(OSError):  # It is no terminal, or not this process's own.
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False
