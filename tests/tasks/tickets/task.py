"""Scores as the starter task does, and starts much sooner than a Container. Tests may redefine `rollout`."""

import re

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route

SEED_PROMPT = 'Route each support ticket to a team. Send "refund" to billing.'
TEAMS = {"refund": "billing", "password": "accounts", "parcel": "shipping", "crash": "engineering"}
TICKETS = {
    split: [(topic, f"{opening} the {topic}.") for opening in openings for topic in TEAMS]
    for split, openings in {
        "train": ("I write about", "Nobody has seen to", "Please look into"),
        "test": ("Here is more on", "I am still waiting to hear of", "Who handles"),
    }.items()
}


def row(task_id):
    split, index = task_id.split(":")
    topic, ticket = TICKETS[split][int(index)]
    return {"task_id": task_id, "split": split, "topic": topic, "ticket": ticket}


def score(request):
    topic = (task := row(request["task"]["task_id"]))["topic"]
    rules = dict(re.findall(r'send "?(\w+)"? to (\w+)', request["candidate"]["system"].lower()))
    is_right = rules.get(topic) == TEAMS[topic]
    feedback = "Correct." if is_right else f'The prompt lacks this rule: Send "{topic}" to {TEAMS[topic]}.'
    return {
        "reward": float(is_right),
        "actionable_side_info": {"ticket": task["ticket"], "feedback": feedback},
    }


def rollout(request):
    return score(request)


def posted(path, answer):
    async def endpoint(call):
        return JSONResponse(await run_in_threadpool(answer, await call.json()))

    return Route(path, endpoint, methods=["POST"])


app = Starlette(
    routes=[
        Route("/program", lambda _: JSONResponse({"seed_candidate": {"system": SEED_PROMPT}})),
        Route("/taskset", lambda _: JSONResponse({"splits": {name: len(TICKETS[name]) for name in TICKETS}})),
        posted("/taskset/tasks", lambda query: {"tasks": [row(each) for each in query["task_ids"]]}),
        posted("/rollout", lambda request: rollout(request)),
    ]
)
