"""Creates sessions from this machine, shows what they may spend, and starts them when asked.

A deployment has at most one open session. A pending one takes new settings, and a live one stays as it is.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from synth_deploy.common.errors import PackagingError, SessionError, SynthDeployError
from synth_deploy.common.home import state_dir
from synth_deploy.common.reporter import Reporter
from synth_deploy.contract.json_values import Json
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.platform.base import Finding
from synth_deploy.project.settings import Settings
from synth_deploy.search.entry import obstacle
from synth_deploy.search.plan import Plan
from synth_deploy.search.program import Program
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.shapes import FINISHED, LIVE, Status
from synth_deploy.sessions.defaults import SETTINGS, build_request, deployed_settings
from synth_deploy.sessions.hosted.service import configured_url, destination
from synth_deploy.sessions.libraries import upload_libraries
from synth_deploy.sessions.machine import (
    DeploymentService,
    MachineService,
    deployment_service,
    machine_service,
    service_for_url,
    service_of,
)
from synth_deploy.sessions.prompts import SEED, absolute_source, resolve, session_named
from synth_deploy.sessions.record import ON_PLATFORM, SessionRecord, new_id
from synth_deploy.sessions.saved import write_saved
from synth_deploy.sessions.service import as_session_errors
from synth_deploy.sessions.session import Session, unfinished
from synth_deploy.sessions.store import detached

_PATIENCE_SECONDS = 10


class NoteReporter(Reporter):
    """Prints notes only, so that a program which starts a session shows its budget too."""

    def note(self, text: str) -> None:
        print(text, file=sys.stderr)


# A deployment's session


def register(deployment: BaseDeployment, settings: Settings, reporter: Reporter, *, start: bool) -> Session:
    """Give a deployment its session, as every deploy does."""
    record = _live_or_pending(deployment, settings, reporter)
    session = _offer_and_start(record, reporter, start=start)
    _set_up_api(deployment, reporter)
    return session


def create(
    deployment: BaseDeployment, options: Mapping[str, Any], reporter: Reporter, *, start: bool
) -> Session:
    """Create a deployment's next session, or return its live one if that has the same settings.

    `options` are settings, or fields of the sessions API. With `start`, it starts without asking.
    """
    deployment.record().check_is_current_release()
    service = deployment_service(deployment)
    api_fields = SessionRequest.model_fields.keys() - SETTINGS - {"container_url"}
    fields = {name: value for name, value in options.items() if name in api_fields}
    given = {name: value for name, value in options.items() if name not in api_fields}
    settings = Settings.parse(service.default_settings() | given)
    request = _request(service, settings, deployment.url, fields)
    record = _live_session(service) or _store_pending(
        service, request, _settings_to_inherit(settings, deployment)
    )
    if record.request.fields() != request.fields():
        raise SessionError(
            f"{deployment.name} already has a live session, {record.public_id}, with other settings.",
            hint=f"Let it finish, or end it: synth-deploy session cancel {deployment.name}",
        )
    session = _offer_and_start(record, reporter, start=start)
    _set_up_api(deployment, reporter)
    return session


def optimize(deployment: BaseDeployment, **options: Any) -> Session:
    """Create and start a deployment's next session. See `Deployment.optimize`."""
    given = {name: value for name, value in options.items() if value is not None}
    if source := given.get("start_from"):
        given["start_from"] = source.session_id if isinstance(source, Session) else str(source)
    return _warn_if_pending(create(deployment, given, NoteReporter(), start=True))


def reopen_or_register(
    deployment: BaseDeployment, earlier: str | None, reporter: Reporter, remember: Callable[[str], None]
) -> Session:
    """Go on with the session `earlier` if the deployment has it, or else start a new one.

    `remember` gets a new session's id before that session starts.
    """
    service = deployment_service(deployment)
    if earlier and service.store.find(earlier) and (record := service.get(earlier)).status != "cancelled":
        reporter.note(f"Resuming session {earlier}: {record.rollouts:,} rollouts are paid for already.")
        return _offer_and_start(record, reporter, start=True)
    if other := _live_session(service):
        Session(other.id).cancel()
    remember((record := _live_or_pending(deployment, deployment.platform.settings, reporter)).id)
    record = service.store.update(record.id, lambda now: replace(now, is_resumed_by_rerun=True))
    session = _offer_and_start(record, reporter, start=True)
    _set_up_api(deployment, reporter)
    return session


def run_to_its_end(session: Session, follow: Callable[[Session], None], reporter: Reporter) -> None:
    """Call `follow` for a session that has started. If that is interrupted, pause the session."""
    if (status := session.status())["status"] == "pending":
        raise unfinished(status)
    try:
        follow(session)
    except BaseException:
        service = service_of(session.session_id)
        if session.status()["status"] == "running":
            session.pause()
            reporter.note("Pausing once the rollouts under way have ended. Ctrl-C stops at once.")
            service.wait_for_runner(service.store.get(session.session_id))
        raise


def has_work_to_resume(deployment: BaseDeployment) -> bool:
    """Whether the deployment's latest session has started, and has not been cancelled."""
    latest = deployment_service(deployment).store.latest()
    return latest is not None and latest.status not in ("pending", "cancelled")


def is_live(deployment: BaseDeployment) -> bool:
    """Whether the deployment has a session that is running or paused."""
    return _live_session(deployment_service(deployment)) is not None


def end_and_save_sessions(deployment: BaseDeployment, reporter: Reporter) -> list[Path]:
    """Cancel a deployment's open sessions and save all of them on this machine, before it is removed.

    Each that has run is also written to a file, for other machines. Returns those files.
    """
    service, here, files = deployment_service(deployment), machine_service().store, []
    for session in service.store.sessions():
        service.remember(session)
        if session.status not in FINISHED:
            with suppress(SessionError):  # Without its URL the session can spend nothing more.
                Session(session.id).cancel()
        here.save_copy(service.store, ended := service.store.read(session.id))
        if (ended.rollouts or ended.results) and not ended.hosted:
            files.append(write_saved(here, ended, state_dir("sessions", "saved")))
            reporter.note(f"Saved {ended.id} ({ended.status}) as {files[-1]}")
    if files:
        reporter.note("A saved session opens on any machine: synth-deploy session results FILE")
    service.forget_addresses()
    return files


def _live_session(service: DeploymentService) -> SessionRecord | None:
    """The deployment's session that is running or paused, if it has one."""
    if (latest := service.store.latest()) is None:
        return None
    service.remember(latest)
    if latest.status not in LIVE:
        return None
    if latest.hosted:
        with suppress(SessionError):  # This stores its status. Without an answer it is live, as it last was.
            Session(latest.id).status()
    latest = service.get(latest.id)
    return latest if latest.status in LIVE else None


def _live_or_pending(deployment: BaseDeployment, settings: Settings, reporter: Reporter) -> SessionRecord:
    """The live session of a deployment that was just deployed, or else a pending one with its settings."""
    try:
        if live := _live_session(service := deployment_service(deployment)):
            reporter.note(f"Session {live.public_id} is {live.status}, and keeps its own settings.")
            return live
        chosen = deployment.description.from_script.get("defaults", {})
        settings = Settings.parse(chosen | settings.model_dump(exclude_unset=True))
        request = _request(service, settings, deployment.url, {})
        return _store_pending(service, request, {"start_from": settings.start_from})
    except SynthDeployError as error:
        retry = f"synth-deploy session create {deployment.name} --on {deployment.platform.name}"
        raise _failure(
            f"{deployment.name} is up, but its session was not registered.", error, retry
        ) from None


def _store_pending(service: DeploymentService, request: SessionRequest, inherited: Json) -> SessionRecord:
    """Store the deployment's pending session, and the `inherited` settings that later ones start from."""
    store = service.store
    before = latest if (latest := store.latest()) and latest.status == "pending" else None
    # A session that never started keeps its id.
    session = SessionRecord(before.id if before else new_id(), request, link=service.link())

    def renew(now: SessionRecord) -> SessionRecord:
        if now.status != "pending":
            raise SessionError(f"{service.deployment.name} already has a live session: {now.public_id}.")
        return session

    if not before:
        store.add(session := service.with_plan(session))
    elif before.plan and (before.request.fields(), before.link) == (request.fields(), session.link):
        session = before
    else:
        session = service.with_plan(session)
        store.update(session.id, renew)
    service.remember(session)
    if source := inherited.pop("start_from", None):
        inherited["start_from"] = absolute_source(source)
    store.set_in_index({"settings": {"session_id": session.id, "settings": inherited}})
    return session


def _settings_to_inherit(settings: Settings, deployment: BaseDeployment) -> Json:
    """The settings that later sessions inherit: the models, and whatever the deployment does not set."""
    chosen = settings.model_dump(mode="json", include=set(SETTINGS), exclude_defaults=True)
    deployed = deployed_settings(deployment.description).keys() - {"model", "proposer_model"}
    return {name: value for name, value in chosen.items() if name not in deployed}


def _set_up_api(deployment: BaseDeployment, reporter: Reporter) -> None:
    """Upload the libraries that the deployment's URL needs to serve the sessions API."""
    try:
        upload_libraries(deployment, deployment_service(deployment).store)
    except PackagingError as error:
        reporter.note(f"The deployment's URL does not serve the sessions API. {error}")


# A session for a URL


def create_for_url(url: str, options: Mapping[str, Any], reporter: Reporter, *, start: bool) -> Session:
    """Create a session for any URL that serves the container contract. `options` are settings."""
    service = service_for_url(url)
    settings = Settings.parse({**service.default_settings(), **options})
    return _offer_and_start(service.add(_request(service, settings, url, {})), reporter, start=start)


def add_from_fields(fields: Json) -> SessionRecord:
    """Store a pending session for the `policy_optimization` object of the sessions API."""
    url = SessionRequest.parse(fields).container_url
    service = service_for_url(url)
    request = build_request(Settings.parse(service.default_settings()), url, fields)
    _copy_earlier_session(service, request)
    return service.add(request)


def start_from_fields(fields: Json) -> Session:
    """Create and start a session for the `policy_optimization` object of the sessions API."""
    return _warn_if_pending(_offer_and_start(add_from_fields(fields), NoteReporter(), start=True))


# The request, and `--from`


def _request(service: MachineService, settings: Settings, url: str, fields: Json) -> SessionRequest:
    """Build a session's request. It holds the text that `--from` names, so that file may change or go."""
    request = build_request(settings, url, fields)
    if (source := settings.start_from) == SEED:
        request = request.model_copy(update={"start_prompt": None})
    elif source:
        session, (connect, _) = session_named(source), service.connect(request)
        with as_session_errors(), connect(patience=_PATIENCE_SECONDS) as client:
            prompt = resolve(session or source, Program.checked(client.program()).seed_candidate)
        earlier = session and service_of(session.session_id).store.find(session.session_id)
        # The hosted service does not give out its journal, so its session gives only the prompt.
        earlier_id = earlier.id if earlier and not earlier.hosted else None
        request = request.model_copy(update={"start_prompt": prompt, "earlier_session": earlier_id})
    _copy_earlier_session(service, request)
    return request


def _copy_earlier_session(service: MachineService, request: SessionRequest) -> None:
    """Copy the session that the request starts from into the service's store, where its runner reads it."""
    if (earlier := request.earlier_session) and not service.store.find(earlier):
        source = service_of(earlier).store
        service.store.copy_from(source, detached(source.get(earlier)))


# Offering and starting


def _offer_and_start(record: SessionRecord, reporter: Reporter, *, start: bool) -> Session:
    """Start a pending session if `start` or the user says so. A stopped one goes on only with `start`."""
    session = Session(record.id)
    try:
        if record.status == "pending":
            start = _offer(record, reporter, start=start)
        if start and record.status not in ("running", "completed"):
            session.resume()
    except SynthDeployError as error:
        raise _failure("The session did not start.", error, record.resume_command) from None
    return session


def _offer(session: SessionRecord, reporter: Reporter, *, start: bool) -> bool:
    """Show what a pending session may spend and where it would run. Returns whether to start it."""
    request, api_url, service = session.request, destination(session.request), service_of(session.id)
    model = "the script's model" if request.policy.is_tasks_own else request.policy.model
    what = f"Session {session.id}: {request.algorithm.upper()} with {model}"
    if session.plan is None and start and not api_url:
        session = service.plan(session)
    if session.plan is None:
        reporter.note(f"{what}. The task did not describe its prompt and rows, so there is no budget yet.")
    elif api_url:
        reporter.note(
            f"{what}, at {api_url}. Its budget is that service's: about {session.plan['budget']:,} rollouts."
        )
    else:
        reporter.note(f"{what}. {Plan.read(session.plan).describe()}")
    if api_url and (request.proposer or request.search.evaluation.heldout_split):
        reporter.note("The hosted service chooses the proposer and the held-out split itself.")
    if not (api_url or request.runner) and configured_url():
        reporter.note("The hosted service cannot reach a loopback URL, so our own optimizer is used.")
    choice = None if api_url else service.choose_runner(session)
    if choice and session.link and choice.launcher.name == ON_PLATFORM:
        later = "" if start else " Once it has started, it needs no command to stay open."
        reporter.note(f"It runs in the deployment on {session.link.platform}, {choice.why}.{later}")
    elif choice and choice.why:
        reporter.note(f"It runs on this machine, {choice.why}.")
    if start:
        return True
    if choice and choice.obstacle:
        reporter.note(f"{choice.obstacle.message} {choice.obstacle.hint}")
    elif session.plan and reporter.confirm("Start it now?"):
        return True
    reporter.note(f"It is pending and spends nothing. To start it: {session.resume_command}")
    return False


def resume(session: Session, runner: str | None, reporter: Reporter) -> Status:
    """Start or resume a session for `session resume`. `runner` says where it runs from now on."""
    store = service_of(session.session_id).store
    if (record := store.find(session.session_id)) and runner:
        request = SessionRequest.parse(record.request.fields() | {"runner": runner})
        record = store.update(record.id, lambda now: replace(now, request=request))
    if record and record.status == "pending" and not record.is_evaluation:
        _offer(record, reporter, start=True)
    return session.resume()


def check_sessions() -> Finding:
    """Whether this machine can run a session with the default model, for `doctor`."""
    try:
        if url := configured_url():
            return Finding(True, f"SYNTH_API_KEY is set, so sessions go to {url}.")
        problem = obstacle(SessionRequest.from_settings(Settings.parse({}), "http://127.0.0.1", {}))
    except SessionError as error:
        problem = error
    if problem:
        return Finding(
            False, f"Sessions with the default model stay pending. {problem.message}", problem.hint
        )
    return Finding(True, "Sessions can run on this machine.")


def _failure(what: str, cause: SynthDeployError, retry: str) -> SessionError:
    """An error that says what failed and why, with the command that tries again."""
    hint = cause.hint if retry in cause.hint else f"{cause.hint}\nTo try again: {retry}".strip()
    return SessionError(f"{what} {cause.message}", detail=cause.detail, hint=hint)


def _warn_if_pending(session: Session) -> Session:
    """Print why a session that was meant to start is still pending, if it is."""
    if (record := service_of(session.session_id).store.get(session.session_id)).status == "pending":
        NoteReporter().note(f"It is pending. {record.detail} {record.hint}")
    return session
