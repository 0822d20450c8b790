"""One command at a time changes a deployment, across machines."""

import json
import random
import signal

import httpx
import pytest

from tests.support.harness import Site, fresh_name, write_files
from tests.support.tasks import copy_task

MACHINE = """
    import json, sys, time
    import synth_deploy
    from synth_deploy.common.errors import UsageError

    task, on, name, *actions = sys.argv[1:]
    print(flush=True)
    input()
    for action in actions:
        try:
            if action.startswith("deploy"):
                settings = {"env": {"EDITION": action}, "check": False, "session": False, "concurrency": 2}
                synth_deploy.deploy(task, on=on, name=name, **settings)
            else:
                getattr(synth_deploy.Deployment.open(name, on=on), action)()
        except UsageError as error:
            assert "no deployment named" in error.message or "no earlier revision" in error.message
"""
HOLDER = """
    import sys, synth_deploy
    from synth_deploy.deploying import registry

    registry.LEASE_SECONDS = float(sys.argv[3])
    deployment = synth_deploy.Deployment.open(sys.argv[1], on=sys.argv[2])
    with registry.Registry(deployment.platform, deployment.name).lock():
        print(flush=True)
        input()
        deployment.issue_key()
"""


def started(machine, script, *arguments):
    process = machine.start_piped(script, *arguments)
    assert process.stdout.readline(), process.communicate()[1]
    return process


@pytest.fixture(scope="module")
def raced(account, tmp_path_factory):
    """Both machines begin with a first deploy, and deploy again after the last `down`."""
    folder, name, dice = tmp_path_factory.mktemp("race"), fresh_name(), random.Random(15)
    task = copy_task("light", folder / "task")
    script = write_files(folder, {"machine.py": MACHINE}) / "machine.py"
    other = (
        account if account.platform == "local" else Site(account.platform, folder / "home", account.stand_in)
    )
    plans = [
        ["deploy-1", *dice.sample(["down", "rollback", "rotate_token"], 3), "deploy-2", "rotate_token"],
        ["deploy-3", *dice.sample(["rotate_token", "deploy-4", "rollback", "rotate_token"], 4)],
    ]
    machines = [
        started(machine, script, task, account.platform, name, *plan)
        for machine, plan in zip((account, other), plans, strict=True)
    ]
    try:
        for machine in machines:
            print(file=machine.stdin, flush=True)
        said = [machine.communicate(timeout=400)[1] for machine in machines]
        assert [machine.returncode for machine in machines] == [0, 0], said
        yield name, other, "".join(said)
    finally:
        account.run("down", name, "--on", account.platform, "--yes")


def ask(site, *arguments):
    done = site.run(*arguments, "--on", site.platform, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_after_a_race_the_deployment_is_whole_and_its_token_works(account, raced):
    name, _, said = raced
    assert "Waiting for " in said
    access, status = ask(account, "token", name), ask(account, "status", name)
    editions = {}
    for revision in status["revisions"]:
        headers = {"x-api-key": access["token"], "x-synth-revision": revision["id"]}
        answer = httpx.post(
            f"{access['url']}/rollout", json={"submission_mode": "sync"}, headers=headers, timeout=200
        )
        editions[revision["id"]] = answer.raise_for_status().json()["summary"]["edition"]
    assert "deploy-2" in editions.values()
    assert editions[status["revision"]] == status["settings"]["env"]["EDITION"]


@pytest.mark.on("local", "modal")
def test_a_change_reaches_a_deployment_that_was_made_again_since_it_was_opened(site, tmp_path):
    task = copy_task("light", tmp_path / "task")
    name = site.deploy(task, "--no-check").name
    source = f"""
        import synth_deploy

        deployment = synth_deploy.Deployment.open({name!r}, on={site.platform!r})
        print(flush=True)
        input()
        deployment.record()  # A read, which takes no lock
        deployment.rotate_token()
        print(deployment.token)
    """
    waiting = started(site, write_files(tmp_path, {"rotate.py": source}) / "rotate.py")
    assert site.run("down", name, "--on", site.platform, "--yes").returncode == 0
    again = site.deploy(task, "--no-check", "--name", name)
    token, said = waiting.communicate("\n")
    assert waiting.returncode == 0, said
    assert again.http.post("/rollout", json={}).status_code == 401
    assert httpx.get(f"{again.url}/program", headers={"x-api-key": token.strip()}).status_code == 200


@pytest.mark.loopback
@pytest.mark.on("lambda", "modal")
def test_a_command_that_dies_or_falls_silent_loses_the_lock(account, raced, tmp_path):
    name, other, _ = raced
    script = write_files(tmp_path, {"holder.py": HOLDER}) / "holder.py"
    killed = started(account, script, name, account.platform, 3600)
    killed.kill()
    killed.communicate()

    # Its own machine knows at once. Another waits until the lease has lapsed.
    silent = started(account, script, name, account.platform, 0.3)
    silent.send_signal(signal.SIGSTOP)
    rotated = other.run("token", name, "--on", account.platform, "--rotate")
    silent.send_signal(signal.SIGCONT)
    assert "Waiting for a command on" in rotated.stderr and rotated.returncode == 0
    assert "silent for too long" in silent.communicate("\n")[1]
    assert ask(account, "status", name)["healthy"]
