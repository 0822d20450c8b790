"""An optimizer's gepa.toml: the task's variables and the session's defaults in it, and writing our URL."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from synth_deploy.common.errors import PackagingError, UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.contract.rollouts import credential_fields
from synth_deploy.contract.rows import parse_id
from synth_deploy.project.settings import Settings
from synth_deploy.project.text import parse_toml, read_text, read_toml, rewrite_text

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELLS = {"sh", "bash", "zsh"}
# The optimizer prefers these to `url`. They stay as comments, where the next deploy finds the variables.
_OVERRIDING = ("command", "cwd", "pool")
_COMMENTED_OUT = "# before synth-deploy: "
_PLAIN_DEFAULTS = {
    "train_split": ("dataset.train_split", "taskset.train_split"),
    "heldout_split": ("dataset.heldout_split", "taskset.heldout_split"),
    "seeds": ("dataset.train_seeds",),
    "heldout_seeds": ("dataset.heldout_seeds",),
    "base_url": ("policy.base_url",),
    "generations": ("gepa.max_generations",),
    "population": ("gepa.proposals_per_generation",),
    "max_rollouts": ("gepa.max_total_rollouts",),
    "max_cost": ("gepa.max_cost_usd",),
}
_PROPOSER_OPTIONS = ("base_url", "max_tokens", "reasoning_effort", "temperature")
# An endpoint or a seed means something else beside another model or split.
_GOES_WITH = {
    "base_url": "model",
    "policy_options": "model",
    "proposer_options": "proposer_model",
    "seeds": "train_split",
    "heldout_seeds": "heldout_split",
    "start_prompt": "start_from",
}


def command_variables(path: Path) -> dict[str, str]:
    """The variables that `[container].command` sets for the task."""
    document = read_toml(path)
    if "container" not in document:
        raise PackagingError(f"{path} has no [container] table.", hint="Give the optimizer's gepa.toml.")
    command = (_commented_out_keys(path) | section(document, "container")).get("command", [])
    try:
        return _assignments(shlex.split(command) if isinstance(command, str) else list(map(str, command)))
    except (ValueError, TypeError):
        raise PackagingError(f"[container].command in {path} is not a list of words.") from None


def _commented_out_keys(path: Path) -> dict[str, Any]:
    """The keys of `[container]` that an earlier deploy turned into comments."""
    lines = (line for line in read_text(path).split("\n") if line.startswith(_COMMENTED_OUT))
    return parse_toml("\n".join(line.removeprefix(_COMMENTED_OUT) for line in lines), path)


def _assignments(words: list[str]) -> dict[str, str]:
    """The `NAME=value` assignments that start a command, also after `env` or inside `sh -c`."""
    found: dict[str, str] = {}
    in_prefix = True
    for index, word in enumerate(words):
        if Path(word).name in _SHELLS and re.fullmatch(r"-\w*c", "".join(words[index + 1 : index + 2])):
            script = shlex.shlex("".join(words[index + 2 : index + 3]), posix=True, punctuation_chars=";&")
            script.whitespace_split = True
            return found | {
                name: os.path.expandvars(value) for name, value in _assignments(list(script)).items()
            }
        if in_prefix and (match := _ASSIGNMENT.fullmatch(word)):
            found[match[1]] = match[2]
        elif Path(word).name in ("env", "export", "&&", ";"):
            in_prefix = True
        elif not word.startswith("-") and words[index - 1] not in ("-u", "-C"):
            in_prefix = False
    return found


def write_gepa_config(path: Path, url: str, token_env: str) -> None:
    """Point `[container]` at a deployment. The token is named by its variable, never written."""
    import tomlkit

    text = read_text(path) if path.exists() else ""
    parse_toml(text, path)
    document = tomlkit.parse(text)
    container = document.setdefault("container", tomlkit.table())
    container["url"] = url
    container["auth_bearer_env"] = token_env
    plain = container.unwrap()
    removed = {key: plain[key] for key in _OVERRIDING if key in plain}
    for key in removed:
        del container[key]
    for name in [name for name in section(plain, "headers") if name.lower() == "authorization"]:
        removed["headers"] = {name: plain["headers"][name]}
        del container["headers"][name]
    text = tomlkit.dumps(document)
    if removed:
        comments = [
            _COMMENTED_OUT + line
            for line in tomlkit.dumps(_commented_out_keys(path) | removed).splitlines()
            if line
        ]
        text = "\n".join(
            [*comments, *(line for line in text.split("\n") if not line.startswith(_COMMENTED_OUT))]
        )
    rewrite_text(path, text)


class _Default(NamedTuple):
    """One session setting that a gepa.toml gives."""

    setting: str
    value: Any
    keys: list[str]
    """The file's keys that it comes from, such as `policy.model`."""


def session_defaults(path: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The session settings that the file gives, less those that the user's `chosen` ones replace."""
    found = {each.setting: each.value for each in _valid_defaults(path)}
    replaced = {name for name, value in chosen.items() if found.get(name) != value}
    return {name: value for name, value in found.items() if replaced.isdisjoint((name, _GOES_WITH.get(name)))}


def describe_defaults(path: Path, settings: Settings) -> list[str]:
    """Lines that say what the session took from the file, and what it did not."""
    taken = [each for each in _valid_defaults(path) if getattr(settings, each.setting) == each.value]
    used = {key for each in taken for key in each.keys}
    document = read_toml(path)
    unused = []
    for name in [name for name in document if name != "container"]:
        keys = [f"{name}.{key}" for key, value in section(document, name).items() if value]
        unused += [key for key in keys if key not in used] if used.intersection(keys) else [f"[{name}]"]
    lines = {"takes from": [_default_text(each) for each in taken], "does not use, of": unused}
    return [f"The session {verb} {path.name}: {', '.join(items)}." for verb, items in lines.items() if items]


def _valid_defaults(path: Path) -> Iterator[_Default]:
    """The file's defaults that are valid as our settings."""
    for default in _all_defaults(read_toml(path) if path.exists() else {}):
        with suppress(UsageError):  # The file is another program's. Such a value is named as not used.
            if default.value:
                Settings.parse({default.setting: default.value})
                yield default


def _all_defaults(document: dict[str, Any]) -> Iterator[_Default]:
    """Map each key of a gepa.toml that we understand to our setting. Values may be missing."""
    for setting, keys in _PLAIN_DEFAULTS.items():
        for key in keys:
            table, _, name = key.partition(".")
            yield _Default(setting, section(document, table).get(name), [key])
    for setting, name in (("seeds", "train_ids"), ("heldout_seeds", "heldout_ids")):
        yield _Default(setting, _row_seeds(section(document, "taskset").get(name)), [f"taskset.{name}"])
    prompt = section(document, "seed_candidate")
    yield _Default("start_prompt", prompt, [f"seed_candidate.{name}" for name in prompt])

    policy, proposer = section(document, "policy"), section(document, "proposer")
    yield _Default("model", _model_name(policy), ["policy.provider", "policy.model", "policy.enabled"])
    own = ("provider", "model", "base_url", "enabled")
    options = {
        name: policy[name]
        for name in policy
        if name not in own and not credential_fields({name: policy[name]})
    }
    yield _Default("policy_options", options, [f"policy.{name}" for name in options])
    if proposer.get("backend") == "chat_completions":  # The others are coding agents.
        yield _Default(
            "proposer_model",
            _model_name(proposer),
            ["proposer.backend", "proposer.provider", "proposer.model"],
        )
        options = {name: proposer[name] for name in _PROPOSER_OPTIONS if name in proposer}
        yield _Default("proposer_options", options, [f"proposer.{name}" for name in options])


def _model_name(table: Mapping[str, Any]) -> str | None:
    """`PROVIDER/NAME` from a `[policy]` or `[proposer]` table."""
    return f"{table.get('provider', 'openai')}/{table['model']}" if table.get("model") else None


def _row_seeds(ids: Any) -> list[int] | None:
    """The row seeds in a list of ids such as `train:3`. None if an id has another form."""
    parsed = [parse_id(each) for each in ids] if isinstance(ids, list) else []
    return None if None in parsed else [each[1] for each in parsed if each]


def _default_text(default: _Default) -> str:
    """A default in a few words, such as "20 seeds"."""
    if isinstance(default.value, list):
        return f"{len(default.value)} {default.setting}"
    if isinstance(default.value, dict):
        return f"{default.setting} ({', '.join(default.value)})"
    return f"{default.setting} {default.value}"
