"""An exponential moving average (EMA) of the trained weights and the BatchNorm statistics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from cpg3d.training.gradients import allocate_flat_buffer, copy_tensors

AVERAGE_PREFIX = "ema."
UPDATE_COUNT_KEY = "ema_updates"


class WeightAverage:
    """The mean of `tensors` over the updates so far, in which the weight of each is `decay` times that of the next.

    The initial values have no weight. Unlike torch's `AveragedModel`, an update reads nothing on the host and can be
    skipped by a flag on the device, so a CUDA graph can hold it.
    """

    def __init__(self, tensors: Mapping[str, Tensor], decay: float) -> None:
        self.names = list(tensors)
        self.tensors = list(tensors.values())
        self.decay = decay
        self.flat_average, self.averages = allocate_flat_buffer(self.tensors)
        self.flat_current, self.current_values = allocate_flat_buffer(self.tensors)
        self.update_count = self.flat_average.new_zeros((), dtype=torch.float64)
        copy_tensors(self.averages, self.tensors)

    def update_average(self, is_skipped: Tensor) -> None:
        """Add the current values of `tensors`, unless the boolean scalar `is_skipped` is true."""
        self.update_count.add_(~is_skipped)
        weight = (1 - self.decay) / (1 - self.decay**self.update_count)
        copy_tensors(self.current_values, self.tensors)
        self.flat_average.lerp_(self.flat_current, weight.masked_fill(is_skipped, 0).float())

    @contextmanager
    def swap_tensors(self) -> Iterator[None]:
        """Give `tensors` their averages in place, and restore their values at exit."""
        copy_tensors(self.current_values, self.tensors)
        copy_tensors(self.tensors, self.averages)
        try:
            yield
        finally:
            copy_tensors(self.tensors, self.current_values)

    def state_dict(self) -> dict[str, Tensor]:
        # The averages are cloned, because safetensors rejects tensors that share a buffer.
        averages = {
            AVERAGE_PREFIX + name: average.clone() for name, average in zip(self.names, self.averages, strict=True)
        }
        return averages | {UPDATE_COUNT_KEY: self.update_count}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """If `state_dict` is from a run without an average, the average begins with the next update."""
        if UPDATE_COUNT_KEY not in state_dict:
            return
        self.update_count.copy_(state_dict[UPDATE_COUNT_KEY])
        for name, average in zip(self.names, self.averages, strict=True):
            average.copy_(state_dict[AVERAGE_PREFIX + name])
