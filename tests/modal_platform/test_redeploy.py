"""What a redeploy sends to Modal, and what it leaves alone."""

import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.modal_platform.probe import edit, objects_of, secret, with_sdk, write_probe
from tests.support.harness import eventually, write_files

pytestmark = [pytest.mark.on("modal"), pytest.mark.loopback]

DATA = random.Random(0).randbytes(9 * 2**20)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("probe"), {"data/table.bin": DATA})


@pytest.fixture(scope="module")
def deploy(account, task):
    def again(*flags, **options):
        return account.deploy(task, "--name", "redeployed", "--slots", 4, "--reset", *flags, **options)

    again()
    return again


def test_no_change_uploads_and_deploys_nothing(account, deploy):
    deploy()
    before = account.stand_in.counts.copy()
    deploy(fresh=True)
    sent = account.stand_in.counts - before
    assert sent["AppGetTags"]
    assert not sent.keys() & {"uploaded_bytes", "VolumePutFiles", "AppPublish", "ImageGetOrCreate"}


def test_a_code_edit_is_one_small_upload_to_the_running_containers(account, task, deploy):
    deploy().rollout()
    edit(task, "edited")
    before = account.stand_in.counts.copy()
    deployed = deploy()
    sent = account.stand_in.counts - before
    assert 0 < sent["uploaded_bytes"] < 20_000
    assert not sent.keys() & {"AppPublish", "ImageGetOrCreate", "containers"}
    seen = deployed.rollout(run=["wc", "-c", "data/table.bin"])["seen"]
    assert (seen["edition"], int(seen["output"].split()[0])) == ("edited", len(DATA))


def test_a_worker_does_not_download_unchanged_data_again(account, task, deploy):
    one_worker = ("--concurrency", 4)
    deploy(*one_worker).rollout()
    edit(task, "same data")
    before = account.stand_in.counts["downloaded_bytes"]
    seen = deploy(*one_worker).rollout(run=["wc", "-c", "data/table.bin"])["seen"]
    assert (seen["edition"], int(seen["output"].split()[0])) == ("same data", len(DATA))
    assert 0 < account.stand_in.counts["downloaded_bytes"] - before < len(DATA)


def test_a_new_environment_runs_beside_the_old_which_a_rollback_returns_to(account, deploy, tmp_path):
    old = deploy("--secret", "KEY", env={"KEY": "the-old-value"})
    journal, gate = tmp_path / "journal", tmp_path / "gate"
    in_flight = old.submit(journal=str(journal), gate=str(gate), look=["os"])
    eventually(journal.exists)

    new = deploy("--secret", "KEY", env={"KEY": "the-new-value"})
    assert secret(new.rollout(look=["os"]), "KEY") == "the-new-value"
    gate.touch()
    assert secret(new.wait(in_flight), "KEY") == "the-old-value"
    assert journal.read_text().split() == [in_flight]

    published = account.stand_in.counts["AppPublish"]
    assert account.run("rollback", "redeployed", "--on", "modal").returncode == 0
    assert secret(new.rollout(look=["os"]), "KEY") == "the-old-value"
    assert account.stand_in.counts["AppPublish"] == published


def test_a_failed_check_takes_its_app_and_secret_away(account, task, deploy):
    deployed = deploy()
    before = objects_of(account, "redeployed")
    task.write_text(task.read_text() + "\nraise RuntimeError('broken')\n")
    flags = ("--name", "redeployed", "--no-session", "--secret", "KEY")
    done = account.run("modal", task, *flags, env={"KEY": "another-value"})
    edit(task, "mended")
    assert done.returncode == 5 and "broken" in done.stderr
    assert objects_of(account, "redeployed") == before
    assert deployed.rollout()["status"] == "completed"


def test_what_a_killed_deploy_left_unchecked_is_dropped(account, task, deploy, tmp_path):
    def archives():
        return {
            path for path in account.stand_in.contents()["volume:synth-deploy-redeployed"] if ".zip" in path
        }

    deploy()
    before, source, began, hold = archives(), task.read_text(), tmp_path / "began", tmp_path / "hold"
    hold.touch()
    waiting = (
        f"import os, time\nopen({str(began)!r}, 'w')\nwhile os.path.exists({str(hold)!r}): time.sleep(0.1)"
    )
    task.write_text(f"{source}\n{waiting}\n")
    with (tmp_path / "said").open("w") as said:
        flags = ("--name", "redeployed", "--no-session")
        killed = account.start("modal", task, *flags, stdout=said.fileno(), stderr=said.fileno())
    eventually(began.exists)
    killed.send_signal(signal.SIGKILL)
    killed.wait()
    hold.unlink()
    task.write_text(source)
    left = re.search(r"Checking revision (\w+)", (tmp_path / "said").read_text())[1]
    assert archives() > before

    deployed = deploy()
    assert deployed.http.get("/program", headers={"x-synth-revision": left}).status_code == 404
    assert archives() == before


def test_a_failure_after_the_switch_says_that_the_new_revision_serves(account, task, deploy):
    deployed = deploy()
    edit(task, "switched")
    account.stand_in.options.refusals["SecretList"] = 1
    done = account.run("modal", task, "--name", "redeployed", "--no-session")
    result = deployed.rollout()
    assert result["seen"]["edition"] == "switched"
    assert done.returncode and f"Revision {result['synth_deploy']['revision']} is serving, but" in done.stderr


def test_a_program_that_changes_its_environment_leaves_the_first_one_alone(account, deploy):
    deploy()
    script = """
import os, synth_deploy
synth_deploy.Deployment.open("redeployed", on="modal")
os.environ["MODAL_ENVIRONMENT"] = "other"
try:
    print(synth_deploy.Deployment.open("redeployed", on="modal"))
except synth_deploy.SynthDeployError as error:
    print(error)
"""
    done = account.run_script(write_files(account.home, {"two.py": script}) / "two.py")
    assert "There is no deployment named" in done.stdout, done.stdout + done.stderr


def test_a_deploy_waits_out_the_limits_on_a_volume(account, deploy):
    account.stand_in.options.refusals.update(VolumeListFiles=2, VolumeGetFile2=2)
    assert deploy().rollout()["status"] == "completed"
    assert not account.stand_in.options.refusals.total()


def test_the_gateway_serves_throughout_its_own_redeploy(account, deploy, tmp_path):
    deployed = deploy()
    gate = tmp_path / "gate"
    waiting = deployed.submit(gate=str(gate))
    # What an earlier release would have left
    with_sdk(
        account,
        "app = modal.App.lookup('synth-deploy-redeployed')\n"
        "app.set_tags(app.get_tags() | {'synth-deploy-build': 'older'})",
    )
    published = account.stand_in.counts["AppPublish"]
    with ThreadPoolExecutor() as pool:
        redeploying = pool.submit(deploy)
        while not redeploying.done():
            assert deployed.state(waiting)["status"] == "running"
    assert redeploying.result().url == deployed.url
    assert account.stand_in.counts["AppPublish"] == published + 1
    gate.touch()
    assert deployed.wait(waiting)["status"] == "completed"


def test_an_old_gateway_does_not_vouch_for_a_new_one_that_crashes(account, task, deploy):
    deploy()
    with_sdk(
        account,
        "app = modal.App.lookup('synth-deploy-redeployed')\n"
        "app.set_tags(app.get_tags() | {'synth-deploy-build': 'older'})",
    )
    account.stand_in.options.broken_gateways = True
    try:
        done = account.run("modal", task, "--name", "redeployed", "--slots", 4, "--no-session")
    finally:
        account.stand_in.options.broken_gateways = False
    assert done.returncode == 5 and "gateway's container crashes" in done.stderr

    deployed = deploy()
    account.stand_in.kill_gateways()
    assert deployed.rollout()["status"] == "completed"


def test_warm_workers_that_modal_refuses_stop_the_deploy_before_the_switch(account, task, deploy):
    serving = deploy()
    account.stand_in.options.warm_variants = False
    try:
        done = account.run("modal", task, "--name", "redeployed", "--warm", 1, "--no-session")
    finally:
        account.stand_in.options.warm_variants = True
    assert done.returncode == 4 and "without --warm" in done.stderr
    assert serving.rollout()["synth_deploy"]["revision"] == serving.revision
