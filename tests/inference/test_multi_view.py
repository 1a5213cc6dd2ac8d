"""Pose refinement and the silhouette fit, on a shape and cameras with known ground truth."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import project_silhouette

from cpg3d.geometry.camera import look_at, mirror_cameras, to_camera_matrices, to_pose_vectors
from cpg3d.inference.bundle_adjustment import compute_convex_hull, refine_poses, run_bundle_adjustment
from cpg3d.inference.preprocessing import PreprocessedImage
from cpg3d.inference.silhouette_fit import fit_to_silhouettes
from cpg3d.inference.silhouettes import Silhouettes

TRUE_POSES = to_pose_vectors(look_at(np.array([20, 75, 150, 290]), np.array([15, 35, 25, 10]), 3))
AZIMUTH = 0
"""The index of the azimuth in a pose vector."""
SCALE_AND_SHIFT = slice(4, None)
"""The indices of log_scale, x and y in a pose vector."""


def build_bench_grid(half_depth=8, has_opening=True):
    grid = np.zeros((32, 32, 32), np.float32)
    grid[16 - half_depth : 16 + half_depth, 8:24] = 1
    if has_opening:
        grid[:, :20, 5:27] = 0
    return grid


def build_silhouettes(grid, photo_width=160, warnings=()):
    """Return the silhouettes of `grid` at TRUE_POSES, in opaque photos that cover `photo_width` of 160 columns."""
    view = np.full((160, 160, 4), 255, np.uint8)
    view[:, photo_width:] = 0
    photos = []
    for camera in to_camera_matrices(TRUE_POSES):
        mask = view[..., 3] * project_silhouette(grid > 0, camera, 80).repeat(2, axis=0).repeat(2, axis=1)
        photos.append(PreprocessedImage(view=view, alternate_view=view, mask=mask, warnings=list(warnings)))
    return Silhouettes.from_photos(photos, crop_fraction=1)


def compute_occupancy_iou(occupancy, target):
    is_predicted = np.asarray(occupancy) > 0.4
    is_target = target > 0
    return (is_predicted & is_target).sum() / (is_predicted | is_target).sum()


@pytest.mark.parametrize("photo_width", [160, 105])
def test_bundle_adjustment_halves_pose_error_despite_wrong_extents_and_truncated_photos(photo_width):
    noise = np.random.default_rng(0).normal(size=(4, 7)) * [0.03, 0.03, 0, 0, 0.06, 0.05, 0.05]
    hull = compute_convex_hull(build_bench_grid(half_depth=11))
    support = build_silhouettes(build_bench_grid(), photo_width).compute_support()

    poses = run_bundle_adjustment(TRUE_POSES + noise, hull, support)

    assert np.abs(poses - TRUE_POSES)[:, SCALE_AND_SHIFT].mean() < 0.5 * np.abs(noise)[:, SCALE_AND_SHIFT].mean()


def test_pose_refinement_rejects_hypotheses_that_the_other_photos_contradict():
    mirrored_poses = to_pose_vectors(mirror_cameras(to_camera_matrices(TRUE_POSES)))
    true_poses = torch.from_numpy(np.stack([TRUE_POSES, mirrored_poses], axis=1)).float()
    hypotheses = torch.stack([true_poses] * 3)  # (hypotheses, photos, orientations, 7)
    hypotheses[:2, 1, :, AZIMUTH] += np.pi / 2
    true_azimuths = true_poses[..., AZIMUTH].flatten()
    grid = torch.from_numpy(build_bench_grid())

    def decode_with_rotation_error(fused, image, poses):
        is_rotated = (poses[0, :, AZIMUTH] - true_azimuths).cos() < 0.5
        return torch.where(is_rotated[:, None, None, None], grid.permute(2, 1, 0), grid)

    model = SimpleNamespace(average_over_poses=decode_with_rotation_error)
    pose_estimate = SimpleNamespace(get_hypotheses=lambda: hypotheses.flatten(1, 2))
    encoding = SimpleNamespace(fused=None, image=None, pose=pose_estimate)

    poses = refine_poses(model, encoding, build_silhouettes(build_bench_grid()))

    assert (poses[:, AZIMUTH] - true_azimuths).cos().min() > 0.99


@pytest.mark.parametrize("resolution", [32, 64])
def test_silhouette_fit_carves_false_positives_but_ignores_invalid_regions_and_photos_with_warnings(resolution):
    target = build_bench_grid()

    def upsample_to_resolution(grid):
        return np.kron(grid, np.ones((resolution // 32,) * 3, np.float32))

    def compute_fitted_iou(occupancy, **photo_options):
        fitted = fit_to_silhouettes(
            torch.from_numpy(upsample_to_resolution(occupancy)),
            torch.from_numpy(TRUE_POSES).float(),
            build_silhouettes(target, **photo_options),
        )
        return compute_occupancy_iou(fitted, upsample_to_resolution(target))

    overfilled = np.maximum(0.9 * target, 0.5 * build_bench_grid(has_opening=False))
    initial_iou = compute_occupancy_iou(overfilled, target)
    assert compute_fitted_iou(overfilled) > initial_iou + 0.1
    assert compute_fitted_iou(overfilled, warnings=["unreliable mask"]) == initial_iou
    assert compute_fitted_iou(0.6 * target, photo_width=90) > 0.95
