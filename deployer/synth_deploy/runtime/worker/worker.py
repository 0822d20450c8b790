"""Claims rollouts, runs each in a slot, and writes its end."""

import asyncio
import functools
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from synth_deploy.contract.model_calls import summed
from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.messages import Request, Response, Ticket
from synth_deploy.runtime.rollouts.answers import AnswerStore
from synth_deploy.runtime.rollouts.lifecycle import Claim, Later, Lifecycle
from synth_deploy.runtime.rollouts.outcomes import Outcome
from synth_deploy.runtime.rollouts.records import Records, UnavailableError, retry
from synth_deploy.runtime.rollouts.tally import note_end
from synth_deploy.runtime.store import AsyncStore
from synth_deploy.runtime.worker.processes import Log
from synth_deploy.runtime.worker.run import AttemptError, BusyError, Run, VoidError
from synth_deploy.runtime.worker.sharing import Admission, Cores, SharedLock
from synth_deploy.runtime.worker.supervisor import Machine
from synth_deploy.runtime.worker.task import Task
from synth_deploy.runtime.worker.workspace import TaskSource, Workspace

__all__ = ["Later", "Worker"]

# How often, in the time of one lease, a worker looks whether its rollout was ended from elsewhere
LOOKS_A_LEASE = 12
LOOK_PATIENCE_SECONDS = 0.75
# A result has been paid for, so it is worth waiting out a long outage to store it.
PATIENCE_SECONDS = 600
OPEN_PATIENCE_SECONDS = 10
GIVE_BACK_SECONDS = 2
IDLE_REVISION_SECONDS = 60
LONGEST_BACKOFF_SECONDS = 30
LONGEST_WAIT_SECONDS = 300

_print_now: Log = functools.partial(print, flush=True)


class Worker:
    """Runs rollouts and direct calls for any number of revisions, on one event loop."""

    def __init__(
        self,
        store: AsyncStore,
        open_task: Callable[[str], Awaitable[TaskSource]],
        timing: Timing = Timing(),  # noqa: B008 (it is frozen)
        log: Log = _print_now,
        scratch: Path | None = None,
        cores: int | None = None,
    ) -> None:
        self._lifecycle = Lifecycle(Records(store, PATIENCE_SECONDS), timing)
        self._store = store
        self._quick_lifecycle = Lifecycle(Records(store, LOOK_PATIENCE_SECONDS), timing)
        self._open_task = open_task
        self._timing = timing
        self._log = log
        self._scratch = scratch
        self._admission = Admission()
        self._machine = Machine(SharedLock(), Cores(cores))
        self._taken: set[Ticket] = set()
        self._tasks: dict[str, asyncio.Task[Task]] = {}
        self._warming: asyncio.Task[None] | None = None
        self._users: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}

    async def run(self, ticket: Ticket, deadline: float = math.inf, delivery: str = "") -> Later | None:
        """Make one attempt at a ticket's rollout.

        Return when to come back, or None once it has ended. No attempt starts whose timeout would pass
        `deadline`, the time at which the platform stops this worker.
        """
        if ticket in self._taken:
            return Later(self._timing.lease, held_by="")
        self._taken.add(ticket)
        try:
            async with self._admission.enter(ticket.slots), AsyncExitStack() as whole_worker:
                claim = await self._claim(ticket, deadline, delivery, is_alone=False)
                if isinstance(claim, Later) and claim.alone:
                    await whole_worker.enter_async_context(self._admission.alone())
                    claim = await self._claim(ticket, deadline, delivery, is_alone=True)
                if not isinstance(claim, Claim):
                    return claim
                if later := await self._hold(claim, deadline):
                    return later
            await note_end(self._store, claim.job, self._log)
            return None
        except Exception as error:
            self._log(f"[{ticket.rollout_id}] will be tried again: {error!r}")
            return Later(5)
        finally:
            self._taken.discard(ticket)

    async def call(self, revision: str, request: Request) -> Response:
        """Have a revision's task answer a request that is not a rollout."""
        try:
            async with self._task(revision) as task:
                return await task.call(request)
        except Exception as error:
            return Response.error(503, str(error))

    async def warm(self, revision: str) -> None:
        """Import the task ahead of its first request, which reports any failure."""
        with suppress(Exception):
            async with self._task(revision) as task, task.pool.slot(Run()):
                pass

    async def close(self) -> None:
        """Stop every revision's processes, and remove their files."""
        await asyncio.gather(*map(self._close, list(self._tasks)))

    async def _claim(
        self, ticket: Ticket, deadline: float, delivery: str, is_alone: bool
    ) -> Claim | Later | None:
        """Claim a rollout, if it can end by the deadline. A cold worker imports the task meanwhile."""
        if time.time() + ticket.timeout > deadline:
            return Later(0)
        if self._tasks or self._warming:
            return await self._lifecycle.claim(ticket, delivery, is_alone)
        self._warming = asyncio.create_task(self.warm(ticket.revision))
        if not isinstance(claim := await self._lifecycle.claim(ticket, delivery, is_alone), Claim):
            await self._warming  # An idle worker may be frozen, and an import has a time limit.
        return claim

    async def _hold(self, claim: Claim, deadline: float) -> Later | None:
        """Run a claimed attempt while renewing its lease. Stop it if the rollout is ended from elsewhere."""
        work = asyncio.create_task(self._attempt(claim, deadline))
        renewed_at = time.monotonic()
        try:
            while not (await asyncio.wait([work], timeout=self._timing.lease / LOOKS_A_LEASE))[0]:
                if time.time() > deadline:  # It has been waiting, and the platform is about to stop us.
                    await _cancel(work)
                    return await self._lifecycle.give_back(claim)
                with suppress(UnavailableError):
                    if time.monotonic() - renewed_at >= self._timing.lease / 3:
                        await self._quick_lifecycle.heartbeat(claim)
                        renewed_at = time.monotonic()
                    if await self._quick_lifecycle.end(claim.job.rollout_id):
                        await _cancel(work)
                        return None
        except asyncio.CancelledError:
            await _cancel(work)
            with suppress(Exception):
                await asyncio.wait_for(self._lifecycle.give_back(claim), GIVE_BACK_SECONDS)
            raise
        # Written here and not by `work`, so that no heartbeat can overtake it.
        release = work.result()
        return await release() if release else None

    async def _attempt(self, claim: Claim, deadline: float) -> Callable[[], Awaitable[Later | None]] | None:
        """Run the task and write the rollout's end. If there is no result, return what releases the claim."""
        job = claim.job
        run = Run(job.rollout_id, attempt=claim.attempt.number, is_trial=job.trial)
        task = None
        try:
            async with self._task(job.revision) as task:
                await self._stop_idle_slots_of_others(job.revision)
                if (body := await self._lifecycle.records.body(job)) is None:
                    raise AttemptError("its request has expired from the store")
                outcome = await task.rollout(run, job, body, deadline)
                calls = {"calls": run.calls.calls} if run.calls.usage else {}
                outcome = replace(outcome, measures=outcome.measures | calls)
                await self._finish(_with_spending(claim, run), outcome, time.monotonic() - run.began_at)
        except AttemptError as error:
            if task and await task.pool.allow_write(error):
                error = VoidError("the task writes into its packages, and now has a copy of them")
            return self._release(
                _with_spending(claim, run), run, error, task.describe(error) if task else str(error)
            )
        return None

    def _release(
        self, claim: Claim, run: Run, error: AttemptError, cause: str
    ) -> Callable[[], Awaitable[Later | None]]:
        """Log why an attempt gave no result.

        Return the call that records it as failed, or as not counting.
        """

        def log(text: str) -> None:
            for line in text.splitlines():
                self._log(f"[{claim.job.rollout_id}] {line}")

        # A trial runs alone, so a task that says "later" to it lacks something, such as its key.
        if not isinstance(error, VoidError) or (isinstance(error, BusyError) and run.is_trial):
            log(f"attempt {run.attempt} gave no result: {cause}")
            seconds = time.monotonic() - run.began_at
            return functools.partial(self._lifecycle.fail, claim, cause, error.killed, seconds)
        log(f"attempt {run.attempt} does not count: {cause}")
        if error.narrow and (limit := self._admission.narrow(run.began_at)):
            log(f"this worker now runs {limit} rollouts at once")
        backoff = min(2 ** (run.attempt - 1), LONGEST_BACKOFF_SECONDS) if error.back_off else 0
        wait = min(max(backoff, error.wait), LONGEST_WAIT_SECONDS)
        return functools.partial(self._lifecycle.give_back, claim, cause, wait)

    async def _finish(self, claim: Claim, outcome: Outcome, seconds: float) -> None:
        """Store an attempt's outcome as the rollout's end, even if we are being cancelled, and log it."""
        storing = asyncio.create_task(self._lifecycle.finish(claim.job, outcome, claim.attempt, seconds))
        try:
            end = await asyncio.shield(storing)
        except asyncio.CancelledError:  # Being stopped is no reason to lose a result that we hold.
            await asyncio.wait([storing], timeout=GIVE_BACK_SECONDS)
            raise
        said = f"reward {end.reward:g}" if end.reward is not None else end.detail.partition("\n")[0]
        self._log(f"[{end.rollout_id}] {end.status} in {seconds:.2f} s: {said}")

    @asynccontextmanager
    async def _task(self, revision: str) -> AsyncIterator[Task]:
        """Use a revision's task for the length of the block, opening it if need be."""
        if revision not in self._tasks:
            self._tasks[revision] = asyncio.create_task(self._open(revision))
        opening = self._tasks[revision]
        self._users[revision] += 1
        try:
            yield opening.result() if opening.done() else await asyncio.shield(opening)
        finally:
            self._users[revision] -= 1
            self._used_at[revision] = time.time()
            if opening.done() and opening.exception() and self._tasks.get(revision) is opening:
                del self._tasks[revision]

    async def _open(self, revision: str) -> Task:
        """Fetch a revision and set up its task, after closing revisions that are no longer in use."""
        # Each edit makes a revision. Keep the one before it, which serves until this one passes its check.
        others = sorted(self._tasks.keys() - {revision}, key=lambda other: self._used_at.get(other, 0))
        for other in others:
            stale = other != others[-1] or time.time() - self._used_at.get(other, 0) > IDLE_REVISION_SECONDS
            if stale and not self._users[other]:
                await self._close(other)
        try:
            source = await retry(lambda: self._open_task(revision), OPEN_PATIENCE_SECONDS)
            workspace = await asyncio.to_thread(Workspace, source, self._scratch)
            task = Task(workspace, self._machine, AnswerStore(self._lifecycle.records), revision, self._log)
            await task.supervisor.start()
            return task
        except (UnavailableError, OSError) as error:
            raise AttemptError(f"the worker could not load revision {revision}: {error}") from error

    async def _stop_idle_slots_of_others(self, revision: str) -> None:
        """Stop other revisions' idle slots, since Lambda allows only 1,024 descriptors."""
        for other, opening in list(self._tasks.items()):
            if other != revision and opening.done() and not opening.exception():
                await opening.result().pool.stop_idle()

    async def _close(self, revision: str) -> None:
        """Close one revision's task, if it is open."""
        if opening := self._tasks.pop(revision, None):
            with suppress(AttemptError):
                await (await opening).close()


def _with_spending(claim: Claim, run: Run) -> Claim:
    """Return the claim with this run's model usage added to that of the earlier attempts."""
    usage = summed([*claim.attempt.model_usage, *run.calls.usage])
    return replace(claim, attempt=replace(claim.attempt, model_usage=usage))


async def _cancel(work: asyncio.Task[object]) -> None:
    """Cancel a task, and wait until it has ended."""
    work.cancel()
    await asyncio.wait([work])
