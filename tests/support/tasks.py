"""The tasks in tests/tasks, and ways to see what they did."""

import shutil
from contextlib import suppress

import psutil

from tests.support.harness import ROOT

SECRET = "sk-do-not-show-4f9a"
TICKETS = ROOT / "tests/tasks/tickets/task.py"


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
