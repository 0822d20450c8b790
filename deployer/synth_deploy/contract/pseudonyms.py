"""A secret in a task's answer leaves under a pseudonym, and is put back in what the task is sent."""

import hashlib
import hmac
import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from synth_deploy.contract.json_values import section
from synth_deploy.contract.masking import any_of, forms_of
from synth_deploy.contract.refusals import RefusalError
from synth_deploy.contract.rows import members_of

PSEUDONYM = re.compile(r"synth-secret\.(\w+)\.[0-9a-f]{12}", re.ASCII)
_LIKE_A_KEY = re.compile(r"\S{16,}")


class Pseudonyms:
    """Each holds a digest, so a caller cannot have a secret filled in that the task never served."""

    def __init__(self, secrets: Mapping[str, str], doubtful: Collection[str]) -> None:
        """A `doubtful` secret may be a dataset's name or a prompt, which a search must be able to read."""
        self._secrets = {
            form: (re.sub(r"\W", "_", name, flags=re.ASCII), value)
            for name, value in sorted(secrets.items())
            for form in forms_of(value, _LIKE_A_KEY.fullmatch if name in doubtful else bool)
        }
        self._pattern = any_of(self._secrets)

    def hide(self, body: bytes, *, keep_names: bool) -> bytes:
        """A successful answer, which stays JSON if it was. `keep_names` is for the contract's own routes."""
        if self._pattern is None:
            return body
        try:
            reply = json.loads(body)
            hidden = self._hidden(reply, _names_in(reply) if keep_names else ())
            return body if hidden == reply else json.dumps(hidden).encode()
        except (ValueError, RecursionError):
            pass
        try:
            return self.hide_text(body.decode()).encode()
        except UnicodeDecodeError:  # A text of another length would ruin such a file.
            if found := self._pattern.search(body.decode(errors="surrogateescape")):
                name = self._secrets[found[0]][0]
                remedy = "If it is no secret, pass it with --env."
                raise RefusalError(502, f"The task's answer holds the secret {name}. {remedy}") from None
            return body

    def hide_text(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._pseudonym(match[0]), text) if self._pattern else text

    def restore(self, body: bytes) -> bytes:
        """A request's JSON."""
        if b"synth-secret." not in body:
            return body
        return PSEUDONYM.sub(self._value, body.decode("latin-1")).encode("latin-1")

    def _hidden(self, value: Any, names: Collection[str]) -> Any:
        if isinstance(value, dict):
            return {self._hidden(name, names): self._hidden(each, names) for name, each in value.items()}
        if isinstance(value, list):
            return [self._hidden(each, names) for each in value]
        return self.hide_text(value) if isinstance(value, str) and value not in names else value

    def _pseudonym(self, form: str) -> str:
        name, value = self._secrets[form]
        digest = hmac.digest(_slow_digest(value), form.encode(errors="replace"), "sha256")
        return f"synth-secret.{name}.{digest.hex()[:12]}"

    def _value(self, match: re.Match[str]) -> str:
        for form, (name, _) in self._secrets.items():
            if name == match[1] and self._pseudonym(form) == match[0]:
                return json.dumps(form)[1:-1]
        raise RefusalError(
            422,
            f"The request holds {match[0]}, which stands for a value of the secret {match[1]} that this "
            "deployment does not have. Take the row or the prompt from the task again, in a new session.",
        )


@cache
def _slow_digest(value: str) -> bytes:
    """As for a password, since a report may be shared."""
    return hashlib.pbkdf2_hmac("sha256", value.encode(errors="replace"), b"synth-secret", 200_000)


def _names_in(reply: Any) -> set[str]:
    """Clients find a row or a field by these, so they stay even if a secret happens to be such a word."""
    if not isinstance(reply, dict):
        return set()
    names = {*reply, *section(reply, "seed_candidate")}
    for split in section(reply, "splits"):
        members = members_of(reply, split)
        names |= {split, *map(str, members if isinstance(members, list) else ())}
    for rows in (reply.get("tasks"), reply.get("rows")):
        for row in rows if isinstance(rows, list) else []:
            if isinstance(row, dict):
                names |= {*row, str(row.get("task_id")), str(row.get("split"))}
    return names
