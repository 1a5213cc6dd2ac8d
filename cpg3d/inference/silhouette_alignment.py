"""Alignment of candidate shapes to the masks of photos, by gradient descent on their proportions and cameras.

A shape is a point cloud of its surface voxels. Its silhouette is the saturated density of the projected points.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch.nn import functional as F

from cpg3d.geometry.camera import Pose, to_camera_matrices
from cpg3d.inference.silhouettes import Silhouettes, dilate_masks

RENDER_SIZE = 40
"""The height and width of a silhouette. A voxel at 32^3 spans about one pixel, so the points leave no gaps."""
POINT_OPACITY = 1.0
"""A pixel's opacity is 1 - exp(-POINT_OPACITY * its density of points)."""
STEP_COUNT = 12
LEARNING_RATE = 0.4
"""Adam's first step, in standard deviations of a parameter. It decays linearly to 0."""
MOMENTUM = 0.5
POSE_STD = np.array(Pose(azimuth=0.15, elevation=0.1, roll=0.03, log_distance=0.2, log_scale=0.08, x=0.06, y=0.06))
"""The expected error of the network's pose."""
LOG_EXTENT_STD = 0.1
"""The expected error of the logarithm of an edge of the network's bounding box."""
PRIOR_WEIGHT = 0.005
"""The loss of IoU that equals a deviation of one standard deviation in one parameter."""
DIFFERENCE_STEP = 1e-5


class Alignment(NamedTuple):
    """The result for K shapes."""

    extents: np.ndarray
    """(K, 3) edges of the bounding boxes."""
    poses: np.ndarray
    """(K, photos, 7)."""
    ious: np.ndarray
    """(K,) soft IoU of silhouette and mask, as a mean over the photos."""
    penalties: np.ndarray
    """(K,) costs of the deviations from the initial extents and poses, in units of IoU."""


def prepare_masks(silhouettes: Silhouettes) -> tuple[np.ndarray, np.ndarray]:
    """Return the `masks` and `validity` of `align_shapes`.

    Voxelization and splatting both thicken a shape, so the masks are dilated.
    """
    channels = torch.cat([dilate_masks(silhouettes.masks), silhouettes.validity], dim=1)
    masks, validity = F.interpolate(channels, RENDER_SIZE, mode="bilinear", antialias=True).double().unbind(dim=1)
    return masks.contiguous().numpy(), validity.contiguous().numpy()


def align_shapes(
    point_clouds: Sequence[np.ndarray],
    extents: np.ndarray,
    poses: np.ndarray,
    masks: np.ndarray,
    validity: np.ndarray,
    log_extent_std: float = LOG_EXTENT_STD,
) -> Alignment:
    """Optimize each shape's extents and poses for the IoU of its silhouettes with `masks`.

    Args:
        point_clouds: K arrays of (n, 3) points, in a bounding box of [-0.5, 0.5]^3.
        extents: (3,) initial edges of the box, which is centred on the origin.
        poses: (photos, 7) initial poses, or (K, photos, 7) for each shape's own.
        masks: (photos, RENDER_SIZE, RENDER_SIZE) in [0, 1].
        validity: The same shape: each pixel's weight.
        log_extent_std: 0 keeps the extents fixed.
    """
    points = np.concatenate(point_clouds)
    offsets = np.cumsum([0, *map(len, point_clouds)])
    # Each row has the deviations of the three extents and then of each pose, in standard deviations.
    deviations = np.zeros((len(point_clouds), 3 + len(masks) * len(POSE_STD)))
    first_moments = np.zeros_like(deviations)
    second_moments = np.zeros_like(deviations)
    for step in range(STEP_COUNT + 1):
        shape_extents = extents * np.exp(log_extent_std * deviations[:, :3])
        shape_poses = poses + POSE_STD * deviations[:, 3:].reshape(-1, *poses.shape[-2:])
        column_scales = np.pad(shape_extents, ((0, 0), (0, 1)), constant_values=1)[:, None, None]
        cameras = to_camera_matrices(shape_poses)
        ious, grad_matrices = _compute_iou_gradients(points, offsets, cameras * column_scales, masks, validity)
        if step == STEP_COUNT:
            break

        grad_cameras = grad_matrices * column_scales
        grad_extents = log_extent_std * (grad_cameras * cameras).sum(axis=(1, 2))[:, :3]
        shifted_cameras = to_camera_matrices(shape_poses[:, :, None] + DIFFERENCE_STEP * np.diag(POSE_STD))
        jacobians = (shifted_cameras - cameras[:, :, None]) / DIFFERENCE_STEP
        grad_poses = (jacobians * grad_cameras[:, :, None]).sum(axis=(3, 4))
        gradients = np.hstack([grad_extents, grad_poses.reshape(len(ious), -1)]) - 2 * PRIOR_WEIGHT * deviations
        first_moments += (1 - MOMENTUM) * (gradients - first_moments)
        second_moments += (gradients**2 - second_moments) / (step + 1)
        deviations += LEARNING_RATE * (1 - step / STEP_COUNT) * first_moments / (np.sqrt(second_moments) + 1e-9)
    penalties = PRIOR_WEIGHT * (deviations**2).sum(axis=1) / len(masks)
    return Alignment(shape_extents, shape_poses, ious.mean(axis=1), penalties)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _compute_iou_gradients(
    points: np.ndarray, offsets: np.ndarray, matrices: np.ndarray, masks: np.ndarray, validity: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K, photos) soft IoUs, and their gradients with respect to the (K, photos, 3, 4) `matrices`.

    Shape k has the rows of `points` from `offsets[k]` to `offsets[k + 1]`.
    """
    ious = np.zeros(matrices.shape[:2])
    gradients = np.zeros_like(matrices)
    for shape in range(len(matrices)):
        shape_points = points[offsets[shape] : offsets[shape + 1]]
        for photo in range(len(masks)):
            projected = _project_to_pixels(shape_points, matrices[shape, photo])
            transmittance = np.exp(-POINT_OPACITY * _splat_points(projected))
            weighted_mask = validity[photo] * masks[photo]
            weighted_background = validity[photo] - weighted_mask
            union = weighted_mask.sum() + (weighted_background * (1 - transmittance)).sum() + 1e-9
            iou = (weighted_mask * (1 - transmittance)).sum() / union
            grad_density = POINT_OPACITY * transmittance * (weighted_mask - iou * weighted_background) / union
            _backpropagate_density(shape_points, projected, grad_density, gradients[shape, photo])
            ious[shape, photo] = iou
    return ious, gradients


@numba.njit(cache=True, nogil=True, fastmath=True)
def _project_to_pixels(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return (n, 3) rows of column, row and inverse depth. Pixel centres are at integers."""
    projected = np.empty((len(points), 3))
    for index in range(len(points)):
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        inverse_depth = 1 / max(matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3], 1e-3)
        for axis in range(2):
            product = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3]
            projected[index, axis] = (product * inverse_depth + 1) * (RENDER_SIZE / 2) - 0.5
        projected[index, 2] = inverse_depth
    return projected


@numba.njit(cache=True, nogil=True, fastmath=True)
def _splat_points(projected: np.ndarray) -> np.ndarray:
    """Return the (RENDER_SIZE, RENDER_SIZE) density of the `projected` points, with bilinear weights."""
    density = np.zeros((RENDER_SIZE, RENDER_SIZE))
    for index in range(len(projected)):
        x = projected[index, 0]
        y = projected[index, 1]
        if 0 <= x < RENDER_SIZE - 1 and 0 <= y < RENDER_SIZE - 1:
            column = int(x)
            row = int(y)
            right_weight = x - column
            lower_weight = y - row
            density[row, column] += (1 - lower_weight) * (1 - right_weight)
            density[row, column + 1] += (1 - lower_weight) * right_weight
            density[row + 1, column] += lower_weight * (1 - right_weight)
            density[row + 1, column + 1] += lower_weight * right_weight
    return density


@numba.njit(cache=True, nogil=True, fastmath=True)
def _backpropagate_density(
    points: np.ndarray, projected: np.ndarray, grad_density: np.ndarray, grad_matrix: np.ndarray
) -> None:
    """Add the gradient of `_splat_points` and `_project_to_pixels` to the (3, 4) `grad_matrix`."""
    for index in range(len(points)):
        x = projected[index, 0]
        y = projected[index, 1]
        if not (0 <= x < RENDER_SIZE - 1 and 0 <= y < RENDER_SIZE - 1):
            continue
        column = int(x)
        row = int(y)
        upper_left = grad_density[row, column]
        horizontal = grad_density[row, column + 1] - upper_left
        vertical = grad_density[row + 1, column] - upper_left
        mixed = grad_density[row + 1, column + 1] - upper_left - horizontal - vertical
        scale = projected[index, 2] * RENDER_SIZE / 2
        grad_u = scale * (horizontal + (y - row) * mixed)
        grad_v = scale * (vertical + (x - column) * mixed)
        grad_depth = -grad_u * ((2 * x + 1) / RENDER_SIZE - 1) - grad_v * ((2 * y + 1) / RENDER_SIZE - 1)
        for axis in range(4):
            coordinate = points[index, axis] if axis < 3 else 1.0
            grad_matrix[0, axis] += grad_u * coordinate
            grad_matrix[1, axis] += grad_v * coordinate
            grad_matrix[2, axis] += grad_depth * coordinate
