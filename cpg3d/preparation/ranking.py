"""Ranking a retriever's bank for a dataset's views, without each view's own shape and its near-duplicates."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cpg3d.config.schema import MAX_PRIORS, PRIOR_RESOLUTION
from cpg3d.preparation.features import ViewFeatures
from cpg3d.retrieval.retriever import Retriever, TooFewShapesError
from cpg3d.storage.reader import DatasetReader

INITIAL_TOP_K = 2 * MAX_PRIORS
TOP_K_GROWTH_FACTOR = 8
"""A query with fewer than MAX_PRIORS results after filtering is repeated with this many times the `top_k`."""
MAX_CANDIDATES = 2**22
"""The maximum of queries times `top_k` in one search, which bounds memory."""


def rank_views(
    retriever: Retriever, features: ViewFeatures, shapes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of the views of the sorted `shapes`, with their (views, 2, MAX_PRIORS) bank indices, best first.

    The second axis is the view, then its mirror image.
    """
    dataset = features.dataset
    for shard_shapes, shard_features in features.iter_features(shapes):
        queries = retriever.compute_queries(torch.from_numpy(shard_features).to(retriever.extractor.device))
        query_shapes = shard_shapes.repeat(2 * dataset.view_counts[shard_shapes])
        bank_indices = _rank_queries(retriever, dataset, query_shapes, queries, INITIAL_TOP_K)
        yield dataset.get_shape_views(shard_shapes), bank_indices.reshape(-1, 2, MAX_PRIORS)


def _rank_queries(
    retriever: Retriever, dataset: DatasetReader, query_shapes: np.ndarray, queries: Tensor, top_k: int
) -> np.ndarray:
    """Return (B, MAX_PRIORS) bank indices for (B, D) `queries`, without near-duplicates of sorted `query_shapes`."""
    bank_size = len(retriever.grids)
    top_k = min(top_k, bank_size)
    if len(queries) > 1 and len(queries) * top_k > MAX_CANDIDATES:
        middle = len(queries) // 2
        first_half = _rank_queries(retriever, dataset, query_shapes[:middle], queries[:middle], top_k)
        second_half = _rank_queries(retriever, dataset, query_shapes[middle:], queries[middle:], top_k)
        return np.concatenate([first_half, second_half])

    _, indices = retriever.search_bank(queries, top_k)
    candidates = indices.cpu().numpy()
    excluded = _find_duplicate_candidates(retriever, dataset, query_shapes, candidates)
    # A stable sort of the mask moves the excluded candidates last, and keeps the order of the others.
    ranked = np.take_along_axis(candidates, excluded.argsort(kind="stable")[:, :MAX_PRIORS], axis=1)

    is_incomplete = (~excluded).sum(axis=1) < MAX_PRIORS
    if is_incomplete.any():
        if top_k == bank_size:
            raise TooFewShapesError.from_top_k(MAX_PRIORS)
        remaining_queries = queries[torch.from_numpy(is_incomplete)]
        ranked[is_incomplete] = _rank_queries(
            retriever, dataset, query_shapes[is_incomplete], remaining_queries, TOP_K_GROWTH_FACTOR * top_k
        )
    return ranked


def _find_duplicate_candidates(
    retriever: Retriever, dataset: DatasetReader, query_shapes: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return a mask of the (B, top_k) `candidates` that are their query's shape or a near-duplicate of it."""
    shapes, first_queries = np.unique(query_shapes, return_index=True)
    global_ids = dataset.get_global_ids(shapes)
    grids = dataset.get_grid_reader(PRIOR_RESOLUTION).read(shapes)
    masks = []
    for global_id, grid, shape_candidates in zip(
        global_ids, grids, np.split(candidates, first_queries[1:]), strict=True
    ):
        masks.append(retriever.duplicate_finder.find_duplicates(global_id, grid, shape_candidates))
    return np.concatenate(masks)
