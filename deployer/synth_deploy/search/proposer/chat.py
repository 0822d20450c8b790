"""Asks one question of any endpoint that speaks OpenAI's chat completions."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from synth_deploy.common.errors import SessionError
from synth_deploy.common.retries import Tries
from synth_deploy.contract.client import http_client, is_loopback
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import Mask, masked
from synth_deploy.contract.model_calls import ModelUsage, one_call
from synth_deploy.contract.model_errors import ModelError, network_error, reply_error
from synth_deploy.contract.model_formats import billed_usage, events_in, reply_of
from synth_deploy.search.proposer.endpoint import Endpoint

# Rate limits are mostly counted by the minute.
_PATIENCE_SECONDS = 180
_NOBODY_LISTENS_SECONDS = 5
# OpenAI's names for the ways that a reply ends early, and other providers' words for them
_FINISH_REASONS = {
    "length": "length|max_tokens|max_output_tokens|context_window",
    "content_filter": "filter|safety|refusal|prohibited|recitation",
}
_HINTS = {
    "outage": "Wait until it is back.",
    "balance": "Add to the account.",
    "quota": "Wait until the quota resets, or raise it.",
    "certificate": "Set SSL_CERT_FILE to the certificate of its authority, and resume with --runner here.",
}


@dataclass(frozen=True)
class Completion:
    """The proposer's reply. `finish_reason` is None unless the reply ended early."""

    text: str
    finish_reason: str | None
    usage: list[ModelUsage]
    error: SessionError | None = None
    """Set if the proposer failed after it may have spent something. The session stops with it."""


class Chat:
    """Calls the proposer's model. It waits out errors that pass, and raises `SessionError` for the rest."""

    finds_lost_replies = False

    def __init__(self, endpoint: Endpoint, before_each_try: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._before_each_try = before_each_try
        self._http = http_client(endpoint.url, endpoint.key, timeout=httpx.Timeout(600, connect=15))

    def __call__(self, question: str, rewrite: object, key: str) -> Completion:
        messages = [{"role": "user", "content": question}]
        request = {**self._endpoint.options, "model": self._endpoint.model, "messages": messages}
        for _ in (tries := Tries(_PATIENCE_SECONDS, first_pause=0.5, longest_pause=8)):
            self._before_each_try()
            try:
                outcome = self._send(request)
            except httpx.HTTPError as error:
                outcome = network_error(f"{type(error).__name__}: {error}")
                nobody_listens = isinstance(error, httpx.ConnectError) and is_loopback(self._endpoint.url)
                if nobody_listens and tries.elapsed > _NOBODY_LISTENS_SECONDS:
                    break
            if isinstance(outcome, Completion):
                return outcome
            if not outcome.may_pass or (outcome.retry_after or 0) > _PATIENCE_SECONDS:
                break
            tries.pause_at_least(outcome.retry_after or 0)
        assert isinstance(outcome, ModelError)
        message = f"The proposer {self._endpoint.model} at {self._endpoint.url} {outcome.describe()}"
        hint = _HINTS.get(outcome.fault, "Check its name, key and endpoint.")
        raise SessionError(masked(Mask([self._endpoint.key])(message)), hint=hint)

    def _send(self, request: Json) -> Completion | ModelError:
        """Make one try. A reply that has text is a completion however it ended, since it is paid for."""
        reply = self._http.post("/chat/completions", content=json.dumps(request))
        events = events_in(reply.content)
        error = reply_error(reply.status_code, reply.headers, reply.content, events)
        match events:
            case [{"choices": [{"message": dict(message)} as choice, *_]}] if reply.is_success:
                if (text := reply_of([{"content": message.get("content")}])) or not error:
                    usage = billed_usage(self._endpoint.model, reply.url.host, request, events)
                    return Completion(text, "error" if error else _finish_reason(choice), [usage])
        if error and error.kind == "prompt":  # Only this question is refused, and it costs nothing.
            free = one_call(self._endpoint.model, reply.url.host, 0, 0) | {"uncounted_calls": 0}
            return Completion("", _finish_reason({"finish_reason": reply.text}) or "error", [free])
        return error or ModelError("request", f"no chat completion: {reply.text[:300]}")


def _finish_reason(choice: Json) -> str | None:
    said = str(choice.get("finish_reason")).lower()
    return next((ours for ours, theirs in _FINISH_REASONS.items() if re.search(theirs, said)), None)
