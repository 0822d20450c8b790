"""The verdict: the best prompt against the seed prompt, on one revision and on rows the search never saw."""

from collections.abc import Sequence

from synth_deploy.common.wording import count_text, figure
from synth_deploy.contract.client import TaskClient
from synth_deploy.search.journal import Score, TaskSnapshot, revisions_of, rollout_key
from synth_deploy.search.plan import Plan
from synth_deploy.search.prompts import Prompts, ScoredPrompt, Scorer
from synth_deploy.search.rollouts import RolloutRunner
from synth_deploy.search.rows import Splits, identities, shuffled
from synth_deploy.search.selection import COSTS, Selection, rows_with, task_objectives
from synth_deploy.search.shapes import Candidate, Comparison, ObjectiveChange, RequirementResult, RowRewards
from synth_deploy.search.statistics import PairedTest, Rewards, paired_test


def score_heldout(
    plan: Plan, prompts: Prompts, best: ScoredPrompt, scorer: Scorer, client: TaskClient
) -> tuple[ScoredPrompt, ScoredPrompt, int]:
    """Run the seed prompt and the best one on the held-out rows.

    Return both with their scores on the rows that count, and how many rows have become training rows.
    """
    task, runner = scorer.task, scorer.queue.runner
    candidates = [each.candidate for each in dict.fromkeys((prompts.seed, best))]
    # A deployment's rows change only with its revision. Any other server may change them at any time.
    rows = plan.heldout if task.revision else _unseen(plan, task, client, plan.heldout)
    for _ in range(2):  # A redeploy may come during the first round.
        _discard_outdated(runner, candidates, rows)
        scorer.run(both := [ScoredPrompt(each) for each in candidates], shuffled(rows))
    scores = (score for each in (*both, *prompts) for score in each.scores.values())
    if set(revisions_of(scores)) - {task.revision}:
        rows = _unseen(plan, task, client, rows)
    comparable = [row for row in rows if _is_comparable([each.scores.get(row) for each in both])]
    for prompt in both:
        prompt.scores = {row: prompt.scores[row] for row in comparable}
    if both[0].is_broken:
        failed = {
            rollout_key(each.candidate, row): score for each in both for row, score in each.failures.items()
        }
        raise runner.task_keeps_failing(failed)
    return both[0], both[-1], len(plan.heldout) - len(rows)


def _discard_outdated(runner: RolloutRunner, candidates: Sequence[Candidate], rows: Sequence[str]) -> None:
    """Discard each result of an old revision, unless the other prompt has one of the same on that row."""
    journal = runner.journal
    known = revisions_of(each.outcome for each in journal.rollouts.values() if each.outcome)
    latest = runner.latest_revision or (known[-1] if known else None)
    for row in rows:
        scores = {key: journal.score(key) for key in (rollout_key(each, row) for each in candidates)}
        if not _is_comparable(list(scores.values())):
            runner.discard(key for key, score in scores.items() if score and score.revision != latest)


def _is_comparable(scores: Sequence[Score | None]) -> bool:
    """Tell whether both prompts have a result on a row, from the same revision."""
    revisions = {score.revision for score in scores if score and score.reward is not None}
    return None not in scores and len(revisions) <= 1


def _unseen(plan: Plan, task: TaskSnapshot, client: TaskClient, heldout: Sequence[str]) -> list[str]:
    """Return the held-out rows that still differ from every training row, as the task serves them now."""
    splits = Splits(client)
    now = splits.rows(plan.heldout_split, heldout)
    train = [task.rows[row] for row in plan.train]
    if any(now[row] != task.rows[row] for row in heldout):  # Then the training rows may have changed too.
        train += splits.rows(plan.train_split, plan.train).values()
    found = identities([*now.values(), *train, *task.searched_before])
    seen = set(found[len(now) :])
    return [row for row, identity in zip(now, found, strict=False) if identity not in seen]


def row_rewards(seed: Rewards, best: Rewards) -> list[RowRewards]:
    """List both prompts' rewards by row, as the results show them."""
    return [
        {"task_id": row, "seed_reward": seed.get(row), "best_reward": best.get(row)}
        for row in {**seed, **best}
    ]


def compare(plan: Plan, selection: Selection, seed: ScoredPrompt, best: ScoredPrompt) -> Comparison:
    """Give the verdict on two prompts' held-out scores."""
    by_row = row_rewards(seed.rewards, best.rewards)
    if not (test := paired_test(seed.rewards, best.rewards)):
        summary = (
            "Not measured: no held-out row that the search never saw has a result, "
            "so a gain on the training rows proves nothing."
        )
        return {"verdict": "not measured", "summary": summary, "split": None, "rows": 0, "by_row": by_row}
    objectives: dict[str, ObjectiveChange] = {
        name: {
            "seed": selection.measure(seed, name),
            "best": selection.measure(best, name),
            "seed_rows": rows_with(seed, name),
            "best_rows": rows_with(best, name),
        }
        for name in (*task_objectives([seed, best]), *COSTS)
    }
    sentences = [_summary(test, plan.heldout_split, unchanged=best is seed), *_losses(selection, seed, best)]
    if test.left_out:
        sentences.append(f"Rows left out for a failed rollout: {test.left_out}.")
    return {
        "verdict": "gain" if test.is_gain else "no real gain",
        "summary": " ".join(sentences),
        "split": plan.heldout_split,
        "rows": test.rows,
        "seed_reward": test.first,
        "best_reward": test.second,
        "gain": test.gain,
        "interval": [0.0, 0.0] if best is seed else [test.low, test.high],
        "objectives": objectives,
        "by_row": by_row,
    }


def nothing_to_compare(seed: ScoredPrompt) -> Comparison:
    """Give the verdict on a seed prompt that is already perfect. It costs no held-out rollout."""
    summary = f"No real gain: the seed prompt already scores 1 on all {len(seed.scores)} training rows tried."
    return {"verdict": "no real gain", "summary": summary, "split": None, "rows": 0, "by_row": []}


def requirement_results(selection: Selection, best: ScoredPrompt) -> list[RequirementResult]:
    """Say for each of the user's requirements whether a prompt meets it."""
    values = {each: selection.measure(best, each.name) for each in selection.requirements}
    return [
        {"requirement": str(each), "value": value, "met": not each.shortfall(value)}
        for each, value in values.items()
    ]


def _losses(selection: Selection, seed: ScoredPrompt, best: ScoredPrompt) -> list[str]:
    """Write a sentence for each of the task's objectives that has really fallen, unless less is wanted."""
    sentences = []
    for name in task_objectives([seed, best]):
        before, after = (
            {row: score.objectives.get(name) for row, score in each.scores.items()} for each in (seed, best)
        )
        if (test := paired_test(before, after)) and test.high < 0 < selection.direction(name):
            sentences.append(f"But {name} fell from {_from_to(test)}.")
    return sentences


def _from_to(test: PairedTest) -> str:
    return f"{figure(test.first, test.second)} to {figure(test.second, test.first)}"


def _summary(test: PairedTest, split: str, *, unchanged: bool) -> str:
    """Write the verdict as a sentence."""
    rows = count_text(test.rows, f"held-out {split!r} row")
    change = "{}, 95% interval {} to {}".format(
        *(f"{'+' * (each >= 0)}{figure(each)}" for each in (test.gain, test.low, test.high))
    )
    figures = f"{_from_to(test)} on {rows} ({change})"
    if unchanged:
        return f"No real gain: no prompt beat the seed prompt, which scores {figure(test.first)} on {rows}."
    if test.is_gain:
        return f"A real gain: from {figures}."
    if test.high < 0:
        return f"No real gain: the reward fell from {figures}. Keep the seed prompt."
    cause = "failed rollouts" if test.low > 0 else "chance"
    return f"No real gain: from {figures}, which {cause} could explain."
