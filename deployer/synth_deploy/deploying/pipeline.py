"""The steps of a deploy: package, provision, check, switch."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from synth_deploy.common.errors import PlatformError, SynthDeployError
from synth_deploy.common.overlap import together
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying import history, revisions
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.deploying.registry import ChangeLock, Owner, Registry, temporary_name, this_process
from synth_deploy.deploying.releases import Packaged, build_release
from synth_deploy.deploying.saved_settings import SavedSettings, describe_settings
from synth_deploy.deploying.settling import settings_to_save
from synth_deploy.deploying.sizing import describe_sharing, size_revision
from synth_deploy.packaging import cache
from synth_deploy.platform.base import OWNER_DOCUMENT, Platform, Release, ServedBy, platform_class
from synth_deploy.project.project import Project
from synth_deploy.project.task_variables import secrets_that_differ_here
from synth_deploy.runtime.deployment import (
    DeploymentRecord,
    Description,
    Revision,
    description_document,
    digest,
)
from synth_deploy.runtime.migrations import FORMAT

_STAGED_LAST = "staged-last"


def connect(project: Project, on: str) -> Platform:
    """Connect to the platform, and have it look up the project's deployment meanwhile."""
    platform = platform_class(on)(project.settings)
    together(platform.connect, partial(platform.prepare, project.name, _staged_last(on, project.name)))
    return platform


def _staged_last(on: str, name: str) -> Revision | None:
    """The revision that this machine last deployed under this name. It is only a guess at what to read."""
    content = cache.recall(_STAGED_LAST, cache.fingerprint(on, name, FORMAT))
    return Revision.decode(content) if content else None


class Pipeline:
    """One deploy, under the deployment's lock. Call `package` with a settled project, and then `go_live`."""

    def __init__(
        self, platform: Platform, lock: ChangeLock, reporter: Reporter, temporary: bool = False
    ) -> None:
        """A `temporary` deployment is one that this process is to remove."""
        self._platform = platform
        self._holder = this_process() if temporary else None
        self._name = name = lock.name
        self._registry = registry = Registry(platform, name)
        self._lock = lock
        self._reporter = reporter
        self._record: DeploymentRecord | None
        guess = _staged_last(platform.name, name)
        self._record, self._stored_owner, descriptions, _ = together(
            registry.find,
            registry.owner,
            lambda: {guess.id: registry.description(guess.id)} if guess else {},
            platform.capacity,  # The platform caches what this asks it.
        )
        self.owner: Owner = self._stored_owner or Owner()
        self.previous: BaseDeployment | None = None
        """The deployment as it serves now. None on a first deploy."""
        if self._record and self._record.current:
            self.previous = BaseDeployment(platform, name, self._record, self.owner, descriptions)
        self._settings = SavedSettings()
        self._changed_settings: list[str] = []

    def package(self, project: Project, *, attached: bool, packaged: Packaged | None = None) -> Release:
        """Package the project as a new revision, and tell the user how its settings change."""
        self._platform.configure(project.settings)
        if packaged and (packaged.project, packaged.salt) == (project, self.owner.salt):
            release = packaged.release
        else:
            release = build_release(self._platform, project, self._reporter, self.owner.salt)
        self._settings = settings_to_save(project, self.previous)
        if self.previous:
            self._changed_settings = self._report_settings(self.previous, release.revision)
        for flag in secrets_that_differ_here(project):
            self._reporter.note(f"A kept secret has another value here. To pass that on, add: {flag}")
        for name in project.saved_secrets.newer:
            self._reporter.note(f"Another command has changed the secret {name}, and its value stays.")
        return replace(release, attached=attached)

    def go_live(self, release: Release) -> BaseDeployment:
        """Provision the revision, check it, and switch traffic to it.

        Whatever goes wrong, the revision that was serving still serves, and a first deploy leaves nothing.
        """
        if self._record and self._record.is_outdated:
            self._rehearse(release)
            revisions.await_outdated_rollouts(self._platform, self._record, self._reporter)
        if self._platform.is_remote and self._platform.settings.check and not self.previous:
            from synth_deploy.deploying.check import rows_may_be_new

            release = replace(release, imports_twice=rows_may_be_new(release))
        try:
            with self._reporter.step(f"Provisioning on {self._platform.name}"):
                url, revision = self._provision(release)
            with self._reporter.step(f"Checking revision {revision.id}"):
                revision, description = self._check(url, revision, release)
        except BaseException:
            self._undo()
            raise
        with self._reporter.step("Switching traffic"):
            return self._switch(url, revision, description)

    def _rehearse(self, release: Release) -> None:
        """Check the release on a temporary deployment, so that a failure leaves an outdated one as it is.

        Its own check has to replace the gateway, and the new one cannot use an earlier release's workers.
        """
        if self._platform.served_by(self._name) is ServedBy.NOBODY:
            return
        settings, name = self._platform.settings, temporary_name(self._name)
        platform = type(self._platform)(settings.model_copy(update=self._platform.own.for_temporary({})))
        self._reporter.note(
            f"An earlier release deployed {self._name}, so the task is first tried as {name}."
        )
        with (registry := Registry(platform, name)).lock(self._reporter) as lock:
            pipeline = Pipeline(platform, lock, self._reporter, temporary=True)
            pipeline.go_live(replace(release, name=name, attached=True))
            with self._reporter.step(f"Removing {name}"):
                registry.destroy()

    def _report_settings(self, previous: BaseDeployment, new: Revision) -> list[str]:
        """Say which settings stay, change and go. Return the names of those that change or go."""
        old, note = previous.serving, self._reporter.note
        if old.id != new.id:
            note(f"Updating {self._name}, which serves revision {old.id}.")
        if previous.saved_settings.identity is None:
            note(
                "An earlier release deployed it, and recorded only some settings. Give any others once more."
            )
        was = describe_settings(previous.saved_settings.for_display(old))
        now = describe_settings(self._settings.for_display(new))
        changed = {
            key: f"{now[key]} (was {was[key]})" if key in was else now[key]
            for key in now
            if now[key] != was.get(key)
        }
        if old.secrets_id != new.secrets_id and old.secret_names == new.secret_names:
            changed["secrets"] = "the value of a secret"
        removed = {key: was[key] for key in was if key not in now}
        same = {key: now[key] for key in now if key not in changed}
        for title, phrases in (("Kept", same), ("Changed", changed), ("Removed", removed)):
            if phrases:
                note(f"{title}: {', '.join(phrases.values())}.")
        return [key.lstrip("$") for key in (*changed, *removed)]

    def _provision(self, release: Release) -> tuple[str, Revision]:
        """Put the revision beside the serving one, where only a request that names it can reach it."""
        platform = self._platform
        known = self._record.revision(release.revision.id) if self._record else None
        revision = known or size_revision(release.revision, platform.settings, platform.capacity())
        self._lock.confirm()
        placement = platform.provision(replace(release, revision=revision), self._record, self._reporter)
        revision = replace(revision, placement=placement.details)
        url = placement.url.rstrip("/")
        # The record changes here only on a first deploy, or if the token was lost.
        record = self._record or DeploymentRecord(
            self._name, url, "", created_at=time.time(), holder=self._holder
        )
        record.token_digest = digest(self.owner.token)
        owner = {} if self._stored_owner else {OWNER_DOCUMENT: self.owner.encode()}
        self._lock.confirm()
        together(partial(self._registry.write, record, owner), partial(self._registry.stage, revision))
        remembered = replace(revision, env={}).encode().decode()
        cache.remember(_STAGED_LAST, cache.fingerprint(platform.name, self._name, FORMAT), remembered)
        return url, revision

    def _check(self, url: str, revision: Revision, release: Release) -> tuple[Revision, Description]:
        """Check the revision. Return it with its final size, and its description."""
        # Imported here, so that its HTTP client loads while a worker is already importing the task.
        from synth_deploy.deploying.check import Check

        platform, settings = self._platform, self._platform.settings
        check = Check(url, self.owner.token, revision, settings, self._reporter)
        if revision.checked and (revision.tried or not settings.check):  # A second trial would cost money.
            previous = self._serving(revision)
            description = previous.description if previous else self._registry.description(revision.id)
            check.run_again(description.missing_variables)
            digests = description.history.get("digests", {})
        else:
            found = check.run(release)
            revision = size_revision(
                revision, settings, platform.capacity(), found.trial, bool(found.one_at_a_time)
            )
            revision = replace(revision, checked=True, tried=found.trial is not None)
            description = Description(
                found.answers,
                found.trial_usage,
                found.missing_variables,
                describe_sharing(revision, settings, found.trial, found.one_at_a_time),
                trial_model=settings.policy["model"],
            )
            digests = history.task_digests(release.bundle, found.answers, found.rows)
        entry = history.new_history(release, digests, self._changed_settings, self.previous)
        description = replace(description, deployed_with=asdict(self._settings), history=entry)
        if not self._serving(revision):
            self._reporter.note(f"Built {history.describe_origin(entry)}.")
            if changes := history.describe_changes(entry):
                self._reporter.note(f"Differs in {changes}.")
        for note in (*description.from_script.get("notes", ()), description.sharing):
            self._reporter.note(note)
        if platform.written_files(self._name) is None:
            self._reporter.note(f"Files that the task writes do not last on {platform.name}.")
        return revision, description

    def _serving(self, revision: Revision) -> BaseDeployment | None:
        """The deployment, if it serves this revision already."""
        return self.previous if self.previous and self.previous.revision == revision.id else None

    def _switch(self, url: str, revision: Revision, description: Description) -> BaseDeployment:
        """Store the description, make the revision current, and drop the revisions that nothing needs."""
        is_stored = (same := self._serving(revision)) and same.description == description
        documents = {} if is_stored else {description_document(revision.id): description.encode()}
        dropped = revisions.unneeded(self._platform, self._record) - {revision.id} if self._record else set()
        record = self._registry.record()
        record.url, record.holder = url, self._holder
        by_id = {each.id: each for each in (*record.revisions, revision)}
        record.revisions = [each for each in by_id.values() if each.id not in dropped]
        revisions.make_current(record, revision.id)
        write = partial(self._registry.write, record, documents)

        def reconcile() -> None:
            try:
                self._platform.reconcile(record)
            except PlatformError as error:  # `together` raises this only if the write has succeeded.
                message = f"Revision {revision.id} is serving, but its deploy did not finish. {error.message}"
                raise PlatformError(message, detail=error.detail, hint=error.hint) from None

        self._lock.confirm()
        if dropped:  # What they use may go only once the stored record is without them.
            write()
            together(reconcile, *(partial(self._registry.delete_description, each) for each in dropped))
        else:
            together(write, reconcile)
        return BaseDeployment(self._platform, self._name, record, self.owner, {revision.id: description})

    def _undo(self) -> None:
        """Remove the revision that failed, or the whole deployment if this was its first deploy."""
        if self.previous:
            with suppress(SynthDeployError):  # What stays takes no traffic, and a later deploy removes it.
                self._lock.confirm()
                self._registry.stage(None)
                self._platform.reconcile(self._registry.record())
            if self.previous.serving.is_outdated:
                self._reporter.note(f"{self._name} may take no rollouts until a deploy of it succeeds.")
            else:
                self._reporter.note(f"Revision {self.previous.revision} is still the current one.")
            return
        try:
            self._lock.confirm()
            if self._platform.resources(self._name):
                with self._reporter.step("Removing what was made"):
                    self._registry.destroy()
        except SynthDeployError as error:
            self._reporter.note(f"Could not clean up ({error.message}) Run: synth-deploy down {self._name}")
