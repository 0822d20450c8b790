"""A revision's history: who deployed it, from which commit, and what differs from the revision before."""

import getpass
import hashlib
import json
import os
import socket
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from synth_deploy.contract.json_values import Json, section
from synth_deploy.project.git import run_git
from synth_deploy.project.text import listing
from synth_deploy.runtime.deployment import Description

if TYPE_CHECKING:
    from synth_deploy.deploying.deployment import BaseDeployment
    from synth_deploy.packaging.bundle import Bundle
    from synth_deploy.platform.base import Release

# The gateway reads the history with the rest of a revision's description, so it must stay small.
_MOST_FILE_DIGESTS = 300


def task_digests(bundle: "Bundle", routes: Json, row_digests: Json) -> Json:
    """Digests of the task's files, dependencies, seed prompt and rows, each by name, for comparing later."""
    seed_prompt = section(routes, "/program", "seed_candidate")
    return {
        "files": _file_digests(bundle),
        "dependencies": {name: _short_hash(source) for name, source in bundle.dependencies.contents.items()},
        "seed prompt": {module: _short_hash(text) for module, text in seed_prompt.items()},
        "rows": row_digests | {"splits": _short_hash(section(routes, "/taskset").get("splits"))},
    }


def new_history(
    release: "Release", digests: Json, changed_settings: list[str], previous: "BaseDeployment | None"
) -> Json:
    """The history of the revision that is about to replace the one that `previous` serves."""
    root = release.bundle.project.root
    commit = run_git(root, "rev-parse", "HEAD")
    status = run_git(root, "status", "--porcelain", "--", ".") if commit else None
    history = {
        "deployed_by": f"{_user_name()}@{socket.gethostname()}",
        "commit": commit and commit.strip(),
        "dirty": None if status is None else bool(status),
        "previous_revision": None,
        "changes": {},
        "digests": digests,
    }
    if previous is None:
        return history
    old = previous.description.history
    if previous.revision == release.revision.id:
        if changed_settings:  # Such as a session's limits, which are no part of a revision's id
            old = {"previous_revision": previous.revision, "changes": {"settings": changed_settings}}
        return history | {key: old[key] for key in ("previous_revision", "changes") if key in old}
    changes = {
        part: sorted(
            name for name in {*before, *digests[part]} if before.get(name) != digests[part].get(name)
        )
        for part, before in old.get("digests", {}).items()
        if part in digests
    }
    changes["settings"] = changed_settings
    differing = {part: names for part, names in changes.items() if names}
    return history | {"previous_revision": previous.revision, "changes": differing}


def history_for_display(description: Description) -> Json | None:
    """A revision's history without its digests. None if an earlier release deployed it."""
    return {key: value for key, value in description.history.items() if key != "digests"} or None


def describe_origin(history: Json) -> str:
    """Words such as "by ada@laptop from commit 1a2b3c4, with uncommitted changes"."""
    commit = f" from commit {history['commit'][:7]}" if history["commit"] else ""
    return f"by {history['deployed_by']}{commit}{', with uncommitted changes' if history['dirty'] else ''}"


def describe_changes(history: Json) -> str:
    """Words such as "files (task.py), rows (text) since revision 9f8e". Empty if none are known."""
    parts = [f"{part} ({listing(names)})" for part, names in history["changes"].items()]
    return f"{', '.join(parts)} since revision {history['previous_revision']}" if parts else ""


def _file_digests(bundle: "Bundle") -> dict[str, str]:
    """A digest for each file. In a large project, whole folders get one each, the deepest first."""
    files = [(file.path.split("/"), file.digest, file.executable) for file in bundle.task_files]
    depth = max((len(parts) for parts, *_ in files), default=0)
    while len({tuple(parts[:depth]) for parts, *_ in files}) > _MOST_FILE_DIGESTS:
        depth -= 1
    groups = defaultdict(list)
    for file in files:
        groups["/".join(file[0][:depth]) or "."].append(file)
    return {path: _short_hash(group) for path, group in groups.items()}


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())
