"""What in a Modal workspace belongs to a deployment.

Apps carry a tag, and the gateway's is made first and stopped last. Dicts, Volumes and Secrets cannot be
tagged: they are ours if the gateway's app is, or if the Volume has our mark, as it still does after
someone has stopped the app by hand.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import modal
from modal.exception import NotFoundError

from synth_deploy.common.errors import UsageError
from synth_deploy.common.overlap import together
from synth_deploy_modal.runtime.errors import retry_refused
from synth_deploy_modal.runtime.layout import PREFIX, Names
from synth_deploy_modal.runtime.store import VolumeStore

OWNER_TAG = "synth-deploy"
MARK_DOCUMENT = "made-by-synth-deploy"


@dataclass(frozen=True)
class Resource:
    """One of a deployment's objects, and how to remove it."""

    kind: str
    name: str
    remove: Callable[[], object]

    def __str__(self) -> str:
        return f"Modal {self.kind} {self.name}"


@dataclass(frozen=True)
class OwnApp:
    """A deployed app that carries our tag."""

    handle: modal.App
    tags: dict[str, str]

    @property
    def id(self) -> str:
        return self.handle.app_id or ""


def deployment_names() -> list[str]:
    """The names of our deployments in the workspace, half-made ones included."""
    found = {*_app_names(), *(volume.name or "" for volume in modal.Volume.objects.list())}
    bases = {name.partition(".")[0] for name in found if name.startswith(PREFIX)}
    candidates = sorted(base.removeprefix(PREFIX) for base in bases)
    return [name for name in candidates if DeploymentObjects(Names(name)).is_ours()]


def _app_names() -> set[str]:
    return {app.name for app in modal.Environment.from_context().apps.list() if app.name}


class DeploymentObjects:
    """Finds, makes and lists the apps, Dicts, Volume and Secrets of one deployment."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._store_names: list[tuple[type[modal.Dict | modal.Volume], str]]
        self._store_names = [(modal.Dict, names.blobs), (modal.Dict, names.base), (modal.Volume, names.base)]

    def app(self, name: str) -> OwnApp | None:
        """Our app of this name, if it is deployed. Someone else's is refused."""
        try:
            handle = modal.App.lookup(name)
        except NotFoundError:
            return None
        tags = handle.get_tags()
        if tags.get(OWNER_TAG) != self.names.deployment:
            raise _name_taken_error(f"Modal app {name}")
        return OwnApp(handle, tags)

    def apps(self, without: Collection[str] = ()) -> dict[str, OwnApp]:
        """The deployment's apps by name, except those in `without`: the workers', then the gateway's."""
        names = sorted(filter(self.names.includes, _app_names().difference(without)), reverse=True)
        found = together(*(partial(self._app_if_ours, name) for name in names)) if names else []
        return {name: app for name, app in zip(names, found, strict=True) if app}

    def is_ours(self) -> bool:
        """Whether we made the objects with these names, by the app's tag or the Volume's mark."""
        return bool(self._app_if_ours(self.names.base)) or self._is_marked()

    def claim_names(self) -> None:
        """Reserve the deployment's names by deploying an empty gateway app.

        Fails if a secret or a store has one of them, and the deployment is not marked as ours.
        """
        is_marked, secrets, stores = together(self._is_marked, self.secrets, self._stores)
        if not is_marked and (existing := [*secrets, *stores]):
            raise _name_taken_error(str(existing[0]))
        retry_refused(self.new_app(self.names.base).deploy)

    def new_app(self, name: str) -> modal.App:
        return modal.App(name, tags={OWNER_TAG: self.names.deployment}, include_source=False)

    def create_stores(self) -> None:
        together(
            *(partial(kind.objects.create, name, allow_existing=True) for kind, name in self._store_names)
        )

    def mark(self) -> None:
        """Write the document that shows the Volume to be ours even after the app has been stopped."""
        VolumeStore(self.names).put(MARK_DOCUMENT, self.names.deployment.encode())

    def resources(self) -> list[Resource]:
        """All of the deployment's objects, ordered so that an interrupted removal leaves the rest marked."""
        if not self.is_ours():
            return []
        apps = [Resource("app", name, app.handle.stop) for name, app in self.apps().items()]
        workers = [app for app in apps if app.name != self.names.base]
        gateway = [app for app in apps if app.name == self.names.base]
        return [*workers, *self.secrets(), *self._stores(), *gateway]

    def secrets(self) -> list[Resource]:
        """The deployment's Secrets, one for each version of the task's secrets."""
        names = [secret.name or "" for secret in modal.Secret.objects.list()]
        return [
            Resource("Secret", name, partial(modal.Secret.objects.delete, name, allow_missing=True))
            for name in names
            if re.fullmatch(re.escape(self.names.secret("")) + "[0-9a-f]{16}", name)
        ]

    def _stores(self) -> list[Resource]:
        """The deployment's Dicts and Volume, as far as they exist."""

        def find(kind: type[modal.Dict | modal.Volume], name: str) -> Resource | None:
            try:
                kind.from_name(name).hydrate()
            except NotFoundError:
                return None
            return Resource(kind.__name__, name, partial(kind.objects.delete, name, allow_missing=True))

        return list(filter(None, together(*(partial(find, *each) for each in self._store_names))))

    def _app_if_ours(self, name: str) -> OwnApp | None:
        try:
            return self.app(name)
        except UsageError:
            return None

    def _is_marked(self) -> bool:
        return VolumeStore(self.names).get(MARK_DOCUMENT) == self.names.deployment.encode()


def _name_taken_error(what: str) -> UsageError:
    return UsageError(
        f"The {what} exists, and synth-deploy did not make it.", hint="Choose another name with --name."
    )
