"""A directory of voxel grids that have no images. Views are rendered from each grid's smoothed surface."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cpg3d.config.convert import ConvertConfig
from cpg3d.config.schema import PRIOR_RESOLUTION, RESOLUTIONS
from cpg3d.convert.axes import Axes, AxisResolver
from cpg3d.convert.mesh_conversion import DEFAULT_VIEW_COUNT, render_views
from cpg3d.convert.records import LoadedShape, ShapeEntry
from cpg3d.convert.sources.mesh_discovery import find_input_files, find_with_unreadable_entries
from cpg3d.convert.sources.mesh_layout import (
    MeshIndex,
    collect_listed_names,
    index_listed_layout,
    index_object_files,
    normalize_name,
)
from cpg3d.convert.splits import SplitEntry, compute_seeded_hash, read_split_file
from cpg3d.errors import UserError
from cpg3d.formats.input_errors import raise_if_resource_error
from cpg3d.formats.meshes.files import DEFAULT_COLOUR
from cpg3d.formats.voxels import GRID_SUFFIXES, read_grid_file, read_grid_resolution
from cpg3d.geometry.camera import rotate_grid
from cpg3d.geometry.grids import find_bounding_box, max_pool_grid
from cpg3d.geometry.surface import extract_smoothed_surface
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.storage.shapenet import MODEL_ID, SYNSETS, resolve_class_name

logger = get_logger(__name__)

GRID_AXES = Axes(up="+y", front="+x")
"""World space, which is the frame of ShapeNetVox32 and of the grids that cpg3d exports."""
GENERIC_STEM = "model"
"""A grid file with this name is identified by its directory."""
FRAMING_SAMPLE_SIZE = 16
MAX_CENTRE_OFFSET = 0.08
"""The distance, along any axis, of a centred shape's bounding box from the origin, as a fraction of the grid's edge."""


def list_entries(config: ConvertConfig) -> list[ShapeEntry]:
    root = config.input_directory
    paths, entries = find_with_unreadable_entries(root, partial(find_input_files, root, GRID_SUFFIXES, "voxel grids"))
    paths_by_alias = _build_aliases(root, paths)
    if config.split:
        split_entries = read_split_file(config.split)
        listed_names = collect_listed_names(split_entries)
        top_names = {alias.relative_to(root).parts[0] for alias in paths_by_alias}
        listed_names |= {name for name in top_names if resolve_class_name(name, listed_names) in listed_names}
        files = index_listed_layout(root, list(paths_by_alias), listed_names)
    else:
        files = index_object_files(root, list(paths_by_alias))
        split_entries = [
            SplitEntry(class_directory, SYNSETS.get(class_directory, class_directory), shape_id, file.split)
            for (class_directory, shape_id), file in files.items()
        ]
    class_directories = {class_directory for class_directory, _ in files}
    id_counts = Counter(split_entry.id for split_entry in split_entries)
    axis_resolver = AxisResolver(config, {split_entry.category for split_entry in split_entries})

    for split_entry in split_entries:
        class_directory, category, shape_id, split = split_entry
        # Equal names in different classes are different shapes, so they need independent splits and cameras.
        is_id_unique = id_counts[shape_id] == 1 or MODEL_ID.fullmatch(shape_id)
        seed = compute_seeded_hash(config.seed, shape_id if is_id_unique else f"{class_directory}/{shape_id}")
        if alias := _find_alias(split_entry, files, class_directories):
            path = paths_by_alias[alias]
            axes = axis_resolver.resolve_axes(category, GRID_AXES)
            load = partial(_load_shape, path, axes, config, seed)
        else:
            path = root / class_directory / shape_id
            axes = None
            load = partial(_raise_missing_grid, path)
        entries.append(ShapeEntry(category, shape_id, split, load, [path], class_directory, seed, axes))

    if unlisted_paths := set(paths) - {entry.inputs[0] for entry in entries}:
        logger.info(f"skipped {len(unlisted_paths)} grids not listed in {config.split}, such as {min(unlisted_paths)}")
    _warn_about_uncentred_grids(entries)
    return entries


def detect_resolutions(entries: Sequence[ShapeEntry]) -> tuple[int, ...]:
    """Return the members of `RESOLUTIONS` that all valid grids of `entries` can provide. Warn if the grids differ."""
    paths_by_resolution = defaultdict(list)
    for path, resolution in _iter_valid_files(entries, read_grid_resolution):
        paths_by_resolution[min(resolution, max(RESOLUTIONS))].append(path)
    min_resolution = min(paths_by_resolution, default=PRIOR_RESOLUTION)
    if len(paths_by_resolution) > 1:
        coarse_paths = paths_by_resolution[min_resolution]
        emit_warning(
            f"{len(coarse_paths)} grids, such as {coarse_paths[0]}, are only {min_resolution}^3, so no higher "
            f"resolution is stored. With --resolutions {max(paths_by_resolution)}, coarser grids are rejected instead"
        )
    return tuple(resolution for resolution in RESOLUTIONS if resolution <= min_resolution)


def _build_aliases(root: Path, paths: Sequence[Path]) -> dict[Path, Path]:
    """Return `paths` by a path whose stem names the shape: `ID.binvox` for an `ID/model.binvox` without siblings."""
    shared_directories = {path.parent for path in paths if path.stem != GENERIC_STEM} | {root}
    paths_by_alias: dict[Path, Path] = {}
    for path in paths:
        alias = path if path.parent in shared_directories else Path(f"{path.parent}{path.suffix}")
        if alias in paths_by_alias:
            raise UserError(f"{paths_by_alias[alias]} and {path} would have the same id; rename one")
        paths_by_alias[alias] = path
    return paths_by_alias


def _find_alias(split_entry: SplitEntry, files: MeshIndex, class_directories: set[str]) -> Path | None:
    """Search the entry's class directory, which may have its name or its synset id, and then the root."""
    class_directory = resolve_class_name(normalize_name(split_entry.class_directory), class_directories)
    shape_id = normalize_name(split_entry.id)
    file = files.get((class_directory, shape_id)) or files.get(("", shape_id))
    return file.path if file else None


def _iter_valid_files[T](entries: Sequence[ShapeEntry], read: Callable[[Path], T]) -> Iterator[tuple[Path, T]]:
    """Yield each entry's path and the result of `read`. Invalid files are skipped, since staging reports them."""
    for entry in entries:
        try:
            yield entry.inputs[0], read(entry.inputs[0])
        except UserError as error:
            raise_if_resource_error(error)


def _warn_about_uncentred_grids(entries: list[ShapeEntry]) -> None:
    """Mirroring and retrieval assume centred shapes, whereas the binvox program aligns them with a corner."""
    entries = [entry for entry in entries if entry.axes]
    sample = list(_iter_valid_files(entries[:: 1 + len(entries) // FRAMING_SAMPLE_SIZE], read_grid_file))
    uncentred_paths = []
    for path, grid in sample:
        centre = np.array([extent.start + extent.stop for extent in find_bounding_box(grid)]) / (2 * len(grid))
        if np.abs(centre - 0.5).max() > MAX_CENTRE_OFFSET:
            uncentred_paths.append(path)
    if len(uncentred_paths) > len(sample) / 2:
        emit_warning(
            f"{len(uncentred_paths)} of {len(sample)} sampled shapes, such as {uncentred_paths[0]}, are not centred in "
            "their grids. Mirroring and retrieval assume that they are; centre them, as `binvox -cb` does"
        )


def _raise_missing_grid(expected_path: Path) -> LoadedShape:
    raise UserError(f"{expected_path}: no grid file has this name; expected ID.binvox, ID.npy or ID/model.binvox")


def _load_shape(path: Path, axes: Axes, config: ConvertConfig, seed: int) -> LoadedShape:
    """Return the grid at each resolution up to its own, and views of the finest of those."""
    grid = read_grid_file(path)
    required_resolution = max(config.stored_resolutions)
    if len(grid) < required_resolution:
        raise UserError(f"{path}: the grid is {len(grid)}^3, and is never upsampled to {required_resolution}^3")
    grid = np.ascontiguousarray(rotate_grid(max_pool_grid(grid, max(RESOLUTIONS)), axes.rotation))
    grids = {resolution: max_pool_grid(grid, resolution) for resolution in RESOLUTIONS if resolution <= len(grid)}
    views = render_views(
        extract_smoothed_surface(grid, DEFAULT_COLOUR),
        grids[PRIOR_RESOLUTION],
        view_count=config.views or DEFAULT_VIEW_COUNT,
        has_photo_style=config.has_photo_style,
        rng=np.random.default_rng(seed),
    )
    if not any(view.object_fill for view in views):
        raise UserError(f"{path}: all views are blank, because the shape is small and far from the grid's centre")
    return LoadedShape(grids, views)
