"""Dividing the train split into folds."""

import numpy as np
from support import run_shard, write_r2n2

from cpg3d.config.convert import RetrieverConfig
from cpg3d.geometry.grids import compute_iou
from cpg3d.preparation.folds import assign_folds
from cpg3d.storage.reader import DatasetReader


def build_chain(first_volume, length):
    """Return grids in which each is a near-duplicate of the next, but not of the third after it."""
    voxel_indices = np.arange(32**3).reshape(32, 32, 32)
    return [voxel_indices < first_volume * 1.025**step for step in range(length)]


def test_a_long_chain_shares_a_split_but_not_a_fold(tmp_path):
    long_chain = build_chain(first_volume=8000, length=50)
    grids = {f"long{index}": grid for index, grid in enumerate(long_chain)}
    grids |= {f"copy{index}": grid for index, grid in enumerate(long_chain[::5])}
    grids |= {f"short{index}": grid for index, grid in enumerate(build_chain(first_volume=3000, length=8))}
    for shape_id, grid in grids.items():
        write_r2n2(tmp_path / "input", "04401088", shape_id, grid, views=1)
    run_shard("r2n2", tmp_path / "input", "--out", tmp_path / "data", "--no-priors", "--workers", 1)
    dataset = DatasetReader(tmp_path / "data")
    shapes = np.arange(len(grids))
    is_long = ~np.char.startswith(dataset.ids, "short")
    assert len(set(dataset.splits[is_long])) == 1

    _, folds = assign_folds(dataset, shapes, RetrieverConfig())
    packed_grids = dataset.get_grid_reader(32).read(shapes)
    ious = compute_iou(packed_grids[:, None], packed_grids[None])
    is_other_fold = folds[:, None] != folds
    best_prior_ious = np.where(is_other_fold & (ious < 0.95), ious, 0).max(axis=1)
    assert best_prior_ious[is_long].min() > 0.8
    assert np.bincount(folds).max() <= 16
    assert not is_other_fold[ious == 1].any()
    assert len(set(folds[~is_long])) == 1
