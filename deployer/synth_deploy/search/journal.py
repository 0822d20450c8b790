"""The journal: all that a session has paid for and decided. A run that starts again reads it to go on."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.model_calls import ModelCall, ModelUsage
from synth_deploy.runtime.migrations import upgrade_journal
from synth_deploy.search.program import Program
from synth_deploy.search.shapes import Candidate, Event, State


class Stop(BaseException):
    """Ends a run that was paused or cancelled, or whose time is up. It is no error."""


class PauseError(SessionError):
    """Something outside the session has to come right first. The session pauses, and gives this cause."""


class HopelessError(SessionError):
    """The session fails, and resuming it would not help."""


@dataclass(frozen=True)
class Details:
    """The bulky part of a rollout's result. It stays in storage until somebody reads it."""

    feedback: dict[str, str] = field(default_factory=dict)
    """What the task said of the rollout, by heading."""
    transcript: list[ModelCall] = field(default_factory=list)


@dataclass(frozen=True)
class Score:
    """A rollout's result."""

    reward: float | None
    """None if the rollout failed."""
    error: str = ""
    tokens: int = 0
    revision: str | None = None
    rollout_id: str | None = None
    usage: list[ModelUsage] = field(default_factory=list)
    seconds: float | None = None
    """How long it ran, as a deployment says. Otherwise our wait, or None if a later run collected it."""
    objectives: dict[str, float] = field(default_factory=dict)
    unread_objectives: list[str] = field(default_factory=list)
    """Those whose value was no finite number."""
    details: Callable[[], Details] = field(default=Details, compare=False, repr=False)
    """Reads the feedback and the transcript from storage."""

    @property
    def cause(self) -> str:
        """The error in one line. A traceback ends with its cause."""
        return self.error.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Rollout:
    """One prompt on one row. It is recorded before it is sent."""

    prompt: str = ""
    row: str = ""
    size: int = 0
    """The prompt's length in characters, from which its cost is predicted."""
    tries: int = 0
    """How often it was paid for. It is 0 if an earlier session paid."""
    usage: list[ModelUsage] = field(default_factory=list)
    """The model calls of all its tries."""
    id: str | None = None
    """The id that the task knows it by, while it is under way."""
    accepted: bool = False
    outcome: Score | None = None
    again: bool = False
    """The outcome does not count, and the rollout is to run once more."""
    outdated: int = 0
    """How many of its earlier tries had a reward, and were run again only because of a redeploy."""

    @property
    def score(self) -> Score | None:
        """The result that counts, if there is one yet."""
        return None if self.again else self.outcome


@dataclass(frozen=True)
class Proposal:
    """One try at a new prompt. It is recorded before the proposer is called, and again with the reply."""

    generation: int = 0
    slot: int = 0
    """Its place among the generation's new prompts. A reply that cannot be used leaves the slot open."""
    calls: int = 0
    usage: list[ModelUsage] = field(default_factory=list)
    cut_off: bool = False
    problem: str = ""
    """Why the reply could not be used."""
    candidate: Candidate | None = None
    parents: list[str] = field(default_factory=list)
    """The prompt that it was made from, and then any others that the proposer read."""
    failures: list[str] = field(default_factory=list)
    """The rows that it was written from: those on which the proposer saw its parent fall short."""
    instructions: Candidate = field(default_factory=dict)
    """The text without demonstrations, for each module that has some."""
    demonstrations: dict[str, dict[str, str]] = field(default_factory=dict)
    """By module, and then by the row that each comes from."""

    @property
    def is_unanswered(self) -> bool:
        """Whether its call is under way, or was lost with its runner. Either way it costs money."""
        return bool(self.calls) and not (self.usage or self.candidate or self.problem)


@dataclass(frozen=True)
class Generation:
    """One race of new prompts against the best so far. It is recorded when it starts and when it ends."""

    number: int
    rows: list[str]
    best: str | None = None
    """The id of the prompt that won. None until the generation has ended."""
    best_reward: float = 0
    gained: bool = False
    """Whether the winner is clearly better than the best prompt before it."""
    rollouts: int | None = None
    """How many the session had spent when the generation ended."""


@dataclass(frozen=True)
class Choice:
    """The prompt that the search hands over. It is final, so that no held-out result can sway it."""

    best: str
    reason: Literal["finished", "budget", "no gain", "perfect"] = "finished"


@dataclass(frozen=True)
class TaskSnapshot:
    """The task as the session found it at its start."""

    name: str
    rows: dict[str, Json]
    """For each id, the fields that name its row in a rollout request."""
    guidance: str = ""
    """What the task tells a proposer about itself."""
    searched_before: list[Json] = field(default_factory=list)
    held_out_before: list[Json] = field(default_factory=list)
    verdicts_before: int = 0
    """These three come from the sessions that this one goes on from."""
    notes: list[str] = field(default_factory=list)
    revision: str | None = None
    """The one that served the rows, if the task is a deployment."""


@dataclass(frozen=True)
class SubmitStyle:
    """How the task takes rollouts."""

    route: str = "/rollout"
    mode: str = "async"
    keeps_ids: bool = False
    """Whether it can be asked for a rollout by our id. Then a rollout that it lacks never arrived."""


Entry = Rollout | Proposal | Generation | Choice | TaskSnapshot | SubmitStyle
E = TypeVar("E", bound=Entry)

_TYPES: dict[str, type[Entry]] = {
    "rollout": Rollout,
    "proposal": Proposal,
    "generation": Generation,
    "choice": Choice,
    "task": TaskSnapshot,
    "dialect": SubmitStyle,
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}


class StoredJournal(Protocol):
    """Read access to one session's journal. Safe to share among threads."""

    @property
    def session_id(self) -> str: ...

    def entries(self) -> dict[str, Json]:
        """The latest entry for each key, in a new dict. Entries are small, and must not be changed."""

    def details(self, key: str) -> Json | None:
        """The bulky part of an entry, such as a transcript. It is read from storage on each call."""


class JournalStore(StoredJournal, Protocol):
    """One session's storage, as the run that writes to it sees it."""

    def append(self, key: str, entry: Json, details: Json | None = None) -> None:
        """Add or replace an entry. Without `details`, the key's earlier details stay."""

    def flush(self) -> None:
        """Return once all that was appended is stored. Raises if another runner has taken over."""

    def plan(self) -> Json | None: ...

    def save_plan(self, plan: Json) -> None: ...

    def announce(self, key: str, event: Event, results: Json) -> None:
        """Store an event together with the results so far, unless an event has this key already."""

    def wanted(self) -> State:
        """The status that this run should follow. Raises `Stop` once the runner's time is up."""


class JournalReader:
    """A session's journal as typed entries, whichever release wrote it."""

    def __init__(self, stored: StoredJournal, plan: Json | None) -> None:
        self.session_id = stored.session_id
        self.plan = plan or {}
        self._stored = stored
        self._by_type: dict[type, dict[str, Any]] = {kind: {} for kind in _TYPE_NAMES}
        entries = stored.entries()
        seed = Program(self.plan.get("program", {})).seed_candidate
        self._upgraded = upgrade_journal(entries, self.plan, seed)
        for key, fields in (entries | {key: entry for key, (entry, _) in self._upgraded.items()}).items():
            self._add(key, _decode(fields))

    @property
    def rollouts(self) -> Mapping[str, Rollout]:
        """By `rollout_key`."""
        return self._by_type[Rollout]

    @property
    def proposals(self) -> list[Proposal]:
        return sorted(self._by_type[Proposal].copy().values(), key=lambda each: (each.generation, each.slot))

    @property
    def generations(self) -> list[Generation]:
        return sorted(self._by_type[Generation].values(), key=lambda each: each.number)

    @property
    def task(self) -> TaskSnapshot:
        """The task as the session found it. It has no rows until the session has started."""
        return self.find(TaskSnapshot) or TaskSnapshot("", {})

    def find(self, kind: type[E]) -> E | None:
        """Return the entry of a type that a journal has at most one of, such as `Choice`."""
        return next(iter(self._by_type[kind].copy().values()), None)

    def score(self, key: str) -> Score | None:
        """Return a rollout's result, or None if it has none that counts."""
        return rollout.score if (rollout := self.rollouts.get(key)) else None

    def _add(self, key: str, entry: Entry) -> None:
        if isinstance(entry, Rollout) and entry.outcome:
            entry = replace(entry, outcome=replace(entry.outcome, details=partial(self._details, key)))
        self._by_type[type(entry)][key] = entry

    def _details(self, key: str) -> Details:
        stored = self._upgraded[key][1] if key in self._upgraded else None
        return Details(**(stored or self._stored.details(key) or {}))


class Journal(JournalReader):
    """The journal of the run that is under way. Safe to share among threads."""

    def __init__(self, store: JournalStore) -> None:
        super().__init__(store, store.plan())
        self._store = store
        if self._upgraded:
            for key, (entry, details) in self._upgraded.items():
                store.append(key, entry, details)
            store.flush()
            self._upgraded = {}

    def record(self, key: str, entry: E, details: Details | None = None) -> E:
        """Add or replace an entry, and return it."""
        self._store.append(key, _encode(entry), vars(details) if details else None)
        self._add(key, entry)
        # A rollout is flushed before it is sent. All else about it can be asked of the task again.
        if not isinstance(entry, Rollout):
            self.flush()
        return entry

    def flush(self) -> None:
        self._store.flush()

    def save_plan(self, plan: Json) -> None:
        self._store.save_plan(plan)
        self.plan = plan

    def announce(self, name: str, data: Json, results: Json, *identity: object) -> None:
        """Add an event, and save the results so far. An event with the same `identity` is added once."""
        event = {"event": name, "session_id": self.session_id, **data}
        self._store.announce(key_of(name, identity), event, results)

    def wanted(self) -> State:
        """Return the status that this run should follow."""
        return self._store.wanted()

    def check(self) -> None:
        """Raise `Stop` unless the session is to go on. Call it before anything that costs money."""
        if self.wanted() != "running":
            raise Stop


def revisions_of(scores: Iterable[Score]) -> list[str]:
    """List the revisions that gave these results, in the order that they first appear."""
    return list(dict.fromkeys(each.revision for each in scores if each.revision))


def key_of(kind: str, *parts: object) -> str:
    """Make a key that is the same whenever the parts are."""
    return f"{kind}-{hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]}"


def candidate_id(candidate: Candidate) -> str:
    return key_of("prompt", candidate)[:15]


def rollout_key(candidate: Candidate, row: str, *more: object) -> str:
    """Make the journal's key for a prompt on a row. `more` tells repeats and models apart."""
    return key_of("rollout", candidate, row, *more)


def _encode(entry: Entry) -> Json:
    fields = vars(entry) | {"type": _TYPE_NAMES[type(entry)]}
    if isinstance(entry, Rollout) and entry.outcome:
        fields["outcome"] = {name: value for name, value in vars(entry.outcome).items() if name != "details"}
    return fields


def _decode(stored: Json) -> Entry:
    fields = dict(stored)
    if fields.get("outcome"):
        fields["outcome"] = Score(**fields["outcome"])
    return _TYPES[fields.pop("type")](**fields)
