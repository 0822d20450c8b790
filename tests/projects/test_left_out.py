"""A task that needs a left-out file stops, however it reaches the file. One that does not is left alone."""

from textwrap import dedent

import pytest

from tests.cli.terminal import running
from tests.support.harness import fresh_name, write_files
from tests.support.tasks import PLAIN_APP, reward

# The code comes with the request, so no reading of the source could have found its paths.
TASK = """
    import ctypes, glob, importlib, os, shutil, sqlite3, subprocess, sys, tempfile
    from pathlib import Path

    HERE = Path(__file__).resolve().parent
    NEIGHBOUR = "beside"
    app.get("/program")(lambda: {"seed_candidate": {"system": "Be right."}})

    def score(code):
        try:
            exec(code, dict(globals()))
        except Exception as error:
            print(repr(error))
            return 0
        return 1

    score(os.environ.get("AT_IMPORT", ""))

    @app.post("/rollout")
    def rollout(request: dict):
        outcome = score(request.get("metadata", {}).get("code", os.environ.get("IN_TRIAL", "")))
        return {"status": "completed", "reward_info": {"outcome_reward": outcome}}
"""
IGNORED = ["gold.json", "gold.db", "rows/b.json", "corpus/a.txt", "generated.py", "colorsys/run.txt"]
IGNORED += ["run.log", "made.txt", "cache.json", "outputs/old.json", "logs/old.log", "emptied/a.json"]
FILES = dict.fromkeys(
    [*IGNORED, ".prompts/a.txt", "array/.shape", "credentials.json", "../beside/a.txt", "waived.txt"], "1"
) | {
    "task.py": PLAIN_APP + dedent(TASK),
    "requirements.txt": "starlette\npython-dotenv",
    ".gitignore": "*.json\n*.db\n*.log\ncorpus\ngenerated.py\ncolorsys\nmade.txt\noutputs\nlogs\nwaived.txt",
    ".env": "MY_API_KEY=1",
    ".venv/pyvenv.cfg": "",
    "rows/a.txt": "1",
    "emptied/.gitignore": "",
    "read.sh": "cat corpus/a.txt",
}
NEEDS = {
    "open('gold' + '.json')": "gold.json",
    "open('gold.json', 'a+').read()": "gold.json",
    "(HERE / 'corpus' / 'a.txt').read_text()": "corpus",
    "assert (HERE / 'gold.json').exists()": "gold.json",
    "assert os.path.isdir('corpus')": "corpus",
    "assert os.access('gold.json', os.R_OK)": "gold.json",
    "os.path.getsize('rows/b.json')": "rows/b.json",
    "[each.read_text() for each in HERE.glob('rows/*.json')]": "rows/b.json",
    "assert glob.glob('corpus/*.txt')": "corpus",
    "list(HERE.rglob('a.txt'))": "",
    "shutil.copytree('rows', tempfile.mkdtemp() + '/rows')": "rows/b.json",
    "sqlite3.connect('gold.db').execute('select * from answers')": "gold.db",
    "sqlite3.connect('file:gold.db?mode=ro', uri=True)": "gold.db",
    "open('.prompts/a.txt')": ".prompts",
    "open(os.path.join('array', '.shape'))": "array/.shape",
    "open('credentials.json')": "credentials.json",
    "open(HERE.parent / NEIGHBOUR / 'a.txt')": "../beside",
    "subprocess.run(['cat', 'gold.json'], check=True)": "gold.json",
    "os.makedirs('logs', exist_ok=True); assert os.listdir('logs')": "logs",
    "os.makedirs('logs/gold', exist_ok=True); assert glob.glob('logs/gold/*')": "logs",
    "open('outputs/new.txt', 'w').close(); open('outputs/old.json')": "outputs",
}
UNSEEN_BY_PYTHON = {
    "os.waitpid(os.fork() or os._exit(os.path.exists('gold.json')), 0)": "gold.json",
    "importlib.import_module('gener' + 'ated')": "generated.py",
    "assert ctypes.CDLL(None).open(b'corpus/a.txt', 0) > 0": "corpus",
    "subprocess.run(['sh', 'read.sh'], check=True)": "corpus",
    "subprocess.run([sys.executable, '-c', 'open(\"gold.json\")'], check=True)": "gold.json",
}
HARMLESS = [
    "import dotenv; dotenv.load_dotenv(HERE / '.env'); dotenv.find_dotenv(usecwd=True)",
    "assert not any(map(os.path.exists, ['waived.txt', 'never.txt', '.git', '.venv']))",
    "assert [each.name for each in HERE.glob('*.sh')] == ['read.sh']",
    "assert sorted(os.listdir('rows')) == ['a.txt', 'b.json']",
    "assert [sorted(names) for _, _, names in os.walk('rows')] == [['a.txt', 'b.json']]",
    "assert [each.read_text() for each in (HERE / 'rows').rglob('*.txt')] == ['1']",
    "assert (HERE / 'corpus').resolve() == HERE / 'corpus'",
    "import colorsys; colorsys.rgb_to_hsv",
    "open('run.log', 'a').write('more'); open('logs/new.log', 'w'); open('emptied/new.txt', 'w')",
    "Path('outputs/1').mkdir(parents=True); Path('outputs/1/a').write_text('1'); os.listdir('outputs/1')",
    "cache = HERE / 'cache.json'; cache.exists() or cache.write_text('2'); assert cache.read_text() == '2'",
    "subprocess.run('echo 2 > made.txt', shell=True); assert open('made.txt').read() == '2\\n'",
    "os.mkdir((folder := tempfile.mkdtemp()) + '/corpus'); shutil.rmtree(folder)",
]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("left-out") / "task", FILES)


@pytest.fixture(scope="module")
def deployed(account, task):
    return account.deploy(task, "--exclude", "waived.txt", "--concurrency", 1)


def run(deployed, code):
    return deployed.wait(deployed.submit(metadata={"code": code}))


@pytest.mark.newest_python
@pytest.mark.parametrize("code", NEEDS | UNSEEN_BY_PYTHON)
def test_a_rollout_that_needs_a_left_out_file_fails_with_the_flag(deployed, code):
    result = run(deployed, code)
    assert result["status"] == "failed", result
    assert f"--include {(NEEDS | UNSEEN_BY_PYTHON)[code]}" in str(result)


@pytest.mark.newest_python
@pytest.mark.parametrize("code", HARMLESS)
def test_a_rollout_that_needs_none_completes(deployed, code):
    assert reward(run(deployed, code)) == 1


@pytest.mark.on("local")
@pytest.mark.parametrize("when", ["AT_IMPORT", "IN_TRIAL"])
def test_the_deploy_stops_if_the_import_or_the_trial_needs_one(site, task, when):
    done = site.run(
        "local", task, "--env", f"{when}=open('gold.json')", "--name", fresh_name(), "--no-session"
    )
    assert done.returncode == 5, done.stderr
    assert "--include gold.json" in " ".join(done.stderr.split())


@pytest.mark.newest_python
@pytest.mark.on("local")
def test_a_walk_over_the_project_passes_hidden_folders_and_the_flag_gives_the_file(site, tmp_path):
    files = {name: FILES[name] for name in ("task.py", "requirements.txt", ".gitignore", ".venv/pyvenv.cfg")}
    write_files(tmp_path, files | dict.fromkeys([".github/ci.yml", "run.log", "corpus/a.txt"], "1"))
    deployed = site.deploy(tmp_path, "--include", "corpus")
    code = "list(os.walk(HERE)); assert [each.read_text() for each in HERE.rglob('a.txt')] == ['1']"
    assert reward(run(deployed, code)) == 1


@pytest.mark.on("local")
def test_a_command_that_needs_one_stops_too(site, tmp_path):
    server = PLAIN_APP + dedent(TASK) + "import uvicorn; uvicorn.run(app, port=int(os.environ['PORT']))"
    files = {
        "server.py": server,
        "requirements.txt": "starlette\nuvicorn",
        ".gitignore": "*.json",
        "a.json": "",
    }
    deployed = site.deploy(write_files(tmp_path, files), "--command", "python server.py")
    assert "--include a.json" in str(run(deployed, "open('a.json')"))
    assert reward(run(deployed, "")) == 1


@pytest.mark.on("local")
def test_a_terminal_offers_what_the_trial_needed(site, task):
    flags = ["--env", "IN_TRIAL=open('gold.json')", "--name", name := fresh_name(), "--no-session"]
    with running(site, "local", task, *flags, terminal=True) as command:
        command.expect("[y/n]")
        command.type("y\n")
        command.expect("http://127.0.0.1")
        assert site.run("down", name, "--on", "local", "--yes").returncode == 0
