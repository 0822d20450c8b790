"""Deploys to this machine: a folder of state, and a server on loopback."""

from __future__ import annotations

import json
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.home import state_dir
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging.source_files import copy_files
from synth_deploy.packaging.target import Target
from synth_deploy.platform.base import Capacity, LogLine, LogQuery, Placement, Platform, Release, ServedBy
from synth_deploy.runtime.deployment import DeploymentRecord, Revision
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy_local import instances
from synth_deploy_local.database import (
    QUEUE_LIMIT,
    LocalRunnerQueue,
    LogTable,
    database_path,
    open_database,
    open_store,
    read_secrets,
    secrets_document,
)
from synth_deploy_local.settings import LocalSettings

if TYPE_CHECKING:
    from synth_deploy.packaging.bundle import Bundle
    from synth_deploy.project.project import Project

PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.15")


class LocalPlatform(Platform):
    name = "local"
    own: LocalSettings
    queue_limit = QUEUE_LIMIT
    is_remote = False

    def target(self, project: Project) -> Target:
        return Target(project.python_version(PYTHONS, sysconfig.get_python_version()), None, None)

    def planned_resources(self, name: str, bundle: Bundle) -> list[str]:
        return [
            f"a server on 127.0.0.1, port {self.own.port or 'to be chosen'}",
            f"a state folder for {name}",
        ]

    def connect(self) -> None:
        """This machine needs no credentials."""

    def capacity(self) -> Capacity:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        # Half the memory: the machine has other work.
        return Capacity(cores, memory_mb // 2, max_slots=self.settings.concurrency, max_workers=1)

    def provision(self, release: Release, record: DeploymentRecord | None, reporter: Reporter) -> Placement:
        bundle, revision = release.bundle, release.revision
        if (python := bundle.target.interpreter()) is None:
            version = bundle.target.python
            raise PlatformError(
                f"The task needs Python {version}, which was not found.",
                hint=f"Run: uv python install {version}",
            )
        folder = state_dir("local", release.name)
        open_database(folder).create_file()
        if record and record.is_outdated:  # Its server runs the earlier release's code.
            instances.stop(folder, instances.running(folder))
        port = self._ensure_server(folder, record, release.attached)
        # Copied, since a task may write into its packages, and the build cache serves other tasks too.
        _make_folder_once(
            folder / "packages" / bundle.dependencies.digest,
            lambda to: shutil.copytree(bundle.dependencies.install(), to, symlinks=True),
        )
        _make_folder_once(folder / "code" / bundle.code_digest, partial(copy_files, bundle.files))
        if release.secrets:
            open_store(folder, Purpose.DOCUMENTS).put(
                secrets_document(revision.secrets_id), json.dumps(dict(release.secrets)).encode()
            )
        details = {
            "code": bundle.code_digest,
            "packages": bundle.dependencies.digest,
            "python": str(python),
            "python_version": bundle.target.python,
        }
        return Placement(f"http://127.0.0.1:{port}", details)

    def reconcile(self, record: DeploymentRecord) -> None:
        folder = _state_folder(record.name)
        in_use = instances.code_in_use(folder)
        for kind in ("code", "packages"):
            needed = in_use | {revision.placement[kind] for revision in record.revisions}
            for copy in (folder / kind).iterdir():
                if copy.name not in needed:
                    shutil.rmtree(copy)
        secrets = {secrets_document(revision.secrets_id) for revision in record.revisions}
        documents = open_store(folder, Purpose.DOCUMENTS)
        for name, _ in documents.scan((secrets_document(""),)):
            if name not in secrets:
                documents.delete(name)

    def store(self, name: str, purpose: Purpose) -> Store:
        return open_store(_state_folder(name), purpose)

    def secrets(self, name: str, revision: Revision) -> dict[str, str]:
        return read_secrets(_state_folder(name), revision)

    def runner_queue(self, name: str) -> LocalRunnerQueue:
        return LocalRunnerQueue(_state_folder(name))

    def runner_target(self, name: str) -> None:
        return None

    def names(self) -> list[str]:
        return sorted(
            folder.name for folder in state_dir("local").iterdir() if database_path(folder).exists()
        )

    def resources(self, name: str) -> list[str]:
        if name not in self.names():
            return []
        servers = [
            f"the server on port {instance.port}" for instance in instances.running(_state_folder(name))
        ]
        return [*servers, f"the state folder {_state_folder(name)}, with its rollout records"]

    def destroy(self, name: str) -> None:
        if name in self.names():
            instances.stop(_state_folder(name), instances.running(_state_folder(name)))
            # Moved away first, so that no write of another command can make the database again.
            with tempfile.TemporaryDirectory(dir=state_dir(), prefix="removing-") as going:
                database_path(_state_folder(name).rename(Path(going, name))).unlink()

    def fetch_logs(self, name: str, query: LogQuery, follow: bool = False) -> Iterator[LogLine]:
        lines = LogTable(_state_folder(name)).read(query.since, query.until, query.containing, follow)
        return (LogLine(*line) for line in lines)

    def follow_logs(self, name: str, query: LogQuery) -> Iterator[LogLine]:
        return self.fetch_logs(name, query, follow=True)

    def served_by(self, name: str) -> ServedBy:
        if not (running := instances.running(_state_folder(name))):
            return ServedBy.NOBODY
        return ServedBy.THIS_PROCESS if any(each.is_ours for each in running) else ServedBy.OTHER_PROCESS

    def stop_serving(self, name: str) -> None:
        instances.stop(
            _state_folder(name), [each for each in instances.running(_state_folder(name)) if each.is_ours]
        )

    def written_files(self, name: str) -> Path:
        return instances.written_folder(_state_folder(name))

    def _ensure_server(self, folder: Path, record: DeploymentRecord | None, attached: bool) -> int:
        """Start a server unless one runs, and return its port: the one asked for, or else the last one."""
        running = [instance.port for instance in instances.running(folder)]
        last = urlsplit(record.url).port if record else None
        port = self.own.port or (running[0] if running and last not in running else last) or 0
        return port if port in running else instances.start(folder, port, attached).port


def _make_folder_once(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a folder, whole or not at all, unless it exists."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as staging:
            write(Path(staging, path.name))
            os.rename(Path(staging, path.name), path)


def _state_folder(name: str) -> Path:
    return state_dir("local") / name
