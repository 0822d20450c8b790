"""A rollout's events in the contract's two forms: pages with a cursor, and a server-sent stream."""

import re
from dataclasses import replace
from typing import Any

from synth_deploy.contract.json_values import Json, section
from synth_deploy.runtime.messages import Response
from synth_deploy.runtime.rollouts.answers import json_in, object_in

# The name of the page after the last event, beside the name of the page that holds them all
TAIL = "?after=end"
# For events without the contract's numbers, the task's own answers to these show how it counts.
FROM_ZERO, FROM_ONE = "?after=0", "?after=1"
ONE_ONLY = "?limit=1"


def page_in(answer: Response) -> Json | None:
    page = object_in(answer)
    return page if isinstance(page.get("events"), list) else None


def listed_in(answer: Response) -> list[Any] | None:
    """The events of a page, or of a bare list."""
    value = json_in(answer)
    found = value.get("events") if isinstance(value, dict) else value
    return found if isinstance(found, list) else None


def relisted(answer: Response, events: list[Any]) -> Response:
    page = page_in(answer)
    return replace(Response.of(page | {"events": events} if page else events), headers=answer.headers)


def is_numbered(answer: Response) -> bool:
    """As the contract has it, by a `sequence` from 1."""
    if (page := page_in(answer)) is None:
        return False
    numbers = [sequence(event) for event in page["events"]]
    return 0 not in numbers and (any(numbers) or "after" in section(page, "cursor"))


def sequence(event: Any) -> int | None:
    """None for an event outside the order, such as the one that says "subscribed"."""
    number = event.get("sequence") if isinstance(event, dict) else None
    return number if isinstance(number, int) else None


def last_sequence(events: list[Any]) -> int:
    return max(filter(None, map(sequence, events)), default=0)


def page_after(whole: Json, tail: Json, after: int, limit: int) -> Json:
    """The task's own last page shows which events a cursor does not pass, and whether it has a cursor."""
    if last_sequence(tail["events"]):
        return whole
    lasting = (tail if after else whole)["events"]
    later = [event for event in whole["events"] if (sequence(event) or 0) > after]
    events = [event for event in lasting if sequence(event) is None] + later[:limit]
    ours = {"after": after, "next": max(after, last_sequence(events)), "has_more": len(later) > limit}
    cursor = {name: ours.get(name, value) for name, value in section(whole, "cursor").items()}
    return whole | {"events": events} | ({"cursor": cursor} if cursor else {})


def sent_events(stream: bytes) -> list[bytes]:
    """Each whole event of a stream, without the comments that only keep a connection open."""
    events = re.findall(rb"(?:[^\r\n]+\r?\n)+\r?\n", stream)
    return [event for event in events if re.search(rb"^[^:\r\n]", event, re.MULTILINE)]


def id_of(event: bytes) -> bytes | None:
    match = re.search(rb"^id: ?([^\r\n]*)", event, re.MULTILINE)
    return match[1] if match else None
