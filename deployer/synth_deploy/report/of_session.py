"""The report of a session. The hosted service gives only a best prompt and a curve, so parts may be empty."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from synth_deploy.common.errors import SessionError
from synth_deploy.common.wording import count_text, mean_text, signed
from synth_deploy.report.content import (
    Chart,
    Estimate,
    Failure,
    Line,
    Point,
    Report,
    ReportedPrompt,
    Row,
    Tone,
    feedback_of,
    mean_fact,
    moment,
    why_cost_is_unknown,
)
from synth_deploy.search.costs.spending import cost_text, dollars_text
from synth_deploy.search.excerpts import cut, field_texts
from synth_deploy.search.findings import BLOCKED
from synth_deploy.search.journal import JournalReader, candidate_id, rollout_key
from synth_deploy.search.plan import Plan
from synth_deploy.search.prompts import Prompts, ScoredPrompt
from synth_deploy.search.results import curve, texts
from synth_deploy.search.rows import row_content
from synth_deploy.search.shapes import Candidate, Comparison, Results, RowRewards, SessionUsage, Status
from synth_deploy.search.statistics import mean_interval, paired_test

_NAMES = ("Seed prompt", "Best prompt")
_FAILURES_SHOWN, _FAILURE_CHARACTERS = 10, 300


def session_report(status: Status, results: Results, journal: JournalReader | None) -> Report:
    """Gather what a session's report shows. The hosted service gives no journal."""
    if not results.get("best_prompt"):
        raise SessionError(
            f"The session {status['session_id']} is {status['status']}, and has scored no prompt.",
            detail=status.get("detail") or "",
            hint=status.get("hint") or "",
        )
    seed, best = texts(results.get("seed_prompt")), texts(results["best_prompt"])
    compared = {"Seed prompt": seed} if seed == best else {"Seed prompt": seed, "Best prompt": best}
    heldout, usage = results.get("heldout"), results.get("usage")
    measured = heldout if heldout and heldout["rows"] else None
    story = _Story(journal) if journal else None
    headline, tone = _headline(status, heldout)
    about = [f"{status.get('algorithm', '').upper()} session".strip(), status["session_id"], status["status"]]
    about += [f"revision {each}" for each in results.get("revisions", [])]
    notes = [*filter(None, [status.get("detail")]), *results.get("notes", [])]
    models = usage["cost"]["task"] + usage["cost"]["proposer"] if usage else []
    notes += {
        why_cost_is_unknown(has_tokens=bool(each["input_tokens"])): None
        for each in models
        if each["dollars"] is None
    }
    return Report(
        task=status.get("deployment") or status.get("container_url") or status["session_id"],
        about=about + ([moment(status["created_at"])] if journal else []),
        headline=headline,
        tone=tone,
        summary=heldout["summary"]
        if heldout
        else "The best prompt has not been compared with the seed prompt on held-out rows.",
        notes=notes,
        scored_on=count_text(measured["rows"], "held-out row") if measured else "the training rows",
        lines=(_heldout_lines(measured, tone) if measured else _training_lines(results))[: len(compared)],
        rows=list(_rows(results, journal, [*compared.values()])) if journal else [],
        prompts=[
            ReportedPrompt(name.split()[0].lower(), name, candidate, ["seed"] if place and seed else [])
            for place, (name, candidate) in enumerate(compared.items())
            if candidate
        ],
        totals=_totals(usage) if usage else {},
        costs=_costs(usage) if usage else [],
        steps=story.steps(best) if story else [],
        other_prompts=story.other_prompts(best) if story else [],
        chart=story.chart(usage["rollouts"] if usage else 0) if story else _hosted_chart(results),
    )


def _headline(status: Status, heldout: Comparison | None) -> tuple[str, Tone]:
    """Write the page's title and choose its colour, from the verdict or else the status."""
    if not heldout:
        return f"The session is {status['status']}", "bad" if status["status"] == "failed" else "plain"
    if heldout["verdict"] == "gain":
        return "The best prompt beats the seed prompt", "good"
    if heldout["verdict"] == "not measured":
        return "The best prompt is untested", "plain"
    if heldout["interval"][1] < 0:
        return "The search made the prompt worse", "bad"
    return "The search found no real gain", "plain"


def _heldout_lines(heldout: Comparison, tone: Tone) -> list[Line]:
    """Make the lines that compare the seed prompt with the best one on the held-out rows."""
    before, after = _shared_rewards(heldout["by_row"])
    return [
        Line(
            "Seed prompt",
            Estimate(heldout["seed_reward"], mean_interval(before)),
            _objective_facts(heldout, "seed"),
            verdict="baseline",
        ),
        Line(
            "Best prompt",
            Estimate(heldout["best_reward"], mean_interval(after)),
            _objective_facts(heldout, "best"),
            change=Estimate(heldout["gain"], heldout["interval"]),
            verdict={
                "good": "better",
                "bad": "worse",
                "plain": BLOCKED if heldout["interval"][0] > 0 else "no real difference",
            }[tone],
            tone=tone,
        ),
    ]


def _shared_rewards(rows: Sequence[RowRewards]) -> list[Sequence[float]]:
    """Return the seed prompt's rewards and the best one's, on the rows where both have one, if any."""
    pairs = ((each["seed_reward"], each["best_reward"]) for each in rows)
    return list(zip(*(pair for pair in pairs if None not in pair), strict=True))


def _objective_facts(heldout: Comparison, side: Literal["seed", "best"]) -> list[str]:
    """Write one prompt's rows, and its objectives and cost by row."""
    facts = [count_text(heldout["rows"], "row")]
    for name, each in heldout.get("objectives", {}).items():
        rows = each["seed_rows"] if side == "seed" else each["best_rows"]
        if name not in ("seconds", "prompt_chars"):
            facts.append(mean_fact(name, each[side], rows, heldout["rows"]))
    return facts


def _training_lines(results: Results) -> list[Line]:
    """Compare the prompts on the training rows that both have run on. An interval would mislead there."""
    if shared := _shared_rewards(results.get("train", [])):
        return [
            Line(name, Estimate(fmean(rewards)), [count_text(len(rewards), "row")])
            for name, rewards in zip(_NAMES, shared, strict=True)
        ]
    rows = {each["candidate_id"]: each["rows"] for each in results.get("prompts", [])}
    lines = []
    for name, prompt in zip(_NAMES, (results.get("seed_prompt"), results["best_prompt"]), strict=True):
        if prompt:
            own = rows.get(candidate_id(texts(prompt)))
            lines.append(
                Line(
                    name, Estimate(prompt["reward"]), [f"{count_text(own, 'row')} of its own"] if own else []
                )
            )
    return lines


def _rows(results: Results, journal: JournalReader, candidates: Sequence[Candidate]) -> Iterator[Row]:
    """Yield the held-out rows and then the training rows, with these prompts' rollouts."""
    heldout = results["heldout"]["by_row"] if "heldout" in results else []
    for group, listed in (("Held out", heldout), ("Training", results.get("train", []))):
        for row in sorted((each["task_id"] for each in listed), key=lambda row: (len(row), row)):
            scores = [journal.score(rollout_key(each, row)) for each in candidates]
            yield Row(
                row, group, row_content(journal.task.rows[row]), [[each] if each else [] for each in scores]
            )


class _Story:
    """Tells from a session's journal how the search got from the seed prompt to the best one."""

    def __init__(self, journal: JournalReader) -> None:
        self._prompts = Prompts(Plan.read(journal.plan), journal)
        self._generations = [each for each in journal.generations if each.best]
        self._rows = journal.task.rows
        self._numbers = {prompt: number for number, prompt in enumerate(self._prompts)}

    def steps(self, best: Candidate) -> list[ReportedPrompt]:
        """Report the best prompt's ancestors and itself, each with the failures that it was written from."""
        return [
            replace(
                self._reported(each), failures=self._failures(each), failure_count=len(each.origin.failures)
            )
            for each in self._ancestry(best)
        ]

    def other_prompts(self, best: Candidate) -> list[ReportedPrompt]:
        ancestry = self._ancestry(best)
        return [self._reported(each) for each in self._prompts if each not in ancestry]

    def chart(self, spent: int) -> Chart:
        """Draw the best prompt's reward against rollouts. Older releases did not record those."""
        by_rollouts = all(each.rollouts is not None for each in self._generations)
        leader = self._prompts.seed
        points = [Point(0, leader.mean or 0, "seed")]
        for generation in self._generations:
            if generation.best != leader.id:
                leader = self._prompts.by_id[str(generation.best)]
                at = generation.rollouts if by_rollouts else generation.number
                points.append(Point(at or 0, leader.mean or 0, str(self._numbers[leader])))
        title = (
            "The best prompt so far, by its number. Each mean is on that prompt's own training rows, "
            "so the line can fall though the prompt won its race."
        )
        return Chart(
            title,
            "rollouts spent" if by_rollouts else "generation",
            points,
            spent if by_rollouts else len(self._generations),
        )

    def _ancestry(self, best: Candidate) -> list[ScoredPrompt]:
        found = [self._prompts.by_id.get(candidate_id(best), self._prompts.seed)]
        while parent := self._parent(found[0]):
            found.insert(0, parent)
        return found

    def _parent(self, prompt: ScoredPrompt) -> ScoredPrompt | None:
        return self._prompts.by_id[prompt.origin.parents[0]] if prompt.origin.parents else None

    def _reported(self, prompt: ScoredPrompt) -> ReportedPrompt:
        """Describe a prompt by its own score, and by its change from its parent."""
        facts = []
        if prompt.mean is not None:
            facts.append(mean_text(prompt.mean, len(prompt.scores) - len(prompt.failures)))
        if (parent := self._parent(prompt)) and (test := paired_test(parent.rewards, prompt.rewards)):
            facts.append(f"{signed(test.gain)} over its parent on the {test.rows:,} that both ran on")
        if prompt.failures:
            facts.append(f"{count_text(len(prompt.failures), 'row')} without a result")
        if prompt.origin.generation:
            facts.append(f"generation {prompt.origin.generation}")
        name = f"Prompt {self._numbers[prompt]}" if self._numbers[prompt] else "Seed prompt"
        return ReportedPrompt(prompt.id, name, prompt.candidate, prompt.origin.parents, facts)

    def _failures(self, prompt: ScoredPrompt) -> list[Failure]:
        """Return the first of the parent's failures that the proposer read to write a prompt."""
        scores = parent.scores if (parent := self._parent(prompt)) else {}
        failures = []
        for row in [row for row in prompt.origin.failures if row in scores][:_FAILURES_SHOWN]:
            score, fields = scores[row], field_texts(row_content(self._rows[row]), _FAILURE_CHARACTERS)
            said = score.cause or " ".join(text for _, text in feedback_of(score, score.details(), fields))
            failures.append(Failure(row, " · ".join(fields.values()), cut(said, _FAILURE_CHARACTERS)))
        return failures


def _hosted_chart(results: Results) -> Chart | None:
    points = [Point(generation, reward) for generation, reward in curve(results)]
    return Chart("Best reward in training", "generation", points, points[-1].at) if points else None


def _totals(usage: SessionUsage) -> dict[str, str]:
    """Write the session's totals, by their labels."""
    return {
        "Cost": cost_text(usage["cost"])
        + (f" of {dollars_text(usage['max_cost'])}" if usage["max_cost"] else ""),
        "Rollouts": f"{usage['rollouts']:,}" + (f" of {most:,}" if (most := usage["max_rollouts"]) else ""),
        "Without a result": f"{usage['failed_rollouts']:,}",
        "Tokens": f"{usage['policy_tokens'] + usage['proposer_tokens']:,}",
    }


def _costs(usage: SessionUsage) -> list[dict[str, str]]:
    """Write a line of the cost table for each model."""
    return [
        {
            "Model": f"{each['model']}, {caller}",
            "Calls": f"{each['calls']:,}",
            "Tokens in": f"{each['input_tokens']:,}",
            "Tokens out": f"{each['output_tokens']:,}",
            "Dollars": cost_text(each),
        }
        for caller, models in (("task", usage["cost"]["task"]), ("proposer", usage["cost"]["proposer"]))
        for each in models
    ]
