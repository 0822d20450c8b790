"""Turns a declaration into exact packages for a target. uv runs only when the declaration has changed."""

import os
import re
import shutil
import sys
import tomllib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging import cache
from synth_deploy.packaging.dependencies.builds import (
    Build,
    build,
    manifest_digest,
    no_wheel_error,
    removing_build_leftovers,
)
from synth_deploy.packaging.dependencies.declaration import Declaration
from synth_deploy.packaging.dependencies.installer import Installer, recorded
from synth_deploy.packaging.dependencies.lockfiles import (
    Pin,
    file_name,
    local_path,
    locked_packages,
    pins_for,
)
from synth_deploy.packaging.target import Target
from synth_deploy.packaging.uv import run_uv
from synth_deploy.project.credential_patterns import url_logins

_SETTINGS = re.compile(
    r"UV_(INDEX|INDEX_URL|DEFAULT_INDEX|EXTRA_INDEX_URL|INDEX_STRATEGY|FIND_LINKS|CONSTRAINT|OVERRIDE"
    r"|PRERELEASE|RESOLUTION|EXCLUDE_NEWER|TORCH_BACKEND|CONFIG_FILE|NO_CONFIG)"
)


@dataclass(frozen=True)
class Dependencies:
    """The exact packages of a bundle."""

    installer: Installer
    fetched: list[Pin]
    """Wheels on an index."""
    built: list[Build]

    @cached_property
    def contents(self) -> dict[str, object]:
        """For each package by name, its wheel's file name and hash, or the hash of its build."""
        fetched = {
            pin.name: (file_name(pin.source), pin.source.get("hashes") or pin.source["url"])
            for pin in self.fetched
        }
        return {**fetched, **{each.name: each.digest for each in self.built}}

    @cached_property
    def digest(self) -> str:
        """A hash of the target and each package's content, but not of where the package came from."""
        return cache.fingerprint(self.installer.target.key, self.contents)

    @property
    def pins(self) -> list[str]:
        """Every package as `name==version`, sorted."""
        return sorted([*map(str, self.fetched), *(f"{each.name}=={each.version}" for each in self.built)])

    @property
    def public(self) -> list[str]:
        """Exact requirements that anybody can fetch from PyPI as wheels."""
        return [str(pin) for pin in self.fetched if pin.is_on_pypi]

    def private(self) -> "Dependencies":
        """The packages that are not in `public`."""
        return replace(self, fetched=[pin for pin in self.fetched if not pin.is_on_pypi])

    def install(self) -> Path:
        """Install the packages into a cached folder, as `pip install --target` would, and return it."""
        target = self.installer.target
        failure = f"The task's packages cannot be installed for {target}."

        def make(folder: Path) -> None:
            for each in self.built:  # These go first, since a copy would write through uv's hard links.
                shutil.copytree(each.installed, folder, dirs_exist_ok=True)
            options = ["--compile-bytecode"] if target.is_local else []
            self.installer.install(self.fetched, folder, *options, failure=failure)

        return cache.entry("packages", self.digest, make)

    def sizes(self) -> dict[str, int]:
        """Installed bytes by distribution, largest first."""
        sizes: dict[str, int] = {
            canonicalize_name(metadata.name.partition("-")[0]): sum(
                int(row[2] or 0) for row in recorded(metadata)
            )
            for metadata in self.install().glob("*.dist-info")
        }
        return dict(sorted(sizes.items(), key=lambda item: (-item[1], item[0])))

    def may_provide(self, top: str) -> bool:
        """Whether the packages may provide a top-level module. False only if its import is sure to fail."""
        if any(pin.partition("==")[0] == canonicalize_name(top) for pin in self.pins):
            return True
        folder = self.install()
        places = [folder]
        for hook in folder.glob("*.pth"):
            lines = hook.read_text(errors="replace").splitlines()
            if hook.name != "distutils-precedence.pth" and any(line.startswith("import") for line in lines):
                return True
            places += [folder / line for line in lines if os.path.isdir(folder / line)]
        return any(name.partition(".")[0] == top for place in places for name in os.listdir(place))


def resolve(declaration: Declaration, target: Target, reporter: Reporter) -> Dependencies:
    """Resolve a declaration for a target, or reuse the last result, and build what has no wheel."""
    texts = [*declaration.texts.values(), *declaration.requirements, *_user_uv_settings()]
    installer = Installer(target, declaration.folder, url_logins(texts))
    key = cache.fingerprint(
        target.key,
        declaration.folder,
        declaration.arguments,
        declaration.constraints,
        list(map(os.path.expandvars, texts)),
    )
    known = cache.recall("resolutions", key)
    pins = [Pin(**each) for each in known["pins"]] if known else []
    if not known or known["local"] != _local_manifest_digests(pins):
        reporter.detail(f"resolving {declaration.label}")
        pins = _resolve_afresh(declaration, installer)
        cache.remember(
            "resolutions", key, {"pins": list(map(asdict, pins)), "local": _local_manifest_digests(pins)}
        )
    for pin in pins:
        if not pin.source or (pin.kind == "sdist" and pin.compiled and not target.is_local):
            raise no_wheel_error(pin, target)
    fetched = [pin for pin in pins if pin.kind == "wheels" and not pin.path]
    built = [build(pin, installer, reporter) for pin in pins if pin not in fetched]
    return Dependencies(installer, fetched, built)


def with_tools(dependencies: Dependencies, reporter: Reporter) -> Dependencies:
    """Add the target's tools to the packages. Where the project has a version of its own, that stays."""
    if not (target := dependencies.installer.target).tools:
        return dependencies
    wanted = Declaration("the command's tools", dependencies.installer.folder, requirements=[*target.tools])
    tools = [
        pin for pin in resolve(wanted, target, reporter).fetched if pin.name not in dependencies.contents
    ]
    return replace(dependencies, fetched=[*dependencies.fetched, *tools])


def _resolve_afresh(declaration: Declaration, installer: Installer) -> list[Pin]:
    """Have uv choose the exact packages, from the lock if there is one."""
    target = installer.target
    if check := declaration.lock_check:
        run_uv(
            [*check, "--check"],
            failure=f"{declaration.lock} is out of date, or uv could not check it.",
            hint=f"Run: uv {' '.join(check)}",
            cwd=declaration.folder,
        )
    if declaration.lock:
        command = ["export", "--frozen", "--format=requirements.txt"]
        command += ["--no-hashes", "--no-annotate", "--no-header"]
        failure = f"{declaration.lock} cannot be read."
        exported = run_uv([*command, *declaration.arguments], failure=failure, cwd=declaration.folder)
        pins = pins_for(target, locked_packages(exported, declaration.lock), declaration.lock.parent)
    else:
        pins = _compile(declaration, target, target.uv_options())
        pins = [replace(pin, compiled=_is_compiled(pin, installer)) for pin in pins]
    # The slot stands in for synth_deploy, so a project that depends on it deploys without it.
    return [pin for pin in pins if pin.name != "synth-deploy"]


def _compile(declaration: Declaration, target: Target, options: list[str]) -> list[Pin]:
    """Resolve a declaration that has no lock, with `uv pip compile`."""
    if not (declaration.arguments or declaration.requirements):
        return []
    command = ["pip", "compile", "--format=pylock.toml", "--no-header", *options, *declaration.arguments]
    with cache.scratch() as folder, removing_build_leftovers(declaration.folder):
        if declaration.requirements:
            (folder / "requirements.in").write_text("\n".join(declaration.requirements), encoding="utf-8")
            command.append(str(folder / "requirements.in"))
        if declaration.constraints:
            (folder / "constraints.txt").write_text("\n".join(declaration.constraints), encoding="utf-8")
            command.append(f"--constraints={(folder / 'constraints.txt').as_uri()}")  # uv splits it at spaces
        failure = f"The dependencies in {declaration.label} cannot be resolved for {target}."
        lock = run_uv(command, failure=failure, cwd=declaration.folder)
    return pins_for(target, tomllib.loads(lock).get("packages", []), declaration.folder or Path("/"))


def _is_compiled(pin: Pin, installer: Installer) -> bool:
    """Whether an sdist holds compiled code, as its wheels for other machines show without a slow build."""
    target = installer.target
    if pin.kind != "sdist" or not pin.is_on_pypi or target.is_local:
        return False
    alone = Declaration(str(pin), installer.folder, requirements=[str(pin)])
    options = ["--universal", "--no-deps", f"--python={target.interpreter() or sys.executable}"]
    return any(each.compiled for each in _compile(alone, target, options))


def _local_manifest_digests(pins: Iterable[Pin]) -> list[str]:
    """Digests that change when the metadata of a package on this machine may have."""
    return [manifest_digest(pin.path) for pin in pins if pin.path]


def _user_uv_settings() -> list[str]:
    """The text of the user's uv variables and files that can change a resolution."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [folder / "uv/uv.toml", Path("/etc/uv/uv.toml"), Path(os.environ.get("UV_CONFIG_FILE", ""))]
    files += [
        local_path(each) for name in ("UV_CONSTRAINT", "UV_OVERRIDE") for each in os.getenv(name, "").split()
    ]
    variables = [f"{name}={os.environ[name]}" for name in sorted(filter(_SETTINGS.fullmatch, os.environ))]
    return variables + [file.read_text(errors="replace") for file in files if file.is_file()]
