"""A dataset of version 1, and runs and a bundle of version 2, with the results that the release gave for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from recipe_support import write_box_source
from support import build_asymmetric_mesh, compute_mask_iou, load_last_checkpoint, read_losses, run_command, run_shard

from cpg3d import evaluate, load
from cpg3d.bundle.format import load_weights
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.metric_logger import read_metrics

COMMIT = "6244641"


@pytest.mark.parametrize("name", ["paper", "bundle"])
def test_a_bundle_gives_the_same_shape_and_priors(name):
    expected = np.load("expected.npz")
    predictor = load(name).predictor
    views = torch.from_numpy(DatasetReader(Path("data")).read_images(np.array([0])))
    features = predictor.encode_views(views)
    _, priors = predictor.retrieve_shapes(features, 5)
    occupancy = predictor.predict(features, priors).occupancy[0].cpu()
    assert np.ptp(expected[name]) > 0.05
    np.testing.assert_allclose(occupancy[::4, ::4, ::4], expected[name], atol=1e-4)
    assert [predictor.bank_ids[index] for index in priors[0]] == expected[f"{name} priors"].tolist()


def test_a_bundle_gives_the_same_score():
    expected = json.loads(Path("scores.json").read_text())
    assert evaluate("bundle", "data")["iou"] == pytest.approx(expected["iou"], abs=1e-4)


def test_a_bundle_without_a_segmenter_warns_about_an_image_without_alpha():
    image = DatasetReader(Path("data")).read_image(0)
    model = load("bundle")
    assert "no segmenter" in model.reconstruct(image[..., :3]).doubts[0]
    assert "no segmenter" not in str(model.reconstruct(image).doubts)


def test_the_migrated_cameras_project_each_grid_onto_its_image():
    assert compute_mask_iou(DatasetReader(Path("data")), 64) > 0.75


def test_a_run_with_projection_resumes_and_trains_its_new_gate():
    run = Path("projected")
    original_losses = read_losses(run)
    _, bundle_weights = load_weights(Path("bundle"))
    torch.testing.assert_close(load_last_checkpoint(run).model, bundle_weights)

    run_command("train", "--config", "projected/config.yaml", "train.max_steps=8")
    assert read_losses(run)[:6] == original_losses
    losses_without_gate = [line["loss"] - line["gate"] for line in read_metrics(run) if "gate" in line]
    assert losses_without_gate == pytest.approx([original_losses[-1]] * 2, rel=0.3)
    assert load_last_checkpoint(run).model["gate.head.weight"].any()
    assert load(run).predictor.record.format_version == 5


def test_a_run_knows_its_settings_and_resumes_with_the_same_losses():
    Path("copy.yaml").write_text(Path("paper/config.yaml").read_text())
    with pytest.raises(SystemExit, match=r"optim\.lr was 0\.01, now 0\.5"):
        run_command("train", "--config", "copy.yaml", "optim.lr=0.5")
    run_command("train", "--config", "paper/config.yaml", "train.max_steps=8")
    expected_lines = map(json.loads, Path("continued.jsonl").read_text().splitlines())
    expected_losses = [line["loss"] for line in expected_lines if "loss" in line]
    np.testing.assert_allclose(read_losses(Path("paper")), expected_losses, rtol=1e-3)


def test_the_dataset_passes_verification():
    run_shard("verify", "data")


def test_the_model_card_takes_new_scores():
    run_command("evaluate", "bundle", "--data", "data", "--card")
    card = ModelCard.load(Path("bundle/README.md"))
    assert [result.dataset_config for result in card.data.eval_results] == ["validation", "evaluation", "evaluation"]
    assert "val: {iou:" not in card.text


def test_the_bank_takes_more_shapes():
    build_asymmetric_mesh().export("new.stl")
    run_command("bank", "add", "bundle", "new.stl")
    assert load("bundle").predictor.bank_ids[-2:] == ["cone", "new"]


def test_meshes_can_be_added_to_the_dataset():
    before = DatasetReader(Path("data"))
    expected_image = before.read_image(0)
    expected_camera = before.cameras[0]
    write_box_source(Path("new"), {"crate/a": 0.3})
    run_shard("add", "data", "new", "--views", 1, "--no-priors", "--no-check-axes", "--workers", 1)
    after = DatasetReader(Path("data"))
    view = after.first_views[after.ids.index(before.ids[0])]
    assert sorted(after.ids) == sorted([*before.ids, "a"])
    assert np.array_equal(after.read_image(view), expected_image)
    np.testing.assert_allclose(after.cameras[view], expected_camera, atol=1e-5)
