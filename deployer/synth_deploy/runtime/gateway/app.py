"""The public URL: the container contract's routes, behind a credential. It never imports the task.

It is built on Starlette alone, since FastAPI and pydantic would triple the import time of a cold start.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from synth_deploy.contract import routes
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.limits import MAX_REQUEST_BYTES, RefusalError
from synth_deploy.contract.rollouts import checked_id
from synth_deploy.contract.routes import KEY_PREFIX, RolloutRoutes
from synth_deploy.runtime.backend import Backend
from synth_deploy.runtime.deployment import INSPECTION_ROUTE, REVISION_HEADER, TRIAL_ID, Revision
from synth_deploy.runtime.gateway.access import PATIENCE_SECONDS, Caller, Directory
from synth_deploy.runtime.gateway.own_routes import OwnRoutes
from synth_deploy.runtime.gateway.submissions import Submission, Tracker, check_passing_body
from synth_deploy.runtime.messages import JSON_TYPE, Request, Response, Stream
from synth_deploy.runtime.rollouts.outcomes import state_of
from synth_deploy.runtime.rollouts.records import End, Job, UnavailableError, retry

_ROLLOUT_ROUTE = re.compile(r"/rollouts/([^/]+)(/state|/terminate|)")
# A longer trial is polled for, so that the check can send any request again.
_TRIAL_HOLD_SECONDS = 20
_TRIAL_PAUSE_SECONDS = 0.02
_HOP_HEADERS = {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
# A secret could not be found in an answer that is compressed or in parts.
_WITHHELD_HEADERS = {"authorization", "x-api-key", REVISION_HEADER, "accept-encoding", "range", "if-range"}


class Gateway:
    """The ASGI app behind the URL. It answers from the store, or passes a request on to a worker."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._directory = Directory(backend)
        self._tracker = Tracker(backend, self._directory)
        self._own_routes = OwnRoutes(self._tracker, backend.timing)
        self._checkless: dict[str, Json] = {}
        self._rollout_routes: dict[tuple[str, str], Callable[[str, Caller], Awaitable[Response]]] = {
            ("GET", ""): self._read,
            ("GET", "/state"): self._state,
            ("POST", "/terminate"): self._terminate,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            with suppress(ClientDisconnect):
                response = await self._answer(HttpRequest(scope, receive))
                await _over_http(response)(scope, receive, send)

    async def _answer(self, request: HttpRequest) -> Response | Stream:
        """Answer a request, turning a refusal or a platform's outage into an error response."""
        try:
            return await self._route(request)
        except RefusalError as refusal:
            response = Response.error(refusal.status, str(refusal))
            if refusal.status == 401:
                response.headers.append(("www-authenticate", "Bearer"))
            return response
        except UnavailableError as error:
            print(f"The platform did not answer: {error}", flush=True)
            return Response.error(
                503, "The platform is not answering. Try again, or see `synth-deploy logs`."
            )

    async def _route(self, request: HttpRequest) -> Response | Stream:
        """Authenticate a request, and hand it to the method for its route."""
        method = request.method
        url_key, path = _split_key(request.scope["path"])
        if path == "/health" and method in ("GET", "HEAD") and REVISION_HEADER not in request.headers:
            return Response.of({"status": "ok", "contract_version": routes.CONTRACT_VERSION})

        match = _ROLLOUT_ROUTE.fullmatch(path)
        handler = self._rollout_routes.get((method, match[2])) if match else None
        caller = await self._directory.admit(
            request.headers, url_key, polling=method == "GET" and bool(handler)
        )
        if match and handler:
            return await handler(checked_id(match[1], status=404), caller)
        if (method, path) == ("GET", "/openapi.json"):
            return Response.of(json.loads(Path(__file__).with_name("openapi.json").read_bytes()))

        response: Response | Stream
        if method == "POST" and path in routes.SUBMIT:
            response = await self._submit(path, await read_body(request), caller)
        else:
            response = await self._ask_task(request, path, caller)
        response.headers.append((REVISION_HEADER, caller.revision.id))
        return response

    async def _submit(self, path: str, body: bytes, caller: Caller) -> Response:
        """Start a rollout. Answer with its result if the submit is sync, and otherwise with 202."""
        submission = Submission.parse(body, caller.key)
        mode = submission.mode or (await self._facts(caller.revision)).get("default_submission_mode", "sync")
        trial = bool(caller.named_revision and TRIAL_ID.fullmatch(submission.rollout_id))
        takes_route = path != "/rollout" and "rollout_routes" in await self._facts(caller.revision)
        route = path if takes_route else None
        rollout = await self._tracker.submit(submission, body, caller.revision, trial, route, mode == "sync")
        if mode == "sync":
            if trial:
                rollout = await self._tracker.wait(rollout, _TRIAL_HOLD_SECONDS, _TRIAL_PAUSE_SECONDS)
            else:
                rollout = await self._tracker.wait(rollout, self._backend.timing.sync_limit)
            if isinstance(rollout, End):
                return await self._result(rollout)
        # A resend is answered as the first submit was, even if the rollout has ended since.
        return Response.of(state_of(rollout, accepted=True), 202)

    async def _facts(self, revision: Revision) -> Json:
        """Return the `synth_deploy` section that the worker adds to the task's `/metadata`."""
        metadata = section(await self._directory.description(revision), "/metadata")
        # An exported stack has had no check, which is what takes the copy.
        if not metadata and not (metadata := self._checkless.get(revision.id, {})):
            call = Request("GET", "/metadata")
            answer = await retry(lambda: self._backend.call(revision, call), PATIENCE_SECONDS)
            metadata = json.loads(answer.body) if answer.status == 200 else {}
            self._checkless = {revision.id: metadata}
        return section(metadata, "synth_deploy")

    async def _task_routes(self, revision: Revision) -> RolloutRoutes:
        """Return the routes that a revision's task has of its own for a rollout."""
        return RolloutRoutes(tuple((await self._facts(revision)).get("rollout_routes", ())))

    async def _read(self, rollout_id: str, _: Caller) -> Response:
        """Answer `GET /rollouts/{id}` with the result, or with the state while the rollout is open."""
        rollout = await self._tracker.poll(rollout_id)
        if rollout is None and (prepared := await self._own_routes.prepared(rollout_id)):
            return prepared
        rollout = await self._tracker.wait(_known(rollout, rollout_id), self._backend.timing.poll_hold)
        return await self._result(rollout) if isinstance(rollout, End) else Response.of(state_of(rollout))

    async def _state(self, rollout_id: str, caller: Caller) -> Response:
        """Answer `GET /rollouts/{id}/state`."""
        # The check's own polls must not wait for the task.
        serving = caller.record.revision(caller.record.current) if caller.named_revision is None else None
        if serving and not serving.is_outdated:  # A cold gateway has yet to read the routes.
            found, own = await asyncio.gather(self._tracker.poll(rollout_id), self._task_routes(serving))
        else:
            found, own = await self._tracker.poll(rollout_id), RolloutRoutes()
        rollout = await self._tracker.wait(_known(found, rollout_id), self._backend.timing.poll_hold)
        return Response.of(await self._own_routes.state(rollout, own))

    async def _terminate(self, rollout_id: str, _: Caller) -> Response:
        """Answer `POST /rollouts/{id}/terminate`."""
        return Response.of(state_of(_known(await self._tracker.lifecycle.terminate(rollout_id), rollout_id)))

    async def _result(self, end: End) -> Response:
        """Answer with an ended rollout's result, or with a redirect to it if it is too large."""
        records = self._tracker.lifecycle.records
        if link := await records.link(end):
            return Response(303, [("location", link)])
        if (body := await records.body(end)) is None:
            raise RefusalError(404, f"The result of {end.rollout_id} has expired.")
        return Response(200, [JSON_TYPE], body)

    async def _ask_task(self, request: HttpRequest, path: str, caller: Caller) -> Response | Stream:
        """Answer any other route: from a saved answer if there is one, and otherwise through a worker."""
        if path == INSPECTION_ROUTE and caller.named_revision is None:
            raise RefusalError(404, "Not Found")
        query = request.scope["query_string"].decode("latin-1")
        described = routes.ALIASES.get(path, path)
        if request.method == "GET" and not query and described in routes.DESCRIBED:
            copies = await self._directory.description(caller.revision)
            if described in copies:
                return Response.of(copies[described])

        body = await read_body(request)
        check_passing_body(body, caller.key)
        headers = [
            (name, value)
            for name, value in request.headers.items()
            if name not in _HOP_HEADERS | _WITHHELD_HEADERS
            and not any(each in value for each in caller.credentials)
        ]
        call = Request(request.method, _encoded_path(request, path), query, headers, body)
        revision = caller.revision
        own = (
            await self._task_routes(revision)
            if revision.checked and path not in routes.ROWS
            else RolloutRoutes()
        )
        if kept := await self._own_routes.answer(call, own):
            return kept
        repeatable = request.method in ("GET", "HEAD") or path in routes.ROWS
        return await retry(lambda: self._backend.call(revision, call), PATIENCE_SECONDS if repeatable else 0)


def _split_key(path: str) -> tuple[str | None, str]:
    """Split `/k/KEY/route` into the URL key and the route. Any other path has no key."""
    if not path.startswith(KEY_PREFIX):
        return None, path
    key, _, rest = path.removeprefix(KEY_PREFIX).partition("/")
    return key, f"/{rest}"


def _encoded_path(request: HttpRequest, path: str) -> str:
    """Return the request's path with the client's own escapes, less any URL key."""
    raw = (request.scope.get("raw_path") or b"").decode("latin-1")
    # Where the server gave no raw path, or the key's prefix was itself encoded, encode ours afresh.
    usable = raw and raw.startswith(KEY_PREFIX) == request.scope["path"].startswith(KEY_PREFIX)
    return _split_key(raw)[1] if usable else quote(path, safe="/:@!$&'()*+,;=", errors="replace")


async def read_body(request: HttpRequest, limit: int = MAX_REQUEST_BYTES) -> bytes:
    """Read a request's body, and refuse one that is over the limit before all of it has arrived."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise RefusalError(413, f"The request is larger than the limit of {limit >> 20} MiB.")
    return bytes(body)


def _known(rollout: Job | End | None, rollout_id: str) -> Job | End:
    """Return the rollout, or refuse with 404 if there is none."""
    if rollout is None:
        raise RefusalError(404, f"unknown_rollout:{rollout_id}")
    return rollout


def _over_http(response: Response | Stream) -> HttpResponse:
    """Convert our response into Starlette's, without the headers that concern only one connection."""
    reply = (
        HttpResponse(response.body, response.status)
        if isinstance(response, Response)
        else StreamingResponse(response.chunks)
    )
    for name, value in response.headers:
        if name.lower() not in _HOP_HEADERS:
            reply.headers.append(name, value)
    return reply
