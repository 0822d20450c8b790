"""The client against a loopback server that has what the published sessions API has, and no more."""

import json
import sqlite3
import time
from contextlib import closing

import httpx
import pytest

from synth_deploy import Session
from tests.sessions.tasks import POLICY
from tests.support.harness import ROOT, eventually
from tests.support.model import JsonHandler, serving

KEY = "synth-key-123456"
PATH = "/api/v1/online/sessions"
EVENTS = [
    ("evaluation_complete", {"reward": 0.5}),
    ("evaluation_complete", {"reward": 0.5}),
    ("generation_complete", {"generation": 1, "best_reward": 0.72}),
    ("job_complete", {"best_reward": 0.94}),
]
RESULTS = {
    "best_prompt": {"messages": [{"role": "system", "content": "Be right."}], "reward": 0.94},
    "history": [{"generation": 1, "best_reward": 0.72}, {"generation": 2, "best_reward": 0.94}],
}


class Hosted:
    def __init__(self):
        self.created, self.status, self.streams, self.down, self.numbered = [], "running", 0, False, False
        self.delay, self.more = 0, {}


@pytest.fixture
def hosted(machine, monkeypatch):
    service = Hosted()

    class Handler(JsonHandler):
        def answer(self):
            body, session = self.body(), {"session_id": "sess_abc123"} | service.more
            if self.headers["authorization"] != f"Bearer {KEY}":
                return self.reply(401, {"detail": "Invalid key"})
            match self.command, self.path.removeprefix(PATH):
                case "POST", "":
                    service.created.append(body["policy_optimization"])
                    if service.down:
                        return self.reply(
                            503, {"detail": f"Cannot take {service.created[-1]['container_url']}"}
                        )
                case "PATCH", "/sess_abc123" if body["state"] in ("paused", "running"):
                    service.status = body["state"]
                case "GET", "/sess_abc123":
                    session["progress"] = {"generation": 3, "total_generations": 5, "best_reward": 0.87}
                case "GET", "/sess_abc123/results":
                    session |= RESULTS
                case "GET", "/sess_abc123/events":
                    return self.stream()
                case _:
                    return self.reply(422, {"detail": "Not in the API"})
            return self.reply(200, session | {"status": service.status})

        def stream(self):
            """Each connection starts over, gets one event further, and breaks off."""
            time.sleep(service.delay)
            service.streams += 1
            if service.streams >= len(EVENTS):
                service.status = "completed"
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.send_header("content-length", "100000")
            self.end_headers()
            for number, (name, data) in enumerate(EVENTS[: service.streams]):
                numbered = f"id: {number}\n" * service.numbered
                self.wfile.write(f"{numbered}event: {name}\ndata: {json.dumps(data)}\n\n".encode())
            self.close_connection = True

        do_GET = do_POST = do_PATCH = answer

    with serving(Handler) as service.url:
        for name, value in {"SYNTH_API_KEY": KEY, "SYNTH_BACKEND_URL": service.url}.items():
            machine.env[name] = value
            monkeypatch.setenv(name, value)
        yield service


def test_a_deploy_is_handed_over_only_when_asked(machine, hosted):
    flags = ("--no-check", "--seeds", "0-4", "--population", "8", "--generations", "5")
    deployed = machine.deploy(ROOT / "templates/starter/task.py", *flags, session=True)
    assert (deployed.info["session"]["status"], hosted.created) == ("pending", [])

    hosted.down = True
    failed = machine.run("session", "resume", deployed.name)
    (attempt,) = hosted.created
    assert (failed.returncode, "session resume" in failed.stderr) == (6, True)
    assert attempt["container_url"] not in failed.stderr
    assert httpx.get(attempt["container_url"] + "/program").status_code == 401

    hosted.down = False
    session = Session(deployed.info["session"]["session_id"])
    assert session.resume() == {"session_id": "sess_abc123", "status": "running"}
    url = hosted.created[1].pop("container_url")
    gepa = {"population_size": 8, "generations": 5, "evaluation": {"seeds": [0, 1, 2, 3, 4]}}
    assert hosted.created[1] == {"algorithm": "gepa", "policy": POLICY, "gepa": gepa}
    assert httpx.get(f"{url}/program").status_code == 200
    elsewhere = {"policy": POLICY | {"base_url": "http://127.0.0.1:1"}}
    assert httpx.post(f"{url}/rollout", json=elsewhere).status_code == 403

    assert (session.pause()["status"], session.resume()["status"]) == ("paused", "running")
    again = machine.deploy(ROOT / "templates/starter/task.py", "--name", deployed.name, session=True)
    assert again.info["session"] == {"session_id": "sess_abc123", "status": "running", "api_url": hosted.url}
    assert len(hosted.created) == 2

    watched = machine.run("session", "watch", "sess_abc123")
    assert "Be right." in watched.stdout, watched.stderr
    eventually(lambda: httpx.post(f"{url}/rollout", json=elsewhere).status_code == 401)
    assert "Be right." in session.report(machine.home / "report.html").read_text()


@pytest.mark.parametrize("numbered", [False, True])
def test_a_dropped_stream_has_no_gap_and_no_repeat(start, task, hosted, numbered):
    hosted.numbered = numbered
    session = start(task, algorithm="mipro", mipro={"num_candidates": 10, "evaluation": {"seeds": [0, 1]}})
    assert hosted.created[0]["mipro"] == {"num_candidates": 10, "evaluation": {"seeds": [0, 1]}}
    assert [event["event"] for event in session.stream()] == [name for name, _ in EVENTS]


def test_a_status_is_written_only_when_it_changes(machine, start, task, hosted):
    session = start(task)
    with closing(sqlite3.connect(next(machine.home.rglob("sessions.db")))) as kept:
        versions = []
        for hosted.status in ("running", "running", "paused"):
            session.status()
            versions += kept.execute("PRAGMA data_version")
    assert versions[0] == versions[1] != versions[2]


def test_a_key_that_the_service_quotes_is_not_shown(machine, hosted):
    hosted.more = {"detail": "Cannot reach http://127.0.0.1:1/k/sdk_0123456789abcdef/rollout"}
    assert "/k/***/rollout" in machine.run("session", "status", "sess_abc123").stdout


def test_watching_a_finished_session_waits_for_a_slow_stream(machine, hosted):
    hosted.status, hosted.streams, hosted.delay = "completed", len(EVENTS), 1.5
    watched = machine.run("session", "watch", "sess_abc123", "--json")
    assert [json.loads(line)["event"] for line in watched.stdout.splitlines()] == [name for name, _ in EVENTS]


def test_a_loopback_url_is_never_sent_to_a_remote_service(machine, task):
    # Should the guard fail, the request goes no further than this proxy.
    with serving(JsonHandler) as proxy:
        env = {"SYNTH_API_KEY": KEY, "SYNTH_BACKEND_URL": "https://synth.invalid", "https_proxy": proxy}
        done = machine.run("session", "create", task.url, "--generations", "1", "--optimize", env=env)
    assert done.returncode == 0, done.stderr
    assert "our own optimizer is used" in done.stderr


def test_a_limit_that_the_hosted_service_cannot_keep_is_refused(machine, task, hosted):
    done = machine.run("session", "create", task.url, "--max-rollouts", "50", "--optimize")
    assert (done.returncode, hosted.created) == (6, [])
    assert "no rollout limit" in done.stderr
