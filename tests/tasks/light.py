"""For tests of deploying, which import their task many times: it starts much sooner than a Container."""

import asyncio
import os

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


def program(_):
    return JSONResponse({"program_id": "light", "seed_candidate": {"system": "Be right."}})


async def rollout(call):
    request = await call.json()
    orders = request.get("metadata", {})
    if "ledger" in orders:
        with open(orders["ledger"], "a") as ledger:
            print(os.getpid(), file=ledger)
    if "print" in orders:
        print(orders["print"])
    await asyncio.sleep(orders.get("sleep", 0))
    while "until" in orders and not os.path.exists(orders["until"]):
        await asyncio.sleep(0.05)
    reward = {"outcome_reward": orders.get("reward", 1)}
    summary = {"edition": os.environ.get("EDITION")}
    return JSONResponse({"status": "completed", "reward_info": reward, "summary": summary})


def mirror(call):
    return JSONResponse({"headers": dict(call.headers), "path": call.scope["path"]})


posted = [Route("/rollout", rollout, methods=["POST"]), Route("/mirror/{rest}", mirror, methods=["POST"])]
app = Starlette(routes=[Route("/program", program), *posted])
