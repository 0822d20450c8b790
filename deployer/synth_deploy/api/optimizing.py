"""One session on a temporary deployment, for `synth-deploy optimize` and `synth_deploy.optimize`.

The same command gives the same deployment name. An interrupted one leaves its deployment idle, with the
paused session and every rollout in it, so running it again is a redeploy and a resume.
"""

import hashlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from synth_deploy.api.lasting import check_session_settings, find_previous
from synth_deploy.api.temporary import Temporary, remove_temporary
from synth_deploy.common.errors import PackagingError, SynthDeployError, UsageError
from synth_deploy.common.home import exclusively, state_dir
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying.registry import temporary_name
from synth_deploy.packaging.dependencies.declaration import find_declaration
from synth_deploy.packaging.dependencies.environment import interpreter_with_imports
from synth_deploy.packaging.dependencies.resolver import resolve
from synth_deploy.platform.base import platform_class
from synth_deploy.project.project import Project, TaskReference, load_project
from synth_deploy.project.settings import Settings
from synth_deploy.project.task_variables import read_variables
from synth_deploy.runtime import slot
from synth_deploy.runtime.slot.scripts.here import UNDER_COMMAND_VARIABLE
from synth_deploy.runtime.slot.scripts.search import DIGEST_VARIABLE, never_reached
from synth_deploy.search.journal import key_of
from synth_deploy.search.shapes import Results
from synth_deploy.sessions import registration
from synth_deploy.sessions.defaults import SETTINGS
from synth_deploy.sessions.machine import machine_service
from synth_deploy.sessions.session import Session, unfinished

# Imports the slot's package by its folder, so that nothing else of ours gets onto the script's path.
_LAUNCH = """
import sys, types
sys.modules["_slot"] = types.ModuleType("_slot")
sys.modules["_slot"].__path__ = [{folder!a}]
from _slot.scripts.here import main
main({roots!a})
"""


class Optimization:
    """Optimizes one task with one set of flags, from wherever an earlier try got to."""

    def __init__(
        self, task: TaskReference, on: str, flags: Mapping[str, Any], reporter: Reporter, *, fresh: bool
    ) -> None:
        """Refuses the mistakes that show without running anything. `fresh` starts a new session."""
        self.project = project = load_project(task, on, flags)
        self._on, self._flags, self._reporter, self._fresh = on, flags, reporter, fresh
        if flags.get("session") is False:
            raise UsageError("There is nothing to optimize without a session.", hint="Drop --no-session.")
        check_session_settings(project.settings.model_copy(update={"session": True}))
        settings = project.settings.model_dump(mode="json", include={*SETTINGS, "env"})
        key = key_of("optimize", socket.gethostname(), on, str(project.root), asdict(project.spec), settings)
        self._suffix = key[-8:]
        self._question = ""
        self.session: Session | None = None
        """The session, once it has completed."""

    def run(self, follow: Callable[[Session], None], script_digest: str | None = None) -> Results:
        """Deploy, call `follow` until the session stops, remove the deployment, and return the results.

        `script_digest` is that of the rows and the seed prompt that a script has on this machine.
        """
        self._question = key_of("optimize", self._suffix, script_digest, *_source_digests(self.project))
        here = machine_service().store
        with self._only_command():
            earlier = None if self._fresh else here.index.read().get(self._question)
            if earlier and (saved := here.find(earlier)) and saved.status == "completed":
                self._reporter.note(f"Session {earlier} has done this search. For a new one, add --fresh.")
                follow(session := Session(earlier))
                with suppress(SynthDeployError):  # The results must not depend on the platform.
                    self._remove_left_over()
            else:
                session = self._run_session(earlier, follow, script_digest)
        self.session = session
        return session.results()

    def forget(self) -> None:
        """Note that the results have reached the user, so that the same command now starts a new search."""
        self._remember(None)

    def _remember(self, session_id: str | None) -> None:
        machine_service().store.set_in_index({self._question: session_id})

    def _run_session(
        self, earlier: str | None, follow: Callable[[Session], None], script_digest: str | None
    ) -> Session:
        flags = dict(self._flags)
        if script_digest and self.project.settings.check:
            flags["env"] = {**flags.get("env", {}), DIGEST_VARIABLE: script_digest}
        temporary = Temporary(self.project.reference, self._on, flags, self._reporter, self._suffix)
        deployment = temporary.deployment
        try:
            session = registration.reopen_or_register(deployment, earlier, self._reporter, self._remember)
            registration.run_to_its_end(session, follow, self._reporter)
            if (status := session.status())["status"] != "completed":
                raise unfinished(status)
        except BaseException as error:
            if registration.has_work_to_resume(deployment):
                temporary.leave()
                self._explain_leaving(deployment.name, error)
            else:
                temporary.remove()
            raise
        temporary.remove()
        return session

    def _remove_left_over(self) -> None:
        """Remove what an earlier command has left of the deployment, unless that holds another search."""
        project = replace(self.project, name=temporary_name(self.project.name, self._suffix))
        if not ((whole := find_previous(project, self._on)) and registration.is_live(whole)):
            platform = platform_class(self._on)(project.settings)
            platform.connect()
            remove_temporary(platform, project.name, self._reporter)

    def _explain_leaving(self, name: str, error: BaseException) -> None:
        """Say that the deployment is left idle, and what can be done with it."""
        advice = (
            f"{name} stays idle, with its rollouts, until you run the same command without --fresh.\n"
            f"To start anew, use --fresh. To give up: synth-deploy down {name} --on {self._on}"
        )
        if hasattr(error, "hint"):
            error.hint = f"{error.hint}\n{advice}".strip()
        else:
            self._reporter.note(advice)

    @contextmanager
    def _only_command(self) -> Iterator[None]:
        """Keep a second command from removing the deployment that they would share."""
        with ExitStack() as stack:
            try:
                stack.enter_context(exclusively(state_dir("optimize") / f"{self._suffix}.lock", wait=False))
            except BlockingIOError:
                raise UsageError(
                    "The same command is already running on this machine.", hint="Wait for it, or stop it."
                ) from None
            yield


def run_script(
    optimization: Optimization, follow: Callable[[Session], None], reporter: Reporter, *, to_stderr: bool
) -> int:
    """Run a script in the project's environment, do its search when it asks, and return its exit status.

    `to_stderr` sends all of the script's output there.
    """
    project = optimization.project
    variables = read_variables(project)  # A missing secret shows before the script has paid for anything.
    python, startup = _interpreter(project, reporter)
    roots = [os.path.normpath(project.root / each) for each in project.spec.paths]
    launch = startup + _LAUNCH.format(folder=os.path.dirname(slot.__file__), roots=roots)
    ours, theirs = socket.socketpair()
    with theirs:
        script = subprocess.Popen(
            [*python, "-c", launch, str(theirs.fileno()), str(project.entry), *project.spec.argv],
            env=os.environ | variables.env | variables.secrets | {UNDER_COMMAND_VARIABLE: "1"},
            stdout=sys.stderr if to_stderr else None,
            pass_fds=[theirs.fileno()],
        )
    try:
        with ours, ours.makefile("rw") as channel:
            asked = json.loads(channel.readline() or "{}")
            if "refusal" in asked:
                message, _, hint = asked["refusal"].partition("\n")
                raise UsageError(message, hint=hint)
            if asked:
                print(json.dumps(optimization.run(follow, asked["digest"])), file=channel, flush=True)
        status = script.wait()
    finally:
        script.terminate()
        script.wait()
    if status:
        return status if status > 0 else 128 - status
    if not asked:
        message, _, hint = never_reached(project.reference.name).partition("\n")
        raise UsageError(message, hint=hint)
    return 0


def _interpreter(project: Project, reporter: Reporter) -> tuple[list[str], str]:
    """The command that starts the script's Python, and any code that it must run first to find its packages.

    A project that is installed nowhere gets its declared packages, as a local deployment would.
    """
    if python := interpreter_with_imports(project):
        return [python], ""
    if (declaration := find_declaration(project)) is None:
        raise PackagingError(
            f"No environment here has all the packages that {project.reference.name} imports.",
            hint="Activate the one that you run it in, or declare them in pyproject.toml.",
        )
    target = platform_class("local")(Settings.parse({})).target(project)
    with reporter.step(f"Installing the packages of {declaration.label}"):
        packages = resolve(declaration, target, reporter).install()
    return [str(target.interpreter()), "-S"], f"import site; site.addsitedir({str(packages)!a})"


def _source_digests(project: Project) -> Iterator[str]:
    """Hash each of the task's modules and of the files that they plainly read, but not its outputs."""
    sources = project.sources
    data = (project.cwd / path for path in sources.reads.keys() - sources.writes)
    for path in sorted(filter(Path.is_file, {*sources.strings, *data})):
        with path.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").hexdigest()
