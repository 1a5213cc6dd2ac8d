import hashlib

import numpy as np
import pytest

from cpg3d.geometry.grids import pack_grids
from cpg3d.geometry.sketches import compute_sketches, find_sketch_duplicates


def build_box(width, depth):
    grid = np.zeros((32, 32, 32), bool)
    grid[:width, :, :depth] = True
    return grid


@pytest.mark.parametrize(("width", "depth"), [(2, 3), (8, 10), (32, 30)])
@pytest.mark.parametrize(("iou", "is_duplicate"), [(1, True), (0.965, True), (0.935, False), (0.5, False)])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_sketch_identifies_near_duplicates_of_any_volume(width, depth, iou, is_duplicate, is_mirrored):
    grid = build_box(width, depth)
    # Voxels are moved, so that the volumes are equal and only the sketches can tell the grids apart.
    moved_count = min(round(grid.sum() * (1 - iou) / (1 + iou)), (~grid).sum())
    rng = np.random.default_rng(0)
    query = grid.copy()
    query.flat[rng.choice(np.flatnonzero(grid), moved_count, replace=False)] = False
    query.flat[rng.choice(np.flatnonzero(~grid), moved_count, replace=False)] = True
    if is_mirrored:
        query = query[..., ::-1]
    mask = find_sketch_duplicates(pack_grids(query), *compute_sketches(pack_grids(grid[None])))
    assert mask.tolist() == [is_duplicate]


def test_stored_sketches_stay_valid():
    sketches, _ = compute_sketches(pack_grids(build_box(8, 10)[None]))
    assert hashlib.sha256(sketches.tobytes()).hexdigest()[:16] == "9637b651ef7a56db"
