"""Showing or cancelling one rollout."""

import json
import re

from synth_deploy.common.errors import PlatformError, UsageError
from synth_deploy.contract.client import TaskClient, TaskError, UnreachableError, rollout_route
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.limits import ROLLOUT_ID_PATTERN
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.operations.rollouts.reader import RolloutReader
from synth_deploy.platform.base import ServedBy
from synth_deploy.runtime.rollouts.records import End, Job, Record

_PATIENCE_SECONDS = 15


def read_result(deployment: BaseDeployment, rollout_id: str) -> Json:
    """Return a rollout's result or, while it is open, its state."""
    # The store comes first, since it outlasts the server, as it does after Ctrl-C.
    return _stored(deployment, End, rollout_id) or _ask(deployment, rollout_id, rollout_route(rollout_id))


def read_request(deployment: BaseDeployment, rollout_id: str) -> Json:
    """Return a rollout's request, or an empty one if it has expired."""
    return _stored(deployment, Job, rollout_id)


def cancel_rollout(deployment: BaseDeployment, rollout_id: str) -> Json:
    """Terminate a rollout and return its state. One that has already ended is left as it is."""
    return _ask(deployment, rollout_id, f"{rollout_route(rollout_id)}/terminate", {})


def _stored(deployment: BaseDeployment, kind: type[Record], rollout_id: str) -> Json:
    """Read a rollout's request or result from the store. Return an empty one if it is not there."""
    reader = RolloutReader.of(deployment)
    if not (re.fullmatch(ROLLOUT_ID_PATTERN, rollout_id) and (record := reader.record(kind, rollout_id))):
        return {}
    ((_, body),) = reader.with_bodies([record])
    return dict(json.loads(body or b"{}"))


def _ask(deployment: BaseDeployment, rollout_id: str, route: str, body: Json | None = None) -> Json:
    """Call a rollout's route on the deployment's URL, and turn a failure into an error with a remedy."""
    name, remedy = deployment.name, "Deploy it again to bring it up."
    unknown = UsageError(
        f"{name} has no rollout {rollout_id!r}.", hint=f"List them: synth-deploy rollouts {name}"
    )
    if not re.fullmatch(ROLLOUT_ID_PATTERN, rollout_id):
        raise unknown
    if deployment.platform.served_by(name) is ServedBy.NOBODY:
        raise PlatformError(f"{name} is stopped.", hint=remedy)
    try:
        with TaskClient(deployment.url, deployment.token, patience=_PATIENCE_SECONDS) as client:
            if (answer := client.send(route, body)).status_code == 404:
                raise unknown
            return client.json(answer, route)
    except TaskError as error:
        hint = remedy if isinstance(error, UnreachableError) else error.hint
        raise PlatformError(error.message, detail=error.detail, hint=hint) from None
