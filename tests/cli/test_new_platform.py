"""A platform in a package of its own, of which the core knows nothing."""

import json
import shutil

import pytest

from tests.support.harness import ROOT, write_files

pytestmark = pytest.mark.on("local")

PACKAGE = {
    "shed/__init__.py": "",
    "shed/settings.py": """
        from dataclasses import dataclass

        from synth_deploy.project.platform_settings import PlatformSettings, setting

        @dataclass(frozen=True)
        class ShedSettings(PlatformSettings):
            shelves: int = setting(2, "--shelves N", "Shelves for each worker.", ge=1)
            tools: list[str] = setting([], "--tool NAME", "A tool to hang up.")
            heated: bool = setting(False, "--heated", "Keep it warm.")
            garden: str = setting("front", "--garden NAME", "Whose shed.", scope="account")
    """,
    "shed/platform.py": """
        from synth_deploy_local.platform import LocalPlatform

        class Shed(LocalPlatform):
            name = "shed"

            def planned_resources(self, name, bundle):
                return [f"{self.own.shelves + 0} shelves, {self.own.tools}, {self.own.heated}"]

            def names(self):
                return [f"in-the-{self.own.garden}"]
    """,
    "shed-1.dist-info/METADATA": "Name: shed\nVersion: 1\n",
    "shed-1.dist-info/entry_points.txt": "[synth_deploy.platforms]\nshed = shed.platform:Shed\n",
}


@pytest.fixture
def run(site, tmp_path):
    env = {"PYTHONPATH": str(write_files(tmp_path / "installed", PACKAGE))}
    project = shutil.copytree(ROOT / "templates/starter", tmp_path / "project")
    with (project / "pyproject.toml").open("a") as file:
        file.write('\n[tool.synth-deploy]\nshelves = 3\n[tool.synth-deploy.shed]\ntools = "rake"\n')
    return lambda line: site.run(*line.split(), env=env, cwd=project)


def test_its_settings_come_from_the_file_and_from_flags(run):
    def planned(flags):
        return json.loads(run(f"shed task.py --dry-run --json {flags}").stdout)["resources"]

    assert planned("") == ["3 shelves, ['rake'], False"]
    assert planned("--shelves 5 --tool hoe --tool saw --heated") == ["5 shelves, ['hoe', 'saw'], True"]
    refused = run("shed task.py --dry-run --shelves 0")
    assert refused.returncode == 2 and "'shelves'" in refused.stderr


def test_its_flags_are_in_its_own_help_only(run):
    assert "Shelves for each worker. Default: 2." in run("shed --help").stdout
    assert "--shelves" not in run("local --help").stdout


def test_another_platform_passes_over_its_keys_and_refuses_its_flags(run):
    assert run("local task.py --dry-run").returncode == 0
    assert "no effect on local" in run("local task.py --dry-run --shelves 5").stderr


def test_the_operations_take_its_account_flags(run):
    assert json.loads(run("ls --on shed --garden back --json").stdout)[0]["name"] == "in-the-back"
