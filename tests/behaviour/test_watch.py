"""`--watch`, which deploys each save."""

import json
import shutil
import signal
import subprocess
import threading

import psutil
import pytest

from tests.support import model
from tests.support.harness import Deployed, Site, eventually, fresh_name, write_files
from tests.support.tasks import TICKETS, copy_task, ledger_pids

local = pytest.mark.on("local")
WATCHING = "until Ctrl-C"
REFUSED = "This deploy failed"


class Watched(Deployed):
    """A deployment whose command goes on running, with its output in the task's own folder."""

    def __init__(self, site, task, *flags, name=None, **options):
        name, self._lines = name or fresh_name(), task.with_name("deploys.jsonl")
        tee = subprocess.Popen(["tee", self._lines], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with tee.stdin, open(errors := task.with_name("watch.log"), "w") as stderr:
            streams = {"stdout": tee.stdin.fileno(), "stderr": stderr.fileno()}
            command = (site.platform, task, "--watch", "--json", "--name", name, *flags)
            process = site.start(*command, **streams, **options)
        process.stdout, self._tee = tee.stdout, tee
        super().__init__(site, process, name, errors)
        site.deployed.append(self)
        eventually(lambda: WATCHING in self.stderr or process.poll() is not None, 400)
        assert process.poll() is None, self.stderr
        self.connect(json.loads(tee.stdout.readline()))

    @property
    def deploys(self):
        return [json.loads(line) for line in self._lines.read_text().splitlines()]

    def edition(self):
        return self.rollout()["summary"]["edition"]

    def await_deploy(self, count):
        eventually(lambda: len(self.deploys) >= count, 200)
        assert len(self.deploys) == count, self.stderr

    def await_refusal(self, count):
        eventually(lambda: self.stderr.count(REFUSED) >= count, 200)

    def stop(self, how=signal.SIGINT):
        super().stop(how)
        self._tee.wait()


@pytest.fixture
def task(tmp_path):
    return copy_task("light", tmp_path / "my task")


def save(task, edition, more=""):
    """Save by renaming, as many editors do."""
    source = task.read_text().partition("\n# Edited")[0]
    source += f"\n# Edited\nos.environ['EDITION'] = {edition!r}\n{more}\n"
    (write_files(task.parents[1], {"saving": source}) / "saving").replace(task)


def test_each_save_is_deployed_and_a_broken_one_changes_nothing(site, task, tmp_path):
    watched = Watched(site, task, "--no-session")
    save(task, "second")
    watched.await_deploy(2)
    assert watched.edition() == "second"

    save(task, "third", "raise ValueError('half-typed')")
    watched.await_refusal(1)
    assert "half-typed" in watched.stderr
    assert watched.edition() == "second"

    # The idle watch holds no lock, and goes on with what a colleague has set.
    colleague = Site(site.platform, tmp_path / "other", site.stand_in) if site.stand_in else site
    save(theirs := copy_task("light", tmp_path / "theirs"), "theirs")
    done = colleague.run(site.platform, theirs, "--name", watched.name, "--no-session", "--env", "THEIRS=1")
    assert done.returncode == 0, done.stderr
    save(task, "fourth", "os.environ['EDITION'] += os.environ['THEIRS']")
    watched.await_deploy(3)
    assert watched.edition() == "fourth1"
    assert {(each["url"], each["token"]) for each in watched.deploys} == {(watched.url, watched.token)}
    assert len({each["revision"] for each in watched.deploys}) == 3

    watched.process.send_signal(signal.SIGINT)
    assert watched.process.wait(60) == 0
    if site.platform != "local":
        assert f"{watched.name} is still up" in watched.stderr
        assert watched.edition() == "fourth1"


@local
def test_a_save_leaves_the_secrets_that_a_colleague_has_changed(site, task, tmp_path):
    def own_file(edited):
        return write_files(tmp_path / "keys", {"own.env": f"FILED=old\nEDITED={edited}"}) / "own.env"

    names = ("FLAGGED", "DECLARED", "FILED", "EDITED")
    show = f"os.environ['EDITION'] += str([os.environ[name][::-1] for name in {names}])"
    write_files(task.parent, {"pyproject.toml": '[tool.synth-deploy]\nsecrets = ["DECLARED"]'})
    flags = ("--no-session", "--secret", "FLAGGED", "--secret", "DECLARED", "--env-file", own_file("old"))
    watched = Watched(site, task, *flags, env={"FLAGGED": "old", "DECLARED": "old"})

    theirs = write_files(tmp_path, {"theirs.env": "FILED=new\nEDITED=new"}) / "theirs.env"
    env = {"FLAGGED": "new", "DECLARED": "new"}
    done = site.run("local", task, "--name", watched.name, *flags[:-1], theirs, env=env)
    assert done.returncode == 0, done.stderr
    for count, edition in enumerate(("second", "third"), 2):
        save(task, edition, show)
        watched.await_deploy(count)
        assert watched.edition() == f"{edition}{['wen'] * 4}"
    assert "has changed the secret FLAGGED" in watched.stderr

    own_file("mine")
    watched.await_deploy(4)
    assert watched.edition() == f"third{['wen', 'wen', 'wen', 'enim']}"


@local
@pytest.mark.parametrize("naming", ["--base-url=", "--env=OPENAI_BASE_URL="])
def test_a_save_never_takes_a_colleagues_key_to_another_endpoint(site, task, naming):
    def flags(who):
        endpoint = f"{naming}http://127.0.0.1:9/{who}"
        return "--no-session", "--no-check", "--model=openai/m", "--secret=OPENAI_API_KEY", endpoint

    watched = Watched(site, task, *flags("mine"), env={"OPENAI_API_KEY": "mine"})
    done = site.run("local", task, "--name", watched.name, *flags("theirs"), env={"OPENAI_API_KEY": "theirs"})
    assert done.returncode == 0, done.stderr
    save(task, "", "os.environ['EDITION'] += os.environ['OPENAI_API_KEY'][::-1]")
    watched.await_deploy(2)
    assert watched.edition() == "enim"


@local
def test_a_save_during_a_deploy_is_not_lost_and_only_what_ships_counts(site, task, tmp_path):
    ledger, go = tmp_path / "imports", tmp_path / "go"
    write_files(task.parent, {".gitignore": "*.tmp", "data/notes.txt": "one"})
    watched = Watched(site, task, "--no-session")
    held = f"print(os.getpid(), file=open({str(ledger)!r}, 'a'), flush=True)\n"
    held += f"while not os.path.exists({str(go)!r}): __import__('time').sleep(0.05)"
    save(task, "slow", held)
    eventually(lambda: ledger_pids(ledger))
    save(task, "skipped")
    save(task, "latest")
    go.touch()
    watched.await_deploy(3)
    assert watched.edition() == "latest"

    write_files(task.parent, dict.fromkeys(("scratch.tmp", ".hidden", "light.py~", "#light.py#"), "left out"))
    (task.parent / "data/notes.txt").touch()
    write_files(task.parent, {"pyproject.toml": "[tool.synth-deploy"})
    watched.await_refusal(1)
    assert len(watched.deploys) == 3
    task.with_name("pyproject.toml").unlink()
    watched.await_deploy(4)

    write_files(task.parent, {"long.log": watched.token + "." * 100_000})
    preview = json.loads(site.run("local", task, "--dry-run", "--json").stdout)
    assert {each["path"] for each in preview["files"]} >= {"light.py", "watch.log"}
    unwanted = {"light.py~", "#light.py#", "deploys.jsonl", "long.log"}  # The last two hold the token.
    assert not unwanted & {each["path"] for each in preview["files"]}

    save(task, "", "os.environ['EDITION'] = open('new/deep/edition.txt').read()")
    watched.await_refusal(2)
    (task.parent / "new/deep").mkdir(parents=True)
    for edition in ("from a new folder", "edited there"):
        write_files(task.parent, {"new/deep/edition.txt": edition})
        eventually(lambda edition=edition: watched.edition() == edition)

    # A tool may replace the whole folder.
    save(copy := shutil.copytree(task.parent, tmp_path / "copy") / task.name, "replaced")
    for name in ("watch.log", "deploys.jsonl"):
        copy.with_name(name).unlink()
        copy.with_name(name).hardlink_to(task.with_name(name))
    task.parent.rename(tmp_path / "old")
    copy.parent.rename(task.parent)
    eventually(lambda: watched.edition() == "replaced")


@local
def test_saves_share_one_session_and_leave_a_live_one_its_task(site, tmp_path):
    task = write_files(tmp_path / "task", {"task.py": "import os\n" + TICKETS.read_text()}) / "task.py"
    released = threading.Event()
    with model.running(lambda question: released.wait(300) and question) as proposer:
        watched = Watched(site, task, env=proposer.env)
        save(task, "second")
        watched.await_deploy(2)
        first, second = (each["session"] for each in watched.deploys)
        assert first == second and first["status"] == "pending"

        assert site.run("session", "resume", watched.name, env=proposer.env).returncode == 0
        save(task, "third")
        watched.await_refusal(1)
        assert "A session is optimizing" in watched.stderr and len(watched.deploys) == 2
        assert site.run("session", "cancel", watched.name).returncode == 0
        released.set()
    save(task, "third")  # The same again, which asks for a retry.
    watched.await_deploy(3)
    assert watched.deploys[2]["session"]["status"] == "pending"


@pytest.mark.on("lambda")
def test_a_save_does_not_bring_back_a_deployment_that_was_removed(site, task):
    watched = Watched(site, task, "--no-session", "--no-check")
    assert site.run("down", watched.name, "--on", site.platform, "--yes").returncode == 0
    save(task, "second")
    assert watched.process.wait(200) == 0
    assert f"{watched.name} was removed" in watched.stderr and REFUSED not in watched.stderr
    assert watched.name not in site.run("ls", "--on", site.platform).stdout


@pytest.mark.on("modal")
@pytest.mark.loopback
def test_a_long_watch_keeps_its_secrets_and_logs_and_undoes_no_other_command(site, task):
    first, cloud = (
        site.deploy(task, "--secret", "MY_KEY", env={"MY_KEY": "only-in-that-shell"}),
        site.stand_in,
    )
    watched = Watched(site, task, "--no-session", name=first.name)
    cloud.options.refusals["AppList"] = 1  # Only the logs ask for this between saves.
    eventually(lambda: "rate limit" in watched.stderr)
    assert site.run("token", first.name, "--on", "modal", "--rotate").returncode == 0

    apps = cloud.counts["AppPublish"]
    save(task, "", "os.environ['EDITION'] = str(os.environ['MY_KEY'].endswith('that-shell'))")
    watched.await_deploy(2)
    assert cloud.counts["AppPublish"] == apps  # It takes an app to read a Secret back.
    assert first.http.get("/program").status_code == 401
    watched.http.headers["authorization"] = f"Bearer {watched.deploys[1]['token']}"
    assert watched.edition() == "True"
    eventually(lambda: watched.rollout(metadata={"print": "logs go on"}) and "logs go on" in watched.stderr)

    assert site.run("down", first.name, "--on", "modal", "--yes").returncode == 0
    save(task, "third")
    assert watched.process.wait(200) == 0
    assert not [each for each in cloud.contents() if first.name in each]


@local
def test_many_saves_leave_no_pile_of_revisions_or_descriptors(site, task):
    watched = Watched(site, task, "--no-session")
    for count in range(2, 31):
        save(task, str(count))
        watched.await_deploy(count)
    status = json.loads(site.run("status", watched.name, "--on", "local", "--json").stdout)
    assert len(status["revisions"]) < 15
    eventually(lambda: psutil.Process(watched.process.pid).num_fds() < 50)
