"""`synth-deploy eval`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from synth_deploy.cli.flags import Json, ScriptArguments, given
from synth_deploy.cli.output import TerminalReporter, print_json, say, stderr
from synth_deploy.common.errors import UsageError

_GATES = "Gates for CI, which exit with 7"


def _option(spelling: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(spelling, metavar=metavar, help=text, **more)


def evaluate(
    target: Annotated[
        str,
        typer.Argument(metavar="NAME|URL|TASK", help="A deployment, a URL, or a task to serve meanwhile."),
    ],
    arguments: ScriptArguments = None,
    prompts: Annotated[
        list[str] | None,
        _option("--prompt", "PROMPT", "seed (the default), a file, a session or a deployment. Repeats."),
    ] = None,
    model: Annotated[list[str] | None, _option("--model", "PROVIDER/NAME", "The policy. Repeats.")] = None,
    split: Annotated[
        str | None, _option("--split", "SPLIT", "Default: the held-out one, such as test.")
    ] = None,
    seeds: Annotated[str | None, _option("--seeds", "0-9", "Only these rows of the split.")] = None,
    repeats: Annotated[int | None, _option("--repeats", "N", "Rollouts for each row. Default: 1.")] = None,
    max_cost: Annotated[float | None, _option("--max-cost", "DOLLARS", "Start no rollout past this.")] = None,
    prices: Annotated[
        list[str] | None, _option("--price", "MODEL=IN,OUT", "Dollars for a million tokens. Repeats.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an interrupted evaluation.")] = False,
    runner: Annotated[
        str | None, _option("--runner", "platform|here", "Default: platform, for a deployment in a cloud.")
    ] = None,
    on: Annotated[
        str | None, _option("--on", "PLATFORM", "Where the deployment is, or where to serve the task.")
    ] = None,
    token_env: Annotated[
        str | None, _option("--token-env", "NAME", "The variable with a URL's token.")
    ] = None,
    report: Annotated[
        Path | None, _option("--report", "FILE", "Also write an HTML page that says why rows fail.")
    ] = None,
    as_json: Json = False,
    min_reward: Annotated[
        float | None, _option("--min-reward", "X", "Fail if a line scores less.", rich_help_panel=_GATES)
    ] = None,
    no_worse: Annotated[
        bool,
        typer.Option("--no-worse", help="Fail if a line is worse than the first.", rich_help_panel=_GATES),
    ] = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Score prompts on a split, and compare them.

    Each prompt runs with each model, and each later line is compared with the first. If it is interrupted,
    run it again: it pays only for the missing rollouts. A task takes the flags of a deploy.
    """
    from synth_deploy.api.evaluation import Evaluation, open_target
    from synth_deploy.cli.optimize.evaluation_view import show_evaluation
    from synth_deploy.sessions.evaluating import Options, check_gates, run_evaluation
    from synth_deploy.sessions.prompts import SEED, check_readable

    asked = given(models=model, split=split, seeds=seeds, repeats=repeats, max_cost=max_cost, prices=prices)
    shared = {name: overrides[name] for name in overrides.keys() & {"base_url", "concurrency"}}
    options, prompts = Options.parse(asked | shared | {"fresh": fresh, "runner": runner}), prompts or [SEED]
    _validate_gates(min_reward, no_worse, lines=len(prompts) * len(model or [None]))
    for prompt in prompts:
        check_readable(prompt)
    if report:
        from synth_deploy.report.page.writing import prepare_place

        prepare_place(report)

    reporter = TerminalReporter()
    with open_target(
        target,
        on,
        overrides,
        reporter,
        token_env=token_env,
        models=options.models,
        report=report,
        arguments=arguments or (),
    ) as opened:
        findings = run_evaluation(opened, prompts, options, reporter)
    if as_json:
        print_json({name: getattr(findings, name) for name in ("results", "split", "notes", "evaluation_id")})
        for note in findings.notes:
            say(stderr(), (note, "yellow"))
    else:
        show_evaluation(findings.results, findings.notes)
    if report:
        say(stderr(), f"Wrote the report to {Evaluation(findings).report(report)}")
    check_gates(findings.results, min_reward, no_worse)


def _validate_gates(min_reward: float | None, no_worse: bool, lines: int) -> None:
    if min_reward is not None and not math.isfinite(min_reward):
        raise UsageError("--min-reward must be a finite number.")
    if no_worse and lines < 2:
        raise UsageError(
            "--no-worse needs two prompts or two models to compare.",
            hint="Name the baseline first: --prompt seed --prompt FILE",
        )
