"""The rollout lifecycle: a job is tried by one worker at a time, and reaches exactly one end.

Every decision is a write-once key (the job, each attempt, the end), because put-if-absent is the
strongest operation that all platforms have.
"""

import asyncio
import hashlib
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from synth_deploy.common.retries import Tries
from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.deployment import Revision
from synth_deploy.runtime.messages import Ticket, to_json
from synth_deploy.runtime.migrations import FORMAT
from synth_deploy.runtime.rollouts.outcomes import Outcome
from synth_deploy.runtime.rollouts.records import INLINE_BYTES, Attempt, End, Job, Records, nonce

RESEND_SECONDS = 150
NUDGE_SECONDS = 5
# Attempts that are returned unspent (a preemption, say) are free, up to this many.
FREE_ATTEMPTS = 20
# How often a worker looks for a job whose ticket has arrived ahead of it. They take about 2.5 s.
JOB_READS = 8
LOST = "the worker was lost: it crashed, ran out of memory or was stopped by the platform"

Enqueue = Callable[[Job], Awaitable[None]]


@dataclass(frozen=True)
class Later:
    """The rollout is still open: come back in `seconds`."""

    seconds: float
    held_by: str | None = None
    """The id of the queue message whose attempt is running. Empty if unknown; None if no attempt runs."""
    alone: bool = False
    """Whether its next attempt needs a worker that runs nothing else."""


@dataclass(frozen=True)
class Claim:
    """A worker's right to run one attempt at a job, for as long as it renews the lease."""

    job: Job
    attempt: Attempt


class Lifecycle:
    """The steps that the gateway and the workers take on a rollout's records."""

    def __init__(self, records: Records, timing: Timing, clock: Callable[[], float] = time.time) -> None:
        self.records = records
        self._timing = timing
        self._now = clock

    # The gateway's side

    async def submit(
        self,
        rollout_id: str,
        body: bytes,
        digest: str,
        revision: Revision,
        enqueue: Enqueue,
        trial: bool = False,
        route: str | None = None,
        is_awaited: bool = False,
    ) -> Job | End:
        """Record and queue new work, or join the rollout of which this is a resend.

        A client that waits for the result (`is_awaited`) seldom reuses an id. So we write its job, look for
        an end and queue its ticket all at once. If the id was taken, the worker drops that ticket.
        """
        fingerprint = f"{revision.id}:{digest}"
        for reuse in itertools.count():
            name = _derived_id(rollout_id, fingerprint, reuse)
            ours = Job(
                rollout_id=name,
                nonce=nonce(),
                fingerprint=fingerprint,
                revision=revision.id,
                created_at=self._now(),
                timeout=revision.timeout,
                attempts=revision.attempts,
                slots=revision.slots,
                trial=trial,
                route=route,
                body=body,
            )
            if is_queued := is_awaited and not reuse and len(body) <= INLINE_BYTES:
                job, end, _ = await asyncio.gather(
                    self.records.create(name, ours), self.end(name), enqueue(ours)
                )
                if end and job.nonce == ours.nonce and end.created_at != ours.created_at:
                    # The id's own job had expired ahead of its end. Ours would outlast that end and look
                    # queued, so it is made as old as the expired one, and counts as gone too.
                    await self.records.put(name, replace(ours, created_at=end.created_at, body=b""))
            elif not (end := await self.end(name)):
                job = await self.records.create(name, ours)
            if end:
                recent = self._now() - end.ended_at <= RESEND_SECONDS
                if end.fingerprint == fingerprint and end.has_result and recent:
                    return end
                continue
            if job.fingerprint != fingerprint or self._overdue(job) or job.has_expired(self._now()):
                continue
            if job.nonce != ours.nonce:  # The first submit's gateway may have died before it queued the job.
                is_queued = await self._latest(job) is not None
            if not is_queued:
                await enqueue(job)
            return job
        raise AssertionError("unreachable")

    async def end(self, rollout_id: str) -> End | None:
        """Return a rollout's end, or None while it has none."""
        return await self.records.get(End, rollout_id)

    async def review(self, rollout_id: str, enqueue: Enqueue) -> Job | End | None:
        """Check a rollout with no end: queue it again if no worker holds it, or end it if none ever will."""
        if (job := await self._job(rollout_id)) is None:
            return None
        if self._now() < job.created_at + NUDGE_SECONDS:
            return job
        latest = await self._latest(job)
        idle = self._now() - (latest.until if latest else job.created_at + NUDGE_SECONDS)
        if idle < 0:
            return job
        if hopeless := self._hopeless(job, latest):
            return await self.finish(job, hopeless, latest)
        # It may only be far back in the queue, so it is queued again ever more rarely, by one gateway.
        nudge = f"nudge/{job.nonce}/{_number(latest)}/{math.isqrt(int(idle / NUDGE_SECONDS))}"
        if await self.records.mark(nudge, to_json({"format": FORMAT})):
            await enqueue(job)
        return job

    async def terminate(self, rollout_id: str) -> End | None:
        """End a rollout as terminated, unless it has ended. Return its end, or None if it is unknown."""
        if end := await self.end(rollout_id):
            return end
        if (job := await self._job(rollout_id)) is None:
            return None
        return await self.finish(job, Outcome.terminated(), await self._latest(job))

    # The worker's side

    async def claim(self, ticket: Ticket, delivery: str = "", is_alone: bool = False) -> Claim | Later | None:
        """Try to win a rollout's next attempt. Return `Later` if it must wait, or None if it is over.

        `delivery` names the queue's message, so that one which comes again can recognize its own attempt.
        `is_alone` says that the worker runs nothing else.
        """
        # As a rule nobody has tried it yet, so we ask for the first attempt without looking first.
        asked_at = self._now()
        job, attempt, end = await asyncio.gather(
            self._job_of(ticket), self._offer(ticket, None, delivery), self.end(ticket.rollout_id)
        )
        if attempt and not (job or end):  # The job may be late: return the attempt, and come back once.
            await self._rewrite(ticket.nonce, replace(attempt, state="returned", until=self._now()))
            return Later(NUDGE_SECONDS)
        if end or job is None or job.nonce != ticket.nonce:
            return None
        if attempt and (hopeless := self._hopeless(job, None)):
            await self.finish(job, hopeless, None)
            return None
        # Only an attempt gives a result, and no second one starts within the first one's lease.
        if attempt and self._now() - asked_at < self._timing.lease / 10:
            return Claim(job, attempt)
        won = attempt or await self._win_retry(job, delivery, is_alone)
        if not isinstance(won, Attempt):
            return won
        # Looked up after the claim, so that no end written before it can be missed.
        return None if await self.end(job.rollout_id) else Claim(job, won)

    async def heartbeat(self, claim: Claim) -> None:
        """Renew a claim's lease."""
        await self._rewrite(claim.job.nonce, replace(claim.attempt, until=self._now() + self._timing.lease))

    async def give_back(self, claim: Claim, cause: str = "", wait: float = 0) -> Later:
        """Release a claim so that the attempt does not count. The next one starts after `wait` seconds."""
        returned = replace(claim.attempt, state="returned", cause=cause, until=self._now() + wait)
        await self._rewrite(claim.job.nonce, returned)
        return Later(wait)

    async def fail(self, claim: Claim, cause: str, killed: bool = False, seconds: float = 0) -> Later | None:
        """Record that an attempt gave no result. Back off, or end the rollout if it was the last attempt."""
        attempt = claim.attempt
        if attempt.failures + 1 >= claim.job.attempts:
            await self.finish(claim.job, _exhausted(claim.job, cause), attempt, seconds)
            return None
        backoff = min(4**attempt.failures, 30)
        failed = replace(
            attempt, state="failed", cause=cause, killed=killed or attempt.killed, until=self._now() + backoff
        )
        await self._rewrite(claim.job.nonce, failed)
        return Later(backoff)

    async def finish(self, job: Job, outcome: Outcome, last: Attempt | None, seconds: float = 0) -> End:
        """Write the rollout's end unless it has one, and return the end that stands."""
        return await self.records.create(job.rollout_id, outcome.end(job, last, seconds, self._now()))

    async def _job(self, rollout_id: str) -> Job | None:
        """Return the job with this id, unless it has expired."""
        job = await self.records.get(Job, rollout_id)
        return None if job is None or job.has_expired(self._now()) else job

    async def _job_of(self, ticket: Ticket) -> Job | None:
        """Read the job with a ticket's id. Its write may still be on its way, so look a few times."""
        async for _ in Tries(count=JOB_READS, first_pause=0.02):
            if job := await self._job(ticket.rollout_id):
                return job
        return None

    async def _win_retry(self, job: Job, delivery: str, is_alone: bool) -> Attempt | Later | None:
        """Try to win the attempt after a job's latest. The answers mean what those of `claim` do."""
        latest = await self._latest(job)
        if latest and (wait := latest.until - self._now()) > 0:
            return Later(wait, latest.holder.rpartition("/")[0] if latest.state == "running" else None)
        if hopeless := self._hopeless(job, latest):
            await self.finish(job, hopeless, latest)
            return None
        # Crowding or a neighbour may be what killed it, so its last chance is not shared. It waits with no
        # claim, or a neighbour that kills the worker again would use that chance up.
        if _was_killed(latest) and _failures(latest) + 1 >= job.attempts and not is_alone:
            return Later(0, alone=True)
        return await self._offer(job.ticket, latest, delivery) or Later(self._timing.lease, held_by="")

    async def _offer(self, ticket: Ticket, latest: Attempt | None, delivery: str) -> Attempt | None:
        """Try to create the attempt after `latest`. Return None if another worker has won it."""
        ours = Attempt(
            rollout_id=ticket.rollout_id,
            number=_number(latest) + 1,
            holder=f"{delivery}/{nonce()}",
            until=self._now() + self._timing.lease,
            failures=_failures(latest),
            killed=_was_killed(latest),
            model_usage=latest.model_usage if latest else [],
        )
        standing = await self.records.create(_attempt_name(ticket.nonce, ours.number), ours)
        return ours if standing.holder == ours.holder else None

    async def _rewrite(self, job_nonce: str, attempt: Attempt) -> None:
        """Replace the record of an attempt that this worker has won."""
        await self.records.put(_attempt_name(job_nonce, attempt.number), attempt)

    async def _latest(self, job: Job) -> Attempt | None:
        """Return a job's newest attempt, or None."""
        latest = None
        while attempt := await self.records.get(Attempt, _attempt_name(job.nonce, _number(latest) + 1)):
            latest = attempt
        return latest

    def _overdue(self, job: Job) -> bool:
        """Whether a job is older than the queue's limit and all of its attempts' timeouts together."""
        return self._now() - job.created_at > self._timing.queue_limit + job.attempts * job.timeout

    def _hopeless(self, job: Job, latest: Attempt | None) -> Outcome | None:
        """Return a failure if a job that no worker holds is out of attempts or of time. Otherwise None."""
        if latest and _failures(latest) >= job.attempts:
            return _exhausted(job, latest.cause or LOST)
        if latest and latest.number >= job.attempts + FREE_ATTEMPTS:
            cause = latest.cause or "the platform stopped its worker"
            return Outcome.failed(f"No result after {latest.number} interrupted attempts: {cause}")
        if self._overdue(job):
            return Outcome.failed(
                f"No worker ran this rollout within {self._timing.queue_limit / 3600:g} hours."
            )
        return None


def _derived_id(rollout_id: str, fingerprint: str, reuse: int) -> str:
    """Return the id to try when a client's id was taken `reuse` times. Resends derive the same ids."""
    if reuse == 0:
        return rollout_id
    suffix = hashlib.sha256(f"{rollout_id} {fingerprint} {reuse}".encode()).hexdigest()[:16]
    return f"{rollout_id[:183]}-{suffix}"


def _attempt_name(job_nonce: str, number: int) -> str:
    return f"{job_nonce}/{number}"


def _number(attempt: Attempt | None) -> int:
    """Return an attempt's number, or 0 if there has been none."""
    return attempt.number if attempt else 0


def _failures(latest: Attempt | None) -> int:
    """Count the attempts that failed or were lost, given that `latest` is over."""
    return latest.failures + (latest.state != "returned") if latest else 0


def _was_killed(latest: Attempt | None) -> bool:
    """Whether any attempt so far was killed or lost with its worker, given that `latest` is over."""
    return latest is not None and (latest.killed or latest.state == "running")


def _exhausted(job: Job, cause: str) -> Outcome:
    """Return the failure of a job that has used up its attempts."""
    tries = "its only attempt" if job.attempts == 1 else f"{job.attempts} attempts"
    return Outcome.failed(f"No result after {tries}: {cause}")
