"""Paces each of the task's model calls, retries it, records it, and judges the rollout by what failed.

A slot tells of a call in messages on one connection:

1. The request, with `host`, `path` and the body. The worker answers yes when it may be sent. With
   `can_wait` false it answers at once.
2. The reply, in one message or many, with `status`, `headers` and the body. The last has `end`, or the
   network's `error`. A slot that hangs up before that has stopped reading.
3. If the reply has `can_retry`, the task has seen none of it. The worker answers yes to have the call sent
   again, or no to hand the reply to the task.

Anything that can report in this way, such as a relay for another language, gets the same treatment.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from synth_deploy.contract import model_formats as formats
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.limits import MAX_RESULT_BYTES, OUTAGE_SECONDS
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.model_calls import ModelCall, ModelUsage, one_call
from synth_deploy.contract.model_errors import ModelError, is_standard_call, network_error, reply_error
from synth_deploy.runtime.worker.call_log import transcript
from synth_deploy.runtime.worker.call_recovery import Ended
from synth_deploy.runtime.worker.models.pace import PacedEndpoint
from synth_deploy.runtime.worker.run import FinalError, Frame, Run, SlotConnection, VoidError

# A trial that cannot even connect has the wrong address, as a rule.
UNREACHABLE_TRIAL_SECONDS = 10
LONGEST_BACKOFF_SECONDS = 10
# Other calls get their answers, so it is this one that the provider cannot serve.
MOST_LONE_FAILURES = 12
# A provider that queues calls makes them slower the more we send.
MOST_TIMEOUTS = 3
# A call that we held up for less than this was not given up because of us.
NOTICEABLE_SECONDS = 0.25
UNREAD_SECONDS = 1
_STOPPED_WAITING = ModelError("timeout", "nothing, before the task stopped waiting for it")


class ModelCalls:
    """All the model calls of one revision in one worker."""

    def __init__(self, mask: Mask, transcripts: bool) -> None:
        self._mask = mask
        self._transcripts = transcripts
        self.keys_read: set[str] = set()
        """The variables with a model's key that the task has read."""
        self.python_sockets: set[str] = set()
        """The sockets that the task's Python connected during a trial, as `/proc` names them."""
        self.outside_rollouts: Counter[str] = Counter()
        """By model, the calls that no rollout pays for, such as those of the task's import."""
        self._endpoints: dict[tuple[str, str], PacedEndpoint] = defaultdict(PacedEndpoint)

    async def follow(self, run: Run, caller: SlotConnection, head: Json, body: bytes) -> None:
        """Take one call from its request to its end, and add it to the run's record."""
        request = next(iter(formats.events_in(body)), {})
        host, model = self._mask(head["host"]), self._mask(formats.model_asked(request, head["path"]))
        call = _Call(run, caller, self._endpoints[host, model], head, model)
        await call.make(charge_a_failed_try=lambda: run.calls.charge(call.usage(model, host, request)))
        if call.is_only_acknowledged:
            return

        # The task may have waited for a server to start. If the policy's was up before, a call was lost.
        if head["host"] != run.model_host or self._endpoints[host, ""].answered_at < 0:
            run.calls.failures.forgive_no_connection(host)
        if not call.error:  # Failures to connect are counted for the host as a whole.
            self._endpoints[host, ""].answered_at = time.monotonic()
        messages = formats.messages_of(request)
        usage = call.usage(model, host, request)
        usage["throttled_seconds"] = round(call.sent_at - call.asked_at, 3)
        is_counted = call.is_billed and not usage["uncounted_calls"]
        record = ModelCall(
            model=model,
            host=host,
            status=call.reply.get("status", 0),
            input_tokens=usage["input_tokens"] if is_counted else None,
            cached_tokens=usage["cached_tokens"] if is_counted else None,
            output_tokens=usage["output_tokens"] if is_counted else None,
            seconds=round(time.monotonic() - call.sent_at, 3),
            throttled_seconds=usage["throttled_seconds"],
        )
        if self._transcripts:
            record["messages"], record["reply"] = transcript(
                messages, formats.reply_of(call.events), self._mask
            )
        run.calls.add(record, usage)
        if call.is_billed and not run.attempt:
            self.outside_rollouts[model] += 1
        times = head["at"], (head | call.reply)["at"]
        run.calls.failures.add(Ended(model, host, messages, *times, call.error, call.is_hopeless))

    def note_no_connection(self, run: Run, head: Json) -> None:
        """Note that the task could not connect to a host. That is a failed call if the host serves models."""
        host = self._mask(head["host"])
        is_known = head["host"] == run.model_host or any(host == each for each, _ in self._endpoints)
        # Outside a rollout, the task may be waiting for a model server of its own to start.
        if run.attempt and (is_known or head["is_model_host"]):
            error, endpoint = network_error(f"ConnectError: {head['error']}"), self._endpoints[host, ""]
            error = replace(error, kind="outage") if error.kind == "timeout" else error
            is_hopeless = endpoint.note_failure(time.monotonic(), 0) > _patience(run, endpoint)
            run.calls.failures.add(Ended("", host, None, head["at"], head["at"], error, is_hopeless))

    def judge(self, run: Run, has_result: bool) -> None:
        """Keep a run from being scored if one of its calls failed and the task did not recover.

        A run without a result leaves calls open for reasons of its own, so those are not held against it.
        """
        failed = run.calls.failures.unrecovered()
        if not has_result or run.calls.failures.prompt_caused_one:
            failed = [each for each in failed if each.error is not _STOPPED_WAITING]
        if not failed:
            return
        call = min(failed, key=lambda each: bool(each.error and each.error.may_pass and not each.is_hopeless))
        error = call.error or _STOPPED_WAITING
        name = f"{call.model} at {call.host}" if call.model else call.host
        most_attempts = MOST_TIMEOUTS if error.kind == "timeout" else MOST_LONE_FAILURES
        if error.may_pass and not call.is_hopeless and 0 < run.attempt < most_attempts:
            cause = f"the task got an error from {name} ({error.text})"
            is_crowded = error.kind != "outage"
            run.void(VoidError(cause, narrow=is_crowded, back_off=True, wait=error.retry_after or 0))
            return
        # Only this rollout fails if the model answers others. A fault would pause the whole session.
        answers_others = self._endpoints[call.host, call.model].answered_at > max(
            run.began_at, time.monotonic() - LONGEST_BACKOFF_SECONDS
        )
        is_alone = error.may_pass and error.kind != "throttled" and not error.retry_after and answers_others
        run.end(
            FinalError(f"The model provider ({name}) {error.describe()}", None if is_alone else error.fault)
        )


class _Call:
    """One call, with its retries. Once it is made, `reply`, `events` and `error` are of its last try."""

    def __init__(
        self, run: Run, caller: SlotConnection, endpoint: PacedEndpoint, request: Json, model: str
    ) -> None:
        self.reply: Json = {}
        self.events: list[Json] = []
        self.error: ModelError | None = None
        self.is_hopeless = False
        """True once waiting for the provider is of no more use."""
        self.asked_at = self.sent_at = time.monotonic()
        self._run = run
        self._caller = caller
        self._endpoint = endpoint
        self._can_wait, self._is_hooked = request["can_wait"], request["is_hooked"]
        self._path: str = request["path"]
        self._is_standard = is_standard_call(self._path, model)
        self._failures = self._lone_failures = self._timeouts = 0

    async def make(self, charge_a_failed_try: Callable[[], None]) -> None:
        """Let the call be sent, and sent again, until it has an outcome for the task."""
        wait: float | None = 0
        while wait is not None and await self._wait_to_send(wait):
            if self.is_billed:
                charge_a_failed_try()
            self._caller.answer(True)
            try:
                wait = await self._follow_try()
            finally:
                self._endpoint.admit()
            if wait is not None:
                self._run.give_back(time.monotonic() - self.sent_at)
        self._caller.answer(False)

    @property
    def is_billed(self) -> bool:
        """Whether the provider may charge for the call: it began to answer, or was still at work."""
        if "status" in self.reply:
            return bool(200 <= self.reply["status"] < 300)
        return self.error is not None and self.error.kind == "timeout"

    @property
    def is_only_acknowledged(self) -> bool:
        """Whether the server took the request and had nothing to say, as a log does and no model."""
        is_chat = self._path.endswith("/chat/completions")
        return self.reply.get("status") in (201, 202, 204) and not (is_chat or any(self.events))

    def usage(self, model: str, host: str, request: Json) -> ModelUsage:
        """Return what the last try cost."""
        if not self.is_billed:
            return one_call(model, host, 0, 0) | {"uncounted_calls": 0}
        is_whole = not self.error and ("end" in self.reply or formats.is_finished(self.events))
        is_refused = self.error is not None and "end" in self.reply
        return formats.billed_usage(
            model, host, request, self.events, is_whole=is_whole, is_refused=is_refused
        )

    async def _wait_to_send(self, seconds: float) -> bool:
        """Wait for these seconds, and then for the pace. Return False if the task stops waiting.

        A call that cannot wait is only counted as sent.
        """
        if not self._can_wait:
            self._endpoint.pace.sent(self.sent_at)
            return True
        with self._run.waiting():
            if seconds:
                await asyncio.wait([self._caller.next], timeout=seconds)
            if not (permit := self._endpoint.permit(self._run.began_at)).done():
                either: list[asyncio.Future[Any]] = [permit, self._caller.next]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self.sent_at = time.monotonic()
        if permit.cancel():
            self._note_given_up()
        return not permit.cancelled()

    async def _follow_try(self) -> float | None:
        """Receive one try's reply. Return the seconds until the next try, or None if there is to be none."""
        pace, had_company = self._endpoint.pace, self._endpoint.pace.out > 1
        body = await self._receive_reply()
        self.events = formats.events_in(body)
        self._endpoint.has_replied |= "status" in self.reply
        self.error = error = self._classify(body)
        can_retry = self.reply.get("can_retry", False)

        if error is None:
            self._endpoint.answered_at = time.monotonic()
            pace.answered(time.monotonic())
            return None
        if error.kind == "timeout":
            self._timeouts += 1
            if had_company and can_retry and self._timeouts <= MOST_TIMEOUTS:
                return pace.refused(self.sent_at, time.monotonic(), None)
        if error.kind in ("throttled", "outage"):
            wait = self._wait_after(error)
            return wait if can_retry and not self.is_hopeless else None
        pace.lost(time.monotonic())
        if error is _STOPPED_WAITING:
            self._note_given_up()
        return None

    async def _receive_reply(self) -> bytes:
        """Collect the slot's messages into `reply`, and return the body."""
        self.reply, body = {}, bytearray()
        while self.reply.keys().isdisjoint(("end", "error")) and (message := await self._next_message()):
            self.reply |= message[0]
            body += message[1] if len(body) < MAX_RESULT_BYTES else b""
        return bytes(body)

    async def _next_message(self) -> Frame | None:
        """Wait for more of the reply. One that the task left unread must not hold up its next call."""
        is_read_by_the_task = self.reply or not self._is_hooked
        while (
            is_read_by_the_task and not (await asyncio.wait([self._caller.next], timeout=UNREAD_SECONDS))[0]
        ):
            if self._run.is_waiting:
                with self._endpoint.making_room():
                    return await self._caller.receive()
        return await self._caller.receive()

    def _classify(self, body: bytes) -> ModelError | None:
        """Return why the last try failed, or None if the task got its answer."""
        reply = self.reply
        if "status" not in reply:
            if reply.get("is_invalid"):
                return ModelError("request", reply["error"])
            return network_error(reply["error"]) if "error" in reply else _STOPPED_WAITING
        if self.is_only_acknowledged:
            return None
        is_whole = "end" in reply and len(body) < MAX_RESULT_BYTES
        if error := reply_error(
            reply["status"],
            reply["headers"],
            body,
            self.events,
            is_standard=self._is_standard,
            is_whole=is_whole,
        ):
            return error
        if "end" in reply or (reply.get("is_stream") and formats.is_finished(self.events)):
            return None
        if "error" in reply:
            return network_error(reply["error"])
        if reply.get("has_stalled"):
            return ModelError("timeout", "the start of a reply, before the task timed out")
        # A task may stop reading a stream once it has what it needs, but it needs something.
        return None if self.events or (reply.get("is_stream") and not body) else _STOPPED_WAITING

    def _wait_after(self, error: ModelError) -> float:
        """Tell the pace of an error that may pass, and return the seconds to wait before another try."""
        endpoint = self._endpoint
        if error.kind == "throttled":
            wait = endpoint.pace.refused(self.sent_at, time.monotonic(), error.retry_after)
        else:
            endpoint.pace.lost(time.monotonic())
            backoff = min(0.25 * 2 ** min(self._failures, 10), LONGEST_BACKOFF_SECONDS)
            wait = error.retry_after or backoff * random.uniform(0.5, 1)
            self._failures += 1
            self._lone_failures += endpoint.answered_at > self.sent_at - backoff
        if endpoint.note_failure(self.sent_at, wait) > _patience(self._run, endpoint):
            endpoint.give_up()
            self.is_hopeless = True
        self.is_hopeless |= self._lone_failures > MOST_LONE_FAILURES
        return wait

    def _note_given_up(self) -> None:
        """Void the attempt if the task gave up on the call after we had held it up."""
        if self._failures or self.sent_at - self.asked_at > NOTICEABLE_SECONDS:
            self._run.void(gave_up())


def gave_up() -> VoidError:
    """Return the error for an attempt whose own deadline passed while we held its call up."""
    return VoidError(
        "the task gave up on a model call that was waiting for the provider", narrow=True, back_off=True
    )


def _patience(run: Run, endpoint: PacedEndpoint) -> float:
    """Return the seconds for which a model may fail every call before its rollouts fail."""
    return UNREACHABLE_TRIAL_SECONDS if run.is_trial and not endpoint.has_replied else OUTAGE_SECONDS
