"""Search of the bank by overlap with a query, after each shape's bounding box is stretched to the query's."""

import numpy as np
from scipy import special

from cpg3d.geometry.grids import compute_box_bounds, compute_voxel_centres, resample_boxes, unpack_grids
from cpg3d.geometry.surface_voxels import find_surface_voxels
from cpg3d.retrieval.bank import Bank

DESCRIPTOR_RESOLUTION = 12
SHAPES_PER_CHUNK = 32
CLASS_VOTE_SCALE = 30
"""The factor from a retrieved shape's score to the logit of its vote."""
DISTORTION_WEIGHT = 1.0
"""The loss of similarity for each unit of variance among the logarithms of a shape's three stretch factors."""


class ShapeIndex:
    """A descriptor for each shape of `bank`: its bounding box, resampled to DESCRIPTOR_RESOLUTION. 7 kB a shape."""

    def __init__(self, bank: Bank) -> None:
        self.bank = bank
        self.packed_grids = bank.rows["grids"].cpu().numpy()
        _, self.labels = np.unique([item.category for item in bank.items], return_inverse=True)
        self.low, self.high = compute_box_bounds(self.packed_grids)
        self.log_extents = np.log(self.high - self.low).T.copy()
        """(3, bank)."""
        self.descriptors = np.empty((len(self.low), DESCRIPTOR_RESOLUTION**3), np.float32)
        for start in range(0, len(self.low), SHAPES_PER_CHUNK):
            chunk = slice(start, start + SHAPES_PER_CHUNK)
            grids = unpack_grids(self.packed_grids[chunk])
            self.descriptors[chunk] = compute_descriptors(grids, self.low[chunk], self.high[chunk])

    def search_shapes(
        self, volume: np.ndarray, low: np.ndarray, high: np.ndarray, mask: np.ndarray, count: int
    ) -> np.ndarray:
        """Return the `count` indices of the (bank,) `mask` that best overlap `volume` between `low` and `high`."""
        cosines = self.descriptors @ compute_descriptors(volume[None], low[None], high[None])[0]
        distortions = (self.log_extents - np.log(high - low)[:, None]).var(axis=0)
        similarities = cosines - DISTORTION_WEIGHT * distortions
        indices = np.flatnonzero(mask)
        return indices[np.argsort(-similarities[indices], kind="stable")[:count]]

    def filter_by_best_class(self, mask: np.ndarray, indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Restrict the (bank,) `mask` to the class that its retrieved shapes vote for. Without any, it is unchanged.

        `indices` and `scores` are each view's (views, K) retrieved shapes.
        """
        weights = mask[indices] * special.softmax(CLASS_VOTE_SCALE * scores, axis=1)
        if not weights.any():
            return mask
        class_sizes = np.bincount(self.labels, mask)
        votes = np.bincount(self.labels[indices].ravel(), weights.ravel(), minlength=len(class_sizes))
        # Otherwise a class of hundreds, such as cabinets, outvotes a similar class of few shapes, such as shelves.
        votes /= np.sqrt(class_sizes.clip(min=1))
        return mask & (self.labels == votes.argmax())

    def extract_surface_points(self, index: int) -> np.ndarray:
        """Return the (n, 3) centres of a shape's surface voxels, with its bounding box scaled to [-0.5, 0.5]^3."""
        grid = unpack_grids(self.packed_grids[index])
        centres = compute_voxel_centres(find_surface_voxels(grid))
        low = self.low[index]
        high = self.high[index]
        return ((centres - low) / (high - low) - 0.5).astype(np.float32)


def compute_descriptors(volumes: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return (n, DESCRIPTOR_RESOLUTION^3) unit vectors for the boxes from `low` to `high`, (n, 3), of `volumes`."""
    descriptors = resample_boxes(volumes, low, high, DESCRIPTOR_RESOLUTION).reshape(len(volumes), -1)
    return descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True).clip(min=1e-9)
