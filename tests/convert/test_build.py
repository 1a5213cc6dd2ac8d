"""Determinism of the build, and the commands that verify and inspect a dataset."""

import json
import os
import signal
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from support import flip_byte, read_directory, run_shard, start_process, wait_for_process, wait_until

from cpg3d.convert.sources import synthetic
from cpg3d.errors import UserError
from cpg3d.geometry.grids import compute_iou, max_pool_grid, pack_grids, unpack_grids, upsample_nearest
from cpg3d.storage.reader import DatasetReader

SHAPE_COUNT = 140
ARGUMENTS = ("synthetic", "--shapes", SHAPE_COUNT, "--views", 1, "--resolutions", 32, "--no-priors")
EQUIVALENT_RECIPE = f"{{source: synthetic, shapes: {SHAPE_COUNT}, views: 1, resolutions: [32], priors: false}}"


def test_synthetic_grids_are_distinct_and_not_upsampled(data):
    dataset = DatasetReader(data)
    shape_indices = np.arange(0, 320, 16)
    coarse_grids = dataset.get_grid_reader(32).read(shape_indices)
    fine_grids = dataset.get_grid_reader(128).read(shape_indices)
    pooled_ious = []
    for coarse_grid, fine_grid in zip(coarse_grids, fine_grids, strict=True):
        pooled_grid = pack_grids(max_pool_grid(unpack_grids(fine_grid), 32))
        pooled_ious.append(compute_iou(pooled_grid, coarse_grid))
        upsampled_grid = pack_grids(upsample_nearest(unpack_grids(coarse_grid), 128))
        assert compute_iou(fine_grid, upsampled_grid) < 0.99
    assert np.mean(pooled_ious) > 0.99
    assert len(dataset.manifest.classes) == 8
    assert len({grid.tobytes() for grid in fine_grids}) == len(shape_indices)


@pytest.mark.slow
def test_output_bytes_do_not_depend_on_workers_tasks_or_sigkill(tmp_path, monkeypatch):
    def count_staged_files():
        return len(list(tmp_path.glob("killed.partial/staged/*/[!.]*")))

    run_shard(*ARGUMENTS, "--out", tmp_path / "reference", "--workers", 1)
    expected_files = read_directory(tmp_path / "reference")

    (tmp_path / "recipe.yaml").write_text(EQUIVALENT_RECIPE)
    for task in ("0/3", "2/3"):
        run_shard("--config", tmp_path / "recipe.yaml", f"out={tmp_path / 'tasks'}", "--task", task)
    assert not (tmp_path / "tasks").exists()
    run_shard(*ARGUMENTS, "--out", tmp_path / "tasks", "--workers", 3)
    assert read_directory(tmp_path / "tasks") == expected_files

    command = [sys.executable, "-m", "cpg3d.shard", *ARGUMENTS, "--out", tmp_path / "killed", "--workers", 2]
    process = start_process(command)
    wait_until(lambda: count_staged_files() > 10)
    workers = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)
    wait_for_process(process, expect_success=False, timeout=20)
    assert workers
    assert not (tmp_path / "killed").exists()

    staged_count = count_staged_files()
    generate_shape = synthetic.generate_shape
    calls = []

    def generate_and_record(*arguments):
        calls.append(arguments)
        return generate_shape(*arguments)

    monkeypatch.setattr(synthetic, "generate_shape", generate_and_record)
    run_shard(*ARGUMENTS, "--out", tmp_path / "killed", "--workers", 1)
    assert len(calls) == SHAPE_COUNT - staged_count
    assert read_directory(tmp_path / "killed") == expected_files
    assert not list(tmp_path.glob("*.partial"))


def test_verify_reports_each_corrupt_truncated_or_missing_file(own_data):
    run_shard("verify", own_data)
    corrupt_name = "volumes.zarr/grids/64/c/1/0/0/0"
    truncated_name = "shards/val-00000.tar"
    missing_name = "retrievers/v1.safetensors"
    flip_byte(own_data / corrupt_name, 100)
    os.truncate(own_data / truncated_name, 10240)
    (own_data / missing_name).unlink()
    with pytest.raises(SystemExit) as error:
        run_shard("verify", own_data)
    reported_paths = {line.split(": ")[0] for line in str(error.value).splitlines()[1:]}
    assert reported_paths == {str(own_data / name) for name in (corrupt_name, truncated_name, missing_name)}
    with pytest.raises(UserError, match=truncated_name):
        DatasetReader(own_data)


def test_reading_a_corrupt_grid_reports_its_file_and_index(own_data):
    flip_byte(own_data / "volumes.zarr/grids/32/c/0/0/0/0", 40)
    with pytest.raises(UserError, match=r"c/0/0/0/0: grid \d+ is corrupt"):
        DatasetReader(own_data).get_grid_reader(32).read(np.arange(128))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"format_version": 5}, "needs a newer cpg3d"), ({"tars": ["../x"]}, "outside the dataset")],
)
def test_an_unsupported_manifest_is_rejected(overrides, message, own_data):
    path = own_data / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(UserError, match=message):
        DatasetReader(own_data)


def test_info_prints_split_counts_and_writes_a_contact_sheet(data, tmp_path, capsys):
    run_shard("info", data, "--sheet", tmp_path / "sheet.png")
    dataset = DatasetReader(data)
    expected_counts = [str(len(dataset.get_split_shapes(split))) for split in ("train", "val", "test")]
    assert ["all", *expected_counts] in [line.split() for line in capsys.readouterr().out.splitlines()]
    # (rows, tile height, columns, tile width, RGB)
    tiles = np.asarray(Image.open(tmp_path / "sheet.png")).reshape(12, 192, 9, 192, 3)
    assert (tiles.min(axis=(1, 3, 4)) < 200).all(), "a tile is blank"
