"""Taps the task's sockets, above TLS, so that a model call is seen whichever library sends it.

No byte is changed. A connection is ignored until it starts a POST or HTTP/2, and `protocols` reads it from
there. Every Python process that imports `socket` loads this file, so it imports next to nothing.
"""

from __future__ import annotations

import functools
import os
from weakref import WeakKeyDictionary

from . import UNWATCHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .protocols import Connection

_REQUEST_STARTS = (b"POST", b"PRI ", b"CONN")
_MSG_PEEK = 2
_MOST_NAMES = 1000
_connections: WeakKeyDictionary[Any, Connection] = WeakKeyDictionary()
_connecting_to: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_name_of_address: dict[str, str] = {}
_untried_addresses: dict[str, set[str]] = {}


def watch_socket(module: Any) -> None:
    """Tap the class `socket` of the standard library or of gevent."""
    kind = module.socket
    _tap(kind, ("send", "sendall", "sendmsg"), _writing)
    _tap(kind, ("recv", "recv_into"), _reading)
    _tap(kind, ("_real_close",), _closing)
    _tap(kind, ("connect", "connect_ex"), _connecting)
    _tap(kind, ("getsockopt",), _asking_whether_connected)
    _tap(module, ("getaddrinfo",), _resolving)


def watch_ssl(module: Any) -> None:
    """Tap TLS on a socket and in memory. Their other methods for reading and writing call these."""
    for kind in (module.SSLSocket, module.SSLObject):
        _tap(kind, ("send", "write"), _writing)
        _tap(kind, ("read",), _reading)
        _tap(kind, ("do_handshake",), _shaking_hands)


def watch_pyopenssl(module: Any) -> None:
    _tap(module.Connection, ("send", "sendall", "write"), _writing)
    _tap(module.Connection, ("recv", "recv_into", "read"), _reading)


def watch_asyncio_tls(module: Any) -> None:
    """Note how an asyncio TLS connection ends, which its `SSLObject` is never told."""

    def on_eof(real: Any, protocol: Any) -> Any:
        if not protocol._incoming.pending:
            _tell(protocol._sslobj, "received", b"")
        return real(protocol)

    def on_end(real: Any, protocol: Any, error: BaseException | None = None) -> Any:
        _tell(protocol._sslobj, "closed", error)
        return real(protocol) if real.__name__ == "_start_shutdown" else real(protocol, error)

    _tap(module.SSLProtocol, ("eof_received",), on_eof)
    _tap(module.SSLProtocol, ("_start_shutdown", "connection_lost"), on_end)


def watch_uvloop(uvloop: Any) -> None:
    """Tap uvloop's connections. Its sockets are compiled, so each protocol and transport gets a proxy."""

    async def create_connection(real: Any, loop: Any, factory: Any, *address: Any, **options: Any) -> Any:
        is_tapped = not UNWATCHED.get()
        make = (lambda: _ProtocolTap(factory())) if is_tapped else factory
        try:
            transport, protocol = await real(loop, make, *address, **options)
        except OSError as error:
            _no_connection(address or (options.get("host"), options.get("port")), error)
            raise
        _note_as_pythons(transport.get_extra_info("socket"))
        return (protocol.tapped_transport, protocol.tapped) if is_tapped else (transport, protocol)

    async def start_tls(
        real: Any, loop: Any, transport: Any, protocol: Any, *more: Any, **options: Any
    ) -> Any:
        if type(transport) is not _TransportTap:
            return await real(loop, transport, protocol, *more, **options)
        secure = await real(loop, transport.tapped, tap := _ProtocolTap(protocol), *more, **options)
        tap.tapped_transport = _TransportTap(secure, tap)
        return tap.tapped_transport

    _tap(uvloop.Loop, ("create_connection",), create_connection)
    _tap(uvloop.Loop, ("start_tls",), start_tls)


def _tap(owner: Any, names: tuple[str, ...], around: Callable[..., Any]) -> None:
    """Replace each of these functions that `owner` has with `around(function, ...)`."""

    def tapped(real: Any) -> Any:
        @functools.wraps(real)
        def call(*arguments: Any, **options: Any) -> Any:
            return around(real, *arguments, **options)

        return call

    for name in names:
        if hasattr(owner, name):
            setattr(owner, name, tapped(getattr(owner, name)))


def _writing(real: Any, link: Any, data: Any, *more: Any, **options: Any) -> Any:
    content = data
    if real.__name__ == "sendmsg":
        data = list(data)
        content = b"".join(data) if link in _connections or (data and _starts_a_request(data[0])) else b""
    if not (connection := _offer(link, content)):
        return real(link, data, *more, **options)
    try:
        count = real(link, data, *more, **options)
    except Exception as error:
        if not _is_not_ready(error):
            _tell(link, "closed", error)
        raise
    connection.accepted(count)
    return count


def _offer(link: Any, data: Any) -> Connection | None:
    """Show a connection's reader what is about to be sent. Return the reader, if the connection has one."""
    if (connection := _connections.get(link)) is None or connection.is_idle:
        if not _starts_a_request(data) or UNWATCHED.get():
            if connection:
                _connections.pop(link, None)
            return None
        try:
            from .protocols import connection_for
        except Exception:  # As when a module of the task hides one of the standard library's
            return None
        # Waiting for the worker would stall an event loop, and with it the calls that must end first.
        can_wait = getattr(link, "gettimeout", int)() != 0 and "gevent" not in type(link).__module__
        connection = _connections[link] = connection_for(bytes(data[:4]), can_wait)
    _tell(link, "offered", data)
    return connection


def _starts_a_request(data: Any) -> bool:
    return isinstance(data, bytes | bytearray | memoryview) and data[:4] in _REQUEST_STARTS


def _reading(real: Any, link: Any, *arguments: Any, **options: Any) -> Any:
    if link not in _connections:
        return real(link, *arguments, **options)
    try:
        got = real(link, *arguments, **options)
    except Exception as error:
        if type(error).__name__ in ("SSLZeroReturnError", "ZeroReturnError", "SSLEOFError"):
            _tell(link, "received", b"")
        elif isinstance(error, TimeoutError):  # The task may read again.
            _tell(link, "timed_out", error)
        elif not _is_not_ready(error):
            _tell(link, "closed", error)
        raise
    flags = {"recv": arguments[1:2], "recv_into": arguments[2:3]}.get(real.__name__)
    if (flags and (flags[0] or 0) & _MSG_PEEK) or arguments == (0,):
        return got
    if isinstance(got, int):
        buffer = next(each for each in (*arguments, *options.values()) if not isinstance(each, int))
        _tell(link, "received", bytes(memoryview(buffer).cast("B")[:got]))
    else:
        _tell(link, "received", got)
    return got


def _closing(real: Any, link: Any, *arguments: Any) -> Any:
    _tell(link, "closed", None)
    return real(link, *arguments)


def _tell(link: Any, event: str, value: Any) -> None:
    """Pass an event to a connection's reader. If it cannot make sense of the bytes, it stops reading."""
    if link is not None and (connection := _connections.get(link)):
        try:
            getattr(connection, event)(value)
        except Exception as error:
            _connections.pop(link, None)
            connection.closed(error)


def _is_not_ready(error: Exception) -> bool:
    """Tell whether an error only means that a socket which does not block must be tried again."""
    return isinstance(error, BlockingIOError | InterruptedError) or "Want" in type(error).__name__


# A call that cannot connect sends no request, so the failure is reported with the host's name.


def _resolving(real: Any, host: Any, port: Any, *more: Any, **options: Any) -> Any:
    try:
        found = real(host, port, *more, **options)
    except OSError as error:
        _no_connection((host, port), error)
        raise
    if len(_name_of_address) > _MOST_NAMES:
        _name_of_address.clear()
        _untried_addresses.clear()
    _name_of_address.update({each[4][0]: host for each in found})
    _untried_addresses[host] = {each[4][0] for each in found}
    return found


def _connecting(real: Any, link: Any, address: Any) -> Any:
    if not isinstance(address, tuple):
        return real(link, address)
    _note_as_pythons(link)
    _connecting_to[link] = address
    try:
        return real(link, address)
    except OSError as error:
        if not _is_not_ready(error):
            _address_failed(address, error)
        raise


def _asking_whether_connected(real: Any, link: Any, *arguments: Any) -> Any:
    """Run `getsockopt`, by which an event loop learns that a connection has failed."""
    import socket

    value = real(link, *arguments)
    if value and arguments == (socket.SOL_SOCKET, socket.SO_ERROR) and link in _connecting_to:
        _address_failed(_connecting_to[link], OSError(value, os.strerror(value)))
    return value


def _shaking_hands(real: Any, link: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return real(link, *arguments, **options)
    except OSError as error:
        if not _is_not_ready(error) and link.server_hostname:
            # TLS does not know its port, but its socket was connected a moment ago.
            ports = [
                at[1] for at in list(_connecting_to.values()) if _host_name(at[0]) == link.server_hostname
            ]
            _no_connection((link.server_hostname, (ports or [443])[-1]), error)
        raise


def _host_name(address: Any) -> str:
    name = _name_of_address.get(address, address)
    return name.decode() if isinstance(name, bytes) else str(name)


def _address_failed(address: Any, error: OSError) -> None:
    """Report a failed connect, unless the host has another address for the client to try."""
    untried = _untried_addresses.get(_name_of_address.get(address[0], ""), set())
    untried.discard(address[0])
    if not untried:
        _no_connection(address, error)


def _no_connection(address: Any, error: OSError) -> None:
    if not UNWATCHED.get() and len(address) > 1:
        try:
            from .calls import error_text, report_no_connection

            report_no_connection(f"{_host_name(address[0])}:{address[1]}", error_text(error))
        except Exception:  # The task must get its own error, whatever became of the worker.
            return


def _note_as_pythons(link: Any) -> None:
    """During a trial, tell the worker that a socket is Python's. It is looking for those of other code."""
    try:
        from .. import wire, worker_client

        if os.path.lexists(worker_client.note_path(wire.TRIAL_NOTE)):
            worker_client.ask("python_socket", name=os.readlink(f"/proc/self/fd/{link.fileno()}"))
    except Exception:  # The task's connection comes first.
        return


class _Proxy:
    """Stands in for an object, also to `isinstance`."""

    def __init__(self, tapped: Any) -> None:
        self.tapped = tapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tapped, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.tapped)


class _ProtocolTap(_Proxy):
    """Passes uvloop's events on to a protocol, and shows them to the connection's reader."""

    tapped_transport: _TransportTap

    def connection_made(self, transport: Any) -> None:
        self.tapped_transport = _TransportTap(transport, self)
        self.tapped.connection_made(self.tapped_transport)

    def __getattr__(self, name: str) -> Any:
        real = getattr(self.tapped, name)  # uvloop looks for `get_buffer` to choose how it delivers data.
        if name != "get_buffer":
            return real

        def get_buffer(size: int) -> Any:
            self._buffer = real(size)
            return self._buffer

        return get_buffer

    def buffer_updated(self, count: int) -> None:
        self.tapped_transport.tell("received", bytes(self._buffer[:count]))
        self.tapped.buffer_updated(count)

    def data_received(self, data: bytes) -> None:
        self.tapped_transport.tell("received", data)
        self.tapped.data_received(data)

    def eof_received(self) -> Any:
        _tell(self.tapped_transport.link, "received", b"")
        return self.tapped.eof_received()

    def connection_lost(self, error: BaseException | None) -> None:
        # Had the task closed it, the transport would have said so. Under TLS, the server's close ends here.
        _tell(self.tapped_transport.link, *(("closed", error) if error else ("received", b"")))
        self.tapped.connection_lost(error)


class _TransportTap(_Proxy):
    """Passes a protocol's writes on to uvloop, and shows them to the connection's reader."""

    def __init__(self, tapped: Any, protocol: _ProtocolTap) -> None:
        super().__init__(tapped)
        self._protocol = protocol
        # uvloop's TLS goes through an `SSLObject`, whose own tap sees the data.
        self.link = tapped.get_extra_info("ssl_object") or self

    def tell(self, event: str, data: bytes) -> None:
        if self.link is self:
            _tell(self, event, data)

    def write(self, data: Any) -> None:
        if self.link is self and (connection := _offer(self, data)):
            connection.accepted(None)
        self.tapped.write(data)

    def writelines(self, pieces: Any) -> None:
        self.write(b"".join(pieces))

    def close(self) -> None:
        _tell(self.link, "closed", None)
        self.tapped.close()

    def abort(self) -> None:
        _tell(self.link, "closed", None)
        self.tapped.abort()

    def get_protocol(self) -> Any:
        return self._protocol.tapped

    def set_protocol(self, protocol: Any) -> None:
        self._protocol.tapped = protocol
        self.tapped.set_protocol(self._protocol)
