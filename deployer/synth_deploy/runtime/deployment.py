"""The deployment record: who may call, and which revisions exist."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.json_values import section
from synth_deploy.contract.model_calls import ModelUsage
from synth_deploy.runtime.migrations import FORMAT, upgrade

RECORD_DOCUMENT = "deployment"
STAGED_KEY = "staged-revision"
"""The key, in the `Purpose.SESSIONS` store, of the revision that a deploy is checking. No record has it."""
ARGUMENT_PREFIX = "SYNTH_DEPLOY_ARGUMENT_"
"""Starts the names of the secrets that carry a script's arguments."""
REVISION_HEADER = "x-synth-revision"
# The worker answers this itself, for the check.
INSPECTION_ROUTE = "/.synth-deploy/inspection"
TRIAL_ID = re.compile("check_[0-9a-f]{12}")
"""The id of the check's trial. Its request has only a `policy`: its worker adds the row and the prompt."""
# A gateway routes by a record at most this old, so after this long every gateway knows of a change.
ROUTING_SECONDS = 0.05


def description_document(revision_id: str) -> str:
    """The key of the document that holds a revision's `Description`."""
    return f"description-{revision_id}"


def withheld_message(name: str) -> str:
    """What to tell a user whose task reads a variable that the deploy did not pass on."""
    return (
        f"The task reads {name}, which was set in the shell that deployed it and was not passed on. "
        f"Add --secret {name} to pass it, or --without-env {name} to go without."
    )


def digest(credential: str) -> str:
    """The SHA-256 of a token or key, which is stored in its place."""
    return hashlib.sha256(credential.encode()).hexdigest()


@dataclass(frozen=True)
class TaskSpec:
    """How to start the task. Paths are relative to the root of its files, with forward slashes."""

    module: str | None = None
    """The name to import it under."""
    file: str | None = None
    """Its source, where importing `module` would not find it, as for `my-task.py`."""
    attribute: str | None = None
    """None to take the module's one task."""
    as_main: bool = False
    """Run `file` as a script, up to its call of `synth_deploy.serve` or `deploy`, and take that task."""
    is_script: bool = False
    """With `as_main`: it is a DSPy or gepa script, and its task is the search that it starts."""
    argv: list[str] = field(default_factory=list)
    """The arguments that the deploying script was run with."""
    command: list[str] | None = None
    """In place of a module: a server that listens on $PORT."""
    cwd: str = "."
    paths: list[str] = field(default_factory=list)
    """Import roots, first to last."""
    independent: bool = False
    """True if its rollouts share no file or port, and so never wait for each other."""
    transcripts: bool = True
    allow_unseen_calls: bool = False
    key_hosts: list[str] = field(default_factory=list)
    """The hosts that its model key was deployed for. If there are any, a `policy` may name no other."""
    withheld: list[str] = field(default_factory=list)
    """Variables that were set where it was deployed from, and not passed. Reading one fails a rollout."""
    doubtful_secrets: list[str] = field(default_factory=list)
    """Variables that are secret only because they came in an env file or as a script's argument."""


@dataclass
class Revision:
    """One version of the task, with its variables and limits. Its id is a hash of those."""

    id: str
    task: TaskSpec
    env: dict[str, str] = field(default_factory=dict)
    secret_names: list[str] = field(default_factory=list)
    secrets_id: str = ""
    """Changes with the secrets' values and reveals nothing about them. Empty without secrets."""
    timeout: float = 300
    attempts: int = 3
    concurrency: int = 32
    slots: int = 32
    placement: dict[str, str] = field(default_factory=dict)
    checked: bool = False
    tried: bool = False
    """Its check included a trial rollout."""
    created_at: float = 0
    retired_at: float | None = None
    worker_format: int = FORMAT
    """The format of the stored records that its workers read."""

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release deployed it. Its workers cannot read what this release stores."""
        return self.worker_format < FORMAT

    @property
    def workers(self) -> int:
        """The most workers that run this revision at once."""
        return max(1, self.concurrency // self.slots)

    @property
    def at_once(self) -> int:
        """The most rollouts that run at once."""
        return self.slots * self.workers

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        return cls.of(upgrade("revision", json.loads(content)))

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        task = TaskSpec(**fields.pop("task"))
        return cls(task=task, **fields)


@dataclass(frozen=True)
class Description:
    """What the check learned about a revision."""

    routes: dict[str, Any] = field(default_factory=dict)
    """Copies of the task's answers, for the gateway."""
    trial_usage: list[ModelUsage] = field(default_factory=list)
    missing_variables: list[str] = field(default_factory=list)
    """Variables that the task looked for and did not find."""
    sharing: str = ""
    """How its rollouts run beside each other, and why."""
    deployed_with: dict[str, Any] = field(default_factory=dict)
    """Its settings, in the form that `synth_deploy.deploying.saved_settings` has them."""
    history: dict[str, Any] = field(default_factory=dict)
    """Who deployed it and what changed, in the form that `synth_deploy.deploying.history` has it."""
    trial_model: str = ""
    """The policy that the trial was asked to use. Empty if an earlier release ran it."""

    @property
    def from_script(self) -> dict[str, Any]:
        """What a DSPy or gepa script has chosen: `defaults` for its sessions, and `notes` that say so."""
        return section(section(self.routes, "/task_info"), "synth_deploy")

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        return cls(**upgrade("description", json.loads(content)))


@dataclass
class UrlKey:
    """A revocable credential for clients that take only a URL."""

    id: str
    digest: str
    pinned: bool = False
    """If true, rollouts may name no model endpoint but `base_url`."""
    base_url: str | None = None


@dataclass
class DeploymentRecord:
    """The document by which a gateway admits and routes requests. Only the deployer writes it."""

    name: str
    url: str
    token_digest: str
    created_at: float = 0
    current: str | None = None
    revisions: list[Revision] = field(default_factory=list)
    keys: list[UrlKey] = field(default_factory=list)
    session: dict[str, Any] | None = None
    """The latest `session_id` and its `settings`, if an earlier release noted them here."""
    holder: dict[str, Any] | None = None
    """The process that is to remove this deployment when it ends; None for a lasting one."""

    def revision(self, revision_id: str | None) -> Revision | None:
        return next((revision for revision in self.revisions if revision.id == revision_id), None)

    @property
    def serving(self) -> Revision | None:
        """The revision that takes traffic. None until the first one has passed its check."""
        return self.revision(self.current)

    def drop_key(self, key_id: str | None) -> None:
        self.keys = [key for key in self.keys if key.id != key_id]

    @property
    def is_outdated(self) -> bool:
        """Whether the serving revision is an earlier release's."""
        return bool(self.serving and self.serving.is_outdated)

    def check_is_current_release(self) -> None:
        """Refuse a change that the deployment's own functions could not read."""
        if self.is_outdated:
            raise UsageError(
                f"{self.name} was deployed by an earlier release of synth-deploy.",
                hint="Deploy it again first. It keeps its URL, token, rollouts and sessions.",
            )

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        fields = upgrade("deployment", json.loads(content))
        revisions = [Revision.of(each) for each in fields.pop("revisions")]
        keys = [UrlKey(**each) for each in fields.pop("keys")]
        return cls(**fields, revisions=revisions, keys=keys)
