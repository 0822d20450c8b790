"""A release as zips: the runtime, the packages, large data files, and the small rest that edits change."""

import functools
import gzip
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import Distribution, distribution
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from synth_deploy.packaging import cache
from synth_deploy.packaging.bundle import Bundle
from synth_deploy.packaging.source_files import (
    SourceFile,
    files_digest,
    folder_files,
    runtime_files,
    source_file,
)
from synth_deploy.packaging.target import Target
from synth_deploy.packaging.zips import write_zip
from synth_deploy.runtime.deployment import Revision
from synth_deploy.runtime.migrations import FORMAT
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import OPERATIONS

# Lambda's 250 MiB for a function with its layers, less room for the runtime zip.
LAYER_BYTES = 235 * 2**20
# Packages past that come from S3, in parts that a worker unpacks side by side.
SHARD_BYTES = 64 * 2**20
DATA_FILE_BYTES = 256 * 2**10


@dataclass(frozen=True)
class Zip:
    """A zip that is named by what it holds, and so is built only if the bucket lacks it."""

    key: str
    files: Callable[[], Iterable[SourceFile]]
    target: Target

    def write(self, folder: Path) -> Path:
        """Build the zip under the folder, unless it is there, and return its path."""
        if not (path := folder / self.key).exists():
            write_zip(self.files(), path, bytecode=self.target)
        return path


@dataclass(frozen=True)
class Artifacts:
    """All the zips of a release."""

    runtime: Zip
    layer: Zip | None
    zips: list[Zip]
    prefixes: list[str]
    """Every zip's key starts with one of these, which are fewer than the keys."""


def build_artifacts(bundle: Bundle, revision: Revision, folder: Path) -> Artifacts:
    """Decide a release's zips. One that has to be measured is written to `folder` now."""
    target, ours = bundle.target, RuntimeFiles(bundle.target)
    runtime = Zip(f"{config.CODE_PREFIX}runtime-{ours.digest[:16]}.zip", ours.all, target)
    packages_prefix = f"{config.CODE_PREFIX}packages-{bundle.dependencies.digest[:16]}-"
    packages, is_layer = _package_zips(bundle, packages_prefix, folder)
    files = [replace(file, path=f"{config.FILES}/{file.path}") for file in bundle.files]
    large = [file for file in files if file.size >= DATA_FILE_BYTES]
    small = [file for file in files if file.size < DATA_FILE_BYTES]
    data_key = f"{config.CODE_PREFIX}data-{cache.fingerprint(files_digest(large), target.python)[:16]}.zip"
    data = [Zip(data_key, lambda: large, target)] if large else []

    manifest = {
        "format": FORMAT,
        "task": asdict(revision.task),
        "env": revision.env,
        "secret_names": revision.secret_names,
        "secrets_id": revision.secrets_id,
        "packages": [each.key for each in packages],
        "data": [each.key for each in data],
    }
    small.append(source_file(config.MANIFEST, cache.stored(json.dumps(manifest, sort_keys=True).encode())))
    singles = [runtime, Zip(config.revision_key(revision.id), lambda: small, target), *data]
    prefixes = [packages_prefix, *(each.key for each in singles)]
    return Artifacts(runtime, packages[0] if is_layer else None, [*singles, *packages], prefixes)


def _package_zips(bundle: Bundle, prefix: str, folder: Path) -> tuple[list[Zip], bool]:
    """The packages' zips, and whether they are one layer. None has `python/`, the worker's import path."""

    @functools.cache
    def groups() -> list[list[SourceFile]]:
        """The installed packages' files, as one group if they fit a layer and otherwise in shards."""
        files = folder_files(bundle.dependencies.install(), config.PACKAGES)
        fits = sum(file.size for file in files) <= LAYER_BYTES
        return _group_by_size(files, LAYER_BYTES if fits else SHARD_BYTES)

    def part(index: int) -> Zip:
        """The zip of one group."""
        return Zip(f"{prefix}{index}.zip", lambda: groups()[index], bundle.target)

    key = cache.fingerprint(prefix, Path(__file__).read_text(), bundle.target.interpreter())
    if (layout := cache.recall("lambda-layouts", key)) is None:
        # Only the zip shows how much bytecode adds.
        is_layer = (
            len(groups()) == 1
            and write_zip(groups()[0], folder / part(0).key, bytecode=bundle.target) <= LAYER_BYTES
        )
        cache.remember("lambda-layouts", key, layout := {"count": len(groups()), "layer": is_layer})
    return [part(index) for index in range(layout["count"])], layout["layer"]


def _group_by_size(files: Iterable[SourceFile], limit: int) -> list[list[SourceFile]]:
    """Cut the files, in order, into groups of at most `limit` bytes."""
    groups: list[list[SourceFile]] = []
    size = 0
    for file in files:
        if not groups or size + file.size > limit:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


_LIBRARIES = ("botocore", "mangum", "starlette")
# dateutil's time zone names: hundreds of files, and AWS speaks UTC.
_UNUSED = {"tzdata"}
_MODELS = "botocore/data/"
_DEPLOYER_ONLY = tuple(f"synth_deploy_lambda/{each}" for each in ("deploying/", "platform.py", "settings.py"))


class RuntimeFiles:
    """What every function runs: our runtime, and the deployer's own copies of its pure-Python libraries."""

    def __init__(self, target: Target) -> None:
        files = runtime_files("synth_deploy_lambda")
        self._ours = [file for file in files if not file.path.startswith(_DEPLOYER_ONLY)]
        self._libraries = _with_requirements(target)
        versions = sorted((name, version) for name, (version, _) in self._libraries.items())
        self._libraries_digest = cache.fingerprint(versions, OPERATIONS, Path(__file__).read_text())
        self.digest = cache.fingerprint(files_digest(self._ours), self._libraries_digest, target.python)

    def all(self) -> list[SourceFile]:
        """The files of the runtime zip."""
        whole = Path(str(self._libraries["botocore"][1].locate_file(_MODELS)))
        models = cache.entry("aws-models", self._libraries_digest, lambda path: _write_models(whole, path))
        theirs = [file for _, library in self._libraries.values() for file in _library_files(library)]
        return [*self._ours, *theirs, *folder_files(models, _MODELS)]


@functools.cache
def _with_requirements(target: Target) -> dict[str, tuple[str, Distribution]]:
    """The runtime's libraries and all that they require, each with its version, by name."""
    found: dict[str, tuple[str, Distribution]] = {}
    wanted, markers = list(_LIBRARIES), target.markers() | {"extra": ""}
    while wanted:
        if (name := canonicalize_name(wanted.pop())) not in found.keys() | _UNUSED:
            metadata = (library := distribution(name)).metadata
            found[name] = metadata["Version"], library
            requirements = map(Requirement, metadata.get_all("Requires-Dist") or [])
            wanted += [each.name for each in requirements if not each.marker or each.marker.evaluate(markers)]
    return found


def _library_files(library: Distribution) -> Iterator[SourceFile]:
    """An installed library's code and licences, without botocore's models."""
    for file in library.files or []:
        path = file.as_posix()
        if file.parts[0].endswith(".dist-info"):
            wanted = "LICEN" in path.upper() or "NOTICE" in path
        else:
            wanted = not (path.startswith((_MODELS, "..", "bin/")) or path.endswith((".pyc", ".pyi")))
        if wanted:
            yield source_file(path, Path(file.locate()))


def _write_models(source: Path, destination: Path) -> None:
    """Copy botocore's models, cut to the calls that we make, since a client parses its whole model."""
    models = [*source.glob("*.json*")]
    for service in OPERATIONS:
        latest = max((source / service).iterdir())
        models += [path for path in latest.iterdir() if not path.name.startswith(("examples", "waiters"))]
    for path in models:
        model = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        relative = path.relative_to(source).with_name(path.name.removesuffix(".gz"))
        if relative.name == "service-2.json":
            model = _cut_model(model, OPERATIONS[relative.parts[0]])
        elif relative.name == "endpoints.json":
            for partition in model["partitions"]:
                partition["services"] = {
                    name: each for name, each in partition["services"].items() if name in OPERATIONS
                }
        (destination / relative).parent.mkdir(parents=True, exist_ok=True)
        (destination / relative).write_text(json.dumps(model, separators=(",", ":")))


def _cut_model(model: dict[str, Any], operations: list[str]) -> dict[str, Any]:
    """A service's model with only these operations and the shapes that they use."""
    shapes: dict[str, Any] = {}

    def copy(node: Any) -> Any:
        """Copy a node without its documentation, and collect every shape that it names."""
        if isinstance(node, list):
            return [copy(each) for each in node]
        if not isinstance(node, dict):
            return node
        if isinstance(name := node.get("shape"), str) and name not in shapes:
            shapes[name] = None  # Shapes can contain themselves.
            shapes[name] = copy(model["shapes"][name])
        return {key: copy(value) for key, value in node.items() if key != "documentation"}

    wanted = {name: copy(model["operations"][name]) for name in operations}
    return model | {"operations": wanted, "shapes": shapes, "documentation": ""}
