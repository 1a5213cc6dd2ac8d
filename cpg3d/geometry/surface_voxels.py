"""The surface voxels of boolean grids, and their agreement."""

import numpy as np


def find_surface_voxels(grids: np.ndarray) -> np.ndarray:
    """Return the mask of the occupied voxels of boolean (..., N, N, N) `grids` that have an empty face neighbour."""
    return grids & dilate_grids(~grids, border_value=True)


def dilate_grids(grids: np.ndarray, border_value: bool = False) -> np.ndarray:
    """Dilate boolean (..., N, N, N) `grids` to their face neighbours."""
    dilated = grids.copy()
    for axis in (-3, -2, -1):
        source = np.moveaxis(grids, axis, 0)
        target = np.moveaxis(dilated, axis, 0)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
        target[[0, -1]] |= border_value
    return dilated


def compute_surface_agreements(grids: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the (K,) F-scores, at one voxel, of the surfaces of K non-empty boolean `grids` against `reference`'s."""
    surfaces = find_surface_voxels(grids)
    reference_surface = find_surface_voxels(reference)
    is_near_reference = dilate_grids(reference_surface)
    precisions = np.array([is_near_reference[surface].mean() for surface in surfaces])
    recalls = dilate_grids(surfaces)[:, reference_surface].mean(axis=1)
    return 2 * precisions * recalls / (precisions + recalls).clip(min=1e-9)
