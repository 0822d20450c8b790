"""A task whose rollouts do what their request says, and report what they saw."""

import os
import subprocess
import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response

VERSION = "first"


async def rollout(call):
    return JSONResponse(await run_in_threadpool(obey, await call.json()))


def obey(request):
    started = time.time()
    if marker := request.get("touch"):
        Path(marker).open("a").close()  # Appending does not take the worker's turn.
    while (gate := request.get("until")) and not Path(gate).exists():
        time.sleep(min(0.05 + (time.time() - started) / 10, 0.5))  # Dozens may be waiting.
    ballast = b"x" * (request.get("megabytes", 0) << 20)
    time.sleep(request.get("sleep", 0))
    del ballast
    command = request.get("run")
    return {
        "status": "completed",
        "reward_info": {"outcome_reward": 1.0},
        "version": VERSION,
        "span": [started, time.time()],
        "env": dict(os.environ),
        "output": command and subprocess.run(command, shell=True, capture_output=True, text=True).stdout,
    }


async def repeat(call):
    time.sleep(float(call.query_params.get("sleep", 0)))
    content = await call.body() * int(call.query_params.get("times", 1))
    return Response(content, media_type="image/png", headers={"x-target": call.scope["raw_path"].decode()})


app = Starlette()
app.add_route("/program", lambda _: JSONResponse({"seed_candidate": {"system": "Answer."}}))
app.add_route("/rollout", rollout, ["POST"])
app.add_route("/repeat/{name:path}", repeat, ["POST"])
