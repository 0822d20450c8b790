"""Faults that show without running the task. Each check refuses only when it is certain."""

import ast
import difflib
import json
import os
import re
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from synth_deploy.common.errors import PackagingError
from synth_deploy.common.reporter import Reporter
from synth_deploy.contract.json_values import section
from synth_deploy.packaging.contents import DOTENV_LOADERS
from synth_deploy.packaging.dependencies.declaration import Declaration
from synth_deploy.packaging.dependencies.environment import missing_import_error
from synth_deploy.packaging.dependencies.lockfiles import requirement_name
from synth_deploy.packaging.dependencies.resolver import Dependencies
from synth_deploy.packaging.source_files import SourceFile
from synth_deploy.packaging.target import Target
from synth_deploy.project.layout import workspace_root
from synth_deploy.project.project import Project
from synth_deploy.project.source import called_name, calls_serve_or_deploy, imported_packages
from synth_deploy.project.text import listing, read_text

_ELF_MACHINES = {b"\x3e": "x86_64", b"\xb7": "arm64"}
_MAC_OR_WINDOWS = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ")
_COMPILE = "import sys; compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')"
_TASK_MAKERS = {"Container", "FastAPI", "Starlette", "fastapi"}
# A file that imports nothing else has a task only if it makes one itself.
_TASKLESS_MODULES = {*sys.stdlib_module_names, "synth_containers", "fastapi", "starlette", "pydantic"}
# With one of these, a module can bind names that its source does not spell out.
_DYNAMIC_NAMES = {"*", "globals", "exec", "setattr", "__getattr__", "import_module", "__import__", "runpy"}
_IMPORT_TRICKS = re.compile(
    rb"sys\.modules\W+\w+\W+=|sys\.modules\.\w+|sys\.meta_path|['\"]pip['\"], *['\"]install"
)
# A .env file has a check of its own, and the optimizer calls the task from outside.
_HARMLESS_TO_LACK = {*DOTENV_LOADERS, "synth_optimizers"}


def check_source(project: Project, target: Target) -> None:
    """Refuse a syntax error in a required module, a server that starts on import, or a file with no task."""
    sources = project.sources
    for file, error in sources.syntax_errors.items():
        if file in sources.required and _fails_on_target_too(file, target):
            detail = "".join(traceback.format_exception_only(error)).rstrip()
            raise PackagingError(f"{file} has a syntax error.", detail=detail)
    if (
        project.entry
        and not (project.spec.command or project.spec.as_main)
        and project.entry in sources.trees
    ):
        tree = sources.trees[project.entry]
        _check_no_server_starts(tree, project.entry)
        _check_has_task(tree, project.entry, project.spec.attribute)


def check_working_directory(project: Project) -> None:
    """Refuse a relative path that the task reads, and that exists only from another folder.

    The task might catch the error, and score without its data.
    """
    for path, module in project.sources.reads.items():
        if path in project.sources.writes or os.path.exists(project.cwd / path):
            continue
        for folder in (Path.cwd(), (project.entry or module).parent):
            if os.path.exists(folder / path):
                inside = folder.is_relative_to(project.root)
                remedy = (
                    "Deploy from there" if inside else "Add [tool.synth-deploy] to a pyproject.toml there"
                )
                raise PackagingError(
                    f"{module.name} reads {path}, which is in {folder}. The task starts in {project.cwd}.",
                    hint=f"{remedy}, or build the path from __file__.",
                )


def note_absolute_paths(project: Project, target: Target, reporter: Reporter) -> None:
    """Warn of paths in the source or in `--env` that exist only on this machine."""
    texts = {text for strings in project.sources.strings.values() for text in strings}
    ours = (f"{Path.home()}/", f"{project.root}/")
    named = [text for text in {*texts, *project.settings.env.values()} if text.startswith(ours)]
    if not target.is_local and (found := sorted(filter(os.path.exists, named))):
        reporter.note(f"Only this machine has {listing(found)}. Name the task's files by relative paths.")


def check_command(project: Project, target: Target) -> None:
    """Refuse a `--command` whose program, script or node_modules is missing."""
    if not project.spec.command:
        return
    program, folder = project.spec.command[0], project.cwd
    manifest = folder / "package.json"
    if manifest.is_file() and program in ("node", "npm", "npx") and not (folder / "node_modules").is_dir():
        try:
            needed = json.loads(read_text(manifest)).get("dependencies")
        except (ValueError, AttributeError):
            raise PackagingError(f"{manifest} is not a JSON object.") from None
        if needed and not any("dist" in word or "build" in word for word in project.spec.command):
            raise PackagingError(
                f"{manifest} has dependencies, but no node_modules.", hint="Run: npm install"
            )
    for script in project.spec.command[1:2]:
        if re.fullmatch(r"[\w.][\w./-]*\.([cm]?[jt]s|py|sh|rb)", script) and not (folder / script).exists():
            raise PackagingError(
                f"The command runs {folder / script}, which does not exist.", hint="Build it first."
            )
    if "/" in program and not os.path.isabs(program):
        _check_program(folder / program, target)


def _check_program(program: Path, target: Target) -> None:
    """Refuse a program that is not executable, has CRLF line endings or was built for another machine."""
    if not (program.is_file() and os.access(program, os.X_OK)):
        problem = "is not executable" if program.exists() else "does not exist"
        raise PackagingError(f"The command {program} {problem}.", hint="Build it, and chmod +x it.")
    with open(program, "rb") as stream:
        header = stream.readline(256) + stream.read(20)
    if re.match(rb"#!.*\r\n", header):
        raise PackagingError(f"{program} has Windows line endings.", hint="Save it with LF line endings.")
    is_linux = header.startswith(b"\x7fELF")
    built_for = _ELF_MACHINES.get(header[18:19]) if is_linux else None
    if (
        target.architecture
        and (is_linux or header.startswith(_MAC_OR_WINDOWS))
        and built_for != target.architecture
    ):
        switch = f", or on Lambda pass --architecture {built_for}" if built_for else ""
        raise PackagingError(
            f"{program} was not built for Linux {target.architecture}.",
            hint=f"Build it for that machine{switch}.",
        )


def _fails_on_target_too(file: Path, target: Target) -> bool:
    """Whether a file that we cannot parse is also invalid for the target, whose Python may be newer."""
    if int(target.python[2:]) <= int(sysconfig.get_python_version()[2:]):
        return True
    python = target.interpreter()
    return bool(python and subprocess.run([python, "-ISc", _COMPILE, file], capture_output=True).returncode)


def _check_no_server_starts(tree: ast.Module, file: Path) -> None:
    """Refuse a file that starts a server as it is imported, since that import would never end."""
    starters = {"uvicorn.run", *(f"{name}.serve" for name in _task_names(tree))}
    for statement in tree.body:
        match statement:
            case (
                ast.Expr(value=ast.Call(func=called))
                | ast.Assign(value=ast.Call(func=called))
                | ast.With(items=[ast.withitem(context_expr=ast.Call(func=called)), *_])
            ) if (name := ast.unparse(called)) in starters:
                raise PackagingError(
                    f"{file}, line {called.lineno}, calls {name}() on import, "
                    "so the task could never be loaded.",
                    hint='Move the call under `if __name__ == "__main__":`.',
                )
        if calls_serve_or_deploy(statement):
            return


def _task_names(tree: ast.Module) -> dict[str, str]:
    """Top-level names that are plainly an app or a Container, each with the name of what made it."""
    found: dict[str, str] = {}
    for statement in tree.body:
        match statement:
            case ast.Delete():
                found.clear()
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=value)
            ):
                found.pop(name, None)
                if isinstance(value, ast.Call) and called_name(value) in _TASK_MAKERS:
                    found[name] = called_name(value)
    return found


def _check_has_task(tree: ast.Module, file: Path, attribute: str | None) -> None:
    """Refuse a file that plainly holds no task, several, or not the one that `attribute` names."""
    names, tasks = _names_in(tree), _task_names(tree)
    if names & _DYNAMIC_NAMES or (not attribute and "synth_deploy" in names):
        return
    if attribute:
        if attribute not in names:
            close = list(tasks) or difflib.get_close_matches(attribute, names, n=1)
            hint = f"Did you mean {file.name}:{close[0]}?" if close else ""
            raise PackagingError(f"{file} has no {attribute!r}.", hint=hint)
        return
    containers = [name for name, maker in tasks.items() if maker == "Container"]
    if len(containers) > 1:
        hint = f"Name one, as in {file.name}:{containers[0]}"
        raise PackagingError(f"{file} holds several tasks: {', '.join(containers)}.", hint=hint)
    if "app" not in names and not _may_hold_task(tree):
        raise PackagingError(
            f"{file} holds no task.",
            hint="It needs a synth_containers.Container or an ASGI app in a top-level variable. "
            f"If a function makes it, name that: {file.name}:FUNCTION",
        )


def _may_hold_task(tree: ast.Module) -> bool:
    """False if importing the module plainly binds no task: it has no way to make one, or never does."""
    if imported_packages(ast.walk(tree)) <= _TASKLESS_MODULES and not _names_in(tree) & _TASK_MAKERS:
        return False
    for statement in tree.body:
        match statement:
            case ast.Import() | ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                continue
            case ast.ImportFrom() if imported_packages([statement]) <= _TASKLESS_MODULES:
                continue
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]), orelse=[]):
                continue
            case ast.Expr(value=value) | ast.Assign(value=value) if not any(
                isinstance(node, ast.Name) for node in ast.walk(value)
            ):
                continue  # A docstring or a constant
        return True
    return False


def _names_in(tree: ast.Module) -> set[str]:
    """Every name that the module defines, uses or imports, in any scope."""
    fields = ("id", "name", "asname", "attr", "module")
    values = (getattr(node, field, None) for node in ast.walk(tree) for field in fields)
    return {value.partition(".")[0] for value in values if isinstance(value, str)}


def check_imports(
    project: Project,
    declaration: Declaration,
    dependencies: Dependencies,
    files: Sequence[SourceFile],
    reporter: Reporter,
) -> None:
    """Refuse an import or a child process that works for the task's author and would fail once deployed."""
    if project.platform_settings.brings_packages or "PYTHONPATH" in project.settings.env:
        return  # either may bring packages of its own
    development = _development_packages(project)
    waived = {*project.settings.exclude, *_HARMLESS_TO_LACK}
    most_serious_first = sorted(
        project.sources.foreign, key=lambda each: (each.required, each.is_child, each.guarded), reverse=True
    )
    seen = set()
    for found in most_serious_first:
        if found.top in seen:
            continue
        falls_back = found.guarded and found.top not in waived and _uv_run_finds(found.top, project)
        if not (found.required or falls_back or _is_among(found.top, development)):
            continue
        seen.add(found.top)
        if dependencies.may_provide(found.top) or _may_be_local(found.top, project, files):
            continue
        error = missing_import_error(found, declaration)
        # A child process that lacks its module fails quietly, and a right answer then scores 0.
        if found.required or found.is_child:
            raise error
        if falls_back:
            raise PackagingError(
                f"{error.message} The task has it here, and may score otherwise without it.",
                hint=f"{error.hint}\nTo deploy without it, pass --exclude {found.top}",
            )
        reporter.note(f"{found.file.name} may import {found.top}, which is only in a group or an extra.")


def _uv_run_finds(top: str, project: Project) -> bool:
    """Whether `uv run` would find this module: it is in the project's .venv or in a default group."""
    groups = section(project.pyproject, "dependency-groups")
    default = section(project.pyproject, "tool", "uv").get("default-groups", ["dev"])
    chosen = [group for name, group in groups.items() if default == "all" or name in default]
    folders = (workspace_root(project.root) / ".venv").glob("lib/python3*/site-packages")
    installed = any((each / top).is_dir() or (each / f"{top}.py").is_file() for each in folders)
    return installed or _is_among(top, _requirement_names(chosen))


def _development_packages(project: Project) -> set[str]:
    """The packages in the project's groups, extras and other requirements files."""
    groups = [*section(project.pyproject, "dependency-groups").values()]
    groups += section(project.pyproject, "project", "optional-dependencies").values()
    groups += [read_text(file).splitlines() for file in project.root.glob("*requirements*.txt")]
    groups.append(section(project.pyproject, "tool", "uv").get("dev-dependencies", []))
    return _requirement_names(groups)


def _requirement_names(groups: Sequence[object]) -> set[str]:
    return {requirement_name(each) for group in groups if isinstance(group, list) for each in group}


def _is_among(top: str, distributions: set[str]) -> bool:
    """Whether one of the distributions is named after the module, as `pyyaml` is after `yaml`."""
    name = canonicalize_name(top)
    return not distributions.isdisjoint((name, f"py{name}", f"python-{name}"))


def _may_be_local(top: str, project: Project, files: Sequence[SourceFile]) -> bool:
    """Whether the task may get the module from its own files, or by changing the import system."""
    if any(_IMPORT_TRICKS.search(file.read_bytes()) for file in project.sources.required):
        return True
    modules = (file.path for file in files if file.path.endswith((".py", ".pyc", ".so", ".zip", ".whl")))
    return any(top in re.split(r"[/.-]", path)[:-1] for path in modules)
