"""The functions of the gateway's app: the gateway itself, and the runner of sessions."""

import asyncio
import functools
import os
import time

import modal
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from synth_deploy.contract.limits import CALL_SECONDS, START_SECONDS
from synth_deploy.runtime.backend import Backend, RunnerQueue, Timing, background_loop
from synth_deploy.runtime.deployment import RECORD_DOCUMENT, DeploymentRecord, Revision
from synth_deploy.runtime.messages import Request, Response, Ticket
from synth_deploy.runtime.rollouts.records import nonce
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy.sessions.entry_points import GatewayWithSessions, PlatformRunner
from synth_deploy_modal.runtime.layout import (
    DEPLOY_ID_HEADER,
    DEPLOY_ID_VARIABLE,
    LONGEST_INPUT_SECONDS,
    VARIABLE_PREFIX,
    Location,
    Names,
    WorkerVariant,
    own_secrets,
)
from synth_deploy_modal.runtime.store import CachedVolumeStore, VolumeStore, open_store

# A new workspace may make 200 web requests and function calls a second, in bursts of five seconds' worth,
# and one 429 ends an optimizer's run. A rollout takes four: its submit, its spawn, its last poll and the
# read of its result. That makes 140 a second, and leaves 57 for MAX_CLIENTS clients whose polls are held.
SPAWNS_A_SECOND = 35
SPAWN_BURST = 128
MAX_CLIENTS = 128
TIMING = Timing(poll_hold=2)
# Modal states no limit for Dicts. Clients that wait share this many reads, so more of them cost no more.
WAITING_READS_A_SECOND = 100

SPAWN_SECONDS = 15
DIRECT_CALL_SECONDS = START_SECONDS + CALL_SECONDS + 60


def gateway() -> ASGIApp:
    """Build the ASGI app that Modal serves at the deployment's URL."""
    app = GatewayWithSessions(
        ModalBackend(names := Names.from_environment()), lambda: ModalRunnerQueue(names)
    )
    header = (DEPLOY_ID_HEADER.encode(), os.environ[DEPLOY_ID_VARIABLE].encode())

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request. Old containers serve during a deploy, so `/health` names its deploy."""

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        await app(scope, receive, send_with_id if scope.get("path") == "/health" else send)

    return serve


class ModalBackend(Backend):
    """Stores in Dicts and a Volume, and queues by spawning calls of the worker's function."""

    timing = TIMING

    def __init__(self, names: Names) -> None:
        self._names = names
        # A handle looks its function up on first use.
        self._rollouts = functools.lru_cache(WorkerVariant.rollouts)
        self._calls = functools.lru_cache(WorkerVariant.calls)
        self._next_spawn = 0.0
        self._waiting = 0

    def open(self, purpose: Purpose) -> Store:
        return (
            CachedVolumeStore(self._names)
            if purpose is Purpose.DOCUMENTS
            else open_store(self._names, purpose)
        )

    async def enqueue(self, revision: Revision, *tickets: Ticket) -> None:
        rollouts = self._rollouts(WorkerVariant.of(revision))
        for ticket in tickets:
            await self._pace()
            async with asyncio.timeout(SPAWN_SECONDS):
                await rollouts.spawn.aio(revision.encode(), ticket.encode(), nonce())

    async def call(self, revision: Revision, request: Request) -> Response:
        """Make a direct call to a revision's worker, with a deadline."""
        # Modal would wait for ever on containers that crash.
        async with asyncio.timeout(DIRECT_CALL_SECONDS):
            reply = await self._calls(WorkerVariant.of(revision)).remote.aio(
                revision.encode(), request.encode()
            )
        return Response.decode(reply)

    async def wait(self, rollout_id: str, seconds: float) -> None:
        """Pause before the next read of a rollout: longer when many clients wait, to cap the reads."""
        self._waiting += 1
        try:
            await asyncio.sleep(max(seconds, min(self._waiting / WAITING_READS_A_SECOND, TIMING.poll_hold)))
        finally:
            self._waiting -= 1

    async def _pace(self) -> None:
        """Wait until the next spawn is within our rate. That slows a client, where Modal would refuse it."""
        now = time.monotonic()
        self._next_spawn = max(self._next_spawn, now - SPAWN_BURST / SPAWNS_A_SECOND) + 1 / SPAWNS_A_SECOND
        await asyncio.sleep(self._next_spawn - now)


RUNNER_FUNCTION = "runner"


class ModalRunnerQueue(RunnerQueue):
    platform = "modal"

    def __init__(self, names: Names) -> None:
        self._names = names

    def send(self, message: str) -> None:
        """Spawn the runner. The call outlives its caller, and Modal repeats it if its container is lost."""
        runner = modal.Function.from_name(self._names.base, RUNNER_FUNCTION)
        # Only a variant gets the Secret, so a new one needs no deploy of the gateway's app.
        if secret := self.current_secret():
            runner = runner.with_options(secrets=[modal.Secret.from_name(secret)])
        spawn = asyncio.wait_for(runner.spawn.aio(self._names.deployment, message, secret), SPAWN_SECONDS)
        asyncio.run_coroutine_threadsafe(spawn, background_loop()).result()

    def current_secret(self) -> str:
        """The name of the serving revision's Secret; empty if it has none."""
        record = DeploymentRecord.decode(VolumeStore(self._names).get(RECORD_DOCUMENT) or b"")
        return Location(**current.placement).secret if (current := record.serving) else ""


# Modal does not tell a function its timeout. The variable lets a stand-in give a shorter one.
RUNNER_SECONDS = float(os.environ.get(f"{VARIABLE_PREFIX}RUNNER_SECONDS", LONGEST_INPUT_SECONDS))


def runner(deployment: str, message: str, secret: str) -> None:
    """Run the session that a message names, and queue the message again if there is more to do.

    The deployment's name is an argument, because a variant's Secret replaces the function's variables.
    """
    names = Names(deployment)
    queue = ModalRunnerQueue(names)
    # A call that Modal runs again keeps its Secret, and an old key must not go to a new revision's endpoint.
    if secret != queue.current_secret():
        queue.send(message)
        return
    sessions = PlatformRunner(ModalBackend(names), queue, background_loop(), lambda revision: own_secrets())
    if (wait := sessions.answer(message, RUNNER_SECONDS)) is not None:
        time.sleep(wait)
        queue.send(message)
