"""The AWS account that a command works in: its clients, its quota, and what its refusals mean."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from botocore import exceptions
from botocore.exceptions import ClientError

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.retries import Tries
from synth_deploy_lambda.runtime.clients import error_code
from synth_deploy_lambda.settings import LambdaSettings

if TYPE_CHECKING:
    import boto3
    from botocore.config import Config

PREFIX = "synth-deploy-"
"""With a deployment's name, its stack's. That has no underscore, so `STACK_*` matches no other's."""
OWNER_TAG = "synth-deploy"

ORGANIZATION_DENIES = "service control policy"
_SIGN_IN = "Run `aws login`, `aws sso login` or `aws configure`, pass --profile, or set the AWS_* variables."
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidClientTokenId", "UnrecognizedClient", "SignatureDoesNotMatch")
_PATIENCE_SECONDS = 120


def parameters_path(name: str) -> str:
    """The SSM path under which a deployment's parameters lie."""
    return f"/synth-deploy/{name}"


class Account:
    """One AWS account and region. It makes clients and asks for its id and quota on first use."""

    def __init__(self, settings: LambdaSettings) -> None:
        self.settings = settings
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()

    def client(self, service: str) -> Any:
        if service not in self._clients:  # A client that exists need not wait for the making of another.
            with self._lock:
                if service not in self._clients:
                    session: Any = self._session
                    self._clients[service] = session.client(service, config=_client_config(service))
        return self._clients[service]

    @cached_property
    def _session(self) -> boto3.Session:
        import boto3  # A sixth of a rebuild, which needs no account.

        # botocore reads only AWS_DEFAULT_REGION, where the AWS CLI prefers AWS_REGION.
        region = self.settings.region or os.environ.get("AWS_REGION") or None
        session = boto3.Session(profile_name=self.settings.profile, region_name=region)
        if session.get_credentials() is None:
            raise PlatformError("No AWS credentials were found.", hint=_SIGN_IN)
        if not session.region_name:
            raise PlatformError(
                "No AWS region is set.", hint="Pass one, such as --region us-east-1, or set AWS_REGION."
            )
        return session

    @property
    def region(self) -> str:
        return self._session.region_name

    @cached_property
    def id(self) -> str:
        return str(self.client("sts").get_caller_identity()["Account"])

    @cached_property
    def quota(self) -> int:
        """How many executions may run at once."""
        return int(
            self.client("lambda").get_account_settings()["AccountLimit"]["UnreservedConcurrentExecutions"]
        )

    def bucket_name(self, name: str) -> str:
        # Bucket names are global.
        place = hashlib.sha256(f"{self.id}/{self.region}".encode()).hexdigest()[:12]
        return f"{PREFIX}{name}-{place}"

    def tags(self, name: str) -> list[dict[str, str]]:
        """The tags for a deployment's resources: the user's, and the one that marks them as ours."""
        return [
            {"Key": key, "Value": value} for key, value in (self.settings.tags | {OWNER_TAG: name}).items()
        ]

    def public_url(self, function_url: str) -> str:
        """The address to call for a Function URL. An emulator serves it under a path of its own."""
        if emulator := os.environ.get("AWS_ENDPOINT_URL"):
            return f"{emulator.rstrip('/')}/_aws/lambda-url/{urlsplit(function_url).netloc.partition('.')[0]}"
        return function_url.rstrip("/")


def _client_config(service: str) -> Config:
    from botocore.config import Config

    # STS is asked first, and a network that is down should be reported at once.
    attempts = 2 if service == "sts" else 8
    retries: Any = {"mode": "standard", "total_max_attempts": attempts}
    return Config(connect_timeout=10, retries=retries, max_pool_connections=64)


def tag_values(tags: list[dict[str, str]]) -> dict[str, str]:
    """AWS's list of tags as a dict."""
    return {tag["Key"]: tag["Value"] for tag in tags}


def name_taken_error(resource: str) -> PlatformError:
    return PlatformError(
        f"The {resource} already exists, and synth-deploy did not make it.", hint="Choose another --name."
    )


def denial_hint(reason: str) -> str:
    """The remedy for an access denial, which depends on whether IAM or the organization denied it."""
    if ORGANIZATION_DENIES not in reason:
        return "To see the rights that deploying needs, run: synth-deploy policy lambda"
    rule = "Your AWS organization forbids this, and no IAM policy can allow it."
    if "FunctionUrl" in reason or "AddPermission" in reason:
        rule += (
            " A deployment needs a public Function URL, which Control Tower's CT.LAMBDA.PV.1 and PV.2 forbid."
        )
    return f"{rule} Use an account without that rule, or deploy to another platform."


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn botocore's errors into a `PlatformError` with a remedy."""
    try:
        yield
    except exceptions.ClientError as error:
        code, hint = error_code(error), ""
        reason = error.response.get("Error", {}).get("Message") or code
        if code.startswith(_BAD_CREDENTIALS):
            hint = _SIGN_IN
        elif code.startswith("AccessDenied"):
            hint = denial_hint(reason)
        elif "AWS::Lambda::Url" in reason:  # CloudFormation does not know the type there.
            hint = "This region has no Function URLs. Choose another with --region."
        raise PlatformError(f"AWS refused {error.operation_name}: {reason}", hint=hint) from error
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        hint = "Check the network and the region's spelling, then run the command again."
        raise PlatformError(f"AWS cannot be reached: {error}", hint=hint) from error
    except exceptions.BotoCoreError as error:
        raise PlatformError(f"AWS cannot be used: {error}", hint=_SIGN_IN) from error


def retry_through(action: Callable[[], object], *passing: str) -> None:
    """Repeat an action while AWS gives one of these temporary errors, which botocore does not retry."""
    Tries(_PATIENCE_SECONDS, longest_pause=3).call(
        action, retry_if=lambda error: error_code(error) in passing
    )


def check_public_url_is_allowed(account: Account, deployment: str) -> None:
    """Raise AWS's refusal if the account's organization forbids a public Function URL.

    This asks for one on a function that does not exist. AWS checks rights first, and nothing changes.
    """
    client, absent = account.client("lambda"), f"{PREFIX}{deployment}_absent"
    permission = {"Action": "lambda:InvokeFunctionUrl", "Principal": "*", "FunctionUrlAuthType": "NONE"}
    for attempt in (
        partial(client.create_function_url_config, AuthType="NONE"),
        partial(client.add_permission, StatementId="public", **permission),
    ):
        try:
            attempt(FunctionName=absent)
        except ClientError as error:
            if ORGANIZATION_DENIES in str(error):
                raise


SMALL_QUOTA = 100
MIN_WORKERS = 2
"""The lowest cap that an SQS event source mapping takes."""
MAX_RUNNERS = 20
"""A deployment has one live session, so the rest are for evaluations."""
MAX_WORKERS = 1000
MAX_SLOTS = 128
"""An instance gets 1,024 file descriptors, and as many processes and threads."""
REQUESTS_PER_EXECUTION = 10
"""What Lambda takes each second, for each execution of the quota."""
REQUESTS_PER_CLIENT = 16
"""At most, each second: a submit, a worker's start, a poll and a read for each quarter-second rollout."""


@dataclass(frozen=True)
class QuotaShares:
    """How the account's concurrent executions are divided. Past them, Lambda answers a client 429."""

    workers: int
    """Workers for rollouts."""
    direct_calls: int
    """Workers for the task's other routes; 0 where they need no cap."""
    runners: int
    """Sessions and evaluations at once."""
    clients: int
    """Client calls at once, each of which takes a gateway."""


def share_quota(quota: int, concurrency: int) -> QuotaShares:
    """Divide the account's quota among a deployment's workers, direct calls, runners and gateways."""
    spare = max(1, quota // 10)  # For `status`, a deploy's check and the account's other functions
    runners = min(spare, MAX_RUNNERS)
    if quota < SMALL_QUOTA:
        workers, direct_calls = max(MIN_WORKERS, quota // 5), max(1, quota // 5)
        clients = quota - spare - runners - workers - direct_calls
    else:
        workers, direct_calls = min(quota // 2, concurrency, MAX_WORKERS), 0
        # Each client call may be a direct one, which takes a gateway and a worker.
        clients = (quota - spare - runners - workers) // 2
    by_rate = (quota - spare) * REQUESTS_PER_EXECUTION // REQUESTS_PER_CLIENT
    return QuotaShares(workers, direct_calls, runners, max(1, min(clients, by_rate)))


def max_slots(concurrency: int) -> int:
    """The most slots for one worker, given that SQS may always start `MIN_WORKERS` of them."""
    return max(1, min(concurrency // MIN_WORKERS, MAX_SLOTS))
