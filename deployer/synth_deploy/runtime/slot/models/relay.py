"""A loopback server that forwards the model calls of a task in another language.

It sends them with `urllib`, so they are paced, retried and recorded like those of a Python task.
"""

import json
import os
import select
import ssl
import threading
import urllib.request
from contextlib import closing, suppress
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urljoin

from .. import wire, worker_client
from ..model_names import PROVIDER_HOST
from .calls import MODEL_ROUTE, RELAY_PREFIX, ROUTE_WITH_A_MODEL

_OWN_HEADERS = {"accept-encoding", "connection", "content-length", "host", "keep-alive", "transfer-encoding"}


class Relay(ThreadingHTTPServer):
    """Forwards requests to the base URLs that `address_for` was given, and those of Node to any URL."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.destinations: dict[str, str] = {}
        self.unasked: list[str] | None = None
        """While it is a list, requests are noted in it and not sent."""
        # With none of the usual handlers, an error or a redirect goes back to the task as it came.
        self.opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler, urllib.request.HTTPHandler):
            self.opener.add_handler(handler())
        self.opener.add_handler(urllib.request.HTTPSHandler(context=_trust_as_node_does()))
        threading.Thread(target=self.serve_forever, args=(None,), daemon=True).start()

    def address_for(self, base_url: str) -> str:
        """Return the relay's URL for a base URL. It holds the real one, where tasks look for a name."""
        if not base_url.startswith(("http://", "https://")):
            return base_url
        path = RELAY_PREFIX + base_url.replace("://", "/", 1)
        self.destinations[path.rstrip("/")] = base_url.rstrip("/")
        return f"http://127.0.0.1:{self.server_port}{path}"

    def variables_for_node(self) -> dict[str, str]:
        """Return the variables that make Node send its model calls here, whatever their URL."""
        path = RELAY_PREFIX + os.urandom(16).hex()  # So that only the task can reach any URL through us
        self.destinations |= {f"{path}/{scheme}": f"{scheme}:/" for scheme in ("http", "https")}
        relay = {
            "address": f"http://127.0.0.1:{self.server_port}{path}",
            "routes": f"{MODEL_ROUTE.pattern}|{ROUTE_WITH_A_MODEL.pattern}",
            "hosts": PROVIDER_HOST.pattern,
            "trialNote": worker_client.note_path(wire.TRIAL_NOTE),
        }
        preload = os.path.join(os.path.dirname(__file__), "node_preload.cjs")
        options = f"--require {json.dumps(preload, ensure_ascii=False)} {os.environ.get('NODE_OPTIONS', '')}"
        return {"NODE_OPTIONS": options, "SYNTH_DEPLOY_RELAY": json.dumps(relay)}


def _trust_as_node_does() -> ssl.SSLContext | None:
    """Return a TLS context that also trusts the task's `NODE_EXTRA_CA_CERTS`, if it has any."""
    if not os.path.isfile(extra := os.environ.get("NODE_EXTRA_CA_CERTS", "")):
        return None
    context = ssl.create_default_context()
    context.load_verify_locations(extra)
    return context


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Relay

    def _forward(self) -> None:
        known = self.server.destinations
        if not (prefix := next((each for each in list(known) if self.path.startswith(f"{each}/")), None)):
            self.send_error(404)
            return
        if self.server.unasked is not None:
            self.server.unasked.append(prefix)
            self.send_error(400)
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _OWN_HEADERS}
        url = known[prefix] + self.path.removeprefix(prefix)
        request = urllib.request.Request(url, self._body() or None, headers, method=self.command)
        self.close_connection = True  # Unless the whole reply gets through
        with suppress(OSError, HTTPException), closing(self.server.opener.open(request)) as response:
            if select.select([self.connection], [], [], 0)[0]:  # It has hung up.
                worker_client.ask("gave_up")
            self._pass_back(response)
            self.close_connection = False

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _forward

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _pass_back(self, response: Any) -> None:
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, urljoin(response.url, value) if name.lower() == "location" else value)
        if response.status in (204, 304):  # These may have no body, not even an empty one.
            self.end_headers()
            return
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in iter(response.read1, b""):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_: Any) -> None:
        pass
