"""A session's record: all that is stored about the session, apart from its events and its journal.

An evaluation is a session too. Its work is a fixed list of rollouts, in place of a search.
"""

import secrets
import time
from dataclasses import asdict, dataclass, field, fields
from typing import Self, cast

from synth_deploy.contract.json_values import Json
from synth_deploy.runtime.migrations import FORMAT, upgrade
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.shapes import State

ID_PATTERN = r"(sess|eval)_[0-9a-f]{12}"
ON_PLATFORM = "platform"


def new_id(kind: str = "sess") -> str:
    """Make a random id. Rollout ids start with it, so no deployment can answer with an older result."""
    return f"{kind}_{secrets.token_hex(6)}"


@dataclass(frozen=True)
class Link:
    """Identifies the deployment behind a session's URL."""

    name: str
    platform: str
    account: Json
    """The settings that say which account the deployment is in."""
    created_at: float
    """Tells the deployment from a later one of the same name."""
    url: str | None
    """None in a session that was copied out of the deployment."""
    revision: str | None


@dataclass(frozen=True)
class Handover:
    """Where the hosted service runs a session that it has taken over."""

    api_url: str
    session_id: str


@dataclass(frozen=True)
class SessionRecord:
    id: str
    request: SessionRequest
    status: State = "pending"
    created_at: float = field(default_factory=time.time)
    detail: str | None = None
    """Why the session failed, or stands still though nobody paused it."""
    hint: str | None = None
    plan: Json | None = None
    """The rows and the budget. None while the task has not described its prompt and rows."""
    results: Json = field(default_factory=dict)
    """The results so far, as the work last announced them."""
    rollouts: int = 0
    """How many rollouts the journal shows as paid for. It may lag by a few seconds while a runner works."""
    cost: Json | None = None
    """The `dollars` spent, and whether they are `estimated`. With this, a listing reads no journal."""

    link: Link | None = None
    """None if the URL is not one of our deployments."""
    key_id: str | None = None
    """The URL key that a runner outside the deployment was given."""
    keyed_url: str | None = field(default=None, repr=False)
    hosted: Handover | None = None
    is_resumed_by_rerun: bool = False
    """True for the session of an `optimize` command. Its deployment is served only while that runs."""

    run: int = 0
    """Counts the starts and resumes. A runner works only while this is the number that it was given."""
    runner: str | None = None
    """The name of the launcher that last started the session: `ON_PLATFORM`, or a machine's id."""
    started_at: float = 0
    """When a runner was last asked for."""
    crashes: Json = field(default_factory=dict)
    """The `count` of runners in a row that did not leave in order, with their `run` and `rollouts`."""

    @property
    def is_evaluation(self) -> bool:
        return self.id.startswith("eval_")

    @property
    def has_results(self) -> bool:
        """Whether the search has scored a prompt. A hosted one is taken to have, unless it ended early."""
        is_hosted = self.hosted is not None and self.status not in ("failed", "cancelled")
        return bool(self.results.get("best_prompt")) or is_hosted

    @property
    def dollars(self) -> float | None:
        """What the session has spent. None if unknown, as when an earlier release ran it."""
        if self.cost:
            return cast(float | None, self.cost["dollars"])
        return None if self.run or self.rollouts or self.results or self.hosted else 0.0

    @property
    def is_cost_estimated(self) -> bool:
        return bool(self.cost and self.cost["estimated"])

    @property
    def url(self) -> str:
        """The URL that a runner outside the deployment sends rollouts to."""
        return self.keyed_url or self.request.container_url

    @property
    def public_id(self) -> str:
        """The id that users see: the hosted service's, once that has taken the session over."""
        return self.hosted.session_id if self.hosted else self.id

    @property
    def resume_command(self) -> str:
        if self.is_resumed_by_rerun:
            return "the same optimize command, without --fresh"
        return f"synth-deploy session resume {self.public_id}"

    @property
    def resume_hint(self) -> str:
        """Tells the user how to go on after the session has stopped."""
        if self.is_evaluation:
            return "Finished rollouts are kept. To go on, run the same evaluation again."
        return f"Finished rollouts are kept. To go on: {self.resume_command}"

    def fields(self) -> Json:
        """The record as JSON, for storing."""
        parts = {name: part and asdict(part) for name, part in (("link", self.link), ("hosted", self.hosted))}
        return {"format": FORMAT, **vars(self), "request": self.request.fields(), **parts}

    @classmethod
    def from_fields(cls, stored: Json) -> Self:
        """Read a record from stored JSON, which may hold other values beside the record's fields."""
        names = {"format", *(each.name for each in fields(cls))}
        known = upgrade("session", {name: stored[name] for name in names & stored.keys()})
        request, link, hosted = known.pop("request"), known.pop("link"), known.pop("hosted")
        return cls(
            **known,
            request=SessionRequest.parse(request),
            link=link and Link(**link),
            hosted=hosted and Handover(**hosted),
        )
