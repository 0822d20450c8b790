"""Answers a task's own routes for a rollout from saved answers, since only one process ever knew them."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, urlencode

from synth_deploy.contract.json_values import Json, answered_object, section
from synth_deploy.contract.limits import ROLLOUT_ID_PATTERN, RefusalError
from synth_deploy.contract.routes import PREPARE, SCORE, STATE, RolloutRoutes, with_id
from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.gateway.submissions import Tracker
from synth_deploy.runtime.messages import Request, Response, Stream
from synth_deploy.runtime.rollouts import events
from synth_deploy.runtime.rollouts.answers import ONCE_SCORED, Answers, AnswerStore, name_of, object_in
from synth_deploy.runtime.rollouts.outcomes import state_of
from synth_deploy.runtime.rollouts.records import End, Job
from synth_deploy.runtime.slot.wire import is_event_stream

FIRST_ANSWER_SECONDS = 10
POLL_SECONDS = 0.25
PAGE_SIZE = 1000
# What only the gateway knows, since it is the one that retries and ends a rollout
_OUR_STATE = ("rollout_id", "status", "synth_deploy")
_HELD_BY_ONE_PROCESS = (
    "Only the process that holds a rollout could do this, and a deployment cannot reach that process. "
    "Checkpoints, pause, resume and fork are not available. To stop a rollout, use /terminate."
)


@dataclass(frozen=True)
class _Snapshot:
    """A rollout and its saved answers at one moment. `is_last` if they are its final answers."""

    rollout: Job | End | None
    """None while it is only prepared."""
    answers: Answers
    is_last: bool


class OwnRoutes:
    """Serves routes such as `/rollouts/{id}/trace` from the answers that the worker saved."""

    def __init__(self, tracker: Tracker, timing: Timing) -> None:
        self._tracker = tracker
        self._timing = timing
        self._store = AnswerStore(tracker.lifecycle.records)

    async def state(self, rollout: Job | End, routes: RolloutRoutes) -> Json:
        """Return a rollout's state: the gateway's own fields, with whatever the task's state route adds."""
        ours = state_of(rollout)
        if STATE not in routes:
            return ours
        answers = await (
            self._store.last(rollout) if isinstance(rollout, End) else self._store.so_far(rollout.rollout_id)
        )
        own = object_in((answers or {}).get(name_of(*with_id(STATE, rollout.rollout_id).split())))
        return ours | own | {name: ours[name] for name in _OUR_STATE}

    async def answer(self, request: Request, routes: RolloutRoutes) -> Response | Stream | None:
        """Answer a request about one of our rollouts. Return None for any other request."""
        if not routes:
            return None
        if re.match("/checkpoints(/|$)", request.path):
            raise RefusalError(501, _HELD_BY_ONE_PROCESS)
        query, body = dict(parse_qsl(request.query)), answered_object(request.body) or {}
        rollout_id = routes.rollout_in(request.path) or query.get("rollout_id") or body.get("rollout_id")
        if not re.fullmatch(ROLLOUT_ID_PATTERN, str(rollout_id or "")):
            return None
        route = f"{request.method} {request.path}"
        if route == PREPARE or (snapshot := await self._first_snapshot(str(rollout_id))) is None:
            return None
        if route == SCORE:
            return await self._score(str(rollout_id), snapshot, body)
        if request.method != "GET":
            raise RefusalError(501, _HELD_BY_ONE_PROCESS)
        return await self._read(str(rollout_id), snapshot, request, query)

    async def prepared(self, rollout_id: str) -> Response | None:
        """Return the saved answer to `GET /rollouts/{id}` for a rollout that is only prepared."""
        return (await self._store.so_far(rollout_id) or {}).get(f"GET /rollouts/{rollout_id}")

    async def _read(
        self, rollout_id: str, snapshot: _Snapshot, request: Request, query: Json
    ) -> Response | Stream:
        """Answer a GET from the saved answers, as a page of events, a stream or a plain reply."""
        plain = name_of("GET", request.path)
        if query.keys() <= {"after", "limit"}:
            if plain + events.TAIL in snapshot.answers:
                return _numbered_page(snapshot.answers, plain, query)
            if plain + events.FROM_ZERO in snapshot.answers:
                return _counted_page(snapshot.answers, plain, query)
        name = name_of("GET", request.path, urlencode(query))
        answer = snapshot.answers.get(name)
        if answer and is_event_stream(answer.headers):
            resumed = dict(request.headers).get("last-event-id")
            return Stream(answer.headers, self._follow(rollout_id, snapshot, name, resumed))
        if ONCE_SCORED + name in snapshot.answers and await self._store.is_scored(rollout_id):
            return snapshot.answers[ONCE_SCORED + name]
        if answer and (snapshot.is_last or not isinstance(snapshot.rollout, End)):
            return answer
        raise _no_answer(snapshot)

    async def _score(self, rollout_id: str, snapshot: _Snapshot, body: Json) -> Response:
        """Answer `POST /reward` with the saved score, and record that the client has asked for it."""
        options = {name: value for name, value in body.items() if value and name != "idempotency_key"}
        if options | {"mode": "terminal"} != {"rollout_id": rollout_id, "mode": body.get("mode", "terminal")}:
            raise RefusalError(501, "A deployment keeps one score for each rollout. Send only rollout_id.")
        if SCORE not in snapshot.answers:
            raise _no_answer(snapshot)
        await self._store.note_scored(rollout_id)
        return snapshot.answers[SCORE]

    async def _follow(
        self, rollout_id: str, snapshot: _Snapshot, name: str, resumed: str | None
    ) -> AsyncIterator[bytes]:
        """Stream a rollout's saved events as they come, starting after the event with the id `resumed`.

        Where the stream may end before the rollout does, an event without an id gets its number as one.
        """
        sent, until = None, time.monotonic() + self._timing.sync_limit
        while True:
            known = events.sent_events(snapshot.answers[name].body) if name in snapshot.answers else []
            ids = [events.id_of(event) or b"%d" % number for number, event in enumerate(known, 1)]
            if sent is None:
                sent = max((n for n, each in enumerate(ids, 1) if each.decode() == resumed), default=0)
            has_ended = isinstance(snapshot.rollout, End)
            in_batches = not self._timing.streams and (resumed or not has_ended)
            for event, number in zip(known[sent:], ids[sent:], strict=True):
                yield b"id: %s\n%s" % (number, event) if in_batches and not events.id_of(event) else event
            if has_ended or time.monotonic() > until or (in_batches and len(known) > sent):
                return
            sent = max(sent, len(known))
            await asyncio.sleep(POLL_SECONDS)
            snapshot = await self._snapshot(rollout_id) or snapshot

    async def _first_snapshot(self, rollout_id: str) -> _Snapshot | None:
        """Take a snapshot, waiting a while for the first answers of a rollout that has just begun."""
        until = time.monotonic() + FIRST_ANSWER_SECONDS
        while (
            (snapshot := await self._snapshot(rollout_id))
            and isinstance(snapshot.rollout, Job)
            and not snapshot.answers
        ):
            if time.monotonic() > until:
                break
            await asyncio.sleep(POLL_SECONDS)
        return snapshot

    async def _snapshot(self, rollout_id: str) -> _Snapshot | None:
        """Read a rollout and its saved answers. Return None if we know no such rollout."""
        rollout = await self._tracker.poll(rollout_id)
        if isinstance(rollout, End) and (last := await self._store.last(rollout)) is not None:
            return _Snapshot(rollout, last, is_last=True)
        answers = await self._store.so_far(rollout_id)
        return (
            None if rollout is None and answers is None else _Snapshot(rollout, answers or {}, is_last=False)
        )


def _numbered_page(answers: Answers, name: str, query: Json) -> Response:
    """Cut the page that `after` and `limit` ask for from events that have sequence numbers."""
    whole, tail = events.page_in(answers[name]), events.page_in(answers[name + events.TAIL])
    if not (whole and tail):
        return answers[name]
    after, limit = _cursor(query)
    if "has_more" in section(whole, "cursor"):
        size = limit or PAGE_SIZE
    else:  # Its cursor cannot say that there is more, so all comes at once unless the client limits it.
        size = limit if limit and _heeds_a_limit(answers, name) else len(whole["events"])
    return replace(Response.of(events.page_after(whole, tail, after, size)), headers=answers[name].headers)


def _counted_page(answers: Answers, name: str, query: Json) -> Response:
    """Cut the page that `after` and `limit` ask for from events that have no sequence numbers."""
    if query.get("after") == "-1":  # The start, for a task that counts from 0
        del query["after"]
    after, limit = _cursor(query)
    if after and name + events.FROM_ONE in answers:
        answer, passed = answers[name + events.FROM_ONE], after - 1
    else:
        answer, passed = answers[name + events.FROM_ZERO if "after" in query else name], 0
    if (listed := events.listed_in(answer)) is None:
        return answer
    return events.relisted(answer, listed[passed:][: limit if _heeds_a_limit(answers, name) else None])


def _cursor(query: Json) -> tuple[int, int | None]:
    """Return a query's `after` and `limit`, refusing values that are not valid."""
    after, limit = query.get("after", "0"), query.get("limit")
    if not after.isdecimal() or (limit is not None and not (limit.isdecimal() and int(limit))):
        raise RefusalError(422, "after must be a whole number from 0, and limit one from 1.")
    return int(after), int(limit) if limit else None


def _heeds_a_limit(answers: Answers, name: str) -> bool:
    """Whether the task itself gave just one event when it was asked with `limit=1`."""
    answer = answers.get(name + events.ONE_ONLY)
    return answer is not None and len(events.listed_in(answer) or []) == 1


def _no_answer(snapshot: _Snapshot) -> RefusalError:
    """Return the refusal that says why a request has no saved answer."""
    if not isinstance(snapshot.rollout, End):
        return RefusalError(409, "The task has no answer to this yet. Ask again when the rollout has ended.")
    if not snapshot.rollout.has_result:
        return RefusalError(409, f"The task gave this rollout no result. {snapshot.rollout.detail}")
    kept = ", ".join(
        name
        for name, each in snapshot.answers.items()
        if each.status == 200 and not re.search(r"\?(after|limit)=", name)
    )
    return RefusalError(
        404, f"No answer to this request was kept with the rollout. These were: {kept or 'none':.2000}"
    )
