"""Clients of the hosted service's two APIs: the published one for sessions, and the one for runs."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast
from urllib.parse import quote

import httpx
from httpx_sse import EventSource, ServerSentEvent

from synth_deploy.common.errors import SessionError
from synth_deploy.common.retries import Tries
from synth_deploy.common.wording import figure
from synth_deploy.contract.client import complaint, http_client
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.masking import Mask, masked
from synth_deploy.contract.routes import NO_ROUTE
from synth_deploy.search.shapes import FINISHED, SESSIONS_PATH, Event, Prompt, Results, State, Status

_RUNS_PATH = "/api/v1/optimizers/runs"
_SILENCE_SECONDS = 60
_RECONNECT_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2
_QUOTING_FIELDS = ("container_url", "detail", "error", "message", "policy_optimization")
# A run's many other states are steps of a run that goes on.
_STATES: dict[str, State] = {
    **dict.fromkeys(("succeeded", "completed", "cap_reached", "degraded"), "completed"),
    **dict.fromkeys(("failed", "failed_evidence", "infrastructure_lost"), "failed"),
    **dict.fromkeys(("cancelling", "cancelled"), "cancelled"),
    "paused": "paused",
}


class NotThereError(SessionError):
    """The service knows no such route or session, so the request did nothing."""


class _Client:
    """Sends requests to the hosted service, with retries, and turns its refusals into our errors."""

    def __init__(self, api_url: str, key: str) -> None:
        self.api_url = api_url
        self._http = http_client(api_url, key, timeout=httpx.Timeout(_SILENCE_SECONDS, connect=10))
        self._mask = Mask([key])

    def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        response = self._send(method, path, body)
        if not response.is_success or (answer := _json_object(response.text)) is None:
            raise self._refusal(response)
        return answer

    def _send(self, method: str, path: str, body: Json | None = None) -> httpx.Response:
        content = None if body is None else json.dumps(body)
        response: httpx.Response | httpx.HTTPError
        for _ in Tries(count=1 if method == "POST" else 4, growth=4):
            try:
                response = self._http.request(method, path, content=content)
            except httpx.HTTPError as error:
                response = error
            else:
                if not (response.is_server_error or response.status_code == 429):
                    break
        if isinstance(response, httpx.HTTPError):
            raise self._unreachable(response)
        return response

    def _refusal(self, response: httpx.Response) -> SessionError:
        said = masked(self._mask(complaint(response.text)))
        kind = NotThereError if response.status_code in (*NO_ROUTE, 410) else SessionError
        if "hint" in (body := _json_object(response.text) or {}):
            return kind(said, hint=str(body["hint"]))
        return kind(
            f"The sessions API at {self.api_url} answered {response.status_code}.",
            detail=said,
            hint="Check SYNTH_API_KEY." if response.status_code in (401, 403) else "",
        )

    def _unreachable(self, error: httpx.HTTPError) -> SessionError:
        return SessionError(
            f"The sessions API at {self.api_url} cannot be reached.",
            detail=self._mask(f"{type(error).__name__}: {error}"),
        )


def _json_object(text: str) -> Json | None:
    try:
        value: Any = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class SessionsClient(_Client):
    """A client of the published sessions API."""

    def is_there(self) -> bool:
        """Whether the service knows this API's route. A route that takes only a POST answers 405."""
        return self._send("GET", SESSIONS_PATH).status_code not in (404, 410)

    def create(self, policy_optimization: Json) -> Status:
        """Create a session, which starts it. The request is never sent twice."""
        return self._status("POST", SESSIONS_PATH, {"policy_optimization": policy_optimization})

    def status(self, session_id: str) -> Status:
        return self._status("GET", _session_path(session_id))

    def set_state(self, session_id: str, state: str) -> Status:
        return self._status("PATCH", _session_path(session_id), {"state": state})

    def results(self, session_id: str) -> Results:
        return cast(Results, self._call("GET", _session_path(session_id) + "/results"))

    def events(self, session_id: str, *, through_pauses: bool = True) -> Iterator[Event]:
        """Each event once and in order, across dropped connections, until the session finishes."""
        last_id = ""
        delivered: Counter[tuple[str, str]] = Counter()
        quiet_rounds = 0
        while True:
            # Only a stream that was opened after the session stopped is sure to hold its last event.
            before = self.status(session_id)
            replayed = delivered.copy()
            try:
                for sent in self._connect(session_id, last_id):
                    last_id = sent.id or last_id
                    # A service that ignores Last-Event-ID, or numbers nothing, starts over.
                    identity = (sent.id, sent.event + sent.data)
                    if replayed[identity] > 0:
                        replayed[identity] -= 1
                        continue
                    delivered[identity] += 1
                    quiet_rounds = 0
                    yield (event := _event(sent))
                    if event["event"] == "job_complete":
                        return
            except httpx.ReadTimeout:
                pass
            except httpx.HTTPError as error:
                if (quiet_rounds := quiet_rounds + 1) > 8:
                    raise self._unreachable(error) from None
                time.sleep(_RECONNECT_SECONDS * quiet_rounds)
                continue
            if before["status"] in FINISHED or (before["status"] == "paused" and not through_pauses):
                return
            if detail := before.get("detail"):
                raise SessionError(detail, hint=before.get("hint") or "")
            time.sleep(_RECONNECT_SECONDS)

    def _connect(self, session_id: str, last_id: str) -> Iterator[ServerSentEvent]:
        headers = {"accept": "text/event-stream"} | ({"last-event-id": last_id} if last_id else {})
        path = _session_path(session_id) + "/events"
        with self._http.stream("GET", path, headers=headers) as response:
            if response.is_client_error and response.status_code != 429:
                response.read()
                raise self._refusal(response)
            if response.status_code == 204:  # The session has finished, and no event follows.
                return
            yield from (sent for sent in EventSource(response.raise_for_status()).iter_sse() if sent.data)

    def _status(self, method: str, path: str, body: Json | None = None) -> Status:
        answer = self._call(method, path, body)
        if not all(isinstance(answer.get(name), str) for name in ("session_id", "status")):
            raise SessionError(f"The sessions API at {self.api_url} answered without a session and status.")
        return cast(Status, _without_keys(answer))


def _session_path(session_id: str) -> str:
    return f"{SESSIONS_PATH}/{quote(session_id, safe='')}"


def _event(sent: ServerSentEvent) -> Event:
    data = _json_object(sent.data) or {"message": sent.data}
    name = data.get("event") or data.get("type") if sent.event == "message" else sent.event
    return {"event": name} | ({"id": sent.id} if sent.id else {}) | _without_keys(data)


def _without_keys(answer: Json) -> Json:
    """Mask the URL key wherever the service may quote it. Prompts stay as they are."""
    quoting = (name for name in _QUOTING_FIELDS if isinstance(answer.get(name), str | dict))
    return answer | {name: masked.everywhere(answer[name]) for name in quoting}


class RunsClient(_Client):
    """A client of the runs API, which Synth's current clients use. It answers in the shapes of a session."""

    def create(self, config_toml: str) -> Status:
        """Create a run, which starts it. The request is never sent twice."""
        return self._status(self._call("POST", _RUNS_PATH, {"algorithm": "gepa", "config_toml": config_toml}))

    def status(self, run_id: str) -> Status:
        return self._status(self._call("GET", _run_path(run_id)))

    def set_state(self, run_id: str, state: str) -> Status:
        if state == "cancelled":
            status = self._status(self._call("POST", f"{_run_path(run_id)}/cancel"))
            # It may say `running` for a while yet, and the run's key must be revoked now.
            return status if status["status"] in FINISHED else {**status, "status": "cancelled"}
        if (status := self.status(run_id))["status"] == state:
            return status
        raise SessionError(
            f"The hosted service cannot pause or resume a run. {run_id} is {status['status']}.",
            hint="" if status["status"] in FINISHED else f"To end it: synth-deploy session cancel {run_id}",
        )

    def results(self, run_id: str) -> Results:
        """The run's results. It has a best prompt only once it has completed."""
        run = self._call("GET", _run_path(run_id))
        state = self._status(run)["status"]
        results: Results = {"session_id": run_id, "status": state, "best_prompt": None, "history": []}
        if state != "completed":
            return results
        best = self._best_candidate(run_id, run)
        notes = [f"The run ended as {run['status']}."] if run["status"] in ("cap_reached", "degraded") else []
        if isinstance(reward := best.get("heldout_reward"), int | float):
            notes.append(f"By the hosted service's count, it scores {figure(reward)} on the held-out rows.")
        return {**results, "best_prompt": _prompt(best), "notes": notes}

    def events(self, run_id: str, *, through_pauses: bool = True) -> Iterator[Event]:
        """Yield the run's events. They are read page by page, so no connection needs to stay open."""
        seen = 0
        for rounds in itertools.count(1):
            # Only events that were read after the run stopped are sure to hold its last one.
            status, before = self.status(run_id), seen
            for event in self._events_after(run_id, seen):
                seen = int(event["id"])
                yield event
            if seen > before:
                continue
            if status["status"] == "completed":
                yield {"event": "job_complete", "session_id": run_id}
            if status["status"] in FINISHED or (status["status"] == "paused" and not through_pauses):
                return
            time.sleep(min(rounds / 10, _LONGEST_PAUSE_SECONDS))

    def _events_after(self, run_id: str, seen: int) -> Iterator[Event]:
        response = self._send("GET", f"{_run_path(run_id)}/events?after_seq={seen}&limit=500&stream=0")
        if not response.is_success:
            raise self._refusal(response)
        for place, event in enumerate(filter(None, map(_json_object, response.text.split("\n"))), 1):
            numbers = (event.get(name) for name in ("seq", "sequence_number", "_seq"))
            if (number := next((each for each in numbers if isinstance(each, int)), place)) > seen:
                name = event.get("event_type") or event.get("type")
                yield masked.everywhere(event) | {"event": name, "id": str(number)}

    def _best_candidate(self, run_id: str, run: Json) -> Json:
        """Find a run's best prompt. Its place is not published, so look where synth-optimizers writes it."""
        best = section(section(run, "result"), "best_candidate")
        if not section(best, "payload"):
            with suppress(NotThereError):
                best = self._call("GET", f"{_run_path(run_id)}/artifacts/best_candidate")
        if not section(best, "payload"):
            raise SessionError(
                f"The run {run_id} has completed, but the hosted service shows no best prompt.",
                hint=f"Try again soon, or use Synth's own client: synth-optimizers gepa watch {run_id}",
            )
        return best

    def _status(self, run: Json) -> Status:
        if not all(isinstance(run.get(name), str) for name in ("run_id", "status")):
            raise SessionError(f"The runs API at {self.api_url} answered without a run and status.")
        status: Status = {"session_id": run["run_id"], "status": _STATES.get(run["status"], "running")}
        if status["status"] == "failed":
            status["detail"] = masked(self._mask(str(run.get("error") or run["status"])))
        return status


def _run_path(run_id: str) -> str:
    return f"{_RUNS_PATH}/{quote(run_id, safe='')}"


def _prompt(best: Json) -> Prompt:
    """A run's best candidate as a prompt. The service does not say which role a module has."""
    candidate = {name: text for name, text in best["payload"].items() if isinstance(text, str)}
    return {
        "messages": [{"role": "system", "content": text} for text in candidate.values()],
        "reward": best.get("train_reward") or 0,
        "candidate": candidate,
    }
