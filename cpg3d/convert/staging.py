"""Cache each converted shape in its own file, so that an interrupted conversion resumes without repeating it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import zstd
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.records import PHOTO_TAG, LoadedShape, ShapeEntry
from cpg3d.errors import UserError
from cpg3d.formats.input_errors import LfsPointerError, check_lfs_pointer, raise_if_resource_error
from cpg3d.geometry.grids import compute_box_diagonals, pack_grids
from cpg3d.runtime.files import write_atomic

STAGING_VERSION = 6
"""Part of the cache key. Increment it when the file's tensors or metadata change, to invalidate older files."""


@dataclass(frozen=True)
class StagedShape:
    """The metadata of a staged safetensors file. Finer grids and images are read from `path` on demand."""

    path: Path
    image_size: int
    object_fill: float
    """The median of `EncodedView.object_fill` over the views."""
    box_diagonal: float
    """The diagonal of the shape's bounding box, in a grid of edge length 1."""
    view_count: int
    tags: list[list[str]] | None
    """The tags of each view, or None if no view has any."""
    view_errors: list[str]
    missing_textures: list[str]
    origin: dict[str, Any]
    has_templates: bool
    compressed_prior_grid: bytes
    """The grid at PRIOR_RESOLUTION. Several steps need every shape's, and would each read a file for it."""

    @property
    def photo_count(self) -> int:
        return sum(PHOTO_TAG in tags for tags in self.tags or ())

    def read_grid(self, resolution: int) -> np.ndarray:
        """Return the bit-packed grid, (N, N, N / 8) uint8 for N = `resolution`."""
        if resolution == PRIOR_RESOLUTION:
            packed_bytes = zstd.decompress(self.compressed_prior_grid)
        else:
            with safe_open(self.path, "np") as file:
                packed_bytes = zstd.decompress(file.get_tensor(f"grid{resolution}"))
        return np.frombuffer(packed_bytes, np.uint8).reshape(resolution, resolution, resolution // 8)

    def read_view(self, view_number: int) -> tuple[bytes, np.ndarray | None]:
        """Return the view's PNG, and its (3, 4) camera matrix if it has one."""
        with safe_open(self.path, "np") as file:
            png = file.get_tensor(f"png{view_number}").tobytes()
            camera = file.get_tensor("cameras")[view_number]
        return png, (camera if np.isfinite(camera).all() else None)

    def read_templates(self) -> bytes:
        """Return the PNG of `LoadedShape.templates`."""
        with safe_open(self.path, "np") as file:
            return file.get_tensor("templates").tobytes()


def compute_fingerprint(paths: Iterable[str | Path]) -> str:
    """Return a hash of the names, sizes and timestamps of `paths`. A directory contributes its direct children.

    The hash changes when one of these files is created, modified or deleted.
    """
    file_states = []
    for path in _iter_input_files(paths):
        with suppress(OSError):
            status = path.stat()
            file_states.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(repr(file_states).encode()).hexdigest()


def stage_entry(entry: ShapeEntry, staging_directory: Path, settings_key: str) -> StagedShape | str:
    """Return the staged shape of `entry`, or an error message if its input is invalid.

    An existing file is reused if it was staged from the same input files with the same `settings_key`.
    """
    fingerprint = compute_fingerprint(entry.inputs)
    cache_key = (STAGING_VERSION, settings_key, entry.category, entry.id, entry.seed, entry.axes, fingerprint)
    file_name = hashlib.sha256(repr(cache_key).encode()).hexdigest()
    # Subdirectories keep each directory small, which some file systems need for fast lookups.
    path = staging_directory / file_name[:2] / file_name
    if staged_shape := _read_staged_shape(path):
        return staged_shape
    try:
        shape = entry.load()
        _validate_shape(shape, entry)
    except UserError as error:
        raise_if_resource_error(error)
        return _find_lfs_pointer_error(entry.inputs) or str(error)
    write_atomic(path, _serialize_shape(shape), durable=False)
    return _read_staged_shape(path) or f"{entry.inputs[0]}: a file that it references changed during the conversion"


def _find_lfs_pointer_error(inputs: list[Path]) -> str | None:
    """Return the error message for the first Git LFS pointer among `inputs` and their direct children, if any."""
    try:
        for path in _iter_input_files(inputs):
            check_lfs_pointer(path)
    except LfsPointerError as error:
        return str(error)
    return None


def _iter_input_files(paths: Iterable[str | Path]) -> Iterator[Path]:
    """Yield `paths`, with each directory replaced by its sorted children. One that cannot be listed is omitted."""
    for path in map(Path, paths):
        with suppress(OSError):
            yield from sorted(path.iterdir()) if path.is_dir() else [path]


def _read_staged_shape(path: Path) -> StagedShape | None:
    """Return None if the file is missing or corrupt, or if one of the shape's dependencies has changed."""
    with suppress(FileNotFoundError, SafetensorError), safe_open(path, "np") as file:
        metadata = file.metadata()
        if compute_fingerprint(json.loads(metadata["dependencies"])) == metadata["dependency_fingerprint"]:
            compressed_grid = file.get_tensor(f"grid{PRIOR_RESOLUTION}").tobytes()
            return StagedShape(path, compressed_prior_grid=compressed_grid, **json.loads(metadata["shape"]))
    return None


def _validate_shape(shape: LoadedShape, entry: ShapeEntry) -> None:
    # Sources list the input of the views first, and the input of the grids last.
    if not all(grid.any() for grid in shape.grids.values()):
        grid_source = entry.inputs[-1] if entry.inputs else entry.id
        raise UserError(f"{grid_source}: the grid is empty")
    image_sizes = sorted({view.image_size for view in shape.views})
    if len(image_sizes) > 1:
        raise UserError(f"{entry.inputs[0]}: the views differ in size: {image_sizes} pixels")


def _serialize_shape(shape: LoadedShape) -> bytes:
    blobs = {f"grid{resolution}": zstd.compress(pack_grids(grid), 1) for resolution, grid in shape.grids.items()}
    for view_number, view in enumerate(shape.views):
        blobs[f"png{view_number}"] = view.png
    if shape.templates:
        blobs["templates"] = shape.templates
    tensors = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
    unknown_camera = np.full((3, 4), np.nan)
    tensors["cameras"] = np.stack([unknown_camera if view.camera is None else view.camera for view in shape.views])

    tags = [view.tags for view in shape.views]
    staged_shape_fields = {
        "image_size": shape.views[0].image_size,
        "object_fill": float(np.median([view.object_fill for view in shape.views])),
        "box_diagonal": float(compute_box_diagonals(pack_grids(shape.grids[PRIOR_RESOLUTION])[None])[0]),
        "view_count": len(shape.views),
        "tags": tags if any(tags) else None,
        "view_errors": shape.view_errors,
        "missing_textures": shape.missing_textures,
        "origin": shape.origin,
        "has_templates": bool(shape.templates),
    }
    metadata = {
        "shape": json.dumps(staged_shape_fields),
        "dependencies": json.dumps([str(path) for path in shape.dependencies]),
        "dependency_fingerprint": compute_fingerprint(shape.dependencies),
    }
    return save(tensors, metadata)
