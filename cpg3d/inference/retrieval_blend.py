"""Blending the retrieved shapes into the network's occupancy of one photo.

The retriever transfers from renders to real photos better than the network, which the gate cannot learn on renders.
"""

import numpy as np
from torch import Tensor

from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.geometry.grids import unpack_grids
from cpg3d.geometry.surface_voxels import compute_surface_agreements
from cpg3d.inference.meshing import select_confident_voxels
from cpg3d.inference.predictor import Ranking
from cpg3d.inference.view_batch import MIRRORED, ORIGINAL

SCORE_SCALE = 15
"""The factor from a retrieved shape's score to its logit."""
MAX_BLEND_WEIGHT = 0.4
"""It does not exceed OCCUPANCY_THRESHOLD, so no voxel is filled where the network predicts 0."""
FADE_OUT_IOUS = (0.7, 0.9)
"""Between these values of `estimate_iou`, the weight of the retrieved shapes falls from MAX_BLEND_WEIGHT to 0."""


def estimate_iou(occupancy: np.ndarray) -> float:
    """Return the expected IoU of the thresholded `occupancy`, assuming calibrated probabilities."""
    is_occupied = occupancy > OCCUPANCY_THRESHOLD
    intersection = occupancy[is_occupied].sum()
    union = is_occupied.sum() + occupancy[~is_occupied].sum()
    return float(intersection / max(1, union))


def compute_mean_shape(retrieved: Ranking, bank_grids: Tensor) -> np.ndarray:
    """Return the (32, 32, 32) mean of the shapes in `retrieved`, weighted by their scores.

    `retrieved` is (2, K), for a photo and its mirror image, and indexes the bit-packed `bank_grids`.
    """
    shape_weights = (SCORE_SCALE * retrieved.scores).softmax(dim=1).cpu().numpy()
    grids = unpack_grids(bank_grids[retrieved.indices].cpu().numpy())
    view_means = np.einsum("vk,vkxyz->vxyz", shape_weights, grids)
    return (view_means[ORIGINAL] + view_means[MIRRORED, ..., ::-1]) / 2


def blend_mean_shape(occupancy: np.ndarray, mean_shape: np.ndarray) -> np.ndarray:
    """Return a weighted sum of the two (32, 32, 32) arrays, or `occupancy` if the sum has no occupied voxel."""
    weight = np.interp(estimate_iou(occupancy), FADE_OUT_IOUS, (MAX_BLEND_WEIGHT, 0)).item()
    blended = occupancy + weight * (mean_shape - occupancy)
    return blended if (blended > OCCUPANCY_THRESHOLD).any() else occupancy


def compute_retrieval_agreement(occupancy: np.ndarray, mean_shape: np.ndarray) -> float:
    """Return the F-score of the two arrays' surfaces. It predicts a fitted shape's error better than `estimate_iou`."""
    mean_grid = select_confident_voxels(mean_shape, OCCUPANCY_THRESHOLD)
    return compute_surface_agreements(mean_grid[None], select_confident_voxels(occupancy)).item()
