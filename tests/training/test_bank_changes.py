"""A run whose retriever is damaged after `cpg3d bank` has edited it."""

import os
import shutil

import pytest
from support import build_asymmetric_mesh, flip_byte, read_directory, run_command, train_in_process

import cpg3d

COMPLETED_RUN_OVERRIDES = ("train.epochs=12", "train.validate_every_epochs=4")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_added_shapes_stop_the_rebuild_until_the_damaged_file_is_moved(run, data, tmp_path, capsys):
    build_asymmetric_mesh().export(tmp_path / "new.stl")
    run_command("bank", "add", run, tmp_path / "new.stl")
    path = run / "model/retriever.safetensors"
    flip_byte(path, 50_000)
    original_files = read_directory(run / "model")
    with pytest.raises(SystemExit, match=r"retriever\.safetensors is damaged.*added added/new.*move it"):
        train_in_process(data, run, *COMPLETED_RUN_OVERRIDES)
    assert read_directory(run / "model") == original_files

    path.rename(tmp_path / "damaged")
    train_in_process(data, run, *COMPLETED_RUN_OVERRIDES)
    assert "changes by `cpg3d bank` must be made again" in capsys.readouterr().out
    assert path.exists()


def test_removed_shapes_stop_the_rebuild(run, data):
    name = cpg3d.load(run).predictor.bank_items[0].name
    run_command("bank", "remove", run, name)
    flip_byte(run / "model/retriever.safetensors", 50_000)
    with pytest.raises(SystemExit, match=f"removed {name}"):
        train_in_process(data, run, *COMPLETED_RUN_OVERRIDES)


def test_an_unreadable_bank_stops_the_rebuild(run, data):
    os.truncate(run / "model/retriever.safetensors", 1000)
    with pytest.raises(SystemExit, match="would lose any changes by `cpg3d bank`"):
        train_in_process(data, run, *COMPLETED_RUN_OVERRIDES)
