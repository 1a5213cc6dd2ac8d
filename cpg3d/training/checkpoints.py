"""Checkpoints: one checksummed safetensors file each, in one format for every engine and number of ranks."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from cpg3d.bundle.format import Provenance
from cpg3d.config.schema import CheckpointConfig
from cpg3d.data.sampler import SamplerState
from cpg3d.errors import UserError
from cpg3d.migrations import CHECKPOINT_FORMAT
from cpg3d.runtime.files import remove_path, rename_with_suffix
from cpg3d.runtime.logging import emit_warning
from cpg3d.storage.records import FormatVersionError, Record, filter_by_prefix, load_tensors, save_tensors
from cpg3d.training.progress import EarlyStoppingState, TrainingProgress
from cpg3d.training.run_directory import RunDirectory
from cpg3d.training.stopping import StopRequest

CHECKPOINT_DIRECTORY = "checkpoints"
MODEL_PREFIX = "model."
ENGINE_PREFIX = "engine."


class CheckpointRecord(Record):
    FILE_FORMAT = CHECKPOINT_FORMAT

    step: int
    cursor: SamplerState
    early_stopping: EarlyStoppingState = EarlyStoppingState()
    provenance: Provenance
    config: dict[str, Any] | None = None
    """The settings of the start that wrote the checkpoint. If None, they are in the run's `config.yaml`."""


class Checkpoint(NamedTuple):
    record: CheckpointRecord
    model: dict[str, Tensor]
    """The model's state dict."""
    engine: dict[str, Tensor]
    """The engine's state dict: the optimizer's state, the loss scale and the EMA."""


class Checkpointer:
    """Loads and saves a run's checkpoints, and decides when one is due. Every rank calls each method; rank 0 writes."""

    def __init__(self, config: CheckpointConfig, run: RunDirectory, stop_request: StopRequest) -> None:
        self.config = config
        self.run = run
        self.stop_request = stop_request
        self.reset_timer()

    def reset_timer(self) -> None:
        """Start the interval of `checkpoint.every_minutes`."""
        self.timer_started_at = time.monotonic()

    def should_save(self, progress: TrainingProgress) -> bool:
        """Return whether a checkpoint is due: by step, by time, at the last step, or for a stop request.

        Call this once after each step. Clocks and signals differ between ranks, so it polls all of them.
        """
        elapsed_minutes = (time.monotonic() - self.timer_started_at) / 60
        votes = self.stop_request.poll_ranks(is_save_overdue=elapsed_minutes > self.config.every_minutes)
        if votes.should_stop or votes.is_save_overdue or progress.is_complete:
            return True
        return self.config.every_steps is not None and progress.step % self.config.every_steps == 0

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint`, prune the older ones, and upload a remote run's changes."""
        self.run.context.run_on_main(lambda: save_checkpoint(self.run.path, checkpoint, self.config.keep))
        self.run.upload_changes()
        self.reset_timer()

    def load_latest(self) -> Checkpoint | None:
        """Return the latest valid checkpoint, or None for a new run."""
        main_path = self.run.context.run_on_main(lambda: find_latest_checkpoint(self.run.path))
        if main_path is None:
            return None
        return load_checkpoint(self.run.get_local_path(main_path))


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the paths of the run's checkpoints, oldest first."""
    return sorted((run_directory / CHECKPOINT_DIRECTORY).glob("step-*.safetensors"))


def save_checkpoint(run_directory: Path, checkpoint: Checkpoint, keep_count: int) -> None:
    """Write `checkpoint` atomically. Then delete all but the latest `keep_count`, and any partial writes."""
    directory = run_directory / CHECKPOINT_DIRECTORY
    tensors = {MODEL_PREFIX + name: tensor for name, tensor in checkpoint.model.items()}
    tensors |= {ENGINE_PREFIX + name: tensor for name, tensor in checkpoint.engine.items()}
    save_tensors(directory / f"step-{checkpoint.record.step:09d}.safetensors", checkpoint.record, tensors)
    expired_paths = list_checkpoints(run_directory)[:-keep_count]
    partial_paths = list(directory.glob(".step-*.safetensors.tmp"))
    for path in expired_paths + partial_paths:
        remove_path(path)


def load_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`, migrated to the current format version."""
    record, tensors = load_tensors(path, CheckpointRecord)
    return Checkpoint(
        record=record,
        model=filter_by_prefix(MODEL_PREFIX, tensors),
        engine=filter_by_prefix(ENGINE_PREFIX, tensors),
    )


def find_latest_checkpoint(run_directory: Path) -> Path | None:
    """Return the latest checkpoint that loads, or None if the run has no checkpoint.

    Newer, damaged checkpoints are renamed to `.damaged`, so that pruning does not count them.
    """
    damaged_paths: list[Path] = []
    for path in reversed(list_checkpoints(run_directory)):
        try:
            load_tensors(path, CheckpointRecord)
        except FormatVersionError:
            raise
        except UserError as error:
            emit_warning(f"{error}; skipping this checkpoint")
            damaged_paths.append(path)
            continue
        for damaged_path in damaged_paths:
            rename_with_suffix(damaged_path, ".damaged")
        return path
    if damaged_paths:
        directory = run_directory / CHECKPOINT_DIRECTORY
        raise UserError(f"{directory}: every checkpoint is damaged; remove them to restart the run")
    return None
