"""Refine the camera poses of several photos of one object jointly. Nothing here is trained.

Occupancy is pooled to 32^3, and the optimization runs on the CPU.
"""

import numpy as np
import torch
from scipy import optimize, sparse, spatial
from torch import Tensor

from cpg3d.config.schema import OCCUPANCY_THRESHOLD, PRIOR_RESOLUTION
from cpg3d.geometry.camera import Pose, mirror_cameras, project_points, to_camera_matrices, to_pose_vectors
from cpg3d.geometry.surface import extract_surface
from cpg3d.inference.silhouettes import DIRECTIONS, Silhouettes, Support
from cpg3d.inference.view_batch import ORIGINAL, invert_mirroring
from cpg3d.models.cpg3d import CPG3D, InputEncoding
from cpg3d.models.gate import max_pool_grid

CONSENSUS_ITERATIONS = 3
CONSENSUS_SHARPNESS = 20
"""The inverse temperature of the softmax from a hypothesis's soft IoU to its weight."""
ADJUSTMENT_ROUNDS = 2
"""Rounds of bundle adjustment. The shape is decoded again between rounds."""
MAX_RESIDUAL_EVALUATIONS = 15
POSE_ERROR_STD = np.array(
    Pose(azimuth=0.09, elevation=0.08, roll=0.04, log_distance=0.3, log_scale=0.08, x=0.05, y=0.05)
)
"""The standard deviation of the error of a pose that is estimated from one photo."""
LOG_EXTENT_ERROR_STD = 0.2
"""The same for the logarithm of the shape's extent along one axis."""
SUPPORT_ERROR_STD = 0.02
"""The same for a mask's support, in normalized image coordinates."""
VOXEL_MARGIN = 0.5 / PRIOR_RESOLUTION
"""A voxelized shape is this much wider than the object, since it includes every voxel that the object touches."""


def refine_poses(model: CPG3D, encoding: InputEncoding, silhouettes: Silhouettes) -> Tensor:
    """Return mutually consistent (views, 7) poses. The views of `encoding` are (photos, orientations), flattened."""
    assert encoding.pose
    photo_count = silhouettes.photo_count
    hypotheses = encoding.pose.get_hypotheses().unflatten(1, (photo_count, -1))  # (H, photos, orientations, 7)
    orientation_count = hypotheses.shape[2]

    grids = torch.stack([decode_coarse_grids(model, encoding, poses) for poses in hypotheses])
    selected_indices, occupancy = select_consistent_hypotheses(grids)
    initial_poses = hypotheses.cpu()[selected_indices, range(photo_count), ORIGINAL].double().numpy()

    support = silhouettes.compute_support()
    for round_index in range(ADJUSTMENT_ROUNDS):
        original_poses = run_bundle_adjustment(initial_poses, compute_convex_hull(occupancy.numpy()), support)
        poses = torch.from_numpy(add_orientation_axis(original_poses, orientation_count)).to(hypotheses)
        if round_index < ADJUSTMENT_ROUNDS - 1:
            occupancy = decode_coarse_grids(model, encoding, poses).mean(dim=(0, 1))
    return poses.flatten(0, 1)


def decode_coarse_grids(model: CPG3D, encoding: InputEncoding, poses: Tensor) -> Tensor:
    """Decode at (photos, orientations, 7) `poses`, to (photos, orientations, 32, 32, 32) in the object's frame."""
    occupancy = model.average_over_poses(encoding.fused, encoding.image, poses.flatten(0, 1)[None])
    return invert_mirroring(max_pool_grid(occupancy).unflatten(0, poses.shape[:2])).cpu()


def add_orientation_axis(poses: np.ndarray, orientation_count: int) -> np.ndarray:
    """Map the (photos, 7) poses of the unmirrored views to (photos, orientation_count, 7)."""
    mirrored_poses = to_pose_vectors(mirror_cameras(to_camera_matrices(poses)))
    return np.stack([poses, mirrored_poses], axis=1)[:, :orientation_count]


def select_consistent_hypotheses(grids: Tensor) -> tuple[Tensor, Tensor]:
    """Select each photo's pose hypothesis whose occupancy best overlaps that of the other photos.

    `grids` is (hypotheses, photos, orientations, n, n, n). Return the (photos,) hypothesis indices, and the (n, n, n)
    consensus occupancy.
    """
    hypothesis_count, photo_count, orientation_count = grids.shape[:3]
    voxels = grids.flatten(3)
    weights = torch.full(voxels.shape[:3], 1 / hypothesis_count)
    for _ in range(CONSENSUS_ITERATIONS):
        photo_means = torch.einsum("hpo,hpov->pv", weights, voxels) / orientation_count
        leave_one_out_means = (photo_means.sum(dim=0) - photo_means) / (photo_count - 1)
        intersection = torch.einsum("hpov,pv->hpo", voxels, leave_one_out_means)
        union = voxels.square().sum(dim=-1) + leave_one_out_means.square().sum(dim=-1)[:, None] - intersection
        soft_iou = intersection / (union + 1e-6)
        weights = (CONSENSUS_SHARPNESS * soft_iou).softmax(dim=0)
    return weights[..., ORIGINAL].argmax(dim=0), photo_means.mean(dim=0).view(grids.shape[3:])


def compute_convex_hull(occupancy: np.ndarray) -> np.ndarray:
    """Return the (V, 3) vertices of the convex hull of `occupancy`, relative to the centre of its bounding box."""
    # Scale a low-confidence occupancy up, so that its isosurface is not empty.
    scale = max(1e-30, min(1, occupancy.max() / (2 * OCCUPANCY_THRESHOLD)))
    vertices = extract_surface(occupancy / scale, OCCUPANCY_THRESHOLD).vertices
    vertices = vertices[spatial.ConvexHull(vertices, qhull_options="QJ").vertices]
    return vertices - (vertices.min(axis=0) + vertices.max(axis=0)) / 2


def run_bundle_adjustment(poses: np.ndarray, hull: np.ndarray, support: Support) -> np.ndarray:
    """Optimize the (photos, 7) `poses` and the three extents of `hull`, so that its projections have `support`.

    The parameters are offsets from the initial values, in standard deviations, with a Gaussian prior. Return the poses.
    """
    photo_count, pose_size = poses.shape
    parameter_count = poses.size + 3
    initial_extents = np.ptp(hull, axis=0)

    def unpack_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pose_offsets, extent_offsets = np.split(parameters, [poses.size])
        extents = initial_extents * np.exp(LOG_EXTENT_ERROR_STD * extent_offsets)
        return poses + POSE_ERROR_STD * pose_offsets.reshape(poses.shape), extents / extents.max()

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        adjusted_poses, extents = unpack_parameters(parameters)
        # The longest axis spans the grid exactly, so it has no margin.
        object_extents = np.where(extents < 0.99, np.maximum(0.3 * extents, extents - VOXEL_MARGIN), extents)
        coordinates, _ = project_points(to_camera_matrices(adjusted_poses), hull / initial_extents * object_extents)
        errors = ((coordinates @ DIRECTIONS).max(axis=1) - support.values) * support.is_valid / SUPPORT_ERROR_STD
        # Pseudo-Huber loss: a large error is usually a part that is missing from a mask.
        robust_errors = errors * np.sqrt(2 / (1 + np.hypot(1, errors)))
        return np.append(robust_errors, parameters)

    # A photo's residuals depend only on its own pose and the extents, so a finite-difference Jacobian takes ten
    # evaluations for any number of photos.
    pose_block = sparse.coo_array(np.ones((support.values.shape[1], pose_size)))
    pose_blocks = sparse.block_diag([pose_block] * photo_count)
    support_rows = sparse.hstack([pose_blocks, np.ones((support.values.size, 3))])
    sparsity = sparse.vstack([support_rows, sparse.eye_array(parameter_count)])
    solution = optimize.least_squares(
        compute_residuals, np.zeros(parameter_count), jac_sparsity=sparsity, max_nfev=MAX_RESIDUAL_EVALUATIONS
    )
    adjusted_poses, _ = unpack_parameters(solution.x)
    return adjusted_poses
