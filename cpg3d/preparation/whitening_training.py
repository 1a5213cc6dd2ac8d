"""Fitting a `WhitenedEmbedding` in closed form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cpg3d.retrieval.whitening import WhitenedEmbedding


def fit_whitening(embedding: WhitenedEmbedding, shape_features: Sequence[Tensor], shrinkage: float = 1) -> None:
    """Set the buffers of `embedding` from the within-shape covariance of each shape's (images, F) features.

    `shrinkage` times the mean eigenvalue is added to every eigenvalue.
    """
    pooled_features = [embedding.pool_regions(features) for features in shape_features]
    residuals = torch.cat([features - features.mean(dim=0) for features in pooled_features]).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
    variances = eigenvalues.clamp(min=0) + shrinkage * eigenvalues.mean() + 1e-6
    embedding.mean.copy_(torch.cat(pooled_features).mean(dim=0))
    embedding.whitening.copy_(eigenvectors / variances.sqrt())
