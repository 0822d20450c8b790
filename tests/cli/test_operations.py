"""The operations, from a second machine wherever the platform allows one."""

import json
import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import ANY

import httpx
import pytest

from synth_deploy.runtime.rollouts.records import End
from synth_deploy.runtime.store import RETENTION_SECONDS, Purpose
from synth_deploy_local.database import open_store
from tests.cli.terminal import running
from tests.support.harness import COMMAND, eventually
from tests.support.tasks import copy_task


@pytest.fixture(scope="module")
def probe(account, tmp_path_factory):
    deployed = account.deploy(
        copy_task("probe", tmp_path_factory.mktemp("task")), "--no-check", "--slots", "4"
    )
    results = [
        deployed.rollout(
            rollout_id="good", metadata={"reward": 0.5, "sleep": 0.3, "print": "from the good one"}
        ),
        deployed.rollout(
            rollout_id="good-large", metadata={"trace_bytes": 700_000, "print": "from the large one"}
        ),
        deployed.rollout(rollout_id="bad", metadata={"fault": "refuse"}),
    ]
    elsewhere = (
        {} if account.platform == "local" else {"SYNTH_DEPLOY_HOME": str(tmp_path_factory.mktemp("other"))}
    )

    def run(command, *arguments, status=0):
        result = account.run(command, deployed.name, *arguments, "--on", account.platform, env=elsewhere)
        assert result.returncode == status, result.stderr
        return result.stdout if status == 0 else result.stderr

    def ask(*arguments):
        return json.loads(run(*arguments, "--json"))

    return SimpleNamespace(deployed=deployed, results=results, run=run, ask=ask, elsewhere=elsewhere)


def test_ls_finds_it_and_says_what_it_skipped(account, probe):
    result = account.run("ls", "--json", env=probe.elsewhere)
    entry = next(each for each in json.loads(result.stdout) if each["name"] == probe.deployed.name)
    expected = {"platform": account.platform, "state": "live", "url": probe.deployed.url}
    assert entry.items() >= expected.items()
    for other in {"lambda", "modal"} - {account.platform}:
        assert f"Skipped {other}: " in result.stderr
    assert probe.deployed.url in account.run("ls", "--on", account.platform).stdout


def test_the_platform_is_found_by_the_name(account, probe):
    assert (
        account.run("token", probe.deployed.name, env=probe.elsewhere).stdout == f"{probe.deployed.token}\n"
    )
    assert f"Did you mean {probe.deployed.name}?" in account.run("status", probe.deployed.name[1:]).stderr


@pytest.mark.on("local")
@pytest.mark.parametrize("command", ["logs", "rollouts"])
def test_a_reader_that_leaves_early_causes_no_error_text(account, probe, command):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [COMMAND, command, probe.deployed.name, "--on", account.platform]
    env = account.env | {"PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as pipe:
        assert subprocess.run(arguments, env=env, stdout=pipe, stderr=subprocess.PIPE).stderr == b""


def test_status_counts_and_times_rollouts(probe):
    status = probe.ask("status")
    assert (status["healthy"], status["revision"]) == (True, probe.deployed.revision)
    assert {state: count for state, count in status["rollouts"].items() if count} == {
        "completed": 2,
        "failed": 1,
    }
    assert status["compute_seconds"] == pytest.approx(
        sum(each["synth_deploy"]["seconds"] for each in probe.results), abs=0.01
    )
    assert status["latency"]["max"] >= max(0.3, status["latency"]["p50"])
    assert "2 completed, 1 failed" in probe.run("status")


def test_rollouts_are_listed_newest_first(probe):
    listed = [(each["rollout_id"], each["state"], each["reward"]) for each in probe.ask("rollouts")]
    assert listed == [("bad", "failed", None), ("good-large", "completed", 1), ("good", "completed", 0.5)]
    assert [each["rollout_id"] for each in probe.ask("rollouts", "--state", "completed", "-n", "1")] == [
        "good-large"
    ]
    assert "makes no sense" in probe.run("rollouts", "--state", "failed")
    assert "queued, running" in probe.run("rollouts", "--state", "broken", status=2)


def test_show_and_export_give_whole_results(probe, tmp_path):
    assert probe.ask("rollouts", "show", "good-large") == probe.results[1]
    assert "no rollout" in probe.run("rollouts", "show", "../program", status=2)
    exported = [json.loads(line) for line in probe.run("rollouts", "export").splitlines()]
    assert {each.pop("request")["rollout_id"] for each in exported} == {"good", "good-large", "bad"}
    assert sorted(exported, key=lambda each: each["rollout_id"]) == [
        probe.results[index] for index in (2, 0, 1)
    ]

    out = tmp_path / "failed.jsonl"
    assert probe.ask("rollouts", "export", "--state", "failed", "--out", out)["rollouts"] == 1
    probe.run("rollouts", "export", "--state", "broken", "--out", out, status=2)
    assert json.loads(out.read_text()) == probe.results[2] | {"request": ANY}
    assert list(tmp_path.iterdir()) == [out]


def test_cancel_ends_an_open_rollout_and_no_other(probe):
    slow = probe.deployed.submit(metadata={"sleep": 200})
    eventually(lambda: [each["rollout_id"] for each in probe.ask("rollouts", "--state", "running")] == [slow])
    assert probe.ask("rollouts", "cancel", slow)["status"] == "terminated"
    assert probe.deployed.state(slow)["status"] == "terminated"
    assert "ended already" in probe.run("rollouts", "cancel", "good")


def test_logs_filter_by_rollout(probe):
    eventually(lambda: "from the large one" in probe.run("logs"))
    lines = [
        json.loads(line)["text"] for line in probe.run("logs", "--rollout", "good", "--json").splitlines()
    ]
    assert "[good] from the good one None" in lines
    assert all(line.startswith("[good] ") for line in lines)


def test_logs_follow_and_show_no_key_or_escape(account, probe):
    url = probe.ask("token", "--url")["url"]
    with running(account, "logs", probe.deployed.name, "--on", account.platform, "--follow") as command:
        command.expect("from the good one")
        probe.deployed.rollout(metadata={"print": f"\x1b[31mGET {url}/program \x1b[2J[bold] done"})
        command.expect("[bold] done")
    assert "/k/***/program" in command.text
    assert url.rpartition("/")[2] not in command.text and "\x1b" not in command.text


def test_keys_are_revoked_and_the_token_rotates(probe):
    def answer(url, token=""):
        return httpx.get(f"{url}/program", headers={"x-api-key": token}, timeout=60).status_code

    keyed = probe.ask("token", "--url")
    assert answer(keyed["url"]) == 200 and keyed["key"] in probe.run("status")
    assert keyed["key"] in probe.run("token", "--revoke", "key_unknown", status=2)
    probe.run("token", "--revoke", keyed["key"])
    assert answer(keyed["url"]) == 401

    token = probe.run("token", "--rotate").strip()
    assert (answer(probe.deployed.url, probe.deployed.token), answer(probe.deployed.url, token)) == (401, 200)


@pytest.mark.on("local")
def test_an_id_that_is_used_again_as_it_expires_leaves_nothing_queued(site, tmp_path):
    deployed = site.deploy(copy_task("light", tmp_path), "--no-check")
    deployed.rollout(rollout_id="weekly")
    store = open_store(site.home / "state/local" / deployed.name, Purpose.ROLLOUTS)
    # A week later the job has expired, and its end is about to.
    end = End.decode(store.get("end/weekly"))
    store.put("end/weekly", replace(end, created_at=end.created_at - RETENTION_SECONDS).encode())
    store.delete("job/weekly")
    again = deployed.rollout(rollout_id="weekly", seed=1)["rollout_id"]
    store.delete("end/weekly")

    resent = deployed.rollout(rollout_id="weekly", seed=1)
    assert (resent["rollout_id"], resent["status"]) == (again, "completed")
    assert deployed.http.get("/rollouts/weekly").status_code == 404
    assert deployed.http.post("/rollouts/weekly/terminate").status_code == 404
    listed = json.loads(site.run("rollouts", deployed.name, "--on", "local", "--json").stdout)
    assert [(each["rollout_id"], each["state"]) for each in listed] == [(again, "completed")]


@pytest.mark.on("local")
def test_rollback_then_down(site, tmp_path):
    task, on = copy_task("light", tmp_path), ("--on", site.platform)
    first = site.deploy(task, "--env", "EDITION=1", "--no-check")
    assert "no earlier revision" in site.run("rollback", first.name, *on).stderr
    second = site.deploy(task, "--env", "EDITION=2", "--name", first.name, "--no-check")
    moved = json.loads(site.run("rollback", first.name, *on, "--json").stdout)
    assert (moved["revision"], moved["previous"]) == (first.revision, second.revision)
    assert first.rollout()["summary"]["edition"] == "1"

    unasked = site.run("down", first.name, *on, input="y\n")
    assert unasked.returncode == 2 and "--yes" in unasked.stderr
    for reply, status in (("n", 2), ("y", 0)):
        assert first.http.get("/program").status_code == 200
        with running(site, "down", first.name, *on, terminal=True) as command:
            command.expect(f"Remove {first.name}?")
            assert "This removes" in command.text and "running is cancelled" in command.text
            command.type(f"{reply}\n")
            assert command.finish() == status
    assert first.name not in site.run("ls", *on).stdout


@pytest.mark.on("lambda")
def test_a_name_on_two_platforms_needs_on_unless_one_is_stopped(account, probe, tmp_path):
    name = probe.deployed.name
    with running(account, "local", copy_task("light", tmp_path), "--name", name, "--no-session") as command:
        command.expect("Serving until")
        assert "--on lambda or --on local" in account.run("token", name).stderr
    eventually(lambda: f"{name} on lambda is healthy" in account.run("status", name).stdout)
    refused = account.run("down", name, "--yes")
    assert refused.returncode == 2 and "--on lambda or --on local" in refused.stderr
    assert account.run("down", name, "--yes", "--on", "local").returncode == 0
