"""`serve` and `deploy`, called from scripts as their users write them."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.cli.terminal import running
from tests.support.harness import ROOT, fresh_name, write_files

local = pytest.mark.on("local")
STARTER = (ROOT / "templates/starter/task.py").read_text()
TASK = """
import os
import sys

import httpx
from synth_containers import Container

import synth_deploy
from config import BONUS

SCORE = int(os.environ.get("SCORE", 1))
PROGRAM = {"seed_candidate": {"system": os.environ.get("SEED", "Go.")}}


def make(extra=0):
    made = Container("scripted")
    made.program(lambda: PROGRAM)
    made.rollout(lambda request: {"rollout_id": request["rollout_id"], "reward": SCORE + extra + sum(BONUS)})
    return made


def show(handle):
    result = httpx.post(f"{handle.connection().url}/rollout", json={"submission_mode": "sync"}, timeout=100)
    print(result.json()["reward_info"]["outcome_reward"])

"""
MODULE = TASK + "container = make()\n"
FILES = {
    "mytask.py": MODULE,
    "config.py": "BONUS = []",
    "drawn.py": f"{TASK}import random\ncontainer = make(random.randrange(10**6) - 1)",
}
FIRST = "import synth_deploy\nimport mytask\nfrom mytask import container, show\n"
SERVE = 'with synth_deploy.serve(container, on="local") as handle: show(handle)'
GUARD = 'if __name__ == "__main__":\n    '
# Stands for whatever a script does that no worker should do again.
ONLY_HERE = 'assert os.environ["ONLY_HERE"]'


def run_script(site, folder, source, *arguments, env=None, fresh=False):
    write_files(folder, FILES | {"script.py": source})
    env = {"ONLY_HERE": "1"} | (env or {})
    return site.run_script(
        folder / "script.py", *arguments, imports=["synth_containers", "pydantic.v1"], env=env, fresh=fresh
    )


def listed(site):
    return json.loads(site.run("ls", "--on", site.platform, "--json").stdout)


@pytest.mark.on("local", "lambda")
def test_serve_replaces_container_serve(site, tmp_path):
    ending = f"""
        if __name__ == "__main__":
            import httpx, synth_containers, synth_deploy

            with synth_deploy.serve(container, on={site.platform!r}) as handle:
                assert isinstance(handle.connection(), synth_containers.ContainerConnection)
                missing = set(dir(synth_containers.ContainerHandle(url="x"))) - set(dir(handle))
                assert not [name for name in missing if not name.startswith("_")]
                assert handle.health()["status"] == "ok"
                assert isinstance(handle.logs(), str)
                assert handle.url.rpartition("/")[2] not in repr(handle)
                print(httpx.get(handle.connection().url + "/taskset", timeout=60).json()["splits"]["test"])
            handle.down()
    """
    result = run_script(site, tmp_path, STARTER + textwrap.dedent(ending), fresh=True)
    assert (result.returncode, result.stdout) == (0, "12\n"), result.stderr
    assert listed(site) == []


SCRIPTS = {
    "no guard": (f"{MODULE}{SERVE}", "1"),
    "guard is not run again": (f"{MODULE}{GUARD}{ONLY_HERE}\n    {SERVE}", "1"),
    "main() is not run again": (f"{MODULE}def main():\n    {ONLY_HERE}\n    {SERVE}\n{GUARD}main()", "1"),
    "imported": (f"{FIRST}import os\n{ONLY_HERE}\n{SERVE}", "1"),
    "an app": (f"{TASK}container = make().fastapi()\n{GUARD}{SERVE}", "1"),
    "a path": (f"{FIRST}container = mytask.__file__\n{SERVE}", "1"),
    "made in the guard": (f"{TASK}{GUARD}container = make(1)\n    {SERVE}", "2"),
    "made from arguments": (
        f"{TASK}def main():\n    container = make(int(sys.argv[1]))\n    {SERVE}\nmain()",
        "8",
    ),
    "global set in the guard": (f"{MODULE}{GUARD}SCORE = 5\n    {SERVE}", "5"),
    "global set by a helper": (
        f"{MODULE}def tune():\n    global SCORE\n    SCORE = 6\n{GUARD}tune()\n    {SERVE}",
        "6",
    ),
    "global set in main()": (
        f"{MODULE}def main():\n    global SCORE\n    SCORE = 3\n    {SERVE}\n{GUARD}main()",
        "3",
    ),
    "variable set before the import": (f"import os\nos.environ['SCORE'] = '2'\n{FIRST}{SERVE}", "2"),
    "variable given a default": (f"import os\nos.environ.setdefault('SCORE', '2')\n{FIRST}{SERVE}", "2"),
    "variable set by a helper's helper": (
        "from os import environ\ndef inner(): environ['SCORE'] = '3'\ndef outer(): inner()\nouter()\n"
        f"{FIRST}{SERVE}",
        "3",
    ),
    "another module changed": (f"import config\n{FIRST}config.BONUS.append(3)\n{SERVE}", "4"),
    "changed under another name in main()": (
        f"{FIRST}def main():\n    from config import BONUS as b\n    b.append(4)\n    {SERVE}\n{GUARD}main()",
        "5",
    ),
    "seeded before the import": (
        f"import random, synth_deploy\nrandom.seed(1)\nfrom drawn import container, show\n{SERVE}",
        "140891",
    ),
    "imported and changed": (f"{FIRST}mytask.SCORE = 9\n{SERVE}", "9"),
    "imported and completed": (
        f"{FIRST}@container.rollout\ndef own(request):\n    return {{'reward': 4}}\n{SERVE}",
        "4",
    ),
}


@local
@pytest.mark.parametrize("case", SCRIPTS)
def test_the_deployed_task_is_the_one_that_the_script_holds(site, tmp_path, case):
    source, score = SCRIPTS[case]
    result = run_script(site, tmp_path, source, "7")
    assert (result.returncode, result.stdout.strip()) == (0, score), result.stderr


@local
def test_a_script_serves_one_module_level_task_after_another(site, tmp_path):
    ask = "print(httpx.post(handle.url + '/rollout', json={'submission_mode': 'sync'}, timeout=99).text)"
    calls = [f"with synth_deploy.serve({name}, on='local') as handle: {ask}" for name in ("easy", "hard")]
    result = run_script(
        site, tmp_path, f"{TASK}easy = make(1)\nhard = make(2)\n{GUARD}" + "\n    ".join(calls)
    )
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [2, 3], result.stderr


@local
@pytest.mark.parametrize(
    "source",
    [
        f"{TASK}for container in (make(0), make(1)):\n    {SERVE}",
        f"{MODULE}{GUARD}for _ in range(2):\n        {SERVE}\n        SCORE += 1",
    ],
    ids=["built", "changed"],
)
def test_a_second_task_made_on_the_way_is_refused(site, tmp_path, source):
    result = run_script(site, tmp_path, source)
    assert result.stdout == "1\n"
    assert "UsageError: Only the first task" in result.stderr


@local
def test_a_seed_prompt_that_holds_a_secret_is_the_same_task(site, tmp_path):
    serve = SERVE.replace('on="local"', 'on="local", secrets=["SEED"]')
    result = run_script(site, tmp_path, f"{MODULE}{GUARD}{serve}", env={"SEED": "0f8e2a77c1d94b35aa"})
    assert result.stdout.split() == ["1"], result.stderr


@local
def test_a_task_that_depends_on_a_variable_left_behind_is_refused(site, tmp_path):
    result = run_script(site, tmp_path, f"{MODULE}{GUARD}{SERVE}", env={"SEED": "Mine."})
    assert "CheckError" in result.stderr and "--secret SEED" in result.stderr
    without = SERVE.replace('on="local"', 'on="local", without_env=["SEED"]')
    result = run_script(site, tmp_path, f"{MODULE}{GUARD}{without}", env={"SEED": "Mine."})
    assert "CheckError" in result.stderr and "seed_candidate differs" in result.stderr
    assert listed(site) == []


@local
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("serve(__import__('synth_containers').Container('x'), on='local')", "module-level variable"),
        ("serve({}, on='local')", "A dict is not a task"),
        ("serve('mytask.py', on='local', timeot=3)", "Did you mean 'timeout'?"),
        ("serve('mytask.py', on='modal', warm=1)", "no warm workers"),
    ],
)
def test_mistakes_raise_usage_errors(site, tmp_path, call, words):
    write_files(tmp_path, FILES)
    command = [sys.executable, "-c", f"import synth_deploy; synth_deploy.{call}"]
    stderr = subprocess.run(command, env=site.env, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "UsageError" in stderr and words in stderr


@local
@pytest.mark.parametrize(
    "ending",
    [
        'with synth_deploy.serve(container, on="local"): 1 / 0',
        'synth_deploy.serve(container, on="local"); 1 / 0',
    ],
)
def test_an_exception_cleans_up(site, tmp_path, ending):
    assert "ZeroDivisionError" in run_script(site, tmp_path, FIRST + ending).stderr
    assert listed(site) == []


@pytest.mark.on("local", "lambda")
@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=local), signal.SIGKILL])
def test_a_signal_cleans_up_or_ls_marks_what_is_left(site, tmp_path, how):
    waiting = (
        f'with synth_deploy.serve(container, on="{site.platform}"): print("up", flush=True); time.sleep(300)'
    )
    write_files(tmp_path, FILES | {"script.py": f"import time\n{FIRST}{waiting}"})
    with running(site, tmp_path / "script.py", program=sys.executable) as script:
        script.expect("\nup\n")
        (entry,) = listed(site)
        assert entry["state"] == "temporary"
        assert script.finish(how) != 0
    if how == signal.SIGKILL:
        assert listed(site) == [entry | {"state": "left over"}]
        assert site.run("down", entry["name"], "--on", site.platform, "--yes").returncode == 0
    assert listed(site) == []


@local
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_arrives_during_a_finalizer_still_counts(site, tmp_path, how):
    source = f"""
        import signal, time

        class Garbage:
            def __del__(self):
                signal.raise_signal({how.value})

        with synth_deploy.serve(container, on="local"):
            Garbage()
            time.sleep(20)
            print("went on")
    """
    result = run_script(site, tmp_path, FIRST + textwrap.dedent(source), fresh=True)
    assert (result.returncode, result.stdout) == (-how if how == signal.SIGINT else 128 + how, "")
    assert listed(site) == []


@pytest.mark.on("local", "modal")
def test_deploy_lasts_and_serve_leaves_it_alone(site, tmp_path):
    name = fresh_name()
    source = f"""
        import synth_deploy

        options = dict(on={site.platform!r}, name={name!r}, quiet=True)
        deployment = synth_deploy.deploy({str(ROOT / "templates/starter/task.py")!r}, **options)
        print(deployment.url, deployment.token)
        synth_deploy.serve(__file__.replace("script.py", "mytask.py"), **options).down()
    """
    try:
        result = run_script(site, tmp_path, source, fresh=True)
        assert (result.returncode, result.stderr) == (0, "")
        url, token = result.stdout.split()
        assert [(each["name"], each["state"], each["url"]) for each in listed(site)] == [(name, "live", url)]
        assert site.run("doctor", url, "--token-env", "T", env={"T": token}).returncode == 0
        assert json.loads(site.run("status", name, "--on", site.platform, "--json").stdout)["session_id"]
    finally:
        site.run("down", name, "--on", site.platform, "--yes")


@local
def test_a_script_that_is_run_again_says_so_and_its_arguments_are_secret(site, tmp_path):
    ending = """
        if __name__ == "__main__":
            print(len(PROGRAM))
            SCORE = len(sys.argv[2])
            with synth_deploy.serve(container, on="local") as handle:
                show(handle)
                print(handle.deployment.record().encode())
    """
    result = run_script(site, tmp_path, MODULE + textwrap.dedent(ending), "--api-key", "key-4f9a")
    assert result.stdout.split()[:2] == ["1", "8"], result.stderr
    assert "Every worker runs script.py again" in result.stderr
    assert "secret_names" in result.stdout and "key-4f9a" not in result.stdout
