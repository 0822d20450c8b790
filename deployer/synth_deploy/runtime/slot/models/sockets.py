"""Taps the task's sockets, above TLS, so that a model call is seen whichever library sends it.

No byte is changed. A connection is ignored until it starts a POST or HTTP/2, and `protocols` reads it from
there. Every Python process that imports `socket` loads this file, so it imports next to nothing.
"""

from __future__ import annotations

import functools
import os
import sys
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


def replace_uvloop(uvloop: Any) -> None:
    """Give the task asyncio's own event loop in place of uvloop, which does the same things faster.

    uvloop is compiled, so its connections, its timers and the processes that it starts would all pass us by.
    """
    import asyncio

    uvloop.Loop = asyncio.SelectorEventLoop
    if sys.version_info < (3, 14):  # Until then, asyncio's loop needs its own policy to start a process.
        uvloop.EventLoopPolicy = asyncio.DefaultEventLoopPolicy
        uvloop.install = lambda: asyncio.set_event_loop_policy(None)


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
    if not UNWATCHED.get():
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
