"""Modal, as the deployer sees it."""

from importlib import import_module
from threading import Thread

import modal

from synth_deploy.common.errors import UsageError
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging.bundle import Bundle
from synth_deploy.packaging.target import Target
from synth_deploy.platform.base import Capacity, Finding, LogLine, LogQuery, Placement, Platform, Release
from synth_deploy.project.project import Project
from synth_deploy.runtime.deployment import DeploymentRecord, Revision
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy_modal.deploying import provisioning
from synth_deploy_modal.deploying.apps import read_secret
from synth_deploy_modal.deploying.images import DEFAULT_PYTHON, GLIBC, PYTHONS, BaseImage
from synth_deploy_modal.deploying.ownership import DeploymentObjects, deployment_names
from synth_deploy_modal.deploying.startup import fetch_lines
from synth_deploy_modal.runtime.errors import translate_errors
from synth_deploy_modal.runtime.gateway import MAX_CLIENTS, SPAWNS_A_SECOND, ModalRunnerQueue
from synth_deploy_modal.runtime.layout import ATTEMPT_OVERHEAD_SECONDS, LONGEST_INPUT_SECONDS, Location, Names
from synth_deploy_modal.runtime.store import look_up_stores, open_store
from synth_deploy_modal.settings import ModalSettings

MAX_SLOTS = 1000


class ModalPlatform(Platform):
    name = "modal"
    own: ModalSettings
    log_poll_seconds = 2

    def target(self, project: Project) -> Target:
        return Target(project.python_version(PYTHONS, DEFAULT_PYTHON), "x86_64", GLIBC)

    def planned_resources(self, name: str, bundle: Bundle) -> list[str]:
        if self.settings.timeout > (longest := LONGEST_INPUT_SECONDS - ATTEMPT_OVERHEAD_SECONDS):
            raise UsageError(
                "Modal stops a function after 24 hours, starting the task included.",
                hint=f"Use --timeout {longest} or less.",
            )
        names, base, own = Names(name), BaseImage.of(bundle, self.own), self.own
        worker = [f"{own.cpu:g} CPU", f"{own.memory} MB", own.gpu, f"Python {base.python}"]
        worker += [base.image or "Debian slim", *base.apt]
        planned = [
            f"Modal app {names.base}: the gateway, and the runner of sessions",
            f"Modal app {names.part('*')}: the worker ({', '.join(filter(None, worker))})",
            f"Modal Volume {names.base}: the deployment record and the task's files",
            f"Modal Dict {names.base}: rollout records",
            f"Modal Dict {names.blobs}: large requests and results",
        ]
        if self.settings.secrets or self.settings.env_files:
            planned.append(f"Modal Secret {names.secret('*')}: the task's secrets")
        return planned

    @translate_errors()
    def connect(self) -> None:
        # The SDK would leave this until the first download. Our exit waits for it, since the import loads
        # certificates, and OpenSSL crashes if it is shut down meanwhile.
        Thread(target=import_module, args=["aiohttp"], daemon=False).start()
        modal.Client.from_env().hello()

    def prepare(self, name: str, last: Revision | None) -> None:
        if look_up_stores(Names(name)) and last:
            provisioning.look_up_worker(last)

    def capacity(self) -> Capacity:
        return Capacity(self.own.cpu, self.own.memory, MAX_SLOTS, max_clients=MAX_CLIENTS)

    @translate_errors()
    def provision(self, release: Release, record: DeploymentRecord | None, reporter: Reporter) -> Placement:
        return provisioning.Provisioner(release, self.own, record.revisions if record else [], reporter).run()

    @translate_errors()
    def reconcile(self, record: DeploymentRecord) -> None:
        provisioning.reconcile(record)

    def store(self, name: str, purpose: Purpose) -> Store:
        return open_store(Names(name), purpose)

    @translate_errors()
    def remove_leases(self, name: str) -> None:
        modal.Dict.objects.delete(Names(name).leases, allow_missing=True)

    @translate_errors()
    def secrets(self, name: str, revision: Revision) -> dict[str, str]:
        return read_secret(Names(name), Location(**revision.placement).secret)

    def runner_queue(self, name: str) -> ModalRunnerQueue:
        return ModalRunnerQueue(Names(name))

    def runner_target(self, name: str) -> Target:
        return Target(DEFAULT_PYTHON, "x86_64", GLIBC)

    @translate_errors()
    def names(self) -> list[str]:
        return deployment_names()

    @translate_errors()
    def resources(self, name: str) -> list[str]:
        return [str(resource) for resource in DeploymentObjects(Names(name)).resources()]

    @translate_errors()
    def destroy(self, name: str) -> None:
        for resource in DeploymentObjects(Names(name)).resources():
            resource.remove()

    @translate_errors()
    def fetch_logs(self, name: str, query: LogQuery) -> list[LogLine]:
        # Not a stream, which would miss the apps that a redeploy adds.
        return fetch_lines([app.handle for app in DeploymentObjects(Names(name)).apps().values()], query)

    @translate_errors()
    def diagnose(self) -> list[Finding]:
        environment = modal.Environment.from_context().hydrate().name
        return [
            Finding(True, f"Modal {modal.__version__} deploys to the environment {environment!r}."),
            Finding(
                True,
                f"A gateway starts up to {SPAWNS_A_SECOND} rollouts a second, to stay within the "
                "200 requests a second that a new workspace shares among all its apps.",
            ),
        ]
