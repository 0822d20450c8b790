"""`synth-deploy optimize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from synth_deploy.cli.flags import Json, ScriptArguments, Task
from synth_deploy.cli.output import TerminalReporter, print_json, say, stderr, stdout


def optimize(
    task: Task,
    arguments: ScriptArguments = None,
    on: Annotated[str, typer.Option("--on", metavar="PLATFORM", help="Where rollouts run.")] = "local",
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the best prompt: as text, .json or .toml."),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an interrupted search.")] = False,
    as_json: Json = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Deploy a task, optimize its prompt, and remove the deployment.

    A DSPy or gepa script runs on this machine, gets the search's result from its own call, and goes on. Its
    exit status becomes ours. If the command is interrupted, run it again: it pays for no rollout twice.
    """
    from synth_deploy.api.optimizing import Optimization, run_script
    from synth_deploy.cli.optimize.session_view import show_outcome, show_progress
    from synth_deploy.project.project import TaskReference
    from synth_deploy.sessions.prompts import write_result
    from synth_deploy.sessions.session import Session

    reporter, console = TerminalReporter(), stderr() if as_json else stdout()
    optimization = Optimization(
        TaskReference(task, argv=arguments or ()), on, overrides, reporter, fresh=fresh
    )

    def follow(session: Session) -> None:
        if show_progress(session, console)["status"] == "completed":
            show_outcome(session, console)

    status = 0
    if optimization.project.spec.is_script:
        status = run_script(optimization, follow, reporter, to_stderr=as_json)
    else:
        optimization.run(follow)
    if session := optimization.session:
        if as_json:
            print_json(session.results())
        if out:
            write_result(out, session)
            say(stderr(), f"Wrote the best prompt to {out}.")
        if status == 0:
            optimization.forget()
    raise typer.Exit(status)
