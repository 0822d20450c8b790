"""The search, run in this process, where it is interrupted, short of money, or misled by its first rows."""

import itertools
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

from benchmarks.search.ours import MemoryStore, ProposerInProcess, TaskInProcess, optimize
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.model_calls import one_call
from synth_deploy.search.earlier import EarlierSession
from synth_deploy.search.entry import account, run_search
from synth_deploy.search.journal import Journal, JournalReader, Stop
from synth_deploy.search.proposer.chat import Completion
from synth_deploy.search.request import SessionRequest

SEED = "Do the task, and take care."
FAILED = {"status": "failed", "status_detail": "The reply was not understood."}
# A rollout costs $0.001, and a call to the proposer $1.
PRICES = {"task": [1000, 0], "proposer": [1_000_000, 0]}
HALF = {"reward": 0.5, "usage": {"prompt_tokens": 1, "completion_tokens": 0}}


def task_of(play, seed=SEED, train=200):
    sizes = {"train": train, "test": 10}
    splits = {split: [{"text": f"{split} {n}"} for n in range(size)] for split, size in sizes.items()}
    return TaskInProcess({"system": seed}, splits, lambda candidate, row: play(candidate["system"], row))


def numbering():
    """A proposer whose every prompt is new, and longer than the seed prompt."""
    numbers = itertools.count()
    return lambda question: f"{SEED} Note {next(numbers)}."


def usage_in(store):
    return account(JournalReader(store, store.plan()), {}, completed=False)["usage"]


def test_a_proposal_is_kept_when_the_one_beside_it_was_stopped_before_its_call():
    class Stopping(MemoryStore):
        has_stopped = False

        def append(self, key, entry, details=None):
            if entry["type"] == "proposal" and entry["slot"] == 0 and not self.has_stopped:
                self.has_stopped = True
                raise Stop
            super().append(key, entry, details)

    store, task, propose = Stopping(), task_of(lambda text, row: HALF), numbering()
    with pytest.raises(Stop):
        optimize(task, propose, store, gepa={"generations": 1})
    optimize(task, propose, store, gepa={"generations": 1})
    texts = {each.candidate["system"] for each in JournalReader(store, store.plan()).proposals}
    assert texts == {f"{SEED} Note 0.", f"{SEED} Note 1."}
    assert usage_in(store)["proposer_calls"] == 2


def spend_on_unusable_replies(max_cost, population):
    """Run a session whose proposer gives one generation of prompts, and then empty replies side by side."""
    calls, usable, store = itertools.count(), numbering(), MemoryStore()
    together = threading.Barrier(population)

    def propose(question):
        if (number := next(calls)) < population:
            return usable(question)
        if number < 2 * population:
            together.wait(30)
        time.sleep(0.02 * (number % population + 1))
        return ""

    fields = {"max_cost": max_cost, "prices": PRICES, "gepa": {"population_size": population}}
    return optimize(task_of(lambda text, row: HALF), propose, store, **fields), usage_in(store)


def test_proposals_that_are_asked_again_side_by_side_keep_to_the_cost_limit():
    _, usage = spend_on_unusable_replies(max_cost=8.9, population=4)
    assert usage["proposer_calls"] == 8
    assert usage["cost"]["dollars"] <= 8.9


def test_an_unusable_reply_that_takes_the_last_money_leads_to_the_verdict():
    results, _ = spend_on_unusable_replies(max_cost=2.9, population=1)
    assert results["heldout"]["rows"] == 10


@pytest.mark.parametrize(
    "later", [FAILED, {"reward": 1, "objective_scores": [{"objective": "safety", "value": 0}]}]
)
def test_a_prompt_that_leads_on_the_first_rows_and_then_proves_unfit_does_not_win(later):
    runs = Counter()

    def play(text, row):
        runs[text] += 1
        if text != SEED and runs[text] > 16:
            return later
        return {"reward": float(text != SEED), "objective_scores": [{"objective": "safety", "value": 1}]}

    fields = {"require": ["safety>=0.9"], "gepa": {"generations": 1, "population_size": 1}}
    results = optimize(task_of(play), numbering(), MemoryStore(), **fields)
    assert results["best_prompt"]["candidate"] == {"system": SEED}


def test_a_shorter_prompt_that_often_fails_does_not_win_a_tie():
    def play(text, row):
        return FAILED if text != SEED and int(row["text"].split()[1]) % 4 == 0 else HALF

    results = optimize(task_of(play), lambda question: "Do it.", MemoryStore(), gepa={"generations": 1})
    assert results["best_prompt"]["candidate"] == {"system": SEED}


def test_two_ties_in_a_row_do_not_replace_a_better_prompt():
    """Each prompt ties with the one before it and is half as long. The last is clearly below the first."""
    rewards = {SEED: [5, 5, 5, 5], "Do the task.": [4, 4, 8, 2], "Do.": [3, 3, 5, 5]}

    def play(text, row):
        return {"reward": rewards[text][int(row["text"].split()[1]) % 4] / 10}

    def propose(question):
        return "Do the task." if "Work out why" in question else "Do."

    results = optimize(task_of(play, train=4), propose, MemoryStore(), gepa={"generations": 1})
    assert len(results["prompts"]) == 3
    assert results["best_prompt"]["candidate"] == {"system": "Do the task."}


def test_a_module_whose_objective_has_a_ceiling_is_optimized_for_less_of_it():
    class Named(TaskInProcess):
        def _answer(self, route, body):
            named = {"target_modules": [{"module_id": "system", "objective": "delay"}]}
            return super()._answer(route, body) | (named if route == "/program" else {})

    delays = {SEED: 5, "Do it slowly.": 8, f"{SEED} Do it quickly.": 2}

    def play(candidate, row):
        return HALF | {"objective_scores": [{"objective": "delay", "value": delays[candidate["system"]]}]}

    def propose(question):
        return "Do it slowly." if "Work out why" in question else f"{SEED} Do it quickly."

    task = Named({"system": SEED}, {"train": [{"text": f"row {n}"} for n in range(24)]}, play)
    results = optimize(task, propose, MemoryStore(), require=["delay<=10"], gepa={"generations": 1})
    assert results["best_prompt"]["objectives"]["delay"] == 2


XML = "<task>Route the ticket.</task>"
NEW_XML = "<task>Route the ticket with care.</task>"
WITH_A_BLOCK = 'Route the ticket. Reply as in:\n```json\n{"team": "a"}\n```'


@pytest.mark.parametrize(
    ("seed", "reply", "prompt"),
    [
        (XML, f"Here is the new version:\n\n```xml\n{NEW_XML}\n```", NEW_XML),
        (XML, f"```xml\n{NEW_XML}\n```\nThis mends the mistakes.", NEW_XML),
        (XML, f"~~~\n{NEW_XML}\n~~~", NEW_XML),
        (XML, f"``` xml\r\n{NEW_XML}\r\n````", NEW_XML),
        (SEED, "```\nOpen with\n```json\nand go on.\n```", "Open with\n```json\nand go on."),
        (SEED, f"```\n{WITH_A_BLOCK}\n```", WITH_A_BLOCK),
        (SEED, WITH_A_BLOCK, WITH_A_BLOCK),
        (WITH_A_BLOCK, 'Sort:\n```json\n{"team": "a"}\n```', 'Sort:\n```json\n{"team": "a"}\n```'),
    ],
)
def test_a_fenced_prompt_runs_without_its_fence_or_the_words_around_it(seed, reply, prompt):
    task = task_of(lambda text, row: {"reward": 0.5 * (text != seed)}, seed, train=4)
    results = optimize(task, lambda question: reply, MemoryStore(), gepa={"generations": 1})
    assert results["best_prompt"]["candidate"] == {"system": prompt}


class Deployed(TaskInProcess):
    """With a revision, it is a deployment. The revision `new` adds 0.5 to every reward."""

    def __init__(self, revision, gain):
        splits = {split: [{"text": f"{split} {n}"} for n in range(16)] for split in ("train", "test")}
        super().__init__({"system": SEED}, splits, self.play)
        self.revision, self.gain, self.asked = revision, gain, []

    def play(self, candidate, row):
        reward = self.gain * ("Note" in candidate["system"]) + 0.5 * (self.revision == "new")
        return {"reward": reward, "synth_deploy": {"revision": self.revision}}

    def send(self, route, body=None, **options):
        self.asked.append((route, (body or {}).get("task", body or {}).get("split")))
        answer = super().send(route, body)
        answer.headers.update({"x-synth-revision": self.revision} if self.revision else {})
        return answer


def test_the_verdict_keeps_its_rows_if_a_session_resumes_on_another_revision():
    def interrupt(question):
        raise Stop

    task, store = Deployed("old", gain=0.25), MemoryStore()
    fields = {"max_rollouts": 160, "gepa": {"generations": 20}}
    with pytest.raises(Stop):
        optimize(task, interrupt, store, **fields)
    task.revision = "new"
    heldout = optimize(task, numbering(), store, **fields)["heldout"]
    assert (heldout["rows"], heldout["gain"], store.rollouts <= 160) == (16, 0.25, True)
    assert task.asked.count(("/rollout", "test")) == 32


def test_going_on_from_a_session_after_a_redeploy_that_raises_every_reward_shows_no_gain():
    task, first = Deployed("old", gain=0), MemoryStore()
    optimize(task, numbering(), first, gepa={"generations": 1})
    task.revision = "new"
    fields = {"container_url": task.url, "policy": {"model": "task"}, "gepa": {"generations": 1}}
    request = SessionRequest.parse(fields)
    earlier = EarlierSession(JournalReader(first, first.plan()), request.fields()["policy"], "new")
    shorter = ProposerInProcess(lambda question: "Do it.")
    heldout = run_search(request, task, shorter, Mask([]), 8, Journal(MemoryStore()), earlier)["heldout"]
    assert heldout["objectives"]["prompt_chars"]["best"] == len("Do it.")
    assert (heldout["rows"], heldout["seed_reward"], heldout["best_reward"]) == (16, 0.5, 0.5)


@pytest.mark.parametrize("algorithm", ["gepa", "mipro"])
@pytest.mark.parametrize(("seed", "train", "reward"), [("", 20, 0), (SEED, 1, 0), (SEED, 20, -3)])
def test_an_empty_seed_prompt_one_row_or_negative_rewards_hide_no_gain(algorithm, seed, train, reward):
    task = task_of(lambda text, row: {"reward": reward + 0.5 * ("Note" in text)}, seed, train)
    results = optimize(task, numbering(), MemoryStore(), algorithm=algorithm)
    assert results["heldout"]["verdict"] == "gain"


@pytest.mark.parametrize("checks_in_a_run", [3, 23])
def test_a_session_that_is_paused_again_and_again_pays_for_nothing_twice(checks_in_a_run):
    class Pausing(MemoryStore):
        checks = itertools.count()

        def wanted(self):
            return "running" if next(self.checks) < checks_in_a_run else "paused"

    def play(text, row):
        paid.append((text, row["text"]))
        return {"reward": 0.5 * ("Note" in text)}

    paid, store, propose, results = [], Pausing(), numbering(), None
    for _ in range(200):
        store.checks = itertools.count()
        with suppress(Stop):
            results = optimize(task_of(play, train=20), propose, store, gepa={"generations": 2})
            break
    assert results["heldout"]["verdict"] == "gain"
    assert len(paid) == len(set(paid)) == store.rollouts
    assert (len(results["prompts"]), propose("")) == (5, f"{SEED} Note 4.")


def test_a_reply_that_cost_nothing_is_not_charged_as_a_lost_one():
    """A script's own proposer can answer from its cache."""
    usages, propose = [[], [one_call("proposer", "", 1, 0)]], numbering()
    store, task = MemoryStore(), task_of(lambda text, row: HALF, train=10)
    fields = {"policy": {"model": "task"}, "prices": PRICES, "gepa": {"generations": 1}}
    request = SessionRequest.parse({"container_url": task.url, **fields})

    class Caching(ProposerInProcess):
        def __call__(self, question, rewrite, key):
            return Completion(propose(question), None, usages.pop())

    run_search(request, task, Caching(propose), Mask([]), 8, Journal(store))
    assert [each["dollars"] for each in usage_in(store)["cost"]["proposer"]] == [1]
