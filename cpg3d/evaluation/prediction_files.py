"""Finding and reading another method's predictions: a grid or a mesh for each sample."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from cpg3d.convert.splits import check_relative_name
from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.discovery import find_files
from cpg3d.formats.meshes import MESH_SUFFIXES
from cpg3d.formats.voxels import GRID_SUFFIXES, MAX_BINVOX_RESOLUTION, read_binvox
from cpg3d.storage.reader import DatasetReader

PREDICTION_SUFFIXES = (*GRID_SUFFIXES, *MESH_SUFFIXES)


def build_prediction_stems(dataset: DatasetReader, view_indices: np.ndarray) -> dict[int, list[Path]]:
    """Return each view's valid relative paths without a suffix. The first is the one that cpg3d writes.

    They are `ID/VIEW` and `CLASS/ID/VIEW`, or only the latter if several of the views' shapes have that id.
    """
    shape_indices = dataset.view_shapes[view_indices].tolist()
    shapes_by_id = defaultdict(set)
    for shape_index in shape_indices:
        shapes_by_id[dataset.ids[shape_index]].add(shape_index)
    stems = {}
    for view_index, shape_index in zip(view_indices.tolist(), shape_indices, strict=True):
        shape_id = dataset.ids[shape_index]
        names = [f"{dataset.get_category(shape_index)}/{shape_id}"]
        if len(shapes_by_id[shape_id]) == 1:
            names.insert(0, shape_id)
        with wrap_errors(dataset.root, ValueError):
            check_relative_name(names[0])
        view_number = view_index - dataset.first_views[shape_index]
        stems[view_index] = [Path(name, str(view_number)) for name in names]
    return stems


def find_prediction_files(
    directory: Path, dataset: DatasetReader, view_indices: np.ndarray
) -> tuple[dict[int, Path], int]:
    """Return the file of each view, and the number of other grids and meshes in `directory`.

    Raise UserError unless each view has exactly one file, since a mean over fewer samples is not comparable.
    """
    if not directory.is_dir():
        raise UserError(f"{directory}: no such directory")
    files = find_files(directory, PREDICTION_SUFFIXES)
    files_by_stem = defaultdict(list)
    for path in files:
        files_by_stem[path.relative_to(directory).with_suffix("")].append(path)

    paths = {}
    missing_stems = []
    for view_index, stems in build_prediction_stems(dataset, view_indices).items():
        candidates = [path for stem in stems for path in files_by_stem[stem]]
        if len(candidates) > 1:
            raise UserError(f"{candidates[0]} and {candidates[1]} are predictions for the same view; keep one")
        if candidates:
            paths[view_index] = candidates[0]
        else:
            missing_stems.append(stems[0])
    if missing_stems:
        raise UserError(
            f"{directory}: {len(missing_stems)} of {len(view_indices)} samples have no grid or mesh, such as "
            f"{missing_stems[0]}.npy. --split, --views and --classes select the samples"
        )
    return paths, len(files) - len(paths)


def is_grid_file(path: Path) -> bool:
    return path.suffix.lower() in GRID_SUFFIXES


def read_occupancy(path: Path) -> np.ndarray:
    """Return the result of `validate_occupancy` for a grid file."""
    if path.suffix.lower() == ".binvox":
        return read_binvox(path)
    with wrap_errors(path, ValueError, EOFError):
        # Mapping validates the header before anything is allocated, and never unpickles.
        return validate_occupancy(np.lib.format.open_memmap(path, "r"))


def validate_occupancy(values: np.ndarray) -> np.ndarray:
    """Return `values` as (N, N, N) booleans if all are 0 or 1, and else as float32 probabilities. Raise ValueError."""
    shape = values.shape
    values = values.squeeze()
    if values.ndim != 3 or len(set(values.shape)) != 1 or not 0 < len(values) <= MAX_BINVOX_RESOLUTION:
        raise ValueError(f"the array's shape is {shape}; expected (N, N, N) with N up to {MAX_BINVOX_RESOLUTION}")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"the array's dtype is {values.dtype}; expected booleans or probabilities")
    low = values.min()
    high = values.max()
    if not 0 <= low <= high <= 1:
        raise ValueError(f"the values range from {low:g} to {high:g}; expected booleans or probabilities from 0 to 1")
    is_binary = ((values == 0) | (values == 1)).all()
    return np.array(values, bool if is_binary else np.float32)
