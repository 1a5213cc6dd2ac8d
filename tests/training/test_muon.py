"""The Muon optimizer, alone and in runs."""

import pytest
import torch
from support import (
    FAST_OVERRIDES,
    assert_same_state,
    build_engine,
    load_last_checkpoint,
    train_in_process,
)
from torch import nn

from cpg3d.config.loading import load_config
from cpg3d.errors import UserError
from cpg3d.training.muon import LEARNING_RATE_SCALE, MOMENTUM_PREFIX, Muon, orthogonalize_matrix
from cpg3d.training.trainer import select_engine_class

OVERRIDES = (*FAST_OVERRIDES, "train.batch_size=4", "optim.name=muon", "optim.weight_decay=0.05")


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalizing_keeps_the_singular_vectors(shape):
    matrix = 1e-4 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(core, core.diagonal().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diagonal().min() <= core.diagonal().max() < 1.25


def test_a_kernel_is_updated_as_torch_updates_its_matrix():
    torch.manual_seed(0)
    kernel = nn.Parameter(torch.randn(6, 3, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d))
    initial = kernel.detach().flatten(1).clone()
    matrix = nn.Parameter(initial.clone())
    muon = Muon({"kernel": kernel}, weight_decay=0.1)
    muon.learning_rate.fill_(0.01)
    reference = torch.optim.Muon([matrix], 0.01 * LEARNING_RATE_SCALE, 0.1, adjust_lr_fn="match_rms_adamw")
    loss_scale = torch.tensor(64.0)
    for _ in range(4):
        gradient = torch.randn_like(kernel)
        kernel.grad = loss_scale * gradient
        matrix.grad = gradient.flatten(1)
        muon.step(loss_scale, is_skipped=torch.tensor(False))
        reference.step()
    error = (kernel.flatten(1) - matrix).norm()
    # torch orthogonalizes in bf16.
    assert error < 0.05 * (matrix - initial).norm()


def test_each_weight_has_one_optimizer_and_a_non_finite_step_changes_none(data):
    engine, batches = build_engine(data, "fp32", 2, *OVERRIDES)
    assert sorted([*engine.muon.names, *engine.adam_parameters]) == sorted(engine.trainable_parameters)
    initial_weights = [parameter.clone() for parameter in engine.muon.parameters]
    engine.step(batches[:1], 1e-3)
    assert not any(map(torch.equal, initial_weights, engine.muon.parameters))

    expected = {name: tensor.clone() for name, tensor in (engine.model.state_dict() | engine.muon.state_dict()).items()}
    batches[1].random_values[0] = torch.nan
    _, is_skipped = engine.step(batches[1:], 1e-3)
    assert is_skipped
    for name, actual in (engine.model.state_dict() | engine.muon.state_dict()).items():
        assert not actual.is_floating_point() or torch.equal(actual, expected[name])


def test_a_run_resumes_exactly_and_refuses_another_optimizer(three_class_data, tmp_path):
    train_in_process(three_class_data, tmp_path / "whole", *OVERRIDES, "train.max_steps=4")
    train_in_process(three_class_data, tmp_path / "resumed", *OVERRIDES, "train.max_steps=2")
    with pytest.raises(SystemExit, match=r"optim\.name was muon, now adam"):
        train_in_process(three_class_data, tmp_path / "resumed", *OVERRIDES, "optim.name=adam", "train.max_steps=4")
    train_in_process(three_class_data, tmp_path / "resumed", *OVERRIDES, "train.max_steps=4")
    actual = load_last_checkpoint(tmp_path / "resumed")
    assert any(name.startswith(MOMENTUM_PREFIX) for name in actual.engine)
    assert_same_state(actual, load_last_checkpoint(tmp_path / "whole"))


def test_zero_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(UserError, match="which ZeRO shards"):
        select_engine_class(load_config("fast", {"optim.name": "muon"}))
