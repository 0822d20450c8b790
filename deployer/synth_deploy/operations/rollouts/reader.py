"""Reading a deployment's rollouts from its store. Bodies stream through and are never held."""

import asyncio
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from synth_deploy.contract.model_calls import ModelUsage
from synth_deploy.contract.rollouts import END_STATUSES
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.runtime.rollouts.records import Attempt, End, Job, Record
from synth_deploy.runtime.rollouts.tally import NEWEST, Tally, Totals
from synth_deploy.runtime.store import AsyncStore, Purpose, Store, Submitted

R = TypeVar("R", bound=Record)

STATES = ("queued", "running", *END_STATUSES)
# Past this many records, one scan is cheaper than reading each by its key.
_MOST_BY_KEY = 2000
_RECORDS_AT_ONCE = 200
_BODIES_AT_ONCE = 8


class Rollout(NamedTuple):
    """What a listing shows of one rollout, whether it is open or has ended."""

    rollout_id: str
    state: str
    revision: str
    created_at: float
    attempts: int
    ended_at: float | None = None
    seconds: float | None = None
    reward: float | None = None
    detail: str = ""
    model_usage: Sequence[ModelUsage] = ()

    @classmethod
    def of(cls, end: End) -> Self:
        """Describe a rollout that has ended."""
        return cls(
            end.rollout_id,
            end.status,
            end.revision,
            end.created_at,
            end.attempts,
            end.ended_at,
            end.seconds,
            end.reward,
            end.detail,
            end.model_usage,
        )

    @classmethod
    def of_open(cls, job: Job, attempts: list[Attempt]) -> Self:
        """Describe a rollout that has no end, from its job and its attempts in order."""
        held = any(attempt.state == "running" and attempt.until > time.time() for attempt in attempts[-1:])
        cause = next((attempt.cause for attempt in reversed(attempts) if attempt.cause), "")
        state = "running" if held else "queued"
        return cls(job.rollout_id, state, job.revision, job.created_at, len(attempts), detail=cause)


class RolloutReader:
    """Reads rollouts by key, by a scan of the store, or through the tally, whichever costs least."""

    def __init__(self, store: Store, has_tally: bool = False) -> None:
        self._store = store
        self._has_tally = has_tally

    @classmethod
    def of(cls, deployment: BaseDeployment) -> Self:
        """Open a deployment's rollouts. Its tally is used only if that covers every stored rollout."""
        since = deployment.saved_settings.tallied_from
        store = deployment.platform.store(deployment.name, Purpose.ROLLOUTS)
        is_complete = since is not None and since < time.time()
        # Reading also stores the advanced tally, which an earlier release's workers could not read.
        return cls(store, has_tally=is_complete and not deployment.serving.is_outdated)

    def record(self, kind: type[R], rollout_id: str) -> R | None:
        """Return one rollout's job or end, or None if the store has none."""
        content = self._store.get(kind.PREFIX + rollout_id)
        return kind.decode(content) if content else None

    def records(self, kind: type[R], names: Collection[str] | None = None) -> Iterator[tuple[str, R]]:
        """Yield the records of a kind with their names, in any order: all of them, or those in `names`."""
        entries: Iterable[tuple[str, bytes | None]]
        if names is None or len(names) > _MOST_BY_KEY:
            entries = self._store.scan((kind.PREFIX,))
        else:
            entries = self._get([kind.PREFIX + name for name in names], _RECORDS_AT_ONCE)
        wanted = None if names is None else set(names)
        for key, content in entries:
            name = key.removeprefix(kind.PREFIX)
            if content and (wanted is None or name in wanted):
                yield name, kind.decode(content)

    def with_bodies(self, records: Iterable[R]) -> Iterator[tuple[R, bytes | None]]:
        """Yield each job with its request, or each end with its result. A body that has expired is None."""
        large: dict[str, R] = {}
        for record in records:
            if record.blob:
                large[record.blob] = record
            else:
                yield record, record.body
        for key, body in self._get(list(large), _BODIES_AT_ONCE):
            yield large[key], body

    def all(self) -> Iterator[Rollout]:
        """Yield every rollout once: those that have ended in any order, and then the open ones."""
        ended: set[str] = set()
        heads: dict[str, bytes] = {}
        for key, content in self._store.scan((End.PREFIX, Job.PREFIX)):
            rollout_id = key.partition("/")[2]
            if key.startswith(End.PREFIX):
                ended.add(rollout_id)
                heads.pop(rollout_id, None)
                yield Rollout.of(End.decode(content))
            elif rollout_id not in ended:
                # Most jobs turn out to have ended, so none is parsed yet.
                heads[rollout_id] = content.partition(b"\n")[0]
        yield from self._open_rollouts([Job.decode(head) for head in heads.values()])

    def including_newest(self, count: int) -> Iterable[Rollout]:
        """Return rollouts among which are the newest `count`: only those, if the tally knows them."""
        if self._has_tally and count <= NEWEST:
            tally = asyncio.run(Tally.load(AsyncStore(self._store)))
            later = self._store.submitted(tally.position, _MOST_BY_KEY)
            if later is not None and len(later) < _MOST_BY_KEY:
                submits = [*(Submitted(0, name, 0) for name in tally.newest), *later]
                found: dict[str, Rollout] = {}
                while submits and len(found) < count:
                    found |= self._made_by(submits[-count:])
                    del submits[-count:]
                if len(found) >= count or len(tally.newest) < NEWEST:
                    return found.values()
        return self.all()

    def totals(self) -> Totals:
        """Add up every rollout, open ones included. The tally spares reading those that it has counted."""
        totals = Totals()
        if self._has_tally and (tally := asyncio.run(Tally.up_to_date(AsyncStore(self._store)))):
            for day in tally.days.values():
                totals.add(day)
            jobs = dict(self.records(Job, {each.rollout_id for each in tally.open}))
            open_jobs = [job for each in tally.open if (job := jobs.get(each.rollout_id)) and each.is_of(job)]
            uncounted: Iterable[Rollout] = self._open_rollouts(open_jobs)
        else:
            uncounted = self.all()
        for each in uncounted:
            latency = (each.ended_at or 0) - each.created_at
            totals.add(Totals.of(each.state, each.seconds or 0, latency, each.model_usage))
        return totals

    def _made_by(self, submits: list[Submitted]) -> dict[str, Rollout]:
        """Return the rollouts that these submits made, by id. A submit whose id was taken made none."""
        ids = {each.rollout_id for each in submits}
        found = {name: Rollout.of(end) for name, end in self.records(End, ids)}
        jobs = [job for _, job in self.records(Job, ids - found.keys())]
        found |= {each.rollout_id: each for each in self._open_rollouts(jobs)}
        made = ((each, found.get(each.rollout_id)) for each in submits)
        return {each.rollout_id: rollout for each, rollout in made if rollout and each.is_of(rollout)}

    def _open_rollouts(self, jobs: list[Job]) -> list[Rollout]:
        """Describe jobs that have no end, by reading their first attempts, then their second, and so on."""
        jobs = [job for job in jobs if not job.has_expired(time.time())]
        attempts = {job.nonce: list[Attempt]() for job in jobs}
        for number in itertools.count(1):
            names = [f"{nonce}/{number}" for nonce, found in attempts.items() if len(found) == number - 1]
            if not names:
                break
            for name, attempt in self.records(Attempt, names):
                attempts[name.partition("/")[0]].append(attempt)
        return [Rollout.of_open(job, attempts[job.nonce]) for job in jobs]

    def _get(self, keys: list[str], at_once: int) -> Iterator[tuple[str, bytes | None]]:
        """Yield each key with its value, holding only `at_once` values at a time."""
        for start in range(0, len(keys), at_once):
            batch = keys[start : start + at_once]
            yield from zip(batch, self._store.get_many(batch), strict=True)
