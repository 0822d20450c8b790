"""Uploads the libraries that a deployment needs for its sessions, as one zip among its documents.

They are no part of a function's code, so they slow neither a cold start nor a deploy without a session.
`entry_points.py` loads them.
"""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement

from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.packaging import cache
from synth_deploy.packaging.source_files import folder_files
from synth_deploy.packaging.uv import run_uv
from synth_deploy.packaging.zips import write_zip
from synth_deploy.runtime.backend import libraries_document
from synth_deploy.sessions.logs import retry
from synth_deploy.sessions.store import SessionStore

_PACKAGES = {"fastapi", "genai-prices", "httpx", "pydantic", "starlette"}


def upload_libraries(deployment: BaseDeployment, store: SessionStore) -> None:
    """Return once the deployment has the libraries. It does nothing if they are there already."""
    if (target := deployment.platform.runner_target(deployment.name)) is None:
        return
    name = libraries_document(target.python, "aarch64" if target.architecture == "arm64" else "x86_64")
    if store.index.read(max_age=1).get(name) == (requirements := _requirements()):
        return

    def build(archive: Path) -> None:
        with cache.scratch() as folder:
            run_uv(
                ["pip", "install", f"--target={folder}", "--no-build", *target.uv_options(), *requirements],
                failure=f"The libraries for sessions cannot be installed for {target}.",
            )
            files = [each for each in folder_files(folder) if "/tests/" not in each.path]
            write_zip([each for each in files if not each.path.startswith("bin/")], archive, bytecode=target)

    content = cache.entry("libraries", cache.fingerprint(target.key, requirements), build).read_bytes()
    retry(lambda: store.stores.documents.put(name, content))
    store.set_in_index({name: requirements})


def _requirements() -> list[str]:
    """Our requirements, up to the versions installed here. An older Python or glibc may need older ones."""
    found = set()
    for each in map(Requirement, requires("synth-deploy") or []):
        if each.name in _PACKAGES:
            with suppress(PackageNotFoundError):
                each.specifier &= f"<={version(each.name)}"
            found.add(f"{each.name}{each.specifier}")
    return sorted(found)
