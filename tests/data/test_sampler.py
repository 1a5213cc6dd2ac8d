"""The order of samples and the counter-based random values."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cpg3d.data.sampler import SamplerState, StepSampler, generate_block_order, generate_permutation, generate_uniform

BATCH_SIZE = 29


@given(shape_count=st.integers(BATCH_SIZE, 400), batch_counts=st.lists(st.integers(1, 20), min_size=1, max_size=12))
def test_no_sample_of_an_epoch_repeats_when_the_world_size_changes(shape_count, batch_counts):
    state = SamplerState()
    positions_by_epoch = {}
    for batches_per_step in batch_counts:
        sampler = StepSampler(shape_count, BATCH_SIZE, batches_per_step)
        starts = sampler.get_batch_starts(state)
        assert len(starts) == batches_per_step
        if BATCH_SIZE * batches_per_step <= shape_count:
            assert len({start.epoch for start in starts}) == 1
        for start in starts:
            assert start.position + BATCH_SIZE <= shape_count
            positions_by_epoch.setdefault(start.epoch, []).append(start.position)
        state = sampler.get_next_state(state)
    assert list(positions_by_epoch) == list(range(len(positions_by_epoch)))
    for positions in positions_by_epoch.values():
        assert positions == list(range(0, BATCH_SIZE * len(positions), BATCH_SIZE))


@given(
    shape_count=st.integers(BATCH_SIZE, 400),
    batches_per_step=st.integers(1, 20),
    epochs=st.integers(1, 6),
    first_step_batches=st.integers(1, 5),
)
def test_the_remaining_steps_end_with_the_last_epoch(shape_count, batches_per_step, epochs, first_step_batches):
    state = StepSampler(shape_count, BATCH_SIZE, first_step_batches).get_next_state(SamplerState())
    sampler = StepSampler(shape_count, BATCH_SIZE, batches_per_step)
    expected_step_count = sampler.count_remaining_steps(state, epochs)
    step_count = 0
    while sampler.get_fractional_epoch(state) < epochs:
        state = sampler.get_next_state(state)
        step_count += 1
    assert step_count == expected_step_count


def test_random_values_are_uniform_uncorrelated_and_addressed_by_position():
    values = generate_uniform(1, 2, np.arange(20_000), 3)
    bin_counts, _ = np.histogram(values, 10, (0, 1))
    assert np.abs(bin_counts / 6000 - 1).max() < 0.05
    assert np.abs(np.corrcoef(values.T) - np.eye(3)).max() < 0.03
    assert np.array_equal(generate_uniform(1, 2, np.array([7]), 3)[0], values[7])


def test_permutations_are_stable_across_versions_and_differ_by_seed_and_epoch():
    # A change here would reorder every run that is resumed across it.
    assert generate_permutation(0, 0, 8).tolist() == [5, 0, 3, 1, 7, 4, 6, 2]
    assert len({tuple(generate_permutation(seed, epoch, 50)) for seed in range(3) for epoch in range(3)}) == 9


@given(
    shape_count=st.integers(BATCH_SIZE, 900),
    block_size=st.integers(1, 40),
    partition_count=st.integers(1, 9),
    epoch=st.integers(0, 9),
)
def test_an_epoch_has_each_shape_once_and_its_partitions_share_few_blocks(
    shape_count, block_size, partition_count, epoch
):
    partition_count = min(partition_count, shape_count // BATCH_SIZE)
    blocks = np.arange(shape_count) // block_size
    order = generate_block_order(0, epoch, partition_count, BATCH_SIZE, blocks, 4 * block_size)
    assert sorted(order) == list(range(shape_count))

    samples_per_step = BATCH_SIZE * partition_count
    used_shapes = order[: shape_count // samples_per_step * samples_per_step]
    step_blocks = blocks[used_shapes].reshape(-1, partition_count, BATCH_SIZE)
    block_read_count = sum(len(np.unique(step_blocks[:, partition])) for partition in range(partition_count))
    assert block_read_count <= blocks[-1] + partition_count

    next_order = generate_block_order(0, epoch + 1, partition_count, BATCH_SIZE, blocks, 4 * block_size)
    assert not np.array_equal(order, next_order)
