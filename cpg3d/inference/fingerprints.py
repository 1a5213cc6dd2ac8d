"""Fingerprints of everything that a result of `cpg3d reconstruct` depends on. An equal one allows skipping it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cpg3d.bundle.format import RETRIEVER_FILE, WEIGHTS_FILE
from cpg3d.config.commands import ReconstructOptions
from cpg3d.formats.discovery import find_files
from cpg3d.runtime.files import hash_file
from cpg3d.runtime.ownership import compute_checksum
from cpg3d.storage.records import read_stored_checksum
from cpg3d.version import __version__

PATH_OPTIONS = {"run", "images", "mask", "meshes"}
"""The options whose files count, and whose paths do not."""
OUTPUT_OPTIONS = {"out", "format", "json_file", "overwrite"}
"""The options that do not affect the content of any file."""


def compute_job_fingerprint(options: ReconstructOptions, bundle_directory: Path) -> str:
    """Return the fingerprint of the package's version, the model, the options and the source meshes."""
    bundle_paths = [bundle_directory / name for name in (WEIGHTS_FILE, RETRIEVER_FILE)]
    state = [
        __version__,
        [read_stored_checksum(path) for path in bundle_paths if path.is_file()],
        options.model_dump(exclude=PATH_OPTIONS | OUTPUT_OPTIONS),
        describe_mesh_files(options.meshes, options.out) if options.meshes else None,
    ]
    return compute_checksum(json.dumps(state).encode())


def describe_mesh_files(mesh_directory: Path, output_directory: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of each file. Hashing a whole catalogue would take minutes."""
    has_outputs = mesh_directory.resolve() in output_directory.resolve().parents
    descriptions = []
    for path in find_files(mesh_directory, suffixes=None) if mesh_directory.is_dir() else []:
        if path.is_file() and not (has_outputs and path.resolve().is_relative_to(output_directory.resolve())):
            status = path.stat()
            descriptions.append((str(path.relative_to(mesh_directory)), status.st_size, status.st_mtime_ns))
    return descriptions


def compute_object_fingerprint(job_fingerprint: str, input_paths: Sequence[Path]) -> str | None:
    """Return the fingerprint of an object's images and masks in a job, or None if one is not a readable file."""
    with suppress(OSError):
        # Hashing a pipe would consume it.
        if all(path.is_file() for path in input_paths):
            return compute_checksum(" ".join([job_fingerprint, *map(hash_file, input_paths)]).encode())
    return None
