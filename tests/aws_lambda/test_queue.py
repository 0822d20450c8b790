import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.aws_lambda.support import ON_THE_STAND_IN, most_at_once, project
from tests.support.harness import OPEN, Site, eventually, fresh_name, stand_in
from tests.support.tasks import TICKETS

pytestmark = ON_THE_STAND_IN


def submit_all(deployed, count, **body):
    return submit_each(deployed, [body] * count)


def submit_each(deployed, bodies):
    """Several at once, since the rollouts that have started slow the stand-in while they wait."""
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda body: deployed.submit(**body), bodies))


def test_two_invocations_carry_thirty_two_rollouts_at_once(site, tmp_path):
    deployed = site.deploy(project(tmp_path / "task"), "--slots", 16)
    started = [tmp_path / f"started-{index}" for index in range(32)]
    ids = [deployed.submit(touch=str(path), until=str(tmp_path / "go")) for path in started]
    eventually(lambda: all(path.exists() for path in started))
    all_running_at, ended = time.time(), []
    (tmp_path / "go").touch()
    assert {deployed.wait(each)["status"] for each in ids} == {"completed"}

    def carriers():
        """Not an invocation that came later, for a ticket that a poll had queued again."""
        ended.extend(site.stand_in.invocations())
        return sum(
            each["function"].startswith(f"synth-deploy-{deployed.name}_w")
            and each["started"] < all_running_at < each["started"] + each["seconds"]
            for each in ended
        )

    eventually(lambda: carriers() >= 2)
    assert carriers() == 2


@pytest.mark.parametrize("concurrency", [1, 3, 4])
def test_concurrency_is_a_true_cap_that_direct_calls_pass(site, tmp_path, concurrency):
    deployed = site.deploy(project(tmp_path / "task"), "--concurrency", concurrency, "--slots", 8)
    ids = submit_all(deployed, concurrency * 2 + 1, until=str(tmp_path / "go"), sleep=0.5)
    assert deployed.http.post("/repeat/x", content=b"not queued").content == b"not queued"
    time.sleep(3)
    (tmp_path / "go").touch()
    assert most_at_once([deployed.wait(each) for each in ids]) <= concurrency


def test_a_redeploy_leaves_a_worker_the_descriptors_for_all_its_slots(site, tmp_path):
    """A quarter of Lambda's descriptors, for a quarter of the most slots."""
    name, flags = fresh_name(), ("--concurrency", 64, "--slots", 32, "--no-check")
    site.stand_in.limit_descriptors(256)
    try:
        for version in ("first", "second"):
            deployed = site.deploy(project(tmp_path / "task", version), "--name", name, *flags)
            started, gate = [tmp_path / f"{version}-{index}" for index in range(64)], tmp_path / version
            ids = submit_each(deployed, [{"touch": str(path), "until": str(gate)} for path in started])
            try:
                eventually(lambda started=started: all(path.exists() for path in started))
            finally:
                gate.touch()
            assert {deployed.wait(each)["status"] for each in ids} == {"completed"}
    finally:
        site.stand_in.limit_descriptors()


def test_a_lost_workers_rollout_comes_back_with_nobody_polling(site, tmp_path):
    deployed, started = site.deploy(project(tmp_path / "task")), tmp_path / "started"
    site.stand_in.calls()
    rollout_id = deployed.submit(touch=str(started), until=str(tmp_path / "go"))
    eventually(started.exists)
    eventually(lambda: "sqs:ChangeMessageVisibility" in site.stand_in.calls()["function"])
    assert site.stand_in.kill_workers()
    started.unlink()
    eventually(started.exists)
    (tmp_path / "go").touch()
    assert deployed.wait(rollout_id)["synth_deploy"]["attempts"] == 2


def test_a_quota_of_ten_carries_the_clients_that_it_names_and_one_more(account, tmp_path):
    with stand_in("lambda", tmp_path / "aws", account_concurrency=10, quick_starts=True) as aws:
        site = Site("lambda", tmp_path / "home", aws)
        deployed = site.deploy(project(tmp_path / "task"))
        report = site.run("doctor", "--on", "lambda").stdout
        assert "Concurrent executions" in report
        # The one more stands for `status`, or for another function of the account.
        callers = int(re.search(r"(\d+) client calls", report)[1]) + 1
        ids = submit_all(deployed, 64, until=str(tmp_path / "go"))

        def direct(_):
            return deployed.http.post("/repeat/x?sleep=0.2", content=b"x").status_code

        def collect(rollout_id):
            """At the optimizer's pace, since Lambda also limits the requests of each second."""
            time.sleep(0.25)
            while deployed.state(rollout_id)["status"] in OPEN:
                time.sleep(0.25)
            return deployed.wait(rollout_id)

        with ThreadPoolExecutor(callers) as clients:
            assert set(clients.map(direct, range(18))) == {200}
            (tmp_path / "go").touch()
            results = [
                *clients.map(lambda _: deployed.rollout(), range(12)),
                *clients.map(collect, ids),
            ]
        assert {result["status"] for result in results} == {"completed"}
        assert not any(each["throttled"] for each in aws.invocations())
        deployed.stop()


class WorkerQueue:
    """A deployment's queue, for packing tickets as a runner does with those that it submits together."""

    def __init__(self, deployed):
        aws = deployed.site.stand_in
        self._deployed, self._functions, self._sqs = deployed, aws.client("lambda"), aws.client("sqs")
        mappings = self._functions.list_event_source_mappings()["EventSourceMappings"]
        (self._mapping,) = (each for each in mappings if f"{deployed.name}_w" in each["FunctionArn"])
        self._url = self._sqs.get_queue_url(QueueName=self._mapping["EventSourceArn"].split(":")[-1])[
            "QueueUrl"
        ]

    @contextmanager
    def waking_no_worker(self):
        self._functions.update_event_source_mapping(UUID=self._mapping["UUID"], Enabled=False)
        yield
        self._functions.update_event_source_mapping(UUID=self._mapping["UUID"], Enabled=True)

    def take_tickets(self, bodies):
        """Submit rollouts, and take their tickets off the queue."""
        tickets = []
        with self.waking_no_worker():
            for body in bodies:
                self._deployed.submit(**body)
                (message,) = eventually(lambda: self._sqs.receive_message(QueueUrl=self._url).get("Messages"))
                self._sqs.delete_message(QueueUrl=self._url, ReceiptHandle=message["ReceiptHandle"])
                tickets.append(message["Body"])
        return tickets

    def send(self, *messages):
        entries = [{"Id": str(n), "MessageBody": "\n".join(tickets)} for n, tickets in enumerate(messages)]
        self._sqs.send_message_batch(QueueUrl=self._url, Entries=entries)


def test_no_rollout_waits_for_others_while_a_worker_has_room(site, tmp_path):
    """Each of two workers has three slots. Nobody polls, since a poll would queue a ticket again."""
    deployed = site.deploy(project(tmp_path / "task"), "--concurrency", 6, "--independent", "--no-check")
    queue, gate, crashed, retried = (
        WorkerQueue(deployed),
        *(tmp_path / n for n in ("go", "crashed", "retried")),
    )
    crash_once = f"if [ -e {crashed} ]; then touch {retried}; else touch {crashed}; kill -9 $PPID; fi"
    waiting = [{"until": str(gate), "touch": str(tmp_path / f"started-{index}")} for index in range(5)]
    tickets = queue.take_tickets([*waiting, {"run": crash_once}])

    def started():
        return len(list(tmp_path.glob("started-*")))

    try:
        queue.send(tickets[:1])
        eventually(lambda: started() == 1)
        with queue.waking_no_worker():  # One poll brings the worker more tickets than it has free slots.
            queue.send(tickets[1:3], tickets[3:4])
            eventually(lambda: started() >= 3)
        eventually(lambda: started() == 4)
        queue.send(tickets[4:])  # One of the message's rollouts needs a second attempt.
        eventually(lambda: started() == 5 and retried.exists())
    finally:
        gate.touch()
    results = [deployed.wait(json.loads(ticket)["rollout_id"]) for ticket in tickets]
    assert [each["synth_deploy"]["attempts"] for each in results] == [1, 1, 1, 1, 1, 2]


def test_a_runners_rollouts_share_their_messages(site):
    deployed = site.deploy(TICKETS, "--no-check")
    site.stand_in.calls()
    site.stand_in.set_latency(0.05)
    try:
        done = site.run("eval", deployed.name, "--runner", "platform", "--json")
    finally:
        site.stand_in.set_latency(0)
    assert done.returncode == 0, done.stderr
    messages = site.stand_in.calls()["function"]["sqs:SendMessage"]
    listed = site.run("rollouts", deployed.name, "--on", "lambda", "--limit", 100, "--json")
    assert 0 < messages < len(json.loads(listed.stdout))
