"""Keys and endpoints from the environment."""

import os
from collections.abc import Callable, Mapping

from synth_deploy.common.errors import SessionError, UsageError

Variables = Callable[[str], str]
"""Gives a variable's value by its name, or an empty text."""


def variable(name: str, values: Mapping[str, str] = os.environ) -> str:
    """A variable's value, or an empty text. Raises if it could not be sent in a header."""
    value = values.get(name, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise SessionError(f"{name} holds characters that cannot be sent.", hint="Copy its value again.")
    return value


def token_from(name: str | None) -> str | None:
    """The token in the variable that `--token-env` names. None if it names none."""
    if name and not variable(name):
        # The name is not repeated, since it may be the token itself.
        raise UsageError(
            "The variable that --token-env names is not set.", hint="Give its name, not its value."
        )
    return variable(name) if name else None


def own_keys() -> list[str]:
    """This shell's model keys, for masking.

    A deployment masks its secrets, but any other server may quote a key of this shell.
    """
    return [value for name, value in os.environ.items() if name.endswith("_API_KEY")]
