"""What the tests in this folder share."""

from pathlib import Path

from tests.support.harness import write_files

SOURCE = Path(__file__).with_name("probe_task.py").read_text()


def write_probe(folder, files=None, dependencies=(), more=""):
    pyproject = f"""
        [project]
        name = "probe"
        version = "1"
        requires-python = ">=3.11"
        dependencies = {["starlette", *dependencies]}
        {more}
    """
    return write_files(folder, {"task.py": SOURCE, "pyproject.toml": pyproject, **(files or {})}) / "task.py"


def edit(task, edition):
    task.write_text(SOURCE.replace('"first"', repr(edition)))


def objects_of(site, name):
    return [each for each in site.stand_in.objects() if name in each]


def with_sdk(site, code):
    """Do something in the same workspace by hand."""
    done = site.run_script(write_files(site.home, {"by_hand.py": f"import modal\n{code}"}) / "by_hand.py")
    assert done.returncode == 0, done.stderr


def secret(result, name):
    return bytes.fromhex(result["seen"]["hex"][name]).decode()
