"""Recognizes a model call, and reports it to the worker. `worker/models/calls.py` describes the messages."""

import json
import re
import sys
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .. import worker_client
from ..clock import CLOCK, real_monotonic
from ..model_names import host_of, is_model_host
from . import UNWATCHED

RELAY_PREFIX = "/synth-deploy-relay/"
# Set while we read a route for our own records. It collects the calls that this would have paid for.
ONLY_READING: ContextVar[list[str]] = ContextVar("only_reading")

MODEL_ROUTE = re.compile(
    r"/(completions?|responses|messages|interactions|embed(dings)?|rerank|chat|generate(_stream)?"
    r"|audio/\w+)/?$",
    re.IGNORECASE,
)
# These name the model, so nothing else in the request has to.
ROUTE_WITH_A_MODEL = re.compile(
    r"/model/.+/(converse(-stream)?|invoke(-with-response-stream)?)$"
    r"|:((stream)?(generateContent|rawPredict)|(batchE|e)mbedContents?)$",
    re.IGNORECASE,
)
# These take a model's request, but run no model and cost nothing.
_FREE_ROUTE = re.compile(r"(count_?tokens|input_tokens|tokenize)/?$", re.IGNORECASE)
_OPTION = re.compile(r"max_?(new|output|completion)?_?tokens|top_?p|(generation|inference)_?config", re.I)
# A request that brings an answer with it is for a log or a grader.
_ANSWER_FIELDS = ("answer", "choices", "completion", "output", "reply", "response", "usage")
_TOLD_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-amzn-errortype")
_GZIP_OR_DEFLATE = 47


class UnaskedCall(BaseException):
    """Stops a model call that only our own read caused. The task's `except Exception` must not catch it."""


def is_model_call(url: str, body: bytes) -> bool:
    """Tell whether a POST is a model call: it shows at least two signs of one.

    One sign is not enough, since a chat server has `/messages` and a car has a `model`.
    """
    where = urlsplit(url)
    if where.path.startswith(RELAY_PREFIX) or _FREE_ROUTE.search(where.path) or not worker_client.is_open():
        return False
    if ROUTE_WITH_A_MODEL.search(where.path):
        return True
    request = _json_object(body)
    has_prompt, has_route = _has_prompt(request), bool(MODEL_ROUTE.search(where.path))
    if not has_route and any(name in request for name in _ANSWER_FIELDS):
        return has_prompt and is_model_host(host_of(url))
    signs = has_prompt + has_route + isinstance(request.get("model"), str) + _has_options(request, has_prompt)
    return signs >= 2 or (signs == 1 and is_model_host(host_of(url)))


def is_stream(status: int, content_type: str | None) -> bool:
    """Tell whether a reply is streamed: a 200 whose content type names a stream or NDJSON."""
    return status == 200 and bool(re.search("stream|ndjson", content_type or ""))


def decoder(encoding: str | None) -> Callable[[bytes], bytes]:
    """Return a function that decompresses a body piece by piece. The client that asked has the library."""
    encoding = (encoding or "").lower()
    if encoding in ("gzip", "deflate"):
        decode = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress
    elif encoding == "br" and (brotli := _loaded("brotli", "brotlicffi")):
        decode = brotli.Decompressor().process
    elif encoding == "zstd" and (zstd := _loaded("compression.zstd", "backports.zstd")):
        decode = zstd.ZstdDecompressor().decompress
    elif encoding == "zstd" and (zstd := _loaded("zstandard")):
        decode = zstd.ZstdDecompressor().decompressobj().decompress
    else:
        return bytes

    def decode_or_pass(data: bytes) -> bytes:
        with suppress(Exception):
            return decode(data) if data else b""
        return data

    return decode_or_pass


def error_text(error: BaseException) -> str:
    """Return an exception's class and message, from which the worker classifies it."""
    # One that is no `Exception` is a cancel, as by the task's deadline.
    return f"{type(error).__name__}: {error}" if isinstance(error, Exception) else "The task timed out."


@dataclass
class Reply:
    """One try's reply, as a hook got it."""

    response: Any
    """What the library gives the task."""
    status: int
    headers: Iterable[tuple[str, str]]
    body: bytes | None
    """Decompressed. None for a stream, which the hook copies to the worker as the task reads it."""


class Call:
    """One model call's connection to the worker."""

    def __init__(self, url: str, body: bytes) -> None:
        path = urlsplit(url).path
        if (unasked := ONLY_READING.get(None)) is not None:
            unasked.append(path)
            raise UnaskedCall
        where = {"host": host_of(url), "path": path, "is_hooked": isinstance(self, RetriedCall)}
        self._request = {"matter": "model_call", **where, "at": real_monotonic()}
        self._body = body
        self._line = worker_client.WorkerConnection()

    def begin(self, can_wait: bool) -> None:
        """Report the request. With `can_wait`, block until the worker lets it be sent."""
        self._line.ask(self._request | {"can_wait": can_wait}, self._body)

    def tell(self, body: bytes = b"", **facts: Any) -> None:
        """Report more of the reply. With `end` or `error`, the call is over."""
        self._line.tell(facts | {"at": real_monotonic()}, body)
        if facts.keys() & {"end", "error"}:
            self.close()

    def close(self) -> None:
        self._line.close()


class RetriedCall(Call):
    """A call that a library's hook sends, as often as the worker says."""

    def __init__(self, url: str, body: bytes, network_errors: tuple[type[Exception], ...]) -> None:
        super().__init__(url, body)
        self._network_errors = network_errors
        self._longest_try = 0.0

    @classmethod
    def of(cls, method: str, url: str, body: Any, *network_errors: type[Exception]) -> "RetriedCall | None":
        """Return the call if this request is a model call. One with a streamed body is left to `sockets`."""
        body = body.encode() if isinstance(body, str) else body
        if method.upper() != "POST" or not isinstance(body, bytes) or UNWATCHED.get():
            return None
        return cls(url, body, network_errors) if is_model_call(url, body) else None

    def make(self, send: Callable[[], Reply]) -> Any:
        """Send the call until the worker accepts the outcome. Return the response, or raise the error."""
        with self._closed_on_error():
            self.begin(can_wait=True)
            while True:
                try:
                    with self._trying():
                        reply = send()
                except Exception as error:
                    if not self._line.ask(self._outcome(error)):
                        raise
                    continue
                if reply.body is None or not self._line.ask(self._outcome(reply), reply.body):
                    return self._hand_over(reply)

    async def make_async(self, send: Callable[[], Awaitable[Reply]]) -> Any:
        """Do as `make` does, without blocking the event loop."""
        with self._closed_on_error():
            await self._line.ask_async(self._request | {"can_wait": True}, self._body)
            while True:
                try:
                    with self._trying():
                        reply = await send()
                except Exception as error:
                    if not await self._line.ask_async(self._outcome(error)):
                        raise
                    continue
                if reply.body is None or not await self._line.ask_async(self._outcome(reply), reply.body):
                    return self._hand_over(reply)

    def copy(self, chunks: Iterable[bytes], decode: Callable[[bytes], bytes] = bytes) -> Iterator[bytes]:
        """Yield a stream's chunks, and report each to the worker."""
        with self._streaming():
            for chunk in chunks:
                self.tell(decode(chunk))
                yield chunk

    async def copy_async(
        self, chunks: AsyncIterator[bytes], decode: Callable[[bytes], bytes] = bytes
    ) -> AsyncIterator[bytes]:
        """Do as `copy` does, for an asynchronous stream."""
        with self._streaming():
            async for chunk in chunks:
                self.tell(decode(chunk))
                yield chunk

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Run one try. A provider may be slow to fail, so the task's clock counts only the longest try."""
        began, is_retry = real_monotonic(), self._longest_try > 0
        if is_retry:
            CLOCK.owe(self._longest_try)
        before = UNWATCHED.set(True)
        try:
            yield
        finally:
            UNWATCHED.reset(before)
            self._longest_try = max(self._longest_try, real_monotonic() - began)
            if is_retry:
                CLOCK.owe(0)

    @contextmanager
    def _streaming(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:  # The task has read all that it wants.
            self.close()
            raise
        except BaseException as error:
            self.tell(error=error_text(error))
            raise
        self.tell(end=True)

    def _outcome(self, outcome: Reply | Exception) -> dict[str, Any]:
        """Return the question that follows a try: is the call to be sent again?"""
        if isinstance(outcome, Reply):
            facts = reply_head(outcome.status, outcome.headers) | {"end": True}
        else:
            facts = {
                "error": error_text(outcome),
                "is_invalid": not isinstance(outcome, self._network_errors),
            }
        return facts | {"can_retry": True, "at": real_monotonic()}

    def _hand_over(self, reply: Reply) -> Any:
        if reply.body is None:
            self.tell(**reply_head(reply.status, reply.headers))
        else:
            self.close()
        return reply.response


def reply_head(status: int, headers: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Return what the worker is told of a reply's status and headers."""
    told = {name.lower(): value for name, value in headers if name.lower() in _TOLD_HEADERS}
    return {"status": status, "headers": told, "is_stream": is_stream(status, told.get("content-type"))}


def report_no_connection(host: str, error: str) -> None:
    """Tell the worker that the task could not connect to a host, which may be its model's."""
    if worker_client.is_open():
        host = host_of(host)
        worker_client.ask(
            "no_connection", host=host, error=error, is_model_host=is_model_host(host), at=real_monotonic()
        )


def _has_prompt(request: dict[str, Any]) -> bool:
    for name in ("messages", "contents"):
        if isinstance(turns := request.get(name), list) and any(
            isinstance(each, dict) and ("role" in each or "parts" in each) for each in turns
        ):
            return True
    return any(name in request for name in ("prompt", "input", "inputs"))


def _has_options(request: dict[str, Any], has_prompt: bool) -> bool:
    """Tell whether a request has options for sampling, at its top or in a section such as `parameters`."""
    names = {*request, *(name for each in request.values() if isinstance(each, dict) for name in each)}
    return any(map(_OPTION.fullmatch, names)) or (has_prompt and "temperature" in names)


def _json_object(body: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if body[:100].lstrip().startswith(b"{"):
            return dict(json.loads(body))
    return {}


def _loaded(*names: str) -> Any:
    return next(filter(None, map(sys.modules.get, names)), None)
