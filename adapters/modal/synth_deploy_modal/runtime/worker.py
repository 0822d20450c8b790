"""The worker's functions: one for rollouts, and one with containers of its own for direct calls.

Both are async, because cancelling a sync function with concurrent inputs takes its whole container down.
"""

import asyncio
import os
import shutil
import sysconfig
import tempfile
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from synth_deploy.common.overlap import together
from synth_deploy.runtime.backend import background_loop
from synth_deploy.runtime.deployment import RECORD_DOCUMENT, DeploymentRecord, Revision
from synth_deploy.runtime.messages import Request, Ticket
from synth_deploy.runtime.store import AsyncStore
from synth_deploy.runtime.worker.processes import hide_environment
from synth_deploy.runtime.worker.worker import Worker
from synth_deploy.runtime.worker.workspace import TaskSource, unzip
from synth_deploy_modal.runtime.layout import (
    CORES_VARIABLE,
    PACKAGES_VARIABLE,
    VARIABLE_PREFIX,
    WARM_VARIABLE,
    Location,
    Names,
    own_secrets,
)
from synth_deploy_modal.runtime.store import RolloutStore, VolumeStore

# Modal's, ours, those that point Python at the worker's own modules, and those that each task gets afresh.
_WITHHELD_PREFIXES = ("MODAL_", VARIABLE_PREFIX, "PYTHON")
_WITHHELD = ("HOME", "TMPDIR", "PWD", "OLDPWD")


class _TaskLoader:
    """Fetches a revision's task into this container. Each input brings its revision along."""

    def __init__(self, documents: VolumeStore) -> None:
        self._documents = documents
        self._revisions: dict[str, Revision] = {}
        self._downloads = Path(tempfile.mkdtemp(prefix="archives-"))
        """The archives of the revision that was opened last. An edit can reuse the one with its data."""
        self.archives: Mapping[str, bytes] = {}
        """The latest deploy's archives by path, which arrive here before they are on the Volume."""

    def add(self, revision: Revision) -> str:
        """Remember a revision for `open`, and return its id."""
        self._revisions[revision.id] = revision
        return revision.id

    async def open(self, revision_id: str) -> TaskSource:
        """Unpack a revision's files into a new folder, and say how to start its task."""
        revision = self._revisions[revision_id]
        files = Path(tempfile.mkdtemp(prefix="files-"))
        paths = Location(**revision.placement).archives.split()
        for old in {*self._downloads.iterdir()} - {self._downloads / Path(path).name for path in paths}:
            old.unlink()
        try:
            fetches = (self._fetch(path, files) for path in paths)
            for failure in filter(None, await asyncio.gather(*fetches, return_exceptions=True)):
                raise failure
        except BaseException:
            shutil.rmtree(files, ignore_errors=True)
            raise
        return TaskSource(
            revision.task,
            files,
            packages=Path(os.environ[PACKAGES_VARIABLE]),
            env=_image_variables() | revision.env,
            secrets=own_secrets(),
            disposable=True,
        )

    async def _fetch(self, path: str, folder: Path) -> None:
        """Unpack an archive into the folder, downloading it from the Volume if need be."""
        if not (local := self._downloads / Path(path).name).exists():
            with tempfile.NamedTemporaryFile() as download:
                if path in self.archives:
                    download.write(self.archives[path])
                else:
                    async for block in self._documents.volume.handle.read_file.aio(path):
                        download.write(block)
                download.flush()  # A full disk must not leave half an archive for later revisions.
                with suppress(FileExistsError):  # Another revision has fetched it meanwhile.
                    os.link(download.name, local)
        with local.open("rb") as archive:
            await asyncio.to_thread(unzip, archive, folder)


def _image_variables() -> dict[str, str]:
    """The container's variables that the task may see, such as those that its image sets."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_WITHHELD_PREFIXES) and name not in _WITHHELD
    }


T = TypeVar("T")

HELD_RECHECK_SECONDS = 2
# Modal kills a container 30 s after it has asked it to stop.
WIND_DOWN_SECONDS = 10


async def rollouts(
    revision: bytes, ticket: str = "", delivery: str = "", archives: Mapping[str, bytes] = {}
) -> None:
    """Run a ticket's rollout to its end. `delivery` names this input, also when Modal runs it again.

    With no ticket, only start importing the task, as the deployer asks before a trial. A separate function
    would warm the wrong container, since Modal gives each function its own containers.
    """
    revision_id = _worker_loop.tasks.add(Revision.decode(revision))
    if ticket:
        await _worker_loop.run(_worker_loop.run_to_end(Ticket.decode(ticket), delivery))
    else:
        _worker_loop.tasks.archives = archives
        _worker_loop.start_work(_worker_loop.worker.warm(revision_id))


async def calls(revision: bytes | None, request: bytes) -> bytes | dict[str, Any]:
    """Answer a direct call to a revision's task.

    With no revision this is the deployer's probe: it gives the Python version, and finds the program that
    the request names.
    """
    if revision is None:
        path = f"{os.environ[PACKAGES_VARIABLE]}/bin{os.pathsep}{os.environ['PATH']}"
        return {
            "python": sysconfig.get_python_version(),
            "program": shutil.which(request.decode(), path=path),
        }
    revision_id = _worker_loop.tasks.add(Revision.decode(revision))
    return (await _worker_loop.run(_worker_loop.worker.call(revision_id, Request.decode(request)))).encode()


class _WorkerLoop:
    """Runs the container's worker on our background loop.

    Modal's loop starts only with the first input, too late to warm a container, and stops at once on
    preemption, too soon to give attempts back.
    """

    def __init__(self, names: Names) -> None:
        """Set up the worker, and begin to warm the container."""
        store = RolloutStore(names)
        self._documents = VolumeStore(names)
        self._look_ups = (store.records.dict.look_up, self._documents.volume.look_up)
        self.tasks = _TaskLoader(self._documents)
        self.worker = Worker(AsyncStore(store), self.tasks.open, cores=int(os.environ[CORES_VARIABLE]))
        self._loop = background_loop()
        self._background: set[Future[None]] = set()
        self.start_work(self._warm(os.environ.get(WARM_VARIABLE)))

    def start_work(self, work: Coroutine[Any, Any, None]) -> None:
        """Start work on the worker's loop, without waiting for it."""
        self._background.add(running := asyncio.run_coroutine_threadsafe(work, self._loop))
        running.add_done_callback(self._background.discard)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work on the worker's loop. If cancelled, give the work time to wind down."""
        over = threading.Event()

        async def to_the_end() -> T:
            """Await the work, and signal when it is over, however it ends."""
            try:
                return await work
            finally:
                over.set()

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(to_the_end(), self._loop))
        except asyncio.CancelledError:
            # A container that is stopping waits for its loop's executor, and hardly at all for its inputs.
            asyncio.get_running_loop().run_in_executor(None, over.wait, WIND_DOWN_SECONDS)
            raise

    async def run_to_end(self, ticket: Ticket, delivery: str) -> None:
        """Hold the input until the rollout ends, so that Modal runs it again if this container dies.

        One such input is enough: that of the latest attempt. Any other would only keep a slot idle.
        """
        while later := await self.worker.run(ticket, delivery=delivery):
            if later.held_by not in (None, delivery):
                return
            await asyncio.sleep(min(later.seconds, HELD_RECHECK_SECONDS) if later.held_by else later.seconds)

    async def _warm(self, app: str | None) -> None:
        """Look up the stores. In a warm container of the serving revision's app, import the task too."""
        # The SDK would leave all this until the first download.
        await asyncio.to_thread(together, partial(import_module, "aiohttp"), *self._look_ups)
        content = await asyncio.to_thread(self._documents.get, RECORD_DOCUMENT) if app else None
        current = DeploymentRecord.decode(content).serving if content else None
        if current and Location(**current.placement).app == app:
            await self.worker.warm(self.tasks.add(current))


# The deployer imports this module too, to name its functions.
if PACKAGES_VARIABLE in os.environ:
    hide_environment()
    _worker_loop = _WorkerLoop(Names.from_environment())
