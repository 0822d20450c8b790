"""Builds the packages that no index offers as a wheel: sdists, git commits, files and folders.

uv installs each alone, into a cached folder. Of an editable folder only the metadata is installed: its source
ships with the task's files, so editing it leaves the dependencies alone.
"""

import ast
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from synth_deploy.common.errors import PackagingError
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging import cache
from synth_deploy.packaging.dependencies.installer import Installer, remove_traces
from synth_deploy.packaging.dependencies.lockfiles import Pin, file_name
from synth_deploy.packaging.file_selection import Reason, Selection
from synth_deploy.packaging.source_files import content_digest, files_digest, folder_files
from synth_deploy.packaging.target import Target
from synth_deploy.project.layout import manifest_files

_NATIVE_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


@dataclass(frozen=True)
class Build:
    """A package that was built on this machine."""

    name: str
    version: str
    installed: Path
    """A folder with this package alone, as `pip install --target` lays it out."""
    digest: str
    folder: Path | None = None
    """For an editable package: its project, which ships as files."""
    import_roots: tuple[Path, ...] = ()
    generated: tuple[Path, ...] = ()
    """The modules that its build wrote into the source, such as a `_version.py`."""


def build(pin: Pin, installer: Installer, reporter: Reporter) -> Build:
    """Build a pin, or take it from the cache. An editable folder is built without its source."""
    if pin.path and not pin.path.exists():
        raise PackagingError(f"The dependency {pin.name} is at {pin.path}, which does not exist.")
    path = pin.path
    if path and pin.source.get("editable"):
        built = _cached_build(pin, installer, reporter, lambda: manifest_digest(path))
        if built.import_roots:
            return built
        pin = replace(pin, source=pin.source | {"editable": False})
    return _cached_build(pin, installer, reporter, lambda: _source_digest(path) if path else "")


def _source_digest(path: Path) -> str:
    """A hash of a local package's file, or of the files in its folder that would ship."""
    if path.is_file():
        return content_digest(path)
    selection = Selection(path)
    selection.add_folder(path)
    return files_digest(selection.files(path))


def manifest_digest(path: Path) -> str:
    """A hash that changes when a local package's metadata may have."""
    files = [path, *manifest_files(path)]
    return cache.fingerprint(path.exists(), [content_digest(file) for file in files if file.is_file()])


def no_wheel_error(pin: Pin, target: Target) -> PackagingError:
    """The error for a compiled package that has no wheel for the target."""
    return PackagingError(
        f"{pin} has no wheel for {target}, and compiled code that is built here would not run there.",
        hint="Choose a version of it that has one, another --python or, on Lambda, another --architecture.",
    )


def _cached_build(
    pin: Pin, installer: Installer, reporter: Reporter, source_state: Callable[[], str]
) -> Build:
    """Build a pin, unless the cache has a build for the same `source_state()`."""

    def make(out: Path) -> None:
        reporter.detail(f"building {pin.name}")
        out.mkdir()
        installed, started = out / "installed", out.stat().st_ctime_ns
        with removing_build_leftovers(pin.path):
            _install_alone(pin, installer, installed)
            roots = _take_editable_hooks(installed, installer.target) if pin.source.get("editable") else []
            generated = [str(module) for root in roots for module in _generated_modules(Path(root), started)]
        if not (installer.target.is_local or file_name(pin.source).endswith(".whl")) and _is_native(
            installed
        ):
            raise no_wheel_error(pin, installer.target)
        facts = {"roots": roots, "generated": generated, "digest": files_digest(folder_files(installed))}
        (out / "facts.json").write_text(json.dumps(facts))

    state = source_state()
    folder = cache.entry("builds", cache.fingerprint(pin.name, pin.source, installer.target.key, state), make)
    if source_state() != state:  # It was saved during the build, so no later build may take this one.
        folder = folder.rename(f"{folder}-{time.time_ns()}")
    facts = json.loads((folder / "facts.json").read_text())
    roots, generated = (tuple(map(Path, facts[key])) for key in ("roots", "generated"))
    if not all(module.exists() for module in generated):
        shutil.rmtree(folder)
        return _cached_build(pin, installer, reporter, source_state)
    installed = folder / "installed"
    version = _metadata(installed).stem.partition("-")[2]
    return Build(pin.name, version, installed, facts["digest"], pin.path if roots else None, roots, generated)


def _generated_modules(root: Path, written_since: int) -> Iterator[Path]:
    """The git-ignored modules under `root` that a build has written since this time."""
    selection = Selection(root)
    selection.add_folder(root)
    for ignored in (Path(path) for path, reason in selection.left_out.items() if reason is Reason.IGNORED):
        for file in (ignored, *ignored.rglob("*")):
            if file.suffix in (".py", ".so") and file.lstat().st_ctime_ns >= written_since:
                yield file


def _install_alone(pin: Pin, installer: Installer, into: Path) -> None:
    """Install one pin into a folder of its own, with an error that fits its kind."""
    # uv would reuse its build of a folder until the folder's manifest changes.
    options = [f"--reinstall-package={pin.name}"] if pin.path else []
    target = installer.target
    if file_name(pin.source).endswith(".whl"):
        failure, hint = f"{pin} cannot be installed for {target}.", ""
    elif pin.kind == "vcs":
        failure = f"{pin} could not be fetched from {pin.source.get('url')} and built for {target}."
        hint = "Check that git can clone it from this machine."
    else:
        failure = f"{pin} has no wheel for {target}, and could not be built from its source."
        hint = "" if target.is_local else "Only a pure-Python package can be built for another machine."
    installer.install([pin], into, *options, failure=failure, hint=hint)


@contextmanager
def removing_build_leftovers(project: Path | None) -> Iterator[None]:
    """Remove the `build` and `.egg-info` folders that setuptools writes into a project during the block."""

    def leftovers() -> set[Path]:
        patterns = ("build", "*.egg-info", "*/*.egg-info") if project and project.is_dir() else ()
        return {path for pattern in patterns if project for path in project.glob(pattern)}

    before = leftovers()
    try:
        yield
    finally:
        for path in leftovers() - before:
            shutil.rmtree(path, ignore_errors=True)


def _take_editable_hooks(installed: Path, target: Target) -> list[str]:
    """Remove an editable install's pointers to its source, and return the folders that they point to.

    Return none if those folders on `sys.path` would not do the same job.
    """
    roots = []
    for hook in sorted(installed.glob("*.pth")):
        roots += [
            line for line in hook.read_text().splitlines() if os.path.isabs(line) and os.path.isdir(line)
        ]
        hook.unlink()
    for finder in installed.glob("__editable__*finder.py"):
        mapping = re.search(r"(?m)^MAPPING\b.*?= (\{.*\})$", finder.read_text())
        places = ast.literal_eval(mapping[1]) if mapping else {}
        if any(Path(place).stem != name for name, place in places.items()):
            return []
        roots += [os.path.dirname(place) for place in places.values()]
        finder.unlink()
    remove_traces(metadata := _metadata(installed))
    pure = "Root-Is-Purelib: true" in (metadata / "WHEEL").read_text()
    return list(dict.fromkeys(map(os.path.realpath, roots))) if pure or target.is_local else []


def _metadata(installed: Path) -> Path:
    """The .dist-info folder of a package that is installed alone."""
    return next(installed.glob("*.dist-info"))


def _is_native(installed: Path) -> bool:
    """Whether a build has compiled Linux or macOS binaries for this machine."""
    if re.search(r"(?m)^Tag: \S+-any$", (_metadata(installed) / "WHEEL").read_text()):
        return False
    return any(file.source.read_bytes().startswith(_NATIVE_STARTS) for file in folder_files(installed))
