"""Stops a trial whose task makes model calls that pass us by, from compiled code or another language.

There are two signs of such calls. Code other than Python connects to the host of one of the task's models.
Or the task uses a model key, and shows no call at all.
"""

import asyncio
import mmap
import os
import re
import socket
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import chain
from pathlib import Path
from urllib.parse import urlsplit

from synth_deploy.runtime.slot.model_names import MODEL_KEY, MODEL_URL, PROVIDER_URLS, host_of
from synth_deploy.runtime.slot.processes import descendants, listing, read
from synth_deploy.runtime.slot.wire import TRIAL_NOTE
from synth_deploy.runtime.worker.models.calls import ModelCalls
from synth_deploy.runtime.worker.run import FinalError, Run
from synth_deploy.runtime.worker.workspace import TaskSource, Workspace

Address = tuple[str, int]

# A model takes longer than this to answer.
_SECONDS_BETWEEN_LOOKS = 0.05
_STILL_CONNECTING = "02"
# Files that may name a variable without reading it
_NO_CODE = re.compile(r"\.(md|rst|txt|toml|ya?ml|json|lock|pyc|ipynb)$|^\.env|^(README|Dockerfile|Makefile)")


class UnseenCalls:
    """Looks for unseen calls in one rollout, if that is a trial and they are not allowed."""

    def __init__(self, workspace: Workspace, models: ModelCalls, run: Run) -> None:
        self._source, self._models, self._run = workspace.source, models, run
        self._is_on = run.is_trial and not self._source.spec.allow_unseen_calls
        self._note = workspace.socket_path.with_name(TRIAL_NOTE)
        self._variables = {**self._source.env, **self._source.secrets}
        self._keys = [name for name, value in self._variables.items() if value and MODEL_KEY.fullmatch(name)]
        self._peers: dict[str, Address] = {}

    @asynccontextmanager
    async def looking(self, slot_pid: int) -> AsyncIterator[None]:
        """Note where a slot's processes connect to while the block runs."""
        if not self._is_on:
            yield
            return

        def look() -> None:
            self._peers |= _peers_of(_sockets(slot_pid) - earlier - self._models.python_sockets)

        async def keep_looking() -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                look()

        self._note.touch()
        earlier, looker = _sockets(slot_pid), asyncio.create_task(keep_looking())
        try:
            yield
            look()
            for name in read(str(self._note)).decode().split():
                self._peers.pop(name, None)
        finally:
            looker.cancel()
            self._note.unlink(missing_ok=True)

    async def require_none(self, slot_pid: int) -> None:
        """Raise `FinalError` if the finished rollout showed a sign of unseen calls."""
        if self._is_on and (sign := await asyncio.to_thread(self._sign, slot_pid)):
            raise FinalError(
                f"{sign} If it calls a model from compiled code or from another language, a provider's error "
                "would be scored and its cost lost.\n"
                "In Python, use a client that is written in Python, such as openai, anthropic or httpx. With "
                "--command, send the calls to the request's policy.base_url, or to OPENAI_BASE_URL after "
                "passing that variable.\n"
                "To deploy without seeing its calls, add: --allow-unseen-calls",
                error={"code": "unseen_calls"},
            )

    def _sign(self, slot_pid: int) -> str | None:
        peers = {peer for name, peer in self._peers.items() if name not in self._models.python_sockets}
        if host := next((each for each in self._model_hosts() if _is_among(each, peers)), None):
            return f"In its trial, the task connected to {host} from code that is not Python."
        if self._run.calls.usage or self._run.calls.used_a_cache or not self._keys:
            return None
        # We see which variables the task's Python reads. In other code, a key is in use if the code names it.
        seen = (name for name in self._keys if name in self._models.keys_read)
        code = _unwatched_code(self._source, slot_pid)
        named = (name for path in code for name in self._keys if _contains(path, name))
        key = next(chain(seen, named), None)
        return key and f"The task uses {key}, but no model call was seen in its trial."

    def _model_hosts(self) -> set[str]:
        """Return the hosts that the task called, was given as a model's, or has a key for."""
        keys = " ".join(self._keys).lower().replace("google", "gemini")
        urls = [url for provider, url in PROVIDER_URLS.items() if provider in keys]
        urls += [value for name, value in self._variables.items() if MODEL_URL.fullmatch(name)]
        return {self._run.model_host, *map(host_of, urls), *(each["host"] for each in self._run.calls.usage)}


def _sockets(slot_pid: int) -> set[str]:
    """Return the sockets that a slot and its descendants have open, as `socket:[INODE]`."""
    found = set()
    for pid in (slot_pid, *descendants(slot_pid)):
        for descriptor in listing(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return {each for each in found if each.startswith("socket:")}


def _peers_of(sockets: set[str]) -> dict[str, Address]:
    """Return the other end of each of these sockets that is a TCP connection."""
    peers = {}
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)) if sockets else ():
        for row in map(str.split, read(f"/proc/net/{table}").decode().splitlines()[1:]):
            if (name := f"socket:[{row[9]}]") in sockets and row[3] != _STILL_CONNECTING:
                address, port = row[2].split(":")  # In hexadecimal, with the address as 32-bit numbers
                packed = b"".join(struct.pack("=I", int(word, 16)) for word in re.findall(".{8}", address))
                peers[name] = socket.inet_ntop(family, packed).removeprefix("::ffff:"), int(port, 16)
    return peers


def _is_among(host: str, peers: set[Address]) -> bool:
    """Tell whether one of these addresses is a host's. Its name is looked up only if a port matches."""
    with suppress(OSError, ValueError):
        where = urlsplit(f"//{host}")
        addresses = {
            address for address, port in peers if port in ([where.port] if where.port else [80, 443])
        }
        if addresses and where.hostname:
            return any(each[4][0] in addresses for each in socket.getaddrinfo(where.hostname, None))
    return False


def _unwatched_code(source: TaskSource, slot_pid: int) -> Iterator[Path]:
    """Yield the compiled libraries that a slot has loaded, and the task's programs in other languages."""
    yield from map(Path, set(re.findall(r" (/.+\.so)$", os.fsdecode(read(f"/proc/{slot_pid}/maps")), re.M)))
    for path in source.files.rglob("*"):
        if not _NO_CODE.search(path.name) and (source.spec.command or path.suffix != ".py"):
            yield path


def _contains(path: Path, name: str) -> bool:
    with (
        suppress(OSError, ValueError),  # Such as a folder or an empty file
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(name.encode()) >= 0
    return False
