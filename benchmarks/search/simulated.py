"""Tasks whose true score is known.

Rows come in kinds, a few common and many rare. A row is usually right if the prompt has the rule for its
kind, which the feedback on a wrong row spells out. The proposer takes up some of the rules that it is
shown, sometimes forgets one, and sometimes adds a harmful sentence that no feedback points to.
"""

import functools
import math
import random
import re
from dataclasses import dataclass

from benchmarks.search.problem import Candidate, Played

_KINDS = 40
_WEIGHTS = [1 / (kind + 2) for kind in range(_KINDS)]
_WITH_RULE, _WITHOUT_RULE = 0.9, 0.2
_TAKES_UP, _MOST_TAKEN_UP, _FORGETS, _ADDS_HARM, _DROPS_HARM = 0.7, 5, 0.03, 0.3, 0.1
_TAKES_SHORTCUT, _ADDS_A_TIP, _HELP_OF_A_TIP = 0.6, 0.3, 0.1
_HELP_OF_A_DEMONSTRATION = 0.06
_FINDS_THE_FORMAT, _WITHOUT_THE_FORMAT = 0.15, 0.3
_IDEAS_IN_A_REWRITE, _USUAL_IDEA = 2, 0.25


@dataclass(frozen=True)
class Variant:
    rows: int = 300
    exact: bool = False
    """A prompt always scores the same on a row."""
    graded: bool = False
    """Rewards go from 0 to 10."""
    modules: int = 1
    rewords: bool = False
    """The proposer keeps no sentence as it was."""
    shortcut: bool = False
    """A first rewrite often takes a shortcut. It solves half of the kinds at once, and the rest never."""
    misleads: bool = False
    """Harmful sentences repeat the feedback's words, and some that no feedback points to are helpful."""
    needs_format: bool = False
    """Most right answers are lost until the prompt names their format, which no feedback points to."""
    opaque: bool = False
    """No sentence shares a word with the feedback, or with another sentence."""
    ideas: bool = False
    """There are no rules to learn. Each idea helps or harms all rows, and both are as likely."""
    wordy: bool = False
    """Rows and sentences are mostly words that mean nothing, some common and some rare."""
    joint: str = ". "
    """What the proposer puts between two rules."""
    nothing_helps: bool = False
    all_harms: bool = False
    demonstrations: bool = False
    """Each worked example helps a little on every row, and as much as a rule on its own kind."""


VARIANTS = {
    "noisy": Variant(),
    "exact": Variant(exact=True),
    "graded": Variant(graded=True),
    "reworded": Variant(rewords=True),
    "misleading": Variant(misleads=True),
    "3 modules": Variant(modules=3),
    "local optimum": Variant(shortcut=True, exact=True),
    "one big fix": Variant(needs_format=True),
    "no shared words": Variant(opaque=True),
    "general ideas": Variant(ideas=True, opaque=True),
    "wordy": Variant(wordy=True),
    "one sentence": Variant(joint=", "),
    "one piece": Variant(joint=" and "),
    "20 rows": Variant(rows=20),
    "5,000 rows": Variant(rows=5000),
    "nothing helps": Variant(nothing_helps=True),
    "every edit harms": Variant(all_harms=True),
    "demonstrations": Variant(demonstrations=True),
}


class Simulated:
    def __init__(self, variant: Variant, seed: int) -> None:
        self._variant = variant
        self.perfect = 10.0 if variant.graded else 1.0
        self._draws = draws = random.Random(seed)
        self.seed = {f"module{n}": f"Be module {n}." for n in range(variant.modules)}
        kinds = draws.choices(range(_KINDS), _WEIGHTS, k=variant.rows + 200)
        rows = [f"row {seed}-{number}{self._padding(60)} kind {kind}" for number, kind in enumerate(kinds)]
        self.train, self.test = rows[: variant.rows], rows[variant.rows :]
        self._difficulty = {row: draws.random() for row in rows}

    def play(self, candidate: Candidate, row: str) -> Played:
        kind = int(row.rpartition(" ")[2])
        chance = _chances(self._variant, tuple(candidate.values()))[kind]
        if self._variant.graded:
            reward = 10 * chance + 3 * (self._difficulty[row] - 0.5) + self._draws.gauss(0, 1.5)
            reward, is_right = min(max(reward, 0), 10), reward > 7
        else:
            luck = self._difficulty[row] if self._variant.exact else self._draws.random()
            reward = float(is_right := luck < chance)
        feedback = "Right." if is_right else f"Wrong. It needs rule {kind}."
        return Played(reward, feedback, "right" if is_right else "wrong")

    def label(self, row: str) -> str:
        """What a data set's labels would tell an optimizer that reads no feedback."""
        return f"It needs rule {row.rpartition(' ')[2]}."

    def true_score(self, candidate: Candidate) -> float:
        chances = _chances(self._variant, tuple(candidate.values()))
        return sum(map(float.__mul__, _WEIGHTS, chances)) / sum(_WEIGHTS)

    def rewrite(self, instruction: str, evidence: str) -> str:
        draws, variant = self._draws, self._variant
        first, *others = _clauses(variant, instruction)
        module = int(first.split()[2])
        loses = dict.fromkeys(("Follow", "Use", "Keep"), _FORGETS) | dict.fromkeys(("Add", "It"), _DROPS_HARM)
        kept = [each for each in others if draws.random() >= loses.get(each.split()[0], 0)]
        if variant.ideas:
            ideas = (f"Use idea {draws.randrange(10**6)}" for _ in range(_IDEAS_IN_A_REWRITE))
            return " ".join(
                f"{each}." for each in (first, *(each.encode().hex() for each in (*kept, *ideas)))
            )
        shown = dict.fromkeys(map(int, re.findall(r"needs rule (\d+)", evidence)))
        known = set(map(int, re.findall(r"Follow rule (\d+)", " ".join(others))))
        new = [kind for kind in shown if kind % variant.modules == module and kind not in known]
        kept += [f"Follow rule {kind}" for kind in new if draws.random() < _TAKES_UP][:_MOST_TAKEN_UP]
        if draws.random() < _ADDS_HARM:
            misread = variant.misleads and shown
            kept.append(
                f"It needs rule {draws.choice([*shown])} only"
                if misread
                else f"Add quirk {draws.randrange(30, 250)}"
            )
        if variant.misleads and draws.random() < _ADDS_A_TIP:
            kept.append(f"Use tip {draws.randrange(1000)}")
        if variant.needs_format and "format" not in instruction and draws.random() < _FINDS_THE_FORMAT:
            kept.append("Keep the format")
        if variant.shortcut and " way" not in instruction:
            kept.append("Go the short way" if draws.random() < _TAKES_SHORTCUT else "Go the long way")
        kept = [each if each in others else each + self._padding(12) for each in kept]
        if variant.opaque:
            kept = [each.encode().hex() for each in kept]
        wording = f" v{draws.randrange(10**6)}" if variant.rewords else ""
        return variant.joint.join(each + wording for each in (first, *kept)) + "."

    def _padding(self, words: int) -> str:
        """Each word is about as common as its rank would be in English."""
        return "".join(f" w{int(5000 ** self._draws.random())}" for _ in range(words * self._variant.wordy))


def _clauses(variant: Variant, text: str) -> list[str]:
    first, *others = (re.sub(r" v\d+$", "", each) for each in text.removesuffix(".").split(variant.joint))
    return [first, *(bytes.fromhex(each).decode() if variant.opaque else each for each in others)]


@functools.lru_cache(4096)
def _chances(variant: Variant, texts: tuple[str, ...]) -> list[float]:
    """Of a right answer, for each kind."""
    if variant.nothing_helps:
        return [0.3 + 0.4 * (kind % 2) for kind in range(_KINDS)]
    text = " ".join(". ".join(_clauses(variant, each)) + "." if variant.opaque else each for each in texts)
    if variant.ideas:
        odds = math.exp(
            sum(random.Random(each).gauss(0, _USUAL_IDEA) for each in re.findall(r"idea (\d+)", text))
        )
        return [_WITH_RULE / (1 + math.exp(1 - kind % 3) / odds) for kind in range(_KINDS)]
    if variant.all_harms:
        return [0.6 * 0.97 ** (text.count(".") - 1)] * _KINDS
    known = set(map(int, re.findall(r"Follow rule (\d+)", text)))
    without = _WITH_RULE - (_WITH_RULE - _WITHOUT_RULE) * (1 - _HELP_OF_A_TIP) ** text.count("Use tip")
    if variant.demonstrations:
        worked = re.findall(r"kind (\d+)\s+Output: right", text)[:4]
        known.update(map(int, worked))
        without += _HELP_OF_A_DEMONSTRATION * len(worked)
    if "short way" in text:
        known = set(range(0, _KINDS, 2))
    unharmed = _WITHOUT_THE_FORMAT if variant.needs_format and "format" not in text else 1.0
    for thousandths in re.findall(r"quirk (\d+)", text):
        unharmed *= 1 - int(thousandths) / 1000
    for kind in re.findall(r"rule (\d+) only", text):
        unharmed *= 0.97 - int(kind) % 5 / 20
    return [unharmed * (_WITH_RULE if kind in known else without) for kind in range(_KINDS)]
