"""Steps that cannot be skipped, each timed alone in a fresh process, for judging the missed targets."""

import shutil
import sys

from benchmarks.bench import LATENCY_SECONDS, timed
from benchmarks.environments import BOTO3, environment, pins, run, site_packages

TASK, LIBRARIES, ROUND_TRIP = "the task's import", "Typer and pydantic", "round trip"
BOTOCORE, MODAL_SDK, COMPILING = "botocore", "Modal's SDK", "compiling the packages"
BUILD_LIBRARIES = "importing the libraries that a build uses"
STATUS_LIBRARIES = "importing the libraries that `status` uses"
_PROGRAMS = {
    LIBRARIES: "import typer, pydantic\nclass Settings(pydantic.BaseModel): name: str",
    BOTOCORE: "import botocore.session",
    MODAL_SDK: "import modal",
}
_PROGRAMS[BUILD_LIBRARIES] = (
    f"{_PROGRAMS[LIBRARIES]}\n"
    "import asyncio, botocore.exceptions, packaging.requirements, pathspec, platformdirs, rich.console"
)
_PROGRAMS[STATUS_LIBRARIES] = (
    f"{_PROGRAMS[LIBRARIES]}\nimport sys; sys.modules['httpx._main'] = None\n"
    "import asyncio, httpcore, httpx, platformdirs, rich.console, sqlite3"
)
_QUICKLY = "import gc, os; gc.disable()\n{}\nos._exit(0)"


def measure(bench):
    for size in bench.sizes:
        python, folder = environment(*pins(size)) / "bin/python", bench.project(size).parent
        commands = {name: [sys.executable, "-c", _QUICKLY.format(code)] for name, code in _PROGRAMS.items()}
        commands[BOTOCORE][0] = environment(BOTO3) / "bin/python"
        commands[TASK] = [python, "-c", _QUICKLY.format("import task; task.container.fastapi()")]
        for name, command in commands.items():
            least = min(timed(run, *command, cwd=folder) for _ in range(bench.repeats))
            bench.figures.add("floors", size, name, least)
        unused = shutil.ignore_patterns("__pycache__", "tests", "*.so*")
        sources = shutil.copytree(site_packages(python.parents[1]), folder / "sources", ignore=unused)
        seconds = timed(run, python, "-m", "compileall", "-qf", "-j0", sources)
        bench.figures.add("floors", size, COMPILING, seconds)


def parts(figures, result):
    """What each part of a result's floor takes. A measure adds parts of its own under `parts_of`."""
    floors = figures.medians("floors")
    known = {ROUND_TRIP: LATENCY_SECONDS} | floors.get(result.case, floors.get("small", {}))
    known |= figures.medians(parts_of(result.target.measure)).get(result.case, {})
    if not result.target.floor.keys() <= known.keys():
        return {}
    return {
        f"{count} \N{MULTIPLICATION SIGN} {name}" if count > 1 else name: count * known[name]
        for name, count in result.target.floor.items()
    }


def parts_of(measure):
    return f"parts of {measure}"
