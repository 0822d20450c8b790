"""The commands, with the examples that their help shows."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from synth_deploy.cli.deploy import build, deploy, policy, run
from synth_deploy.cli.flags import with_account, with_settings
from synth_deploy.cli.help import Command, Group
from synth_deploy.cli.operate import down, logs, ls, rollback, status, token
from synth_deploy.cli.optimize.evaluate import evaluate
from synth_deploy.cli.optimize.optimize import optimize
from synth_deploy.cli.rollouts_command import rollouts
from synth_deploy.cli.start import doctor, init
from synth_deploy.project.platform_settings import platform_names

DEPLOY, OPERATE, START = "Deploy", "Operate", "Get started"


def create_app(only: str = "") -> typer.Typer:
    """Build the command line. If `only` names a command, build just that one, which starts faster."""
    app = typer.Typer(
        cls=Group,
        epilog="init mytask\nlocal mytask/task.py\nmodal mytask/task.py --secret OPENAI_API_KEY",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)

    def add(
        panel: str,
        name: str,
        make: Callable[[], Callable[..., None]],
        *examples: str,
        help: str | None = None,
    ) -> None:
        """Declare a command with its help panel and examples. `make` builds its function on demand."""
        if only in ("", name):
            epilog = "\n".join(f"{name} {example}".rstrip() for example in examples)
            app.command(name, cls=Command, help=help, epilog=epilog, rich_help_panel=panel)(make())

    add(START, "init", lambda: init, "mytask", "mytask --template classifier")
    add(START, "doctor", partial(with_account, doctor), "", "http://127.0.0.1:8000", "mytask")
    for platform in platform_names():
        add(
            DEPLOY,
            platform,
            partial(with_settings, deploy, platform=platform),
            "task.py",
            "task.py:container --secret OPENAI_API_KEY --concurrency 64",
            "task.py --model openai/gpt-4o-mini --optimize",
            help=f"Deploy a task to {platform}, and print its URL and token.\n\n"
            "Run it again to update the task; the URL and token stay the same. "
            "Flags win over [tool.synth-deploy] in the task's pyproject.toml.",
        )
    add(
        DEPLOY,
        "run",
        partial(with_settings, run, session=False),
        "modal task.py -- synth-optimizers gepa run --config gepa.toml",
        "lambda task.py -- python optimize.py --url {url}",
    )
    add(DEPLOY, "build", partial(with_settings, build, session=False), "lambda task.py --out dist")
    add(DEPLOY, "policy", lambda: policy, "lambda")
    add(OPERATE, "ls", partial(with_account, ls), "", "--on lambda --region eu-west-1")
    add(OPERATE, "status", partial(with_account, status), "mytask")
    add(OPERATE, "logs", partial(with_account, logs), "mytask --follow", "mytask --rollout ID --since 2d")
    add(
        OPERATE,
        "rollouts",
        partial(with_account, rollouts),
        "mytask --state failed",
        "mytask --session ID --row test --max-reward 0",
        "mytask show ID",
        "mytask cancel ID",
        "mytask export --out rollouts.jsonl",
        "mytask export --out failures.csv --max-reward 0",
    )
    add(OPERATE, "token", partial(with_account, token), "mytask", "mytask --rotate", "mytask --url")
    add(OPERATE, "rollback", partial(with_account, rollback), "mytask", "mytask REVISION")
    add(OPERATE, "down", partial(with_account, down), "mytask", "mytask --on modal --yes")
    add(
        "Optimize",
        "optimize",
        partial(with_settings, optimize),
        "train.py --on modal --secret OPENAI_API_KEY",
        "train.py --max-cost 5 -- --epochs 3",
        "task.py --out best.txt",
    )
    add(
        "Optimize",
        "eval",
        partial(with_settings, evaluate, session=False),
        "task.py",
        "mytask --prompt seed --prompt mine.txt",
        "mytask --prompt mine.txt --min-reward 0.8",
    )
    if only:
        return app if app.registered_commands else create_app()

    from synth_deploy.cli.optimize import session

    app.add_typer(session.app, name="session", rich_help_panel="Optimize")
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"synth-deploy {version('synth-deploy')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve a prompt-optimization task from Modal, AWS Lambda or your own machine."""
