"""The first step of a deploy: a project becomes a bundle, and a revision that names it."""

import hmac
import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from synth_deploy.common.reporter import Reporter
from synth_deploy.contract.rollouts import model_endpoints
from synth_deploy.deploying.withheld import withheld_variables
from synth_deploy.packaging.bundle import Bundle, package
from synth_deploy.packaging.source_files import files_digest, runtime_files
from synth_deploy.platform.base import Platform, Release
from synth_deploy.project.credential_patterns import is_secret_variable
from synth_deploy.project.project import Project
from synth_deploy.project.task_variables import read_variables
from synth_deploy.runtime.deployment import Revision, digest
from synth_deploy.runtime.slot.model_names import MODEL_KEY, host_of

_RUN_SETTINGS = {"concurrency", "slots", "timeout", "attempts"}


@dataclass(frozen=True, repr=False)
class Packaged:
    """A release that was built before its deploy began, with the arguments that `build_release` had."""

    platform: Platform
    """It is connected already."""
    project: Project
    salt: str
    release: Release
    passed: Mapping[str, str]
    """The secrets that the watch has deployed already, with the values that it read for them."""


def build_release(platform: Platform, project: Project, reporter: Reporter, salt: str) -> Release:
    """Package the project and make its revision. Without a `salt`, the secrets' values are left out."""
    variables = read_variables(project)
    secrets = variables.secrets if salt else dict.fromkeys(variables.secrets, "")
    with reporter.step(f"Packaging {project.name}"):
        bundle = package(project, platform.target(project), reporter, platform.check_size)
        platform.planned_resources(project.name, bundle)
    return Release(project.name, _revision(platform, bundle, variables.env, secrets, salt), bundle, secrets)


def secrets_id(secrets: Mapping[str, str], salt: str) -> str:
    """An id that changes with the secrets' values and reveals nothing about them. Empty if there are none."""
    values = json.dumps(secrets, sort_keys=True).encode()
    return hmac.new(salt.encode(), values, "sha256").hexdigest()[:16] if secrets else ""


def _revision(
    platform: Platform, bundle: Bundle, env: Mapping[str, str], secrets: Mapping[str, str], salt: str
) -> Revision:
    """Make the revision of a bundle. Its id is a hash of all that decides how the task behaves."""
    settings = bundle.project.settings
    unnamed = sorted(secrets.keys() - {*settings.secrets})
    is_key_bound = settings.base_url and any(map(MODEL_KEY.fullmatch, [*env, *secrets]))
    spec = replace(
        bundle.project.spec,
        argv=[],
        independent=settings.independent,
        transcripts=settings.transcripts,
        allow_unseen_calls=settings.allow_unseen_calls,
        key_hosts=sorted(map(host_of, model_endpoints(settings.policy))) if is_key_bound else [],
        withheld=withheld_variables(bundle, [*env, *secrets]),
        doubtful_secrets=[name for name in unnamed if not is_secret_variable(name, secrets[name])],
    )
    adapter = type(platform).__module__.partition(".")[0]
    identity = [
        bundle.code_digest,
        bundle.dependencies.digest,
        asdict(spec),
        dict(env),
        secrets_id(secrets, salt),
        settings.model_dump(mode="json", include={*_RUN_SETTINGS, *platform.own.values("revision")}),
        files_digest(runtime_files(adapter)),
        platform.worker_libraries(bundle.target),
    ]
    return Revision(
        id=digest(json.dumps(identity, sort_keys=True))[:12],
        task=spec,
        env=dict(env),
        secret_names=sorted(secrets),
        secrets_id=secrets_id(secrets, salt),
        timeout=settings.timeout,
        attempts=settings.attempts,
        concurrency=settings.concurrency,
        slots=min(settings.slots or settings.concurrency, settings.concurrency),
        created_at=time.time(),
    )
