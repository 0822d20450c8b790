"""Reading the small text files that describe a project."""

import json
import tomllib
from pathlib import Path
from typing import Any

from synth_deploy.common.errors import PackagingError


def read_text(path: Path) -> str:
    """Read a text file in UTF-8, -16 or -32, without its BOM and with LF line endings."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise PackagingError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PackagingError(f"Line {line} of {path} is not UTF-8.", hint="Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_any_text(path: Path) -> str:
    """Like `read_text`, but keep bytes that are not valid text. For a file that is only searched."""
    try:
        return read_text(path)
    except PackagingError:
        return path.read_text(errors="surrogateescape")


def rewrite_text(path: Path, text: str) -> None:
    """Write a text file in UTF-8, with the line endings that it has now."""
    try:
        is_crlf = path.exists() and b"\r\n" in path.read_bytes()
        path.write_text(text, encoding="utf-8", newline="\r\n" if is_crlf else "\n")
    except OSError as error:
        raise PackagingError(f"Cannot write {path}: {error.strerror}.") from None


def parse_toml(text: str, source: object) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        pasted = not {"\xa0", "\u201c", "\u201d"}.isdisjoint(text)
        hint = "It has no-break spaces or curly quotes: type plain ones in their place." if pasted else ""
        raise PackagingError(f"{source} is not valid TOML: {error}.", hint=hint) from None


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def listing(names: list[str]) -> str:
    """Join names for a message: the first eight, and a count of the rest."""
    shown, rest = names[:8], names[8:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")


def unreadable_error(path: object, error: OSError) -> PackagingError:
    """The error for a project file that cannot be read."""
    hint = "Make it readable, or leave it out with --exclude."
    return PackagingError(f"Cannot read {path}: {error.strerror}.", hint=hint)
