"""Decides whose fault a failed model call is, for the task's calls and the proposer's alike.

Only the few errors that a prompt can cause are listed as the prompt's. An error that is on no list is a
fault of the request, and is never scored.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.model_calls import ProviderFault
from synth_deploy.contract.model_formats import finish_reasons, is_finished, reply_of

Kind = ProviderFault | Literal["prompt", "throttled", "timeout", "expired"]


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# The context's size is named in other errors too, so the message must also say that it was passed.
_OVER_THE_CONTEXT = _any_of(
    r"(?s)^(?=.*context[ _](length|window|size|limit))"
    r"(?=.*(exceed|overflow|full|maximum|too (long|large)|(long|great)er than))"
)
_CAUSED_BY_A_PROMPT = _any_of(
    # Too long
    r"(prompt|input|message|request|string)s?( is)?[ _]too[ _](long|large)|too many (input )?tokens",
    r"exceeds the maximum number of tokens|maximum (prompt|model) length|reduce the length",
    r"`inputs` (tokens|must have less)|could not finish the message because max_tokens",
    r"exceeded model token limit|range of input length",
    # It led the model to write a malformed tool call or malformed JSON.
    r"(tool_use|json_validate|output_parse|schema_enforcement)_failed",
    r"failed to (call a function|generate json)",
    r"pars(e|ing) tool call|invalid sequence as part of tooluse",
    # It lacks what the API requires of a message.
    r"must contain the word 'json'|content[^.]{0,30}(non-empty|non-whitespace)|non-empty content",
)
_FILTERED = _any_of(
    r"content[ _-]?(filter|policy|management policy|violates)|invalid_prompt|safety system",
    r"(input|prompt|content)[^.]{0,40}flagged|prohibited_content|data_inspection_failed|content exists risk",
)
_CONTEXT_SIZE = re.compile(r"context (?:length|limit|window) (?:is|of) ([0-9]+)")
_OUTPUT_ASKED = re.compile(r"(?<=too large: )[0-9]+|[0-9]+(?= in the completion| output tokens)")
# An error about these may name a filter or a length too, and no prompt can mend it.
_ABOUT_THE_SETUP = _any_of(
    r"your (account|organization)|unsupported|unrecognized|unknown (parameter|name|field)|not permitted"
)
_NO_BALANCE = _any_of(
    r"insufficient[ _](quota|balance|credits|funds)|credit balance|billing_",
    r"spend(ing)?[ _](limit|alert)|api usage limits|blocked_api_access|budget.{0,20}exceeded",
)
_OVER_A_QUOTA = _any_of(r"too large.*(per min|\bTPM\b|rate.?limit)", r"ServiceQuotaExceeded")
_BAD_KEY = _any_of(
    r"(invalid|incorrect|valid|missing)[ _]api[ _-]?key|api[ _]key[ _](invalid|not valid|expired)"
)
# An error inside a reply whose status was 200 may have a name in place of a number.
_STATUS_OF_NAME = {
    429: _any_of(r"rate.?limit|throttl|resource.?exhausted|too.?many.?requests"),
    500: _any_of(r"overloaded|api_error|server.?error|internal|unavailable|time.?out|stream.?error"),
}
# A validation error goes on to quote the request, whose prompt may speak of filters or balances.
_QUOTED_REQUEST = re.compile(r"""['"]input['"]: ?[\[{'"]""")
# Any other status says that a model or a service is absent, whatever else the error mentions.
_MAY_BE_THE_PROMPTS = (400, 403, 413, 422, 424, 429, 451, 500, 502)
_BAD_ENDING = _any_of(r"error$|fail|abort|time_?out|cancel|overload|interrupt|insufficient|(?-i:OTHER)$")
# A finish reason must be one of these, as a whole, to explain a reply that has no text.
_ORDINARY_ENDING = _any_of(
    # The model ended its turn, or Ollama was asked only to load it.
    r"stop(_sequence|_criteria_met)?|(end|pause)_turn|end|eos(_token)?|finish(ed)?|completed?|success",
    r"compaction|(un)?load",
    # The model called a tool, or wrote something malformed.
    r"(unexpected_|too_many_)?(tool|function)_(use|calls?)|malformed_\w+|repetition|no_image",
    # The reply reached a token limit.
    r"(model_)?length|max_\w*tokens|model_context_window_exceeded|error_limit|continuation",
    # A content filter stopped the reply.
    r"content_filter(ed)?|refusal|(image_)?(safety|recitation|prohibited_content)|blocklist|language|spii",
    r"guardrail_intervened|escalation|model_armor|error_toxic|sensitive",
)
# The routes of the providers' own APIs, and the fields of which each of their answers has one
_STANDARD_ROUTE = re.compile(
    r"(/v[0-9]\w*/(messages|responses|interactions|embeddings)|/v2/chat|[gG]enerateContent|/converse)$"
)
_ANSWER_FIELDS = {"choices", "content", "output", "candidates", "promptFeedback", "data", "steps", "usage"}
_STATED_WAIT = re.compile(r'(?:try again in|retry in|"retryDelay":\s*") ?((?:[0-9]+(?:\.[0-9]+)?[hms]+)+)')
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_LONGEST_STATED_WAIT = 366 * 86_400


@dataclass(frozen=True)
class ModelError:
    """Why a model call failed. `text` is what the provider or the network said."""

    kind: Kind
    text: str
    retry_after: float | None = None

    @property
    def may_pass(self) -> bool:
        """Whether the same call may succeed a little later."""
        return self.kind in ("throttled", "outage", "timeout", "expired")

    @property
    def fault(self) -> ProviderFault:
        """The fault to report once nobody waits for this error any longer."""
        match self.kind:
            case "throttled":
                return "quota"
            case "timeout" | "expired":
                return "outage"
            case "prompt":
                return "request"
            case kind:
                return kind

    def describe(self) -> str:
        """Say what the provider did, as the rest of a sentence that begins with its name."""
        what = {
            "key": "refused the key",
            "balance": "says that the account has no balance or quota left",
            "quota": "refused the call for the account's quota",
            "certificate": "has a certificate that is not trusted",
            "outage": "is not answering",
            "request": "rejected the call",
        }[self.fault]
        if self.retry_after and self.retry_after > 60:
            until = datetime.fromtimestamp(time.time() + self.retry_after, UTC)
            resets = "The quota resets" if self.fault == "quota" else "It expects to be back"
            hours, minutes = divmod(round(self.retry_after / 60), 60)
            what += f". {resets} in {hours} h {minutes} min, at {until:%Y-%m-%d %H:%M} UTC"
        return f"{what}. It said: {self.text}"


def network_error(text: str) -> ModelError:
    """Classify the exception of a call that got no whole reply, from its class's name and its message."""
    if re.search(r"certificate.verify.failed", text, re.IGNORECASE):
        return ModelError("certificate", text)
    is_slow = re.search("timeout|timed out", text, re.IGNORECASE)
    never_connected = re.search(r"Connect\w*Timeout|URLError", text)
    return ModelError("timeout" if is_slow and not never_connected else "outage", text)


def is_standard_call(path: str, model: str) -> bool:
    """Tell whether a call is to a provider's own API. Another service with such a route takes no model."""
    return path.endswith("/chat/completions") or bool(model and _STANDARD_ROUTE.search(path))


def reply_error(
    status: int,
    headers: Mapping[str, str],
    body: bytes,
    events: list[Json],
    *,
    is_standard: bool = True,
    is_whole: bool = True,
) -> ModelError | None:
    """Classify a reply, or return None if it is an answer.

    `events` are the objects in the body. `is_standard` is what `is_standard_call` says of the call.
    `is_whole` is False if the caller chose to stop reading the body.
    """
    error = next(filter(None, map(_error_in, events)), {}) or _ending_error(events)
    if 200 <= status < 300:
        if not error:
            return _missing_answer(headers, body, events, is_standard) if is_whole else None
        status = _status_within(error)
    # The body as a whole is a last resort, since it may quote the prompt.
    error = error or next(iter(events), {})
    message = str(error.get("message") or error.get("Message") or "") or _excerpt(body)
    names = (error.get("code"), error.get("type"), error.get("status"), headers.get("x-amzn-errortype"))
    raw = section(error, "metadata").get("raw")  # OpenRouter passes on its provider's error here.
    said = (_QUOTED_REQUEST.split(str(each))[0] for each in (message, raw, *names) if each)
    # A web page comes from a proxy, and its "content filter" is not the model's.
    kind = _kind(status, "" if _is_web_page(body) else " ".join(said))
    text = f"{status}: {message} {raw or ''}".strip()[:1000]
    return ModelError(kind, text, retry_after(headers) or _stated_wait(_excerpt(body)))


def retry_after(headers: Mapping[str, Any]) -> float | None:
    """Return the seconds that a reply's `Retry-After` header asks for, as a number or as a date."""
    for read in (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ):
        with suppress(KeyError, TypeError, ValueError):
            return min(max(0, read()), _LONGEST_STATED_WAIT)  # type: ignore[no-untyped-call]
    return None


def _kind(status: int, said: str) -> Kind:
    if status == 402 or _NO_BALANCE.search(said):
        return "balance"
    if _OVER_A_QUOTA.search(said):
        return "quota"
    # AWS's signature lasts 300 s, and we may hold a call for longer. Only the task can sign it again.
    if "Signature expired" in said:
        return "expired"
    if status == 401 or _BAD_KEY.search(said):
        return "key"
    # A rate limit speaks of too many tokens too. 498 is Groq's "at capacity".
    if (status in (429, 498) or "ThrottlingException" in said) and not _OVER_THE_CONTEXT.search(said):
        return "throttled"
    if _is_the_prompts(status, said):
        return "prompt"
    if status == 403:
        return "key"
    # 501 says that the provider lacks the route.
    return "outage" if status == 408 or (status >= 500 and status != 501) else "request"


def _is_the_prompts(status: int, said: str) -> bool:
    """Tell whether an error is one that another prompt could have avoided."""
    if status not in _MAY_BE_THE_PROMPTS or _ABOUT_THE_SETUP.search(said):
        return False
    context, output = _CONTEXT_SIZE.search(said), _OUTPUT_ASKED.search(said)
    if context and output and float(output[0]) >= float(context[1]):  # `max_tokens` leaves no room for any.
        return False
    if _FILTERED.search(said):
        return status < 500  # From 500 on, the filter itself has failed.
    return bool(_OVER_THE_CONTEXT.search(said) or _CAUSED_BY_A_PROMPT.search(said))


def _error_in(event: Json) -> Json:
    """Find the error in one object of a reply: the object itself, a field of it, or a field of a part."""
    choices = event.get("choices")
    inner = (event.get(name) for name in ("response", "interaction", "delta"))
    parts = [event, *(choices if isinstance(choices, list) else []), *inner]
    for part in (each for each in parts if isinstance(each, dict)):
        if error := part.get("error"):
            return error if isinstance(error, dict) else {"message": error, "code": part.get("code")}
        if isinstance(status := part.get("status"), str) and _BAD_ENDING.search(status):
            return _ended_with(status)
    names = (event.get(field) for field in ("type", "event", "event_type", "object"))
    return event if _stated_status(event) or any(str(name).endswith("error") for name in names) else {}


def _ending_error(events: list[Json]) -> Json:
    """Return an error if a finish reason tells of a failure, or is unknown and comes with no text."""
    unusual = [reason for reason in finish_reasons(events) if not _ORDINARY_ENDING.fullmatch(reason)]
    if failure := next(filter(_BAD_ENDING.search, unusual), None):
        return _ended_with(failure)
    return _ended_with(unusual[0]) if unusual and not reply_of(events) else {}


def _ended_with(reason: str) -> Json:
    """Describe a finish reason as a provider's error with status 500."""
    return {"message": f"The reply ended with the reason {reason}.", "code": 500}


def _stated_status(error: Json) -> int | None:
    """Return the failing HTTP status that an object holds, if it holds one."""
    codes = (str(error.get(name)) for name in ("code", "status", "statusCode", "status_code"))
    return next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), None)


def _status_within(error: Json) -> int:
    """Return the status that an error inside a successful reply stands for."""
    named = " ".join(str(error.get(name)) for name in ("code", "type", "status", "message"))
    by_name = (status for status, names in _STATUS_OF_NAME.items() if names.search(named))
    return _stated_status(error) or next(by_name, 400)


def _missing_answer(
    headers: Mapping[str, str], body: bytes, events: list[Json], is_standard: bool
) -> ModelError | None:
    """Return an error if a successful reply stops before its end, is blank, or is something else."""
    content_type, start = headers.get("content-type", ""), body.lstrip()[:6]
    if re.search("event-?stream|ndjson|stream\\+json", content_type) or start.startswith(
        (b"data:", b"event:")
    ):
        return None if is_finished(events) else ModelError("outage", "the stream ended before the reply did")
    is_cut = start.startswith((b"{", b"[{")) and not events
    if not start or is_cut or (events and all(map(_is_blank, events))):
        return ModelError("outage", "a reply with nothing in it")
    lacks_an_answer = is_standard and all(map(_ANSWER_FIELDS.isdisjoint, events))
    if lacks_an_answer or _is_web_page(body):
        return ModelError("request", f"no model's answer, but: {_excerpt(body)[:300]}")
    return None


def _is_blank(reply: Json) -> bool:
    """Tell whether a reply has no choices, or only ones without text, an ending or tokens."""
    if reply.keys().isdisjoint(("choices", "candidates", "usageMetadata")) or reply.get("promptFeedback"):
        return not reply
    has_choices = reply.get("choices") or reply.get("candidates")
    return not (has_choices and (reply.get("usage") or is_finished([reply]) or reply_of([reply])))


def _is_web_page(body: bytes) -> bool:
    return body.lstrip()[:9].lower().startswith((b"<!doctype", b"<html", b"<?xml"))


def _stated_wait(said: str) -> float | None:
    """Return the seconds in a message such as `Please try again in 18h2m3.5s`."""
    if not (found := _STATED_WAIT.search(said)):
        return None
    parts = re.findall(r"([0-9.]+)(ms|[hms])", found[1])
    return min(sum(float(number) * _SECONDS[unit] for number, unit in parts), _LONGEST_STATED_WAIT)


def _excerpt(body: bytes) -> str:
    return body[:4000].decode(errors="replace")
