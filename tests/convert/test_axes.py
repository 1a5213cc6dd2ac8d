"""Axes by class and by format, and the check of the axes before a conversion."""

import re
import shlex
import shutil
import tempfile
import zipfile

import numpy as np
import pytest
import trimesh
from PIL import Image
from support import run_command, run_shard

from cpg3d.bundle.catalogue import resolve_rotations
from cpg3d.bundle.format import RETRIEVER_FILE, load_record
from cpg3d.config.convert import AxisOptions
from cpg3d.config.loading import TEMPLATE_DIRECTORY
from cpg3d.convert.axes import DEFAULT_AXES, Z_UP_AXES, Axes
from cpg3d.convert.axis_check import OrientedMesh, check_mesh_axes
from cpg3d.convert.mesh_listing import list_meshes
from cpg3d.geometry.grids import unpack_grids
from cpg3d.retrieval.retriever import read_retriever
from cpg3d.storage.reader import DatasetReader

CONVERSION_OPTIONS = ("--views", 1, "--resolutions", 32, "--no-priors", "--style", "r2n2", "--workers", 1)


def build_chair(rng):
    """Return the corners of a chair's boxes, in world space."""
    depth, seat_height, width = rng.uniform(0.4, 0.55, 3)
    legs = [[[x, 0, z], [x + 0.05, seat_height, z + 0.05]] for x in (0, depth - 0.05) for z in (0, width - 0.05)]
    seat = [[0, seat_height, 0], [depth, seat_height + 0.06, width]]
    back = [[0, seat_height, 0], [0.05, seat_height + rng.uniform(0.4, 0.6), width]]
    return [*legs, seat, back]


def build_aircraft(rng):
    """Return the boxes of a shape that resembles no reference, and has one plane of symmetry."""
    half_span = rng.uniform(0.3, 0.5)
    fuselage = [[0, 0, -0.05], [1, 0.1, 0.05]]
    wings = [[0.6, 0, -half_span], [0.8, 0.03, half_span]]
    fin = [[0, 0, -0.02], [0.1, rng.uniform(0.2, 0.3), 0.02]]
    return [fuselage, wings, fin]


def build_pawn(rng):
    """Return the boxes of a shape that is symmetric in both horizontal axes, and stands only on its base."""
    radius = rng.uniform(0.2, 0.45)
    return [[[-radius, 0, -radius], [radius, 0.05, radius]], [[-0.05, 0, -0.05], [0.05, 1, 0.05]]]


def build_mesh(boxes, axes):
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in boxes])
    return trimesh.Trimesh(mesh.vertices @ axes.rotation, mesh.faces)


def write_class(directory, axes, build_boxes=build_chair, seeds=range(6), suffix=".off"):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        build_mesh(build_boxes(np.random.default_rng(seed)), axes).export(directory / f"{seed}{suffix}")


def write_3mf(path, mesh):
    vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in mesh.vertices.tolist())
    triangles = "".join(f'<triangle v1="{i}" v2="{j}" v3="{k}"/>' for i, j, k in mesh.faces.tolist())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "_rels/.rels",
            '<Relationships><Relationship Id="r" Target="/3D/0.model" '
            'Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/></Relationships>',
        )
        archive.writestr(
            "3D/0.model",
            f'<model><resources><object id="1" type="model"><mesh><vertices>{vertices}</vertices>'
            f"<triangles>{triangles}</triangles></mesh></object></resources>"
            '<build><item objectid="1"/></build></model>',
        )


def write_z_up_fbx(path, mesh):
    settings = {"UpAxis": 2, "UpAxisSign": 1, "FrontAxis": 1, "FrontAxisSign": -1, "CoordAxis": 0, "CoordAxisSign": 1}
    properties = "".join(f'P: "{name}", "int", "Integer", "",{value}\n' for name, value in settings.items())
    coordinates = ",".join(map(str, mesh.vertices.ravel()))
    # FBX marks the last index of a polygon by its bitwise complement.
    indices = ",".join(f"{i},{j},{~k}" for i, j, k in mesh.faces)
    path.write_text(
        f"""; FBX 7.4.0 project file\nFBXHeaderExtension: {{\nFBXVersion: 7400\n}}
        GlobalSettings: {{\nVersion: 1000\nProperties70: {{\n{properties}}}\n}}
        Objects: {{\nGeometry: 1, "Geometry::g", "Mesh" {{\nVertices: *{mesh.vertices.size} {{\na: {coordinates}\n}}
        PolygonVertexIndex: *{mesh.faces.size} {{\na: {indices}\n}}\n}}
        Model: 2, "Model::m", "Mesh" {{\nVersion: 232\n}}\n}}\nConnections: {{\nC: "OO",2,0\nC: "OO",1,2\n}}\n"""
    )


def convert_meshes(root, *options):
    run_shard("meshes", root, "--out", root.with_name("out"), *CONVERSION_OPTIONS, *options)
    return root.with_name("out")


def read_grids(path):
    dataset = DatasetReader(path)
    return unpack_grids(dataset.get_grid_reader(32).read(np.arange(len(dataset.ids))))


def assert_chairs_are_upright(path):
    for grid in read_grids(path):
        x, y, _ = np.nonzero(grid)
        assert np.ptp(y) == 31
        assert x[y == 31].max() < 13, "the backrest must be at the top and at low x"


def get_suggested_options(exit_info):
    return re.search(r"axis options: (.*)", str(exit_info.value))[1]


@pytest.mark.parametrize(
    ("build_boxes", "axes", "expected_options"),
    [
        (build_chair, Z_UP_AXES, "--up z --front=-y"),
        (build_chair, Axes("-y", "+x"), "--up=-y --front x"),
        (build_chair, Axes("+y", "-z"), "--up y --front=-z"),
        (build_aircraft, Axes("+y", "+x"), "--up y --front[ =]-?x"),
        (build_pawn, Z_UP_AXES, "--up z --front=-y"),
    ],
)
def test_wrong_axes_stop_the_conversion_and_name_the_options(build_boxes, axes, expected_options, tmp_path):
    write_class(tmp_path / "in/things", axes, build_boxes, seeds=range(8))
    with pytest.raises(SystemExit) as exit_info:
        convert_meshes(tmp_path / "in")
    assert re.fullmatch(expected_options, get_suggested_options(exit_info))
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_suggested_options_align_classes_with_different_axes(tmp_path):
    write_class(tmp_path / "in/armchair", DEFAULT_AXES)
    write_class(tmp_path / "in/dining chair", Axes("+y", "-z"))
    write_class(tmp_path / "in/stool", Z_UP_AXES)
    with pytest.raises(SystemExit, match="2 of 3 classes") as exit_info:
        convert_meshes(tmp_path / "in")
    options = get_suggested_options(exit_info)
    assert options == "--up y --front z --class-up stool=+z --class-front 'dining chair=-z' stool=-y"
    assert_chairs_are_upright(convert_meshes(tmp_path / "in", *shlex.split(options)))


def test_no_check_axes_converts_with_a_warning_and_a_sheet(tmp_path, capsys):
    write_class(tmp_path / "in/chair", Z_UP_AXES)
    assert len(read_grids(convert_meshes(tmp_path / "in", "--no-check-axes"))) == 6
    output = capsys.readouterr().out
    assert "--up z --front=-y" in output
    with Image.open(re.search(r"contact sheet: (\S+\.png)", output)[1]) as sheet:
        assert sheet.width > sheet.height


@pytest.mark.parametrize(("upright_seeds", "rotated_seeds"), [([], [0, 0, 1, 1]), (range(2, 8), [0, 1])])
def test_a_few_rotated_meshes_and_their_copies_give_only_a_warning(upright_seeds, rotated_seeds, tmp_path, capsys):
    write_class(tmp_path / "in/chair", DEFAULT_AXES, seeds=upright_seeds)
    for index, seed in enumerate(rotated_seeds * 2):
        build_mesh(build_chair(np.random.default_rng(seed)), Z_UP_AXES).export(tmp_path / f"in/chair/bad{index}.off")
    convert_meshes(tmp_path / "in")
    assert re.search(r"2 of \d sampled meshes .*bad\d\.off", capsys.readouterr().out)


def test_formats_that_define_their_axes_are_read_by_them(tmp_path):
    boxes = build_chair(np.random.default_rng(0))
    write_class(tmp_path / "in", DEFAULT_AXES, seeds=[0], suffix=".glb")
    write_3mf(tmp_path / "in/1.3MF", build_mesh(boxes, Z_UP_AXES))
    write_z_up_fbx(tmp_path / "in/2.fbx", build_mesh(boxes, Z_UP_AXES))
    output_directory = convert_meshes(tmp_path / "in")
    assert len(read_grids(output_directory)) == 3
    assert_chairs_are_upright(output_directory)


@pytest.mark.parametrize("axes", [Z_UP_AXES, DEFAULT_AXES])
def test_options_name_the_coordinates_of_a_3mf_file(axes, tmp_path):
    (tmp_path / "in").mkdir()
    write_3mf(tmp_path / "in/0.3mf", build_mesh(build_chair(np.random.default_rng(0)), axes))
    assert_chairs_are_upright(convert_meshes(tmp_path / "in", f"--up={axes.up}", f"--front={axes.front}"))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--class-front chiar=-x", "--class-front: unknown class chiar; the input has chair"),
        ("--class-front chair", "CLASS=AXIS"),
        ("--class-up chair=x chair=z", "only once"),
        ("--class-up chair=z", "must be different axes"),
        ("--up z", "must be different axes"),
    ],
)
def test_invalid_axis_options_are_rejected(options, expected_message, tmp_path):
    write_class(tmp_path / "in/chair", DEFAULT_AXES, seeds=[0])
    with pytest.raises(SystemExit, match=expected_message):
        convert_meshes(tmp_path / "in", *options.split())


def test_the_modelnet10_recipe_aligns_its_classes(tmp_path):
    for class_name, front in {"bed": "-y", "chair": "-y", "toilet": "-y", "sofa": "-x"}.items():
        write_class(tmp_path / "in/ModelNet10" / class_name / "train", Axes("+z", front), seeds=[0])
        write_class(tmp_path / "in/ModelNet10" / class_name / "test", Axes("+z", front), seeds=[1])
    overrides = [f"root={tmp_path / 'in'}", f"out={tmp_path / 'out'}", "views=1", "resolutions=[32]", "priors=false"]
    run_shard("--config", TEMPLATE_DIRECTORY / "shards/modelnet10.yaml", *overrides)
    assert_chairs_are_upright(tmp_path / "out")


def test_bank_add_stops_on_wrong_axes_and_leaves_the_bank_unchanged(trained, tmp_path):
    bundle = shutil.copytree(trained / "model", tmp_path / "bundle")
    content = (bundle / RETRIEVER_FILE).read_bytes()
    write_class(tmp_path / "in/chair", Z_UP_AXES, suffix=".stl")
    with pytest.raises(SystemExit, match="--up z --front=-y"):
        run_command("bank", "add", bundle, tmp_path / "in")
    assert (bundle / RETRIEVER_FILE).read_bytes() == content


def test_bank_add_compares_a_class_with_its_shapes_in_the_bank(trained, tmp_path):
    write_class(tmp_path / "in/aircraft", DEFAULT_AXES, build_aircraft, seeds=range(8))
    bundle = shutil.copytree(trained / "model", tmp_path / "bundle")
    write_class(tmp_path / "new/aircraft", Axes("+y", "-z"), build_aircraft, seeds=range(8, 16))
    run_command("bank", "add", bundle, tmp_path / "in")
    with pytest.raises(SystemExit, match="--up y --front=-z"):
        run_command("bank", "add", bundle, tmp_path / "new")


@pytest.mark.parametrize(("dataset_source", "glb_axes"), [("a.off", DEFAULT_AXES), ("a.GLB", Z_UP_AXES)])
def test_bank_add_reads_a_format_by_its_axes_unless_the_dataset_overrode_them(
    dataset_source, glb_axes, trained, tmp_path
):
    bundle = load_record(trained / "model").model_copy(update={"up": "z", "front": "-y"})
    _, _, bank = read_retriever(trained / "model" / RETRIEVER_FILE)
    bank.items[0].source = dataset_source
    write_class(tmp_path, glb_axes, seeds=[0], suffix=".glb")
    write_class(tmp_path, Z_UP_AXES, seeds=[1], suffix=".stl")
    rotations = resolve_rotations(list_meshes([tmp_path]), bundle, bank, AxisOptions())
    assert np.array_equal(rotations, [glb_axes.rotation, Z_UP_AXES.rotation])


def test_sheet_replaces_only_an_earlier_sheet_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    write_class(tmp_path / "in/chair", DEFAULT_AXES, seeds=[0])
    meshes = [OrientedMesh("chair", path, tmp_path, DEFAULT_AXES) for path in (tmp_path / "in/chair").iterdir()]
    directory = tmp_path / "sheets"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    (directory / "axes.png").write_text("the user's file")
    for sheet_path in (None, directory / "axes.png", directory / "axes.png"):
        check_mesh_axes(meshes, should_stop=True, sheet_path=sheet_path)
    assert sorted(path.name for path in directory.iterdir()) == ["axes-2.png", "axes.png"]
    assert (directory / "axes.png").read_text() == "the user's file"
