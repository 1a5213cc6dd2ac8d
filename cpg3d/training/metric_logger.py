"""Logging a run's metrics to the terminal, `metrics.jsonl` and the trackers."""

import json
import math
import resource
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cpg3d.config.schema import Config
from cpg3d.errors import UserError, wrap_errors
from cpg3d.models.losses import LOSS_LABELS, LOSS_NAMES
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.progress import LOG_INTERVAL_SECONDS, create_progress_bar
from cpg3d.training.progress import TrainingProgress
from cpg3d.training.tracker_clients import RunStatus
from cpg3d.training.trackers import Trackers

logger = get_logger(__name__)

METRICS_FILE = "metrics.jsonl"
RESERVED_METRIC_NAMES = {
    *LOSS_NAMES,
    *LOSS_LABELS.values(),
    "step",
    "epoch",
    "learning_rate",
    "skipped",
    "samples_per_s",
    "data_wait",
    "peak_memory_gb",
    "val_iou",
    "val_samples",
}
SIGNATURE_METRIC_NAMES = {"step", "l2d", "data_wait"}
"""A METRICS_FILE whose first line has these keys was written by cpg3d."""


class StepResult(NamedTuple):
    learning_rate: float
    losses: Tensor
    """This rank's losses on the device, in the order of LOSS_NAMES, followed by the caller's terms."""
    is_skipped: Tensor
    """A boolean scalar on the device: whether all ranks skipped the update."""


class MetricLogger:
    """Collects step results on the device, and logs their means. Every rank calls each method; rank 0 writes."""

    def __init__(
        self,
        config: Config,
        context: DistributedContext,
        run_directory: Path,
        progress: TrainingProgress,
        extra_loss_names: Sequence[str],
    ) -> None:
        self.config = config
        self.context = context
        self.run_directory = run_directory
        self.progress = progress
        self.loss_names = (*LOSS_NAMES, *extra_loss_names)
        self.trackers: Trackers | None = None
        self.progress_bar = create_progress_bar()
        self.progress_task = self.progress_bar.add_task("training", total=progress.last_step, completed=progress.step)
        self.printed_at = -math.inf
        self.first_logged_at: float | None = None
        """The time of this start's first training line, which follows compilation."""
        self.reset_interval()

    @property
    def has_pending_steps(self) -> bool:
        return bool(self.pending_results)

    def start_logging(self) -> None:
        """Start the trackers and the progress bar. Lines after the current step are deleted, since they recur."""
        if self.context.is_main_process:
            step = self.progress.step
            kept_lines = [line for line in read_metrics(self.run_directory) if line["step"] <= step]
            write_atomic(self.run_directory / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in kept_lines))
            self.trackers = Trackers(self.config, self.run_directory, step)
            self.progress_bar.start()
        self.reset_interval()

    def reset_interval(self) -> None:
        """Start the interval that the next training line covers."""
        self.pending_results: list[StepResult] = []
        self.data_wait_seconds = 0.0
        self.interval_started_at = time.perf_counter()

    def record_step(self, result: StepResult, data_wait_seconds: float) -> None:
        self.pending_results.append(result)
        self.data_wait_seconds += data_wait_seconds
        self.progress_bar.advance(self.progress_task)

    def should_log(self) -> bool:
        """Return True at the first step of a start, and at each multiple of `train.log_every_steps`."""
        step = self.progress.step
        return step == self.progress.first_step or step % self.config.train.log_every_steps == 0

    def log_training(self) -> None:
        """Write one line for the pending steps, and start a new interval. This synchronizes with the device."""
        results = self.pending_results
        mean_losses = self.compute_mean_losses()
        elapsed_seconds = time.perf_counter() - self.interval_started_at
        metrics = mean_losses | {
            "skipped": int(torch.stack([result.is_skipped for result in results]).sum()),
            "samples_per_s": self.progress.sampler.global_batch_size * len(results) / elapsed_seconds,
            "data_wait": self.data_wait_seconds / elapsed_seconds,
            "peak_memory_gb": get_peak_memory_bytes(self.context.device) / 1e9,
            "epoch": self.progress.epoch,
            "learning_rate": results[-1].learning_rate,
        }
        self.write_metrics(metrics)
        self.show_status(format_status(metrics))
        self.reset_interval()

    def compute_mean_losses(self) -> dict[str, float | None]:
        """Return each loss's mean over all ranks and finite pending steps, or None if no step was finite."""
        losses = torch.stack([result.losses for result in self.pending_results]).cpu()
        finite_losses = losses[losses.isfinite().all(dim=1)]
        rank_sums = finite_losses.double().sum(dim=0).tolist()
        finite_count, *sums = self.context.reduce_sum([len(finite_losses), *rank_sums])
        if not finite_count:
            return dict.fromkeys(self.loss_names)
        return {name: total / finite_count for name, total in zip(self.loss_names, sums, strict=True)}

    def show_status(self, status: str) -> None:
        """Show `status` in the progress bar or, without a terminal, in a line every LOG_INTERVAL_SECONDS."""
        progress = self.progress
        now = time.monotonic()
        self.progress_bar.update(self.progress_task, description=status)
        if self.first_logged_at is None:
            self.first_logged_at = now
        elif not progress.is_complete:
            # The elapsed time includes validations and checkpoints.
            seconds_per_step = (now - self.first_logged_at) / (progress.step - progress.first_step)
            status += f"  {timedelta(seconds=round(seconds_per_step * progress.remaining_steps))} left"
        is_line_due = progress.is_complete or now - self.printed_at > LOG_INTERVAL_SECONDS
        if self.progress_bar.disable and is_line_due:
            self.printed_at = now
            logger.info("step %d/%d  %s", progress.step, progress.last_step, status)

    def log_validation(self, iou: float, sample_count: int, preview: Image.Image | None, is_best: bool) -> None:
        self.write_metrics({"val_iou": iou, "val_samples": sample_count}, preview)
        suffix = "  (best)" if is_best else ""
        logger.info("step %d/%d  val IoU %.4f%s", self.progress.step, self.progress.last_step, iou, suffix)

    def write_metrics(self, metrics: dict[str, Any], preview: Image.Image | None = None) -> None:
        """On rank 0, append `metrics` to METRICS_FILE and send them to the trackers."""
        if self.trackers:
            append_line(self.run_directory / METRICS_FILE, json.dumps({"step": self.progress.step, **metrics}))
            self.trackers.log_metrics(metrics, self.progress.step, preview)

    def close(self, status: RunStatus) -> None:
        self.progress_bar.stop()
        if self.trackers:
            self.trackers.close(status)


def format_status(metrics: dict[str, Any]) -> str:
    loss = "not finite" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
    status = f"epoch {metrics['epoch']:.1f}  loss {loss}  {metrics['samples_per_s']:.1f} samples/s"
    if metrics["skipped"]:
        status += f"  {metrics['skipped']} skipped"
    return status


def append_line(path: Path, text: str) -> None:
    """Append `text` with one system call, so that neither a kill nor a full disk leaves a partial line."""
    line = (text + "\n").encode()
    with wrap_errors(f"cannot write {path}"), path.open("ab", buffering=0) as file:
        written_bytes = file.write(line)
        if written_bytes < len(line):
            file.truncate(file.tell() - written_bytes)
            raise OSError("the disk is full")


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak allocated memory of a GPU, or the peak resident memory of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Return the lines of the run's METRICS_FILE. Invalid JSON, as after a power failure, is skipped."""
    path = run_directory / METRICS_FILE
    if not path.exists():
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def check_metrics_file(run_directory: Path) -> None:
    """Raise UserError if another program wrote the METRICS_FILE that a new run would overwrite."""
    path = run_directory / METRICS_FILE
    if not path.exists() or not path.stat().st_size:
        return
    lines = read_metrics(run_directory)
    if not (lines and isinstance(lines[0], dict) and SIGNATURE_METRIC_NAMES.issubset(lines[0])):
        raise UserError(f"{path} is not from a cpg3d run; move it, or choose another run.dir")


def check_loss_names(names: Iterable[str]) -> None:
    """Raise UserError if one of the caller's loss terms has the name of a built-in metric."""
    if reserved_names := RESERVED_METRIC_NAMES.intersection(names):
        raise UserError(f"losses: the log has a {min(reserved_names)} already; choose another name for this term")
