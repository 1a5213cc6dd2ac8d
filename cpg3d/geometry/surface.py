"""Isosurface extraction from occupancy grids."""

import warnings
from collections.abc import Sequence

import mcubes
import numba
import numpy as np

from cpg3d.geometry.mesh import Mesh

SURFACE_COLOUR = (0.55, 0.7, 0.9)
"""The sRGB colour of extracted surfaces."""
SMOOTHING_ITERATIONS = 10
MAX_SMOOTHING_DISPLACEMENT = 0.42
"""In voxels. It nearly flattens stair steps, and leaves a rod of one voxel 0.4 voxels wide."""


def run_marching_cubes(volume: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices, (V, 3) in voxel coordinates, and the faces, (F, 3), of the isosurface at `level`."""
    with warnings.catch_warnings():
        # PyMCubes 0.1.6 assigns to `ndarray.shape`, which NumPy 2.5 deprecates.
        warnings.filterwarnings("ignore", "Setting the shape on a NumPy array", DeprecationWarning)
        return mcubes.marching_cubes(volume, level)


def extract_surface(occupancy: np.ndarray, level: float) -> Mesh:
    """Return the closed, outward-facing surface of `occupancy > level` in world space. `occupancy` is (N, N, N)."""
    # Zero padding closes the surface at the grid's boundary. It moves the first voxel's centre to coordinate 1.
    vertices, faces = run_marching_cubes(np.pad(occupancy.astype(np.float32), 1), level)
    world_vertices = (vertices - 0.5) / len(occupancy) - 0.5
    return Mesh.from_arrays(world_vertices, faces.astype(np.int64), SURFACE_COLOUR)


def extract_smoothed_surface(grid: np.ndarray, colour: Sequence[float]) -> Mesh:
    """Return the boundary of the occupied voxels of `grid`, (N, N, N) booleans, in world space, with smoothed steps.

    Each vertex stays within `MAX_SMOOTHING_DISPLACEMENT` of its voxel corner, so no part vanishes or is disconnected.
    """
    resolution = len(grid)
    corner_shape = (resolution + 1,) * 3
    corner_strides = np.array([(resolution + 1) ** 2, resolution + 1, 1])
    padded = np.pad(grid, 1)
    quads_by_axis = []
    for axis in range(3):
        lower_slices = tuple(slice(0, -1) if other == axis else slice(1, None) for other in range(3))
        is_upper_occupied = padded[1:, 1:, 1:].ravel()
        first_corners = np.flatnonzero(padded[lower_slices].ravel() != is_upper_occupied)
        u_stride = corner_strides[(axis + 1) % 3]
        v_stride = corner_strides[(axis + 2) % 3]
        quads = first_corners[:, None] + [0, u_stride, u_stride + v_stride, v_stride]
        quads_by_axis.append(np.where(is_upper_occupied[first_corners, None], quads[:, ::-1], quads))
    corners, quads = np.unique(np.concatenate(quads_by_axis), return_inverse=True)
    anchors = np.stack(np.unravel_index(corners, corner_shape), axis=1).astype(float)
    vertices = _smooth_vertices(anchors, quads) / resolution - 0.5
    return Mesh.from_arrays(vertices, quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3), colour)


@numba.njit(cache=True, nogil=True)
def _smooth_vertices(anchors: np.ndarray, quads: np.ndarray) -> np.ndarray:
    """Apply constrained Laplacian smoothing to the vertices `anchors`, (V, 3), of the closed mesh `quads`, (Q, 4)."""
    vertices = anchors.copy()
    for _ in range(SMOOTHING_ITERATIONS):
        sums = vertices.copy()
        counts = np.ones(len(vertices))
        for quad in range(len(quads)):
            for corner in range(4):
                vertex = quads[quad, corner]
                neighbour = quads[quad, (corner + 1) % 4]
                counts[vertex] += 1
                for axis in range(3):
                    sums[vertex, axis] += vertices[neighbour, axis]
        for vertex in range(len(vertices)):
            squared_distance = 0.0
            for axis in range(3):
                sums[vertex, axis] = sums[vertex, axis] / counts[vertex] - anchors[vertex, axis]
                squared_distance += sums[vertex, axis] ** 2
            scale = MAX_SMOOTHING_DISPLACEMENT / max(np.sqrt(squared_distance), MAX_SMOOTHING_DISPLACEMENT)
            for axis in range(3):
                vertices[vertex, axis] = anchors[vertex, axis] + scale * sums[vertex, axis]
    return vertices
