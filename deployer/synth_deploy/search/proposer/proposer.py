"""Asks the proposer for a new prompt, checks its reply, and records both in the journal."""

from dataclasses import replace
from typing import Protocol

from synth_deploy.contract.masking import Mask
from synth_deploy.search.costs.budget import Budget
from synth_deploy.search.demonstrations import with_instruction
from synth_deploy.search.journal import Journal, Proposal
from synth_deploy.search.program import Program, has_passage
from synth_deploy.search.proposer.chat import Completion
from synth_deploy.search.proposer.questions import Question, Rewrite
from synth_deploy.search.proposer.replies import UnusableReplyError, prompt_in

_TRIES = 6
_UNFINISHED = {
    "length": "was cut off at the model's length limit",
    "error": "ended with an error",
    "content_filter": "was stopped by a content filter",
}


class Ask(Protocol):
    """Calls whatever writes the prompts: a model's endpoint, or a script's own proposer."""

    finds_lost_replies: bool
    """Whether a call with the key of an unanswered one gets that one's reply, and costs nothing more."""

    def __call__(self, question: str, rewrite: Rewrite, key: str) -> Completion: ...


class Proposer:
    """Turns questions into proposals. Safe to share among threads."""

    def __init__(self, chat: Ask, program: Program, journal: Journal, budget: Budget, mask: Mask) -> None:
        self._chat = chat
        self._program = program
        self._journal = journal
        self._budget = budget
        self._mask = mask

    def propose(self, rewrite: Rewrite, question: Question, generation: int, slot: int) -> Proposal:
        """Ask until a reply can be used, saying what was wrong with the last. Return the last proposal."""
        text = question.text
        with self._budget.proposing():
            for _ in range(_TRIES):
                proposal = self._try(Proposal(generation, slot, calls=1), text, rewrite, question)
                if not (proposal.problem and self._budget.affords_asking_again):
                    break
                text = f"{question.text}\n\nAn earlier attempt was thrown away, because {proposal.problem}."
        return proposal

    def record(self, proposal: Proposal) -> Proposal:
        """Record a proposal that was made without asking the model."""
        return self._journal.record(self._new_key(proposal), proposal)

    def _try(self, asked: Proposal, text: str, rewrite: Rewrite, question: Question) -> Proposal:
        """Make one call with this text. Record and charge its prompt, or else why the reply has none."""
        completion = self._ask(key := self._new_key(asked), asked, text, rewrite)
        proposal = replace(asked, usage=completion.usage, cut_off=completion.finish_reason == "length")
        try:
            instruction = self._instruction_in(completion, rewrite)
        except UnusableReplyError as problem:
            proposal = replace(proposal, problem=f"the reply {problem}")
        else:
            parents = [rewrite.parent.id, *question.others]
            proposal = replace(proposal, parents=parents, failures=question.failures)
            proposal = with_instruction(proposal, rewrite.parent, rewrite.module, instruction, self._program)
        self._journal.record(key, proposal)
        if proposal.usage or not completion.error:
            self._budget.charge_proposal(proposal.usage)
        if completion.error:
            raise completion.error
        return proposal

    def _new_key(self, proposal: Proposal) -> str:
        """Number a try within its slot. A slot's tries come one after another, so a stop leaves no gap."""
        place = (proposal.generation, proposal.slot)
        earlier = [each for each in self._journal.proposals if (each.generation, each.slot) == place]
        if self._chat.finds_lost_replies:
            earlier = [each for each in earlier if each.candidate or each.problem]
        return f"proposal-{proposal.generation}-{proposal.slot}-{len(earlier)}"

    def _ask(self, key: str, asked: Proposal, question: str, rewrite: Rewrite) -> Completion:
        """Record a call in the journal, and send its question to the proposer."""
        self._journal.check()
        # A call counts from when it is sent, since a kill may lose its reply.
        self._journal.record(key, asked)
        try:
            return self._chat(self._mask(question), rewrite, key)
        except BaseException:
            self._journal.record(key, replace(asked, calls=0))
            raise

    def _instruction_in(self, completion: Completion, rewrite: Rewrite) -> str:
        """Return the new text in a reply, exactly as the model wrote it, or raise `UnusableReplyError`."""
        if completion.finish_reason in _UNFINISHED:
            raise UnusableReplyError(_UNFINISHED[completion.finish_reason])
        text = prompt_in(self._mask(completion.text), rewrite.parent.instruction(rewrite.module))
        for passage in self._program.fixed_passages(rewrite.module):
            if not has_passage(text, passage):
                raise UnusableReplyError(f"left out {passage}")
        if len(text) > (longest := self._program.longest(rewrite.module)):
            raise UnusableReplyError(f"was longer than {longest} characters")
        return text
