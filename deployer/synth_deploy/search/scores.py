"""Reads what a session needs from a rollout's result."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.masking import masked
from synth_deploy.contract.model_calls import calls_of
from synth_deploy.contract.rollouts import objectives_of, reward_of, seconds_of
from synth_deploy.search.costs.prices import tokens_in
from synth_deploy.search.costs.spending import rollout_usage
from synth_deploy.search.excerpts import excerpt
from synth_deploy.search.journal import Details, Score

MODULE_FEEDBACK = "Feedback for "
"""With a module's name, the heading of the feedback that only that module's proposer reads."""
_FEEDBACK_CHARACTERS = 4000
_MOST_NAMED = 8


def read_result(result: Json, policy: Json, rollout_id: str, waited: float | None) -> tuple[Score, Details]:
    """Split a result into its score and its bulky details."""
    status, reward = result.get("status", "completed"), reward_of(result)
    usage = rollout_usage(result, policy)
    facts: Json = {
        "tokens": tokens_in(usage),
        "revision": section(result, "synth_deploy").get("revision"),
        "rollout_id": rollout_id,
        "usage": usage,
        "seconds": seconds_of(result) or waited,
    }
    if status != "completed" or reward is None:
        cause = "Its result has no finite reward." if status == "completed" else f"It ended {status}."
        error = masked(str(result.get("status_detail") or cause))[-_FEEDBACK_CHARACTERS:]
        return Score(None, error, **facts), Details({}, calls_of(result))
    objectives = objectives_of(result)
    score = Score(
        float(reward),
        objectives={name: value for name, value in objectives.items() if value is not None},
        unread_objectives=[name for name, value in objectives.items() if value is None],
        **facts,
    )
    return score, Details(_feedback(result), calls_of(result))


def unread_objective_notes(scores: Iterable[Score]) -> Iterator[str]:
    """Yield a note that names the objectives which some of these results gave no number for, if any."""
    if counts := Counter(name for each in scores for name in each.unread_objectives):
        named = ", ".join(f"{name!r:.80} ({count:,})" for name, count in counts.most_common(_MOST_NAMED))
        named += f" and {len(counts) - _MOST_NAMED:,} more" if len(counts) > _MOST_NAMED else ""
        yield f"Objectives that were no finite number and count in no mean, with their rollouts: {named}."


def _feedback(result: Json) -> dict[str, str]:
    """Return a rollout's output, trace and feedback by heading, shortened and with secrets hidden."""
    details = section(section(result, "reward_info"), "details")
    said = result.get("actionable_side_info") or result.get("feedback")
    by_module = section(section(result, "actionable_side_info"), "by_module")
    if by_module:
        said = {name: each for name, each in result["actionable_side_info"].items() if name != "by_module"}
    parts = {
        "Output": result.get("summary"),
        "Trace": result.get("trace"),
        "Reward details": {name: value for name, value in details.items() if name != "objective"},
        "Rationale": [
            each["rationale"] for each in _objects(result.get("objective_scores")) if each.get("rationale")
        ],
        "Feedback": said,
        **{MODULE_FEEDBACK + module: each for module, each in by_module.items()},
    }
    texts = {
        name: excerpt(part, _FEEDBACK_CHARACTERS, without_bookkeeping=name == "Trace")
        for name, part in parts.items()
    }
    return {name: masked(text) for name, text in texts.items() if text}


def _objects(listed: Any) -> list[Json]:
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
