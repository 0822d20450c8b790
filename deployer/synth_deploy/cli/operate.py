"""The commands on a deployment: `ls`, `status`, `logs`, `token`, `rollback` and `down`."""

import re
import time
from typing import Annotated, Any

import typer

from synth_deploy.cli.flags import Account, Json, Name, On
from synth_deploy.cli.output import (
    TerminalReporter,
    print_fields,
    print_json,
    print_result,
    print_table,
    printable,
    say,
    stderr,
    stdout,
    time_text,
)
from synth_deploy.common.errors import UsageError
from synth_deploy.common.wording import count_text

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def ls(on: On = None, as_json: Json = False, *, account: Account) -> None:
    """List deployments on every platform that has credentials."""
    from synth_deploy.deploying.accounts import survey
    from synth_deploy.operations.listing import list_deployments

    found = survey(list_deployments, on, account)
    entries = [entry for entries in found.answers.values() for entry in entries]
    if as_json:
        print_json(entries)
    elif entries:
        columns = ("name", "platform", "state", "revision", "url")
        rows = ([entry[each] for each in columns] for entry in entries)
        print_table([each.upper() for each in columns], rows)
    else:
        say(stdout(), f"No deployments on {' or '.join(found.answers)}.")
    for entry in entries:
        if entry["state"] == "left over":
            remedy = f"synth-deploy down {entry['name']} --on {entry['platform']}"
            say(stderr(), (f"The process that made {entry['name']} is gone. Remove it: {remedy}", "yellow"))
    for name, error in found.skipped.items():
        say(stderr(), (f"Skipped {name}: {error.message}", "dim"))


def status(name: Name, on: On = None, as_json: Json = False, *, account: Account) -> None:
    """Show health, revision, settings, rollouts by state, latency, compute, model calls and dollars."""
    from synth_deploy.deploying.accounts import find_deployment
    from synth_deploy.operations.status import read_status

    facts = read_status(find_deployment(name, on, account))
    if as_json:
        return print_json(facts)
    health = ("healthy", "green") if facts["healthy"] else (f"not healthy ({facts['problem']})", "red")
    say(stdout(), (name, "bold"), f" on {facts['platform']} is ", health)
    models = [("Model", _describe_model(each)) for each in facts["models"]]
    return print_fields([*_status_fields(facts).items(), *models])


def _describe_model(usage: dict[str, Any]) -> str:
    """One model's calls and tokens, as `status` prints them."""
    sums = "{input_tokens:,} tokens in, {output_tokens:,} out, {throttled_seconds:,.1f} s throttled"
    uncounted = f" ({usage['uncounted_calls']:,} with estimated tokens)" if usage["uncounted_calls"] else ""
    return f"{usage['model']}: {count_text(usage['calls'], 'call')}{uncounted}, {sums.format(**usage)}"


def _status_fields(facts: dict[str, Any]) -> dict[str, object]:
    """The lines of `status`, by label. Empty ones are not printed."""
    from synth_deploy.deploying.history import describe_changes, describe_origin
    from synth_deploy.deploying.saved_settings import describe_settings
    from synth_deploy.search.costs.spending import dollars_text, total_text

    def revisions(current: bool) -> str:
        """The serving revision, or the others, each with its date."""
        chosen = (each for each in facts["revisions"] if (each["id"] == facts["revision"]) == current)
        return ", ".join(f"{each['id']} ({time_text(each['created_at'])})" for each in chosen)

    sessions = facts["sessions"]
    total = total_text([each["dollars"] for each in sessions], any(each["estimated"] for each in sessions))
    limits = "{concurrency} at once, {slots} to a worker, {timeout:g} s timeout, {attempts} attempts"
    return {
        "URL": facts["url"],
        "Revision": revisions(current=True),
        "Deployed": facts["history"] and describe_origin(facts["history"]),
        "Changed": facts["history"] and describe_changes(facts["history"]),
        "Kept": revisions(current=False),
        "Limits": facts["revision"] and limits.format(**facts),
        "Settings": ", ".join(describe_settings(facts["settings"]).values()),
        "Session": facts["session_id"],
        "Sessions": sessions and f"{len(sessions):,}, with dollars in all: {total}",
        "URL keys": ", ".join(facts["keys"]),
        "Rollouts": ", ".join(f"{count:,} {state}" for state, count in facts["rollouts"].items() if count)
        or "none",
        "Latency": ", ".join(
            f"{label} {seconds:.2f} s" for label, seconds in (facts["latency"] or {}).items()
        ),
        "Compute": f"{facts['compute_seconds']:,.1f} s in rollouts",
        "Dollars": f"{dollars_text(facts['dollars'], facts['estimated'])} for these rollouts' model calls",
    }


def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until Ctrl-C.")] = False,
    rollout: Annotated[
        str | None, typer.Option("--rollout", metavar="ID", help="Only this rollout's lines.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            "--since", metavar="AGE", help="Such as 30s, 10m, 2h or 7d. Default: 1h, or all of a rollout."
        ),
    ] = None,
    on: On = None,
    as_json: Json = False,
    *,
    account: Account,
) -> None:
    """Print what the task, its workers and the gateway printed."""
    from synth_deploy.deploying.accounts import find_platform
    from synth_deploy.operations.logs import read_logs

    since = since or ("7d" if rollout else "1h")
    start, empty = max(0.0, time.time() - _parse_age(since)), True
    platform = find_platform(name, on, account)
    for line in read_logs(platform, name, start, follow=follow, rollout=rollout):
        empty = False
        if as_json:
            print_json({"time": line.time, "text": line.text})
        else:
            print(time_text(line.time), printable(line.text), flush=follow)
    if empty:
        whose = f" for {rollout}" if rollout else ""
        say(stderr(), (f"Nothing was logged{whose} in the last {since}.", "dim"))


def _parse_age(age: str) -> float:
    """The seconds in an age such as `10m`."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])", age.strip().lower())):
        raise UsageError(
            f"--since cannot be {age!r}.", hint="Give a number and a unit, such as 30s, 10m, 2h or 7d."
        )
    return float(found[1]) * _UNITS[found[2]]


def token(
    name: Name,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Replace the token. The old one stops working.")
    ] = False,
    url: Annotated[
        bool, typer.Option("--url", help="Make a URL with a key of its own, for clients that send no header.")
    ] = False,
    revoke: Annotated[
        str | None,
        typer.Option("--revoke", metavar="KEY", help="Revoke a URL's key, by the id that status shows."),
    ] = None,
    on: On = None,
    as_json: Json = False,
    *,
    account: Account,
) -> None:
    """Print or rotate the token, or make or revoke a keyed URL."""
    from synth_deploy.deploying.accounts import find_deployment
    from synth_deploy.deploying.registry import Registry

    if rotate + url + (revoke is not None) > 1:
        raise UsageError("--rotate, --url and --revoke each do one thing.", hint="Give one at a time.")
    deployment = find_deployment(name, on, account)
    if revoke is not None:
        if revoke not in (keys := [key.id for key in deployment.record().keys]):
            raise UsageError(f"{name} has no such key.", hint=f"Its keys' ids: {', '.join(keys) or 'none'}.")
        deployment.revoke_key(revoke)
        answer, text = {"revoked": revoke}, f"Revoked {revoke}."
    elif url:
        key, text = deployment.issue_key()
        answer = {"key": key, "url": text}
        undo = f"synth-deploy token {name} --on {deployment.platform.name} --revoke {key}"
        say(stderr(), (f"To revoke it: {undo}", "dim"))
    else:
        if rotate:
            with Registry(deployment.platform, name).lock(TerminalReporter()):
                deployment.rotate_token()
        text = deployment.token
        answer = {"url": deployment.url, "token": text}
    print_result(as_json, {"name": name, "platform": deployment.platform.name, **answer}, text)


def rollback(
    name: Name,
    revision: Annotated[
        str | None,
        typer.Argument(metavar="REVISION", help="One that status lists. Default: the last to serve."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Even under a running session.")] = False,
    on: On = None,
    as_json: Json = False,
    *,
    account: Account,
) -> None:
    """Serve an earlier revision again, with no build or upload."""
    from synth_deploy.deploying.accounts import find_deployment
    from synth_deploy.deploying.registry import Registry
    from synth_deploy.sessions import registration

    deployment, reporter = find_deployment(name, on, account), TerminalReporter()
    if (
        not yes
        and registration.is_live(deployment)
        and not reporter.confirm(f"A session is running on {name}. Roll back?")
    ):
        raise UsageError(
            f"A session is running on {name}, and would mix the scores of two revisions.",
            hint="Cancel the session first, or add --yes.",
        )
    with reporter.step("Rolling back"), Registry(deployment.platform, name).lock(reporter):
        previous = deployment.record().current
        current = deployment.rollback(revision)
    answer = {"name": name, "platform": deployment.platform.name, "revision": current, "previous": previous}
    print_result(as_json, answer, f"{name} serves revision {current}, in place of {previous}.")


def down(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    on: On = None,
    as_json: Json = False,
    *,
    account: Account,
) -> None:
    """Remove a deployment with its rollouts, logs and secrets. Asks first, and saves its sessions."""
    from synth_deploy.api.lasting import remove
    from synth_deploy.deploying.accounts import find_platform

    platform = find_platform(name, on, account, strict=True)
    reporter = TerminalReporter()
    resources = platform.resources(name)
    say(stderr(), f"This removes from {platform.name}:", *(f"\n  {each}" for each in resources))
    say(stderr(), "Its sessions are saved on this machine first, and any that is running is cancelled.")
    if not (yes or reporter.confirm(f"Remove {name}?")):
        raise UsageError("Nothing was removed.", hint="To remove it without being asked, add --yes.")
    with reporter.step(f"Removing {name}"):
        saved = remove(platform, name, reporter)
    answer = {"name": name, "platform": platform.name, "removed": resources, "saved": list(map(str, saved))}
    print_result(as_json, answer, f"Removed {name} from {platform.name}.")
