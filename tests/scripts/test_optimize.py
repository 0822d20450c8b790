"""`synth-deploy optimize` and `synth_deploy.optimize`."""

import json
import re
import signal
import threading
from collections import Counter

import pytest

from tests.scripts.conftest import SECRETS
from tests.support.harness import eventually, write_files
from tests.support.model import running

pytestmark = pytest.mark.loopback
local = pytest.mark.on("local")
RULES = {"Send refund to billing.", "Send password to accounts.", "Send parcel to shipping."}


def optimize(site, folder, model, *flags, status=0):
    result = site.run(
        "optimize", "train.py", "--on", site.platform, *SECRETS, *flags, cwd=folder, env=model.env
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def deployments(site):
    return json.loads(site.run("ls", "--on", site.platform, "--json").stdout)


def rules_in(output):
    return set(re.findall(r"Send \w+ to \w+\.", output.rpartition("best:")[2]))


def test_a_dspy_program_gets_its_optimized_program_back(site, project, model):
    folder = project("program")
    result = optimize(site, folder, model, "--out", "best.json", "--", "Cyrus", "Dinah", "Edgar")
    assert "scores [0.0, 1.0]" in result.stdout and "A real gain: from 0 to 1 on 9 held-out" in result.stdout
    assert "answer {'team': 'shipping', 'urgency': 'mid'}" in result.stdout
    assert re.search(r"Proposer +\$0\.\d+ for gpt-4\.1", result.stdout)
    assert "its budget of 150 rollouts" in result.stderr and "at most 150 rollouts" in result.stderr
    assert "does before its search also runs in each worker" in result.stderr
    assert (folder / "after.log").read_text() == "ran\n"
    assert sum("Baseline" in user for _, _, user in model.calls) == 2  # Its two modules, here and only here
    assert any("Dinah" in user for _, _, user in model.calls)

    for question in (user for name, _, user in model.calls if name == "gpt-4.1"):
        field = "team" if 'the module "route"' in question else "urgency"
        assert set(re.findall(r"lacks this rule: For \w+, (\w+)", question)) <= {field}
        assert "Cyrus" not in question

    assert deployments(site) == []
    session = re.search(r"sess_\w+", result.stdout)[0]
    assert site.run("session", "results", session, "--out", folder / "later.json").returncode == 0
    saved, *ours = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("optimized", "best", "later")
    )
    for each in ours:  # A worker may have another Python than this machine.
        assert each | {"metadata": None} == saved | {"metadata": None}
        assert (
            each["metadata"]["dependency_versions"].keys() == saved["metadata"]["dependency_versions"].keys()
        )


@pytest.mark.on("local", "lambda")  # Each cloud has one of gepa's two functions.
def test_gepa_optimize_returns_its_usual_result(site, project, model):
    result = optimize(site, project("adapter"), model)
    returned = json.loads(result.stdout.splitlines()[-1])
    assert (returned["type"], returned["best_idx"]) == ("GEPAResult", 1)
    assert returned["candidates"][1]["system"].count("team is") == 3
    assert returned["val_subscores"][1] == {str(row): 1 for row in range(9)}
    assert returned["val_aggregate_subscores"] == [{"right": 0}, {"right": 1}]
    trial = 1
    assert returned["total_metric_calls"] + trial == sum(name == "gpt-4o-mini" for name, _, _ in model.calls)
    assert re.search(r"Not used: .*callbacks", result.stderr)


@pytest.mark.on("local", "modal")
def test_optimize_anything_with_a_function_as_its_proposer(site, project, model):
    folder = project(
        "anything",
        ("TEAMS = {", "from os import environ\nTEAMS = {"),
        ('"Route it."', 'environ["SEED"] + environ["MORE"]'),
        ('{"rule": rule}', '{"rule": rule, "from": environ["DATABASE"]}'),
        ("    (name,) =", '    assert environ["DATABASE"] not in str(reflective_dataset)\n    (name,) ='),
    )
    write_files(folder, {"private.env": "SEED=Route it.\nDATABASE=eastern"})
    variables = ("--env-file", "private.env", "--env", "MORE= Now.")
    result = optimize(site, folder, model, *variables, "--json", "--", "--team", "billing")
    assert rules_in(result.stderr) == RULES and model.calls == []
    assert "best: Route it. Now. Send" in result.stderr
    heldout = json.loads(result.stdout)["heldout"]
    assert (heldout["split"], heldout["rows"], heldout["verdict"]) == ("train", 5, "gain")


@local
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_resumes_without_paying_twice(site, project, model, tmp_path, stop):
    folder, reached, released = project("adapter"), threading.Event(), threading.Event()

    def hold_the_verdict(name, user):
        if user.startswith("Cy"):
            reached.set()
            released.wait(60)

    model.before = hold_the_verdict
    with open(log := tmp_path / "log", "w") as output:
        streams = {"stdout": output.fileno(), "stderr": output.fileno()}
        command = site.start(
            "optimize", "train.py", *SECRETS, "--fresh", cwd=folder, env=model.env, **streams
        )
    assert reached.wait(120), log.read_text()
    assert "already running" in optimize(site, folder, model, status=2).stderr
    command.send_signal(stop)
    eventually(lambda: stop == signal.SIGKILL or "Pausing" in log.read_text())
    released.set()
    assert command.wait(60) != 0
    assert stop == signal.SIGKILL or "run the same command without --fresh" in log.read_text()

    result = optimize(site, folder, model)
    assert "Resuming session" in result.stderr and json.loads(result.stdout.splitlines()[-1])["best_idx"] == 1
    calls = Counter(each for each in model.calls if each[0] == "gpt-4o-mini")
    repeated = {user for (_, _, user), count in calls.items() if count > 1}
    # The trial runs the first row. A kill ends the local workers too, with the calls that they had open.
    cut_off = {user for user in repeated if stop == signal.SIGKILL and user[:2] in ("Cy", "Di", "Ed")}
    assert repeated - cut_off == {"Ann asks about a refund"}
    assert deployments(site) == []


@local
def test_a_script_that_fails_after_its_search_gets_the_same_result_again(site, project, model):
    folder = project("adapter", ("print(json", "assert os.path.exists('ready')\nprint(json"))
    name = re.search(r"Removing ([\w-]+)", optimize(site, folder, model, status=1).stderr)[1]
    # As after a removal that failed, and then the start of another search
    left_over = site.deploy(folder / "train.py", "--name", name, *SECRETS, env=model.env, session=True)
    model.before = lambda name, user: 401
    site.run("session", "resume", name, env=model.env)
    eventually(lambda: json.loads(site.run("session", "status", name, "--json").stdout)["status"] == "paused")
    left_over.stop()
    assert "has done this search" in optimize(site, folder, model, status=1).stderr
    assert len(deployments(site)) == 1
    assert site.run("session", "cancel", name).returncode == 0

    paid = len(model.calls)
    (folder / "ready").touch()
    assert json.loads(optimize(site, folder, model).stdout.splitlines()[-1])["best_idx"] == 1
    assert len(model.calls) == paid and deployments(site) == []


@local
def test_one_line_in_python_does_the_same(site, project, tmp_path):
    folder = project(
        "anything",
        ("TEAMS = {", "import sys, synth_deploy; synth_deploy.optimize()\nTEAMS = {"),
        ("result = ", "if sys.argv[1:]:\n    sys.exit()\nresult = "),
        ('print("best:", result.best_candidate)', 'print("best:", result.best_candidate)\n1 / int(input())'),
    )
    crashed, again, anew = (
        site.run_script(folder / "train.py", cwd=folder, input=divisor, fresh=True) for divisor in "011"
    )
    assert [each.returncode for each in (crashed, again, anew)] == [1, 0, 0], crashed.stderr
    for result in (crashed, again, anew):
        assert rules_in(result.stdout) == RULES and "A real gain" in result.stderr
        assert ("has done this search" in result.stderr) == (result is again)
        assert "ended without" not in result.stderr
    assert "ended without a call" in site.run_script(folder / "train.py", "no", cwd=folder, fresh=True).stderr
    assert deployments(site) == []


@local
def test_a_command_that_is_killed_before_its_session_starts_goes_on_with_it(site, project):
    dies_at_the_start = """
import os, sys, synth_deploy
if sys.stdin and sys.stdin.read():
    resume = synth_deploy.Session.resume.__code__
    sys.setprofile(lambda frame, *_: frame.f_code is resume and os.kill(os.getpid(), 9))
synth_deploy.optimize()
TEAMS = {"""
    folder = project("anything", ("TEAMS = {", dies_at_the_start))
    killed = site.run_script(folder / "train.py", cwd=folder, input="die", fresh=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    again = site.run_script(folder / "train.py", cwd=folder, fresh=True)
    assert rules_in(again.stdout) == RULES, again.stderr
    assert re.search(r"Resuming session sess_\w+: 0 rollouts", again.stderr) and deployments(site) == []


@local
def test_an_evaluator_that_uses_dspy_evaluate_is_really_scored(site, project, model):
    by_dspy = (
        'one = [dspy.Example(n=1).with_inputs("n")]\n'
        "    scored = dspy.Evaluate(devset=one, metric=lambda *_: rule in candidate)(lambda n: n)\n"
        "    return scored.score / 100,"
    )
    changes = ("return float(rule in candidate),", by_dspy), ("TEAMS = {", "import dspy\nTEAMS = {")
    folder = write_files(project("anything", *changes), {"requirements.txt": "dspy"})
    assert rules_in(optimize(site, folder, model).stdout) == RULES


@local
def test_a_container_is_optimized_and_removed(site, tmp_path):
    site.run("init", tmp_path / "task")
    keyless = site.run("optimize", "task.py", cwd=tmp_path / "task")
    assert "OPENAI_API_KEY" in keyless.stderr and "session resume" not in keyless.stderr
    with running() as model:
        result = site.run("optimize", "task.py", "--out", "best.txt", cwd=tmp_path / "task", env=model.env)
    assert result.returncode == 0 and "A real gain" in result.stdout, result.stderr
    shown = result.stdout.replace("{+", "").replace("+}", "")  # It is shown as changes to the seed prompt.
    assert (tmp_path / "task/best.txt").read_text().strip() in shown
    assert deployments(site) == []


@local
def test_the_template_runs(site, model, tmp_path):
    assert "synth-deploy optimize train.py" in site.run("init", tmp_path, "--template", "dspy").stdout
    optimize(site, tmp_path, model, "--generations", "1", "--seeds", "0-3", "--heldout-seeds", "0-1")
    assert "Label the customer's message." in (tmp_path / "program.json").read_text()


@local
@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("adapter", "result = gepa.optimize(", "raise SystemExit\ndict(", "ended without a call"),
        ("adapter", '"Route the ticket."', "['Route']", "not text"),
        ("adapter", 'lambda question: ask("gpt-4.1", question)', '"openai/gpt-4.1"', "needs litellm"),
        ("adapter", '("Ann", "Bo")', "(os.urandom(8).hex(),)", "other rows or another seed prompt"),
        ("anything", '    "Route it.",', "    None,", "no seed_candidate"),
        (
            "program",
            "print(\n",
            "dspy.BootstrapFewShot().compile(Triage(), trainset=train)\n        print(\n",
            "BootstrapFewShot",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_call(site, project, model, name, old, new, cause):
    folder = project(
        name, (old, new), *[("reflection_lm=None", "reflection_lm=print")] * (name == "anything")
    )
    result = site.run("optimize", "train.py", *SECRETS, cwd=folder, env=model.env)
    assert result.returncode in (2, 5) and cause in result.stderr, result.stderr
    assert model.calls == [] and deployments(site) == []


@local
def test_another_gepa_is_named(site, project):
    folder = write_files(project("adapter"), {"requirements.txt": "gepa==0.0.17"})
    result = site.run("local", "train.py", cwd=folder)
    assert result.returncode == 5 and "cannot be taken over from gepa 0.0.17" in result.stderr, result.stderr
