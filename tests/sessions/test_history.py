"""What sessions cost, which one a name stands for, and how they outlive their deployment."""

import json
import re
import shutil
import zipfile
import zlib

import pytest

from synth_deploy import Session, SessionError
from tests.sessions.tasks import SEED, Task, module
from tests.sessions.test_deployments import held as held
from tests.sessions.test_deployments import session
from tests.support.harness import Site, eventually, write_files
from tests.support.tasks import TICKETS

CALLING = """
def rollout(request):
    import json, os, urllib.request

    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "one two"}]}).encode()
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    call = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    urllib.request.urlopen(call).read()
    return score(request)
"""


def test_ls_gives_each_ones_model_verdict_and_dollars_and_a_total(machine, start, task):
    won = start(task, gepa={"generations": 1}, prices={"gpt-4o-mini": [1000, 1000]}).wait()
    machine.run("eval", task.url, "--model", "acme/a", "--model", "acme/b", "--seeds", "0")
    machine.run("session", "create", task.url)

    pending, search, evaluation = session(machine, "ls")["sessions"]
    dollars, verdict = won["usage"]["cost"]["dollars"], won["heldout"]["verdict"]
    assert (search["dollars"], search["verdict"]) == (pytest.approx(dollars), verdict) and dollars > 0.1
    assert (pending["dollars"], evaluation["dollars"]) == (0, None)
    shown = machine.run("session", "ls")
    assert re.search(rf"openai/gpt-4o-mini +\S+ on 8 rows +{verdict} +\${dollars:.2f} ", shown.stdout)
    assert re.search(r"acme/a, acme/b +1 on 1 row +(not measured|no real difference) +unknown ", shown.stdout)
    assert shown.stderr == f"Total: ${dollars:.2f}, and 1 of unknown cost\n"


def test_status_gives_the_dollars_of_rollouts_and_of_sessions(machine, model, tmp_path):
    task = write_files(tmp_path / "task", {"task.py": TICKETS.read_text() + CALLING}) / "task.py"
    model.answer = lambda question: "yes"
    flags = ("--no-check", "--secret", "OPENAI_API_KEY", "--secret", "OPENAI_BASE_URL")
    deployed = machine.deploy(task, *flags, "--model", "acme/m", "--price", "m=100000,0")  # 20 cents a call
    deployed.rollout(task={"task_id": "test:0"}, candidate={"system": ""})
    assert f"revision {deployed.revision}" in machine.run("eval", deployed.name, "--seeds", "0-1").stderr
    shown = machine.run("status", deployed.name).stdout
    assert re.search(r"Dollars +\$0\.60 ", shown) and "1, with dollars in all: $0.40" in shown


def test_the_terminal_shows_what_changed_and_no_long_unchanged_text(machine, start):
    manual = " ".join(f"Rule {number} holds." for number in range(200))
    with Task(
        modules=[module("system", f"{manual} {SEED}"), module("user", manual, "user")]
    ).served() as task:
        won = start(task, gepa={"generations": 1})
        won.wait()
    shown = machine.run("session", "watch", won.session_id).stdout
    assert "Generation 1: best reward 1 on 8 rows" in shown
    assert re.search(r"characters \.\.\.\].*Know refund\.\s*{\+.*Know \w+\.\+}", shown, re.DOTALL)
    assert f"user (unchanged, {len(manual):,} characters)" in shown and "Rule 100" not in shown


def scored_prompt(site, name, prompt):
    done = site.run("eval", name, "--on", site.platform, "--prompt", prompt, "--seeds", "0", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"][0]["candidate"]


def test_the_winner_outlasts_a_redeploy_and_a_colleagues_down(site, model, tmp_path):
    deployed = site.deploy(TICKETS, "--generations", "1", env=model.env, session=True)
    name, on = deployed.name, ("--on", site.platform)
    won = session(site, "resume", name, "--watch", env=model.env)
    best, won_id = won["best_prompt"]["candidate"], won["session_id"]
    pending = session(site, "create", name, *on)["session_id"]
    assert session(site, "status", name)["session_id"] == pending != won_id
    assert session(site, "results", name) == won
    assert scored_prompt(site, name, name) == best
    if site.platform == "local":
        site.run("rollouts", name, "export", "--session", name, "--out", "a new folder/won.jsonl")
        assert (
            len((site.home / "a new folder/won.jsonl").read_text().splitlines()) == won["usage"]["rollouts"]
        )
    else:  # Out of reach, the name may stand for a later session than our copy.
        signed_out = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "MODAL_TOKEN_ID"), "")
        assert site.run("session", "results", name, env=signed_out).returncode == 4
        assert session(site, "results", won_id, env=signed_out) == won

    colleague = (
        site if site.platform == "local" else Site(site.platform, tmp_path / "colleague", site.stand_in)
    )
    done = colleague.run("down", name, *on, "--yes", "--json")
    (saved,) = (each for each in json.loads(done.stdout)["saved"] if won_id in each)
    assert f"Saved {won_id} (completed) as {saved}" in done.stderr and pending not in done.stderr
    assert session(colleague, "results", name) == won

    elsewhere = Site("local", tmp_path / "elsewhere")
    file = shutil.copy(saved, elsewhere.home / "my winner.SESSION")
    assert session(elsewhere, "results", file) == won
    page = elsewhere.home / session(elsewhere, "report", file)["path"]
    assert "The prompt lacks this rule" in page.read_text()
    if site.platform != "local":
        return
    other = elsewhere.deploy(TICKETS, "--from", file, "--optimize", env=model.env, session=True)
    try:
        assert scored_prompt(elsewhere, other.name, file) == best
        eventually(lambda: session(elsewhere, "status", other.name)["status"] == "completed")
        assert session(elsewhere, "results", other.name)["seed_prompt"]["candidate"] == best
    finally:
        elsewhere.clean_up()

    file.write_bytes(file.read_bytes()[:-100])
    damaged = elsewhere.run("session", "results", file)
    assert (damaged.returncode, "is damaged" in damaged.stderr) == (2, True)


@pytest.mark.on("lambda", "modal")
def test_a_session_whose_deployment_is_gone_is_not_running(site, model, held, tmp_path, monkeypatch):
    deployed = site.deploy(TICKETS, env=model.env, session=True)
    session_id = session(site, "resume", deployed.name, env=model.env)["session_id"]
    eventually(lambda: model.questions)
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    held_on_to = Session(session_id)
    assert held_on_to.status()["status"] == "running"

    colleague = Site(site.platform, tmp_path / "colleague", site.stand_in)
    assert "/k/***" in held_on_to.status()["container_url"]
    (saved,) = json.loads(colleague.run("down", deployed.name, "--yes", "--json").stdout)["saved"]
    with zipfile.ZipFile(saved) as archive:
        stored = b"".join(zlib.decompress(archive.read(name)) for name in archive.namelist()).decode()
    assert '"cancelled"' in stored and "/k/" not in stored and deployed.token not in stored
    with pytest.raises(SessionError, match="that deployment is gone"):
        held_on_to.status()
    done = site.run("session", "status", session_id)
    assert (done.returncode, f"{session_id}.session" in done.stderr) == (6, True)
    assert session_id not in site.run("session", "ls").stdout
