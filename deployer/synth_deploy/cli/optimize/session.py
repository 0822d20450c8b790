"""`synth-deploy session ...`"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from synth_deploy.cli.flags import (
    FLAGS,
    SESSION_FLAGS,
    SESSION_PANEL,
    Account,
    Json,
    On,
    with_account,
    with_flags,
)
from synth_deploy.cli.optimize import session_view as view
from synth_deploy.cli.output import (
    TerminalReporter,
    print_fields,
    print_json,
    print_result,
    say,
    stderr,
    stdout,
)

if TYPE_CHECKING:
    from synth_deploy.search.findings import Result
    from synth_deploy.sessions.session import Session

app = typer.Typer(no_args_is_help=True, help="Run and inspect optimization sessions.")

Which = Annotated[
    str, typer.Argument(metavar="SESSION", help="A session's id, or a deployment's name for its latest one.")
]
WithResults = Annotated[
    str,
    typer.Argument(
        metavar="SESSION",
        help="A session's id or saved file, or a deployment's name for its latest one with results.",
    ),
]

_SETTING_FLAGS = {name: FLAGS[name] for name in ("model", "base_url", *SESSION_FLAGS) if name != "session"}


@app.command()
@with_account
@partial(with_flags, parameter="options", panels={SESSION_PANEL: _SETTING_FLAGS})
def create(
    target: Annotated[
        str, typer.Argument(metavar="NAME|URL", help="A deployment, or any URL that serves the contract.")
    ],
    optimize: Annotated[
        bool, typer.Option("--optimize", help="Start it without asking, and show its progress.")
    ] = False,
    on: On = None,
    as_json: Json = False,
    *,
    options: dict[str, Any],
    account: Account,
) -> None:
    """Register a session. Settings that are left out are the deployment's."""
    from synth_deploy.deploying.accounts import find_deployment
    from synth_deploy.sessions import registration

    reporter = TerminalReporter()
    if "://" in target:
        session = registration.create_for_url(target, options, reporter, start=optimize)
    else:
        deployment = find_deployment(target, on, account)
        session = registration.create(deployment, options, reporter, start=optimize)
    if as_json:
        print_json(session.summary())
    if optimize:
        view.watch_to_results(session, as_json)
    elif not as_json:
        say(stdout(), session.session_id)


@app.command()
def ls(as_json: Json = False) -> None:
    """List the sessions, and then the evaluations, of this machine and of every deployment in reach."""
    from synth_deploy.sessions.machine import listing

    if as_json:
        print_json({"sessions": listing()})
    else:
        view.show_sessions(listing())


@app.command()
def status(which: Which, as_json: Json = False) -> None:
    """Show a session's status and progress."""
    view.show_status(_find(which).status(), as_json)


@app.command()
def watch(which: Which, as_json: Json = False) -> None:
    """Follow a session until it stops. With --json, one event a line. Ctrl-C leaves it running."""
    view.watch_session(_find(which), as_json=as_json, pause_on_interrupt=False)


@app.command()
def pause(which: Which, as_json: Json = False) -> None:
    """Start no more rollouts. Those under way are kept."""
    view.show_status(_find(which).pause(), as_json)


@app.command()
def resume(
    which: Which,
    follow: Annotated[bool, typer.Option("--watch", help="Show its progress; Ctrl-C pauses it.")] = False,
    runner: Annotated[
        str | None, typer.Option("--runner", metavar="platform|here", help="Where it runs from now on.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a pending session, or go on with a paused or failed one."""
    from synth_deploy.sessions import registration
    from synth_deploy.sessions.session import unfinished

    session = _find(which)
    resumed = registration.resume(session, runner, TerminalReporter())
    blocked = resumed["status"] == "pending" and resumed.get("detail")
    if as_json or not (follow or blocked):
        view.show_status(resumed, as_json)
    if blocked:
        raise unfinished(resumed)
    if follow:
        view.watch_to_results(session, as_json)


@app.command()
def cancel(which: Which, as_json: Json = False) -> None:
    """End a session for good, and revoke its URL key."""
    view.show_status(_find(which).cancel(), as_json)


@app.command()
def results(
    which: WithResults,
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Also write the best prompt: as text, .json or .toml."),
    ] = None,
    candidate: Annotated[
        str | None, typer.Option("--candidate", metavar="ID", help="Write this prompt of the Pareto front.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the best prompt, and how it compares with the seed prompt."""
    from synth_deploy.cli.optimize.evaluation_view import show_evaluation
    from synth_deploy.sessions.prompts import write_result

    found = (session := _find(which, with_results=True)).results()
    if out:
        write_result(out, session, candidate)
    if as_json:
        print_json(found)
    elif lines := dict(found).get("results"):  # An evaluation's
        show_evaluation(cast("list[Result]", lines), found.get("notes", []))
    else:
        view.show_results(found, stdout())
    if out:
        say(stderr(), f"Wrote {candidate or 'the best prompt'} to {out}.")


@app.command()
def report(
    which: WithResults,
    out: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Default: SESSION.html")] = None,
    as_json: Json = False,
) -> None:
    """Write the results as one self-contained HTML page."""
    session = _find(which, with_results=True)
    path = session.report(out or Path(f"{session.session_id}.html").name)
    print_result(as_json, {"session_id": session.session_id, "path": str(path.absolute())}, str(path))


@app.command()
def serve(
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", min=0, max=65_535, help="Default: the last one used.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve the sessions API on loopback until Ctrl-C. The other commands do not need it."""
    from contextlib import suppress

    from synth_deploy.sessions import machine
    from synth_deploy.sessions.server import create_server, listen

    listener, serving = listen(port), create_server()
    url, key = machine.api_url(), machine.api_key()
    if as_json:
        print_json({"api_url": url, "api_key": key})
    else:
        print_fields([("URL", url), ("Key", key)])
    say(stderr(), ("Serving the sessions API until Ctrl-C. Running sessions go on without it.", "dim"))
    with suppress(KeyboardInterrupt):
        serving.run([listener])


def _find(which: str, *, with_results: bool = False) -> Session:
    from synth_deploy.sessions.session import find_session

    return find_session(which, with_results=with_results)
