"""Where a project says what it depends on."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from synth_deploy.common.errors import PackagingError, UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.project.layout import manifest_files, requirements_file, workspace_root
from synth_deploy.project.project import SCRIPT_BLOCK, Project
from synth_deploy.project.text import read_text, read_toml

_INCLUDED = re.compile(r"(?m)^\s*(?:-r|-c|--requirement|--constraint)[ =]*(.+?)\s*(?:\s#.*)?$")
# In `[tool.uv]`, and in a lock's `[manifest]`
_RESOLUTION_RULES = {"override-dependencies", "constraint-dependencies", "overrides", "constraints"}
_NON_INDEX_KEYS = {"git", "path", "url", "source"}


@dataclass(frozen=True)
class Declaration:
    """What a project says that it depends on, in the form that uv takes."""

    label: str
    """What to call it in a message."""
    folder: Path | None = None
    """Where uv runs, and so whose index settings it uses."""
    arguments: list[str] = field(default_factory=list)
    lock: Path | None = None
    texts: dict[Path, str] = field(default_factory=dict, repr=False)
    """The files that decide the result, or the part of them that does."""
    requirements: list[str] = field(default_factory=list, repr=False)
    constraints: list[str] = field(default_factory=list, repr=False)
    remedy: str = ""
    """How to add the package {name}."""
    lock_check: list[str] = field(default_factory=list)
    """The uv command that tells whether `lock` is up to date, where its versions alone cannot show that."""


def find_declaration(project: Project) -> Declaration | None:
    """The project's dependencies: from a script block, uv.lock, pyproject.toml or requirements.txt."""
    root, workspace = project.root, workspace_root(project.root)
    extras = [f"--extra={name}" for name in project.settings.extras]
    described = section(project.pyproject, "project")
    manifests = _read_existing(
        *(folder / name for folder in (root, workspace) for name in ("pyproject.toml", "uv.toml"))
    )

    if project.entry and project.script is not None:
        script, lock = project.entry, Path(f"{project.entry}.lock")
        block = SCRIPT_BLOCK.search(script.read_text(encoding="utf-8-sig", errors="replace"))
        lock_check = []
        if lock.is_file():
            declared = [_Declared(script, project.script, project.script.get("dependencies"))]
            lock_check = _check_lock(lock, declared, ["lock", "--script", script.name])
        return Declaration(
            f"the script block of {script.name}",
            script.parent,
            ["--script", str(script)] if lock.is_file() else [str(script)],
            lock=lock if lock.is_file() else None,
            texts={script: block[0] if block else ""} | _read_existing(lock, script.with_name("uv.toml")),
            remedy=f"Run: uv add --script {script.name} {{name}}",
            lock_check=lock_check,
        )
    remedy = "Run: uv add {name}  (development groups are not deployed; for an extra, pass --extra)"
    if project.pyproject and (lock := workspace / "uv.lock").is_file():
        texts = manifests | _read_existing(lock)
        lock_check = _check_lock(lock, _locked_declarations(project, lock), ["lock"])
        return Declaration(
            "uv.lock",
            root,
            ["--no-default-groups", *extras],
            lock,
            texts,
            remedy=remedy,
            lock_check=lock_check,
        )
    other = poetry_or_pdm_lock(root)
    is_dynamic = "dependencies" in described.get("dynamic", [])
    if described.get("dependencies") or is_dynamic or (described and extras):
        # uv keeps a project's metadata until its pyproject.toml changes, whatever that reads.
        refresh = [f"--refresh-package={described.get('name')}"] if is_dynamic else []
        return Declaration(
            f"pyproject.toml and {other.name}" if other else "pyproject.toml",
            root,
            ["pyproject.toml", *extras, *refresh],
            texts=manifests | _read_existing(*manifest_files(root)),
            requirements=own_project(project),
            constraints=locked_versions(other),
            remedy=remedy,
        )
    if extras:
        raise UsageError("--extra needs a pyproject.toml with [project.optional-dependencies].")
    if other and (needed := poetry_requirements(project.pyproject)):
        versions, remedy = locked_versions(other), "Run: poetry add {name}"
        return Declaration(other.name, root, [], None, manifests, needed, versions, remedy)
    if file := requirements_file(root):
        texts, remedy = manifests | _read_requirements_files(file, {}), f"Add {{name}} to {file.name}."
        return Declaration(file.name, root, [file.name], None, texts, own_project(project), remedy=remedy)
    return None


def own_project(project: Project) -> list[str]:
    """The editable requirement for the project itself, if `uv run` would install it."""
    packaged = section(project.pyproject, "tool", "uv").get("package", "build-system" in project.pyproject)
    return [f"-e {project.root.as_uri()}"] if packaged and "project" in project.pyproject else []


class _Declared(NamedTuple):
    """One list of requirements that a lock must meet."""

    file: Path
    document: dict[str, Any]
    requirements: Any


def _locked_declarations(project: Project, lock: Path) -> list[_Declared]:
    """The requirements of the project, of its chosen extras, and of each folder that the lock names."""
    own, described = project.root / "pyproject.toml", section(project.pyproject, "project")
    lists = [section(described, "optional-dependencies").get(each) for each in project.settings.extras]
    declared = [_Declared(own, project.pyproject, each) for each in (*lists, described.get("dependencies"))]
    sources = [section(package, "source") for package in read_toml(lock).get("package", [])]
    folders = {each[key] for each in sources for key in ("editable", "directory", "virtual") if key in each}
    for folder in sorted({".", *folders}):
        file = Path(os.path.normpath(lock.parent / folder / "pyproject.toml"))
        if file != own and file.is_file():
            document = read_toml(file)
            declared.append(_Declared(file, document, section(document, "project").get("dependencies")))
    return declared


def _check_lock(lock: Path, declarations: list[_Declared], command: list[str]) -> list[str]:
    """Refuse a lock that `uv run` would update, since the deployed task would run on other packages.

    Only plain versions from an index can be judged here. If there is anything else, such as a git source or
    an override, return the uv command that must judge the lock too.
    """
    locked, text = read_toml(lock), read_text(lock)
    settings = [section(each.document, "tool", "uv") for each in declarations]
    has_rules = any(_RESOLUTION_RULES & each.keys() for each in (*settings, section(locked, "manifest")))
    members = set(section(locked, "manifest").get("members", []))
    is_plain = not has_rules and " index = " not in text
    is_plain &= all(
        canonicalize_name(name) in members for each in settings for name in section(each, "sources")
    )
    for file, _, requirements in declarations:
        for requirement in parse_requirements(requirements if isinstance(requirements, list) else []):
            name = canonicalize_name(requirement.name)
            packages = [each for each in locked.get("package", []) if each["name"] == name]
            versions = [each["version"] for each in packages if "registry" in each["source"]]
            fits = any(requirement.specifier.contains(each, prereleases=True) for each in versions)
            is_named = all(
                f'"{word}"' in text for word in (name, *map(canonicalize_name, requirement.extras))
            )
            if not is_named or (versions and not (fits or requirement.marker or has_rules)):
                shown = name if requirement.url else requirement
                raise PackagingError(
                    f"{os.path.relpath(file, lock.parent)} depends on {shown}, which {lock.name} lacks.",
                    hint=f"Run: uv {' '.join(command)}",
                )
            is_plain &= not requirement.url and (name in members or (fits and len(versions) == len(packages)))
    return [] if is_plain else command


def parse_requirements(lines: Iterable[object]) -> Iterator[Requirement]:
    """The valid requirements among these lines. uv reports the others."""
    for line in lines:
        with suppress(InvalidRequirement):
            yield Requirement(str(line).strip())


def _read_existing(*files: Path) -> dict[Path, str]:
    """The text of each of these files that exists."""
    return {file: file.read_text(errors="replace") for file in files if file.is_file()}


def _read_requirements_files(file: Path, found: dict[Path, str]) -> dict[Path, str]:
    """Add to `found` the text of a requirements file, and of those that it includes with -r or -c."""
    found[file] = read_text(file)
    for name in _INCLUDED.findall(found[file]):
        included = Path(os.path.normpath(file.parent / name.strip("'\"")))
        if included not in found and os.path.isfile(included):
            _read_requirements_files(included, found)
    return found


def poetry_or_pdm_lock(root: Path) -> Path | None:
    return next((root / name for name in ("poetry.lock", "pdm.lock") if (root / name).is_file()), None)


def locked_versions(lock: Path | None) -> list[str]:
    """A Poetry or PDM lock as constraints, less packages with several versions or from outside the index."""
    packages = read_toml(lock).get("package", []) if lock else []
    pins = {
        (each["name"], each["version"])
        for each in packages
        if {"name", "version"} <= each.keys() and _NON_INDEX_KEYS.isdisjoint(each)
    }
    versions = Counter(name for name, _ in pins)
    return sorted(f"{name}=={version}" for name, version in pins if versions[name] == 1)


def poetry_requirements(pyproject: dict[str, Any]) -> list[str]:
    """The names in `[tool.poetry.dependencies]`. Empty unless all come from the usual index."""
    found = []
    for name, written in section(pyproject, "tool", "poetry", "dependencies").items():
        details = written if isinstance(written, dict) else {}
        if isinstance(written, list) or not details.keys() <= {"version", "extras", "optional", "markers"}:
            return []
        if name != "python" and not details.get("optional"):
            extras = f"[{','.join(details['extras'])}]" if details.get("extras") else ""
            found.append(name + extras + (f"; {details['markers']}" if "markers" in details else ""))
    return found
