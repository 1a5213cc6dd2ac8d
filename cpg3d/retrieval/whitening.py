"""A whitened embedding of the backbone's features, which identifies the kind of object.

It is fitted in closed form, so it transfers to real photos better than the head, which is trained on renders.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.retrieval.embedding import REGION_GRID_SIZE, FeatureExtractor


class WhitenedEmbedding(nn.Module):
    """Whitens the variation among the views of one shape, so that the variation among shapes dominates."""

    mean: Tensor
    """(D,)."""
    whitening: Tensor
    """(D, D)."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__()
        self.channels = extractor.channels
        dim = 2 * extractor.channels if extractor.channels else extractor.width
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("whitening", torch.eye(dim))

    def pool_regions(self, features: Tensor) -> Tensor:
        """Map (..., F) features to (..., D): the regions' mean and the class token. Pixel features are unchanged."""
        if not self.channels:
            return features.float()
        regions, class_token = features.float().tensor_split([-self.channels], dim=-1)
        region_mean = regions.unflatten(-1, (self.channels, REGION_GRID_SIZE**2)).mean(dim=-1)
        return torch.cat([region_mean, class_token], dim=-1)

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., F) features to (..., D) unit vectors."""
        return F.normalize((self.pool_regions(features) - self.mean) @ self.whitening, dim=-1)

    def compute_prototype(self, features: Tensor) -> Tensor:
        """Map the (..., images, F) features of one shape to its (..., D) normalized mean embedding, in fp16."""
        return F.normalize(self(features).mean(dim=-2), dim=-1).half()
