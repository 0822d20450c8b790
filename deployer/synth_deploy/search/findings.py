"""What an evaluation finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from synth_deploy.contract.json_values import Json
from synth_deploy.search.journal import Score
from synth_deploy.search.shapes import Candidate

Verdict = Literal["baseline", "better", "worse", "no real difference", "not measured"]
BLOCKED = "blocked by failed rollouts"
NOT_RUN = Score(None, "It was not run: the cost limit was reached.")
Scores = dict[str, list[Score]]
"""By row, one for each repeat."""


class Result(TypedDict):
    """One prompt with one model: a line of the table, and a member of `results` in `--json`."""

    prompt: str
    """As the user named it: `seed`, a file or a session's id."""
    model: str
    candidate: Candidate
    reward: float | None
    """The mean over the rows that have a result. A row's repeats are averaged first."""
    interval: list[float] | None
    """The 95% interval of that mean."""
    rows: int
    """Rows that have a result."""
    failed_rows: int
    """Rows that have none: their rollouts failed, or the cost limit kept them from running."""
    rollouts: int
    failed_rollouts: int
    objectives: dict[str, float]
    """The means of the task's other objectives."""
    objective_rows: dict[str, int]
    """The rows that each of those means covers."""
    tokens: int
    dollars: float | None
    """None if the cost is unknown."""
    estimated: bool
    """True if some calls gave no token counts, so that theirs were estimated."""
    seconds: float | None
    """The median time of a rollout."""
    verdict: Verdict
    """Against the first result, whose own verdict is `baseline`."""
    change: float | None
    """The mean change from the first result, on the rows where both have one."""
    change_interval: list[float] | None
    change_rows: int
    is_best: bool
    """Whether it has the highest reward of several results."""
    is_cheapest: bool
    """Whether its rollouts cost least, of several results that are not really worse than the best."""
    revisions: list[str]
    """Those of the deployment that its rollouts ran on."""


@dataclass(frozen=True)
class Findings:
    """An evaluation's results, with every row and rollout that its report shows."""

    evaluation_id: str
    task: str
    """The deployment's name, or the URL without its key."""
    split: str
    results: list[Result]
    inputs: dict[str, Json]
    """Each row's content, by the row's id and in the split's order."""
    rollouts: list[Scores]
    """For each of `results`."""
    notes: list[str]
    """What the reader should know, such as why rows have no result."""


def dollars_for_a_rollout(result: Result) -> float | None:
    """Return a result's cost divided by its rollouts that have a reward, or None if that is unknown."""
    scored = result["rollouts"] - result["failed_rollouts"]
    return result["dollars"] / scored if result["dollars"] is not None and scored else None


def verdict_text(result: Result) -> str:
    """Write a result's verdict. Where its interval is clear of zero and that is no verdict, say why."""
    low, high = result["change_interval"] or (0, 0)
    return (
        BLOCKED if result["verdict"] == "no real difference" and not low <= 0 <= high else result["verdict"]
    )


def result_name(result: Result, results: Sequence[Result]) -> str:
    """Name a result by whatever tells it from the others: its prompt, its model or both."""
    by_prompt, by_model = (len({each[part] for each in results}) > 1 for part in ("prompt", "model"))
    if by_prompt and by_model:
        return f"{result['prompt']} with {result['model']}"
    return result["model"] if by_model else result["prompt"]


def recommendation(results: Sequence[Result]) -> str:
    """Write which result is the best, and which is the cheapest that is no worse. Empty for a single one."""
    best = next((each for each in results if each["is_best"]), None)
    cheapest = next((each for each in results if each["is_cheapest"]), None)
    if best is None:
        return ""
    has_failures = any(each["failed_rows"] for each in results)
    caveat = ", with failed rows counted as the lowest reward," if has_failures else ""
    opening = f"{result_name(best, results)}{caveat} scores highest"
    if cheapest is None:
        return f"{opening}."
    if cheapest is best:
        return f"{opening}, and nothing cheaper is as good."
    return f"{opening}. {result_name(cheapest, results)} is the cheapest that is not really worse."
