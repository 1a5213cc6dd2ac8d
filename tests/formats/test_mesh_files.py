"""The formats that Assimp reads: polygons, invalid files, transparency and colour."""

import errno
import io
import os
import signal
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation
from support import build_asymmetric_mesh

from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, assimp, read_mesh
from cpg3d.geometry.camera import look_at
from cpg3d.rendering.rasterizer import render_mesh

REFERENCE_MESH = build_asymmetric_mesh()
"""It has 32 vertices, so a vertex appended to its OBJ has index 33."""
OBJ = REFERENCE_MESH.export(file_type="obj")
OFF = REFERENCE_MESH.export(file_type="off")
BINARY_STL = REFERENCE_MESH.export(file_type="stl")
ASCII_STL = REFERENCE_MESH.export(file_type="stl_ascii")
BINARY_PLY = REFERENCE_MESH.export(file_type="ply")
ASCII_PLY = REFERENCE_MESH.export(file_type="ply", encoding="ascii")

L_POLYGON = np.array([[2, 1, 0], [1, 1, 0], [1, 3, 0], [0, 3, 0], [0, 0, 0], [2, 0, 0]], float)
"""A concave polygon with an area of 4."""
TRIANGLE_VERTICES = "v 0 0 1\nv 0 0 -1\nv 0 1 0\nvt 0.5 0.5\n"
RED_MATERIAL = "newmtl red\nKd 1 0 0\n"
RED_CHANNELS = [True, False, False]
BLUE_CHANNELS = [False, False, True]
TEXTURED_OBJ = f"mtllib mesh.mtl\n{TRIANGLE_VERTICES}usemtl a\nf 1/1 2/1 3/1\n"
TEXTURED_MATERIAL = "newmtl a\nKd 1 1 1\nmap_Kd texture.png\n"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 48213\n"


def write_and_read_mesh(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_mesh(MeshFiles(path, path.parent), np.eye(3))


def format_rows(array, prefix=""):
    return "".join(prefix + " ".join(map(str, row)) + "\n" for row in np.asarray(array).tolist())


def encode_polygon(file_type, points):
    """Return the text of a file with one polygon, whose vertices are `points`, (n, 3)."""
    count = len(points)
    indices = " ".join(map(str, range(count)))
    coordinates = " ".join(map(str, points.ravel().tolist()))
    ply_header = (
        f"ply\nformat ascii 1.0\nelement vertex {count}\nproperty float x\nproperty float y\nproperty float z\n"
        "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    )
    # FBX marks the last index of a polygon by its bitwise complement.
    fbx_indices = ",".join(map(str, [*range(count - 1), ~(count - 1)]))
    return {
        "obj": format_rows(points, "v ") + format_rows([range(-count, 0)], "f "),
        "off": f"OFF{count} 1 0\n{format_rows(points)}{count} {indices}",
        "ply": f"{ply_header}{format_rows(points)}{count} {indices}\n",
        "dae": f"""<COLLADA version="1.4.1"><library_geometries><geometry id="g"><mesh><source id="p">
            <float_array id="a" count="{3 * count}">{coordinates}</float_array><technique_common>
            <accessor source="#a" count="{count}" stride="3"><param name="X" type="float"/>
            <param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
            <vertices id="v"><input semantic="POSITION" source="#p"/></vertices><polylist count="1">
            <input semantic="VERTEX" source="#v" offset="0"/><vcount>{count}</vcount><p>{indices}</p></polylist></mesh>
            </geometry></library_geometries><library_visual_scenes><visual_scene id="s"><node id="n">
            <instance_geometry url="#g"/></node></visual_scene></library_visual_scenes>
            <scene><instance_visual_scene url="#s"/></scene></COLLADA>""",
        "fbx": f"""; FBX 7.4.0 project file\nFBXHeaderExtension: {{\nFBXVersion: 7400\n}}\nObjects: {{
            Geometry: 1, "Geometry::g", "Mesh" {{\nVertices: *{3 * count} {{\na: {coordinates.replace(" ", ",")}\n}}
            PolygonVertexIndex: *{count} {{\na: {fbx_indices}\n}}\n}}
            Model: 2, "Model::m", "Mesh" {{\nVersion: 232\n}}\n}}\nConnections: {{\nC: "OO",2,0\nC: "OO",1,2\n}}\n""",
    }[file_type]


def encode_3mf(model_count):
    """Return a 3MF archive with `model_count` model files, each of which contains the reference mesh."""
    vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in REFERENCE_MESH.vertices.tolist())
    triangles = "".join(f'<triangle v1="{i}" v2="{j}" v3="{k}"/>' for i, j, k in REFERENCE_MESH.faces.tolist())
    model = (
        '<model><resources><object id="1" type="model">'
        f"<mesh><vertices>{vertices}</vertices><triangles>{triangles}</triangles></mesh>"
        '</object></resources><build><item objectid="1"/></build></model>'
    )
    relationships = (
        '<Relationships><Relationship Id="r" Target="/3D/0.model" '
        'Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/></Relationships>'
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("_rels/.rels", relationships)
        for index in range(model_count):
            archive.writestr(f"3D/{index}.model", model)
    return buffer.getvalue()


def render_bright_channels(mesh, azimuth=0):
    """Return whether the red, green and blue channels are bright near the centre of a view."""
    image = render_mesh(mesh.fit_to_unit_cube(), look_at(azimuth, elevation=0, distance=2.1))
    return (np.asarray(image)[72, 68, :3] > 60).tolist()


@pytest.mark.parametrize("file_type", ["obj", "off", "ply", "dae", "fbx"])
def test_concave_polygon_keeps_its_area_and_winding(file_type, tmp_path):
    mesh = write_and_read_mesh(tmp_path / f"mesh.{file_type}", encode_polygon(file_type, L_POLYGON))
    assert mesh.cross_products.sum(axis=0).tolist() == pytest.approx([0, 0, 8])
    assert mesh.areas.sum() == pytest.approx(4)


@pytest.mark.parametrize("file_type", ["obj", "off", "ply", "dae"])
def test_tiny_polygon_is_complete_or_rejected(file_type, tmp_path):
    try:
        mesh = write_and_read_mesh(tmp_path / f"mesh.{file_type}", encode_polygon(file_type, L_POLYGON / 4000))
    except UserError as error:
        assert file_type in ("ply", "dae")
        assert "polygons" in str(error) or "no faces" in str(error)
    else:
        assert mesh.areas.sum() == pytest.approx(4 / 4000**2)


@settings(max_examples=20)
@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-4, 1, 1e3]), offset=st.sampled_from([0, 5e6]))
def test_polygon_with_a_hole_keeps_its_area_and_winding(tmp_path_factory, seed, scale, offset):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, rng.integers(8, 30), endpoint=False)
    radii = rng.uniform(0.6, 1, (len(angles), 1))
    outer_ring = radii * np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=1)
    inner_ring = outer_ring / 2
    # Exporters write one loop: the outer ring, a bridge edge, and the inner ring in reverse.
    loop = np.concatenate([outer_ring, outer_ring[:1], inner_ring[:1], inner_ring[::-1]])
    points = Rotation.random(random_state=seed).apply(loop) * scale

    mesh = write_and_read_mesh(tmp_path_factory.mktemp("ring") / "mesh.obj", encode_polygon("obj", points + offset))

    expected = np.cross(points, np.roll(points, -1, axis=0)).sum(axis=0)
    np.testing.assert_allclose(mesh.cross_products.sum(axis=0), expected, atol=1e-3 * scale**2)
    assert 2 * mesh.areas.sum() == pytest.approx(np.linalg.norm(expected), rel=1e-3)


OBJ_VERTICES = format_rows(REFERENCE_MESH.vertices, "v ")
OBJ_FACES_WITH_ATTRIBUTES = "".join(f"f {i}/1/1 {j}/1/1 {k}/1/1\n" for i, j, k in REFERENCE_MESH.faces + 1)
EQUIVALENT_FILES = {
    "mesh.3mf": encode_3mf(model_count=1),
    "utf-16.obj": OBJ.encode("utf-16"),
    "comments.obj": OBJ.replace("\n", " # side 0\n"),
    "lines and points.obj": OBJ + "\nv 99 99 99\nl 1 33\np 33\nf 1 33\n",
    "degenerate faces.obj": OBJ + "\nv 999 0 0\nf 1 1 33\nf 33 33 33\n",
    "missing normals.obj": OBJ_VERTICES + OBJ_FACES_WITH_ATTRIBUTES,
    "padded.stl": b"solid " + BINARY_STL[6:] + bytes(200),
    "latin-1.stl": ASCII_STL.replace("solid", "solid Möbel", 1).upper().encode("latin-1"),
    "leading line feed.ply": BINARY_PLY.replace(b"end_header\n\0", b"end_header\n\n"),
    "windows.ply": b"\xef\xbb\xbf" + ASCII_PLY.replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_file_variant_gives_the_reference_shape(name, tmp_path):
    mesh = write_and_read_mesh(tmp_path / name, EQUIVALENT_FILES[name])
    np.testing.assert_allclose(np.ptp(mesh.vertices, axis=0), REFERENCE_MESH.extents, rtol=1e-5)
    assert mesh.areas.sum() == pytest.approx(REFERENCE_MESH.area, rel=1e-5)


DISTANT_PLY = build_asymmetric_mesh().apply_translation([5e6, 0, 0]).export(file_type="ply")
INVALID_FILES = {
    "zero-based.obj": (OBJ_VERTICES + format_rows(REFERENCE_MESH.faces, "f "), "indices start at 1"),
    "outlier.obj": (OBJ + "\nv 99 0 0\nv 99 0.1 0\nv 99 0 0.1\nf -1 -2 -3\n", "outlier faces"),
    "negative index.obj": (OBJ + "\nf -1 -2 -3 -4 -99\n", "index out of range"),
    **{f"pointer.{suffix}": (LFS_POINTER, "git lfs pull") for suffix in ("obj", "stl", "glb", "3mf")},
    "not an archive.3mf": (OBJ, "not a valid 3MF"),
    "index.off": (OFF.strip() + "99", "index out of range"),
    "token.off": (OFF.strip() + "x", "expected int values"),
    "token.obj": (OBJ + "\nf 1 2 3 4 x\n", "expected int values"),
    "distant.ply": (DISTANT_PLY, "too far from the origin"),
    "production.3mf": (encode_3mf(model_count=2), "production extension"),
    "extra faces.stl": (BINARY_STL[:80] + (10).to_bytes(4, "little") + BINARY_STL[84:], "more than the 10 faces"),
    "partial binary.stl": (BINARY_STL[:-70], "truncated"),
    "partial ascii.stl": (ASCII_STL[: len(ASCII_STL) // 2], "truncated"),
    "partial binary.ply": (BINARY_PLY[:-30], "not a valid PLY"),
    "partial face.ply": (ASCII_PLY.strip()[:-3], "truncated"),
    "missing rows.ply": (ASCII_PLY.strip()[:-40], "truncated"),
    "partial face.off": (OFF.strip()[:-3], "truncated"),
    "missing rows.off": (OFF.strip()[:-40], "truncated"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_with_its_cause(name, tmp_path):
    content, expected_cause = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name}: .*{expected_cause}"):
        write_and_read_mesh(tmp_path / name, content)


def test_assimp_crash_raises_a_user_error(tmp_path, monkeypatch):
    monkeypatch.setattr(assimp.assimp_py, "import_file", lambda *_: os._exit(1))
    with pytest.raises(UserError, match="Assimp crashed"):
        write_and_read_mesh(tmp_path / "mesh.obj", OBJ)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        TypeError(),
        IndexError(),
        ValueError(),
        OverflowError(),
        RuntimeError(),
        OSError(errno.ENOSPC, "No space"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("function_name", ["sanitize_obj", "_collect_transforms"])
def test_bug_or_resource_exhaustion_is_not_a_rejection(function_name, error, tmp_path, monkeypatch):
    monkeypatch.setattr(assimp, function_name, Mock(side_effect=error))
    with pytest.raises(type(error)):
        write_and_read_mesh(tmp_path / "mesh.obj", OBJ)


def test_killed_assimp_process_raises_a_memory_error(tmp_path, monkeypatch):
    monkeypatch.setattr(assimp.assimp_py, "import_file", lambda *_: signal.raise_signal(signal.SIGKILL))
    with pytest.raises(MemoryError):
        write_and_read_mesh(tmp_path / "mesh.obj", OBJ)


@pytest.mark.parametrize("name", ["mesh.mtl", "texture.png"])
def test_referenced_git_lfs_pointer_is_rejected(name, tmp_path):
    (tmp_path / "mesh.mtl").write_text(TEXTURED_MATERIAL)
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name}: .*git lfs pull"):
        write_and_read_mesh(tmp_path / "mesh.obj", TEXTURED_OBJ)


@pytest.mark.parametrize(
    ("directory_name", "expected_missing_names"),
    [("materials/textures", []), ("Textures", []), ("images", []), ("other_object", ["texture.png"])],
)
def test_texture_is_found_in_a_sibling_resource_directory(directory_name, expected_missing_names, tmp_path):
    for name in ("meshes", directory_name):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (2, 2), "red").save(tmp_path / directory_name / "texture.png")
    (tmp_path / "meshes/mesh.mtl").write_text(TEXTURED_MATERIAL)
    (tmp_path / "meshes/mesh.obj").write_text(TEXTURED_OBJ)
    files = MeshFiles(tmp_path / "meshes/mesh.obj", tmp_path)
    mesh = read_mesh(files, np.eye(3))
    assert files.missing_names == expected_missing_names
    assert (render_bright_channels(mesh) == RED_CHANNELS) == (not expected_missing_names)


def encode_boxes(*bounds):
    boxes = [trimesh.creation.box(bounds=corners) for corners in bounds]
    return trimesh.util.concatenate(boxes).export(file_type="stl")


@pytest.mark.parametrize(("half_width", "thickness"), [(1, 0), (4, 0), (4, 0.1), (500, 0)])
def test_ground_plane_is_rejected(half_width, thickness, tmp_path):
    plane = [[-half_width, -thickness, -half_width], [half_width, 0, half_width]]
    with pytest.raises(UserError, match="ground plane"):
        write_and_read_mesh(tmp_path / "mesh.stl", encode_boxes(plane, [[0, 0, 0], [0.5, 1, 0.5]]))


OBJECTS_WITH_FLAT_COMPONENTS = {
    "table": ([[-1, 0.5, -1], [1, 0.51, 1]], [[-0.1, 0, -0.1], [0.1, 0.5, 0.1]]),
    "pole on a base": ([[-0.3, 0, -0.3], [0.3, 0.01, 0.3]], [[0, 0, 0], [0.05, 2, 0.05]]),
    "platform bed": ([[-1, 0, -1], [1, 0.02, 1]], [[-1, 0, -1], [-0.9, 0.5, 1]]),
    "tablet with a lens": ([[-1, 0, -1], [1, 0.03, 1]], [[0, 0.03, 0], [0.1, 0.05, 0.1]]),
}


@pytest.mark.parametrize("name", OBJECTS_WITH_FLAT_COMPONENTS)
def test_flat_component_of_an_object_is_not_a_ground_plane(name, tmp_path):
    mesh = write_and_read_mesh(tmp_path / "mesh.stl", encode_boxes(*OBJECTS_WITH_FLAT_COMPONENTS[name]))
    assert len(mesh.faces) == 24


@pytest.mark.parametrize(
    ("first_material", "second_material", "expected_face_count"),
    [("d 1", "d 0", 1), ("", "Tr 1", 1), ("d 0", "d 0", 2), ("Tr 1", "Tr 0.3", 2), ("d 1", "d 1\nTr 1", 2)],
)
def test_transparent_part_is_dropped_unless_opacity_is_inverted(
    first_material, second_material, expected_face_count, tmp_path
):
    (tmp_path / "materials.mtl").write_text(f"newmtl a\n{first_material}\nnewmtl b\n{second_material}\n")
    content = f"mtllib materials.mtl\n{TRIANGLE_VERTICES}v 1 0 0\nusemtl a\nf 1 2 3\nusemtl b\nf 1 2 4\n"
    assert len(write_and_read_mesh(tmp_path / "mesh.obj", content).faces) == expected_face_count


@pytest.mark.parametrize(
    "reference",
    [
        "maps/t.png",
        "Maps\\T.PNG",
        "/maps/t.png",
        "C:\\my work\\maps\\t.png",
        "-s 1 1 1 -bm 2 maps/t.png",
        '"maps/t.png"',
    ],
)
def test_texture_reference_is_resolved(reference, tmp_path):
    (tmp_path / "maps").mkdir()
    Image.new("RGB", (2, 2), "red").save(tmp_path / "maps/t.png")
    (tmp_path / "other.mtl").write_text(RED_MATERIAL)
    (tmp_path / "my materials.mtl").write_text(f"newmtl a\nKd 0 0 0\nmap_Kd {reference}\n")
    content = f"mtllib other.mtl my materials.mtl\n{TRIANGLE_VERTICES}usemtl a\nf 1/1 2/1 3/1\n"
    assert render_bright_channels(write_and_read_mesh(tmp_path / "mesh.obj", content)) == RED_CHANNELS


@pytest.mark.parametrize("is_red_first", [True, False])
def test_front_face_hides_a_coincident_back_face(is_red_first, tmp_path):
    (tmp_path / "materials.mtl").write_text(f"{RED_MATERIAL}newmtl blue\nKd 0 0 1\n")
    red_face = "usemtl red\nf 1 2 3\n"
    blue_face = "usemtl blue\nf 2 1 3\n"
    faces = red_face + blue_face if is_red_first else blue_face + red_face
    mesh = write_and_read_mesh(tmp_path / "mesh.obj", f"mtllib materials.mtl\n{TRIANGLE_VERTICES}{faces}")
    assert render_bright_channels(mesh, azimuth=20) == RED_CHANNELS
    assert render_bright_channels(mesh, azimuth=200) == BLUE_CHANNELS


@pytest.mark.parametrize("attribute", ["face_colors", "vertex_colors"])
def test_ply_colours_are_read(attribute, tmp_path):
    source = build_asymmetric_mesh()
    setattr(source.visual, attribute, [255, 0, 0, 255])
    mesh = write_and_read_mesh(tmp_path / "mesh.ply", source.export(file_type="ply"))
    assert mesh.colours.mean(axis=0) == pytest.approx([1, 0, 0])


def test_reflected_instance_keeps_outward_winding(tmp_path):
    reflection = np.diag([-1.0, 1, 1, 1])
    mesh = write_and_read_mesh(tmp_path / "mesh.obj", OBJ).create_instances(reflection[None])
    assert trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).volume == pytest.approx(REFERENCE_MESH.volume)
