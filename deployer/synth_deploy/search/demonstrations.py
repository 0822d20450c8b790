"""Few-shot demonstrations: what the model was asked, and what it said, in rollouts that went well."""

import json
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from synth_deploy.contract.model_calls import ModelCall
from synth_deploy.search.journal import Proposal
from synth_deploy.search.program import Program
from synth_deploy.search.prompts import Prompts, ScoredPrompt

_LONGEST = 1500
_RECOGNIZED_BY = 60
_ROLLOUTS_READ = 32
_PLACEHOLDER = re.compile(r"\$?\{+[^{}]*\}+")
_ONE_XML_ELEMENT = re.compile(r"\s*(<\?xml.*?\?>\s*)?<([\w:.-]+)\b.*</\2>\s*", re.DOTALL)


def with_instruction(
    proposal: Proposal, parent: ScoredPrompt, module: str, instruction: str, program: Program
) -> Proposal:
    """Give a proposal the parent's prompt with a new instruction in one module. Demonstrations stay."""
    instructions = {name: parent.instruction(name) for name in parent.candidate} | {module: instruction}
    return _assembled(proposal, instructions, parent.origin.demonstrations, program)


def with_new_demonstrations(
    proposal: Proposal, parent: ScoredPrompt, prompts: Prompts, program: Program, most: int
) -> Proposal | None:
    """Give a proposal the parent's instructions with up to `most` demonstrations a module, drawn anew.

    Returns None if no rollout can serve as a demonstration.
    """
    draws = random.Random(f"{proposal.generation}-{proposal.slot}")
    chosen: dict[str, dict[str, str]] = {module: {} for module in parent.candidate}
    for module, shown in chosen.items():
        for row, text in _offers(prompts, module, bool(program.placeholders(module)), draws):
            if len(shown) < most:
                shown.setdefault(row, text)
    instructions = {module: parent.instruction(module) for module in parent.candidate}
    assembled = _assembled(replace(proposal, parents=[parent.id]), instructions, chosen, program)
    return assembled if assembled.demonstrations else None


def _assembled(
    proposal: Proposal,
    instructions: Mapping[str, str],
    demonstrations: Mapping[str, Mapping[str, str]],
    program: Program,
) -> Proposal:
    """Join each module's instruction with as many of its demonstrations as fit, each of them whole."""
    candidate, used = dict(instructions), {}
    for module, offered in demonstrations.items():
        instruction, shown = instructions[module], dict[str, str]()
        if _is_one_document(instruction):
            continue
        for row, text in offered.items():
            block = "\n\n".join(["Examples:", *shown.values(), text])
            # A template ends where its input goes, so there the demonstrations come first.
            joined = (
                f"{block}\n\n{instruction}" if program.placeholders(module) else f"{instruction}\n\n{block}"
            )
            if len(joined) <= program.longest(module):
                candidate[module], shown[row], used[module] = joined, text, shown
    bare = {module: instructions[module] for module in used}
    return replace(proposal, candidate=candidate, instructions=bare, demonstrations=used)


def _is_one_document(text: str) -> bool:
    """Tell whether a text is one JSON value or one XML element, which any text beside it would spoil."""
    try:
        return isinstance(json.loads(text), dict | list)
    except ValueError:
        return bool(_ONE_XML_ELEMENT.fullmatch(text))


def _offers(
    prompts: Prompts, module: str, is_template: bool, draws: random.Random
) -> Iterator[tuple[str, str]]:
    """Yield rows and their demonstrations, from random rollouts in the top tenth of the rewards' range."""
    lowest, highest = prompts.reward_range()
    least = highest - (highest - lowest) / 10
    good = [
        (row, prompt)
        for prompt in prompts
        for row, reward in sorted(prompt.rewards.items())
        if reward is not None and reward >= least and (reward > lowest or reward >= 1)
    ]
    for row, prompt in draws.sample(good, min(len(good), _ROLLOUTS_READ)):
        calls, is_only_module = prompt.scores[row].details().transcript, len(prompt.candidate) == 1
        text = _demonstration(calls, prompt.candidate[module], is_only_module=is_only_module)
        # A task that fills in a template could take a brace for the start of a placeholder.
        if text and len(text) <= _LONGEST and not (is_template and re.search("[{}]", text)):
            yield row, text


def _demonstration(calls: Sequence[ModelCall], instruction: str, *, is_only_module: bool) -> str | None:
    """Write the input and the reply of the first model call that was given this module's text."""
    opening = max(_PLACEHOLDER.split(instruction), key=len).strip()[:_RECOGNIZED_BY]
    for call in calls:
        messages = call.get("messages", [])
        asked = [each["content"] for each in messages if each["role"] == "user"]
        is_ours = any(opening in each["content"] for each in messages) if opening else is_only_module
        if is_ours and asked and call.get("reply"):
            return f"Input: {_without(instruction, asked[-1])}\nOutput: {call['reply'].strip()}"
    return None


def _without(instruction: str, message: str) -> str:
    """Return what the task put into a message, where it sends the instruction in the same one."""
    for piece in _PLACEHOLDER.split(instruction):
        if len(piece.strip()) > 3:
            message = message.replace(piece.strip(), "", 1)
    return message.strip()
