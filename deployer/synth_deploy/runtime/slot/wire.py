"""Messages as bytes: one line of JSON, then a body that is never parsed or escaped."""

import json
import struct
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

LENGTH_BYTES = 4
# The worker's socket, the slot that a process belongs to, and the folder of the task's files
SOCKET_VARIABLE = "SYNTH_DEPLOY_SOCKET"
MARKER_VARIABLE = "SYNTH_DEPLOY_SLOT"
FILES_VARIABLE = "SYNTH_DEPLOY_FILES"
# Set for a command's server. Its own `PORT` may be changed for a child.
SERVER_PORT_VARIABLE = "SYNTH_DEPLOY_SERVER_PORT"
# This file lies beside the worker's socket while a trial runs. Node lists its harmless sockets in it.
TRIAL_NOTE = "trial"
# The worker's answers to a question
YES, NO = b"y", b"n"
# Once a rollout has ended, a stream is read for as long as it has news, up to this limit.
LONGEST_STREAM_SECONDS = 10
# In a slot's file of waits: the seconds of its run's finished waits, and when the present one began, or 0
WAITS = struct.Struct("dd")


def pack(head: dict[str, Any], body: bytes = b"") -> bytes:
    """Join a JSON head and a raw body into one message."""
    return json.dumps(head, separators=(",", ":")).encode() + b"\n" + body


def unpack(content: bytes) -> tuple[dict[str, Any], bytes]:
    """Split a message into its JSON head and its raw body."""
    head, _, body = content.partition(b"\n")
    return json.loads(head), body


def is_event_stream(headers: Iterable[Sequence[str]]) -> bool:
    """Whether a response's headers say that it is a stream of server-sent events."""
    return any(name.lower() == "content-type" and "text/event-stream" in value for name, value in headers)


def may_never_end(headers: Iterable[Sequence[str]]) -> bool:
    """Whether a response's headers say that it is a stream which may stay open."""
    kinds = "text/event-stream", "ndjson"
    return any(name.lower() == "content-type" and kind in value for name, value in headers for kind in kinds)


def is_news(chunk: bytes) -> bool:
    """Whether a chunk of a stream has content, and not only a keep-alive comment."""
    return bytes(chunk).lstrip()[:1] not in (b"", b":")


def frame(head: dict[str, Any], body: bytes = b"") -> bytes:
    """Pack a message with its length in front, for sending on a socket."""
    content = pack(head, body)
    return len(content).to_bytes(LENGTH_BYTES) + content


async def read_frame(reader: "asyncio.StreamReader") -> tuple[dict[str, Any], bytes] | None:
    """Read one framed message. Return None once the other end has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
        return unpack(await reader.readexactly(length))
    except (EOFError, ConnectionError):
        return None
