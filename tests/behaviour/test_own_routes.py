"""A rollout's own routes answer as the process that ran it would."""

import json
import re
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.harness import eventually, unused_port, write_files
from tests.support.provider import providing
from tests.support.tasks import SECRET, copy_task, reward

pytestmark = pytest.mark.loopback
TELEMETRY = {"enabled": True, "transport": "sse"}
READS = (
    *(f"/rollouts/ID/{name}" for name in ("summary", "usage", "artifacts", "annotations", "trace", "reward")),
    *(f"/rollouts/ID/events{query}" for query in ("", "?after=0", "?after=1", "?after=9", "?limit=1")),
    *(f"/rollouts/ID/diary/events?after={after}" for after in range(4)),
    *(f"/rollouts/ID/plain/events?{query}" for query in ("after=1", "after=2", "limit=1")),
    *(f"/rollouts/ID/from-zero/events{query}" for query in ("", "?after=0", "?after=1", "?after=2")),
    *(f"/rollouts/ID/pictures/{name}.png" for name in ("cover", 0, 1)),
    *("/rollouts/ID/checkpoints", "/rollouts/ID/stream", "/rollouts/ID/diary/sse", "/reward?rollout_id=ID"),
    *("/diaries/ID", "/length?rollout_id=ID", "/diaries/never-ran"),
)


class Gate(ThreadingHTTPServer):
    """Holds `/N` until `opened` is above N, or until `company` callers are waiting."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), GateHandler)
        self.passed = []
        self.url, self.opened, self.callers, self.company = f"http://127.0.0.1:{self.server_port}", 0, [], 99


class GateHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        gate = self.server
        gate.callers.append(self.path)
        eventually(lambda: gate.opened > int(self.path[1:]) or len(gate.callers) >= gate.company, 120)
        gate.passed.append(self.path)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def gate():
    with Gate() as gate:
        threading.Thread(target=gate.serve_forever, args=(0.05,), daemon=True).start()
        yield gate
        gate.opened = 99
        gate.shutdown()


@pytest.fixture(scope="module")
def judge():
    with providing() as provider:
        yield provider


@pytest.fixture(scope="module")
def storied(account, judge, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("storied"), {"requirements.txt": "synth-containers"})
    flags = ("--no-check", "--secret", "KEY", "--env", f"JUDGE={judge.url}", "--concurrency", 8, "--slots", 8)
    return account.deploy(copy_task("storied", folder), *flags, env={"KEY": SECRET})


@pytest.fixture(scope="module")
def uvicorn(tmp_path_factory):
    folder, port = copy_task("storied", tmp_path_factory.mktemp("uvicorn")), unused_port()
    command = [sys.executable, "-m", "uvicorn", f"{folder.stem}:app", f"--port={port}", "--log-level=error"]
    with (
        subprocess.Popen(command, cwd=folder.parent) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=8)) as http,
    ):
        yield http
        server.terminate()


def request(gate=None, steps=0, **plan):
    rollout_id = f"story-{secrets.token_hex(4)}"
    metadata = {"gate": gate and gate.url, "steps": steps, **plan}
    return {"rollout_id": rollout_id, "submission_mode": "sync", "telemetry": TELEMETRY, "metadata": metadata}


def timeless(reply):
    """Less the times, digests and random ids."""
    text = re.sub(rb"\d{4}-\d\d-\d\dT[\d:.+Z]+|[0-9a-f]{12,}", b"", reply.content)
    is_json = reply.headers["content-type"] == "application/json"
    return reply.status_code, reply.headers["content-type"], json.loads(text) if is_json else text


def test_eight_rollouts_at_once_are_read_as_under_uvicorn(storied, uvicorn, gate):
    def prepare(http, body):
        prepared = http.post("/rollouts/prepare", json=body)
        waiting = [http.get(f"/rollouts/{body['rollout_id']}{tail}") for tail in ("", "/events")]
        return [timeless(reply) for reply in (prepared, *waiting)]

    def run(http, body):
        return http.post("/rollouts", json=body).json()["status"]

    def read(http, rollout_id):
        found = {path: timeless(http.get(path.replace("ID", rollout_id))) for path in READS}
        found["scoring"] = timeless(http.post("/reward", json={"rollout_id": rollout_id}))
        return found | {"scored": timeless(http.get("/reward", params={"rollout_id": rollout_id}))}

    gate.company, bodies = 8, [request(gate, steps=1) for _ in range(8)]
    # On a cloud, each call that overlaps another may start a worker, which imports the task.
    with ThreadPoolExecutor(8 if storied.site.platform == "local" else 2) as pool:
        prepared = list(pool.map(prepare, [storied.http] * 8, bodies))
    assert prepared == [prepare(uvicorn, body) for body in bodies]
    with ThreadPoolExecutor(8) as pool:
        ends = [*pool.map(run, [storied.http] * 8, bodies), *(run(uvicorn, body) for body in bodies)]
    assert ends == ["completed"] * 16
    assert len(gate.callers) == len(gate.passed) == 16  # None gave up waiting for the other seven.
    for body in bodies[::7]:
        ours = read(storied.http, rollout_id := body["rollout_id"])
        assert ours == read(uvicorn, rollout_id)
        assert ours["scored"][2]["status"] == "scored"
        _, _, own_state = timeless(uvicorn.get(f"/rollouts/{rollout_id}/state"))
        assert timeless(storied.http.get(f"/rollouts/{rollout_id}/state"))[2].items() >= own_state.items()


def test_a_running_rollout_s_events_come_in_order_and_once(storied, gate):
    rollout_id = storied.submit(**request(gate, steps=3) | {"submission_mode": "async"})
    polled, followed = [], []

    def poll():
        page = storied.http.get(f"/rollouts/{rollout_id}/diary/events", params={"after": len(polled)})
        polled.extend(event["text"] for event in page.json().get("events", []))
        return len(polled)

    def follow():
        headers = {}
        while len(followed) < 4:
            with storied.http.stream("GET", f"/rollouts/{rollout_id}/diary/sse", headers=headers) as stream:
                for name, _, value in (line.partition(": ") for line in stream.iter_lines()):
                    headers |= {"last-event-id": value} if name == "id" else {}
                    followed.extend([value] * (name == "data"))

    with ThreadPoolExecutor() as pool:
        following = pool.submit(follow)
        for seen in (1, 2, 3):
            eventually(lambda seen=seen: poll() == len(followed) == seen)
            assert storied.state(rollout_id)["status"] == "running"
            gate.opened = seen
        following.result(60)
    storied.wait(rollout_id)
    poll()
    assert polled == followed == ["woke up", "step 0", "step 1", "step 2"]


def test_a_second_attempt_answers_under_the_client_s_id(storied):
    body = request(crash_once=True)
    storied.http.post("/rollouts/prepare", json=body).raise_for_status()
    result = storied.rollout(**body)
    assert result["synth_deploy"]["attempts"] == 2
    page = storied.http.get(result["stream"]["transports"]["poll"]["url"]).json()
    assert (page["rollout_id"], page["events"][-1]["kind"]) == (body["rollout_id"], "eval.run.terminal")


def test_a_preparation_is_remembered(storied):
    body = request()
    storied.http.post("/rollouts/prepare", json=body).raise_for_status()
    assert storied.http.post("/rollouts/prepare", json=body).json()["replayed"]
    result = storied.rollout(**body | {"telemetry": TELEMETRY | {"transport": "poll"}})
    assert "stream_binding_mismatch" in result["status_detail"]
    refused = storied.http.get(f"/rollouts/{body['rollout_id']}/trace")
    assert (refused.status_code, "stream_binding_mismatch" in refused.text) == (409, True)


def test_keeping_answers_calls_no_model_and_stores_no_secret(storied, judge):
    rollout_id = storied.rollout(**request())["rollout_id"]
    opinion = storied.http.get(f"/rollouts/{rollout_id}/opinion")
    assert (opinion.status_code, "calls a model" in opinion.text, judge.requests) == (501, True, [])
    assert storied.http.get(f"/rollouts/{rollout_id}/settings").json() == {"key": "***"}


def test_changes_are_refused_and_not_advertised(storied):
    rollout_id = storied.rollout(**request())["rollout_id"]
    for change in ("pause", "resume", "fork", "checkpoints"):
        refused = storied.http.post(f"/rollouts/{rollout_id}/{change}", json={})
        assert (refused.status_code, "process that holds" in refused.text) == (501, True)
    assert storied.http.get("/checkpoints").status_code == 501
    assert storied.http.post("/reward", json={"rollout_id": rollout_id, "rescore": True}).status_code == 501
    able = storied.http.get("/metadata").json()["capabilities"]
    assert not any(able[name] for name in ("checkpoint_support", "pause_support", "resume_support"))
    assert (able["protocol_fidelity"]["forkable"], able["trace_support"]) == ("unsupported", True)


UNHURRIED = """
import asyncio, time
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import StreamingResponse
app, notes = FastAPI(), []
@app.post("/rollout")
def rollout(later: BackgroundTasks):
    later.add_task(lambda: time.sleep(0.2) or notes.append("written after the reply"))
    return {"reward": 1}
app.get("/rollouts/{rollout_id}/notes")(lambda: notes)
async def slowly():
    for n in range(5):
        yield f"{n}\\n"
        await asyncio.sleep(0.3)
    await asyncio.Event().wait()
@app.get("/rollouts/{rollout_id}/lines")
def lines():
    return StreamingResponse(slowly(), media_type="application/x-ndjson")
"""


@pytest.mark.on("local")
def test_what_comes_after_the_result_is_kept_too(site, tmp_path):
    write_files(tmp_path, {"task.py": UNHURRIED, "requirements.txt": "fastapi"})
    deployed = site.deploy(tmp_path / "task.py", "--no-check")
    path = f"/rollouts/{deployed.rollout()['rollout_id']}"
    assert deployed.http.get(f"{path}/notes").json() == ["written after the reply"]
    assert deployed.http.get(f"{path}/lines").text.split() == list("01234")


@pytest.mark.on("local")
def test_a_server_s_answers_outlast_a_restart(site, tmp_path):
    write_files(tmp_path, {"requirements.txt": "synth-containers\nuvicorn"})
    task = copy_task("storied", tmp_path)
    flags = ("--command", f"python -m uvicorn {task.stem}:app --port $PORT", "--no-check")
    first = site.deploy(tmp_path, *flags)
    rollout_id = first.rollout(**request())["rollout_id"]
    first.stop()
    second = site.deploy(tmp_path, *flags, "--name", first.name)
    assert second.http.get(f"/diaries/{rollout_id}").json()["lines"] == ["woke up"]
    assert second.http.get(f"/rollouts/{rollout_id}/diary/sse").text == "data: woke up\n\n"
    assert second.http.post("/reward", json={"rollout_id": rollout_id}).json()["status"] == "scored"


@pytest.mark.on("local")
def test_each_submit_route_is_the_task_s_own_and_a_score_on_request_is_the_reward(site, tmp_path):
    task = """
        from fastapi import FastAPI
        app, cases = FastAPI(), {}
        @app.post("/rollout")
        def for_the_optimizer(request: dict):
            return {"reward": request.get("number", 0)}
        @app.post("/rollouts")
        def native(request: dict):
            cases[request["rollout_id"]] = request["case"]
            return {"status": "completed"}
        @app.get("/rollouts/{rollout_id}")
        def look(rollout_id: str):
            return {"started": rollout_id in cases}
        @app.post("/reward")
        def score(request: dict):
            return {"reward": cases.get(request["rollout_id"])}
    """
    deployed = site.deploy(write_files(tmp_path, {"task.py": task}) / "task.py", "--no-check")
    assert reward(deployed.rollout(number=2)) == 2
    native = deployed.http.post("/rollouts", json={"case": 3}).json()
    assert (reward(native), native["started"]) == (3, True)


@pytest.mark.on("local")
def test_a_number_that_json_lacks_costs_no_result(site, tmp_path):
    task = """
        from fastapi import FastAPI, Response
        app = FastAPI()
        app.post("/rollout")(lambda: {"reward": 1})
        @app.get("/rollouts/{rollout_id}")
        @app.get("/rollouts/{rollout_id}/state")
        def look():
            return Response('{"losses": [NaN, -Infinity, 1e999, 0.5]}')
    """
    deployed = site.deploy(write_files(tmp_path, {"task.py": task}) / "task.py", "--no-check")
    result = deployed.rollout()
    state = deployed.http.get(f"/rollouts/{result['rollout_id']}/state").json()
    assert (reward(result), result["synth_deploy"]["attempts"]) == (1, 1)
    assert result["losses"] == state["losses"] == [None, None, None, 0.5]


@pytest.mark.on("local")
def test_no_spelling_of_a_body_hides_a_policy_with_another_host(site, tmp_path):
    task = """
        import os
        from fastapi import FastAPI
        app, key = FastAPI(), os.environ["OPENAI_API_KEY"]
        app.post("/rollout")(lambda: {"reward": 1})
        app.post("/other")(lambda: {})
    """
    deployed = site.deploy(
        write_files(tmp_path, {"task.py": task}) / "task.py",
        *("--no-check", "--secret", "OPENAI_API_KEY"),
        *("--model", "openai/m", "--base-url", "http://127.0.0.1:1/v1"),
        env={"OPENAI_API_KEY": SECRET},
    )

    def status(port, beside):
        body = b'{"policy": {"base_url": "http://127.0.0.1:%d/v1"}, "x": %s}' % (port, beside)
        return deployed.http.post("/other", content=body).status_code

    for beside in (b"1", b"NaN", b"9" * 5000, b'"\xff"'):
        assert (status(1, beside), status(2, beside)) == (200, 403), beside[:10]
    assert status(2, b"[" * 100_000 + b"]" * 100_000) == 400


@pytest.mark.on("local")
def test_repeating_a_preparation_repeats_no_event(site, tmp_path):
    task = """
        from pathlib import Path
        from fastapi import FastAPI, Response
        app = FastAPI()
        def note(body, kind):
            with open(body["rollout_id"], "a") as journal:
                print(kind, file=journal)
        @app.post("/rollouts/prepare")
        def prepare(body: dict):
            note(body, "ready")
            return body
        @app.post("/rollout")
        def rollout(body: dict):
            note(body, "scored")
            return {"reward": 1}
        @app.get("/rollouts/{rollout_id}/events")
        def page(rollout_id: str, after: int = 0):
            kinds = [] if after else Path(rollout_id).read_text().split()
            return {"events": [{"kind": kind, "sequence": {"scored": 1}.get(kind)} for kind in kinds]}
        @app.get("/rollouts/{rollout_id}/stream")
        def stream(rollout_id: str):
            sent = "".join(f"event: {each['kind']}\\n\\n" for each in page(rollout_id)["events"])
            return Response(sent, media_type="text/event-stream")
    """
    deployed = site.deploy(write_files(tmp_path, {"task.py": task}) / "task.py", "--no-check")
    for body in ({"rollout_id": "one"}, {}):
        rollout_id = deployed.http.post("/rollouts/prepare", json=body).json()["rollout_id"]
        assert rollout_id == body.get("rollout_id", rollout_id)
        deployed.rollout(rollout_id=rollout_id)
        page = deployed.http.get(f"/rollouts/{rollout_id}/events").json()
        assert [event["kind"] for event in page["events"]] == ["ready", "scored"]
        assert deployed.http.get(f"/rollouts/{rollout_id}/stream").text == "event: ready\n\nevent: scored\n\n"
