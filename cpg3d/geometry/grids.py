"""Operations on occupancy grids, indexed [x, y, z].

An unpacked grid is (..., N, N, N) booleans. A packed grid is (..., N, N, N / 8) bytes, packed along z with the most
significant bit first.
"""

from typing import Any

import numpy as np

MIN_BORDER_COVERAGE = 0.3
"""A stretched box includes an outermost slice of voxels if it covers more than this fraction of it."""


def pack_grids(grids: np.ndarray) -> np.ndarray:
    """Pack `grids` along z. The result is C-contiguous, which is the byte order that is compressed and stored."""
    return np.ascontiguousarray(np.packbits(grids, axis=-1))


def unpack_grids(packed: np.ndarray) -> np.ndarray:
    """Invert `pack_grids`."""
    return np.unpackbits(packed, axis=-1).view(bool)


def max_pool_grid(grid: np.ndarray, resolution: int) -> np.ndarray:
    """Max-pool one unpacked grid to `resolution`. The ratio of the resolutions must be a power of two."""
    while len(grid) > resolution:
        grid = grid[::2] | grid[1::2]
        grid = grid[:, ::2] | grid[:, 1::2]
        grid = grid[:, :, ::2] | grid[:, :, 1::2]
    return grid


def upsample_nearest(grid: np.ndarray, resolution: int) -> np.ndarray:
    """Upsample one unpacked grid to `resolution`, a multiple of its own, by repeating voxels."""
    factor = resolution // len(grid)
    return grid.repeat(factor, 2).repeat(factor, 1).repeat(factor, 0)


def _count_voxels(packed: np.ndarray) -> np.ndarray:
    return np.bitwise_count(packed).sum(axis=(-3, -2, -1))


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of packed grids, broadcast over leading axes. Two empty grids score 0."""
    return compute_iou_from_counts(_count_voxels(first & second), _count_voxels(first | second))


def compute_iou_from_counts(intersection: Any, union: Any) -> Any:
    """Return the IoU for voxel counts, which are NumPy arrays or torch tensors. An empty `union` scores 0."""
    return intersection / union.clip(min=1)


def find_bounding_box(grid: np.ndarray) -> tuple[slice, ...]:
    """Return the smallest x, y and z slices that contain the occupied voxels of one unpacked, non-empty grid."""
    slices = []
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        occupied_indices = np.flatnonzero(grid.any(axis=other_axes))
        slices.append(slice(occupied_indices[0], occupied_indices[-1] + 1))
    return tuple(slices)


def compute_box_bounds(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum corners, each (n, 3) in world space, of n packed grids' bounding boxes."""
    yz_projection = np.bitwise_or.reduce(packed, axis=1)
    occupied_x = packed.max(axis=(2, 3)) > 0
    occupied_y = yz_projection.max(axis=2) > 0
    occupied_z = unpack_grids(np.bitwise_or.reduce(yz_projection, axis=1))
    occupied = np.stack([occupied_x, occupied_y, occupied_z], axis=1)
    low_margins = occupied.argmax(axis=2)
    high_margins = occupied[..., ::-1].argmax(axis=2)
    resolution = packed.shape[1]
    return low_margins / resolution - 0.5, 0.5 - high_margins / resolution


def compute_box_extents(packed: np.ndarray) -> np.ndarray:
    """Return the edge lengths, (n, 3), of the bounding boxes of n packed grids, as fractions of the grid's edge."""
    low, high = compute_box_bounds(packed)
    return high - low


def resample_boxes(volumes: np.ndarray, low: np.ndarray, high: np.ndarray, resolution: int) -> np.ndarray:
    """Resample a box of each of n (N, N, N) `volumes` to (n, resolution, resolution, resolution) mean values.

    `low` and `high` are the boxes' corners, each (n, 3) in world space. The value outside the grid is 0.
    """
    count, source_resolution = volumes.shape[:2]
    cell_edges = np.linspace(low, high, resolution + 1, axis=-1, dtype=np.float32)[..., None]
    voxel_edges = np.linspace(-0.5, 0.5, source_resolution + 1, dtype=np.float32)
    overlaps = np.diff(cell_edges.clip(voxel_edges[:-1], voxel_edges[1:]), axis=2)
    x_weights, y_weights, z_weights = np.moveaxis(overlaps / np.diff(cell_edges, axis=2), 1, 0)
    values = x_weights @ volumes.reshape(count, source_resolution, -1).astype(np.float32)
    values = values.reshape(count, -1, source_resolution) @ z_weights.mT
    return y_weights[:, None] @ values.reshape(count, resolution, source_resolution, resolution)


def stretch_grid(grid: np.ndarray, extents: np.ndarray, resolution: int) -> np.ndarray:
    """Resample one unpacked grid at `resolution`, with its bounding box mapped to a centred box of (3,) `extents`.

    Slices are repeated or merged, never dropped, so parts of one voxel stay connected.
    """
    box = grid[find_bounding_box(grid)]
    lengths = 2 * np.ceil(extents * resolution / 2 - MIN_BORDER_COVERAGE).astype(int).clip(min=1)
    for axis, length in enumerate(lengths):
        source_length = box.shape[axis]
        step = source_length / length
        starts = np.round(step * np.arange(length)) if step > 1 else step * (np.arange(length) + 0.5)
        box = np.logical_or.reduceat(box, starts.astype(int), axis=axis)
    margins = (resolution - lengths) // 2
    return np.pad(box, np.column_stack([margins, margins]))


def compute_box_diagonals(packed: np.ndarray) -> np.ndarray:
    """Return the diagonals, (n,), of the bounding boxes of n packed grids, as multiples of the grid's edge."""
    return np.linalg.norm(compute_box_extents(packed), axis=1)


def compute_voxel_centres(grid: np.ndarray) -> np.ndarray:
    """Return the centres, (n, 3) in world space, of the occupied voxels of one unpacked grid, in C order."""
    return (np.argwhere(grid) + 0.5) / len(grid) - 0.5


def find_support_voxels(grid: np.ndarray) -> np.ndarray:
    """Return the mask, (N, N, N), of the voxels on horizontal, upward-facing surfaces of one unpacked grid.

    Such a voxel and its eight neighbours in the xz plane are occupied, and the voxels above them are empty.
    """
    occupied_above = np.pad(grid, ((0, 0), (0, 1), (0, 0)))[:, 1:]
    top_voxels = np.pad(grid & ~occupied_above, ((1, 1), (0, 0), (1, 1)))
    eroded_along_x = top_voxels[:-2] & top_voxels[1:-1] & top_voxels[2:]
    return eroded_along_x[..., :-2] & eroded_along_x[..., 1:-1] & eroded_along_x[..., 2:]
