"""The losses, against reference implementations and known values."""

import math

import pytest
import torch

from cpg3d.config.loading import load_config
from cpg3d.data.transforms import preprocess_images
from cpg3d.models import losses
from cpg3d.models.cpg3d import CPG3D
from cpg3d.models.losses import VoxelLoss, compute_image_loss, compute_mask_loss, compute_probability_loss
from cpg3d.performance.baseline import compute_baseline_voxel_loss
from cpg3d.storage.reader import DatasetReader


@pytest.mark.slow
def test_l2d_has_a_gradient_on_pretrained_vgg_features_of_real_images(furniture):
    config = load_config("res32")
    torch.manual_seed(0)
    reader = DatasetReader(furniture)
    encoder = CPG3D(config.model, 15).image_encoder
    shapes = sorted(reader.get_split_shapes("train"), key=lambda shape: (reader.get_category(shape), reader.ids[shape]))
    rgba = torch.from_numpy(reader.read_images(reader.first_views[shapes[::40]]))
    with torch.no_grad():
        features = encoder(preprocess_images(rgba, 0.93, 224)).features

    def compute_gradient_norm(temperature):
        return torch.func.grad(compute_image_loss)(features, temperature).norm()

    assert compute_gradient_norm(config.loss.temperature) > 1e-3
    assert compute_gradient_norm(None) < compute_gradient_norm(config.loss.temperature) / 100


@pytest.mark.parametrize("dice_weight", [0, 0.7])
@pytest.mark.parametrize("chunk_voxels", [2 * 8**3, 10**6])
def test_the_voxel_loss_and_its_gradient_equal_the_baseline(dice_weight, chunk_voxels, monkeypatch):
    monkeypatch.setattr(losses, "CPU_CHUNK_VOXELS", chunk_voxels)
    torch.manual_seed(0)
    logits = torch.randn(3, 8, 8, 8).double() * 5
    logits[0, 0, 0, :3] = torch.tensor([0, 300, -300])
    logits.requires_grad_()
    targets = (torch.rand(3, 8, 8, 8) < 0.2).double()
    actual = VoxelLoss.apply(logits, targets.byte(), dice_weight)
    expected = compute_baseline_voxel_loss(logits, targets, dice_weight)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * actual, logits), torch.autograd.grad(3 * expected, logits))


def test_the_loss_of_probabilities_equals_the_loss_of_their_logits():
    torch.manual_seed(0)
    logits = torch.randn(3, 8, 8, 8)
    targets = (torch.rand(3, 8, 8, 8) < 0.2).float()
    expected = compute_baseline_voxel_loss(logits, targets, dice_weight=1)
    torch.testing.assert_close(compute_probability_loss(logits.sigmoid(), targets), expected, rtol=0, atol=1e-3)


def test_the_mask_loss_of_an_undecided_prediction():
    """With 100 pixels of probability 0.5 and a full mask, the smoothed Dice score is (100 + 20) / (25 + 100 + 20)."""
    loss = compute_mask_loss(torch.zeros(2, 10, 10), torch.ones(2, 10, 10))
    assert loss.item() == pytest.approx(2 * math.log(2) + 1 - 120 / 145)
