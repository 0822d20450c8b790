"""Brings a workspace to what a deployment's record says: its apps, files and warm containers."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

import modal
from modal.exception import InvalidError, NotFoundError

from synth_deploy.common.errors import CheckError, PlatformError
from synth_deploy.common.overlap import in_background, together
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging import cache
from synth_deploy.packaging.source_files import SourceFile, files_digest
from synth_deploy.packaging.zips import write_zip
from synth_deploy.platform.base import Placement, Release
from synth_deploy.runtime.deployment import DeploymentRecord, Revision
from synth_deploy.runtime.messages import Request, to_json
from synth_deploy.runtime.migrations import FORMAT, upgrade
from synth_deploy_modal.deploying.apps import GatewayApp, WorkerApp
from synth_deploy_modal.deploying.images import required_program
from synth_deploy_modal.deploying.ownership import DeploymentObjects, OwnApp
from synth_deploy_modal.deploying.startup import await_gateway, await_worker, gateway_answers
from synth_deploy_modal.runtime.errors import retry_refused
from synth_deploy_modal.runtime.layout import Function, Location, Names, WorkerVariant
from synth_deploy_modal.runtime.store import VolumeStore
from synth_deploy_modal.settings import ModalSettings

WARM_DOCUMENT = "warm"
# Shorter than any revision's, so a variant with it serves no rollout.
_UNUSED_TIMEOUT = 10
# Two such archives fit in the 2 MiB that a call carries itself.
_INLINE_BYTES = 900_000
# A handle takes two round trips to look its function up.
_rollouts = lru_cache(WorkerVariant.rollouts)

_ARCHIVES_FOLDER = "files"
# What people edit between deploys. The rest has an archive of its own, which an edit leaves in place.
_SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".toml", ".yaml", ".yml", ".md"}


class Provisioner:
    """Puts a release's files, its worker's app and the gateway's app in place, side by side."""

    def __init__(
        self, release: Release, settings: ModalSettings, revisions: list[Revision], reporter: Reporter
    ) -> None:
        """`revisions` are those in the deployment's record."""
        self._release, self._settings, self._revisions, self._reporter = (
            release,
            settings,
            revisions,
            reporter,
        )
        self._has_trial = release.bundle.project.settings.check
        self._own = DeploymentObjects(names := Names(release.name))
        self._gateway, self._worker = GatewayApp(names), WorkerApp.of(release, settings)
        self._archives = _archives_of(release.bundle.files)
        self._recorded = _archives_used_by(revisions)

    def run(self) -> Placement:
        own, gateway, worker, began = self._own, self._gateway, self._worker, time.time()
        self._start_import()
        self._reporter.detail("uploading the task's files")
        with ThreadPoolExecutor() as pool:
            early = pool.submit(self._place_files) if self._revisions else None
            existing, placed = together(partial(own.app, own.names.base), partial(own.app, worker.name))
            if existing is None:
                own.claim_names()
            uploading = early or pool.submit(self._place_files)
            app_id, (url, starting) = together(
                partial(self._place_worker, placed, uploading.result), partial(self._place_gateway, existing)
            )
        uploading.result()
        if starting:  # A long wait belongs on this thread, where Ctrl-C reaches it.
            self._reporter.detail("starting the gateway")
            await_gateway(starting, url, gateway.deploy_id, began)
            starting.set_tags(gateway.tags)
        if self._settings.warm:
            _check_warm_is_allowed(worker.name, app_id)
        return Placement(url, self._revision_on(app_id).placement)

    def _revision_on(self, app_id: str) -> Revision:
        """The release's revision, placed on the worker's app with this id."""
        worker, archives = self._worker, " ".join(self._archives)
        location = Location(worker.name, app_id, worker.secret, archives, str(self._settings.warm))
        return replace(self._release.revision, placement=asdict(location))

    def _start_import(self) -> None:
        """Send an edit's small archives to a running worker, so that the task imports during the upload."""
        apps = {each.placement["app"]: each.placement["app_id"] for each in self._revisions}
        small = {path: files for path, files in self._archives.items() if _fits_in_a_call(files)}
        is_complete = self._archives.keys() <= {*small, *self._recorded}
        if self._has_trial and not self._release.revision.tried and self._worker.name in apps and is_complete:
            revision = self._revision_on(apps[self._worker.name])
            content = {path: _zipped(files).read_bytes() for path, files in small.items()}
            # Not `spawn`, which takes four more round trips for an input of over 8 KB.
            send = _rollouts(WorkerVariant.of(revision)).remote
            in_background(partial(send, revision.encode(), archives=content))

    def _place_files(self) -> None:
        """Make the stores, and upload the task's files."""
        if self._revisions:  # The Volume is there, and ours: the record was read from it.
            together(self._upload, self._own.create_stores)
        else:
            self._own.create_stores()
            together(self._upload, self._own.mark)

    def _upload(self) -> None:
        """Put the archives on the Volume. Those that a revision uses are sent only if they are gone."""
        volume = VolumeStore(self._own.names).volume.handle

        def send(paths: set[str]) -> None:
            if paths:
                with volume.batch_upload(force=True) as batch:
                    for path in paths:
                        batch.put_file(_zipped(self._archives[path]), path)

        old = self._archives.keys() & self._recorded
        together(
            partial(retry_refused, partial(send, self._archives.keys() - old)),
            partial(retry_refused, lambda: send(old and old - _list_archives(volume))),
        )

    def _place_gateway(self, existing: OwnApp | None) -> tuple[str, modal.App | None]:
        """Deploy the gateway unless it is up to date. Return its URL, and its app if that is yet to start."""
        gateway = self._gateway
        if existing and gateway.tags.items() <= existing.tags.items():
            return gateway.url(), None
        app = gateway.deploy()
        if not gateway_answers(url := gateway.url(), gateway.deploy_id):
            return url, app
        app.set_tags(gateway.tags)
        return url, None

    def _place_worker(self, placed: OwnApp | None, await_upload: Callable[[], None]) -> str:
        """Deploy the worker's app unless it exists, see it start if it never has, and return its id."""
        if not placed:
            self._reporter.detail("building the worker's image")
        app = placed.handle if placed else self._worker.deploy()
        revision = self._revision_on(app_id := app.app_id or "")
        commands = [each.task.command for each in self._revisions if each.placement["app_id"] == app_id]
        if revision.task.command in commands:
            return app_id
        self._reporter.detail("starting a worker")
        variant, content = WorkerVariant.of(revision), revision.encode()

        def start_import(function: Function, *arguments: bytes) -> None:
            """Have a container import the task before the check's requests arrive."""
            await_upload()
            function.spawn(content, *arguments)

        program = required_program(self._release.bundle.project)
        steps = [partial(await_worker, app, self._worker, program)]
        if self._has_trial:
            steps.append(partial(start_import, variant.rollouts()))
        if self._release.imports_twice:
            steps.append(partial(start_import, variant.calls(), Request("GET", "/health").encode()))
        try:
            together(*steps)
        except CheckError:
            if not commands:
                app.stop()  # Modal would go on starting it.
            raise
        return app_id


def look_up_worker(revision: Revision) -> None:
    """Begin to look up the function that ran this revision, for `_start_import` of an edit of it."""
    in_background(_rollouts(WorkerVariant.of(revision)).hydrate)


def _check_warm_is_allowed(app: str, app_id: str) -> None:
    """Try a warm container on an unused variant. Modal does not document whether variants may have them."""
    autoscaler = WorkerVariant(app, app_id, slots=1, workers=1, timeout=_UNUSED_TIMEOUT).rollouts().autoscaler
    try:
        autoscaler.update(min_containers=1)
    except InvalidError as error:
        raise PlatformError(
            "Modal will not keep these workers warm.", detail=str(error), hint="Deploy without --warm."
        ) from None
    finally:
        autoscaler.update(min_containers=0)


def reconcile(record: DeploymentRecord) -> None:
    """Remove the apps, Secrets and archives that no revision uses, and move the warm containers."""
    names = Names(record.name)
    own = DeploymentObjects(names)
    locations = [Location(**revision.placement) for revision in record.revisions]
    unused, secrets, stored, _ = together(
        partial(own.apps, without={names.base, *(each.app for each in locations)}),
        own.secrets,
        partial(VolumeStore(names).get, WARM_DOCUMENT),
        partial(_prune_archives, names, _archives_used_by(record.revisions)),
    )
    _set_warm_containers(record, stored)
    for app in unused.values():
        app.handle.stop()
    for secret in secrets:
        if all(secret.name != each.secret for each in locations):
            secret.remove()


def _set_warm_containers(record: DeploymentRecord, stored: bytes | None) -> None:
    """Give warm containers to the serving revision and its gateway, and to no other revision.

    They cost money for as long as they run, and Modal cannot list a function's variants. So the warm variant
    is written down before it is asked for, and `stored` is that document.
    """
    names = Names(record.name)
    documents = VolumeStore(names)
    current = record.serving
    count = min(int(Location(**current.placement).warm), current.workers) if current else 0
    wanted = WorkerVariant.of(current) if current and count else None
    before = WorkerVariant(**upgrade("warm", json.loads(stored))) if stored else None
    if (
        before
        and before != wanted
        and (app := DeploymentObjects(names).app(before.app))
        and app.id == before.app_id
    ):
        before.rollouts().autoscaler.update(min_containers=0)
    if wanted:
        if wanted != before:
            documents.put(WARM_DOCUMENT, to_json({"format": FORMAT, **asdict(wanted)}))
        wanted.rollouts().autoscaler.update(min_containers=count)
    if wanted or before:
        GatewayApp(names).function().autoscaler.update(min_containers=min(count, 1))
    if before and not wanted:
        documents.delete(WARM_DOCUMENT)


def _archives_of(files: Sequence[SourceFile]) -> dict[str, list[SourceFile]]:
    """Group the files into archives, whose paths on the Volume are named by their content."""
    groups = [[file for file in files if _is_source(file) == wanted] for wanted in (True, False)]
    return {f"{_ARCHIVES_FOLDER}/{files_digest(group)}.zip": group for group in groups if group}


def _archives_used_by(revisions: list[Revision]) -> set[str]:
    return {path for each in revisions for path in Location(**each.placement).archives.split()}


def _fits_in_a_call(files: list[SourceFile]) -> bool:
    return sum(file.size for file in files) < _INLINE_BYTES


def _zipped(files: list[SourceFile]) -> Path:
    """The cached archive of these files."""
    return cache.entry("archives", files_digest(files), partial(write_zip, files))


def _prune_archives(names: Names, needed: Iterable[str]) -> None:
    """Remove every archive but the needed ones."""
    store = VolumeStore(names)
    for path in _list_archives(store.volume.handle).difference(needed):
        store.remove_file(path)


def _list_archives(volume: modal.Volume) -> set[str]:
    try:
        return retry_refused(lambda: {entry.path.lstrip("/") for entry in volume.iterdir(_ARCHIVES_FOLDER)})
    except NotFoundError:
        return set()


def _is_source(file: SourceFile) -> bool:
    path = PurePosixPath(file.path)
    return path.suffix in _SOURCE_SUFFIXES and "node_modules" not in path.parts
