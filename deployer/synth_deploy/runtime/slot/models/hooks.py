"""Hooks in the common HTTP libraries, which let the worker hold a model call back and have it sent again.

A hook reads a whole reply before the task does, so the task never sees a try that failed. A stream is
handed over at once, and copied to the worker as the task reads it. No library needs a hook to be seen.
"""

import io
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from itertools import chain
from typing import Any

from .. import worker_client
from .calls import Reply, RetriedCall, decoder, error_text, is_stream


def watch_httpx(httpx: Any) -> None:
    """Hook httpx or httpx2, on which most providers' own clients are built."""
    send, send_async = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request
    errors = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError, httpx.ProxyError)

    class CopiedStream(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, call: RetriedCall, response: Any) -> None:
            self._call, self._stream = call, response.stream
            self._decode = decoder(response.headers.get("content-encoding"))

        def __iter__(self) -> Iterator[bytes]:
            return self._call.copy(self._stream, self._decode)

        def __aiter__(self) -> AsyncIterator[bytes]:
            return self._call.copy_async(self._stream, self._decode)

        def close(self) -> None:
            self._call.close()
            self._stream.close()

        async def aclose(self) -> None:
            self._call.close()
            await self._stream.aclose()

    def call_for(request: Any) -> RetriedCall | None:
        if request.method != "POST" or not isinstance(request.stream, httpx.ByteStream):
            return None
        return RetriedCall.of("POST", str(request.url), request.read(), *errors)

    def streamed(call: RetriedCall, response: Any) -> Reply | None:
        if not is_stream(response.status_code, response.headers.get("content-type")):
            return None
        response.stream = CopiedStream(call, response)
        return Reply(response, 200, response.headers.items(), None)

    def whole(response: Any, raw: bytes) -> Reply:
        response.stream = httpx.ByteStream(raw)
        body = decoder(response.headers.get("content-encoding"))(raw)
        return Reply(response, response.status_code, response.headers.items(), body)

    def handle_request(transport: Any, request: Any) -> Any:
        if not (call := call_for(request)):
            return send(transport, request)

        def once() -> Reply:
            if reply := streamed(call, response := send(transport, request)):
                return reply
            stream = response.stream
            try:
                return whole(response, b"".join(stream))
            finally:
                stream.close()

        return call.make(once)

    async def handle_async_request(transport: Any, request: Any) -> Any:
        if not (call := call_for(request)):
            return await send_async(transport, request)

        async def once() -> Reply:
            if reply := streamed(call, response := await send_async(transport, request)):
                return reply
            stream = response.stream
            try:
                return whole(response, b"".join([chunk async for chunk in stream]))
            finally:
                await stream.aclose()

        return await call.make_async(once)

    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request


def watch_dspy(transports: Any) -> None:
    """Hook DSPy's own HTTP client, whose responses come with their bodies decompressed."""
    send, send_async = transports.StdlibTransport.stream, transports.StdlibAsyncTransport._do_stream
    errors = (transports.TransportError, OSError)

    def holding(response: Any, chunks: Any, release: Any) -> Any:
        names = ("status", "reason", "headers", "http_version")
        return type(response)(
            **{name: getattr(response, name) for name in names}, chunks=chunks, release=release
        )

    def stream(transport: Any, request: Any) -> Any:
        if not (call := RetriedCall.of(request.method, request.url, request.body, *errors)):
            return send(transport, request)

        def once() -> Reply:
            response = send(transport, request)
            body = None if is_stream(response.status, response.header("content-type")) else response.read()
            chunks = call.copy(response) if body is None else iter([body])
            twin = holding(response, chunks, lambda _: response.close())
            return Reply(twin, response.status, response.headers, body)

        return call.make(once)

    async def stream_async(transport: Any, request: Any) -> Any:
        if not (call := RetriedCall.of(request.method, request.url, request.body, *errors)):
            return await send_async(transport, request)

        async def once() -> Reply:
            response = await send_async(transport, request)
            is_streamed = is_stream(response.status, response.header("content-type"))
            body = None if is_streamed else await response.read()
            chunks = call.copy_async(response) if body is None else _only(body)
            twin = holding(response, chunks, lambda _: response.aclose())
            return Reply(twin, response.status, response.headers, body)

        return await call.make_async(once)

    transports.StdlibTransport.stream = stream
    transports.StdlibAsyncTransport._do_stream = stream_async


def watch_dspy_cache(module: Any) -> None:
    """Report DSPy's answers from its cache, so that a trial without a call is not suspected of hiding one."""
    get = module.Cache.get

    def get_and_report(cache: Any, *arguments: Any, **options: Any) -> Any:
        if (answer := get(cache, *arguments, **options)) is not None and worker_client.is_open():
            worker_client.ask("cached_answer")
        return answer

    module.Cache.get = get_and_report


def watch_urllib3(urllib3: Any) -> None:
    """Hook urllib3, and so requests and boto3. A fork without `http.client` is left to `sockets`."""
    if not issubclass(urllib3.connection.HTTPConnection, HTTPConnection):
        return
    send = urllib3.HTTPConnectionPool.urlopen
    errors = (urllib3.exceptions.HTTPError, OSError, HTTPException)

    def urlopen(pool: Any, method: str, url: str, body: Any = None, *more: Any, **options: Any) -> Any:
        address = f"{pool.scheme}://{pool.host}:{pool.port or 80}{url}" if url.startswith("/") else url
        if not (call := RetriedCall.of(method, address, body, *errors)):
            return send(pool, method, url, body, *more, **options)

        def once() -> Reply:
            response = send(pool, method, url, body, *more, **options)
            headers, decode = response.headers, decoder(response.headers.get("content-encoding"))
            if options.get("preload_content", True):
                return Reply(response, response.status, headers.items(), decode(response.data))
            if is_stream(response.status, headers.get("content-type")):
                _copy_stream(call, response._original_response, decode)
                return Reply(response, 200, headers.items(), None)
            raw = response.read(decode_content=False)
            twin = urllib3.HTTPResponse(
                io.BytesIO(raw),
                **{name: getattr(response, name) for name in ("headers", "status", "version", "reason")},
                preload_content=False,
                decode_content=response.decode_content,
                original_response=response._original_response,  # requests reads its cookies there.
            )
            return Reply(twin, response.status, headers.items(), decode(raw))

        return call.make(once)

    urllib3.HTTPConnectionPool.urlopen = urlopen


def watch_urllib(module: Any) -> None:
    """Hook `urllib.request`, through which the relay sends the calls of other languages too."""
    send = module.AbstractHTTPHandler.do_open

    def do_open(handler: Any, connection: Any, request: Any, **options: Any) -> Any:
        call = RetriedCall.of(request.get_method(), request.full_url, request.data, OSError, HTTPException)
        if not call:
            return send(handler, connection, request, **options)

        def once() -> Reply:
            response = send(handler, connection, request, **options)
            headers, decode = response.headers, decoder(response.headers["content-encoding"])
            if is_stream(response.status, headers["content-type"]):
                _copy_stream(call, response, decode)
                return Reply(response, 200, headers.items(), None)
            _read_from([raw := response.read()], response)
            return Reply(response, response.status, headers.items(), decode(raw))

        return call.make(once)

    module.AbstractHTTPHandler.do_open = do_open


def watch_aiohttp(aiohttp: Any) -> None:
    """Hook aiohttp, which LiteLLM's and Google's asynchronous clients use."""
    send = aiohttp.ClientSession._request
    errors = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, aiohttp.ClientResponseError, OSError)

    async def request(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        value = options.get("json")
        body = options.get("data") if value is None else session.json_serialize(value)
        if not (call := RetriedCall.of(method, str(session._build_url(str_or_url)), body, *errors)):
            return await send(session, method, str_or_url, **options)
        # A refusal must reach the worker before it can become the task's exception.
        if (check := options.pop("raise_for_status", None)) is None:
            check = session.raise_for_status
        if (is_decoded := options.get("auto_decompress")) is None:
            is_decoded = getattr(session, "auto_decompress", True)

        def decoder_for(response: Any) -> Any:
            return decoder(None if is_decoded else response.headers.get("content-encoding"))

        async def once() -> Reply:
            response = await send(session, method, str_or_url, raise_for_status=False, **options)
            if is_stream(response.status, response.headers.get("content-type")):
                return Reply(response, 200, response.headers.items(), None)
            raw = _put_back(await response.content.read(), response.content)
            return Reply(response, response.status, response.headers.items(), decoder_for(response)(raw))

        response = await call.make_async(once)
        if is_stream(response.status, response.headers.get("content-type")):
            _copy_reader(call, response.content, decoder_for(response))
        if callable(check):
            await check(response)
        elif check:
            response.raise_for_status()
        return response

    aiohttp.ClientSession._request = request


def _copy_reader(call: RetriedCall, reader: Any, decode: Any) -> None:
    """Report to the worker all that arrives in an aiohttp stream."""
    plain: Any = type(reader)

    class Copying(plain):  # type: ignore[misc]
        __slots__ = ()

        def feed_data(self, data: bytes, *size: int) -> Any:
            call.tell(decode(data))
            return super().feed_data(data, *size)

        async def _wait(self, name: str) -> None:
            try:
                await super()._wait(name)
            except BaseException as error:
                call.tell(error=error_text(error))
                raise

        def set_exception(self, error: BaseException, *cause: BaseException) -> None:
            if type(error).__name__ == "ClientConnectionError":  # The task has closed the stream.
                call.close()
            else:
                call.tell(error=error_text(error))
            super().set_exception(error, *cause)

    if error := reader.exception():
        call.tell(error=error_text(error))
    else:
        call.tell(decode(_put_back(reader.read_nowait(), reader)))
        reader.__class__ = Copying
        reader.on_eof(lambda: call.tell(end=True))


def _put_back(data: bytes, reader: Any) -> bytes:
    """Return data to the aiohttp stream that it was read from, so that the task can read it too."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        reader.unread_data(data)
    return data


async def _only(chunk: bytes) -> AsyncIterator[bytes]:
    yield chunk


def _copy_stream(call: RetriedCall, response: HTTPResponse, decode: Any) -> None:
    """Report to the worker all that is read of an `http.client` response, by any of its methods."""
    source = HTTPResponse.__new__(HTTPResponse)
    vars(source).update(vars(response))
    _read_from(call.copy(iter(source.read1, b""), decode), response)


def _read_from(chunks: Iterable[bytes], response: HTTPResponse) -> None:
    """Make these chunks a response's body. They are framed, so that each can be read as soon as it comes."""
    frames = chain((b"%x\r\n%b\r\n" % (len(each), each) for each in chunks if each), [b"0\r\n\r\n"])
    vars(response).update(fp=io.BufferedReader(_Chunks(frames)), chunked=True, chunk_left=None, length=None)


class _Chunks(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._current.readinto(buffer)):
            self._current = io.BytesIO(next(self._chunks, b""))
            count = self._current.readinto(buffer)
        return count
