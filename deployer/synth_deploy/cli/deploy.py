"""The commands that deploy a task: `synth-deploy PLATFORM TASK`, `run`, `build` and `policy`."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from synth_deploy.cli.flags import Json, ScriptArguments, Task
from synth_deploy.cli.optimize.session_view import watch_session
from synth_deploy.cli.output import (
    TerminalReporter,
    mark,
    print_error,
    print_fields,
    print_json,
    say,
    size_text,
    stderr,
    stdout,
)
from synth_deploy.common.errors import PlatformError, SessionError, SynthDeployError, UsageError
from synth_deploy.common.process import Terminated
from synth_deploy.common.reporter import Reporter
from synth_deploy.common.retries import Tries
from synth_deploy.common.wording import count_text

if TYPE_CHECKING:
    from synth_deploy.api.watching import Watch
    from synth_deploy.deploying.deployment import BaseDeployment
    from synth_deploy.sessions.session import Session

_POLL_SECONDS = 0.25
_MOST_LINES = 200


class _WatchReporter(TerminalReporter):
    """Leaves out the notes that the deploy before had too."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier: set[str] = set()
        self._notes: set[str] = set()

    def note(self, text: str) -> None:
        if text not in self._earlier | self._notes:
            super().note(text)
        self._notes.add(text)

    def end_deploy(self) -> None:
        """Begin the next deploy's notes. After the first deploy, a step shows only while it runs."""
        self._earlier, self._notes, self.prints_steps = self._notes, set(), False


class _NotesOnly(Reporter):
    """Passes notes on, and answers every question with no."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def note(self, text: str) -> None:
        self._reporter.note(text)


def deploy(
    context: typer.Context,
    task: Task,
    arguments: ScriptArguments = None,
    as_json: Json = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the files, packages and resources; change nothing.")
    ] = False,
    optimize: Annotated[
        bool, typer.Option("--optimize", help="Start the session without asking, and show its progress.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Replace the task even under a running session.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", "--reload", help="Deploy again after each save, until Ctrl-C.")
    ] = False,
    reset: Annotated[
        bool, typer.Option("--reset", help="Keep no setting, variable or secret of the last deploy.")
    ] = False,
    unset: Annotated[
        list[str] | None, typer.Option("--unset", metavar="SETTING", help="Do not keep this one. Repeats.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take over a deployment that another project made.")
    ] = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Deploy a task to the platform that the command is named after, and print its URL and token."""
    from synth_deploy.api.lasting import deploy_lasting, project_for_dry_run
    from synth_deploy.deploying.without_account import preview
    from synth_deploy.platform.base import ServedBy
    from synth_deploy.project.project import TaskReference

    on, reporter = context.command.name or "", _WatchReporter() if watch else TerminalReporter()
    if optimize and overrides.setdefault("session", True) is False:
        raise UsageError(
            "--optimize starts the session that --no-session leaves out.", hint="Drop one of them."
        )
    reference = TaskReference(task, argv=arguments or ())
    if dry_run:
        project = project_for_dry_run(reference, on, overrides, reporter, reset, unset or ())
        return (print_json if as_json else _show_preview)(preview(project, on, reporter))

    deployment, release = deploy_lasting(
        reference,
        on,
        overrides,
        reporter,
        reset=reset,
        unset=unset or (),
        replace=replace,
        replace_live=yes,
        attached=True,
    )
    host = deployment.platform.served_by(deployment.name)
    staying = watch or host is ServedBy.THIS_PROCESS
    with _explaining_stop(deployment, staying=staying):
        try:
            if not as_json:
                _print_connection(deployment)
            # A question would hold up the first save.
            asking = _NotesOnly(reporter) if watch else reporter
            _register_session(deployment, asking, as_json=as_json, optimize=optimize)
        except SessionError as error:
            if not staying:
                raise
            print_error(error)  # Leaving would take the deployment down.
        if isinstance(reporter, _WatchReporter):
            from synth_deploy.api.watching import Watch

            _deploy_saves(
                Watch(deployment, release, overrides, reporter, replace_live=yes), reporter, as_json
            )
        elif staying:
            _serve(deployment)
        elif host is ServedBy.OTHER_PROCESS:
            say(stderr(), f"Another process serves {deployment.name}, now with this revision.")
    return None


def _register_session(
    deployment: BaseDeployment, reporter: Reporter, *, as_json: bool, optimize: bool
) -> None:
    """Register the session, and print the line of `--json` whatever becomes of that."""
    session, settings = None, deployment.platform.settings
    try:
        if settings.session:
            from synth_deploy.sessions import registration

            session = registration.register(deployment, settings, reporter, start=optimize)
    finally:
        if as_json:
            print_json(_summary(deployment, session))
    if session and optimize:
        watch_session(session, to=stderr() if as_json else stdout())


def build(
    platform: Annotated[str, typer.Argument(metavar="PLATFORM", help="The platform to build for.")],
    task: Task,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the files go.")] = Path("dist"),
    as_json: Json = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Write what a deploy would upload, for your own tools. Needs no account."""
    from synth_deploy.deploying.without_account import export
    from synth_deploy.project.project import TaskReference, load_project

    release, files = export(
        load_project(TaskReference(task), platform, overrides), platform, out, TerminalReporter()
    )
    if as_json:
        paths = [str(file) for file in files]
        print_json(
            {"name": release.name, "platform": platform, "revision": release.revision.id, "files": paths}
        )
    else:
        say(stdout(), "\n".join(map(str, files)))


def policy(platform: Annotated[str, typer.Argument(metavar="PLATFORM", help="Such as lambda.")]) -> None:
    """Print the access policy that deploying to a platform needs."""
    from synth_deploy.platform.base import platform_class

    print(platform_class(platform).deployer_policy(), end="")


def _summary(deployment: BaseDeployment, session: Session | None) -> dict[str, Any]:
    """What a deploy prints under `--json`."""
    return {
        "name": deployment.name,
        "platform": deployment.platform.name,
        "url": deployment.url,
        "token": deployment.token,
        "revision": deployment.revision,
        "session": session.summary() if session else None,
    }


def _print_connection(deployment: BaseDeployment) -> None:
    """Print the URL and the token, and how to give them to the optimizer."""
    from synth_deploy.api.lasting import TOKEN_VARIABLE

    out, name, on = stdout(), deployment.name, deployment.platform.name
    say(out, "\n", (name, "bold"), f" is live on {on}\n")
    print_fields([("URL", deployment.url), ("Token", deployment.token), ("Revision", deployment.revision)])
    say(
        out,
        "\nFor the optimizer, run\n\n  ",
        (f"export {TOKEN_VARIABLE}=$(synth-deploy token {name} --on {on})", "cyan"),
    )
    say(out, "\nand set these in gepa.toml:\n")
    container = [
        "[container]",
        f"url = {json.dumps(deployment.url)}",
        f'auth_bearer_env = "{TOKEN_VARIABLE}"',
    ]
    workers = ["[gepa.pipeline.workers]", f"rollout = {deployment.client_concurrency}"]
    for line in workers if deployment.platform.settings.gepa_config else container + workers:
        say(out, (f"  {line}", "cyan"))
    say(out)


def run(
    platform: Annotated[str, typer.Argument(metavar="PLATFORM", help="Where to deploy.")],
    task: Task,
    arguments: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="What to run against the URL.")
    ],
    *,
    overrides: dict[str, Any],
) -> None:
    """Deploy, run a command against the URL, and tear down.

    The command finds the URL in $SYNTH_DEPLOY_URL and in place of {url}. For --config FILE.toml it gets a
    copy of that file that points at the URL. Its exit status becomes ours.
    """
    from synth_deploy.api.run_command import run_command

    raise typer.Exit(run_command(task, platform, overrides, arguments, TerminalReporter()))


@contextmanager
def _explaining_stop(deployment: BaseDeployment, *, staying: bool) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, say what is left behind. For a command that is `staying`, that is no error."""
    from synth_deploy.api.lasting import note_written_files

    try:
        yield
    except (KeyboardInterrupt, Terminated):
        name, on = deployment.name, deployment.platform.name
        kept = "keeps its URL, token and rollouts" if _is_served_here(deployment) else "is still up"
        say(stderr(), f"\nStopped. {name} {kept}.\nTo remove it: synth-deploy down {name} --on {on}")
        deployment.platform.stop_serving(name)
        note_written_files(deployment.platform, name, TerminalReporter())
        if not staying:
            raise


def _serve(deployment: BaseDeployment) -> None:
    """Print the logs of the deployment that this process serves, until it stops."""
    say(stderr(), ("Serving until Ctrl-C.", "dim"))
    _show_logs(deployment)
    while _is_served_here(deployment):
        time.sleep(_POLL_SECONDS)
    _explain_end(deployment)


def _deploy_saves(watch: Watch, reporter: _WatchReporter, as_json: bool) -> None:
    """Print the logs, and how each save's deploy went. A failed one leaves the last good revision serving."""
    first = watch.deployment
    was_served_here = _is_served_here(first)
    reporter.end_deploy()
    say(stderr(), ("Serving, and deploying each save, until Ctrl-C.", "dim"))
    _show_logs(first)
    for outcome in watch.deploys(lambda: not was_served_here or _is_served_here(first)):
        if isinstance(outcome, SynthDeployError):
            print_error(outcome)
            say(stderr(), mark(False), "This deploy failed. The last good revision is still serving.")
        else:
            say(stderr(), mark(True), f"Revision {outcome.revision} is serving.")
            try:
                _register_session(outcome, _NotesOnly(reporter), as_json=as_json, optimize=False)
            except SessionError as error:
                print_error(error)
            reporter.end_deploy()
    _explain_end(first)


def _is_served_here(deployment: BaseDeployment) -> bool:
    from synth_deploy.platform.base import ServedBy

    return deployment.platform.served_by(deployment.name) is ServedBy.THIS_PROCESS


def _explain_end(deployment: BaseDeployment) -> None:
    """Say that the deployment was removed, or fail because its server has stopped by itself."""
    platform, name = deployment.platform, deployment.name
    for _ in range(20):  # `down` stops the server a moment before it removes the rest.
        if name not in platform.names():
            return say(stderr(), f"{name} was removed.")
        time.sleep(_POLL_SECONDS)
    raise PlatformError(
        f"The server of {name} has stopped.", hint="Run this again to resume its open rollouts."
    )


def _show_logs(deployment: BaseDeployment) -> None:
    """Print the deployment's new log lines from a background thread, which goes on after an outage."""
    from synth_deploy.operations.logs import read_logs

    def follow(since: float) -> None:
        is_reported = False
        for _ in Tries(first_pause=1, longest_pause=30):
            try:
                for line in read_logs(deployment.platform, deployment.name, since, follow=True):
                    say(stderr(), (time.strftime("%H:%M:%S ", time.localtime(line.time)), "dim"), line.text)
                    since, is_reported = max(since, line.time + 0.001), False
            except PlatformError as error:
                if not is_reported:
                    print_error(error)
                is_reported = True

    threading.Thread(target=follow, args=(time.time(),), daemon=True).start()


def _show_preview(found: dict[str, Any]) -> None:
    """Print what `--dry-run` found."""
    machine = f" on {found['architecture']}" if found["architecture"] else ""
    say(
        stdout(),
        "\n",
        (found["name"], "bold"),
        f" for {found['platform']}, with Python {found['python']}{machine}",
    )
    _print_sizes("file", {each["path"]: each["size"] for each in found["files"]})
    _print_sizes(
        "package", {f"{each['name']}=={each['version']}": each["size"] for each in found["packages"]}
    )
    _print_section("Variables", [*found["env"], *(f"{name} (secret)" for name in found["secrets"])])
    _print_section("Resources", found["resources"])
    say(stdout(), "\nThis was a dry run: nothing was deployed.")


def _print_sizes(noun: str, sizes: dict[str, int]) -> None:
    """Print the largest files or packages with their sizes, under a heading with the total."""
    shown = sorted(sorted(sizes, key=lambda name: -sizes[name])[:_MOST_LINES])
    lines = [f"{size_text(sizes[name]):>9}  {name}" for name in shown]
    if hidden := len(sizes) - len(shown):
        lines.append(f"and {hidden:,} smaller ones, which --json lists")
    _print_section(f"{count_text(len(sizes), noun)}, {size_text(sum(sizes.values()))}", lines)


def _print_section(title: str, lines: list[str]) -> None:
    if lines:
        say(stdout(), (f"\n{title}", "bold"), *(f"\n  {line}" for line in lines))
