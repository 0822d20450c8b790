"""The names, places and sizes that the deployer and the containers agree on."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import modal

from synth_deploy.contract.limits import START_SECONDS
from synth_deploy.runtime.deployment import Revision

PREFIX = "synth-deploy-"
VARIABLE_PREFIX = "SYNTH_DEPLOY_"
NAME_VARIABLE = f"{VARIABLE_PREFIX}NAME"
PACKAGES_VARIABLE = f"{VARIABLE_PREFIX}PACKAGES"
WARM_VARIABLE = f"{VARIABLE_PREFIX}WARM_APP"
CORES_VARIABLE = f"{VARIABLE_PREFIX}CORES"
DEPLOY_ID_VARIABLE = f"{VARIABLE_PREFIX}DEPLOY_ID"
DEPLOY_ID_HEADER = "x-synth-gateway"
_SECRETS_VARIABLE = f"{VARIABLE_PREFIX}SECRETS_"
_LONGEST_SECRET_VALUE = 32_768


@dataclass(frozen=True)
class Names:
    """The names of a deployment's objects. Its own name has no dot, so none can pass for another's."""

    deployment: str

    @classmethod
    def from_environment(cls) -> Self:
        return cls(os.environ[NAME_VARIABLE])

    @property
    def base(self) -> str:
        """The name of the gateway's app, the Volume, and the Dict of rollout records."""
        return PREFIX + self.deployment

    @property
    def blobs(self) -> str:
        """The name of the Dict of large bodies and sessions."""
        return self.part("blobs")

    @property
    def leases(self) -> str:
        return self.part("leases")

    def part(self, suffix: str) -> str:
        """The name of another of the deployment's objects."""
        return f"{self.base}.{suffix}"

    def secret(self, secrets_id: str) -> str:
        """The name of the Secret with this version of the task's secrets."""
        return self.part(f"v{secrets_id}")

    def includes(self, name: str | None) -> bool:
        """Whether an object with this name would belong to the deployment."""
        return (name or "").partition(".")[0] == self.base


@dataclass(frozen=True)
class Location:
    """Where one revision's worker and files are: the content of `Revision.placement`."""

    app: str
    app_id: str
    """Tells an app from an earlier one of the same name."""
    secret: str
    archives: str
    """Paths on the Volume, separated by spaces."""
    warm: str


def pack_secrets(secrets: Mapping[str, str]) -> dict[str, str]:
    """Secrets as variables with our own names, so that a task's MODAL_TOKEN_ID cannot steer the worker."""
    text = json.dumps(dict(secrets))
    starts = range(0, len(text), _LONGEST_SECRET_VALUE)
    return {f"{_SECRETS_VARIABLE}{n}": text[at : at + _LONGEST_SECRET_VALUE] for n, at in enumerate(starts)}


def own_secrets() -> dict[str, str]:
    """The task's secrets, from the Secret that this container was given."""
    count = sum(name.startswith(_SECRETS_VARIABLE) for name in os.environ)
    text = "".join(os.environ[f"{_SECRETS_VARIABLE}{n}"] for n in range(count))
    return dict(json.loads(text or "{}"))


Function: TypeAlias = "modal.Function[..., Any, Any]"

LONGEST_INPUT_SECONDS = 86_400
# Around each attempt: a lost worker's lease, the backoff, the task's import and storing the result.
ATTEMPT_OVERHEAD_SECONDS = START_SECONDS + 120


@dataclass(frozen=True)
class WorkerVariant:
    """A worker app with a revision's slots, containers and timeout.

    Revisions that differ only in their code have equal variants, and so share warm containers.
    """

    app: str
    app_id: str
    slots: int
    workers: int
    timeout: int

    @classmethod
    def of(cls, revision: Revision) -> Self:
        """The variant that runs a provisioned revision."""
        location = Location(**revision.placement)
        seconds = math.ceil(revision.attempts * (revision.timeout + ATTEMPT_OVERHEAD_SECONDS))
        timeout = min(seconds, LONGEST_INPUT_SECONDS)
        return cls(location.app, location.app_id, revision.slots, revision.workers, timeout)

    def rollouts(self) -> Function:
        """The function that runs rollouts, capped by Modal at slots x workers. A new size needs no deploy."""
        function = modal.Function.from_name(self.app, "rollouts").with_concurrency(max_inputs=self.slots)
        return function.with_options(max_containers=self.workers, timeout=self.timeout)

    def calls(self) -> Function:
        """The function that answers direct calls."""
        return modal.Function.from_name(self.app, "calls")
