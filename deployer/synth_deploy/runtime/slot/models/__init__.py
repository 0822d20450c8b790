"""Shows the worker each model call that the task makes, from below the task's own client.

`sockets` sees the calls of every library. For the common ones, `hooks` sees them first, and can send a call
again without the task noticing. Every Python process of the task imports this package, so each part loads
only with the module that it watches.
"""

from contextvars import ContextVar

from ..imports import after_import

# Set while a library's hook sends a call that it reports itself, and while we send a request of our own
UNWATCHED = ContextVar("unwatched", default=False)

# Each module, and our function that watches it
_WATCHERS = {
    "socket": "sockets.watch_socket",
    "ssl": "sockets.watch_ssl",
    "asyncio.sslproto": "sockets.watch_asyncio_tls",
    "uvloop": "sockets.replace_uvloop",
    "gevent._socket3": "sockets.watch_socket",
    "gevent.ssl": "sockets.watch_ssl",
    "OpenSSL.SSL": "sockets.watch_pyopenssl",
    "aiohttp": "hooks.watch_aiohttp",
    "dspy.clients.cache": "hooks.watch_dspy_cache",
    "dspy._vendor.lm15.transports": "hooks.watch_dspy",
    "httpx": "hooks.watch_httpx",
    "httpx2": "hooks.watch_httpx",
    "urllib.request": "hooks.watch_urllib",
    "urllib3": "hooks.watch_urllib3",
}


def _watch(module: object) -> None:
    from importlib import import_module

    part, function = _WATCHERS[vars(module)["__name__"]].split(".")
    getattr(import_module(f".{part}", __name__), function)(module)


for _name in _WATCHERS:
    after_import(_name, _watch)
