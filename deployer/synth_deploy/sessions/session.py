"""The `Session` that users hold, and how a command finds one by its id or its deployment's name."""

import re
from collections.abc import Iterator
from pathlib import Path

from synth_deploy.common.errors import SessionError, SynthDeployError, UsageError
from synth_deploy.contract.json_values import Json
from synth_deploy.deploying.accounts import find_deployment
from synth_deploy.project.settings import NAME_PATTERN
from synth_deploy.search.journal import JournalReader
from synth_deploy.search.shapes import Event, Results, Status
from synth_deploy.sessions import machine
from synth_deploy.sessions.evaluation import read_findings
from synth_deploy.sessions.hosted.service import HostedService, configured_url, destination
from synth_deploy.sessions.machine import DeploymentService, MachineService
from synth_deploy.sessions.record import SessionRecord
from synth_deploy.sessions.saved import is_saved_file, read_saved


class Session:
    """An optimization session. It runs on after the program that started it has ended.

    >>> session = Session("sess_0123456789ab")
    >>> for event in session.stream():
    ...     print(event)
    >>> session.results()["best_prompt"]
    """

    def __init__(self, session_id: str) -> None:
        self._id = session_id

    def __repr__(self) -> str:
        return f"<Session {self.session_id}>"

    @property
    def session_id(self) -> str:
        """The session's id. It changes once if the hosted service takes over; the earlier id stays valid."""
        return record.public_id if (record := self._record()) else self._id

    def summary(self) -> Json:
        """The id, the status as it is stored, and the address of the session's HTTP API."""
        own = self._own
        record = own.get(self._id)
        if record.hosted:
            api_url = record.hosted.api_url
        else:
            api_url = own.deployment.url if isinstance(own, DeploymentService) else machine.api_url()
        return {"session_id": record.public_id, "status": record.status, "api_url": api_url}

    def status(self) -> Status:
        return self._service().status(self.session_id)

    def pause(self) -> Status:
        return self._service().pause(self.session_id)

    def resume(self) -> Status:
        """Start a pending session, or go on with a paused or failed one."""
        record = self._record()
        if record and record.status == "pending" and (api_url := destination(record.request)):
            return HostedService(self._own, api_url).start(record.public_id)
        return self._service().start(self.session_id)

    def cancel(self) -> Status:
        return self._service().cancel(self.session_id)

    def stream(self, *, through_pauses: bool = True) -> Iterator[Event]:
        """Yield every event from the first, until the session finishes.

        Raises `SessionError` if the session stands still though nobody paused it, as without a model key.
        """
        return self._service().stream(self.session_id, through_pauses=through_pauses)

    def results(self) -> Results:
        """The best prompt so far, what was spent, and the verdict once there is one."""
        results = self._service().results(self.session_id)
        own, record = self._own, self._record()
        if isinstance(own, DeploymentService) and record and record.status == "completed":
            machine.machine_service().store.save_copy(own.store, record)  # Anybody may remove the deployment.
        return results

    def wait(self) -> Results:
        """The results once the session completes. Raises `SessionError` if it fails or is cancelled."""
        for _ in self.stream():
            pass
        if (status := self.status())["status"] != "completed":
            raise unfinished(status)
        return self.results()

    def report(self, path: str | Path) -> Path:
        """Write the results as one HTML page that needs no other file."""
        from synth_deploy.report.of_evaluation import evaluation_report
        from synth_deploy.report.of_session import session_report
        from synth_deploy.report.page.writing import write_report

        status, results = self.status(), self.results()
        store, record = self._own.store, self._record()
        # The journal is read last, so that it has every prompt and rollout that the results name.
        if record is None or record.hosted:
            report = session_report(status, results, None)
        elif record.is_evaluation:
            report = evaluation_report(read_findings(store, record), status["created_at"])
        else:
            report = session_report(status, results, JournalReader(store.journal(record.id), record.plan))
        return write_report(Path(path), report)

    @property
    def _own(self) -> MachineService:
        """The service that stores our record of the session, even if the hosted service runs it."""
        return machine.service_of(self._id)

    def _record(self) -> SessionRecord | None:
        """Our record of the session. None for one that only the hosted service knows."""
        return self._own.store.find(self._id)

    def _service(self) -> MachineService | HostedService:
        """The service that runs the session, and so knows its status."""
        if record := self._record():
            return HostedService(self._own, record.hosted.api_url) if record.hosted else self._own
        api_url = configured_url()
        return HostedService(self._own, api_url) if api_url else self._own


def unfinished(status: Status) -> SessionError:
    """The error for a session that was expected to complete, and has this status."""
    verb = {"failed": "failed", "cancelled": "was cancelled"}.get(status["status"], f"is {status['status']}")
    return SessionError(
        f"The session {status['session_id']} {verb}.",
        detail=status.get("detail") or "",
        hint=status.get("hint") or "",
    )


def find_session(which: str, *, with_results: bool = False) -> Session:
    """The session with this id or in this saved file, or the latest one of the deployment with this name.

    With `with_results`, a name passes over sessions that have no results, unless none has any.
    """
    if is_saved_file(which):
        return Session(read_saved(Path(which).expanduser(), machine.machine_service().store).id)
    if not re.fullmatch(NAME_PATTERN, which) or machine.service_of(which).store.find(which):
        if not configured_url():
            machine.service_of(which).store.get(which)  # Says at once that there is no such session.
        return Session(which)
    service: MachineService
    try:
        service = _deployment_named(which)
    except SynthDeployError:
        service = machine.machine_service()
        found = [each for each in service.store.sessions() if each.link and each.link.name == which]
        # A copy stands for the name only once the deployment is gone, since that may have a later session.
        if all(each.is_evaluation for each in found) or machine.known_deployments(which, strict=True):
            raise
    else:
        found = [latest] if (latest := service.store.latest()) else []
        if with_results and not (latest and latest.has_results):
            found += service.store.sessions()
    if not (searches := [each for each in found if not each.is_evaluation]):
        raise SessionError(f"{which} has no session.", hint=f"Make one: synth-deploy session create {which}")
    chosen = next((each for each in searches if with_results and each.has_results), searches[0])
    service.remember(chosen)
    return Session(chosen.id)


def _deployment_named(name: str) -> DeploymentService:
    """The deployment of this name. As for the other commands, a stopped one gives way to one that is up."""
    known = [each for each in machine.known_deployments(name) if each.store.latest()]
    if len(known) > 1:
        known = [each for each in known if not each.is_stopped()] or known
    if len(known) > 1:
        latest = ((each.store.latest(), each.deployment.platform.name) for each in known)
        choices = (f"{session.public_id} (on {platform})" for session, platform in latest if session)
        raise UsageError(
            f"Several deployments named {name} have a session.", hint=f"Name one: {', '.join(choices)}"
        )
    return known[0] if known else machine.deployment_service(find_deployment(name, None, {}))
