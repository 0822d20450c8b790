"""A deployment that exists, and what its owner can do with it."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.routes import KEY_PREFIX
from synth_deploy.deploying import revisions
from synth_deploy.deploying.registry import Owner, Registry, new_credential
from synth_deploy.deploying.saved_settings import SavedSettings
from synth_deploy.platform.base import OWNER_DOCUMENT, Platform, open_account
from synth_deploy.runtime.deployment import DeploymentRecord, Description, Revision, UrlKey, digest

if TYPE_CHECKING:
    import httpx


class BaseDeployment:
    """A task behind a URL. The public `Deployment` adds what concerns its sessions."""

    def __init__(
        self,
        platform: Platform,
        name: str,
        record: DeploymentRecord | None = None,
        owner: Owner | None = None,
        descriptions: Mapping[str, Description] = {},
    ) -> None:
        """What is not given is read on first use. `descriptions` are by revision."""
        self.platform = platform
        self.name = name
        self._registry = Registry(platform, name)
        self._record = record or self._registry.record()
        self._owner = owner
        self._descriptions = dict(descriptions)

    @classmethod
    def open(cls, name: str, on: str, **settings: Any) -> Self:
        """Open an existing deployment. `settings` choose the account, such as `profile` and `region`."""
        return cls(open_account(on, {"name": name, **settings}), name)

    @classmethod
    def of(cls, other: "BaseDeployment") -> Self:
        """The same deployment as an instance of this class, without reading it again."""
        return cls(other.platform, other.name, other._record, other._owner, other._descriptions)

    def __repr__(self) -> str:
        return f"<Deployment {self.name} on {self.platform.name}: {self.url}>"

    @property
    def url(self) -> str:
        return self._record.url

    @property
    def revision(self) -> str | None:
        """The id of the serving revision. None until the first deploy has finished."""
        return self._record.current

    @property
    def token(self) -> str:
        """The bearer token that the URL takes."""
        return self.owner.token

    @property
    def owner(self) -> Owner:
        """What only the deployment's owner may read."""
        self._owner = self._owner or self._registry.owner()
        if self._owner is None:
            raise UsageError(
                f"{self.name} has no token.", hint=f"Run: synth-deploy token {self.name} --rotate"
            )
        return self._owner

    @property
    def client_concurrency(self) -> int:
        """How many rollouts a client should keep in flight."""
        revision = self._record.revision(self.revision)
        running = revision.at_once if revision else 1
        return min(running, self.platform.capacity().max_clients or running)

    @property
    def serving(self) -> Revision:
        """The revision that takes traffic, as of the last read of the deployment's record."""
        if revision := self._record.revision(self.revision):
            return revision
        raise UsageError(f"The first deploy of {self.name} has not finished.", hint="Deploy it again.")

    @property
    def description(self) -> Description:
        """What the check learned about the serving revision."""
        known, revision = self._descriptions, self.revision or ""
        if revision not in known:
            known[revision] = self._registry.description(revision)
        return known[revision]

    @property
    def saved_settings(self) -> SavedSettings:
        """The settings that the serving revision was deployed with. Empty if none serves yet."""
        if self.revision is None:
            return SavedSettings()
        return SavedSettings.read(self._record, self.serving, self.description)

    def record(self) -> DeploymentRecord:
        """Read the deployment's record afresh. `url`, `serving` and `description` then follow that one."""
        self._record = self._registry.record()
        self._descriptions = {}
        return self._record

    def update(self, change: Callable[[DeploymentRecord], object]) -> None:
        """Apply `change` to the stored record, and wait until every gateway goes by the result."""
        with self._registry.lock():
            (record := self.record()).check_is_current_release()
            change(record)
            self._registry.write(record)

    def client(self) -> "httpx.Client":
        """An HTTP client with the deployment's URL and token."""
        from synth_deploy.contract.client import http_client  # `ls` needs no HTTP client.

        return http_client(self.url, self.token, follow_redirects=True, timeout=120)

    def issue_key(self, pinned: bool = False, base_url: str | None = None) -> tuple[str, str]:
        """Make a URL that needs no header, and return its key's id and the URL. Only a hash is stored.

        Rollouts through a `pinned` URL may name no model endpoint but `base_url`.
        """
        secret = new_credential("sdk")
        key = UrlKey(f"key_{secrets.token_hex(4)}", digest(secret), pinned, base_url)
        self.update(lambda record: record.keys.append(key))
        return key.id, f"{self.url}{KEY_PREFIX}{secret}"

    def revoke_key(self, key_id: str) -> None:
        """Make a URL from `issue_key` stop working."""
        self.update(lambda record: record.drop_key(key_id))

    def rotate_token(self) -> str:
        """Replace the token, and return the new one. The old one stops working."""
        with self._registry.lock():
            (record := self.record()).check_is_current_release()  # It may have been removed while we waited.
            self._owner = owner = replace(self._registry.owner() or Owner(), token=Owner().token)
            record.token_digest = digest(owner.token)
            self._registry.write(record, {OWNER_DOCUMENT: owner.encode()})
        return owner.token

    def rollback(self, revision: str | None = None) -> str:
        """Serve an earlier revision again, by default the one that served last, and return its id."""
        with self._registry.lock():
            chosen = self._earlier_revision(revision)
            self.update(lambda record: revisions.make_current(record, chosen))
            self.platform.reconcile(self._record)
        return chosen

    def _earlier_revision(self, revision: str | None) -> str:
        """The revision to roll back to: the named one if it still exists, or else the last to serve."""
        earlier = [each.id for each in revisions.retired(self.record())]
        chosen = revision or next(iter(earlier), None)
        if chosen is None:
            raise UsageError(f"{self.name} has no earlier revision.", hint="Deploy the code that you want.")
        if chosen not in (*earlier, self.revision):
            raise UsageError(
                f"{self.name} keeps no revision {chosen!r}.", hint=f"Kept: {', '.join(earlier) or 'none'}."
            )
        return chosen
