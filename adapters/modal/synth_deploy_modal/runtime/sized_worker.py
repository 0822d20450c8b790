"""A revision's worker app, with the slots, containers and timeout that the revision gives it."""

import math
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import modal

from synth_deploy.contract.limits import START_SECONDS
from synth_deploy.runtime.deployment import Revision
from synth_deploy_modal.runtime.layout import Location

Function: TypeAlias = "modal.Function[..., Any, Any]"

LONGEST_INPUT_SECONDS = 86_400
# Around each attempt: a lost worker's lease, the backoff, the task's import and storing the result.
ATTEMPT_OVERHEAD_SECONDS = START_SECONDS + 120


@dataclass(frozen=True)
class SizedWorker:
    """Revisions that differ only in their code are equal here, and so share warm containers."""

    app: str
    app_id: str
    slots: int
    workers: int
    timeout: int

    @classmethod
    def of(cls, revision: Revision) -> Self:
        location = Location(**revision.placement)
        return cls.at(location.app, location.app_id, revision)

    @classmethod
    def at(cls, app: str, app_id: str, revision: Revision) -> Self:
        seconds = math.ceil(revision.attempts * (revision.timeout + ATTEMPT_OVERHEAD_SECONDS))
        timeout = min(seconds, LONGEST_INPUT_SECONDS)
        return cls(app, app_id, revision.slots, revision.workers, timeout)

    def rollouts(self) -> Function:
        """Modal itself keeps to slots x workers. As a variant, a new size needs no deploy."""
        function = modal.Function.from_name(self.app, "rollouts").with_concurrency(max_inputs=self.slots)
        return function.with_options(max_containers=self.workers, timeout=self.timeout)

    def calls(self) -> Function:
        return modal.Function.from_name(self.app, "calls")
