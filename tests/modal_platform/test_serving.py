"""Modal's limits and interruptions, against one deployment."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from synth_deploy.contract.client import TaskClient
from synth_deploy.contract.limits import MAX_REQUEST_BYTES, MAX_RESULT_BYTES
from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.worker.worker import LOOKS_A_LEASE
from tests.modal_platform.probe import with_sdk, write_probe
from tests.support.harness import COMMAND, OPEN, Site, eventually

pytestmark = [pytest.mark.on("modal"), pytest.mark.loopback]

CONCURRENCY = 8
WAITING_READS_A_SECOND = 100


@pytest.fixture(scope="module")
def deployed(account, tmp_path_factory):
    task = write_probe(tmp_path_factory.mktemp("probe"))
    flags = ("--concurrency", CONCURRENCY, "--slots", 4, "--attempts", 1, "--secret", "KEY")
    return account.deploy(task, *flags, env={"KEY": "for-the-secret-alone"})


@pytest.fixture
def elsewhere(account, tmp_path):
    return Site("modal", tmp_path / "another-home", account.stand_in)


def started(journal):
    return journal.read_text().split() if journal.exists() else []


def test_64_pollers_are_not_throttled_and_direct_calls_pass_the_queue(account, deployed, tmp_path):
    journal, gate = tmp_path / "journal", tmp_path / "gate"

    def as_the_optimizer_does(rollout_id):
        while deployed.state(rollout_id)["status"] in OPEN:
            time.sleep(0.25)
        return deployed.wait(rollout_id)["seen"]

    def reads_are_capped(pool, ids):
        """Polls each rollout once. The bound grows with the time taken, so load does not break it."""
        reads, since = account.stand_in.counts["DictGet"], time.monotonic()
        assert {state["status"] for state in pool.map(deployed.state, ids)} <= {*OPEN}
        reads, seconds = account.stand_in.counts["DictGet"] - reads, time.monotonic() - since
        assert len(ids) / seconds < 64 / 2
        workers_reads_a_second = CONCURRENCY * LOOKS_A_LEASE / Timing().lease
        return reads < 4 * len(ids) + (WAITING_READS_A_SECOND + workers_reads_a_second) * seconds

    with ThreadPoolExecutor(64) as pool:
        try:
            request = {"journal": str(journal), "gate": str(gate), "sleep": 0.1}
            ids = list(pool.map(lambda _: deployed.submit(**request), range(64)))
            eventually(lambda: len(started(journal)) >= CONCURRENCY)
            eventually(lambda: reads_are_capped(pool, ids))  # The first polls may also review their jobs.
            results = pool.map(as_the_optimizer_does, ids)
            assert deployed.http.post("/echo", content=b"now").content == b"now"
            assert len(started(journal)) == CONCURRENCY
        finally:
            gate.touch()
        spans = [(seen["began"], seen["ended"]) for seen in results]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == CONCURRENCY
    assert len(started(journal)) == 64
    assert not account.stand_in.counts["throttled"]


def test_a_rollout_that_was_queued_many_times_takes_one_slot(deployed, tmp_path):
    journal, first_gate, gate = tmp_path / "journal", tmp_path / "first-gate", tmp_path / "gate"
    ahead = [deployed.submit(gate=str(first_gate)) for _ in range(CONCURRENCY)]
    waiting = [f"queued-again-{number}" for number in range(CONCURRENCY)]
    for rollout_id in waiting[:4] * 4 + waiting[4:]:
        deployed.submit(rollout_id=rollout_id, journal=str(journal), gate=str(gate))
    first_gate.touch()
    try:
        eventually(lambda: len(started(journal)) == CONCURRENCY, seconds=45)
    finally:
        gate.touch()
    assert {deployed.wait(each)["status"] for each in ahead + waiting} == {"completed"}
    assert sorted(started(journal)) == waiting


def test_the_largest_requests_and_results_come_back_whole(deployed):
    load, pad = "y" * (MAX_REQUEST_BYTES - 1000), MAX_RESULT_BYTES - 10_000
    seen = deployed.rollout(load=load, pad=pad)["seen"]
    assert (seen["received"], len(seen["padding"])) == (len(load), pad)
    assert deployed.http.post("/echo", content=load).text == load


def test_a_sync_rollout_outlasts_modals_redirects(account, deployed, monkeypatch, tmp_path):
    monkeypatch.setattr(account.stand_in.options, "redirect_after", 0.5)
    request = {"submission_mode": "sync", "sleep": 1.5, "journal": str(tmp_path / "journal")}
    response = deployed.http.post("/rollout", json=request)
    assert {each.status_code for each in response.history} == {303}
    assert started(tmp_path / "journal") == [response.json()["rollout_id"]]


def test_preemption_costs_no_attempt(account, deployed, tmp_path):
    journal, gate = tmp_path / "journal", tmp_path / "gate"
    ids = [deployed.submit(journal=str(journal), gate=str(gate)) for _ in range(3)]
    eventually(lambda: len(started(journal)) == 3)
    account.stand_in.preempt_workers()
    eventually(lambda: len(started(journal)) == 6)  # Without a poll to queue them again
    gate.touch()
    assert [deployed.wait(each)["status"] for each in ids] == ["completed"] * 3
    logs = account.run("logs", deployed.name, "--on", "modal").stdout
    assert "Traceback" not in logs, logs[-6000:]


def test_an_input_that_modal_times_out_writes_no_end(account, deployed, tmp_path):
    journal, gate = tmp_path / "journal", tmp_path / "gate"
    rollout_id = deployed.submit(journal=str(journal), gate=str(gate))
    eventually(journal.exists)
    account.stand_in.time_out_workers()
    eventually(lambda: deployed.state(rollout_id) and len(started(journal)) == 2)
    gate.touch()
    assert deployed.wait(rollout_id)["status"] == "completed"


def test_no_credential_or_secret_is_stored_beside_the_rollouts(account, deployed):
    deployed.rollout()
    stored = account.stand_in.stored()
    assert b"for-the-secret-alone" not in stored
    assert stored.count(deployed.token.encode()) == 1  # The owner's document


def test_logs_of_the_gateway_and_workers_can_be_followed_from_elsewhere(deployed, elsewhere):
    key = "a-url-key-that-is-long-enough"
    httpx.get(f"{deployed.url}/k/{key}/health").raise_for_status()
    command = [COMMAND, "logs", deployed.name, "--on", "modal", "--follow"]
    with subprocess.Popen(command, env=elsewhere.env, stdout=subprocess.PIPE, text=True) as following:
        try:
            lines = []
            for wanted in ("/k/***/health", "[first]", "[second]"):
                while not any(wanted in line for line in lines):
                    lines.append(following.stdout.readline())
                    assert lines[-1]
                deployed.rollout(rollout_id="second" if wanted == "[first]" else "first")
        finally:
            following.kill()
    assert key not in "".join(lines)
    assert sum("[first]" in line for line in lines) == 1


def test_a_busy_log_is_read_whole_or_for_one_rollout(account, deployed):
    """The SDK refuses a range if 20,000 entries lie close together in it, as 11 busy minutes leave."""
    polls = [
        (7200 + n / 100, "    GET /rollouts/r/state -> 200 OK  (duration: 2 s)\n") for n in range(45_000)
    ]
    around = [(7700, "[early] before the polls\n"), (7100, "[early] after the polls\n")]
    account.stand_in.log_earlier(f"synth-deploy-{deployed.name}", polls + around)
    for flags in (["--rollout", "early"], ["--since", "30d"]):
        done = account.run("logs", deployed.name, "--on", "modal", *flags)
        assert re.findall(r"\[early\] (\w+)", done.stdout) == ["before", "after"], done.stderr


def test_a_request_whose_body_was_late_is_sent_again(account, deployed):
    options, request = account.stand_in.options, {"rollout_id": "late", "submission_mode": "sync"}
    options.late_bodies = 1
    assert deployed.http.post("/rollout", json=request).status_code == 408
    options.late_bodies = 1
    with TaskClient(deployed.url, deployed.token, patience=60) as client:
        assert client.send("/rollout", request, once=True).json()["status"] == "completed"
    assert not options.late_bodies


def test_a_week_of_idleness_costs_only_old_rollouts(account, deployed, elsewhere):
    old = deployed.rollout()["rollout_id"]
    assert old in elsewhere.run("rollouts", deployed.name, "--on", "modal", "--json").stdout
    rotated = elsewhere.run("token", deployed.name, "--on", "modal", "--rotate", "--json")
    deployed.token = json.loads(rotated.stdout)["token"]
    account.stand_in.expire_dicts()

    assert deployed.http.get("/program").status_code == 401
    deployed.http.headers["authorization"] = f"Bearer {deployed.token}"
    assert deployed.http.get(f"/rollouts/{old}").status_code == 404
    account.stand_in.kill_gateways()
    assert deployed.rollout()["status"] == "completed"


def test_the_gateway_serves_while_its_volume_cannot_be_read(account, deployed):
    assert deployed.http.get("/program").status_code == 200
    refusals = account.stand_in.options.refusals
    refusals["VolumeGetFile2"] = many = 10**6
    try:
        while refusals["VolumeGetFile2"] == many:
            assert deployed.http.get("/program", timeout=10).status_code == 200
            time.sleep(0.5)
    finally:
        refusals.clear()


def test_a_record_whose_writer_died_before_its_stamp_is_still_noticed(account, deployed):
    assert deployed.http.get("/program").status_code == 200
    with_sdk(
        account,
        f"""
import io, json
volume = modal.Volume.from_name("synth-deploy-{deployed.name}")
record = json.loads(b"".join(volume.read_file("documents/deployment"))) | {{"token_digest": "revoked"}}
with volume.batch_upload(force=True) as batch:
    batch.put_file(io.BytesIO(json.dumps(record).encode()), "documents/deployment")
""",
    )
    eventually(lambda: time.sleep(0.5) or deployed.http.get("/program").status_code == 401, seconds=30)
