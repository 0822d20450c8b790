"""The commands for getting started: `init` and `doctor`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from synth_deploy.cli.flags import FLAGS, Account, Json, On, given
from synth_deploy.cli.output import mark, print_json, say, stdout
from synth_deploy.common.errors import PlatformError, UsageError
from synth_deploy.search.variables import token_from

if TYPE_CHECKING:
    from synth_deploy.platform.base import Finding


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the project goes.")],
    template: Annotated[
        str,
        typer.Option(
            "--template",
            "-t",
            metavar="NAME",
            help="starter (needs no key), classifier, agent, dspy, typescript or rust.",
        ),
    ] = "starter",
    as_json: Json = False,
) -> None:
    """Write a project that is ready to deploy."""
    from synth_deploy.project.scaffold import create_project, first_steps

    written = create_project(folder, template)
    if as_json:
        return print_json({"template": template, "files": [str(each) for each in written]})
    say(stdout(), f"Wrote {', '.join(each.name for each in written)} to {folder}. Next:\n")
    for step in [f"cd {shlex.quote(str(folder))}"] * (folder != Path()) + first_steps(folder):
        say(stdout(), (f"  {step}", "cyan"))
    say(stdout())
    return None


def doctor(
    target: Annotated[
        str | None, typer.Argument(metavar="URL", help="Any container's URL, or a deployment's name.")
    ] = None,
    token_env: Annotated[
        str | None,
        typer.Option("--token-env", metavar="NAME", help="The variable that holds the URL's token."),
    ] = None,
    check: Annotated[bool, typer.Option("--check/--no-check", help="Run one rollout at the URL.")] = True,
    model: Annotated[
        str | None, typer.Option("--model", metavar="PROVIDER/NAME", help=FLAGS["model"].help)
    ] = None,
    base_url: Annotated[
        str | None, typer.Option("--base-url", metavar="URL", help=FLAGS["base_url"].help)
    ] = None,
    on: On = None,
    as_json: Json = False,
    *,
    account: Account,
) -> None:
    """Check credentials, quotas and tools, or check a URL.

    Given a URL, it makes the optimizer's calls and says what the optimizer would trip on.
    """
    report = _DoctorReport(as_json)
    if target is None:
        from synth_deploy.operations.doctor import check_platforms, check_tools, optional_tools

        report.add("tools", check_tools())
        report.add("tools", optional_tools(), required=False)
        ready, lacking = check_platforms(on, account)
        for name, findings in ready.items():
            report.add(name, findings)
        for name, finding in lacking.items():
            report.add(name, [finding], required=False)
    else:
        from synth_deploy.operations.conformance import check_url
        from synth_deploy.project.settings import Settings

        settings = Settings.parse(given(check=check, model=model, base_url=base_url))
        report.add("contract", check_url(*_url_and_token(target, token_env, on, account), settings))
    if as_json:
        print_json({"ok": report.ok, "findings": report.rows})
    raise typer.Exit(0 if report.ok else 1)


def _url_and_token(
    target: str, token_env: str | None, on: str | None, account: dict[str, Any]
) -> tuple[str, str | None]:
    """The URL and token for `doctor`'s target, which is a URL or a deployment's name."""
    from synth_deploy.platform.base import ServedBy

    if target.lower().startswith(("http://", "https://")):
        return target, token_from(token_env)
    if any(sign in target for sign in ".:/"):
        raise UsageError(
            f"{target} is neither a URL nor a deployment's name.",
            hint="A URL starts with http:// or https://.",
        )
    from synth_deploy.deploying.accounts import find_deployment

    deployment = find_deployment(target, on, account)
    if deployment.platform.served_by(target) is ServedBy.NOBODY:
        raise PlatformError(f"{target} is stopped.", hint="Deploy it again to serve it.")
    return deployment.url, deployment.token


class _DoctorReport:
    """Collects `doctor`'s findings, and prints each as it comes unless it is `silent`."""

    def __init__(self, silent: bool) -> None:
        self.ok, self._silent = True, silent
        self.rows: list[dict[str, Any]] = []

    def add(self, subject: str, findings: Iterable[Finding], *, required: bool = True) -> None:
        """Add findings under a subject. Those that are not `required` cannot fail the command."""
        for finding in findings:
            self.ok &= finding.ok or not required
            if not self._silent:
                if not self.rows or self.rows[-1]["subject"] != subject:
                    say(stdout(), (subject, "bold"))
                say(
                    stdout(),
                    "  ",
                    mark(finding.ok) if finding.ok or required else ("- ", "dim"),
                    finding.text,
                )
                if finding.hint:
                    say(stdout(), (f"    {finding.hint}", "yellow"))
            self.rows.append({"subject": subject, "required": required, **asdict(finding)})
