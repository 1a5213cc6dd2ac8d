"""The camera of a photo of a known shape: the network's pose estimate, aligned to the object's mask."""

from typing import NamedTuple

import numpy as np
import torch

from cpg3d.geometry.camera import to_camera_matrices, to_pose_vectors
from cpg3d.geometry.grids import compute_voxel_centres
from cpg3d.geometry.surface_voxels import find_surface_voxels
from cpg3d.inference.predictor import Predictor
from cpg3d.inference.preprocessing import PreprocessedImage
from cpg3d.inference.silhouette_alignment import align_shapes, prepare_masks
from cpg3d.inference.silhouettes import Silhouettes
from cpg3d.models.pose import AZIMUTH_BIN_RADIANS

HYPOTHESIS_COUNT = 12
"""The azimuths are divided into this many sectors, and the most probable one of each is aligned."""
LOG_PROBABILITY_WEIGHT = 0.02
"""The silhouette IoU that equals a unit of log probability. A silhouette alone confuses front and back."""


class CameraEstimate(NamedTuple):
    camera: np.ndarray
    """(3, 4), from the grid to the photo's view."""
    silhouette_iou: float


def estimate_camera(predictor: Predictor, photo: PreprocessedImage, grid: np.ndarray) -> CameraEstimate:
    """`grid` is the object's (32, 32, 32) booleans. The model must have projected skips."""
    estimate = predictor.estimate_poses(torch.from_numpy(photo.view[None]))
    sectors = estimate.azimuth_logits[0].log_softmax(dim=0).view(HYPOTHESIS_COUNT, -1).cpu()
    log_probabilities, sector_bins = sectors.max(dim=1)
    poses = estimate.get_mode().cpu().numpy().repeat(HYPOTHESIS_COUNT, axis=0).astype(float)
    poses[:, 0] = (sector_bins.numpy() + sectors.shape[1] * np.arange(HYPOTHESIS_COUNT)) * AZIMUTH_BIN_RADIANS
    poses = to_pose_vectors(predictor.compute_view_cameras(poses))

    points = compute_voxel_centres(find_surface_voxels(grid)).astype(np.float32)
    masks, validity = prepare_masks(Silhouettes.from_photos([photo], crop_fraction=1))
    alignment = align_shapes([points] * HYPOTHESIS_COUNT, np.ones(3), poses[:, None], masks, validity, log_extent_std=0)
    scores = alignment.ious - alignment.penalties + LOG_PROBABILITY_WEIGHT * log_probabilities.numpy()
    best = scores.argmax()
    return CameraEstimate(to_camera_matrices(alignment.poses[best, 0]), float(alignment.ious[best]))
