"""A rollout in the container contract: its request, the `policy` in it, and its result."""

import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from synth_deploy.contract.json_values import Json, section, too_deep
from synth_deploy.contract.limits import ROLLOUT_ID_PATTERN, RefusalError

OPEN_STATUSES = ("queued", "pending", "running")
END_STATUSES = ("completed", "failed", "cancelled", "terminated")
DETAIL_CHARACTERS = 6000
OWN_PROVIDER, OWN_MODEL = "task", "own"
"""As a policy or a proposer, `task/own` stands for whatever a DSPy or gepa script has chosen."""
_CREDENTIAL_FIELD = re.compile(r"(.*_)?api_?key|(access|bearer)_?token|authorization|secret_?key")
_ENDPOINT_FIELD = re.compile(r"(.*_)?(base_?url|inference_url|api_base|url|endpoint)")
_WORD_BREAK = re.compile(r"-|(?<=[a-z0-9])(?=[A-Z])")


def checked_id(rollout_id: object, status: int = 422) -> str:
    """Return a rollout id, or refuse the request with `status` if the id is not valid."""
    if not isinstance(rollout_id, str) or not re.fullmatch(ROLLOUT_ID_PATTERN, rollout_id):
        raise RefusalError(
            status,
            "A rollout_id is a string of 1 to 200 letters, digits or _.:@=+~- "
            "that starts with a letter, a digit or _.",
        )
    return rollout_id


def task_name(task_info: Json) -> str:
    """Return the task's own id, from its answer to `/task_info`."""
    return str(section(task_info, "task").get("task_id", "task"))


def rollout_request(task: str, row: Json, candidate: Json, policy: Json) -> Json:
    """Build the request that scores a candidate on a row. `row` holds the fields that name the row."""
    return {
        "submission_mode": "async",
        "task_id": task,
        **row,
        "candidate": candidate,
        "candidate_overlay": {"candidate": candidate, "metadata": {}},
        "policy": policy,
        "metadata": {},
    }


def credential_fields(policy: Any) -> list[str]:
    """Return the names of the fields in a request's `policy` that hold a key."""
    return [name for name, _ in _fields(policy, _CREDENTIAL_FIELD)]


def policy_in(body: bytes) -> Any:
    """Return the `policy` in a request's body, or None. Refuse a body that is too nested to parse.

    Invalid UTF-8 and huge integers are accepted. The task's own parser may accept them too, and a policy
    that we skipped would then reach the task unchecked.
    """
    try:
        return json.loads(body.decode(json.detect_encoding(body), "replace"), parse_int=float)["policy"]
    except RecursionError:
        raise too_deep() from None
    except (ValueError, LookupError, TypeError):
        return None


def model_endpoints(policy: Any) -> set[str]:
    """Return the URLs in a request's `policy`. The task would send its owner's model key to them."""
    return {str(value).rstrip("/") or "/" for _, value in _fields(policy, _ENDPOINT_FIELD)}


def _fields(value: Any, pattern: re.Pattern[str]) -> Iterator[tuple[str, Any]]:
    """Yield the non-empty fields at any depth whose names match, in snake, kebab or camel case."""
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), dict):
            for name, field in each.items():
                if field and pattern.fullmatch(_WORD_BREAK.sub("_", name.strip()).lower()):
                    yield name, field
            pending.extend(each.values())
        elif isinstance(each, list):
            pending.extend(each)


def reward_of(result: Json) -> float | None:
    """Return a result's reward, wherever the contract allows it, or None if it is not a finite number."""
    places = (
        (section(result, "reward_info"), "outcome_reward"),
        (result, "reward"),
        (section(result, "summary"), "outcome_reward"),
        (section(result, "summary"), "reward"),
    )
    reward = next((place[name] for place, name in places if name in place), None)
    if isinstance(reward, bool):
        return float(reward)
    return reward if isinstance(reward, int | float) and abs(reward) <= sys.float_info.max else None


def seconds_of(result: Json) -> float | None:
    """Return how long a deployment's task worked on a result. None for any other server's result."""
    return _number(section(result, "synth_deploy").get("seconds"))


def objectives_of(result: Json) -> dict[str, float | None]:
    """Return a result's objectives, from wherever tasks put them. One that is no finite number is None."""
    scores = result.get("objective_scores")
    named = section(section(result, "reward_info"), "outcome_objectives") | section(
        result, "objective_scores"
    )
    for each in scores if isinstance(scores, list) else []:
        if isinstance(each, dict) and (name := each.get("objective") or each.get("name")):
            named[str(name)] = each.get("value", each.get("score"))
    return {name: _number(value) for name, value in named.items()}


def _number(value: Any) -> float | None:
    """Read a finite number, also from text: a `Container` sends numpy's numbers and booleans as text."""
    try:
        number = float(value == "True" if value in ("True", "False") else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
