"""Records what a task answers on a rollout's own routes, so that any gateway can repeat the answers."""

import asyncio
import functools
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from synth_deploy.contract.json_values import Json, json_object, section
from synth_deploy.contract.limits import MAX_RESULT_BYTES, RefusalError
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.rollouts import checked_id, reward_of
from synth_deploy.contract.routes import ID, OTHER, PREPARE, SCORE, RolloutRoutes, with_id
from synth_deploy.runtime.messages import Request, Response, to_json
from synth_deploy.runtime.rollouts import events
from synth_deploy.runtime.rollouts.answers import ONCE_SCORED, Answers, AnswerStore, name_of, object_in
from synth_deploy.runtime.rollouts.records import Job, UnavailableError, nonce
from synth_deploy.runtime.slot.wire import is_event_stream
from synth_deploy.runtime.worker.dialects import Dialect, Send
from synth_deploy.runtime.worker.processes import Slot

PAUSE_SECONDS = 0.5
# A stream is read from its start each time: for a moment, and in the end until it has been quiet this long.
STREAM_SECONDS, LAST_STREAM_SECONDS = 0.1, 1
LAST_READ_SECONDS = 30
MOST_READS = 500


class RouteRecorder:
    """Runs rollouts in a slot, and saves what the task's own routes say about them."""

    def __init__(self, answers: AnswerStore, mask: Mask) -> None:
        self._answers = answers
        self._mask = mask

    async def rollout(self, slot: Slot, dialect: Dialect, send: Send, job: Job, request: Json) -> Json:
        """Run a rollout and return its result, saving its routes' answers as it runs and when it ends."""
        rollout_id, own_id = job.rollout_id, request["rollout_id"]
        if not dialect.rollout_routes:
            return await dialect.rollout(send, request, job.route)
        if PREPARE in dialect.rollout_routes:
            await self._replay_preparation(send, rollout_id, own_id)
        reader = RouteReader(slot, dialect.rollout_routes, self._mask, rollout_id, own_id)
        async with reader.following(functools.partial(self._answers.save, rollout_id)):
            result = await dialect.rollout(send, request, job.route)
        task_id = str(result.get("rollout_id") or own_id)
        slot.run.stop_reporting_waits()  # The slot needs its clock to cut streams short.
        with slot.run.waiting():
            if answers := await reader.last(task_id):
                await self._answers.save(rollout_id, answers, slot.run.attempt)
        result = _merged(result, object_in(answers.get(f"GET /rollouts/{rollout_id}")))
        # Some tasks score a rollout only when they are asked to.
        if reward_of(result) is None and (reward := reward_of(object_in(answers.get(SCORE)))) is not None:
            result["reward_info"] = section(result, "reward_info") | {"outcome_reward": reward}
        return result | {"stream": _with_client_id(rollout_id, section(result, "stream"), task_id)}

    async def prepare(self, slot: Slot, dialect: Dialect, send: Send, request: Request) -> Response:
        """Answer `POST /rollouts/prepare`, and save the request for the process that will run the rollout.

        That process may share this one's disk. So here the task gets a spare id, and prepares the rollout's
        own id only once.
        """
        asked = json_object(request.body)
        rollout_id = checked_id(asked.get("rollout_id") or f"rollout_{nonce()}")
        spare_id = f"{rollout_id}-prepared"
        await self._replay_preparation(send, rollout_id, spare_id)
        response = await send(replace(request, body=to_json(asked | {"rollout_id": spare_id})))
        response = replace(response, body=response.body.replace(spare_id.encode(), rollout_id.encode()))
        if response.status == 200:
            if (chosen := object_in(response).get("rollout_id")) not in (None, rollout_id):
                rollout_id = spare_id = checked_id(chosen)  # The task takes no id from its clients.
            if await self._answers.so_far(rollout_id) is None:
                reader = RouteReader(slot, dialect.rollout_routes, self._mask, rollout_id, spare_id)
                await self._answers.save(rollout_id, await reader.prepared())
            await self._answers.save_preparation(rollout_id, asked)
        return response

    async def _replay_preparation(self, send: Send, rollout_id: str, own_id: str) -> None:
        """Send the task a rollout's saved prepare request, if there is one, under `own_id`."""
        if (asked := await self._answers.preparation(rollout_id)) is not None:
            await send(Request.post("/rollouts/prepare", asked | {"rollout_id": own_id}))


def _merged(result: Json, record: Json) -> Json:
    """Add to a submit's result the further fields that the task gives on `GET /rollouts/{id}`."""
    both = (name for name in result if isinstance(result[name], dict) and isinstance(record.get(name), dict))
    return record | result | {name: record[name] | result[name] for name in both}


def _with_client_id(rollout_id: str, stream: Json, task_id: str) -> Json:
    """Rewrite a result's stream links, from the task's id for the rollout to the client's."""
    linked: Json = json.loads(
        re.sub(rf'(?<=[/=:]){re.escape(task_id)}(?=[/"])', rollout_id, json.dumps(stream))
    )
    return linked


class RouteReader:
    """Asks a slot what a client might ask about its rollout, and collects the answers."""

    def __init__(self, slot: Slot, routes: RolloutRoutes, mask: Mask, rollout_id: str, own_id: str) -> None:
        """`own_id` is the id that the task was given for this attempt."""
        self._slot = slot
        self._routes = routes
        self._mask = mask
        self._rollout_id = rollout_id
        self._own_id = self._task_id = own_id
        self._has_ended = False
        self._answers: Answers = {}

    @asynccontextmanager
    async def following(self, save: Callable[[Answers], Awaitable[None]]) -> AsyncIterator[None]:
        """Read the routes twice a second while the block runs, and `save` the answers if they change."""

        async def follow() -> None:
            saved: Answers = {}
            while True:
                await asyncio.sleep(PAUSE_SECONDS + (time.monotonic() - began) / 100)
                if (answers := await self._so_far()) != saved:
                    with suppress(UnavailableError):
                        await save(answers)
                        saved = answers

        began, follower = time.monotonic(), asyncio.create_task(follow())
        try:
            yield
        finally:
            follower.cancel()

    async def prepared(self) -> Answers:
        """Read the routes of a rollout that is only prepared, including `GET /rollouts/{id}`."""
        await self._read(f"/rollouts/{ID}")
        return await self._so_far()

    async def _so_far(self) -> Answers:
        """Read the routes that are safe to read while the rollout runs, and return the answers."""
        for target in self._routes.reads:
            # A server's model calls cannot be told from its rollout's, so its other routes wait for the end.
            is_safe = not self._slot.fork_server.is_command or re.search("events|stream|state", target)
            if OTHER not in target and is_safe:
                await self._read(target)
        return self._worth_saving()

    async def last(self, task_id: str) -> Answers:
        """Read all routes once the rollout has ended.

        `task_id` is the id in the task's result. Nothing that goes wrong here costs that result.
        """
        self._task_id, self._has_ended = task_id, True
        streams = {name: answer for name, answer in self._answers.items() if is_event_stream(answer.headers)}
        self._answers = streams
        try:
            async with asyncio.timeout(LAST_READ_SECONDS):
                await self._read_all()
                await self._read(f"/rollouts/{ID}")
                await self._score()
        except TimeoutError:
            self._slot.spent = True
        return self._worth_saving()

    def _worth_saving(self) -> Answers:
        """Return the answers, or none if the routes were guessed and the task has none of them."""
        has_none = self._routes.are_guessed and all(each.status >= 400 for each in self._answers.values())
        return {} if has_none else dict(self._answers)

    async def _read_all(self) -> None:
        """Read every GET route, trying likely values where a route has a second parameter."""
        targets = self._routes.reads
        for target in targets:
            if OTHER not in target:
                await self._read(target)
        # For a route with one more parameter: the values that the answers link to, and 0, 1, 2 and so on.
        said = b"".join(answer.body for answer in self._answers.values()).decode(errors="replace")
        said = said.replace(f"/{self._rollout_id}/", f"/{ID}/")
        for target in (target for target in targets if OTHER in target):
            pattern = re.escape(target).replace(re.escape(OTHER), r"[\w.%~-]+")
            for link in list(dict.fromkeys(re.findall(pattern, said)))[:MOST_READS]:
                await self._read(link)
            for number in range(MOST_READS):
                if (await self._read(target.replace(OTHER, str(number)))).status != 200 and number:
                    break

    async def _score(self) -> None:
        """Call `POST /reward` if the task has it, and collect the answers that change as a result."""
        # A server that does not list its routes might take any POST for a rollout.
        reward = self._answers.get(self._name(f"/reward?rollout_id={ID}"))
        if SCORE not in self._routes or (self._routes.are_guessed and not (reward and reward.status == 200)):
            return
        self._add(SCORE, await self._ask(Request.post("/reward", {"rollout_id": self._task_id})))
        for target in self._routes.reads:
            if "reward" in target and OTHER not in target:
                name, answer = self._name(target), await self._get(target)
                if answer != self._answers.get(name):
                    self._add(ONCE_SCORED + name, answer)

    async def _read(self, target: str) -> Response:
        """GET one route, and collect its answer with what the gateway needs to page or stream it."""
        name, answer = self._name(target), await self._get(target)
        if is_event_stream(answer.headers):
            answer = self._with_earlier_events(name, answer)
        elif target.endswith("/events") and (listed := events.listed_in(answer)) is not None:
            for probe in (events.TAIL, events.FROM_ZERO, events.FROM_ONE):
                self._answers.pop(name + probe, None)
            if len(listed) > 1:
                self._add(name + events.ONE_ONLY, await self._get(target + events.ONE_ONLY))
            if events.is_numbered(answer):
                answer = await self._all_pages(target, answer)
            else:
                await self._probe_cursor(target)
        self._add(name, answer)
        return answer

    def _with_earlier_events(self, name: str, answer: Response) -> Response:
        """Join a stream's events to those read before, unless the stream started over."""
        earlier = self._answers.get(name)
        known = earlier.body if earlier and is_event_stream(earlier.headers) else b""
        now = b"".join(events.sent_events(answer.body))
        starts_over = events.sent_events(now)[:1] == events.sent_events(known)[:1]
        return replace(answer, body=max(now, known, key=len) if starts_over else known + now)

    async def _all_pages(self, target: str, first: Response) -> Response:
        """Follow the cursor through numbered events, and return them all as one page."""
        if (whole := events.page_in(first)) is None:
            return first
        for _ in range(MOST_READS):
            after = events.last_sequence(whole["events"])
            tail = await self._get(f"{target}?after={after or 1}")
            page = events.page_in(tail) or {"events": []}
            later = [event for event in page["events"] if (events.sequence(event) or 0) > after]
            if not (later and after):
                break
            whole = page | {"events": whole["events"] + later}
        self._add(self._name(target) + events.TAIL, tail)
        return replace(Response.of(whole), headers=first.headers)

    async def _probe_cursor(self, target: str) -> None:
        """Collect the answers that show how the task's `after` counts events that have no numbers."""
        name = self._name(target)
        self._add(name + events.FROM_ZERO, await self._get(target + events.FROM_ZERO))
        listed = page = events.listed_in(last := await self._get(target + events.FROM_ONE)) or []
        for _ in range(MOST_READS if listed else 0):
            before, answer = page, await self._get(f"{target}?after={1 + len(listed)}")
            if (page := events.listed_in(answer) or []) == before:  # The task has no such cursor.
                return
            if not page:
                break
            listed, last = listed + page, answer
        if last.status == 200:
            self._add(name + events.FROM_ONE, events.relisted(last, listed))

    async def _get(self, target: str) -> Response:
        """GET a route, with the task's id for the rollout filled in."""
        path, _, query = with_id(target, self._task_id).partition("?")
        return await self._ask(Request("GET", path, query))

    async def _ask(self, request: Request) -> Response:
        """Send the slot a request. Return its answer with the client's id, and with secrets hidden."""
        seconds = LAST_STREAM_SECONDS if self._has_ended else STREAM_SECONDS
        try:
            answer = await self._slot.read(request, stream_seconds=seconds, has_ended=self._has_ended)
        except (RefusalError, OSError) as error:
            status = error.status if isinstance(error, RefusalError) else 500
            answer = Response.error(status, f"This answer could not be kept, because {error}")
        body = answer.body.replace(self._own_id.encode(), self._rollout_id.encode())
        headers = [(name, self._mask(value)) for name, value in answer.headers if name.lower() != "date"]
        return Response(answer.status, headers, self._mask.body(body))

    def _name(self, target: str) -> str:
        """Return the name under which a route's answer is saved."""
        return name_of("GET", with_id(target, self._rollout_id))

    def _add(self, name: str, answer: Response) -> None:
        """Collect an answer, or an error in its place if the answers would be over the size limit."""
        others = sum(len(each.body) for other, each in self._answers.items() if other != name)
        if others + len(answer.body) > MAX_RESULT_BYTES:
            limit = f"a rollout's answers can be {MAX_RESULT_BYTES >> 20} MiB in all"
            answer = Response.error(502, f"This answer could not be kept, because {limit}.")
        self._answers[name] = answer
