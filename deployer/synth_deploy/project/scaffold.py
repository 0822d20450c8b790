"""New projects, from the templates that ship in the wheel."""

import os
import re
import unicodedata
from importlib.resources import files
from pathlib import Path

import tomlkit

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.project.text import read_toml

# Files that every template shares.
_COMMON = "common"
# Static, since a cloud's C library may be older than this machine's
_BUILD_RUST = "cargo rustc --release -- -C target-feature=+crt-static"


def create_project(folder: Path, template: str) -> list[Path]:
    """Write the template's files. Nothing that is already there is changed."""
    root = Path(str(files("synth_deploy_templates").joinpath(_COMMON))).parent
    choices = sorted(each.parent.name for each in root.glob("*/pyproject.toml"))
    if template not in choices:
        raise UsageError(f"There is no template {template!r}.", hint=f"Choose one of: {', '.join(choices)}.")
    if taken := sorted(each.name for each in _files_in(root / template) if (folder / each.name).exists()):
        raise UsageError(f"{folder} already has {' and '.join(taken)}.", hint="Choose a new folder.")

    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in _files_in(root / template) + _files_in(root / _COMMON):
            if not (target := folder / source.name).exists():
                text = source.read_text("utf-8")
                target.write_text(
                    _with_project_name(text, folder) if source.name == "pyproject.toml" else text, "utf-8"
                )
                written.append(target)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}.", hint="Choose another folder."
        ) from None
    return written


def _files_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_file())


def _with_project_name(pyproject: str, folder: Path) -> str:
    """The text of a pyproject.toml, with the project named after its folder."""
    document = tomlkit.parse(pyproject)
    letters = unicodedata.normalize("NFKD", folder.resolve().name).encode("ascii", "ignore").decode()
    if name := "-".join(re.findall("[a-z0-9]+", letters.lower())):
        document["project"]["name"] = name
    return tomlkit.dumps(document)


def first_steps(folder: Path) -> list[str]:
    """The shell commands that take a new project to a URL, or to its first search."""
    settings = section(read_toml(folder / "pyproject.toml"), "tool", "synth-deploy")
    steps = [f"export {name}=..." for name in settings.get("secrets", []) if name not in os.environ]
    if "command" in settings:
        build = _BUILD_RUST if (folder / "Cargo.toml").exists() else "npm install"
        return [*steps, build, "synth-deploy local ."]
    if not (folder / "task.py").exists():
        return [*steps, "synth-deploy optimize train.py"]
    return [*steps, "synth-deploy local task.py"]
