"""The gateway's image and the worker's. Modal builds them, and keeps each layer for later deploys."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import modal

from synth_deploy.packaging import cache
from synth_deploy.packaging.bundle import Bundle
from synth_deploy.packaging.dependencies.resolver import Dependencies
from synth_deploy.packaging.source_files import (
    SourceFile,
    copy_files,
    files_digest,
    runtime_files,
)
from synth_deploy.project.project import Project
from synth_deploy_modal.runtime.layout import PACKAGES_VARIABLE
from synth_deploy_modal.settings import ModalSettings

PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.15")
DEFAULT_PYTHON = "3.12"
# Debian 12's, which Modal's base images have had at least since 2024.
GLIBC = "2.36"

PACKAGES = "/opt/synth-deploy/packages"
_GATEWAY_ONLY = ("synth_deploy/sessions/", "synth_deploy/search/")
_NODE_IMAGE = "node:24-bookworm-slim"


@dataclass(frozen=True)
class BaseImage:
    """The image under the task's packages. `adds_python` has Modal install Python into it."""

    python: str
    image: str | None
    apt: tuple[str, ...]
    adds_python: bool

    @classmethod
    def of(cls, bundle: Bundle, settings: ModalSettings) -> "BaseImage":
        needs_node = (
            required_program(bundle.project) in ("node", "npm", "npx") and "nodejs" not in settings.apt
        )
        image = settings.image or (_NODE_IMAGE if needs_node else None)
        adds_python = image is not None and image.rpartition("/")[2].partition(":")[0] != "python"
        return cls(bundle.target.python, image, tuple(sorted(settings.apt)), adds_python)

    def build(self) -> modal.Image:
        if self.image is None:
            image = modal.Image.debian_slim(self.python)
        else:
            added = self.python if self.adds_python else None
            image = modal.Image.from_registry(self.image, add_python=added).entrypoint([])
        return image.apt_install(*self.apt)


def required_program(project: Project) -> str:
    """The program that a --command task needs of the image; empty if the task brings its own."""
    program = (project.spec.command or [""])[0]
    return "" if "/" in program and not program.startswith("/") else program


def gateway_requirement() -> str:
    """The one library that the gateway's image installs, pinned to the deployer's version."""
    return f"starlette=={version('starlette')}"


def gateway_image() -> modal.Image:
    """The image of the gateway and the runner: Starlette and our runtime."""
    image = modal.Image.debian_slim(DEFAULT_PYTHON).uv_pip_install(
        gateway_requirement(), uv_version=version("uv")
    )
    return image.add_local_dir(_as_folder(runtime_files("synth_deploy_modal")), "/root")


def worker_image(base: BaseImage, dependencies: Dependencies) -> modal.Image:
    """The base image with our runtime and the task's packages, which the worker cannot import."""
    image = _with_packages(base.build(), dependencies.public)
    if (private := dependencies.private()).pins:
        image = _with_packages(image.add_local_dir(private.install(), PACKAGES, copy=True), [])
    runtime = [
        file for file in runtime_files("synth_deploy_modal") if not file.path.startswith(_GATEWAY_ONLY)
    ]
    return image.add_local_dir(_as_folder(runtime), "/root")


def _with_packages(image: modal.Image, requirements: Sequence[str]) -> modal.Image:
    """Install exact requirements and compile all packages, in one layer, since each starts a builder."""
    install = (
        "RUN /.uv/uv pip install --python $(command -v python) --no-config --no-deps --only-binary :all: "
        f"--target {PACKAGES} {shlex.join(requirements)}"
    )
    return image.dockerfile_commands(
        f"COPY --from=ghcr.io/astral-sh/uv:{version('uv')} /uv /.uv/uv",
        f"RUN mkdir -p {PACKAGES}/bin",
        [install] if requirements else [],
        # Not uv, which compiles tests too: over half of numpy and pandas. Some files never compile.
        f"RUN find {PACKAGES} -name '*.py' -not -path '*/tests/*' -print0 "
        "| xargs -0 -r -n 200 -P $(nproc) python -m compileall -qq || true",
        # As installed, a console script starts the worker's interpreter, which cannot see these packages.
        f"RUN find {PACKAGES}/bin -type f -exec sed -i '1s|^#!.*python.*|#!/usr/bin/env python|' {{}} +",
        f"ENV {PACKAGES_VARIABLE}={PACKAGES}",
        ignore=[],  # The default reads the .dockerignore of the user's folder.
    )


def _as_folder(files: Sequence[SourceFile]) -> Path:
    """A cached folder with just these files, since the SDK uploads whole folders."""
    return cache.entry("folders", files_digest(files), partial(copy_files, files))
