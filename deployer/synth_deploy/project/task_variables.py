"""The task's environment. Nothing is forwarded unasked, and no error repeats a value."""

import io
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from synth_deploy.common.errors import SynthDeployError, UsageError
from synth_deploy.project.credential_patterns import is_secret_variable
from synth_deploy.project.gepa_config import command_variables
from synth_deploy.project.project import Project
from synth_deploy.project.text import read_text
from synth_deploy.runtime.deployment import ARGUMENT_PREFIX

if TYPE_CHECKING:
    from dotenv.parser import Binding

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_NAME_RULE = "A name is letters, digits and underscores, and starts with no digit."


@dataclass(frozen=True)
class Variables:
    """The task's environment variables, plain and secret."""

    env: dict[str, str]
    secrets: dict[str, str] = field(repr=False)


def read_variables(project: Project) -> Variables:
    """Collect the task's variables. Later sources win: --gepa-config, each --env-file, --env, --secret."""
    settings, saved = project.settings, project.saved_secrets
    values = command_variables(settings.gepa_config) if settings.gepa_config else {}
    values |= {name: saved.named[name] for name in values.keys() & saved.named.keys()}
    secret = {name for name, value in values.items() if is_secret_variable(name, value)}
    for path in settings.env_files:
        loaded = saved.files[path] if path in saved.files else _read_env_file(path, values)
        values |= loaded
        secret |= loaded.keys()
    for name in settings.without_env:
        values.pop(name, None)
        secret.discard(name)
    for name, value in settings.env.items():
        if not _NAME.fullmatch(name) or "\0" in value:
            raise UsageError(
                "--env has a variable that cannot be set.", hint=f"Write NAME=value. {_NAME_RULE}"
            )
        values[name] = value
        secret.discard(name)
    for name in settings.secrets:
        values[name] = saved.named[name] if name in saved.named else _secret_from_shell(name)
        secret.add(name)
    arguments = {name: value for name, value in saved.named.items() if name.startswith(ARGUMENT_PREFIX)}
    arguments |= {f"{ARGUMENT_PREFIX}{index}": each for index, each in enumerate(project.spec.argv)}
    values |= arguments | saved.newer
    secret |= arguments.keys()  # A script's arguments may hold keys.
    if not settings.base_url:
        _check_endpoints(values, settings.without_env)
    return Variables(
        env={name: values[name] for name in sorted(values.keys() - secret)},
        secrets={name: values[name] for name in sorted(secret)},
    )


def file_variables(env_files: Iterable[Path], gepa_config: Path | None) -> dict[Path, list[str]]:
    """The variable names in each of these files, for those that exist."""
    found = (
        {gepa_config: list(command_variables(gepa_config))} if gepa_config and gepa_config.exists() else {}
    )
    for path in filter(Path.exists, env_files):
        found[path] = [binding.key for binding in _bindings(path) if binding.key]
    return found


def secrets_that_differ_here(project: Project) -> Iterator[str]:
    """For each saved secret that has another value on this machine, the flag that would pass it."""
    for name, value in project.saved_secrets.named.items():
        if os.environ.get(name) not in (None, "", value):
            yield f"--secret {name}"
    for path, values in project.saved_secrets.files.items():
        with suppress(SynthDeployError):
            if not values.items() <= _read_env_file(path, {}).items():
                yield f"--env-file {shlex.quote(os.path.relpath(path))}"


def _check_endpoints(values: dict[str, str], without: list[str]) -> None:
    """Refuse to pass X_API_KEY without this shell's X_BASE_URL: the key would go to the default host."""
    for key in (name for name in values if name.endswith("_API_KEY") and values[name] == os.getenv(name)):
        if os.getenv(endpoint := key.removesuffix("API_KEY") + "BASE_URL") and endpoint not in (
            *values,
            *without,
        ):
            raise UsageError(
                f"{endpoint} is set here, and the task would get {key} without it.",
                hint=f"Add --secret {endpoint} or --base-url URL, or unset {endpoint}.",
            )


def _secret_from_shell(name: str) -> str:
    """The value of a `--secret` in this process's environment."""
    if not _NAME.fullmatch(name) or (name not in os.environ and len(name) >= 20 and not name.isupper()):
        raise UsageError(
            "--secret takes the name of a variable, not a value, which would stay in your shell's history.",
            hint="Export the variable and pass --secret NAME, or put it in a file and pass --env-file.",
        )
    if not os.environ.get(name):
        state = "empty" if name in os.environ else "not set"
        raise UsageError(f"The secret {name} is {state} here.", hint=f"Run: export {name}=...")
    return os.environ[name]


def _bindings(path: Path) -> Iterator["Binding"]:
    """The parsed lines of a .env file."""
    from dotenv.parser import parse_stream

    return parse_stream(io.StringIO(read_text(path)))


def _read_env_file(path: Path, earlier: dict[str, str]) -> dict[str, str]:
    """Read a .env file, filling in `${NAME}` from itself, from `earlier` and from this shell."""
    from dotenv.variables import parse_variables

    values: dict[str, str] = {}
    for binding in _bindings(path):
        text, name, value = binding.original.string, binding.key, binding.value
        if name is None and not binding.error:
            continue
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if name is None or value is None or not _NAME.fullmatch(name) or "\0" in value:
            raise UsageError(
                f"Line {line} of {path} is not NAME=value.",
                hint=f"{_NAME_RULE} Close every quote, and start a comment with #.",
            )
        written = text.partition("=")[2].lstrip()
        if written.startswith(("\u201c", "\u2018")):
            raise UsageError(
                f"Line {line} of {path} has curly quotes.", hint='Use straight quotes: NAME="value".'
            )
        if "${" in value and not written.startswith("'"):
            known = {**os.environ, **earlier, **values}
            if any(used not in known for used in re.findall(r"\$\{([^}:]*)\}", value)):
                raise UsageError(
                    f"Line {line} of {path} refers with ${{...}} to a variable that is not set.",
                    hint="Set it, or put the value in single quotes to keep it as it is.",
                )
            value = "".join(atom.resolve(known) for atom in parse_variables(value))
        values[name] = value
    return values
