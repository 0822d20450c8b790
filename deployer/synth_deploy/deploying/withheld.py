"""Finds the user's variables that the task may read and was not given.

The slot notices such a read as the task runs. The source only narrows down which names the worker is told, so
that a revision does not depend on all else that a shell holds.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from synth_deploy.common.errors import UsageError
from synth_deploy.packaging.bundle import Bundle
from synth_deploy.project.settings import Settings
from synth_deploy.runtime.deployment import TaskSpec, withheld_message

# These describe this machine, its shell or its tools. A deployment has its own, or needs none.
_MACHINE_VARIABLES = re.compile(
    r"_|PATH|HOME|USER(NAME)?|LOGNAME|SHELL|SHLVL|(OLD)?PWD|HOST(NAME)?|PORT|TE?MP(DIR)?|TZ|LANG(UAGE)?|CI|DISPLAY"
    r"|EDITOR|VISUAL|PAGER|MAIL|COLUMNS|LINES|(COLOR)?TERM(_\w+)?|(NO|FORCE)_COLOR|VIRTUAL_ENV\w*|PYTHON\w*"
    r"|(LC|XDG|SSH|LD|DYLD|UV|PIP|CONDA|PYENV|SSL_CERT|SYNTH_DEPLOY)_\w+|\w+_CA_(BUNDLE|CERTS)|(?i:\w+_proxy)"
)
_LARGEST_SOURCE = 2**20
_OTHER_SOURCES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".go", ".rs", ".rb", ".java", ".php", ".py")
# As in process.env.NAME, Getenv("NAME") and ENV["NAME"]
_LOOKUP = re.compile(rb"""(?i:env\w*(?:\.get|::var)?)(?:\.|[(\[]\s*["'])(\w+)""")
_QUOTED_NAME = re.compile(rb"""["'](\w+)(?=["'])""")


def variables_left_behind(spec: TaskSpec, settings: Settings, passed: Iterable[str]) -> set[str]:
    """The variables that the user's shell has and the task will not, less those that a script sets itself."""
    own = {name for name, value in os.environ.items() if value and not _MACHINE_VARIABLES.fullmatch(name)}
    unpassed = own - {*passed, *settings.without_env}
    if spec.as_main:  # What the script has set itself, it sets again in each worker.
        with suppress(FileNotFoundError):
            at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            return unpassed & {each.partition("=")[0] for each in at_start}
    return unpassed


def withheld_variables(bundle: Bundle, passed: Iterable[str]) -> list[str]:
    """The variables left behind whose names are in the task's Python source, for the worker to watch.

    A command cannot be watched, so one whose source looks such a variable up is refused now.
    """
    unpassed = variables_left_behind(bundle.project.spec, bundle.project.settings, passed)
    if not bundle.project.spec.command:
        return sorted(unpassed & _names_in_source(bundle, _QUOTED_NAME, (".py",)))
    if names := sorted(unpassed & _names_in_source(bundle, _LOOKUP, _OTHER_SOURCES)):
        raise UsageError("\n".join(map(withheld_message, names)))
    return []


def _names_in_source(bundle: Bundle, pattern: re.Pattern[bytes], suffixes: tuple[str, ...]) -> set[str]:
    """What `pattern` captures in the bundle's source files with these suffixes."""
    return {
        name.decode()
        for file in bundle.files
        if file.path.endswith(suffixes) and file.size < _LARGEST_SOURCE and "node_modules/" not in file.path
        for name in set(pattern.findall(file.source.read_bytes()))
    }
