"""Reads the HTTP/1.1 and HTTP/2 that `sockets` taps, and reports the model calls in it to the worker."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from ..clock import real_monotonic
from .calls import Call, decoder, error_text, is_model_call, reply_head, report_no_connection

Headers = dict[str, str]

# Of a body that is not JSON, such as an upload, nothing is held. Of one that is, this much.
_LARGEST_REQUEST = 64 * 2**20
_LARGEST_HEAD = 2**20
# An event loop reads data as it comes. So a client that closes after this long a silence has timed out.
_STALLED_SECONDS = 1


def connection_for(start: bytes, can_wait: bool) -> "Connection":
    """Return a reader for a connection, given the first bytes that the client sends on it."""
    return _Http2() if start.startswith(b"PRI") else _Http1(can_wait)


class _Exchange:
    """One POST and its reply. The worker hears of it once the request has shown itself to be a model call."""

    def __init__(self, url: str, headers: Headers, can_wait: bool) -> None:
        self._url = url
        self._can_wait = can_wait
        self._decode = decoder(headers.get("content-encoding"))
        self._body = bytearray()
        self._news: dict[str, Any] = {}
        self._heard_at: float | None = None
        self.call: Call | None = None

    def add_to_request(self, data: bytes) -> None:
        if bytes(self._body[:100]).lstrip()[:1] in (b"", b"{") and len(self._body) < _LARGEST_REQUEST:
            self._body += self._decode(data)

    def end_request(self) -> None:
        """Report the request if it is a model call. Its last bytes are sent only after this returns."""
        body, self._body = bytes(self._body), bytearray()
        if is_model_call(self._url, body):
            self.call = Call(self._url, body)
            self.call.begin(self._can_wait)

    def begin_reply(self, status: int, headers: Headers) -> None:
        self._news = reply_head(status, headers.items())
        self._decode = decoder(headers.get("content-encoding"))

    def add_to_reply(self, data: bytes, is_last: bool) -> None:
        if self.call:
            news, self._news, self._heard_at = self._news, {}, real_monotonic()
            self.call.tell(
                self._decode(data), **news, has_stalled=False, **({"end": True} if is_last else {})
            )
            self.call = None if is_last else self.call

    def note_stall(self) -> None:
        """Report that the task has timed out, unless more of the reply comes after all."""
        if self.call:
            self.call.tell(has_stalled=True)

    def break_off(self, error: str | None) -> None:
        """End the call early, with the network's error, or with None if the task closed it."""
        if not self._can_wait and self._heard_at and real_monotonic() > self._heard_at + _STALLED_SECONDS:
            self.note_stall()
        if self.call and error:
            self.call.tell(error=error)
        elif self.call:
            self.call.close()
        self.call = None


class Connection(ABC):
    """Follows the bytes of one connection in both directions."""

    is_idle = False
    """True between requests, when the next write has to show anew that it is worth reading."""

    def __init__(self) -> None:
        self._unsent = 0
        self._exchanges: dict[int, _Exchange] = {}
        """The open requests, by HTTP/2's stream number. HTTP/1.1 has only number 0."""

    def offered(self, data: Any) -> None:
        """Read what the client is about to send. A socket may take only a part, and get the rest again."""
        view = memoryview(data).cast("B")
        new, self._unsent = bytes(view[self._unsent :]), max(self._unsent, len(view))
        self._read_request(new)

    def accepted(self, count: int | None) -> None:
        """Note how many of the offered bytes the socket took. None means all."""
        self._unsent = 0 if count is None else self._unsent - count

    def timed_out(self, _: TimeoutError) -> None:
        for exchange in self._exchanges.values():
            exchange.note_stall()

    def closed(self, error: BaseException | None) -> None:
        """End the open calls, because of this error or because the client closed the connection."""
        self.is_idle = True
        while self._exchanges:
            self._exchanges.popitem()[1].break_off(error_text(error) if error else None)

    @abstractmethod
    def received(self, data: bytes) -> None:
        """Read what the server sent. No bytes means that it has closed the connection."""

    @abstractmethod
    def _read_request(self, data: bytes) -> None:
        """Read the next bytes that the client sends. Each byte comes here only once."""


class _Http1(Connection):
    """One request and its reply, in HTTP/1.1."""

    def __init__(self, can_wait: bool) -> None:
        super().__init__()
        self._can_wait = can_wait
        self._request, self._reply = _Message(is_reply=False), _Message(is_reply=True)
        self._has_status = False

    def accepted(self, count: int | None) -> None:
        super().accepted(count)
        is_a_call = any(each.call for each in self._exchanges.values())
        self.is_idle |= self._request.is_complete and not (is_a_call or self._is_tunnel())

    def _read_request(self, data: bytes) -> None:
        if self._request.is_complete:
            return
        body = self._request.feed(data)
        if self._request.headers is None or self._is_tunnel():
            return
        if not self._exchanges:
            target, headers = self._request.first_line[1], self._request.headers
            url = f"//{headers.get('host', '')}{target}" if target.startswith("/") else target
            self._exchanges[0] = _Exchange(url, headers, self._can_wait)
        self._exchanges[0].add_to_request(body)
        if self._request.is_complete:
            self._exchanges[0].end_request()

    def received(self, data: bytes) -> None:
        if self.is_idle:
            return
        reply, exchange = self._reply, self._exchanges.get(0)
        body = reply.feed(data)
        if reply.headers is not None and self._is_tunnel():
            self.is_idle = True
            if reply.first_line[1] != "200":
                report_no_connection(self._request.first_line[1], f"The proxy said {reply.first_line[1]}.")
        elif not (data or reply.is_complete):
            self.closed(ConnectionError("the provider closed the connection"))
        elif exchange and reply.headers is not None:
            if not self._has_status:
                self._has_status = True
                if not self._request.is_complete:  # A server may refuse a request before it has all of it.
                    exchange.end_request()
                exchange.begin_reply(int(reply.first_line[1]), reply.headers)
            exchange.add_to_reply(body, reply.is_complete)
            self.is_idle = reply.is_complete

    def _is_tunnel(self) -> bool:
        return self._request.first_line[:1] == ["CONNECT"]


class _Message:
    """Parses one HTTP/1.1 request or reply, as its bytes come."""

    def __init__(self, is_reply: bool) -> None:
        self.first_line: list[str] = []
        self.headers: Headers | None = None
        self.is_complete = False
        self._is_reply = is_reply
        self._buffer = bytearray()
        self._is_chunked = False
        self._left: int | None = 0
        """Bytes left of the body or of its current chunk. None if the body lasts until the close."""

    def feed(self, data: bytes) -> bytes:
        """Take more bytes, and return those that belong to the body."""
        self._buffer += data
        while self.headers is None:
            if not self._read_head():
                return b""
        if self._left is None:
            body, self._buffer, self.is_complete = bytes(self._buffer), bytearray(), not data
            return body
        return b"".join(self._body_pieces(self._left))

    def _read_head(self) -> bool:
        if not (end := re.search(rb"\S[ \t]*\r?\n\r?\n", self._buffer)):
            if len(self._buffer) > _LARGEST_HEAD:
                raise ValueError("this is not HTTP")
            return False
        first, *lines = self._buffer[: end.end()].decode("latin-1").strip().split("\n")
        self._buffer = self._buffer[end.end() :]
        self.first_line = first.split()
        if self._is_reply and self.first_line[1].startswith("1"):  # Such as 100 Continue
            return True
        pairs = (line.partition(":") for line in lines)
        self.headers = headers = {name.strip().lower(): value.strip() for name, _, value in pairs}
        self._is_chunked = "chunked" in headers.get("transfer-encoding", "").lower()
        if "content-length" in headers and not self._is_chunked:
            self._left = int(headers["content-length"])
        elif self._is_reply and not self._is_chunked and self.first_line[1] != "204":
            self._left = None
        return True

    def _body_pieces(self, left: int) -> Iterator[bytearray]:
        while not self.is_complete:
            if left and self._buffer:
                yield (piece := self._buffer[:left])
                del self._buffer[:left]
                left -= len(piece)
            elif not left and not self._is_chunked:
                self.is_complete = True
            elif not left and (line_end := self._buffer.find(b"\n")) >= 0:
                size = self._buffer[:line_end].partition(b";")[0].strip()
                del self._buffer[: line_end + 1]
                left = int(size or b"0", 16)
                self.is_complete = bool(size) and not left
            else:
                break
        self._left = left


_DATA, _HEADERS, _RESET, _CONTINUATION = 0, 1, 3, 9
_END_STREAM, _END_HEADERS, _PADDED, _PRIORITY = 1, 4, 8, 32
_PREFACE_BYTES = 24


class _Http2(Connection):
    """Many requests at once, in HTTP/2. None can wait for the worker, since they share the socket."""

    def __init__(self) -> None:
        super().__init__()
        self._sent, self._received = _Frames(_PREFACE_BYTES), _Frames(0)

    def _read_request(self, data: bytes) -> None:
        for stream, content, is_last in self._sent.feed(data):
            if isinstance(content, dict) and content.get(":method") == "POST":
                url = f"//{content.get(':authority', '')}{content.get(':path', '')}"
                self._exchanges[stream] = _Exchange(url, content, can_wait=False)
            if exchange := self._exchanges.get(stream):
                if content is None:
                    self._exchanges.pop(stream).break_off(None)
                    continue
                exchange.add_to_request(content if isinstance(content, bytes) else b"")
                if is_last:
                    exchange.end_request()

    def received(self, data: bytes) -> None:
        if not data:
            self.closed(ConnectionError("the provider closed the connection"))
        for stream, content, is_last in self._received.feed(data):
            if exchange := self._exchanges.get(stream):
                if content is None:
                    exchange.break_off("The provider reset the stream.")
                elif isinstance(content, dict) and ":status" in content:
                    exchange.begin_reply(int(content[":status"]), content)
                exchange.add_to_reply(content if isinstance(content, bytes) else b"", is_last)
                if is_last:
                    del self._exchanges[stream]


class _Frames:
    """Parses one direction of an HTTP/2 connection."""

    def __init__(self, skip: int) -> None:
        self._skip = skip
        self._buffer = bytearray()
        self._header_block = b""
        self._ends_stream = False
        self._hpack: Any = None

    def feed(self, data: bytes) -> Iterator[tuple[int, Headers | bytes | None, bool]]:
        """Yield a stream's number, its headers or data (None for a reset), and whether that ends it."""
        self._buffer += data[self._skip :]
        self._skip = max(self._skip - len(data), 0)
        while len(self._buffer) >= (end := 9 + int.from_bytes(self._buffer[:3])):
            frame = bytes(self._buffer[:end])
            del self._buffer[:end]
            kind, flags, stream, payload = frame[3], frame[4], int.from_bytes(frame[5:9]), frame[9:]
            if kind in (_DATA, _HEADERS) and flags & _PADDED:
                payload = payload[1 : len(payload) - payload[0]]
            if kind == _DATA:
                yield stream, payload, bool(flags & _END_STREAM)
            elif kind == _RESET:
                yield stream, None, True
            elif kind == _HEADERS:
                self._header_block = payload[5:] if flags & _PRIORITY else payload
                self._ends_stream = bool(flags & _END_STREAM)
            elif kind == _CONTINUATION:
                self._header_block += payload
            if kind in (_HEADERS, _CONTINUATION) and flags & _END_HEADERS:
                yield stream, self._headers(), self._ends_stream

    def _headers(self) -> Headers:
        """Decompress a block of headers, with the HPACK library that the client has or brings."""
        if self._hpack is None:
            name = next(each for each in list(sys.modules) if each.rpartition(".")[2] == "hpack")
            self._hpack = sys.modules[name].Decoder()
            self._hpack.max_allowed_table_size = self._hpack.max_header_list_size = 2**24
        return dict(self._hpack.decode(self._header_block))
