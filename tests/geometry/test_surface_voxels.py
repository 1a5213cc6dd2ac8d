"""Surface voxels, against SciPy's morphology."""

import numpy as np
import pytest
from scipy import ndimage

from cpg3d.geometry.surface_voxels import compute_surface_agreements, dilate_grids, find_surface_voxels


@pytest.mark.parametrize("density", [0.02, 0.5, 0.95])
def test_a_batch_of_grids_agrees_with_scipy(density):
    grids = np.random.default_rng(0).random((3, 9, 9, 9)) < density
    assert np.array_equal(dilate_grids(grids), [ndimage.binary_dilation(grid) for grid in grids])
    assert np.array_equal(find_surface_voxels(grids), [grid & ~ndimage.binary_erosion(grid) for grid in grids])


def test_agreement_tolerates_one_voxel():
    plane = np.zeros((8, 8, 8), bool)
    plane[2] = True
    grids = np.stack([np.roll(plane, 1, axis=0), np.roll(plane, 2, axis=0), plane | np.roll(plane, 4, axis=0)])
    assert compute_surface_agreements(grids, plane) == pytest.approx([1, 0, 2 / 3])
