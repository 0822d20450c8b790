"""This machine's files: the state and cache folders, file locks, private exports and disk faults.

`SYNTH_DEPLOY_HOME` moves both folders.
"""

import errno
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from synth_deploy.common.errors import SynthDeployError, UsageError

MOVE_HOME = "Set SYNTH_DEPLOY_HOME to a folder that has room and that you can write to."
_DISK_FAULTS = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)),
    "No usable temporary directory",
)
_SQLITE_DISK_FAULTS = ("SQLITE_FULL", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR")


def state_dir(*parts: str) -> Path:
    """Return a folder under this machine's state, creating it if need be."""
    return _private_folder(platformdirs.user_state_path("synth-deploy"), "state", parts)


def cache_dir(*parts: str) -> Path:
    """Return a folder under the build cache, creating it if need be."""
    return _private_folder(platformdirs.user_cache_path("synth-deploy"), "cache", parts)


@contextmanager
def exclusively(
    lock: Path, *, wait: bool = True, before_waiting: Callable[[], None] = lambda: None
) -> Iterator[IO[bytes]]:
    """Hold a file's lock against other processes and threads. The system frees it if its holder dies.

    Without `wait`, a lock that is taken raises `BlockingIOError`. The file is removed if it is left empty.
    """
    while True:
        with open(lock, "a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise
                before_waiting()
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # Otherwise the last holder removed it while we waited.
                try:
                    yield file
                finally:
                    if not os.fstat(file.fileno()).st_size:
                        lock.unlink(missing_ok=True)
                return


@contextmanager
def explaining_disk_faults() -> Iterator[None]:
    """Turn a full or read-only disk into an error with a remedy. It wraps a whole command."""
    hint = "Free some space or check the permissions. SYNTH_DEPLOY_HOME moves our state and build cache."
    try:
        yield
    except Exception as error:
        # By its text, since `shutil.copytree` and `tempfile` drop the error's number.
        if isinstance(error, OSError) and (causes := [each for each in _DISK_FAULTS if each in str(error)]):
            raise SynthDeployError(
                f"Cannot use {error.filename or 'the disk'}: {causes[0]}.", hint=hint
            ) from None
        if getattr(error, "sqlite_errorname", "").startswith(_SQLITE_DISK_FAULTS):
            raise SynthDeployError(f"Cannot use this machine's database: {error}.", hint=hint) from None
        raise


def _private_folder(default: Path, kind: str, parts: tuple[str, ...]) -> Path:
    """Create a folder that only the user can read, under `SYNTH_DEPLOY_HOME` or else under `default`."""
    home = os.environ.get("SYNTH_DEPLOY_HOME")
    folder = Path(home).expanduser().absolute() / kind if home else default
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for part in ("", *parts):
            folder /= part
            folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise SynthDeployError(
            f"Cannot make the folder {folder}: {error.strerror}.", hint=MOVE_HOME
        ) from None
    return folder


@contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file to write that only the user can read, since exports hold their prompts and data.

    An existing file is replaced only once the new one is complete. A pipe or a device is written directly.
    """
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(descriptor, "wb") as file:
                yield file
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.", hint="Choose another file.") from None
