"""Reads a model call's request and reply: its messages, its text, its tokens and whether it finished.

Providers spell the same few things in different ways, so fields are found by what their names say, at any
depth. The task's calls and the proposer's are both read here.
"""

import base64
import json
import math
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.model_calls import ModelUsage, TranscriptMessage, one_call

_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction", "preamble")
_CONVERSATION_FIELDS = ("messages", "contents", "input", "inputs", "prompt", "inputText", "message")
_TEXT_FIELDS = (
    *("text", "generated_text", "content", "parts", "message", "delta", "content_block", "start"),
    *("output", "outputs", "steps", "response", "tool_calls", "function", "functionCall", "functionResponse"),
    *("toolUse", "toolResult"),
)
_ARGUMENT_FIELDS = ("arguments", "args", "input", "partial_json")
# The model's reasoning, and Bedrock's cache marker
_NOT_SHOWN = (
    *("thinking", "reasoning", "redacted_thinking", "thinking_delta", "thought"),
    *("thoughtSignature", "reasoningContent", "cachePoint"),
)
_DEEPEST = 20

# Names of token counts, in lower case and without underscores
_INPUT = ("prompttokens", "inputtokens", "totalinputtokens", "prompttokencount", "promptevalcount")
_OUTPUT = ("completiontokens", "outputtokens", "totaloutputtokens", "candidatestokencount", "evalcount")
_THOUGHTS = ("thoughtstokencount", "totalthoughttokens")
_CACHED = ("cachedtokens", "totalcachedtokens", "cachedcontenttokencount", "promptcachehittokens")
# Anthropic and Bedrock leave these out of their input tokens.
_CACHED_APART = ("cachereadinputtokens",)
_WRITTEN_APART = ("cachecreationinputtokens", "cachewriteinputtokens")

# Text runs at about four bytes a token, and a digit can be a token of its own.
_ESTIMATED_BYTES_IN_A_TOKEN = 3
_ESTIMATED_TOKENS_IN_A_FILE = 3000
_INLINE_FILE = re.compile(r'(?:;base64,|"(?:data|bytes)": ")[\w+/=-]{1000,}')
# These models may reason in tokens that they bill and do not show, and so may any that is asked to reason.
_REASONING_MODEL = re.compile(
    r"\b(o[1-9]|gpt-(?![34]|oss|image|audio)|gemini-(?!1|2\.0|embed)|grok-(?!2)|claude-[a-z]+-[5-9]|codex|muse-)"
    r"|(?<!non-)reason|think",
    re.IGNORECASE,
)
_REASONING_OPTION = re.compile(r"(enable_)?(reasoning|think(ing)?)(_?(effort|config))?", re.IGNORECASE)
_OUTPUT_LIMIT = re.compile(r"max_?(new|output|completion)?_?tokens", re.IGNORECASE)
# For a request that sets no limit. OpenAI advises leaving this much room for reasoning.
_ESTIMATED_REASONING_TOKENS = 25_000

_REASON_FIELD = re.compile(r"(finish|stop|done|completion)_?reason", re.I)
_END_FIELD = re.compile(rf"{_REASON_FIELD.pattern}|done|(is_)?(finished|final)|stop", re.I)
_END_EVENT = re.compile(r"(^|[._-])(done|stop|end|finish(ed)?|(in)?completed?)$", re.I)
_PART_OF_A_REPLY = re.compile(
    r"block|part|item|text|content|step|tool|call|citation|refusal|audio|reason|thought", re.I
)


class _Part(NamedTuple):
    """A part of a message, or a fragment of one in a stream."""

    kind: Literal["text", "refusal", "call", "other"]
    text: str = ""
    name: str = ""
    """A tool's name, or the type of a part such as an image. Of a call's fragments, the first has it."""
    number: str = ""
    """Tells apart the calls whose fragments a stream interleaves."""

    def __str__(self) -> str:
        mark = "refusal" if self.kind == "refusal" else self.name
        return f"[{mark}] {self.text}".rstrip() if mark else self.text


def events_in(body: bytes) -> list[Json]:
    """Parse a reply into objects. It may be JSON, lines of JSON, server-sent events or AWS's frames."""
    if body.startswith(b"\0"):
        return list(_aws_events(body))
    if (whole := _parsed(body)) is not None:
        return [each for each in (whole if isinstance(whole, list) else [whole]) if isinstance(each, dict)]
    return list(_line_events(body))


def model_asked(request: Json, path: str) -> str:
    """Return the model that a request names, in its body or else in its path."""
    in_path = re.search(r"/(?:models|deployments)/([^/:]+)", path) or re.search(r"/model/(.+)/", path)
    return str(request.get("model") or (unquote(in_path[1]) if in_path else ""))[:200]


def messages_of(request: Json) -> list[TranscriptMessage]:
    """Return a request's system prompt and conversation as plain text. Each part starts a line."""
    messages = [
        TranscriptMessage(role="system", content=_lines(_parts(request[name])))
        for name in _SYSTEM_FIELDS
        if request.get(name)
    ]
    conversation: Any = next((request[name] for name in _CONVERSATION_FIELDS if name in request), [])
    for each in conversation if isinstance(conversation, list) else [conversation]:
        role = str(each.get("role", "user"))[:40] if isinstance(each, dict) else "user"
        role = "assistant" if role == "model" else role
        messages.append(TranscriptMessage(role=role, content=_lines(_parts(each))))
    return messages


def reply_of(events: list[Json]) -> str:
    """Return a reply's text and tool calls, without the model's reasoning."""
    # OpenAI's Responses stream ends by repeating the whole reply.
    whole = [response for each in events if (response := section(each, "response")).get("output")]
    parts: list[list[_Part]] = []
    unfinished: dict[tuple[str, str, str], list[_Part]] = {}
    for choice, fragment in _fragments(whole[-1:] or events):
        key = choice, fragment.kind, fragment.number
        if fragment.name or key not in unfinished:
            unfinished.pop((choice, "text", ""), None)  # Text that follows is a new part.
            unfinished[key] = []
            parts.append(unfinished[key])
        unfinished[key].append(fragment)
    return _lines(part[0]._replace(text="".join(each.text for each in part)) for part in parts)


def is_finished(events: list[Json]) -> bool:
    """Tell whether a stream's events include one that marks the end of the reply."""
    has_ended: dict[str, bool] = {}  # By the number of the choice, since `n` asks for several
    for event in reversed(events):
        name = str(event.get("type") or event.get("event_type") or event.get("event"))
        if _END_EVENT.search(name) and not _PART_OF_A_REPLY.search(name):
            return name != "done" or len(events) > 1
        for number, choice in _choices(event):
            if any(value and _END_FIELD.fullmatch(field) for field, value in _fields(choice, depth=3)):
                has_ended[number] = True
            has_ended.setdefault(number, False)
    if any(has_ended.values()):
        return all(has_ended.values())
    last = events[-1] if events else {}
    # A prompt that Google blocks gets feedback and no candidates. Any other format ends with its usage.
    return last.keys().isdisjoint(("choices", "candidates")) and bool(
        last.get("usage") or last.get("promptFeedback")
    )


def finish_reasons(events: list[Json]) -> Iterator[str]:
    """Yield each finish reason that a reply's events or their choices state."""
    for event in events:
        choices = [choice for _, choice in _choices(event) if choice is not event]
        # `metadata` echoes the caller's own labels, which may have any name.
        for part in (event | {"metadata": None}, *choices):
            # Only a part's first reason counts: vLLM adds `stop_reason`, which is the caller's stop string.
            stated = (value for name, value in _fields(part, 2) if value and _REASON_FIELD.fullmatch(name))
            if isinstance(reason := next(stated, None), str):
                yield reason


def read_usage(model: str, host: str, events: list[Json]) -> ModelUsage:
    """Return the tokens and the cost that a reply states. With neither, the call is marked as uncounted."""
    stated = _usage_numbers(events)

    def count(*names: str) -> int:
        return next((int(stated[name]) for name in names if stated.get(name)), 0)

    tokens_out = count(*_OUTPUT) + count(*_THOUGHTS)
    tokens_in = count(*_INPUT)
    if "prompttokens" not in stated:  # A proxy that translates to OpenAI's format has already added them.
        tokens_in += count(*_CACHED_APART) + count(*_WRITTEN_APART)
    tokens_in = tokens_in or max(count("totaltokens") - tokens_out, 0)
    # Some providers count reasoning in the total alone, and charge for it as output.
    usage = one_call(model, host, tokens_in, max(tokens_out, count("totaltokens") - tokens_in))
    usage["cached_tokens"] = count(*_CACHED, *_CACHED_APART)
    if written := count(*_WRITTEN_APART, "cachewritetokens"):
        usage["cache_write_tokens"] = written
        usage["hour_cache_write_tokens"] = count("ephemeral1hinputtokens")
    if (dollars := _stated_dollars(stated)) is not None:
        usage["stated_dollars"], usage["uncounted_calls"] = dollars, 0
    if (answered_by := _model_that_answered(events)) not in ("", model):
        usage["answered_by"] = answered_by
    return usage


def billed_usage(
    model: str,
    host: str,
    request: Json,
    events: list[Json],
    *,
    is_whole: bool = True,
    is_refused: bool = False,
) -> ModelUsage:
    """Return a call's usage. Tokens that the reply does not state are estimated, on the high side.

    `is_refused` means that the provider itself ended the call with an error or a blank.
    """
    usage = read_usage(model, host, events)
    if "stated_dollars" in usage:
        return usage
    written = 0
    if not (is_whole and usage["output_tokens"]):
        written = _estimated_output(events)
        if not is_refused or reply_of(events):
            written = max(written, _most_reasoning(usage.get("answered_by", model), request))
    if usage["input_tokens"] and (written <= usage["output_tokens"] or (is_whole and not reply_of(events))):
        return usage
    return usage | {
        "input_tokens": usage["input_tokens"] or _estimated_input(request),
        "output_tokens": max(usage["output_tokens"], written),
        "uncounted_calls": 1,
        "estimated_calls": 1,
    }


def _usage_numbers(events: list[Json]) -> dict[str, float]:
    """Collect the numbers of a reply's usage sections. In a stream, a later number replaces an earlier."""
    numbers: dict[str, float] = {}
    for event in events:
        sections = [{name: event.get(name) for name in ("prompt_eval_count", "eval_count")}]  # Ollama
        sections += [
            _with_iterations(value)
            for name, value in _fields(event, depth=2)
            if name.startswith("usage") or name == "billed_units"
        ]
        # The first of a name wins: Cohere lists the tokens that it bills, then all that it used.
        for name, value in reversed(list(_fields(sections, depth=2))):
            if type(value) in (int, float) and 0 <= value < 1e15:
                name = name.replace("_", "").lower()
                numbers[name] = value or numbers.get(name, 0)
    return numbers


def _with_iterations(usage: Any) -> Any:
    """Raise each total to its sum over `iterations`, since Anthropic leaves a compaction out of totals."""
    if not (isinstance(usage, dict) and isinstance(iterations := usage.get("iterations"), list)):
        return usage
    sums = Counter[str]()
    for name, value in _fields(iterations, depth=1):
        sums[name] += value if type(value) is int else 0
    return usage | (sums | Counter({name: value for name, value in usage.items() if type(value) is int}))


def _stated_dollars(stated: dict[str, float]) -> float | None:
    """Return the cost in a usage section, as OpenRouter, Perplexity and xAI give it."""
    if "costinusdticks" in stated:
        return stated["costinusdticks"] / 1e10
    if (dollars := stated.get("cost", stated.get("totalcost"))) is None:
        return None
    # With the user's own provider key, OpenRouter's cost is only its fee, and the provider bills the rest.
    upstream = stated.get("upstreaminferencecost", 0)
    return dollars + upstream if upstream > dollars else dollars


def _model_that_answered(events: list[Json]) -> str:
    fields = (each for event in events for each in _fields(event, depth=2))
    named = (value for name, value in fields if name in ("model", "modelVersion") and isinstance(value, str))
    return next(filter(None, named), "")[:200]


def _estimated_input(request: Json) -> int:
    """Estimate from the whole request, since tool definitions and schemas are billed too."""
    text, files = _INLINE_FILE.subn("", json.dumps(request, ensure_ascii=False))
    return _estimated_tokens(text) + files * _ESTIMATED_TOKENS_IN_A_FILE


def _estimated_output(events: list[Json]) -> int:
    """Estimate from the reply's text and reasoning. Where neither is found, from all of its strings."""
    strings = [(name, value) for name, value in _fields(events, depth=6) if isinstance(value, str)]
    reasoning = "".join(value for name, value in strings if name.startswith(("reasoning", "thinking")))
    text = (reply_of(events) + reasoning) or "".join(value for _, value in strings)
    return max(_estimated_tokens(_INLINE_FILE.sub("", text)), len(events))


def _most_reasoning(model: str, request: Json) -> int:
    """Return the output tokens that a call may have used if its model reasons unseen, and otherwise 0."""
    options = dict(_fields(request, depth=2))
    asked = [
        value for name, value in options.items() if _REASONING_OPTION.fullmatch(name) and value is not None
    ]
    is_turned_off = any(each in (False, "none", {"effort": "none"}, {"type": "disabled"}) for each in asked)
    if is_turned_off or not (asked or _REASONING_MODEL.search(model)):
        return 0
    limits = (
        value for name, value in options.items() if _OUTPUT_LIMIT.fullmatch(name) and type(value) is int
    )
    return max(limits, default=_ESTIMATED_REASONING_TOKENS)


def _estimated_tokens(text: str) -> int:
    digits = sum(map(text.count, "0123456789"))
    return digits + math.ceil((len(text.encode(errors="replace")) - digits) / _ESTIMATED_BYTES_IN_A_TOKEN)


def _fields(value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the names and values in a JSON value's objects, down to `depth` objects deep."""
    level = [value]
    for _ in range(depth):
        objects = (each for item in level for each in (item if isinstance(item, list) else [item]))
        pairs = [pair for each in objects if isinstance(each, dict) for pair in each.items()]
        yield from pairs
        level = [inner for _, inner in pairs if isinstance(inner, dict | list)]


def _line_events(body: bytes) -> Iterator[Json]:
    """Parse lines of JSON or server-sent events. An event's name is put in its field `event`."""
    named: Json = {}
    for line in body.splitlines():
        data = line.removeprefix(b"data:").strip()
        if line.startswith(b"event:"):
            named = {"event": line[6:].strip().decode(errors="replace")}
        elif not line:
            named = {}
        elif data == b"[DONE]":
            yield {"event": "done"}
        elif isinstance(event := _parsed(data), dict):
            yield named | event
        elif line.startswith(b"data:"):
            yield named | {"text": data.decode(errors="replace")}


def _aws_events(body: bytes) -> Iterator[Json]:
    """Parse AWS's event stream. A frame has two lengths and a checksum, then headers, JSON and a checksum."""
    start = 0
    with suppress(struct.error, ValueError, TypeError):
        while (lengths := struct.unpack_from(">II", body, start))[0]:
            middle, end = start + 12 + lengths[1], start + lengths[0]
            headers, event = body[start + 12 : middle], dict(_parsed(body[middle : end - 4]) or {})
            if exception := re.search(rb":(?:exception-type|error-code)...(\w+)", headers, re.DOTALL):
                event = {"error": event | {"type": exception[1].decode()}}
            yield dict(_parsed(base64.b64decode(event["bytes"]))) if "bytes" in event else event
            start = end


def _fragments(events: list[Json]) -> Iterator[tuple[str, _Part]]:
    """Yield what a reply's events hold, each with the number of the choice that it belongs to."""
    for event in events:
        for number, choice in _choices(event):
            yield from ((number, each) for each in _parts(choice) if each.text or each.name)


def _choices(event: Json) -> Iterator[tuple[str, Any]]:
    """Yield an event's choices with their numbers. An event that has none is itself choice 0."""
    choices = event.get("choices") or event.get("candidates")
    for position, choice in enumerate(choices if isinstance(choices, list) else [event]):
        yield str(choice.get("index", position) if choices and isinstance(choice, dict) else 0), choice


def _parts(value: Any, number: str = "", depth: int = 0) -> Iterator[_Part]:
    """Yield the parts inside a message or an event. One that holds no text is named by its type."""
    if isinstance(value, str):
        yield _Part("text", value)
    elif isinstance(value, list) and depth < _DEEPEST:
        for each in value:
            yield from _parts(each, number, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST and _is_shown(value):
        number = str(value.get("index", value.get("contentBlockIndex", number)))
        for name in filter(value.__contains__, _TEXT_FIELDS):
            lists_parts = name in ("content", "parts") and isinstance(value[name], list)
            for each in value[name] if lists_parts else [value[name]]:
                found = list(_parts(each, number, depth + 1))
                if lists_parts and not found and each and isinstance(each, dict) and _is_shown(each):
                    found = [_Part("other", name=str(each.get("type") or next(iter(each)))[:40])]
                yield from found
        yield from (_Part("other", name=name) for name in ("images", "audio") if value.get(name))
        if isinstance(refusal := value.get("refusal"), str):
            yield _Part("refusal", refusal)
        if name_of_arguments := next(filter(value.__contains__, _ARGUMENT_FIELDS), None):
            arguments = value[name_of_arguments] or ""
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            yield _Part("call", text, str(value.get("name") or ""), number)
        elif value.get("name") and value.keys() <= {"name", "toolUseId"}:  # Its arguments are to follow.
            yield _Part("call", "", str(value["name"]), number)


def _is_shown(part: Json) -> bool:
    kind = next(iter(part)) if len(part) == 1 else part.get("type")
    return kind not in _NOT_SHOWN and not part.get("thought")


def _lines(parts: Iterable[_Part]) -> str:
    return "\n".join(str(each) for each in parts if each.text or each.name)


def _parsed(content: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(content)
    return None
