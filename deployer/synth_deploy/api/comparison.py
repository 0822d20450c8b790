"""Whether a deployment serves the same task as the `Container` that its program holds.

The platform makes the task again from source, without this process's environment variables or state.
"""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from synth_deploy.api.deployment import Deployment
from synth_deploy.common.errors import CheckError
from synth_deploy.contract.pseudonyms import PSEUDONYM

_COMPARED = {"/program": "seed_candidate", "/taskset": "splits"}


def check_same_task(task: Any, deployment: Deployment) -> None:
    if not hasattr(task, "fastapi"):  # A bare app may need its lifespan to have run.
        return
    # In a thread, since the caller may have an event loop running.
    with ThreadPoolExecutor(1) as pool:
        here = pool.submit(asyncio.run, _answers(task.fastapi())).result()
    with deployment.client() as client:
        for route, expected in here.items():
            reply = client.get(route)
            if reply.is_success and not _is_same(expected, found := reply.json().get(_COMPARED[route])):
                raise CheckError(
                    f"The deployed task is not the one in this program: its {_COMPARED[route]} differs.",
                    # Not the program's own, which may hold a secret that we were never given.
                    detail=f"The deployed one has: {found!r:.300}",
                    hint="Pass the variables that it reads with env= or secrets=. "
                    "If it differs from run to run by design, pass check=False.",
                )


def _is_same(here: Any, deployed: Any) -> bool:
    """A pseudonym stands for whatever is in its place here."""
    around = PSEUDONYM.split(json.dumps(deployed, sort_keys=True))[::2]
    pattern = ".+?".join(map(re.escape, around))
    return here == deployed or bool(re.fullmatch(pattern, json.dumps(here, sort_keys=True)))


async def _answers(app: Any) -> dict[str, Any]:
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://task") as client:
        replies = {route: await client.get(route) for route in _COMPARED}
    return {route: reply.json().get(_COMPARED[route]) for route, reply in replies.items() if reply.is_success}
