"""A run's position, in steps and in epochs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from cpg3d.config.schema import TrainConfig
from cpg3d.data.sampler import SamplerState, StepSampler


class EarlyStoppingState(NamedTuple):
    best_iou: float = -1
    validations_since_best: int = 0


class TrainingProgress:
    """The position that every schedule reads. It is equal on all ranks.

    Attributes:
        sampler: The sample order of this start, from the position at which it began.
        step: The number of steps taken, including those of earlier starts.
        cursor: The next sample to load.
        epoch: The fractional epoch at `cursor`.
        previous_epoch: The fractional epoch before the latest step.
        first_step: The first step of this start.
        last_step: The run's last step at the current number of ranks, or `step` after an early stop.
        early_stopping: The scheduled validations so far, if `train.early_stop_validations` is set.
    """

    sampler: StepSampler
    step: int
    cursor: SamplerState
    epoch: float
    previous_epoch: float
    first_step: int
    last_step: int
    early_stopping: EarlyStoppingState

    def __init__(self, config: TrainConfig, shape_count: int, rank: int, world_size: int) -> None:
        self.config = config
        self.sampler = StepSampler(
            shape_count=shape_count,
            batch_size=config.batch_size,
            batches_per_step=world_size * config.accumulation,
            rank=rank,
            world_size=world_size,
        )
        self.load_state_dict({"step": 0, "cursor": SamplerState(), "early_stopping": EarlyStoppingState()})

    @property
    def remaining_steps(self) -> int:
        return max(0, self.last_step - self.step)

    @property
    def is_complete(self) -> bool:
        return self.step >= self.last_step

    @property
    def is_stopped_early(self) -> bool:
        limit = self.config.early_stop_validations
        return limit is not None and self.early_stopping.validations_since_best >= limit

    def record_validation(self, iou: float) -> None:
        """Make this step the last if `train.early_stop_validations` validations have not exceeded the best IoU."""
        if self.config.early_stop_validations is None:
            return
        best_iou, validations_since_best = self.early_stopping
        if iou > best_iou:
            self.early_stopping = EarlyStoppingState(iou, 0)
        else:
            self.early_stopping = EarlyStoppingState(best_iou, validations_since_best + 1)
        if self.is_stopped_early:
            self.last_step = self.step

    def step_forward(self) -> None:
        self.step += 1
        self.cursor = self.sampler.get_next_state(self.cursor)
        self.previous_epoch = self.epoch
        self.epoch = self.sampler.get_fractional_epoch(self.cursor)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "cursor": self.cursor, "early_stopping": self.early_stopping}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move to the saved position. It may come from a start with another number of ranks."""
        self.step = state_dict["step"]
        self.cursor = state_dict["cursor"]
        self.early_stopping = state_dict["early_stopping"]
        self.sampler = replace(self.sampler, start=self.cursor)
        self.epoch = self.sampler.get_fractional_epoch(self.cursor)
        self.previous_epoch = self.epoch
        self.first_step = self.step + 1
        self.last_step = self.step + self.sampler.count_remaining_steps(self.cursor, self.config.epochs)
        if self.config.max_steps is not None:
            self.last_step = min(self.last_step, self.config.max_steps)
        if self.is_stopped_early:
            self.last_step = self.step
