"""Runs rollouts: each one once, however often its session is stopped, and all within the budget."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self, TypeVar

import httpx

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.client import NoReplyError, TaskClient, complaint
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.model_calls import PROVIDER_FAULTS, provider_fault
from synth_deploy.contract.rollouts import OPEN_STATUSES
from synth_deploy.search.costs.budget import Budget
from synth_deploy.search.delivery import Delivery
from synth_deploy.search.journal import Journal, PauseError, Rollout, Score
from synth_deploy.search.scores import read_result

T = TypeVar("T")

PATIENCE_SECONDS = 60
"""How long the task may be out of reach."""
AT_ONCE_FOR_ANY_URL = 8
"""A deployment says how many rollouts it can run at once. Another server does not."""
MOST_AT_ONCE = 256

_SENDS = 3
_MOST_THREADS = 2000


class RolloutRunner:
    """Runs one rollout to its result, and records both in the journal. Safe to share among threads.

    It is a part of the search. A session's runner is `sessions.runner.Runner`.
    """

    def __init__(self, client: TaskClient, journal: Journal, budget: Budget, mask: Mask) -> None:
        self.budget = budget
        self.journal = journal
        self.latest_revision: str | None = None
        """The revision that gave the latest new result."""
        self._delivery = Delivery(client, journal)
        self._mask = mask

    def run(self, key: str, request: Json, prompt: str = "", row: str = "") -> Score | None:
        """Send or collect a rollout that has no score yet. Return None if the budget has no room for it."""
        started = None if self.was_sent(key) else time.monotonic()
        # Escapes make other scripts count for more, as they do in tokens.
        unsent = Rollout(prompt, row, size=len(json.dumps(request["candidate"])))
        if (result := self._result(key, request, unsent)) is None:
            return None
        sent, policy = self.journal.rollouts[key], section(request, "policy")
        waited = None if started is None else round(time.monotonic() - started, 3)
        score, details = read_result(self._mask.everywhere(result), policy, str(sent.id), waited)
        fault, usage = provider_fault(result), [*sent.usage, *score.usage]
        ended = replace(unsent, tries=sent.tries, outdated=sent.outdated, usage=usage, outcome=score)
        self.journal.record(key, replace(ended, again=bool(fault)), details)
        self.budget.charge_rollout(score.usage, unsent.size)
        if fault:
            cause, remedy = PROVIDER_FAULTS[fault]
            raise PauseError(cause, hint=remedy, detail=score.error)
        self.latest_revision = score.revision or self.latest_revision
        return self.journal.score(key)

    def was_sent(self, key: str) -> bool:
        """Tell whether a rollout is paid for already: it has a result, or is under way."""
        return key in self.journal.rollouts and not self.journal.rollouts[key].again

    def discard(self, keys: Iterable[str]) -> None:
        """Mark results as not counting, so that their rollouts run again when they are next asked for."""
        for key in keys:
            self.journal.record(key, replace(self.journal.rollouts[key], again=True))

    def task_keeps_failing(self, failed: Mapping[str, Score]) -> SessionError:
        """Discard rollouts that failed through no fault of their prompts, and return the error to raise."""
        self.discard(failed)
        return SessionError(
            f"The task keeps failing: {len(failed)} of its latest rollouts have no result.",
            detail=[*failed.values()][-1].error,
        )

    def _result(self, key: str, request: Json, unsent: Rollout) -> Json | None:
        """Send a rollout until it arrives, and return its result. Return None if the budget has no room."""
        sent = self.journal.rollouts[key] if self.was_sent(key) else None
        problem = "The task lost the rollout."
        for _ in range(_SENDS):
            # Whatever was sent before may be running or done, so look before sending again.
            if sent and (result := self._delivery.collect(str(sent.id))):
                return result
            self.journal.check()
            if not sent or sent.accepted or not self._delivery.keeps_ids:
                if not self.budget.take_rollout(unsent.size):
                    return _failed(problem) if sent else None
                sent = self._record_try(key, unsent)
            try:
                reply = self._delivery.submit(
                    request | {"rollout_id": sent.id, "metadata": {"session_id": self.journal.session_id}}
                )
            except NoReplyError as error:
                problem = error.detail
                continue
            if isinstance(reply, httpx.Response):
                problem = f"The task answered {reply.status_code}: {complaint(reply.text)}"
                if reply.is_server_error and self._delivery.keeps_ids:
                    continue
                return _failed(problem)  # A row's own refusal may have cost money, so it is not sent again.
            if reply.get("status") not in OPEN_STATUSES:
                return reply
            accepted = replace(sent, id=str(reply.get("rollout_id") or sent.id), accepted=True)
            sent = self.journal.record(key, accepted)
        return (sent and self._delivery.collect(str(sent.id))) or _failed(problem)

    def _record_try(self, key: str, unsent: Rollout) -> Rollout:
        """Count a try before it is sent. Its id is new, so that no earlier try's result can answer it."""
        before = self.journal.rollouts.get(key, unsent)
        tries = before.tries + 1
        rollout_id = f"{self.journal.session_id}-{key}-{tries}"
        had_reward = before.tries > 0 and before.outcome is not None and before.outcome.reward is not None
        sent = replace(unsent, tries=tries, usage=before.usage, outdated=before.outdated + had_reward)
        return self.journal.record(key, replace(sent, id=rollout_id))


class _Waiting(NamedTuple):
    key: str
    run: Callable[[], Score | None]
    on_score: Callable[[Score], object]


class RolloutQueue:
    """Runs rollouts in the order that they were added, as many at once as the task and the budget allow.

    Each has a thread, but its callback runs in the thread that calls `step`. Leaving the `with` block
    waits for those under way, so that they reach the journal even after an error.
    """

    def __init__(self, runner: RolloutRunner, at_once: int) -> None:
        self.runner = runner
        self.unfinished: set[str] = set()
        """The keys of the rollouts that wait or run."""
        self.at_once = at_once
        self._waiting: deque[_Waiting] = deque()
        self._running: set[str] = set()
        self._busy_threads = 0
        self._threads = ThreadPoolExecutor(_MOST_THREADS)
        self._ended: SimpleQueue[tuple[Future[Any], Callable[[Any], object]]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown()

    def add(
        self,
        key: str,
        request: Json,
        on_score: Callable[[Score], object] = lambda score: None,
        prompt: str = "",
        row: str = "",
    ) -> None:
        """Queue a rollout, unless it is queued already. A result in the journal is handed over at once."""
        if key in self.unfinished:
            return
        if score := self.runner.journal.score(key):
            on_score(score)
            return
        self.unfinished.add(key)
        waiting = _Waiting(key, partial(self.runner.run, key, request, prompt, row), on_score)
        if self.runner.was_sent(key):  # It is paid for, so it is collected whatever the budget has left.
            self._waiting.appendleft(waiting)
        else:
            self._waiting.append(waiting)

    def start(self, call: Callable[[], T], on_result: Callable[[T], object]) -> None:
        """Run another slow call beside the rollouts, such as a question to the proposer."""
        self._busy_threads += 1
        self._threads.submit(call).add_done_callback(lambda future: self._ended.put((future, on_result)))

    def step(self, timeout: float | None = None) -> bool:
        """Start all that there is room for, and wait for one call to end. Its error is raised here.

        Returns False once nothing runs. Rollouts that the budget had no room for are then dropped.
        """
        while self._waiting and len(self._running) < self.at_once and self._has_room(self._waiting[0].key):
            waiting = self._waiting.popleft()
            self._running.add(waiting.key)
            self.start(waiting.run, partial(self._finish, waiting))
        if not self._busy_threads:
            self._waiting.clear()
            self.unfinished.clear()
            return False
        with suppress(Empty):
            future, on_result = self._ended.get(timeout=timeout)
            self._busy_threads -= 1
            on_result(future.result())
        return True

    def drain(self) -> None:
        """Wait until every rollout has ended, or has been dropped for lack of budget."""
        while self.step():
            pass

    @property
    def committed(self) -> int:
        """How many rollouts will be paid for once all that are queued have been sent."""
        return self.runner.budget.rollouts + sum(not self.runner.was_sent(key) for key in self.unfinished)

    def _has_room(self, key: str) -> bool:
        """Tell whether the budget lets a rollout start now."""
        # Those that have just started count too. If they raced for the last room, a later one could win.
        starting = sum(not self.runner.was_sent(each) for each in self._running)
        budget = self.runner.budget
        return self.runner.was_sent(key) or budget.rollouts + starting + 1 <= budget.limit

    def _finish(self, waiting: _Waiting, score: Score | None) -> None:
        """Hand over a rollout's score, or queue the rollout again if the budget had no room for it."""
        self._running.remove(waiting.key)
        if score is None:  # Another rollout took the last room. Its result may show that there is more.
            self._waiting.appendleft(waiting)
        else:
            self.unfinished.remove(waiting.key)
            waiting.on_score(score)


def _failed(problem: str) -> Json:
    return {"status": "failed", "status_detail": problem}
