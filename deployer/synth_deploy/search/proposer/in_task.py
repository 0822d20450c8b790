"""Asks the proposer that a DSPy or gepa script has chosen. It runs in the task, as a rollout without a row.

So it may be any model or function, the runner needs no key, and its calls are counted like the task's.
"""

import random
from typing import Any

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.client import TaskClient, rollout_route
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.model_calls import PROVIDER_FAULTS, provider_fault, usage_of
from synth_deploy.search.costs.prices import tokens_in
from synth_deploy.search.delivery import Delivery
from synth_deploy.search.journal import Journal, PauseError
from synth_deploy.search.proposer.chat import Completion
from synth_deploy.search.proposer.questions import Rewrite, fenced

_ROWS_OF_FEEDBACK = 8


class TaskProposer:
    """Has the task rewrite a module. Safe to share among threads."""

    finds_lost_replies = True

    def __init__(self, client: TaskClient, journal: Journal) -> None:
        self._client = client
        self._journal = journal
        ours = section(client.task_info(), "synth_deploy")
        if "proposes_from_feedback" not in ours:
            raise SessionError(
                "Only a DSPy or gepa script has a proposer of its own.",
                hint="Name one with --proposer-model.",
            )
        self._wants_feedback = ours["proposes_from_feedback"]
        """Whether it is a function of the rollouts' feedback, and not a model that answers a question."""

    def __call__(self, question: str, rewrite: Rewrite, key: str) -> Completion:
        rollout_id, delivery = f"{self._journal.session_id}-{key}", Delivery(self._client, self._journal)
        if not (result := delivery.collect(rollout_id)):  # A run that was killed may have sent it.
            asked = {"feedback": self._feedback(rewrite)} if self._wants_feedback else {"question": question}
            request = {"proposal": {"module": rewrite.module, **asked}, "candidate": rewrite.parent.candidate}
            self._client.read("/rollout", request | {"rollout_id": rollout_id, "submission_mode": "async"})
            result = delivery.collect(rollout_id) or {}
        if result.get("status") != "completed":
            paid = [each for each in usage_of(result) if tokens_in([each])]  # A refused call shows no price.
            return Completion("", "error", paid, _error_of(result))
        text = result["proposal"]
        return Completion(fenced(text) if self._wants_feedback else text, None, usage_of(result))

    def _feedback(self, rewrite: Rewrite) -> list[Any]:
        """Fetch the module's feedback, as the script wrote it, for some of the parent's worst rows."""
        scores = [each for each in rewrite.parent.scores.values() if each.reward is not None]
        random.shuffle(scores)  # Two proposals for one parent would otherwise be the same.
        records = []
        for score in sorted(scores, key=lambda each: each.reward or 0)[:_ROWS_OF_FEEDBACK]:
            if (answer := self._client.send(rollout_route(str(score.rollout_id)))).is_success:
                by_module = section(section(answer.json(), "actionable_side_info"), "by_module")
                records += by_module.get(rewrite.module, [])
        return records


def _error_of(failed: Json) -> SessionError:
    """Return the error for a proposal's rollout that failed. The provider's fault only pauses the session."""
    detail = str(failed.get("status_detail") or "")
    if fault := provider_fault(failed):
        cause, remedy = PROVIDER_FAULTS[fault]
        return PauseError(cause, hint=remedy, detail=detail)
    hint = "Fix it, or name another with --proposer-model."
    return SessionError("The script's proposer failed.", detail=detail, hint=hint)
