"""What an adapter calls in a deployment: the gateway with the sessions API beside it, and the runner.

Both load their libraries from the deployment's documents on first use, so this module imports none of them.
"""

import asyncio
import hashlib
import importlib
import io
import math
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from synth_deploy.common.errors import PlatformError
from synth_deploy.contract.limits import RefusalError
from synth_deploy.contract.routes import KEY_PREFIX
from synth_deploy.runtime.backend import Backend, RunnerQueue, libraries_document
from synth_deploy.runtime.deployment import Revision
from synth_deploy.runtime.gateway.access import Directory
from synth_deploy.runtime.gateway.app import Gateway
from synth_deploy.runtime.rollouts.records import UnavailableError
from synth_deploy.runtime.store import Purpose
from synth_deploy.search.shapes import SESSIONS_PATH

_ROUTE = re.compile(rf"(?:{KEY_PREFIX}([^/]*))?({SESSIONS_PATH}(?:/.*?)??)/?")
_loading, _is_loaded = threading.Lock(), threading.Event()


class GatewayWithSessions:
    """An ASGI app that sends the sessions API's routes to that API, and all others to the gateway."""

    def __init__(self, backend: Backend, open_queue: Callable[[], RunnerQueue]) -> None:
        self._backend = backend
        self._open_queue = open_queue
        self._gateway = Gateway(backend)
        self._directory = Directory(backend)
        self._api: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (match := _ROUTE.fullmatch(scope["path"])):
            return await self._gateway(scope, receive, send)
        try:
            app = await self._admit(scope, url_key=match[1], path=match[2])
        except RefusalError as refusal:
            challenge = {"www-authenticate": "Bearer"} if refusal.status == 401 else None
            app = JSONResponse({"detail": str(refusal)}, refusal.status, challenge)
        except (UnavailableError, PlatformError):
            app = JSONResponse({"detail": "The platform is not answering. Try again."}, 503)
        return await app({**scope, "path": match[2], "root_path": ""}, receive, send)

    async def _admit(self, scope: Scope, url_key: str | None, path: str) -> ASGIApp:
        """Check the caller's credential, and return the app that is to answer."""
        caller = await self._directory.admit(Headers(scope=scope), url_key, polling=False)
        if caller.key and scope["method"] != "GET":
            raise RefusalError(403, "A URL key cannot create or change a session. Send the token.")
        self._api = self._api or await asyncio.to_thread(self._load_api, asyncio.get_running_loop())
        if self._api:
            return self._api
        # The libraries come with the first session that a command registers, so there is none yet.
        if (scope["method"], path) == ("GET", SESSIONS_PATH):
            return JSONResponse({"sessions": []})
        detail = "This deployment has not been set up for sessions."
        hint = f"Run once: synth-deploy session create {caller.record.name}"
        return JSONResponse({"detail": detail, "hint": hint}, 409 if path == SESSIONS_PATH else 404)

    def _load_api(self, loop: asyncio.AbstractEventLoop) -> ASGIApp | None:
        if not _load_libraries(self._backend, queue := self._open_queue()):
            return None
        from synth_deploy.sessions.in_deployment import GatewayService

        return GatewayService(self._backend, queue, loop).create_api()


class PlatformRunner:
    """Answers the messages of a `RunnerQueue` by running their sessions."""

    def __init__(
        self,
        backend: Backend,
        queue: RunnerQueue,
        loop: asyncio.AbstractEventLoop,
        secrets: Callable[[Revision], Mapping[str, str]],
    ) -> None:
        """`loop` runs the backend, in another thread."""
        self._backend, self._queue, self._loop, self._secrets = backend, queue, loop, secrets

    def answer(
        self, message: str, seconds: float = math.inf, alive_for: Callable[[float], None] = lambda _: None
    ) -> float | None:
        """Work for less than `seconds`. Returns the seconds until the message must come again, or None.

        `alive_for` is told, again and again, after how long a silence this runner is to be taken for dead.
        """
        session_id, run = message.split()
        alive_for(self._backend.timing.lease)
        try:
            if not _load_libraries(self._backend, self._queue):
                raise ImportError("They have not been uploaded.")
            from synth_deploy.sessions.in_deployment import GatewayService
            from synth_deploy.sessions.runner import Runner
        except ImportError as error:
            self._pause_without_libraries(session_id, int(run), error)
            return None
        service = GatewayService(self._backend, self._queue, self._loop)
        context = partial(service.runner_context, self._secrets)
        runner = Runner(service.store, session_id, int(run), context, seconds, self._backend.timing.lease)
        alive_for(runner.lease_seconds)
        return runner.run(heartbeat=lambda: alive_for(runner.lease_seconds))

    def _pause_without_libraries(self, session_id: str, run: int, error: ImportError) -> None:
        """Pause a session that cannot run here. This goes around the store, which needs the libraries."""
        from synth_deploy.sessions.logs import SharedDict, Stores

        paused = {
            "status": "paused",
            "detail": f"The deployment cannot load the libraries for sessions. {error}",
            "hint": f"To upload them and go on: synth-deploy session resume {session_id}",
        }
        stores = Stores.open(self._backend.open)
        SharedDict(stores, "sessions").change(lambda _: {libraries_document(): None})  # To be uploaded again
        state = SharedDict(stores, f"state-{session_id}")
        state.change(lambda now: paused if (now.get("status"), now.get("run")) == ("running", run) else None)
        state.save()


def _load_libraries(backend: Backend, queue: RunnerQueue) -> bool:
    """Make the uploaded libraries importable. Returns False if the deployment does not have them."""
    from synth_deploy.runtime.worker.workspace import unzip
    from synth_deploy.sessions.logs import retry

    with _loading:
        if queue.has_libraries or _is_loaded.is_set():
            return True
        if (content := retry(lambda: backend.open(Purpose.DOCUMENTS).get(libraries_document()))) is None:
            return False
        # Named by content, since the folder may outlive a crash of this process.
        folder = Path(tempfile.gettempdir(), f"libraries-{hashlib.sha256(content).hexdigest()[:16]}")
        unzip(io.BytesIO(content), folder)
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        _is_loaded.set()
        return True
