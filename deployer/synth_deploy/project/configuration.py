"""Reads the settings of `[tool.synth-deploy]` and of the flags, and merges them."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_origin

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.project.gepa_config import session_defaults
from synth_deploy.project.platform_settings import (
    PlatformSettings,
    platform_fields,
    platform_names,
    settings_of,
)
from synth_deploy.project.settings import Settings

_FLAG_NAMES = {"secret": "secrets", "env_file": "env_files", "extra": "extras"}
_FLAG_NAMES |= {"price": "prices", "tag": "tags", "policy": "policies"}

_NAMING_VARIABLES = ("env", "secrets", "without_env")


def read_settings(
    document: dict[str, Any], file: Path, platform: str, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that pyproject.toml has for this platform, and those `given`, both checked."""
    tools = section(document, "tool")
    for name in tools:
        if name != "synth-deploy" and name.lower().replace("_", "-") == "synth-deploy":
            raise UsageError(f"{file} has [tool.{name}].", hint="Spell it [tool.synth-deploy].")
    table, own = section(tools, "synth-deploy"), settings_of(platform)
    shared = {key: table[key] for key in table if key not in platform_names()}
    sources = [
        _checked_values(shared, own, file.parent, str(file)),
        _checked_values(
            section(table, platform), own, file.parent, f"[tool.synth-deploy.{platform}] of {file}"
        ),
        _checked_values(given, own, Path.cwd(), "the options"),
    ]
    # A file serves every platform, so only a flag or keyword for another one is a mistake.
    if foreign := sorted(key for key in given if _normalized_key(key) not in sources[-1]):
        raise UsageError(
            f"The setting {foreign[0]!r} has no effect on {platform}.",
            hint=f"Leave it out. The settings particular to {platform}: {', '.join(own.fields()) or 'none'}.",
        )
    return merge(sources[0], sources[1]), sources[2]


def settings_from(from_file: dict[str, Any], flags: dict[str, Any]) -> Settings:
    """Merge the flags over pyproject.toml, and both over the defaults from `--gepa-config`."""
    merged = merge(from_file, flags)
    defaults = session_defaults(merged["gepa_config"], merged) if merged.get("gepa_config") else {}
    return Settings.parse(defaults | merged)


def setting_key(spelling: str) -> str:
    """The key of the setting that `--unset` names, by its key or by its flag."""
    key = _normalized_key(spelling.lstrip("-"))
    if key not in (*Settings.model_fields, *platform_fields(), "arguments"):
        raise UsageError(
            f"--unset takes a setting, and there is none named {spelling!r}.",
            hint="Write it as in --unset max-rollouts. To remove a variable or secret: --without-env NAME",
        )
    return key


def _checked_values(
    written: Mapping[str, Any], own: type[PlatformSettings], folder: Path, source: str
) -> dict[str, Any]:
    """Validate one source's settings for this platform, and make their paths absolute from `folder`."""
    kinds: dict[str, Any] = {name: field.annotation for name, field in Settings.model_fields.items()}
    kinds |= {name: field.type for name, field in own.fields().items()}
    values = {
        _normalized_key(key): _coerce(value, kinds.get(_normalized_key(key)))
        for key, value in written.items()
    }
    settings = Settings.parse(values, source)
    checked = dict(settings) | vars(settings.for_platform(own, source))
    result = {key: checked[key] for key in values if key in kinds}
    if settings.env_files:
        result["env_files"] = [absolute_path(path, folder) for path in settings.env_files]
    if settings.gepa_config:
        result["gepa_config"] = absolute_path(settings.gepa_config, folder)
    return result


def absolute_path(path: Path | str, folder: Path) -> Path:
    """Expand `~` and join `path` to `folder`, without resolving links."""
    return Path(os.path.normpath(folder / os.path.expanduser(path)))


def _normalized_key(spelling: str) -> str:
    """A setting's key from any of its spellings: `env-file` gives `env_files`."""
    key = spelling.replace("-", "_")
    return _FLAG_NAMES.get(key, key)


def _coerce(value: Any, kind: Any) -> Any:
    """Read a single value as a list of one, and `true` in a table of strings as "true"."""
    if get_origin(kind) is list and isinstance(value, str | Path):
        return [value]
    if kind == dict[str, str] and isinstance(value, Mapping):
        return {name: str(each).lower() if isinstance(each, bool) else each for name, each in value.items()}
    return value


def merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of settings, with `upper` winning.

    Tables merge by key. A variable that `upper` names in `env`, `secrets` or `without_env` leaves all three
    in `lower`.
    """
    merged = without_variables(lower, variables_of(upper))
    for key, value in upper.items():
        merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged


def variables_of(values: Mapping[str, Any]) -> set[str]:
    """The variables that these settings name in `env`, `secrets` or `without_env`."""
    return {name for key in _NAMING_VARIABLES for name in values.get(key, ())}


def without_variables(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A copy of the settings that names none of these variables."""
    rest = dict(values)
    for key in rest.keys() & _NAMING_VARIABLES:
        left = [name for name in rest[key] if name not in names]
        rest[key] = {name: rest[key][name] for name in left} if key == "env" else left
    return rest
