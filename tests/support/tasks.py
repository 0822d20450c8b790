"""The tasks in tests/tasks, and ways to see what they did."""

import shutil
from contextlib import suppress

import psutil

from tests.support.harness import ROOT

SECRET = "sk-do-not-show-4f9a"
TICKETS = ROOT / "tests/tasks/tickets/task.py"
# The start of a task's source. Its `app` has FastAPI's two decorators, and imports in a fifth of the time.
PLAIN_APP = """
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse

def routes_for(method):
    def add(path, answer):
        async def endpoint(call):
            body = [await call.json()] if answer.__code__.co_argcount else []
            return JSONResponse(await run_in_threadpool(answer, *body))
        app.add_route(path, endpoint, [method])
    return lambda path: lambda answer: add(path, answer)

app = Starlette()
app.get, app.post = routes_for("GET"), routes_for("POST")
"""
# For a task's source. It proves that two processes run rollouts at once, however slowly they start.
MEET = """
import os, pathlib, time

def meet_another_process(request):
    if meeting := request.get("meeting"):
        with open(meeting, "a") as file:
            print(os.getpid(), file=file)
        while len(set(pathlib.Path(meeting).read_text().split())) < 2:
            time.sleep(0.05)
"""


def copy_task(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder / shutil.copy(ROOT / "tests/tasks" / f"{name}.py", folder / f"{name}.py")


def reward(result):
    assert result["status"] == "completed", result
    return result["reward_info"]["outcome_reward"]


def ledger_pids(ledger):
    """One for each time that the probe's callback was entered."""
    return [int(pid) for pid in ledger.read_text().split()] if ledger.exists() else []


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def tagged_processes(tag):
    return [each.pid for each in psutil.process_iter(["cmdline"]) if tag in (each.info["cmdline"] or ())]
