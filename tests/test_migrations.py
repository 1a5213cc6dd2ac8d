"""Version checks and renames. tests/released opens the real files of each release."""

import sys

import pytest
import torch
from pydantic import RootModel
from support import start_process, wait_for_process

from cpg3d import load
from cpg3d.errors import UserError
from cpg3d.migrations import migrate_checkpoint, migrate_config
from cpg3d.storage.records import save_tensors

READ_SCRIPT = """
import sys
from pathlib import Path
from cpg3d.storage.reader import DatasetReader

reader = DatasetReader(Path(sys.argv[1]))
reader.read_image(0)
assert reader.has_cameras
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    ("version", "message"), [(1, "is not supported"), (3, "is not supported"), (6, "needs a newer cpg3d")]
)
def test_a_format_version_that_was_never_released_is_rejected(version, message, tmp_path):
    save_tensors(tmp_path / "model.safetensors", RootModel({"format_version": version}), {})
    with pytest.raises(UserError, match=f"format version {version} {message}"):
        load(tmp_path)


def test_a_stored_config_gets_the_new_loss_names():
    values = {"loss": {"lo": 0.5, "lr": 0.25, "dice": 1}, "optim": {"lr": 0.01}}
    assert migrate_config(values) == {"loss": {"decoder": 0.5, "refiner": 0.25, "dice": 1}, "optim": {"lr": 0.01}}
    assert "lo" in values["loss"]


def test_a_hand_written_loss_lr_is_not_taken_for_a_weight():
    assert migrate_config({"loss": {"lr": 1e-4}}) == {"loss": {"lr": 1e-4}}


def test_a_custom_part_keeps_its_attribute_names():
    values = {"format_version": 5, "provenance": {"parts": {"refiner": "CustomRefiner"}}}
    prefixes = "model.", "engine.exp_avg.", "engine.exp_avg_sq."
    old_keys = [prefix + key for prefix in prefixes for key in ("refiner.enter.weight", "decoder.first.weight")]
    new_keys = [prefix + key for prefix in prefixes for key in ("refiner.enter.weight", "decoder.stem.weight")]
    _, tensors = migrate_checkpoint(values, dict.fromkeys(old_keys, torch.zeros(1)))
    assert list(tensors) == new_keys


def test_reading_a_dataset_does_not_import_torch(data):
    wait_for_process(start_process([sys.executable, "-c", READ_SCRIPT, data]))
