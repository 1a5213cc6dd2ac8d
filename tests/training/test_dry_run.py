"""`--dry-run`, the remaining time and the profiler."""

import gzip
import json
import re
import time
from types import SimpleNamespace

import pytest
from support import flip_byte, read_directory, train_in_process

from cpg3d.training import metric_logger
from cpg3d.training.checkpoints import list_checkpoints


def test_a_dry_run_writes_nothing_and_estimates_the_real_run(three_class_data, tmp_path, capsys):
    overrides = ["train.epochs=4", "train.validate_every_epochs=2", "checkpoint.every_steps=5", "train.batch_size=4"]
    data = three_class_data
    train_in_process(data, tmp_path / "run", *overrides, "--dry-run")
    output = capsys.readouterr().out
    assert not list(tmp_path.iterdir())

    train_in_process(data, tmp_path / "run", *overrides)
    lines = metric_logger.read_metrics(tmp_path / "run")
    assert f" {lines[-1]['step']} steps at " in output
    assert f" {sum('val_iou' in line for line in lines)} validations " in output
    assert re.search(r"expected time \d+:\d\d:\d\d.*\npeak memory \d", output)
    checkpoints = list_checkpoints(tmp_path / "run")
    peak_bytes = sum(path.stat().st_size for path in [*checkpoints, checkpoints[0], *tmp_path.glob("run/model/*")])
    assert float(re.search(r"disk ([\d.]+) MB", output)[1]) == pytest.approx(peak_bytes / 1e6, rel=0.1)


@pytest.mark.slow
def test_a_dry_run_of_a_resumed_run_counts_the_remaining_steps_and_renames_nothing(data, tmp_path, capsys):
    train_in_process(data, tmp_path, "train.max_steps=2", "checkpoint.every_steps=1")
    flip_byte(list_checkpoints(tmp_path)[-1], 200_000)
    original_files = read_directory(tmp_path)
    train_in_process(data, tmp_path, "train.max_steps=10", "--dry-run")
    assert " 9 steps at " in capsys.readouterr().out
    assert read_directory(tmp_path) == original_files


def test_a_log_without_a_terminal_shows_the_remaining_time(data, tmp_path, capsys, monkeypatch):
    log_training = metric_logger.MetricLogger.log_training

    def log_at_100_seconds_per_step(self):
        clock = SimpleNamespace(monotonic=lambda: 100 * self.progress.step, perf_counter=time.perf_counter)
        with monkeypatch.context() as patch:
            patch.setattr(metric_logger, "time", clock)
            log_training(self)

    monkeypatch.setattr(metric_logger.MetricLogger, "log_training", log_at_100_seconds_per_step)
    train_in_process(data, tmp_path, "train.max_steps=4")
    assert re.findall(r"step (\d)/4 .* (\S+) left", capsys.readouterr().out) == [("2", "0:03:20"), ("3", "0:01:40")]


@pytest.mark.parametrize("step_count", [2, 5])
def test_profile_steps_writes_a_trace_of_that_many_steps(step_count, data, tmp_path):
    train_in_process(data, tmp_path, f"train.max_steps={step_count}", "train.profile_steps=2", "train.batch_size=2")
    (trace,) = (tmp_path / "profile").iterdir()
    names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert names.count("aten::_fused_adamw_") == 2
