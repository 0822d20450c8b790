"""The platform's own faults: lost workers and gateways, a failing store, repeated messages."""

import signal
import time

import psutil
import pytest

from synth_deploy_local.backend import LocalBackend
from tests.support.harness import Site, eventually, stand_in, unused_port
from tests.support.tasks import copy_task, is_running, ledger_pids, reward

pytestmark = pytest.mark.loopback


@pytest.fixture(scope="module")
def troubled(account, tmp_path_factory):
    """A deployment on a stand-in of its own, so that no other test feels its faults."""
    folder = tmp_path_factory.mktemp("troubled")
    with stand_in(account.platform, tmp_path_factory.mktemp("cloud")) as cloud:
        site = Site(account.platform, folder / "home", cloud)
        yield site.deploy(copy_task("light", folder / "task"), "--concurrency", 8, "--slots", 4)
        site.clean_up()


@pytest.mark.on("lambda", "modal")
def test_a_rollout_submitted_to_one_gateway_is_read_from_another(troubled):
    rollout_id = troubled.submit(metadata={"sleep": 1, "reward": 4})
    troubled.site.stand_in.kill_gateways()
    assert reward(troubled.wait(rollout_id)) == 4


@pytest.mark.on("lambda", "modal")
def test_a_lost_worker_is_noticed_and_its_rollout_runs_again(troubled, tmp_path):
    ledger, gate = tmp_path / "ledger", tmp_path / "gate"
    rollout_id = troubled.submit(metadata={"until": str(gate), "ledger": str(ledger)})
    (first,) = eventually(lambda: ledger_pids(ledger))
    troubled.site.stand_in.kill_workers()
    eventually(lambda: not is_running(first))
    gate.touch()
    result = troubled.wait(rollout_id)
    assert (reward(result), result["synth_deploy"]["attempts"]) == (1, 2)


@pytest.mark.on("lambda", "modal")
def test_store_faults_and_repeated_messages_neither_show_nor_run_anything_twice(troubled, tmp_path):
    troubled.site.stand_in.set_faults(store_failures=0.2, repeated_messages=1, seed=1)
    try:
        ids = [troubled.submit(metadata={"reward": n, "ledger": str(tmp_path / str(n))}) for n in range(12)]
        assert [reward(troubled.wait(each)) for each in ids] == list(range(12))
    finally:
        troubled.site.stand_in.set_faults()
    assert [len(ledger_pids(tmp_path / str(n))) for n in range(12)] == [1] * 12


@pytest.mark.on("local")
def test_two_local_servers_share_their_rollouts(site, tmp_path):
    task = copy_task("light", tmp_path / "task")
    first = site.deploy(task)
    second = site.deploy(task, "--name", first.name, "--port", unused_port())
    assert second.url != first.url
    body = {"rollout_id": "both", "metadata": {"sleep": 1, "reward": 4, "ledger": str(tmp_path / "ledger")}}
    assert first.submit(**body) == second.submit(**body) == "both"
    assert reward(second.wait("both")) == 4
    assert len(ledger_pids(tmp_path / "ledger")) == 1


@pytest.mark.on("local")
@pytest.mark.parametrize("victims", ["the command", "the server too"])
def test_after_kill_9_results_remain_and_unfinished_rollouts_run(site, tmp_path, victims):
    task, ledger, gate = copy_task("light", tmp_path / "task"), tmp_path / "ledger", tmp_path / "gate"
    before = site.deploy(task, "--concurrency", 1, fresh=True)
    finished = before.rollout()
    started = before.submit(metadata={"until": str(gate), "ledger": str(ledger), "reward": 2})
    queued = before.submit(metadata={"ledger": str(tmp_path / "queued"), "reward": 3})
    eventually(lambda: ledger_pids(ledger))
    family = psutil.Process(before.process.pid).children(recursive=True)
    if victims == "the server too":
        family[0].kill()
    before.stop(signal.SIGKILL)
    eventually(lambda: not any(is_running(each.pid) for each in family))
    gate.touch()

    after = site.deploy(task, "--concurrency", 1, "--name", before.name)
    assert (after.url, after.token) == (before.url, before.token)
    eventually(lambda: len(ledger_pids(ledger)) == 2 and ledger_pids(tmp_path / "queued"))  # With no poll
    assert after.wait(finished["rollout_id"]) == finished
    assert [reward(after.wait(each)) for each in (started, queued)] == [2, 3]


@pytest.mark.on("local")
def test_a_rollout_that_waits_to_run_alone_keeps_its_last_attempt_if_the_worker_dies(site, tmp_path):
    task, gate = copy_task("light", tmp_path / "task"), tmp_path / "gate"

    def starts():
        return {name: len(ledger_pids(tmp_path / name)) for name in "ab"}

    def kill(deployed):
        family = psutil.Process(deployed.process.pid).children(recursive=True)
        family[0].kill()
        deployed.stop(signal.SIGKILL)
        eventually(lambda: not any(is_running(each.pid) for each in family))

    first = site.deploy(task, "--attempts", 2, "--no-check", fresh=True)
    for name in "ab":
        first.submit(rollout_id=name, metadata={"until": str(gate), "ledger": str(tmp_path / name)})
    eventually(lambda: all(starts().values()))
    kill(first)
    time.sleep(LocalBackend.timing.lease)  # So that the next server takes up both at once

    second = site.deploy(task, "--name", first.name, "--no-check", fresh=True)
    eventually(lambda: sorted(starts().values()) == [1, 2])
    waiting = min("ab", key=starts().get)
    kill(second)
    gate.touch()

    assert reward(site.deploy(task, "--name", first.name, "--no-check").wait(waiting)) == 1


@pytest.mark.on("local")
def test_local_state_is_its_owners_alone(site, tmp_path):
    deployed = site.deploy(copy_task("light", tmp_path), fresh=True)
    folder = site.home / "state/local" / deployed.name
    modes = {path.name: path.stat().st_mode & 0o077 for path in (folder, *folder.glob("deployment.*"))}
    assert set(modes.values()) == {0}, modes
    listening = psutil.Process(deployed.process.pid).children()[0].net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
