"""The sessions API: a `Service` behind HTTP, on a deployment's URL and for `session serve`."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from synth_deploy.common.errors import PlatformError, SynthDeployError, UsageError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.limits import RefusalError
from synth_deploy.runtime.gateway.app import read_body
from synth_deploy.search.shapes import FINISHED, SESSIONS_PATH, Status
from synth_deploy.sessions.record import SessionRecord
from synth_deploy.sessions.service import Service
from synth_deploy.sessions.store import UnknownSessionError

MAX_BODY_BYTES = 2**20
_KEEP_ALIVE_SECONDS = 10


async def _json_body(request: Request) -> Json:
    """Read a request's JSON object."""
    try:
        body = json.loads(await read_body(request, MAX_BODY_BYTES))
    except RefusalError as refusal:
        raise HTTPException(refusal.status, str(refusal)) from None
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise UsageError("The body must be a JSON object.")
    return body


Body = Annotated[Json, Depends(_json_body)]


EndsStream = Callable[[float, int], bool]
"""Whether to end a stream of events now, given its age in seconds and how many it has sent."""


def create_app(
    add: Callable[[Json], SessionRecord],
    service_of: Callable[[str], Service],
    list_sessions: Callable[[], list[Status]],
    ends_stream: EndsStream,
    *checks: Callable[..., object],
) -> FastAPI:
    """Build the API. `add` stores a pending session, and each of `checks` may refuse a request."""
    routes = APIRouter(prefix=SESSIONS_PATH, dependencies=list(map(Depends, checks)))

    @routes.post("")
    def create(body: Body) -> Response:
        if not isinstance(body.get("policy_optimization"), dict):
            raise UsageError("The body needs the object policy_optimization.")
        session = add(body["policy_optimization"])
        service = service_of(session.id)
        try:
            return _reply(service.start(session.id))
        except SynthDeployError:
            service.cancel(session.id)  # The caller never learns its id.
            raise

    @routes.get("")
    def listing() -> Response:
        return _reply({"sessions": list_sessions()})

    @routes.get("/{session_id}")
    def status(session_id: str) -> Response:
        return _reply(service_of(session_id).status(session_id))

    @routes.patch("/{session_id}")
    def change(session_id: str, body: Body) -> Response:
        service = service_of(session_id)
        changes: dict[str, Callable[[str], Status]] = {
            "paused": service.pause,
            "running": service.start,
            "cancelled": service.cancel,
        }
        if (state := str(body.get("state"))) not in changes:
            raise UsageError(f"state must be one of: {', '.join(changes)}.")
        return _reply(changes[state](session_id))

    @routes.get("/{session_id}/results")
    def results(session_id: str) -> Response:
        return _reply(service_of(session_id).results(session_id))

    @routes.get("/{session_id}/events")
    def events(session_id: str, last_event_id: Annotated[str, Header()] = "") -> Response:
        if last_event_id and not (last_event_id.isdecimal() and len(last_event_id) < 18):
            raise UsageError("Last-Event-ID must be the id of an event.")
        service = service_of(session_id)
        session, after = service.get(session_id), int(last_event_id or 0)
        if session.status in FINISHED and not service.store.events(session.id, after):
            return Response(status_code=204)  # A browser reconnects after any 200, and stops at this.
        stream = _events(service, session.id, after, ends_stream)
        return StreamingResponse(
            stream, media_type="text/event-stream", headers={"cache-control": "no-store"}
        )

    app = FastAPI(openapi_url=None, exception_handlers={SynthDeployError: _refusal})
    app.include_router(routes)
    return app


async def _events(
    service: Service, session_id: str, after: int, ends_stream: EndsStream
) -> AsyncIterator[str]:
    """Yield a session's events as server-sent events, with a comment now and then to keep the line open."""
    began, spoke, first = time.monotonic(), time.monotonic(), after
    while True:
        events, status = await asyncio.to_thread(service.events, session_id, after)
        for event in events:
            after, spoke = int(event["id"]), time.monotonic()
            yield f"id: {after}\nevent: {event['event']}\ndata: {json.dumps(event)}\n\n"
        if status in FINISHED or ends_stream(time.monotonic() - began, after - first):
            return
        if time.monotonic() - spoke > _KEEP_ALIVE_SECONDS:
            spoke = time.monotonic()
            yield ": waiting\n\n"
        await asyncio.sleep(service.store.poll_seconds)


def _reply(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


async def _refusal(request: Request, error: SynthDeployError) -> Response:
    statuses = {UnknownSessionError: 404, UsageError: 422, PlatformError: 503}
    status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 409)
    return _reply({"detail": error.explanation, "hint": error.hint}, status)
