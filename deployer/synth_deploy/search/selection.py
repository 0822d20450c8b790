"""Compares prompts: by the user's requirements first, then by reward, other objectives and length."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from synth_deploy.contract.model_calls import summed
from synth_deploy.search.journal import HopelessError, Score
from synth_deploy.search.plan import Plan
from synth_deploy.search.prompts import Prompts, ScoredPrompt
from synth_deploy.search.request import Requirement
from synth_deploy.search.statistics import change, standard_score

REWARD = "outcome_reward"
COSTS = ("dollars", "seconds", "prompt_chars")
"""The objectives that we measure ourselves. Less of each is better."""

_CLEAR_LEAD = 1.4
"""In standard errors. Two rows won and none lost make such a lead, and chance does one time in twelve."""
_LEAD_FOR_TWICE_THE_LENGTH = 0.9
_FEWEST_SHARED_ROWS = 4
_CLEARLY_NEARER = 0.75
"""Of two prompts that both miss the requirements, one is nearer if it misses by this share or less."""


class Selection:
    """Decides which of a session's prompts are better, by the settings in its plan."""

    def __init__(self, plan: Plan) -> None:
        self.requirements = [Requirement.parse(each) for each in plan.require]
        self._prices = plan.price_list
        self._fewest_rows = min(_FEWEST_SHARED_ROWS, math.ceil(len(plan.train) / 2))

    def measure(self, prompt: ScoredPrompt, name: str) -> float | None:
        """Return a prompt's mean by row of an objective, or None if that is unknown."""
        scores = [score for score in prompt.scores.values() if score.reward is not None]
        if name == "prompt_chars":
            return prompt.characters
        if name == "dollars":
            dollars = self._prices.dollars(summed(usage for score in scores for usage in score.usage))
            return dollars / len(scores) if scores and dollars is not None else None
        values = [value for score in scores if (value := _value(score, name)) is not None]
        return fmean(values) if values else None

    def measures(self, prompt: ScoredPrompt) -> dict[str, float | None]:
        """Return a prompt's means of the task's objectives, and of ours."""
        return {name: self.measure(prompt, name) for name in (*task_objectives([prompt]), *COSTS)}

    def check_requirements(self, seed: ScoredPrompt) -> None:
        """Stop the session if the seed prompt's rollouts do not show an objective that is required."""
        for name in (each.name for each in self.requirements):
            if self.measure(seed, name) is None:
                known = ", ".join([*task_objectives([seed]), *COSTS])
                hint = "Add --price for the task's model." if name == "dollars" else f"There are: {known}."
                raise HopelessError(f"--require names {name!r}, and the rollouts do not show it.", hint=hint)

    def shortfall(self, prompt: ScoredPrompt) -> float:
        """Return how far a prompt misses the requirements, as shares of their limits. 0 if it meets all."""
        return sum(each.shortfall(self.measure(prompt, each.name)) for each in self.requirements)

    def winner(
        self, leader: ScoredPrompt, challengers: Iterable[ScoredPrompt], objective: str
    ) -> ScoredPrompt:
        """Return the best of these prompts. `objective` is that of the module which they rewrite."""
        best = leader
        for challenger in challengers:
            # It must beat the leader too. Two near ties in a row can add up to a loss.
            if all(self._beats(challenger, each, objective) for each in {leader, best}):
                best = challenger
        return best

    def is_clearly_better(self, first: ScoredPrompt, second: ScoredPrompt, objective: str) -> bool:
        """Tell whether a prompt is nearer to the requirements than another, or else clearly scores better."""
        if second.is_broken or first.is_broken:
            return not first.is_broken
        if self._is_nearer(first, second) or self._is_nearer(second, first):
            return self._is_nearer(first, second)
        return _dominates(self.lead(first, second, name) for name in {REWARD, objective})

    def lead(self, first: ScoredPrompt, second: ScoredPrompt, objective: str) -> float:
        """Return how far the first prompt is ahead on the rows that both ran on, in standard errors."""
        return self.direction(objective) * standard_score(_changes(second, first, objective))

    def pareto_front(self, gains: Mapping[ScoredPrompt, float]) -> list[ScoredPrompt]:
        """Return the prompts that no other matches or beats in reward, in length and in every objective.

        `gains` has every prompt of the session, with its estimated gain in reward.
        """
        working = [each for each in gains if each.scores and not each.is_broken]
        required = (each.name for each in self.requirements)
        names = dict.fromkeys([*task_objectives(working), "prompt_chars", *required])

        def merit(prompt: ScoredPrompt, name: str) -> float:
            value = self.measure(prompt, name)
            return -math.inf if value is None else self.direction(name) * value

        merits = {each: [gains[each], *(merit(each, name) for name in names)] for each in working}
        return [
            prompt
            for prompt, own in merits.items()
            if not any(other != own and all(map(float.__ge__, other, own)) for other in merits.values())
        ]

    def _beats(self, challenger: ScoredPrompt, leader: ScoredPrompt, objective: str) -> bool:
        """Tell whether a challenger should take the leader's place."""
        if len(challenger.scores.keys() & leader.scores.keys()) < self._fewest_rows or challenger.is_broken:
            return False
        if self.is_clearly_better(challenger, leader, objective):
            return True
        is_worse = min(self.lead(challenger, leader, name) for name in {REWARD, objective}) <= -_CLEAR_LEAD
        if is_worse or self._is_nearer(leader, challenger) or _fails_more_often(challenger, leader):
            return False
        # Their rewards cannot be told apart. The task's other objectives decide, and then the length.
        leads = [self.lead(challenger, leader, name) for name in task_objectives([leader])]
        if _dominates(leads) or _dominates(-each for each in leads):
            return _dominates(leads)
        doublings = math.log2((challenger.characters + 1) / (leader.characters + 1))
        return self.lead(challenger, leader, REWARD) > _LEAD_FOR_TWICE_THE_LENGTH * max(min(doublings, 1), -1)

    def _is_nearer(self, first: ScoredPrompt, second: ScoredPrompt) -> bool:
        """Tell whether the first prompt meets requirements that the second misses, or comes much nearer."""
        return self.shortfall(first) < _CLEARLY_NEARER * self.shortfall(second)

    def direction(self, name: str) -> float:
        """Return 1 if more of an objective is better, and -1 if less is."""
        has_ceiling = any(each.name == name and each.is_ceiling for each in self.requirements)
        return -1.0 if has_ceiling or name in COSTS else 1.0


def task_objectives(prompts: Iterable[ScoredPrompt]) -> list[str]:
    """List the objectives that the task reports for these prompts, apart from the reward."""
    names = (name for prompt in prompts for score in prompt.scores.values() for name in score.objectives)
    return [name for name in dict.fromkeys(names) if name != REWARD and name not in COSTS]


def rows_with(prompt: ScoredPrompt, objective: str) -> int:
    """Count the rows that a prompt's mean of an objective covers."""
    scores = [score for score in prompt.scores.values() if score.reward is not None]
    return sum(
        objective in ("dollars", "prompt_chars") or _value(score, objective) is not None for score in scores
    )


def estimated_gains(prompts: Prompts) -> dict[ScoredPrompt, float]:
    """Estimate each prompt's gain over the seed prompt: its parent's gain, plus its own over that parent."""
    gains: dict[ScoredPrompt, float] = {}
    for prompt in prompts:
        parent = prompts.by_id[prompt.origin.parents[0]] if prompt.origin.parents else prompt
        gains[prompt] = gains.get(parent, 0.0) + fmean(_changes(parent, prompt, REWARD) or [0.0])
    return gains


def _fails_more_often(first: ScoredPrompt, second: ScoredPrompt) -> bool:
    """Tell whether clearly more of the first prompt's rollouts failed, on the rows that both ran on."""
    own, others = first.failures, second.failures
    shared = first.scores.keys() & second.scores.keys()
    return standard_score([(row in own) - (row in others) for row in shared]) >= _CLEAR_LEAD


def _changes(before: ScoredPrompt, after: ScoredPrompt, objective: str) -> Sequence[float]:
    """Return the change in an objective on each row that both prompts ran on.

    A rollout that failed counts as the lowest value seen, so that no prompt gains by failing on hard rows.
    """
    rows = [row for row in after.scores if row in before.scores]
    pairs = [(_value(before.scores[row], objective), _value(after.scores[row], objective)) for row in rows]
    pairs = [pair for pair in pairs if pair != (None, None)]
    lowest = min((value for pair in pairs for value in pair if value is not None), default=0)
    return [change(lowest if old is None else old, lowest if new is None else new) for old, new in pairs]


def _value(score: Score, objective: str) -> float | None:
    if objective in (REWARD, "reward"):
        return score.reward
    return score.objectives.get(objective, score.seconds if objective == "seconds" else None)


def _dominates(leads: Iterable[float]) -> bool:
    """Tell whether one of these leads is clear, and none is a clear loss."""
    clear = [each for each in leads if abs(each) >= _CLEAR_LEAD]
    return bool(clear) and min(clear) > 0
