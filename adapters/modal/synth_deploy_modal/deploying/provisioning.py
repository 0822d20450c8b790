"""Brings a workspace to what a deployment's record says: its apps, files and warm containers."""

import json
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

import modal
from modal.exception import InvalidError, NotFoundError

from synth_deploy.common.errors import CheckError, PlatformError
from synth_deploy.common.overlap import in_background, together
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging.source_files import SourceFile, files_digest
from synth_deploy.packaging.zips import write_zip
from synth_deploy.platform.base import Placement, Release
from synth_deploy.runtime.deployment import DeploymentRecord, Revision
from synth_deploy.runtime.messages import Request, to_json
from synth_deploy.runtime.migrations import FORMAT, upgrade
from synth_deploy_modal.deploying.apps import GatewayApp, WorkerApp
from synth_deploy_modal.deploying.images import required_program
from synth_deploy_modal.deploying.ownership import DeploymentObjects
from synth_deploy_modal.deploying.startup import await_gateway, await_worker, gateway_answers
from synth_deploy_modal.runtime.errors import retry_refused
from synth_deploy_modal.runtime.layout import Location, Names, WorkerVariant
from synth_deploy_modal.runtime.store import VolumeStore
from synth_deploy_modal.settings import ModalSettings

WARM_DOCUMENT = "warm"
# Shorter than any revision's, so a variant with it serves no rollout.
_UNUSED_TIMEOUT = 10
# Two such archives fit in the 2 MiB that a call carries itself.
_INLINE_BYTES = 900_000
# A handle takes two round trips to look its function up.
_rollouts = lru_cache(WorkerVariant.rollouts)

Archives = Mapping[str, Sequence[SourceFile]]


def provision(
    release: Release, settings: ModalSettings, revisions: list[Revision], reporter: Reporter, has_trial: bool
) -> Placement:
    """Put the gateway's app, the worker's app and the release's files in place, side by side."""
    names, began = Names(release.name), time.time()
    own, gateway, worker = DeploymentObjects(names), GatewayApp(names), WorkerApp.of(release, settings)
    recorded = {path for each in revisions for path in Location(**each.placement).archives.split()}
    archives, starting = _archives_of(release.bundle.files), list[modal.App]()

    def location(app_id: str) -> dict[str, str]:
        return Location(
            worker.name, app_id, worker.secret, " ".join(archives), str(settings.warm)
        ).as_placement()

    def place_gateway() -> str:
        """Deploy the gateway unless it is up to date, and return its URL."""
        if existing and gateway.tags.items() <= existing.tags.items():
            return gateway.url()
        app = gateway.deploy()
        if gateway_answers(url := gateway.url(), gateway.deploy_id):
            app.set_tags(gateway.tags)
        else:
            starting.append(app)  # A long wait belongs on the main thread, where Ctrl-C reaches it.
        return url

    def place_files() -> None:
        """Make the stores, and upload the task's files."""
        upload = partial(_upload_archives, names, archives, recorded)
        if revisions:  # The Volume is there, and ours: the record was read from it.
            together(upload, own.create_stores)
        else:
            own.create_stores()
            together(upload, own.mark)

    def place_worker() -> str:
        """Deploy the worker's app unless it exists, see it start if it never has, and return its id."""
        if not placed:
            reporter.detail("building the worker's image")
        app = placed.handle if placed else worker.deploy()
        revision = replace(release.revision, placement=location(app_id := app.app_id or ""))
        users = [each for each in revisions if Location(**each.placement).app_id == app_id]
        if not any(each.task.command == revision.task.command for each in users):
            reporter.detail("starting a worker")
            # If the files are there, the containers import the task before the check's requests arrive.
            variant, to_import = WorkerVariant.of(revision), revision.encode() if uploading.done() else None
            steps: list[Callable[[], object]] = [
                partial(await_worker, app, worker, required_program(release.bundle.project))
            ]
            if has_trial:
                steps.append(partial(variant.rollouts().spawn, to_import))
            if release.imports_twice and to_import:
                steps.append(partial(variant.calls().spawn, to_import, Request("GET", "/health").encode()))
            try:
                together(*steps)
            except CheckError:
                if not users:
                    app.stop()  # Modal would go on starting it.
                raise
        return app_id

    app_ids = {at.app: at.app_id for at in (Location(**each.placement) for each in revisions)}
    if has_trial and worker.name in app_ids and not release.revision.tried:
        edited = replace(release.revision, placement=location(app_ids[worker.name]))
        in_background(partial(_start_import, edited, archives, recorded))
    reporter.detail("uploading the task's files")
    with ThreadPoolExecutor() as pool:
        early = pool.submit(place_files) if revisions else None
        existing, placed = together(partial(own.app, names.base), partial(own.app, worker.name))
        if existing is None:
            own.claim_names()
        uploading = early or pool.submit(place_files)
        app_id, url = together(place_worker, place_gateway)
    uploading.result()
    for app in starting:
        reporter.detail("starting the gateway")
        await_gateway(app, url, gateway.deploy_id, began)
        app.set_tags(gateway.tags)
    if settings.warm:
        _check_warm_is_allowed(
            WorkerVariant(worker.name, app_id, slots=1, workers=1, timeout=_UNUSED_TIMEOUT)
        )
    return Placement(url, location(app_id))


def look_up_worker(revision: Revision) -> None:
    """Begin to look up the function that ran this revision, for `_start_import` of an edit of it."""
    in_background(_rollouts(WorkerVariant.of(revision)).hydrate)


def _start_import(revision: Revision, archives: Archives, recorded: Collection[str]) -> None:
    """Send a worker the revision with its small archives, so that the task imports during the upload."""
    small = {
        path: files for path, files in archives.items() if sum(file.size for file in files) < _INLINE_BYTES
    }
    if all(path in small or path in recorded for path in archives):
        with tempfile.TemporaryDirectory() as scratch:
            content = {path: _zipped(small, path, scratch).read_bytes() for path in small}
        # Not `spawn`, which takes four more round trips for an input of over 8 KB.
        _rollouts(WorkerVariant.of(revision)).remote(revision.encode(), archives=content)


def _check_warm_is_allowed(unused: WorkerVariant) -> None:
    """Try a warm container on an unused variant. Modal does not document whether variants may have them."""
    autoscaler = unused.rollouts().autoscaler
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
    archives = [path for each in locations for path in each.archives.split()]
    unused, secrets, stored, _ = together(
        partial(own.apps, without={names.base, *(each.app for each in locations)}),
        own.secrets,
        partial(VolumeStore(names).get, WARM_DOCUMENT),
        partial(_prune_archives, names, archives),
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


_ARCHIVES_FOLDER = "files"
# What people edit between deploys. The rest has an archive of its own, which an edit leaves in place.
_SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".toml", ".yaml", ".yml", ".md"}


def _archives_of(files: Sequence[SourceFile]) -> Archives:
    """Group the files into archives, whose paths on the Volume are named by their content."""
    groups = [[file for file in files if _is_source(file) == wanted] for wanted in (True, False)]
    return {f"{_ARCHIVES_FOLDER}/{files_digest(group)}.zip": group for group in groups if group}


def _zipped(archives: Archives, path: str, folder: str) -> Path:
    """Write one of the archives into a folder on this machine."""
    write_zip(archives[path], local := Path(folder, PurePosixPath(path).name))
    return local


def _upload_archives(names: Names, archives: Archives, recorded: Collection[str]) -> None:
    """Put the archives on the Volume. Only `recorded` ones can be there already, so only they are listed."""
    volume = VolumeStore(names).volume.handle

    def upload(paths: set[str]) -> None:
        with tempfile.TemporaryDirectory() as scratch, volume.batch_upload(force=True) as batch:
            for path in paths:
                batch.put_file(_zipped(archives, path, scratch), path)

    def upload_missing(paths: set[str], may_exist: bool) -> None:
        if paths and (missing := paths - _list_archives(volume) if may_exist else paths):
            retry_refused(partial(upload, missing))

    old = archives.keys() & recorded
    together(partial(upload_missing, archives.keys() - old, False), partial(upload_missing, old, True))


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
