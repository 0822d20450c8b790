"""Walks a project, and sorts its files into those that ship and those that are left out."""

import functools
import glob
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from pathspec import GitIgnoreSpec

from synth_deploy.common.errors import PackagingError
from synth_deploy.packaging.source_files import SourceFile
from synth_deploy.project.credential_patterns import (
    MAX_GUESSED_BYTES,
    MAX_SEARCHED_BYTES,
    has_credential_name,
    holds_own_token,
    is_dotenv,
    is_in_credential_folder,
    seems_to_hold_key,
)
from synth_deploy.project.git import repository_of, run_git
from synth_deploy.project.layout import is_shared_folder
from synth_deploy.project.text import read_any_text, unreadable_error

MAX_FILES = 250_000
MAX_BYTES = 10 * 1024**3
_TOOL_FILES = re.compile(
    r"\.(git|hg|svn|DS_Store|(mypy|pytest|ruff)_cache|tox|nox|ipynb_checkpoints|git(ignore|attributes))"
    r"|\.python-version|\.synth-deploy|Thumbs\.db|__pycache__|.*\.(egg-info|swp)|.*~|#.*#|\.#.*"
)
# A deploy writes its URL into gepa.toml, which must not make the next deploy a new revision.
_LEFT_OUT_BY_NAME = {"node_modules", "gepa.toml"}
_ENVIRONMENT_PARTS = {"bin", "include", "lib", "lib64", "share", "pyvenv.cfg", "CACHEDIR.TAG"}
# Code that may run has to ship, and only for Python do we know which that is.
OTHER_LANGUAGES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".tsx", ".jsx", ".rb", ".go", ".rs")


class Reason(Enum):
    """Why a file or folder is left out."""

    IGNORED = "git-ignored"
    HIDDEN = "hidden"
    BY_NAME = "by default"
    CACHE = "marked as a cache"
    OUTSIDE = "outside the task's folder"
    CREDENTIAL = "may hold a key"
    VARIABLES = "variables"
    LINK = "links that lead nowhere, in a circle or out to a shared folder"

    @property
    def can_be_included(self) -> bool:
        return self not in (Reason.VARIABLES, Reason.LINK)


class CredentialFinder:
    """Recognizes the files that must not ship because they hold a key or a deployment's variables."""

    def __init__(
        self, env_files: Sequence[Path] = (), secrets: Sequence[str] = (), modules: Collection[Path] = ()
    ) -> None:
        """`secrets` are values to look for. `modules` are the task's, and ship whatever they hold."""
        self.modules_with_keys: set[str] = set()
        self._env_files = [os.stat(file) for file in env_files if file.exists()]
        self._secrets = [secret.encode(errors="replace") for secret in secrets]
        self._modules = set(map(str, modules))

    def is_env_file(self, path: str) -> bool:
        """Whether a path is a .env file, one that a flag gave as variables, or a link to either."""
        if not os.path.isfile(path):
            return False
        names = (path, os.path.realpath(path)) if os.path.islink(path) else (path,)
        return any(is_dotenv(os.path.basename(name)) for name in names) or any(
            os.path.samestat(os.stat(path), each) for each in self._env_files
        )

    def is_credential(self, path: str, real: str, status: os.stat_result, *, named: bool) -> bool:
        """Whether a file or folder stays behind as a credential, by its name, its place or its content.

        `real` is its path with links resolved. A file that the user `named` exactly in `--include` always
        ships.
        """
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder or named:
            return is_folder and is_in_credential_folder(Path(real))
        if is_in_credential_folder(Path(real)):
            return True
        if any(has_credential_name(os.path.basename(each)) for each in (path, real)):
            return True
        if (
            "/node_modules/" in path
            or path.endswith(OTHER_LANGUAGES)
            or not self._holds_key(path, status.st_size)
        ):
            return False
        if path in self._modules:
            self.modules_with_keys.add(path)
        return path not in self._modules

    def _holds_key(self, path: str, size: int) -> bool:
        """Whether a file holds a secret's value, or what looks like a key.

        Of a large file only the start is searched, for the token that a saved output of a deploy has there.
        """
        is_small = size <= MAX_SEARCHED_BYTES
        by_pattern = is_small and (size <= MAX_GUESSED_BYTES or path.endswith(".ipynb"))
        secrets = self._secrets if is_small else ()
        try:
            with open(path, "rb") as file:
                content = file.read(-1 if by_pattern or secrets else MAX_GUESSED_BYTES)
        except OSError as error:
            raise unreadable_error(path, error) from None
        content = content.replace(b"\0", b"")  # UTF-16 text then reads as ASCII.
        if holds_own_token(content) or any(secret in content for secret in secrets):
            return True
        return by_pattern and seems_to_hold_key(path, content)


class Selection:
    """The files that ship and those that are left out. Paths are absolute, with their links unresolved."""

    def __init__(
        self,
        root: Path,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        keys: CredentialFinder | None = None,
    ) -> None:
        self.root = root
        self.chosen: dict[str, os.stat_result] = {}
        self.left_out: dict[str, Reason] = {}
        self.folders: set[str] = set()
        """The folders that ship, empty ones too."""
        self._include, self._exclude = parse_patterns(root, include), parse_patterns(root, exclude)
        self._named_exactly = {os.path.normpath(root / pattern.lstrip("/")) for pattern in include}
        self._keys = keys or CredentialFinder()
        self._ignored = GitIgnored(root)
        self._bytes = 0

    def add_folder(self, folder: Path) -> None:
        """Add everything in a folder that no rule leaves out."""
        if str(folder) not in self.folders:
            self._walk(str(folder), (os.path.realpath(folder),), forced=False)

    def add(self, path: Path | str, *, forced: bool = False) -> None:
        """Add one file or folder. A `forced` one ships even if it is ignored or hidden."""
        if forced or not self.left_out_as(path):
            self.left_out.pop(str(path), None)
            self._visit(str(path), (os.path.realpath(os.path.dirname(path)),), forced)

    def add_included_from(self, folder: Path) -> None:
        """Add what the include patterns match in a folder that does not ship whole."""
        self._search_for_included(str(folder), (os.path.realpath(folder),), Reason.OUTSIDE)

    def left_out_as(self, path: Path | str) -> str | None:
        """The left-out file or folder that stops this path from shipping: itself, a parent, or None."""
        if str(path) in self.chosen or str(path) in self.folders:
            return None
        return next((each for each in path_and_parents(str(path)) if each in self.left_out), None)

    def leave_out(self, path: str, reason: Reason) -> None:
        """Record a path as left out, although no walk has reached it."""
        if not (self.excludes(path) or _is_never_data(path) or self._keys.is_env_file(path)):
            self.left_out.setdefault(path, reason)

    def excludes(self, path: str) -> bool:
        """Whether `--exclude` matches the path."""
        return bool(self._exclude.spec and self._exclude.match(path, os.path.isdir(path)))

    def files(self, base: Path) -> list[SourceFile]:
        """The chosen files, with paths relative to `base`."""
        start = len(os.path.join(base, ""))
        return [
            SourceFile(path[start:], Path(path), each.st_size, bool(each.st_mode & 0o100), rewritable=True)
            for path, each in sorted(self.chosen.items())
        ]

    def _walk(
        self, folder: str, real_parents: tuple[str, ...], forced: bool, left_out: Reason | None = None
    ) -> None:
        """Visit each entry of a folder. With `left_out`, only what an include pattern matches is taken.

        `real_parents` has the real path of each folder on the way here and of this one, to notice link
        cycles.
        """
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            if left_out:
                return
            raise unreadable_error(folder, error) from None
        if "pyvenv.cfg" in names:  # An environment was made in the project's own folder.
            names = [name for name in names if name not in _ENVIRONMENT_PARTS]
        if not left_out:
            self.folders.add(folder)
        for name in names:
            self._visit(os.path.join(folder, name), real_parents, forced, left_out)

    def _visit(
        self, path: str, real_parents: tuple[str, ...], forced: bool, inherited: Reason | None = None
    ) -> None:
        """Decide whether one file or folder ships. `inherited` is why its folder is left out, if it is."""
        is_settled = path in self.chosen or (inherited and path in self.folders)
        if is_settled or self.excludes(path) or _is_never_data(path):
            return
        place = os.path.join(real_parents[-1], os.path.basename(path))
        real = os.path.realpath(path) if os.path.islink(path) else place
        try:
            status = os.stat(path)
        except OSError:
            self.left_out[path] = Reason.LINK
            return
        is_folder = stat.S_ISDIR(status.st_mode)
        if not (is_folder or stat.S_ISREG(status.st_mode)):
            return
        reason: Reason | None = None
        if is_folder and (
            is_shared_folder(Path(real)) or any(f"{each}/".startswith(f"{real}/") for each in real_parents)
        ):
            reason = Reason.LINK
        elif not is_folder and self._keys.is_env_file(path):
            reason = Reason.VARIABLES
        elif not (forced or path in self._named_exactly or self._include.match(path, is_folder)):
            reason = inherited or self._default_reason(place, real)
        if not reason and self._keys.is_credential(path, real, status, named=path in self._named_exactly):
            reason = Reason.CREDENTIAL

        if reason and is_folder and reason.can_be_included and self._include.spec:
            self._search_for_included(path, (*real_parents, real), reason)
        elif reason:
            self.left_out[path] = reason
        elif is_folder:
            self._walk(path, (*real_parents, real), forced)
        else:
            self._choose(path, status)

    def _default_reason(self, place: str, real: str) -> Reason | None:
        """Why a path is left out unless it is included. `real` is `place`, with a link resolved."""
        name = os.path.basename(place)
        if name.startswith("."):
            return Reason.CREDENTIAL if has_credential_name(name) else Reason.HIDDEN
        if name in _LEFT_OUT_BY_NAME:
            return Reason.BY_NAME
        if place in self._ignored or real in self._ignored:
            return Reason.IGNORED
        return Reason.CACHE if os.path.isfile(f"{real}/CACHEDIR.TAG") else None

    def _search_for_included(self, folder: str, real_parents: tuple[str, ...], reason: Reason) -> None:
        """Look in a left-out folder for what is included. If nothing is, it stays left out as a whole."""
        chosen, left_out = len(self.chosen), len(self.left_out)
        self._walk(folder, real_parents, forced=False, left_out=reason)
        if len(self.chosen) == chosen or reason is Reason.OUTSIDE:
            while len(self.left_out) > left_out:
                self.left_out.popitem()
            if reason is not Reason.OUTSIDE:
                self.left_out[folder] = reason

    def _choose(self, path: str, status: os.stat_result) -> None:
        """Mark a file as shipping. Refuse a name that is not UTF-8, and a bundle past the limits."""
        try:
            path.encode()
        except UnicodeEncodeError:
            hint = "Rename or --exclude it."
            raise PackagingError(f"The file name {path!a} is not UTF-8.", hint=hint) from None
        self.chosen[path] = status
        self._bytes += status.st_size
        if len(self.chosen) > MAX_FILES or self._bytes > MAX_BYTES:
            raise PackagingError(
                f"The task's files pass the limit of {MAX_FILES:,} files or {MAX_BYTES >> 30} GB, at {path}.",
                hint="Leave out what the task does not need with --exclude or .gitignore.",
            )


def _is_never_data(path: str) -> bool:
    """Whether a path is a tool's own file, an environment, our cache or the output of an earlier `build`."""
    if _TOOL_FILES.fullmatch(os.path.basename(path)):
        return True
    if not os.path.isdir(path):
        return False
    home = os.environ.get("SYNTH_DEPLOY_HOME")
    is_our_home = home is not None and path == os.path.realpath(os.path.expanduser(home))
    is_environment = any(os.path.exists(f"{path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
    is_build = os.path.exists(f"{path}/template.json") and any(
        glob.iglob("**/runtime-*.zip", root_dir=path, recursive=True)
    )
    return is_our_home or is_environment or is_build


@dataclass(frozen=True)
class Patterns:
    """Patterns in the syntax of .gitignore."""

    folder: str
    """What the patterns are relative to, ending in a slash."""
    spec: GitIgnoreSpec

    def match(self, path: str, is_folder: bool) -> bool | None:
        """True if the path matches, False if a negated pattern matches it, and None if no pattern does."""
        inside = path.startswith(self.folder)
        relative = path.removeprefix(self.folder) if inside else os.path.relpath(path, self.folder)
        return self.spec.check_file(relative + "/" * is_folder).include


def parse_patterns(folder: Path | str, lines: Iterable[str]) -> Patterns:
    """Parse .gitignore lines that are relative to `folder`."""
    valid = []
    for line in lines:
        with suppress(ValueError):  # Git skips a bad line too.
            GitIgnoreSpec.from_lines([line], backend="simple")
            valid.append(line)
    return Patterns(os.path.join(folder, ""), GitIgnoreSpec.from_lines(valid, backend="simple"))


class GitIgnored:
    """The paths that git ignores: by git's own word in a repository, and by .gitignore files elsewhere.

    Paths given to it have no links in them.
    """

    def __init__(self, root: Path) -> None:
        self._root = os.path.realpath(root)
        self._ask_git = functools.cache(_ignored_by_git)
        self._rules = functools.cache(self._rules_in)
        self._repository = functools.cache(repository_of)
        self._verdict = functools.cache(self._is_ignored_itself)

    def __contains__(self, path: str) -> bool:
        return any(self._verdict(each) for each in path_and_parents(path) if not self._is_root_or_above(each))

    def _is_root_or_above(self, folder: str) -> bool:
        return f"{self._root}/".startswith(f"{folder}/")

    def _is_ignored_itself(self, path: str) -> bool:
        """Whether git ignores this very path, whatever holds for its parents."""
        folder = os.path.dirname(path)
        repository = self._repository(folder)
        listed = self._ask_git(repository) if repository else None
        # A repository that ignores the whole project, as one in a home folder may, has no say in it.
        if listed is not None and listed.isdisjoint(path_and_parents(self._root)):
            return path in listed
        verdicts = (each.match(path, os.path.isdir(path)) for each in self._rules(folder))
        return next((match for match in verdicts if match is not None), False)

    def _rules_in(self, folder: str) -> tuple[Patterns, ...]:
        """The .gitignore files that apply in a folder, the nearest first."""
        file = Path(folder, ".gitignore")
        own = (parse_patterns(folder, read_any_text(file).split("\n")),) if os.path.isfile(file) else ()
        repository = self._repository(folder)
        if repository and self._ask_git(repository) is None:
            is_top = folder == str(repository)
        else:
            is_top = self._is_root_or_above(folder.rstrip("/"))
        return own if is_top else own + self._rules(os.path.dirname(folder))


def path_and_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _ignored_by_git(repository: Path) -> set[str] | None:
    """The paths that git ignores. None where git is not installed or cannot read the repository."""
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if (listed := run_git(repository, "ls-files", *options, timeout=None)) is None:
        return None
    return {os.path.normpath(f"{repository}/{name}") for name in listed.split("\0") if name}
