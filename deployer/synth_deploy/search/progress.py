"""Tells those who watch a session how it stands: its events, its results, and what it has spent."""

from collections.abc import Iterable, Iterator, Sequence

from synth_deploy.contract.json_values import Json
from synth_deploy.search.costs.prices import PriceList, tokens_in
from synth_deploy.search.costs.spending import ESTIMATE_NOTE, spending
from synth_deploy.search.estimate import other_models
from synth_deploy.search.journal import Choice, Generation, Journal, JournalReader, revisions_of
from synth_deploy.search.plan import Plan
from synth_deploy.search.prompts import Prompts, ScoredPrompt
from synth_deploy.search.scores import unread_objective_notes
from synth_deploy.search.selection import Selection, estimated_gains, rows_with
from synth_deploy.search.shapes import FrontPrompt, Prompt, SessionUsage, TriedPrompt
from synth_deploy.search.verdict import row_rewards

_WHY_IT_ENDED = {
    "budget": "The budget ended the search after generation {ran} of {planned}.",
    "no gain": "The search stopped gaining, and ended after generation {ran} of {planned}.",
    "perfect": "The best prompt scores 1 on every training row that it ran on, so the search stopped there. "
    "If rewards go higher than 1, give --generations.",
}


class Progress:
    """Builds a session's results, and stores them with each event that it announces."""

    def __init__(self, plan: Plan, journal: Journal, prompts: Prompts, selection: Selection) -> None:
        self._plan = plan
        self._journal = journal
        self._prompts = prompts
        self._selection = selection

    def announce_scores(
        self, scored: Iterable[ScoredPrompt], results: Json, *, heldout: bool = False
    ) -> None:
        """Announce the scores that some prompts have so far, with the session's results."""
        for prompt in scored:
            evaluation = {
                "candidate_id": prompt.id,
                "split": self._plan.heldout_split if heldout else self._plan.train_split,
                "heldout": heldout,
                "rows": len(prompt.scores) - len(prompt.failures),
                "failed_rows": len(prompt.failures),
                "reward": prompt.mean,
            }
            if prompt.scores:
                self._journal.announce(
                    "evaluation_complete", evaluation, results, prompt.id, heldout, len(prompt.scores)
                )

    def announce_generation(self, ended: Generation, best: ScoredPrompt) -> None:
        """Announce that a generation has ended, with the results so far."""
        event = {
            "generation": ended.number,
            "best_reward": ended.best_reward,
            "best_rows": len(best.scores) - len(best.failures),
            "total_generations": self._plan.generations,
        }
        self._journal.announce("generation_complete", event, self.results(best, ended), ended.number)

    def results(self, best: ScoredPrompt, *not_yet_recorded: Generation) -> Json:
        """Return the session's results on the training rows, in the form of `shapes.Results`."""
        seed, gains = self._prompts.seed, estimated_gains(self._prompts)
        ended = [each for each in (*self._journal.generations, *not_yet_recorded) if each.best]
        front = [each for each in self._selection.pareto_front(gains) if each not in (seed, best)]
        return {
            "best_prompt": self._whole(best),
            "seed_prompt": self._whole(seed),
            "history": [{"generation": each.number, "best_reward": each.best_reward} for each in ended],
            "train": row_rewards(seed.rewards, best.rewards),
            "prompts": [_summary(each, gains[each]) for each in self._prompts],
            "pareto_front": [
                FrontPrompt(
                    **_summary(each, gains[each]),
                    candidate=each.candidate,
                    objectives=(means := self._selection.measures(each)),
                    objective_rows={name: rows_with(each, name) for name in means},
                )
                for each in front
            ],
        }

    def _whole(self, prompt: ScoredPrompt) -> Prompt:
        """Describe a prompt for the results, with its text and its objectives."""
        return {
            "messages": self._plan.prompt_program.messages(prompt.candidate),
            "reward": prompt.mean or 0,
            "candidate": prompt.candidate,
            "objectives": self._selection.measures(prompt),
        }


def _summary(prompt: ScoredPrompt, gain: float) -> TriedPrompt:
    """Describe a prompt for the results' list of all prompts, without its text."""
    return {
        "candidate_id": prompt.id,
        "parents": prompt.origin.parents,
        "generation": prompt.origin.generation,
        "rows": len(prompt.scores) - len(prompt.failures),
        "failed_rows": len(prompt.failures),
        "reward": prompt.mean,
        "estimated_gain": gain,
    }


def usage(journal: JournalReader) -> SessionUsage:
    """Add up what a session has spent."""
    plan, rollouts, proposals = journal.plan, journal.rollouts.values(), journal.proposals
    ended = [(each.tries - each.outdated, each.outcome) for each in rollouts if each.outcome and each.tries]
    return {
        "rollouts": sum(each.tries for each in rollouts),
        "max_rollouts": plan.get("budget"),
        "failed_rollouts": sum(tries - (outcome.reward is not None) for tries, outcome in ended),
        "policy_tokens": sum(outcome.tokens for _, outcome in ended),
        "proposer_calls": sum(each.calls for each in proposals),
        "proposer_tokens": sum(tokens_in(each.usage) for each in proposals),
        "cost": spending(journal, PriceList(plan.get("prices"), plan.get("providers", ()))),
        "max_cost": plan.get("max_cost"),
    }


def notes(journal: JournalReader, spent: SessionUsage, history: Sequence[object] | None) -> Iterator[str]:
    """Yield what a reader of the results should know. `history` is None until the session has completed."""
    plan = journal.plan
    outcomes = [each.outcome for each in journal.rollouts.values() if each.outcome and each.tries]
    if len(revisions_of(outcomes)) > 1:
        yield "The task was redeployed during the session, so rewards come from several revisions."
    called = [each["model"] for each in spent["cost"]["task"]]
    if ran := plan.get("model") and other_models(plan["model"], called):
        yield f"The task did not call {plan['model']}. Its rollouts ran on {ran}."
    if any(each.get("estimated") for each in spent["cost"]["task"]):
        yield ESTIMATE_NOTE
    if cut_off := sum(each.cut_off for each in journal.proposals):
        yield f"Replies of the proposer that hit its length limit and were not used: {cut_off}."
    if failed := spent["failed_rollouts"]:
        cause = next((f" One of them: {each.cause}" for each in outcomes if each.error), "")
        yield f"Rollouts that failed and count in no mean: {failed}.{cause}"
    yield from unread_objective_notes(outcomes)
    yield from journal.task.notes
    if history is not None and (choice := journal.find(Choice)) and choice.reason in _WHY_IT_ENDED:
        yield _WHY_IT_ENDED[choice.reason].format(ran=len(history), planned=plan["generations"])
