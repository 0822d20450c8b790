"""Habits that are harmless in one process, and must not change a reward in many."""

import pytest

from tests.support.harness import unused_port, write_files
from tests.support.tasks import MEET, SECRET, reward

pytestmark = pytest.mark.on("local")

APP = """
import os, subprocess, sys, time
from contextlib import asynccontextmanager
from pathlib import Path
from fastapi import FastAPI, HTTPException
HERE = Path(__file__).resolve().parent
def start(): pass
@asynccontextmanager
async def lifespan(app):
    start()
    yield
app = FastAPI(lifespan=lifespan)
app.get("/program")(lambda: {"seed_candidate": {"system": "x"}})
"""


@pytest.fixture
def deploy(site, tmp_path):
    def deploy(source, *flags, files=None, **options):
        files = {"task.py": APP + source, "requirements.txt": "fastapi", **(files or {})}
        return site.deploy(write_files(tmp_path / "task", files) / "task.py", *flags, **options)

    return deploy


def rewards(deployed, count=4):
    return [reward(deployed.wait(each)) for each in [deployed.submit(seed=n) for n in range(count)]]


@pytest.mark.parametrize("flags", [(), ("--no-check",)], ids=["seen by the trial", "unforeseen"])
@pytest.mark.parametrize("folders", [("Path()", "HERE"), ("HERE", "Path()")], ids=["cwd", "source"])
def test_the_working_directory_and_the_source_folder_are_one(deploy, flags, folders):
    source = f"""
@app.post("/rollout")
def rollout(request: dict):
    ({folders[0]} / "answer.txt").write_text(str(request["seed"]))
    time.sleep(0.5)
    return {{"reward": int(subprocess.check_output(["cat", {folders[1]} / "answer.txt"]))}}
"""
    assert rewards(deploy(source, "--attempts", 1, *flags)) == [0, 1, 2, 3]


@pytest.mark.parametrize(("flags", "folder"), [((), "HERE"), (("--no-check",), "Path()")])
def test_what_a_child_process_writes_is_its_rollouts_own(deploy, flags, folder):
    source = f"""
@app.post("/rollout")
def rollout(request: dict):
    os.system(f"echo {{request['seed']}} > answer.txt; sleep 0.5")
    return {{"reward": int(({folder} / "answer.txt").read_text())}}
"""
    assert rewards(deploy(source, *flags, files={"answer.txt": "99"})) == [0, 1, 2, 3]


def test_a_lifespan_that_clears_a_folder_spares_running_rollouts(deploy):
    source = """
import shutil
def start():
    shutil.rmtree(HERE / "work", ignore_errors=True)
    (HERE / "work").mkdir()
@app.post("/rollout")
def rollout(request: dict):
    (mine := HERE / "work" / request["rollout_id"]).touch()
    time.sleep(1.5)
    return {"reward": mine.exists()}
"""
    assert rewards(deploy(source, "--no-check", "--attempts", 1)) == [1] * 4


def test_a_lifespan_that_takes_a_fixed_port_fails_no_rollout(deploy):
    source = f"""
import socket
def start():
    app.state.helper = socket.create_server(("127.0.0.1", {unused_port()}))
app.post("/rollout")(lambda: time.sleep(0.3) or {{"reward": 1}})
"""
    assert rewards(deploy(source, "--attempts", 1)) == [1] * 4


def test_the_tasks_own_file_lock_does_not_deadlock_with_ours(deploy, tmp_path):
    source = f"""
import fcntl
def note():
    with open({str(tmp_path / "usage.lock")!r}, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path({str(tmp_path / "usage.json")!r}).write_text("1")
app.post("/rollout")(lambda: note() or time.sleep(0.5) or note() or {{"reward": 1}})
"""
    assert rewards(deploy(source, "--timeout", 20)) == [1] * 4


def test_rollouts_take_turns_at_a_shared_file_off_the_clock(deploy, tmp_path):
    source = f"""
@app.post("/rollout")
def rollout(request: dict):
    (shared := Path({str(tmp_path / "shared.txt")!r})).write_text(str(request["seed"]))
    time.sleep(1)
    return {{"reward": int(shared.read_text())}}
"""
    assert rewards(deploy(source, "--timeout", 4, "--no-check"), count=6) == list(range(6))


def test_every_import_orders_its_rows_alike_and_later_draws_differ(deploy, tmp_path):
    source = """
import random
keeps_it_from_forking = open(__file__)
ROWS = list({f"row {n}" for n in range(20)})
random.shuffle(ROWS)
(own := random.Random()).shuffle(ROWS)
@app.post("/rollout")
def rollout(request: dict):
    meet_another_process(request)
    return {"reward": 1, "rows": ROWS, "draws": [random.random(), own.random()], "pid": os.getpid()}
"""
    deployed = deploy(MEET + source, "--no-check")
    ids = [deployed.submit(meeting=str(tmp_path / "meeting")) for _ in range(3)]
    results = [deployed.wait(each) for each in ids]
    assert len({each["pid"] for each in results}) > 1
    assert len({tuple(each["rows"]) for each in results}) == 1
    assert len({draw for each in results for draw in each["draws"]}) == 6


def test_a_multiprocessing_manager_has_room_for_its_socket(deploy):
    source = """
import multiprocessing
@app.post("/rollout")
async def rollout():
    with multiprocessing.Manager() as manager:
        return {"reward": len(manager.list([1, 2]))}
"""
    assert rewards(deploy(source), count=1) == [2]


def test_a_rows_own_seed_is_not_the_seed_that_fetches_it(deploy):
    source = """
ROWS = [{"seed": 101 * (n + 1), "n": n} for n in range(4)]
app.get("/dataset")(lambda: {"splits": {"train": 4}})
@app.post("/dataset/rows")
def rows(query: dict):
    return {"rows": [ROWS[seed] for seed in query["seeds"]]}
@app.post("/rollout")
@app.post("/rollouts")
def rollout(request: dict):
    with open(os.environ["HOME"] + "/ledger", "a") as ledger:
        ledger.write(".")
    if "missing" in request:
        raise HTTPException(404, f"no such model; run {os.path.getsize(ledger.name)}")
    return {"reward": ROWS[request.get("seed", 0) % 4]["n"]}
"""
    deployed = deploy(source, "--no-check")
    assert "run 1" in deployed.rollout(missing=True)["status_detail"]
    ids = [f"train:{n}" for n in range(4)]
    tasks = deployed.http.post("/taskset/tasks", json={"task_ids": ids}).json()["tasks"]
    assert [reward(deployed.rollout(task=task)) for task in tasks] == [0, 1, 2, 3]
    assert "no split 'trian'" in deployed.rollout(task_id="trian:2")["status_detail"]
    assert deployed.http.post("/taskset/tasks", content=b'{"filters": {"a": 1e999}}').status_code == 400


def test_a_strict_request_model_is_not_sent_our_additions(deploy):
    source = """
from pydantic import BaseModel
class Request(BaseModel, extra="forbid"):
    rollout_id: str
    submission_mode: str
    task: dict
@app.post("/rollout")
def rollout(request: Request):
    return {"reward": request.task["n"]}
"""
    assert reward(deploy(source, "--no-check").rollout(task={"task_id": "train:1", "n": 5})) == 5


def test_a_secret_in_a_result_is_masked_and_the_rest_is_whole(deploy):
    source = """
@app.post("/rollout")
def rollout(request: dict):
    said = "401 bad key " + os.environ["KEY"]
    usage = {"max_tokens": int(os.environ["MAX_TOKENS"])}
    return {"status": request["status"], "reward": 0, "status_detail": said, "summary": {"error": said},
            "usage": usage, "trace": "x" * 50_000}
"""
    env = {"KEY": SECRET, "MAX_TOKENS": "128000"}
    deployed = deploy(source, "--no-check", "--secret", "KEY", "--secret", "MAX_TOKENS", env=env)
    for status in ("completed", "failed"):
        result = deployed.rollout(status=status)
        assert (result["status"], result["status_detail"]) == (status, "401 bad key ***")
        assert (result["usage"], result["synth_deploy"]["attempts"]) == ({"max_tokens": 128000}, 1)
        assert deployed.state(result["rollout_id"])["summary"] == {"error": "401 bad key ***"}


def test_what_one_deployment_writes_into_its_packages_stays_there(deploy):
    source = """
import fastapi
mark, shipped = (Path(fastapi.__file__).with_name(name) for name in ("mark", "py.typed"))
fresh = not mark.exists() and not shipped.read_text()
mark.touch()
shipped.write_text("edited")
app.post("/rollout")(lambda: {"reward": fresh})
"""
    assert [rewards(deploy(source, fresh=True), count=1) for _ in range(2)] == [[1], [1]]
