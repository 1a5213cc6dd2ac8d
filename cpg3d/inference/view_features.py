"""The backbone's features of a batch of views, which segmentation and reconstruction share."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cpg3d.retrieval.embedding import EncodedImages


class ViewFeatures(NamedTuple):
    images: Tensor
    """(B, 3, S, S) in [0, 1]: the network's input."""
    maps: list[Tensor]
    """The feature maps of the model's backbone if it is shared with the retriever, and otherwise empty."""
    retrieval_features: EncodedImages | None
    """None without a retriever."""

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        encodings = [batch.retrieval_features for batch in batches if batch.retrieval_features]
        retrieval_features = None
        if encodings:
            retrieval_features = EncodedImages(
                images=torch.cat([encoded.images for encoded in encodings]),
                maps=concatenate_maps([encoded.maps for encoded in encodings]),
                features=torch.cat([encoded.features for encoded in encodings]),
            )
        images = torch.cat([batch.images for batch in batches])
        return cls(images, concatenate_maps([batch.maps for batch in batches]), retrieval_features)

    def split_views(self) -> "list[ViewFeatures]":
        """Return a batch of size 1 for each view."""
        views = []
        for index in range(len(self.images)):
            row = slice(index, index + 1)
            encoded = self.retrieval_features
            if encoded:
                encoded = EncodedImages(encoded.images[row], slice_maps(encoded.maps, row), encoded.features[row])
            views.append(ViewFeatures(self.images[row], slice_maps(self.maps, row), encoded))
        return views


type FeaturesByView = dict[bytes, ViewFeatures]
"""The features of single views, keyed by each view's bytes."""


def slice_maps(maps: list[Tensor], rows: slice) -> list[Tensor]:
    return [feature_map[rows] for feature_map in maps]


def concatenate_maps(maps_by_batch: Sequence[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(stage_maps) for stage_maps in zip(*maps_by_batch, strict=True)]
