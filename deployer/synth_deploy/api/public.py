"""`synth_deploy.deploy`, `optimize`, and `serve` with the `Handle` that it returns."""

import asyncio
import atexit
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import httpx

from synth_deploy.api.deployment import Deployment
from synth_deploy.api.lasting import deploy_lasting
from synth_deploy.api.origin import reference_to
from synth_deploy.api.temporary import Temporary
from synth_deploy.common.errors import CheckError, PlatformError, UsageError
from synth_deploy.common.home import explaining_disk_faults
from synth_deploy.common.overlap import in_background
from synth_deploy.common.process import exit_on
from synth_deploy.common.reporter import Reporter
from synth_deploy.contract.masking import PSEUDONYM
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.operations.logs import read_logs
from synth_deploy.project.project import TaskReference

if TYPE_CHECKING:
    from synth_deploy.sessions.session import Session

_COMPARED = {"/program": "seed_candidate", "/taskset": "splits"}


class Handle:
    """A temporary deployment, with the methods of `synth_containers.ContainerHandle`."""

    url: str
    """Carries its own key, so it works as it is in any client. Treat it as a secret."""
    deployment: Deployment
    pid: int | None = None

    def __init__(self, temporary: Temporary) -> None:
        self._temporary = temporary
        self._signals = ExitStack()
        self.deployment = Deployment.of(temporary.deployment)
        _, self.url = self.deployment.issue_key()

    def connection(self) -> Any:
        """A `synth_containers.ContainerConnection` to `url`, or its like where that is not installed."""
        try:
            return import_module("synth_containers").ContainerConnection(url=self.url)
        except ModuleNotFoundError:
            return SimpleNamespace(url=self.url, to_dict=lambda: {"url": self.url})

    def health(self, *, timeout_seconds: float = 30.0) -> dict[str, Any]:
        """The deployment's answer to `/health`."""
        try:
            with self.deployment.client() as client:
                return dict(client.get("/health", timeout=timeout_seconds).raise_for_status().json())
        except httpx.HTTPError as error:
            raise PlatformError(f"{self.deployment.name} is not healthy.", detail=str(error)) from error

    def logs(self) -> str:
        """What the task, its workers and the gateway have printed."""
        return "".join(
            f"{line.text}\n" for line in read_logs(self.deployment.platform, self.deployment.name, 0)
        )

    def down(self) -> None:
        """Remove the deployment. Calling it again does nothing."""
        self._temporary.remove()

    def __enter__(self) -> Self:
        self._signals.enter_context(exit_on(signal.SIGTERM, signal.SIGHUP))
        return self

    def __exit__(self, *exception: object) -> None:
        with self._signals:
            self.down()

    def __repr__(self) -> str:
        return f"<Handle {self.deployment.name} on {self.deployment.platform.name}>"


def serve(task: object, *, on: str, quiet: bool = False, **settings: Any) -> Handle:
    """Deploy a task for as long as this program needs it, in place of `container.serve()` and a tunnel.

        with synth_deploy.serve(container, on="modal", secrets=["OPENAI_API_KEY"]) as handle:
            url = handle.connection().url

    `task` is a `Container`, an ASGI app, or a path as the command line takes it. The other keywords are
    the settings of `[tool.synth-deploy]`. `quiet` turns off the progress lines on stderr.
    """
    with exit_on(signal.SIGTERM, signal.SIGHUP), explaining_disk_faults():
        temporary = Temporary(reference_to(task), on, settings, Reporter() if quiet else _StderrReporter())
        try:
            if temporary.deployment.platform.settings.check:
                _check_same_task(task, temporary.deployment)
            return Handle(temporary)
        except BaseException:
            temporary.remove()
            raise


def deploy(
    task: object,
    *,
    on: str,
    quiet: bool = False,
    replace_live: bool = False,
    reset: bool = False,
    unset: Sequence[str] = (),
    replace: bool = False,
    **settings: Any,
) -> Deployment:
    """Deploy a task, or update it in place, and register a pending session. It stays up until `down()`.

        deployment = synth_deploy.deploy("task.py", on="lambda", concurrency=64)
        print(deployment.url, deployment.token)

    The arguments are those of `serve`. Changing the task under a running session takes `replace_live=True`.
    It keeps the settings of the last deploy, but for those in `unset`, or none with `reset=True`.
    Taking over another project's deployment takes `replace=True`.
    """
    reporter = Reporter() if quiet else _StderrReporter()
    with explaining_disk_faults():
        unset = [unset] if isinstance(unset, str) else unset
        deployment, _ = deploy_lasting(
            reference_to(task),
            on,
            settings,
            reporter,
            reset=reset,
            unset=unset,
            replace=replace,
            replace_live=replace_live,
        )
        if deployment.platform.settings.session:
            from synth_deploy.sessions import registration

            registration.register(deployment, deployment.platform.settings, reporter, start=False)
    return Deployment.of(deployment)


def optimize(*, on: str = "local", fresh: bool = False, quiet: bool = False, **settings: Any) -> None:
    """Have a session do this script's DSPy or gepa search, as `synth-deploy optimize` would.

        synth_deploy.optimize(on="modal", secrets=["OPENAI_API_KEY"])
        optimized = dspy.GEPA(...).compile(program, trainset=train, valset=val)

    Call it anywhere before the search. The other keywords are the settings of `[tool.synth-deploy]`.
    """
    from synth_deploy.api.optimizing import Optimization
    from synth_deploy.runtime.slot.scripts.here import UNDER_COMMAND_VARIABLE, replace_search
    from synth_deploy.runtime.slot.scripts.search import never_reached
    from synth_deploy.search.costs.spending import cost_text
    from synth_deploy.search.results import generation_text

    if os.environ.get(UNDER_COMMAND_VARIABLE):
        return
    if not os.path.isfile(file := getattr(sys.modules["__main__"], "__file__", "")):
        raise UsageError(
            "Each worker runs the script, and this code is in none.", hint="Save it as a .py file."
        )
    reporter = Reporter() if quiet else _StderrReporter()
    task = TaskReference(file, as_main=True, argv=sys.argv[1:], is_script=True)
    optimization = Optimization(task, on, settings, reporter, fresh=fresh)

    def follow(session: "Session") -> None:
        for event in session.stream(through_pauses=False):
            if event["event"] == "generation_complete":
                reporter.note(generation_text(event))

    def run_session(digest: str) -> dict[str, Any]:
        atexit.unregister(warn)
        with exit_on(signal.SIGTERM, signal.SIGHUP), explaining_disk_faults():
            results = optimization.run(follow, digest)
        # If the script then crashes, running it again finds this search done.
        atexit.register(lambda: None if hasattr(sys, "last_value") else optimization.forget())
        spent = f"{results['usage']['rollouts']:,} rollouts, {cost_text(results['usage']['cost'])}"
        reporter.note(f"{results['heldout']['summary']} Spent: {spent}.")
        reporter.note(f"For the whole report: synth-deploy session report {results['session_id']}")
        return dict(results)

    def refuse(message: str) -> NoReturn:
        atexit.unregister(warn)
        raise SystemExit(f"synth-deploy: {message}")

    warn = atexit.register(partial(reporter.note, never_reached(file).partition("\n")[0]))
    replace_search(run_session, refuse)


class _StderrReporter(Reporter):
    """Prints each step and note as a plain line on stderr."""

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        self.note(f"{title}...")
        yield

    def note(self, text: str) -> None:
        print(f"synth-deploy: {text}", file=sys.stderr, flush=True)


def _check_same_task(task: Any, deployment: BaseDeployment) -> None:
    """Fail if the deployed seed prompt or splits differ from those of this program's `Container`.

    The platform makes the task again from source, without this process's environment variables or state.
    """
    if not hasattr(task, "fastapi"):  # A bare app may need its lifespan to have run.
        return
    # In a thread, since the caller may have an event loop running.
    here = in_background(partial(asyncio.run, _own_answers(task.fastapi()))).result()
    with deployment.client() as client:
        for route, expected in here.items():
            reply = client.get(route)
            if reply.is_success and not _is_same(expected, found := reply.json().get(_COMPARED[route])):
                raise CheckError(
                    f"The deployed task is not the one in this program: its {_COMPARED[route]} differs.",
                    # Not the program's own, which may hold a secret that we were never given.
                    detail=f"The deployed one has: {found!r:.300}",
                    hint="Pass the variables that it reads with env= or secrets=. "
                    "If it differs from run to run by design, pass check=False.",
                )


def _is_same(here: Any, deployed: Any) -> bool:
    """Whether two JSON values are equal, where a secret's pseudonym in `deployed` matches any text."""
    around = PSEUDONYM.split(json.dumps(deployed, sort_keys=True))[::2]
    pattern = ".+?".join(map(re.escape, around))
    return here == deployed or bool(re.fullmatch(pattern, json.dumps(here, sort_keys=True)))


async def _own_answers(app: Any) -> dict[str, Any]:
    """The seed prompt and splits that this process's app gives, by route."""
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://task") as client:
        replies = {route: await client.get(route) for route in _COMPARED}
    return {route: reply.json().get(_COMPARED[route]) for route, reply in replies.items() if reply.is_success}
