"""A deployment's CloudFormation stack, polled by ourselves: the stock waiters sleep 30 s."""

import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from botocore.exceptions import ClientError

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.overlap import together
from synth_deploy.common.reporter import Reporter
from synth_deploy.common.retries import Tries
from synth_deploy_lambda.deploying.account import (
    OWNER_TAG,
    PREFIX,
    Account,
    denial_hint,
    name_taken_error,
    tag_values,
)
from synth_deploy_lambda.deploying.bucket import Bucket
from synth_deploy_lambda.deploying.template import Template
from synth_deploy_lambda.runtime.clients import ignoring

StackState = dict[str, Any]

# A stack in one of these never came up, or is half removed. It can only be deleted.
_DEAD = ("CREATE_FAILED", "ROLLBACK_COMPLETE", "ROLLBACK_FAILED", "DELETE_FAILED")
_BODY_LIMIT = 51_200
_PATIENCE_SECONDS = 3600


class Stack:
    def __init__(self, account: Account, deployment: str, reporter: Reporter | None = None) -> None:
        self._account = account
        self._deployment = deployment
        self._reporter = reporter or Reporter()
        self._cloudformation = account.client("cloudformation")
        self.name = PREFIX + deployment
        self._cached: tuple[StackState | None, Template | None] | None = None

    def is_ours(self) -> bool:
        return (found := self._describe(self.name)) is not None and _deployment_of(found) == self._deployment

    def read(self) -> tuple[StackState | None, Template | None]:
        """The stack and its template, cached until a change. Fails if the stack is somebody else's."""
        found, template = self._cached = self._cached or self._fetch()
        if found and _deployment_of(found) != self._deployment:
            raise name_taken_error(f"CloudFormation stack {self.name}")
        return found, template

    def apply(self, build: Callable[[Template | None], Template], *, retag: bool = False) -> dict[str, str]:
        """Create or update the stack to `build(present template)`, and return its outputs."""
        found = self._make_updatable()
        present = self.template() if found else None
        wanted, tags = build(present), self._account.tags(self._deployment)
        if found and wanted == present and not (retag and tag_values(found["Tags"]) != tag_values(tags)):
            return _outputs(found)
        self._cached = None
        token = f"synth-deploy-{uuid.uuid4()}"  # Makes botocore's retry of a lost reply harmless.
        request = {
            "StackName": self.name,
            "Capabilities": ["CAPABILITY_IAM"],
            **self._template_argument(wanted),
        }
        change = self._cloudformation.update_stack if found else self._cloudformation.create_stack
        try:
            tags = tags if retag or not found else found["Tags"]
            started = change(**request, ClientRequestToken=token, Tags=tags)
        except ClientError as error:
            if found and "No updates are to be performed" in str(error):  # It has no code of its own.
                return _outputs(found)
            raise
        ended = self._wait(started["StackId"])
        if not ended or ended["StackStatus"] not in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
            raise self._failure(
                started["StackId"], "update" if found else "create", started.get("OperationId")
            )
        return _outputs(ended)

    def template(self) -> Template:
        """The template that the stack has now."""
        return self.read()[1] or self._fetch_template()

    def resources(self) -> list[str]:
        """The type and id of each resource in the stack."""
        pages = self._cloudformation.get_paginator("list_stack_resources").paginate(StackName=self.name)
        return [
            f"{each['ResourceType'].removeprefix('AWS::').replace('::', ' ')} {each['PhysicalResourceId']}"
            for page in pages
            for each in page["StackResourceSummaries"]
            if each.get("PhysicalResourceId") and each["ResourceStatus"] != "DELETE_COMPLETE"
        ]

    def remove(self) -> None:
        """Delete the stack, and wait until it is gone."""
        found = self._describe(self.name)
        if found and found["StackStatus"] != "CREATE_IN_PROGRESS":
            found = self._wait(found["StackId"])
        if found:
            self._cloudformation.delete_stack(StackName=found["StackId"])
            if self._wait(found["StackId"]):
                raise self._failure(found["StackId"], "delete")

    def _fetch(self) -> tuple[StackState | None, Template | None]:
        """Ask for the stack and its template side by side."""

        def template() -> Template | None:
            with suppress(ClientError):  # If the stack is there and ours, `template` asks again.
                return self._fetch_template()
            return None

        found, body = together(lambda: self._describe(self.name), template)
        return found, body

    def _fetch_template(self) -> Template:
        body = self._cloudformation.get_template(StackName=self.name)["TemplateBody"]
        # botocore parses the body into ordered dicts, which would compare by order.
        return dict(json.loads(json.dumps(body))) if isinstance(body, dict) else {}

    def _template_argument(self, template: Template) -> dict[str, str]:
        """The template as a request's argument. Past about twenty workers it has to go through S3."""
        body = json.dumps(template, separators=(",", ":"))
        if len(body) <= _BODY_LIMIT:
            return {"TemplateBody": body}
        return {"TemplateURL": Bucket(self._account, self._deployment).upload_template(body.encode())}

    def _make_updatable(self) -> StackState | None:
        """Wait out or repair what an earlier deploy left. None if there is then no stack."""
        found, _ = self.read()
        if found and found["StackStatus"].endswith("IN_PROGRESS"):
            found = self._wait(found["StackId"])
        if found and found["StackStatus"] == "UPDATE_ROLLBACK_FAILED":
            self._cloudformation.continue_update_rollback(StackName=self.name)
            found = self._wait(found["StackId"])
        if found and found["StackStatus"] in _DEAD:
            self.remove()
            return None
        return found

    def _describe(self, stack: str) -> StackState | None:
        """The state of the stack with this name or id. None if it does not exist."""
        with ignoring("ValidationError"):  # CloudFormation's answer for a stack that does not exist
            found: StackState = self._cloudformation.describe_stacks(StackName=stack)["Stacks"][0]
            return None if found["StackStatus"] == "DELETE_COMPLETE" else found
        return None

    def _wait(self, stack_id: str) -> StackState | None:
        """Wait until the stack's change has ended, and return its state. None if it is deleted."""
        self._cached = None
        for _ in Tries(_PATIENCE_SECONDS, first_pause=0.07, longest_pause=1, growth=1.4):
            found = self._describe(stack_id)
            if not (found and (status := found["StackStatus"]).endswith("IN_PROGRESS")):
                return found
            self._reporter.detail(f"CloudFormation: {status.lower().replace('_', ' ')}")
        raise PlatformError(
            f"The stack {self.name} is still changing after an hour.",
            hint="Look at its events in the CloudFormation console.",
        )

    def _failure(self, stack_id: str, verb: str, operation_id: str | None = None) -> PlatformError:
        """The error that explains why the stack's last create, update or delete failed."""
        detail = "\n".join(_failure_reasons(self._cloudformation, stack_id, verb, operation_id)[:5])
        is_denied = "not authorized" in detail or "AccessDenied" in detail
        return PlatformError(
            f"CloudFormation could not {verb} the stack {self.name}.",
            detail=detail,
            hint=denial_hint(detail) if is_denied else "Fix the cause and run the command again.",
        )


def _deployment_of(stack: StackState) -> str | None:
    """The name of the deployment that a stack belongs to. None if the stack is not ours."""
    name = tag_values(stack.get("Tags", [])).get(OWNER_TAG)
    return name if stack["StackName"] == f"{PREFIX}{name}" else None


def deployments_with_stacks(account: Account) -> set[str]:
    """The names of the deployments that have a stack of ours in this region."""
    pages = account.client("cloudformation").get_paginator("describe_stacks").paginate()
    stacks = (
        stack for page in pages for stack in page["Stacks"] if stack["StackStatus"] != "DELETE_COMPLETE"
    )
    return {name for stack in stacks if (name := _deployment_of(stack))}


def _outputs(stack: StackState) -> dict[str, str]:
    return {output["OutputKey"]: output["OutputValue"] for output in stack.get("Outputs", [])}


def _failure_reasons(cloudformation: Any, stack_id: str, verb: str, operation_id: str | None) -> list[str]:
    """Why a stack's change failed, the first cause first. `verb` is create, update or delete."""
    reasons = _from_stack_events(cloudformation, stack_id, verb)
    # For a failed validation, the stack's own events only say where to look.
    if any("validation" in reason.lower() for reason in reasons):
        with ignoring("AccessDenied"):
            return _from_validation(cloudformation, stack_id, operation_id) or reasons
    return reasons


def _from_stack_events(cloudformation: Any, stack_id: str, verb: str) -> list[str]:
    """The failures in the stack's events since its last change began."""
    reasons: list[str] = []
    pages = cloudformation.get_paginator("describe_stack_events").paginate(StackName=stack_id)
    for event in pages.search("StackEvents[]"):  # The newest comes first.
        status, reason = event["ResourceStatus"], event.get("ResourceStatusReason", "")
        if event["LogicalResourceId"] == event["StackName"] and status == f"{verb.upper()}_IN_PROGRESS":
            break
        if reason and status.endswith(("FAILED", "ROLLBACK_IN_PROGRESS")) and "cancelled" not in reason:
            reasons.insert(0, f"{event['LogicalResourceId']}: {reason}")
    return reasons


def _from_validation(cloudformation: Any, stack_id: str, operation_id: str | None) -> list[str]:
    """What CloudFormation's validation found wrong in the template."""
    query = {"StackName": stack_id} | ({"OperationId": operation_id} if operation_id else {})
    events = cloudformation.describe_events(**query, Filters={"FailedEvents": True})["OperationEvents"]
    return [
        f"{event.get('LogicalResourceId', 'The template')}: {event['ValidationStatusReason']}"
        for event in events
        if event.get("ValidationStatusReason")
    ]
