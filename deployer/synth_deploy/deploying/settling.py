"""Settles a deploy's settings from its flags, pyproject.toml and what the last deploy saved.

The latest word wins: a flag given now, then an edit of a file since the last deploy, then a saved flag.
"""

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from synth_deploy.common.errors import SynthDeployError, UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.deploying.releases import secrets_id
from synth_deploy.deploying.saved_settings import (
    ONE_COMMAND_FLAGS,
    SavedSettings,
    with_absolute_paths,
    with_relative_paths,
)
from synth_deploy.project.configuration import merge, variables_of, without_variables
from synth_deploy.project.gepa_config import command_variables
from synth_deploy.project.project import Project, SavedSecrets, load_project
from synth_deploy.project.settings import SessionSettings
from synth_deploy.project.task_variables import file_variables, read_variables
from synth_deploy.runtime.deployment import ARGUMENT_PREFIX
from synth_deploy.runtime.slot.model_names import MODEL_URL
from synth_deploy.runtime.store import RETENTION_SECONDS

# As lists, these are one value each. The other lists are flags that repeat.
_ROW_LISTS = ("seeds", "heldout_seeds")
_SESSION_KEYS = {"model", "base_url", *SessionSettings.model_fields} - {*ONE_COMMAND_FLAGS}


def settle_settings(
    project: Project,
    previous: BaseDeployment | None,
    unset: Collection[str] = (),
    salt: str = "",
    known: Mapping[str, str] = {},
    passed: Mapping[str, str] = {},
) -> Project:
    """The project with the flags and secrets that it takes over from the `previous` deploy.

    `unset` are the keys of flags not to take over. Without the deployment's `salt`, as in a dry run, the
    saved secrets get placeholder values. `known` are secrets that may be the saved ones. Values that a
    watch has `passed` before are no new word, so they do not replace the deployment's.
    """
    if previous is None:
        return project
    given = project.flags
    flags = _flags_still_in_force(project, previous.saved_settings, unset)
    flags = _add_flags(flags, project.from_file, given)
    if "gepa_config" in flags.keys() - given.keys() and not flags["gepa_config"].exists():
        raise UsageError(
            f"{project.name} was deployed with --gepa-config {flags['gepa_config']}, which is not here.",
            hint="Give --gepa-config FILE, or go without it: --unset gepa-config",
        )
    if flags != given:
        project = replace(load_project(project.reference, previous.platform.name, flags), name=project.name)
    stored = cache(partial(_stored_secrets, project, previous, salt, known))
    saved = _secrets_to_reuse(project, given, unset, previous, stored)
    project = replace(project, saved_secrets=saved)
    newer = _newer_secrets(project, previous, passed, stored) if passed else {}
    return replace(project, saved_secrets=replace(saved, newer=newer))


def settings_to_save(project: Project, previous: BaseDeployment | None) -> SavedSettings:
    """What the next deploy needs to know of this one, whose settings are settled."""

    def stored(values: dict[str, Any], omitted: Collection[str]) -> dict[str, Any]:
        return with_relative_paths({key: values[key] for key in values if key not in omitted}, project.folder)

    account, reused = project.platform_settings.values("account"), project.saved_secrets.files
    env_files = [path for path in project.settings.env_files if path not in reused]
    files = {**file_variables(env_files, project.settings.gepa_config), **reused}
    tallied_from = previous.saved_settings.tallied_from if previous else 0
    return SavedSettings(
        flags=stored(project.flags, {*account, *ONE_COMMAND_FLAGS}),
        from_file=stored(project.from_file, account),
        file_variables={os.path.relpath(path, project.folder): list(files[path]) for path in files},
        session=project.settings.model_dump(mode="json", exclude_defaults=True, include=_SESSION_KEYS),
        identity=asdict(project.identity),
        tallied_from=time.time() + RETENTION_SECONDS if tallied_from is None else tallied_from,
    )


def _flags_still_in_force(project: Project, saved: SavedSettings, unset: Collection[str]) -> dict[str, Any]:
    """The saved flags, less those that are unset or that an edit of a file has overruled since."""
    flags, old_file = (with_absolute_paths(each, project.folder) for each in (saved.flags, saved.from_file))
    flags = _apply_file_edits(flags, old_file, project.from_file)
    flags = {key: flags[key] for key in flags if key not in unset}
    current = merge(project.from_file, project.flags)
    gepa_config = current.get("gepa_config", flags.get("gepa_config"))
    for path, names in file_variables(current.get("env_files", []), gepa_config).items():
        known = saved.file_variables.get(os.path.relpath(path, project.folder), [])
        flags = without_variables(flags, {*names} - {*known})
    # An emptied list or table matters only where it overrules the file.
    return {key: value for key, value in flags.items() if value or value == 0 or key in project.from_file}


def _apply_file_edits(flags: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Drop or amend the flags whose settings differ between the `old` and the `new` pyproject.toml."""
    edits = {key: _new_part(key, value, old.get(key)) for key, value in new.items() if value != old.get(key)}
    result: dict[str, Any] = {}
    for key, value in without_variables(flags, variables_of(edits)).items():
        if isinstance(value, dict):
            result[key] = {name: value[name] for name in value if name not in edits.get(key, ())}
        elif _is_repeated_flag(key, value):
            removed = _new_part(key, old.get(key, []), new.get(key))
            result[key] = [
                each for each in dict.fromkeys([*value, *edits.get(key, ())]) if each not in removed
            ]
        elif key not in edits:
            result[key] = value
    return result


def _add_flags(saved: dict[str, Any], from_file: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merge the given flags into the saved ones. A flag that repeats adds to the list that is in force."""
    in_force = without_variables(merge(from_file, saved), variables_of(given))
    lists = {
        key: [*(each for each in in_force.get(key, []) if each not in value), *value]
        for key, value in given.items()
        if _is_repeated_flag(key, value)
    }
    return merge(saved, given) | lists


def _new_part(key: str, value: Any, old: Any) -> Any:
    """The entries of a table or list that `old` lacks. Any other value is new as a whole."""
    if isinstance(value, dict):
        return {name: each for name, each in value.items() if each != (old or {}).get(name)}
    return [each for each in value if each not in (old or ())] if _is_repeated_flag(key, value) else value


def _is_repeated_flag(key: str, value: Any) -> bool:
    return isinstance(value, list) and key not in _ROW_LISTS


def _secrets_to_reuse(
    project: Project,
    given: dict[str, Any],
    unset: Collection[str],
    previous: BaseDeployment,
    values: Callable[[], Mapping[str, str]],
) -> SavedSecrets:
    """The deployment's secrets that this deploy uses in place of this machine's values."""

    def is_read_again(key: str, item: str | Path, is_here: bool) -> bool:
        """Whether a flag names this secret or env file now, or pyproject.toml does and it is here."""
        return item in given.get(key, ()) or (is_here and item in project.from_file.get(key, ()))

    settings, stored = project.settings, previous.serving.secret_names
    names = {name for name in settings.secrets if not is_read_again("secrets", name, bool(os.getenv(name)))}
    if settings.gepa_config:  # Its command may say KEY=$KEY, on a machine that has no KEY.
        written = command_variables(settings.gepa_config)
        names |= {name for name in written if written[name].startswith("$") and name not in settings.secrets}
    if project.spec.is_script and not project.spec.argv and "arguments" not in unset:
        names |= {name for name in stored if name.startswith(ARGUMENT_PREFIX)}
    names &= {*stored}
    files = {}
    for path in settings.env_files:
        in_file = previous.saved_settings.file_variables.get(os.path.relpath(path, project.folder))
        if in_file is not None and not is_read_again("env_files", path, path.exists()):
            files[path] = [name for name in in_file if name in stored]
    return SavedSecrets(
        {name: values()[name] for name in sorted(names)},
        {path: {name: values()[name] for name in files[path]} for path in files},
    )


def _newer_secrets(
    project: Project,
    previous: BaseDeployment,
    passed: Mapping[str, str],
    values: Callable[[], Mapping[str, str]],
) -> dict[str, str]:
    """The deployment's secrets that another command has changed since a watch `passed` this machine's.

    There are none if this deploy names other model endpoints, which a colleague's key must not reach.
    """
    here = read_variables(project)
    old = [name for name in previous.serving.secret_names if not name.startswith(ARGUMENT_PREFIX)]
    old = [name for name in old if name in passed and here.secrets.get(name) == passed[name]]
    if not old:  # Then the platform need not be asked for the values.
        return {}
    deployed = _endpoints(previous.saved_settings.session, {**previous.serving.env, **values()})
    if _endpoints(project.settings.model_dump(), here.env | here.secrets) != deployed:
        return {}
    return {name: values()[name] for name in old if values()[name] != passed[name]}


def _endpoints(settings: dict[str, Any], variables: Mapping[str, str]) -> object:
    """A value that differs when the settings or the variables send model calls elsewhere."""
    tables = (settings, section(settings, "policy_options"), section(settings, "proposer_options"))
    names = [name for name in variables if MODEL_URL.fullmatch(name) or name.endswith("_BASE_URL")]
    return [each.get("base_url") for each in tables], {name: variables[name] for name in names}


def _stored_secrets(
    project: Project, previous: BaseDeployment, salt: str, known: Mapping[str, str]
) -> Mapping[str, str]:
    """The values of the serving revision's secrets. The platform is asked last, since it is slow."""
    revision = previous.serving
    if not salt:
        return dict.fromkeys(revision.secret_names, "saved")
    if secrets_id(known, salt) == revision.secrets_id:
        return known
    with suppress(SynthDeployError):
        if secrets_id(here := read_variables(project).secrets, salt) == revision.secrets_id:
            return here
    values = previous.platform.secrets(previous.name, revision)
    if missing := {*revision.secret_names} - values.keys():
        raise UsageError(
            f"{previous.name} has lost the secret {min(missing)}.",
            hint="Give its secrets again, with --secret or --env-file.",
        )
    return values
