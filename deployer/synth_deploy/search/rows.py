"""A task's rows: reading them, telling when two are the same, and choosing those to hold out."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.client import TaskClient, TaskError, UnreachableError
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.rows import members_of, parse_id
from synth_deploy.search.request import RowChoice

HELDOUT_SPLITS = ("test", "heldout", "validation", "val", "dev")
# Rows are drawn from this many, so that a huge split costs no more to plan than a large one.
_ROWS_CONSIDERED = 100_000
# Some will turn out to be training rows under another id.
_SPARE_HELDOUT = 3
_NAMES_A_ROW = re.compile(r"(.*[_-]|.*[a-z](?=[A-Z]))?(?i:id|uuid|split|seed|index|idx|digest|hash)")
_NUMBERED_WORD = re.compile(r"\b(?=[^\W\d]*\d)\w+")
_QUOTES_AND_STOPS = re.compile(r"""["\u201c\u201d\u2018\u2019'\u3002\uff01\uff1f]|[.,;:!?\u2026](?!\w)""")

_Fields = dict[str, str]
"""A row's values as text, by their paths."""


class Splits:
    """Reads the ids and the rows of a task's splits."""

    def __init__(self, client: TaskClient) -> None:
        self._client = client
        taskset, self._by_seed = client.taskset()
        listed = {name: members_of(taskset, name) for name in section(taskset, "splits")}
        self._members = {name: members for name, members in listed.items() if members}
        if not self._members:
            raise TaskError("The task lists no rows.", hint="Give its /taskset a split with a size or ids.")
        self.names = list(self._members)

    def require(self, split: str) -> str:
        """Return a split's name, or refuse it if the task has no such split."""
        if split not in self._members:
            raise UsageError(f"The task has no split {split!r}.", hint=f"It has: {', '.join(self.names)}.")
        return split

    def ids(self, split: str, seeds: Sequence[int] | None = None) -> list[str]:
        """List the ids of a split's rows, or of those with these row seeds.

        Row seed 3 is the id `train:3` or, where ids carry no number, the fourth of them.
        """
        members = self._members[self.require(split)]
        listed = (each if isinstance(each, str) else f"{split}:{each}" for each in members[:_ROWS_CONSIDERED])
        ids = list(dict.fromkeys(listed))
        if not seeds:
            return ids
        numbered = {parsed[1]: each for each in ids if (parsed := parse_id(each))}
        known = numbered if len(numbered) == len(ids) else dict(enumerate(ids))
        last = len(members) - 1 if isinstance(members, range) else max(known)
        if isinstance(members, range):
            beyond = [seed for seed in seeds if seed > last]
            allowed = seeds if beyond and self._answers_to(split, beyond[0]) else set(seeds) - set(beyond)
            known |= {seed: f"{split}:{seed}" for seed in allowed}
        if missing := [seed for seed in seeds if seed not in known]:
            raise UsageError(
                f"The split {split!r} has no seed {missing[0]}.",
                hint=f"Its seeds go from {min(known)} to {last}.",
            )
        return [known[seed] for seed in dict.fromkeys(seeds)]

    def rows(self, split: str, ids: Sequence[str]) -> dict[str, Json]:
        """Fetch, for each id, the fields that name its row in a rollout request."""
        return self._client.rows(split, ids, self._by_seed)

    def _answers_to(self, split: str, seed: int) -> bool:
        """Tell whether the task has a row for a seed past its split's size, as when seeds start at 100."""
        try:
            (row,) = self.rows(split, [f"{split}:{seed}"]).values()
        except UnreachableError:
            raise
        except TaskError:
            return False
        return bool(row["task"].get("seed") == seed)


@dataclass(frozen=True)
class EarlierRows:
    """The rows that earlier sessions searched on, and those that they held out."""

    searched: Sequence[Json] = ()
    held_out: Sequence[Json] = ()


@dataclass(frozen=True)
class ChosenRows:
    """The ids of a session's training rows and held-out rows."""

    train_split: str
    train_size: int
    train: list[str]
    heldout_split: str
    heldout: list[str]
    rows: dict[str, Json]
    """Empty until they are fetched."""


def shuffled(ids: Iterable[str]) -> list[str]:
    """Shuffle row ids, the same way each time. The task's own order is often sorted by label."""
    return sorted(ids, key=lambda each: hashlib.sha256(each.encode(errors="replace")).digest())


def choose_rows(
    splits: Splits,
    choice: RowChoice,
    most_train: int,
    most_heldout: int,
    earlier: EarlierRows | None,
) -> ChosenRows:
    """Choose training rows, and held-out rows that differ from all of them.

    Without `earlier`, no row is fetched and only ids are compared. That is enough to show a budget.
    """
    train_split, heldout_split = split_names(splits, choice)
    ids, others = splits.ids(train_split, choice.seeds), splits.ids(heldout_split, choice.heldout_seeds)
    train = shuffled(ids)[: None if choice.seeds else most_train]
    not_sampled = len(ids) - len(train)
    in_train, kept = set(train), {row["task"]["task_id"] for row in (earlier or EarlierRows()).held_out}
    pool = sorted(shuffled(others), key=lambda each: (each not in kept, each in in_train))
    pool = pool[: _SPARE_HELDOUT * most_heldout]
    if earlier:
        rows = splits.rows(heldout_split, pool) | splits.rows(train_split, train)
        found = identities([*rows.values(), *earlier.searched, *earlier.held_out])
        identity, rest = dict(zip(rows, found, strict=False)), found[len(rows) :]
        searched, unseen = set(rest[: len(earlier.searched)]), set(rest[len(earlier.searched) :])
        train = [each for each in train if identity[each] not in unseen]
        pool = [each for each in pool if identity[each] not in searched]
    else:
        rows, identity = {}, {each: each for each in (*train, *pool)}
    train, heldout = _separate(train, pool, identity, choice, most_heldout)
    if not train:
        raise UsageError(
            "Every training row is held out, so none is left to search on.", hint="Choose other --seeds."
        )
    held = set(heldout)
    return ChosenRows(
        train_split=train_split,
        train_size=not_sampled + len(train),
        train=train,
        heldout_split=heldout_split,
        heldout=[each for each in others if each in held],
        rows={each: rows[each] for each in (*train, *heldout) if rows},
    )


def split_names(splits: Splits, choice: RowChoice) -> tuple[str, str]:
    """Choose the training split and the held-out split. They are the same if the task has only one."""
    asked = choice.heldout_split and splits.require(choice.heldout_split)
    likeliest = min(splits.names, key=lambda name: (name != "train", name == asked, name in HELDOUT_SPLITS))
    train = splits.require(choice.train_split or likeliest)
    return train, asked or next(
        (name for name in HELDOUT_SPLITS if name in splits.names and name != train), train
    )


def _separate(
    train: list[str], pool: list[str], identity: Mapping[str, Hashable], choice: RowChoice, most: int
) -> tuple[list[str], list[str]]:
    """Divide rows into training and held-out ones that share no identity.

    Where too few rows of the pool are new, training gives up rows until a third of all are held out.
    """
    trained = {identity[each] for each in train}
    distinct = list({identity[each]: each for each in reversed(pool)}.values())[::-1]
    new = [each for each in distinct if identity[each] not in trained]
    shared = [] if choice.seeds else [each for each in distinct if identity[each] in trained]
    least = most if choice.heldout_seeds else (len(trained) + len(new)) // 3
    heldout = (new + shared)[: min(max(len(new), least), most)]
    held = {identity[each] for each in heldout}
    return [each for each in train if identity[each] not in held], heldout


def row_content(row: Json) -> Json:
    """Return a row's own fields, without those that only name it. `row` is as `Splits.rows` gives it."""
    return {name: value for name, value in row["task"].items() if name not in ("task_id", "split", "seed")}


def identities(rows: Sequence[Json]) -> list[Hashable]:
    """Give each row a value that is equal for rows that may be the same.

    Rows are compared by the fields that vary within every split. One that varies only in its numbers, such
    as a line number or a time, counts only if the others do not suffice. Where most rows still look alike,
    the task shows too little of them to tell, and rows are the same if their row seeds are equal too.
    A row that is nothing but ids of the task's own is known by those ids.
    """
    fields = [dict(_flat(row["task"])) or _own_ids(row["task"]) for row in rows]
    splits: dict[str, dict[str, _Fields]] = defaultdict(dict)
    for row, own in zip(rows, fields, strict=True):
        splits[str(row["task"].get("split"))][str(row["task"]["task_id"])] = own
    groups = [list(split.values()) for split in splits.values()]
    for form, enough in ((partial(_NUMBERED_WORD.sub, ""), 0.9), (str, 0.5)):
        telling = set.intersection(*(_varying(group, form) for group in groups))
        distinct = sum(len({_content(each, telling) for each in group} - {()}) for group in groups)
        if distinct > enough * sum(map(len, groups)):
            return [_content(each, telling) for each in fields]
    return [(_content(each, telling), _seed(row["task"])) for row, each in zip(rows, fields, strict=True)]


def _own_ids(task: Json) -> _Fields:
    """Return the ids that the task gave a row, unless it has a row seed, which then says what it is."""
    named = {} if "seed" in task else row_content({"task": task})
    return {name: str(value) for name, value in named.items()}


def _varying(rows: Sequence[_Fields], form: Callable[[str], str]) -> set[str]:
    """Return the paths whose values differ between rows once put in this form. Of a lone row, all."""

    def varies(path: str) -> bool:
        forms = map(form, {each.get(path, "") for each in rows})
        first = next(forms)
        return len(rows) == 1 or any(each != first for each in forms)

    return set(filter(varies, set[str]().union(*rows)))


def _content(fields: _Fields, paths: set[str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(pair for pair in fields.items() if pair[0] in paths))


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield a row's paths and values, less ids, letter case, spacing, quotation marks and stops."""
    if isinstance(value, dict):
        for name, each in value.items():
            if not _NAMES_A_ROW.fullmatch(name):
                yield from _flat(each, f"{path}.{name}")
    elif isinstance(value, list):
        yield path, " ".join(text for each in value for _, text in sorted(_flat(each)))
    elif value is not None:
        yield path, " ".join(_QUOTES_AND_STOPS.sub("", str(value)).casefold().split())


def _seed(task: Json) -> str:
    """Return a row's seed, or else the number that its id ends in."""
    number = re.search(r"(?<![0-9])[0-9]{1,18}$", task_id := str(task["task_id"]))
    return str(task.get("seed", int(number[0]) if number else task_id))
