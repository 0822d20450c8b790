"""What releases 0.1.0 and 0.2.0 stored opens whole on every platform, through the commands."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.stored import snapshots
from tests.stored.snapshots import like
from tests.support import model as stand_in_model
from tests.support.harness import Site, write_files

pytestmark = pytest.mark.loopback

ALGORITHMS = ("gepa", "mipro")
# The search is the same everywhere, so each cloud resumes each algorithm from one format only.
RESUMED_ON_CLOUDS = {
    ("lambda", 1): "gepa",
    ("lambda", 2): "mipro",
    ("modal", 1): "mipro",
    ("modal", 2): "gepa",
}


class Stored:
    """A machine and an account as a release left them. `shown` is what that release's commands gave."""

    def __init__(self, number, site, model):
        self.number, self.site, self.on = number, site, ("--on", site.platform)
        site.env |= model.env
        self.shown = snapshots.load(number, site, model)
        self.deployments = self.shown["deployments"]
        (site.home / "ran").touch()

    def lines(self, *args):
        done = self.site.run(*args, "--json")
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def assert_session_opens(self, shown):
        session_id = shown["status"]["session_id"]
        found = {name: self.lines("session", name, session_id)[0] for name in ("status", "results")}
        found["events"] = self.lines("session", "watch", session_id)
        assert like(found, shown) == shown
        (report,) = self.lines("session", "report", session_id)
        assert "Know refund." in Path(report["path"]).read_text()

    def redeploy(self, shown):
        (project := self.site.home / "project").mkdir(exist_ok=True)
        flags = ("--name", shown["name"], "--env", f"FOLDER={self.site.home}", "--yes")
        secrets = ("--secret", "OPENAI_API_KEY", "--secret", "OPENAI_BASE_URL")
        return self.site.deploy(shutil.copy(snapshots.TASK, project), *flags, *secrets)

    def assert_resumes_without_paying_again(self, paused):
        """Returns the ids of the rollouts that ran now."""
        session_id = paused["status"]["session_id"]
        self.lines("session", "resume", session_id, "--watch")
        (results,) = self.lines("session", "results", session_id)
        assert results["status"] == "completed"
        assert results["best_prompt"]["reward"] >= paused["results"]["best_prompt"]["reward"]
        ran = [line for line in (self.site.home / "ran").read_text().splitlines() if session_id in line]
        assert len(ran) == results["usage"]["rollouts"] - paused["results"]["usage"]["rollouts"] > 0
        # The seed prompt had been scored on every training row before the pause.
        assert [line for line in ran if " train:" in line and line.endswith("Know refund.'")] == []
        return {line.split()[0] for line in ran}


@contextmanager
def loaded(number, account, home):
    with stand_in_model.running() as model:
        stored = Stored(number, Site(account.platform, home, account.stand_in), model)
        try:
            yield stored
        finally:
            stored.site.clean_up()
            for shown in stored.deployments.values():
                stored.site.run("down", shown["name"], *stored.on, "--yes")


@pytest.fixture(scope="module", params=[1, 2], ids="format_{}".format)
def stored(request, account, tmp_path_factory):
    """The tests share it, and those that change it come last."""
    with loaded(request.param, account, tmp_path_factory.mktemp("stored")) as stored:
        yield stored


def test_the_deployment_and_its_rollouts_open(stored):
    shown = stored.deployments["gepa"]
    name = shown["name"]
    assert name in [each["name"] for each in stored.lines("ls", *stored.on)[0]]
    (token,) = stored.lines("token", name, *stored.on)
    assert (token["url"], token["token"]) == (shown["url"], shown["token"])
    (listed,) = stored.lines("rollouts", name, "--limit", "500", *stored.on)
    assert like(listed, shown["rollouts"]) == shown["rollouts"]

    exported = {each["rollout_id"]: each for each in stored.lines("rollouts", name, "export", *stored.on)}
    assert exported.keys() == {each["rollout_id"] for each in listed}
    assert like(exported, shown["results"]) == shown["results"]
    assert exported["large"]["actionable_side_info"]["feedback"] == "Correct." + " " * 120_000
    if evaluation := shown.get("evaluations", {}).get("finished"):
        rewards = [each["reward"] for each in listed if evaluation["evaluation_id"] in each["rollout_id"]]
        assert sum(rewards) / len(rewards) == evaluation["results"][0]["reward"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_finished_and_paused_sessions_open(stored, algorithm):
    for which in ("finished", "paused"):
        stored.assert_session_opens(stored.deployments[algorithm][which])


def test_a_change_that_the_old_gateway_could_not_read_is_refused(stored):
    shown = stored.deployments["gepa"]
    done = stored.site.run("token", shown["name"], "--rotate", *stored.on)
    assert done.returncode == 2 and "Deploy it again" in done.stderr
    assert stored.lines("token", shown["name"], *stored.on)[0]["token"] == shown["token"]
    for target in (shown["name"], shown["url"]):
        done = stored.site.run("session", "create", target, *stored.on)
        assert done.returncode == 2 and "Deploy it again" in done.stderr


@pytest.mark.on("modal")
def test_a_redeploy_that_fails_its_check_leaves_the_old_gateway_and_all_else(stored):
    cloud, name = stored.site.stand_in, stored.deployments["gepa"]["name"]
    project = write_files(stored.site.home / "broken", {"task.py": snapshots.TASK.read_text() + "1 / 0\n"})
    before = cloud.objects(), cloud.contents()
    flags = ("--name", name, "--env", f"FOLDER={stored.site.home}", "--yes", "--replace")
    done = stored.site.run("modal", project / "task.py", *flags)
    assert done.returncode == 5 and "ZeroDivisionError" in done.stderr, done.stderr
    leases = f"dict:synth-deploy-{name}.leases"
    assert [each for each in cloud.objects() if each != leases] == [
        each for each in before[0] if each != leases
    ]
    assert cloud.contents() | {leases: {}} == before[1] | {leases: {}}


def test_after_a_redeploy_paused_sessions_go_on_without_paying_again(stored):
    only = RESUMED_ON_CLOUDS.get((stored.site.platform, stored.number))
    for shown in map(stored.deployments.get, [only] if only else ALGORITHMS):
        deployed = stored.redeploy(shown)
        assert (deployed.url, deployed.token) == (shown["url"], shown["token"])
        assert like(deployed.wait("large"), shown["results"]["large"]) == shown["results"]["large"]
        (status,) = stored.lines("status", shown["name"], *stored.on)
        assert [each["id"] for each in status["revisions"]] == [deployed.revision]

        ran = stored.assert_resumes_without_paying_again(shown["paused"])
        assert not ran & {each["rollout_id"] for each in shown["rollouts"]}
        stored.assert_session_opens(shown["finished"])


@pytest.mark.on("local")
def test_sessions_that_only_the_machine_has_open_and_resume(stored):
    shown = stored.shown["machine"]
    for which in ("finished", "paused", "saved"):
        stored.assert_session_opens(shown[which])
    with snapshots.serve_task(shown["url"].rpartition(":")[2], stored.site.home) as server:
        try:
            stored.assert_resumes_without_paying_again(shown["paused"])
        finally:
            server.terminate()


@pytest.mark.on("local")
def test_an_interrupted_evaluation_goes_on_without_paying_again(account, tmp_path):
    """The release found it by a hash of its target and its rollouts. Here the target is a plain server."""
    seed, policy = (
        {"system": "Route the ticket. Know refund."},
        {"provider": "openai", "model": "gpt-4o-mini"},
    )
    ids = [f"test:{number}" for number in range(8)]
    rows = {each: {"task": {"task_id": each, "split": "test", "ticket": f"Ticket {each}"}} for each in ids}

    def question(target):
        asked = json.dumps([[target, [seed, rows, [[seed, policy]], 3]]], sort_keys=True)
        return f"evaluation-{hashlib.sha256(asked.encode()).hexdigest()[:24]}"

    with loaded(2, account, tmp_path) as stored:
        url = stored.shown["machine"]["url"]
        keys = question(url), question("http://127.0.0.1:35835 dbfc0fc93f38")
        with closing(sqlite3.connect(tmp_path / "state/sessions/sessions.db")) as database, database:
            assert database.execute("UPDATE journal SET session = ? WHERE session = ?", keys).rowcount == 1
        with snapshots.serve_task(url.rpartition(":")[2], tmp_path) as server:
            try:
                (found,) = stored.lines("eval", url, "--repeats", 3)
            finally:
                server.terminate()
    assert (found["evaluation_id"], found["results"][0]["reward"]) == ("eval_18fe43e6c05e", 0.25)
    assert len((tmp_path / "ran").read_text().splitlines()) == 24 - 7


def test_down_removes_a_deployment_and_saves_its_sessions(stored):
    only = RESUMED_ON_CLOUDS.get((stored.site.platform, stored.number))
    shown = stored.deployments["mipro" if only == "gepa" else "gepa"]  # On a cloud, it was not redeployed.
    stored.lines("down", shown["name"], *stored.on, "--yes")
    assert shown["name"] not in [each["name"] for each in stored.lines("ls", *stored.on)[0]]
    (results,) = stored.lines("session", "results", shown["finished"]["status"]["session_id"])
    assert like(results, shown["finished"]["results"]) == shown["finished"]["results"]
