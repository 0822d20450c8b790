"""What a session's results say of its prompts, whichever service gave them."""

from collections.abc import Mapping
from typing import Any

from synth_deploy.common.errors import SessionError
from synth_deploy.common.wording import mean_text
from synth_deploy.search.shapes import Candidate, Event, Prompt, Results


def curve(results: Results) -> list[tuple[int, float]]:
    """List the best training reward after each generation, with the seed prompt's as generation 0."""
    start = [(0, results["seed_prompt"]["reward"])] if "seed_prompt" in results else []
    return start + [(each["generation"], each["best_reward"]) for each in results.get("history") or []]


def generation_text(event: Event) -> str:
    """Write the line that announces a `generation_complete` event."""
    best = mean_text(event.get("best_reward"), event.get("best_rows"))
    return f"Generation {event.get('generation')}: best reward {best}"


def texts(prompt: Prompt | None) -> Candidate:
    """Return a prompt's modules by name. The hosted service's have none, and are numbered."""
    if prompt is None:
        return {}
    numbered = enumerate(prompt["messages"], 1)
    return prompt.get("candidate") or {
        f"{number}. {each['role']}": each["content"] for number, each in numbered
    }


def best_texts(results: Results) -> Candidate:
    """Return the best prompt's modules, or raise if the session has scored no prompt."""
    if best := texts(results.get("best_prompt")):
        return best
    if "results" in results:
        raise SessionError(
            f"{results['session_id']} is an evaluation, and only a search has a best prompt.",
            hint="Name a session, or the prompt's own file.",
        )
    raise SessionError(
        f"The session {results['session_id']} is {results['status']}, and has scored no prompt."
    )


def front_texts(results: Results, candidate_id: str) -> Candidate:
    """Return the modules of a prompt on the Pareto front."""
    front = {each["candidate_id"]: each["candidate"] for each in results.get("pareto_front", [])}
    if candidate_id not in front:
        raise SessionError(
            f"The session's Pareto front has no prompt {candidate_id!r:.80}.",
            hint=f"It has: {', '.join(front)}." if front else "Leave --candidate out.",
        )
    return front[candidate_id]


def training_rows(results: Mapping[str, Any]) -> int:
    """Count the rows that the best prompt's training reward covers. 0 if the results do not say."""
    return sum(each["best_reward"] is not None for each in results.get("train", []))
