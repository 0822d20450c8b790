"""A script behind a URL, like any other task."""

import json
import threading

import pytest

from tests.behaviour.test_watch import Watched
from tests.scripts.conftest import SECRETS, write_project
from tests.sessions.tasks import runners
from tests.support import rules_model
from tests.support.harness import eventually
from tests.support.tasks import reward

pytestmark = [pytest.mark.loopback, pytest.mark.on("local")]
PEOPLE = ("Cyrus", "Gibberish", "Crash", "Number", "Unlucky")


@pytest.fixture(scope="module")
def served(account, tmp_path_factory):
    options = 'temperature=0.5, user="hunter-two", api_base='
    own_model = 'self.route.lm = model("gpt-4o-mini")\n        self.rank ='
    changes = ("api_base=", options), ("self.rank =", own_model)
    folder = write_project(tmp_path_factory.mktemp("program"), "program", *changes)
    with rules_model.running() as model:
        flags = (*SECRETS, "--slots", 4, "--attempts", 1)
        yield account.deploy(folder / "train.py", *flags, env=model.env, arguments=PEOPLE), model


def row_of(who):
    return {"task_id": f"val:{3 * PEOPLE.index(who)}", "split": "val"}


def test_its_rows_and_modules_are_served(served):
    deployed, _ = served
    assert deployed.http.get("/taskset").json()["splits"] == {"train": 6, "val": 15}
    assert list(deployed.http.get("/program").json()["seed_candidate"]) == ["route", "rank.predict"]
    (row,) = deployed.http.post("/dataset/rows", json={"split": "train", "seeds": [2]}).json()["rows"]
    assert (row["ticket"], row["team"]) == ("Ann asks about a parcel", "shipping")
    assert (
        reward(deployed.rollout(split="train", seed=2, candidate={"route": "For parcel, team is shipping."}))
        == 0.5
    )
    assert "no row 'train:6'" in deployed.rollout(task={"task_id": "train:6"})["status_detail"]


def test_rollouts_run_side_by_side_and_repeats_are_no_copies(served):
    deployed, model = served
    together, paid = threading.Barrier(4), len(model.calls)
    model.before = lambda name, user: together.wait(60) and None
    for _ in range(2):
        ids = [deployed.submit(task=row_of("Cyrus")) for _ in range(4)]
        assert [reward(deployed.wait(each)) for each in ids] == [0] * 4
    model.before = lambda name, user: None
    assert len(model.calls) - paid == 16


def test_only_a_reply_that_cannot_be_read_is_scored_as_a_failure(served):
    deployed, model = served
    for who, shown in (("Gibberish", "No idea what you want."), ("Number", "invalid literal for int()")):
        result = deployed.rollout(task=row_of(who))
        assert reward(result) == 0 and shown in json.dumps(
            result["actionable_side_info"]["by_module"]["route"]
        )
    model.before = lambda name, user: 403 if "Unlucky" in user else None
    for who, cause in (("Crash", "the index is missing"), ("Unlucky", "403")):
        result = deployed.rollout(task=row_of(who))
        assert result["status"] == "failed" and cause in result["status_detail"]


def test_a_credential_on_a_predictors_model_is_not_served(served):
    answer = served[0].http.get("/program")
    saved = answer.json()["metadata"]["dspy_state"]["route"]["lm"]
    assert (saved["model"], saved["temperature"]) == ("openai/gpt-4o-mini", 0.5)
    assert "hunter-two" not in answer.text and "api_base" not in saved


def test_another_endpoint_gets_the_scripts_sampling_options_and_no_credential(served):
    deployed, own = served
    with rules_model.running() as other:
        for model, where in ((own, {}), (other, {"base_url": other.env["OPENAI_BASE_URL"]})):
            deployed.rollout(task=row_of("Cyrus"), policy={"model": "gpt-4.1-nano", **where})
            assert (model.latest["model"], model.latest["temperature"]) == ("gpt-4.1-nano", 0.5)
            assert ("hunter-two" in json.dumps(model.latest)) == (model is own)


def test_eval_takes_a_saved_program_and_another_model(account, served, tmp_path):
    deployed, model = served
    state = deployed.http.get("/program").json()["metadata"]["dspy_state"]
    state["route"]["signature"]["instructions"] = "For refund, team is billing."
    (tmp_path / "program.json").write_text(json.dumps(state))
    flags = (
        "--prompt",
        tmp_path / "program.json",
        "--model",
        "openai/gpt-4.1-nano",
        "--seeds",
        "0",
        "--json",
    )
    result = account.run("eval", deployed.name, *flags)
    assert json.loads(result.stdout)["results"][0]["reward"] == 0.5, result.stderr
    assert model.calls[-1][0] == "gpt-4.1-nano"


def test_the_scripts_choices_are_defaults_that_flags_overrule(site, project, model):
    folder = project("adapter", ("callbacks=[object()]", "max_reflection_cost=2"))
    deployed = site.deploy(folder / "train.py", *SECRETS, env=model.env, session=True)
    assert "at most 100 rollouts and $2" in deployed.stderr
    flags = ("--max-rollouts", 90, "--proposer-model", "openai/gpt-4.1-mini", "--optimize")
    result = site.run("session", "create", deployed.name, *flags, env=model.env)
    assert "at most 90 rollouts and $2" in result.stderr and "A real gain" in result.stdout, result.stderr
    assert {name for name, _, _ in model.calls} == {"gpt-4o-mini", "gpt-4.1-mini"}


def test_the_url_starts_a_session_with_the_scripts_own_proposer(site, project, model):
    deployed = site.deploy(project("adapter") / "train.py", *SECRETS, env=model.env, session=True)
    route = f"/api/v1/online/sessions/{deployed.info['session']['session_id']}"
    assert deployed.http.patch(route, json={"state": "running"}).json().get("status") == "running"
    eventually(lambda: deployed.http.get(route).json()["status"] == "completed")
    assert "gpt-4.1" in {name for name, _, _ in model.calls}


def test_arguments_reach_eval_and_last_through_a_redeploy(site, project, model):
    folder = project(
        "adapter",
        ("import os", "import os, sys"),
        ('("Cy", "Di", "Ed")', 'sys.argv[1:] or ["Cy"]'),
        ("result = ", 'ask("gpt-4.1-nano", "Be brief.", "Hello.")\nresult = '),
    )
    first = site.deploy(folder / "train.py", *SECRETS, env=model.env, arguments=("Di", "Ed"))
    assert "model calls as it starts: 1 to gpt-4.1-nano" in first.stderr
    again = site.deploy(folder / "train.py", "--name", first.name, env=model.env)
    assert again.revision == first.revision and "Kept: arguments (secret)" in again.stderr
    for flags, arguments in (((), ["Flo"]), (("--unset", "arguments"), ())):
        site.deploy(folder / "train.py", "--name", first.name, *flags, env=model.env, arguments=arguments)
        rows = first.http.post("/dataset/rows", json={"split": "val", "seeds": [0]}).json()["rows"]
        assert rows[0]["who"] == (arguments or ["Cy"])[0]
        assert first.http.get("/taskset").json()["splits"]["val"] == 3

    assert site.run("eval", "train.py", *SECRETS, "--", "Gus", cwd=folder, env=model.env).returncode == 0
    assert sum(user.startswith("Gus") for _, _, user in model.calls) == 3
    assert "served already" in site.run("eval", first.name, "--", "Gus").stderr


def test_a_save_brings_back_the_arguments_of_its_watch(site, project, model):
    edits = ("import os", "import os, sys"), ('("Cy", "Di", "Ed")', "sys.argv[1:]")
    script, flags = project("adapter", *edits) / "train.py", (*SECRETS, "--no-session", "--no-check")
    watched = Watched(site, script, *flags, "--", "Di", "Ed", env=model.env)
    done = site.run(site.platform, script, "--name", watched.name, *flags, "--", "Flo", env=model.env)
    assert done.returncode == 0, done.stderr
    script.write_text(f"{script.read_text()}\n# Edited\n")
    watched.await_deploy(2)
    rows = watched.http.post("/dataset/rows", json={"split": "val", "seeds": [0]}).json()["rows"]
    assert rows[0]["who"] == "Di"


def test_a_proposal_is_counted_if_it_fails_and_is_not_lost_with_its_runner(site, project, model):
    checked = 'ask("gpt-4.1", question) + ask("gpt-4.1-nano", "Check it.", question)[:0]'
    folder = project("adapter", ('ask("gpt-4.1", question)', checked))
    deployed = site.deploy(folder / "train.py", *SECRETS, "--attempts", 1, env=model.env)

    def session(*arguments):
        return site.run("session", *arguments, "--json", env=model.env)

    model.before = lambda name, user: 400 if name == "gpt-4.1-nano" else None
    session("create", deployed.name, "--population", 1, "--runner", "here", "--optimize")
    failed = json.loads(session("results", deployed.name).stdout)
    assert failed["status"] != "completed" and failed["usage"]["proposer_tokens"] == 110

    asked, killed = threading.Event(), threading.Event()
    model.before = lambda name, user: name == "gpt-4.1" and (asked.set() or killed.wait(60)) and None
    session("resume", deployed.name)
    assert asked.wait(60)
    (runner,) = runners(failed["session_id"])
    runner.kill()
    killed.set()
    eventually(lambda: json.loads(session("status", deployed.name).stdout)["status"] == "paused")
    session("resume", deployed.name)
    session("watch", deployed.name)
    results = json.loads(session("results", deployed.name).stdout)
    assert results["heldout"]["verdict"] == "gain"
    assert results["usage"]["proposer_calls"] == sum(name == "gpt-4.1" for name, _, _ in model.calls) == 2


def test_the_objective_and_the_background_reach_the_proposer(site, project, model):
    folder = project("anything")
    flags = ("--proposer-model", "openai/gpt-4.1", "--generations", 1)
    assert site.run("optimize", "train.py", *flags, cwd=folder, env=model.env).returncode == 0
    assert "# The user's goal\nRoute every ticket.\n\nThere are three teams." in model.calls[0][2]
