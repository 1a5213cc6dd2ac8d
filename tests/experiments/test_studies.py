"""Each override in a study must have the effect that its row's label names."""

from types import SimpleNamespace

import pytest
import torch
import yaml
from support import load_toy_config
from torch.nn import functional as F

from cpg3d.config.loading import load_config
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.experiments.studies import STUDIES
from cpg3d.models.losses import LOSS_NAMES
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.initialization import build_model
from cpg3d.training.objective import ModelWithLoss


def build_model_and_batch(data, config):
    model = build_model(config, [""] * 8, None)
    batch = TrainBatches(DatasetReader(data), config)[SamplerState()][0]
    return model, batch


def record_training_step(data, overrides):
    """Run one step, and return what its tensors show. Nothing is read from the config."""
    config = load_toy_config(data, *overrides)
    model, batch = build_model_and_batch(data, config)
    step = SimpleNamespace(
        batch_size=len(batch.images),
        prior_count=batch.priors.shape[1],
        labels=batch.labels,
        is_mismatched=batch.prior_labels != batch.labels[:, None],
    )

    def record_decoder(module, inputs):
        step.fused = inputs[0]
        step.skip_resolutions = sorted(inputs[1])

    def record_fusion(module, inputs, output):
        step.fusion_inputs = inputs[0]
        step.fusion_grad_fn = output.grad_fn

    def record_prediction(module, inputs, prediction):
        step.image_features = prediction.image_features
        step.class_logits = prediction.image_classes

    model.decoder.register_forward_pre_hook(record_decoder)
    model.fusion.register_forward_hook(record_fusion)
    model.register_forward_hook(record_prediction)
    total_loss, *loss_terms = ModelWithLoss(model, config, "fp32")(batch)
    total_loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    step.losses = dict(zip(LOSS_NAMES[1:], loss_terms, strict=True))
    step.omitted_loss = sum(loss_terms) - total_loss
    return step


def assert_close(actual, expected):
    assert torch.allclose(actual, expected, atol=1e-5)


def assert_override_effect(step, key, value):
    match key, value:
        case "model.refiner", False:
            assert step.losses["refiner"] == 0
        case "model.image_encoder", False:
            assert step.losses["l2d"] == 0
            assert not step.skip_resolutions
            assert step.fusion_inputs.shape[1] == step.prior_count
        case "model.image_classes", True:
            assert_close(step.losses["l2d"], F.cross_entropy(step.class_logits, step.labels))
        case "loss.temperature", None:
            logits = step.image_features @ step.image_features.T
            assert_close(step.losses["l2d"], F.cross_entropy(logits, torch.arange(29)))
        case "model.fusion.kind", "add":
            assert_close(step.fused, step.fusion_inputs[:, -1] + step.fusion_inputs[:, :-1].mean(dim=1))
        case "model.fusion.kind", "mean":
            assert_close(step.fused, step.fusion_inputs.mean(dim=1))
        case "model.fusion.kind", "max":
            assert_close(step.fused, step.fusion_inputs.amax(dim=1))
        case "model.fusion.kind", "concat":
            assert step.fused.shape == step.fusion_inputs[:, 0].shape
            assert "Addmm" in step.fusion_grad_fn.name()
        case "model.priors", prior_count:
            image_input_count = 0 if step.image_features is None else 1
            assert step.prior_count == prior_count == step.fusion_inputs.shape[1] - image_input_count
        case "model.skips", skips:
            assert step.skip_resolutions == sorted(32 >> skip for skip in skips)
        case "train.batch_size", batch_size:
            assert step.batch_size == len(step.fused) == batch_size
        case "data.mismatched_priors", mismatched_count:
            assert step.is_mismatched[:, -mismatched_count:].all()
            assert mismatched_count == 10 or not step.is_mismatched[:, 0].all()
        case _:
            pytest.fail(f"no check is defined for {key}={value}")


@pytest.mark.parametrize("name", sorted(STUDIES.keys() - {"structure-batch", "unseen"}))
def test_overrides_take_effect(name, data):
    for row in STUDIES[name]:
        step = record_training_step(data, row.overrides)
        # The tests of the model cover equation 6 as printed.
        overrides = set(row.overrides) - {"model.fusion.residual=side"}
        disabled_terms = {term for term in ("l2d", "l3d") if f"loss.{term}=0" in overrides}
        assert_close(step.omitted_loss, sum((step.losses[term] for term in disabled_terms), torch.zeros(())))
        for override in overrides - {f"loss.{term}=0" for term in disabled_terms}:
            key, value = override.split("=")
            assert_override_effect(step, key, yaml.safe_load(value))


@pytest.mark.parametrize(
    "overrides", sorted({row.overrides for name in ("structure", "skips") for row in STUDIES[name]})
)
def test_outputs_follow_inputs_and_axis_scales_under_fast_augmentation(overrides, data):
    """Each output must depend on its sample, and must change exactly when the sample's target is stretched."""
    fast_config = load_config("fast")
    fast_overrides = [f"augment.{key}={value}" for key, value in fast_config.augment.model_dump().items()]
    fast_overrides.append(f"model.projection={fast_config.model.projection}")
    config = load_toy_config(data, *fast_overrides, "train.batch_size=8", *overrides)
    model, batch = build_model_and_batch(data, config)
    model.eval()

    outputs = []
    model.register_forward_hook(lambda module, inputs, prediction: outputs.append(prediction.coarse.flatten(1)))
    for axis_scales in (batch.axis_scales, torch.ones(8, 3)):
        ModelWithLoss(model, config, "fp32")(batch._replace(axis_scales=axis_scales))
    scaled_outputs, unscaled_outputs = outputs
    assert len(unscaled_outputs.unique(dim=0)) == 8
    assert (scaled_outputs != unscaled_outputs).any(dim=1).tolist() == (batch.axis_scales != 1).any(dim=1).tolist()
