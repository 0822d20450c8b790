"""From the TASK argument to the task's file, its project's root and the way to start it."""

import difflib
import os
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from synth_deploy.common.errors import PackagingError, UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.project.text import listing, read_text, read_toml

_USUAL_FILES = ("task.py", "app.py", "main.py", "server.py")
_MODULE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_PERSONAL_FOLDERS = ("Desktop", "Documents", "Downloads")


class NoTaskFileError(UsageError):
    """A folder was given with no command, and no file in it is plainly the task."""


@dataclass(frozen=True)
class Location:
    """Where the TASK argument points on this machine."""

    path: Path
    """A Python file or a folder."""
    attribute: str | None = None
    import_root: Path | None = None
    """Where a task that was given as a module was found."""

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def locate(task: str) -> Location:
    """Find the file, folder or module that the TASK argument names."""
    given, attribute = task, None
    if ":" in task and not os.path.exists(task):
        given, _, attribute = task.rpartition(":")
        if not attribute.isidentifier():
            raise UsageError(f"{task!r} does not end in a Python name.", hint="Write it as file.py:name.")
    path = Path(os.path.expanduser(given))
    if os.path.isfile(path):
        if path.suffix != ".py":
            hint = f"For a server in another language: give its folder and --command 'PROGRAM {path.name}'."
            raise UsageError(f"{given} is not a Python file.", hint=hint)
        return Location(path.resolve(), attribute)
    if given and os.path.isdir(path) and not (attribute and (path / "__init__.py").is_file()):
        return Location(path.resolve(), attribute)
    if _MODULE.fullmatch(given) and not given.endswith(".py"):
        here = Path.cwd()
        project = next((each for each in (here, *here.parents) if (each / "pyproject.toml").is_file()), here)
        for root in (here, project / "src", project):
            stem = root.joinpath(*given.split("."))
            for file in (stem / "__init__.py", stem.with_suffix(".py")):
                if file.is_file():
                    return Location(file, attribute, root)
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    close = difflib.get_close_matches(path.name, siblings, n=1)
    forms = "TASK is file.py, file.py:name, package.module:name or a folder."
    hint = f"Did you mean {path.with_name(close[0])}?" if close else forms
    raise UsageError(f"There is no such file, folder or module: {given}", hint=hint)


def default_task_file(folder: Path) -> Path | None:
    """The folder's task.py, app.py, main.py or server.py, whichever comes first."""
    return next((folder / name for name in _USUAL_FILES if (folder / name).is_file()), None)


def task_file(folder: Path) -> Path:
    """The task's file in a folder: one with a default name, or the only Python file."""
    if usual := default_task_file(folder):
        return usual
    files = sorted(file.name for file in folder.glob("*.py"))
    if len(files) == 1:
        return folder / files[0]
    choice = f"Name the task's file ({listing(files)}), or give" if files else "Give"
    raise NoTaskFileError(
        f"{folder} has no task.py.", hint=f"{choice} --command to start a server in this folder."
    )


def package_root(file: Path) -> Path:
    """The folder above the outermost package that holds `file`."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier() and not _has_project_file(folder):
        folder = folder.parent
    return folder


def is_shared_folder(folder: Path) -> bool:
    """Whether a folder holds much besides one project, as the home folder and /tmp do."""
    home = Path.home().resolve()
    others = [Path(each) for each in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/opt", "/srv", "/mnt")]
    others += [home / name for name in _PERSONAL_FOLDERS]
    return home.is_relative_to(folder) or any(folder == other.resolve() for other in others)


def own_folder(folder: Path, start: Path, root: Path | None) -> Path | None:
    """The folder that ships whole, or None if only the task's modules may ship.

    The task is in `folder`, its imports start at `start`, and its project, if it has one, is at `root`.
    """
    if (
        root
        and not is_shared_folder(root)
        and (root in (start, start.parent) or start.is_relative_to(root / "src"))
    ):
        return root
    own = start / folder.relative_to(start).parts[0] if folder != start else start
    holds_projects = not (own / ".git").exists() and any(
        os.path.isdir(each / ".git") for each in own.iterdir()
    )
    return None if is_shared_folder(own) or holds_projects else own


def find_root(start: Path, imports: set[str]) -> Path | None:
    """The nearest folder with a pyproject.toml or requirements.txt, unless that is another project's.

    `imports` are the top-level names that the task takes from outside its own folder.
    """
    for folder in (start, *start.parents):
        if folder != start and is_shared_folder(folder):
            break
        if _has_project_file(folder):
            return (
                folder
                if folder in (start, start.parent) or _is_project_of_task(folder, start, imports)
                else None
            )
        if (folder / ".git").exists():
            break
    return None


def _has_project_file(folder: Path) -> bool:
    return (folder / "pyproject.toml").is_file() or requirements_file(folder) is not None


def requirements_file(folder: Path) -> Path | None:
    return max(folder.glob("[Rr]equirements.txt"), default=None)


def manifest_files(folder: Path) -> list[Path]:
    """The files that a package's metadata comes from: its manifests, and the requirements they name."""
    manifests = [folder / name for name in ("pyproject.toml", "setup.py", "setup.cfg")]
    texts = [file.read_text(errors="replace") for file in manifests if file.is_file()]
    named = {folder / name for text in texts for name in re.findall(r"[\w./-]{1,200}\.(?:txt|in)\b", text)}
    return [file for file in (*manifests, *sorted(named)) if os.path.isfile(file)]


def _is_project_of_task(root: Path, start: Path, imports: set[str]) -> bool:
    """Whether the project at `root`, far above the task, provides what the task imports."""
    if start.is_relative_to(root / "src"):
        return True
    if any((base / name).is_dir() for base in (root, root / "src") for name in imports):
        return True
    declared = ""
    if (root / "pyproject.toml").is_file():
        document = read_toml(root / "pyproject.toml")
        if section(document, "tool", "synth-deploy"):
            return True
        declared = str(section(document, "project").get("dependencies", ""))
    for file in (requirements_file(root), root / "uv.lock"):
        declared += read_text(file) if file and file.is_file() else ""
    declared = declared.lower().replace("-", "_")
    # Both of these bring the libraries that a task is served with.
    if "synth_containers" in declared or "synth_optimizers" in declared:
        return True
    return "synth_containers" not in imports and any(name.lower() in declared for name in imports)


def workspace_root(root: Path) -> Path:
    """The uv workspace that `root` is a member of, or `root` itself."""
    for folder in root.parents:
        if (folder / "pyproject.toml").is_file():
            try:
                workspace = section(read_toml(folder / "pyproject.toml"), "tool", "uv", "workspace")
            except PackagingError:
                break
            members, excluded = (
                {
                    each.resolve()
                    for pattern in workspace.get(key, [])
                    if pattern != "."
                    for each in folder.glob(pattern)
                }
                for key in ("members", "exclude")
            )
            return folder if root in members - excluded else root
    return root


def split_command(command: str) -> list[str]:
    """Split `--command` into words. A command with shell syntax is wrapped in `sh -c`."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--command cannot be read: {error}.") from None
    # The task's environment is already what `uv run` would make.
    if words[:2] == ["uv", "run"] and words[2:] and not words[2].startswith("-"):
        words = ["python", *words[2:]] if words[2].endswith(".py") else words[2:]
    if not words:
        raise UsageError(
            "--command is empty.", hint='Give a server that listens on $PORT: --command "node server.js"'
        )
    if "=" in words[0] or {"&&", "||", "|", ";", ">", "2>&1"} & set(words):
        return ["sh", "-c", command]
    return words
