"""Runs the product's own search in this process. Only the network and the journal's storage are replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import httpx

from benchmarks.search.tasks import LabelTask, Row, feedback
from synth_deploy.contract.client import TaskClient
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.model_calls import one_call
from synth_deploy.search.entry import run_search
from synth_deploy.search.journal import Journal
from synth_deploy.search.proposer.chat import Completion
from synth_deploy.search.request import SessionRequest

_AT_ONCE = 8
_HELDOUT_ROWS = 20
"""The verdict is not what is measured, so it gets few."""

Play = Callable[[dict[str, str], Json], Json]
"""Takes a candidate and a row, and returns a rollout's result."""


class MemoryStore:
    """A journal's storage in memory. It notes the best prompt of each event, and the rollouts by then."""

    session_id = "benchmark"

    def __init__(self) -> None:
        self._entries: dict[str, Json] = {}
        self._details: dict[str, Json | None] = {}
        self._plan: Json | None = None
        self.leaders: list[tuple[int, dict[str, str]]] = []
        self.details = self._details.get

    @property
    def rollouts(self) -> int:
        return sum(entry.get("tries", 0) for entry in self.entries().values())

    def entries(self) -> dict[str, Json]:
        return dict(self._entries)

    def append(self, key: str, entry: Json, details: Json | None = None) -> None:
        self._entries[key] = entry
        self._details[key] = details or self._details.get(key)

    def flush(self) -> None:
        pass

    def plan(self) -> Json | None:
        return self._plan

    def save_plan(self, plan: Json) -> None:
        self._plan = plan

    def announce(self, key: str, event: Json, results: Json) -> None:
        if results and not event.get("heldout"):
            self.leaders.append((self.rollouts, results["best_prompt"]["candidate"]))

    def wanted(self) -> Any:
        return "running"


class TaskInProcess(TaskClient):
    """Answers as a server of the container contract would."""

    def __init__(self, seed: dict[str, str], splits: Mapping[str, Sequence[Json]], play: Play) -> None:
        self.url = "http://127.0.0.1"
        self._seed, self._splits, self._play = seed, splits, play

    def send(self, route: str, body: Json | None = None, **options: Any) -> httpx.Response:
        return httpx.Response(200, json=self._answer(route, body or {}))

    def _answer(self, route: str, body: Json) -> Json:
        if route == "/program":
            return {"seed_candidate": self._seed}
        if route == "/taskset":
            return {"splits": {split: len(rows) for split, rows in self._splits.items()}}
        if route == "/taskset/tasks":
            rows = self._splits[body["split"]]
            return {"tasks": [rows[int(each.partition(":")[2])] for each in body["task_ids"]]}
        return self._play(body["candidate"], body["task"]) if route == "/rollout" else {}


class ProposerInProcess:
    """Has a function answer each question, for one token in and one out."""

    finds_lost_replies = False

    def __init__(self, propose: Callable[[str], str]) -> None:
        self._propose = propose

    def __call__(self, question: str, rewrite: object, key: str) -> Completion:
        return Completion(self._propose(question), "stop", [one_call("proposer", "", 1, 1)])


def optimize(task: TaskInProcess, propose: Callable[[str], str], store: MemoryStore, **fields: Any) -> Json:
    """Run a session to its end, and return its results. `fields` are those of the sessions API."""
    request = SessionRequest.parse({"container_url": task.url, "policy": {"model": "task"}, **fields})
    return run_search(request, task, ProposerInProcess(propose), Mask([]), _AT_ONCE, Journal(store))


def search(
    task: LabelTask,
    answer: Callable[[str, str], str],
    propose: Callable[[str], str],
    rollouts: int,
    *,
    shows_labels: bool = True,
) -> list[tuple[int, str]]:
    """Each prompt that a session would hand over if it were stopped, with the rollouts spent by then."""
    labels = dict(task.train + task.heldout)

    def play(candidate: dict[str, str], row: Json) -> Json:
        reply, label = answer(candidate["system"], row["text"]), labels[row["text"]]
        return {"reward": float(reply == label), "feedback": feedback(reply, Row(row["text"], label))}

    splits = {
        split: [row._asdict() if shows_labels else {"text": row.text} for row in rows]
        for split, rows in (("train", task.train), ("test", task.heldout[:_HELDOUT_ROWS]))
    }
    store, served = MemoryStore(), TaskInProcess({"system": task.seed_prompt}, splits, play)
    optimize(served, propose, store, max_rollouts=rollouts + 2 * _HELDOUT_ROWS)
    return [(spent, candidate["system"]) for spent, candidate in store.leaders]
