"""An evaluation's work: run a fixed list of rollouts, and sum up their scores."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Self

from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.model_calls import summed
from synth_deploy.contract.rollouts import rollout_request
from synth_deploy.search.costs.budget import Budget
from synth_deploy.search.costs.prices import PriceList
from synth_deploy.search.costs.spending import ESTIMATE_NOTE
from synth_deploy.search.entry import Connect
from synth_deploy.search.estimate import other_models
from synth_deploy.search.findings import NOT_RUN, Findings, Result, Scores, Verdict, dollars_for_a_rollout
from synth_deploy.search.journal import Journal, JournalReader, Score, revisions_of, rollout_key
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.rollouts import PATIENCE_SECONDS, RolloutQueue, RolloutRunner
from synth_deploy.search.rows import row_content, shuffled
from synth_deploy.search.scores import unread_objective_notes
from synth_deploy.search.shapes import Candidate
from synth_deploy.search.statistics import PairedTest, mean_interval, paired_test
from synth_deploy.search.variables import own_keys
from synth_deploy.sessions.record import SessionRecord
from synth_deploy.sessions.store import SessionStore


@dataclass(frozen=True)
class Line:
    """One prompt with one model: a line of the evaluation's table."""

    prompt: str
    """As the user named it: `seed`, a file or a session's id."""
    candidate: Candidate
    model: str
    policy: Json


@dataclass(frozen=True)
class RolloutList:
    """The rollouts of an evaluation: each line on each row, `repeats` times."""

    title: str
    """The deployment's name, or the URL without its key."""
    task: str
    """The name that the task gives itself."""
    seed: Json
    """Every field of the task's prompt, including those that no candidate changes."""
    split: str
    rows: dict[str, Json]
    lines: list[Line]
    repeats: int

    @classmethod
    def read(cls, store: SessionStore, evaluation_id: str) -> Self:
        """Read the list that is stored for an evaluation."""
        fields = store.rollout_list(evaluation_id)
        fields["lines"] = [Line(**line) for line in fields["lines"]]
        return cls(**fields)

    @property
    def identity(self) -> object:
        """All that decides which rollouts are sent."""
        return self.seed, self.rows, [(line.candidate, line.policy) for line in self.lines], self.repeats

    def by_key(self) -> dict[str, tuple[Line, str]]:
        """Each rollout's line and row. Rows are shuffled, so a list that is cut short is a fair sample."""
        return {
            self.key(line, row, repeat): (line, row)
            for repeat, row, line in itertools.product(range(self.repeats), shuffled(self.rows), self.lines)
        }

    def key(self, line: Line, row: str, repeat: int) -> str:
        """A rollout's key in the journal."""
        return rollout_key(line.candidate, row, line.policy, repeat)


def evaluate(
    request: SessionRequest,
    rollouts: RolloutList,
    connect: Connect,
    token: str,
    at_once: int,
    journal: Journal,
) -> Json:
    """Run the rollouts that the journal lacks, and return the results that `eval --json` prints."""
    prices, listed = request.price_list, rollouts.by_key()
    budget = Budget(journal, max_cost=request.max_cost, prices=prices)
    with connect(patience=PATIENCE_SECONDS) as client:
        runner = RolloutRunner(client, journal, budget, Mask([client.url, token, *own_keys()]))
        with RolloutQueue(runner, at_once) as queue:
            for key, (line, row) in listed.items():
                candidate = rollouts.seed | line.candidate
                queue.add(key, rollout_request(rollouts.task, rollouts.rows[row], candidate, line.policy))
            queue.drain()
    return summarize(request, rollouts, journal) | {"is_cut_short": not all(map(journal.score, listed))}


def summarize(request: SessionRequest, rollouts: RolloutList, journal: JournalReader) -> Json:
    """Sum up the rollouts that a journal has so far, in the form that `eval --json` prints."""
    scores = _scores_by_line(rollouts, journal)
    return {
        "results": _table(request, rollouts, scores),
        "split": rollouts.split,
        "notes": _notes(rollouts.lines, scores),
    }


def read_findings(store: SessionStore, evaluation: SessionRecord, *credentials: str) -> Findings:
    """An evaluation's results so far, with every row and score. Rows have the `credentials` masked."""
    rollouts, journal = (
        RolloutList.read(store, evaluation.id),
        JournalReader(store.journal(evaluation.id), None),
    )
    mask = Mask([*credentials, *own_keys()])
    return Findings(
        evaluation_id=evaluation.id,
        task=rollouts.title,
        inputs={row: mask.everywhere(row_content(fields)) for row, fields in rollouts.rows.items()},
        rollouts=_scores_by_line(rollouts, journal),
        **summarize(evaluation.request, rollouts, journal),
    )


def _scores_by_line(rollouts: RolloutList, journal: JournalReader) -> list[Scores]:
    def of_row(line: Line, row: str) -> list[Score]:
        return [
            journal.score(rollouts.key(line, row, repeat)) or NOT_RUN for repeat in range(rollouts.repeats)
        ]

    return [{row: of_row(line, row) for row in rollouts.rows} for line in rollouts.lines]


def _table(request: SessionRequest, rollouts: RolloutList, scores: list[Scores]) -> list[Result]:
    """Sum up every line, and mark the best one and the cheapest that is no worse."""
    results = [
        _line_result(line, scores[index], scores[0] if index else None, request)
        for index, line in enumerate(rollouts.lines)
    ]
    # Where --max-cost let one line run on a row and not another, that row must not decide between them.
    ran = [row for row in rollouts.rows if all(own[row][0] is not NOT_RUN for own in scores)]
    shared = [_row_rewards({row: own[row] for row in ran}) for own in scores]
    failures = [[*rewards.values()].count(None) for rewards in shared]
    scored = [line for line, count in enumerate(failures) if count < len(ran)]
    if len(scored) < 2:
        return results
    # A line cannot come first by failing on hard rows: those count as the lowest reward seen.
    lowest = min(each for rewards in shared for each in rewards.values() if each is not None)
    filled = [{row: lowest if each is None else each for row, each in own.items()} for own in shared]
    top = max(scored, key=lambda line: (fmean(filled[line].values()), -failures[line]))
    (best := results[top])["is_best"] = True
    no_worse = [
        results[line]
        for line in scored
        if (test := paired_test(filled[top], filled[line])) and test.high >= 0
        if failures[line] <= failures[top]
    ]
    if all(each["dollars"] is not None for each in no_worse):
        min([best, *no_worse], key=lambda each: dollars_for_a_rollout(each) or 0)["is_cheapest"] = True
    return results


def _line_result(line: Line, scores: Scores, baseline: Scores | None, request: SessionRequest) -> Result:
    """Sum up one line's scores, and compare them with the first line's."""
    by_row, rollouts = _row_rewards(scores), _flat(scores)
    rewards = [reward for reward in by_row.values() if reward is not None]
    seconds = [each.seconds for each in rollouts if each.seconds is not None and each.reward is not None]
    test = paired_test(_row_rewards(baseline), by_row) if baseline else None
    objectives = _objectives(scores)
    return {
        "prompt": line.prompt,
        "model": line.model,
        "candidate": line.candidate,
        "reward": fmean(rewards) if rewards else None,
        "interval": list(mean_interval(rewards)) if rewards else None,
        "rows": len(rewards),
        "failed_rows": len(by_row) - len(rewards),
        "rollouts": len(rollouts),
        "failed_rollouts": sum(each.reward is None for each in rollouts),
        "objectives": {name: fmean(means) for name, means in objectives.items()},
        "objective_rows": {name: len(means) for name, means in objectives.items()},
        "tokens": sum(each.tokens for each in rollouts),
        "dollars": _dollars(rollouts, PriceList(request.prices, [line.policy["provider"]])),
        "estimated": any(usage.get("estimated_calls") for each in rollouts for usage in each.usage),
        "seconds": median(seconds) if seconds else None,
        "verdict": _verdict(test) if baseline else "baseline",
        "change": test.gain if test else None,
        "change_interval": [test.low, test.high] if test else None,
        "change_rows": test.rows if test else 0,
        "is_best": False,
        "is_cheapest": False,
        "revisions": revisions_of(rollouts),
    }


def _notes(lines: Sequence[Line], scores: Sequence[Scores]) -> list[str]:
    """What the reader of the table should know, such as why rollouts have no result."""
    found = []
    rollouts = [each for of_line in scores for each in _flat(of_line)]
    if failed := [each for each in rollouts if each.reward is None and each is not NOT_RUN]:
        cause = failed[0].cause
        found.append(f"Rollouts that failed and count in no mean: {len(failed):,}. One of them: {cause}")
    if not_run := sum(each is NOT_RUN for each in rollouts):
        found.append(
            f"Rollouts that a stop or --max-cost kept from running: {not_run:,}. "
            "To add them, run this again, with a higher limit if it had one."
        )
    if any(usage.get("estimated_calls") for each in rollouts for usage in each.usage):
        found.append(ESTIMATE_NOTE)
    found += unread_objective_notes(rollouts)
    if any(len(repeats) > 1 for repeats in scores[0].values()) and (copies := _without_a_call(rollouts)):
        found.append(
            f"Rollouts that made no model call: {copies:,} of {len(rollouts):,}. "
            "If the task caches its calls, its repeats are only copies. Turn the cache off."
        )
    if len(revisions_of(rollouts)) > 1:
        found.append("The task was redeployed meanwhile, so rewards come from several revisions.")
    for line, of_line in zip(lines, scores, strict=True):
        test = paired_test(_row_rewards(scores[0]), _row_rewards(of_line))
        if test and (test.low > 0 or test.high < 0) and not (test.is_gain or test.is_loss):
            found.append(
                f"Failed rollouts block the verdict on {line.prompt}. Its change is clear on the "
                f"{test.rows:,} rows with results, but the other {test.left_out:,} could undo it."
            )
        ran = [usage["model"] for each in _flat(of_line) for usage in each.usage]
        if others := other_models(line.policy["model"], ran):
            found.append(f"The task was asked for {line.model}, but it called {others}.")
    return list(dict.fromkeys(found))


def _without_a_call(rollouts: Sequence[Score]) -> int:
    """Count the results with no model call. A plain server shows that only if others have tokens."""
    reports_tokens = any(each.tokens for each in rollouts)
    scored = (each for each in rollouts if each.reward is not None)
    return sum(not each.tokens if reports_tokens else not each.usage for each in scored)


def _flat(scores: Scores) -> list[Score]:
    return [each for repeats in scores.values() for each in repeats]


def _row_rewards(scores: Scores) -> dict[str, float | None]:
    """Each row's mean reward over its repeats. None for a row that has no result."""
    rewards = {row: [each.reward for each in scores[row] if each.reward is not None] for row in scores}
    return {row: fmean(repeats) if repeats else None for row, repeats in rewards.items()}


def _objectives(scores: Scores) -> dict[str, list[float]]:
    """Return the task's other objectives, each with its mean on every row that has it."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row, repeats in scores.items():
        for each in repeats:
            for name, value in each.objectives.items():
                values[name][row].append(value)
    values.pop("outcome_reward", None)  # The reward itself
    return {name: list(map(fmean, by_row.values())) for name, by_row in values.items()}


def _dollars(rollouts: Sequence[Score], prices: PriceList) -> float | None:
    """The rollouts' cost, or None if unknown.

    Only a deployment watches model calls. Another server's silence does not make them free.
    """
    if any(each.reward is not None and not (each.usage or each.revision) for each in rollouts):
        return None
    return prices.dollars(summed(usage for each in rollouts for usage in each.usage))


def _verdict(test: PairedTest | None) -> Verdict:
    if test is None:
        return "not measured"
    return "better" if test.is_gain else "worse" if test.is_loss else "no real difference"
