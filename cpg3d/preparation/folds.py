"""Sampling the shapes that retrievers are fitted on, and dividing them into folds."""

import numpy as np

from cpg3d.config.convert import RetrieverConfig
from cpg3d.config.schema import MAX_PRIORS, PRIOR_RESOLUTION
from cpg3d.geometry.duplicates import cluster_duplicates, group_duplicates
from cpg3d.retrieval.retriever import TooFewShapesError
from cpg3d.storage.reader import DatasetReader

MAX_FITTED_SHAPES = 32_000
NO_FOLD = -1
MIN_CHAIN_SIZE = 16
"""From this size, a group of near-duplicates is divided. As a whole it can hold all good priors of its shapes."""


def assign_folds(
    dataset: DatasetReader, train_shapes: np.ndarray, config: RetrieverConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most MAX_FITTED_SHAPES of `train_shapes`, and the fold of each.

    Near-duplicates share a fold, except at the boundaries between the clusters of a long chain.
    """
    shape_folds = np.full(len(train_shapes), NO_FOLD)
    if len(train_shapes):
        group_labels = _get_duplicate_groups(dataset, train_shapes)
        _, shape_groups, group_sizes = np.unique(group_labels, return_inverse=True, return_counts=True)
        shape_folds = _assign_group_folds(group_sizes, config.folds, config.seed)[shape_groups]

    is_sampled = shape_folds != NO_FOLD
    fold_sizes = np.bincount(shape_folds[is_sampled], minlength=config.folds)
    min_bank_size = fold_sizes.sum() - fold_sizes.max()
    if min_bank_size < MAX_PRIORS:
        raise TooFewShapesError(
            f"{len(train_shapes)} training shapes are too few, or too alike, to rank {MAX_PRIORS} priors out of fold"
        )
    return train_shapes[is_sampled], shape_folds[is_sampled]


def _get_duplicate_groups(dataset: DatasetReader, shapes: np.ndarray) -> np.ndarray:
    """Return a label for each shape that its group shares, or its cluster if the group is a long chain."""
    grid_reader = dataset.get_grid_reader(PRIOR_RESOLUTION)
    if "group" in dataset.shape_records[0]:
        groups = np.array([dataset.shape_records[shape]["group"] for shape in shapes])
    else:
        groups = group_duplicates(dataset.get_global_ids(shapes), grid_reader.read(shapes))
    labels = groups.copy()
    first_unused_label = groups.max() + 1
    distinct_groups, group_sizes = np.unique(groups, return_counts=True)
    for group in distinct_groups[group_sizes >= MIN_CHAIN_SIZE]:
        members = np.flatnonzero(groups == group)
        labels[members] = first_unused_label + members[cluster_duplicates(grid_reader.read(shapes[members]))]
    return labels


def _assign_group_folds(group_sizes: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each group's fold, or NO_FOLD if it is not sampled."""
    groups = np.random.default_rng(seed).permutation(len(group_sizes))
    if group_sizes.sum() > MAX_FITTED_SHAPES:
        groups = groups[group_sizes[groups] <= MAX_FITTED_SHAPES // fold_count]
    groups = np.sort(groups[group_sizes[groups].cumsum() <= MAX_FITTED_SHAPES])

    # Greedy balancing: the largest remaining group joins the smallest fold.
    group_folds = np.full(len(group_sizes), NO_FOLD)
    fold_sizes = np.zeros(fold_count, int)
    for group in groups[np.argsort(-group_sizes[groups], kind="stable")]:
        smallest_fold = fold_sizes.argmin()
        group_folds[group] = smallest_fold
        fold_sizes[smallest_fold] += group_sizes[group]
    return group_folds
