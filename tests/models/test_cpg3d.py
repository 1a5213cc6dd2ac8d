"""The complete model: gradients, use of the priors, and equivalence with the baseline's standard layers."""

import pytest
import torch
from support import load_toy_config

from cpg3d.config.loading import load_config
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.data.transforms import preprocess_images, unpack_bits
from cpg3d.geometry.grids import compute_iou, pack_grids
from cpg3d.inference.predictor import Predictor
from cpg3d.models.cpg3d import CPG3D
from cpg3d.performance.baseline import build_baseline_model
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.engine import Engine
from cpg3d.training.objective import ModelWithLoss


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def read_first_batch(data, config):
    batch, _ = TrainBatches(DatasetReader(data), config)[SamplerState()]
    return batch


@pytest.mark.parametrize("resolution", [*(pytest.param(size, marks=pytest.mark.slow) for size in (32, 64)), 128])
def test_every_parameter_of_the_papers_model_gets_a_gradient(resolution, data):
    config = load_config(f"res{resolution}", ["train.batch_size=2", "model.backbone.pretrained=false"])
    batch = read_first_batch(data, config)
    model = CPG3D(config.model, 8)
    ModelWithLoss(model, config, "fp32")(batch)[0].backward()
    assert batch.targets.shape == (2, resolution, resolution, resolution // 8)
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.any(), name


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_other_backbones_leave_no_trainable_parameter_without_a_gradient(name, data):
    config = load_toy_config(data, f"model.backbone.name={name}", "model.backbone.image_size=64", "train.batch_size=2")
    model = CPG3D(config.model, 8)
    ModelWithLoss(model, config, "fp32")(read_first_batch(data, config))[0].backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())


def test_each_of_the_five_priors_changes_the_output(trained, data):
    model = Predictor(trained, torch.device("cpu")).model
    batch = read_first_batch(data, load_toy_config(data))
    images = preprocess_images(batch.images, 0.9, 32)
    priors = unpack_bits(batch.priors)
    original_logits = model(images, priors).refined
    assert torch.equal(model(images, priors).refined, original_logits)
    for index in range(5):
        changed_priors = priors.clone()
        changed_priors[:, index] = priors[:, index].roll(1, 0)
        assert (model(images, changed_priors).refined - original_logits).abs().max() > 0.01


@pytest.mark.parametrize(("residual", "expected"), [("bottom", True), ("side", False)])
def test_the_first_prior_affects_the_output_unless_equation_6_is_as_printed(residual, expected):
    config = load_config("res32", ["model.image_encoder=false", f"model.fusion.residual={residual}"])
    features = torch.randn(4, 5, 1024, requires_grad=True)
    fused = CPG3D(config.model, 2).fusion(features)
    (fused * torch.randn(4, 1024)).sum().backward()
    gradient_norms = features.grad.norm(dim=(0, 2))
    assert (gradient_norms[0] / gradient_norms[-1] > 0.01) == expected


@pytest.mark.slow
def test_the_model_overfits_one_batch(data):
    widths = "model.decoder_widths=[64, 32, 32, 16]", "model.features=128", "model.refiner_width=8"
    config = load_toy_config(data, "augment.mirror=0", *widths)
    batch = read_first_batch(data, config)
    model = CPG3D(config.model, 8)
    engine = Engine(model, config, DistributedContext(), "fp32")
    logits = []
    model.register_forward_hook(lambda module, inputs, prediction: logits.append(prediction.refined.detach()))
    for step in range(250):
        learning_rate = 0.01 * min(1, (step + 1) / 10, (250 - step) / 100)
        engine.step([batch], learning_rate)
        predicted = pack_grids(logits.pop().sigmoid().numpy() > 0.4)
        iou = compute_iou(predicted, batch.targets.numpy()).mean()
        if iou > 0.9:
            break
    assert iou > 0.9


@pytest.mark.parametrize("resolution", [32, 64, 128])
def test_outputs_and_gradients_equal_those_of_the_baseline(resolution, data):
    model = CPG3D(load_toy_config(data, f"model.resolution={resolution}").model, 8).double()
    images = torch.rand(3, 3, 32, 32).double().requires_grad_()
    priors = torch.rand(3, 5, 32, 32, 32).double().requires_grad_()

    def compute_output_and_gradients(network):
        # The fusion always computes in fp32.
        network.fusion.float().register_forward_pre_hook(lambda module, inputs: inputs[0].float())
        network.fusion.register_forward_hook(lambda module, inputs, fused: fused.double())
        logits = network(images, priors).refined
        leaves = [images, priors, *network.image_encoder.parameters(), *network.fusion.parameters()]
        return [logits, *torch.autograd.grad(logits.square().mean(), leaves)]

    expected = compute_output_and_gradients(build_baseline_model(model))
    actual = compute_output_and_gradients(model.to_channels_last())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
