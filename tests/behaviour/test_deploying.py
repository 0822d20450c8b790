"""Deploying, deploying again, failing to, and taking it down."""

import json
import signal
import time

import httpx
import psutil
import pytest

from synth_deploy.runtime.lease import LEASE_SECONDS
from tests.cli.terminal import running
from tests.support.harness import Site, eventually, fresh_name, write_files
from tests.support.tasks import copy_task, ledger_pids, reward

BROKEN_ROLLOUT = """
app = Starlette(routes=[Route("/rollout", lambda _: os.environ["JUDGE_API_KEY"], methods=["POST"])])
"""


def names(site):
    listed = site.run("ls", "--on", site.platform, "--json")
    assert listed.returncode == 0, listed.stderr
    return listed.stdout


def edition(deployed):
    return deployed.rollout()["summary"]["edition"]


def test_a_redeploy_keeps_the_url_and_token_and_rollback_returns(site, tmp_path, request):
    task = copy_task("light", tmp_path / "my task")
    first = site.deploy(task, "--env", "EDITION=1")
    assert first.info.keys() == {"name", "platform", "url", "token", "revision", "session"}
    assert site.deploy(task, "--env", "EDITION=1", "--name", first.name).info == first.info

    gate = tmp_path / "gate"  # A real cloud cannot see it.
    in_flight = first.submit(
        metadata={"sleep": 60} if request.config.getoption("--real") else {"until": str(gate)}
    )
    task.write_text(
        task.read_text().replace('os.environ.get("EDITION")', '"2"').replace("Be right.", "Be new.")
    )
    second = site.deploy(task, "--env", "EDITION=1", "--name", first.name)
    assert (second.url, second.token) == (first.url, first.token)
    assert second.revision != first.revision
    assert edition(first) == "2"
    assert first.http.get("/program").json()["seed_candidate"] == {"system": "Be new."}
    gate.touch()
    result = first.wait(in_flight)
    assert (result["summary"]["edition"], result["synth_deploy"]["attempts"]) == ("1", 1)

    assert site.run("rollback", first.name, "--on", site.platform).returncode == 0
    assert edition(first) == "1"

    assert site.run("down", first.name, "--on", site.platform, "--yes").returncode == 0
    assert first.name not in names(site)


@pytest.mark.loopback
def test_an_edit_takes_one_import_and_few_calls(site, tmp_path):
    task, imports, cloud = copy_task("light", tmp_path / "task"), tmp_path / "imports", site.stand_in
    task.write_text(f"{task.read_text()}\nprint('imported', file=open({str(imports)!r}, 'a'), flush=True)\n")
    name = site.deploy(task).name

    def calls():
        if site.platform == "lambda":
            return sum(cloud.calls().get("deployer", {}).values())
        return cloud.counts.pop("deployer", 0) if cloud else 0

    def edit_is_lean():
        task.write_text(task.read_text() + "# An edit\n")
        imports.unlink()
        calls()
        began = time.monotonic()
        site.deploy(task, "--name", name)
        renewals = (time.monotonic() - began) // (LEASE_SECONDS / 6)
        print(count := calls(), imported := imports.read_text().split())
        most = {"local": 0, "lambda": 27, "modal": 41}[site.platform] + renewals
        return count <= most and imported == ["imported"]

    eventually(edit_is_lean)  # On a crowded machine the trial may go to a new worker.


@pytest.mark.on("local")
def test_the_check_waits_for_a_task_that_is_still_loading(site, tmp_path):
    task = copy_task("light", tmp_path)
    loading = """
for path in ("/metadata", "/health", "/task_info"):
    answer = lambda _, statuses=iter([503]): JSONResponse({"id": "loaded"}, next(statuses, 200))
    app.router.routes.append(Route(path, answer))
"""
    task.write_text(task.read_text() + loading)
    assert site.deploy(task).http.get("/task_info").json()["id"] == "loaded"


@pytest.mark.on("local")
def test_files_that_the_task_wrote_are_kept_however_serving_stops(site, tmp_path):
    task = copy_task("probe", tmp_path)
    first = site.deploy(task, "--no-check")
    kept = site.home / "state/written" / first.name
    first.rollout(rollout_id="stopped", metadata={"scratch": "cwd"})
    first.stop()
    assert f"are kept in {kept}" in first.stderr

    second = site.deploy(task, "--no-check", "--name", first.name, "--env", "EDITION=2", fresh=True)
    second.rollout(rollout_id="killed", metadata={"scratch": "source"})
    task.write_text(task.read_text() + "\nraise ValueError\n")  # A revision that is dropped wrote nothing.
    assert site.run("local", task, "--name", first.name, "--no-check").returncode == 5
    (server,) = psutil.Process(second.process.pid).children()
    server.kill()
    assert f"are kept in {kept}" in site.run("down", first.name, "--on", "local", "--yes").stderr
    files = [(each.name, each.read_text()) for each in sorted(kept.rglob("*")) if each.is_file()]
    assert files == [("scratch.txt", "stopped"), ("scratch.txt", "killed")]


@pytest.mark.on("local")
def test_a_key_is_not_sent_without_its_endpoint(site, tmp_path):
    keys = {"JUDGE_API_KEY": "sk-judge", "JUDGE_BASE_URL": "http://127.0.0.1:1"}
    command = ("local", copy_task("light", tmp_path), "--dry-run", "--secret", "JUDGE_API_KEY")
    refused = site.run(*command, env=keys)
    assert (refused.returncode, "--secret JUDGE_BASE_URL" in refused.stderr) == (2, True)
    assert site.run(*command, "--secret", "JUDGE_BASE_URL", env=keys).returncode == 0


def test_a_revision_that_fails_its_check_takes_no_traffic(site, tmp_path):
    task = copy_task("light", tmp_path)
    good = site.deploy(task, "--env", "EDITION=1", "--attempts", 1, "--no-check")
    task.write_text(task.read_text() + BROKEN_ROLLOUT)
    failed = site.run(site.platform, task, "--env", "EDITION=1", "--attempts", 1, "--name", good.name)
    assert failed.returncode == 5
    assert 'File "light.py"' in failed.stderr
    assert "--secret JUDGE_API_KEY" in failed.stderr
    assert "site-packages" not in failed.stderr
    assert good.rollout()["synth_deploy"]["revision"] == good.revision


def test_a_failed_first_deploy_shows_the_tasks_traceback_and_leaves_nothing(site, tmp_path):
    source = "from starlette.applications import Starlette\nimport helper\napp = Starlette()\n"
    write_files(tmp_path, {"task.py": source, "helper.py": "import json\njson.loads('{')\n"})
    failed = site.run(site.platform, tmp_path / "task.py", "--name", name := fresh_name())
    assert (failed.returncode, failed.stdout) == (5, "")
    frames = [line.split('"')[1] for line in failed.stderr.splitlines() if 'File "' in line]
    assert frames == ["task.py", "helper.py"]
    assert "JSONDecodeError" in failed.stderr
    assert name not in names(site)


@pytest.mark.loopback
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_redeploy_leaves_the_old_revision_and_then_converges(site, tmp_path, how):
    task, ledger, gate = copy_task("light", tmp_path / "task"), tmp_path / "ledger", tmp_path / "gate"
    old = site.deploy(task, "--env", "EDITION=1", "--no-check")
    orders = {"ledger": str(ledger), "until": str(gate)}
    task.write_text(task.read_text().replace('request.get("metadata", {})', repr(orders)))
    arguments = (site.platform, task, "--env", "EDITION=1", "--name", old.name, "--no-session")
    with running(site, *arguments) as command:
        eventually(lambda: ledger_pids(ledger), seconds=200)
        status = command.finish(how)
    gate.touch()
    assert status != 0
    assert old.rollout()["synth_deploy"]["revision"] == old.revision
    new = site.deploy(task, "--env", "EDITION=1", "--name", old.name)
    assert old.rollout()["synth_deploy"]["revision"] == new.revision != old.revision


@pytest.mark.on("local", "lambda")
def test_the_token_rotates_and_a_url_key_is_pinned_and_revoked(site, tmp_path):
    deployed = site.deploy(copy_task("light", tmp_path / "task"), "--no-check")
    script = f"""
        import json, sys, synth_deploy
        deployment = synth_deploy.Deployment.open({deployed.name!r}, on={site.platform!r})
        if sys.argv[1:]:
            deployment.revoke_key(sys.argv[1])
        else:
            print(json.dumps(deployment.issue_key(pinned=True, base_url="http://127.0.0.1:1/v1")))
    """
    write_files(tmp_path, {"keys.py": script})

    def keys(*args):
        done = site.run_script(tmp_path / "keys.py", *args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    key_id, url = json.loads(keys())

    def status(route, **policy):
        return httpx.post(
            url + route, json={"submission_mode": "async", "policy": policy}, timeout=100
        ).status_code

    assert status("/rollout") == status("/rollout", base_url="http://127.0.0.1:1/v1/") == 202
    assert status("/rollout", base_url="http://127.0.0.1:2/v1") == 403
    assert status("/rollout", inference_url="http://127.0.0.1:2/v1") == 403
    assert status("/mirror/own-rollout", config={"api_base": "http://127.0.0.1:2/v1"}) == 403
    seen = httpx.post(f"{url}/mirror/x", headers={"referer": url}, timeout=100)
    assert seen.json()["path"] == "/mirror/x"
    assert url.rpartition("/")[2] not in seen.text
    keys(key_id)
    assert status("/rollout") == 401

    token = site.run("token", deployed.name, "--on", site.platform, "--rotate").stdout.strip()
    assert deployed.http.get("/program").status_code == 401
    assert httpx.get(f"{deployed.url}/program", headers={"x-api-key": token}).status_code == 200


@pytest.mark.loopback
def test_the_first_calls_are_answered_while_the_task_cannot_even_import(site, tmp_path):
    task, hold = copy_task("probe", tmp_path / "task"), tmp_path / "hold"
    task.write_text(
        f"import os, time\nwhile os.path.exists({str(hold)!r}):\n    time.sleep(0.1)\n" + task.read_text()
    )
    deployed = site.deploy(task)
    hold.touch()
    if site.stand_in:
        site.stand_in.kill_workers()
        site.stand_in.kill_gateways()
    else:
        deployed.stop()
        deployed = site.deploy(task, "--name", deployed.name)
    for route in ("/metadata", "/program", "/task_info", "/taskset"):
        assert deployed.http.get(route).status_code == 200
    rollout_id = deployed.submit()
    assert deployed.state(rollout_id)["status"] == "running"
    hold.unlink()
    assert reward(deployed.wait(rollout_id)) == 1


@pytest.mark.on("lambda", "modal")
def test_no_credentials(site, tmp_path):
    failed = Site(site.platform, tmp_path / "home").run(site.platform, copy_task("probe", tmp_path / "task"))
    assert failed.returncode == 4
    assert {"lambda": "aws configure", "modal": "modal setup"}[site.platform] in failed.stderr
    assert "Traceback" not in failed.stderr
