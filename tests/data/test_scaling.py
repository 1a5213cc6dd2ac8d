"""The stretch augmentation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpg3d.data.scaling import STRETCH_RANDOM_COUNT, sample_axis_scales, stretch_grid
from cpg3d.geometry.grids import compute_box_extents, pack_grids


@given(seed=st.integers(0, 10**6), resolution=st.sampled_from([32, 64]))
def test_a_stretched_shape_fills_the_grid_and_keeps_its_thin_parts(seed, resolution):
    """The shape is two opposite faces of a centred box, each one voxel thick."""
    rng = np.random.default_rng(seed)
    grid = np.zeros((resolution,) * 3, bool)
    margins = rng.permutation([0, *rng.integers(resolution // 2 - 2, size=2)])
    box = grid[tuple(slice(margin, resolution - margin) for margin in margins)]
    box[[0, -1]] = True
    extents = compute_box_extents(pack_grids(grid[None]))
    assert extents[0] * resolution == pytest.approx(box.shape)

    axis_scales = sample_axis_scales(extents, 0.4, rng.random((1, STRETCH_RANDOM_COUNT)))
    stretched = stretch_grid(pack_grids(grid), axis_scales[0])
    stretched_extents = compute_box_extents(stretched[None])
    assert stretched_extents.max() == 1
    assert stretched_extents == pytest.approx(extents / axis_scales, abs=2.01 / resolution)
    assert stretched.any(axis=(1, 2)).sum() >= 2
