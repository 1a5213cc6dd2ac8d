import numpy as np
import pytest
import trimesh
from support import build_asymmetric_mesh

from cpg3d.geometry.camera import ALL_ROTATIONS, rotate_grid
from cpg3d.geometry.grids import compute_iou, max_pool_grid, pack_grids
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh


def from_trimesh(mesh):
    return Mesh.from_arrays(np.asarray(mesh.vertices), np.asarray(mesh.faces), colours=(1, 1, 1))


def voxelize_trimesh(mesh, resolution):
    return voxelize_mesh(from_trimesh(mesh), [resolution])[resolution]


def test_sphere_has_the_expected_volume_and_consistent_resolutions():
    grids = voxelize_mesh(from_trimesh(trimesh.creation.icosphere(4)), [32, 128])
    assert np.pi / 6 < grids[128].mean() < np.pi / 6 * 1.05
    assert np.array_equal(max_pool_grid(grids[128], 32), grids[32])


def test_only_voxels_that_intersect_a_triangle_are_occupied():
    rng = np.random.default_rng(0)
    for _ in range(10):
        triangle = trimesh.Trimesh(rng.random((3, 3)), [[0, 1, 2]])
        points, _ = trimesh.sample.sample_surface(triangle, 200_000, seed=0)
        world_points = (points - triangle.bounds.mean(axis=0)) / triangle.extents.max()
        sampled_voxels = (world_points * 32 + 16).astype(int).clip(0, 31)
        grid = voxelize_trimesh(triangle, 32)
        assert grid[tuple(sampled_voxels.T)].all()
        assert len(np.unique(sampled_voxels, axis=0)) > 0.85 * grid.sum()


def test_part_thinner_than_a_voxel_is_kept():
    base = trimesh.creation.box(bounds=[[0, 0, 0], [1, 0.1, 1]])
    wire = trimesh.creation.box(bounds=[[0.3, 0, 0.3], [0.3001, 1, 0.3001]])
    assert voxelize_trimesh(base + wire, 32)[9, :, 9].all()


@pytest.mark.parametrize("defect", ["holes", "duplicate faces", "reversed winding", "self-intersection"])
def test_defective_surface_is_filled(defect):
    sphere = trimesh.creation.icosphere(5)
    defective_meshes = {
        "holes": trimesh.Trimesh(sphere.vertices, np.delete(sphere.faces, np.s_[::97], axis=0)),
        "duplicate faces": sphere + sphere,
        "reversed winding": trimesh.Trimesh(sphere.vertices, sphere.faces[:, ::-1]),
        "self-intersection": sphere + trimesh.creation.box([1.16] * 3),
    }
    actual = voxelize_trimesh(defective_meshes[defect], 128)
    expected = voxelize_trimesh(sphere, 128)
    assert compute_iou(pack_grids(actual), pack_grids(expected)) > 0.999


def test_open_hemisphere_is_not_filled():
    sphere = trimesh.creation.icosphere(4)
    hemisphere = trimesh.Trimesh(sphere.vertices, sphere.faces[sphere.triangles_center[:, 1] < 0])
    assert voxelize_trimesh(hemisphere, 64).mean() < 0.05


def test_rotation_commutes_with_voxelization():
    mesh = build_asymmetric_mesh()
    grid = voxelize_trimesh(mesh, 32)
    assert len({rotate_grid(grid, rotation).tobytes() for rotation in ALL_ROTATIONS}) == 24
    for rotation in ALL_ROTATIONS:
        rotated_mesh = trimesh.Trimesh(mesh.vertices @ rotation.T, mesh.faces)
        assert np.array_equal(voxelize_trimesh(rotated_mesh, 32), rotate_grid(grid, rotation))
