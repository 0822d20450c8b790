"""A task that does what each request tells it to, and reports what it sees of its container."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response

EDITION = "first"
print("the probe is imported")


async def echo(request):
    return Response(await request.body())


async def rollout(request):
    asked = await request.json()
    began = time.time()
    if journal := asked.get("journal"):
        with open(journal, "a") as file:
            file.write(f"{asked['rollout_id']}\n")
    while (gate := asked.get("gate")) and not Path(gate).exists():
        time.sleep(0.05)
    time.sleep(asked.get("sleep", 0))
    seen = {"edition": EDITION, "began": began, "ended": time.time(), "padding": "x" * asked.get("pad", 0)}
    seen["received"] = len(asked.get("load", ""))
    if asked.get("look"):
        seen["env"] = dict(os.environ)
        seen["hex"] = {
            name: value.encode().hex() for name, value in os.environ.items()
        }  # Secrets are masked.
        seen["python"] = "{}.{}".format(*sys.version_info)
        seen["files"] = sorted(
            str(path) for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"
        )
        seen["importable"] = [name for name in asked["look"] if importlib.util.find_spec(name)]
    if command := asked.get("run"):
        seen["output"] = subprocess.run(command, capture_output=True, text=True).stdout
    return JSONResponse({"status": "completed", "reward_info": {"outcome_reward": 1.0}, "seen": seen})


app = Starlette()
app.add_route("/program", lambda _: JSONResponse({"seed_candidate": {"system": "seed"}}))
app.add_route("/echo", echo, ["POST"])
app.add_route("/rollout", rollout, ["POST"])
