"""The `ogn` source."""

import shutil

import numpy as np
import pytest
from support import ROOT, encode_octree, run_shard, write_r2n2

from cpg3d.geometry.grids import max_pool_grid, unpack_grids, upsample_nearest
from cpg3d.storage.reader import DatasetReader

GRID = upsample_nearest(np.random.default_rng(0).random((8, 8, 8)) < 0.3, 128)
CAR_SYNSET = "02958343"
LIST_FILE = "shapenet_cars_rendered_new_{split}.txt"


def write_octrees(root, octree_number, grid):
    for resolution in (64, 128):
        path = root / f"shapenet_cars/{resolution}_l4/{octree_number:04d}.ot"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(encode_octree(max_pool_grid(grid, resolution)))


def test_ogn_follows_its_lists_and_excludes_test_cars_from_training(tmp_path):
    # (car number, view number) pairs. Car 2 is in both the train list and the test list.
    views_by_split = {"train": [(0, 0), (0, 1), (2, 0)], "validation": [(1, 1)], "test": [(2, 0), (2, 1)]}
    for split, views in views_by_split.items():
        lines = [f"/any path/{CAR_SYNSET}/car{car}/rendering/{view:02d}.png {car}\r\n" for car, view in views]
        (tmp_path / LIST_FILE.format(split=split)).write_text("".join(lines))
    car_grids = [np.roll(GRID, 16 * car_number, axis=1) for car_number in range(3)]
    for car_number, grid in enumerate(car_grids):
        write_r2n2(tmp_path, CAR_SYNSET, f"car{car_number}", max_pool_grid(GRID, 32))
        write_octrees(tmp_path, car_number, grid)
    shutil.rmtree(tmp_path / "ShapeNetVox32")

    run_shard("ogn", tmp_path, "--out", tmp_path / "out")
    dataset = DatasetReader(tmp_path / "out")
    assert dataset.splits.tolist() == ["train", "val", "test"]
    assert dataset.view_counts.tolist() == [2, 1, 2]
    for resolution in (32, 64, 128):
        grid = unpack_grids(dataset.get_grid_reader(resolution).read(np.array(2)))
        assert np.array_equal(grid, max_pool_grid(car_grids[2], resolution))


def test_a_missing_list_is_reported_with_its_purpose_and_origin(tmp_path):
    write_r2n2(tmp_path, CAR_SYNSET, "car0", max_pool_grid(GRID, 32))
    with pytest.raises(SystemExit, match=r"_test\.txt is missing.*define the split.*lmb-freiburg/ogn"):
        run_shard("ogn", tmp_path, "--out", tmp_path / "out")


def test_the_cars_recipe_runs_on_the_real_validation_list(real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape_id = "3302dbdd74d978eeb1bb46d2556ba67d"
    ogn_directory = tmp_path / "data/ogn"
    write_octrees(ogn_directory, 1222, GRID)
    shutil.copy(real / "samples/splits" / LIST_FILE.format(split="validation"), ogn_directory)
    for split in ("train", "test"):
        (ogn_directory / LIST_FILE.format(split=split)).touch()
    write_r2n2(tmp_path / "data/ShapeNet", CAR_SYNSET, shape_id, max_pool_grid(GRID, 32), views=24)

    run_shard("--config", ROOT / "shards/cars.yaml")
    dataset = DatasetReader(tmp_path / "shards/cars")
    assert dataset.ids == [shape_id]
    assert len(dataset.view_index) == 1
    assert dataset.manifest.rejected == {"val": 39}
