"""The captured step against the uncaptured one. Without a GPU, the graphs are emulated."""

from itertools import count
from typing import NamedTuple

import pytest
import torch
from emulated_graph import emulate_cuda_graphs
from support import FAST_OVERRIDES, assert_same_state, build_engine, load_last_checkpoint, train_in_process

from cpg3d.errors import CPG3DWarning
from cpg3d.runtime.devices import get_default_device, get_native_precision
from cpg3d.training.metric_logger import read_metrics

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
UNCAPTURED = "train.cuda_graphs=false"
SMALL_BATCH = "train.batch_size=8"
OPTIONAL_FEATURES = "optim.name=muon", "optim.clip_norm=0.5", "optim.ema_decay=0.7", "train.validate_every_steps=4"


@pytest.fixture(autouse=True)
def emulate_graphs_without_gpu(monkeypatch):
    if not torch.cuda.is_available():
        emulate_cuda_graphs(monkeypatch)


class TrainingResult(NamedTuple):
    losses: torch.Tensor
    weight_change: torch.Tensor


def run_steps(engine, batches, accumulation=1):
    """Return each step's losses and the change of the weights. The learning rate differs at each step."""
    before = torch.cat([parameter.detach().flatten() for parameter in engine.model.parameters()])
    losses = []
    for step, start in enumerate(range(0, len(batches), accumulation)):
        torch.manual_seed(step)
        losses.append(engine.step(batches[start : start + accumulation], 1e-4 * (step + 1))[0])
    after = torch.cat([parameter.detach().flatten() for parameter in engine.model.parameters()])
    return TrainingResult(torch.stack(losses), after - before)


def assert_same_training(actual, expected):
    torch.testing.assert_close(actual.losses, expected.losses, rtol=0.02, atol=2e-3)
    assert (actual.weight_change - expected.weight_change).norm() < 0.25 * expected.weight_change.norm()


@pytest.mark.parametrize(
    ("precision", "accumulation", "overrides"),
    [
        ("fp32", 2, ()),
        ("auto", 1, FAST_OVERRIDES),
        pytest.param("fp16", 1, (), marks=needs_gpu),
    ],
)
def test_captured_steps_equal_uncaptured_steps(precision, accumulation, overrides, data):
    precision = get_native_precision(get_default_device()) if precision == "auto" else precision
    captured, batches = build_engine(data, precision, 8, SMALL_BATCH, *overrides)
    uncaptured, _ = build_engine(data, precision, 0, SMALL_BATCH, *overrides, UNCAPTURED)
    assert_same_training(run_steps(captured, batches, accumulation), run_steps(uncaptured, batches, accumulation))
    assert set(captured.replays) == {"gradients", "update"}
    assert not uncaptured.replays
    assert captured.state_dict()["updates"] == uncaptured.state_dict()["updates"]
    assert captured.loss_scale == uncaptured.loss_scale


def test_a_replayed_step_that_is_not_finite_changes_nothing(data):
    engine, (finite_batch, nan_batch) = build_engine(data, "fp32", 2, SMALL_BATCH)
    nan_batch.random_values[0] = torch.nan
    assert not engine.step([finite_batch], 1e-2)[1]
    before = {name: tensor.clone() for name, tensor in engine.model.state_dict().items() if "tracked" not in name}
    assert engine.step([nan_batch], 1e-2)[1]
    torch.testing.assert_close({name: engine.model.state_dict()[name] for name in before}, before, rtol=0, atol=0)
    assert not engine.step([finite_batch], 1e-2)[1]
    assert engine.replays


@needs_gpu
def test_the_compiled_and_captured_step_learns_without_synchronizing(data):
    overrides = "train.compile=true", "model.priors=1", "model.refiner=false", "model.skips=[1]"
    engine, batches = build_engine(data, get_native_precision(torch.device("cuda")), 40, *overrides)
    first_losses, _ = engine.step(batches[:1], 3e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [engine.step([batch], 3e-3)[0] for batch in batches[1:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert set(engine.replays) == {"gradients", "update"}
    assert losses[-1][0] < first_losses[0] - 0.5


def compute_random_term(prediction, batch):
    return torch.nn.functional.dropout(prediction.coarse.sigmoid(), 0.5)[0, 0, 0].sum()


def compute_term_with_read_back(prediction, batch):
    return compute_random_term(prediction, batch) * batch["voxels"].mean().item()


def compute_term_with_device_synchronization(prediction, batch):
    torch.cuda.synchronize()
    return compute_random_term(prediction, batch)


@pytest.mark.parametrize(
    ("term", "is_captured"),
    [
        (compute_random_term, True),
        (compute_term_with_read_back, False),
        pytest.param(compute_term_with_device_synchronization, False, marks=needs_gpu),
    ],
)
def test_a_callers_term_is_captured_or_falls_back_with_the_cause(term, is_captured, data, recwarn):
    engine, batches = build_engine(data, "fp32", 4, SMALL_BATCH, "train.cuda_graphs=true", terms=[term])
    uncaptured, _ = build_engine(data, "fp32", 0, SMALL_BATCH, terms=[term])
    assert_same_training(run_steps(engine, batches), run_steps(uncaptured, batches))
    assert ("gradients" in engine.replays) == is_captured
    assert any("without a CUDA graph: " in str(warning.message) for warning in recwarn) != is_captured
    assert not uncaptured.replays


def test_a_graph_that_disagrees_is_not_used(data):
    weights = count(1)

    def compute_scheduled_term(prediction, batch):
        return next(weights) ** 2 * prediction.coarse.sigmoid().mean()

    engine, batches = build_engine(
        data, "fp32", 1, SMALL_BATCH, "train.cuda_graphs=true", terms=[compute_scheduled_term]
    )
    with pytest.warns(CPG3DWarning, match="the replayed losses have an error of"):
        _, is_skipped = engine.step(batches, 1e-3)
    assert not is_skipped
    assert "gradients" not in engine.replays


def test_a_captured_run_logs_the_losses_and_val_ious_of_an_uncaptured_one(data, tmp_path, capsys):
    overrides = "train.compile=false", SMALL_BATCH, "train.max_steps=8", "optim.lr=3e-3", *OPTIONAL_FEATURES
    train_in_process(data, tmp_path / "captured", *overrides)
    train_in_process(data, tmp_path / "uncaptured", *overrides, UNCAPTURED)
    assert "without a CUDA graph" not in capsys.readouterr().out
    actual, expected = (
        [line.get("loss") or line["val_iou"] for line in read_metrics(tmp_path / name)]
        for name in ("captured", "uncaptured")
    )
    assert actual == pytest.approx(expected, rel=0.03, abs=0.02)
    if not torch.cuda.is_available():
        assert actual == expected
        assert_same_state(load_last_checkpoint(tmp_path / "captured"), load_last_checkpoint(tmp_path / "uncaptured"))
