"""Rollouts at the gateway: checking a submit, recording and queueing it, and polling for its end."""

import asyncio
import hashlib
import json
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Self

from synth_deploy.contract.json_values import json_object
from synth_deploy.contract.limits import RefusalError
from synth_deploy.contract.rollouts import checked_id, credential_fields, model_endpoints, policy_in
from synth_deploy.runtime.backend import Backend
from synth_deploy.runtime.deployment import ROUTING_SECONDS, Revision, UrlKey
from synth_deploy.runtime.gateway.access import PATIENCE_SECONDS, Directory
from synth_deploy.runtime.messages import Ticket
from synth_deploy.runtime.rollouts.lifecycle import Lifecycle
from synth_deploy.runtime.rollouts.outcomes import Outcome
from synth_deploy.runtime.rollouts.records import End, Job, Records, UnavailableError, nonce, retry

REMEMBERED_JOBS = 4096
ENQUEUE_PATIENCE_SECONDS = 20
# The longest that a ticket waits for those of other submits
PACKING_SECONDS = 0.5


@dataclass(frozen=True)
class Submission:
    """The few fields of a rollout request that the gateway needs. The rest is the task's business."""

    rollout_id: str
    mode: str | None
    digest: str
    """The same for two requests that ask for the same work."""

    @classmethod
    def parse(cls, body: bytes, key: UrlKey | None) -> Self:
        """Read a rollout request, refusing a bad id, mode or policy. A request with no id is given one."""
        request = json_object(body)
        check_policy(request.get("policy"), key)
        rollout_id = request.get("rollout_id")
        mode = request.pop("submission_mode", None)
        if mode not in (None, "sync", "async"):
            raise RefusalError(422, "submission_mode must be 'sync' or 'async'.")
        canonical = json.dumps(request, sort_keys=True)
        rollout_id = f"rollout_{nonce()}" if rollout_id is None else checked_id(rollout_id)
        return cls(rollout_id, mode, hashlib.sha256(canonical.encode()).hexdigest())


def check_policy(policy: Any, key: UrlKey | None) -> None:
    """Refuse a `policy` that holds a key, or that names a model endpoint which the URL key forbids.

    The policy decides where the owner's model key is sent, and is stored with the job.
    """
    for name in credential_fields(policy):
        raise RefusalError(
            422, f"policy must not carry a raw credential ({name!r:.80}). Deploy the task with --secret."
        )
    if key and key.pinned and model_endpoints(policy) - {(key.base_url or "").rstrip("/")}:
        raise RefusalError(403, "This URL accepts only its own session's model endpoint in policy.")


def check_passing_body(body: bytes, key: UrlKey | None) -> None:
    """Apply `check_policy` to a request for any other route, since that may run a rollout too."""
    if key and key.pinned:
        check_policy(policy_in(body), key)


class Tracker:
    """Submits and polls rollouts. It remembers open jobs, so that most polls cost one store call."""

    def __init__(self, backend: Backend, directory: Directory) -> None:
        self.lifecycle = Lifecycle(Records(backend.store, PATIENCE_SECONDS), backend.timing)
        self._backend = backend
        self._directory = directory
        self._reviewed: OrderedDict[str, tuple[float, Job]] = OrderedDict()
        self._expected: set[asyncio.Future[None]] = set()
        """For each submit under way, a future that is done once it has given its ticket, or has none."""
        self._packs: dict[str, tuple[list[Ticket], asyncio.Task[None]]] = {}
        """For each revision, the tickets that will be queued together, and the task that does so."""

    async def submit(
        self,
        submission: Submission,
        body: bytes,
        revision: Revision,
        trial: bool,
        route: str | None,
        is_awaited: bool,
    ) -> Job | End:
        """Record a rollout and queue it. Return its job, or its end if this is a resend of one that ended."""
        self._expected.add(expected := asyncio.get_running_loop().create_future())
        expected.add_done_callback(self._expected.remove)

        async def enqueue(job: Job) -> None:
            expected.cancel()
            await self._enqueue_with_others(revision, job.ticket)

        try:
            rollout = await self.lifecycle.submit(
                submission.rollout_id, body, submission.digest, revision, enqueue, trial, route, is_awaited
            )
        finally:
            expected.cancel()
        if isinstance(rollout, Job):
            self._remember(rollout)
        return rollout

    async def poll(self, rollout_id: str) -> Job | End | None:
        """Return a rollout's end, its job while it is open, or None. Now and then, requeue a stalled one."""
        reviewed_at, job = self._reviewed.get(rollout_id, (0, None))
        try:
            if end := await self.lifecycle.end(rollout_id):
                self._reviewed.pop(rollout_id, None)
                return end
            if time.time() - reviewed_at < self._backend.timing.lease / 2:
                return job
            rollout = await self.lifecycle.review(rollout_id, self._enqueue_again)
        except UnavailableError:
            if job is None:
                raise
            return job  # One failed poll would cost the optimizer its run.
        if isinstance(rollout, Job):
            self._remember(rollout)
        return rollout

    async def wait(self, rollout: Job | End, seconds: float, longest_pause: float = 0.25) -> Job | End:
        """Poll for up to `seconds`. Return the rollout's end, or its job if it is still open."""
        started = time.monotonic()
        while isinstance(rollout, Job) and (waited := time.monotonic() - started) < seconds:
            pause = min(max(waited / 4, 0.05), longest_pause, seconds - waited)
            await self._backend.wait(rollout.rollout_id, pause)
            rollout = await self.poll(rollout.rollout_id) or rollout
        return rollout

    async def _enqueue_with_others(self, revision: Revision, ticket: Ticket) -> None:
        """Queue a ticket. Where that wakes fewer workers, it waits for the submits that are under way."""
        if not self._backend.packs_tickets:
            await self._enqueue(revision, ticket)
            return

        async def send_the_pack() -> None:
            if self._expected:
                await asyncio.wait(self._expected, timeout=PACKING_SECONDS)
            await self._enqueue(revision, *self._packs.pop(revision.id)[0])

        if revision.id not in self._packs:
            self._packs[revision.id] = [], asyncio.create_task(send_the_pack())
        tickets, sending = self._packs[revision.id]
        tickets.append(ticket)
        await asyncio.shield(sending)

    async def _enqueue(self, revision: Revision, *tickets: Ticket) -> None:
        """Queue tickets. A failure is only logged, since a later poll queues each again."""
        try:
            await retry(lambda: self._backend.enqueue(revision, *tickets), ENQUEUE_PATIENCE_SECONDS)
        except UnavailableError as error:
            for ticket in tickets:
                print(f"[{ticket.rollout_id}] not queued yet; a poll will try again: {error}", flush=True)

    async def _enqueue_again(self, job: Job) -> None:
        """Queue a job that no worker holds, or fail it if its revision has been removed."""
        record = await self._directory.record(ROUTING_SECONDS)
        revision = (record and record.revision(job.revision)) or await self._directory.staged(job.revision)
        if revision:
            await self._enqueue(revision, job.ticket)
        elif record:
            gone = Outcome.failed(f"Revision {job.revision} was removed before this rollout ran.")
            await self.lifecycle.finish(job, gone, last=None)

    def _remember(self, job: Job) -> None:
        """Cache an open job with the time at which it was last checked."""
        self._reviewed[job.rollout_id] = (time.time(), job)
        self._reviewed.move_to_end(job.rollout_id)
        if len(self._reviewed) > REMEMBERED_JOBS:
            self._reviewed.popitem(last=False)
