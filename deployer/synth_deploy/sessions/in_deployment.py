"""A deployment's sessions, as its gateway and its runner see them.

They reach the task through a gateway in their own process, and send no request to the deployment's URL.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

import httpx
from starlette.types import ASGIApp

from synth_deploy.common.errors import SessionError, UsageError
from synth_deploy.contract.client import TaskClient
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.routes import KEY_PREFIX
from synth_deploy.project.settings import Settings
from synth_deploy.runtime.backend import Backend, RunnerQueue
from synth_deploy.runtime.deployment import (
    RECORD_DOCUMENT,
    DeploymentRecord,
    Description,
    Revision,
    description_document,
)
from synth_deploy.runtime.gateway.access import OWN_TOKEN
from synth_deploy.runtime.gateway.app import Gateway
from synth_deploy.search.entry import Connect, obstacle
from synth_deploy.search.request import SessionRequest
from synth_deploy.sessions.defaults import (
    build_request,
    default_settings,
    deployment_variables,
    missing_key,
    proposer_endpoint,
)
from synth_deploy.sessions.launchers import PlatformLauncher
from synth_deploy.sessions.logs import Stores, retry
from synth_deploy.sessions.record import Link, SessionRecord
from synth_deploy.sessions.runner import RunnerContext
from synth_deploy.sessions.service import RunnerChoice, Service
from synth_deploy.sessions.store import SessionStore

_BUFFERED_SECONDS = 20


class GatewayService(Service):
    """A deployment's sessions, for code that runs in that deployment.

    Calls block, so they must not come from the thread of `loop`, which is the backend's.
    It revokes no URL key, since only a command writes the deployment's record. The next command does that.
    """

    def __init__(self, backend: Backend, queue: RunnerQueue, loop: asyncio.AbstractEventLoop) -> None:
        self._backend, self._queue, self._loop = backend, queue, loop
        self._stores = Stores.open(backend.open)
        store = SessionStore(self._stores, self.link())
        self._launcher = PlatformLauncher(store, queue)
        super().__init__(store, self._launcher)

    def link(self) -> Link:
        record = self._record()
        return Link(record.name, self._queue.platform, {}, record.created_at, record.url, record.current)

    def default_settings(self) -> Json:
        record = self._record()
        return default_settings(record, self._description(record), self.store)

    def connect(self, request: SessionRequest) -> tuple[Connect, Description]:
        record = self._record()
        transport = _InProcessTransport(record.url, self._backend, self._loop)
        return partial(TaskClient, record.url, transport=transport), self._description(record)

    def choose_runner(self, session: SessionRecord) -> RunnerChoice:
        return RunnerChoice(self._launcher, obstacle=self._obstacle(session))

    def runner_context(
        self, secrets: Callable[[Revision], Mapping[str, str]], session: SessionRecord
    ) -> RunnerContext:
        """What a runner in the deployment needs for the session. `secrets` reads those of a revision."""
        record = self._record()
        if record.serving is None:
            raise SessionError("The deployment's first revision has not passed its check yet.")
        connect, description = self.connect(session.request)
        variables = deployment_variables(record, description, secrets(record.serving), session.request)
        log = f"the deployment's log: synth-deploy logs {record.name}"
        return RunnerContext(connect, record.serving.at_once, log, variables)

    def create_api(self) -> ASGIApp:
        """The sessions API for this deployment's own URL."""
        from synth_deploy.sessions.http_api import create_app  # The runner needs no FastAPI.

        timing = self._backend.timing

        def ends_stream(seconds: float, sent: int) -> bool:
            """The client comes back with `Last-Event-ID`. A buffered reply must end to be seen."""
            return (
                seconds > timing.sync_limit if timing.streams else bool(sent) or seconds > _BUFFERED_SECONDS
            )

        return create_app(self._add_from_fields, lambda session_id: self, self.listing, ends_stream)

    def _add_from_fields(self, fields: Json) -> SessionRecord:
        url = self._record().url
        given = fields.get("container_url", url)
        if not isinstance(given, str) or given.strip().partition(KEY_PREFIX)[0].rstrip("/") != url:
            raise UsageError(
                "This URL runs sessions for its own deployment only.",
                hint=f"Set container_url to {url}, or leave it out.",
            )
        request = build_request(Settings.parse(self.default_settings()), url, fields)
        if request.earlier_session:
            self.store.get(request.earlier_session)
        return self.add(request)

    def _obstacle(self, session: SessionRecord) -> SessionError | None:
        request, record = session.request, self._record()
        if request.runner == "here":
            return SessionError("This session runs on your machine, so only a command there can start it.")
        if session.is_evaluation:
            return None
        variables = deployment_variables(record, self._description(record), {}, request)
        has_proposer = request.proposes_in_task or proposer_endpoint(request, variables)
        return obstacle(request, variables) if has_proposer else missing_key(request)

    def _record(self) -> DeploymentRecord:
        if (content := retry(lambda: self._stores.documents.get(RECORD_DOCUMENT))) is None:
            raise SessionError("The deployment has been removed.")
        return DeploymentRecord.decode(content)

    def _description(self, record: DeploymentRecord) -> Description:
        content = retry(lambda: self._stores.documents.get(description_document(record.current or "")))
        return Description.decode(content) if content else Description()


class _InProcessTransport(httpx.HTTPTransport):
    """Hands requests to a gateway in this process. Only a link to a large result goes over the network."""

    def __init__(self, url: str, backend: Backend, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._url = str(httpx.URL(url)).rstrip("/")
        self._gateway = httpx.ASGITransport(Gateway(backend))
        self._loop = loop

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if not (url := str(request.url)).startswith(f"{self._url}/"):
            return super().handle_request(request)
        inside = httpx.Request(
            request.method,
            f"http://gateway{url.removeprefix(self._url)}",
            headers={**request.headers, "x-api-key": OWN_TOKEN},
            content=request.read(),
        )
        return asyncio.run_coroutine_threadsafe(self._ask(inside), self._loop).result()

    async def _ask(self, request: httpx.Request) -> httpx.Response:
        reply = await self._gateway.handle_async_request(request)
        return httpx.Response(reply.status_code, headers=reply.headers, content=await reply.aread())
