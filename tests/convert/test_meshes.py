"""The `meshes` source: file formats, axes, textures and invalid files."""

import codecs
import json
import os
import re
import shutil
from importlib import import_module

import numpy as np
import pytest
import trimesh
from PIL import Image
from support import build_asymmetric_mesh, compute_mask_iou, run_command, run_shard, train_in_process

from cpg3d import load
from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, files, read_mesh
from cpg3d.geometry.camera import look_at
from cpg3d.geometry.grids import compute_iou, unpack_grids
from cpg3d.rendering.rasterizer import render_mesh
from cpg3d.storage.reader import DatasetReader

SQUARE_OBJ = """mtllib {mtl_name}
usemtl paint
v 0 0 1
v 0 0 0
v 0 1 0
v 0 1 1
vt 0 0
vt 1 0
vt 1 1
vt 0 1
f 1/1 2/2 3/3 4/4
"""


def build_y_up_mesh():
    """Return the asymmetric mesh in the default input axes: up +y, front +z."""
    mesh = build_asymmetric_mesh()
    x, y, z = mesh.vertices.T
    return trimesh.Trimesh(np.stack([-z, y, x], axis=1), mesh.faces)


def build_z_up_mesh(width_scale=1):
    """Return the same mesh with up +z and front -y."""
    mesh = build_y_up_mesh()
    x, y, z = mesh.vertices.T
    return trimesh.Trimesh(np.stack([x * width_scale, -z, y], axis=1), mesh.faces)


def convert_meshes(root, *options):
    """Convert `root` to its sibling directory `out`. Return the dataset and its packed 32^3 grids."""
    run_shard("meshes", root, "--out", root.parent / "out", "--views", 1, "--resolutions", 32, "--no-priors", *options)
    dataset = DatasetReader(root.parent / "out")
    return dataset, dataset.get_grid_reader(32).read(np.arange(len(dataset.ids)))


def read_rejections(dataset):
    return json.loads((dataset.root / "rejects.json").read_text())


def create_directory(path):
    path.mkdir(parents=True)
    return path


def write_textured_square(root, mtl_name, texture_name):
    """Write `m/m.obj`, `m/m.mtl` and `textures/my wood.png`. The files refer to each other by the given names."""
    texture = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
    Image.fromarray(texture).save(create_directory(root / "textures") / "my wood.png")
    obj_path = create_directory(root / "m") / "m.obj"
    obj_path.write_text(SQUARE_OBJ.format(mtl_name=mtl_name))
    (root / "m/m.mtl").write_text(f"newmtl paint\r\n\tKd 0.5 0.5 0.5\r\n\tmap_Kd {texture_name}\r\n", "utf-8-sig")
    return obj_path


def render_corner_colours(obj_path, allowed_root):
    """Return the RGB colours of the square's top left, top right and bottom left corners, seen from the front."""
    mesh = read_mesh(MeshFiles(obj_path, allowed_root), np.eye(3)).fit_to_unit_cube()
    image = np.asarray(render_mesh(mesh, look_at(0, 0, 1.5)))
    return image[[50, 50, 90], [50, 90, 50], :3]


def test_all_formats_and_encodings_give_the_same_grid(tmp_path):
    class_directory = create_directory(tmp_path / "in/things")
    mesh = build_y_up_mesh()
    for name in ("a.obj", "a.glb", "b.STL", "c.v2 #3 é.ply", "d.off"):
        mesh.export(class_directory / name)
    mesh.export(class_directory / "ascii.stl", file_type="stl_ascii")
    obj_text = "".join(f"v {x} {y} {z}\n" for x, y, z in mesh.vertices)
    obj_text += "".join(f"f {a} {b} {c}\n" for a, b, c in mesh.faces + 1)
    relative_index_text = ""
    for triangle in mesh.triangles:
        relative_index_text += "".join(f"v {x} {y} {z}\n" for x, y, z in triangle) + "f -3 -2 -1\n"
    file_contents = {
        **trimesh.exchange.gltf.export_gltf(mesh.scene()),
        "bom.obj": codecs.BOM_UTF8 + obj_text.replace("\n", "\r\n").encode(),
        "latin.obj": ("# modèle\nmtllib perdu.mtl\nusemtl chêne\n" + obj_text).encode("latin-1"),
        "tabs.obj": obj_text.replace(" ", "\t").replace("\nf", "\n  f").encode(),
        "relative.obj": relative_index_text.encode(),
        "unused vertex.obj": (obj_text + "v 99 99 99\n").encode(),
        os.fsdecode(b"caf\xe9.obj"): obj_text.encode(),
        "._a.obj": b"invalid",
        "notes.txt": b"invalid",
    }
    for name, content in file_contents.items():
        (class_directory / name).write_bytes(content)

    dataset, grids = convert_meshes(tmp_path / "in")
    assert len(dataset.ids) == 13
    assert dataset.manifest.rejected == {}
    assert dataset.manifest.classes == ["things"]
    assert {"a.obj", "a.glb", "b", "c.v2 #3 é"} <= set(dataset.ids)
    assert compute_iou(grids, grids[0]).min() == 1
    assert len(set(dataset.splits)) == 1, "near-duplicates must have the same split"
    x, y, z = np.nonzero(unpack_grids(grids[0]))
    assert x[y == y.max()].max() < 8, "the highest component must be at the back"
    assert y[x == 31].max() < 12, "the front component must be at low y"
    assert z[x == 31].max() < 16, "the front component must be at low z"


def test_up_and_front_options_rotate_the_mesh(tmp_path):
    build_y_up_mesh().export(create_directory(tmp_path / "y_up/in") / "m.obj")
    build_z_up_mesh().export(create_directory(tmp_path / "z_up/in") / "m.obj")
    _, y_up_grids = convert_meshes(tmp_path / "y_up/in")
    _, z_up_grids = convert_meshes(tmp_path / "z_up/in", "--up", "z", "--front=-y")
    assert np.array_equal(y_up_grids, z_up_grids)


def test_views_match_the_projected_grid(tmp_path):
    build_y_up_mesh().export(create_directory(tmp_path / "in") / "m.glb")
    run_shard("meshes", tmp_path / "in", "--out", tmp_path / "out", "--views", 6, "--style", "r2n2", "--no-priors")
    dataset = DatasetReader(tmp_path / "out")
    assert compute_mask_iou(dataset, 128) > 0.92
    assert compute_mask_iou(dataset, 128, lambda grid: grid[:, :, ::-1]) < 0.7


def test_a_texture_with_a_windows_path_is_found_and_oriented_correctly(tmp_path):
    obj_path = write_textured_square(tmp_path, "C:\\work\\M.MTL", "..\\textures\\my wood.png")
    assert np.array_equal(render_corner_colours(obj_path, tmp_path) > 100, np.eye(3))


@pytest.mark.parametrize("reference_type", ["relative", "absolute", "link"])
def test_a_mesh_cannot_reference_a_file_outside_the_input_directory(reference_type, tmp_path):
    texture_path = tmp_path / "textures/my wood.png"
    texture_names = {"relative": "../textures/my wood.png", "absolute": texture_path, "link": "link.png"}
    obj_path = write_textured_square(tmp_path, "m.mtl", texture_names[reference_type])
    (tmp_path / "m/link.png").symlink_to(texture_path)
    assert np.ptp(render_corner_colours(obj_path, allowed_root=tmp_path)) > 100
    assert np.ptp(render_corner_colours(obj_path, allowed_root=tmp_path / "m")) == 0


def test_invalid_files_are_rejected_and_valid_files_are_converted(tmp_path):
    root = create_directory(tmp_path / "in")
    build_y_up_mesh().export(root / "valid.glb")
    invalid_files = {
        "empty.obj": b"",
        "points.obj": b"v 0 0 0\nv 1 1 1\n",
        "degenerate.obj": b"v 0 0 0\nv 0 0 0\nv 0 0 0\nf 1 2 3\n",
        "nan.obj": b"v nan 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n",
        "index.off": b"OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n",
        "truncated.glb": (root / "valid.glb").read_bytes()[:300],
        "binary.stl": bytes(range(256)),
        "oversized.ply": b"",
    }
    for name, content in invalid_files.items():
        (root / name).write_bytes(content)
    os.truncate(root / "oversized.ply", files.MAX_BYTES + 1)
    dataset, _ = convert_meshes(root)
    assert dataset.ids == ["valid"]
    rejected_paths = [rejection["cause"].split(": ")[0] for rejection in read_rejections(dataset)]
    assert sorted(rejected_paths) == sorted(str(root / name) for name in invalid_files)


def test_a_mesh_above_the_face_limit_is_rejected(tmp_path, monkeypatch):
    # If this module were first imported under the patch, it would keep the patched limit.
    import_module("cpg3d.formats.meshes.gltf")
    monkeypatch.setattr(files, "MAX_FACES", 40)
    build_y_up_mesh().export(tmp_path / "m.glb")
    with pytest.raises(UserError, match="48 faces; the limit is 40"):
        read_mesh(MeshFiles(tmp_path / "m.glb", tmp_path), np.eye(3))


def test_meshes_without_class_directories_are_clustered(tmp_path):
    root = create_directory(tmp_path / "in")
    for index in range(8):
        trimesh.creation.box([1, 0.1 + index / 50, 1]).export(root / f"slab{index}.stl")
        trimesh.creation.box([0.1 + index / 50, 1, 0.2]).export(root / f"post{index}.stl")
    dataset, _ = convert_meshes(root)
    slab_labels = {dataset.labels[dataset.ids.index(f"slab{index}")] for index in range(8)}
    post_labels = {dataset.labels[dataset.ids.index(f"post{index}")] for index in range(8)}
    assert slab_labels.isdisjoint(post_labels)


def test_axes_sizes_and_sources_are_recorded_and_bank_add_defaults_to_the_axes(tmp_path):
    class_directory = create_directory(tmp_path / "in/things")
    for index in range(24):
        build_z_up_mesh(width_scale=1 + index / 4).export(class_directory / f"{index}.stl")
    prior_options = ("--priors", "--retriever", "pixels", "--retriever-steps", 2)
    dataset, grids = convert_meshes(tmp_path / "in", "--up", "z", "--front=-y", *prior_options)
    shape_index = dataset.ids.index("0")
    record = json.loads((tmp_path / "out/shapes.json").read_text())[shape_index]
    assert (dataset.manifest.up, dataset.manifest.front) == ("z", "-y")
    assert record["source"] == "things/0.stl"
    assert record["size"] == pytest.approx(build_y_up_mesh().extents, rel=1e-5)

    train_in_process(tmp_path / "out", tmp_path / "run", "train.max_steps=1", "train.batch_size=2")
    for name, axis_options in (("default_axes", ()), ("other_axes", ("--up", "y", "--front", "z"))):
        mesh_path = shutil.copy(class_directory / "0.stl", tmp_path / f"{name}.stl")
        run_command("bank", "add", tmp_path / "run", mesh_path, *axis_options)
    default_axes_grid, other_axes_grid = load(tmp_path / "run").predictor.bank_grids[-2:].numpy()
    assert np.array_equal(default_axes_grid, grids[shape_index])
    assert compute_iou(default_axes_grid, other_axes_grid) < 0.5


def test_missing_textures_are_reported_and_invisible_meshes_are_rejected(tmp_path, capsys):
    write_textured_square(tmp_path / "in", "m.mtl", "missing.png")
    trimesh.creation.box([1, 1e-4, 1e-4]).export(tmp_path / "in/thin.stl")
    distant_boxes = [trimesh.creation.box(bounds=[[x, 0, 0], [x + 1, 1, 1]]) for x in (0, 100)]
    trimesh.util.concatenate(distant_boxes).export(tmp_path / "in/sparse.stl")
    dataset, _ = convert_meshes(tmp_path / "in")
    assert dataset.ids == ["m"]
    assert re.search(r"1 textures or material files are missing.*m\.obj: missing\.png", capsys.readouterr().out)
    causes = {rejection["id"]: rejection["cause"] for rejection in read_rejections(dataset)}
    assert causes.keys() == {"thin", "sparse"}
    assert "views are blank" in causes["thin"]
    assert "nearly empty" in causes["sparse"]


def test_real_mesh_files_have_the_expected_volume_and_colour(real, tmp_path):
    shutil.copytree(real / "inputs/meshes", tmp_path / "in", copy_function=shutil.copyfile)
    dataset, grids = convert_meshes(tmp_path / "in", "--style", "r2n2")
    assert [rejection["id"] for rejection in read_rejections(dataset)] == ["draco"]
    for shape_index, (shape_id, grid) in enumerate(zip(dataset.ids, grids, strict=True)):
        expected_voxel_count = 3584 if "bench" in shape_id else 2286
        assert unpack_grids(grid).sum() == expected_voxel_count, shape_id
        # Each shape has one view, so its view index equals its shape index.
        image = dataset.read_image(shape_index)
        red, green, _ = image[image[..., 3] == 255, :3].mean(axis=0)
        if dataset.get_category(shape_index) == "colour" and "grey" not in shape_id:
            assert red / green == pytest.approx(220 / 30, rel=0.1), shape_id
