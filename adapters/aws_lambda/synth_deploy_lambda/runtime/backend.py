"""The gateway's side of AWS: the tables, SQS and direct invocations."""

import asyncio
import base64
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NoReturn

from synth_deploy.common.retries import Tries
from synth_deploy.contract.limits import START_SECONDS
from synth_deploy.runtime.backend import Backend, RunnerQueue, Timing
from synth_deploy.runtime.deployment import RECORD_DOCUMENT, DeploymentRecord, Revision
from synth_deploy.runtime.lease import Lease
from synth_deploy.runtime.messages import Request, Response, Ticket
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import Clients, error_code, message_body, queue_url
from synth_deploy_lambda.runtime.store import TableStore

# Temporary refusals that come before the function runs. A new role is denied for a while.
_NOT_STARTED = {
    "TooManyRequestsException",
    "ResourceConflictException",
    "ResourceNotReadyException",
    "AccessDeniedException",
}
_PATIENCE_SECONDS = 60
_PERMIT_SECONDS = 15
DIRECT_CALLS = "seats"
"""The key in `Revision.placement` of the most direct calls at once. Zero there means no cap."""


class LambdaBackend(Backend):
    """Stores in DynamoDB, queues through SQS, and makes direct calls by invoking the worker function."""

    timing = Timing(streams=False)
    packs_tickets = True

    def __init__(self, only: Revision | None = None) -> None:
        """`only` is the one revision of a stack that synth-deploy does not manage."""
        self.client = Clients()
        self.rollouts = TableStore.from_environment(self.client, Purpose.ROLLOUTS)
        self._fixed = _FixedDocuments(_fixed_record(only)) if only else None
        # Lambda gives start-up a whole core, and a request only the function's share of one.
        self.client("dynamodb")

    def open(self, purpose: Purpose) -> Store:
        if purpose is Purpose.ROLLOUTS:
            return self.rollouts
        return self._fixed or TableStore.from_environment(self.client, purpose)

    async def enqueue(self, revision: Revision, *tickets: Ticket) -> None:
        """Send the tickets in messages that each fill one worker, since every message may wake one."""
        packs = (tickets[at : at + revision.slots] for at in range(0, len(tickets), revision.slots))
        await asyncio.gather(*(self._send(revision.placement["queue"], pack) for pack in packs))

    async def _send(self, queue: str, tickets: Sequence[Ticket]) -> None:
        message = {"QueueUrl": queue, "MessageBody": message_body(tickets)}
        if queue.endswith(".fifo"):
            # One group has one message out at a time, which is what holds a concurrency of 1.
            message |= {"MessageGroupId": "rollouts", "MessageDeduplicationId": os.urandom(16).hex()}
        await asyncio.to_thread(self.client("sqs").send_message, **message)

    async def call(self, revision: Revision, request: Request) -> Response:
        payload = json.dumps(
            {"revision": revision.id, "request": base64.b64encode(request.encode()).decode()}
        )
        cap = int(revision.placement.get(DIRECT_CALLS, 0))
        reply = await asyncio.to_thread(self._invoke, revision.placement["worker"], payload, cap)
        if "response" in reply:
            return Response.decode(base64.b64decode(reply["response"]))
        if "stored" in reply and (content := await self.store.get(reply["stored"])):
            return Response.decode(content)
        return Response.error(502, f"The worker ended without an answer: {reply.get('errorMessage')}")

    def _invoke(self, function: str, payload: str, cap: int) -> dict[str, Any]:
        """Call a worker function and return its reply. Only a call that did not start is sent again."""
        with self._permit(cap) if cap else nullcontext():
            reply = Tries(_PATIENCE_SECONDS, longest_pause=2).call(
                lambda: self.client("lambda").invoke(FunctionName=function, Payload=payload),
                retry_if=lambda error: error_code(error) in _NOT_STARTED,
            )
            return dict(json.load(reply["Payload"]))

    @contextmanager
    def _permit(self, cap: int) -> Iterator[None]:
        """Wait for one of `cap` numbered leases, and hold it.

        Each direct call takes a worker beside its gateway. Uncapped, those would use up a small account's
        quota, and Lambda would answer the next client 429 before our code runs.
        """
        leases = [Lease(self.rollouts, f"{config.PERMIT_PREFIX}{n}", _PERMIT_SECONDS) for n in range(cap)]
        random.shuffle(leases)
        tries = Tries(START_SECONDS, first_pause=0.2 / cap, growth=1)
        for lease, _ in zip(itertools.cycle(leases), tries):
            with suppress(Exception):  # A fault of the store must not fail the call.
                if lease.try_acquire(lambda holder: holder.is_expired):
                    break
        else:
            raise TimeoutError("Every direct call of this deployment stays busy.")
        try:
            yield
        finally:
            with suppress(Exception):  # The lease then expires.
                lease.release()


class LambdaRunnerQueue(RunnerQueue):
    """The SQS queue that starts the runner function. `path` is ACCOUNT/NAME; by default, this function's."""

    platform = "lambda"

    def __init__(self, client: Callable[[str], Any], path: str = "") -> None:
        self._client, self.path = client, path or config.required(config.RUNNER_QUEUE)

    def send(self, message: str) -> None:
        sqs = self._client("sqs")
        sqs.send_message(QueueUrl=queue_url(sqs, self.path), MessageBody=message)


class _FixedDocuments(Store):
    """The documents of a stack that synth-deploy does not manage: one record, which cannot be changed."""

    is_instant = True

    def __init__(self, record: DeploymentRecord) -> None:
        self._content = record.encode()

    def get(self, key: str) -> bytes | None:
        return self._content if key == RECORD_DOCUMENT else None

    def _refuse(self, key: str, value: bytes = b"") -> NoReturn:
        raise PermissionError(f"This stack has no table for {key}.")

    put = create = delete = _refuse


def _fixed_record(revision: Revision) -> DeploymentRecord:
    """The record of a stack that has only this revision, made from the function's variables."""
    revision.placement = {
        "queue": config.required(config.QUEUE_URL),
        "worker": config.required(config.WORKER),
    }
    return DeploymentRecord(
        name=os.environ.get("AWS_LAMBDA_FUNCTION_NAME", "task"),
        url="",
        token_digest=config.required(config.TOKEN_SHA256).lower(),
        current=revision.id,
        revisions=[revision],
    )
