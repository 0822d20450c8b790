"""Values in SSM Parameter Store.

The deployer packs a value into numbered parts, because a parameter holds 4 KB and cannot be empty or
contain `{{`. Somebody with their own stack writes one plain parameter for each variable instead.
"""

import base64
import itertools
import json
from collections.abc import Iterable
from typing import Any

from synth_deploy_lambda.runtime.clients import ignoring

# Also tells our parameters from anybody else's.
MARK = "synth-deploy:1:"
_PART_CHARACTERS = 4096 - len(MARK)
_PART_NAME = "{}/{:04}"


def pack(path: str, content: bytes) -> dict[str, str]:
    """Cut a value into parameters under a path, as {name: text}."""
    text = base64.b64encode(content).decode()
    starts = range(0, len(text), _PART_CHARACTERS)
    return {
        _PART_NAME.format(path, index): MARK + text[start : start + _PART_CHARACTERS]
        for index, start in enumerate(starts)
    }


def read_packed(ssm: Any, path: str) -> bytes | None:
    """Join the parameters that `pack` made under a path. None if there are none of ours."""
    text = ""
    for index in itertools.count():
        part = _get_parameter(ssm, _PART_NAME.format(path, index)) or ""
        text += part.removeprefix(MARK) if part.startswith(MARK) else ""
        if len(text) < (index + 1) * _PART_CHARACTERS:
            break
    return base64.b64decode(text) or None


def read_secrets(ssm: Any, path: str, secrets_id: str) -> dict[str, str]:
    """The secrets that the deployer stored under this path and id. Empty if they are gone."""
    return dict(json.loads(read_packed(ssm, f"{path}/{secrets_id}") or "{}"))


def read_plain(ssm: Any, path: str, names: Iterable[str]) -> dict[str, str]:
    """Read the parameter `PATH/NAME` for each name. All must exist."""
    found = {}
    for name in names:
        if (value := _get_parameter(ssm, f"{path}/{name}")) is None:
            raise LookupError(f"Parameter Store has no {path}/{name}.")
        found[name] = value
    return found


def _get_parameter(ssm: Any, name: str) -> str | None:
    with ignoring("ParameterNotFound"):
        return str(ssm.get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"])
    return None
