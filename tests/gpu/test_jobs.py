"""Whole jobs on the GPUs. Without one, `make gpu-report` rehearses them on the CPU."""

import os
import sys

import numpy as np
import pytest
import torch
from support import (
    FAST_OVERRIDES,
    ROOT,
    build_launch_command,
    build_toy_arguments,
    find_free_port,
    read_losses,
    start_process,
    train_in_process,
    wait_for_process,
)

import cpg3d
from cpg3d.training.metric_logger import read_metrics

pytestmark = pytest.mark.slow
GPU_COUNT = torch.cuda.device_count()
VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPU_COUNT))))
SHORT_RUN = "train.compile=false", "optim.lr=3e-4", "optim.lr_scaling=none", "train.max_steps=8", "data.workers=2"
FALLBACK_WARNING = "without a CUDA graph"


def test_a_resumed_run_follows_an_uninterrupted_one(data, tmp_path, capsys):
    train_in_process(data, tmp_path / "uninterrupted", *SHORT_RUN)
    train_in_process(data, tmp_path / "resumed", *SHORT_RUN, "train.max_steps=3")
    train_in_process(data, tmp_path / "resumed", *SHORT_RUN)
    output = capsys.readouterr().out
    assert "resumed at step 3" in output
    assert FALLBACK_WARNING not in output
    np.testing.assert_allclose(read_losses(tmp_path / "resumed"), read_losses(tmp_path / "uninterrupted"), rtol=5e-3)


@pytest.mark.parametrize(("name", "engine_name"), [("ddp", "DDP"), ("zero1", "ZeRO-1"), ("zero2", "ZeRO-2")])
def test_an_engine_follows_one_process_that_accumulates(name, engine_name, data, tmp_path):
    rank_count = min(GPU_COUNT, 2) or 2
    if name == "ddp" and GPU_COUNT < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    if name != "ddp":
        pytest.importorskip("deepspeed")
    command = [
        *build_launch_command(name, rank_count),
        ROOT / "cpg3d/train.py",
        *build_toy_arguments(data, tmp_path / name, *SHORT_RUN),
    ]
    output = wait_for_process(start_process(command, CUDA_VISIBLE_DEVICES=VISIBLE_GPUS))
    assert f"engine {engine_name}, ranks {rank_count} " in output
    assert FALLBACK_WARNING not in output
    train_in_process(
        data, tmp_path / "single", *SHORT_RUN, f"train.accumulation={rank_count}", "train.cuda_graphs=false"
    )
    np.testing.assert_allclose(read_losses(tmp_path / name), read_losses(tmp_path / "single"), rtol=5e-3)


def test_two_ddp_ranks_on_one_device_follow_one_process_that_accumulates(data):
    command = [sys.executable, ROOT / "tests/gpu/shared_device.py", data, find_free_port()]
    variables = {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS, "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    assert wait_for_process(start_process(command, **variables)).count("agrees") == 2


@pytest.mark.parametrize("overrides", [(), FAST_OVERRIDES])
def test_validation_evaluation_and_inference_agree_with_the_cpu(overrides, data, tmp_path, capsys):
    train_in_process(
        data, tmp_path, "train.compile=false", "train.epochs=8", "train.validate_every_epochs=2", *overrides
    )
    assert FALLBACK_WARNING not in capsys.readouterr().out
    best_iou = max(line.get("val_iou", 0) for line in read_metrics(tmp_path))
    assert best_iou > 0.1
    assert cpg3d.evaluate(tmp_path, data, split="val", views=1)["iou"] == pytest.approx(best_iou, abs=0.01)
    image = ROOT / "docs/chair.png"
    actual, expected = (cpg3d.load(tmp_path, device).reconstruct(image).occupancy for device in (None, "cpu"))
    np.testing.assert_allclose(actual, expected, atol=5e-3)
