"""Each module can be the first that a process imports, so no import works only in a lucky order."""

import subprocess
import sys

from tests.support.harness import clean_environment

PACKAGES = ("synth_deploy", "synth_deploy_local", "synth_deploy_modal", "synth_deploy_lambda")
# A fork has none of our modules, and is spared loading the libraries again.
IMPORT_EACH = """
import gc, importlib, importlib.util, os, pathlib, sys, traceback
import asyncio, boto3, fastapi, httpx, jinja2, modal, pydantic, rich.console, tomlkit, typer, uvicorn
import dotenv, httpx_sse, packaging.requirements, packaging.tags, pathspec, platformdirs, sqlite3, statistics

gc.disable()
for package in sys.argv[1:]:
    root = pathlib.Path(importlib.util.find_spec(package).origin).parent
    for file in sorted(root.rglob("*.py")):
        name = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        if name.endswith("__main__"):
            continue
        if not os.fork():
            try:
                importlib.import_module(name)
                print(name, flush=True)
            except BaseException as error:
                if "lambda-own-stack.md" not in str(error):  # Lambda's handlers then read their settings.
                    print(name, traceback.format_exc(), file=sys.stderr, flush=True)
            os._exit(0)
        os.wait()
"""


def test_each_module_imports_in_a_fresh_interpreter():
    command = [sys.executable, "-c", IMPORT_EACH, *PACKAGES]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert {name.partition(".")[0] for name in done.stdout.split()} == set(PACKAGES)
