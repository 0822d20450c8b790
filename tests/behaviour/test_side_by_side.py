"""With no flag, a task gives the rewards that it gives when it is served one rollout at a time."""

import os
import secrets
import signal
import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from tests.support.harness import eventually, fresh_name, unused_port, write_files
from tests.support.tasks import PLAIN_APP, copy_task, reward

pytestmark = pytest.mark.loopback
newest_python = pytest.mark.newest_python  # For what the slot sees through the interpreter's hooks
COMPANY = 8
APP = f"""{PLAIN_APP}
import os, random, subprocess, sys, time
from pathlib import Path
HERE = Path(__file__).parent
"""
ROWS = """
app.get("/taskset")(lambda: {"splits": {"train": 30}})
@app.post("/taskset/tasks")
def tasks(query: dict):
    return {"tasks": [{"task_id": i, "n": rows()[int(i[6:])], "at": time.time()} for i in query["task_ids"]]}
app.post("/rollout")(lambda: {"reward": 1})
"""


def deploy_habits(site, folder, *flags):
    task = copy_task("habits", write_files(folder, {"settings.txt": "as shipped", "count.txt": "0"}))
    with closing(sqlite3.connect(folder / "big.db")) as database:
        database.execute("CREATE TABLE ballast AS SELECT zeroblob(20000000)")
    return site.deploy(task, "--concurrency", COMPANY, "--slots", COMPANY, "--attempts", 1, *flags)


@pytest.fixture(scope="module")
def habits(account, tmp_path_factory):
    return deploy_habits(account, tmp_path_factory.mktemp("habits"))


@pytest.fixture
def project(tmp_path):
    def project(source, **files):
        files = {"task.py": APP + source, "requirements.txt": "starlette", **files}
        return write_files(tmp_path / "task", files) / "task.py"

    return project


def together(deployed, folder, count=COMPANY, **request):
    meeting = {"meeting": str(folder / "meeting"), "company": count}
    return [
        deployed.wait(each) for each in [deployed.submit(n=n, **meeting, **request) for n in range(count)]
    ]


def rewards(results):
    return [reward(each) for each in results]


def many(deployed, count=6):
    return rewards(deployed.wait(each) for each in [deployed.submit(n=n) for n in range(count)])


@newest_python
@pytest.mark.parametrize(
    "habit",
    [
        "database_beside_the_task",
        "child_writes_in_a_folder_made_at_import",
        "child_writes_beside_the_task",
        "child_has_a_time_limit",
        "times_its_child",
    ],
)
def test_a_habit_that_the_trial_did_not_show(habits, tmp_path, habit):
    assert rewards(together(habits, tmp_path, habit=habit)) == [1] * COMPANY


# A cloud's workers each have a machine. On Lambda's stand-in, two of them would share this one.
@newest_python
@pytest.mark.on("local", "modal")
@pytest.mark.parametrize(
    "habit", ["database_at_a_fixed_path", "child_writes_to_a_fixed_path", "server_on_a_fixed_port"]
)
def test_a_fixed_path_or_port(habits, tmp_path, habit):
    place = unused_port() if habit.endswith("port") else str(tmp_path / "fixed")
    assert rewards(together(habits, tmp_path, habit=habit, place=place)) == [1] * COMPANY


@newest_python
@pytest.mark.on("local")
@pytest.mark.parametrize(
    "habit",
    [
        "spawned_child_writes",
        "waits_for_a_thread",
        "joins_a_thread",
        "sleeps_while_a_thread_works",
        "has_a_deadline",
        "sets_an_alarm",
        "times_its_own_work",
        "outlasts_its_own_deadline",
    ],
)
def test_other_ways_to_start_a_child_or_to_keep_time(habits, tmp_path, habit):
    assert rewards(together(habits, tmp_path, habit=habit)) == [1] * COMPANY


@newest_python
@pytest.mark.on("local")
def test_a_task_that_is_polled_keeps_its_clock(habits, tmp_path):
    assert rewards(together(habits, tmp_path, habit="times_its_child", in_background=True)) == [1] * COMPANY


@newest_python
@pytest.mark.on("local")
@pytest.mark.parametrize(
    "habit",
    [
        "removes_a_file_if_it_is_there",
        "makes_a_folder_and_removes_it",
        "clears_what_the_last_one_left",
        "waits_for_its_server_to_answer",
    ],
)
def test_a_look_while_another_rollout_is_at_work(habits, tmp_path, habit):
    place = unused_port() if "server" in habit else str(tmp_path / "at work")
    assert rewards(together(habits, tmp_path, habit=habit, place=place)) == [1] * COMPANY


@newest_python
@pytest.mark.on("local")
def test_a_connection_that_was_only_dropped_wastes_no_attempt(habits, tmp_path):
    results = together(habits, tmp_path, habit="never_closes_its_connection")
    assert [(reward(each), each["synth_deploy"]["attempts"]) for each in results] == [(1, 1)] * COMPANY


@pytest.mark.on("local")
def test_a_task_with_no_program_deploys(habits):
    assert (habits.http.get("/program").status_code, reward(habits.rollout())) == (404, 1)


@newest_python
def test_a_pass_through_call_that_writes_runs_once(habits):
    assert habits.http.post("/note").json() == {"runs": 1}


@pytest.mark.on("local")
def test_the_deploy_says_how_rollouts_run(habits):
    assert "side by side, up to 8 at once: the trial shared no file" in " ".join(habits.stderr.split())


@newest_python
@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("habit", "expected"),
    [("edits_a_file_and_puts_it_back", [1] * COMPANY), ("counts_in_a_file", [*range(COMPANY)])],
)
def test_a_file_that_is_read_before_it_is_written(site, tmp_path, habit, expected):
    deployed = deploy_habits(site, tmp_path / "task", "--no-check")
    deployed.rollout(habit="nothing")
    ids = [deployed.submit(n=n, habit=habit) for n in range(COMPANY)]
    assert sorted(rewards(map(deployed.wait, ids))) == expected


@pytest.mark.on("local")
def test_independent_rollouts_skip_the_turns(site, tmp_path, project):
    source = f"""
@app.post("/rollout")
def rollout(request: dict):
    wait = "echo . >> $0; until [ $(wc -l < $0) -ge 3 ]; do sleep 0.05; done"
    return {{"reward": 1 + subprocess.call(["sh", "-c", wait, {str(tmp_path / "meeting")!r}])}}
"""
    assert many(site.deploy(project(source), "--independent", "--no-check", "--timeout", 60), 3) == [1] * 3


KEPT_OPEN = {
    "a database that the import opens": """
import sqlite3
DATABASE = sqlite3.connect(HERE / "rows.db", isolation_level=None, check_same_thread=False)
DATABASE.executescript("DROP TABLE IF EXISTS t; CREATE TABLE t (n)")
connect = lambda: DATABASE
""",
    "a database that is opened on first use": """
import functools, sqlite3
@functools.cache
def connect():
    database = sqlite3.connect(HERE / "rows.db", isolation_level=None, check_same_thread=False)
    return database.execute("CREATE TABLE t (n)").connection
""",
}


@newest_python
@pytest.mark.on("local")
@pytest.mark.parametrize("opening", KEPT_OPEN.values(), ids=KEPT_OPEN)
def test_what_stays_open_means_one_rollout_at_a_time(site, project, opening):
    source = """
@app.post("/rollout")
def rollout(request: dict):
    connect().executescript(f"DELETE FROM t; INSERT INTO t VALUES ({request['n']})")
    time.sleep(0.1)
    return {"reward": connect().execute("SELECT sum(n) FROM t").fetchone()[0]}
"""
    deployed = site.deploy(project(opening + source), "--no-check", "--attempts", 1, "--slots", 6)
    assert many(deployed) == list(range(6))


@pytest.mark.on("local")
def test_a_file_that_compiled_code_writes(site, project):
    source = """
import ctypes
@app.post("/rollout")
def rollout(request: dict):
    libc, mine = ctypes.CDLL(None), b"%d" % request.get("n", 9)
    libc.write(descriptor := libc.creat(b"out", 0o644), mine, 1)
    libc.close(descriptor)
    time.sleep(0.2)
    return {"reward": int(Path("out").read_text())}
"""
    deployed = site.deploy(project(source))
    assert "because the task writes out from compiled code" in " ".join(deployed.stderr.split())
    assert many(deployed) == list(range(6))

    # With no trial, only the system's count of written bytes gives it away.
    unchecked = site.deploy(project(source), "--no-check", "--slots", 6)
    assert many(unchecked) == list(range(6))


@pytest.mark.on("modal")
def test_a_task_that_needs_the_turn_throughout_gets_more_workers(site, tmp_path, project):
    source = """
@app.post("/rollout")
def rollout(request: dict):
    wait = "echo . >> $0; until [ $(wc -l < $0) -ge $1 ]; do sleep 0.05; done; sleep 0.5"
    subprocess.run(["sh", "-c", wait, request.get("meeting", "trial"), str(request.get("company", 1))])
    return {"reward": 1}
"""
    deployed = site.deploy(project(source), "--concurrency", 2)
    assert "in 2 workers, and wait for each other once the task starts a process" in " ".join(
        deployed.stderr.split()
    )
    assert rewards(together(deployed, tmp_path, count=2)) == [1, 1]


@pytest.mark.on("local", "modal")
def test_a_command_that_crowds_itself_runs_again_with_room(site, tmp_path):
    cores, size = len(os.sched_getaffinity(0)), ()
    if site.platform == "modal":
        cores, size = 1, ("--cpu", 0.5, "--slots", 3, "--concurrency", 3)
    source = """
import uvicorn
@app.post("/rollout")
def rollout(request: dict):
    with open(request["log"], "a") as log:
        print(request["n"], file=log)
    while len(set(Path(request["log"]).read_text().split())) < request["company"]:
        time.sleep(0.02)
    until = time.thread_time() + 0.5
    while time.thread_time() < until:
        pass
    return {"reward": 1}
uvicorn.run(app, port=int(os.environ["PORT"]))
"""
    write_files(tmp_path / "task", {"task.py": APP + source, "requirements.txt": "starlette\nuvicorn"})
    flags = ("--command", "python task.py", "--no-check", "--attempts", 1)
    deployed = site.deploy(tmp_path / "task", *flags, *size)
    if (company := 3 * cores) > 32:
        pytest.skip("too many cores to crowd")
    ids = [deployed.submit(n=n, log=str(tmp_path / "log"), company=company) for n in range(company)]
    assert rewards(map(deployed.wait, ids)) == [1] * company
    logs = site.run("logs", deployed.name, "--on", site.platform).stdout
    assert "does not count: other rollouts kept it from the CPU" in logs


@newest_python
@pytest.mark.on("local")
def test_a_python_command_takes_turns_at_a_fixed_path_or_port(site, tmp_path):
    copy_task("habits", write_files(tmp_path / "task", {"requirements.txt": "fastapi\nuvicorn"}))
    command = "python -m uvicorn habits:app --port $PORT"
    deployed = site.deploy(tmp_path / "task", "--command", command, "--no-check", "--slots", 3)
    places = {"database_at_a_fixed_path": str(tmp_path / "db"), "server_on_a_fixed_port": unused_port()}
    for habit, place in places.items():
        (meeting := tmp_path / habit).mkdir()
        assert rewards(together(deployed, meeting, count=3, habit=habit, place=place)) == [1] * 3


NODE_SERVER = """
import { openSync, readSync, writeSync, closeSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
const kept = process.env.KEPT && openSync(process.env.KEPT, "r+");
createServer(async (request, response) => {
  if (request.method != "POST") return response.writeHead(404).end();
  const file = kept || openSync("large.db", "r+"), byte = Buffer.from([(await json(request)).n]);
  writeSync(file, byte, 0, 1, 0);
  await new Promise((done) => setTimeout(done, 400));
  readSync(file, byte, 0, 1, 0);
  if (!kept) closeSync(file);
  response.end(JSON.stringify({ reward: byte[0] }));
}).listen(process.env.PORT, "127.0.0.1");
"""


@pytest.mark.on("local")
@pytest.mark.parametrize("file", ["too large to copy", "kept open at a fixed path"])
def test_a_file_that_servers_in_any_language_share(site, tmp_path, file):
    size = 20_000_000 if "large" in file else 1
    write_files(tmp_path, {"task/task.mjs": NODE_SERVER, "task/large.db": bytes(size), "kept": "."})
    flags = ("--env", f"KEPT={tmp_path / 'kept'}") if "kept" in file else ()
    deployed = site.deploy(
        tmp_path / "task", "--command", "node task.mjs", "--no-check", "--slots", 4, *flags
    )
    assert many(deployed, 4) == list(range(4))


SHUFFLES = {
    "on first use": "import functools\nrows = functools.cache(lambda: random.sample(range(30), 30))",
    "at import, by the clock": "ROWS = random.Random(time.time()).sample(range(30), 30)\nrows = lambda: ROWS",
}


@pytest.mark.parametrize(
    ("when", "check"),
    [
        pytest.param("on first use", "--no-check", marks=pytest.mark.on("local", "lambda")),
        pytest.param("at import, by the clock", "--check", marks=pytest.mark.on("local", "modal")),
    ],
)
def test_rows_that_differ_between_processes_stop_the_deploy(site, project, when, check):
    stopped = site.run(site.platform, project(SHUFFLES[when] + ROWS), check, "--no-session")
    assert (stopped.returncode, "needs a fixed seed" in stopped.stderr) == (5, True), stopped.stderr


@pytest.mark.on("local", "lambda")
def test_rows_that_have_passed_before_take_one_import_and_others_two(site, project):
    def deploy(edit):
        source = f"print('imported for', {edit!r})\nrows = lambda: range({first}, {first} + 30)\n"
        return site.deploy(project(source + ROWS), "--name", name)

    def imports(edit):
        return site.run("logs", name, "--on", site.platform).stdout.count(f"imported for {edit}")

    name, first = fresh_name(), secrets.randbits(48)
    deploy("new rows")
    deploy("the same rows")
    eventually(lambda: imports("the same rows"))
    assert imports("new rows") >= 2
    assert site.platform != "local" or imports("the same rows") == 1

    shuffled = project(SHUFFLES["at import, by the clock"] + ROWS)
    stopped = site.run(site.platform, shuffled, "--name", name, "--no-session")
    assert (stopped.returncode, "needs a fixed seed" in stopped.stderr) == (5, True), stopped.stderr


@newest_python
@pytest.mark.on("local")
def test_a_generator_with_a_long_seed_keeps_it(site, project):
    source = """
import functools, numpy
SEED = 2**127 + 5
GENERATOR = numpy.random.default_rng(SEED)
rows = functools.cache(lambda: GENERATOR.permutation(30).tolist())
app.get("/expected")(lambda: numpy.random.default_rng(SEED).permutation(30).tolist())
"""
    deployed = site.deploy(project(source + ROWS, **{"requirements.txt": "starlette\nnumpy"}))
    tasks = deployed.http.post("/taskset/tasks", json={"task_ids": [f"train:{n}" for n in range(30)]}).json()
    assert [each["n"] for each in tasks["tasks"]] == deployed.http.get("/expected").json()


READS = {
    "by a name that it works out": 'MODE = os.getenv("JUDGE_" + "mode".upper(), "lenient")',
    "through pydantic-settings": """
from pydantic_settings import BaseSettings
class Settings(BaseSettings, env_prefix="judge_"):
    mode: str = "lenient"
MODE = Settings().mode
""",
}


@pytest.mark.on("local")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_variable_that_was_not_passed_stops_the_deploy(site, project, read):
    source = f'{read}\napp.post("/rollout")(lambda: {{"reward": MODE == "strict"}})'
    task = project(source, **{"requirements.txt": "starlette\npydantic-settings"})
    stopped = site.run("local", task, "--no-session", env={"JUDGE_MODE": "strict"})
    assert stopped.returncode == 5
    assert all(
        flag in " ".join(stopped.stderr.split())
        for flag in ("--secret JUDGE_MODE", "--without-env JUDGE_MODE")
    )


@newest_python
@pytest.mark.on("local")
def test_a_variable_that_only_a_later_row_reads_fails_that_rollout(site, project):
    source = """
@app.post("/rollout")
def rollout(request: dict):
    os.getenv("HOME"), os.getenv("TERM"), os.getenv("SPARED"), os.getenv("NOT_SET_ANYWHERE")
    __import__("getpass").getuser()  # A library's own LNAME is optional.
    return {"reward": "hard" not in request or os.environ.get("JUDGE_MODE", "lenient") == "strict"}
"""
    shell = {"JUDGE_MODE": "strict", "TERM": "xterm", "SPARED": "1", "LNAME": "me"}
    deployed = site.deploy(project(source), "--without-env", "SPARED", env=shell)
    failed = deployed.rollout(hard=True)
    assert (failed["status"], "--secret JUDGE_MODE" in failed["status_detail"]) == ("failed", True)
    assert reward(deployed.rollout()) == 1


@pytest.mark.on("local")
def test_a_rollout_that_a_sleeping_machine_held_up_runs_again(site, tmp_path, project):
    source = """
@app.post("/rollout")
def rollout(request: dict):
    with open(request["log"], "a") as log:
        log.write(".")
    time.sleep(600 if os.path.getsize(request["log"]) == 1 else 0)
    return {"reward": 1}
"""
    deployed = site.deploy(project(source), "--no-check", "--timeout", 10, "--attempts", 1, fresh=True)
    rollout_id = deployed.submit(log=str(tmp_path / "log"))
    eventually((tmp_path / "log").exists)
    (server,) = psutil.Process(deployed.process.pid).children()
    server.send_signal(signal.SIGSTOP)
    time.sleep(11)
    server.send_signal(signal.SIGCONT)
    assert reward(deployed.wait(rollout_id)) == 1
