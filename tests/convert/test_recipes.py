"""Recipes of several sources, and the options that select a source's shapes."""

import json

import numpy as np
import pytest
from recipe_support import (
    CHAIR_SYNSET,
    convert_recipe,
    generate_grid,
    get_splits,
    read_views,
    write_box_source,
    write_grid_source,
)
from support import read_directory, run_shard, write_r2n2

from cpg3d.preparation.matcher_training import sample_shapes
from cpg3d.storage.reader import FEATURE_CACHE_DIRECTORY, DatasetReader

SHAPENET_ID = "1028b32dc1873c2afe26a3ac360dbd4"


def test_equal_ids_in_two_sources_are_two_shapes(tmp_path):
    first = write_grid_source(tmp_path / "first", {"train": {"a": 0}, "test": {"b": 1}})
    second = write_grid_source(tmp_path / "second", {"train": {"b": 2}, "test": {"c": 3}}, view_count=3)
    sources = {"first": first | {"licence": "CC0"}, "second": second | {"weight": 2.5, "licence": "Research only"}}
    dataset = convert_recipe(tmp_path / "data", sources=sources)

    assert get_splits(dataset) == {"a": "train", "second/b": "train", "b": "test", "c": "test"}
    assert len(set(dataset.get_global_ids(range(4)))) == 4
    assert dataset.source_names == ["first", "second"]
    assert dataset.source_weights == [1, 2.5]
    assert dataset.licences == ["CC0", "Research only"]
    assert dataset.view_counts.tolist() == [(1, 3)[source] for source in dataset.shape_sources]


def test_a_train_shape_is_removed_if_another_source_holds_out_its_near_duplicate(tmp_path):
    first = write_grid_source(tmp_path / "first", {"train": {"a": 0, "b": 1, SHAPENET_ID: 4}, "val": {"c": 2}})
    second = write_grid_source(tmp_path / "second", {"train": {"d": 2, "e": 1}, "test": {"f": 0, SHAPENET_ID: 5}})
    dataset = convert_recipe(tmp_path / "data", sources={"first": first, "second": second})

    assert get_splits(dataset) == {"b": "train", "e": "train", "c": "val", "f": "test", f"second/{SHAPENET_ID}": "test"}
    causes = {item["id"]: item["cause"] for item in json.loads((dataset.root / "rejects.json").read_text())}
    assert causes.keys() == {"a", "d", SHAPENET_ID}
    assert causes["d"] == "d is a near-duplicate of the val shape c of source first"
    groups = {record["id"]: record["group"] for record in dataset.shape_records}
    assert groups["b"] == groups["e"] != groups["c"]


def test_a_shape_without_an_explicit_split_takes_that_of_its_near_duplicate(tmp_path):
    explicit_splits = {"train": {f"train{seed}": seed for seed in range(8)}, "test": {"test8": 8, "test9": 9}}
    first = write_grid_source(tmp_path / "first", explicit_splits)
    second = write_grid_source(tmp_path / "second", {None: {f"copy{seed}": seed for seed in range(10)}})
    expected_splits = ["train"] * 8 + ["test"] * 2

    splits_alone = get_splits(convert_recipe(tmp_path / "alone", **second))
    assert [splits_alone[f"copy{seed}"] for seed in range(10)] != expected_splits
    splits = get_splits(convert_recipe(tmp_path / "data", sources={"first": first, "second": second}))
    assert [splits[f"copy{seed}"] for seed in range(10)] == expected_splits


def test_views_do_not_depend_on_the_other_sources(tmp_path):
    first = write_box_source(tmp_path / "first", {"box/train/a": 0.2, "box/test/b": 0.3})
    second = write_box_source(tmp_path / "second", {"box/train/a": 0.5, "box/train/c": 0.7, "box/test/d": 0.9})
    second["views"] = 4
    alone = convert_recipe(tmp_path / "alone", **second)
    sources = {"first": first, "second": second | {"rename_classes": ["box=crate"]}}
    merged = convert_recipe(tmp_path / "merged", sources=sources)

    assert merged.manifest.classes == ["box", "crate"]
    for alone_id, merged_id in (("train/a", "second/train/a"), ("train/c", "train/c"), ("test/d", "test/d")):
        assert np.array_equal(read_views(alone, alone_id), read_views(merged, merged_id))


def test_sources_may_differ_in_image_size_and_templates(tmp_path):
    grids = write_grid_source(tmp_path / "grids", {"train": {"a": 0}, "test": {"b": 1}})
    boxes = write_box_source(tmp_path / "boxes", {"box/train/c": 0.3, "box/test/d": 0.6})
    dataset = convert_recipe(tmp_path / "data", "resolutions=null", sources={"grids": grids, "boxes": boxes})

    assert dataset.manifest.resolutions == [32]
    assert dataset.manifest.source == "mixed"
    assert dataset.read_images(np.arange(6)).shape == (6, 165, 165, 4)
    assert not dataset.has_templates
    assert dataset.template_mask.tolist() == [dataset.get_source_kind(shape) == "meshes" for shape in range(4)]
    alone = convert_recipe(tmp_path / "alone", **boxes)
    expected_templates = alone.read_templates(alone.ids.index("test/d"))
    assert np.array_equal(dataset.read_templates(dataset.ids.index("test/d")), expected_templates)


def test_a_recipe_of_one_source_has_the_files_of_that_source(tmp_path):
    source = write_grid_source(tmp_path / "input", {"train": {"a": 0}, "test": {"b": 1}})
    sources = {"kept": source, "omitted": source}
    listed = convert_recipe(tmp_path / "listed", "sources.omitted=null", sources=sources)
    alone = convert_recipe(tmp_path / "alone", **source)
    assert listed.manifest.files == alone.manifest.files
    assert listed.manifest.format_version == 3
    assert listed.source_names == ["kept"]


def test_an_invalid_source_is_named_before_anything_is_converted(tmp_path):
    source = write_grid_source(tmp_path / "input", {"train": {"a": 0}})
    for settings, message in (
        ({"classes": ["sofa"]}, "sources.second: --classes: unknown class sofa"),
        ({"rename_classes": ["sofa=seat"]}, "sources.second: --rename-classes: unknown class sofa"),
        ({"exclude": str(tmp_path / "absent.txt")}, "sources.second: .*absent.txt: No such file"),
        ({"exclude_ids": ["a"]}, "sources.second: .*every shape is excluded"),
        ({"weight": 0}, "sources.second: weight"),
        ({"wieght": 2}, "sources.second: unknown key wieght; the nearest is weight"),
    ):
        with pytest.raises(SystemExit, match=message):
            convert_recipe(tmp_path / "data", sources={"first": source, "second": source | settings})
        assert [path.name for path in tmp_path.glob("data*") if path.suffix != ".png"] == ["data.yaml"]


def test_excluded_ids_come_from_a_file_and_a_list(tmp_path, capsys):
    write_grid_source(tmp_path / "input", {None: dict(zip("abcde", range(5), strict=True))})
    id_path = tmp_path / "ids.txt"
    id_path.write_bytes(b"# photographed\r\na\r\n\r\nchair/b\r\nsofa/c\r\n")
    arguments = ("--exclude", id_path, "--exclude-ids", f"{CHAIR_SYNSET}/d", "--no-priors", "--workers", 1)
    run_shard("r2n2", tmp_path / "input", "--out", tmp_path / "data", *arguments)
    assert sorted(DatasetReader(tmp_path / "data").ids) == ["c", "e"]
    assert "1 of the 4 excluded ids name no shape, such as sofa/c" in capsys.readouterr().out


def test_an_excluded_id_may_omit_its_directories(tmp_path):
    source = write_box_source(tmp_path / "input", {"box/train/a": 0.2, "box/train/b": 0.4, "box/test/c": 0.6})
    assert convert_recipe(tmp_path / "data", **source, exclude_ids=["a", "box/c"]).ids == ["train/b"]


def test_a_higher_limit_for_each_class_selects_a_superset(tmp_path):
    source = write_grid_source(tmp_path / "input", {None: {f"shape{seed}": seed for seed in range(9)}})
    write_r2n2(tmp_path / "input", "04256520", "only_sofa", generate_grid(9), views=1)
    small, large = (
        set(convert_recipe(tmp_path / f"data{limit}", **source, max_shapes_per_class=limit).ids) for limit in (2, 5)
    )
    assert (len(small), len(large)) == (3, 6)
    assert {"only_sofa"} < small < large


def test_a_class_can_have_its_own_limit(tmp_path):
    source = write_grid_source(tmp_path / "input", {None: {f"shape{seed}": seed for seed in range(6)}})
    for seed in range(6, 10):
        write_r2n2(tmp_path / "input", "04256520", f"sofa{seed}", generate_grid(seed), views=1)
    dataset = convert_recipe(tmp_path / "data", **source, max_shapes_per_class=2, class_max_shapes=["04256520=3"])
    categories = [dataset.get_category(shape) for shape in range(len(dataset.ids))]
    assert sorted(categories) == ["chair"] * 2 + ["sofa"] * 3


def test_a_lower_held_out_fraction_only_moves_shapes_towards_train(tmp_path):
    source = write_grid_source(tmp_path / "input", {None: {f"shape{seed}": seed for seed in range(30)}})
    train_ids = []
    for held_out in (1, 0.6, 0.3, 0):
        splits = get_splits(convert_recipe(tmp_path / f"data{held_out}", **source, held_out=held_out))
        train_ids.append({shape_id for shape_id, split in splits.items() if split == "train"})
    assert set() == train_ids[0] < train_ids[1] < train_ids[2] < train_ids[3]
    assert len(train_ids[3]) == 30


def test_the_matcher_is_fitted_on_shapes_with_templates_first(tmp_path):
    first = write_box_source(tmp_path / "first", {"box/train/a": 0.2, "box/train/b": 0.35, "box/train/c": 0.5})
    second = write_box_source(tmp_path / "second", {"box/train/d": 0.65, "box/train/e": 0.8})
    dataset = convert_recipe(tmp_path / "data", sources={"first": first | {"templates": False}, "second": second})

    assert dataset.template_mask.tolist() == (dataset.shape_sources == 1).tolist()
    assert all(dataset.get_mesh_origin(shape) for shape in range(5))
    for seed in range(5):
        shapes = sample_shapes(dataset, np.arange(5), 3, seed)
        assert dataset.template_mask[shapes].tolist() == [True, True, False]


def test_renaming_two_classes_to_one_keeps_equal_ids_distinct(tmp_path):
    source = write_grid_source(tmp_path / "input", {None: {"a": 0}})
    write_r2n2(tmp_path / "input", "04256520", "a", generate_grid(1), views=1)
    dataset = convert_recipe(tmp_path / "data", **source, rename_classes=["chair=seat", "04256520=seat"])
    assert dataset.manifest.classes == ["seat"]
    assert sorted(dataset.ids) == ["a", "sofa/a"]


def test_the_feature_cache_outlives_the_replacement_of_its_dataset(tmp_path):
    source = write_grid_source(tmp_path / "input", {"train": {"a": 0, "b": 1}})
    cache_directory = convert_recipe(tmp_path / "data", **source).root / FEATURE_CACHE_DIRECTORY
    cache_directory.mkdir()
    (cache_directory / "maps").write_bytes(b"features")
    expected_files = read_directory(cache_directory)

    assert convert_recipe(tmp_path / "data", **source, overwrite=True, exclude_ids=["b"]).ids == ["a"]
    assert not cache_directory.is_symlink()
    assert read_directory(cache_directory) == expected_files
    run_shard("verify", tmp_path / "data")
