"""The meshes and files of a Reconstruction."""

import numpy as np
import pytest
import trimesh
from PIL import Image
from pygltflib import GLTF2
from support import build_asymmetric_mesh

from cpg3d.errors import UserError
from cpg3d.formats.voxels import read_binvox
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.inference.colouring import CameraView
from cpg3d.inference.result import Reconstruction

MESH_FORMATS = ["glb", "obj", "stl", "ply"]


def build_result(occupancy, colour=(0, 0, 0, 0)):
    camera_view = CameraView(Image.new("RGBA", (8, 8), colour), Image.new("L", (8, 8), 255), None)
    return Reconstruction(occupancy, [camera_view], priors=[], doubts=[], match=None, nearest=[])


def load_welded_mesh(path):
    mesh = trimesh.load_mesh(path)
    mesh.merge_vertices(merge_tex=True, merge_norm=True)
    return mesh


@pytest.fixture(scope="module")
def asymmetric_grid():
    source = build_asymmetric_mesh()
    mesh = Mesh.from_arrays(np.asarray(source.vertices), np.asarray(source.faces), (1, 1, 1))
    return voxelize_mesh(mesh, [32])[32]


@pytest.mark.parametrize("file_format", MESH_FORMATS)
def test_noise_with_values_equal_to_the_threshold_reloads_as_a_closed_mesh(file_format, tmp_path):
    occupancy = np.random.default_rng(0).choice(np.float32([0, 0.1, 0.4, 0.7, 1]), (32, 32, 32))
    path = tmp_path / f"noise.{file_format}"
    build_result(occupancy).save(path)
    assert load_welded_mesh(path).is_volume


@pytest.mark.parametrize("file_format", MESH_FORMATS)
def test_a_saved_mesh_is_closed_and_has_the_documented_axes(file_format, asymmetric_grid, tmp_path):
    path = tmp_path / f"shape.{file_format}"
    build_result(asymmetric_grid * 0.8).save(path)
    mesh = load_welded_mesh(path)
    x, y, z = (np.argwhere(asymmetric_grid).mean(axis=0) + 0.5) / 32 - 0.5
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(asymmetric_grid.mean(), rel=0.05)
    height = y - (np.argwhere(asymmetric_grid)[:, 1].min() / 32 - 0.5)
    if file_format in ("stl", "ply"):
        assert mesh.center_mass == pytest.approx([-z, -x, height], abs=0.005)
        assert mesh.bounds[0, 2] == 0
    else:
        assert mesh.center_mass == pytest.approx([-z, height, x], abs=0.005)
        assert mesh.bounds[0, 1] == 0


@pytest.mark.parametrize(
    ("file_format", "size", "expected_extent"),
    [("glb", 850, 0.85), ("stl", 850, 850), ("ply", 850, 850), ("obj", 0.85, 0.85)],
)
def test_size_is_converted_to_metres_for_glb_only(file_format, size, expected_extent, asymmetric_grid, tmp_path):
    path = tmp_path / f"shape.{file_format}"
    build_result(asymmetric_grid * 0.8).save(path, size)
    assert trimesh.load_mesh(path).extents.max() == pytest.approx(expected_extent)


def test_a_scaled_mesh_stands_on_the_floor(asymmetric_grid):
    mesh = build_result(asymmetric_grid * 0.8).mesh(size=0.85)
    assert mesh.extents.max() == pytest.approx(0.85)
    assert mesh.bounds[0, 1] == 0


@pytest.mark.parametrize("size", [1e40, 1e-40, 0, -1, np.nan, np.inf])
def test_a_size_out_of_range_is_rejected(size, asymmetric_grid, tmp_path):
    result = build_result(asymmetric_grid * 0.8)
    with pytest.raises(UserError, match="size must be from"):
        result.mesh(size)
    with pytest.raises(UserError, match="size must be from"):
        result.save(tmp_path / "shape.stl", size)
    assert not list(tmp_path.iterdir())


def test_a_glb_size_in_metres_is_rejected_with_its_value_in_millimetres(asymmetric_grid, tmp_path):
    with pytest.raises(UserError, match=r"for 0\.85 m, pass 850"):
        build_result(asymmetric_grid * 0.8).save(tmp_path / "shape.glb", 0.85)


@pytest.mark.parametrize("colour", [(25, 18, 12), (3, 2, 1), (250, 128, 40)])
def test_glb_has_dark_and_bright_colours_in_a_texture(colour, asymmetric_grid, tmp_path):
    path = tmp_path / "shape.glb"
    build_result(asymmetric_grid * 0.8, colour).save(path)
    assert GLTF2.load(path).meshes[0].primitives[0].attributes.COLOR_0 is None
    texture = trimesh.load_mesh(path).visual.material.baseColorTexture
    assert (np.asarray(texture.convert("RGB")) == colour).all()


@pytest.mark.parametrize(("file_format", "read_grid"), [("binvox", read_binvox), ("npy", np.load)])
def test_a_saved_grid_equals_the_thresholded_occupancy(file_format, read_grid, asymmetric_grid, tmp_path):
    path = tmp_path / f"shape.{file_format}"
    build_result(asymmetric_grid * 0.8).save(path)
    assert np.array_equal(read_grid(path), asymmetric_grid)


@pytest.mark.parametrize("file_format", ["glb", "npy"])
def test_saving_an_empty_prediction_is_an_error(file_format, tmp_path):
    with pytest.raises(UserError, match="empty"):
        build_result(np.zeros((32, 32, 32))).save(tmp_path / f"shape.{file_format}")
    assert not list(tmp_path.iterdir())


def test_a_mesh_keeps_a_detached_leg_and_omits_cavities_specks_and_neighbouring_objects():
    occupancy = np.zeros((32, 32, 32))
    occupancy[2:14, 14:26, 2:14] = 1
    occupancy[8, 20, 8] = 0
    occupancy[2:5, 2:12, 2:5] = 1
    occupancy[10, 2, 10] = 1
    occupancy[20:30, 2:12, 2:12] = 1
    result = build_result(occupancy)
    assert result.mesh().body_count == 2
    assert result.mesh().extents == pytest.approx(np.array([12, 24, 12]) / 32, abs=0.01)
    assert result.grid[10, 2, 10]


@pytest.mark.parametrize(("file_format", "up_axis", "expected"), [("glb", 1, 0.45), ("obj", 1, 450), ("stl", 2, 450)])
def test_height_sets_the_vertical_extent(file_format, up_axis, expected, asymmetric_grid, tmp_path):
    path = tmp_path / f"shape.{file_format}"
    build_result(asymmetric_grid * 0.8).save(path, height=450)
    mesh = trimesh.load_mesh(path)
    assert mesh.bounds[:, up_axis] == pytest.approx([0, expected], abs=1e-6)
    assert mesh.extents.max() > 1.3 * expected


@pytest.mark.parametrize("file_format", MESH_FORMATS)
def test_a_decimated_mesh_is_closed_and_keeps_its_size_and_volume(file_format, asymmetric_grid, tmp_path):
    result = build_result(asymmetric_grid * 0.8)
    path = tmp_path / f"shape.{file_format}"
    result.save(path, 1000, max_faces=200)
    mesh = load_welded_mesh(path)
    assert 150 < len(mesh.faces) <= 200
    assert mesh.is_volume
    assert mesh.extents.max() == pytest.approx(1 if file_format == "glb" else 1000)
    assert mesh.volume == pytest.approx(result.mesh(mesh.extents.max()).volume, rel=0.08)


def test_a_mesh_within_max_faces_is_unchanged(asymmetric_grid):
    result = build_result(asymmetric_grid * 0.8)
    assert result.encode_file("glb", max_faces=len(result.mesh().faces)) == result.encode_file("glb")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 850, "height": 400}, "size or height, not both"),
        ({"height": 0}, "height must be from"),
        ({"height": 0.9}, "height is in millimetres"),
        ({"max_faces": 99}, "max_faces must be an integer of at least 100"),
        ({"max_faces": 500.5}, "max_faces must be an integer"),
    ],
)
def test_an_invalid_mesh_option_is_rejected(options, message, asymmetric_grid, tmp_path):
    with pytest.raises(UserError, match=message):
        build_result(asymmetric_grid * 0.8).save(tmp_path / "shape.glb", **options)
    assert not list(tmp_path.iterdir())
