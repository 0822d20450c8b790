"""A task with its project: where it is, how it starts, and what it is set to."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from synth_deploy.common.errors import PackagingError, UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.contract.rollouts import OWN_MODEL, OWN_PROVIDER
from synth_deploy.project import layout
from synth_deploy.project.configuration import read_settings, settings_from
from synth_deploy.project.git import Identity
from synth_deploy.project.platform_settings import PlatformSettings, settings_of
from synth_deploy.project.settings import Settings
from synth_deploy.project.source import Sources, imported_packages
from synth_deploy.project.text import parse_toml, read_text, read_toml
from synth_deploy.runtime.deployment import TaskSpec

SCRIPT_BLOCK = re.compile(r"(?m)^# /// script[ \t]*\r?\n((?:#(?: .*|\r)?\n)+?)# ///[ \t]*\r?$")
_GENERIC_FILE_NAMES = re.compile("task|app|main|server|container|service|synth_service_app|__init__|__main__")
_SEARCH_LIBRARIES, _TASK_LIBRARIES = {"dspy", "gepa"}, {"synth_containers", "fastapi", "starlette"}
_PYTHON_SERVERS = {"uvicorn", "gunicorn", "hypercorn", "flask"}


@dataclass(frozen=True)
class TaskReference:
    """A task as its user named it: the TASK argument, or what stands for an object given to `serve`."""

    name: str
    as_main: bool = False
    """The file is this process's script. A worker runs it up to its call of `serve` or `deploy`."""
    argv: Sequence[str] = ()
    is_script: bool = False
    """It is known to be a DSPy or gepa script. Otherwise its imports decide."""


@dataclass(frozen=True, repr=False)
class SavedSecrets:
    """Secrets that a deployment already has, by name and by env file, to use in place of this machine's."""

    named: dict[str, str] = field(default_factory=dict)
    files: dict[Path, dict[str, str]] = field(default_factory=dict)
    newer: dict[str, str] = field(default_factory=dict)
    """Values that another command has set since a watch passed this machine's."""


@dataclass(frozen=True)
class Project:
    """A task with its files' location, its settings and what its source imports."""

    reference: TaskReference
    root: Path
    folder: Path
    """The folder that the task was found in."""
    name: str
    spec: TaskSpec
    """How to start the task. Its paths start at `root`; in `Bundle.project`, at the bundle's top."""
    settings: Settings
    platform_settings: PlatformSettings
    entry: Path | None
    """The Python file that starts the task, if there is one."""
    own_folder: Path | None
    """The folder that ships whole. From elsewhere comes only what the task imports."""
    pyproject: dict[str, Any] = field(repr=False)
    script: dict[str, Any] | None = field(repr=False)
    """The entry's PEP 723 block."""
    sources: Sources = field(repr=False, compare=False)
    from_file: dict[str, Any] = field(repr=False)
    flags: dict[str, Any] = field(repr=False)
    """The settings from flags or keywords. `settings` is these, merged over pyproject.toml's `from_file`."""
    saved_secrets: SavedSecrets = field(default_factory=SavedSecrets)

    @property
    def cwd(self) -> Path:
        """Where the task starts, on this machine."""
        return Path(os.path.normpath(self.root / self.spec.cwd))

    @cached_property
    def identity(self) -> Identity:
        """The signs that tell this project from another that deploys under the same name."""
        return Identity.of(self.folder, self.root, section(self.pyproject, "project").get("name"), self.entry)

    def python_version(self, supported: Sequence[str], default: str) -> str:
        """The Python version to run on: `default`, unless a flag or the project asks for another."""
        declared = self.script if self.script is not None else section(self.pyproject, "project")
        required = str(declared.get("requires-python", ""))
        allowed = [version for version in supported if _allows(required, version)]
        offer = f"This platform has Python {', '.join(supported)}."
        if self.settings.python:
            wanted, source = _minor_version(self.settings.python, "--python"), "--python"
        elif pinned := self._pinned_version():
            wanted, source = pinned
            if self.script is not None and not _allows(required, wanted):
                wanted = ""  # as for uv, a script's own block outranks the folder's pin
        else:
            wanted, source = "", ""
        if wanted and wanted not in supported:
            raise PackagingError(
                f"{source} asks for Python {wanted}.", hint=f"{offer} Choose one with --python."
            )
        if wanted and wanted not in allowed:
            raise PackagingError(f"{source} asks for Python {wanted}, but the project requires {required}.")
        if not allowed:
            raise PackagingError(f"The project requires Python {required}.", hint=offer)
        default = self._venv_version() or default
        return wanted or min(allowed, key=lambda each: abs(int(each[2:]) - int(default[2:])))

    def _venv_version(self) -> str | None:
        """The Python version of the project's .venv, which `uv run` would use."""
        config = layout.workspace_root(self.root) / ".venv/pyvenv.cfg"
        text = read_text(config) if self.script is None and config.is_file() else ""
        found = re.search(r"(?m)^version(?:_info)? *= *(3\.\d+)", text)
        return found[1] if found else None

    def _pinned_version(self) -> tuple[str, str] | None:
        """The version in the nearest .python-version, and that file's path."""
        for folder in (self.own_folder or self.root, self.root, layout.workspace_root(self.root)):
            if (file := folder / ".python-version").is_file():
                for line in read_text(file).splitlines():
                    if re.search(r"\d\.\d", line.partition("#")[0]):
                        return _minor_version(line, str(file)), str(file)
        return None


def load_project(task: TaskReference, platform: str, overrides: Mapping[str, Any]) -> Project:
    """Find the task and read its project and settings, without importing it. `overrides` are the flags."""
    location, as_main = layout.locate(task.name), task.as_main
    file = location.path if location.path.is_file() else None
    start = location.import_root or (layout.package_root(file) if file else location.path)
    likely = file or layout.default_task_file(location.path)
    sources = read_sources([start, location.folder], likely, TaskSpec(as_main=as_main))
    found = layout.find_root(start, {each.top for each in sources.foreign})
    if found and found != start and overrides.get("command") and not any(start.glob("*.py")):
        found = None  # a server in another language has no use for the Python project around it
    root = found or start
    described = root / "pyproject.toml"
    pyproject = read_toml(described) if described.is_file() else {}
    from_file, flags = read_settings(pyproject, described, platform, overrides)
    settings = settings_from(from_file, flags)

    if settings.command is not None and (file is None or "command" in overrides):
        spec = TaskSpec(
            command=layout.split_command(settings.command), cwd=os.path.relpath(location.folder, root)
        )
        scripts = (location.folder / word for word in command_words(spec) if word.endswith(".py"))
        file = next((script.resolve() for script in scripts if script.is_file()), None)
        sources = read_sources([location.folder, *([file.parent] if file else [])], file, spec)
    else:
        settings = settings.model_copy(update={"command": None})
        file = file or layout.task_file(location.path)
        module, roots = module_and_roots(file, root, location.import_root, sources)
        is_script = task.is_script or (not (as_main or location.attribute) and _is_script(file, sources))
        if is_script:
            as_main, settings = True, _with_own_models(settings)
        spec = TaskSpec(
            module=module,
            file=file.relative_to(root).as_posix() if as_main or not file.stem.isidentifier() else None,
            attribute=location.attribute,
            as_main=as_main,
            is_script=is_script,
            paths=[os.path.relpath(each, root) for each in roots],
        )
        if is_script or not set(roots) <= set(sources.roots) or file not in sources.required:
            sources = read_sources(roots, file, spec)
        spec = replace(spec, cwd=os.path.relpath(working_directory(file, root), root))

    if task.argv and not (spec.as_main or spec.attribute):  # `serve` passes a task by its name.
        raise UsageError(
            f"Only a DSPy or gepa script takes arguments, and {task.name} is not one.",
            hint="Give one task, and its settings as flags.",
        )
    return Project(
        reference=task,
        root=root,
        folder=location.folder,
        name=settings.name or _default_name(None if spec.command else file, location.folder, root, pyproject),
        spec=replace(spec, argv=list(task.argv)),
        settings=settings,
        platform_settings=settings.for_platform(settings_of(platform)),
        entry=file,
        own_folder=layout.own_folder(location.folder, start, found),
        pyproject=pyproject,
        script=_script_block(file) if file else None,
        sources=sources,
        from_file=from_file,
        flags=flags,
    )


def _is_script(file: Path, sources: Sources) -> bool:
    """Whether the file's task is its search: it uses DSPy or gepa, and nothing that makes an app."""
    tree = sources.trees.get(file)
    imported = {each.top for each in sources.foreign} | imported_packages(ast.walk(tree) if tree else ())
    if not (tree and imported & _SEARCH_LIBRARIES) or imported & _TASK_LIBRARIES:
        return False
    return not any(
        "app" in (getattr(node, "id", None), getattr(node, "name", None))
        for statement in tree.body
        for node in (statement, *ast.iter_child_nodes(statement))
    )


def _with_own_models(settings: Settings) -> Settings:
    """The settings of a script, which has its own models wherever the user names none."""
    unnamed = {"model", "proposer_model"} - settings.model_fields_set
    if settings.base_url and "model" in unnamed:
        raise UsageError(
            "A DSPy or gepa script chooses where its own model is served, so --base-url would do nothing.",
            hint="Give --model too, or pass the variable that the script reads: --secret OPENAI_BASE_URL",
        )
    return settings.model_copy(update=dict.fromkeys(unnamed, f"{OWN_PROVIDER}/{OWN_MODEL}"))


def _default_name(file: Path | None, folder: Path, root: Path, pyproject: dict[str, Any]) -> str:
    """The deployment's name from the task's file, or else from its package or folder."""
    if file and not _GENERIC_FILE_NAMES.fullmatch(file.stem):
        name = file.stem
    else:
        name = (
            section(pyproject, "project").get("name") if folder in (root, root / "src") else ""
        ) or folder.name
    return re.sub(r"[^a-z0-9]+", "-", str(name).lower()).strip("-")[:32].strip("-") or "task"


def _script_block(file: Path) -> dict[str, Any] | None:
    """The parsed PEP 723 block of a Python file, if it has one."""
    block = SCRIPT_BLOCK.search(file.read_text(encoding="utf-8-sig", errors="replace"))
    if block is None:
        return None
    return parse_toml(re.sub(r"(?m)^# ?", "", block[1]), f"The script block of {file}")


def _minor_version(text: str, source: str) -> str:
    """The `3.12` in a text such as `3.12.4` or `cpython@3.12`."""
    if match := re.search(r"(?<![\d.])\d\.\d+", text):
        return match[0]
    raise UsageError(f"{source} is not a Python version: {text}", hint="Write it as 3.12.")


def _allows(required: str, version: str) -> bool:
    """Whether `requires-python` admits any patch release of a minor version."""
    try:
        specifiers = SpecifierSet(required)
    except InvalidSpecifier:
        raise PackagingError(
            f"requires-python is not valid: {required}", hint='Write it as ">=3.11".'
        ) from None
    return any(f"{version}.{patch}" in specifiers for patch in range(40))


def read_sources(roots: Iterable[Path], file: Path | None, spec: TaskSpec) -> Sources:
    """Read the modules that can be reached from the task's file, or from the module that its command runs."""
    sources = Sources(dict.fromkeys(roots), script=file if spec.as_main or spec.command else None)
    if file:
        sources.add_file(file)
        for package in file.parents:
            if package in sources.roots[:1] or not (package / "__init__.py").is_file():
                break
            sources.add_file(package / "__init__.py", required=False)
    words = command_words(spec)
    for before, word in pairwise(["", *words]):
        if before == "-m" and any(each.startswith("python") for each in words):
            sources.add_module(f"{word}.__main__")
        elif word in _PYTHON_SERVERS or (
            _PYTHON_SERVERS & set(words) and re.fullmatch(r"[\w.]+:[a-z_]\w*", word)
        ):
            sources.add_module(word.partition(":")[0])
    return sources


def command_words(spec: TaskSpec) -> list[str]:
    """The words of the task's command, with those inside `sh -c` split too."""
    command = spec.command or []
    return " ".join(command).split() if command[:1] == ["sh"] else command


def module_and_roots(file: Path, root: Path, given: Path | None, sources: Sources) -> tuple[str, list[Path]]:
    """The name to import the task's file under, and the folders for `sys.path`.

    `given` is the folder in which a task that was named as a module was found.
    """
    base = given or layout.package_root(file)
    tree = sources.trees.get(file)
    levels = [node.level for node in tree.body if isinstance(node, ast.ImportFrom)] if tree else []
    needed = file.parents[min(max([0, *levels]), len(file.parents) - 1)]
    if base.is_relative_to(needed):
        base = needed  # relative imports make a package of a folder, with or without __init__.py
    parts = [part for part in file.relative_to(base).with_suffix("").parts if part != "__init__"]
    module = ".".join(re.sub(r"\W|^(?=\d)", "_", part) for part in parts)
    as_script = not given and not any(levels) and (tree is None or _runs_as_script(tree, file, parts[0]))
    roots = [base, *([file.parent] if as_script else []), root / "src", root]
    return module, [each for each in dict.fromkeys(roots) if each.is_dir()]


def _runs_as_script(tree: ast.Module, file: Path, package: str) -> bool:
    """Whether the file expects its own folder on `sys.path`, as `python file.py` would have it.

    Otherwise the folder stays off the path, where a sibling openai.py would hide that package.
    """
    imported = imported_packages(ast.walk(tree))
    bare = imported - sys.stdlib_module_names - {package, ""}
    return package not in imported or any((file.parent / name).with_suffix(".py").exists() for name in bare)


def working_directory(file: Path, root: Path) -> Path:
    """Where the task starts: the user's folder if it is in the project and holds the task, else the root."""
    here = Path.cwd()
    return here if here.is_relative_to(root) and file.is_relative_to(here) else root
