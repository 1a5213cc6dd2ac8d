"""`shard add`."""

import json
import shutil

import numpy as np
import pytest
from recipe_support import convert_recipe, get_splits, read_views, write_box_source, write_grid_source
from support import flip_byte, read_directory, run_shard, train_in_process

from cpg3d.bundle.format import load_record
from cpg3d.convert.sources import meshes
from cpg3d.preparation import conversion, priors
from cpg3d.retrieval.retriever import Retriever
from cpg3d.runtime.files import LOCK_FILE
from cpg3d.storage.reader import FEATURE_CACHE_DIRECTORY, DatasetReader

STORED_BOXES = {"box/train/a": 0.2, "box/train/b": 0.35, "box/val/c": 0.5, "box/test/d": 0.7}


def add_meshes(dataset_root, mesh_root, *options):
    run_shard("add", dataset_root, mesh_root, "--views", 2, "--workers", 1, "--no-check-axes", *options)
    return DatasetReader(dataset_root)


@pytest.fixture
def boxes(tmp_path):
    """The root of a dataset of STORED_BOXES, whose meshes are in `tmp_path / "stored"`."""
    return convert_recipe(tmp_path / "data", **write_box_source(tmp_path / "stored", STORED_BOXES)).root


def test_stored_shapes_keep_their_data_without_their_input_files(boxes, tmp_path):
    before = DatasetReader(shutil.copytree(boxes, tmp_path / "before"))
    shutil.rmtree(tmp_path / "stored")
    write_box_source(tmp_path / "new", {"crate/train/a": 0.9, "crate/test/e": 0.1})
    after = add_meshes(boxes, tmp_path / "new", "--weight", 3, "--licence", "CC0")

    assert get_splits(after) == get_splits(before) | {"added/train/a": "train", "test/e": "test"}
    assert after.manifest.classes == ["box", "crate"]
    assert (after.source_names, after.source_weights, after.licences) == (["meshes", "added"], [1, 3], ["CC0"])
    for old_index, shape_id in enumerate(before.ids):
        new_index = after.ids.index(shape_id)
        assert np.array_equal(read_views(after, shape_id), read_views(before, shape_id))
        assert np.array_equal(
            after.cameras[after.get_view_slice(new_index)], before.cameras[before.get_view_slice(old_index)]
        )
        assert after.read_templates_png(new_index) == before.read_templates_png(old_index)
        assert after.get_mesh_origin(new_index) == before.get_mesh_origin(old_index)
        new_grid = after.get_grid_reader(32).read(np.array(new_index))
        assert np.array_equal(new_grid, before.get_grid_reader(32).read(np.array(old_index)))
    run_shard("verify", boxes)


def test_no_new_shape_leaks_across_the_stored_splits(boxes, tmp_path):
    stored_splits = get_splits(DatasetReader(boxes))
    write_box_source(tmp_path / "new", {"box/train/like_d": 0.7, "box/test/like_a": 0.2, "box/train/new": 0.9})
    write_box_source(tmp_path / "unsplit", {"box/like_b": 0.35, "box/like_c": 0.5, "box/also_like_d": 0.7})
    add_meshes(boxes, tmp_path / "new")
    dataset = add_meshes(boxes, tmp_path / "unsplit")

    new_splits = {"train/new": "train", "like_b": "train", "like_c": "val", "also_like_d": "test"}
    assert get_splits(dataset) == stored_splits | new_splits
    assert dataset.source_names == ["meshes", "added"]
    assert {item["id"] for item in json.loads((boxes / "rejects.json").read_text())} == {"train/like_d", "test/like_a"}


def test_only_the_new_meshes_of_a_grown_directory_are_converted(boxes, tmp_path, monkeypatch):
    converted_meshes = []
    convert_mesh = meshes.convert_mesh

    def record_conversion(mesh, *args, **kwargs):
        converted_meshes.append(mesh)
        return convert_mesh(mesh, *args, **kwargs)

    monkeypatch.setattr(meshes, "convert_mesh", record_conversion)
    write_box_source(tmp_path / "stored", {"box/train/new": 0.9})
    assert len(add_meshes(boxes, tmp_path / "stored").ids) == len(STORED_BOXES) + 1
    expected_files = read_directory(boxes)
    add_meshes(boxes, tmp_path / "stored")
    assert read_directory(boxes) == expected_files
    assert len(converted_meshes) == 1


def test_an_interrupted_addition_leaves_the_dataset_and_resumes(boxes, tmp_path, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    (boxes / FEATURE_CACHE_DIRECTORY).mkdir()
    (boxes / FEATURE_CACHE_DIRECTORY / "maps").write_bytes(b"features")
    write_box_source(tmp_path / "new", {"box/new": 0.9})
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(conversion, "add_first_prior_set", raise_interrupt)
        add_meshes(boxes, tmp_path / "new")
    run_shard("verify", boxes)
    assert len(DatasetReader(boxes).ids) == len(STORED_BOXES)

    assert "new" in add_meshes(boxes, tmp_path / "new").ids
    assert (boxes / FEATURE_CACHE_DIRECTORY / "maps").read_bytes() == b"features"
    assert not (boxes / ".partial").exists()


def test_invalid_input_changes_nothing(boxes, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/a.obj").write_text("v 0 0 0\n")
    write_box_source(tmp_path / "leaking", {"box/train/like_d": 0.7, "box/test/like_a": 0.2})
    (boxes / LOCK_FILE).touch()
    expected_files = read_directory(boxes)
    for name, message in (
        ("absent", "absent: no such directory"),
        ("broken", "none of the 1 shapes could be converted"),
        ("leaking", "no mesh can be added.*near-duplicate"),
    ):
        with pytest.raises(SystemExit, match=message):
            add_meshes(boxes, tmp_path / name)
        assert read_directory(boxes) == expected_files
    with pytest.raises(SystemExit, match="no dataset here"):
        add_meshes(tmp_path / "broken", tmp_path / "leaking")
    (boxes / "shards/notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"notes\.txt: not part of the dataset, and `shard add` would delete it"):
        add_meshes(boxes, tmp_path / "leaking")


def test_a_corrupt_stored_image_fails_the_addition(tmp_path):
    dataset = convert_recipe(tmp_path / "data", **write_grid_source(tmp_path / "grids", {"train": {"a": 0, "b": 1}}))
    flip_byte(dataset.root / dataset.manifest.tars[0], int(dataset.view_index["offset"][0]) + 20)
    write_box_source(tmp_path / "new", {"box/new": 0.9})
    with pytest.raises(SystemExit, match="is corrupt"):
        add_meshes(dataset.root, tmp_path / "new")
    assert DatasetReader(dataset.root).ids == ["a", "b"]


@pytest.mark.slow
def test_a_run_is_fine_tuned_on_an_extended_dataset_with_a_new_class(trained, tmp_path, monkeypatch):
    data = tmp_path / "data"
    options = ("--shapes", 50, "--views", 2, "--resolutions", 32, "--retriever-steps", 2, "--workers", 1)
    run_shard("synthetic", "--out", data, *options)
    write_box_source(tmp_path / "new", {"crate/train/a": 0.9, "crate/train/b": 0.6, "crate/test/c": 0.1})
    monkeypatch.delattr(priors, "fit_segmenter")
    dataset = add_meshes(data, tmp_path / "new", "--weight", 4)

    retriever = Retriever.load(dataset.fetch_retriever("v1"))
    assert retriever.settings.backbone == "pixels"
    assert retriever.segmenter and retriever.matcher
    assert {"crate/train/a", "crate/train/b"} <= {item.name for item in retriever.bank.items}
    train_in_process(data, tmp_path / "run", f"train.init_from={trained}", "train.max_steps=2")
    assert "crate" in load_record(tmp_path / "run/model").classes
