"""The two kinds of Modal app: a deployment's gateway, and a worker for each environment of its task.

A worker's app holds no code of the task, so an edit needs no deploy, and a new environment is deployed
beside the old one without disturbing the rollouts that run there.
"""

import hashlib
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import modal
from modal.exception import ImageBuildError, NotFoundError

from synth_deploy.contract.limits import CALL_SECONDS, START_SECONDS
from synth_deploy.packaging.dependencies.resolver import Dependencies
from synth_deploy.packaging.source_files import files_digest, runtime_files
from synth_deploy.platform.base import Release
from synth_deploy_modal.deploying.images import BaseImage, gateway_image, gateway_requirement, worker_image
from synth_deploy_modal.deploying.ownership import OWNER_TAG, DeploymentObjects
from synth_deploy_modal.runtime import gateway, worker
from synth_deploy_modal.runtime.errors import build_failure, retry_refused
from synth_deploy_modal.runtime.layout import (
    CORES_VARIABLE,
    DEPLOY_ID_VARIABLE,
    LONGEST_INPUT_SECONDS,
    NAME_VARIABLE,
    WARM_VARIABLE,
    Function,
    Names,
    own_secrets,
    pack_secrets,
)
from synth_deploy_modal.settings import ModalSettings

BUILD_TAG = "synth-deploy-build"

GATEWAY_INPUTS = 500
GATEWAY_IDLE_SECONDS = 300
RUNNER_MEMORY_MB = 512
RUNNER_IDLE_SECONDS = 10
# For an error, as in an outage of the store. Modal itself repeats a call whose container was lost.
RUNNER_RETRIES = modal.Retries(max_retries=10, initial_delay=5)
CALL_INPUTS = 64
WORKER_IDLE_SECONDS = 120


def _fingerprint(*parts: object) -> str:
    """A short hash of our runtime's files and these parts."""
    everything = (files_digest(runtime_files("synth_deploy_modal")), *parts)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class GatewayApp:
    """The app with the gateway and the runner. `deploy_id` tells this deploy's containers from older ones."""

    names: Names
    deploy_id: str = field(default_factory=lambda: os.urandom(8).hex())

    @property
    def tags(self) -> dict[str, str]:
        """The tags of an app that is ours, has this release's code and has been seen to start."""
        return {OWNER_TAG: self.names.deployment, BUILD_TAG: _fingerprint(gateway_requirement())}

    def function(self) -> Function:
        return modal.Function.from_name(self.names.base, "gateway")

    def url(self) -> str:
        return self.function().get_web_url() or ""

    def deploy(self) -> modal.App:
        """Deploy the app. The caller sets its `tags` once it starts; until then each deploy replaces it."""
        app = DeploymentObjects(self.names).new_app(self.names.base)
        image = gateway_image()
        app.function(
            image=image,
            memory=RUNNER_MEMORY_MB,
            timeout=LONGEST_INPUT_SECONDS,
            scaledown_window=RUNNER_IDLE_SECONDS,
            retries=RUNNER_RETRIES,
        )(gateway.runner)
        app.function(
            image=image,
            env={NAME_VARIABLE: self.names.deployment, DEPLOY_ID_VARIABLE: self.deploy_id},
            timeout=int(gateway.TIMING.sync_limit) + 300,
            scaledown_window=GATEWAY_IDLE_SECONDS,
            # A preemption can fail the polls that it holds, and one failed poll ends an optimizer's run.
            nonpreemptible=True,
        )(modal.concurrent(max_inputs=GATEWAY_INPUTS)(modal.asgi_app()(gateway.gateway)))
        return retry_refused(app.deploy)


@dataclass(frozen=True)
class WorkerApp:
    """A worker's app. Its name is a hash of its image, size and secrets."""

    names: Names
    name: str
    secret: str
    """The name of its Secret; empty if the task has none."""
    base: BaseImage
    size: dict[str, Any]
    warm: bool
    dependencies: Dependencies
    secrets: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, release: Release, settings: ModalSettings) -> "WorkerApp":
        names, bundle = Names(release.name), release.bundle
        base, warm = BaseImage.of(bundle, settings), bool(settings.warm)
        size = {"cpu": settings.cpu, "memory": settings.memory, "gpu": settings.gpu}
        secrets_id = release.revision.secrets_id
        name = names.part(_fingerprint(base, size, warm, bundle.dependencies.digest, secrets_id))
        secret = names.secret(secrets_id) if release.secrets else ""
        return cls(names, name, secret, base, size, warm, bundle.dependencies, dict(release.secrets))

    def deploy(self) -> modal.App:
        """Make the task's Secret, build the image and deploy the app."""
        if self.secret:
            modal.Secret.objects.create(self.secret, pack_secrets(self.secrets), allow_existing=True)
        try:
            return self._deploy_on(self.base)
        except ImageBuildError as first:
            if not self.base.adds_python:
                raise
            # Older builders cannot add Python to an image that has one in /usr/local, nor tell us first.
            try:
                return self._deploy_on(replace(self.base, adds_python=False))
            except ImageBuildError as second:
                had_python = "/usr/local/bin/python': File exists" in build_failure(first)
                raise (second if had_python else first) from None

    def _deploy_on(self, base: BaseImage) -> modal.App:
        """Deploy the app on this base image."""
        app = DeploymentObjects(self.names).new_app(self.name)
        cores = math.ceil(2 * self.size["cpu"])  # Modal sells physical cores, and Linux counts each as two.
        env: dict[str, str | None] = {NAME_VARIABLE: self.names.deployment, CORES_VARIABLE: str(cores)}
        declare = partial(
            app.function,
            image=worker_image(base, self.dependencies),
            secrets=[modal.Secret.from_name(self.secret)] if self.secret else [],
            scaledown_window=WORKER_IDLE_SECONDS,
            **self.size,
        )
        # Rollouts run on variants of this function, which `WorkerVariant` sizes.
        declare(env=env | {WARM_VARIABLE: self.name if self.warm else None})(worker.rollouts)
        declare(env=env, timeout=START_SECONDS + CALL_SECONDS + 30, max_containers=1)(
            modal.concurrent(max_inputs=CALL_INPUTS)(worker.calls)
        )
        return retry_refused(app.deploy)


def read_secret(names: Names, name: str) -> dict[str, str]:
    """Read a Secret back. Modal shows one only to a container, so a small app runs for one call."""
    with suppress(NotFoundError):
        secret = modal.Secret.from_name(name).hydrate()
        app = DeploymentObjects(names).new_app(names.part("secrets"))
        reader = app.function(image=gateway_image(), secrets=[secret], timeout=START_SECONDS)(own_secrets)
        retry_refused(app.deploy)
        try:
            return dict(reader.remote())
        finally:
            app.stop()
    return {}
