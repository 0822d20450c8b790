"""Keeps secret values out of logs, errors and results."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from synth_deploy.contract.routes import KEY_PREFIX

# An env file also holds values such as "1" or "true"; hiding those would only garble the text.
SHORTEST_SECRET = 6
# A secret that is a URL, a connection string, JSON or a header holds smaller ones, which may show alone.
_INNER_SECRETS = (
    re.compile(r"://[^/:@\s]*:(\S+)@"),
    re.compile(r"://([^/:@\s]{16,})@"),
    re.compile(rf"://[^/\s]+(?:/[^/\s]+)*?{KEY_PREFIX}([^/\s]+)"),
    re.compile(r'(?:password|secret|token|key)"\s*:\s*"([^"]+)"', re.IGNORECASE),
    re.compile(r"^Bearer (\S+)$"),
    re.compile(r"(?:password|pwd|secret|token|key|sig|signature)=([^&;\s]+)", re.IGNORECASE),
)


class Mask:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._pattern = any_of({form for secret in secrets for form in forms_of(secret)})

    def __call__(self, text: str) -> str:
        return self._pattern.sub("***", text) if self._pattern else text

    def everywhere(self, value: Any) -> Any:
        """JSON with every string masked, names included."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self(name): self.everywhere(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.everywhere(each) for each in value]
        return self(value) if isinstance(value, str) else value

    def body(self, body: bytes) -> bytes:
        """An HTTP body, which stays JSON if it was."""
        if self._pattern is None:
            return body
        text = body.decode(errors="surrogateescape")
        if "\\" not in text and not self._pattern.search(text):  # JSON may escape any character.
            return body
        try:
            masked = self.everywhere(value := json.loads(body))
        except (ValueError, RecursionError):
            return self(text).encode(errors="surrogateescape")
        return body if masked == value else json.dumps(masked).encode()


def forms_of(secret: str, counts: Callable[[str], object] = bool) -> set[str]:
    """Logs pass line by line, and errors often quote a value or put it in a URL.

    `counts` chooses among the value and its lines. The smaller secrets in them always count.
    """
    pieces = {piece.strip() for piece in (secret, *secret.splitlines())}
    inner = {found for piece in pieces for pattern in _INNER_SECRETS for found in pattern.findall(piece)}
    pieces = {*filter(counts, pieces), *inner, *map(unquote, inner)}
    return {form for piece in pieces if len(piece) >= SHORTEST_SECRET for form in _spellings(piece)}


def any_of(forms: Iterable[str]) -> re.Pattern[str] | None:
    longest_first = sorted(forms, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else None


def _spellings(secret: str) -> tuple[str, ...]:
    in_urls = [how(secret, safe, errors="replace") for how in (quote, quote_plus) for safe in ("", "/")]
    return secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *in_urls
