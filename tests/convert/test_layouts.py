"""Splits and classes, from split files and from the layout of the input directory."""

import json
import os
import re
import shlex
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import trimesh
from support import (
    BIN_DIRECTORY,
    ROOT,
    build_asymmetric_mesh,
    run_command,
    run_shard,
    start_process,
    wait_for_process,
    write_r2n2,
)

from cpg3d.convert.sources import synthetic
from cpg3d.storage.reader import DatasetReader

CHAIR_SYNSET = "03001627"
SPLIT_CSV = "id,synsetId,subSynsetId,modelId,split\n1,03001627,02738535,a1,train\n2,03001627,03002096,b2,test\n"
SPLIT_CSV_VARIANTS = {
    "plain": SPLIT_CSV,
    "spreadsheet": "\ufeff" + SPLIT_CSV.replace(",0", ",").replace(",", ";").replace("\n", "\r\n") + ";;;;",
}


def write_meshes(root, names):
    """Write a mesh of three random boxes for each relative path in `names`, seeded by that path."""
    for name in names:
        rng = np.random.default_rng(list(name.encode()))
        boxes = [trimesh.creation.box(bounds=[corner, corner + 0.3]) for corner in rng.uniform(0, 1, (3, 3))]
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.util.concatenate(boxes).export(root / name)


def convert_and_get_splits(root, *options, source="meshes"):
    """Convert `root` to its sibling directory `out`, and return each shape's split by (class, id)."""
    output_directory = root.with_name("out")
    common_options = ("--views", 1, "--resolutions", 32, "--no-priors", "--overwrite")
    run_shard(source, root, "--out", output_directory, *common_options, *options)
    dataset = DatasetReader(output_directory)
    return {
        (dataset.get_category(shape_index), shape_id): str(dataset.splits[shape_index])
        for shape_index, shape_id in enumerate(dataset.ids)
    }


def drop_classes(splits):
    return {shape_id: split for (_, shape_id), split in splits.items()}


def read_rejection_causes(root):
    return [rejection["cause"] for rejection in json.loads((root / "rejects.json").read_text())]


def test_adding_a_file_to_a_per_object_directory_changes_no_other_split(tmp_path):
    write_meshes(tmp_path / "in", [f"obj{index}/model.stl" for index in range(30)])
    original_splits = convert_and_get_splits(tmp_path / "in")
    write_meshes(tmp_path / "in", ["obj0/lid.stl"])
    new_splits = convert_and_get_splits(tmp_path / "in")
    assert drop_classes(original_splits).items() < drop_classes(new_splits).items()
    assert all(category.startswith("cluster") for category, _ in new_splits)


def test_equal_names_in_different_classes_are_distinct_shapes(tmp_path):
    write_meshes(tmp_path / "in", [f"class{label}/{name}.obj" for label in range(20) for name in (1, 2, 3)])
    splits = convert_and_get_splits(tmp_path / "in", "--priors", "--retriever", "pixels", "--retriever-steps", 2)
    split_counts = Counter(splits.values())
    assert min(split_counts[split] for split in ("train", "val", "test")) > 2
    dataset = DatasetReader(tmp_path / "out")
    shape_ids = np.array(dataset.ids)
    prior_ids = shape_ids[dataset.read_prior_indices("v1")]
    assert (prior_ids == shape_ids[:, None, None]).any()
    assert len(np.unique(dataset.view_index["camera"], axis=0)) == 60


def test_mirrored_meshes_have_the_same_split(tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(12):
        mesh = build_asymmetric_mesh().apply_scale([1, 0.4 + index / 9, 1])
        mesh.export(tmp_path / f"in/left{index}.stl")
        mesh.apply_scale([-1, 1, 1]).export(tmp_path / f"in/right{index}.stl")
    splits = drop_classes(convert_and_get_splits(tmp_path / "in"))
    assert all(splits[f"left{index}"] == splits[f"right{index}"] for index in range(12))
    assert len(set(splits.values())) > 1


@pytest.mark.parametrize("layout", ["{category}/{split}/{index}.off", "{split}/{category}/{index}.off"])
def test_split_directories_set_the_splits_and_an_empty_split_warns(layout, tmp_path, capsys):
    expected_splits = {}
    for category, split, index in product(("box", "lamp"), ("train", "Test"), range(3)):
        write_meshes(tmp_path / "in", [layout.format(category=category, split=split, index=index)])
        expected_splits[category, f"{split}/{index}"] = split.lower()
    assert convert_and_get_splits(tmp_path / "in") == expected_splits
    assert re.findall(r"the (\w+) split is empty", capsys.readouterr().out) == ["val"]


def test_val_is_held_out_from_train_by_group_and_a_wrapper_directory_changes_nothing(tmp_path, capsys):
    root = tmp_path / "wrapper/collection"
    for category in ("bed", "desk"):
        write_meshes(root, [f"{category}/{split}/{index}.glb" for split in ("train", "test") for index in range(3)])
        write_meshes(root, [f"{category}/train/{index}.glb" for index in range(3, 8)])
        for index in range(8):
            shutil.copy(root / f"{category}/train/{index}.glb", root / f"{category}/train/{index}_copy.glb")
    # All pairs of beds but the last have a near-duplicate in test.
    for index in range(7):
        shutil.copy(root / f"bed/train/{index}.glb", root / f"bed/test/{index}.glb")

    splits = convert_and_get_splits(root.parent, "--style", "r2n2")

    assert {category for category, _ in splits} == {"bed", "desk"}
    assert all((split == "test") == shape_id.startswith("test/") for (_, shape_id), split in splits.items())
    assert splits["bed", "train/7"] == splits["bed", "train/7_copy"] == "val"
    assert all(splits["desk", f"train/{index}"] == splits["desk", f"train/{index}_copy"] for index in range(8))
    output = capsys.readouterr().out
    assert "val held out from train" in output
    assert "class bed: 14 train, 2 val, 7 test" in output
    assert "class desk: 14 train, 2 val, 3 test" in output


def test_a_mesh_outside_the_split_directories_joins_its_near_duplicate_in_test(tmp_path):
    write_meshes(tmp_path / "in", ["bed/train/a.glb", "bed/test/b.glb"])
    for index in range(4):
        shutil.copy(tmp_path / "in/bed/test/b.glb", tmp_path / f"in/bed/copy{index}.glb")
    splits = drop_classes(convert_and_get_splits(tmp_path / "in", "--style", "r2n2"))
    assert [shape_id for shape_id, split in splits.items() if split != "test"] == ["train/a"]


def test_near_duplicates_of_r2n2_have_the_same_split(tmp_path):
    grids = np.random.default_rng(0).random((10, 32, 32, 32)) < 0.5
    for index, grid in enumerate(grids):
        write_r2n2(tmp_path / "in", CHAIR_SYNSET, f"left{index}", grid)
        write_r2n2(tmp_path / "in", CHAIR_SYNSET, f"right{index}", grid[..., ::-1])
    splits = drop_classes(convert_and_get_splits(tmp_path / "in", source="r2n2"))
    assert all(splits[f"left{index}"] == splits[f"right{index}"] for index in range(10))
    assert len(set(splits.values())) > 1


def test_near_duplicates_of_synthetic_have_the_same_split(tmp_path, monkeypatch):
    def generate_same_shape(category, _seed, config):
        return generate_shape(category, 0, config)

    generate_shape = synthetic.generate_shape
    monkeypatch.setattr(synthetic, "generate_shape", generate_same_shape)
    options = ("--shapes", 32, "--views", 1, "--resolutions", 32, "--no-priors", "--workers", 1)
    run_shard("synthetic", "--out", tmp_path / "out", *options)
    dataset = DatasetReader(tmp_path / "out")
    assert len(set(zip(dataset.labels, dataset.splits, strict=True))) == len(dataset.manifest.classes)


def test_a_split_file_finds_its_meshes_below_a_wrapper_and_beside_collision_meshes(tmp_path):
    names = [f"Core.v2/{CHAIR_SYNSET}/{name}.glb" for name in ("a1/model", "a1/collision", "b2/model")]
    write_meshes(tmp_path / "in", names)
    (tmp_path / "all.csv").write_text(SPLIT_CSV)
    splits = convert_and_get_splits(tmp_path / "in", "--split", tmp_path / "all.csv")
    assert splits == {("chair", "a1"): "train", ("chair", "b2"): "test"}


def test_a_git_lfs_pointer_in_place_of_a_grid_or_a_view_is_rejected_with_the_command(tmp_path):
    grid = np.ones((32, 32, 32), bool)
    write_r2n2(tmp_path / "in", CHAIR_SYNSET, "valid", grid)
    _, binvox_path = write_r2n2(tmp_path / "in", CHAIR_SYNSET, "grid", grid)
    rendering_directory, _ = write_r2n2(tmp_path / "in", CHAIR_SYNSET, "view", grid)
    for path in (binvox_path, rendering_directory / "00.png"):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    convert_and_get_splits(tmp_path / "in", source="r2n2")
    assert ["git lfs pull" in cause for cause in read_rejection_causes(tmp_path / "out")] == [True, True]


def test_a_class_named_train_is_not_a_split(tmp_path):
    names = [f"{category}/{category}{index}.stl" for category in ("train", "car") for index in range(8)]
    write_meshes(tmp_path / "in", names)
    splits = convert_and_get_splits(tmp_path / "in")
    assert {split for (category, _), split in splits.items() if category == "train"} != {"train"}


@pytest.mark.parametrize("variant", SPLIT_CSV_VARIANTS)
def test_shapenetcore_follows_its_csv_and_a_synset_id_selects_its_class(variant, tmp_path):
    names = [
        f"{CHAIR_SYNSET}/a1/models/model_normalized.obj",
        f"{CHAIR_SYNSET}/b2/models/model_normalized.obj",
        f"{CHAIR_SYNSET}/ambiguous/a.obj",
        f"{CHAIR_SYNSET}/ambiguous/b.obj",
        "04379243/c3/model.obj",
    ]
    write_meshes(tmp_path / "in", names)
    split_path = tmp_path / "all.csv"
    split_path.write_text(SPLIT_CSV_VARIANTS[variant])
    expected_splits = {("chair", "a1"): "train", ("chair", "b2"): "test"}
    assert convert_and_get_splits(tmp_path / "in", "--split", split_path) == expected_splits

    split_path.write_text(f"{SPLIT_CSV}3,04379243,0,c3,val\n4,{CHAIR_SYNSET},0,ambiguous,val\n")
    assert convert_and_get_splits(tmp_path / "in", "--split", split_path, "--classes", CHAIR_SYNSET) == expected_splits
    assert "the directory contains 2 meshes" in read_rejection_causes(tmp_path / "out")[0]
    assert DatasetReader(tmp_path / "out").get_class_mask([CHAIR_SYNSET]).all()


@pytest.mark.parametrize(
    ("csv_text", "message"),
    [
        ("", "first line"),
        (SPLIT_CSV.replace("test", "tset"), "line 3: the split is 'tset'"),
        (SPLIT_CSV.replace("b2", "a1"), "both"),
    ],
)
def test_an_invalid_csv_is_rejected(csv_text, message, tmp_path):
    write_meshes(tmp_path / "in", ["a.stl"])
    (tmp_path / "all.csv").write_text(csv_text)
    with pytest.raises(SystemExit, match=rf"all\.csv: .*{message}"):
        convert_and_get_splits(tmp_path / "in", "--split", tmp_path / "all.csv")


def test_files_in_unsupported_formats_are_reported(tmp_path, capsys):
    write_meshes(tmp_path / "in", ["chair.obj"])
    for name in ("a.blend", "b.STEP", "notes.txt"):
        (tmp_path / "in" / name).touch()
    convert_and_get_splits(tmp_path / "in")
    assert "skipped 2 files in unsupported 3D formats, such as" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["meshes", "r2n2"])
def test_an_unreadable_class_directory_is_rejected(source, tmp_path, monkeypatch):
    def wrap_with_permission_error(list_function):
        """The error is simulated, because file permissions do not apply to the root user."""

        def list_directory(path="."):
            if str(path).endswith("restricted"):
                raise PermissionError(13, "Permission denied", str(path))
            return list_function(path)

        return list_directory

    for category in ("readable", "restricted"):
        write_r2n2(tmp_path / "in", category, "a", np.ones((32, 32, 32), bool))
        write_meshes(tmp_path / "in", [f"{category}/a.stl"])
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, wrap_with_permission_error(getattr(os, name)))
    assert list(convert_and_get_splits(tmp_path / "in", source=source)) == [("readable", "a")]
    causes = read_rejection_causes(tmp_path / "out")
    assert {cause.rpartition("/")[2] for cause in causes} == {"restricted: Permission denied"}


def link_shape(root, synset, shape_id, binvox_path):
    """Add the shape `synset/shape_id` to the 3D-R2N2 trees under `root`, as links to the shape of `binvox_path`."""
    for tree_name in ("ShapeNetVox32", "ShapeNetRendering"):
        target = str(binvox_path.parent).replace("ShapeNetVox32", tree_name)
        (root / tree_name / synset).mkdir(parents=True, exist_ok=True)
        (root / tree_name / synset / shape_id).symlink_to(target)


@pytest.mark.slow
def test_the_documented_paper_commands_run_on_the_real_split_file(real, furniture, tmp_path, monkeypatch):
    """Five ids of each class link to furniture shapes. All other ids in the split file are missing."""
    split_path = real / "samples/splits/ShapeNet.json"
    binvox_paths = iter(sorted(furniture.parent.glob("furniture32/ShapeNetVox32/*/*/model.binvox"))[::6])
    for taxonomy in json.loads(split_path.read_text()):
        for shape_id in taxonomy["train"][:3] + taxonomy["val"][:1] + taxonomy["test"][:1]:
            link_shape(tmp_path / "data/ShapeNet", taxonomy["taxonomy_id"], shape_id, next(binvox_paths))
    monkeypatch.chdir(tmp_path)
    run_command("init")
    for name in ("ShapeNet.json", "data/ShapeNet.json"):
        Path(name).symlink_to(split_path)
    Path("ROOT").symlink_to("data/ShapeNet")
    Path("cpg3d").symlink_to(ROOT / "cpg3d")

    commands = re.findall(r"^    (\w.*)", (ROOT / "docs/paper.md").read_text(), re.MULTILINE)
    shard_command, train_command, evaluate_command = commands[:3]
    shard_arguments = shlex.split(shard_command.removeprefix("python -m cpg3d.shard"))
    run_shard(*shard_arguments, "--views", 1, "--retriever", "pixels", "--retriever-steps", 2)
    dataset = DatasetReader(Path("shards/shapenet13"))
    assert dataset.manifest.rejected == {"train": 30643 - 39, "val": 4371 - 13, "test": 8770 - 13}
    program, *train_arguments = shlex.split(train_command, comments=True)
    train_arguments += ["train.max_steps=1", "model.backbone.image_size=32"]
    wait_for_process(start_process([BIN_DIRECTORY / program, *train_arguments]))
    run_command(*shlex.split(evaluate_command)[1:], "--json", "result.json")
    assert len(json.loads(Path("result.json").read_text())["classes"]) == 13

    Path("data/backgrounds").symlink_to(real / "samples/pix3d/img")
    Path("data/pix3d").symlink_to(real / "samples/pix3d")
    for recipe, expected_shape_count in (("chairs", 5), ("pix3d", 2)):
        run_shard("--config", f"shards/{recipe}.yaml", "priors=false")
        assert len(DatasetReader(Path("shards", recipe)).ids) == expected_shape_count
    run_shard("--config", "shards/shapenet13.yaml", "priors=false", "views=1", "out=subset", "classes=[03001627]")
    assert DatasetReader(Path("subset")).manifest.classes == ["chair"]
