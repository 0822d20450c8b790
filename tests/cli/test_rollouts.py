"""Finding rollouts by what they were asked, reading their model calls, and taking them away."""

import csv
import io
import json
import stat
from types import SimpleNamespace

import pytest

from tests.cli.terminal import running
from tests.support import model
from tests.support.harness import write_files

pytestmark = pytest.mark.loopback

TASK = """
import json, os, urllib.request
from fastapi import FastAPI

app = FastAPI()
app.get("/program")(lambda: {"seed_candidate": {"system": "Be brief."}})

def ask(name, messages):
    body = json.dumps({"model": name, "messages": messages}).encode()
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

@app.post("/rollout")
def rollout(request: dict):
    messages = []
    for name, question in request.get("ask", []):
        messages.append({"role": "user", "content": question})
        messages.append(ask(name, messages))
    said = {"summary": {"said": "done"}, "feedback": "- Too long."}
    return {"reward": request["score"], "objective_scores": request.get("objectives", {}), **said}
"""
FORMULA = '=HYPERLINK("http://example.invalid")'
LONG = "Think hard. " * 5000
REQUESTS = {
    "r": {"task": {"task_id": "train:1", "text": "Why?"}, "candidate": {"system": "Be brief."}, "score": 1},
    "r1": {"split": "test", "seed": 5, "candidate": {"system": "Be brief."}, "score": -0.5},
    "r2": {"task": {"task_id": "test:50"}, "candidate": {"system": LONG}, "score": 0.5},
    "r3": {"task": {"task_id": "@row"}, "candidate": {"system": FORMULA}, "score": 0},
}
REQUESTS["r"]["ask"] = [["small", "one two"], ["small", "three\x1b[2J"], ["large", "four"]]
REQUESTS["r1"]["ask"] = [["small", "five six seven"]]
REQUESTS["r1"]["metadata"] = REQUESTS["r2"]["metadata"] = {"session_id": "s1"}
REQUESTS["r1"]["objectives"] = {"brevity": "0.25"}
REQUESTS["r2"]["objectives"] = {"brevity": 1, "=tone": "good"}
REQUESTS["r3"]["policy"] = {"base_url": "https://me:hunter2@example.invalid/v1"}


@pytest.fixture(scope="module")
def store(account, tmp_path_factory):
    task = write_files(tmp_path_factory.mktemp("task"), {"task.py": TASK}) / "task.py"
    with model.running(lambda question: f"heard {len(question.split())}") as stand_in:
        flags = ["--no-check", "--secret", "OPENAI_API_KEY", "--env", f"OPENAI_BASE_URL={stand_in.url}"]
        deployed = account.deploy(task, *flags, env=stand_in.env)
        for rollout_id, request in REQUESTS.items():
            assert deployed.rollout(rollout_id=rollout_id, **request)["status"] == "completed"

    def run(*arguments, command="rollouts"):
        result = account.run(command, deployed.name, *arguments, "--on", account.platform)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return SimpleNamespace(run=run, name=deployed.name)


def test_the_list_has_each_ones_row_prompt_and_session(store):
    listed = {each["rollout_id"]: each for each in json.loads(store.run("--json"))}
    assert [(each["row"], each["session"]) for each in listed.values()] == [
        ("@row", None),
        ("test:50", "s1"),
        ("test:5", "s1"),
        ("train:1", None),
    ]
    assert listed["r2"]["prompt"] == {"system": LONG}
    brief = listed["r"]["prompt_id"]
    assert brief == listed["r1"]["prompt_id"] != listed["r2"]["prompt_id"]
    lines = store.run("--prompt", brief).splitlines()[1:]
    assert [line.split()[:8] for line in lines] == [
        ["r1", "completed", "-0.5", "test:5", brief, "Be", "brief.", "s1"],
        ["r", "completed", "1", "train:1", brief, "Be", "brief.", "-"],
    ]
    assert " [...] " in store.run("--row", "test:50")


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        (["--row", "test:5"], ["r1"]),
        (["--row", "test"], ["r2", "r1"]),
        (["--prompt", "Think hard"], ["r2"]),
        (["--session", "s1", "--min-reward", 0], ["r2"]),
        (["--max-reward", 0], ["r3", "r1"]),
        (["--session", "s2"], []),
    ],
)
def test_the_list_and_the_export_take_the_same_filters(store, flags, chosen):
    assert [each["rollout_id"] for each in json.loads(store.run(*flags, "--json"))] == chosen
    exported = map(json.loads, store.run("export", *flags).splitlines())
    assert sorted(each["rollout_id"] for each in exported) == sorted(chosen)


def test_the_limit_counts_only_those_that_match(store):
    assert [each["rollout_id"] for each in json.loads(store.run("--row", "test", "-n", 1, "--json"))] == [
        "r2"
    ]


def test_an_export_has_the_requests_and_only_its_owner_can_read_it(store, tmp_path):
    (out := tmp_path / "all.jsonl").touch(0o644)
    store.run("export", "--out", out)
    requests = {each["rollout_id"]: each["request"] for each in map(json.loads, out.read_text().splitlines())}
    for rollout_id in ("r", "r1", "r2"):
        assert requests[rollout_id].items() >= REQUESTS[rollout_id].items()
    assert requests["r3"]["policy"] == {"base_url": "https://***@example.invalid/v1"}
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


@pytest.mark.on("local")
def test_csv_keeps_text_as_text_and_numbers_as_numbers(store, tmp_path):
    store.run("export", "--out", out := tmp_path / "All.CSV")
    assert out.read_bytes().startswith(b"\xef\xbb\xbf") and stat.S_IMODE(out.stat().st_mode) == 0o600
    rows = {each["rollout_id"]: each for each in csv.DictReader(io.StringIO(out.read_text("utf-8-sig")))}
    assert (rows["r3"]["prompt"], rows["r3"]["row"]) == (f"'{FORMULA}", "'@row")
    assert (rows["r1"]["reward"], json.loads(rows["r1"]["request"])["seed"]) == ("-0.5", 5)
    why = [rows["r"][column] for column in ("input", "last_reply", "feedback")]
    assert why == ["text: Why?", "heard 1", "'- Too long."]
    assert max(map(len, rows["r2"].values())) < 32_767 and rows["r2"]["prompt"].endswith("[cut]")
    objectives = [
        (rows[each]["objective.brevity"], rows[each]["objective.=tone"]) for each in ("r", "r1", "r2")
    ]
    assert objectives == [("", ""), ("0.25", ""), ("1.0", "not a number")]
    assert store.run("export", "--csv") == out.read_text()


@pytest.mark.on("local")
def test_show_gives_the_model_calls_and_each_message_once(account, store):
    with running(account, "rollouts", store.name, "show", "r", "--on", "local", terminal=True) as command:
        assert command.finish() == 0
    shown = store.run("show", "r", "--text")
    assert "Call 3: large" in command.text and "\x1b" not in shown
    in_order = [
        "train:1",
        "Be brief.",
        "Call 1: small",
        "2 tokens in, 2 out",
        "one two",
        "heard 2",
        "Call 2",
        "three",
    ]
    assert sorted(in_order, key=shown.index) == in_order
    assert shown.count("one two") == 1


def test_status_sums_the_calls_by_model(store):
    models = json.loads(store.run("--json", command="status"))["models"]
    sums = [(each["model"], each["calls"], each["input_tokens"], each["output_tokens"]) for each in models]
    assert sums == [("large", 1, 1, 2), ("small", 3, 6, 6)]
    shown = store.run(command="status")
    assert "small: 3 calls, 6 tokens in, 6 out, 0.0 s throttled" in shown
    assert "unknown for these rollouts' model calls" in shown
