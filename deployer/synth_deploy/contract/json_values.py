"""Reading JSON that others wrote."""

import json
import math
from collections.abc import Callable
from typing import Any

from synth_deploy.contract.limits import MAX_NESTING, RefusalError

Json = dict[str, Any]


def section(parent: Json, *names: str) -> Json:
    """Return the object at a path of names, or an empty one if anything else is there."""
    for name in names:
        value = parent.get(name)
        parent = value if isinstance(value, dict) else {}
    return parent


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Return a copy of a JSON value with `change` applied to every string, field names included."""
    if isinstance(value, dict):
        return {change(name): map_strings(change, each) for name, each in value.items()}
    if isinstance(value, list):
        return [map_strings(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def json_object(body: bytes) -> dict[str, Any]:
    """Parse a request's body. Refuse it unless it is an object with finite numbers and limited nesting."""
    try:
        request = json.loads(body, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise RefusalError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(request, dict):
        raise RefusalError(422, "The body must be a JSON object.")
    if is_too_deep(request, MAX_NESTING):
        raise too_deep()
    return request


def parse_answer(body: bytes | str) -> Any:
    """Parse a server's JSON. NaN and the infinities are read as None, since stored JSON cannot hold them."""

    def finite_or_none(text: str) -> float | None:
        return number if math.isfinite(number := float(text)) else None

    return json.loads(body, parse_constant=finite_or_none, parse_float=finite_or_none)


def answered_object(body: bytes | str) -> Json | None:
    """Return the JSON object in a server's answer, or None if it holds anything else."""
    try:
        value = parse_answer(body)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def is_too_deep(value: Any, limit: int) -> bool:
    """Whether a JSON object or list is nested more than `limit` levels deep."""
    level = [value]
    for _ in range(limit):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return False
    return True


def _finite(text: str) -> float:
    """Parse a JSON number, rejecting NaN and the infinities."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def too_deep() -> RefusalError:
    """Return the refusal for a body that is nested too deeply."""
    return RefusalError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
