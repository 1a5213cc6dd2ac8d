"""The F-score, compared with reference implementations."""

import mcubes
import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from benchmarks.baselines import plain_fscore
from cpg3d.evaluation.metrics import build_triangle_table, compute_fscore, compute_matched_fractions, extract_surface
from cpg3d.formats.voxels import read_binvox


def compute_grid_fscore(predicted_grid, target_grid):
    return compute_fscore(extract_surface(predicted_grid), extract_surface(target_grid), np.random.default_rng(0))


def test_matched_fractions_equal_those_of_a_kd_tree():
    def compute_expected_fraction(query_points, reference_points):
        distances, _ = KDTree(reference_points).query(query_points)
        return (distances < 0.01).mean()

    first_points, second_points = np.random.default_rng(0).random((2, 30_000, 3)) * [1, 1, 0.1]
    expected_fractions = [
        compute_expected_fraction(first_points, second_points),
        compute_expected_fraction(second_points, first_points),
    ]
    assert compute_matched_fractions(first_points, second_points) == pytest.approx(expected_fractions, abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_surface_equals_marching_cubes_on_the_full_grid(seed):
    occupancy = np.random.default_rng(seed).random((9, 20, 31)) < 0.2 + 0.3 * seed
    grid = np.pad(occupancy, [(3, 20), (12, 0), (0, 1)])
    vertices, faces = mcubes.marching_cubes(np.pad(grid, 1).astype(float), 0)

    surface = extract_surface(grid)
    triangles = build_triangle_table().triangles[surface.table_indices]
    # Convert the edge vectors to vertices.
    triangles[:, 1:] += triangles[:, :1]
    assert np.array_equal(triangles + surface.cells[:, None], vertices[faces])

    points = surface.sample_points(np.random.default_rng(0)) * (len(grid) + 1)
    distances, _ = KDTree(vertices).query(points)
    assert distances.max() < 3**0.5 / 2
    assert points.mean(axis=0) == pytest.approx(trimesh.Trimesh(vertices, faces).centroid, abs=0.4)


def test_empty_and_distant_grids_score_zero():
    back_slab, front_slab, empty_grid = np.zeros((3, 32, 32, 32), bool)
    back_slab[:4] = True
    front_slab[-4:] = True
    assert compute_grid_fscore(back_slab, front_slab) == 0
    assert compute_grid_fscore(back_slab, empty_grid) == 0
    assert compute_grid_fscore(empty_grid, empty_grid) == 0


def test_the_fscore_of_real_grids_is_deterministic_and_matches_the_reference(real):
    paths = sorted((real / "samples/r2n2").rglob("*.binvox"))
    assert len(paths) == 6
    for target_grid in map(read_binvox, paths):
        for predicted_grid in (np.roll(target_grid, 1, axis=0), target_grid):
            fscore = compute_grid_fscore(predicted_grid, target_grid)
            assert fscore == compute_grid_fscore(predicted_grid, target_grid)
            assert fscore == pytest.approx(plain_fscore(predicted_grid, target_grid), abs=0.025)
        assert 0.4 < compute_grid_fscore(target_grid, target_grid) < 0.95
