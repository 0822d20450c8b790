"""`synth-deploy eval` on the user's machine: choose the rollouts, start them as a session, and follow that.

The same command finds the same evaluation again, until it has shown the complete results.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from synth_deploy.common.errors import PlatformError, SessionError, SynthDeployError, UsageError
from synth_deploy.common.process import Terminated
from synth_deploy.common.reporter import Reporter
from synth_deploy.contract.client import TaskClient
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.masking import masked
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.platform.base import ServedBy
from synth_deploy.project.settings import Count, Settings
from synth_deploy.search.findings import Findings, Result
from synth_deploy.search.journal import JournalReader, key_of
from synth_deploy.search.program import Program
from synth_deploy.search.request import Dollars, Prices, RowChoice, Seeds, SessionRequest, Url
from synth_deploy.search.rollouts import MOST_AT_ONCE, PATIENCE_SECONDS
from synth_deploy.search.rows import HELDOUT_SPLITS, Splits, split_names
from synth_deploy.sessions.evaluation import Line, RolloutList, read_findings
from synth_deploy.sessions.machine import (
    DeploymentService,
    MachineService,
    deployment_service,
    machine_service,
    service_for_url,
)
from synth_deploy.sessions.prompts import PromptSource, label, resolve
from synth_deploy.sessions.record import ON_PLATFORM, SessionRecord, new_id
from synth_deploy.sessions.runner import Runner, RunnerContext
from synth_deploy.sessions.service import RunnerChoice, as_session_errors

TOO_MANY_ROLLOUTS = 100_000
# The mean of rewards that are exactly at the minimum can come out a hair below it.
_ROUNDING = 1e-9


class GateError(SynthDeployError):
    """An evaluation ran, and did not meet `--min-reward` or `--no-worse`."""

    exit_code = 7


class Options(BaseModel):
    """What an evaluation is asked to do, apart from its prompts."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    models: list[str] = []
    base_url: Url | None = None
    split: str | None = None
    seeds: Seeds | None = None
    repeats: Count = 1
    max_cost: Dollars | None = Field(None, gt=0)
    prices: Prices = {}
    concurrency: Count | None = Field(None, le=10_000)
    fresh: bool = False
    runner: Literal["platform", "here"] | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            options = cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            # The value is not repeated: it may be a key.
            raise UsageError(
                f"The evaluation's {problem['loc'][0]} cannot be used: "
                f"{problem['msg'].removeprefix('Value error, ')}."
            ) from None
        for model in options.models:
            Settings.parse({"model": model})
        return options


@dataclass(frozen=True)
class EvaluatedTask:
    """Where an evaluation sends its rollouts."""

    name: str
    url: str = field(repr=False)
    token: str | None = field(repr=False)
    version: str
    """An evaluation resumes only while this stays the same."""
    service: MachineService
    """The service that stores the evaluation."""
    at_once: int | None = None
    defaults: Json = field(default_factory=dict)
    """The settings that hold where the evaluation gives none."""

    @classmethod
    def of(cls, deployment: BaseDeployment) -> Self:
        """A deployment. It stores its evaluations, unless it is temporary and so would not outlive them."""
        service, record = deployment_service(deployment), deployment.record()
        if service.is_stopped():
            raise PlatformError(
                f"{deployment.name} is stopped.",
                hint="Deploy it again, or give the task's file in its place.",
            )
        return cls(
            deployment.name,
            record.url,
            deployment.token,
            version=f"{record.url} {record.current}",
            service=machine_service() if record.holder else service,
            at_once=deployment.client_concurrency,
            defaults=service.default_settings(),
        )

    @classmethod
    def at(cls, url: str, token: str | None) -> Self:
        """Any URL. As for a session, the bare URL of a deployment that this machine knows needs no token."""
        try:
            url = TypeAdapter[str](Url).validate_python(url)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"The URL cannot be used: {problem}.") from None
        if not token and isinstance(service := service_for_url(url), DeploymentService):
            return cls.of(service.deployment)
        return cls(masked(url), url, token, version=masked(url), service=machine_service())


def run_evaluation(
    target: EvaluatedTask, prompts: Sequence[PromptSource], options: Options, reporter: Reporter
) -> Findings:
    """Score the prompts, paying only for the rollouts that an earlier try has not run."""
    with as_session_errors(), TaskClient(target.url, target.token, patience=PATIENCE_SECONDS) as client:
        rollouts = _choose_rollouts(client, target, prompts, options)
    resume_key = key_of("evaluation", (target.version, rollouts.identity))
    # An evaluation goes on where it began. Release 0.2.0 stored some of a deployment's on this machine.
    service = machine_service() if machine_service().store.index.read().get(resume_key) else target.service
    request = _request(service, target, rollouts, options)
    session = _open(service, resume_key, request, rollouts, fresh=options.fresh)

    total, journal = len(rollouts.by_key()), JournalReader(service.store.journal(session.id), None)
    reporter.note(f"Scoring {len(rollouts.rows):,} {rollouts.split!r} rows: {total:,} rollouts.")
    if paid := sum(each.tries > 0 for each in journal.rollouts.values()):
        reporter.note(f"Resuming: {paid:,} of them are paid for already. To start anew, add --fresh.")
    if session.status != "completed":
        session = _run(service, session, target, total, reporter)
    if not session.results:
        stopped = f"The evaluation was {session.status} by another command."
        raise SessionError(session.detail or stopped, hint=session.hint or "")
    findings = read_findings(service.store, replace(session, request=request), target.url, target.token or "")
    if session.status == "completed":
        service.store.set_in_index({resume_key: None})
    return findings


def _choose_rollouts(
    client: TaskClient, target: EvaluatedTask, prompts: Sequence[PromptSource], options: Options
) -> RolloutList:
    """Read the prompts and fetch the rows, to list every rollout that the evaluation needs."""
    program, splits = Program.checked(client.program()), Splits(client)
    defaults = target.defaults | ({"base_url": options.base_url} if options.base_url else {})
    models = [Settings.parse(defaults | {"model": each}) for each in options.models]
    lines = []
    for position, prompt in enumerate(prompts, 1):
        candidate = resolve(prompt, program.seed_candidate)
        for settings in models or [Settings.parse(defaults)]:
            lines.append(Line(label(prompt, position), candidate, settings.model, settings.policy))
    split, seeds = _held_out(splits, defaults)
    if options.split not in (None, split):
        split, seeds = str(options.split), None
    ids = splits.ids(split, options.seeds or seeds)
    if len(lines) * len(ids) * options.repeats >= TOO_MANY_ROLLOUTS:
        raise UsageError(
            f"An evaluation must have fewer than {TOO_MANY_ROLLOUTS:,} rollouts.",
            hint="Choose rows with --seeds, or use fewer prompts, models or repeats.",
        )
    rows = splits.rows(split, ids)
    return RolloutList(target.name, client.name(), program.seed, split, rows, lines, options.repeats)


def _held_out(splits: Splits, defaults: Json) -> tuple[str, list[int] | None]:
    """The split and the row seeds to score by default: those that the deployment's sessions hold out."""
    choice = RowChoice(**{name: defaults[name] for name in defaults.keys() & RowChoice.model_fields})
    if choice.heldout_split or choice.heldout_seeds:
        return split_names(splits, choice)[1], choice.heldout_seeds
    return next((name for name in HELDOUT_SPLITS if name in splits.names), splits.names[0]), None


def _request(
    service: MachineService, target: EvaluatedTask, rollouts: RolloutList, options: Options
) -> SessionRequest:
    """Build the request with the evaluation's limits. By default a deployment in a cloud runs it."""
    deployment = service.deployment if isinstance(service, DeploymentService) else None
    if options.runner == ON_PLATFORM and not deployment:
        raise UsageError("Only a lasting deployment has a platform to run on.", hint="Leave --runner out.")
    stays_up = deployment and deployment.platform.served_by(deployment.name) is ServedBy.PLATFORM
    default_prices = Options.parse({"prices": target.defaults.get("prices", [])}).prices
    return SessionRequest.parse(
        {
            "container_url": masked(target.url),
            "policy": rollouts.lines[0].policy,
            "max_cost": options.max_cost or target.defaults.get("max_cost"),
            "prices": default_prices | options.prices,
            "concurrency": options.concurrency and min(options.concurrency, MOST_AT_ONCE),
            "runner": options.runner or (ON_PLATFORM if stays_up else "here"),
        }
    )


def _open(
    service: MachineService, resume_key: str, request: SessionRequest, rollouts: RolloutList, *, fresh: bool
) -> SessionRecord:
    """Find the evaluation under this key and give it the limits of `request`, or else store a new one."""
    store = service.store
    earlier_id = store.index.read().get(resume_key)
    earlier = service.get(earlier_id) if earlier_id and store.find(earlier_id) else None
    if fresh or (earlier and earlier.status == "cancelled"):
        if earlier:
            with suppress(SessionError):  # It has finished.
                service.cancel(earlier.id)
        earlier = earlier_id = None
    if earlier and (
        earlier.status == "completed" or (earlier.status, earlier.request) == ("running", request)
    ):
        return earlier
    # An earlier release stored an id and a journal, but no record.
    session = earlier or SessionRecord(earlier_id or new_id("eval"), request, link=service.link())
    store.save_rollout_list(session.id, asdict(rollouts))
    if earlier is None:
        store.add(session := replace(session, plan={"budget": len(rollouts.by_key())}))
        service.remember(session)
        store.set_in_index({resume_key: session.id})
        return session
    if earlier.status == "running":  # A new run is needed for the new limits to hold.
        service.pause(session.id)
    return store.update(session.id, lambda now: replace(now, request=request, results={}))


def _run(
    service: MachineService,
    session: SessionRecord,
    target: EvaluatedTask,
    total: int,
    reporter: Reporter,
) -> SessionRecord:
    """Start the evaluation, and wait until it stops. Ctrl-C pauses it."""
    here, shown = _CommandLauncher(service, target), 0
    runs_here = session.request.runner != ON_PLATFORM
    try:
        service.start(session.id, RunnerChoice(here) if runs_here else None)
        if not runs_here:
            reporter.note("It runs in the deployment. If this command is lost, run it again for the results.")
        with reporter.progress(total) as advance:
            while True:
                session = service.get(session.id)
                while shown < min(session.rollouts, total):
                    advance()
                    shown += 1
                if session.status != "running":
                    break
                time.sleep(service.store.poll_seconds)
        if runs_here:
            service.wait_for_runner(session)
    except (KeyboardInterrupt, Terminated):
        with suppress(SessionError):  # It has just ended.
            service.pause(session.id)
        reporter.note(session.resume_hint)
        if runs_here:
            reporter.note("Collecting the rollouts under way. Ctrl-C again leaves without them.")
            service.wait_for_runner(service.get(session.id))
        raise
    finally:
        here.stopped.set()
    return session


class _CommandLauncher:
    """Runs an evaluation on a thread of this command, which alone has its token and its temporary task."""

    def __init__(self, service: MachineService, target: EvaluatedTask) -> None:
        self.name, self.is_alive = service.processes.name, service.processes.is_alive
        self.stopped = threading.Event()
        self._service, self._target = service, target

    def start(self, session: SessionRecord) -> None:
        target, alive = self._target, self._service.processes.mark_alive(session)
        connect = partial(TaskClient, target.url, target.token)
        context = RunnerContext(connect, target.at_once, "this command's output", token=target.token or "")
        runner = Runner(self._service.store, session.id, session.run, lambda _: context, stopped=self.stopped)

        def run() -> None:
            with alive:
                runner.run_until_done()

        threading.Thread(target=run, daemon=True).start()


def check_gates(results: Sequence[Result], min_reward: float | None, no_worse: bool) -> None:
    """Raise if the results miss `--min-reward` or `--no-worse`, or if a line has no result at all."""
    if min_reward is not None or no_worse:
        if faults := list(_gate_faults(results, min_reward, no_worse)):
            raise GateError("The gate failed.", detail="\n".join(faults))
    elif unscored := [_name(each) for each in results if not each["rows"]]:
        raise SessionError(f"No row has a result for {', '.join(unscored)}.")


def _gate_faults(results: Sequence[Result], min_reward: float | None, no_worse: bool) -> Iterator[str]:
    for each in results:
        name, reward = _name(each), each["reward"]
        if min_reward is not None and reward is not None and reward < min_reward - _ROUNDING:
            yield f"{name} scores {reward:.6g}, which is below {min_reward:g}."
        if no_worse and each["verdict"] == "worse":
            yield f"{name} is worse than {_name(results[0])}: {each['change']:+.3g}."
        if missing := each["failed_rollouts"]:
            yield f"{name} has no result for {missing:,} of {each['rollouts']:,} rollouts, so it cannot pass."


def _name(result: Result) -> str:
    return f"{result['prompt']} with {result['model']}"
