"""Choosing among a deployment's rollouts, by their state, reward, row, prompt or session."""

import heapq
import json
from dataclasses import dataclass
from typing import NamedTuple, Self

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.rows import parse_id
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.operations.rollouts.reader import STATES, Rollout, RolloutReader
from synth_deploy.runtime.rollouts.records import Job
from synth_deploy.search.journal import candidate_id


class Subject(NamedTuple):
    """The row, prompt and session that a rollout's request names. Each is None where that is not known."""

    row: str | None = None
    prompt_id: str | None = None
    """The same for the same prompt, in any session or deployment."""
    prompt: Json | None = None
    session: str | None = None

    @classmethod
    def of(cls, request: Json) -> Self:
        prompt = section(request, "candidate") or section(request, "candidate_overlay", "candidate")
        session = section(request, "metadata").get("session_id")
        return cls(
            _row(request), candidate_id(prompt) if prompt else None, prompt or None, session and str(session)
        )

    @property
    def prompt_text(self) -> str:
        """The prompt as one text: a single module as it is, and several under their names."""
        modules = self.prompt or {}
        return "\n\n".join(
            f"{name}: {text}" if len(modules) > 1 else str(text) for name, text in modules.items()
        )


def _row(request: Json) -> str | None:
    """Return the id of the row that a request names in either dialect, or None."""
    if (task_id := section(request, "task").get("task_id")) is not None:
        return str(task_id)
    for place in (request, section(request, "task"), section(request, "dataset_row")):
        if place.get("seed") is not None:
            return f"{place.get('split') or request.get('split') or 'train'}:{place['seed']}"
    return request["task_id"] if parse_id(request.get("task_id")) else None


@dataclass(frozen=True)
class RolloutFilter:
    """Conditions on rollouts. A rollout must meet every one that is set."""

    state: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    row: str | None = None
    """A row's id, or a split's name."""
    prompt: str | None = None
    """A prompt's id, or words of its text."""
    session: str | None = None

    def __post_init__(self) -> None:
        if self.state not in (None, *STATES):
            raise UsageError(
                f"A rollout has no state {self.state!r}.", hint=f"Choose one of: {', '.join(STATES)}."
            )

    @property
    def needs_request(self) -> bool:
        """Whether any condition can be checked only by reading a rollout's request."""
        return bool(self.row or self.prompt or self.session)

    def takes(self, rollout: Rollout) -> bool:
        """Whether a rollout meets the conditions on its state and reward."""
        # `rollouts cancel` ends a rollout as terminated, which is the contract's word.
        states = ("cancelled", "terminated") if self.state == "cancelled" else (self.state,)
        reward = rollout.reward
        return (
            (self.state is None or rollout.state in states)
            and (self.min_reward is None or (reward is not None and reward >= self.min_reward))
            and (self.max_reward is None or (reward is not None and reward <= self.max_reward))
        )

    def takes_subject(self, subject: Subject) -> bool:
        """Whether a rollout's request meets the conditions on its row, prompt and session."""
        row = subject.row or ""
        return (
            (not self.row or self.row in (row, row.rpartition(":")[0]))
            and (not self.prompt or self.prompt == subject.prompt_id or self.prompt in subject.prompt_text)
            and (not self.session or self.session == subject.session)
        )


def newest_rollouts(
    deployment: BaseDeployment, selection: RolloutFilter, limit: int
) -> list[tuple[Rollout, Subject]]:
    """Return the newest `limit` rollouts that meet the conditions, newest first."""
    reader = RolloutReader.of(deployment)
    rollouts = reader.including_newest(limit) if selection == RolloutFilter() else reader.all()
    taken = sorted(filter(selection.takes, rollouts), key=lambda each: -each.created_at)
    if not selection.needs_request:
        taken = taken[:limit]
    by_id = {each.rollout_id: each for each in taken}
    requests = reader.with_bodies(job for _, job in reader.records(Job, set(by_id)))
    subjects = ((by_id.pop(job.rollout_id), Subject.of(json.loads(body or b"{}"))) for job, body in requests)
    matching = (pair for pair in subjects if selection.takes_subject(pair[1]))
    newest = heapq.nlargest(limit, matching, key=lambda pair: pair[0].created_at)
    if not selection.needs_request:
        # A request expires a little before its result.
        newest += [(rollout, Subject()) for rollout in by_id.values()]
    return sorted(newest, key=lambda pair: -pair[0].created_at)
