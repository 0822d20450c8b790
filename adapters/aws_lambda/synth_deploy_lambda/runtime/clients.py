"""AWS clients, each made on first use: a poll pays only for DynamoDB's."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from synth_deploy.contract.limits import CALL_SECONDS, START_SECONDS
from synth_deploy.runtime.messages import Ticket
from synth_deploy.runtime.store import THREADS

if TYPE_CHECKING:
    from botocore.session import Session

# Lambda drops idle connections, and a frozen process does not hear of it.
IDLE_SECONDS = 45

# What the functions call. The runtime zip holds no other part of botocore's models.
OPERATIONS = {
    "dynamodb": ["GetItem", "BatchGetItem", "PutItem", "DeleteItem", "Query"],
    "lambda": ["Invoke"],
    "s3": ["GetObject", "PutObject", "DeleteObject"],
    "sqs": ["SendMessage", "ReceiveMessage", "DeleteMessage", "ChangeMessageVisibility"],
    "ssm": ["GetParameter"],
    "sts": ["AssumeRole"],
}

_COMMON: dict[str, Any] = {
    "connect_timeout": 3,
    "read_timeout": 20,
    "retries": {"mode": "standard", "total_max_attempts": 4},
    "max_pool_connections": THREADS,
}
_PARTICULAR: dict[str, dict[str, Any]] = {
    # A stalled connection must not outlast a lease.
    "dynamodb": {"read_timeout": 4},
    "sqs": {"read_timeout": 5},
    # A direct call may have side effects, so only `Backend.call` decides what is sent again.
    "lambda": {"read_timeout": START_SECONDS + CALL_SECONDS + 30, "retries": {"total_max_attempts": 1}},
    "s3": {"signature_version": "s3v4"},
}


class Clients:
    """Gives the client of an AWS service, as in `client("s3")`. Threads may share it."""

    def __init__(self) -> None:
        self._session: Session | None = None
        self._made: dict[str, Any] = {}
        self._used_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def __call__(self, service: str) -> Any:
        if service not in self._made:
            with self._lock:  # Clients are thread-safe, and their session is not.
                if service not in self._made:
                    self._made[service] = self._create_client(service)
        now = time.time()  # The monotonic clock may stand still while the instance is frozen.
        if now - self._used_at.get(service, now) > IDLE_SECONDS:
            self._made[service].close()  # Only its idle connections; the client stays usable.
        self._used_at[service] = now
        return self._made[service]

    def _create_client(self, service: str) -> Any:
        from botocore.config import Config
        from botocore.session import Session

        self._session = self._session or Session()
        options = _COMMON | _PARTICULAR.get(service, {})
        if service == "s3" and "AWS_ENDPOINT_URL" not in os.environ:
            # Links would otherwise name the global host, which redirects while a bucket is new.
            options["s3"] = {"addressing_style": "virtual"}
        return self._session.create_client(service, config=Config(**options))


def queue_url(sqs: Any, path: str) -> str:
    """The URL of the SQS queue whose path is ACCOUNT/NAME."""
    return f"{sqs.meta.endpoint_url.rstrip('/')}/{path}"


def message_body(tickets: Iterable[Ticket]) -> str:
    """The body of an SQS message for a worker: one ticket on each line."""
    return "\n".join(ticket.encode() for ticket in tickets)


def error_code(error: BaseException) -> str:
    """AWS's name for a refusal; empty for any other error."""
    response = getattr(error, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """Suppress AWS's errors with these codes."""
    try:
        yield
    except Exception as error:
        if error_code(error) not in codes:
            raise


def quiet_libraries() -> None:
    """Log only libraries' warnings and errors.

    With JSON logs, Lambda sets the root logger to INFO. Mangum would then log each path with its URL key,
    and httpx each presigned link. Lambda's own `ApplicationLogLevel` would drop what we print too.
    """
    logging.getLogger().setLevel(logging.WARNING)


def process_loop() -> asyncio.AbstractEventLoop:
    """Make this process's one event loop, with enough threads for every slot's blocking AWS calls."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    asyncio.set_event_loop(loop)
    return loop
