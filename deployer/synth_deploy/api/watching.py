"""`--watch`: deploying again after each save that changes what would ship."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import watchfiles

from synth_deploy.api.lasting import RemovedError, deploy_lasting, open_project
from synth_deploy.common.errors import PackagingError, SynthDeployError, UsageError
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.deploying.releases import Packaged, build_release
from synth_deploy.deploying.settling import settle_settings
from synth_deploy.packaging.source_files import files_digest
from synth_deploy.platform.base import Release
from synth_deploy.project.project import Project

# A save is over once no further file has changed for this long. watchfiles would wait up to 100 ms.
_QUIET_MILLISECONDS = 15
_TICK_MILLISECONDS = 250
_IS_REPORTED = watchfiles.DefaultFilter()


class Watch:
    """Keeps a deployment up to date with its project. It asks nothing of the platform between deploys."""

    def __init__(
        self,
        deployment: BaseDeployment,
        release: Release,
        flags: dict[str, object],
        reporter: Reporter,
        *,
        replace_live: bool,
    ) -> None:
        """`release` is what the command has just deployed, with these `flags`."""
        self.deployment = deployment
        self._first_release, self._first = release, release.bundle.project
        self._flags, self._reporter, self._replace_live = flags, reporter, replace_live
        self._secrets = self._passed = release.secrets
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._follow(release)
        self._first_files = self._files
        self._output: set[Path] = set()
        """The files that our own output goes to, as through `tee`. Deploying their changes would never end.

        They are known by the first revision's id, which we have printed.
        """
        self._last_tried: Release | str = release
        """The last release that was given to a deploy, or else why there was none to give."""
        self._has_failed = False

    def deploys(self, wanted: Callable[[], bool]) -> Iterator[BaseDeployment | SynthDeployError]:
        """Deploy each save, and yield the deployment or else the error.

        It ends once `wanted()` is false, or a save finds that the deployment was removed.
        """
        for changed in self._changes(wanted):
            try:
                if not self._deploy_if_new(changed):
                    continue
            except RemovedError:
                return
            except SynthDeployError as error:
                self._has_failed = True
                yield error
            else:
                self._has_failed = False
                yield self.deployment
            gc.collect()  # The command seldom collects, and a deploy's garbage holds descriptors.

    def _deploy_if_new(self, changed: set[Path]) -> bool:
        """Package the project, and deploy it if it has changed since the last try. Return whether it did."""
        # After a failure, saving a file again is how a user asks for a retry.
        is_retry = self._has_failed and changed & self._files - self._output
        try:
            packaged = self._package()
        except SynthDeployError as error:
            if self._is_new(str(error)) or is_retry:
                raise
            return False
        self._follow(packaged.release)
        if not (self._is_new(packaged.release) or is_retry):
            return False
        self.deployment, release = deploy_lasting(
            self._first.reference,
            self.deployment.platform.name,
            self._flags,
            self._reporter,
            replace_live=self._replace_live,
            attached=True,
            packaged=packaged,
        )
        self._last_tried, self._secrets = release, release.secrets
        newer = release.bundle.project.saved_secrets.newer
        self._passed = {**release.secrets, **{name: self._passed[name] for name in newer}}
        return True

    def _package(self) -> Packaged:
        """Package the project as it is now, with the settings that the last deploy saved."""
        platform, salt = self.deployment.platform, self.deployment.owner.salt
        try:
            project = open_project(self._first.reference, platform.name, self._flags, reset=False, unset=())
            if _destination(project) != _destination(self._first):
                raise UsageError(
                    f"The project now names another deployment or account than this {self._first.name}.",
                    hint="To deploy there, run the command again.",
                )
            project = settle_settings(project, self.deployment, (), salt, self._secrets, self._passed)
            platform.configure(project.settings)
            release = build_release(platform, project, self._reporter, salt)
            return Packaged(platform, project, salt, release, self._passed)
        except FileNotFoundError as error:
            raise PackagingError(f"{error.filename} was removed while it was being packaged.") from None

    def _is_new(self, tried: Release | str) -> bool:
        """Whether a release, or a failure to package one, differs from the last. If so, it replaces that."""
        if self._last_tried is self._first_release:
            first = self._first_release.revision
            files = self._first_files | self._files  # A file stops shipping once it holds the token.
            self._output = {file for file in files if _holds(file, first.id, first.created_at)}
        if is_new := self._contents(tried) != self._contents(self._last_tried):
            self._last_tried = tried
        return is_new

    def _contents(self, release: Release | str) -> object:
        """A value that differs when the release's files, packages, settings or variables do.

        A revision's id would not do, since it also covers our output, and the names of left-out files.
        """
        if isinstance(release, str):
            return release
        bundle, variables = release.bundle, (release.revision.env, release.secrets)
        files = files_digest([file for file in bundle.task_files if file.original not in self._output])
        return files, bundle.dependencies.digest, bundle.project.settings.model_dump(), variables

    def _follow(self, release: Release) -> None:
        """Watch, from now on, the files and folders that a release was made from."""
        bundle, project = release.bundle, release.bundle.project
        files = [project.root / "pyproject.toml", *project.settings.env_files, *project.sources.strings]
        files += filter(None, [project.settings.gepa_config, *(file.original for file in bundle.files)])
        self._files = {*files, *(file.resolve() for file in files if file.is_symlink())}
        folders = {*bundle.folders, *project.sources.roots, *(file.parent for file in self._files)}
        # watchfiles reports nothing from a folder such as node_modules, which may hold thousands more.
        self._folders = {each for each in folders if _IS_REPORTED(watchfiles.Change.added, str(each))}

    def _changes(self, wanted: Callable[[], bool]) -> Iterator[set[Path]]:
        """Yield the paths that each save changes. Saves that come while the caller is busy are joined.

        It watches folders, since many editors save by replacing a file, and each by itself, since one may
        hold an environment or a data set. Each time that the folders change it yields once, in case it has
        missed a save.
        """
        while wanted():
            saves = watchfiles.watch(
                *(folders := self._existing_folders()),
                recursive=False,
                step=_QUIET_MILLISECONDS,
                rust_timeout=_TICK_MILLISECONDS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            )
            with suppress(FileNotFoundError):  # A folder was removed just now.
                for tick, changes in enumerate(saves):
                    changed = {Path(path) for _, path in changes}
                    # Watched even if the project cannot be packaged, since the remedy may be saved there.
                    new_folders = {Path(inner) for path in changed for inner, _, _ in os.walk(path)}
                    self._folders |= new_folders
                    if changed or tick == 0:
                        yield changed
                    if new_folders or self._existing_folders() != folders or not wanted():
                        break

    def _existing_folders(self) -> set[Path]:
        return set(filter(Path.is_dir, self._folders))


def _destination(project: Project) -> object:
    return project.name, project.platform_settings.values("account")


def _holds(file: Path, text: str, since: float) -> bool:
    """Whether a file has been written since a time, and has the text in it."""
    try:
        # Some file systems round a time down by as much as two seconds.
        return file.stat().st_mtime >= since - 2 and text.encode() in file.read_bytes()
    except OSError:
        return False
