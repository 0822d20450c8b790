"""A deployed task finds what it would find under `uv run`."""

from textwrap import dedent

import pytest

from tests.packaging.samples import wheel
from tests.support.harness import write_files
from tests.support.tasks import PLAIN_APP

TASK = """
    import pickle, subprocess, sys, sysconfig
    from pathlib import Path

    class Grader:
        score = 7

    GRADER = pickle.loads(Path("grader.pickle").read_bytes())
    app.get("/program")(lambda: {"seed_candidate": {"system": "Be right."}})
    app.post("/rollout")(lambda: {"status": "completed", "reward_info": {"outcome_reward": 1}})

    @app.get("/seen")
    def seen():
        beside, scripts = Path(sys.executable).parent, Path(sysconfig.get_path("scripts"))
        commands = [[beside / "judge"], [scripts / "judge"], [sys.executable, beside / "judge"]]
        return {
            "scripts": [subprocess.check_output([*each, "a b"], env={}, text=True) for each in commands],
            "data": Path(sys.prefix, "share/judge/template.txt").read_text(),
            "headers": [each.name for each in Path(sys.prefix, "include").glob("*/judge.h")],
            "pickled": GRADER().score,
        }

    if __name__ == "__main__":
        sys.exit("The main block ran.")
"""
JUDGE = {
    "judge.py": "import sys\ndef main(): print(sys.argv[1:])",
    "judge-1.0.dist-info/entry_points.txt": "[console_scripts]\njudge = judge:main\n",
    "judge-1.0.data/data/share/judge/template.txt": "template",
    "judge-1.0.data/headers/judge.h": "",
}


@pytest.fixture(scope="module")
def seen(account, tmp_path_factory):
    task = tmp_path_factory.mktemp("environment")
    wheel(task / "vendor", "judge", files=JUDGE)
    files = {"task.py": PLAIN_APP + dedent(TASK), "requirements.txt": "-f vendor\njudge\nstarlette"}
    write_files(task, files | {"grader.pickle": b"c__main__\nGrader\n."})
    return account.deploy(task).http.get("/seen").raise_for_status().json()


def test_scripts_are_beside_the_interpreter(seen):
    assert seen["scripts"] == ["['a b']\n"] * 3


def test_data_and_headers_are_under_the_prefix(seen):
    assert (seen["data"], seen["headers"]) == ("template", ["judge.h"])


def test_a_pickle_may_name_a_class_of_main(seen):
    assert seen["pickled"] == 7
