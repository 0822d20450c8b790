"""Sends a rollout in the way that its task takes them, and fetches its result."""

import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import httpx

from synth_deploy.contract.client import TaskClient, TaskError, rollout_route
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.rollouts import OPEN_STATUSES, seconds_of
from synth_deploy.contract.routes import NO_ROUTE
from synth_deploy.search.journal import Journal, Stop, SubmitStyle

# A task that ignores async mode holds the connection for its whole rollout.
_ROLLOUT_SECONDS = 3600
_SERVER_ERRORS_IN_A_ROW = 10
# A rollout may be far quicker than those before it, so its first poll comes no later than this.
_FIRST_POLL_SECONDS = 3
_LONGEST_PAUSE_SECONDS = 1
_ABOUT_THE_MODE = re.compile(r"sync|mode\b", re.IGNORECASE)


def expect_deployment(journal: Journal) -> None:
    """Record that the task is a deployment, so that a first rollout whose reply is lost counts only once."""
    if not journal.find(SubmitStyle):
        journal.record("dialect", SubmitStyle(keeps_ids=True))


class Delivery:
    """Submits rollouts and polls for their results. It learns the task's route and mode by trying."""

    def __init__(self, client: TaskClient, journal: Journal) -> None:
        self._client = client
        self._journal = journal
        self._recent_seconds: deque[float] = deque(maxlen=32)

    @property
    def keeps_ids(self) -> bool:
        """Whether the task is known to keep our ids. See `SubmitStyle`."""
        return (self._journal.find(SubmitStyle) or SubmitStyle()).keeps_ids

    def submit(self, request: Json) -> Json | httpx.Response:
        """Send a rollout. Return its state or result, or else the answer that refused it."""
        self._journal.flush()
        known = self._journal.find(SubmitStyle)
        route, mode = (known.route, known.mode) if known else (SubmitStyle.route, SubmitStyle.mode)
        reply = self._post(route, mode, request)
        if not known and reply.status_code in (404, 405):
            reply = self._post(route := "/rollouts", mode, request)
        only_sync = reply.status_code in (400, 422) and _ABOUT_THE_MODE.search(reply.text)
        if not known and (only_sync or reply.status_code == 501):
            reply = self._post(route, mode := "sync", request)
        if not reply.is_success and reply.status_code != 401:
            return reply
        state = self._client.json(reply, route)
        same_id = (state.get("rollout_id") or request["rollout_id"]) == request["rollout_id"]
        style = SubmitStyle(route, mode, keeps_ids=same_id and state.get("status") in OPEN_STATUSES)
        if style != self._journal.find(SubmitStyle):
            self._journal.record("dialect", style)
        return state

    def collect(self, rollout_id: str) -> Json | None:
        """Poll until a rollout ends, and return its result. Return None if the task does not know it."""
        server_errors, has_own_timeout = 0, False
        for waited in self._poll_times(rollout_id):
            if waited > _ROLLOUT_SECONDS and not has_own_timeout:
                break
            if (answer := self._client.send(rollout_route(rollout_id))).status_code in NO_ROUTE:
                return None
            server_errors = server_errors + 1 if answer.is_server_error else 0
            if 0 < server_errors < _SERVER_ERRORS_IN_A_ROW:
                continue
            if (result := self._client.json(answer, "/rollouts/{id}")).get("status") not in OPEN_STATUSES:
                # Our own wait is a poor estimate, since it may include a queue or a cold start.
                self._recent_seconds.append(seconds_of(result) or min(0.8 * waited, 1))
                return result
            has_own_timeout = "synth_deploy" in result  # A deployment ends every rollout by its --timeout.
        self._terminate(rollout_id)
        return {"status": "terminated", "status_detail": f"no result after {_ROLLOUT_SECONDS} s"}

    def _poll_times(self, rollout_id: str) -> Iterator[float]:
        """Yield the seconds waited whenever a poll is due. Raise `Stop` if the session is cancelled.

        The first is due when the quickest recent rollout had ended, and the next after a tenth of the wait.
        """
        started = time.monotonic()
        due = started + min(min(self._recent_seconds.copy(), default=0), _FIRST_POLL_SECONDS)
        while True:
            time.sleep(min(max(due - time.monotonic(), 0.01), _LONGEST_PAUSE_SECONDS))
            if self._journal.wanted() == "cancelled":
                self._terminate(rollout_id)
                raise Stop
            if (now := time.monotonic()) >= due:
                yield now - started
                # From the poll's start, since a deployment may hold it. A cold start gets fewer polls.
                due = now + min((now - started) / (10 if self._recent_seconds else 4), _LONGEST_PAUSE_SECONDS)

    def _post(self, route: str, mode: str, request: Json) -> httpx.Response:
        return self._client.send(
            route, request | {"submission_mode": mode}, once=True, timeout=_ROLLOUT_SECONDS
        )

    def _terminate(self, rollout_id: str) -> None:
        with suppress(TaskError):
            self._client.terminate(rollout_id)
