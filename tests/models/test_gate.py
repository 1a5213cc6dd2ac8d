"""The gate's initial weights, and what its loss trains."""

import pytest
import torch
from support import load_toy_config

from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.data.transforms import GATE_RANDOM_COUNT
from cpg3d.models.cpg3d import CPG3D
from cpg3d.models.gate import Gate, translate_grids
from cpg3d.models.layers import upsample_grid
from cpg3d.models.losses import LOSS_NAMES
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.objective import ModelWithLoss


@pytest.mark.parametrize("resolution", [32, 64])
def test_an_untrained_gate_gives_the_mean_of_the_priors_its_vote(resolution):
    gate = Gate(vote=0.25)
    occupancy = torch.rand(2, resolution, resolution, resolution)
    priors = torch.rand(2, 3, 32, 32, 32).round()
    expected = occupancy.lerp(upsample_grid(priors.mean(dim=1), resolution), 0.25)
    torch.testing.assert_close(gate(occupancy, priors), expected)


def test_translation_moves_each_axis_by_its_own_shift():
    grids = torch.zeros(1, 8, 8, 8)
    grids[0, 3, 3, 3] = 1
    assert translate_grids(grids, torch.tensor([[1.0, -2, 0]])).nonzero().tolist() == [[0, 4, 1, 3]]


def build_priors(targets, negatives, correct_region):
    """Return two priors. The first equals `targets` in the slice `correct_region` of x, and the second is unrelated."""
    partly_correct = negatives.flip(0)
    partly_correct[:, correct_region] = targets[:, correct_region]
    return torch.stack([partly_correct, negatives], dim=1)


def test_the_gate_learns_to_weight_a_prior_only_where_it_is_correct():
    torch.manual_seed(0)
    shapes = (torch.rand(64, 4, 4, 4) < 0.3).byte()
    for axis in (1, 2, 3):
        shapes = shapes.repeat_interleave(8, axis)
    gate = Gate(vote=0.3)
    optimizer = torch.optim.Adam(gate.parameters(), 1e-2)
    for step in range(120):
        targets, negatives = shapes[torch.randint(len(shapes) - 8, (2, 8))]
        correct_region = slice(16) if step % 2 else slice(16, None)
        priors = build_priors(targets, negatives, correct_region)
        loss = gate.compute_loss(6.0 * targets - 5, priors, targets, torch.rand(8, GATE_RANDOM_COUNT))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    held_out_targets = shapes[-8:].float()
    priors = build_priors(held_out_targets, shapes[:8].float(), slice(16))
    occupancy = translate_grids(0.75 * held_out_targets, torch.ones(8, 3))
    offsets = gate.compute_logit_offsets(occupancy, priors)
    first_weights, second_weights = gate.compute_prior_weights(offsets).unbind(1)
    assert first_weights[:, :3].mean() > 2 * max(first_weights[:, 5:].mean(), second_weights.mean(), 0.15)


def test_the_gate_loss_trains_only_the_gate(data):
    config = load_toy_config(data, "model.prior_vote=0.3", "model.resolution=64", "train.batch_size=3")
    model = CPG3D(config.model, 8)
    batch, _ = TrainBatches(DatasetReader(data), config)[SamplerState()]
    ModelWithLoss(model, config, "fp32")(batch)[LOSS_NAMES.index("gate")].backward()
    trained_modules = {
        name.split(".")[0]
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and parameter.grad.any()
    }
    assert trained_modules == {"gate"}
