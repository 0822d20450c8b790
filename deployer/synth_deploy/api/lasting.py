"""Deploying and removing a lasting deployment, for the commands and the Python API alike."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from synth_deploy.common.errors import CheckError, PlatformError, SynthDeployError, UsageError
from synth_deploy.common.overlap import in_background
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.deploying.registry import Registry
from synth_deploy.platform.base import Platform, Release, platform_class
from synth_deploy.project.configuration import setting_key
from synth_deploy.project.gepa_config import describe_defaults, write_gepa_config
from synth_deploy.project.git import Identity
from synth_deploy.project.layout import NoTaskFileError
from synth_deploy.project.project import Project, TaskReference, load_project
from synth_deploy.project.settings import Settings

if TYPE_CHECKING:
    from synth_deploy.deploying.releases import Packaged

TOKEN_VARIABLE = "SYNTH_DEPLOY_TOKEN"
_CONNECT_SECONDS = 10


class RemovedError(UsageError):
    """The deployment that a watch was updating has been removed."""


def deploy_lasting(
    task: TaskReference,
    on: str,
    flags: Mapping[str, Any],
    reporter: Reporter,
    *,
    reset: bool = False,
    unset: Sequence[str] = (),
    replace: bool = False,
    replace_live: bool = False,
    attached: bool = False,
    packaged: "Packaged | None" = None,
) -> tuple[BaseDeployment, Release]:
    """Deploy a task, or update it in place. The keywords are those of `synth_deploy.deploy`.

    `attached` lets a local deployment end with this process. The result's platform has the settled settings.
    A watch passes what it has `packaged`. That release is used unless the settings have changed since.
    """
    # Imported here, since `down` needs no packaging.
    from synth_deploy.deploying.pipeline import Pipeline, connect
    from synth_deploy.deploying.settling import settle_settings
    from synth_deploy.packaging.contents import offer_to_include

    unset = [setting_key(each) for each in unset]
    while True:
        project = open_project(task, on, flags, reset, unset)
        check_session_settings(project.settings)
        try:
            platform = packaged.platform if packaged else connect(project, on)
            with Registry(platform, project.name).lock(reporter) as lock:
                may_be_live = in_background(partial(_may_have_live_session, platform, project.name))
                pipeline = Pipeline(platform, lock, reporter)
                previous = pipeline.previous
                if packaged and not previous:
                    raise RemovedError(f"{project.name} was removed.")
                if previous and not replace:
                    _require_same_project(project, previous, reporter)
                known, passed = (packaged.release.secrets, packaged.passed) if packaged else ({}, {})
                saved = None if reset else previous
                settled = settle_settings(project, saved, unset, pipeline.owner.salt, known, passed)
                release = pipeline.package(settled, attached=attached, packaged=packaged)
                if previous and previous.revision != release.revision.id and not replace_live:
                    _require_no_live_session(previous, may_be_live.result, reporter)
                deployment = pipeline.go_live(release)
        except CheckError as error:
            cause = f"The task needs {error.path}, which was left out."
            agreed = error.code == "file_left_out" and offer_to_include(
                project, cause, [error.path], reporter
            )
            if not agreed:
                raise
            flags = {**flags, "include": [*project.settings.include, *agreed]}
        else:
            _update_gepa_config(deployment, reporter)
            return deployment, release


def open_project(
    task: TaskReference, on: str, flags: Mapping[str, Any], reset: bool, unset: Sequence[str]
) -> Project:
    """Load the project with only the given flags, which is enough to name its deployment.

    A folder with no task file gets the `--command` that its deployment has saved.
    """
    try:
        return load_project(task, on, flags)
    except NoTaskFileError:
        if not reset and "command" not in unset:
            with suppress(SynthDeployError):
                previous = find_previous(load_project(task, on, {**flags, "command": "true"}), on)
                if previous and (command := previous.saved_settings.flags.get("command")):
                    return load_project(task, on, {**flags, "command": command})
        raise


def find_previous(project: Project, on: str) -> BaseDeployment | None:
    """The project's deployment, if it serves a revision. This takes no lock, so it is only for looking."""
    platform = platform_class(on)(project.settings)
    try:
        in_background(platform.connect).result(_CONNECT_SECONDS)  # An SDK may try for a minute when offline.
    except TimeoutError:
        raise PlatformError(f"There was no answer from {on} within {_CONNECT_SECONDS} s.") from None
    record = Registry(platform, project.name).find()
    return BaseDeployment(platform, project.name, record) if record and record.current else None


def project_for_dry_run(
    task: TaskReference,
    on: str,
    flags: Mapping[str, Any],
    reporter: Reporter,
    reset: bool,
    unset: Sequence[str],
) -> Project:
    """Load the project as a deploy would now have it, without taking the lock."""
    from synth_deploy.deploying.settling import settle_settings

    keys, previous = [setting_key(each) for each in unset], None
    project = open_project(task, on, flags, reset, keys)
    try:
        previous = None if reset else find_previous(project, on)
    except PlatformError as error:
        reporter.note(f"This leaves out any settings that a deployment has kept. {error.message}")
    return settle_settings(project, previous, keys)


def remove(platform: Platform, name: str, reporter: Reporter | None = None) -> list[Path]:
    """Remove a deployment, even a half-made one, after ending its sessions. Returns their saved files."""
    registry, saved = Registry(platform, name), []
    # Before the lock is taken: a session that ends needs one too.
    if record := registry.find():
        from synth_deploy.sessions import registration

        saved = registration.end_and_save_sessions(
            BaseDeployment(platform, name, record), reporter or Reporter()
        )
    registry.destroy(reporter)
    note_written_files(platform, name, reporter or Reporter())
    return saved


def note_written_files(platform: Platform, name: str, reporter: Reporter) -> None:
    """Tell the user where the files that the task wrote remain, if any do."""
    if (folder := platform.written_files(name)) and folder.exists():
        reporter.note(f"The files that the task wrote are kept in {folder}")


def check_session_settings(settings: Settings) -> None:
    """Raise for a mistake in the session's settings now, and not only at the end of the deploy."""
    if settings.session:
        from synth_deploy.search.request import SessionRequest
        from synth_deploy.sessions.prompts import check_readable

        SessionRequest.from_settings(settings, "http://127.0.0.1", {})
        if settings.start_from:
            check_readable(settings.start_from)


def _require_same_project(project: Project, previous: BaseDeployment, reporter: Reporter) -> None:
    """Refuse to replace another project's deployment, unless the user agrees."""
    if (saved := previous.saved_settings.identity) is None:
        return
    owner = Identity(**saved)
    is_same = project.identity.is_same(owner)
    if is_same or (is_same is None and "name" in project.flags):  # In doubt, a typed name decides.
        return
    whose = f"{previous.name} on {previous.platform.name} was deployed from another project: {owner.place}."
    if not reporter.confirm(f"{whose} Replace its task, keeping its URL, token, settings and secrets?"):
        raise UsageError(
            whose,
            hint="Give this one a --name of its own. To take that deployment over, with its URL, token, "
            "settings and secrets, add --replace.",
        )


def _may_have_live_session(platform: Platform, name: str) -> bool:
    """Whether the deployment's latest session is stored as running or paused. It only reads."""
    from synth_deploy.search.shapes import LIVE
    from synth_deploy.sessions.logs import Stores
    from synth_deploy.sessions.store import SessionStore

    latest = SessionStore(Stores.open(partial(platform.store, name))).latest()
    return latest is not None and latest.status in LIVE


def _require_no_live_session(
    serving: BaseDeployment, may_be_live: Callable[[], bool], reporter: Reporter
) -> None:
    """Refuse to change the task under a running session, unless the user agrees."""
    if not (may_be_live() or serving.serving.is_outdated):  # The first release stored sessions elsewhere.
        return
    from synth_deploy.sessions import registration

    warning = f"A session is optimizing {serving.name}, and would go on with the changed task."
    if registration.is_live(serving) and not reporter.confirm(f"{warning} Deploy anyway?"):
        raise UsageError(warning, hint="Wait for it, cancel it, use another --name, or add --yes.")


def _update_gepa_config(deployment: BaseDeployment, reporter: Reporter) -> None:
    """Point the `--gepa-config` file at the deployment, and say what the session takes from that file."""
    settings = deployment.platform.settings
    if config := settings.gepa_config:
        write_gepa_config(config, deployment.url, TOKEN_VARIABLE)
        reporter.note(f"{config.name} points at this deployment.")
        for line in describe_defaults(config, settings) if settings.session else []:
            reporter.note(line)
