"""What a report says. Sessions and evaluations both fill in this one shape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from synth_deploy.common.wording import mean_text
from synth_deploy.contract.json_values import Json
from synth_deploy.search.costs.spending import dollars_text
from synth_deploy.search.journal import Details, Score
from synth_deploy.search.shapes import Candidate

Tone = Literal["good", "bad", "plain"]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Sequence[float] | None = None


@dataclass(frozen=True)
class Line:
    """One of the prompts that are compared. Each later one is measured against the first."""

    name: str
    reward: Estimate | None
    facts: Sequence[str] = ()
    change: Estimate | None = None
    verdict: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Row:
    """One of the task's rows, with each compared prompt's rollouts on it."""

    id: str
    group: str
    """Such as `Held out`. Groups are listed in the order of their first rows."""
    content: Json
    rollouts: Sequence[Sequence[Score]]
    """For each line, one for each repeat. A line that did not run on the row has none."""


@dataclass(frozen=True)
class Failure:
    """A row on which a prompt fell short, as the proposer read it."""

    row: str
    input: str
    feedback: str


@dataclass(frozen=True)
class ReportedPrompt:
    """A prompt as the page shows it."""

    id: str
    name: str
    texts: Candidate
    parents: Sequence[str] = ()
    """Ids of other prompts. Its text is shown as changes to the first."""
    facts: Sequence[str] = ()
    failures: Sequence[Failure] = ()
    """Some of those that it was written from."""
    failure_count: int = 0


@dataclass(frozen=True)
class Point:
    """The moment at which a prompt became the best so far."""

    at: int
    reward: float
    label: str = ""


@dataclass(frozen=True)
class Chart:
    """The best prompt's reward as a session went on."""

    title: str
    axis: str
    points: Sequence[Point]
    end: int


@dataclass(frozen=True)
class Report:
    """All that the page shows."""

    task: str
    about: Sequence[str]
    headline: str
    tone: Tone
    summary: str
    notes: Sequence[str]
    scored_on: str
    lines: Sequence[Line]
    rows: Sequence[Row]
    prompts: Sequence[ReportedPrompt]
    """Those that are shown open."""
    totals: Mapping[str, str]
    costs: Sequence[Mapping[str, str]]
    """The lines of a table, by heading."""
    steps: Sequence[ReportedPrompt] = ()
    """The prompts that lead from the seed prompt to the best one."""
    other_prompts: Sequence[ReportedPrompt] = ()
    chart: Chart | None = None

    @property
    def prompts_by_id(self) -> dict[str, ReportedPrompt]:
        return {each.id: each for each in (*self.prompts, *self.steps, *self.other_prompts)}

    @property
    def labels(self) -> list[str]:
        """What heads each line's column: its name or, if the names would not fit, its number."""
        names = [line.name for line in self.lines]
        fit = len(names) <= 3 and all(len(name) <= 12 for name in names)
        return names if fit else [f"#{number}" for number in range(1, len(names) + 1)]


def moment(written: str) -> str:
    """Write a time that is given in ISO 8601 as people write it."""
    return f"{datetime.fromisoformat(written).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def mean_fact(name: str, value: float | None, rows: int, all_rows: int) -> str:
    """Write an objective's mean for a line, with its own count of rows where that is not the line's."""
    if name == "dollars":
        return "cost unknown" if value is None else f"{dollars_text(value)} a row"
    return f"{name} {mean_text(value, None if rows == all_rows else rows)}"


def feedback_of(score: Score, details: Details, fields: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield what the task said of a rollout, by heading, less the row's `fields`, which the page shows."""
    if score.reward is None:
        yield "Error", score.error
    quoted = {f"{name}: {text}" for name, text in fields.items()}
    for heading, text in reversed(details.feedback.items()):
        if rest := "\n".join(line for line in text.split("\n") if line not in quoted):
            yield heading, rest.removeprefix(f"{heading.lower()}: ")


def why_cost_is_unknown(*, has_tokens: bool) -> str:
    """Say why a cost is unknown, and what to do about it."""
    if has_tokens:
        return "The cost is unknown, because a model has no known price. Give one with --price MODEL=IN,OUT."
    return "The cost is unknown, because the task's results have no token counts. Return `usage` with them."
