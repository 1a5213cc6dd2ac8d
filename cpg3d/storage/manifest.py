"""The manifest, which lists a dataset's files. It is written last, so a directory that has one is complete."""

import hashlib
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from cpg3d.config.paths import Url
from cpg3d.errors import UserError
from cpg3d.migrations import DATASET_FORMAT
from cpg3d.runtime.files import hash_file, write_atomic
from cpg3d.runtime.remote.operations import download_file, read_object
from cpg3d.runtime.remote.retry import MissingError
from cpg3d.storage.records import Record, parse_record

MANIFEST_FILE = "manifest.json"
SPLITS = ("train", "val", "test")
MIXED_SOURCE = "mixed"
"""The value of `Manifest.source` if the sources are of several kinds."""
SINGLE_SOURCE_FORMAT_VERSION = 3
"""A dataset of one source needs nothing of a later version, so earlier releases can read it."""


class StoredFile(BaseModel):
    size: int = Field(ge=0)
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class PriorSet(BaseModel):
    settings: dict[str, Any]
    """The values of the RetrieverConfig of the set's retriever."""
    files: dict[str, StoredFile]
    origin: str | None = Field(None, exclude_if=lambda origin: origin is None)
    """The name of the user's file or function that ranked the priors. None if the set's retriever did."""


class SourceRecord(BaseModel):
    """One of the inputs of a dataset."""

    name: str
    kind: str
    """The value of `ConvertConfig.source`, such as "meshes"."""
    split: str
    """A description of how the split was made."""
    weight: float = Field(default=1, gt=0)
    """How often training samples each of the source's shapes, relative to the shapes of the other sources."""
    licence: str = ""
    """The terms of use that the recipe states."""


class Manifest(Record):
    """`format_version` stays as stored, since it describes the dataset's other files, which are never rewritten."""

    FILE_FORMAT = DATASET_FORMAT

    source: str
    """The kind of every source, or `MIXED_SOURCE`."""
    split: str
    """A description of how the split was made."""
    classes: list[str]
    resolutions: list[int]
    image_size: int
    object_fill: float
    """The median fraction of `image_size` that the object spans."""
    scenes: bool = False
    """Whether the majority of views have a generated background."""
    has_class_local_props: bool = Field(False, exclude_if=lambda value: not value)
    """Whether there are scenes, and each shows only shapes of its view's own class."""
    tars: list[str]
    block_shapes: int = Field(0, ge=0)
    """The number of train or val shapes in a block, which has one tar for each view. 0 in version 1."""
    rejected: dict[str, int]
    """For each split, the number of shapes that could not be converted."""
    files: dict[str, StoredFile]
    """By path relative to the dataset, without the files of `priors`."""
    up: str = "+y"
    front: str = "+z"
    """`up` and `front` are the axes of the source meshes, except in classes and formats that have their own."""
    priors: dict[str, PriorSet] = Field(default_factory=dict)
    """By name, oldest first."""
    sources: list[SourceRecord] = Field(default_factory=list, exclude_if=lambda sources: not sources)
    """Empty if there is one source with default values. Use `get_sources`."""

    def get_sources(self) -> list[SourceRecord]:
        return self.sources or [SourceRecord(name=self.source, kind=self.source, split=self.split)]

    def get_all_files(self) -> dict[str, StoredFile]:
        all_files = dict(self.files)
        for prior_set in self.priors.values():
            all_files |= prior_set.files
        return all_files


def combine_source_kinds(kinds: Iterable[str]) -> str:
    """Return the value of `Manifest.source` for sources of these `kinds`."""
    distinct_kinds = set(kinds)
    return distinct_kinds.pop() if len(distinct_kinds) == 1 else MIXED_SOURCE


def compute_fingerprint(files: dict[str, StoredFile]) -> str:
    """Return a short hash of the names and checksums of `files`."""
    text = "".join(f"{name}{files[name].sha256}" for name in sorted(files))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_files(root: Path, paths: Iterable[Path]) -> dict[str, StoredFile]:
    """Return the size and checksum of each file at or under `paths`, by its path relative to `root`."""
    files = sorted(file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return {str(file.relative_to(root)): StoredFile(size=file.stat().st_size, sha256=hash_file(file)) for file in files}


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST_FILE
    if isinstance(path, Url):
        content = read_object(path).content
    elif path.is_file():
        content = path.read_bytes()
    else:
        quoted_root = shlex.quote(str(root))
        raise UserError(
            f"{root}: no dataset here. Make one with `python -m cpg3d.shard r2n2 ROOT --out {quoted_root}` "
            f"or `python -m cpg3d.shard synthetic --out {quoted_root}`"
        )
    manifest = parse_record(Manifest, content, path)
    for name in (*manifest.tars, *manifest.priors, *manifest.get_all_files()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(f"{path}: {name} lies outside the dataset")
    return manifest


def write_manifest(root: Path, manifest: Manifest) -> None:
    write_atomic(root / MANIFEST_FILE, manifest.model_dump_json(indent=1))


def find_damaged_files(root: Path, files: Iterable[tuple[str, StoredFile]], checksums: bool) -> Iterator[str]:
    """Yield a message for each (name, stored file) pair that fails `verify_file`."""
    for name, stored_file in files:
        if problem := verify_file(root / name, stored_file, checksums):
            yield f"{root / name}: {problem}"


def verify_file(path: Path, expected: StoredFile, checksums: bool) -> str | None:
    """Return the problem with a file, or None: it is missing, or has the wrong size or, with `checksums`, content."""
    if isinstance(path, Url):
        with tempfile.TemporaryDirectory() as directory:
            local_path = Path(directory, "copy")
            try:
                download_file(path, local_path)
            except MissingError:
                return "missing"
            return verify_file(local_path, expected, checksums)
    if not path.is_file():
        return "missing"
    size = path.stat().st_size
    if size != expected.size:
        return f"{size} bytes in place of {expected.size}"
    if checksums and hash_file(path) != expected.sha256:
        return "its checksum does not match"
    return None
