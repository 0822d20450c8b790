"""Sessions and evaluations that run in their deployment, and the sessions API on its URL."""

import json
import shutil
import subprocess

import httpx
import psutil
import pytest
from httpx_sse import connect_sse

from tests.sessions.tasks import POLICY
from tests.support import model as stand_in_model
from tests.support.harness import COMMAND, Site, eventually, write_files
from tests.support.tasks import TICKETS

pytestmark = pytest.mark.loopback

PATH = "/api/v1/online/sessions"
SECRETS = ("--secret", "OPENAI_API_KEY", "--secret", "OPENAI_BASE_URL")
TASK = (
    TICKETS.read_text()
    + '''
TICKETS = {split: rows[:8] for split, rows in TICKETS.items()}  # The fewest that show a gain

def rollout(request):
    """Waits while more rollouts have started than the file `allowed` says."""
    import os, pathlib, time

    folder = pathlib.Path(os.environ["FOLDER"])
    if name := request.get("metadata", {}).get("session_id"):
        with (folder / name).open("a") as file:
            print(request["task"]["task_id"], request["candidate"], file=file)
        number = len((folder / name).read_text().splitlines())
        while number > int((folder / "allowed").read_text() or 0):
            time.sleep(0.05)
    return score(request)
'''
)


def command(site, *args, env=None):
    done = site.run(*args, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


class Served:
    """One deployment that has the proposer's key."""

    def __init__(self, site, folder, model):
        self.site, self.folder, self.model, self.cloud = site, folder, model, site.stand_in
        self.task = write_files(folder / "task", {"task.py": TASK}) / "task.py"
        self.flags = (*SECRETS, "--env", f"FOLDER={folder}", "--concurrency", 4, "--independent")
        self.allow()
        self.deployed = site.deploy(
            self.task, *self.flags, "--runner", "platform", "--generations", 2, env=model.env, session=True
        )
        self.name, self.http = self.deployed.name, self.deployed.http

    def allow(self, count=10_000):
        (self.folder / "allowed").write_text(str(count))

    def ran(self, session_id):
        log = self.folder / session_id
        return log.read_text().splitlines() if log.exists() else []

    def run_up_to(self, session_id, count):
        self.allow(count)
        eventually(lambda: len(self.ran(session_id)) > count, 180)

    def create(self):
        self.allow(0)
        body = {"container_url": self.deployed.url, "policy": POLICY, "gepa": {"generations": 2}}
        created = self.http.post(PATH, json={"policy_optimization": body}).json()
        assert created.get("status") == "running", created
        return created["session_id"]

    def events(self, session_id):
        """As a client that comes back whenever the stream is cut."""
        found = []
        while not found or found[-1].event not in ("job_complete", "error"):
            headers = {"last-event-id": found[-1].id} if found else {}
            with connect_sse(self.http, "GET", f"{PATH}/{session_id}/events", headers=headers) as stream:
                found += (each for each in stream.iter_sse() if each.data)  # A keep-alive has none.
        assert [int(each.id) for each in found] == list(range(1, len(found) + 1))
        return found

    def finish(self, session_id):
        self.allow()
        assert self.events(session_id)[-1].event == "job_complete"
        results = self.http.get(f"{PATH}/{session_id}/results").json()
        self.assert_undisturbed(results)
        return results

    def assert_undisturbed(self, results):
        """What the task gives whenever nothing happens to its session."""
        heldout, ran = results["heldout"], self.ran(results["session_id"])
        assert (heldout["seed_reward"], heldout["best_reward"], heldout["verdict"]) == (0.25, 1, "gain")
        assert len(set(ran)) == len(ran) == results["usage"]["rollouts"] <= results["usage"]["max_rollouts"]


@pytest.fixture(scope="module")
def served(account, tmp_path_factory):
    with stand_in_model.running() as model:
        yield (served := Served(account, tmp_path_factory.mktemp("served"), model))
        served.allow()
        if served.cloud:
            served.cloud.limit_runners(1800)


@pytest.mark.on("lambda")
def test_without_a_session_the_url_says_how_to_get_one(site):
    deployed = site.deploy(TICKETS, "--no-check")
    assert deployed.http.get(PATH).json() == {"sessions": []}
    assert deployed.http.get(f"{PATH}/sess_0123456789ab").status_code == 404
    refused = deployed.http.post(PATH, json={"policy_optimization": {"policy": POLICY}})
    assert refused.status_code == 409
    assert f"session create {deployed.name}" in refused.json()["hint"]


@pytest.mark.on("lambda")
def test_a_session_whose_libraries_are_gone_pauses_and_a_resume_brings_them(site, model):
    flags = (*SECRETS, "--runner", "platform", "--generations", 1, "--no-check")
    name = site.deploy(TICKETS, *flags, env=model.env, session=True).name
    tables, table = site.stand_in.client("dynamodb"), f"synth-deploy-{name}_documents"
    (key,) = (each["AttributeName"] for each in tables.describe_table(TableName=table)["Table"]["KeySchema"])
    items = tables.scan(TableName=table)["Items"]
    (libraries,) = (each[key] for each in items if each[key]["S"].startswith("libraries-"))
    tables.delete_item(TableName=table, Key={key: libraries})

    stopped = site.run("session", "resume", name, "--watch")
    assert (stopped.returncode, "cannot load the libraries" in stopped.stderr) == (6, True)
    assert command(site, "session", "status", name)["status"] == "paused"
    assert command(site, "session", "resume", name, "--watch")["status"] == "completed"


def test_a_session_runs_where_its_key_is(machine):
    """Each stays pending, so no endpoint is called."""
    name = machine.deploy(TICKETS, *SECRETS, session=True).name
    for env, flags, said in (
        ({}, (), "on this machine, because the proposer's endpoint is on loopback"),
        ({"OPENAI_BASE_URL": "https://models.invalid"}, (), "on local, because the proposer's key is there"),
        ({}, ("--runner", "platform"), "on local, as --runner asks"),
    ):
        assert said in machine.run("session", "create", name, "--on", "local", *flags, env=env).stderr

    keyless = machine.deploy(TICKETS, session=True)
    assert "on this machine, because the deployment was not given the proposer's key" in keyless.stderr
    refused = machine.run("session", "resume", keyless.name, "--runner", "platform")
    assert (refused.returncode, "--secret" in refused.stderr) == (6, True)


@pytest.mark.on("lambda", "modal")
def test_it_finishes_without_the_machine_that_started_it(served, tmp_path):
    laptop, other = (Site(served.site.platform, tmp_path / each, served.cloud) for each in ("one", "other"))
    session_id = served.deployed.info["session"]["session_id"]
    start = [COMMAND, "session", "resume", served.name, "--watch"]
    with subprocess.Popen(start, env=laptop.env, cwd=laptop.home) as starter:
        try:
            served.run_up_to(session_id, 5)
        finally:
            for process in (*psutil.Process(starter.pid).children(recursive=True), starter):
                process.kill()
    shutil.rmtree(laptop.home / "state")
    if served.site.platform == "modal":
        assert served.cloud.preempt_runners()

    served.allow()
    assert command(other, "session", "watch", session_id)["event"] == "job_complete"
    results = command(other, "session", "results", served.name)
    served.assert_undisturbed(results)
    assert results["usage"]["proposer_calls"] == len(served.model.questions)
    assert served.http.get(f"{PATH}/{session_id}/results").json() == results
    assert "Send" in (other.home / command(other, "session", "report", session_id)["path"]).read_text()


def test_the_url_serves_the_sessions_api(served):
    assert served.deployed.info["session"]["api_url"] == served.deployed.url
    session_id = served.create()
    served.run_up_to(session_id, 0)
    path, body = f"{PATH}/{session_id}", {"policy_optimization": {"policy": POLICY}}
    assert "already has a live session" in served.http.post(PATH, json=body).json()["detail"]
    body["policy_optimization"]["container_url"] = "http://127.0.0.1:1"
    assert served.http.post(PATH, json=body).status_code == 422

    keyed = command(served.site, "token", served.name, "--on", served.site.platform, "--url")["url"]
    assert httpx.get(served.deployed.url + path, timeout=60).status_code == 401
    assert httpx.get(keyed + path, timeout=60).json()["runner"] == "platform"
    assert httpx.post(keyed + PATH, json=body, timeout=60).status_code == 403
    assert httpx.patch(keyed + path, json={"state": "paused"}, timeout=60).status_code == 403

    for state in ("paused", "running"):
        assert served.http.patch(path, json={"state": state}).json()["status"] == state
    served.finish(session_id)
    assert (
        command(served.site, "status", served.name, "--on", served.site.platform)["session_id"] == session_id
    )
    assert served.http.get(f"{PATH}/sess_0123456789ab").status_code == 404


def test_an_evaluation_goes_on_without_its_command(served):
    served.allow(3)
    flags = (
        "eval",
        served.name,
        "--on",
        served.site.platform,
        *([] if served.cloud else ["--runner", "platform"]),
    )
    with subprocess.Popen([COMMAND, *flags], env=served.site.env, cwd=served.site.home) as first:
        try:
            (log,) = eventually(lambda: list(served.folder.glob("eval_*")), 120)
        finally:
            first.kill()
    served.run_up_to(log.name, 7)
    served.allow()
    found = command(served.site, *flags)
    assert (found["evaluation_id"], found["results"][0]["reward"]) == (log.name, 0.25)
    assert len(served.ran(log.name)) == 8


@pytest.mark.on("lambda", "modal")
def test_the_runner_is_killed_three_times_and_each_message_comes_twice(served):
    served.cloud.limit_runners(30)
    served.cloud.set_faults(repeated_messages=1)
    session_id = served.create()
    served.cloud.set_faults()
    for count in (2, 14, 26):
        served.run_up_to(session_id, count)
        assert served.cloud.kill_runners()
    served.finish(session_id)


@pytest.mark.on("lambda", "modal")
def test_it_is_handed_over_twenty_times_and_its_task_is_redeployed(served):
    served.cloud.limit_runners(1)
    session_id, asked, calls = served.create(), len(served.model.questions), []
    served.cloud.runner_calls()
    for count in range(0, 25, 5):
        served.run_up_to(session_id, count)
        wanted = sum(calls) + 4
        eventually(lambda: calls.append(served.cloud.runner_calls()) or sum(calls) >= wanted)  # noqa: B023
    again = ("--name", served.name, "--env", "EDITED=1", "--yes", "--no-check")  # A trial would wait.
    served.site.deploy(served.task, *served.flags, *again, env=served.model.env)
    results = served.finish(session_id)
    assert results["usage"]["proposer_calls"] == len(served.model.questions) - asked
    assert any("redeployed during the session" in note for note in results["notes"])


@pytest.mark.on("modal")
def test_a_runner_that_is_run_again_has_the_secrets_of_the_serving_revision(served):
    served.cloud.limit_runners(1800)
    session_id, asked = served.create(), len(served.model.questions)
    served.run_up_to(session_id, 0)
    with stand_in_model.running() as moved:
        again = ("--name", served.name, "--yes", "--no-check")
        served.site.deploy(served.task, *served.flags, *again, env=moved.env)
        assert served.cloud.kill_runners()
        served.finish(session_id)
    assert moved.questions
    assert len(served.model.questions) == asked


@pytest.mark.on("local")
def test_it_goes_on_when_its_deployment_is_served_again(served):
    session_id = served.create()
    served.run_up_to(session_id, 3)
    served.deployed.stop()
    served.allow()
    again = ("--name", served.name, *served.flags)
    served.deployed = served.site.deploy(served.task, *again, env=served.model.env, session=True)
    served.http = served.deployed.http
    assert served.events(session_id)[-1].event == "job_complete"


@pytest.mark.on("lambda")
def test_a_runner_that_keeps_crashing_fails_its_session_with_the_cause(served):
    served.cloud.limit_runners(10)
    ssm = served.cloud.client("ssm")
    (secrets,) = ssm.get_parameters_by_path(Path=f"/synth-deploy/{served.name}/secrets", Recursive=True)[
        "Parameters"
    ]
    ssm.put_parameter(Name=secrets["Name"], Value="synth-deploy:1:AAAA", Type="SecureString", Overwrite=True)
    session_id = served.create()
    assert served.events(session_id)[-1].event == "error"
    status = served.http.get(f"{PATH}/{session_id}").json()
    assert status["status"] == "failed"
    assert "crashed 5 times in a row. JSONDecodeError" in status["detail"]


def test_results_outlive_their_rollouts_and_their_deployment(served, tmp_path):
    listed = served.http.get(PATH).json()["sessions"]
    completed = [each["session_id"] for each in listed if each["status"] == "completed"]
    session_id = completed[0] if completed else served.finish(served.create())["session_id"]
    results = served.http.get(f"{PATH}/{session_id}/results").json()
    site = served.site
    if served.cloud:
        site = Site(site.platform, tmp_path, served.cloud)
    if site.platform == "modal":
        served.cloud.expire_dicts()
    assert site.run("down", served.name, "--on", site.platform, "--yes").returncode == 0
    assert command(site, "session", "results", session_id) == results
