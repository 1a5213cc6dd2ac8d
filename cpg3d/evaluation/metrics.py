"""F-score@1% by the protocol of the published results, Chamfer distance, and bootstrap confidence intervals."""

import math
from functools import cache
from typing import NamedTuple

import numba
import numpy as np

from cpg3d.geometry.grids import compute_iou, find_bounding_box, pack_grids
from cpg3d.geometry.surface import run_marching_cubes

FSCORE_POINT_COUNT = 8192
"""The number of points sampled from each surface."""
FSCORE_DISTANCE = 0.01
"""The distance below which two points match, in the unit cube."""
CHAMFER_POINT_COUNT = 1024
MAX_CHAMFER_DISTANCE = 2 * math.sqrt(3)
"""The score of an empty grid: the unit cube's diagonal in both directions."""
BOOTSTRAP_RESAMPLE_COUNT = 2000


class Score(NamedTuple):
    iou: float
    fscore: float
    chamfer: float


WORST_SCORE = Score(iou=0, fscore=0, chamfer=MAX_CHAMFER_DISTANCE)


class TriangleTable(NamedTuple):
    """The T triangles of all 256 marching cubes cases, in the coordinates of one cell."""

    triangles: np.ndarray
    """(T, 3, 3): for each triangle, its first vertex and the edge vectors from there to the other two."""
    areas: np.ndarray
    """(T,): twice each triangle's area. Only the ratios are used."""
    case_offsets: np.ndarray
    """(257,): case `c` has the triangles from `case_offsets[c]` up to `case_offsets[c + 1]`."""


class Surface(NamedTuple):
    """The F triangles of a grid's marching cubes surface, each as a cell and a row of the `TriangleTable`."""

    cells: np.ndarray
    """(F, 3): cell coordinates in the grid, after padding it by one voxel."""
    table_indices: np.ndarray
    """(F,)."""
    cumulative_areas: np.ndarray
    """(F,)."""
    resolution: int

    def sample_points(self, rng: np.random.Generator, count: int = FSCORE_POINT_COUNT) -> np.ndarray:
        """Return (count, 3) points in the unit cube, distributed uniformly by area."""
        area_positions = np.sort(rng.random(count)) * self.cumulative_areas[-1]
        face_indices = np.searchsorted(self.cumulative_areas, area_positions)
        triangles = build_triangle_table().triangles.take(self.table_indices[face_indices], axis=0)
        origins, first_edges, second_edges = triangles.transpose(1, 0, 2)
        # (u, v) is uniform in the parallelogram of the two edges. Points in its far half are reflected to (1-u, 1-v).
        u, v = rng.random((2, count, 1))
        is_reflected = u + v > 1
        offsets = np.abs(is_reflected - u) * first_edges + np.abs(is_reflected - v) * second_edges
        return (self.cells.take(face_indices, axis=0) + origins + offsets) / (self.resolution + 1)


@cache
def build_triangle_table() -> TriangleTable:
    """Run marching cubes on each of the 256 binary cells.

    The protocol's iso-level is 0, which puts every vertex on an empty voxel. A cell's triangles therefore depend only
    on its case.
    """
    cases = np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, 2, 2, 2)
    triangles_by_case = []
    for case in cases:
        vertices, faces = run_marching_cubes(case, 0)
        triangles_by_case.append(vertices[faces.astype(int)].reshape(-1, 3, 3))
    triangles = np.concatenate(triangles_by_case)
    triangles[:, 1:] -= triangles[:, :1]
    return TriangleTable(
        triangles=triangles,
        areas=np.linalg.norm(np.cross(triangles[:, 1], triangles[:, 2]), axis=1),
        case_offsets=np.cumsum([0, *map(len, triangles_by_case)]),
    )


def extract_surface(grid: np.ndarray) -> Surface | None:
    """Return the surface of a boolean (N, N, N) `grid`, or None if the grid is empty."""
    if not grid.any():
        return None
    table = build_triangle_table()
    bounding_box = find_bounding_box(grid)

    # A cell's case has one bit for each of its eight voxels. The bits are combined along z, then y, then x.
    cases = np.pad(grid[bounding_box], 1).view(np.uint8)
    cases = 2 * cases[:, :, :-1] + cases[:, :, 1:]
    cases = 4 * cases[:, :-1] + cases[:, 1:]
    cases = 16 * cases[:-1] + cases[1:]

    surface_cell_indices = np.flatnonzero((cases > 0) & (cases < 255))
    surface_cases = cases.ravel()[surface_cell_indices]
    cells = np.stack(np.unravel_index(surface_cell_indices, cases.shape), axis=1)
    cells += [extent.start for extent in bounding_box]

    # Concatenate the cells' ranges of table rows.
    table_offsets = table.case_offsets[surface_cases]
    triangle_counts = np.diff(table.case_offsets)[surface_cases]
    output_offsets = triangle_counts.cumsum() - triangle_counts
    table_indices = np.repeat(table_offsets - output_offsets, triangle_counts) + np.arange(triangle_counts.sum())
    return Surface(
        cells=cells.astype(np.uint8).repeat(triangle_counts, axis=0),
        table_indices=table_indices,
        cumulative_areas=table.areas[table_indices].cumsum(),
        resolution=len(grid),
    )


def compute_fscore(predicted: Surface | None, target: Surface | None, rng: np.random.Generator) -> float:
    """Return the F-score@1% of two surfaces, or 0 if either is None.

    The two point sets are sampled independently, so even a perfect prediction scores well below 1.
    """
    if predicted is None or target is None:
        return 0.0
    precision, recall = compute_matched_fractions(predicted.sample_points(rng), target.sample_points(rng))
    if precision == 0:
        return 0.0
    return 2 * precision * recall / (precision + recall)


@numba.njit(cache=True)
def compute_matched_fractions(first_points: np.ndarray, second_points: np.ndarray) -> tuple[float, float]:
    """For each of two (P, 3) point sets in the unit cube, return the fraction within `FSCORE_DISTANCE` of the other.

    `second_points` is sorted into a 2D grid of bins of that width along x and y, so each query searches 3 x 3 bins.
    """
    # The bin coordinates are offset by 1, so that every bin has neighbours in all directions.
    bins_per_axis = int(1 / FSCORE_DISTANCE) + 4
    x_bins = (second_points[:, 0] / FSCORE_DISTANCE).astype(np.int64) + 1
    y_bins = (second_points[:, 1] / FSCORE_DISTANCE).astype(np.int64) + 1
    bin_indices = x_bins * bins_per_axis + y_bins
    sorted_points = second_points[np.argsort(bin_indices)]
    bin_offsets = np.cumsum(np.bincount(bin_indices + 1, minlength=bins_per_axis * bins_per_axis + 1))

    first_matched = np.zeros(len(first_points))
    second_matched = np.zeros(len(sorted_points))
    for first_index in range(len(first_points)):
        x = first_points[first_index, 0]
        y = first_points[first_index, 1]
        z = first_points[first_index, 2]
        for x_offset in range(3):
            # Three bins that are adjacent along y are contiguous in `sorted_points`.
            start_bin = (int(x / FSCORE_DISTANCE) + x_offset) * bins_per_axis + int(y / FSCORE_DISTANCE)
            for second_index in range(bin_offsets[start_bin], bin_offsets[start_bin + 3]):
                dx = sorted_points[second_index, 0] - x
                dy = sorted_points[second_index, 1] - y
                dz = sorted_points[second_index, 2] - z
                if dx**2 + dy**2 + dz**2 < FSCORE_DISTANCE**2:
                    first_matched[first_index] = 1
                    second_matched[second_index] = 1
    return first_matched.mean(), second_matched.mean()


def compute_chamfer_distance(predicted: Surface | None, target: Surface | None, rng: np.random.Generator) -> float:
    """Return the sum over both directions of the mean distance from a point to the nearest on the other surface.

    The formula and the point count are those of Sun et al., "Pix3D", CVPR 2018. The distances are not squared.
    """
    if predicted is None or target is None:
        return MAX_CHAMFER_DISTANCE
    first_points, second_points = (
        surface.sample_points(rng, CHAMFER_POINT_COUNT).T.astype(np.float32, order="C")
        for surface in (predicted, target)
    )
    return compute_mean_distance(first_points, second_points) + compute_mean_distance(second_points, first_points)


@numba.njit(cache=True, fastmath=True)
def compute_mean_distance(queries: np.ndarray, points: np.ndarray) -> float:
    """Return the mean distance from each of the (3, Q) `queries` to the nearest of the (3, P) `points`.

    The inner loop is vectorized, which for CHAMFER_POINT_COUNT points is faster than a k-d tree.
    """
    squared_distances = np.full(queries.shape[1], MAX_CHAMFER_DISTANCE**2, np.float32)
    for point_index in range(points.shape[1]):
        x = points[0, point_index]
        y = points[1, point_index]
        z = points[2, point_index]
        for query_index in range(queries.shape[1]):
            dx = queries[0, query_index] - x
            dy = queries[1, query_index] - y
            dz = queries[2, query_index] - z
            squared_distances[query_index] = min(squared_distances[query_index], dx * dx + dy * dy + dz * dz)
    return float(np.sqrt(squared_distances).mean())


class PreparedGrid(NamedTuple):
    """What the metrics read of a grid, so that a grid that is scored several times is meshed once."""

    packed: np.ndarray
    surface: Surface | None

    @classmethod
    def from_grid(cls, grid: np.ndarray) -> "PreparedGrid":
        return cls(pack_grids(grid), extract_surface(grid))


def compute_score(predicted: PreparedGrid, target: PreparedGrid, seed: int) -> Score:
    """Return every metric for two grids of one resolution. `seed` determines the points on their surfaces."""
    rng = np.random.default_rng(seed)
    return Score(
        iou=float(compute_iou(predicted.packed, target.packed)),
        fscore=compute_fscore(predicted.surface, target.surface, rng),
        chamfer=compute_chamfer_distance(predicted.surface, target.surface, rng),
    )


def compute_bootstrap_interval(values: np.ndarray, shape_ids: np.ndarray) -> list[float]:
    """Return the 95% bootstrap interval [low, high] of the mean of `values`, (runs, samples).

    `shape_ids`, (samples,), identifies each sample's shape. Runs and shapes are resampled, not samples, because the
    scores of one shape's views are correlated.
    """
    rng = np.random.default_rng(0)
    _, shape_indices = np.unique(shape_ids, return_inverse=True)
    sample_counts = np.bincount(shape_indices)
    shape_sums = np.stack([np.bincount(shape_indices, weights=run_values) for run_values in values])
    run_count, shape_count = shape_sums.shape
    means = []
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT):
        sampled_runs = rng.integers(run_count, size=run_count)
        sampled_shapes = rng.integers(shape_count, size=shape_count)
        total = shape_sums[sampled_runs].mean(axis=0)[sampled_shapes].sum()
        means.append(total / sample_counts[sampled_shapes].sum())
    return np.percentile(means, [2.5, 97.5]).tolist()
