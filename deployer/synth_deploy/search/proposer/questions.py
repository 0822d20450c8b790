"""Writes the question to the proposer: the instruction, the user's goal, and all that rollouts have shown."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from synth_deploy.contract.model_calls import ModelCall, TranscriptMessage
from synth_deploy.search.excerpts import cut, fair_shares, field_texts
from synth_deploy.search.journal import TaskSnapshot
from synth_deploy.search.plan import Plan
from synth_deploy.search.prompts import Prompts, ScoredPrompt
from synth_deploy.search.rows import row_content
from synth_deploy.search.scores import MODULE_FEEDBACK
from synth_deploy.search.selection import REWARD, Selection, task_objectives
from synth_deploy.search.shapes import Candidate
from synth_deploy.search.statistics import paired_rewards

# The room in a question, in characters
_FOR_FAILURES, _FOR_SUCCESSES, _FOR_UNRUN_ROWS = 40_000, 10_000, 20_000
MOST_EXAMPLE_CHARACTERS = _FOR_FAILURES + _FOR_SUCCESSES + _FOR_UNRUN_ROWS
_FOR_A_PART = 4000
_FEWEST_FAILURES, _FEWEST_SUCCESSES = 10, 2
_LINES_AT_EACH_END = 8
_OTHER_VERSIONS = ("Version A", "Version B")
_USUAL_LENGTH, _GROWTH = 3000, 1.1
"""A rewrite is asked to stay under this many characters, or to grow by no more than this factor."""

Example = dict[str, str]
"""What the proposer reads about one rollout: text by heading."""


@dataclass(frozen=True)
class Rewrite:
    """A request for a new text of one module."""

    parent: ScoredPrompt
    module: str
    approach: str
    """A sentence or two on how to go about it. Different approaches give different prompts to race."""


@dataclass(frozen=True)
class Question:
    """The text for the proposer, and what it was made from."""

    text: str
    failures: list[str]
    """The rows in it on which the parent fell short."""
    others: list[str]
    """The ids of the other prompts in it."""


class QuestionWriter:
    """Writes a session's questions, from its prompts and their scores so far."""

    def __init__(self, plan: Plan, task: TaskSnapshot, prompts: Prompts, selection: Selection) -> None:
        self._plan = plan
        self._program = plan.prompt_program
        self._task = task
        self._prompts = prompts
        self._selection = selection

    def write(self, rewrite: Rewrite, generation: int, unrun_rows: Sequence[str]) -> Question:
        """Write the question for a rewrite. `unrun_rows` are training rows to show as they are."""
        parent, module = rewrite.parent, rewrite.module
        others = self._other_versions(parent, module)
        failures, successes = self._examples(parent, module, others)
        sections = {
            "The other modules": self._other_modules(parent, module),
            "The task": self._task.guidance,
            "The user's goal": self._plan.goal,
            "Other versions that were tried": "\n\n".join(
                self._describe(other, name, parent, module) for name, other in others.items()
            ),
            "How the instruction did": self._results(parent, [*failures.values(), *successes.values()]),
            "More inputs of this task, which have not been run": self._unrun(unrun_rows, generation),
            "What to write": "\n".join([rewrite.approach, *self._rules(parent, module)]),
        }
        where = f'the module "{module}" of a program' if len(self._program.targets) > 1 else "its prompt"
        opening = (
            f"A language model is given this instruction as {where}:\n{fenced(parent.instruction(module))}"
        )
        text = "\n\n".join([opening, *(f"# {title}\n{text}" for title, text in sections.items() if text)])
        return Question(text, list(failures), [other.id for other in others.values()])

    def _other_versions(self, parent: ScoredPrompt, module: str) -> dict[str, ScoredPrompt]:
        """Return the latest prompts that raced against the parent with another text, by a short name."""
        rivals = (
            other
            for other in reversed(list(self._prompts))
            if other.instruction(module) != parent.instruction(module) and not other.is_broken
            if paired_rewards(other.rewards, parent.rewards)
        )
        return dict(zip(_OTHER_VERSIONS, rivals, strict=False))

    def _describe(self, other: ScoredPrompt, name: str, parent: ScoredPrompt, module: str) -> str:
        """Write another version's text, and its score beside the parent's."""
        theirs, ours = zip(*paired_rewards(other.rewards, parent.rewards), strict=True)
        return (
            f"{name} scored {fmean(theirs):.3g} on {len(ours)} inputs where the instruction above scored "
            f"{fmean(ours):.3g}{self._objectives(other)}:\n{fenced(other.instruction(module))}"
        )

    def _other_modules(self, parent: ScoredPrompt, module: str) -> str:
        """Write the texts of the program's other modules, cut to fit."""
        texts = {name: parent.instruction(name) for name in parent.candidate if name != module}
        shares = fair_shares([len(text) for text in texts.values()], 2 * _FOR_A_PART)
        return "\n".join(
            f'"{name}": {cut(texts[name], share)}' for name, share in zip(texts, shares, strict=True)
        )

    def _examples(
        self, parent: ScoredPrompt, module: str, others: dict[str, ScoredPrompt]
    ) -> tuple[dict[str, Example], dict[str, Example]]:
        """Return as many of the parent's failures as fit, worst first, and then some of its successes."""
        lowest, highest = self._prompts.reward_range()
        # Among equals the newest rows come first, since no proposer has read them yet.
        rewards = {row: lowest if each is None else each for row, each in reversed(parent.rewards.items())}
        rows = sorted(rewards, key=rewards.__getitem__)
        good = [row for row in rows if rewards[row] == highest > lowest]
        bad = rows[: len(rows) - len(good)]

        def read(some: list[str]) -> Iterator[tuple[str, Example]]:
            return ((row, self._example(parent, row, module, others)) for row in some)

        return (
            _fitted(read(bad), _FOR_FAILURES, _FEWEST_FAILURES),
            _fitted(read(good), _FOR_SUCCESSES, _FEWEST_SUCCESSES),
        )

    def _input(self, row: str, limit: int) -> str:
        """Write a row's own fields, one to a line."""
        fields = field_texts(row_content(self._task.rows[row]), limit)
        return "\n".join(f"{name}: {text}" for name, text in fields.items())

    def _example(
        self, prompt: ScoredPrompt, row: str, module: str, others: dict[str, ScoredPrompt]
    ) -> Example:
        """Gather what the proposer reads about a prompt's rollout on one row."""
        score = prompt.scores[row]
        details = score.details()
        differing = {
            name: reward
            for name, other in others.items()
            if (reward := other.rewards.get(row)) is not None and reward != score.reward
        }
        parts = {
            "Input": self._input(row, _FOR_A_PART) or f"row: {row}",
            "Model calls": _conversation(details.transcript, prompt.candidate),
            "Reward": "None: the rollout failed." if score.reward is None else f"{score.reward:g}",
            "Objectives": ", ".join(
                f"{name} {value:g}" for name, value in score.objectives.items() if name != REWARD
            ),
            "Error": score.error[-1000:],
            **{
                heading: text
                for heading, text in details.feedback.items()
                if not heading.startswith(MODULE_FEEDBACK) or heading == MODULE_FEEDBACK + module
            },
            "Other versions' rewards": ", ".join(f"{name} {reward:g}" for name, reward in differing.items()),
        }
        return {heading: text for heading, text in parts.items() if text}

    def _results(self, parent: ScoredPrompt, examples: Sequence[Example]) -> str:
        """Write the parent's mean reward and its examples."""
        summary = (
            f"Its mean reward is {parent.mean or 0:.3g} on {len(parent.scores)} inputs"
            f"{self._objectives(parent)}. A higher reward is better. The worst results come first."
        )
        return f"{summary}\n\n{_numbered(examples)}"

    def _objectives(self, prompt: ScoredPrompt) -> str:
        """Write a prompt's means of the objectives that matter here, in brackets."""
        names = dict.fromkeys(
            [*task_objectives([prompt]), *(each.name for each in self._selection.requirements)]
        )
        means = (
            f"{name} {value:.4g}"
            for name in names
            if (value := self._selection.measure(prompt, name)) is not None
        )
        return f" ({listed})" if (listed := ", ".join(means)) else ""

    def _unrun(self, rows: Sequence[str], generation: int) -> str:
        """Write rows as the task gives them. They often hold the right answer, and cost no rollout."""
        start = len(rows) * ((generation - 1) % 3) // 3  # If not all fit, each generation reads others.
        texts, room = [], _FOR_UNRUN_ROWS
        for row in (*rows[start:], *rows[:start]):
            text = self._input(row, _FOR_A_PART // 2)
            if (room := room - len(text)) < 0:
                break
            texts.append(text)
        return "\n\n".join(filter(None, dict.fromkeys(texts)))

    def _rules(self, parent: ScoredPrompt, module: str) -> Iterator[str]:
        """Yield the sentences that say what a reply has to keep to."""
        yield "The model sees only the instruction and a new input, so say what carries over to new inputs."
        if (objective := self._program.objective(module)) in task_objectives([parent]):
            yield f"This module is optimized for {objective}, and the reward must not fall."
        if requirements := self._selection.requirements:
            yield (
                f"The user requires these means by input: {', '.join(map(str, requirements))}. "
                "Meeting them comes before the reward."
            )
        for passage in self._program.fixed_passages(module):
            yield f"Keep this exactly as it is: {passage}"
        broken = [each for each in self._prompts if each.is_broken]
        if broken:
            yield (
                "An earlier attempt was thrown away, because its text made the program fail. Braces can do "
                "that, where the program fills in a template. "
                f"The error was: {next(iter(broken[-1].failures.values())).error[-500:]}"
            )
        yield f"Say each thing once, and stay under {self._length(parent, module)} characters."
        yield (
            "Reply with the whole new instruction between ``` lines. "
            "If it holds a fenced block of its own, fence the whole with four backticks."
        )

    def _length(self, parent: ScoredPrompt, module: str) -> int:
        """Return the length to ask for. It is well under the limit, since models count badly."""
        length = len(parent.instruction(module))
        limits = [max(_USUAL_LENGTH, length * _GROWTH), self._program.longest(module) * 3 / 4]
        for each in self._selection.requirements:
            if each.name == "prompt_chars" and each.is_ceiling:
                limits.append(max((each.limit - parent.characters + length) * 0.9, 20))
        return round(min(limits))


def _numbered(examples: Iterable[Example]) -> str:
    return "\n\n".join(
        "\n".join([f"## Example {number}", *(f"[{heading}]\n{text}" for heading, text in example.items())])
        for number, example in enumerate(examples, 1)
    )


def fenced(text: str) -> str:
    """Put a text between fences that are longer than any in it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def _fitted(examples: Iterable[tuple[str, Example]], room: int, fewest: int) -> dict[str, Example]:
    """Take examples by row until the room is full. The first few are always taken, and cut if need be."""
    taken: dict[str, Example] = {}
    used = 0
    for row, example in examples:
        used += sum(map(len, chain(example, example.values())))
        if used > room and len(taken) >= fewest:
            break
        taken[row] = example
    shares = iter(fair_shares([len(text) for each in taken.values() for text in each.values()], room))
    return {
        row: {name: cut(text, next(shares)) for name, text in each.items()} for row, each in taken.items()
    }


def _conversation(calls: Sequence[ModelCall], candidate: Candidate) -> str:
    """Write a rollout's model calls. A message that an agent sends with every call is written once."""
    lines: list[str] = []
    for call in calls:
        lines += [line for each in call.get("messages", []) if (line := _line(each, candidate)) not in lines]
        if reply := call.get("reply"):
            lines.append(_line({"role": "assistant", "content": reply}, candidate))
    if len(lines) > 2 * _LINES_AT_EACH_END:  # A few turns that can be read say more than scraps of all.
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = ["[...]"]
    shares = fair_shares([len(line) for line in lines], 2 * _FOR_A_PART)
    return "\n".join(cut(line, share) for line, share in zip(lines, shares, strict=True))


def _line(message: TranscriptMessage, candidate: Candidate) -> str:
    """Write one message, with a short mark in place of the prompt's own text."""
    text = message["content"]
    for name, instruction in candidate.items():
        text = text.replace(instruction, f"[the instruction {name}]") if instruction.strip() else text
    return f"{message['role']}: {text}"
