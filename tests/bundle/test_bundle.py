"""Loading a bundle: its precision, a backbone that it stores once, and Hub ids."""

import shutil

import numpy as np
import pytest
import torch
from support import (
    BIN_DIRECTORY,
    ROOT,
    load_last_checkpoint,
    run_command,
    run_shard,
    start_process,
    train_in_process,
    wait_for_process,
)

from cpg3d import load
from cpg3d.bundle.format import BundleRecord, load_weights
from cpg3d.errors import UserError
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.records import load_tensors

pytest_plugins = ["store_fixtures"]

IMAGE = ROOT / "docs/chair.png"


def test_inference_does_not_round_to_tf32(trained):
    model = load(trained)
    precisions = []
    for module in (model.predictor.model.decoder, model.predictor.retriever.matcher.project):
        module.register_forward_hook(lambda *_: precisions.append(torch.backends.cudnn.conv.fp32_precision))
    model.reconstruct(IMAGE)
    assert precisions == ["ieee", "ieee"]
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.slow
def test_the_model_shares_the_backbone_of_the_retriever_only_if_they_are_equal(tmp_path):
    backbone = "resnet18.a1_in1k"
    data = tmp_path / "data"
    retriever_options = "--retriever", backbone, "--retriever-size", 32, "--retriever-steps", 2
    run_shard("synthetic", "--out", data, "--shapes", 60, "--views", 1, "--resolutions", 32, *retriever_options)
    views = torch.from_numpy(DatasetReader(data).read_images(np.arange(4)))
    overrides = f"model.backbone.name={backbone}", "model.backbone.pretrained=true", "train.max_steps=1"
    frozen_run = tmp_path / "frozen"
    for run, is_frozen in ((frozen_run, True), (tmp_path / "fine-tuned", False)):
        train_in_process(data, run, *overrides, f"model.backbone.frozen={is_frozen}")
        predictor = load(run).predictor
        assert predictor.shares_backbone == is_frozen
        expected_features = predictor.retriever.extractor.encode_images(views)
        actual_features = predictor.encode_views(views).retrieval_features
        torch.testing.assert_close(actual_features, expected_features, rtol=0, atol=1e-4)
        _, stored_tensors = load_tensors(run / "model/model.safetensors", BundleRecord)
        assert any("backbone" in name for name in stored_tensors) != is_frozen
        _, weights = load_weights(run)
        torch.testing.assert_close(weights, load_last_checkpoint(run).model)

    run_shard("priors", data, "--retriever", "pixels", "--retriever-steps", 2)
    shutil.copy(DatasetReader(data).fetch_retriever("v2"), frozen_run / "model/retriever.safetensors")
    with pytest.raises(UserError, match="is not this model's"):
        load(frozen_run)


def reconstruct_in_subprocess(model, output_directory, expect_success):
    """Return the command's output."""
    command = [BIN_DIRECTORY / "cpg3d", "reconstruct", model, IMAGE, "--out", output_directory, "--format", "npy"]
    return wait_for_process(start_process(command), expect_success=expect_success)


@pytest.mark.slow
def test_a_bundle_loads_from_a_hub_id(hub, trained, tmp_path):
    hub.add_commit({path.name: path.read_bytes() for path in (trained / "model").iterdir()})
    reconstruct_in_subprocess("hf://team/shapes", tmp_path, expect_success=True)
    assert np.array_equal(np.load(tmp_path / "chair.npy"), load(trained).reconstruct(IMAGE).grid)


@pytest.mark.slow
def test_an_unknown_hub_id_is_reported(hub, tmp_path):
    output = reconstruct_in_subprocess("hf://team/tables", tmp_path, expect_success=False)
    assert "cannot get hf://team/tables" in output


@pytest.mark.parametrize(
    ("path", "message"),
    [("team/shapes", "A model on the Hub is written hf://team/shapes"), ("docs/mistyped", "no model here")],
)
def test_a_missing_path_suggests_a_hub_id_only_if_its_parent_is_missing_too(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match=message):
        run_command("reconstruct", path, IMAGE, "--out", tmp_path)
