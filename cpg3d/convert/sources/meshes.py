"""A directory of mesh files, optionally with a subdirectory for each class."""

import hashlib
import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cpg3d.config.convert import ConvertConfig
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.axes import Axes, AxisResolver, get_format_axes
from cpg3d.convert.mesh_conversion import DEFAULT_VIEW_COUNT, convert_mesh
from cpg3d.convert.records import LoadedShape, ShapeEntry, encode_png
from cpg3d.convert.sources.mesh_discovery import find_mesh_files, find_with_unreadable_entries, select_object_meshes
from cpg3d.convert.sources.mesh_layout import (
    MeshIndex,
    collect_listed_names,
    index_inferred_layout,
    index_listed_layout,
    normalize_name,
)
from cpg3d.convert.splits import SplitEntry, compute_seeded_hash, read_split_file
from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.mesh import Mesh
from cpg3d.rendering.templates import render_templates
from cpg3d.runtime.logging import get_logger
from cpg3d.storage.shapenet import get_global_id

logger = get_logger(__name__)

MIN_VOXEL_COUNT = 24
"""At 32^3. A connected shape spans the grid, so it occupies at least 32 voxels."""
MIN_PIXEL_COUNT = 8
"""At least one view must have this much opaque area."""


def list_entries(config: ConvertConfig) -> list[ShapeEntry]:
    root = config.input_directory
    mesh_paths, entries = find_with_unreadable_entries(root, partial(find_mesh_files, root))
    if config.split:
        split_entries = read_split_file(config.split)
        files = index_listed_layout(root, mesh_paths, collect_listed_names(split_entries))
    else:
        files = index_inferred_layout(root, mesh_paths)
        split_entries = _build_split_entries(files)
    id_counts = Counter(split_entry.id for split_entry in split_entries)
    paths_by_directory = _group_paths_by_directory(files)
    axis_resolver = AxisResolver(config, {split_entry.category for split_entry in split_entries})

    for split_entry in split_entries:
        class_directory, category, shape_id, split = split_entry
        expected_path = root / class_directory / shape_id
        matching_paths = _find_matching_paths(root, split_entry, files, paths_by_directory)
        # Equal names in different classes are different shapes, so they need independent splits and cameras.
        is_id_unique = id_counts[shape_id] == 1 or get_global_id(config.source, shape_id) is not None
        seed = compute_seeded_hash(config.seed, shape_id if is_id_unique else f"{class_directory}/{shape_id}")
        axes = None
        if len(matching_paths) == 1:
            axes = axis_resolver.resolve_axes(category, get_format_axes(matching_paths[0]))
        entry = ShapeEntry(
            category=category,
            id=shape_id,
            split=split,
            load=partial(_load_shape, expected_path, matching_paths, axes, config, seed),
            inputs=matching_paths or [expected_path],
            class_directory=class_directory,
            seed=seed,
            axes=axes,
        )
        entries.append(entry)

    unlisted_paths = {file.path for file in files.values()} - {path for entry in entries for path in entry.inputs}
    if unlisted_paths:
        logger.info(f"skipped {len(unlisted_paths)} meshes not listed in {config.split}, such as {min(unlisted_paths)}")
    return entries


def describe_mesh_origin(mesh: Mesh, path: Path, root: Path) -> dict[str, Any]:
    """Return the record of a mesh that has not been normalized.

    `source` is `path` relative to `root`, `size` is [width, height, depth] in the file's units, and `digest` changes
    with the mesh's geometry, colours and orientation.
    """
    # Adding 0 converts -0.0 to 0.0, so that equal coordinates have equal bytes.
    vertices = mesh.vertices.astype(np.float32) + 0
    digest = hashlib.sha256()
    for array in (vertices, mesh.faces, mesh.colours.astype(np.float32), *mesh.textures):
        digest.update(np.ascontiguousarray(array).data)
    depth, height, width = np.ptp(mesh.vertices, axis=0)
    return {
        "source": normalize_name(path.relative_to(root).as_posix()),
        "size": [float(f"{extent:.6g}") for extent in (width, height, depth)],
        "digest": digest.hexdigest()[:16],
    }


def check_visibility(path: Path, grid: np.ndarray, views: Iterable[Image.Image | np.ndarray]) -> None:
    """Raise `UserError` for the mesh at `path` if its 32^3 `grid`, or each of its RGBA `views`, is nearly empty."""
    voxel_count = np.count_nonzero(grid)
    if voxel_count < MIN_VOXEL_COUNT:
        raise UserError(
            f"{path}: the grid is nearly empty ({voxel_count} voxels; the minimum is {MIN_VOXEL_COUNT}), "
            "because the mesh's components are small and far apart"
        )
    if not any(np.asarray(view)[..., 3].sum() >= 255 * MIN_PIXEL_COUNT for view in views):
        raise UserError(f"{path}: all views are blank (under {MIN_PIXEL_COUNT} pixels), because the mesh is too thin")


def _build_split_entries(files: MeshIndex) -> list[SplitEntry]:
    """Return an entry for every file, for a conversion without a split file."""
    split_entries = [
        SplitEntry(class_directory=class_directory, category=class_directory, id=shape_id, split=file.split)
        for (class_directory, shape_id), file in files.items()
    ]
    unassigned_count = sum(split_entry.split is None for split_entry in split_entries)
    if 0 < unassigned_count < len(split_entries):
        logger.info(
            f"{unassigned_count} meshes are outside the train, val and test directories; a hash of the id splits them"
        )
    return split_entries


def _group_paths_by_directory(files: MeshIndex) -> dict[tuple[str, str], list[Path]]:
    """Return the meshes under each directory, keyed like `files`. In ShapeNetCore, a shape's id names a directory."""
    paths_by_directory = defaultdict(list)
    for (class_directory, shape_id), file in files.items():
        for parent in Path(shape_id).parents[:-1]:
            paths_by_directory[class_directory, parent.as_posix()].append(file.path)
        paths_by_directory["", class_directory].append(file.path)
    return paths_by_directory


def _find_matching_paths(
    root: Path,
    split_entry: SplitEntry,
    files: MeshIndex,
    paths_by_directory: dict[tuple[str, str], list[Path]],
) -> list[Path]:
    """Return the file that the entry's id names, or else the object meshes in the directory that it names.

    Both are searched for in the entry's class directory first, and then in the root.
    """
    shape_id = normalize_name(split_entry.id)
    keys = [(normalize_name(split_entry.class_directory), shape_id), ("", shape_id)]
    for key in keys:
        if key in files:
            return [files[key].path]
    for key in keys:
        if key in paths_by_directory:
            return select_object_meshes(root, paths_by_directory[key])
    return []


def _load_shape(
    expected_path: Path, matching_paths: list[Path], axes: Axes | None, config: ConvertConfig, seed: int
) -> LoadedShape:
    if not matching_paths:
        raise UserError(f"{expected_path}: no mesh file has this name")
    if len(matching_paths) > 1:
        raise UserError(
            f"{expected_path}: the directory contains {len(matching_paths)} meshes; the split file must name one"
        )
    assert axes
    files = MeshFiles(matching_paths[0], config.input_directory)
    mesh = read_mesh(files, axes.rotation)
    shape = convert_mesh(
        mesh,
        resolutions=config.stored_resolutions,
        view_count=config.views or DEFAULT_VIEW_COUNT,
        has_photo_style=config.has_photo_style,
        rng=np.random.default_rng(seed),
    )
    images = (Image.open(io.BytesIO(view.png)) for view in shape.views)
    check_visibility(files.path, shape.grids[PRIOR_RESOLUTION], images)
    origin = describe_mesh_origin(mesh, files.path, config.input_directory)
    templates_png = None
    if config.templates:
        stacked_templates = np.concatenate(render_templates(mesh.fit_to_unit_cube()))
        templates_png = encode_png(Image.fromarray(stacked_templates))
    return replace(
        shape,
        dependencies=list(files.probed_paths),
        missing_textures=[f"{files.path}: {name}" for name in files.missing_names],
        origin=origin,
        templates=templates_png,
    )
