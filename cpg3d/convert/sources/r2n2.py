"""3D-R2N2's renderings and 32^3 voxelizations of ShapeNet."""

from functools import partial
from pathlib import Path

import numpy as np

from cpg3d.config.convert import ConvertConfig
from cpg3d.convert.mesh_conversion import build_r2n2_cameras
from cpg3d.convert.records import EncodedView, LoadedShape, ShapeEntry
from cpg3d.convert.sources.high_resolution import (
    R2N2_RESOLUTION,
    HighResolutionFile,
    check_axes,
    find_high_resolution_file,
)
from cpg3d.convert.splits import SplitEntry, read_split_file
from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.discovery import ARCHIVE_SUFFIXES, IGNORED_PREFIXES
from cpg3d.formats.images import convert_mode, open_image
from cpg3d.formats.voxels import read_binvox
from cpg3d.runtime.logging import emit_warning
from cpg3d.storage.shapenet import SYNSETS

RENDERINGS_DIRECTORY = "ShapeNetRendering"
VOXELS_DIRECTORY = "ShapeNetVox32"
CAMERAS_FILE = "rendering_metadata.txt"
MAX_IMAGE_SIZE = 1024


def list_entries(config: ConvertConfig) -> list[ShapeEntry]:
    root = config.input_directory
    for name in (RENDERINGS_DIRECTORY, VOXELS_DIRECTORY):
        if not (root / name).is_dir():
            raise UserError(
                f"{root / name}: no such directory; ROOT must contain {RENDERINGS_DIRECTORY} and {VOXELS_DIRECTORY}"
            )
    if config.stored_resolutions != [R2N2_RESOLUTION] and not config.finer:
        raise UserError(f"{root}: these grids are 32^3, and targets are never upsampled; pass --finer with the meshes")

    entries: list[ShapeEntry] = []
    if config.split:
        split_entries = read_split_file(config.split)
    else:
        split_entries, entries = _scan_directories(root)
    file_pairs = []
    for class_directory, category, shape_id, split in split_entries:
        rendering_directory = root / RENDERINGS_DIRECTORY / class_directory / shape_id / "rendering"
        binvox_path = root / VOXELS_DIRECTORY / class_directory / shape_id / "model.binvox"
        inputs = [rendering_directory, binvox_path]
        high_resolution_file = None
        if config.finer:
            high_resolution_file = find_high_resolution_file(config.finer, class_directory, shape_id)
            inputs = [rendering_directory, high_resolution_file.path, binvox_path]
            if high_resolution_file.path.exists():
                file_pairs.append((high_resolution_file, binvox_path))
        load = partial(
            _load_shape, rendering_directory, binvox_path, high_resolution_file, config.stored_resolutions, config.views
        )
        entries.append(ShapeEntry(category, shape_id, split, load, inputs=inputs, class_directory=class_directory))
    check_axes(file_pairs)
    return entries


def read_cameras(rendering_directory: Path, grid: np.ndarray) -> list[np.ndarray]:
    """Return the (3, 4) camera matrix of each view, or an empty list if the directory has no `CAMERAS_FILE`.

    `grid` is the shape's boolean 32^3 grid.
    """
    path = rendering_directory / CAMERAS_FILE
    if not path.exists():
        return []
    with wrap_errors(path, ValueError):
        viewpoints = []
        for line in path.read_text("utf-8-sig").splitlines():
            if line.strip():
                azimuth, elevation, _roll, distance_ratio = map(float, line.split()[:4])
                viewpoints.append((azimuth, elevation, distance_ratio))
        return build_r2n2_cameras(viewpoints, grid)


def read_view(path: Path, camera: np.ndarray | None) -> EncodedView:
    """Read a rendered view. An RGBA PNG keeps its bytes, and any other image is converted to one."""
    with open_image(path) as image:
        if image.width != image.height or image.width > MAX_IMAGE_SIZE:
            raise ValueError(
                f"the image is {image.width}x{image.height}; expected a square of at most {MAX_IMAGE_SIZE} pixels"
            )
        if image.format == "PNG" and image.mode == "RGBA":
            return EncodedView.from_image(image, camera, png=path.read_bytes())
        return EncodedView.from_image(convert_mode(image, "RGBA"), camera)


def _scan_directories(root: Path) -> tuple[list[SplitEntry], list[ShapeEntry]]:
    """Return the shapes under `root`, and an entry for each class directory that cannot be listed.

    Both trees are scanned, so that a shape that lacks its views or its grid is reported as rejected.
    """
    shape_keys = set()
    unreadable_entries = []
    for tree_name in (RENDERINGS_DIRECTORY, VOXELS_DIRECTORY):
        for directory in sorted((root / tree_name).iterdir()):
            synset = directory.name
            if synset.startswith(IGNORED_PREFIXES):
                continue
            if directory.is_file():
                if directory.suffix.lower() in ARCHIVE_SUFFIXES:
                    emit_warning(f"skipped the archive {directory}; extract it to read its shapes")
                continue
            try:
                ids = [path.name for path in directory.iterdir() if not path.name.startswith(".") and path.is_dir()]
            except OSError as error:
                category = SYNSETS.get(synset, synset)
                cause = str(error.strerror)
                unreadable_entries.append(ShapeEntry.from_unreadable_directory(category, directory, cause))
            else:
                shape_keys |= {(synset, shape_id) for shape_id in ids}
    split_entries = [
        SplitEntry(class_directory=synset, category=SYNSETS.get(synset, synset), id=shape_id, split=None)
        for synset, shape_id in sorted(shape_keys)
    ]
    return split_entries, unreadable_entries


def _load_shape(
    rendering_directory: Path,
    binvox_path: Path,
    high_resolution_file: HighResolutionFile | None,
    resolutions: list[int],
    max_views: int | None,
) -> LoadedShape:
    grid = read_binvox(binvox_path)
    if len(grid) != R2N2_RESOLUTION:
        raise UserError(f"{binvox_path}: the grid is {len(grid)}^3; expected {R2N2_RESOLUTION}^3")
    grids = high_resolution_file.load_grids(resolutions, grid) if high_resolution_file else {}
    # The benchmark's own grid is always the target at 32^3.
    grids[R2N2_RESOLUTION] = grid
    return LoadedShape(grids, _read_views(rendering_directory, max_views, grid))


def _read_views(rendering_directory: Path, max_views: int | None, grid: np.ndarray) -> list[EncodedView]:
    with wrap_errors(rendering_directory):
        paths_by_number = {
            int(path.stem): path
            for path in rendering_directory.iterdir()
            if path.stem.isdecimal() and path.suffix.lower() == ".png"
        }
    cameras = read_cameras(rendering_directory, grid)
    view_count = max(len(cameras), max(paths_by_number, default=0) + 1)
    views = []
    for view_number in range(view_count)[:max_views]:
        # A missing number is an error, because "the first N views" must select the same files for every shape.
        path = paths_by_number.get(view_number, rendering_directory / f"{view_number:02d}.png")
        camera = cameras[view_number] if view_number < len(cameras) else None
        views.append(read_view(path, camera))
    return views
