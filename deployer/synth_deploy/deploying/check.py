"""Tries a revision through the URL, as the optimizer will, before it takes traffic."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from synth_deploy.common.errors import CheckError
from synth_deploy.common.overlap import in_background
from synth_deploy.common.reporter import Reporter
from synth_deploy.contract.client import TaskClient, TaskError, UnreachableError, complaint, rollout_route
from synth_deploy.contract.json_values import Json, answered_object, section
from synth_deploy.contract.limits import CALL_SECONDS, OUTAGE_SECONDS, START_SECONDS
from synth_deploy.contract.model_calls import PROVIDER_FAULTS, ModelUsage, provider_fault, usage_of
from synth_deploy.contract.rollouts import OPEN_STATUSES
from synth_deploy.deploying.sizing import Trial
from synth_deploy.deploying.withheld import variables_left_behind
from synth_deploy.packaging import cache
from synth_deploy.platform.base import Release
from synth_deploy.project.credential_patterns import is_secret_variable
from synth_deploy.project.settings import Settings
from synth_deploy.runtime.deployment import INSPECTION_ROUTE, REVISION_HEADER, Revision, withheld_message
from synth_deploy.runtime.slot.scripts.search import DIGEST_VARIABLE

# New roles and URLs take a while to work.
WARM_UP_SECONDS = 90
_NOT_YET = (401, 403, 404, 408, 429)
_STEADY = "steady-rows"
_VARIABLE = re.compile(r"KeyError: '([A-Z][A-Z0-9_]+)'|\b([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+)\b")


@dataclass
class CheckResult:
    """What the check learned about a revision."""

    answers: dict[str, Json]
    """The task's answers on the routes that describe it."""
    rows: Json
    """A digest for each field of its first rows."""
    secrets: list[str]
    """The names of the secrets that its answers or those rows hold."""
    missing_variables: list[str]
    one_at_a_time: str | None
    """Why rollouts cannot run side by side, if they cannot."""
    calls_at_start: dict[str, int]
    """How often the task called each model outside a rollout."""
    trial: Trial | None = None
    trial_usage: list[ModelUsage] = field(default_factory=list)


class Check:
    """The check of one revision. Each request names the revision, so no other one answers it."""

    def __init__(
        self, url: str, token: str, revision: Revision, settings: Settings, reporter: Reporter
    ) -> None:
        self._revision = revision
        self._settings = settings
        self._reporter = reporter
        self._client = TaskClient(
            url,
            token,
            patience=WARM_UP_SECONDS,
            timeout=2 * START_SECONDS + CALL_SECONDS,
            headers={REVISION_HEADER: revision.id},
            ask_again=self._is_not_ready,
        )

    def run(self, release: Release) -> CheckResult:
        """Start the task, copy its descriptions, run a trial rollout, and see that its rows are steady."""
        has_trial, is_early = self._settings.check, release.imports_twice
        is_compared = DIGEST_VARIABLE in self._revision.env  # With the rows of the script on this machine
        with self._as_check_errors():
            inspect_again = in_background(self._inspect).result if is_early else self._inspect
            self._reporter.detail("running one trial rollout" if has_trial else "starting the task")
            found = self._run_trial() if has_trial else self._inspect()
            self._require_variables_passed(found.missing_variables)
            rows_key = cache.fingerprint(found.rows)  # Rows that have passed here need no second import.
            if is_early or (found.rows and not (is_compared or cache.find(_STEADY, rows_key))):
                self._reporter.detail("comparing the rows of two imports")
                _require_same_rows(found.rows, inspect_again().rows)
        for key in (release.bundle.code_digest, rows_key):
            cache.remember(_STEADY, key, True)
        self._report(found)
        return found

    def _report(self, found: CheckResult) -> None:
        """Tell the user of secrets in the task's answers, and of model calls that its start pays for."""
        for name in found.secrets:
            self._reporter.note(
                f"The task's answers hold the secret {name}, so clients get a pseudonym for it. "
                "If it is no secret, pass it with --env."
            )
        if calls := ", ".join(f"{count:,} to {model}" for model, count in found.calls_at_start.items()):
            self._reporter.note(
                f"The task makes model calls as it starts: {calls}. Each worker or slot that starts "
                "pays for them again, and neither a session's cost nor --max-cost counts them."
            )

    def run_again(self, missing_variables: list[str]) -> None:
        """Check a revision that has passed before: the gateway serves it, and no variable is withheld."""
        with self._as_check_errors():
            self._require_variables_passed(missing_variables)
            if (answer := self._client.send("/metadata")).is_server_error:
                self._client.json(answer, "/metadata")

    def _inspect(self) -> CheckResult:
        """Have a worker import the task, and report its routes' answers and its rows' digests."""
        if not (answer := self._client.send(INSPECTION_ROUTE)).is_success:
            raise _answer_error("The task did not start.", answer.text)
        if "bad_answer" in (report := self._client.json(answer, INSPECTION_ROUTE)):
            raise _answer_error(**report["bad_answer"])
        return CheckResult(**report["inspection"])

    def _run_trial(self) -> CheckResult:
        """Have a worker inspect the task, and then run and measure one rollout of its seed prompt."""
        revision, rollout_id = self._revision, f"check_{secrets.token_hex(6)}"  # It matches `TRIAL_ID`.
        request = {"rollout_id": rollout_id, "submission_mode": "sync", "policy": self._settings.policy}
        result = self._client.read("/rollout", request)
        if result.get("status") in OPEN_STATUSES:
            patience = revision.attempts * (START_SECONDS + revision.timeout) + OUTAGE_SECONDS
            if (ended := self._client.wait_for(rollout_route(result["rollout_id"]), patience)) is None:
                raise TaskError(f"No worker finished the trial rollout within {patience:g} s.")
            result = ended
        if "bad_answer" in (report := section(result, "synth_deploy")):
            raise _answer_error(**report["bad_answer"])
        if result.get("status") != "completed":
            self._require_variables_passed(section(report, "inspection").get("missing_variables", []))
            detail = str(result.get("status_detail", result))
            if error := report.get("error"):
                raise _coded_error("The trial rollout failed.", detail, error)
            if fault := provider_fault(result):
                raise CheckError("The trial rollout failed.", detail=detail, hint=PROVIDER_FAULTS[fault][1])
            hint = "Fix the task, or skip the trial with --no-check."
            raise TaskError("The trial rollout failed.", detail=detail, hint=hint)
        return CheckResult(
            **report["inspection"], trial=Trial(**report["usage"]), trial_usage=usage_of(result)
        )

    def _require_variables_passed(self, read_by_the_task: list[str]) -> None:
        """Fail if the task read a variable that is set in this shell and was not passed on."""
        unpassed = variables_left_behind(
            self._revision.task, self._settings, [*self._revision.env, *self._revision.secret_names]
        )
        if names := sorted(unpassed.intersection(read_by_the_task)):
            raise CheckError("\n".join(map(withheld_message, names)))

    def _is_not_ready(self, answer: httpx.Response) -> bool:
        """Whether to ask again: until the platform routes to this revision, something else answers."""
        if any(each.headers.get(REVISION_HEADER) == self._revision.id for each in (*answer.history, answer)):
            return answer.status_code == 503
        is_a_poll = "/rollouts/" in (answer.history or [answer])[0].request.url.path
        return (
            answer.status_code in _NOT_YET
            if answer.is_client_error
            else not (is_a_poll and answer.is_success)
        )

    @contextmanager
    def _as_check_errors(self) -> Iterator[None]:
        """Open the client for a block, and turn its errors into a `CheckError` with a remedy."""
        try:
            with self._client:
                yield
        except UnreachableError as error:
            message = f"The new revision did not answer within {WARM_UP_SECONDS} s."
            raise CheckError(message, detail=error.detail, hint=self._hint(error)) from None
        except TaskError as error:
            raise CheckError(error.message, detail=error.detail, hint=self._hint(error)) from None

    def _hint(self, error: TaskError) -> str:
        """A remedy for the task's own error, where its traceback names a missing variable or module."""
        # Indented lines are source code, whose constants look like variables.
        said = "\n".join(line for line in error.detail.splitlines() if not line.startswith(" "))
        given = {*self._revision.env, *self._revision.secret_names}
        for missing_key, word in _VARIABLE.findall(said):
            name = missing_key or word
            if name not in given and (missing_key or name in os.environ or is_secret_variable(name, "")):
                return f"If the task needs {name}, add: --secret {name} (or --env {name}=VALUE)"
        if module := re.search(r"ModuleNotFoundError: No module named '([\w]+)", said):
            return f"Add the package that provides {module[1]} to the task's dependencies."
        return error.hint or "Fix the task and deploy again."


def rows_may_be_new(release: Release) -> bool:
    """Whether the check is likely to need a second import, as this code has not passed on this machine."""
    has_passed = cache.find(_STEADY, release.bundle.code_digest)
    return not (has_passed or DIGEST_VARIABLE in release.revision.env)


def _require_same_rows(rows: Json, second_import: Json) -> None:
    """Fail unless two imports of the task gave the same rows."""
    for name in sorted(rows):
        if rows[name] != second_import.get(name):
            raise CheckError(
                f"The task's rows are not the same each time it starts: their {name!r} differs.",
                hint="A shuffle or a sample needs a fixed seed, as in random.Random(0).shuffle(rows).",
            )


def _answer_error(message: str, body: str) -> CheckError | TaskError:
    """The error for a bad answer with this body. It has the worker's code for its cause, if there is one."""
    if "code" in (cause := section(answered_object(body) or {}, "error")):
        return _coded_error(message, complaint(body), cause)
    return TaskError(message, detail=complaint(body))


def _coded_error(message: str, detail: str, cause: Json) -> CheckError:
    """The error for a task that the worker stopped for a known `cause`. The detail has the remedy."""
    error = CheckError(message, detail=detail)
    error.code, error.path = cause["code"], cause.get("path", "")
    return error
