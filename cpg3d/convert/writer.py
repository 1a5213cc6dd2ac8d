"""Write a dataset's files from staged shapes. The bytes do not depend on the number of workers."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpg3d.convert.assignment import AssignedShape, compute_block_size
from cpg3d.convert.merging import MergedShapes, SceneInput
from cpg3d.convert.records import resize_png
from cpg3d.geometry.camera import to_r2n2
from cpg3d.runtime.processes import map_in_processes
from cpg3d.storage.manifest import SPLITS, StoredFile, describe_files
from cpg3d.storage.reader import (
    SHAPES_FILE,
    SOURCE_INDEX_KEY,
    TEMPLATE_INDEX_FILE,
    VIEW_INDEX_FILE,
    get_template_tar_name,
)
from cpg3d.storage.tars import VIEW_INDEX_DTYPE, get_slot_view, write_tar
from cpg3d.storage.volumes import GRIDS_PER_SHARD, ZARR_STORE, create_grids, write_grids

VIEWS_PER_TEST_TAR = 4096
SCENE_VIEWS_PER_TEST_TAR = 1024
"""Lower than `VIEWS_PER_TEST_TAR`, because a view with a scene is several times larger."""


class IndexedShape(NamedTuple):
    shape_index: int
    shape: AssignedShape
    scene_input: SceneInput | None


class ViewReference(NamedTuple):
    indexed_shape: IndexedShape
    view_number: int
    """The view's position among those of its shape."""


class TarPlan(NamedTuple):
    """The contents of one tar of views, and of the template tar with the same file name."""

    tar_index: int
    name: str
    views: list[ViewReference]
    template_shapes: tuple[IndexedShape, ...]
    """The shapes that have templates. Empty except in the first tar of each block."""


class WrittenTar(NamedTuple):
    index_rows: np.ndarray
    """One row of `VIEW_INDEX_DTYPE` for each image in the tar."""
    files: dict[str, StoredFile]


class DataLayout(NamedTuple):
    """The values that all shapes of a dataset are written with."""

    classes: list[str]
    resolutions: list[int]
    image_size: int
    """Views of another size are resized to it."""
    has_scenes: bool
    """If set, templates are resized too, because they are then used without cropping, like the views."""


def write_data_files(
    root: Path, merged: MergedShapes, layout: DataLayout, workers: int | None
) -> tuple[list[str], dict[str, StoredFile]]:
    """Write the views, templates, grids and shape records under `root`.

    Return the names of the view tars, and the size and checksum of every file, for the manifest.
    """
    shapes = merged.shapes
    plans = _plan_tars(merged, SCENE_VIEWS_PER_TEST_TAR if layout.has_scenes else VIEWS_PER_TEST_TAR)
    written_tars = _write_views(root, plans, layout.image_size, workers)
    if any(plan.template_shapes for plan in plans):
        template_size = layout.image_size if layout.has_scenes else None
        written_tars += _write_templates(root, plans, len(shapes), template_size, workers)
    _write_grid_arrays(root, shapes, layout.resolutions, workers)
    (root / SHAPES_FILE).write_text(json.dumps([_build_shape_record(shape, layout.classes) for shape in shapes]))

    files: dict[str, StoredFile] = {}
    for tar in written_tars:
        files |= tar.files
    other_paths = [root / name for name in (SHAPES_FILE, VIEW_INDEX_FILE, TEMPLATE_INDEX_FILE, ZARR_STORE)]
    files |= describe_files(root, other_paths)
    return [plan.name for plan in plans], files


def _plan_tars(merged: MergedShapes, views_per_test_tar: int) -> list[TarPlan]:
    """Divide each split into blocks of consecutive shapes, and each block's views into tars."""
    shapes = merged.shapes
    view_count = sum(shape.staged.view_count for shape in shapes)
    test_block_size = max(1, views_per_test_tar * len(shapes) // view_count)
    plans: list[TarPlan] = []
    for split in SPLITS:
        split_shapes = [
            IndexedShape(index, shape, merged.scene_inputs[index])
            for index, shape in enumerate(shapes)
            if shape.split == split
        ]
        block_size = test_block_size if split == "test" else compute_block_size(shapes)
        first_tar_index = len(plans)
        for block in batched(split_shapes, block_size):
            template_shapes = tuple(item for item in block if item.shape.staged.has_templates)
            for slot, views in _group_views_by_slot(block, split).items():
                plan = TarPlan(
                    tar_index=len(plans),
                    name=f"shards/{split}-{len(plans) - first_tar_index:05d}.tar",
                    views=views,
                    template_shapes=template_shapes if slot == 0 else (),
                )
                plans.append(plan)
    return plans


def _group_views_by_slot(block: tuple[IndexedShape, ...], split: str) -> dict[int, list[ViewReference]]:
    """Return the views of each tar of `block`.

    A train or val tar has one view of each shape, which is what an epoch reads. A test block has a single tar.
    """
    views_by_slot = defaultdict(list)
    for indexed_shape in block:
        shape_index, shape, _ = indexed_shape
        view_count = shape.staged.view_count
        for slot in range(view_count):
            view_number = get_slot_view(slot, shape_index, view_count) if split == "train" else slot
            views_by_slot[0 if split == "test" else slot].append(ViewReference(indexed_shape, view_number))
    return views_by_slot


def _write_views(root: Path, plans: list[TarPlan], image_size: int, workers: int | None) -> list[WrittenTar]:
    """Write the view tars, and their index, which is sorted by shape and then by view number."""
    (root / "shards").mkdir(parents=True)
    written_tars = list(map_in_processes(partial(_write_view_tar, root, image_size), plans, workers, "writing tars"))
    shape_indices = [view.indexed_shape.shape_index for plan in plans for view in plan.views]
    view_numbers = [view.view_number for plan in plans for view in plan.views]
    order = np.lexsort((view_numbers, shape_indices))
    np.save(root / VIEW_INDEX_FILE, np.concatenate([tar.index_rows for tar in written_tars])[order])
    return written_tars


def _write_view_tar(root: Path, image_size: int, plan: TarPlan) -> WrittenTar:
    path = root / plan.name
    index_rows = write_tar(path, plan.tar_index, _iter_view_samples(plan.views, image_size))
    return WrittenTar(index_rows, describe_files(root, [path]))


def _iter_view_samples(views: list[ViewReference], image_size: int) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield the PNG and the JSON record of each view."""
    for (shape_index, shape, scene_input), view_number in views:
        png, camera = shape.staged.read_view(view_number)
        if scene_input is not None and camera is not None and view_number >= shape.staged.photo_count:
            png, camera = scene_input.compositor.composite_view(png, camera, scene_input.shape, view_number)
        record = {
            "shape": shape_index,
            "id": shape.id,
            "class": shape.category,
            "split": shape.split,
            "view": view_number,
            "camera": None if camera is None else to_r2n2(camera, shape.staged.box_diagonal),
            "matrix": None if camera is None else camera.tolist(),
            "tags": shape.staged.tags[view_number] if shape.staged.tags else [],
        }
        yield resize_png(png, image_size), record


def _write_templates(
    root: Path, plans: list[TarPlan], shape_count: int, image_size: int | None, workers: int | None
) -> list[WrittenTar]:
    """Write a template tar for each block, and their index. A shape without templates has a row of zeros."""
    (root / TEMPLATE_INDEX_FILE).parent.mkdir()
    plans = [plan for plan in plans if plan.template_shapes]
    write_tar_of_plan = partial(_write_template_tar, root, image_size)
    written_tars = list(map_in_processes(write_tar_of_plan, plans, workers, "writing templates"))
    template_index = np.zeros(shape_count, VIEW_INDEX_DTYPE)
    for plan, tar in zip(plans, written_tars, strict=True):
        template_index[[item.shape_index for item in plan.template_shapes]] = tar.index_rows
    np.save(root / TEMPLATE_INDEX_FILE, template_index)
    return written_tars


def _write_template_tar(root: Path, image_size: int | None, plan: TarPlan) -> WrittenTar:
    path = root / get_template_tar_name(plan.name)
    samples = (
        (resize_png(shape.staged.read_templates(), image_size), {"shape": shape_index, "view": 0, "matrix": None})
        for shape_index, shape, _ in plan.template_shapes
    )
    index_rows = write_tar(path, plan.tar_index, samples)
    return WrittenTar(index_rows, describe_files(root, [path]))


def _write_grid_arrays(root: Path, shapes: list[AssignedShape], resolutions: list[int], workers: int | None) -> None:
    """Write a Zarr array for each resolution. Each shard is written by exactly one worker."""
    create_grids(root, resolutions, len(shapes))
    shards = [(start, shapes[start : start + GRIDS_PER_SHARD]) for start in range(0, len(shapes), GRIDS_PER_SHARD)]
    list(map_in_processes(partial(_write_grid_shard, root, resolutions), shards, workers, "writing grids"))


def _write_grid_shard(root: Path, resolutions: list[int], shard: tuple[int, list[AssignedShape]]) -> None:
    start_index, shapes = shard
    for resolution in resolutions:
        packed_grids = np.stack([shape.staged.read_grid(resolution) for shape in shapes])
        write_grids(root, resolution, start_index, packed_grids)


def _build_shape_record(shape: AssignedShape, classes: list[str]) -> dict[str, Any]:
    record = {
        "id": shape.id,
        "label": classes.index(shape.category),
        "split": shape.split,
        "views": shape.staged.view_count,
        "tags": shape.staged.tags,
        "group": shape.duplicate_group,
        **shape.staged.origin,
    }
    if shape.source_index:
        record[SOURCE_INDEX_KEY] = shape.source_index
    return record
