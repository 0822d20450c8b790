"""What a worker does with an invocation: a direct call, or rollouts from the queue."""

import asyncio
import base64
import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any

from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.deployment import TRIAL_ID
from synth_deploy.runtime.messages import Request, Ticket
from synth_deploy.runtime.store import AsyncStore, Purpose
from synth_deploy.runtime.worker.processes import hide_environment
from synth_deploy.runtime.worker.worker import Later, Worker
from synth_deploy.runtime.worker.workspace import TaskSource
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import (
    Clients,
    message_body,
    process_loop,
    queue_url,
    quiet_libraries,
)
from synth_deploy_lambda.runtime.store import TableStore

# For writing the last ends before Lambda stops the invocation.
CLOSING_SECONDS = 15


class WorkerHandler:
    """A worker function's handler. It starts no task until invoked, since Lambda allows start-up 10 s."""

    def __init__(self, client: Clients, open_task: Callable[[str], TaskSource]) -> None:
        hide_environment()
        quiet_libraries()
        self._loop = process_loop()
        self._client = client
        self._store = AsyncStore(TableStore.from_environment(client, Purpose.ROLLOUTS))
        self._worker = Worker(
            self._store, lambda revision: asyncio.to_thread(open_task, revision), scratch=scratch_folder()
        )

    def __call__(self, event: dict[str, Any], context: Any) -> dict[str, Any]:
        deadline = time.time() + context.get_remaining_time_in_millis() / 1000 - CLOSING_SECONDS
        if "Records" not in event:
            return self._loop.run_until_complete(self._answer(event))
        reader = QueueReader(self._worker, self._client, event["Records"], deadline)
        unfinished = self._loop.run_until_complete(reader.work())
        return {"batchItemFailures": [{"itemIdentifier": message_id} for message_id in unfinished]}

    async def _answer(self, event: dict[str, Any]) -> dict[str, Any]:
        """Answer a direct call. A reply that is too large for Lambda goes through the store."""
        request = Request.decode(base64.b64decode(event["request"]))
        content = (await self._worker.call(event["revision"], request)).encode()
        if len(content) <= config.INLINE_BYTES:
            return {"response": base64.b64encode(content).decode()}
        key = f"reply/{os.urandom(16).hex()}"
        await self._store.put(key, content)
        return {"stored": key}


@cache
def scratch_folder() -> Path:
    """This instance's folder in /tmp, emptied first, since /tmp outlives a crash of the runtime."""
    instance = os.environ.get("AWS_LAMBDA_LOG_STREAM_NAME", str(os.getpid()))
    folder = Path(tempfile.gettempdir(), "sd-" + hashlib.sha256(instance.encode()).hexdigest()[:8])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    return folder


# The queue hides a message for a whole invocation. Renewing a short time instead brings it back soon
# after its worker is lost.
HIDDEN_SECONDS = math.ceil(Timing().lease)
# Rollouts that end sooner than this never wait for a long poll, which takes a second when it finds nothing.
SHORT_POLL_SECONDS = 0.2


class QueueReader:
    """One invocation's work on the queue.

    Lambda bills a worker for the time that its rollouts wait, however many there are. So a worker that SQS
    woke with one message takes more from the same queue until its slots are full, and leaves when it is idle.
    A message holds the tickets that were submitted together, and stays until each is done or passed on.
    """

    def __init__(
        self, worker: Worker, client: Clients, records: list[dict[str, Any]], deadline: float
    ) -> None:
        self._worker = worker
        self._client = client
        self._records = records
        self._deadline = deadline
        self._queue_path = "/".join(records[0]["eventSourceARN"].split(":")[-2:])  # ACCOUNT/NAME
        self._running: dict[asyncio.Task[Later | None], Ticket] = {}
        self._messages: set[asyncio.Task[bool]] = set()

    async def work(self) -> list[str]:
        """Run rollouts until none is left. Returns the ids of the invocation's messages that must stay."""
        own = {
            record["messageId"]: self._start(record["body"], record["receiptHandle"], renew=True)
            for record in self._records
        }
        wait = 0
        while self._running:
            if not (free_slots := self._free_slots()):
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                wait = 0
                continue
            running = len(self._running)
            # Never abandoned: a frozen process would hide what the poll returns from every other worker.
            reply = await self._sqs(
                "receive_message",
                MaxNumberOfMessages=min(free_slots, 10),
                WaitTimeSeconds=wait,
                VisibilityTimeout=HIDDEN_SECONDS,
            )
            for message in (messages := reply.get("Messages", [])):
                self._start(message["Body"], message["ReceiptHandle"], renew=False)
            if self._running and not messages and not (wait and reply):
                await asyncio.wait(self._running, timeout=SHORT_POLL_SECONDS)
            # While rollouts are ending, a long poll could outlast the last one, and be billed for nothing.
            wait = 0 if messages or len(self._running) < running else 1
        await asyncio.gather(*self._messages)
        return [message_id for message_id, task in own.items() if not task.result()]

    def _free_slots(self) -> int:
        """How many more rollouts to take now. Zero if they could not end before the deadline."""
        tickets = self._running.values()
        # A long poll would outlast the trial, and the first real rollout would then need a cold worker.
        if all(TRIAL_ID.fullmatch(ticket.rollout_id) for ticket in tickets):
            return 0
        if time.time() + max(ticket.timeout for ticket in tickets) + 5 > self._deadline:
            return 0
        return max(0, min(ticket.slots for ticket in tickets) - len(tickets))

    def _start(self, body: str, receipt: str, *, renew: bool) -> asyncio.Task[bool]:
        """Start on as many of a message's rollouts as there is room for, and pass on the rest.

        `renew` shortens the message's time out of sight at once.
        """
        tickets = [Ticket.decode(line) for line in body.splitlines()]
        room = self._free_slots() if self._running else tickets[0].slots
        parts: list[Awaitable[Later | None]] = (
            [self._pass_on(tickets[room:], Later(0))] if tickets[room:] else []
        )
        for ticket in tickets[:room]:
            attempt = asyncio.create_task(self._attempt(ticket, is_packed=len(tickets) > 1))
            attempt.add_done_callback(self._running.pop)
            self._running[attempt] = ticket
            parts.append(attempt)
        message = asyncio.create_task(self._hold(receipt, asyncio.gather(*parts), renew))
        message.add_done_callback(self._messages.remove)
        self._messages.add(message)
        return message

    async def _attempt(self, ticket: Ticket, is_packed: bool) -> Later | None:
        """Make one attempt at a rollout. Return when its message must come again, if it must."""
        later = await self._worker.run(ticket, deadline=self._deadline)
        # The next attempt should not wait for the message's other rollouts. A ticket that is alone keeps its
        # message, since the FIFO queue of a concurrency of 1 could not delay a new one.
        return await self._pass_on([ticket], later) if later and is_packed else later

    async def _pass_on(self, tickets: list[Ticket], later: Later) -> Later | None:
        """Queue some of a message's tickets as a new message. If that fails, the old one must come again."""
        delay = math.ceil(later.seconds)
        sent = await self._sqs("send_message", MessageBody=message_body(tickets), DelaySeconds=delay)
        return None if sent else later

    async def _hold(self, receipt: str, work: asyncio.Future[list[Later | None]], renew: bool) -> bool:
        """Hide a message from other workers until the work on it is over. True if it is needed no more."""
        pause = 0 if renew else HIDDEN_SECONDS / 3
        while not (await asyncio.wait([work], timeout=pause))[0]:
            await self._hide(receipt, HIDDEN_SECONDS)
            pause = HIDDEN_SECONDS / 3
        if waits := [later.seconds for later in work.result() if later]:
            await self._hide(receipt, math.ceil(min(waits)))
            return False
        await self._sqs("delete_message", ReceiptHandle=receipt)
        return True

    async def _hide(self, receipt: str, seconds: int) -> None:
        """Have SQS deliver a message again only after this long."""
        await self._sqs("change_message_visibility", ReceiptHandle=receipt, VisibilityTimeout=seconds)

    async def _sqs(self, action: str, **options: Any) -> dict[str, Any]:
        """Make an SQS call. A failure gives an empty reply: at worst a message comes late or twice."""

        def call() -> dict[str, Any]:
            sqs = self._client("sqs")
            return dict(getattr(sqs, action)(QueueUrl=queue_url(sqs, self._queue_path), **options))

        try:
            return await asyncio.to_thread(call)
        except Exception as error:
            print(f"SQS {action} failed: {error}", flush=True)
            return {}
