"""From a live task object to the source that makes it again in another process.

Importing a module is preferred, since it leaves out the rest of the script. The script is run up to its
`serve` or `deploy` call wherever an import could give a different task.
"""

import ast
import itertools
import os
import re
import site
import symtable
import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType

from synth_deploy.common.errors import UsageError
from synth_deploy.project.project import TaskReference

_MOVE_IT = "Assign it to a module-level variable in a .py file, and pass that variable or the file's path."
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SETS_A_VARIABLE = re.compile(r"(\w+\.)?(environ\.(setdefault|update|pop|clear)|putenv)")
_SEEDS = re.compile(r"(\w+\.)*(manual_|set_)?seed")

_calls = itertools.count()


def reference_to(task: object) -> TaskReference:
    """The file and name from which a worker can make the same task as this object or path."""
    is_first = next(_calls) == 0
    if isinstance(task, str | os.PathLike):
        return TaskReference(os.fspath(task))
    if not (hasattr(task, "fastapi") or callable(task)) or isinstance(task, type):
        raise UsageError(
            f"A {type(task).__name__} is not a task.",
            hint="Pass a Container, a FastAPI app, or a file's path.",
        )

    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    owner, name = _owner_of(task, frames)
    script = _Script.running(frames, is_first)
    if owner and not (script and (owner is script.module or script.changes(owner))):
        return TaskReference(f"{owner.__name__ if _is_installed(owner) else owner.__file__}:{name}")
    if script is None:
        raise UsageError("This task is in no file that could be deployed.", hint=_MOVE_IT)
    if owner is script.module and script.defines_once(name) and not script.changes(owner):
        return TaskReference(f"{script.path}:{name}", argv=sys.argv[1:] if script.reads_arguments else ())
    if not is_first:  # Run again, the script would stop at its first call, and give that call's task.
        raise UsageError(
            "Only the first task that a script deploys can be built or changed on the way.",
            hint="Pass the task as 'file.py:name', and what varies as env=.",
        )
    return TaskReference(str(script.path), as_main=True, argv=sys.argv[1:])


def _owner_of(task: object, frames: list[FrameType]) -> tuple[ModuleType | None, str]:
    """The module that holds the task and completes it, with the task's name there."""
    callbacks = [*getattr(task, "__dict__", {}).values()]
    callbacks += [getattr(route, "endpoint", None) for route in getattr(task, "routes", [])]
    defining_modules = {getattr(each, "__module__", None) for each in callbacks if callable(each)}
    callers = {frame.f_globals.get("__name__") for frame in frames}
    holders = [
        (module, name)
        for module in _loaded_modules()
        for name, value in list(vars(module).items())
        if value is task and (module.__name__ != "__main__" or not _is_installed(module))
    ]
    # A module enters sys.modules for good when it has run, so a later one builds on an earlier one.
    holders.sort(key=lambda held: (held[0].__name__ in defining_modules, held[0].__name__ not in callers))
    return holders[-1] if holders else (None, "")


def _loaded_modules() -> Iterator[ModuleType]:
    """The imported modules that come from .py files."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and str(vars(module).get("__file__")).endswith(".py"):
            yield module


def _is_installed(module: ModuleType) -> bool:
    """Whether a module is in this environment's packages or scripts, and so is not the user's own."""
    roots = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(sys.executable))
    return any(Path(module.__file__ or "").is_relative_to(root) for root in roots)


class _Script:
    """The user's `__main__`, as far as it has run when it calls `serve` or `deploy`."""

    def __init__(self, module: ModuleType, frames: list[FrameType], is_first: bool) -> None:
        self.module = module
        self.path = Path(module.__file__ or "")
        # How far each running function has got. On a later call, or from a thread, all of it may have run.
        running = [frame for frame in frames if frame.f_globals is vars(module)]
        own = {frame.f_code.co_name: frame.f_lineno for frame in running}
        self._reached = {"<module>": sys.maxsize} | (own if is_first else dict.fromkeys(own, sys.maxsize))
        scopes = [vars(module), *(frame.f_locals for frame in running)]
        self._values = [each for scope in scopes for each in list(scope.items())]
        with tokenize.open(self.path) as file:
            self._body = ast.parse(file.read()).body
        self._importable = [
            each for each in self._body if not (_is_main_guard(each) or _defined_name(each) in self._reached)
        ]

    @classmethod
    def running(cls, frames: list[FrameType], is_first: bool) -> "_Script | None":
        """The running script. None in a notebook, at a prompt or under an installed program."""
        main = sys.modules["__main__"]
        is_users = os.path.isfile(getattr(main, "__file__", "")) and not _is_installed(main)
        return cls(main, frames, is_first) if is_users else None

    @property
    def reads_arguments(self) -> bool:
        """Whether importing the script reads its arguments. Only then are they sent along."""
        return any(re.search(r"argv|parse_\w*args", ast.unparse(each)) for each in self._importable)

    def defines_once(self, name: str) -> bool:
        """Whether the script binds `name` exactly once, in a top-level assignment."""
        stores = [
            each for each in _name_nodes(self._body) if each.id == name and isinstance(each.ctx, ast.Store)
        ]
        assignments = [each for each in self._body if isinstance(each, ast.Assign | ast.AnnAssign)]
        return len(stores) == 1 and stores[0] in list(_name_nodes(assignments))

    def changes(self, owner: ModuleType) -> bool:
        """Whether code that ran here, and that importing `owner` would skip, may have changed the task."""
        ran = list(self._skipped_by_import(owner))
        ran += self._helpers_of(ran)
        nodes = [node for each in ran for node in ast.walk(each)]
        assigned = [
            node.value
            for node in nodes
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        ]
        # Such as `config.LEVEL = 2`, or `os.environ["LEVEL"] = "2"`
        settable = {
            name for name, value in self._values if isinstance(value, ModuleType) or value is os.environ
        }
        sets_a_module = any(each.id in settable for each in _name_nodes(assigned))
        deployed = {
            argument
            for node in nodes
            if isinstance(node, ast.Call)
            and re.fullmatch(r"(synth_deploy\.)?(serve|deploy)", ast.unparse(node.func))
            for argument in node.args
        }
        used = {each.id for each in _name_nodes(ran) if each not in deployed}
        return sets_a_module or _sets_variable_or_seed(nodes) or bool(self._names_that_reach(owner) & used)

    def _helpers_of(self, ran: list[ast.AST]) -> list[ast.AST]:
        """The script's functions and classes that this code uses, directly or through each other."""
        unseen = {_defined_name(each): each for each in self._importable}
        reached = list(ran)
        for node in reached:
            reached += [unseen.pop(each.id) for each in _name_nodes([node]) if each.id in unseen]
        return reached[len(ran) :]

    def _skipped_by_import(self, owner: ModuleType) -> Iterator[ast.AST]:
        """The script's code that has run so far, in functions too, and that importing `owner` would skip."""
        for statement in self._body:
            if isinstance(statement, _FUNCTIONS):
                if owner is not self.module:
                    yield from _nodes_above(self._reached["<module>"], statement.decorator_list)
                yield from _nodes_above(self._reached.get(statement.name, 0), statement.body)
            elif owner is not self.module or _is_main_guard(statement):
                yield from _nodes_above(self._reached["<module>"], [statement])

    def _names_that_reach(self, owner: ModuleType) -> set[str]:
        """The script's names through which it can reach the state of a task that `owner` holds."""
        if owner is self.module:
            shared = {name for name, value in vars(owner).items() if _is_users_own(value, owner)}
            return shared & {name for each in self._importable for name in _global_names(each)} - {
                *self._reached
            }
        # The task may read any of the user's modules, such as one that holds its configuration.
        modules = [owner, *(each for each in _loaded_modules() if _is_users_own(each, owner))]
        modules = [each for each in modules if each is not self.module]
        nodes = (node for each in self._body for node in ast.walk(each))
        originals = {node.asname: node.name for node in nodes if isinstance(node, ast.alias)}

        def comes_from(module: ModuleType, name: str, value: object) -> bool:
            """Whether the script's `name` is a value of the user's that it imported from `module`."""
            return vars(module).get(originals.get(name, name), module) is value and _is_users_own(
                value, owner
            )

        return {
            name
            for name, value in self._values
            if any(value is module or comes_from(module, name, value) for module in modules)
        }


def _sets_variable_or_seed(nodes: list[ast.AST]) -> bool:
    """Whether the code sets an environment variable, or seeds the random numbers that an import may draw."""
    imports = [node.lineno for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    calls = [(ast.unparse(node.func), node.lineno) for node in nodes if isinstance(node, ast.Call)]
    return any(
        _SETS_A_VARIABLE.fullmatch(called) or (_SEEDS.fullmatch(called) and line < max(imports, default=0))
        for called, line in calls
    )


def _nodes_above(line: int, nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The parts of this code that end above a line."""
    for node in nodes:
        if getattr(node, "end_lineno", line) < line:
            yield node
        else:
            yield from _nodes_above(line, ast.iter_child_nodes(node))


def _is_users_own(value: object, owner: ModuleType) -> bool:
    """False for a library's modules, classes and functions. Any other value may be the task's state."""
    if isinstance(value, ModuleType):
        return hasattr(value, "__file__") and not (_is_installed(value) or _is_stdlib_or_ours(value.__name__))
    if isinstance(value, type) or hasattr(value, "__code__"):
        return _is_users_own(sys.modules.get(value.__module__, owner), owner)
    return True


def _is_stdlib_or_ours(module: str) -> bool:
    return module.partition(".")[0] in {*sys.stdlib_module_names, "synth_deploy"}


def _is_main_guard(statement: ast.stmt) -> bool:
    """Whether a statement is `if __name__ == ...`."""
    return isinstance(statement, ast.If) and any(
        each.id == "__name__" for each in _name_nodes([statement.test])
    )


def _name_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """Every use or binding of a plain name in this code."""
    return (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))


def _global_names(statement: ast.stmt) -> set[str]:
    """The module-level names that a statement defines or uses. Importing a name is no use of it."""
    tables = [symtable.symtable(ast.unparse(statement), "script", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return {each.get_name() for each in symbols if each.is_global() and not each.is_imported()}


def _defined_name(statement: ast.stmt) -> str:
    """The name of the function or class that a statement defines, or ""."""
    return statement.name if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)) else ""
