"""Evaluations, as the command and `Deployment.evaluate` start them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from synth_deploy.api.temporary import Temporary
from synth_deploy.common.errors import UsageError
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying.accounts import find_deployment
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.packaging.source_files import files_digest
from synth_deploy.platform.base import Release
from synth_deploy.project.platform_settings import account_fields
from synth_deploy.project.project import TaskReference
from synth_deploy.project.settings import NAME_PATTERN
from synth_deploy.search.findings import Findings, Result
from synth_deploy.search.journal import key_of
from synth_deploy.search.variables import token_from
from synth_deploy.sessions.evaluating import EvaluatedTask, Options, run_evaluation
from synth_deploy.sessions.prompts import PromptSource
from synth_deploy.sessions.registration import NoteReporter

_DEFAULT_PLATFORM = "local"
# The other flags of a deploy say how to serve a task, so they do nothing for one that is served already.
_FOR_ANY_TARGET = {"base_url", "concurrency"}


class Evaluation:
    """What `Deployment.evaluate` found."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._ran_at = datetime.now(UTC).isoformat()

    def __repr__(self) -> str:
        return f"<Evaluation {self._findings.evaluation_id} of {self._findings.task}>"

    @property
    def results(self) -> list[Result]:
        """One for each prompt and model, as `synth-deploy eval --json` prints them."""
        return self._findings.results

    @property
    def notes(self) -> list[str]:
        return self._findings.notes

    def report(self, path: str | Path) -> Path:
        """Write the scores, and what happened on each row, as one HTML page that needs no other file."""
        from synth_deploy.report.of_evaluation import evaluation_report
        from synth_deploy.report.page.writing import write_report

        return write_report(Path(path), evaluation_report(self._findings, self._ran_at))


def evaluate(
    deployment: BaseDeployment, prompts: PromptSource | Sequence[PromptSource], options: Mapping[str, Any]
) -> Evaluation:
    listed = prompts if isinstance(prompts, Sequence) and not isinstance(prompts, str) else [prompts]
    if not listed:
        raise UsageError("There is no prompt to evaluate.", hint="Leave the list out for the seed prompt.")
    asked = Options.parse({name: value for name, value in options.items() if value is not None})
    return Evaluation(run_evaluation(EvaluatedTask.of(deployment), listed, asked, NoteReporter()))


@contextmanager
def open_target(
    which: str,
    on: str | None,
    overrides: Mapping[str, Any],
    reporter: Reporter,
    *,
    token_env: str | None,
    models: Sequence[str],
    report: Path | None = None,
    arguments: Sequence[str] = (),
) -> Iterator[EvaluatedTask]:
    """A URL, a deployment's name, or a task, which is served until the block ends."""
    if arguments and ("://" in which or re.fullmatch(NAME_PATTERN, which)):
        raise UsageError(
            "Arguments have no effect on a task that is served already.",
            hint="Leave them out, or give the script's file.",
        )
    if "://" in which:
        _refuse_others(overrides, _FOR_ANY_TARGET, "a URL")
        yield EvaluatedTask.at(which, token_from(token_env))
    elif token_env:
        raise UsageError("--token-env is for a URL.", hint="Leave it out: a deployment's token is known.")
    elif re.fullmatch(NAME_PATTERN, which):
        account = set(account_fields())
        _refuse_others(overrides, _FOR_ANY_TARGET | account, "a deployment")
        yield EvaluatedTask.of(
            find_deployment(which, on, {name: overrides[name] for name in account & {*overrides}})
        )
    else:
        # The trial rollout must not call a model that nobody asked for.
        model = {"model": models[0]} if models else {}
        task = TaskReference(which, argv=arguments)
        temporary = Temporary(task, on or _DEFAULT_PLATFORM, {**overrides, **model}, reporter)
        try:
            version = _version(temporary.release, report)
            yield replace(EvaluatedTask.of(temporary.deployment), name=temporary.task_name, version=version)
        finally:
            temporary.remove()


def _version(release: Release, report: Path | None) -> str:
    """Only what decides a reward, so that an evaluation resumes with other limits or beside new files.

    A revision also covers its limits, and the names of the files that do not ship.
    """
    bundle, revision, written = release.bundle, release.revision, report and report.resolve()
    files = [each for each in bundle.files if each.original and Path(each.original).resolve() != written]
    spec = asdict(replace(revision.task, withheld=[]))
    arguments = bundle.project.spec.argv
    return key_of("task", files_digest(files), bundle.dependencies.digest, spec, revision.env, *arguments)


def _refuse_others(overrides: Mapping[str, Any], usable: set[str], target: str) -> None:
    if unusable := sorted(overrides.keys() - usable):
        raise UsageError(
            f"The setting {unusable[0]!r} has no effect on {target}, whose task is served already.",
            hint="Leave it out, or give the task's file. Write a folder as ./FOLDER.",
        )
