"""A project, packaged for one target."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging import cache, checks
from synth_deploy.packaging.dependencies.declaration import find_declaration
from synth_deploy.packaging.dependencies.environment import pin_imports
from synth_deploy.packaging.dependencies.import_checks import check_imports
from synth_deploy.packaging.dependencies.resolved import Dependencies
from synth_deploy.packaging.dependencies.resolver import resolve
from synth_deploy.packaging.files.contents import choose_files
from synth_deploy.packaging.files.source_files import SourceFile, copy_files, files_digest
from synth_deploy.packaging.files.staging import stage
from synth_deploy.packaging.target import Target
from synth_deploy.project.project import Project
from synth_deploy.project.starting import read_sources


@dataclass(frozen=True)
class Bundle:
    project: Project
    """Its `spec` has the paths of `files`."""
    target: Target
    files: Sequence[SourceFile]
    """Staged copies, so that what is hashed is what ships."""
    dependencies: Dependencies

    @property
    def task_files(self) -> list[SourceFile]:
        """`files`, without our list of what is left out."""
        return [file for file in self.files if file.original]

    @cached_property
    def code_digest(self) -> str:
        return files_digest(self.files)

    def copy_files(self, dest: Path) -> None:
        copy_files(self.files, dest)


def package(
    project: Project,
    target: Target,
    reporter: Reporter,
    check_size: Callable[[Dependencies, list[SourceFile]], None],
) -> Bundle:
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

    editable = [wheel for wheel in dependencies.built if wheel.folder]
    roots = [Path(os.path.normpath(project.root / path)) for path in project.spec.paths]
    roots += [root for wheel in editable for root in wheel.import_roots if root not in roots]
    if not set(roots) <= set(project.sources.roots) or any(wheel.generated for wheel in editable):
        sources = read_sources([*project.sources.roots, *roots], project.entry, project.spec)
        project = replace(project, sources=sources)

    reporter.detail("choosing files")
    chosen = choose_files(project, editable, reporter)
    base, files = stage(project, chosen, declaration.texts, partial(check_size, dependencies))
    check_imports(project, declaration, dependencies, files, reporter)
    checks.check_command(project, target)
    checks.note_absolute_paths(project, target, reporter)
    if project.spec.as_main:
        reporter.note(
            f"Every worker runs {project.spec.file} again, up to its call of serve() or deploy(), because "
            "the script may change the task on its way there. To avoid that, pass the task as 'file.py:name'."
        )
    return Bundle(_rebased(project, base, roots), target, files, dependencies)


def _rebased(project: Project, base: Path, roots: list[Path]) -> Project:
    """The bundle starts above the project's root where files from beside the project ship with it."""
    spec = project.spec
    moved = replace(
        spec,
        file=spec.file and os.path.relpath(project.root / spec.file, base),
        cwd=os.path.relpath(project.root / spec.cwd, base),
        paths=[os.path.relpath(root, base) for root in roots],
    )
    return replace(project, spec=moved)
