"""Sessions on a deployment whose task calls a model: transcripts, dollars and the provider's faults."""

import json
import re

import pytest

from tests.support import model as stand_in_model
from tests.support.harness import Site, write_files
from tests.support.provider import TOKENS_IN, TOKENS_OUT, providing, refusal
from tests.support.tasks import copy_task

PASSWORD = "correct-horse-battery"
CONFIG = """
[container]
[dataset]
train_seeds = [0, 1, 2, 3, 4, 5, 6, 7]
heldout_seeds = [8, 9, 10, 11]
[seed_candidate]
system = "Route it. Know refund."
[policy]
provider = "openai"
model = "gpt-4o-mini"
[gepa]
max_generations = 2
minibatch_size = 3
max_total_rollouts = 40
"""


def route(request):
    """Right on a topic that the prompt knows, and on all once it has a worked example."""
    system, ticket = (each["content"] for each in json.loads(request)["messages"])
    topic = ticket.split()[-1]
    return topic if f"Know {topic}." in system or "Output: " in system else f"What is {topic}?"


def read_the_transcripts(question):
    rules = sorted({f"Know {topic}." for topic in re.findall(r"assistant: What is (\w+)", question)})
    return " ".join([stand_in_model.instruction_in(question), *rules])


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = write_files(
        tmp_path_factory.mktemp("routing"), {"requirements.txt": "fastapi", "gepa.toml": CONFIG}
    )
    site = Site("local", tmp_path_factory.mktemp("home"))
    with providing(answer=route) as provider, stand_in_model.running() as proposer:
        site.env |= proposer.env | {"DATABASE_URL": f"postgres://app:{PASSWORD}@127.0.0.1/app"}
        flags = ("--env", f"MODEL_URL={provider.url}", "--secret", "DATABASE_URL", "--concurrency", 4)
        config = ("--gepa-config", folder / "gepa.toml")
        deployed = site.deploy(copy_task("routing", folder), *flags, *config, session=True)
        deployed.provider, deployed.proposer = provider, proposer
        yield deployed
        site.clean_up()


@pytest.fixture
def optimize(deployed):
    deployed.proposer.answer = read_the_transcripts
    deployed.proposer.questions.clear()
    deployed.provider.requests.clear()

    def run(*flags):
        return deployed.site.run(
            "session", "create", deployed.name, "--on", "local", "--optimize", "--json", *flags
        )

    return run


def last_line(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def replying(deployed):
    """Sets fields in each of the provider's replies."""
    yield lambda **fields: setattr(deployed.provider, "edit", lambda reply: reply | fields)
    deployed.provider.edit = lambda reply: reply


ITERATIONS = [{"type": "compaction", "input_tokens": 40_000}, {"type": "message", "input_tokens": 60_000}]


def written(**cache):
    return {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 100_000, **cache}


@pytest.mark.parametrize(
    ("fields", "dollars"),
    [
        ({"model": "gpt-4o-mini-2024-07-18", "usage": {"prompt_tokens": 100_000}}, 0.015),
        ({"model": "claude-sonnet-4-5", "usage": written()}, 0.375),
        (
            {
                "model": "claude-sonnet-4-5",
                "usage": written(cache_creation={"ephemeral_1h_input_tokens": 100_000}),
            },
            0.6,
        ),
        ({"usage": {"prompt_tokens": 7, "completion_tokens": 2, "cost": 0.25}}, 0.25),
        ({"usage": {"billed_units": {"input_tokens": 100_000}, "tokens": {"input_tokens": 1}}}, 0.25),
        ({"usage": {"input_tokens": 60_000, "iterations": ITERATIONS}}, 0.25),
    ],
    ids=[
        "the model that answered",
        "cache writes",
        "the one-hour cache",
        "a stated cost",
        "billed units",
        "a compaction",
    ],
)
def test_a_call_is_priced_by_what_its_reply_says(deployed, replying, fields, dollars):
    replying(**fields)
    done = deployed.site.run("eval", deployed.name, "--seeds", 0, "--fresh", "--json")
    assert json.loads(done.stdout)["results"][0]["dollars"] == pytest.approx(dollars, abs=0.001)


def test_before_spending_the_deploy_names_its_defaults_the_model_that_ran_and_the_cost(deployed):
    said = " ".join(deployed.stderr.split())
    assert "8 seeds, 4 heldout_seeds" in said and "does not use, of gepa.toml: gepa.minibatch_size" in said
    assert "at most 40 rollouts" in said
    assert "trial called gpt-4o, not gpt-4o-mini" in said
    assert "Estimated cost of the whole budget: $0.0015 to $0.20 for the task" in said


def test_the_estimate_is_for_the_session_s_model_if_the_trial_obeyed(deployed, tmp_path):
    site, flags = deployed.site, ("--env", f"MODEL_URL={deployed.provider.url}", "--secret", "DATABASE_URL")
    task = copy_task("routing", write_files(tmp_path, {"requirements.txt": "fastapi"}))
    obeying = site.deploy(task, *flags, "--model", "openai/gpt-4o")
    flags = ("--model", "openai/dear", "--price", "dear=1000,1000", "--max-rollouts", 100)
    said = " ".join(site.run("session", "create", obeying.name, "--on", "local", *flags).stderr.split())
    site.clean_up(keep=1)
    assert "trial ran with gpt-4o" in said and "$0.90 to $200.90 for the task" in said


def test_the_proposer_learns_from_transcripts_alone_and_sees_no_secret(deployed, optimize):
    results = last_line(optimize())
    assert results["seed_prompt"]["candidate"] == {"system": "Route it. Know refund."}
    assert [row["task_id"] for row in results["heldout"]["by_row"]] == [f"test:{n}" for n in range(8, 12)]
    assert (results["heldout"]["seed_reward"], results["heldout"]["best_reward"]) == (0.25, 1)

    cost, calls = results["usage"]["cost"], len(deployed.provider.requests)
    (task,), (proposer,) = cost["task"], cost["proposer"]
    assert (task["model"], task["calls"], proposer["model"]) == ("gpt-4o", calls, "gpt-4o-mini")
    assert task["dollars"] == pytest.approx(calls * (2.5 * TOKENS_IN + 10 * TOKENS_OUT) / 1e6)
    assert cost["dollars"] == task["dollars"] + proposer["dollars"] > task["dollars"]

    assert all("as: ***" in each and PASSWORD not in each for each in deployed.proposer.questions)
    report = last_line(deployed.site.run("session", "report", results["session_id"], "--json"))["path"]
    exported = deployed.site.run("rollouts", deployed.name, "export", "--on", "local").stdout
    assert "***" in exported and PASSWORD not in exported
    for path in [deployed.site.home / report, *(deployed.site.home / "state").rglob("sessions.db*")]:
        assert PASSWORD.encode() not in path.read_bytes()


def test_mipro_takes_demonstrations_from_good_rollouts(deployed, optimize):
    deployed.proposer.answer = stand_in_model.instruction_in
    flags = ("--algorithm", "mipro", "--candidates", 1, "--population", 2, "--max-rollouts", 60)
    results = last_line(optimize(*flags))
    best = results["best_prompt"]["candidate"]["system"]
    shown = re.findall(r"Input: A ticket about (\w+)\nOutput: (.+)", best)
    assert shown
    assert all(topic == answer for topic, answer in shown)
    assert results["heldout"]["best_reward"] == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (refusal(401, "Incorrect API key"), "refuses its key"),
        (refusal(503, retry_after=3600), "not answering"),
    ],
)
def test_a_fault_of_the_provider_pauses_the_session_and_becomes_no_reward(deployed, optimize, fault, cause):
    deployed.provider.faults["refund"] = [fault]
    stopped = optimize("--algorithm", "gepa")
    assert (stopped.returncode, cause in " ".join(stopped.stderr.split())) == (6, True)
    assert last_line(deployed.site.run("session", "status", deployed.name, "--json"))["status"] == "paused"
    results = last_line(deployed.site.run("session", "resume", deployed.name, "--watch", "--json"))
    assert (results["seed_prompt"]["reward"], results["heldout"]["best_reward"]) == (0.25, 1)


def test_max_cost_holds_and_leaves_room_for_the_verdict(deployed, optimize):
    def pedantic(question):
        """It never learns one rule, so only the limit ends the search."""
        learned = read_the_transcripts(question).replace(" Know crash.", "")
        return f"{learned} Note {len(deployed.proposer.questions)}."

    deployed.proposer.answer = pedantic
    each = (TOKENS_IN + TOKENS_OUT) / 100
    prices = ("--price", "gpt-4o=10000,10000", "--price", "gpt-4o-mini=100,100")
    flags = ("--algorithm", "gepa", "--generations", 20, "--max-rollouts", 500, "--max-cost", 4)
    results = last_line(optimize(*flags, *prices))
    cost = results["usage"]["cost"]
    assert cost["task"][0]["dollars"] == pytest.approx(each * len(deployed.provider.requests))
    assert 3 < cost["dollars"] <= 4
    assert (results["heldout"]["rows"], results["heldout"]["best_reward"]) == (4, 0.75)

    refused = optimize("--max-cost", 4, "--proposer-model", "openai/unheard-of")
    assert refused.returncode and "unheard-of has no known price" in " ".join(refused.stderr.split())


def test_max_cost_holds_for_calls_without_usage_and_their_cost_is_marked(deployed, optimize, replying):
    replying(usage=None)
    prices = ("--price", "gpt-4o=1000,1000", "--price", "gpt-4o-mini=1,1")
    results = last_line(optimize("--generations", 20, "--max-rollouts", 500, "--max-cost", 4, *prices))
    cost = results["usage"]["cost"]
    sent = sum(len(text) for _, text in deployed.provider.requests)
    assert cost["estimated"] and sent / 4 * 1000 / 1e6 < cost["dollars"] <= 4
    shown = deployed.site.run("session", "results", results["session_id"]).stdout
    assert "(estimate)" in shown and "include_usage" in shown
    evaluated = deployed.site.run("eval", deployed.name, "--seeds", 0, "--fresh", *prices)
    assert "(estimate)" in evaluated.stdout and "include_usage" in evaluated.stdout + evaluated.stderr


def test_a_limit_that_estimated_reasoning_uses_up_says_how_to_be_counted_exactly(
    deployed, optimize, replying
):
    replying(usage=None, model="gpt-5")
    stopped = optimize("--max-cost", 2)
    assert stopped.returncode == 6 and "too little" in stopped.stderr and "include_usage" in stopped.stderr
