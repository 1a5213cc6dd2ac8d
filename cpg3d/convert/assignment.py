"""Assign each staged shape its split, class, near-duplicate group and position in the dataset."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from cpg3d.config.convert import ConvertConfig
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.records import ShapeEntry
from cpg3d.convert.splits import compute_seeded_hash, get_split_for_hash
from cpg3d.convert.staging import StagedShape
from cpg3d.geometry.duplicates import group_duplicates
from cpg3d.geometry.grids import unpack_grids
from cpg3d.storage.manifest import SPLITS
from cpg3d.storage.shapenet import get_global_id

VAL_FRACTION = 1 / 8
"""The fraction of train that becomes val if the input has no val directory. The hash split has the same ratio."""

CLUSTER_PREFIX = "cluster "
"""The start of the name of a class that k-means assigned."""
MAX_CLUSTER_COUNT = 16
MAX_KMEANS_BATCH_SIZE = 20_000
"""The maximum number of shapes that k-means fits on, or predicts in one call."""
CLUSTER_RESOLUTION = 8
"""Shapes are clustered by their occupancy at this resolution."""
CLUSTER_CELL_SIZE = PRIOR_RESOLUTION // CLUSTER_RESOLUTION

TARGET_BLOCK_COUNT = 64
"""The train split is divided into about this many blocks, so that several nodes can read different ones."""
MIN_BLOCK_SIZE = 16
"""In shapes. With smaller blocks, the latency of each request would dominate the download of a tar."""
MAX_BLOCK_SIZE = 1024


class AssignedShape(NamedTuple):
    split: str
    category: str
    id: str
    staged: StagedShape
    is_split_explicit: bool
    """Whether the input specifies the shape's split."""
    duplicate_group: int = 0
    """Equal for shapes that are near-duplicates."""
    source_index: int = 0
    """The index in `Manifest.sources`."""


class Rejection(NamedTuple):
    """A shape or view that could not be converted. The fields are the keys in `rejects.json`."""

    split: str
    category: str
    id: str
    cause: str


def assign_splits(
    entries: list[ShapeEntry], results: list[StagedShape | str], config: ConvertConfig
) -> tuple[list[AssignedShape], list[Rejection]]:
    """Return the shapes in dataset order, and the rejected shapes and views.

    `results` has the result of `stage_entry` for each of `entries`.
    """
    shapes, rejections = _partition_results(entries, results, config)
    if not shapes:
        return shapes, rejections
    shapes = _unify_group_splits(_assign_duplicate_groups(shapes, config.source))
    if needs_val_split(entries, config):
        shapes = _hold_out_val_split(shapes, config.seed)
    if _is_layout_inferred(config):
        shapes = _assign_missing_classes(shapes, config.seed)
    return [shapes[index] for index in compute_shape_order(shapes, config.seed)], rejections


def has_explicit_splits(entries: list[ShapeEntry]) -> bool:
    """Return whether the input specifies the split of any shape."""
    return any(entry.split in SPLITS for entry in entries)


def needs_val_split(entries: list[ShapeEntry], config: ConvertConfig) -> bool:
    """Return whether the input has `train` directories but no `val` directory, as ModelNet does."""
    splits = {entry.split for entry in entries}
    return _is_layout_inferred(config) and "train" in splits and "val" not in splits


def _is_layout_inferred(config: ConvertConfig) -> bool:
    return config.source in ("meshes", "voxels") and not config.split


def compute_block_size(shapes: list[AssignedShape]) -> int:
    """Return the number of shapes in a block, the consecutive shapes whose views are stored in the same tars."""
    block_size = _count_train_shapes(shapes) // TARGET_BLOCK_COUNT
    return min(max(MIN_BLOCK_SIZE, block_size), MAX_BLOCK_SIZE)


def read_prior_grids(shapes: list[AssignedShape]) -> np.ndarray:
    """Return the packed grids at PRIOR_RESOLUTION, (shapes, 32, 32, 4)."""
    packed_grid_dtype = np.dtype((np.uint8, (PRIOR_RESOLUTION, PRIOR_RESOLUTION, PRIOR_RESOLUTION // 8)))
    return np.fromiter((shape.staged.read_grid(PRIOR_RESOLUTION) for shape in shapes), packed_grid_dtype, len(shapes))


def _count_train_shapes(shapes: list[AssignedShape]) -> int:
    return sum(shape.split == "train" for shape in shapes)


def _partition_results(
    entries: list[ShapeEntry], results: list[StagedShape | str], config: ConvertConfig
) -> tuple[list[AssignedShape], list[Rejection]]:
    """Separate shapes from errors. A shape is also rejected if its image size is not the most common one."""
    size_counts = Counter(result.image_size for result in results if isinstance(result, StagedShape))
    expected_size = max(size_counts, key=size_counts.__getitem__, default=0)
    shapes = []
    rejections: list[Rejection] = []
    for entry, result in zip(entries, results, strict=True):
        hash_value = entry.seed or compute_seeded_hash(config.seed, entry.id)
        split = entry.split or get_split_for_hash(hash_value, config.held_out)
        if isinstance(result, str):
            causes = [result]
        elif result.image_size != expected_size:
            causes = [f"{entry.inputs[0]}: views of {result.image_size} pixels; the other shapes have {expected_size}"]
        else:
            shapes.append(AssignedShape(split, entry.category, entry.id, result, entry.split is not None))
            causes = result.view_errors
        rejections.extend(Rejection(split, entry.category, entry.id, cause) for cause in causes)
    return shapes, rejections


def _assign_duplicate_groups(shapes: list[AssignedShape], source: str) -> list[AssignedShape]:
    """Set each shape's `duplicate_group` to the index of the group's first shape."""
    global_ids = [get_global_id(source, shape.id) for shape in shapes]
    first_indices = group_duplicates(global_ids, read_prior_grids(shapes)).tolist()
    return [shape._replace(duplicate_group=index) for shape, index in zip(shapes, first_indices, strict=True)]


def _collect_groups(shapes: list[AssignedShape]) -> dict[int, list[AssignedShape]]:
    groups = defaultdict(list)
    for shape in shapes:
        groups[shape.duplicate_group].append(shape)
    return groups


def _unify_group_splits(shapes: list[AssignedShape]) -> list[AssignedShape]:
    """Give each shape without an explicit split the split of its near-duplicate group.

    That is the last of train, val and test that the input specifies for a member, or else the first member's split.
    """
    group_splits = {}
    for group, members in _collect_groups(shapes).items():
        explicit_splits = [shape.split for shape in members if shape.is_split_explicit]
        group_splits[group] = max(explicit_splits, key=SPLITS.index, default=members[0].split)
    return [
        shape if shape.is_split_explicit else shape._replace(split=group_splits[shape.duplicate_group])
        for shape in shapes
    ]


def _hold_out_val_split(shapes: list[AssignedShape], seed: int) -> list[AssignedShape]:
    """Move up to `VAL_FRACTION` of each class's training shapes to val, as whole near-duplicate groups.

    Groups are taken in the order of their hashes. A group with a test shape is never taken.
    """
    train_counts = Counter(shape.category for shape in shapes if shape.split == "train")
    quotas = Counter({category: math.floor(count * VAL_FRACTION + 0.5) for category, count in train_counts.items()})
    groups = _collect_groups(shapes).values()
    val_groups = set()
    for members in sorted(groups, key=lambda members: compute_seeded_hash(seed, f"val/{members[0].id}")):
        class_counts = Counter(shape.category for shape in members)
        fits_quotas = all(count <= quotas[category] for category, count in class_counts.items())
        if fits_quotas and all(shape.split == "train" for shape in members):
            quotas.subtract(class_counts)
            val_groups.add(members[0].duplicate_group)
    return [shape._replace(split="val") if shape.duplicate_group in val_groups else shape for shape in shapes]


def _assign_missing_classes(shapes: list[AssignedShape], seed: int) -> list[AssignedShape]:
    """Give each shape with an empty `category` the name of its k-means cluster."""
    labelled_shapes = [shape for shape in shapes if shape.category]
    unlabelled_shapes = [shape for shape in shapes if not shape.category]
    if unlabelled_shapes:
        for shape, label in zip(unlabelled_shapes, _cluster_shapes(unlabelled_shapes, seed), strict=True):
            labelled_shapes.append(shape._replace(category=f"{CLUSTER_PREFIX}{label:02d}"))
    return labelled_shapes


def _cluster_shapes(shapes: list[AssignedShape], seed: int) -> np.ndarray:
    """Return each shape's cluster index. K-means is fitted on the training shapes, or on all if there are none."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    # The counts stay uint8, and become float32 occupancies one batch at a time, to limit memory use.
    voxel_counts = np.fromiter(map(_count_cell_voxels, shapes), (np.uint8, CLUSTER_RESOLUTION**3), len(shapes))
    voxels_per_cell = np.float32(CLUSTER_CELL_SIZE**3)

    fit_indices = [index for index, shape in enumerate(shapes) if shape.split == "train"] or list(range(len(shapes)))
    stride = math.ceil(len(fit_indices) / MAX_KMEANS_BATCH_SIZE)
    fit_features = np.unique(voxel_counts[fit_indices[::stride]] / voxels_per_cell, axis=0)
    cluster_count = max(2, round((len(fit_features) / 2) ** 0.5))
    cluster_count = min(cluster_count, MAX_CLUSTER_COUNT, len(fit_features))

    # One thread fixes the summation order, so that the dataset does not depend on the machine's core count.
    with threadpool_limits(1):
        kmeans = KMeans(cluster_count, n_init=3, random_state=seed).fit(fit_features)
        batches = np.array_split(voxel_counts, math.ceil(len(shapes) / MAX_KMEANS_BATCH_SIZE))
        return np.concatenate([kmeans.predict(batch / voxels_per_cell) for batch in batches])


def _count_cell_voxels(shape: AssignedShape) -> np.ndarray:
    """Return the number of occupied voxels in each cell of the clustering grid, (CLUSTER_RESOLUTION^3,)."""
    grid = unpack_grids(shape.staged.read_grid(PRIOR_RESOLUTION))
    cells = grid.reshape((CLUSTER_RESOLUTION, CLUSTER_CELL_SIZE) * 3)
    return cells.sum(axis=(1, 3, 5)).ravel()


def compute_shape_order(shapes: list[AssignedShape], seed: int) -> list[int]:
    """Return indices that sort by split, class and id, with the training shapes shuffled if they exceed one block.

    Each block is then a random sample of the split. In a dataset of one source, only shapes with equal view counts
    are shuffled together, so that a block's tars usually have equal lengths. With several, that would separate the
    sources, and a batch would hold only one.
    """
    has_one_source = len({shape.source_index for shape in shapes}) == 1

    def get_sort_key(index: int) -> tuple[int, str, str]:
        shape = shapes[index]
        return SPLITS.index(shape.split), shape.category, shape.id

    def get_shuffle_key(index: int) -> tuple[int, int]:
        shape = shapes[index]
        return -shape.staged.view_count if has_one_source else 0, compute_seeded_hash(seed, f"order/{shape.id}")

    order = sorted(range(len(shapes)), key=get_sort_key)
    train_count = _count_train_shapes(shapes)
    if train_count > MIN_BLOCK_SIZE:
        order[:train_count] = sorted(order[:train_count], key=get_shuffle_key)
    return order
