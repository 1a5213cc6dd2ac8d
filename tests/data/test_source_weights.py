"""Sampling a dataset whose sources have weights."""

import numpy as np
import pytest
from support import load_toy_config

from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState, StepSampler
from cpg3d.storage.reader import DatasetReader

BATCH_SIZE = 8


def build_batches(data, weight, weighted_shape_count=40):
    """Make the first `weighted_shape_count` of every third shape a second source."""
    reader = DatasetReader(data)
    reader.sources = [reader.sources[0], reader.sources[0].model_copy(update={"weight": weight})]
    reader.shape_sources[: 3 * weighted_shape_count : 3] = 1
    return TrainBatches(reader, load_toy_config(data, f"train.batch_size={BATCH_SIZE}"))


def iter_steps(batches, rank_count, step_count, state):
    sampler = StepSampler(len(batches.shapes), BATCH_SIZE, rank_count)
    for _ in range(step_count):
        yield sampler.get_batch_starts(state)
        state = sampler.get_next_state(state)


@pytest.mark.parametrize(("weight", "rank_count"), [(4, 1), (2.5, 3), (0.25, 2), (50, 8)])
def test_shapes_are_sampled_in_proportion_to_their_weights(data, weight, rank_count):
    batches = build_batches(data, weight)
    counts = np.zeros(len(batches.shapes))
    for starts in iter_steps(batches, rank_count, 3000 // rank_count, SamplerState()):
        for start in starts:
            shapes, _ = batches.select_samples(start)
            assert len(set(shapes)) == BATCH_SIZE
            counts[shapes] += 1
    is_weighted = batches.reader.shape_sources[batches.shapes] == 1
    assert counts[is_weighted].mean() / counts[~is_weighted].mean() == pytest.approx(weight, rel=0.15)
    assert (counts > 0).mean() > 0.99


def test_a_batch_is_distinct_even_if_a_weight_cannot_be_realized(data):
    batches = build_batches(data, weight=1e6, weighted_shape_count=3)
    for (start,) in iter_steps(batches, 1, 60, SamplerState()):
        shapes, _ = batches.select_samples(start)
        assert len(set(shapes)) == BATCH_SIZE
        assert {0, 3, 6} < set(shapes)


def test_a_resume_at_another_rank_count_continues_the_epoch(data):
    batches = build_batches(data, weight=3)
    starts = [start for step in iter_steps(batches, 2, 10, SamplerState()) for start in step]
    expected_samples = [batches.select_samples(start) for start in starts]

    resumed_batches = build_batches(data, weight=3)
    resumed_starts = [start for step in iter_steps(resumed_batches, 3, 4, starts[8]) for start in step]
    assert np.array_equal([resumed_batches.select_samples(start) for start in resumed_starts], expected_samples[8:])
