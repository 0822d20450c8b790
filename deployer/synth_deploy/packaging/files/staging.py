"""The chosen files as they ship: copied once, without logins, and with the list of what is left out."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from synth_deploy.packaging.files.selection import Selection
from synth_deploy.packaging.files.source_files import SourceFile, staged, with_content
from synth_deploy.project import credentials
from synth_deploy.project.project import SCRIPT_BLOCK, Project
from synth_deploy.project.text import read_any_text
from synth_deploy.runtime.slot.watching.placeholders import LIST_FILE

_MANIFEST = re.compile(
    r"(?i)(pyproject|uv|pylock.*)\.toml|.*\.lock|.*(requirements|constraints).*\.(txt|in)"
    r"|package(-lock)?\.json|Pipfile"
)


def stage(
    project: Project,
    selection: Selection,
    declaring: Collection[Path],
    check: Callable[[list[SourceFile]], None],
) -> tuple[Path, list[SourceFile]]:
    """The folder that the bundle starts at, and its files. `declaring` may hold an index's login.

    `check` may refuse the files before any is read.
    """
    filled = {os.path.dirname(path) for path in selection.chosen}
    roots = [os.path.normpath(project.root / each) for each in project.spec.paths]
    base = Path(os.path.commonpath([project.root, project.cwd, *roots, *filled, *selection.folders]))
    check(originals := list(selection.files(base)))
    files = [_as_shipped(file, declaring) for file in originals]
    left_out = [
        {
            "path": os.path.relpath(path, base),
            "name": os.path.relpath(path, project.root),
            "reason": reason.value,
            "is_folder": os.path.isdir(path),
        }
        for path, reason in sorted(selection.left_out.items())
        if reason.can_be_included
    ]
    parents = {os.path.dirname(folder) for folder in selection.folders}
    empty = sorted(os.path.relpath(folder, base) for folder in selection.folders - filled - parents)
    if left_out or empty:
        content = json.dumps({"left_out": left_out, "empty_folders": empty}).encode()
        files.append(with_content(SourceFile(LIST_FILE, base, 0, False), content))
    return base, files


def _as_shipped(original: SourceFile, declaring: Collection[Path]) -> SourceFile:
    file, source = staged(original), original.source
    if "node_modules/.bin/" in file.path and source.is_symlink():
        # A copy would look for its own package's files in the wrong folder.
        real = shlex.quote(os.path.relpath(source.resolve(), source.parent.resolve()))
        return with_content(file, f'#!/bin/sh\nexec "$(dirname "$0")"/{real} "$@"\n'.encode())
    if source not in declaring and not _MANIFEST.fullmatch(source.name):
        return file
    if source.suffix == ".py":
        text = file.source.read_bytes().decode(errors="surrogateescape")
        clean = SCRIPT_BLOCK.sub(lambda block: credentials.without_logins(block[0]), text)
    else:
        text = read_any_text(file.source)
        clean = credentials.without_logins(text) if "@" in text else text
    return file if clean == text else with_content(file, clean.encode(errors="surrogateescape"))
