"""What the optimizer would trip on at a URL, whoever serves it. It makes the optimizer's own calls."""

import math
import secrets
import time
from collections.abc import Iterator

import httpx

from synth_deploy.common.wording import shortened
from synth_deploy.contract.client import TaskClient, TaskError, UnreachableError, rollout_route
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.rollouts import rollout_request, task_name
from synth_deploy.contract.routes import ADVERTISED, GEPA_VERSION
from synth_deploy.contract.rows import first_row_query
from synth_deploy.platform.base import Finding
from synth_deploy.project.settings import Settings

_ROUTES = ("program_route", "taskset_route", "taskset_tasks_route", "rollout_route")
_FIRST_CALL_SECONDS = 10
_DEPLOY_IT = "A synth-deploy deployment adds this by itself."


def check_url(url: str, token: str | None, settings: Settings) -> Iterator[Finding]:
    """Yield what passes and what fails when a URL is called as the optimizer calls it.

    `settings` gives the policy and timeout of the one rollout, which `check=False` leaves out.
    """
    # The optimizer repeats no call and reads no compressed answer, so neither does this.
    try:
        with TaskClient(
            url, token, headers={"accept-encoding": "identity"}, ask_again=lambda _: False
        ) as client:
            yield from _Visit(client, settings).findings()
    except httpx.InvalidURL as error:
        yield Finding(False, f"That is not a URL: {error}")
    except TaskError as error:
        hint = (
            "Check the URL, and that its server is up." if isinstance(error, UnreachableError) else error.hint
        )
        yield Finding(False, f"{error.message} {shortened(error.detail)}".strip(), hint)


class _Visit:
    """The optimizer's calls to one URL, in their order."""

    def __init__(self, client: TaskClient, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._routes = dict(ADVERTISED)

    def findings(self) -> Iterator[Finding]:
        self._call("/health")
        yield Finding(True, "/health answers.")
        yield from self._metadata()
        program = self._call(self._routes["program_route"], first=True)
        yield _program(program)
        task = task_name(self._call("/task_info"))
        row = self._first_row()
        yield _expect(
            "split" in row,
            "Rows name their split.",
            "Rows have no 'split': the optimizer would spend its whole budget and keep the seed prompt.",
            _DEPLOY_IT,
        )
        if self._settings.check:
            yield from self._rollout(task, program, row)

    def _metadata(self) -> Iterator[Finding]:
        """Check `/metadata`, and take over the routes that it advertises."""
        metadata = self._call("/metadata", first=True)
        yield _expect(
            isinstance(metadata.get("capabilities"), dict),
            "/metadata lists its capabilities.",
            "/metadata has no 'capabilities' object: the optimizer would not start.",
            _DEPLOY_IT,
        )
        contract = section(metadata, "metadata", "optimizer_contracts", "gepa")
        self._routes |= {key: contract[key] for key in _ROUTES if str(contract.get(key)).startswith("/")}
        missing = [key for key in _ROUTES if not contract.get(key)]
        missing += [] if contract.get("version") == GEPA_VERSION else [f"version {GEPA_VERSION}"]
        yield _expect(
            not missing,
            "/metadata advertises the GEPA contract.",
            f"metadata.optimizer_contracts.gepa lacks {', '.join(missing)}: the optimizer would not start.",
            _DEPLOY_IT,
        )

    def _first_row(self) -> Json:
        """Fetch the first training row, and raise if the task has none."""
        query = first_row_query(self._call(self._routes["taskset_route"]))
        if not (ids := query["task_ids"]):
            raise TaskError(
                "/taskset lists no rows.", hint='Return such as {"splits": {"train": 100, "test": 20}}.'
            )
        rows = self._call(self._routes["taskset_tasks_route"], query).get("tasks")
        if not (isinstance(rows, list) and rows and isinstance(rows[0], dict)):
            raise TaskError(
                f"/taskset/tasks has no row for {ids[0]}.", hint='Return {"tasks": [...]}, one for each id.'
            )
        return rows[0]

    def _rollout(self, task: str, program: Json, row: Json) -> Iterator[Finding]:
        """Score the seed prompt on a row, and check the result's reward and stream."""
        candidate, started = section(program, "seed_candidate"), time.monotonic()
        request = rollout_request(task, {"task": row}, candidate, self._settings.policy)
        request["rollout_id"] = f"doctor-{secrets.token_hex(6)}"
        accepted = self._call(self._routes["rollout_route"], request)
        rollout_id = str(accepted.get("rollout_id", request["rollout_id"]))
        path, seconds = rollout_route(rollout_id), self._settings.timeout
        if (state := self._client.wait_for(f"{path}/state", seconds)) is None:
            self._client.terminate(rollout_id)
            raise TaskError(f"A rollout was still open after {seconds:g} s, and was terminated.")
        result = self._call(path)
        if state.get("status") != "completed":
            cause = result.get("status_detail") or "no cause given"
            raise TaskError(f"A rollout ended as {state.get('status')!r}, which would ruin a run: {cause}")
        reward = section(result, "reward_info").get("outcome_reward")
        yield _expect(
            isinstance(reward, int | float) and math.isfinite(reward),
            f"The seed prompt scored {reward} on one row, in {time.monotonic() - started:.1f} s.",
            f"The result's reward_info.outcome_reward is {reward!r}, and must be a finite number.",
        )
        yield _expect(
            bool(section(result, "stream").get("id") and section(result, "stream", "reward").get("url")),
            "The result names its stream.",
            "The result has no stream.id and stream.reward.url: the optimizer would abort the run.",
            _DEPLOY_IT,
        )

    def _call(self, route: str, body: Json | None = None, *, first: bool = False) -> Json:
        """Call a route and return its JSON. As in the optimizer, a `first` call has 10 s and no redirects."""
        seconds = _FIRST_CALL_SECONDS if first else None
        answer = self._client.send(route, body, timeout=seconds, follow_redirects=not first)
        if answer.status_code in (401, 403):
            raise TaskError(
                f"{route} answered {answer.status_code}: it needs a valid credential.",
                hint="Put the token in a variable, and name that with --token-env.",
            )
        if (encoding := answer.headers.get("content-encoding", "identity")) != "identity":
            raise TaskError(f"{route} came in {encoding} unasked, which the optimizer cannot read.")
        return self._client.json(answer, route)


def _program(program: Json) -> Finding:
    """Check that `/program` has modules to optimize, and a seed prompt for each."""
    targets = program.get("target_modules")
    modules = [each for each in targets if isinstance(each, dict)] if isinstance(targets, list) else []
    fields = [str(each.get("candidate_field") or each.get("module_id")) for each in modules]
    if not fields:
        return Finding(False, "/program has no target_modules: there is nothing to optimize.")
    unseeded = [field for field in fields if field not in section(program, "seed_candidate")]
    return _expect(
        not unseeded,
        f"/program offers {', '.join(fields)} for optimizing.",
        f"/program has no seed_candidate for {', '.join(unseeded)}.",
    )


def _expect(ok: bool, good: str, bad: str, hint: str = "") -> Finding:
    """Return a passing finding with the `good` text, or a failing one with the `bad` text and the hint."""
    return Finding(True, good) if ok else Finding(False, bad, hint)
