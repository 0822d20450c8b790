"""The life of a session: create, start, pause, cancel and read. The command, Python and HTTP all call this.

    pending ─► running ─► completed, failed or cancelled
                ▲   │
                └── paused           (a failed session can be resumed too)

The service only changes the record in the `store`, and asks one of the `launchers` for a `runner`.
Its subclasses are in `machine.py` for the user's machine, and in `in_deployment.py` for a deployment.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from synth_deploy.common.errors import SessionError
from synth_deploy.common.retries import Tries
from synth_deploy.contract.client import TaskError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import masked
from synth_deploy.runtime.deployment import Description
from synth_deploy.runtime.rollouts.outcomes import timestamp
from synth_deploy.search.entry import Connect, account, plan_session
from synth_deploy.search.journal import JournalReader
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.results import training_rows
from synth_deploy.search.shapes import FINISHED, LIVE, Event, Results, State, Status
from synth_deploy.sessions.evaluation import RolloutList, summarize
from synth_deploy.sessions.launchers import Launcher
from synth_deploy.sessions.record import ON_PLATFORM, Link, SessionRecord, new_id
from synth_deploy.sessions.runner import earlier_session
from synth_deploy.sessions.store import SessionStore

_PLAN_SECONDS = 10
_WIND_DOWN_SECONDS = 3


@dataclass(frozen=True)
class RunnerChoice:
    """Where a session would run if it were started now."""

    launcher: Launcher
    why: str = ""
    """Empty where there was only one place to choose."""
    obstacle: SessionError | None = None
    """What prevents the start, such as a missing key."""


class Service(ABC):
    """The sessions of one store. A subclass says how this process reaches their task and starts runners."""

    def __init__(self, store: SessionStore, *launchers: Launcher) -> None:
        self.store = store
        self._launchers = {launcher.name: launcher for launcher in launchers}

    @abstractmethod
    def connect(self, request: SessionRequest) -> tuple[Connect, Description]:
        """How to reach the task for planning, and what its deployment's check learned about it."""

    @abstractmethod
    def choose_runner(self, session: SessionRecord) -> RunnerChoice:
        """Choose where the session would run, and find anything that prevents its start there."""

    def link(self) -> Link | None:
        """The deployment that the sessions belong to, with the revision that it serves now."""
        return None

    def default_settings(self) -> Mapping[str, Any]:
        """The settings that hold where a new session or evaluation gives none."""
        return {}

    def prepare(self, session: SessionRecord, launcher: Launcher) -> None:
        """A hook before `running` is stored: provide the runner's libraries or URL key, or refuse."""
        return

    def revoke_key(self, session: SessionRecord) -> None:
        """Try to revoke the URL key of a session that has ended."""
        return

    def remember(self, session: SessionRecord) -> None:
        """Note on this machine where a session is stored, so that its id finds it without a search."""
        return

    # Changing a session

    def add(self, request: SessionRequest) -> SessionRecord:
        """Store a new, pending session."""
        self.store.add(session := self.with_plan(SessionRecord(new_id(), request, link=self.link())))
        self.remember(session)
        return session

    def with_plan(self, session: SessionRecord) -> SessionRecord:
        """Add a plan to the record if the task answers at once. Otherwise `plan` tries again at the start."""
        with suppress(TaskError):
            return replace(session, plan=self._make_plan(session, patience=0))
        return session

    def plan(self, session: SessionRecord) -> SessionRecord:
        """Store the plan of a session whose task did not answer when the session was made."""
        with as_session_errors():
            plan = self._make_plan(session, _PLAN_SECONDS)
        return self.store.update(session.id, lambda now: replace(now, plan=plan))

    def start(self, session_id: str, choice: RunnerChoice | None = None) -> Status:
        """Start or resume a session. One that is pending and lacks a model key stays so, and says why."""
        if _can_start(session := self._get_own(session_id)):
            choice = choice or self.choose_runner(session)
            if choice.obstacle:
                return self._status(self._explain_obstacle(session, choice.obstacle))
            with self.store.lock():
                if _can_start(session := self._pause_if_abandoned(session.id)):
                    session = self._launch(session, choice.launcher)
        return self._status(session)

    def pause(self, session_id: str) -> Status:
        """Let no new rollout start. Those under way are paid for, so the runner collects them first."""

        def pause(session: SessionRecord) -> SessionRecord:
            if session.status not in LIVE:
                raise _too_late(session, "paused")
            return replace(session, status="paused")

        return self._status(self.store.update(self._get_own(session_id).id, pause))

    def cancel(self, session_id: str) -> Status:
        """End a session for good, and revoke its URL key."""

        def cancel(session: SessionRecord) -> SessionRecord:
            if session.status in ("completed", "failed"):
                raise _too_late(session, "cancelled")
            return replace(session, status="cancelled", detail=None, hint=None)

        session = self._get_own(session_id)
        with self.store.lock():
            session = self.store.update(session.id, cancel)
        # The runner needs its key for a moment longer, to terminate the rollouts under way.
        self.wait_for_runner(session, _WIND_DOWN_SECONDS)
        self.revoke_key(session)
        return self._status(self.store.read(session.id))

    # Reading a session

    def get(self, session_id: str) -> SessionRecord:
        """The session's record. A session whose runner has died is paused first."""
        if not self._is_abandoned(session := self.store.get(session_id)):
            return session
        with self.store.lock(wait=False) as is_taken:  # Whoever holds it may be starting the runner.
            return self._pause_if_abandoned(session.id) if is_taken else session

    def is_alive(self, session: SessionRecord) -> bool:
        """Whether the session has a runner. One on another machine shows only by its lease."""
        launcher = self._launchers.get(session.runner or "")
        return launcher.is_alive(session) if launcher else self.store.has_runner(session)

    def wait_for_runner(self, session: SessionRecord, seconds: float = math.inf) -> None:
        """Return once the runner of a session that was stopped has left, or after `seconds`."""
        for _ in Tries(seconds, first_pause=0.02, longest_pause=self.store.poll_seconds, growth=1.3):
            if not self.is_alive(session):
                break

    def status(self, session_id: str) -> Status:
        """The session's status. It also tries again to revoke a finished session's URL key."""
        if (session := self.get(session_id)).status in FINISHED and session.key_id:
            self.revoke_key(session)
            session = self.store.read(session.id)
        return self._status(session)

    def listing(self) -> list[Status]:
        """The status of every session and evaluation."""
        sessions = (self.get(each.id) if each.status == "running" else each for each in self.store.sessions())
        return in_listing_order(map(self._status, sessions))

    def results(self, session_id: str) -> Results:
        """The session's results and what it has spent. While it is unfinished, the best so far."""
        session = self._get_own(session_id)
        empty: Json = {"session_id": session.id, "status": session.status, "best_prompt": None, "history": []}
        results = empty | session.results
        if not session.is_evaluation:
            journal = JournalReader(self.store.journal(session.id), session.plan)
            results |= account(journal, session.results, completed=session.status == "completed")
        elif not session.results and session.rollouts:  # It was stopped, and its rollouts are paid for.
            journal = JournalReader(self.store.journal(session.id), None)
            results |= summarize(session.request, RolloutList.read(self.store, session.id), journal)
        return cast(Results, results)

    def events(self, session_id: str, after: int) -> tuple[list[Event], State]:
        """The events after this number, and the status before they were read.

        A session's last event is stored with its end, so none follows if that status is a finished one.
        """
        status = self.get(session_id).status
        return self.store.events(session_id, after), status

    def stream(self, session_id: str, *, through_pauses: bool) -> Iterator[Event]:
        """Yield every event until the session finishes. Raises if it stands still though nobody paused it."""
        session_id, seen = self._get_own(session_id).id, 0
        while True:
            events, status = self.events(session_id, seen)
            seen += len(events)
            yield from events
            if status in FINISHED or (status == "paused" and not through_pauses):
                return
            if status != "running" and (why := self.status(session_id))["detail"]:
                raise SessionError(why["detail"], hint=why["hint"] or "")
            time.sleep(self.store.poll_seconds)

    def _make_plan(self, session: SessionRecord, patience: float) -> Json:
        connect, checked = self.connect(session.request)
        return plan_session(session.request, connect, checked, patience, earlier_session(self.store, session))

    def _launch(self, before: SessionRecord, launcher: Launcher) -> SessionRecord:
        """Store the session as running, and start its runner. The caller holds the store's lock."""
        link = self.link()
        is_search_of_deployment = self.store.link is not None and not before.is_evaluation
        if is_search_of_deployment:
            self._refuse_second_live(before)
        self.prepare(before, launcher)
        if is_search_of_deployment:
            self.store.set_in_index({"latest": before.id})
        if before.run and not self.is_alive(before):
            self.store.clear_dead_runner(before.id)

        def run(now: SessionRecord) -> SessionRecord:
            now = replace(now, status="running", detail=None, hint=None, link=link)
            return replace(now, run=now.run + 1, runner=launcher.name, started_at=time.time())

        def undo(now: SessionRecord) -> SessionRecord:
            return replace(now, status=before.status, run=before.run, runner=before.runner)

        session = self.store.update(before.id, run)
        try:
            launcher.start(session)
        except Exception:
            # If the runner was started after all, it must not be able to spend.
            self.revoke_key(self.store.update(session.id, undo))
            raise
        return session

    def _refuse_second_live(self, session: SessionRecord) -> None:
        """Raise if the deployment has a live session other than this one."""
        if (latest := self.store.latest()) is None or latest.id == session.id:
            return
        if latest.status in LIVE and latest.link:
            raise SessionError(
                f"{latest.link.name} already has a live session: {latest.public_id}.",
                hint=f"Let it finish, or end it: synth-deploy session cancel {latest.link.name}",
            )
        self.revoke_key(latest)

    def _explain_obstacle(self, session: SessionRecord, obstacle: SessionError) -> SessionRecord:
        """Store why a pending session cannot start. For any other session, raise that."""
        obstacle.hint += f"\nThen run: {session.resume_command}"
        if session.status != "pending":
            raise obstacle
        return self.store.update(
            session.id, lambda now: replace(now, detail=obstacle.message, hint=obstacle.hint)
        )

    def _is_abandoned(self, session: SessionRecord) -> bool:
        return session.status == "running" and not session.hosted and not self.is_alive(session)

    def _pause_if_abandoned(self, session_id: str) -> SessionRecord:
        """Pause a session that says `running` and has no runner. The caller holds the store's lock."""
        if not self._is_abandoned(session := self.store.read(session_id)):
            return session
        self.store.clear_dead_runner(session_id)

        def pause(now: SessionRecord) -> SessionRecord | None:
            if now.status != "running":  # The runner ended it just before leaving.
                return None
            detail = "The session's process was stopped."
            return replace(now, status="paused", detail=detail, hint=now.resume_hint)

        return self.store.update(session_id, pause)

    def _get_own(self, session_id: str) -> SessionRecord:
        """The record of a session that our own runners work on. Raises for a hosted one."""
        if hosted := (session := self.get(session_id)).hosted:
            raise SessionError(f"The session {session.public_id} is run by {hosted.api_url}.")
        return session

    def _status(self, session: SessionRecord) -> Status:
        """Turn a record into the status object that users see."""
        plan, best = session.plan or {}, session.results.get("best_prompt") or {}
        detail, hint = session.detail, session.hint
        if session.status == "pending" and not detail and not session.hosted:
            detail, hint = "The session has not been started.", f"Start it: {session.resume_command}"
        if session.status in FINISHED and session.key_id:
            hint = (
                f"{hint or ''}\nIts URL key could not be revoked yet. `session status` tries again.".strip()
            )
        is_here = session.run and not session.hosted
        policy, lines = session.request.policy, session.results.get("results", [])  # An evaluation has lines.
        best = next((line for line in lines if line.get("is_best") or len(lines) == 1), best)
        judged = lines[1:] or filter(None, [session.results.get("heldout")])
        return {
            "session_id": session.public_id,
            "status": session.status,
            "progress": {
                "generation": len(session.results.get("history", [])),
                "total_generations": plan.get("generations", 0),
                "best_reward": best.get("reward"),
                "best_rows": best.get("rows") or training_rows(session.results),
                "rollouts": session.rollouts,
                "max_rollouts": plan.get("budget"),
            },
            "algorithm": "eval" if session.is_evaluation else session.request.algorithm,
            "container_url": masked(session.url),
            "deployment": session.link.name if session.link else None,
            "platform": session.link.platform if session.link else None,
            "runner": "platform" if session.runner == ON_PLATFORM else "here" if is_here else None,
            "created_at": timestamp(session.created_at),
            "models": list(dict.fromkeys(line["model"] for line in lines))
            or [f"{policy.provider}/{policy.model}"],
            "verdict": ", ".join(dict.fromkeys(each["verdict"] for each in judged)) or None,
            "dollars": session.dollars,
            "estimated": session.is_cost_estimated,
            "detail": detail,
            "hint": hint,
        }


def in_listing_order(statuses: Iterable[Status]) -> list[Status]:
    """Sort searches before evaluations, and each kind newest first."""
    return sorted(statuses, key=lambda each: (each["algorithm"] != "eval", each["created_at"]), reverse=True)


@contextmanager
def as_session_errors() -> Iterator[None]:
    """Turn a task's faults into the exception, and so the exit code, that users of sessions expect."""
    try:
        yield
    except TaskError as error:
        raise SessionError(error.message, detail=error.detail, hint=error.hint) from None


def _can_start(session: SessionRecord) -> bool:
    """Whether the session needs starting. Raises if it has ended for good."""
    if session.status in ("completed", "cancelled"):
        raise _too_late(session, "resumed")
    return session.status != "running"


def _too_late(session: SessionRecord, action: str) -> SessionError:
    return SessionError(f"The session {session.id} is {session.status}, so it cannot be {action}.")
