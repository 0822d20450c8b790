"""The entry point of the function that runs a deployment's sessions.

One message stays in the queue for a whole run, and comes back after a crash or at the time limit. This
function never sends it again: Lambda takes a chain of sends for a loop, and cuts it at 16.
"""

import math
from contextlib import suppress
from typing import Any

from synth_deploy.runtime.backend import background_loop
from synth_deploy.runtime.deployment import Revision
from synth_deploy.sessions.entry_points import PlatformRunner
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.backend import LambdaBackend, LambdaRunnerQueue
from synth_deploy_lambda.runtime.clients import queue_url, quiet_libraries
from synth_deploy_lambda.runtime.secrets import read_secrets


def _read_revision_secrets(revision: Revision) -> dict[str, str]:
    path = config.required(config.SECRETS)
    return read_secrets(_client("ssm"), path, revision.secrets_id) if revision.secret_names else {}


quiet_libraries()
_backend = LambdaBackend()
_client = _backend.client
_queue = LambdaRunnerQueue(_client)
_runner = PlatformRunner(_backend, _queue, background_loop(), _read_revision_secrets)


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    """Run the session that an SQS message names. The message stays in the queue until the run is over."""
    (record,) = event["Records"]

    def hide(seconds: float) -> None:
        """Have SQS deliver the message again only after this long."""
        with suppress(Exception):  # At worst the message comes late or twice.
            _client("sqs").change_message_visibility(
                QueueUrl=queue_url(_client("sqs"), _queue.path),
                ReceiptHandle=record["receiptHandle"],
                VisibilityTimeout=math.ceil(seconds),
            )

    wait = _runner.answer(record["body"], context.get_remaining_time_in_millis() / 1000, alive_for=hide)
    if wait is None:
        return {"batchItemFailures": []}
    hide(wait)
    return {"batchItemFailures": [{"itemIdentifier": record["messageId"]}]}
