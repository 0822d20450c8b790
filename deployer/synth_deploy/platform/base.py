"""What an adapter provides at deploy time. Its run-time half is `synth_deploy.runtime.backend`."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from synth_deploy.common.errors import PlatformError, UsageError
from synth_deploy.project.platform_settings import entry_point, settings_of
from synth_deploy.project.settings import Settings
from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.store import Purpose, Store

if TYPE_CHECKING:
    from synth_deploy.common.reporter import Reporter
    from synth_deploy.packaging.bundle import Bundle
    from synth_deploy.packaging.dependencies.resolver import Dependencies
    from synth_deploy.packaging.source_files import SourceFile
    from synth_deploy.packaging.target import Target
    from synth_deploy.project.project import Project
    from synth_deploy.runtime.backend import RunnerQueue
    from synth_deploy.runtime.deployment import DeploymentRecord, Revision

OWNER_DOCUMENT = "owner"
"""The document that holds the token. It belongs in a secret store, out of the runtime's reach."""
LEASE_KEY = "turn"
"""The key of the lease that lets one command at a time change a deployment."""
_LOG_LATENESS_SECONDS = 30


@dataclass(frozen=True)
class Release:
    """A revision on its way to a platform."""

    name: str
    revision: Revision
    bundle: Bundle
    secrets: Mapping[str, str] = field(repr=False)
    attached: bool = False
    """True if the deployment may end with the calling process."""
    imports_twice: bool = False
    """True if the check imports the task again during its trial, in a direct call, to compare rows."""


@dataclass(frozen=True)
class Placement:
    """Where `Platform.provision` has put a revision."""

    url: str
    details: dict[str, str]
    """What the adapter needs to find this revision's worker again. It is stored as `Revision.placement`."""


@dataclass(frozen=True)
class Capacity:
    """One worker's size, and the account's room for workers."""

    cores: float
    memory_mb: int
    max_slots: int
    max_workers: int | None = None
    max_clients: int | None = None
    """Most client calls at once that the platform serves without throttling."""


@dataclass(frozen=True)
class LogLine:
    time: float
    text: str


@dataclass(frozen=True)
class LogQuery:
    """Which lines of a deployment's log to fetch."""

    since: float
    until: float | None = None
    containing: str = ""
    """A word to look for. Lines without it may be left out, where that makes the fetch quicker."""


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`."""

    ok: bool
    text: str
    hint: str = ""


class ServedBy(Enum):
    """Who runs a deployment's gateway."""

    PLATFORM = auto()
    THIS_PROCESS = auto()
    OTHER_PROCESS = auto()
    NOBODY = auto()
    """The deployment is stopped. Its URL, token and rollouts remain for the next deploy."""


class Platform(ABC):
    """One account on one platform, as the deployer sees it.

    Methods raise `PlatformError` for what the platform refuses, and never touch what we did not make.
    """

    name: ClassVar[str]
    queue_limit: ClassVar[float] = Timing.queue_limit
    """How long a rollout may wait in the queue, as in the backend's `Timing`."""
    log_poll_seconds: ClassVar[float] = 1
    is_remote: ClassVar[bool] = True
    """False if only this machine can change a deployment, which then needs no `Purpose.LEASES` store."""

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Replace the settings with others for the same account."""
        self.settings = settings
        self.own = settings.for_platform(settings_of(self.name))

    @abstractmethod
    def target(self, project: Project) -> Target:
        """The interpreter and machine to package for. Needs no account."""

    @abstractmethod
    def planned_resources(self, name: str, bundle: Bundle) -> list[str]:
        """Describe what a deploy would make, and refuse a task that cannot fit. Needs no account."""

    @abstractmethod
    def connect(self) -> None:
        """Fail, with the remedy, unless there are working credentials."""

    @abstractmethod
    def capacity(self) -> Capacity:
        """The size of one worker with these settings, and how many the account has room for."""

    @abstractmethod
    def provision(self, release: Release, record: DeploymentRecord | None, reporter: Reporter) -> Placement:
        """Make the gateway and this revision's worker exist, beside those of the revisions in `record`.

        It does nothing for what is already in place, and converges after an interruption.
        """

    @abstractmethod
    def reconcile(self, record: DeploymentRecord) -> None:
        """Size the workers for the serving revision, and remove what no revision in the record needs."""

    @abstractmethod
    def store(self, name: str, purpose: Purpose) -> Store:
        """The deployment's store for a purpose, from this machine. Its calls raise `PlatformError`."""

    @abstractmethod
    def secrets(self, name: str, revision: Revision) -> Mapping[str, str]:
        """The values that `provision` stored for this revision. Empty if they are gone."""

    @abstractmethod
    def runner_queue(self, name: str) -> RunnerQueue:
        """The queue that starts the runner of the deployment's sessions."""

    @abstractmethod
    def runner_target(self, name: str) -> Target | None:
        """What the gateway and the sessions' runner run on. None if that is this very interpreter."""

    @abstractmethod
    def names(self) -> list[str]:
        """The names of our deployments in this account, half-made ones included."""

    @abstractmethod
    def resources(self, name: str) -> list[str]:
        """Describe what `destroy` would remove. Empty if there is nothing of ours under this name."""

    @abstractmethod
    def destroy(self, name: str) -> None:
        """Remove all that belongs to the deployment, even if it is half made."""

    @abstractmethod
    def fetch_logs(self, name: str, query: LogQuery) -> Iterable[LogLine]:
        """What the deployment's functions have printed so far, oldest first."""

    def follow_logs(self, name: str, query: LogQuery) -> Iterator[LogLine]:
        """Give the log's lines without end, each once, although they arrive late and out of order."""
        shown: Counter[LogLine] = Counter()
        while True:
            fetched: Counter[LogLine] = Counter()
            for line in self.fetch_logs(name, query):
                fetched[line] += 1
                if fetched[line] > shown[line]:
                    yield line
            # By the log's own clock, since this machine's may be ahead.
            since = max([query.since, *(line.time - _LOG_LATENESS_SECONDS for line in fetched)])
            shown, query = fetched, replace(query, since=since)
            time.sleep(self.log_poll_seconds)

    def prepare(self, name: str, last: Revision | None) -> None:
        """Look up what a deploy of this name will need. It runs beside `connect`, and never fails.

        `last` is the revision that this machine deployed last, which may be long gone.
        """
        return

    def remove_leases(self, name: str) -> None:
        """Remove all that the `Purpose.LEASES` store has made, once the deployment is gone."""
        self.store(name, Purpose.LEASES).delete(LEASE_KEY)

    def check_size(self, dependencies: Dependencies, files: list[SourceFile]) -> None:
        """Refuse a task that is too large, before its files are read."""
        return

    def worker_libraries(self, target: Target) -> str:
        """A hash of the libraries that a worker ships, so that upgrading one makes a new revision."""
        return ""

    def diagnose(self) -> list[Finding]:
        """What `doctor` should say beyond `connect`, such as a low quota."""
        return []

    def export(self, release: Release, folder: Path) -> list[Path]:
        """Write what `provision` would upload, for someone who deploys it with their own tools."""
        raise UsageError(f"There is nothing to build for {self.name}.", hint="Try: synth-deploy build lambda")

    def served_by(self, name: str) -> ServedBy:
        return ServedBy.PLATFORM

    def stop_serving(self, name: str) -> None:
        """Stop the servers that this process has started for the deployment."""
        return

    def written_files(self, name: str) -> Path | None:
        """The folder that saves the files which the task writes among its own. None if they do not last."""
        return None

    @classmethod
    def deployer_policy(cls) -> str:
        """The rights that deploying needs, in the form that the platform takes them."""
        raise UsageError(f"Deploying to {cls.name} needs no policy.")


def open_account(on: str, account: Mapping[str, Any]) -> Platform:
    """The platform named `on`, with working credentials for the account that these settings choose."""
    platform = platform_class(on)(Settings.parse(account))
    platform.connect()
    return platform


def platform_class(name: str) -> type[Platform]:
    """Import the adapter with this name, or say which package it lacks."""
    try:
        loaded: type[Platform] = entry_point(name).load()
    except ModuleNotFoundError as error:
        raise PlatformError(
            f"Deploying to {name} needs the package {error.name}, which is not installed.",
            hint=f"Run: pip install 'synth-deploy[{name}]'",
        ) from None
    return loaded
