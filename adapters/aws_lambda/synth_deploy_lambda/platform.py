"""AWS Lambda as a `Platform`."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from threading import Thread

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.overlap import together
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging.bundle import Bundle
from synth_deploy.packaging.dependencies.resolver import Dependencies
from synth_deploy.packaging.source_files import SourceFile
from synth_deploy.packaging.target import Target
from synth_deploy.platform.base import Capacity, Finding, LogLine, LogQuery, Placement, Platform, Release
from synth_deploy.project.project import Project
from synth_deploy.project.settings import Settings
from synth_deploy.runtime.deployment import DeploymentRecord, Revision
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy_lambda.deploying import limits
from synth_deploy_lambda.deploying.account import (
    MIN_WORKERS,
    PREFIX,
    SMALL_QUOTA,
    Account,
    QuotaShares,
    check_public_url_is_allowed,
    max_slots,
    parameters_path,
    retry_through,
    share_quota,
    translate_errors,
)
from synth_deploy_lambda.deploying.artifacts import Artifacts, RuntimeFiles, build_artifacts
from synth_deploy_lambda.deploying.bucket import Bucket, deployments_with_buckets
from synth_deploy_lambda.deploying.stack import Stack, deployments_with_stacks
from synth_deploy_lambda.deploying.stores import SECRETS, Parameters, open_store
from synth_deploy_lambda.deploying.template import (
    DOCUMENTS_TABLE,
    FALLBACK_SECONDS,
    GATEWAY_MEMORY_MB,
    LOG_GROUP,
    ROLLOUTS_TABLE,
    RUNNER,
    RUNNER_MEMORY_MB,
    WORKER_SECONDS,
    Locations,
    WorkerSpec,
    function_seconds,
    managed_template,
    standalone_template,
    with_only_workers,
    worker_resource,
)
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.backend import DIRECT_CALLS, LambdaRunnerQueue
from synth_deploy_lambda.runtime.clients import ignoring
from synth_deploy_lambda.runtime.secrets import read_secrets
from synth_deploy_lambda.settings import LambdaSettings

GLIBC_BY_PYTHON = {"3.11": "2.26", "3.12": "2.34", "3.13": "2.34", "3.14": "2.34"}
DEFAULT_PYTHON = "3.12"
MB_PER_CORE = 1769
# The key in `Revision.placement` of the id of the revision's worker
_WORKER_ID = "pool"
# Lambda's text logs have these around every invocation. A report of a crash or a timeout does not match.
_ROUTINE_LOG_LINE = re.compile(r"(START|END) RequestId: |INIT_START |REPORT RequestId: (?!.*Status: )")
_TIMEOUT_REFUSED = re.compile(rf"timeout.*\b{FALLBACK_SECONDS}\b", re.IGNORECASE)


class LambdaPlatform(Platform):
    name = "lambda"
    own: LambdaSettings

    @cached_property
    def _account(self) -> Account:
        return Account(self.own)

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self._account.settings = self.own

    def target(self, project: Project) -> Target:
        limits.check_settings(self.own, self.settings.timeout)
        python = project.python_version(list(GLIBC_BY_PYTHON), DEFAULT_PYTHON)
        return Target(python, self.own.architecture, GLIBC_BY_PYTHON[python], limits.tools_for(project))

    def planned_resources(self, name: str, bundle: Bundle) -> list[str]:
        limits.check_command(bundle)
        stack, target = PREFIX + name, bundle.target
        return [
            f"CloudFormation stack {stack}",
            f"Lambda function {stack}_gateway with a public URL, {GATEWAY_MEMORY_MB} MB",
            f"Lambda function for workers, {target}, {self.own.memory} MB",
            f"Lambda function {stack}{RUNNER} for sessions, {RUNNER_MEMORY_MB} MB",
            "SQS queues, and an IAM role for each function",
            *(f"IAM policy {policy}, on a role for the task" for policy in self.own.policies),
            f"DynamoDB tables {stack}{ROLLOUTS_TABLE} and {stack}{DOCUMENTS_TABLE}",
            f"Log group {LOG_GROUP.format(stack)}",
            f"S3 bucket {stack}-*, for code and large results",
            f"SSM parameters under {parameters_path(name)}",
        ]

    def check_size(self, dependencies: Dependencies, files: list[SourceFile]) -> None:
        limits.check_size(dependencies, files)

    def worker_libraries(self, target: Target) -> str:
        return RuntimeFiles(target).digest

    @translate_errors()
    def connect(self) -> None:
        _ = self._account.id

    def prepare(self, name: str, last: Revision | None) -> None:
        def make_clients() -> None:
            with suppress(Exception):  # `connect` says why.
                for service in ("sts", "ssm", "dynamodb", "lambda", "cloudformation", "s3"):
                    self._account.client(service)

        # Each takes about as long as a round trip. Our exit waits for them, since they load certificates.
        Thread(target=make_clients, daemon=False).start()

    @translate_errors()
    def capacity(self) -> Capacity:
        shares = self._quota_shares()
        slots = max_slots(self.settings.concurrency)
        return Capacity(self.own.memory / MB_PER_CORE, self.own.memory, slots, shares.workers, shares.clients)

    @translate_errors()
    def provision(self, release: Release, record: DeploymentRecord | None, reporter: Reporter) -> Placement:
        name, revision = release.name, release.revision
        stack, bucket = Stack(self._account, name, reporter), Bucket(self._account, name)
        parameters = Parameters(self._account, name)

        def claim_names() -> set[str]:
            """Refuse names that are taken, make the bucket, and return the keys of the code in it."""
            checks: list[Callable[[], object]] = [stack.read, partial(parameters.check, parameters.path)]
            if record is None:
                checks.append(partial(check_public_url_is_allowed, self._account, name))
            together(*checks)
            return bucket.ensure(first=record is None)

        def store_secrets() -> None:
            if release.secrets:
                content = json.dumps(dict(release.secrets), sort_keys=True).encode()
                parameters.write(f"{SECRETS}/{revision.secrets_id}", content)

        with tempfile.TemporaryDirectory() as scratch:
            reporter.detail("zipping")
            made, present = together(
                partial(build_artifacts, release.bundle, revision, Path(scratch)), claim_names
            )
            reporter.detail("uploading")
            missing = {
                each.key: partial(each.write, Path(scratch)) for each in made.zips if each.key not in present
            }
            together(partial(bucket.upload, missing), store_secrets)

        locations = Locations(bucket.name, bucket.name, f"{parameters.path}/{SECRETS}")
        kept = {each.placement[_WORKER_ID] for each in record.revisions} if record else set()
        shares = self._quota_shares()

        def apply(seconds: int) -> tuple[WorkerSpec, dict[str, str]]:
            limits.check_timeout(revision.timeout, seconds)
            spec = self._worker_spec(release, made, seconds)
            build = partial(managed_template, locations, spec, shares.runners, kept)
            return spec, stack.apply(build, retag=True)

        # A refusal costs a rollback, so a stack that has fallen back asks again only when it has to.
        needs_long = revision.timeout + limits.SPARE_SECONDS > FALLBACK_SECONDS
        try:
            spec, outputs = apply(WORKER_SECONDS if needs_long else function_seconds(stack.read()[1]))
        except PlatformError as error:
            if not _TIMEOUT_REFUSED.search(error.detail):
                raise
            reporter.note(f"Here Lambda lets a function run for only {FALLBACK_SECONDS} s.")
            spec, outputs = apply(FALLBACK_SECONDS)
        details = {
            kind.lower(): outputs[worker_resource(kind, spec.id)] for kind in ("Worker", "Queue", "Mapping")
        }
        details |= {
            _WORKER_ID: spec.id,
            DIRECT_CALLS: str(shares.direct_calls),
            "zips": " ".join(made.prefixes),
        }
        return Placement(self._account.public_url(outputs["Url"]), details)

    @translate_errors()
    def reconcile(self, record: DeploymentRecord) -> None:
        together(
            *(partial(step, record) for step in (self._prune_code, self._prune_secrets, self._cap_workers))
        )

    @translate_errors()
    def store(self, name: str, purpose: Purpose) -> Store:
        return open_store(self._account, name, purpose)

    @translate_errors()
    def secrets(self, name: str, revision: Revision) -> dict[str, str]:
        path = f"{parameters_path(name)}/{SECRETS}"
        return read_secrets(self._account.client("ssm"), path, revision.secrets_id)

    @translate_errors()
    def runner_queue(self, name: str) -> LambdaRunnerQueue:
        return LambdaRunnerQueue(self._account.client, f"{self._account.id}/{PREFIX}{name}{RUNNER}")

    @translate_errors()
    def runner_target(self, name: str) -> Target:
        runner = self._account.client("lambda").get_function_configuration(
            FunctionName=PREFIX + name + RUNNER
        )
        python = runner["Runtime"].removeprefix("python")
        return Target(python, runner["Architectures"][0], GLIBC_BY_PYTHON[python])

    @translate_errors()
    def names(self) -> list[str]:
        # The bucket is made first and removed last.
        stacks = deployments_with_stacks(self._account)
        only_buckets = deployments_with_buckets(self._account) - stacks
        return sorted(stacks | {name for name in only_buckets if Bucket(self._account, name).is_ours()})

    @translate_errors()
    def resources(self, name: str) -> list[str]:
        stack, bucket = Stack(self._account, name), Bucket(self._account, name)
        return [
            *([f"CloudFormation stack {stack.name}", *stack.resources()] if stack.is_ours() else []),
            *(f"SSM parameter {each}" for each in Parameters(self._account, name).ours()),
            *([f"S3 bucket {bucket.name}, with all that is in it"] if bucket.is_ours() else []),
        ]

    @translate_errors()
    def destroy(self, name: str) -> None:
        stack, bucket = Stack(self._account, name), Bucket(self._account, name)
        if stack.is_ours():
            stack.remove()
        Parameters(self._account, name).prune(lambda _: True)
        if bucket.is_ours():
            bucket.remove()

    def fetch_logs(self, name: str, query: LogQuery) -> Iterator[LogLine]:
        request = {
            "logGroupName": LOG_GROUP.format(PREFIX + name),
            "startTime": max(0, int(query.since * 1000)),
        }
        if query.until:
            request["endTime"] = int(query.until * 1000)
        if query.containing:
            request["filterPattern"] = f'"{query.containing}"'
        with translate_errors(), ignoring("ResourceNotFoundException"):
            for page in self._account.client("logs").get_paginator("filter_log_events").paginate(**request):
                for event in page["events"]:
                    if not _ROUTINE_LOG_LINE.match(event["message"]):
                        yield LogLine(event["timestamp"] / 1000, event["message"].rstrip("\n"))

    @translate_errors()
    def diagnose(self) -> list[Finding]:
        account, shares = self._account, self._quota_shares()
        where = Finding(True, f"AWS account {account.id}, region {account.region}")
        text = f"Lambda runs {account.quota} executions at once"
        if account.quota >= SMALL_QUOTA:
            return [where, Finding(True, text)]
        hint = 'Ask for more in Service Quotas: AWS Lambda, "Concurrent executions".'
        room = f"room for {shares.workers} workers and {shares.clients} client calls"
        return [where, Finding(False, f"{text}: {room}", hint)]

    @classmethod
    def deployer_policy(cls) -> str:
        return (Path(__file__).parent / "deploying/deployer_policy.json").read_text()

    def export(self, release: Release, folder: Path) -> list[Path]:
        slots = min(release.revision.slots, max_slots(release.revision.concurrency))
        revision = replace(release.revision, slots=slots, secrets_id="")
        made = build_artifacts(release.bundle, revision, folder)
        spec = self._worker_spec(release, made, WORKER_SECONDS)
        template = standalone_template(release.name, revision, spec)
        zips = [each.write(folder) for each in made.zips]
        (folder / "template.json").write_text(json.dumps(template, indent=2) + "\n")
        return [folder / "template.json", *zips]

    def _quota_shares(self) -> QuotaShares:
        return share_quota(self._account.quota, self.settings.concurrency)

    def _worker_spec(self, release: Release, made: Artifacts, seconds: int) -> WorkerSpec:
        return WorkerSpec(
            runtime_key=made.runtime.key,
            python=release.bundle.target.python,
            architecture=self.own.architecture,
            dependencies=release.bundle.dependencies.digest,
            layer_key=made.layer.key if made.layer else None,
            memory_mb=self.own.memory,
            seconds=seconds,
            serial=release.revision.concurrency < MIN_WORKERS,
            policies=tuple(sorted(set(self.own.policies))),
        )

    def _prune_code(self, record: DeploymentRecord) -> None:
        """Remove the workers and zips that no revision in the record uses."""
        stack = Stack(self._account, record.name)
        kept = {each.placement[_WORKER_ID] for each in record.revisions}
        stack.apply(lambda template: with_only_workers(template or stack.template(), kept))
        # The gateway may run the runtime zip of a revision that failed its check.
        in_stack = json.dumps(stack.template())
        zips = tuple(prefix for each in record.revisions for prefix in each.placement["zips"].split())
        Bucket(self._account, record.name).prune(
            config.CODE_PREFIX, lambda key: key.startswith(zips) or key in in_stack
        )

    def _prune_secrets(self, record: DeploymentRecord) -> None:
        """Remove the stored secrets that no revision in the record uses."""
        secrets = {f"{SECRETS}/{each.secrets_id}" for each in record.revisions}
        Parameters(self._account, record.name).prune(
            lambda name: name.startswith(SECRETS) and name not in secrets
        )

    def _cap_workers(self, record: DeploymentRecord) -> None:
        """Set how many workers SQS may start. It is done directly, since a stack update is slow."""
        if (revision := record.serving) is None:
            return
        client, mapping = self._account.client("lambda"), revision.placement["mapping"]
        room = share_quota(self._account.quota, revision.concurrency).workers
        scaling = {"MaximumConcurrency": max(MIN_WORKERS, min(revision.workers, room))}
        if client.get_event_source_mapping(UUID=mapping).get("ScalingConfig") != scaling:
            retry_through(
                lambda: client.update_event_source_mapping(UUID=mapping, ScalingConfig=scaling),
                "ResourceInUseException",  # while its last change is under way
                "ResourceConflictException",
            )
