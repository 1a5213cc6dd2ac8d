"""Real ranks under DDP and DeepSpeed."""

import json

import numpy as np
import pytest
import torch
from forked_process import fork_process
from support import (
    BIN_DIRECTORY,
    DRIVER,
    ROOT,
    build_launch_command,
    build_toy_arguments,
    load_last_checkpoint,
    load_toy_config,
    read_losses,
    wait_for_process,
)

from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.checkpoints import list_checkpoints, load_checkpoint
from cpg3d.training.initialization import build_model
from cpg3d.training.metric_logger import read_metrics
from cpg3d.training.objective import ModelWithLoss

TRAIN_SCRIPT = ROOT / "cpg3d/train.py"
ENGINE_NAMES = {"cpu": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2"}
"""By the name of the file in launchers/."""
BATCH_SIZE = 29
SLOW = pytest.mark.slow


def train_reference(data, config, steps):
    """Train with torch's Adam in one process. Each of `steps` lists the batches whose gradients are averaged.

    Return the loss of each step, and Adam's state by parameter name.
    """
    model = build_model(config, [""] * 8, None)
    objective = ModelWithLoss(model, config, "fp32")
    batches = TrainBatches(DatasetReader(data), config)
    optimizer = torch.optim.Adam(model.parameters(), config.optim.lr)
    losses = []
    for starts in steps:
        optimizer.zero_grad()
        step_batches = [batches[start][0] for start in starts]
        loss = sum(objective(batch)[0] for batch in step_batches) / len(starts)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}


def assert_same_moments(checkpoint, expected_state):
    for key in ("exp_avg", "exp_avg_sq"):
        actual = torch.cat([checkpoint.engine[f"{key}.{name}"].flatten() for name in expected_state])
        expected = torch.cat([moments[key].flatten() for moments in expected_state.values()])
        assert (actual - expected).norm() < 0.02 * expected.norm()


def list_batch_starts(epoch, batch_indices, partition_count=2):
    return [SamplerState(epoch, BATCH_SIZE * index, partition_count) for index in batch_indices]


@pytest.mark.parametrize(
    ("engine", "accumulation"),
    [
        ("cpu", 2),
        pytest.param("zero2", 2, marks=SLOW),
        *(pytest.param(engine, 1, marks=SLOW) for engine in ENGINE_NAMES),
    ],
)
def test_two_ranks_match_one_process_that_averages_their_batches(engine, accumulation, data, tmp_path):
    overrides = "optim.lr=1e-4", "optim.lr_scaling=none", f"train.accumulation={accumulation}", "train.max_steps=3"
    command = [*build_launch_command(engine), TRAIN_SCRIPT, *build_toy_arguments(data, tmp_path, *overrides)]
    output = wait_for_process(fork_process(command))
    global_batch_size = 2 * BATCH_SIZE * accumulation
    assert f"engine {ENGINE_NAMES[engine]}, ranks 2 (cpu), precision fp32, global batch {global_batch_size} " in output
    if accumulation == 1:
        steps = [list_batch_starts(0, [2 * step, 2 * step + 1]) for step in range(3)]
    else:
        # An epoch has only enough shapes for one step of four batches.
        steps = [list_batch_starts(epoch, range(4), partition_count=4) for epoch in range(3)]
    expected_losses, expected_state = train_reference(data, load_toy_config(data, *overrides), steps)
    np.testing.assert_allclose(read_losses(tmp_path), expected_losses, rtol=1e-5)
    assert_same_moments(load_last_checkpoint(tmp_path), expected_state)
    assert read_metrics(tmp_path)[-1]["val_samples"] == len(DatasetReader(data).get_split_shapes("val"))


@pytest.mark.parametrize(
    ("engine", "precision"),
    [
        ("cpu", "bf16"),
        pytest.param("zero2", "fp16", marks=SLOW),
        pytest.param("cpu", "fp16", marks=SLOW),
        pytest.param("zero2", "bf16", marks=SLOW),
    ],
)
def test_mixed_precision_runs_and_all_ranks_skip_a_step_that_one_finds_not_finite(engine, precision, data, tmp_path):
    overrides = f"train.precision={precision}", "train.batch_size=4", "train.max_steps=8", "checkpoint.every_steps=1"
    command = [*build_launch_command(engine), DRIVER, *build_toy_arguments(data, tmp_path, *overrides)]
    output = wait_for_process(fork_process(command, FAULT="nan 7 1"))
    assert f"precision {precision}" in output
    before, skipped, after = map(load_checkpoint, list_checkpoints(tmp_path))
    weights = [name for name in before.model if not name.endswith(("tracked", "running_mean", "running_var"))]
    assert all(torch.equal(before.model[name], skipped.model[name]) for name in weights)
    assert not all(torch.equal(after.model[name], skipped.model[name]) for name in weights)
    assert before.engine["updates"] == skipped.engine["updates"] == after.engine["updates"] - 1
    assert [line["skipped"] for line in read_metrics(tmp_path) if "loss" in line][-3:] == [0, 1, 0]
    # Adam would hide a loss scale that was not divided out, but its moments do not.
    first_moments = [tensor for name, tensor in after.engine.items() if name.startswith("exp_avg.")]
    assert 0 < max(moment.abs().max() for moment in first_moments) < 20


def test_a_run_moves_from_two_ranks_to_three_to_one_and_between_engines_within_an_epoch(data, tmp_path):
    run_directory = tmp_path / "run"
    overrides = "optim.lr=1e-4", "optim.lr_scaling=none"
    views = []
    for engine, rank_count, first_step, last_step in (("cpu", 2, 0, 1), ("zero2", 3, 1, 2), (None, 1, 2, 4)):
        trace_directory = tmp_path / f"trace{rank_count}"
        trace_directory.mkdir()
        job_overrides = f"train.max_steps={last_step}", f"data.workers={rank_count % 2}"
        arguments = build_toy_arguments(data, run_directory, *overrides, *job_overrides)
        command = [*build_launch_command(engine, rank_count), DRIVER, *arguments]
        output = wait_for_process(fork_process(command, TRACE=trace_directory))
        assert (f"resumed at step {first_step}" in output) == (first_step > 0)
        traces = [(trace_directory / f"{rank}.jsonl").read_text().splitlines() for rank in range(rank_count)]
        assert [len(trace) for trace in traces] == [last_step - first_step] * rank_count
        for step_lines in zip(*traces, strict=True):
            for line in step_lines:
                (batch_views,) = json.loads(line)
                views += batch_views

    config = load_toy_config(data, *overrides)
    reader = DatasetReader(data)
    batches = TrainBatches(reader, config)
    assert views == [view for start in list_batch_starts(0, range(7)) for view in batches[start][0].views.tolist()]
    assert len(set(reader.view_shapes[views])) == 7 * BATCH_SIZE
    steps = [list_batch_starts(0, batch_indices) for batch_indices in ([0, 1], [2, 3, 4], [5], [6])]
    expected_losses, expected_state = train_reference(data, config, steps)
    np.testing.assert_allclose(read_losses(run_directory), expected_losses, rtol=1e-5)
    checkpoint = load_last_checkpoint(run_directory)
    assert_same_moments(checkpoint, expected_state)
    assert checkpoint.engine["updates"] == 4


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("cpu", "die"), pytest.param("zero2", "die", marks=SLOW), pytest.param("cpu", "hang", marks=SLOW)],
)
def test_a_dead_or_stuck_rank_ends_the_job_with_an_error(engine, fault, data, tmp_path):
    arguments = build_toy_arguments(
        data, tmp_path, "checkpoint.every_steps=2", "train.timeout_seconds=20", "train.batch_size=4"
    )
    process = fork_process([*build_launch_command(engine), DRIVER, *arguments], FAULT=f"{fault} 3 1")
    wait_for_process(process, expect_success=False, timeout=150)
    assert load_last_checkpoint(tmp_path).record.step == 2


@pytest.mark.slow
def test_a_launch_that_silently_drops_ranks_is_stopped(data, tmp_path):
    launcher = [BIN_DIRECTORY / "accelerate", "launch", "--cpu", "--num_processes", 2]
    process = fork_process([*launcher, TRAIN_SCRIPT, *build_toy_arguments(data, tmp_path)])
    assert "error: several processes were asked for" in wait_for_process(process, expect_success=False)
