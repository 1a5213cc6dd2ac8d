"""Reference implementations with standard libraries. Benchmarks time them, and tests compare results with them."""

import mcubes
import numpy as np
import trimesh
from scipy.spatial import KDTree

SURFACE_POINT_COUNT = 8192
DISTANCE_THRESHOLD = 0.01
"""As a fraction of the grid's edge."""


def compute_reference_fscore(predicted: np.ndarray, target: np.ndarray) -> float:
    """Return the F-score of the surfaces of two grids, each (N, N, N) booleans."""
    predicted_points = sample_surface_points(predicted, seed=0)
    target_points = sample_surface_points(target, seed=1)
    precision = compute_matched_fraction(predicted_points, target_points)
    recall = compute_matched_fraction(target_points, predicted_points)
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def sample_surface_points(grid: np.ndarray, seed: int) -> np.ndarray:
    """Return points, (SURFACE_POINT_COUNT, 3) in [0, 1], on the surface of `grid`."""
    vertices, faces = mcubes.marching_cubes(np.pad(grid, 1).astype(np.float32), 0)
    mesh = trimesh.Trimesh(vertices / (len(grid) + 1), faces, process=False)
    return trimesh.sample.sample_surface(mesh, SURFACE_POINT_COUNT, seed=seed)[0]


def compute_matched_fraction(query_points: np.ndarray, reference_points: np.ndarray) -> float:
    """Return the fraction of `query_points` within `DISTANCE_THRESHOLD` of any of `reference_points`."""
    distances, _ = KDTree(reference_points).query(query_points, distance_upper_bound=DISTANCE_THRESHOLD)
    return (distances < DISTANCE_THRESHOLD).mean()


def voxelize_with_trimesh(vertices: np.ndarray, faces: np.ndarray, resolution: int) -> np.ndarray:
    """Return a solid grid whose longest axis has `resolution` voxels."""
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    return mesh.voxelized(pitch=mesh.extents.max() / (resolution - 1)).fill().matrix
