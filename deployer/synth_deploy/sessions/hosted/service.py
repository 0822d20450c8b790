"""Sessions that the hosted service runs: when one goes there, how it is handed over, and how it is followed.

Creating a hosted session starts it, so a session waits in our store as `pending` until it is told to start.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.client import is_loopback
from synth_deploy.search.plan import Plan
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.shapes import FINISHED, Event, Results, State, Status
from synth_deploy.search.variables import variable
from synth_deploy.sessions.hosted.clients import NotThereError, RunsClient, SessionsClient
from synth_deploy.sessions.hosted.run_config import run_config
from synth_deploy.sessions.machine import MachineService, api_key
from synth_deploy.sessions.record import Handover, SessionRecord
from synth_deploy.sessions.service import RunnerChoice

DEFAULT_URL = "https://api.usesynth.ai"
_NOT_IN_THE_API = {
    "max_rollouts": ("rollout limit", "--max-rollouts"),
    "goal": ("goal", "--goal"),
    "protect": ("protected passages", "--protect"),
    "require": ("requirements", "--require"),
    "max_cost": ("cost limit", "--max-cost"),
    "start_prompt": ("starting prompt", "--from, or the seed prompt of --gepa-config,"),
}

_sessions, _runs = functools.cache(SessionsClient), functools.cache(RunsClient)


def configured_url() -> str | None:
    """The hosted service that the environment selects, if any."""
    # Following the curl examples leaves our own key in the variable, and that is no account.
    if variable("SYNTH_API_KEY") in ("", api_key()):
        return None
    return (os.environ.get("SYNTH_BACKEND_URL", "").strip() or DEFAULT_URL).rstrip("/")


def destination(request: SessionRequest) -> str | None:
    """The hosted service that would run this session. None for our own optimizer."""
    url = configured_url()
    only_here = any(map(is_loopback, (request.container_url, request.policy.base_url or "")))
    if request.proposes_in_task:  # The hosted service would choose another proposer.
        return None
    return None if request.runner or (url and only_here and not is_loopback(url)) else url


class HostedService:
    """Answers for a hosted session as `Service` does for our own, by asking the hosted service."""

    def __init__(self, own: MachineService, api_url: str) -> None:
        """`own` stores our record of the session, if there is one."""
        if configured_url() != api_url:  # A key for one service is never shown to another.
            moved = "" if api_url == DEFAULT_URL else f", and SYNTH_BACKEND_URL to {api_url}"
            raise SessionError(
                f"This session is run by {api_url}.", hint=f"Set SYNTH_API_KEY to its key{moved}."
            )
        self._own = own
        self._account = api_url, variable("SYNTH_API_KEY")

    def start(self, session_id: str) -> Status:
        """Hand a pending session over, or resume one that the hosted service has already."""
        if (session := self._own.store.find(session_id)) and not session.hosted:
            launcher = _HostedLauncher(self._own, *self._account)
            status = self._own.start(session.id, RunnerChoice(launcher))
            return self._store_status(launcher.answer) if launcher.answer else status
        return self._store_status(self._api(session_id).set_state(session_id, "running"))

    def status(self, session_id: str) -> Status:
        return self._store_status(self._api(session_id).status(session_id))

    def pause(self, session_id: str) -> Status:
        return self._store_status(self._api(session_id).set_state(session_id, "paused"))

    def cancel(self, session_id: str) -> Status:
        try:
            return self._store_status(self._api(session_id).set_state(session_id, "cancelled"))
        except SessionError as error:
            if not ((session := self._own.store.find(session_id)) and session.key_id):
                raise
            # The published API has no way to cancel. Without its key, the session can run no rollout.
            status = self._store_status({"session_id": session_id, "status": "cancelled"})
            return {**status, "detail": f"Its URL key is revoked, but the service did not confirm: {error}"}

    def results(self, session_id: str) -> Results:
        results = self._api(session_id).results(session_id)
        if "status" in results:
            self._store_status({"session_id": session_id, "status": results["status"]})
        return results

    def stream(self, session_id: str, *, through_pauses: bool) -> Iterator[Event]:
        yield from self._api(session_id).events(session_id, through_pauses=through_pauses)
        self.status(session_id)

    def _api(self, session_id: str) -> SessionsClient | RunsClient:
        return _client_that_knows(*self._account, session_id)

    def _store_status(self, status: Status) -> Status:
        """Store the status that the hosted service gave. If the session has finished, revoke its key."""
        # There, pending means queued: it will spend without being asked again.
        state: State = "running" if status["status"] == "pending" else status["status"]
        if (session := self._own.store.find(status["session_id"])) and session.hosted:
            if session.status not in (state, *FINISHED):
                session = self._own.store.update(
                    session.id, lambda now: None if now.status in FINISHED else replace(now, status=state)
                )
            if session.status in FINISHED:
                self._own.revoke_key(session)
        return status


class _HostedLauncher:
    """Starts a session by creating it in the hosted service."""

    name = "hosted"

    def __init__(self, own: MachineService, api_url: str, key: str) -> None:
        self.answer: Status | None = None
        self._own, self._api_url, self._key = own, api_url, key

    def start(self, session: SessionRecord) -> None:
        try:
            self.answer = self._create(session)
        except SessionError as error:
            error.hint = f"{error.hint}\nTo try again: {session.resume_command}".strip()
            raise
        hosted = Handover(self._api_url, self.answer["session_id"])
        self._own.remember(self._own.store.update(session.id, lambda now: replace(now, hosted=hosted)))

    def is_alive(self, session: SessionRecord) -> bool:
        return session.hosted is not None

    def _create(self, session: SessionRecord) -> Status:
        """Create it on the published API if the service still has that, and otherwise as a run."""
        sessions, refusal = _sessions(self._api_url, self._key), _unsupported_setting(session.request)
        if not refusal:
            with suppress(NotThereError):
                return sessions.create(session.request.hosted_fields(session.url))
        elif sessions.is_there():
            raise refusal
        plan = Plan.read(session.plan or self._own.plan(session).plan or {})
        at_once = session.request.concurrency or self._own.runner_context(session).at_once
        try:
            return _runs(self._api_url, self._key).create(run_config(session, plan, at_once))
        except NotThereError as error:
            raise refusal or error from None


@functools.cache
def _client_that_knows(api_url: str, key: str, session_id: str) -> SessionsClient | RunsClient:
    """The client of whichever API has this session."""
    try:
        _sessions(api_url, key).status(session_id)
    except NotThereError:
        _runs(api_url, key).status(session_id)
        return _runs(api_url, key)
    return _sessions(api_url, key)


def _unsupported_setting(request: SessionRequest) -> SessionError | None:
    """The refusal for a setting that the published API would ignore, if the request has one."""
    for field, (lacking, flag) in _NOT_IN_THE_API.items():
        if getattr(request, field):
            return SessionError(
                f"The hosted sessions API has no {lacking}, so {flag} would not hold.",
                hint="Drop that setting, or unset SYNTH_API_KEY to use our own optimizer.",
            )
    return None
