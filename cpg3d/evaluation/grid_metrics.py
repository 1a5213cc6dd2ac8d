"""The metrics of `cpg3d evaluate` for one pair of grids, which the package exports.

`predicted` and `target` are (N, N, N) arrays or CPU tensors, of booleans or of probabilities. A voxel is occupied
above OCCUPANCY_THRESHOLD. `seed` determines the points that are sampled on the surfaces.
"""

import numpy as np
from numpy.typing import ArrayLike

from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.errors import UserError, wrap_errors
from cpg3d.evaluation import metrics
from cpg3d.evaluation.prediction_files import validate_occupancy
from cpg3d.geometry import grids

MAX_RESOLUTION = 255
"""A `Surface` stores its cell coordinates as uint8."""


def compute_iou(predicted: ArrayLike, target: ArrayLike) -> float:
    """Return the intersection over union of two (N, N, N) grids. Two empty grids score 0."""
    return float(grids.compute_iou(*map(grids.pack_grids, _threshold_grids(predicted, target))))


def compute_fscore(predicted: ArrayLike, target: ArrayLike, seed: int = 0) -> float:
    """Return the F-score@1% of the surfaces of two (N, N, N) grids, or 0 if either is empty."""
    return _compute_score(predicted, target, seed).fscore


def compute_chamfer_distance(predicted: ArrayLike, target: ArrayLike, seed: int = 0) -> float:
    """Return the Chamfer distance of the surfaces of two (N, N, N) grids, or 2 * sqrt(3) if either is empty."""
    return _compute_score(predicted, target, seed).chamfer


def _compute_score(predicted: ArrayLike, target: ArrayLike, seed: int) -> metrics.Score:
    predicted_grid, target_grid = _threshold_grids(predicted, target)
    if len(target_grid) > MAX_RESOLUTION:
        raise UserError(f"the grids are {len(target_grid)}^3; surface metrics support up to {MAX_RESOLUTION}^3")
    return metrics.compute_score(
        metrics.PreparedGrid.from_grid(predicted_grid), metrics.PreparedGrid.from_grid(target_grid), seed
    )


def _threshold_grids(predicted: ArrayLike, target: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    with wrap_errors("predicted", ValueError):
        predicted_grid = validate_occupancy(np.asarray(predicted)) > OCCUPANCY_THRESHOLD
    with wrap_errors("target", ValueError):
        target_grid = validate_occupancy(np.asarray(target)) > OCCUPANCY_THRESHOLD
    if predicted_grid.shape != target_grid.shape:
        raise UserError(f"predicted is {len(predicted_grid)}^3, but target is {len(target_grid)}^3")
    return predicted_grid, target_grid
