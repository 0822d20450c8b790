"""The worker's half of a deploy's check: what the task says of itself, and the request for its trial."""

import hashlib
import json

from synth_deploy.common.retries import Tries
from synth_deploy.contract.json_values import Json, answered_object, section
from synth_deploy.contract.rollouts import rollout_request, task_name
from synth_deploy.contract.routes import DESCRIBED, ROWS
from synth_deploy.contract.rows import counted, first_row_query
from synth_deploy.runtime.messages import Request, Response
from synth_deploy.runtime.worker.dialects import Send

_LOADING_SECONDS = 90


class BadAnswerError(Exception):
    """The task's answer on a route fails the check."""

    def __init__(self, route: str, answer: Response) -> None:
        if route == "/health":
            message = "The task did not start."
        elif answer.status == 200:
            message = f"The task's answer to {route} is not a valid JSON object."
        else:
            message = f"The task answered {route} with {answer.status}."
        super().__init__(message)
        self.report = {"message": message, "body": answer.body.decode(errors="replace")}


async def descriptions(call: Send) -> Json:
    """Return the task's answers on the routes that describe it, less the routes that it lacks."""
    if (health := await _once_loaded(call, Request("GET", "/health"))).status not in (200, 404):
        raise BadAnswerError("/health", health)
    answers = {route: await _once_loaded(call, Request("GET", route)) for route in DESCRIBED}
    return {
        route: _json_in(answer, route) for route, answer in answers.items() if not 300 <= answer.status < 500
    }


async def trial_request(call: Send, answers: Json, policy: Json) -> Json:
    """Build the request that runs the seed prompt on the task's first row."""
    row: Json = {"split": "train", "seed": 0}
    if "/taskset" in answers:
        query = first_row_query(answers["/taskset"])
        (task_id,) = query["task_ids"] = query["task_ids"] or [f"{query['split']}:0"]
        answer = await _once_loaded(call, Request.post(ROWS[0], query))
        (first,) = counted(_json_in(answer, ROWS[0]), "tasks", 1)
        row = {"task": {"task_id": task_id, "split": query["split"], **first}}
    seed_prompt = section(answers, "/program", "seed_candidate")
    return rollout_request(task_name(section(answers, "/task_info")), row, seed_prompt, policy)


def field_digests(rows: dict[str, Json]) -> dict[str, str]:
    """Return, for each field of these rows, a digest of its values."""

    def digest(name: str) -> str:
        values = {task_id: row.get(name) for task_id, row in rows.items()}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]

    return {name: digest(name) for name in {name for row in rows.values() for name in row}}


async def _once_loaded(call: Send, request: Request) -> Response:
    """Send a request, and again while the task answers 503, as a server does that is still loading."""
    async for _ in Tries(_LOADING_SECONDS):
        if (answer := await call(request)).status != 503:
            return answer
    raise BadAnswerError(request.path, answer)


def _json_in(answer: Response, route: str) -> Json:
    """Return the JSON object in a successful answer."""
    if answer.status == 200 and (value := answered_object(answer.body)) is not None:
        return value
    raise BadAnswerError(route, answer)
