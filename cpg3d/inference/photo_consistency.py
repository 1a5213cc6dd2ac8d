"""Detect that the photos which were given as one object show different objects."""

from scipy.cluster.hierarchy import linkage
from torch import Tensor
from torch.nn import functional as F

SHAPE_WEIGHT = 0.25
"""The weight of the shapes' cosine in the similarity of two photos. The embeddings' cosine has the remainder."""
MIN_PHOTO_SIMILARITY = 0.25
"""Two groups of photos with a lower similarity show different objects."""
MIN_SHAPE_SIMILARITY = 0.39
"""The same threshold for a model without a whitened embedding, which compares the shapes alone."""
DIFFERENT_OBJECTS_WARNING = "the photos seem to show different objects, and the result blends them"


def has_different_objects(occupancy: Tensor, embeddings: Tensor | None) -> bool:
    """Return whether the photos form two groups, with no similar pair of photos between them.

    Args:
        occupancy: (photos, N, N, N), the shape that is decoded from each photo.
        embeddings: (photos, D) whitened embeddings, if the model has them.
    """
    if len(occupancy) < 2:
        return False
    similarity = compute_pair_cosines(occupancy.flatten(1))
    threshold = MIN_SHAPE_SIMILARITY
    if embeddings is not None:
        similarity = compute_pair_cosines(embeddings).lerp(similarity, SHAPE_WEIGHT)
        threshold = MIN_PHOTO_SIMILARITY
    # With single linkage, the front and the back of an object are connected through the views between them.
    largest_distance = linkage((1 - similarity).cpu().numpy(), method="single")[-1, 2]
    return bool(1 - largest_distance < threshold)


def compute_pair_cosines(vectors: Tensor) -> Tensor:
    """Return the cosine of each pair of (n, D) `vectors`, in the order of SciPy's condensed distance matrices."""
    return 1 - F.pdist(F.normalize(vectors.float())).square() / 2
