"""Fitting and calibrating the inverted file index of a large bank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cpg3d.retrieval.search import InvertedFileIndex, gather_embeddings

MAX_CELL_COUNT = 2048
MIN_CELL_SIZE = 128
"""The mean number of shapes in a cell, until the number of cells reaches its maximum."""
MAX_CLUSTERED_SHAPES = 65_536
"""k-means runs on a sample of this size."""
MIN_SCORED_SHAPES = 8192
"""A query probes at least as many cells as hold this many shapes on average."""
TARGET_RECALL = 0.98
RECALL_TOP_K = 10


def fit_index(embedding_parts: Sequence[Tensor], queries: Tensor, seed: int) -> InvertedFileIndex:
    """Cluster the embeddings, weighted for typical (B, D) `queries`. The index probes every cell until calibrated."""
    from sklearn.cluster import KMeans

    shape_count = len(embedding_parts[0])
    cell_count = min(MAX_CELL_COUNT, math.ceil(shape_count / MIN_CELL_SIZE))
    device = queries.device
    index = InvertedFileIndex(cell_count, queries.shape[1]).to(device)
    index.scale.copy_(queries.square().mean(dim=0).sqrt() + 1e-6)

    generator = torch.Generator().manual_seed(seed)
    sampled_shapes = torch.randperm(shape_count, generator=generator)[:MAX_CLUSTERED_SHAPES].to(device)
    kmeans = KMeans(cell_count, init="random", n_init=1, max_iter=8, random_state=seed, copy_x=False)
    kmeans.fit(gather_embeddings(embedding_parts, sampled_shapes).mul_(index.scale).cpu().numpy())
    index.centroids.copy_(torch.from_numpy(kmeans.cluster_centers_).to(device) / index.scale)
    return index


def calibrate_index(index: InvertedFileIndex, queries: Tensor) -> None:
    """Set `index.probes` so that (B, D) `queries` reach TARGET_RECALL of their exact RECALL_TOP_K best shapes."""
    cell_count = len(index.centroids)
    _, best_shapes = index.search_cells(queries, RECALL_TOP_K, excluded=None, probe_count=cell_count)
    cell_ranks = (queries @ index.centroids.T).argsort(descending=True).argsort()
    best_cell_ranks = cell_ranks.gather(1, index.cells[best_shapes])
    required_probes = 1 + int(best_cell_ranks.float().quantile(TARGET_RECALL, interpolation="higher"))
    min_probes = MIN_SCORED_SHAPES * cell_count // len(index.cells)
    index.probes.fill_(max(required_probes, min_probes))
