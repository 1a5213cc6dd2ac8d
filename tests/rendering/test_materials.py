"""The smoothed surface of a grid, and materials by part."""

import numpy as np
import pytest
import trimesh

from cpg3d.formats.meshes.files import DEFAULT_COLOUR
from cpg3d.geometry.camera import look_at, project_points
from cpg3d.geometry.surface import extract_smoothed_surface
from cpg3d.rendering.materials import PartKind, classify_voxels
from cpg3d.rendering.rasterizer import render_mesh
from cpg3d.rendering.views import ViewRenderer

CAMERA = look_at(azimuth=20, elevation=25, distance=2)
IMAGE_SIZE = 300
LEG_VOXEL = (25, 5, 25)
SEAT_VOXEL = (18, 15, 16)
BACK_VOXEL = (7, 26, 16)


def build_chair():
    """Return a 32^3 chair with legs of one voxel."""
    grid = np.zeros((32, 32, 32), bool)
    grid[6:26, 14:16, 6:26] = True
    grid[6:8, 14:, 6:26] = True
    grid[6:26:19, :14, 6:26:19] = True
    return grid


def read_pixel(image, voxel):
    """Return the RGBA value at the projection of the centre of `voxel`."""
    (point,), _ = project_points(CAMERA, (np.array([voxel]) + 0.5) / 32 - 0.5)
    column, row = ((point + 1) * IMAGE_SIZE / 2).astype(int)
    return np.asarray(image, float)[row, column]


def test_smoothed_surface_is_closed_and_keeps_the_bounds_and_thin_legs():
    grid = build_chair()
    mesh = extract_smoothed_surface(grid, DEFAULT_COLOUR)
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    assert solid.is_watertight
    assert 0.7 < solid.volume / grid.mean() < 1
    np.testing.assert_allclose((solid.bounds + 0.5) * 32, [[6, 0, 6], [26, 32, 26]], atol=0.45)
    assert read_pixel(render_mesh(mesh, CAMERA, IMAGE_SIZE), LEG_VOXEL)[3] > 127


def test_legs_seat_and_back_are_different_parts():
    kinds = classify_voxels(build_chair())
    assert kinds[LEG_VOXEL] == PartKind.FRAME
    assert kinds[SEAT_VOXEL] == PartKind.SLAB
    assert kinds[BACK_VOXEL] == PartKind.PANEL


@pytest.mark.parametrize(("colour", "has_random_materials"), [(DEFAULT_COLOUR, True), ((0.8, 0.1, 0.1), False)])
def test_only_a_mesh_without_colour_gets_materials_by_part(colour, has_random_materials):
    grid = build_chair()
    renderer = ViewRenderer(extract_smoothed_surface(grid, colour), grid, np.random.default_rng(0))
    images = [renderer.render_with_fixed_lighting(CAMERA, IMAGE_SIZE) for _ in range(10)]
    ratios = [(read_pixel(image, LEG_VOXEL) + 1) / (read_pixel(image, SEAT_VOXEL) + 1) for image in images]
    assert (np.ptp(np.log(ratios), axis=0).max() > 1) == has_random_materials
