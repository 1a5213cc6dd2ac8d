"""Vertex colours, from rendered photos of a mesh with known colours."""

import numpy as np
import pytest
import trimesh
from PIL import Image
from pygltflib import GLTF2

from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.camera import look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.inference.colouring import CameraView, remove_shading
from cpg3d.inference.export import MESH_FORMAT_AXES
from cpg3d.inference.result import Reconstruction
from cpg3d.rendering.rasterizer import Fragments

RED = (0.8, 0.2, 0.2)
BLUE = (0.2, 0.2, 0.8)
YELLOW = (0.8, 0.8, 0.2)


def build_box(min_corner, max_corner, colour):
    box = trimesh.creation.box(bounds=[min_corner, max_corner])
    return Mesh.from_arrays(np.asarray(box.vertices), np.asarray(box.faces), colour)


# A red front, a blue middle and a yellow back. Seen from the front, the tall middle occludes the back.
THREE_COLOUR_MESH = Mesh.from_parts(
    [
        build_box([0.15, -0.3, -0.3], [0.5, 0, 0.3], RED),
        build_box([-0.2, -0.3, -0.35], [0.15, 0.3, 0.35], BLUE),
        build_box([-0.5, -0.3, -0.15], [-0.2, -0.1, 0.15], YELLOW),
    ]
)


def build_reconstruction(*azimuths, camera_error=0):
    """Return the true shape, with a photo on a green background from each azimuth. `camera_error` is in degrees."""
    camera_views = []
    for azimuth in azimuths:
        fragments = Fragments.from_mesh(THREE_COLOUR_MESH, look_at(azimuth, 15, 2), 165)
        cut_out = fragments.to_image(fragments.colours)
        photo = Image.alpha_composite(Image.new("RGBA", cut_out.size, "lime"), cut_out)
        estimated_camera = look_at(azimuth + camera_error, 15 + camera_error, 2 - camera_error / 30)
        camera_views.append(CameraView(photo, cut_out.getchannel("A"), estimated_camera))
    occupancy = voxelize_mesh(THREE_COLOUR_MESH, [32])[32].astype(np.float32)
    return Reconstruction(occupancy, camera_views, priors=[], doubts=[], match=None, nearest=[])


def get_nearest_vertex_colour(result, point):
    surface = result.coloured_surface
    vertex_index = np.linalg.norm(surface.mesh.vertices - point, axis=1).argmin()
    return result.mesh().visual.vertex_colors[vertex_index, :3] / 255


@pytest.mark.parametrize("z_sign", [1, -1])
def test_side_view_colours_the_visible_side_and_its_reflection(z_sign):
    result = build_reconstruction(90)
    assert get_nearest_vertex_colour(result, [0.35, -0.15, 0.3 * z_sign]) == pytest.approx(RED, abs=0.1)
    assert get_nearest_vertex_colour(result, [0, 0, 0.35 * z_sign]) == pytest.approx(BLUE, abs=0.1)
    assert get_nearest_vertex_colour(result, [-0.4, -0.2, 0.15 * z_sign]) == pytest.approx(YELLOW, abs=0.1)


def test_occluded_vertex_does_not_take_the_colour_of_its_occluder():
    assert get_nearest_vertex_colour(build_reconstruction(0), [-0.2, -0.2, 0.25]) == pytest.approx(BLUE, abs=0.2)


def test_vertex_takes_its_colour_from_the_photo_in_which_it_is_visible():
    result = build_reconstruction(0, 180)
    assert get_nearest_vertex_colour(result, [-0.5, -0.2, 0]) == pytest.approx(YELLOW, abs=0.1)
    assert get_nearest_vertex_colour(result, [0.5, -0.15, 0]) == pytest.approx(RED, abs=0.1)


def test_background_colour_is_not_sampled_despite_camera_error():
    _, _, colours = build_reconstruction(20, camera_error=10).coloured_surface
    red, green, _ = colours.T
    assert (green - red).max() < 0.03


@pytest.mark.parametrize(("file_format", "max_faces"), [("glb", None), ("glb", 100), ("ply", None), ("obj", None)])
def test_exported_mesh_has_the_colours_of_the_photo(file_format, max_faces, tmp_path):
    result = build_reconstruction(90)
    path = tmp_path / f"mesh.{file_format}"
    result.save(path, max_faces=max_faces)

    mesh = read_mesh(MeshFiles(path, tmp_path), MESH_FORMAT_AXES[file_format])
    fragments = Fragments.from_mesh(mesh, look_at(80, 10, 3), 64)
    x = fragments.points[:, 0]
    for is_in_part, expected in ((x > 0.3, RED), (np.abs(x) < 0.08, BLUE), (x < -0.35, YELLOW)):
        assert fragments.colours[is_in_part].mean(axis=0) == pytest.approx(expected, abs=0.06)
    if file_format == "glb":
        material = GLTF2.load(path).materials[0].pbrMetallicRoughness
        assert material.baseColorFactor == [1, 1, 1, 1]
        assert material.metallicFactor == 0


def test_shading_is_removed_and_dark_materials_are_preserved():
    dark_blue = (0.1, 0.1, 0.4)
    colours = np.repeat([RED, 0.6 * np.array(RED), dark_blue, (0.03, 0.03, 0.03)], 50, axis=0)
    lit_red, shaded_red, blue, black = remove_shading(colours)[::50]
    assert lit_red == pytest.approx(RED, abs=0.01)
    assert blue == pytest.approx(dark_blue, abs=0.01)
    assert shaded_red == pytest.approx(RED, abs=0.13)
    assert black.max() < 0.06
