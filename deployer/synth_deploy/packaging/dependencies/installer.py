"""Installing exact packages into a folder, with no trace of the machine that did it."""

import base64
import csv
import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from synth_deploy.packaging import cache
from synth_deploy.packaging.dependencies.lockfiles import Pin, write_lock
from synth_deploy.packaging.target import Target
from synth_deploy.packaging.uv import run_uv

_SHEBANG = b"#!/usr/bin/env python\n"
# uv writes the second form where the interpreter's path is long or has a space.
_HOST_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec' .*\n' '''|\S*python[\w.]*)\r?\n")
_TRACES = ("direct_url.json", "uv_cache.json", "uv_build.json", "REQUESTED")


@dataclass(frozen=True)
class Installer:
    """Installs packages for one target, with one project's index settings and logins."""

    target: Target
    folder: Path | None
    """Whose index settings apply."""
    logins: dict[str, str] = field(repr=False)

    def install(self, pins: Sequence[Pin], into: Path, *options: str, failure: str, hint: str = "") -> None:
        """Install exactly these pins into a folder. `failure` is the error's message if uv fails."""
        into.mkdir(exist_ok=True)
        if not pins:
            return
        with cache.scratch() as scratch:
            lock = write_lock(pins, scratch, self.logins)
            command = ["pip", "install", "-r", str(lock), f"--target={into}", "--link-mode=hardlink"]
            command += [
                "--no-compile-bytecode",
                "--preview-features=pylock",
                *self.target.uv_options(),
                *options,
            ]
            run_uv(command, failure=failure, hint=hint, cwd=self.folder)
        (into / ".lock").unlink(missing_ok=True)
        for metadata in into.glob("*.dist-info"):
            remove_traces(metadata)


def recorded(metadata: Path) -> list[list[str]]:
    """The rows of an installed distribution's RECORD: each file's path, hash and size."""
    with open(metadata / "RECORD", newline="", encoding="utf-8") as stream:
        return [row for row in csv.reader(stream) if row]


def remove_traces(metadata: Path) -> None:
    """Remove this machine's paths from an installed distribution, and list what is left in its RECORD."""
    for name in _TRACES:
        (metadata / name).unlink(missing_ok=True)
    rows = [row for row in recorded(metadata) if (metadata.parent / row[0]).is_file()]
    for row in rows:
        if row[0].startswith("bin/"):
            script = metadata.parent / row[0]
            _replace_file(script, content := _HOST_SHEBANG.sub(_SHEBANG, script.read_bytes()))
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            row[1:] = f"sha256={digest}", str(len(content))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(sorted(rows))
    _replace_file(metadata / "RECORD", text.getvalue().encode())


def _replace_file(path: Path, content: bytes) -> None:
    """Write a new file in place of an old one, which may be a hard link into uv's cache."""
    mode = path.stat().st_mode
    path.unlink()
    path.write_bytes(content)
    path.chmod(mode)
