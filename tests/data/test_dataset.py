"""The contents of training batches."""

import numpy as np
import torch
from support import load_toy_config

from cpg3d.data.dataset import TrainBatches, sample_random_priors
from cpg3d.data.sampler import SamplerState
from cpg3d.storage.reader import DatasetReader

BATCH_SIZE = 29


def test_a_batch_has_distinct_training_shapes_and_priors_that_match_the_mirroring(data):
    reader = DatasetReader(data)
    batch, _ = TrainBatches(reader, load_toy_config(data))[SamplerState(3, BATCH_SIZE)]
    views = batch.views.numpy()
    mirrored = batch.mirrored.numpy()
    shapes = reader.view_shapes[views]
    prior_indices = reader.read_prior_indices("v1")
    assert len(set(shapes)) == BATCH_SIZE
    assert set(reader.splits[shapes]) == {"train"}
    assert 0 < mirrored.sum() < BATCH_SIZE
    assert not np.array_equal(prior_indices[views, 0], prior_indices[views, 1])
    expected_priors = reader.get_grid_reader(32).read(prior_indices[views, mirrored.astype(int), :5])
    assert np.array_equal(batch.priors, expected_priors)
    assert batch.images.dtype == batch.targets.dtype == batch.priors.dtype == torch.uint8


def test_an_epoch_reads_one_tar_of_each_block_and_the_epochs_cover_every_view(data):
    reader = DatasetReader(data)
    batches = TrainBatches(reader, load_toy_config(data))
    sampled_views = set()
    for epoch in range(20):
        starts = [SamplerState(epoch, BATCH_SIZE * index) for index in range(7)]
        shapes, view_numbers = np.hstack([batches.select_samples(start) for start in starts])
        views = reader.first_views[shapes] + view_numbers
        sampled_views.update(views)
        assert len(set(reader.iter_tar_names(views))) == len(set(shapes // reader.manifest.block_shapes))
        assert len(set(reader.labels[shapes[:BATCH_SIZE]])) > 4
        assert 0.3 < view_numbers.mean() < 0.7
    assert sampled_views == set(reader.get_split_views("train"))


def test_mismatched_priors_are_of_other_classes_if_the_bank_has_any():
    is_duplicate = np.array([True, False, False, False])
    assert set(sample_random_priors(is_duplicate, np.array([True, True, False, False]), 40, view=0)) == {2, 3}
    assert set(sample_random_priors(is_duplicate, np.ones(4, bool), 40, view=0)) == {1, 2, 3}
