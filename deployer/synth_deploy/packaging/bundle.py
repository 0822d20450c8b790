"""A project, packaged for one target."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging import cache, checks
from synth_deploy.packaging.contents import choose_files
from synth_deploy.packaging.dependencies.declaration import find_declaration
from synth_deploy.packaging.dependencies.environment import pin_imports
from synth_deploy.packaging.dependencies.resolver import Dependencies, resolve, with_tools
from synth_deploy.packaging.file_selection import Selection
from synth_deploy.packaging.source_files import SourceFile, files_digest, staged, with_content
from synth_deploy.packaging.target import Target
from synth_deploy.project.credential_patterns import without_logins
from synth_deploy.project.project import SCRIPT_BLOCK, Project, read_sources
from synth_deploy.project.text import read_any_text
from synth_deploy.runtime.slot.watching.placeholders import LIST_FILE

_MANIFEST = re.compile(
    r"(?i)(pyproject|uv|pylock.*)\.toml|.*\.lock|.*(requirements|constraints).*\.(txt|in)"
    r"|package(-lock)?\.json|Pipfile"
)


@dataclass(frozen=True)
class Bundle:
    """All that ships of a task: its files and its exact packages."""

    project: Project
    """The project, with the paths of its `spec` as they are among `files`."""
    target: Target
    files: Sequence[SourceFile]
    """Staged copies, so that what is hashed is what ships."""
    dependencies: Dependencies
    folders: Collection[Path]
    """The user's folders that ship, empty ones too."""

    @property
    def task_files(self) -> list[SourceFile]:
        """The user's files: `files` without our list of what is left out."""
        return [file for file in self.files if file.original]

    @cached_property
    def code_digest(self) -> str:
        return files_digest(self.files)


def package(
    project: Project,
    target: Target,
    reporter: Reporter,
    check_size: Callable[[Dependencies, list[SourceFile]], None],
) -> Bundle:
    """Check a project, resolve its packages and stage its files. `check_size` may refuse it as too large."""
    cache.sweep()
    checks.check_source(project, target)
    checks.check_working_directory(project)
    declared = find_declaration(project)
    declaration = declared or pin_imports(project)
    dependencies = resolve(declaration, target, reporter)
    if not declared and dependencies.pins:
        pins = ", ".join(dependencies.pins)
        reporter.note(
            f"The task declares no dependencies. Pinned from its imports and {declaration.label}: {pins}"
        )

    dependencies = with_tools(dependencies, reporter)

    editable = [built for built in dependencies.built if built.folder]
    roots = [Path(os.path.normpath(project.root / path)) for path in project.spec.paths]
    roots += [root for built in editable for root in built.import_roots if root not in roots]
    if not set(roots) <= set(project.sources.roots) or any(built.generated for built in editable):
        sources = read_sources([*project.sources.roots, *roots], project.entry, project.spec)
        project = replace(project, sources=sources)

    reporter.detail("choosing files")
    chosen = choose_files(project, editable, reporter)
    base, files = _stage(project, chosen, declaration.texts, partial(check_size, dependencies))
    checks.check_imports(project, declaration, dependencies, files, reporter)
    checks.check_command(project, target)
    checks.note_absolute_paths(project, target, reporter)
    if project.spec.is_script:
        reporter.note(f"What {project.spec.file} does before its search also runs in each worker.")
    elif project.spec.as_main:
        reporter.note(
            f"Every worker runs {project.spec.file} again, up to its call of serve() or deploy(), because "
            "the script may change the task on its way there. To avoid that, pass the task as 'file.py:name'."
        )
    return Bundle(
        _rebased(project, base, roots), target, files, dependencies, list(map(Path, chosen.folders))
    )


def _rebased(project: Project, base: Path, roots: list[Path]) -> Project:
    """The project with its paths relative to `base`, which is above its root if outside files ship too."""
    spec = project.spec
    moved = replace(
        spec,
        file=spec.file and os.path.relpath(project.root / spec.file, base),
        cwd=os.path.relpath(project.root / spec.cwd, base),
        paths=[os.path.relpath(root, base) for root in roots],
    )
    return replace(project, spec=moved)


def _stage(
    project: Project,
    selection: Selection,
    declaring: Collection[Path],
    check: Callable[[list[SourceFile]], None],
) -> tuple[Path, list[SourceFile]]:
    """Copy the chosen files into the cache, and add the list of what is left out.

    Return the folder that the bundle starts at, and its files. `declaring` are the files that declare
    dependencies, and so may hold an index's login. `check` may refuse the files before any is read.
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
    """Stage one file. A manifest loses its logins, and a link in node_modules/.bin becomes a script."""
    file, source = staged(original), original.source
    if "node_modules/.bin/" in file.path and source.is_symlink():
        # A copy would look for its own package's files in the wrong folder.
        real = shlex.quote(os.path.relpath(source.resolve(), source.parent.resolve()))
        return with_content(file, f'#!/bin/sh\nexec "$(dirname "$0")"/{real} "$@"\n'.encode())
    if source not in declaring and not _MANIFEST.fullmatch(source.name):
        return file
    if source.suffix == ".py":
        text = file.source.read_bytes().decode(errors="surrogateescape")
        clean = SCRIPT_BLOCK.sub(lambda block: without_logins(block[0]), text)
    else:
        text = read_any_text(file.source)
        clean = without_logins(text) if "@" in text else text
    return file if clean == text else with_content(file, clean.encode(errors="surrogateescape"))
