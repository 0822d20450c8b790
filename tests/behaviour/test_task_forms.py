"""Tasks written in the contract's other forms, and tasks that cannot share a process or a CPU."""

import os
import random

import pytest

from tests.support.harness import write_files
from tests.support.tasks import MEET, copy_task, reward

CONTAINER = """
from synth_containers import Container
container = Container("forms", default_submission_mode="sync")
container.program(lambda: {"seed_candidate": {"system": "ab"}})
container.taskset(lambda: {"splits": {"train": ["train:11", "train:12"]}})
container.taskset_tasks(lambda query: {"tasks": [{"task_id": i, "n": int(i[6:])} for i in query["task_ids"]]})
"""


@pytest.fixture(scope="module")
def by_seed(account, tmp_path_factory):
    return account.deploy(copy_task("by_seed", tmp_path_factory.mktemp("task")))


def deploy(site, folder, source, *flags):
    return site.deploy(write_files(folder, {"task.py": CONTAINER + source}) / "task.py", *flags)


@pytest.mark.on("local")
def test_a_dataset_task_is_scored_on_the_row_that_the_optimizer_sends(by_seed):
    assert by_seed.http.get("/taskset").json()["splits"] == {"train": 5, "test": 3}
    query = {"split": "test", "task_ids": ["test:2", "test:1"]}
    tasks = by_seed.http.post("/taskset/tasks", json=query).json()["tasks"]
    assert [(task["task_id"], task["split"]) for task in tasks] == [("test:2", "test"), ("test:1", "test")]
    results = [by_seed.rollout(task=task, task_id="arithmetic") for task in tasks]
    assert [reward(result) for result in results] == [102, 101]
    assert results[0]["row"]["task_id"] == "arithmetic"
    assert reward(by_seed.rollout(task={"task_id": "train:4"})) == 4
    assert reward(by_seed.rollout(task_id="test:2")) == 102
    by_its_seed = by_seed.rollout(seed=3)
    assert (reward(by_its_seed), by_its_seed["row"]["value"]) == (3, 3)


@pytest.mark.on("local")
@pytest.mark.parametrize("task_id", ["first", "validation:1"])
def test_an_id_that_names_no_seed_is_an_error(by_seed, task_id):
    assert by_seed.http.post("/taskset/tasks", json={"task_ids": [task_id]}).status_code == 422
    assert by_seed.rollout(task={"task_id": task_id})["status"] == "failed"


@pytest.mark.on("local")
def test_a_taskset_alone_gives_the_rows(site, tmp_path):
    source = """
        from synth_containers import Container
        container = Container("spec")
        container.program(lambda: {"seed_candidate": {"system": "ab"}})
        splits = {"train": [{"n": 5}, {"n": 6}], "test": [{"task_id": "own", "n": 7}], "dev": 10}
        container.taskset(lambda: {"splits": splits})
        container.rollout(lambda candidate, task: task.get("n", -1))
    """
    deployed = site.deploy(write_files(tmp_path, {"task.py": source}) / "task.py")
    assert deployed.http.get("/taskset").json()["splits"]["test"] == ["own"]
    rows = [{"split": "train", "seed": 1}, {"task_id": "own"}, {"split": "dev", "seed": 9}]
    assert [reward(deployed.rollout(**row)) for row in rows] == [6, 7, -1]
    assert "no row 'train:2'" in deployed.rollout(task_id="train:2")["status_detail"]


@pytest.mark.on("local")
def test_a_task_that_ignores_the_mode_is_waited_for(by_seed):
    assert reward(by_seed.rollout(seed=2, metadata={"later": True})) == 2


@pytest.mark.on("local")
def test_the_tasks_own_failure_is_final_and_an_unknown_status_fails(by_seed):
    own = by_seed.rollout(metadata={"result": {"status": "failed", "status_detail": "mine"}})
    assert (own["status"], own["status_detail"], own["synth_deploy"]["attempts"]) == ("failed", "mine", 1)
    silent = by_seed.rollout(metadata={"result": {"status": "failed", "status_detail": "\n"}})
    assert silent["status_detail"] == "The task ended it failed, and gave no cause."
    assert "'done'" in by_seed.rollout(metadata={"result": {"status": "done"}})["status_detail"]


@pytest.mark.on("local")
def test_a_callback_of_candidate_and_task(site, tmp_path):
    source = "container.rollout(lambda candidate, task: len(candidate['system']) * task['n'])"
    deployed = deploy(site, tmp_path, source)
    answer = deployed.http.post("/rollout", json={"candidate": {"system": "abc"}, "seed": 12})
    assert (answer.status_code, reward(answer.json())) == (200, 36)
    assert deployed.http.post("/dataset/rows", json={"seeds": [0]}).status_code == 422


@pytest.mark.on("local")
def test_numpy_generators_differ_between_slots_unless_seeded(site, tmp_path):
    source = """
import os, random
import numpy as np
FREE, FIXED = np.random.default_rng(), np.random.default_rng(5)
random.seed(9)
@container.rollout
def rollout(request):
    meet_another_process(request)
    draws = {"free": [np.random.rand(), FREE.random()], "fixed": [FIXED.random(), random.random()]}
    return {"reward": 1, "parent": os.getppid(), "pid": os.getpid(), **draws}
"""
    write_files(tmp_path, {"requirements.txt": "numpy\nsynth-containers\n"})
    deployed, meeting = deploy(site, tmp_path, MEET + source, "--no-check"), str(tmp_path / "meeting")
    results = [deployed.wait(each) for each in [deployed.submit(meeting=meeting) for _ in range(4)]]
    firsts = list({each["pid"]: each for each in reversed(results)}.values())
    assert len(firsts) > 1
    assert len({each["parent"] for each in results}) == 1, "numpy should not stop the fork"
    assert len({draw for each in results for draw in each["free"]}) == 8
    assert {tuple(each["fixed"]) for each in firsts} == {(0.8050029237453802, random.Random(9).random())}


@pytest.mark.on("local")
def test_numpy_shuffles_alike_in_every_import_and_draws_differently_later(site, tmp_path):
    source = """
import os, secrets
import numpy as np
keeps_it_from_forking = open(__file__)
FREE = np.random.default_rng()
ROWS = np.random.permutation(FREE.permutation(20)).tolist()
TOKEN = secrets.randbits(64)
@container.rollout
def rollout(request):
    meet_another_process(request)
    draws = [np.random.rand(), FREE.random(), np.random.default_rng().random()]
    return {"reward": 1, "rows": ROWS, "draws": draws, "token": TOKEN, "pid": os.getpid()}
"""
    write_files(tmp_path, {"requirements.txt": "numpy\nsynth-containers\n"})
    deployed, meeting = deploy(site, tmp_path, MEET + source, "--no-check"), str(tmp_path / "meeting")
    deployed.wait(deployed.submit())
    results = [deployed.wait(each) for each in [deployed.submit(meeting=meeting) for _ in range(4)]]
    assert len({each["token"] for each in results}) == len({each["pid"] for each in results}) > 1
    assert len({tuple(each["rows"]) for each in results}) == 1
    assert len({draw for each in results for draw in each["draws"]}) == 12


@pytest.mark.on("local")
@pytest.mark.parametrize(
    "source",
    [
        """
import queue, threading, time
asks, answers = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [answers.put(n) for n in iter(asks.get, None)], daemon=True).start()
def rollout(candidate, task):
    asks.put(task["n"])
    time.sleep(1)
    return answers.get(timeout=5)
""",
        """
import os, time
source = open(__file__, "rb", buffering=0)
def rollout(candidate, task):
    source.seek(task["n"])
    time.sleep(1)
    return source.tell()
""",
    ],
    ids=["a thread", "an open file"],
)
def test_what_the_import_left_open_is_not_shared(site, tmp_path, source):
    deployed = deploy(site, tmp_path, source + "container.rollout(rollout)", "--slots", 4)
    seeds = [11, 12] * 3
    assert [reward(deployed.wait(each)) for each in [deployed.submit(seed=seed) for seed in seeds]] == seeds


@pytest.mark.on("local")
def test_cpu_heavy_rollouts_are_not_crowded(site, tmp_path):
    source = """
import time
@container.rollout
def rollout(request):
    started, until = time.time(), time.process_time() + 0.5
    while time.process_time() < until:
        pass
    return {"reward": 1, "span": [started, time.time()]}
"""
    deployed = deploy(site, tmp_path, source, "--concurrency", 1000)
    cores = len(os.sched_getaffinity(0))
    spans = [deployed.wait(each)["span"] for each in [deployed.submit() for _ in range(3 * cores)]]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 2 * cores
    assert "--slots" in deployed.stderr


@pytest.mark.on("lambda")
def test_a_program_too_large_for_one_reply_passes_the_check(site, tmp_path):
    source = """
container.program(lambda: {"seed_candidate": {"system": "ab"}, "notes": "x" * 5_000_000})
container.rollout(lambda request: 1)
"""
    assert len(deploy(site, tmp_path, source).http.get("/program").json()["notes"]) == 5_000_000


@pytest.mark.on("local")
def test_a_server_that_is_killed_is_reported_as_killed(site, tmp_path):
    source = """
import os, uvicorn
container.rollout(lambda request: os.kill(os.getpid(), 9))
uvicorn.run(container.fastapi(), port=int(os.environ["PORT"]))
"""
    write_files(tmp_path, {"task.py": CONTAINER + source, "requirements.txt": "synth-containers\nuvicorn\n"})
    deployed = site.deploy(tmp_path, "--command", "python task.py", "--no-check", "--attempts", 1)
    assert "lack of memory" in deployed.rollout(seed=11)["status_detail"]
