"""A deployment's Volume: its documents, and its revisions' files."""

import io
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import modal
from modal.exception import InvalidError, NotFoundError, ResourceExhaustedError

from synth_deploy.common.overlap import together
from synth_deploy.common.retries import Tries
from synth_deploy.packaging import SourceFile, files_digest, write_zip
from synth_deploy.platform.base import Documents
from synth_deploy.runtime.deployment import RECORD_DOCUMENT
from synth_deploy_modal.deploying.errors import translated
from synth_deploy_modal.runtime.documents import STAMP_KEY, stamp_of
from synth_deploy_modal.runtime.layout import Names, document_path

ARCHIVES = "files"
# What people edit between deploys. The rest has an archive of its own, which an edit leaves in place.
_SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".toml", ".yaml", ".yml", ".md"}
_LISTING_SECONDS = 30


class Storage(Documents):
    def __init__(self, names: Names) -> None:
        self._volume = modal.Volume.from_name(names.base)
        self._stamps = modal.Dict.from_name(names.base)

    @translated()
    def read(self, name: str) -> bytes | None:
        try:
            return b"".join(self._volume.read_file(document_path(name)))
        except (FileNotFoundError, NotFoundError):
            return None

    def write(self, name: str, content: bytes) -> None:
        self.write_all({name: content})

    @translated()
    def write_all(self, documents: Mapping[str, bytes]) -> None:
        def upload() -> None:
            with self._volume.batch_upload(force=True) as batch:
                for name, content in documents.items():
                    batch.put_file(io.BytesIO(content), document_path(name))

        if RECORD_DOCUMENT in documents:
            together(upload, self._find_stamps)
            self._stamp(documents[RECORD_DOCUMENT])
        else:
            upload()

    @translated()
    def delete(self, name: str) -> None:
        self._remove(document_path(name))
        if name == RECORD_DOCUMENT:
            self._stamp(b"")

    def upload(self, files: Sequence[SourceFile], recorded: Collection[str]) -> list[str]:
        """Put exactly these files on the Volume, in archives that are named by their content.

        Only those that the deployment has `recorded` can be there already, so only they wait for a listing.
        """
        groups = [[file for file in files if _is_source(file) == wanted] for wanted in (True, False)]
        archives = {f"{ARCHIVES}/{files_digest(group)}.zip": group for group in groups if group}

        def put(paths: set[str]) -> None:
            if paths:
                with tempfile.TemporaryDirectory() as scratch, self._volume.batch_upload(force=True) as batch:
                    for path in paths:
                        write_zip(archives[path], local := Path(scratch, PurePosixPath(path).name))
                        batch.put_file(local, path)

        old = archives.keys() & recorded
        together(lambda: put(archives.keys() - old), lambda: put(old and old - self._archives()))
        return list(archives)

    def keep_archives(self, wanted: Iterable[str]) -> None:
        for path in self._archives().difference(wanted):
            self._remove(path)

    def _archives(self) -> set[str]:
        # Modal limits the rate of listings, and the SDK does not repeat one that is refused.
        for _ in Tries(_LISTING_SECONDS, first_pause=1, longest_pause=15):
            with suppress(ResourceExhaustedError):
                return self._list_archives()
        return self._list_archives()

    def _list_archives(self) -> set[str]:
        try:
            return {entry.path.lstrip("/") for entry in self._volume.iterdir(ARCHIVES)}
        except NotFoundError:
            return set()

    def _remove(self, path: str) -> None:
        # The SDK means to raise FileNotFoundError for a missing file, but Modal calls the path invalid.
        with suppress(FileNotFoundError, NotFoundError, InvalidError):
            self._volume.remove_file(path)

    def _find_stamps(self) -> None:
        with suppress(NotFoundError):
            self._stamps.hydrate()

    def _stamp(self, record: bytes) -> None:
        with suppress(NotFoundError):
            self._stamps.put(STAMP_KEY, stamp_of(record))


def _is_source(file: SourceFile) -> bool:
    path = PurePosixPath(file.path)
    return path.suffix in _SOURCE_SUFFIXES and "node_modules" not in path.parts
