"""What a task answered on a rollout's own routes, saved so that any gateway can repeat it.

Only the process that ran a rollout knows these answers, and it may be gone when a client asks.
"""

import io
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from synth_deploy.contract.json_values import Json, json_object, parse_answer
from synth_deploy.runtime.messages import Response, to_json
from synth_deploy.runtime.rollouts.records import End, Record, Records
from synth_deploy.runtime.slot.wire import pack, unpack

Answers = dict[str, Response]
# Starts the name of an answer that a client gets only once it has called `POST /reward`
ONCE_SCORED = "scored "


def name_of(method: str, path: str, query: str = "") -> str:
    """Return the name under which the answer to a request is saved, such as `GET /rollouts/7/trace`."""
    return unquote(f"{method} {path}?{query}".removesuffix("?"))


def json_in(answer: Response | None) -> Any:
    """Return the JSON in an answer, or None unless the answer is a 200 that holds JSON."""
    with suppress(ValueError, RecursionError):
        if answer and answer.status == 200:
            return parse_answer(answer.body)
    return None


def object_in(answer: Response | None) -> Json:
    """Return the JSON object in an answer, or an empty one."""
    return value if isinstance(value := json_in(answer), dict) else {}


@dataclass(frozen=True, kw_only=True)
class _Answers(Record):
    PREFIX = "answers/"


@dataclass(frozen=True, kw_only=True)
class _Preparation(Record):
    PREFIX = "prepared/"


@dataclass(frozen=True, kw_only=True)
class _Scored(Record):
    PREFIX = "scored/"


class AnswerStore:
    """Stores the answers of a rollout's own routes, and the request that prepared the rollout."""

    def __init__(self, records: Records) -> None:
        self._records = records

    async def save(self, rollout_id: str, answers: Answers, attempt: int | None = None) -> None:
        """Save the answers so far or, with `attempt`, that attempt's final ones.

        Final answers have a key of their own, since they count only if that attempt ends the rollout.
        """
        parts = {name: answer.encode() for name, answer in answers.items()}
        content = pack({name: len(part) for name, part in parts.items()}, b"".join(parts.values()))
        name = f"{rollout_id}/{attempt}" if attempt else rollout_id
        await self._records.put(name, _Answers(body=zlib.compress(content, 1)))

    async def so_far(self, rollout_id: str) -> Answers | None:
        """Return the answers that were last saved while the rollout ran."""
        return await self._load(rollout_id)

    async def last(self, end: End) -> Answers | None:
        """Return the final answers of the attempt that gave the result, or None if none did."""
        return await self._load(f"{end.rollout_id}/{end.attempts}") if end.has_result else None

    async def save_preparation(self, rollout_id: str, request: Json) -> None:
        """Save the request to `POST /rollouts/prepare`, unless one is saved already."""
        await self._records.create(rollout_id, _Preparation(body=to_json(request)))

    async def preparation(self, rollout_id: str) -> Json | None:
        """Return the request that prepared a rollout, or None."""
        content = await self._content(_Preparation, rollout_id)
        return json_object(content) if content else None

    async def note_scored(self, rollout_id: str) -> None:
        """Record that a client has called `POST /reward` for a rollout."""
        await self._records.put(rollout_id, _Scored())

    async def is_scored(self, rollout_id: str) -> bool:
        """Whether a client has called `POST /reward` for a rollout."""
        return await self._records.get(_Scored, rollout_id) is not None

    async def _load(self, name: str) -> Answers | None:
        """Read and unpack a set of saved answers."""
        if (content := await self._content(_Answers, name)) is None:
            return None
        sizes, parts = unpack(zlib.decompress(content))
        stream = io.BytesIO(parts)
        return {name: Response.decode(stream.read(size)) for name, size in sizes.items()}

    async def _content(self, kind: type[Record], name: str) -> bytes | None:
        """Return the body of a record, or None if there is no such record."""
        record = await self._records.get(kind, name)
        return await self._records.body(record) if record else None
