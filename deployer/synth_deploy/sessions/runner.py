"""The runner: it takes a session's lease, does the work from the journal on, and stores how that ended.

It is the same in a deployment, in a background process and inside `synth-deploy eval`. A crash, a pause and
a platform's time limit all end in the same way: the next runner reads the journal, and goes on.
"""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from synth_deploy.common.errors import SynthDeployError
from synth_deploy.contract.client import UnreachableError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import masked
from synth_deploy.runtime.lease import LEASE_SECONDS, Lease
from synth_deploy.search.costs.spending import spending
from synth_deploy.search.delivery import expect_deployment
from synth_deploy.search.earlier import EarlierSession
from synth_deploy.search.entry import Connect, optimize
from synth_deploy.search.journal import HopelessError, Journal, JournalReader, PauseError, Stop
from synth_deploy.search.rollouts import AT_ONCE_FOR_ANY_URL, MOST_AT_ONCE
from synth_deploy.search.shapes import Event, State
from synth_deploy.search.variables import Variables, variable
from synth_deploy.sessions.evaluation import RolloutList, evaluate
from synth_deploy.sessions.logs import StorageError, retry
from synth_deploy.sessions.record import SessionRecord
from synth_deploy.sessions.store import SessionStore, release_lease

CRASHES_IN_A_ROW = 5
# Bounds what is lost if a runner dies, and nobody looks before the log expires.
SAVE_SECONDS = 60
_LEAVING_SECONDS = 20
# Adding up the cost goes through the whole journal, so a runner at work does it only this often.
_COST_SECONDS = 5
# A call to the proposer may take this long, and its reply is paid for.
_LONGEST_CALL_SECONDS = 620
_KILLED = "It was killed, or ran out of memory."


@dataclass(frozen=True)
class RunnerContext:
    """What a runner gets from the place where it runs."""

    connect: Connect
    at_once: int | None
    """How many rollouts the task can run side by side, if that is known."""
    log: str
    """Tells the user where this runner's output goes."""
    variables: Variables = variable
    token: str = field(default="", repr=False)
    """The credential that `connect` sends, so that it can be masked in results."""
    revoke_key: Callable[[SessionRecord], object] = lambda session: None
    is_stopped: Callable[[], bool] = lambda: False
    """Whether the deployment is known not to be served."""


class Runner:
    """One attempt to work on one run of a session."""

    def __init__(
        self,
        store: SessionStore,
        session_id: str,
        run: int,
        context: Callable[[SessionRecord], RunnerContext],
        seconds: float = math.inf,
        lease_seconds: float = LEASE_SECONDS,
        stopped: threading.Event | None = None,
    ) -> None:
        """`seconds` is how long the platform lets this runner live.

        Once `stopped` is set, it starts nothing more, and leaves the rollouts under way to the next runner.
        """
        self.lease_seconds = min(lease_seconds, max(seconds / 10, 2))
        self._store, self._id, self._run, self._context = store, session_id, run, context
        self._work_seconds = max(seconds - _LONGEST_CALL_SECONDS, seconds / 2)
        self._stopped = stopped or threading.Event()
        self._journal: _RunJournal | None = None
        self._crash = ""

    def run_until_done(self) -> None:
        """Work until the run has stopped, for a runner that no platform starts again."""
        while (wait := self.run()) is not None and not self._stopped.is_set():
            time.sleep(wait)

    def run(self, heartbeat: Callable[[], None] = lambda: None) -> float | None:
        """Work while the session is running. Returns the seconds until it needs another runner, or None."""
        if (session := self._store.find(self._id)) is None or session.run != self._run:
            return None
        lease = self._store.runner_lease(self._id, self.lease_seconds)
        if not retry(lambda: lease.try_acquire(lambda holder: holder.is_expired)):
            # The runner of an earlier run is about to leave. One of this run needs replacing only if it dies.
            is_of_this_run = session.crashes.get("run") == self._run
            return (
                lease.other.seconds_left if lease.other and is_of_this_run else 2 * self._store.poll_seconds
            )
        self._journal, self._crash = None, ""
        try:
            if self._is_wanted(self._store.update(self._id, self._count_start)):
                self._supervise(lease, heartbeat)
            is_saved = self._save(leaving=True)
        finally:
            release_lease(lease)
        if self._crash or not is_saved:
            return self.lease_seconds
        return 0 if self._is_wanted(self._store.read(self._id)) else None

    # Holding the lease

    def _count_start(self, session: SessionRecord) -> SessionRecord | None:
        """Count this runner as crashed until it leaves in order. A new rollout resets the count."""
        if not self._is_wanted(session):
            return None
        progress = {"run": self._run, "rollouts": session.rollouts}
        before = session.crashes if progress.items() <= session.crashes.items() else {}
        return replace(session, crashes=before | progress | {"count": before.get("count", 0) + 1})

    def _supervise(self, lease: Lease, heartbeat: Callable[[], None]) -> None:
        """Do the work on a thread, while this one reports progress and watches the lease."""
        done = threading.Event()
        threading.Thread(target=self._save_until, args=(done,), daemon=True).start()
        threading.Thread(target=self._work, args=(done,), daemon=True).start()
        try:
            beat_at = time.time()
            while not done.wait(min(4 * self._store.poll_seconds, self.lease_seconds / 3)):
                if time.time() - beat_at >= self.lease_seconds / 3:
                    beat_at = time.time()
                    heartbeat()
                with suppress(StorageError):  # The work can pay for nothing meanwhile.
                    if not retry(lease.is_held):
                        self._stopped.set()
                    elif self._journal:
                        self._journal.report_progress()
        except BaseException:  # The platform is taking the container away.
            self._stopped.set()
            if done.wait(_LEAVING_SECONDS):
                self._store.update(self._id, self._count_exit)
            raise
        self._store.update(self._id, self._count_exit)

    def _count_exit(self, session: SessionRecord) -> SessionRecord:
        """Reset the count of crashes, or add this crash's cause. Also bring the spending up to date."""
        outcome = {"cause": self._crash} if self._crash else {"count": 0, "cause": ""}
        session = self._journal.with_spending(session) if self._journal else session
        return replace(session, crashes=session.crashes | outcome, started_at=time.time())

    def _save_until(self, done: threading.Event) -> None:
        while not done.wait(SAVE_SECONDS):
            self._save()

    def _save(self, *, leaving: bool = False) -> bool:
        """Save the journal and the record as documents. Returns False if they must wait in the log."""
        try:
            if self._journal and not self._crash:
                self._journal.log.save()
            elif leaving:
                self._store.open_journal(self._id).save()
            self._store.save_record(self._id)
        except StorageError as error:
            print(f"The session will be saved later. {error.explanation}", file=sys.stderr, flush=True)
            return False
        return True

    def _is_wanted(self, session: SessionRecord) -> bool:
        """Whether the session is still running, and has not been started again since."""
        return (session.status, session.run) == ("running", self._run)

    # The work, and its end

    def _work(self, done: threading.Event) -> None:
        """Run the session. An error that escapes is a crash of the runner, and the next runner goes on."""
        try:
            session = self._store.read(self._id)
            if session.crashes["count"] > CRASHES_IN_A_ROW:
                cause = session.crashes.get("cause") or _KILLED
                detail = f"The runner crashed {CRASHES_IN_A_ROW} times in a row. {cause}"
                self._end("failed", detail, session.resume_hint)
            else:
                self._search_or_evaluate(session, self._context(session))
        except Exception as error:
            self._crash = str(error) if isinstance(error, SynthDeployError) else _log_unexpected(error)
        finally:
            done.set()

    def _search_or_evaluate(self, session: SessionRecord, context: RunnerContext) -> None:
        """Take the journal over, do the session's work, and store its end."""
        self._journal = _RunJournal(self._store, session, self._run, self._work_seconds, self._stopped)
        journal, request = self._journal.typed, session.request
        at_once = min(request.concurrency or context.at_once or AT_ONCE_FOR_ANY_URL, MOST_AT_ONCE)
        try:
            journal.check()
            if session.link:
                expect_deployment(journal)
            if session.is_evaluation:
                rollouts = RolloutList.read(self._store, self._id)
                results = evaluate(request, rollouts, context.connect, context.token, at_once, journal)
            else:
                earlier = earlier_session(self._store, session)
                results = optimize(request, context.connect, context.variables, at_once, journal, earlier)
        except Stop:
            journal.flush()
        except StorageError:
            raise
        except Exception as error:
            self._end(*_explain(error, session, context), context=context)
        else:
            if results.pop("is_cut_short", False):
                self._end("paused", "The cost limit was reached.", session.resume_hint, results)
            else:
                self._end("completed", results=results, context=context)

    def _end(
        self,
        status: State,
        detail: str | None = None,
        hint: str | None = None,
        results: Json | None = None,
        context: RunnerContext | None = None,
    ) -> None:
        """Store the run's end with its last event, unless the session was stopped or started again."""
        if self._journal:
            self._journal.flush()  # Raises if another runner has taken over.
            self._save()  # Whoever sees the end then reads a few documents, and not the whole log.
        if not self._is_wanted(session := self._store.read(self._id)):
            return
        if context and status != "paused":  # First, so that whoever sees the end finds the key gone.
            context.revoke_key(session)

        def end(now: SessionRecord) -> SessionRecord | None:
            if now.run != self._run or now.status == "cancelled":
                return None
            now = replace(now, status=status, detail=detail, hint=hint, results=results or now.results)
            return self._journal.with_spending(now) if self._journal else now

        event = _completion_event(results) if results else {"event": "error", "message": detail, "hint": hint}
        last = {f"end-{self._run}": event | {"session_id": self._id}}
        self._store.update(self._id, end, {} if status == "paused" else last)


class _RunJournal:
    """The `JournalStore` that a run's work writes to. Making one takes the journal over."""

    def __init__(
        self, store: SessionStore, session: SessionRecord, run: int, seconds: float, stopped: threading.Event
    ) -> None:
        self.session_id = session.id
        self._store, self._run, self._stopped = store, run, stopped
        self.log = store.open_journal(session.id)
        self.entries, self.details, self.flush = self.log.entries, self.log.details, self.log.flush
        self._stops_at = time.time() + seconds  # From now, so that even a slow start leaves time to work.
        self._costed_at = -math.inf
        self.typed = Journal(self)

    @property
    def rollouts(self) -> int:
        """How many rollouts the journal shows as paid for."""
        return sum(each.tries for each in list(self.typed.rollouts.values()))

    def append(self, key: str, entry: Json, details: Json | None = None) -> None:
        self.log.append(key, entry, details)
        if self._store.link is None:  # A deployment gives a result again when asked. Another server may not.
            self.flush()

    def plan(self) -> Json | None:
        return self._store.read(self.session_id).plan

    def save_plan(self, plan: Json) -> None:
        self.flush()
        self._store.update(self.session_id, lambda session: replace(session, plan=plan))

    def announce(self, key: str, event: Event, results: Json) -> None:
        def save(now: SessionRecord) -> SessionRecord | None:
            return (
                None if now.status == "cancelled" else replace(now, results=results, rollouts=self.rollouts)
            )

        self.flush()  # Whoever sees the event finds the journal that led to it.
        self._store.update(self.session_id, save, {key: event})

    def wanted(self) -> State:
        """The session's status, or `paused` once a later run has begun. Raises `Stop` if we must leave."""
        if self._stopped.is_set() or time.time() > self._stops_at:
            raise Stop
        status, run = self._store.status(self.session_id)
        return "paused" if run != self._run and status != "cancelled" else status

    def report_progress(self) -> None:
        """Store how many rollouts are paid for, and now and then what they cost."""
        if time.time() - self._costed_at > _COST_SECONDS:
            self._costed_at = time.time()
            self._store.update(self.session_id, self.with_spending)
        else:
            self._store.update(self.session_id, lambda now: replace(now, rollouts=self.rollouts))

    def with_spending(self, session: SessionRecord) -> SessionRecord:
        """The record with the rollouts and the dollars that the journal shows as spent."""
        spent = spending(self.typed, session.request.price_list)
        cost = {"dollars": spent["dollars"], "estimated": spent.get("estimated", False)}
        return replace(session, rollouts=self.rollouts, cost=cost)


def earlier_session(store: SessionStore, session: SessionRecord) -> EarlierSession | None:
    """The session that this one starts from, which was copied into the same store."""
    if not session.request.earlier_session:
        return None
    earlier = store.read(session.request.earlier_session)
    if earlier.plan is None:
        return None
    revision = session.link.revision if session.link else None
    journal = JournalReader(store.journal(earlier.id), earlier.plan)
    return EarlierSession(journal, earlier.request.fields()["policy"], revision)


def _explain(error: Exception, session: SessionRecord, context: RunnerContext) -> tuple[State, str, str]:
    """The status, cause and remedy for an error that ended the work."""
    if isinstance(error, SynthDeployError):
        detail, hint = error.explanation, error.hint
    else:
        detail, hint = _log_unexpected(error), f"The traceback is in {context.log}"
    # Unlike just any URL, a deployment can be counted on to come back with its rollouts.
    is_out_of_reach = isinstance(error, UnreachableError) and session.link is not None
    if is_out_of_reach and context.is_stopped():
        hint = "The deployment is stopped. Deploy it again to serve it."
    if not isinstance(error, HopelessError):
        hint = f"{hint}\n{session.resume_hint}".strip()
    return "paused" if is_out_of_reach or isinstance(error, PauseError) else "failed", detail, hint


def _log_unexpected(error: Exception) -> str:
    """Print an error's traceback, and return one line about it."""
    print(masked("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)
    return masked(f"{type(error).__name__}: {error}")


def _completion_event(results: Json) -> Event:
    if "heldout" not in results:  # An evaluation's
        return {"event": "job_complete"}
    summary = {name: value for name, value in results["heldout"].items() if name != "by_row"}
    return {"event": "job_complete", "best_prompt": results["best_prompt"], "heldout": summary}
