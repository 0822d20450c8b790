"""GEPA and MIPRO: what each of them tries next. Both race their new prompts in the same way."""

import random
from collections.abc import Sequence

from synth_deploy.search.demonstrations import with_new_demonstrations
from synth_deploy.search.journal import Generation, Proposal
from synth_deploy.search.plan import Plan
from synth_deploy.search.prompts import Prompts, ScoredPrompt
from synth_deploy.search.proposer.questions import Rewrite
from synth_deploy.search.selection import Selection, task_objectives
from synth_deploy.search.statistics import paired_rewards

_MOST_DEMONSTRATIONS = 4
_REVISE = (
    "Work out why the model went wrong, and write an instruction that removes those causes. Put in the "
    "knowledge of the task that all the inputs above reveal, and keep what works."
)
_MERGE = (
    "Merge this instruction with the other versions into one coherent text. Where the results show that a "
    "version did better, follow it. Then mend what all of them got wrong."
)
_OTHER_APPROACHES = (
    "Write it anew, for a model that takes everything literally. Describe each kind of case on its own, "
    "plainly, in the words that real inputs use for it. Leave out exceptions and cross-references.",
    "Write it anew around short examples of inputs and their right answers, with few rules. Cover every "
    "kind of case, most of all those that went wrong.",
    "Make it much shorter. Keep only what the results show to matter, and mend the commonest mistakes.",
    "Write it anew as a method: how to work towards the answer, and the exact form of that answer.",
)

Idea = Rewrite | Proposal
"""A rewrite to ask the proposer for, or a prompt that needs no proposer."""


class Gepa:
    """Rewrites prompts after reflecting on their rollouts, and merges those that have different strengths."""

    def __init__(self, plan: Plan, prompts: Prompts, selection: Selection) -> None:
        self._population = plan.population
        self._selection = selection
        self._prompts = prompts

    def idea(self, slot: int, module: str, leader: ScoredPrompt, past: Sequence[Generation]) -> Idea | None:
        """Rewrite the leader or, after a generation without a gain, merge a rival with it."""
        has_stalled = bool(past) and not past[-1].gained
        if slot == 0 and has_stalled and (rivals := self._pareto_rivals(leader, module)):
            draws = random.Random(len(past))
            return Rewrite(draws.choices(list(rivals), list(rivals.values()))[0], module, _MERGE)
        return Rewrite(leader, module, _approach(slot, len(past), self._population))

    def _pareto_rivals(self, leader: ScoredPrompt, module: str) -> dict[ScoredPrompt, int]:
        """Return the prompts that beat the leader on some rows or objectives, each with how many."""
        wins = {}
        for other in self._prompts:
            differs_in = [name for name, text in other.candidate.items() if text != leader.candidate[name]]
            if differs_in == [module] and not other.is_broken:
                rows = sum(own > theirs for own, theirs in paired_rewards(other.rewards, leader.rewards))
                leads = (self._selection.lead(other, leader, name) for name in task_objectives([leader]))
                wins[other] = rows + sum(lead > 0 for lead in leads)
        return {other: count for other, count in wins.items() if count}


class Mipro:
    """Proposes a limited number of instructions for each module, and sets of demonstrations between them."""

    def __init__(self, plan: Plan, prompts: Prompts) -> None:
        self._plan = plan
        self._prompts = prompts
        # A prompt is never scored on a row that it shows, so half of a small split stays free.
        modules = len(plan.prompt_program.targets)
        self._most_demonstrations = min(_MOST_DEMONSTRATIONS, len(plan.train) // (2 * modules))

    def idea(self, slot: int, module: str, leader: ScoredPrompt, past: Sequence[Generation]) -> Idea | None:
        """Every third slot is for demonstrations, and so are all once the instructions are used up."""
        plan, modules = self._plan, len(self._plan.prompt_program.targets)
        place = len(past) // modules * plan.population + slot  # Among the slots of this module
        has_instruction = place - place // 3 < plan.candidates
        if has_instruction and place % 3 != 2:
            return Rewrite(leader, module, _approach(slot, len(past), plan.population))
        return with_new_demonstrations(
            Proposal(len(past) + 1, slot),
            leader,
            self._prompts,
            plan.prompt_program,
            self._most_demonstrations,
        )


Algorithm = Gepa | Mipro
"""Its `idea` says what to try in one slot of the next generation. None means that nothing is left to try."""


def _approach(slot: int, past_generations: int, population: int) -> str:
    """Choose how a slot's rewrite is to go about it. The first revises, and the others go round the rest."""
    if slot == 0:
        return _REVISE
    return _OTHER_APPROACHES[(past_generations * (population - 1) + slot - 1) % len(_OTHER_APPROACHES)]
