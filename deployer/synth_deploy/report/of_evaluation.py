"""The report of an evaluation."""

from collections import Counter
from collections.abc import Sequence

from synth_deploy.common.wording import count_text, figure
from synth_deploy.report.content import (
    Estimate,
    Line,
    Report,
    ReportedPrompt,
    Row,
    Tone,
    mean_fact,
    moment,
    why_cost_is_unknown,
)
from synth_deploy.search.costs.prices import total
from synth_deploy.search.costs.spending import dollars_text
from synth_deploy.search.findings import (
    BLOCKED,
    NOT_RUN,
    Findings,
    Result,
    dollars_for_a_rollout,
    recommendation,
    result_name,
    verdict_text,
)
from synth_deploy.search.journal import candidate_id

_TONES: dict[str, Tone] = {"worse": "bad", "better": "good"}
_SENTENCES = {
    "better": "{} is better than {}",
    "worse": "{} is worse than {}",
    "no real difference": "No real difference between {1} and {0}",
    BLOCKED: "Failed rollouts block the verdict on {}",
    "not measured": "{} could not be compared with {}",
}


def evaluation_report(findings: Findings, ran_at: str) -> Report:
    """Gather what an evaluation's report shows. `ran_at` is in ISO 8601."""
    results = findings.results
    lines = [_line(each, results) for each in results]
    headline, tone = _headline(lines)
    repeats = results[0]["rollouts"] // max(len(findings.inputs), 1)
    rows = count_text(len(findings.inputs), f"{findings.split!r} row")
    unknown_costs = (
        why_cost_is_unknown(has_tokens=bool(each["tokens"])) for each in results if each["dollars"] is None
    )
    revisions = dict.fromkeys(f"revision {each}" for result in results for each in result["revisions"])
    return Report(
        task=findings.task,
        about=["Evaluation", findings.evaluation_id, *revisions, moment(ran_at)],
        headline=headline,
        tone=tone,
        summary=recommendation(results),
        notes=[*findings.notes, *dict.fromkeys(unknown_costs)],
        scored_on=rows + (f", each run {repeats} times" if repeats > 1 else ""),
        lines=lines,
        rows=[
            Row(row, findings.split, content, [scores[row] for scores in findings.rollouts])
            for row, content in findings.inputs.items()
        ],
        prompts=_prompts(results),
        totals=_totals(findings),
        costs=[
            {
                "Prompt": line.name,
                "Median time": "-" if each["seconds"] is None else f"{each['seconds']:.2f} s",
                "Tokens": f"{each['tokens']:,}",
                "Dollars": dollars_text(each["dollars"], each["estimated"]),
            }
            for line, each in zip(lines, results, strict=True)
        ],
    )


def _totals(findings: Findings) -> dict[str, str]:
    """Add up what was spent. Lines with the same prompt and model share their rollouts, and count once."""
    lines = {(candidate_id(each["candidate"]), each["model"]): n for n, each in enumerate(findings.results)}
    results = [findings.results[n] for n in lines.values()]
    asked = [each for n in lines.values() for repeats in findings.rollouts[n].values() for each in repeats]
    ran = [each for each in asked if each is not NOT_RUN]
    dollars = total(each["dollars"] for each in results)
    return {
        "Cost": dollars_text(dollars, any(each["estimated"] for each in results)),
        "Rollouts": f"{len(ran):,}" + (f" of {len(asked):,}" if len(ran) < len(asked) else ""),
        "Without a result": f"{sum(each.reward is None for each in ran):,}",
        "Tokens": f"{sum(each.tokens for each in ran):,}",
    }


def _line(result: Result, results: Sequence[Result]) -> Line:
    """Turn a result into a line of the scores."""
    name = result_name(result, results)
    unsaid = [part for part in (result["prompt"], result["model"]) if part not in name.split(" with ")]
    failed = [f"{result['failed_rows']:,} without a result"] if result["failed_rows"] else []
    objectives = [
        mean_fact(objective, mean, result["objective_rows"][objective], result["rows"])
        for objective, mean in result["objectives"].items()
    ]
    cost = mean_fact("dollars", dollars_for_a_rollout(result), result["rows"], result["rows"])
    reward, change = result["reward"], result["change"]
    is_on_fewer = change is not None and result["change_rows"] != result["rows"]
    compared = [f"compared on {result['change_rows']:,}"] if is_on_fewer else []
    return Line(
        name,
        reward=None if reward is None else Estimate(reward, result["interval"]),
        facts=[*unsaid, count_text(result["rows"], "row"), *failed, *compared, *objectives, cost],
        change=None if change is None else Estimate(change, result["change_interval"]),
        verdict=verdict_text(result),
        tone=_TONES.get(result["verdict"], "plain"),
    )


def _headline(lines: Sequence[Line]) -> tuple[str, Tone]:
    """Write the page's title and choose its colour, from the lines' verdicts."""
    first, *later = lines
    if not first.reward:
        return f"{first.name} has no result", "bad"
    if not later:
        return f"{first.name} scores {figure(first.reward.value)}", "plain"
    tone: Tone = next(
        (_TONES[each] for each in _TONES if any(line.verdict == each for line in later)), "plain"
    )
    if len(later) == 1:
        return _SENTENCES[later[0].verdict].format(later[0].name, first.name), tone
    verdicts = Counter(each.verdict.replace("no real", "with no real") for each in later)
    return "Against the first: " + ", ".join(f"{count} {each}" for each, count in verdicts.items()), tone


def _prompts(results: Sequence[Result]) -> list[ReportedPrompt]:
    """List the prompts that were scored, each to be shown as changes to the first."""
    texts = {each["prompt"]: each["candidate"] for each in results}
    return [
        ReportedPrompt(f"given-{place}", name, candidate, parents=["given-0"] if place else [])
        for place, (name, candidate) in enumerate(texts.items())
    ]
