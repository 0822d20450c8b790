"""How an evaluation looks in a terminal."""

from collections.abc import Sequence

from synth_deploy.cli.output import print_table, say, stderr
from synth_deploy.common.wording import figure, signed
from synth_deploy.search.costs.spending import dollars_text
from synth_deploy.search.findings import Result, recommendation, verdict_text


def show_evaluation(results: Sequence[Result], notes: Sequence[str]) -> None:
    """Print a line for each prompt and model, the revisions that they ran on, and which to choose."""
    objectives = list(dict.fromkeys(name for each in results for name in each["objectives"]))
    headings = ["PROMPT", "MODEL", "REWARD", *objectives, "ROWS", "UNSCORED", "TOKENS", "DOLLARS", "LATENCY"]
    rows = [
        [
            each["prompt"],
            each["model"],
            _reward(each, results),
            *(_objective(each, name, results) for name in objectives),
            f"{each['rows']:,}",
            f"{each['failed_rows']:,}",
            f"{each['tokens']:,}",
            dollars_text(each["dollars"], each["estimated"]),
            None if each["seconds"] is None else f"{each['seconds']:.2f} s",
            _verdict(each),
        ]
        for each in results
    ]
    if len(rows) > 1:
        print_table([*headings, "VERDICT"], rows)
    else:
        print_table(headings, [rows[0][:-1]])
    if revisions := dict.fromkeys(revision for each in results for revision in each["revisions"]):
        say(stderr(), (f"It ran on revision {', '.join(revisions)}.", "dim"))
    if advice := recommendation(results):
        say(stderr(), advice)
    for note in notes:
        say(stderr(), (note, "yellow"))


def _reward(result: Result, results: Sequence[Result]) -> str | None:
    if not result["interval"]:
        return None
    low, high = map(figure, result["interval"])
    return f"{figure(result['reward'], *(each['reward'] for each in results))} ({low} to {high})"


def _objective(result: Result, name: str, results: Sequence[Result]) -> str | None:
    if name not in result["objectives"]:
        return None
    mean = figure(result["objectives"][name], *(each["objectives"].get(name) for each in results))
    return mean + _own_rows(result["objective_rows"][name], result)


def _verdict(result: Result) -> str:
    if result["change"] is None or not result["change_interval"]:
        return result["verdict"]
    low, high = map(signed, result["change_interval"])
    change = f"{signed(result['change'])} ({low} to {high})"
    return f"{verdict_text(result)}: {change}{_own_rows(result['change_rows'], result)}"


def _own_rows(rows: int, result: Result) -> str:
    """Write the rows that a mean covers, unless they are those of its line."""
    return "" if rows == result["rows"] else f" (rows: {rows:,})"
