"""The order of samples. Every function here is a pure function of the seed and a SamplerState."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch.utils.data import Sampler

SHUFFLE_WINDOW_BLOCKS = 8
"""The number of blocks that a partition shuffles together, and so the number of tars that it reads at a time."""
SHAPE_COUNTER_OFFSET = 2**40
"""Separates the random counters of shapes from those of an epoch's positions."""
BLOCK_COUNTER_OFFSET = 2**41
"""Separates the random counters of blocks from those of shapes and positions."""
SELECTION_COUNTER_OFFSET = 2**42
"""Separates the random counters that select a pass's shapes from all others."""
FIXED_POINT_ONE = 2**20
"""The integer that represents a probability of 1."""


class SamplerState(NamedTuple):
    """The next sample to read. It is the complete resume state, for any number of ranks or workers."""

    epoch: int = 0
    position: int = 0
    """The index in the epoch's order."""
    partition_count: int = 1
    """The batches per step when this epoch began. `generate_block_order` gives each partition its own shards."""


@dataclass(frozen=True)
class StepSampler(Sampler[SamplerState]):
    """An infinite sampler of one rank's batch starts. Rank r gets the batches r, r + world_size, ... of each step."""

    shape_count: int
    batch_size: int
    batches_per_step: int
    """The world size times the accumulation."""
    start: SamplerState = SamplerState()  # noqa: RUF009 - immutable
    rank: int = 0
    world_size: int = 1

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.batches_per_step

    def __iter__(self) -> Iterator[SamplerState]:
        state = self.start
        while True:
            yield from self.get_batch_starts(state)[self.rank :: self.world_size]
            state = self.get_next_state(state)

    def get_batch_starts(self, state: SamplerState) -> list[SamplerState]:
        """Return the start of each batch of the step at `state`, over all ranks.

        The remainder of an epoch is dropped if it cannot fill a step. If a step is larger than an epoch, it spans
        several epochs, and only a remainder that cannot fill a batch is dropped.
        """
        partition_count = self.batches_per_step if self.global_batch_size <= self.shape_count else 1
        required_samples = partition_count * self.batch_size
        starts = []
        for _ in range(self.batches_per_step):
            if state.position + required_samples > self.shape_count:
                state = SamplerState(state.epoch + 1)
            if state.position == 0:
                state = state._replace(partition_count=partition_count)
            starts.append(state)
            state = state._replace(position=state.position + self.batch_size)
            required_samples = self.batch_size
        return starts

    def get_next_state(self, state: SamplerState) -> SamplerState:
        """Return the state after the step at `state`."""
        last_start = self.get_batch_starts(state)[-1]
        return last_start._replace(position=last_start.position + self.batch_size)

    def get_fractional_epoch(self, state: SamplerState) -> float:
        """Return the epochs completed at `state`. A remainder that will be dropped counts as completed."""
        start = self.get_batch_starts(state)[0]
        return start.epoch + start.position / self.shape_count

    def count_remaining_steps(self, state: SamplerState, epochs: int) -> int:
        """Return the number of steps from `state` until `epochs` epochs are complete."""
        if self.global_batch_size > self.shape_count:
            batch_sampler = StepSampler(self.shape_count, self.batch_size, batches_per_step=1)
            return math.ceil(batch_sampler.count_remaining_steps(state, epochs) / self.batches_per_step)
        steps_in_current_epoch = (self.shape_count - state.position) // self.global_batch_size
        steps_per_epoch = self.shape_count // self.global_batch_size
        later_epoch_count = epochs - state.epoch - 1
        return max(0, steps_in_current_epoch + later_epoch_count * steps_per_epoch)


def hash_splitmix64(values: np.ndarray) -> np.ndarray:
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def generate_uniform(seed: int, epoch: int, positions: np.ndarray, count: int) -> np.ndarray:
    """Return (len(positions), count) values in [0, 1). A counter-based hash makes them independent of any library."""
    epoch_key = hash_splitmix64(np.array([seed << 32 | epoch], np.uint64))
    position_keys = hash_splitmix64(epoch_key ^ positions.astype(np.uint64))
    bits = hash_splitmix64(position_keys[:, None] ^ np.arange(count, dtype=np.uint64))
    # A float64 holds the upper 53 bits exactly.
    return (bits >> np.uint64(11)) / 2**53


@lru_cache(maxsize=4)
def generate_permutation(seed: int, epoch: int, shape_count: int) -> np.ndarray:
    """Return an epoch's order of shapes. It uses column 0 of `generate_uniform`, so other users start at column 1."""
    sort_keys = generate_uniform(seed, epoch, np.arange(shape_count), 1)[:, 0]
    return np.argsort(sort_keys, kind="stable")


def generate_block_order(
    seed: int, epoch: int, partition_count: int, batch_size: int, blocks: np.ndarray, window_size: int
) -> np.ndarray:
    """Return an epoch's order of shapes, given the block of each. Batch n is from partition `n % partition_count`.

    The blocks are shuffled, concatenated and split into equal partitions. Each partition is then shuffled within
    windows of about `window_size` shapes. The shapes that do not fill a step come last.
    """
    shape_count = len(blocks)
    shape_keys, window_keys = generate_uniform(seed, epoch, np.arange(shape_count) + SHAPE_COUNTER_OFFSET, 2).T
    block_keys, _ = generate_block_random_values(seed, epoch, blocks).T
    order = np.lexsort((shape_keys, block_keys))

    partition_size = shape_count // (partition_count * batch_size) * batch_size
    partitions = order[: partition_count * partition_size].reshape(partition_count, partition_size)
    remainder = order[partitions.size :]

    window_count = max(1, round(partition_size / window_size))
    window_indices = np.arange(partition_size) * window_count // partition_size
    permutations = (window_indices + window_keys[partitions]).argsort(axis=1, kind="stable")
    partitions = np.take_along_axis(partitions, permutations, axis=1)
    interleaved_batches = partitions.reshape(partition_count, -1, batch_size).swapaxes(0, 1)
    return np.append(interleaved_batches, remainder)


def generate_block_random_values(seed: int, epoch: int, blocks: np.ndarray) -> np.ndarray:
    """Return (len(blocks), 2) values in [0, 1): each block's sort key, and a value that selects one of its tars."""
    return generate_uniform(seed, epoch, blocks + BLOCK_COUNTER_OFFSET, 2)


def locate_in_pass(state: SamplerState, shape_count: int, pass_shape_count: int, batch_size: int) -> SamplerState:
    """Return the start of a batch with a pass number as its `epoch`, and its `position` within that pass.

    With weighted sources, an epoch's `shape_count` samples are consecutive passes, each over `pass_shape_count`
    distinct shapes. A pass drops the remainder that does not fill a step, so no batch spans two.
    """
    if pass_shape_count == shape_count:
        return state
    partition_count = state.partition_count if state.partition_count * batch_size <= pass_shape_count else 1
    step_size = partition_count * batch_size
    pass_index, position = divmod(state.position, pass_shape_count // step_size * step_size)
    max_passes_per_epoch = shape_count // batch_size
    return SamplerState(state.epoch * max_passes_per_epoch + pass_index, position, partition_count)


def compute_inclusion_probabilities(weights: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the probability that a pass includes each shape, which is proportional to its entry in `weights`.

    The shapes of a batch are distinct, so if a pass would be shorter than `batch_size`, the lower weights are raised.
    """
    probabilities = weights / weights.max()
    is_certain = probabilities == 1
    while not is_certain.all() and (deficit := batch_size - probabilities.sum()) > 1e-9:
        scale = 1 + deficit / probabilities[~is_certain].sum()
        probabilities = np.minimum(scale * probabilities, 1)
        is_certain = probabilities == 1
    return probabilities


def select_pass_shapes(seed: int, pass_number: int, probabilities: np.ndarray, count: int) -> np.ndarray:
    """Return `count` distinct sorted indices in `probabilities`, by systematic sampling in a random order.

    `count` is at most the sum of `probabilities`, each of which is at most 1.
    """
    if count == len(probabilities):
        return np.arange(count)
    counters = np.arange(len(probabilities) + 1) + SELECTION_COUNTER_OFFSET
    random_values = generate_uniform(seed, pass_number, counters, 1)[:, 0]
    order = np.argsort(random_values[1:], kind="stable")
    # In fixed point, rounding cannot make an interval longer than the distance between two sample points.
    interval_ends = np.ceil(probabilities[order] * FIXED_POINT_ONE).astype(np.int64).cumsum()
    sample_points = np.arange(count, dtype=np.int64) * FIXED_POINT_ONE + int(random_values[0] * FIXED_POINT_ONE)
    return np.sort(order[np.searchsorted(interval_ends, sample_points, side="right")])
