"""`synth-deploy rollouts`: list, show, cancel and export."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from synth_deploy.cli.flags import Account, Json, Name, On
from synth_deploy.common.errors import UsageError


class Action(StrEnum):
    LIST = "list"
    SHOW = "show"
    CANCEL = "cancel"
    EXPORT = "export"


def _filter_option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Which to list or export")


def rollouts(
    name: Name,
    action: Annotated[
        Action, typer.Argument(metavar="ACTION", help="list (the default), show ID, cancel ID or export.")
    ] = Action.LIST,
    rollout_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="The rollout to show or cancel.")
    ] = None,
    state: Annotated[
        str | None, _filter_option("--state", "STATE", "queued, running, completed, failed or terminated.")
    ] = None,
    row: Annotated[str | None, _filter_option("--row", "ID", "A row such as test:5, or a split.")] = None,
    prompt: Annotated[
        str | None, _filter_option("--prompt", "ID|WORDS", "A prompt's id, or words in it.")
    ] = None,
    session: Annotated[
        str | None, _filter_option("--session", "ID", "A session, an evaluation, or NAME.")
    ] = None,
    min_reward: Annotated[
        float | None, _filter_option("--min-reward", "X", "A reward of at least X.")
    ] = None,
    max_reward: Annotated[float | None, _filter_option("--max-reward", "X", "A reward of at most X.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="List the newest N.")] = 50,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Export to this file. Default: stdout.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Export CSV, as --out FILE.csv does.")] = False,
    as_text: Annotated[
        bool, typer.Option("--text", help="Show text, as in a terminal, in a pipe too.")
    ] = False,
    on: On = None,
    as_json: Json = False,
    *,
    account: Account,
) -> None:
    """List, show, cancel or export rollouts."""
    from synth_deploy.cli import rollouts_view as view
    from synth_deploy.deploying.accounts import find_deployment
    from synth_deploy.operations.rollouts.selection import RolloutFilter

    if bool(rollout_id) != (action in (Action.SHOW, Action.CANCEL)):
        problem = "takes no id" if rollout_id else "needs a rollout's id"
        raise UsageError(f"{action} {problem}.", hint="See: synth-deploy rollouts --help")
    if (out or as_csv) and action != Action.EXPORT:
        raise UsageError(
            "Only export writes a file.", hint=f"Try: synth-deploy rollouts {name} export --out FILE"
        )
    if session == name:
        from synth_deploy.sessions.session import find_session

        session = find_session(name, with_results=True).session_id
    selection = RolloutFilter(state, min_reward, max_reward, row, prompt, session)
    deployment = find_deployment(name, on, account)

    if action == Action.LIST:
        view.list_rollouts(deployment, selection, limit, as_json)
    elif action == Action.EXPORT:
        view.export_rollouts(deployment, selection, out, as_csv, as_json)
    elif action == Action.SHOW:
        view.show_one(deployment, rollout_id or "", as_text or sys.stdout.isatty(), as_json)
    else:
        view.cancel_one(deployment, rollout_id or "", as_json)
