"""Gradient clipping, the EMA of the weights, validation by steps, and early stopping."""

import pytest
import torch
from forked_process import fork_process
from support import (
    DRIVER,
    assert_same_state,
    build_engine,
    build_launch_command,
    build_toy_arguments,
    load_last_checkpoint,
    read_directory,
    train_in_process,
    wait_for_process,
)

from cpg3d.bundle.format import load_weights
from cpg3d.config.schema import TrainConfig
from cpg3d.training.checkpoints import list_checkpoints
from cpg3d.training.metric_logger import read_metrics
from cpg3d.training.progress import TrainingProgress

SMALL_BATCH = "train.batch_size=4"
ADAM_BETA1 = 0.9
CLIP_NORM = 0.01
OPTIONS = (SMALL_BATCH, f"optim.clip_norm={CLIP_NORM}", "optim.ema_decay=0.9", "train.validate_every_steps=2")


def compute_first_gradient_norm(engine_state):
    """After one update, Adam's first moment is a fixed fraction of the gradient."""
    moments = [tensor.flatten() for name, tensor in engine_state.items() if name.startswith("exp_avg.")]
    return float(torch.cat(moments).norm()) / (1 - ADAM_BETA1)


def list_validated_steps(run):
    return [line["step"] for line in read_metrics(run) if "val_iou" in line]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_large_gradient_is_scaled_to_the_limit_and_a_small_one_is_unchanged(precision, data):
    norms = {}
    for limit in ("null", CLIP_NORM, 1000):
        engine, batches = build_engine(data, precision, 1, "train.batch_size=2", f"optim.clip_norm={limit}")
        engine.loss_scale.clamp_(max=16)
        engine.step(batches, 1e-3)
        norms[limit] = compute_first_gradient_norm(engine.state_dict())
    assert norms[CLIP_NORM] == pytest.approx(CLIP_NORM, rel=1e-3)
    assert norms[1000] == norms["null"] > 10 * CLIP_NORM


def test_the_ema_is_the_decaying_mean_of_the_finite_steps(data):
    decay = 0.8
    engine, batches = build_engine(data, "fp32", 5, SMALL_BATCH, f"optim.ema_decay={decay}")
    for index in (0, 3):
        batches[index].random_values[0] = torch.nan
    states = []
    for batch in batches:
        _, is_skipped = engine.step([batch], 1e-2)
        if not is_skipped:
            states.append({name: tensor.clone() for name, tensor in engine.model.state_dict().items()})
    assert len(states) == 3
    weights = [decay**2, decay, 1]
    with engine.use_averaged_weights():
        for name, actual in engine.model.state_dict().items():
            if actual.is_floating_point():
                expected = sum(weight * state[name] for weight, state in zip(weights, states, strict=True))
                torch.testing.assert_close(actual, expected / sum(weights))
    torch.testing.assert_close(engine.model.state_dict(), states[-1], rtol=0, atol=0)


def test_a_run_with_all_options_resumes_exactly_and_exports_its_ema(three_class_data, tmp_path):
    overrides = (*OPTIONS, "train.early_stop_validations=50")
    train_in_process(three_class_data, tmp_path / "whole", *overrides, "train.max_steps=6")
    train_in_process(three_class_data, tmp_path / "resumed", *overrides, "train.max_steps=3")
    train_in_process(three_class_data, tmp_path / "resumed", *overrides, "train.max_steps=6")
    expected = load_last_checkpoint(tmp_path / "whole")
    actual = load_last_checkpoint(tmp_path / "resumed")
    assert_same_state(actual, expected)
    assert actual.record.early_stopping == expected.record.early_stopping
    assert list_validated_steps(tmp_path / "whole") == [2, 4, 6]

    (tmp_path / "whole/model/model.safetensors").unlink()
    train_in_process(three_class_data, tmp_path / "whole", *overrides, "train.max_steps=6")
    _, weights = load_weights(tmp_path / "whole")
    name = "decoder.stem.weight"
    assert torch.equal(weights[name], expected.engine[f"ema.{name}"])
    assert not torch.equal(weights[name], expected.model[name])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["cpu", "zero2"])
def test_two_ranks_clip_the_mean_gradient_and_resume_their_ema(launcher, three_class_data, tmp_path):
    def train_until(run, max_steps):
        overrides = *OPTIONS, f"train.max_steps={max_steps}"
        arguments = build_toy_arguments(three_class_data, run, *overrides)
        wait_for_process(fork_process([*build_launch_command(launcher), DRIVER, *arguments]))
        return load_last_checkpoint(run)

    first = train_until(tmp_path / "resumed", 1)
    assert compute_first_gradient_norm(first.engine) == pytest.approx(CLIP_NORM, rel=1e-3)
    assert_same_state(train_until(tmp_path / "resumed", 3), train_until(tmp_path / "whole", 3))


def test_only_consecutive_validations_without_a_gain_stop_a_run():
    progress = TrainingProgress(TrainConfig(early_stop_validations=2), shape_count=100, rank=0, world_size=1)
    for iou in (0.2, 0.1, 0.3, 0.3):
        progress.record_validation(iou)
        assert not progress.is_complete
    progress.record_validation(0.25)
    assert progress.is_complete


def test_an_early_stop_completes_the_run_until_the_limit_is_raised(three_class_data, tmp_path, capsys):
    overrides = SMALL_BATCH, "optim.lr=1e-12", "train.validate_every_steps=1", "checkpoint.every_steps=1"
    train_in_process(three_class_data, tmp_path, *overrides, "train.early_stop_validations=1")
    assert "early stop: no higher val IoU in 1 validations" in capsys.readouterr().out
    ious = [line["val_iou"] for line in read_metrics(tmp_path) if "val_iou" in line]
    assert load_last_checkpoint(tmp_path).record.step == len(ious)
    assert ious[-1] <= max(ious[:-1]) == load_weights(tmp_path)[0].val_iou

    complete_files = read_directory(tmp_path)
    train_in_process(three_class_data, tmp_path, *overrides, "train.early_stop_validations=1")
    assert read_directory(tmp_path) == complete_files

    # This is the state after a kill between the last validation and its checkpoint.
    list_checkpoints(tmp_path)[-1].unlink()
    train_in_process(three_class_data, tmp_path, *overrides, "train.early_stop_validations=1")
    assert load_last_checkpoint(tmp_path).record.step == len(ious)

    train_in_process(three_class_data, tmp_path, *overrides, "train.early_stop_validations=2")
    assert load_last_checkpoint(tmp_path).record.step > len(ious)
