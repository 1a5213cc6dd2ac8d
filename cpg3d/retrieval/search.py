"""Maximum inner product search over a bank: exact, or through an inverted file index.

The index holds no copy of the embeddings, and a shape's cell is one of the bank's rows, so adding or removing shapes
needs no rebuild. Every shape in a probed cell gets its exact score. Unlike faiss, which scans the cells query by
query, it scores a cell for all its queries in one matrix product; ranking a dataset's priors depends on that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

BATCH_SIZE = 1024
"""The number of queries or shapes in one matrix product, which bounds temporary memory."""
PROBE_GROWTH_FACTOR = 4
"""A query that finds fewer than `top_k` shapes is repeated with this many times the cells."""


def search_exact(queries: Tensor, embeddings: Tensor, top_k: int, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the (B, top_k) scores and indices of the best of (N, D) `embeddings` for (B, D) `queries`, best first.

    `excluded` is a (B, N) mask of the shapes to skip.
    """
    batch_scores = []
    batch_indices = []
    for start in range(0, len(queries), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        scores = queries[batch] @ embeddings.T
        if excluded is not None:
            scores.masked_fill_(excluded[batch], -torch.inf)
        best = scores.topk(top_k)
        batch_scores.append(best.values)
        batch_indices.append(best.indices)
    return torch.cat(batch_scores), torch.cat(batch_indices)


def gather_embeddings(embedding_parts: Sequence[Tensor], shapes: Tensor) -> Tensor:
    """Return the (len(shapes), D) fp32 embeddings of `shapes`, from (N, D_i) parts whose widths sum to D."""
    return torch.cat([part.index_select(0, shapes) for part in embedding_parts], dim=1).float()


class InvertedFileIndex(nn.Module):
    """Partitions the bank into cells by k-means. Call `set_shapes` before searching."""

    centroids: Tensor
    """(cells, D)."""
    scale: Tensor
    """(D,): the root mean square of each query component, which weights the distances to centroids."""
    probes: Tensor
    """A scalar: the number of cells that a query probes."""

    def __init__(self, cell_count: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("centroids", torch.zeros(cell_count, dim))
        self.register_buffer("scale", torch.ones(dim))
        self.register_buffer("probes", torch.tensor(cell_count))

    def assign_cells(self, embedding_parts: Sequence[Tensor]) -> Tensor:
        """Return the (N,) index of each shape's nearest centroid."""
        weighted_centroids = self.centroids * self.scale.square()
        # The nearest centroid c maximizes x.c - |c|^2 / 2.
        offsets = (weighted_centroids * self.centroids).sum(dim=1) / -2
        cells = []
        for shapes in torch.arange(len(embedding_parts[0]), device=offsets.device).split(BATCH_SIZE):
            scores = offsets.addmm(gather_embeddings(embedding_parts, shapes), weighted_centroids.T)
            cells.append(scores.max(dim=1).indices)
        return torch.cat(cells)

    def set_shapes(self, embedding_parts: Sequence[Tensor], cells: Tensor) -> None:
        """Search these embeddings from now on, without copying them. `cells` is the output of `assign_cells`."""
        self.embedding_parts = embedding_parts
        self.cells = cells
        self.cell_members = _group_indices(cells, len(self.centroids))

    def search_cells(
        self, queries: Tensor, top_k: int, excluded: Tensor | None, probe_count: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Approximate `search_exact` in each query's best `probe_count` cells; the default is `self.probes`."""
        cell_count = len(self.centroids)
        probe_count = min(probe_count or int(self.probes), cell_count)
        probed_cells = (queries @ self.centroids.T).topk(probe_count, sorted=False).indices
        scores = queries.new_full((len(queries), top_k), -torch.inf)
        indices = probed_cells.new_zeros(scores.shape)

        cell_probes = _group_indices(probed_cells.flatten(), cell_count)
        for members, probe_indices in zip(self.cell_members, cell_probes, strict=True):
            if not len(members) or not len(probe_indices):
                continue
            query_indices = probe_indices // probe_count
            cell_scores = queries.index_select(0, query_indices) @ gather_embeddings(self.embedding_parts, members).T
            if excluded is not None:
                cell_scores.masked_fill_(excluded[query_indices[:, None], members], -torch.inf)

            # After the first few cells, few queries improve, so only those are merged.
            is_improved = cell_scores.amax(dim=1) > scores[query_indices, -1]
            query_indices = query_indices[is_improved]
            merged = torch.cat([scores[query_indices], cell_scores[is_improved]], dim=1).topk(top_k)
            previous_indices = indices[query_indices].gather(1, merged.indices % top_k)
            new_indices = members[(merged.indices - top_k).clamp(min=0)]
            scores[query_indices] = merged.values
            indices[query_indices] = torch.where(merged.indices < top_k, previous_indices, new_indices)

        is_incomplete = scores[:, -1].isinf()
        if probe_count < cell_count and is_incomplete.any():
            scores[is_incomplete], indices[is_incomplete] = self.search_cells(
                queries[is_incomplete],
                top_k,
                excluded=None if excluded is None else excluded[is_incomplete],
                probe_count=PROBE_GROWTH_FACTOR * probe_count,
            )
        return scores, indices


def _group_indices(labels: Tensor, label_count: int) -> tuple[Tensor, ...]:
    """Return, for each label below `label_count`, the indices at which `labels` holds it."""
    return labels.argsort(stable=True).split(labels.bincount(minlength=label_count).tolist())
