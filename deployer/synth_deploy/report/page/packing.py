"""Packs a report's rows as JSON for the page's script.

A text is stored once and referred to by its number. So a prompt that stands in 5,000 transcripts takes its
room once, and a search reads it once.
"""

from synth_deploy.common.wording import figure
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.model_calls import call_facts, conversation
from synth_deploy.report.content import Report, Row, feedback_of
from synth_deploy.search.excerpts import field_texts
from synth_deploy.search.findings import NOT_RUN
from synth_deploy.search.journal import Details, Score

_ROW_CHARACTERS = 50_000
_MOST_CHARACTERS = 12_000_000
"""Past this, rollouts have no transcript or feedback, so that any browser can open the page."""
_LEFT_OUT = Details(
    {"Left out": "This report is full. `synth-deploy rollouts NAME show ID` has the details."}
)


def pack(report: Report) -> Json:
    """Pack the rows. The worst are packed first, so that they keep their details in a very large report."""
    texts = _Texts()
    packed = {
        place: _row(row, texts)
        for place, row in sorted(enumerate(report.rows), key=lambda pair: _lowest(pair[1]))
    }
    return {
        "names": [line.name for line in report.lines],
        "labels": report.labels,
        "rows": [packed[place] for place in sorted(packed)],
        "prompts": {each.id: [*each.texts.values()] for each in report.prompts_by_id.values()},
        "compared": [each.id for each in report.prompts],
        "texts": list(texts.numbers),
    }


class _Texts:
    """Numbers each distinct text, and counts their characters."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.characters = 0

    def __call__(self, text: str) -> int:
        if text not in self.numbers:
            self.numbers[text] = len(self.numbers)
            self.characters += len(text)
        return self.numbers[text]


def _lowest(row: Row) -> float:
    """Return a row's lowest reward. A failure is lower than any."""
    rewards = [each.reward for repeats in row.rollouts for each in repeats]
    return min((float("-inf") if each is None else each for each in rewards), default=0)


def _row(row: Row, number: _Texts) -> Json:
    """Pack a row's input and its rollouts."""
    fields = field_texts(row.content, _ROW_CHARACTERS)
    return {
        "id": number(row.id),
        "group": row.group,
        "input": [[number(name), number(text)] for name, text in fields.items()],
        "lines": [
            [_rollout(each, fields, number) for each in repeats if each is not NOT_RUN]
            for repeats in row.rollouts
        ],
    }


def _rollout(score: Score, fields: dict[str, str], number: _Texts) -> Json:
    """Pack a rollout's reward, feedback and transcript."""
    details = score.details() if number.characters < _MOST_CHARACTERS else _LEFT_OUT
    facts = [
        f"{name} {figure(value)}" for name, value in score.objectives.items() if name != "outcome_reward"
    ]
    facts += [f"{score.tokens:,} tokens"] if score.tokens else []
    facts += [f"{score.seconds:.2f} s"] if score.seconds is not None else []
    return {
        "reward": score.reward,
        "id": number(score.rollout_id or ""),
        "facts": number(" · ".join(facts)),
        "said": [[number(heading), number(text)] for heading, text in feedback_of(score, details, fields)],
        "calls": [
            [
                number(" · ".join([call["model"], *call_facts(call)])),
                [[number(each["role"]), number(each["content"])] for each in messages],
            ]
            for call, messages in conversation(details.transcript)
        ],
    }
