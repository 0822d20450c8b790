"""Sessions as the user's machine sees them: its own store, each deployment's, and which one has a session.

A deployment's session is stored in that deployment. This machine only remembers its address, and saves a
copy when the session has completed or the deployment is removed.
"""

import functools
import json
import os
import re
import secrets
import socket
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from dotenv import dotenv_values

from synth_deploy.common.errors import PlatformError, SessionError, SynthDeployError, UsageError
from synth_deploy.common.home import exclusively, state_dir
from synth_deploy.contract.client import TaskClient, is_loopback
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.rollouts import model_endpoints
from synth_deploy.deploying.accounts import survey
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.platform.base import Platform, ServedBy
from synth_deploy.runtime.deployment import DeploymentRecord, Description
from synth_deploy.runtime.migrations import older_machine
from synth_deploy.runtime.sqlite import SqliteStore
from synth_deploy.runtime.store import Store
from synth_deploy.search.entry import Connect, obstacle
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.shapes import LIVE, Status
from synth_deploy.sessions.defaults import (
    default_settings,
    deployment_variables,
    missing_key,
    proposer_endpoint,
)
from synth_deploy.sessions.launchers import Launcher, PlatformLauncher, ProcessLauncher
from synth_deploy.sessions.libraries import upload_libraries
from synth_deploy.sessions.logs import Stores
from synth_deploy.sessions.record import ID_PATTERN, ON_PLATFORM, Link, SessionRecord
from synth_deploy.sessions.runner import RunnerContext
from synth_deploy.sessions.saved import SUFFIX
from synth_deploy.sessions.service import RunnerChoice, Service, in_listing_order
from synth_deploy.sessions.store import SessionStore

HOST = "127.0.0.1"
# Prefixes in this machine's database: its own values, where each session is stored, and which are to move
_FACT, _ADDRESS, _TO_MOVE = "fact/", "address/", "to-move/"

_opened: dict[tuple[str, str, float], "DeploymentService"] = {}


class MachineService(Service):
    """The sessions that this machine stores: those of any other URL, and saved copies. They run here."""

    def __init__(self, store: SessionStore, *launchers: Launcher) -> None:
        self.processes = ProcessLauncher(_fact("machine", secrets.token_hex(8)), state_dir("sessions"))
        super().__init__(store, self.processes, *launchers)

    def connect(self, request: SessionRequest) -> tuple[Connect, Description]:
        return partial(TaskClient, request.container_url), Description()

    def choose_runner(self, session: SessionRecord) -> RunnerChoice:
        if session.request.runner == ON_PLATFORM:
            refusal = SessionError("Only a deployment has a platform to run on.", hint="Use --runner here.")
            return RunnerChoice(self.processes, obstacle=refusal)
        return self._choose_this_machine(session, why="")

    def prepare(self, session: SessionRecord, launcher: Launcher) -> None:
        if session.link:
            raise SessionError(f"The session {session.id} cannot start: its deployment is out of reach.")

    def runner_context(self, session: SessionRecord) -> RunnerContext:
        """What a runner on this machine needs for the session."""
        return RunnerContext(partial(TaskClient, session.url), None, str(self.processes.log(session.id)))

    def _choose_this_machine(self, session: SessionRecord, why: str) -> RunnerChoice:
        """Choose a background process as the runner, noting what this machine lacks to start it."""
        return RunnerChoice(self.processes, why, None if session.is_evaluation else obstacle(session.request))


class DeploymentService(MachineService):
    """The sessions that a deployment stores. They run on its platform, or here with a URL key."""

    def __init__(self, deployment: BaseDeployment, record: DeploymentRecord) -> None:
        self.deployment = deployment
        platform, name = deployment.platform, deployment.name
        self._link, self.is_outdated = _link_to(deployment, record), record.is_outdated
        store = SessionStore(Stores.open(partial(platform.store, name)), self._link)
        queue = platform.runner_queue(name)
        self._on_platform = PlatformLauncher(store, queue, lambda: not self.is_stopped())
        super().__init__(store, self._on_platform)

    def link(self) -> Link:
        # Every new session and run asks for this first. An earlier release could not read what they store.
        (record := self.deployment.record()).check_is_current_release()
        return _link_to(self.deployment, record)

    def default_settings(self) -> Json:
        return default_settings(self.deployment.record(), self.deployment.description, self.store)

    def connect(self, request: SessionRequest) -> tuple[Connect, Description]:
        return partial(TaskClient, self.deployment.url, self.deployment.token), self.deployment.description

    def choose_runner(self, session: SessionRecord) -> RunnerChoice:
        """Choose the platform or this machine: as `--runner` says, or else by where the proposer works.

        The platform gets an evaluation, a script's own proposer, a session that ran there before, and a
        proposer whose key was deployed and which is not on loopback. No key is uploaded for a session.
        """
        request = session.request
        if request.runner == "here":
            return self._choose_this_machine(session, "as --runner asks")
        if session.is_evaluation:
            return RunnerChoice(self._on_platform)
        if request.proposes_in_task:
            return RunnerChoice(self._on_platform, "beside the script's proposer")
        is_asked = ON_PLATFORM in (request.runner, session.runner)
        record, description = self.deployment.record(), self.deployment.description
        variables = deployment_variables(record, description, self._likely_secrets(), request)
        endpoint = proposer_endpoint(request, variables)
        if is_asked:
            return RunnerChoice(
                self._on_platform, "as --runner asks", None if endpoint else missing_key(request)
            )
        if not (endpoint and endpoint.key):
            return self._choose_this_machine(
                session, "because the deployment was not given the proposer's key"
            )
        if is_loopback(endpoint.url):
            return self._choose_this_machine(session, "because the proposer's endpoint is on loopback")
        return RunnerChoice(self._on_platform, "because the proposer's key is there")

    def prepare(self, session: SessionRecord, launcher: Launcher) -> None:
        if self.is_stopped():
            raise SessionError(f"{self.deployment.name} is stopped.", hint="Deploy it again to serve it.")
        if launcher is self._on_platform:
            upload_libraries(self.deployment, self.store)
        elif not (session.is_evaluation or _has_working_key(session, self.deployment.record())):
            self.revoke_key(session)
            endpoint = next(iter(model_endpoints(session.request.fields()["policy"])), None)
            key_id, url = self.deployment.issue_key(pinned=True, base_url=endpoint)
            request = session.request.model_copy(update={"container_url": self.deployment.url})
            self.store.update(
                session.id, lambda now: replace(now, key_id=key_id, keyed_url=url, request=request)
            )

    def revoke_key(self, session: SessionRecord) -> None:
        def forget(now: SessionRecord) -> SessionRecord | None:
            return replace(now, key_id=None, keyed_url=None) if now.key_id == session.key_id else None

        if session.key_id:
            with suppress(Exception):  # The platform's trouble must not hide a result. `status` tries again.
                self.deployment.revoke_key(session.key_id)
                self.store.update(session.id, forget)

    def runner_context(self, session: SessionRecord) -> RunnerContext:
        token = "" if session.keyed_url else self.deployment.token
        return replace(
            super().runner_context(session),
            connect=partial(TaskClient, session.keyed_url or self.deployment.url, token or None),
            token=token,
            at_once=self.deployment.client_concurrency,
            revoke_key=self.revoke_key,
            is_stopped=self.is_stopped,
        )

    def get(self, session_id: str) -> SessionRecord:
        """The session's record. Raises if its deployment has been removed since this process read it."""
        session = self.store.get(session_id)
        if session.status in LIVE and not self.store.runner_holder(session.id):
            try:
                is_there = self.deployment.record().created_at == self._link.created_at
            except UsageError:
                is_there = False
            if not is_there:
                _opened.pop(_identity(self._link), None)
                raise _removed(session_id, self._link)
        return super().get(session_id)

    def is_alive(self, session: SessionRecord) -> bool:
        if self.is_outdated and session.runner != self.processes.name:
            return not self.is_stopped()  # An earlier release's runner shows in no lease of ours.
        return super().is_alive(session)

    def is_stopped(self) -> bool:
        """Whether nothing serves the deployment, as after `synth-deploy local` has ended."""
        return self.deployment.platform.served_by(self.deployment.name) is ServedBy.NOBODY

    def remember(self, session: SessionRecord) -> None:
        address = json.dumps(asdict(replace(self._link, url=self.deployment.url, revision=None))).encode()
        for key in (_ADDRESS + session.id, _ADDRESS + session.public_id):
            if _database().get(key) != address:
                _database().put(key, address)

    def forget_addresses(self) -> None:
        """Delete this machine's addresses of the deployment, since something else may serve its URL next."""
        for name, link in _addresses(_ADDRESS).items():
            if _identity(link) == _identity(self._link):
                _database().delete(_ADDRESS + name)

    def move_older_sessions_in(self) -> None:
        """Store here the deployment's sessions that the first release stored on this machine."""
        for session_id, link in _addresses(_TO_MOVE).items():
            if _identity(link) == _identity(self._link):
                with exclusively(state_dir("sessions") / "moving.lock"):
                    if not self.store.find(session_id):
                        here = machine_service().store
                        self.store.copy_from(here, session := here.read(session_id))
                        self.store.add_to_index(session)
                    _database().delete(_TO_MOVE + session_id)

    def _likely_secrets(self) -> dict[str, str]:
        """Guess the secrets' values from this shell and the env files, so as not to fetch the real ones."""
        values = {name: value for name, value in os.environ.items() if value}
        for path in self.deployment.platform.settings.env_files:
            values |= {name: value for name, value in dotenv_values(path).items() if value}
        return values


# Finding the service that has a session


def machine_service() -> MachineService:
    """The service for the sessions that this machine stores."""
    return MachineService(_machine_store(state_dir("sessions")))


def deployment_service(deployment: BaseDeployment) -> DeploymentService:
    """The service for a deployment's sessions. It is made once, and remembers what it has read."""
    record = deployment.record()
    identity = _identity(_link_to(deployment, record))
    if identity not in _opened:
        (service := DeploymentService(deployment, record)).move_older_sessions_in()
        _opened.setdefault(identity, service)
    service = _opened[identity]
    service.deployment, service.is_outdated = deployment, record.is_outdated  # A redeploy changes both.
    return service


def service_of(session_id: str) -> MachineService:
    """The service that has this session. An id that is new here is looked for in every account in reach."""
    here = machine_service()
    if address := _database().get(_ADDRESS + session_id):
        link = Link(**json.loads(address))
        try:
            if (service := _service_at(link)).store.find(session_id):
                return service
        except SynthDeployError as error:
            if not here.store.find(session_id):
                raise (error if isinstance(error, PlatformError) else _removed(session_id, link)) from None
    elif re.fullmatch(ID_PATTERN, session_id) and not here.store.find(session_id):
        for service in _services_in_reach():
            if session := service.store.find(session_id):
                service.remember(session)
                return service
    return here


def service_for_url(url: str) -> MachineService:
    """The service for a URL's sessions. A deployment's bare URL is known if a session of it was used here."""
    links = [link for link in _addresses(_ADDRESS).values() if link.url == url.strip().rstrip("/")]
    return _service_at(max(links, key=lambda link: link.created_at)) if links else machine_service()


def known_deployments(name: str | None = None, *, strict: bool = False) -> list[DeploymentService]:
    """The deployments whose addresses this machine has. All, or those of one name.

    One that cannot be reached is left out, or with `strict` is an error.
    """
    links = {_identity(link): link for link in _addresses(_ADDRESS).values() if name in (None, link.name)}
    found = []
    for link in links.values():
        try:
            found.append(_service_at(link))
        except SynthDeployError as error:  # It may have been removed from another machine.
            if strict and isinstance(error, PlatformError):
                raise
    return found


def listing() -> list[Status]:
    """The sessions of this machine and of every deployment in reach, as `Service` lists them."""
    services = dict.fromkeys([machine_service(), *_services_in_reach(), *known_deployments()])
    found = {status["session_id"]: status for service in services for status in service.listing()}
    return in_listing_order(found.values())


def _removed(session_id: str, link: Link) -> SessionError:
    return SessionError(
        f"The session {session_id} was in {link.name} on {link.platform}, and that deployment is gone.",
        hint=f"Whoever ran `synth-deploy down` has it as a file. Ask for that, and run: "
        f"synth-deploy session results {session_id}{SUFFIX}\nIf nobody did, check the account and region.",
    )


def _service_at(link: Link) -> DeploymentService:
    """Open the deployment that a link names. Raises if another one has taken its name."""
    if known := _opened.get(_identity(link)):
        return known
    deployment = BaseDeployment.open(link.name, link.platform, **link.account)
    if (service := deployment_service(deployment)) is not _opened.get(_identity(link)):
        raise SessionError(
            f"The {link.name} on {link.platform} is not the deployment that this session was made for.",
            hint=f"Check the account and region, or start anew: synth-deploy session create {link.name}",
        )
    return service


def _services_in_reach() -> list[DeploymentService]:
    """The service of every deployment on the platforms that this machine has credentials for."""

    def services(platform: Platform) -> list[DeploymentService]:
        found = []
        for name in platform.names():
            with suppress(UsageError):  # It is half made.
                found.append(deployment_service(BaseDeployment(platform, name)))
        return found

    return [service for found in survey(services, None, {}).answers.values() for service in found]


def _link_to(deployment: BaseDeployment, record: DeploymentRecord) -> Link:
    platform = deployment.platform
    account = platform.own.values("account")
    return Link(deployment.name, platform.name, account, record.created_at, record.url, record.current)


def _identity(link: Link) -> tuple[str, str, float]:
    return link.platform, link.name, link.created_at


def _has_working_key(session: SessionRecord, record: DeploymentRecord) -> bool:
    return session.key_id in {key.id for key in record.keys} and session.url.startswith(f"{record.url}/")


# This machine's database


def api_key() -> str:
    """The bearer key of `session serve`."""
    return _fact("key", f"sds_{secrets.token_hex(24)}")


def api_url() -> str:
    return f"http://{HOST}:{api_port()}"


def api_port() -> int:
    """The port of `session serve`. A free one is chosen once, and then stored."""
    # Below the range from which systems give ports to outgoing connections.
    for port in range(8788, 8888):
        with suppress(OSError), socket.create_server((HOST, port)):
            break
    return int(_fact("port", str(port)))


def set_api_port(port: int) -> None:
    _database().put(f"{_FACT}port", str(port).encode())


def _fact(name: str, first_value: str) -> str:
    """The value that this machine has stored under the name. If it has none, `first_value` is stored."""
    if _database().get(_FACT + name) is None:
        _database().create(_FACT + name, first_value.encode())
    return (_database().get(_FACT + name) or b"").decode()


def _addresses(prefix: str) -> dict[str, Link]:
    """The deployments that are stored under a prefix, by the id of their session."""
    return {key.removeprefix(prefix): Link(**json.loads(value)) for key, value in _database().scan((prefix,))}


def _database() -> Store:
    return _machine_store(state_dir("sessions")).stores.documents


@functools.cache
def _machine_store(folder: Path) -> SessionStore:
    """Open `sessions.db`, and first convert what an earlier release stored in it."""
    database = SqliteStore(folder / "sessions.db")
    if database.get("migrated") is None:
        for key, value in older_machine(database.database.read):
            database.create(key, value)  # Another command may have converted and changed it by now.
        database.put("migrated", b"")
    return SessionStore(Stores(database, database))
