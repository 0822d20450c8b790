"""Which files ship.

The task's folder ships, less what git ignores, hidden files and credentials. So do the modules that the task
imports, and what `--include` or `--command` asks for. The slot stops a task that needs anything else.
"""

import glob
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from synth_deploy.common.errors import PackagingError, UsageError
from synth_deploy.common.reporter import Reporter
from synth_deploy.packaging.dependencies.builds import Build
from synth_deploy.packaging.file_selection import (
    OTHER_LANGUAGES,
    CredentialFinder,
    Reason,
    Selection,
    parse_patterns,
    path_and_parents,
)
from synth_deploy.project.credential_patterns import is_dotenv, is_secret_variable
from synth_deploy.project.git import repository_of
from synth_deploy.project.layout import is_shared_folder
from synth_deploy.project.project import Project, command_words
from synth_deploy.project.task_variables import read_variables
from synth_deploy.project.text import listing, read_any_text, read_text, rewrite_text

_SHORTEST_SECRET = 8
_DATABASE_LOG = re.compile(r"(.*\.(?:db3?|sqlite3?|duckdb))(-wal|-journal|\.wal|-shm)")
DOTENV_LOADERS = {"dotenv", "decouple", "environs"}
"""These libraries look for `.env` without being told its name."""


def choose_files(project: Project, editable: Sequence[Build], reporter: Reporter) -> Selection:
    """Choose the files that ship, stop for needed ones that do not, and say what is left out."""
    settings, variables = project.settings, read_variables(project)
    secrets = [
        value
        for name, value in variables.secrets.items()
        if len(value) >= _SHORTEST_SECRET and (name in settings.secrets or is_secret_variable(name, value))
    ]
    env_files = [*settings.env_files, *filter(None, [settings.gepa_config])]
    keys = CredentialFinder(env_files, secrets, project.sources.strings)
    include = [_as_pattern(each, project.root) for each in settings.include]
    while True:
        selection = _select(project, editable, include, keys)
        if not (agreed := _ask_for_needed(project, selection, reporter)):
            break
        include += agreed
    _check_dotenv(project, {*variables.env, *variables.secrets}, selection.excludes)
    for module in sorted(keys.modules_with_keys):
        reporter.note(
            f"{Path(module).name} seems to hold a key, and ships as it is. Pass keys with --secret."
        )
    _report_left_out(selection, {os.path.abspath(file) for file in env_files}, reporter)
    return selection


def _select(
    project: Project, editable: Sequence[Build], include: list[str], keys: CredentialFinder
) -> Selection:
    """Apply the rules for what ships, once, with these include patterns."""
    root = project.root
    selection = Selection(root, include, [_as_pattern(each, root) for each in project.settings.exclude], keys)
    modules = sorted(project.sources.imported, key=lambda each: (len(each.parts), each))
    whole = [project.own_folder]
    for built in editable:  # Of a large project around the task, only the importable part ships.
        whole += built.import_roots if built.folder == root else [built.folder]
    for folder in whole:
        if folder and not is_shared_folder(folder):
            selection.add_folder(folder)
    for path in (project.entry, *(module for built in editable for module in built.generated)):
        if path:
            selection.add(path, forced=True)
    for module in modules:  # A package's data is part of it.
        is_package = module.name == "__init__.py" and str(module.parent) not in selection.folders
        selection.add(module.parent if is_package else module)
    if project.spec.command:
        _add_command_files(project, selection)
    for pattern in include:
        _add_included(pattern, selection)
    _add_database_logs(selection)
    _record_neighbours(project, selection)
    return selection


def _as_pattern(given: str, root: Path) -> str:
    """Turn a path that a shell completed, such as ./data or /home/me/task/data, into a git pattern."""
    if given.startswith("./"):
        return given[1:]
    return given.removeprefix(str(root)) if given.startswith(f"{root}/") else given


def _add_included(pattern: str, selection: Selection) -> None:
    """Add what one include pattern matches. Refuse a pattern that matches nothing."""
    root = selection.root
    literal = os.path.normpath(root / pattern.lstrip("/"))
    if os.path.exists(literal):
        selection.add(literal, forced=True)
    elif str(root) not in selection.folders:
        selection.add_included_from(root)
    matcher = parse_patterns(root, [pattern])
    found = (f"{path}/".startswith(f"{literal}/") or matcher.match(path, False) for path in selection.chosen)
    if not (pattern.startswith("!") or literal in selection.folders or any(found)):
        hint = f"Patterns are written as in .gitignore, from {root}. For a .env file, use --env-file."
        raise UsageError(
            f"The include pattern {pattern!r} matches no file that can be shipped.",
            hint=f"Run npm install in {root}." if "node_modules" in pattern else hint,
        )


def _add_command_files(project: Project, selection: Selection) -> None:
    """Add the files that `--command` names, and `node_modules`, even if git ignores them."""
    for word in command_words(project.spec):
        path = os.path.normpath(project.cwd / word)
        if os.path.isfile(path) and not os.path.isabs(word):
            # A built script needs the rest of its build. A binary does not.
            build = selection.left_out_as(path) if path.endswith(OTHER_LANGUAGES) else None
            selection.add(build or path, forced=True)
    for path in [each for each in selection.left_out if each.endswith("/node_modules")]:
        if glob.glob(".pnpm/*/node_modules", root_dir=path):
            raise PackagingError(
                f"{path} is made of pnpm's links, which stop working once they are copied.",
                hint="Run: pnpm install --node-linker=hoisted",
            )
        selection.add(path, forced=True)


def _add_database_logs(selection: Selection) -> None:
    """Ship a database's write-ahead log if the database ships, since the log holds its latest rows."""
    for path in list(selection.left_out):
        if log := _DATABASE_LOG.fullmatch(path):
            del selection.left_out[path]
            if log[1] in selection.chosen and log[2] != "-shm" and os.path.getsize(path):
                selection.add(path, forced=True)


def _record_neighbours(project: Project, selection: Selection) -> None:
    """Record what lies beside the files that ship, so that the slot notices a task that reaches for it."""
    texts = {*project.settings.env.values()}.union(*project.sources.strings.values())
    spelt_out = {name for text in texts if not _is_absolute(text) for name in text.split("/")}
    repository = repository_of(project.root)
    top = repository if repository and not is_shared_folder(repository) else project.root
    shipped = {each for path in (*selection.chosen, *selection.folders) for each in path_and_parents(path)}
    for folder in sorted(shipped - selection.folders - selection.chosen.keys()):
        reason = selection.left_out.pop(folder, Reason.OUTSIDE)
        # Such a folder holds the user's other work, so only the names that the source has are recorded.
        is_private = is_shared_folder(Path(folder)) or Path(folder) in top.parents
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else []:
            path = f"{folder}/{name}"
            if path not in shipped and (name in spelt_out or not (is_private or name.startswith("."))):
                selection.leave_out(path, reason)


def _is_absolute(text: str) -> bool:
    """Whether a string is an absolute path here, and not the tail of a join such as `HERE + "/../rows"`."""
    folder = os.path.dirname(text)
    return folder.startswith("/") and folder != "/" and ".." not in text and os.path.isdir(folder)


def _report_left_out(selection: Selection, passed: set[str], reporter: Reporter) -> None:
    """Tell the user which files are left out and why, except the env files that were `passed`."""
    advice = {
        Reason.IGNORED: " If the task needs one, pass --include.",
        Reason.CREDENTIAL: " To ship one, name it with --include.",
        Reason.VARIABLES: " To give them to the task as secrets, pass --env-file.",
        Reason.LINK: "",
    }
    for reason, remedy in advice.items():
        paths = (path for path, why in selection.left_out.items() if why is reason and path not in passed)
        if names := sorted(os.path.relpath(path, selection.root) for path in paths):
            reporter.note(f"Left out ({reason.value}): {listing(names)}.{remedy}")


def _ask_for_needed(project: Project, selection: Selection, reporter: Reporter) -> list[str]:
    """Offer to include the left-out files that the source reads or imports, and return the new patterns.

    Unless the user agrees, the build stops.
    """
    causes = dict(sorted(_needed_left_out(project, selection)))
    if not causes:
        return []
    if agreed := offer_to_include(project, " ".join(causes.values()), list(causes), reporter):
        return agreed
    include, exclude = (
        " ".join(f"{flag} {shlex.quote(name)}" for name in causes) for flag in ("--include", "--exclude")
    )
    raise PackagingError(
        "\n".join(causes.values()), hint=f"To ship it, pass {include}\nTo go without, pass {exclude}"
    )


def offer_to_include(project: Project, cause: str, names: list[str], reporter: Reporter) -> list[str]:
    """Ask whether to ship these files. If so, add them to any pyproject.toml, and return their patterns."""
    file = project.root / "pyproject.toml"
    and_save = f", and add it to `include` in {file.name}" if file.is_file() else ""
    if not reporter.confirm(f"{cause} Ship it{and_save}?"):
        return []
    agreed = [name if "/" in name else f"/{name}" for name in names]  # A bare name matches in any folder.
    if and_save:
        import tomlkit

        document = tomlkit.parse(read_text(file))
        section = document.setdefault("tool", tomlkit.table(True)).setdefault("synth-deploy", tomlkit.table())
        earlier = section.get("include", [])
        section["include"] = [*([earlier] if isinstance(earlier, str) else earlier), *agreed]
        rewrite_text(file, tomlkit.dumps(document))
    return agreed


def _needed_left_out(project: Project, selection: Selection) -> Iterator[tuple[str, str]]:
    """Yield each left-out file that the source reads or imports, with a sentence that says so."""
    sources = project.sources
    for module in sorted(sources.required):
        if selection.excludes(str(module)):
            raise UsageError(
                f"The task needs {module}, which is left out.", hint="Narrow the exclude setting."
            )
    written = {selection.left_out_as(os.path.normpath(project.cwd / path)) for path in sources.writes}
    uses = [(path, "reads") for path in sources.reads] + [(path, "imports") for path in sources.imported]
    for spelt, use in uses:
        path = os.path.normpath(project.cwd / spelt)
        left_out = selection.left_out_as(path)
        if not left_out or left_out in written or not selection.left_out[left_out].can_be_included:
            continue
        if os.path.exists(path) and not selection.excludes(path):
            # An ignored package ships whole. Of anything else, no more is offered than the task names.
            is_package = use == "imports" and Path(left_out, "__init__.py").is_file()
            name = os.path.relpath(left_out if is_package else path, project.root)
            yield name, f"The task {use} {name}, which is left out ({selection.left_out[left_out].value})."


def _check_dotenv(project: Project, passed: set[str], is_excluded: Callable[[str], bool]) -> None:
    """Refuse a task that takes a setting from a .env file, which never ships, unless it was `passed`.

    A missing key would fail the trial, but a missing setting would fall back on a default and change rewards.
    """
    dotenvs = [each for each in sorted(set(_loaded_dotenv_files(project))) if not is_excluded(str(each))]
    if not dotenvs:
        return
    source = "\n".join(file.read_text(errors="replace") for file in project.sources.strings)
    fields = re.findall(r"(?m)^[ \t]+(\w+) *:", source) if "BaseSettings" in source else []
    for dotenv in dotenvs:
        settings = [
            name
            for name, value in re.findall(r"(?m)^(?:export )?(\w+) *= *(\S+)", read_any_text(dotenv))
            if name not in {*passed, "HOST", "PORT"}
            and not is_secret_variable(name, value)
            and _reads_variable(name, source, fields)
        ]
        if settings:
            raise PackagingError(
                f"The task takes {listing(settings)} from {dotenv}, and a .env file never ships.",
                hint=f"Pass --env-file {shlex.quote(os.path.relpath(dotenv))}, or each with --env. "
                f"To deploy without them, pass --exclude {shlex.quote(dotenv.name)}",
            )


def _loaded_dotenv_files(project: Project) -> Iterator[Path]:
    """The .env files that the source names, or that a library which it imports would find."""
    named = [(each.file, ".env") for each in project.sources.foreign if each.top in DOTENV_LOADERS]
    for file, strings in project.sources.strings.items():
        named += [(file, text) for text in strings if is_dotenv(os.path.basename(text))]
    for file, name in named:
        places = (folder / name for folder in (*file.parents, project.cwd))
        if found := next(filter(os.path.isfile, places), None):
            yield Path(os.path.normpath(found))


def _reads_variable(name: str, source: str, fields: list[str]) -> bool:
    """Whether the source reads a variable, by its name or through one of its pydantic settings' `fields`."""
    # Model libraries read their endpoint themselves.
    if name.endswith(("_BASE_URL", "_API_BASE")) or re.search(f"[\"']{name}[\"']", source):
        return True
    # A field of pydantic's settings takes its name in any case, and after a prefix.
    return any(f"_{name}".lower().endswith(f"_{field.lower()}") for field in fields)
