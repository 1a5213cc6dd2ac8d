"""Complete runs: their outputs, exact resumes, and their response to faults."""

import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from forked_process import fork_process
from support import (
    BIN_DIRECTORY,
    DRIVER,
    ROOT,
    assert_same_state,
    build_launch_command,
    build_toy_arguments,
    flip_byte,
    load_last_checkpoint,
    read_directory,
    read_losses,
    run_command,
    run_shard,
    start_process,
    train_in_process,
    wait_for_process,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cpg3d
from cpg3d.bundle.format import load_weights
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.checkpoints import list_checkpoints
from cpg3d.training.metric_logger import read_metrics

PARTIAL_CHECKPOINT_PATTERN = "checkpoints/.*.tmp"


@pytest.fixture
def data_without_priors(build_once, tmp_path):
    """A copy of a small dataset with 32^3 grids only."""
    options = ["--shapes", 60, "--views", 1, "--resolutions", 32, "--no-priors"]
    source = build_once("without-priors", lambda path: run_shard("synthetic", "--out", path, *options))
    return shutil.copytree(source, tmp_path / "data-without-priors")


@pytest.fixture
def one_step_run(build_once, data, tmp_path):
    """A copy of a run on `data` with `train.max_steps=1`."""
    source = build_once("one-step-run", lambda path: train_in_process(data, path, "train.max_steps=1"))
    return shutil.copytree(source, tmp_path / "run")


def get_batch_size_override(data, steps_per_epoch):
    shape_count = len(DatasetReader(data).get_split_shapes("train"))
    return f"train.batch_size={shape_count // steps_per_epoch}"


def test_a_run_learns_and_writes_metrics_previews_and_its_best_model(trained):
    lines = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    logged_steps = [line["step"] for line in lines if "loss" in line]
    assert logged_steps == list(range(1, load_last_checkpoint(trained).record.step + 1))
    losses = read_losses(trained)
    assert np.mean(losses[-5:]) < losses[0] / 2

    validations = [line for line in lines if "val_iou" in line]
    best_validation = max(validations, key=lambda line: line["val_iou"])
    record, _ = load_weights(trained)
    assert len(validations) == 3
    assert record.step == best_validation["step"]
    assert record.val_iou == best_validation["val_iou"]

    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert {"loss", "val_iou", "learning_rate"} <= set(events.Tags()["scalars"])
    previews = events.Images(events.Tags()["images"][0])
    assert previews[0].step == validations[0]["step"]
    assert previews[-1].step == validations[-1]["step"]


def test_a_resumed_run_equals_an_uninterrupted_one_and_skips_a_damaged_checkpoint(three_class_data, tmp_path, capsys):
    data = three_class_data
    schedules = ["checkpoint.every_steps=2", "train.validate_every_epochs=1"]
    overrides = ["train.max_steps=10", get_batch_size_override(data, steps_per_epoch=7), *schedules]
    uninterrupted_run = tmp_path / "uninterrupted"
    resumed_run = tmp_path / "resumed"
    train_in_process(data, uninterrupted_run, *overrides)
    train_in_process(data, resumed_run, *overrides, "train.max_steps=6")
    flip_byte(list_checkpoints(resumed_run)[-1], 200_000)
    with (resumed_run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')

    train_in_process(data, resumed_run, *overrides, "data.workers=2")
    output = capsys.readouterr().out
    assert re.search(r"(?s)6.safetensors is damaged.*skipping this checkpoint.*resumed at step 4\n", output)
    assert_same_state(load_last_checkpoint(resumed_run), load_last_checkpoint(uninterrupted_run))
    assert read_losses(resumed_run) == read_losses(uninterrupted_run)
    expected_names = [f"step-{step:09d}.safetensors" for step in (6, 8, 10)]
    assert [path.name for path in list_checkpoints(resumed_run)] == expected_names

    complete_files = read_directory(resumed_run)
    train_in_process(data, resumed_run, *overrides)
    assert read_directory(resumed_run) == complete_files

    for path in list_checkpoints(resumed_run):
        os.truncate(path, 100)
    with pytest.raises(SystemExit, match="every checkpoint is damaged"):
        train_in_process(data, resumed_run, *overrides)


def test_checkpoints_are_saved_by_elapsed_time(data, tmp_path):
    train_in_process(data, tmp_path, "train.batch_size=4", "train.max_steps=3", "checkpoint.every_minutes=1e-9")
    assert len(list_checkpoints(tmp_path)) == 3


def test_a_checkpoint_or_a_validation_logs_the_pending_steps_once(three_class_data, tmp_path):
    batch_size_override = get_batch_size_override(three_class_data, steps_per_epoch=3)
    schedules = ["train.log_every_steps=100", "checkpoint.every_steps=2", "train.validate_every_epochs=1"]
    train_in_process(three_class_data, tmp_path, batch_size_override, "train.max_steps=7", *schedules)
    lines = read_metrics(tmp_path)
    assert [line["step"] for line in lines if "val_iou" in line] == [3, 6, 7]
    assert [line["step"] for line in lines if "loss" in line] == [1, 2, 3, 4, 6, 7]


def test_a_changed_model_dataset_prior_set_or_seed_is_rejected_by_name(
    one_step_run, data_with_two_prior_sets, three_class_data
):
    """A prior set that was added after the first start is not selected by default."""
    original_files = read_directory(one_step_run)
    expected_messages = {
        "model.refiner_width=8": "model.refiner_width was 4, now 8",
        "data.priors=v2": "prior_set was v1, now v2",
        f"data.path={three_class_data} train.batch_size=8": "dataset was",
        "train.seed=1": "seed was 0, now 1",
    }
    for overrides, message in expected_messages.items():
        with pytest.raises(SystemExit, match=message):
            train_in_process(data_with_two_prior_sets, one_step_run, *overrides.split())
    assert read_directory(one_step_run) == original_files
    train_in_process(data_with_two_prior_sets, one_step_run, "train.max_steps=2")
    assert load_last_checkpoint(one_step_run).record.provenance.prior_set == "v1"


def test_missing_data_priors_or_resolution_name_the_command_to_run(data_without_priors, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(SystemExit, match=r"python -m cpg3d\.shard r2n2"):
        train_in_process(tmp_path / "missing", run)
    with pytest.raises(SystemExit, match=r"python -m cpg3d\.shard priors"):
        train_in_process(data_without_priors, run)
    with pytest.raises(SystemExit, match=r"no 128\^3 grids.*python -m cpg3d\.shard"):
        train_in_process(data_without_priors, run, "model.resolution=128")
    assert [path.name for path in run.iterdir()] == [".lock"]


def test_a_model_without_priors_needs_no_prior_set(data_without_priors, tmp_path, capsys):
    run = tmp_path / "run"
    train_in_process(data_without_priors, run, "model.priors=0", "train.max_steps=1")
    run_shard("priors", data_without_priors, "--retriever-steps", 2)
    train_in_process(data_without_priors, run, "model.priors=0", "train.max_steps=2")
    assert load_last_checkpoint(run).record.step == 2
    assert (run / "model/training_shapes.safetensors").exists()

    output_options = ["--report", tmp_path / "report.html", "--csv", tmp_path / "scores.csv"]
    run_command("evaluate", run, "--data", data_without_priors, *output_options)
    assert "This model has no bank" in capsys.readouterr().out
    result = cpg3d.load(run).reconstruct(ROOT / "docs/chair.png")
    assert result.priors == []
    assert result.occupancy.shape == (32, 32, 32)


def test_a_bundle_initializes_a_run_at_128_with_other_classes(trained, three_class_data, tmp_path, capsys):
    overrides = ["model.resolution=128", "train.batch_size=2", "train.max_steps=1", "optim.lr=1e-9"]
    train_in_process(three_class_data, tmp_path, f"train.init_from={trained}", *overrides)
    new_layers = re.search(r"new layers: (.*)", capsys.readouterr().out)[1].split(", ")
    assert {"prior_classifier", "decoder.blocks.4.0", "refiner.head"} <= set(new_layers)
    assert not [layer for layer in new_layers if "encoder" in layer or "fusion" in layer]
    _, source_weights = load_weights(trained)
    _, weights = load_weights(tmp_path)
    for name in ("image_encoder.head.1.weight", "decoder.blocks.2.0.weight"):
        torch.testing.assert_close(weights[name], source_weights[name])


def test_the_dataset_is_staged_to_local_disk(data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("SCRATCH", str(tmp_path / "local"))
    train_in_process(data, run, "train.max_steps=1", "data.stage_to=$SCRATCH")
    cached_contents = [path.read_bytes() for path in tmp_path.glob("local/cpg3d-cache-*/*-*")]
    train_tars = list(data.glob("shards/train-*"))
    cached_tar_count = sum(tar.read_bytes() in cached_contents for tar in train_tars)
    assert 0 < cached_tar_count < len(train_tars)
    train_in_process(data, run, "train.max_steps=2")
    assert load_last_checkpoint(run).record.step == 2


def corrupt_images(dataset_directory, views):
    reader = DatasetReader(dataset_directory)
    for row in reader.view_index[views]:
        flip_byte(dataset_directory / reader.manifest.tars[row["tar"]], int(row["offset"]) + 60)


def test_corrupt_images_are_replaced_deterministically_up_to_a_limit_but_never_in_evaluation(
    own_data, tmp_path, capsys
):
    reader = DatasetReader(own_data)
    corrupt_images(own_data, reader.get_split_views("train", 1)[:12])
    runs_by_worker_count = {0: tmp_path / "no-workers", 2: tmp_path / "two-workers"}
    for worker_count, run in runs_by_worker_count.items():
        train_in_process(own_data, run, "train.max_steps=7", f"data.workers={worker_count}")
        output = capsys.readouterr().out
        assert re.search(r"train-0000\d.tar: the image at byte \d+ is corrupt \(view 0 of \w+_", output)
    assert_same_state(*map(load_last_checkpoint, runs_by_worker_count.values()))

    original_children = set(multiprocessing.active_children())
    with pytest.raises(SystemExit, match=r"data\.max_corrupt=1"):
        train_in_process(own_data, tmp_path / "over-limit", "data.max_corrupt=1", "data.workers=2")
    # A surviving worker would block the interpreter's exit.
    assert set(multiprocessing.active_children()) <= original_children

    corrupt_images(own_data, [reader.get_split_views("val")[0], reader.get_split_views("test")[0]])
    with pytest.raises(SystemExit, match=r"val-00000\.tar: .* is corrupt"):
        train_in_process(own_data, tmp_path / "corrupt-val", "train.max_steps=1", "data.workers=1")
    with pytest.raises(SystemExit, match=r"test-00000\.tar: .* is corrupt"):
        run_command("evaluate", runs_by_worker_count[0], "--data", own_data)


def test_consecutive_non_finite_steps_stop_the_run_without_saving_an_update(data, tmp_path):
    with pytest.raises(SystemExit, match="the last 3 steps were not finite"):
        train_in_process(data, tmp_path, "loss.l3d=1e39", "train.max_skipped=3", "checkpoint.every_steps=1")
    assert read_losses(tmp_path) == [None, None, None]
    assert load_last_checkpoint(tmp_path).engine["updates"] == 0


def test_a_full_disk_leaves_the_last_checkpoint_intact(data, one_step_run):
    original_files = read_directory(one_step_run / "checkpoints")
    checkpoint_bytes = list_checkpoints(one_step_run)[0].stat().st_size
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (checkpoint_bytes - 1000, hard_limit))
    try:
        with pytest.raises(SystemExit, match=r"cannot write .*step-000000002"):
            train_in_process(data, one_step_run, "checkpoint.every_steps=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert read_directory(one_step_run / "checkpoints") == original_files


@pytest.mark.parametrize(
    "launcher_name",
    [
        pytest.param(None, id="one"),
        pytest.param("cpu", id="ddp", marks=pytest.mark.slow),
        pytest.param("zero2", marks=pytest.mark.slow),
    ],
)
def test_a_second_job_is_refused_and_ctrl_c_saves(launcher_name, data, tmp_path):
    command = build_launch_command(launcher_name) if launcher_name else [BIN_DIRECTORY / "accelerate", "launch"]
    process = start_process(
        [
            *command,
            ROOT / "cpg3d/train.py",
            *build_toy_arguments(data, tmp_path, "data.workers=1", "train.batch_size=4"),
        ]
    )
    try:
        wait_until(lambda: len(read_losses(tmp_path)) > 1)
        with pytest.raises(SystemExit, match="another job is writing"):
            train_in_process(data, tmp_path)
    finally:
        os.killpg(process.pid, signal.SIGINT)
    output = wait_for_process(process, expect_success=None)
    step_count = len(read_losses(tmp_path))
    assert f"stopped and saved at step {step_count};" in output
    assert load_last_checkpoint(tmp_path).record.step == step_count
    assert "Traceback" not in output


def is_modified_since(directory, pattern, timestamp):
    """Return whether any path in `directory` that matches `pattern` was modified after `timestamp`."""
    try:
        return any(path.stat().st_mtime > timestamp for path in directory.glob(pattern))
    except FileNotFoundError:
        return False


@pytest.mark.parametrize(
    ("kill_count", "batch_size", "uses_all_threads"),
    [(2, 8, False), pytest.param(20, 29, True, marks=pytest.mark.slow)],
)
def test_a_run_killed_at_random_times_equals_an_uninterrupted_one(
    kill_count, batch_size, uses_all_threads, data, tmp_path
):
    """The precision is the machine's default. Every second kill waits for a half-written checkpoint."""
    overrides = [
        f"train.max_steps={12 * kill_count}",
        f"train.batch_size={batch_size}",
        "checkpoint.every_steps=3",
        "train.validate_every_epochs=1",
        "train.precision=auto",
    ]
    uninterrupted_run = tmp_path / "uninterrupted"
    killed_run = tmp_path / "killed"
    rng = random.Random(0)

    def start_training(run, **variables):
        command = [sys.executable, DRIVER, *build_toy_arguments(data, run, *overrides)]
        if not uses_all_threads:
            return fork_process(command, **variables)
        # Busy-waiting OpenMP threads are much slower when other tests share the cores.
        return start_process(["env", "-u", "OMP_NUM_THREADS", "OMP_WAIT_POLICY=passive", *command], **variables)

    wait_for_process(start_training(uninterrupted_run))
    interrupted_save_count = 0
    for kill_index in range(kill_count):
        is_during_save = kill_index % 2 == 1
        watched_pattern = PARTIAL_CHECKPOINT_PATTERN if is_during_save else "metrics.jsonl"
        max_delay_seconds = 0.1 if is_during_save else 1.5
        started_at = time.time()
        process = start_training(killed_run, SAVE_PAUSE=0.3)
        wait_until(partial(is_modified_since, killed_run, watched_pattern, started_at))
        time.sleep(rng.uniform(0, max_delay_seconds))
        os.killpg(process.pid, signal.SIGKILL)
        wait_for_process(process, expect_success=False)
        interrupted_save_count += is_modified_since(killed_run, PARTIAL_CHECKPOINT_PATTERN, started_at)
        assert all(json.loads(line) for line in (killed_run / "metrics.jsonl").read_text().splitlines())
    wait_for_process(start_training(killed_run))

    assert interrupted_save_count >= kill_count // 2
    assert_same_state(load_last_checkpoint(killed_run), load_last_checkpoint(uninterrupted_run))
    assert read_directory(killed_run / "model") == read_directory(uninterrupted_run / "model")
    expected_steps = [line["step"] for line in read_metrics(uninterrupted_run)]
    assert [line["step"] for line in read_metrics(killed_run)] == expected_steps


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["res64", "res128"])
def test_the_papers_presets_train_at_batch_29_within_12_gb(preset, data, tmp_path):
    """In fp32, which needs the most memory."""
    overrides = [f"data.path={data}", f"run.dir={tmp_path}", "train.max_steps=2", "train.precision=fp32"]
    command = ["env", "-u", "OMP_NUM_THREADS", BIN_DIRECTORY / "accelerate", "launch", ROOT / "cpg3d/train.py"]
    process = start_process([*command, "--config", ROOT / f"configs/{preset}.yaml", *overrides])
    wait_for_process(process, timeout=900)
    assert max(line.get("peak_memory_gb", 0) for line in read_metrics(tmp_path)) < 12
    assert load_last_checkpoint(tmp_path).engine["updates"] == 2
