"""Reads a request and its reply, in the formats of OpenAI, Anthropic, Google, Bedrock and Ollama."""

import base64
import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.model_calls import TranscriptMessage

_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_CONVERSATION_FIELDS = ("messages", "contents", "input", "prompt")
# Where text sits inside a message or a reply
_TEXT_FIELDS = ("text", "content", "parts", "message", "delta", "output", "response", "partial_json")
_TOOL_FIELDS = ("tool_calls", "function", "functionCall", "functionResponse")
_THINKING = ("thinking", "reasoning", "redacted_thinking", "thinking_delta")
# Bedrock names an error inside a stream in a header of its frame. Any other is the prompt's.
_STATUS_OF_EXCEPTION = {
    b"throttling": 429,
    b"modelTimeout": 408,
    b"internalServer": 500,
    b"modelStreamError": 500,
    b"serviceUnavailable": 503,
}


def objects_in(body: bytes) -> list[Json]:
    """A JSON body's object, or those of a stream: server-sent events, lines of JSON, an array or frames."""
    if body.startswith(b"\0"):
        return list(_in_frames(body))
    if (whole := _parsed(body)) is not None:
        return [each for each in (whole if isinstance(whole, list) else [whole]) if isinstance(each, dict)]
    lines = (_parsed(line.removeprefix(b"data:")) for line in body.splitlines() if b"{" in line)
    return [each for each in lines if isinstance(each, dict)]


def model_of(request: Json, path: str) -> str:
    in_path = re.search(r"/(?:models|deployments)/([^/:]+)", path) or re.search(r"/model/(.+)/", path)
    return str(request.get("model") or (unquote(in_path[1]) if in_path else ""))[:200]


def messages_of(request: Json) -> list[TranscriptMessage]:
    messages = [
        TranscriptMessage(role="system", content=_text(request[name]))
        for name in _SYSTEM_FIELDS
        if request.get(name)
    ]
    conversation: Any = next((request[name] for name in _CONVERSATION_FIELDS if name in request), [])
    for each in conversation if isinstance(conversation, list) else [conversation]:
        role = str(each.get("role", "user"))[:40] if isinstance(each, dict) else "user"
        messages.append(TranscriptMessage(role="assistant" if role == "model" else role, content=_text(each)))
    return messages


def reply_of(events: list[Json]) -> str:
    # OpenAI's Responses stream ends by repeating all of it.
    whole = [response for each in events if (response := section(each, "response")).get("output")]
    return "".join(
        _text(each.get("choices") or each.get("candidates") or each) for each in whole[-1:] or events
    )


def tokens_of(events: list[Json]) -> tuple[int | None, int | None, int | None]:
    """Tokens in, those of them that were cached, and tokens out. None where the provider does not say."""
    counts: dict[str, int] = {}
    for usage in _usages(events):
        details = section(usage, "prompt_tokens_details") | section(usage, "input_tokens_details")
        counts |= {name: count for name, count in (usage | details).items() if type(count) is int}

    def first(*names: str) -> int | None:
        return next((counts[name] for name in names if name in counts), None)

    tokens_in = first("prompt_tokens", "input_tokens", "inputTokens", "promptTokenCount", "prompt_eval_count")
    tokens_out = first(
        "completion_tokens", "output_tokens", "outputTokens", "candidatesTokenCount", "eval_count"
    )
    if tokens_in is None:
        return None, None, tokens_out
    if "input_tokens" in counts:  # Anthropic counts the cache's tokens apart.
        tokens_in += counts.get("cache_read_input_tokens", 0) + counts.get("cache_creation_input_tokens", 0)
    if "inputTokens" in counts:  # So does Bedrock.
        tokens_in += counts.get("cacheReadInputTokens", 0) + counts.get("cacheWriteInputTokens", 0)
    cached = first(
        "cached_tokens", "cache_read_input_tokens", "cacheReadInputTokens", "cachedContentTokenCount"
    )
    tokens_out = (tokens_out or 0) + counts.get("thoughtsTokenCount", 0)
    # In OpenAI's format, some providers count reasoning in the total alone.
    return tokens_in, cached or 0, max(tokens_out, counts.get("total_tokens", 0) - tokens_in)


def _in_frames(body: bytes) -> Iterator[Json]:
    """AWS's event stream. A frame has two lengths and a checksum, then headers, JSON and a checksum."""
    start = 0
    with suppress(struct.error, ValueError, TypeError):
        while (lengths := struct.unpack_from(">II", body, start))[0]:
            middle, end = start + 12 + lengths[1], start + lengths[0]
            headers, event = body[start + 12 : middle], dict(_parsed(body[middle : end - 4]))
            if b":exception-type" in headers:
                status = next((code for name, code in _STATUS_OF_EXCEPTION.items() if name in headers), 400)
                event = {"error": event | {"code": status}}
            yield dict(_parsed(base64.b64decode(event["bytes"]))) if "bytes" in event else event
            start = end


def _usages(events: list[Json]) -> Iterator[Json]:
    for event in events:
        yield event  # Ollama
        yield section(event, "usageMetadata")
        for place in (event, *(section(event, name) for name in ("message", "response", "x_groq"))):
            yield section(place, "usage")


def _text(value: Any, depth: int = 0) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(_text(each, depth + 1) for each in value) if depth < 20 else ""
    if not isinstance(value, dict) or depth >= 20 or value.get("type") in _THINKING or value.get("thought"):
        return ""
    text = _text([value.get(name) for name in (*_TEXT_FIELDS, *_TOOL_FIELDS)], depth + 1)
    arguments = next((value[name] for name in ("arguments", "args", "input") if name in value), None)
    if arguments is None:
        return text
    name = f"[{value['name']}] " if value.get("name") else ""
    return (
        text + name + (arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
    )


def _parsed(content: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(content)
    return None
