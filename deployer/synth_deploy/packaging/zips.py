"""Reproducible zips, joined from parts that are compiled and compressed side by side, and cached.

A part holds files of one top-level package, so every project that uses the package shares its parts.
"""

import io
import marshal
import os
import shutil
import subprocess
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

from zlib_ng import zlib_ng  # The system's zlib would give other bytes on other machines.

from synth_deploy.common.errors import PackagingError
from synth_deploy.packaging import cache
from synth_deploy.packaging.source_files import SourceFile, files_digest
from synth_deploy.packaging.target import Target

_LEVEL = 2  # level 1 is a third larger; higher levels cost more time than the upload that they save
_CHUNK = 1 << 20
_PART_COST = 16 << 20
_COMPILE_COST = 16  # compiling a byte takes about this many times as long as compressing it
_COMPILER = Path(__file__).with_name("bytecode.py")


def write_zip(files: Iterable[SourceFile], dest: Path, *, bytecode: Target | None = None) -> int:
    """Zip files, and return their unpacked size. The same files give the same bytes.

    With `bytecode`, add .pyc files for that target.
    """
    target = bytecode if bytecode and bytecode.interpreter() else None
    by_path = {file.path: file for file in files}
    if target:
        for name in [_bytecode_path(path, target) for path in by_path if path.endswith(".py")]:
            by_path.pop(name, None)
    groups = _split_into_parts([by_path[path] for path in sorted(by_path)])
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 1)
    try:
        return _join_parts(pool.map(partial(_cached_part, target=target), groups), dest)
    finally:
        pool.shutdown(cancel_futures=True)


def _is_worth_compiling(file: SourceFile) -> bool:
    """Whether a file gets bytecode. The tests inside packages do not, since no task imports them."""
    return file.path.endswith(".py") and (file.rewritable or "/tests/" not in file.path)


def _cost(file: SourceFile) -> int:
    """A rough measure of the time that a file takes to compile and compress."""
    return 4096 + file.size * (_COMPILE_COST if _is_worth_compiling(file) else 1)


def _split_into_parts(files: list[SourceFile]) -> Iterator[list[SourceFile]]:
    """Split sorted files into parts, each within one top-level package and of a bounded cost."""
    common = os.path.commonpath([os.path.dirname(file.path) for file in files[:1] + files[-1:]] or [""])
    shared = len(common) + 1 if common else 0

    def package(file: SourceFile) -> str:
        name, slash, _ = file.path[shared:].partition("/")
        return name if slash else ""

    for _, members in groupby(files, package):
        group: list[SourceFile] = []
        cost = 0
        for file in members:
            if group and cost + _cost(file) > _PART_COST:
                yield group
                group, cost = [], 0
            group.append(file)
            cost += _cost(file)
        yield group


def _cached_part(files: list[SourceFile], target: Target | None) -> Path:
    """The cached zip of one part, with its bytecode."""

    def make(path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for file in files:
                with open(file.source, "rb") as content:
                    _write_entry(archive, file.path, content, file.size, file.executable)
            for name, code in _compile(files, target) if target else ():
                _write_entry(archive, name, io.BytesIO(code), len(code), False)

    compiler = target and (
        target.interpreter(),
        [(file.rewritable, _is_worth_compiling(file)) for file in files],
    )
    return cache.entry("zip-parts", cache.fingerprint(files_digest(files), compiler, _LEVEL), make)


def _compile(files: list[SourceFile], target: Target) -> Iterator[tuple[str, bytes]]:
    """Compile the Python files with the target's interpreter. Yield each .pyc file's path and content."""
    jobs = [(file.path, str(file.source), file.rewritable) for file in filter(_is_worth_compiling, files)]
    if not jobs:
        return
    # A fresh process for each part: what marshal writes depends on the strings that were interned before.
    done = subprocess.run(
        [str(target.interpreter()), "-SBP", "-Wignore", _COMPILER],
        input=marshal.dumps(jobs, 4),
        capture_output=True,
        env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "")},
    )
    if done.returncode:
        detail = done.stderr.decode(errors="replace")
        raise PackagingError(f"{target.interpreter()} could not compile {jobs[0][0]}.", detail=detail)
    output = io.BytesIO(done.stdout)
    for name, _, _ in jobs:
        if code := output.read(int.from_bytes(output.read(4), "little")):
            yield _bytecode_path(name, target), code


def _bytecode_path(path: str, target: Target) -> str:
    """Where the target's Python looks for the bytecode of a source file."""
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}__pycache__/{name[:-3]}.cpython-{target.python.replace('.', '')}.pyc"


def _write_entry(
    archive: zipfile.ZipFile, name: str, content: IO[bytes], size: int, executable: bool
) -> None:
    """Compress one file into an open zip, with a fixed date."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (0o100755 if executable else 0o100644) << 16
    entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, size
    with archive.open(entry, "w") as out:
        out._compressor = zlib_ng.compressobj(_LEVEL, wbits=-15)  # type: ignore[attr-defined]
        shutil.copyfileobj(content, out)


def _join_parts(parts: Iterable[Path], dest: Path) -> int:
    """Join zips into one without compressing them again, and return its unpacked size.

    The file appears whole or not at all.
    """
    dest.parent.mkdir(parents=True, exist_ok=True)
    unfinished = dest.with_name(f".{dest.name}.{os.urandom(4).hex()}")
    try:
        with open(unfinished, "wb") as out:
            entries = []
            for part in parts:
                with open(part, "rb") as content, zipfile.ZipFile(content) as archive:
                    offset = out.tell()
                    for entry in archive.infolist():
                        entry.header_offset += offset
                        entries.append(entry)
                    content.seek(0)
                    while chunk := content.read(min(_CHUNK, archive.start_dir - content.tell())):
                        out.write(chunk)
            with zipfile.ZipFile(out, "w") as joined:  # It writes the zip's directory as it closes.
                joined.filelist.extend(entries)
        unfinished.replace(dest)
        return sum(entry.file_size for entry in entries)
    finally:
        unfinished.unlink(missing_ok=True)
