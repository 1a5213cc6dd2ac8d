"""OGN's ShapeNet cars: octrees at 64^3 and 128^3, with 3D-R2N2's views."""

import re
from functools import partial
from pathlib import Path

from cpg3d.config.convert import ConvertConfig
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.records import LoadedShape, ShapeEntry
from cpg3d.convert.sources.r2n2 import RENDERINGS_DIRECTORY, read_cameras, read_view
from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.voxels import read_octree
from cpg3d.geometry.grids import max_pool_grid

CARS_DIRECTORY = "shapenet_cars"
OGN_URL = "https://github.com/lmb-freiburg/ogn"
CAR_SYNSET = "02958343"
MIN_OCTREE_RESOLUTION = 64
LIST_FILES = {
    "test": "shapenet_cars_rendered_new_test.txt",
    "val": "shapenet_cars_rendered_new_validation.txt",
    "train": "shapenet_cars_rendered_new_train.txt",
}
"""In order of precedence: a car in several lists gets the first split, so that no test car leaks into training."""
LIST_LINE_PATTERN = re.compile(
    rf"(?:.*/)?{CAR_SYNSET}/(?P<shape_id>[\w-]+)/rendering/(?P<view_number>\d+)\.png\s+(?P<octree_number>\d+)"
)


def list_entries(config: ConvertConfig) -> list[ShapeEntry]:
    root = config.input_directory
    cars_directory = root / CARS_DIRECTORY if (root / CARS_DIRECTORY).is_dir() else root
    renderings_root = (config.renderings or root / RENDERINGS_DIRECTORY) / CAR_SYNSET
    if not renderings_root.is_dir():
        raise UserError(
            f"{renderings_root}: no such directory; pass the path of {RENDERINGS_DIRECTORY} as --renderings"
        )
    resolutions = config.stored_resolutions
    # There are no octrees at 32^3, so that grid is pooled from the smallest octree.
    octree_resolutions = [resolution for resolution in resolutions if resolution >= MIN_OCTREE_RESOLUTION]
    octree_resolutions = octree_resolutions or [MIN_OCTREE_RESOLUTION]

    entries: dict[str, ShapeEntry] = {}
    for split, file_name in LIST_FILES.items():
        list_path = root / file_name if (root / file_name).exists() else cars_directory / file_name
        if not list_path.exists():
            raise UserError(
                f"{root}: {file_name} is missing. OGN's three lists (train, validation and test) define the split, "
                f"and pair each view with an octree. Get them from OGN's authors ({OGN_URL}), "
                f"and put them in ROOT or ROOT/{CARS_DIRECTORY}"
            )
        for (shape_id, octree_number), view_numbers in _read_list_file(list_path).items():
            if shape_id in entries:
                continue
            octree_paths = {
                resolution: cars_directory / f"{resolution}_l4/{octree_number:04d}.ot"
                for resolution in octree_resolutions
            }
            rendering_directory = renderings_root / shape_id / "rendering"
            entries[shape_id] = ShapeEntry(
                category="car",
                id=shape_id,
                split=split,
                load=partial(_load_shape, rendering_directory, sorted(view_numbers), octree_paths, resolutions),
                inputs=[rendering_directory, *octree_paths.values()],
            )
    return list(entries.values())


def _read_list_file(path: Path) -> dict[tuple[str, int], set[int]]:
    """Return the view numbers of each (shape id, octree number)."""
    view_numbers: dict[tuple[str, int], set[int]] = {}
    with wrap_errors(path, ValueError):
        for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), start=1):
            if not line.strip():
                continue
            match = LIST_LINE_PATTERN.fullmatch(line.strip().replace("\\", "/"))
            if match is None:
                raise ValueError(f"line {line_number} is not `.../{CAR_SYNSET}/ID/rendering/NN.png NUMBER`")
            key = (match["shape_id"], int(match["octree_number"]))
            view_numbers.setdefault(key, set()).add(int(match["view_number"]))
    return view_numbers


def _load_shape(
    rendering_directory: Path, view_numbers: list[int], octree_paths: dict[int, Path], resolutions: list[int]
) -> LoadedShape:
    grids = {resolution: read_octree(path, resolution) for resolution, path in octree_paths.items()}
    grids[PRIOR_RESOLUTION] = max_pool_grid(grids[min(grids)], PRIOR_RESOLUTION)
    cameras = dict(enumerate(read_cameras(rendering_directory, grids[PRIOR_RESOLUTION])))
    views = [read_view(rendering_directory / f"{number:02d}.png", cameras.get(number)) for number in view_numbers]
    return LoadedShape({resolution: grids[resolution] for resolution in resolutions}, views)
