"""Reads the task's Python source for its modules, imports and file paths. Nothing here runs it."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path

from synth_deploy.project.text import unreadable_error

_SOMETIMES_STANDARD = (
    "annotationlib compression profiling aifc asynchat asyncore audioop cgi cgitb chunk crypt distutils "
    "imghdr imp lib2to3 pipes sndhdr telnetlib uu xdrlib"
)
# The slot provides the last two.
_PROVIDED = {*sys.stdlib_module_names, *_SOMETIMES_STANDARD.split(), "__main__", "synth_deploy"}
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_PATH_WRAPPERS = {"Path", "PurePath", "str", "fspath", "abspath", "realpath", "normpath"}
_READS = re.compile(r"open|read_\w+|listdir|scandir|iterdir|r?glob")
_WRITES = re.compile(r"write_\w+|touch|mkdir|makedirs|to_\w+|save\w*")
_MAX_DEPTH = 30
_STARTS_PROGRAM = re.compile(
    r"subprocess\.\w+|os\.system|(asyncio\.)?create_subprocess_\w+|Popen|check_output"
)


@dataclass(frozen=True)
class Import:
    """One import, or one child process that runs a module, in the task's source."""

    module: str
    file: Path
    line: int
    required: bool
    """The import runs whenever the task is imported, and nothing catches its failure."""
    guarded: bool = False
    """The task catches the import's failure, so it may go on and behave otherwise."""

    @property
    def top(self) -> str:
        """The top-level package's name."""
        return self.module.partition(".")[0]

    @property
    def is_child(self) -> bool:
        """Whether the module is run as a program or with `python -m`, and not imported."""
        return self.module.endswith(".__main__")


class Sources:
    """The task's own modules, lazily imported ones included, and the imports and paths that they name."""

    def __init__(self, roots: Iterable[Path], script: Path | None = None) -> None:
        self.roots = list(roots)
        self.script = script
        """The file that runs as `__main__`."""
        self.strings: dict[Path, set[str]] = {}
        """Each module that may run, with its short string literals."""
        self.imported: set[Path] = set()
        """The modules that an import names."""
        self.required: set[Path] = set()
        """The modules that run whenever the task is imported."""
        self.reads: dict[Path, Path] = {}
        """Paths that the source spells out and reads, each with the module that does. Some are relative."""
        self.writes: set[Path] = set()
        self.trees: dict[Path, ast.Module] = {}
        self.syntax_errors: dict[Path, SyntaxError] = {}
        self.foreign: list[Import] = []
        """Imports of what is neither the project's nor Python's."""
        self._queue: list[tuple[Path, bool]] = []
        self._guarded: dict[Path, set[int]] = {}
        self._names_in = cache(_names_in)

    def add_file(self, file: Path, required: bool = True) -> None:
        """Read a file and all that it imports. `required` means that the task's import always runs it."""
        self._enqueue(file, required)
        self._read_queued()

    def add_module(self, module: str) -> None:
        """Read a module, found by its dotted name, and all that it imports."""
        self._follow(Import(module, self.roots[0], 0, required=False), self.roots)
        self._read_queued()

    def _enqueue(self, file: Path, required: bool) -> None:
        self.imported.add(file)
        self._queue.append((file, required))

    def _read_queued(self) -> None:
        """Read the queued files. One that turns out to be required is read a second time, as such."""
        while self._queue:
            file, required = self._queue.pop()
            if file not in self.strings or (required and file not in self.required):
                self._read_module(file, required)

    def _read_module(self, file: Path, required: bool) -> None:
        """Record one module's imports, paths and strings, and queue the modules that it names."""
        strings = self.strings.setdefault(file, set())
        if required:
            self.required.add(file)
        tree = self.trees.get(file) or self._parse(file)
        if tree is None:
            return
        if required:
            self.trees[file] = tree
        certain = (
            set(map(id, takewhile(lambda each: not calls_serve_or_deploy(each), tree.body)))
            if required
            else set()
        )
        names: dict[str, Path] = {"__file__": file}
        guarded = self._guarded.setdefault(file, set())
        for node in walk(tree, as_script=file == self.script or not required):
            guarded.update(guarded_lines(node))
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node, file, id(node) in certain)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if isinstance(target, ast.Name) and (path := evaluate_path(node.value, names)):
                    names[target.id] = path
            elif isinstance(node, ast.arg):
                names.pop(node.arg, None)
            elif isinstance(node, ast.List | ast.Tuple):
                self._read_child_command(node, file)
            elif isinstance(node, ast.Call):
                self._read_call(node, file, names)
            elif (text := text_pattern(node)) and is_name_like(text):
                strings.add(text)
                if text.endswith(".py") and os.path.isfile(file.parent / text):  # It may be run as a child.
                    self._queue.append((Path(os.path.normpath(file.parent / text)), False))

    def _parse(self, file: Path) -> ast.Module | None:
        """The file's syntax tree. None, with the error recorded, if it has a syntax error."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(file.read_bytes(), str(file))
        except OSError as error:
            raise unreadable_error(file, error) from None
        except SyntaxError as error:
            self.syntax_errors[file] = error
        except (ValueError, RecursionError, MemoryError) as error:
            self.syntax_errors[file] = SyntaxError(str(error) or "nested too deeply")
        return None

    def _read_import(self, node: ast.Import | ast.ImportFrom, file: Path, required: bool) -> None:
        """Follow each module that an import statement names."""
        if isinstance(node, ast.Import):
            modules, roots = [alias.name for alias in node.names], self.roots
        else:
            modules = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            roots = list(file.parents)[node.level - 1 : node.level] if node.level else self.roots
        for module in modules:
            self._follow(Import(module, file, node.lineno, required), roots)

    def _read_call(self, call: ast.Call, file: Path, names: dict[str, Path]) -> None:
        """Record what a call does, if it opens a path, starts a program, imports or extends `sys.path`."""
        name = called_name(call)
        texts = [text_pattern(each) or "" for each in call.args]
        if opened := opened_path(call, names):
            path, writes = opened
            if writes:
                self.writes.add(path)
            else:
                self.reads.setdefault(path, file)
        elif starts_program(call):
            first = call.args[0]
            words = first.elts[:1] if isinstance(first, ast.List | ast.Tuple) else [first]
            self._read_program("".join(text_pattern(word) or "" for word in words).split(), file, call.lineno)
        elif name in ("import_module", "__import__", "find_spec") and call.args:
            literal = next(filter(None, map(text_pattern, ast.walk(call.args[0]))), "")
            package, star, _ = (texts[0] or re.split("[{%]", literal)[0] + "*").partition("*")
            if star:
                for root in self.roots if "." in package[1:] and package[0] != "." else [file.parent]:
                    folder = root.joinpath(*package.split(".")[:-1])
                    self._queue += [(each, False) for each in sorted(folder.glob("*.py")) if each.is_file()]
            else:
                self._follow(Import(package, file, call.lineno, False), self.roots)
        elif name in ("insert", "append") and call.args and dotted_name(call).startswith("sys.path."):
            folder_added = file.parent / (evaluate_path(call.args[-1], names) or "")
            if os.path.isdir(folder_added) and folder_added not in self.roots:
                self.roots.append(Path(os.path.normpath(folder_added)))

    def _read_child_command(self, words: ast.List | ast.Tuple, file: Path) -> None:
        """Follow a list that looks like a command line, such as `[sys.executable, "-m", "pytest"]`."""
        texts = [text_pattern(word) or "" for word in words.elts[:6]]
        if "-m" in texts[:-1] or any(re.match(r"--?[a-z]", text) for text in texts[1:]):
            self._read_program(texts, file, words.lineno)

    def _read_program(self, words: list[str], file: Path, line: int) -> None:
        """Treat a command's program, and the module after `-m`, as modules that the task runs."""
        modules = [after for before, after in pairwise(["-m", *words]) if before == "-m"]
        for module in filter(_DOTTED.fullmatch, modules[:2]):
            self._follow(Import(f"{module}.__main__", file, line, False), self.roots)

    def _follow(self, found: Import, roots: list[Path]) -> None:
        """Queue an imported module if it is under one of `roots`, and record it as `foreign` otherwise."""
        required = found.required
        for root in roots:
            folder, in_package = root, False
            for part in found.module.split("."):
                names = self._names_in(folder)
                if part in names and "__init__.py" in self._names_in(folder / part):
                    self._enqueue(folder / part / "__init__.py", found.required)
                    in_package = True
                elif f"{part}.py" in names and (folder / f"{part}.py").is_file():
                    self._enqueue(folder / f"{part}.py", found.required)
                    return
                elif part not in names:
                    break
                folder /= part
                required = False  # a plain folder can be imported, though an installed package comes first
            if in_package:
                return
        if roots is self.roots and found.top and found.top not in _PROVIDED:
            guarded = found.line in self._guarded.get(found.file, ())
            self.foreign.append(replace(found, required=required, guarded=guarded))


def _names_in(folder: Path) -> set[str]:
    """The names in a folder. Empty if it cannot be listed."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def text_pattern(node: ast.AST) -> str | None:
    """The text of a string literal, with * for each field of an f-string. None for any other node."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in parts)
    return None


def is_name_like(text: str) -> bool:
    """Whether a string is short and plain enough to be a file's name or path."""
    return len(text) < 256 and "\n" not in text and "\0" not in text


def opened_path(call: ast.Call, names: dict[str, Path]) -> tuple[Path, bool] | None:
    """The path that a call plainly reads or writes, and whether it writes."""
    name = called_name(call)
    if not (_READS.fullmatch(name) or _WRITES.fullmatch(name)):
        return None
    subjects = [*([call.func.value] if isinstance(call.func, ast.Attribute) else []), *call.args[:1]]
    if name.endswith(("glob", "_text", "_bytes")):
        subjects = subjects[:1]  # The argument is a pattern, an encoding or the content.
    path = next(filter(None, (evaluate_path(each, names) for each in subjects)), None)
    words = (text_pattern(each) or "" for each in (*call.args, *(word.value for word in call.keywords)))
    has_writing_mode = name == "open" and any(re.fullmatch(r"[wax][bt+]*", word) for word in words)
    return (path, has_writing_mode or bool(_WRITES.fullmatch(name))) if path else None


def evaluate_path(node: ast.AST, names: dict[str, Path], depth: int = 0) -> Path | None:
    """The path that an expression gives, if literals and `names` (which holds `__file__`) decide it."""

    def joined(start: ast.AST, *steps: ast.AST | str) -> Path | None:
        """The path of `start` with these literal steps joined to it, or None if any is unknown."""
        base = evaluate_path(start, names, depth + 1) if depth < _MAX_DEPTH else None
        texts = [step if isinstance(step, str) else text_pattern(step) for step in steps]
        if base is None or any(text is None or "\0" in text for text in texts):
            return None
        return Path(os.path.normpath(base.joinpath(*filter(None, texts))))

    if text := text_pattern(node):
        return Path(text) if is_name_like(text) else None
    match node:
        case ast.Name(id=name):
            return names.get(name)
        case ast.BinOp(left=start, op=ast.Div(), right=step):
            return joined(start, step)
        case ast.Attribute(value=start, attr="parent"):
            return joined(start, "..")
        case ast.Subscript(
            value=ast.Attribute(value=start, attr="parents"), slice=ast.Constant(value=int(up))
        ):
            return joined(start, *[".."] * (min(up, _MAX_DEPTH) + 1))
        case ast.Call(func=ast.Attribute(value=start, attr="resolve" | "absolute" | "joinpath"), args=steps):
            return joined(start, *steps)
        case ast.Call(func=ast.Attribute(value=start, attr="with_name"), args=[step]):
            return joined(start, "..", step)
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[start, *steps]):
            if name == "dirname":
                return joined(start, "..")
            if name == "join" or name in _PATH_WRAPPERS:
                return joined(start, *steps)
    return None


def called_name(call: ast.Call) -> str:
    """The last part of what is called: `open` for `gzip.open(...)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def dotted_name(call: ast.Call) -> str:
    """What is called, such as `sys.path.insert`. A first part that is no plain name is left empty."""
    parts, node = [], call.func
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def starts_program(call: ast.Call) -> bool:
    """Whether a call starts a child process, as `subprocess.run` does."""
    return bool(call.args and _STARTS_PROGRAM.fullmatch(dotted_name(call)))


def guarded_lines(node: ast.AST) -> range:
    """The lines whose import errors this node may catch: a `try`, a `suppress` or a `find_spec`."""
    match node:
        case ast.Try(handlers=[first, *_]):
            return range(node.lineno, first.lineno)
        case ast.With(items=[ast.withitem(context_expr=ast.Call() as call), *_]) if (
            called_name(call) == "suppress"
        ):
            return range(node.lineno, (node.end_lineno or 0) + 1)
        case ast.Call() if called_name(node) == "find_spec":
            return range(node.lineno, node.lineno + 1)
    return range(0)


def calls_serve_or_deploy(statement: ast.stmt) -> bool:
    """Whether running this statement calls `serve` or `deploy`, where a worker's import stops."""
    return not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and any(
        isinstance(node, ast.Call) and called_name(node) in ("serve", "deploy")
        for node in ast.walk(statement)
    )


def walk(tree: ast.AST, as_script: bool) -> Iterator[ast.AST]:
    """Yield the nodes in source order, less docstrings and the blocks that never run once deployed."""
    pending = [tree]
    while pending:
        node = pending.pop()
        yield node
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name() | ast.Constant() | ast.Expr(value=ast.Constant()):
                continue
            case ast.JoinedStr(values=values):
                children = [value for value in values if not isinstance(value, ast.Constant)]
            case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                children = node.orelse
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])) if not as_script:
                children = node.orelse
        pending += reversed(list(children))


def imported_packages(nodes: Iterable[ast.AST]) -> set[str]:
    """The top-level names that the import statements among `nodes` load. A relative import gives ""."""
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append("" if node.level else node.module or "")
    return {module.partition(".")[0] for module in modules}
