"""A deployment keeps its settings, and belongs to one project."""

import json
import shutil
import subprocess

import pytest

from tests.support.harness import Site, fresh_name, write_files
from tests.support.tasks import reward

TASK = """
    import os
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    def rollout(request):
        seen = {name: os.environ.get(name) for name in ("ROWS", "JUDGE_KEY", "OTHER_KEY", "FILED")}
        summary = {name: value[::-1] for name, value in seen.items() if value}  # Secrets are masked.
        return JSONResponse({"reward": 1, "summary": summary})

    app = Starlette(routes=[Route("/rollout", rollout, methods=["POST"])])
"""
PYPROJECT = (
    '[project]\nname = "{}"\nversion = "1"\ndependencies = ["starlette", "uvicorn"]\n[tool.synth-deploy]\n'
)


def project(folder, name="echo", settings=""):
    files = {"gepa_task.py": TASK, "pyproject.toml": PYPROJECT.format(name) + settings}
    return write_files(folder, files) / "gepa_task.py"


def seen(deployed):
    result = deployed.rollout()
    assert reward(result) == 1
    return {name: value[::-1] for name, value in result["summary"].items()}


def settings(site, name):
    return json.loads(site.run("status", name, "--on", site.platform, "--json").stdout)["settings"]


def test_flags_variables_and_secrets_stay_from_another_machine(site, tmp_path):
    task = project(tmp_path / "here")
    keys = write_files(task.parent, {"keys.txt": "FILED=from-the-file\n"}) / "keys.txt"
    flags = ("--concurrency", 2, "--max-rollouts", 60, "--env", "ROWS=20", "--secret", "JUDGE_KEY")
    first = site.deploy(task, *flags, "--env-file", keys, "--no-check", env={"JUDGE_KEY": "the-judge-key"})

    other = site if site.platform == "local" else Site(site.platform, tmp_path / "home", site.stand_in)
    shell = {"OTHER_KEY": "the-other-key", "JUDGE_KEY": "a-colleagues-key"}
    flags = ("--name", first.name, "--secret", "OTHER_KEY", "--no-check")
    second = other.deploy(project(tmp_path / "there"), *flags, env=shell)
    second.process.wait()
    assert seen(second) == {
        "ROWS": "20",
        "JUDGE_KEY": "the-judge-key",
        "OTHER_KEY": "the-other-key",
        "FILED": "from-the-file",
    }
    assert (
        "Kept: concurrency 2, env-files keys.txt, max-rollouts 60, ROWS=20, FILED (secret)" in second.stderr
    )
    assert "Changed: OTHER_KEY (secret)." in second.stderr and "add: --secret JUDGE_KEY" in second.stderr
    status = other.run("status", first.name, "--on", site.platform).stdout
    assert "2 at once" in status and "JUDGE_KEY (secret)" in status
    assert "the-judge-key" not in status + second.stderr
    assert ("Files that the task writes do not last" in second.stderr) == (site.platform != "local")
    second.stop()


@pytest.mark.on("local")
def test_settings_change_by_the_file_by_flags_and_by_a_rollback(site, tmp_path):
    task = project(tmp_path, settings='timeout = 50\nattempts = 2\nsecrets = ["JUDGE_KEY"]')
    shell = {"JUDGE_KEY": "the-judge-key", "OTHER_KEY": "the-other-key"}
    flags = ("--timeout", 60, "--attempts", 1, "--max-rollouts", 60, "--env", "ROWS=20")
    name = site.deploy(task, *flags, "--without-env", "OTHER_KEY", env=shell).name

    def again(*flags, env=None):
        return site.deploy(task, "--name", name, *flags, env=env)

    project(tmp_path, settings='timeout = 70\nattempts = 2\nsecrets = ["JUDGE_KEY"]')
    # The task reads both variables of this shell: one is kept, and it is to go without the other.
    edited = again("--unset", "max-rollouts", env={"OTHER_KEY": "the-other-key", "ROWS": "5"})
    assert "Changed: timeout 70 (was timeout 60).\nRemoved: max-rollouts 60." in edited.stderr
    kept = {"timeout": 70, "attempts": 1, "env": {"ROWS": "20"}, "secrets": ["JUDGE_KEY"]}
    assert settings(site, name) == kept | {"without_env": ["OTHER_KEY"]}

    changed = again("--secret", "OTHER_KEY", "--without-env", "ROWS", env={"OTHER_KEY": "the-other-key"})
    assert seen(changed) == shell
    planned = json.loads(site.run("local", task, "--name", name, "--dry-run", "--json").stdout)
    assert planned["secrets"] == ["JUDGE_KEY", "OTHER_KEY"]

    assert seen(again("--reset", env={"JUDGE_KEY": "a-new-key"})) == {"JUDGE_KEY": "a-new-key"}
    assert settings(site, name) == {"timeout": 70, "attempts": 2, "secrets": ["JUDGE_KEY"]}
    site.run("rollback", name, "--on", "local")
    assert settings(site, name)["secrets"] == ["JUDGE_KEY", "OTHER_KEY"]
    assert "--without-env" in site.run("local", task, "--unset", "ROWS").stderr


@pytest.mark.on("local")
def test_a_file_of_variables_that_is_given_again_counts_as_it_is_now(site, tmp_path):
    task, keys = project(tmp_path), tmp_path / "keys.txt"
    keys.write_text("FILED=from-the-file\n")
    flags = ("--env-file", keys, "--no-check")
    first = site.deploy(task, *flags, "--secret", "JUDGE_KEY", env={"JUDGE_KEY": "the-old-key"})
    keys.write_text("JUDGE_KEY=the-new-key\n")
    assert seen(site.deploy(task, "--name", first.name, *flags)) == {"JUDGE_KEY": "the-new-key"}
    planned = json.loads(site.run("local", task, "--name", first.name, "--dry-run", "--json").stdout)
    assert "keys.txt" not in [each["path"] for each in planned["files"]]


@pytest.mark.on("local")
def test_a_command_and_a_gepa_config_are_kept(site, tmp_path):
    name = fresh_name()
    task = project(tmp_path, settings=f'name = "{name}"')
    command = "ROWS=20 JUDGE_KEY=$JUDGE_KEY python gepa_task.py"
    serve = """
        import os, uvicorn, gepa_task
        uvicorn.run(gepa_task.app, port=int(os.environ["PORT"]))
    """
    write_files(
        tmp_path, {"gepa.toml": f'[container]\ncommand = ["sh", "-c", "{command}"]', "serve.py": serve}
    )
    flags = ("--name", name, "--command", "python serve.py", "--gepa-config", tmp_path / "gepa.toml")
    first = site.deploy(task.parent, *flags, "--no-check", env={"JUDGE_KEY": "the-judge-key"})
    again = site.run("local", task.parent, "--no-check", "--no-session", "--json", fresh=True)
    assert "ROWS=20, JUDGE_KEY (secret)" in again.stderr
    assert json.loads(again.stdout)["revision"] == first.revision  # Its id covers the secrets' values.

    (tmp_path / "gepa.toml").unlink()
    assert "--unset gepa-config" in site.run("local", task.parent).stderr


@pytest.mark.on("local")
def test_only_the_same_project_updates_a_deployment(site, tmp_path):
    def git(*arguments):
        who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        subprocess.run(["git", *who, *arguments], cwd=tmp_path / "one", check=True, capture_output=True)

    name = fresh_name()
    task = project(tmp_path / "one/a", settings=f'name = "{name}"')
    neighbour = shutil.copytree(task.parent, tmp_path / "one/b") / task.name
    for command in ("init", "add .", "commit -m first", "clone . ../clone"):
        git(*command.split())
    first = site.deploy(task, "--name", name, "--no-check", "--env", "ROWS=20")

    def deploy(task, *flags):
        return site.run("local", task, "--no-check", "--no-session", *flags)

    for other in (neighbour, project(tmp_path / "two", "another", f'name = "{name}"')):
        refused = deploy(other)
        assert (
            refused.returncode == 2 and str(task.parent) in refused.stderr and "--replace" in refused.stderr
        )
    assert deploy(tmp_path / "clone/a" / task.name).returncode == 0
    assert deploy(other, "--replace", "--reset").returncode == 0
    assert seen(first) == {}
    assert deploy(task).returncode == 2
