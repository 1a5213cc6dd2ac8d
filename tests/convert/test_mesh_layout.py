"""Which mesh files of a directory tree are read, and their classes, ids and splits. No mesh is parsed."""

from itertools import product
from pathlib import Path

import pytest

from cpg3d.convert.mesh_listing import list_meshes
from cpg3d.convert.sources.mesh_discovery import find_mesh_files
from cpg3d.convert.sources.mesh_layout import index_inferred_layout
from cpg3d.errors import CPG3DWarning, UserError

ROOT = Path("/input")


def expand_template(template):
    """Return the paths of a template in which each component is a comma-separated list of alternatives."""
    return ["/".join(names) for names in product(*(component.split(",") for component in template.split("/")))]


def index_names(names):
    return index_inferred_layout(ROOT, [ROOT / name for name in names])


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("wrapper", ["Collection", "download/Collection v2", "models"])
@pytest.mark.parametrize(
    "template",
    [
        "bed,desk/train,test/a.off,b.off",
        "train,test/bed,desk/a.off,b.off",
        "bed/train,test/a.off,b.off",
        "bed,desk/a.off,b.off",
        "03001627/a1,b2/models/model_normalized.obj",
    ],
)
def test_a_wrapper_directory_changes_no_class_id_or_split(template, wrapper):
    expected_splits = {key: file.split for key, file in index_names(expand_template(template)).items()}
    files = index_names(expand_template(f"{wrapper}/{template}"))
    assert {key: file.split for key, file in files.items()} == expected_splits


@pytest.mark.parametrize(
    ("template", "expected_classes"),
    [
        ("bed/a.obj,b.obj", {"bed"}),
        ("bed/x,y,z/a.obj", {"bed"}),
        ("bed/001,002/model.obj", {"bed"}),
        ("0,1,2/a.obj,b.obj", {"0", "1", "2"}),
        ("03001627/x,y/a.obj,b.obj", {"03001627"}),
        ("bed,desk/000,001/a.obj,b.obj", {"bed", "desk"}),
        ("part_1,part_2/bed,desk/a.obj,b.obj", {"bed", "desk"}),
        ("obj,stl/bed,desk/a.obj,b.obj", {"bed", "desk"}),
        ("Net10,Net40/bed,desk/train,test/a.off", {"bed", "desk"}),
        ("objaverse/glbs/000-000,000-001/a.glb,b.glb", {""}),
        ("0a,3f/a.glb,b.glb", {""}),
        ("mug,shoe/meshes/model.obj", {""}),
    ],
)
def test_classes_exclude_wrappers_storage_shards_and_object_directories(template, expected_classes):
    names = expand_template(template)
    files = index_names(names)
    assert {category for category, _ in files} == expected_classes
    assert len(files) == len(names)


def test_directories_named_after_the_last_character_of_their_files_are_storage_shards():
    files = index_names([f"{key}/B0{index}{key}.glb" for key in "0123456789XYZ" for index in range(3)])
    assert {category for category, _ in files} == {""}


def test_a_mesh_beside_a_wrapper_does_not_hide_the_classes_or_splits():
    files = index_names(["sample.off", *expand_template("Collection/bed,desk/train,test/a.off")])
    expected_pairs = {("", None), *product(("bed", "desk"), ("train", "test"))}
    assert {(category, file.split) for (category, _), file in files.items()} == expected_pairs


@pytest.mark.parametrize(
    ("kept_names", "skipped_names"),
    [
        (["mug/textured.obj"], ["mug/collision.obj"]),
        (["mug/model.obj"], ["mug/model_collision_0.obj", "mug/model_collision_1.obj"]),
        (["mug/visual/mug.obj"], ["mug/collision/mug.obj"]),
        (["mug.fbx", "cup_2.fbx"], ["UCX_mug_01.fbx", "cup_2_collision.obj"]),
        (["mug/textured.obj"], ["mug/textured.dae", "mug/nontextured.ply", "mug/nontextured.stl"]),
        (["mug/normalized_model.obj"], ["mug/raw_model.obj"]),
        (["road/cone.obj", "road/collision_barrier.obj"], []),
        (["mug/collision.obj", "cup/model.obj"], []),
        (["bed/model_1.obj", "bed/model_2.obj"], []),
    ],
)
def test_an_object_gives_one_shape_and_its_other_meshes_are_counted(kept_names, skipped_names, recwarn):
    files = index_names(kept_names + skipped_names)
    assert {file.path for file in files.values()} == {ROOT / name for name in kept_names}
    messages = " ".join(str(warning.message) for warning in recwarn)
    assert (f"skipped {len(skipped_names)} collision meshes" in messages) == bool(skipped_names)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("chairs.zip", "1 archives"),
        ("chairs.tar.gz", "extract it"),
        ("chair/a.binvox", "`shard voxels` converts"),
        ("scan.pcd", "1 point clouds"),
        ("chair/a.PNG", "1 images"),
        (".old/chair/a.obj", "1 hidden meshes"),
    ],
)
def test_a_skipped_file_is_counted_alone_and_beside_meshes(name, message, tmp_path):
    create_files(tmp_path, [name, "__MACOSX/._b.obj"])
    with pytest.raises(UserError, match=rf"no meshes found\n.*{message}"):
        find_mesh_files(tmp_path)
    create_files(tmp_path, ["b.obj"])
    with pytest.warns(CPG3DWarning, match=message):
        assert [entry.id for entry in list_meshes([tmp_path])] == ["b"]
