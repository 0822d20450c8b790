"""The gateway's side of AWS: the tables, SQS and direct invocations."""

import asyncio
import base64
import json
import os
from contextlib import nullcontext
from typing import Any

from synth_deploy.common.retries import Tries
from synth_deploy.runtime.backend import Backend
from synth_deploy.runtime.deployment import RECORD_DOCUMENT, DeploymentRecord, Revision
from synth_deploy.runtime.messages import Request, Response, Ticket
from synth_deploy.runtime.timing import Timing
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import Clients, error_code
from synth_deploy_lambda.runtime.direct_calls import DIRECT_CALLS, permit
from synth_deploy_lambda.runtime.store import DynamoStore, Table

# Refusals that pass, and that come before the function runs. A new role is denied for a while.
_NOT_STARTED = {
    "TooManyRequestsException",
    "ResourceConflictException",
    "ResourceNotReadyException",
    "AccessDeniedException",
}
_PATIENCE_SECONDS = 60


class LambdaBackend(Backend):
    store: DynamoStore
    timing = Timing(streams=False)

    def __init__(self, only: Revision | None = None) -> None:
        """`only` is the one revision of a stack that synth-deploy does not manage."""
        self._client = Clients()
        self.store = DynamoStore(Table.here(self._client))
        self._fixed = _fixed_record(only).encode() if only else None
        # Lambda gives start-up a whole core, and a request only the function's share of one.
        self._client("dynamodb")

    async def document(self, name: str) -> bytes | None:
        if self._fixed:
            return self._fixed if name == RECORD_DOCUMENT else None
        documents = Table.of_documents(
            self._client, config.required(config.DOCUMENTS), self.store.table.bucket
        )
        return await asyncio.to_thread(documents.get, name)

    async def enqueue(self, revision: Revision, ticket: Ticket) -> None:
        message = {"QueueUrl": revision.placement["queue"], "MessageBody": ticket.encode()}
        if message["QueueUrl"].endswith(".fifo"):
            # One group has one message out at a time, which is how a concurrency of 1 is kept.
            message |= {"MessageGroupId": "rollouts", "MessageDeduplicationId": os.urandom(16).hex()}
        await asyncio.to_thread(self._client("sqs").send_message, **message)

    async def call(self, revision: Revision, request: Request) -> Response:
        payload = json.dumps(
            {"revision": revision.id, "request": base64.b64encode(request.encode()).decode()}
        )
        cap = int(revision.placement.get(DIRECT_CALLS, 0))
        async with permit(self.store.table, cap) if cap else nullcontext():
            reply = await asyncio.to_thread(self._invoke, revision.placement["worker"], payload)
        if "response" in reply:
            return Response.decode(base64.b64decode(reply["response"]))
        if "stored" in reply and (content := await self.store.get(reply["stored"])):
            return Response.decode(content)
        return Response.error(502, f"The worker ended without an answer: {reply.get('errorMessage')}")

    def _invoke(self, function: str, payload: str) -> dict[str, Any]:
        for _ in Tries(_PATIENCE_SECONDS, longest_pause=2):
            try:
                reply = self._client("lambda").invoke(FunctionName=function, Payload=payload)
                return dict(json.load(reply["Payload"]))
            except Exception as error:
                if error_code(error) not in _NOT_STARTED:
                    raise
                refusal = error
        raise refusal


def _fixed_record(revision: Revision) -> DeploymentRecord:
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
