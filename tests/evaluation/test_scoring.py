"""`eval` against a plain URL, where the test counts the rollouts and makes them misbehave."""

import json
import re
import signal
import subprocess

import pytest

from tests.sessions.tasks import SEED, Task, module
from tests.support.harness import COMMAND, eventually, write_files

BEST = "Know refund. Know login. Know parcel. Know crash."


@pytest.fixture(autouse=True)
def files(machine):
    write_files(machine.home, {"best.txt": BEST, "bad.txt": "Know nothing.", "same.txt": "Know login."})


def prompts(*names):
    return [word for name in names for word in ("--prompt", name)]


def test_each_prompt_runs_with_each_model_and_is_compared_with_the_first(evaluate, task):
    models = ("--model", "openai/a", "--model", "groq/b")
    results = evaluate(task.url, *prompts("seed", "best.txt", "same.txt"), *models)
    assert [(each["prompt"], each["model"], each["reward"], each["verdict"]) for each in results] == [
        ("seed", "openai/a", 0.25, "baseline"),
        ("seed", "groq/b", 0.25, "no real difference"),
        ("best.txt", "openai/a", 1, "better"),
        ("best.txt", "groq/b", 1, "better"),
        ("same.txt", "openai/a", 0.25, "no real difference"),
        ("same.txt", "groq/b", 0.25, "no real difference"),
    ]
    best = results[2]
    assert (best["rows"], best["tokens"], best["dollars"], best["change"]) == (12, 120, None, 0.75)
    assert results[0]["interval"][0] < 0.25 < results[0]["interval"][1] < best["interval"][0]
    sent = {(*paid, each["policy"]["model"]) for paid, each in zip(task.paid, task.requests, strict=True)}
    assert len(sent) == len(task.requests) == 72
    assert {row.partition(":")[0] for _, row in task.paid} == {"test"}


def test_the_table_has_the_tasks_other_objectives(machine, task):
    plain = task.result
    task.result = lambda *args: plain(*args) | {"objective_scores": [{"objective": "brevity", "value": 0.5}]}
    done = machine.run("eval", task.url, *prompts("seed", "best.txt"), "--price", "gpt-4o-mini=1000,1000")
    heading, seed, best = done.stdout.splitlines()
    assert heading.split()[2:5] == ["REWARD", "brevity", "ROWS"]
    assert re.search(r"0\.25 \(\S+ to \S+\) +0\.5 +12 +0 +120 +\$0\.12 +\S+ s +baseline$", seed)
    assert best.endswith("better: +0.75 (+0.28 to +1)")


def adding(task, more):
    """Adds to each result what `more` returns for its request and its row's number."""
    plain = task.result
    task.result = lambda *args: plain(*args) | more(*args)


def test_an_objective_on_fewer_rows_than_its_line_says_so(machine, task):
    def objectives(request, number):
        is_seed = request["candidate"]["system"] == SEED
        return {"objective_scores": {"cited": 0.1} if is_seed else {"cited": 1} if number == 0 else {}}

    adding(task, objectives)
    _, seed, best = machine.run("eval", task.url, *prompts("seed", "best.txt")).stdout.splitlines()
    assert re.search(r"\) +0\.1 +12 ", seed) and re.search(r"\) +1 \(rows: 1\) +12 ", best)


def test_an_objective_is_read_from_text_or_else_named(machine, task):
    # A Container sends numpy.float32(0.5) as "0.5", and numpy.True_ as "True".
    values = {"brevity": "0.5", "cited": "True", "tone": "good", "f1": float("nan"), "gap": "inf"}
    adding(task, lambda *_: {"objective_scores": values})
    with task.served_by_seed():
        found = json.loads(machine.run("eval", task.url, "--seeds", "0-1", "--json").stdout)
    assert found["results"][0]["objectives"] == {"brevity": 0.5, "cited": 1}
    assert "'tone' (2), 'f1' (2), 'gap' (2)" in found["notes"][0]


def test_the_cheapest_that_is_no_worse_need_not_be_the_best(machine, task):
    wrong = {"large": (), "small": (0,), "tiny": range(12)}
    task.score = lambda request, number: (float(number not in wrong[request["policy"]["model"]]), "")
    prices = {"large": 1000, "small": 10, "tiny": 1}
    flags = [f"--model=acme/{name}" for name in prices] + [f"--price={n}={p},{p}" for n, p in prices.items()]
    said = machine.run("eval", task.url, *flags).stderr
    assert "acme/large scores highest. acme/small is the cheapest that is not really worse." in said


def test_each_line_is_priced_by_its_own_provider_also_in_the_stored_results(machine, task):
    adding(task, lambda *_: {"usage": {"prompt_tokens": 5, "completion_tokens": 5}})
    models = ("--model", "groq/llama-3.1-8b-instant", "--model", "cerebras/llama3.1-8b")
    shown = json.loads(machine.run("eval", task.url, *models, "--seeds", "0", "--json").stdout)
    stored = json.loads(machine.run("session", "results", shown["evaluation_id"], "--json").stdout)
    assert all(each["dollars"] for each in shown["results"])
    assert stored["results"] == shown["results"]


def test_repeats_that_a_cache_answered_are_pointed_out(machine, task):
    arguments = ("eval", task.url, "--seeds", "0-1", "--repeats", "3", "--concurrency", "1")
    assert "no model call" not in machine.run(*arguments).stderr
    task.requests.clear()
    adding(task, lambda *_: {"usage": {}} if len(task.requests) > 2 else {})
    assert "Rollouts that made no model call: 4 of 6." in machine.run(*arguments).stderr


def test_a_prompt_that_mostly_fails_is_neither_the_best_nor_the_cheapest(machine, task):
    write_files(machine.home, {"fragile.txt": "Fragile."})
    task.score = lambda request, number: (1.0, "")
    task.fails = lambda request: (
        "Fragile" in str(request["candidate"]) and request["task"]["task_id"] != "test:0"
    )
    done = machine.run("eval", task.url, "--prompt", "fragile.txt", "--prompt", "seed", "--json")
    marks = [(each["is_best"], each["is_cheapest"]) for each in json.loads(done.stdout)["results"]]
    assert marks == [(False, False), (True, True)]


def test_a_change_names_its_rows_and_wide_letters_keep_the_columns(machine, task):
    write_files(machine.home, {"短い.txt": SEED + " "})
    task.fails = lambda request: (
        request["candidate"]["system"] == SEED and request["task"]["task_id"] == "test:0"
    )
    heading, _, later = machine.run("eval", task.url, *prompts("seed", "短い.txt")).stdout.splitlines()
    assert later.endswith("(rows: 11)")
    assert later.index("openai/") + len("短い") == heading.index("MODEL")


def test_a_row_that_the_cost_limit_kept_from_one_line_does_not_choose_the_best(evaluate, task):
    # In the order sent, the seed prompt scores 0.5, the other 0.6, and the seed prompt 1 on a second row.
    task.score = lambda request, number: ((0.5, 0.6, 1)[len(task.requests) - 1], "")
    limit = ("--max-cost", "0.035", "--price", "gpt-4o-mini=1000,1000", "--concurrency", "1")
    results = evaluate(task.url, *prompts("seed", "same.txt"), *limit)
    assert [(each["rows"], each["is_best"]) for each in results] == [(2, False), (1, True)]


def test_an_evaluation_is_not_taken_for_a_search(machine, task):
    found = json.loads(machine.run("eval", task.url, "--seeds", "0", "--json").stdout)
    done = machine.run("session", "results", found["evaluation_id"], "--out", "best.txt")
    assert (done.returncode, "is an evaluation" in done.stderr) == (6, True)


def test_repeats_of_a_row_count_as_one_row(evaluate, task):
    chosen = ("--split", "train", "--seeds", "1-3", "--repeats", "10")
    seed, best = evaluate(task.url, *prompts("seed", "best.txt"), *chosen)
    assert (seed["reward"], best["reward"], best["rows"], best["rollouts"]) == (0, 1, 3, 30)
    assert best["verdict"] == "no real difference"
    assert len({each["rollout_id"] for each in task.requests}) == 60
    assert {row for _, row in task.paid} == {"train:1", "train:2", "train:3"}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ((*prompts("seed"), "--min-reward", "0.25"), 0),
        ((*prompts("best.txt", "seed"), "--min-reward", "0.26"), 7),
        ((*prompts("seed", "same.txt", "best.txt"), "--no-worse"), 0),
        ((*prompts("best.txt", "seed"), "--no-worse"), 7),
    ],
)
def test_gates(evaluate, task, arguments, code):
    evaluate(task.url, *arguments, code=code)


def test_a_rollout_without_a_result_is_no_zero_and_passes_no_gate(evaluate, machine, task):
    task.fails = lambda request: request["task"]["task_id"] == "test:5"
    (result,) = evaluate(task.url, *prompts("best.txt"))
    assert (result["reward"], result["rows"], result["failed_rows"]) == (1, 11, 1)
    for gate in (("--min-reward", "0"), ("--no-worse",)):
        done = machine.run("eval", task.url, *prompts("seed", "best.txt"), *gate)
        assert (done.returncode, "no result for 1 of 12" in done.stderr) == (7, True)

    task.fails = lambda request: True
    (result,) = evaluate(task.url, code=6)
    assert (result["reward"], result["interval"], result["rows"]) == (None, None, 0)


def test_the_cost_limit_holds_and_a_higher_one_pays_only_for_the_rest(evaluate, task):
    priced = (task.url, *prompts("seed", "best.txt"), "--price", "gpt-4o-mini=1000,1000")  # A cent a rollout
    seed, best = evaluate(*priced, "--max-cost", "0.105", "--no-worse", code=7)
    assert (len(task.requests), seed["rows"], best["rows"], best["failed_rows"]) == (10, 5, 5, 7)
    assert seed["dollars"] + best["dollars"] == pytest.approx(0.1)
    assert evaluate(*priced, "--max-cost", "1", "--no-worse")[1]["rows"] == 12
    assert len(set(task.paid)) == len(task.paid) == 24


def test_a_cost_limit_is_refused_when_the_cost_is_unknown(machine, task):
    done = machine.run("eval", task.url, "--model", "acme/unheard-of", "--max-cost", "1")
    assert (done.returncode, "--price unheard-of=" in done.stderr) == (6, True)
    assert len(task.requests) < 12


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_one_resumes_and_a_finished_one_starts_anew(evaluate, machine, task, how):
    arguments = (task.url, *prompts("seed", "best.txt"), "--concurrency", "3")
    task.hold_after = 6
    with subprocess.Popen([COMMAND, "eval", *arguments], cwd=machine.home, stderr=subprocess.PIPE) as first:
        eventually(lambda: len(task.requests) == 9)
        first.send_signal(how)
        assert how == signal.SIGKILL or any(b"under way" in line for line in first.stderr)
        task.released.set()
    assert first.returncode != 0 and len(task.requests) == 9
    if how == signal.SIGINT:  # What it has paid for can be read meanwhile.
        (stopped,) = json.loads(machine.run("session", "ls", "--json").stdout)["sessions"]
        so_far = json.loads(machine.run("session", "results", stopped["session_id"], "--json").stdout)
        assert sum(each["rows"] for each in so_far["results"]) == 9

    assert [each["reward"] for each in evaluate(*arguments)] == [0.25, 1]
    assert len(set(task.paid)) == len(task.paid) == 24
    evaluate(*arguments)
    assert len(task.paid) == 48


def test_a_prompt_file_as_users_save_it(evaluate, machine):
    files = {
        "my prompts/p.JSON": b'\xef\xbb\xbf{"system": "Know login.\\nPlease."}\r\n',
        "p.toml": b'\xef\xbb\xbf\r\nsystem = """\r\nKnow login.\r\nPlease."""\r\n',
    }
    write_files(machine.home, files | {"p.md": b"\xef\xbb\xbfKnow login.\r\nPlease."})
    with Task().served() as task:
        evaluate(task.url, *prompts("p.md"), "--seeds", "0")
        assert task.requests[0]["candidate"] == {"system": "Know login.\nPlease."}
    with Task(modules=[module("system", SEED), module("user", "Go.", "user")]).served() as task:
        evaluate(task.url, *prompts(*files), "--seeds", "0")
        assert [each["candidate"] for each in task.requests] == [
            {"system": "Know login.\nPlease.", "user": "Go."}
        ]
        assert "several modules: system, user" in machine.run("eval", task.url, *prompts("p.md")).stderr


def test_a_sessions_best_prompt_by_id_and_by_file(evaluate, machine, start, task):
    session = start(task, gepa={"generations": 1})
    results = session.wait()
    machine.run("session", "results", session.session_id, "--out", "won.txt")
    for result in evaluate(task.url, *prompts(session.session_id, "won.txt")):
        assert result["candidate"] == results["best_prompt"]["candidate"]
        assert result["reward"] == results["heldout"]["best_reward"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (prompts("missing.txt"), "missing.txt cannot be read"),
        (prompts("empty.txt"), "is empty"),
        (prompts("wide.txt"), "Save it as UTF-8"),
        (prompts("broken.json"), "not valid JSON"),
        (prompts("typo.json"), "modules: system"),
        (prompts("list.json"), "each module's name"),
        (prompts("p.YAML"), ".yaml is not supported"),
        (prompts("blank.json"), "no text for 'system'"),
        (("--split", "dev"), "train, test"),
        (("--seeds", "12"), "no seed 12"),
        (("--seeds", "x"), "0-9"),
        (("--repeats", "0"), "repeats"),
        (("--repeats", "100000"), "100,000"),
        (("--model", "gpt"), "PROVIDER/NAME"),
        (("--max-cost", "nan"), "max_cost"),
        (("--min-reward", "nan"), "finite"),
        (("--no-worse",), "two prompts"),
        (("--secret", "A"), "no effect on a URL"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(machine, task, arguments, said):
    texts = {"broken.json": "{", "typo.json": json.dumps({"System": "x"}), "list.json": '["x"]'}
    texts |= {"p.YAML": "system: |\n  Know login.\n", "blank.json": '{"system": " "}'}
    write_files(machine.home, texts | {"empty.txt": "\n", "wide.txt": "Know.".encode("utf-16")})
    done = machine.run("eval", task.url, *arguments)
    assert (done.returncode, task.requests) == (2, []), done.stderr
    assert said in done.stderr


def test_a_provider_that_refuses_the_key_stops_it_until_it_is_run_again(evaluate, machine, task):
    plain = task.result
    fault = {"status": "failed", "status_detail": "401", "synth_deploy": {"provider_fault": "key"}}
    task.result = lambda *args: plain(*args) | (fault if len(task.requests) > 4 else {})
    stopped = machine.run("eval", task.url, "--concurrency", "1", "--min-reward", "0")
    assert (stopped.returncode, "refuses its key" in stopped.stderr, len(task.requests)) == (6, True, 5)

    task.result = plain
    (result,) = evaluate(task.url)
    assert (result["reward"], result["rows"], len(task.requests)) == (0.25, 12, 13)


def test_a_redeploy_in_the_middle_is_pointed_out(machine, task):
    plain = task.result
    task.result = lambda request, number: (
        plain(request, number) | {"synth_deploy": {"revision": f"r{number}"}}
    )
    assert "several revisions" in machine.run("eval", task.url, "--seeds", "0-1").stderr


def test_a_key_that_a_plain_server_quotes_is_masked(machine):
    key = "gsk_0123456789abcdef"

    class Leaky(Task):
        def result(self, request, number):
            return {"status": "failed", "status_detail": f"Refused: {key}"}

    with Leaky().served_by_seed() as task:
        done = machine.run("eval", task.url, "--seeds", "0", env={"GROQ_API_KEY": key})
    assert "Refused: ***" in done.stderr
