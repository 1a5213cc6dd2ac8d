"""Solid voxelization of meshes, which need not be watertight."""

from collections.abc import Sequence

import numba
import numpy as np

from cpg3d.geometry.grids import max_pool_grid, upsample_nearest
from cpg3d.geometry.mesh import Mesh

COARSE_RESOLUTION = 32
"""The resolution at which enclosed regions are determined."""
CLIP_TOLERANCE = 1e-9
"""In voxels. It keeps faces on the grid's boundary, which rounding may move just outside."""
MAX_POLYGON_VERTICES = 8
"""Buffer size for a triangle clipped by four planes."""

# Voxel labels of the flood fill.
UNKNOWN = 0
OUTSIDE = 1
INSIDE = 2
SURFACE = 3


def voxelize_mesh(mesh: Mesh, resolutions: Sequence[int]) -> dict[int, np.ndarray]:
    """Return a grid, (N, N, N) booleans, for each of `resolutions`, of the voxels that `mesh` intersects or encloses.

    The mesh is first fitted to the unit cube. A region that is enclosed at `COARSE_RESOLUTION` stays solid at higher
    resolutions, even if they resolve a hole in the surface.
    """
    max_resolution = max(resolutions)
    vertices = (mesh.fit_to_unit_cube().vertices + 0.5) * max_resolution
    surface_mask = _voxelize_surface(vertices[mesh.faces], max_resolution)

    unknown_labels = np.full((COARSE_RESOLUTION,) * 3, UNKNOWN, np.uint8)
    coarse_labels = _fill_labels(max_pool_grid(surface_mask, COARSE_RESOLUTION), unknown_labels)
    coarse_labels[coarse_labels == UNKNOWN] = INSIDE
    # Each resolution labels the coarse surface voxels again.
    seed_labels = np.where(coarse_labels == SURFACE, UNKNOWN, coarse_labels)

    grids = {}
    for resolution in resolutions:
        labels = _fill_labels(max_pool_grid(surface_mask, resolution), upsample_nearest(seed_labels, resolution))
        grids[resolution] = labels != OUTSIDE
    return grids


@numba.njit(cache=True, nogil=True)
def _voxelize_surface(triangles: np.ndarray, resolution: int) -> np.ndarray:
    """Return the mask, (N, N, N), of the voxels that intersect `triangles`, (F, 3, 3) in voxel coordinates.

    Each triangle is clipped to a slab one voxel thick in x, and then to a column one voxel thick in y. The remaining
    polygon spans a contiguous range of z.
    """
    grid = np.zeros((resolution, resolution, resolution), np.bool_)
    scratch = np.empty((MAX_POLYGON_VERTICES, 3))
    slab = np.empty((MAX_POLYGON_VERTICES, 3))
    column = np.empty((MAX_POLYGON_VERTICES, 3))
    for triangle in triangles:
        for x in _get_voxel_range(triangle, 3, 0, resolution):
            scratch_count = _clip_polygon(triangle, 3, axis=0, bound=x, sign=1, out=scratch)
            slab_count = _clip_polygon(scratch, scratch_count, axis=0, bound=x + 1, sign=-1, out=slab)
            for y in _get_voxel_range(slab, slab_count, 1, resolution):
                scratch_count = _clip_polygon(slab, slab_count, axis=1, bound=y, sign=1, out=scratch)
                column_count = _clip_polygon(scratch, scratch_count, axis=1, bound=y + 1, sign=-1, out=column)
                for z in _get_voxel_range(column, column_count, 2, resolution):
                    grid[x, y, z] = True
    return grid


@numba.njit(cache=True, inline="always")
def _get_voxel_range(polygon: np.ndarray, vertex_count: int, axis: int, resolution: int) -> range:
    """Return the voxel indices along `axis` that the first `vertex_count` rows of `polygon` span."""
    low = resolution
    high = -1
    for vertex in range(vertex_count):
        index = min(max(int(polygon[vertex, axis]), 0), resolution - 1)
        low = min(low, index)
        high = max(high, index)
    return range(low, high + 1)


@numba.njit(cache=True, nogil=True)
def _clip_polygon(polygon: np.ndarray, vertex_count: int, axis: int, bound: int, sign: int, out: np.ndarray) -> int:
    """Clip a convex polygon to the half-space `sign * (point[axis] - bound) >= 0` (Sutherland-Hodgman).

    Write the resulting vertices to `out`, and return their count.
    """
    out_count = 0
    for start in range(vertex_count):
        end = start + 1 if start + 1 < vertex_count else 0
        start_distance = sign * (polygon[start, axis] - bound) + CLIP_TOLERANCE
        end_distance = sign * (polygon[end, axis] - bound) + CLIP_TOLERANCE
        if start_distance >= 0:
            for coordinate in range(3):
                out[out_count, coordinate] = polygon[start, coordinate]
            out_count += 1
        if start_distance * end_distance < 0:
            for coordinate in range(3):
                edge = polygon[end, coordinate] - polygon[start, coordinate]
                offset = edge * start_distance / (start_distance - end_distance)
                out[out_count, coordinate] = polygon[start, coordinate] + offset
            out_count += 1
    return out_count


def _fill_labels(surface_mask: np.ndarray, seed_labels: np.ndarray) -> np.ndarray:
    """Flood-fill the `UNKNOWN` voxels of `seed_labels` from its labelled voxels and from outside the grid.

    Both arguments and the result are (N, N, N). The fill stops at `surface_mask`; unreachable voxels stay `UNKNOWN`.
    """
    # The inner layer of padding is outside. The outer layer stops the fill, so that it needs no bounds check.
    labels = np.full(np.add(surface_mask.shape, 4), SURFACE, np.uint8)
    labels[1:-1, 1:-1, 1:-1] = OUTSIDE
    # SURFACE is the highest label.
    np.maximum(seed_labels, surface_mask * np.uint8(SURFACE), out=labels[2:-2, 2:-2, 2:-2])
    _expand_labels(labels.ravel(), len(labels))
    return labels[2:-2, 2:-2, 2:-2]


@numba.njit(cache=True, nogil=True)
def _expand_labels(labels: np.ndarray, resolution: int) -> None:
    """Propagate `INSIDE` and `OUTSIDE` to `UNKNOWN` voxels, in place. `labels` is a flattened, padded grid.

    The search is breadth-first, so the two labels meet at a hole in the surface, and neither leaks through it.
    """
    neighbour_offsets = (resolution * resolution, -resolution * resolution, resolution, -resolution, 1, -1)
    queue = np.empty(len(labels) * 2, np.int32)
    head = 0
    tail = 0
    for voxel in range(len(labels)):
        if labels[voxel] == UNKNOWN:
            for offset in neighbour_offsets:
                if labels[voxel + offset] == OUTSIDE or labels[voxel + offset] == INSIDE:
                    queue[tail] = voxel + offset
                    tail += 1
                    break
    while head < tail:
        voxel = queue[head]
        head += 1
        for offset in neighbour_offsets:
            if labels[voxel + offset] == UNKNOWN:
                labels[voxel + offset] = labels[voxel]
                queue[tail] = voxel + offset
                tail += 1
