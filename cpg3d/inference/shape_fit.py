"""Selection of the bank shape, and of its proportions, that best explain the photos of an object.

The network's occupancy gives a shortlist and an initial box. Each shortlisted shape is then aligned to the masks.
"""

from typing import NamedTuple

import numpy as np

from cpg3d.config.schema import OCCUPANCY_THRESHOLD, PRIOR_RESOLUTION
from cpg3d.geometry.camera import to_camera_matrices, to_pose_vectors
from cpg3d.geometry.grids import compute_box_bounds, max_pool_grid, pack_grids, stretch_grid, unpack_grids
from cpg3d.geometry.surface_voxels import compute_surface_agreements
from cpg3d.inference.meshing import select_confident_voxels, select_main_object
from cpg3d.inference.shape_index import ShapeIndex
from cpg3d.inference.silhouette_alignment import align_shapes, prepare_masks
from cpg3d.inference.silhouettes import Silhouettes

SHORTLIST_SIZE = 16
OCCUPANCY_EXPONENT = 2
"""Sharpens the query. With the probabilities themselves, the blur around a thin part favours thick shapes."""
SILHOUETTE_WEIGHT = 0.4
"""The weight of the silhouette's IoU in a shape's score. The agreement with the occupancy's surface has the rest."""
DEFAULT_SILHOUETTE_SCORE = 0.7
"""A typical value, which stands in when there is no reliable mask."""
OWN_PROPORTION_WEIGHT = 0.3
"""The weight of a shape's own proportions in its fitted ones, since one photo says little about depth."""


class ShapeFit(NamedTuple):
    bank_index: int
    extents: np.ndarray
    """(3,) edges of the shape's bounding box, which is centred on the origin. The longest is 1."""
    cameras: np.ndarray | None
    """(photos, 3, 4), from that frame to the views."""
    score: float
    """At most 1: the weighted sum by which the shape was selected."""


def fit_bank_shape(
    index: ShapeIndex, mask: np.ndarray, occupancy: np.ndarray, cameras: np.ndarray | None, silhouettes: Silhouettes
) -> ShapeFit:
    """Select and stretch a shape of `index`.

    Args:
        index: The bank's index.
        mask: (bank,) mask of the shapes that may be selected.
        occupancy: The network's (N, N, N) probabilities, of which at least one exceeds OCCUPANCY_THRESHOLD.
        cameras: (photos, 3, 4), from the frame of `occupancy` to that of `silhouettes`, if the model estimates them.
        silhouettes: The object's masks.
    """
    network_grid = occupancy > OCCUPANCY_THRESHOLD
    (low,), (high,) = compute_box_bounds(pack_grids(select_main_object(network_grid)[None]))
    # Training shapes are centred in the grid. A centred box therefore includes thin legs that the network missed.
    extents = 2 * np.maximum(-low, high)
    shortlist = index.search_shapes(occupancy**OCCUPANCY_EXPONENT, -extents / 2, extents / 2, mask, SHORTLIST_SIZE)
    is_usable = silhouettes.validity.flatten(1).any(dim=1).numpy()
    poses = None if cameras is None else to_pose_vectors(cameras)

    shape_extents = np.tile(extents, (len(shortlist), 1))
    silhouette_scores = np.full(len(shortlist), DEFAULT_SILHOUETTE_SCORE)
    alignment = None
    if poses is not None and is_usable.any():
        masks, validity = prepare_masks(silhouettes)
        point_clouds = [index.extract_surface_points(bank_index) for bank_index in shortlist]
        alignment = align_shapes(point_clouds, extents, poses[is_usable], masks[is_usable], validity[is_usable])
        shape_extents = alignment.extents
        silhouette_scores = alignment.ious - alignment.penalties

    log_ratios = np.log((index.high[shortlist] - index.low[shortlist]) / shape_extents)
    own_weight = OWN_PROPORTION_WEIGHT / silhouettes.photo_count
    shape_extents = shape_extents * np.exp(own_weight * (log_ratios - log_ratios.mean(axis=1, keepdims=True)))
    scales = shape_extents.max(axis=1, keepdims=True)
    shape_extents /= scales

    grids = unpack_grids(index.packed_grids[shortlist])
    fitted_grids = np.stack([stretch_grid(*pair, PRIOR_RESOLUTION) for pair in zip(grids, shape_extents, strict=True)])
    confident_grid = max_pool_grid(select_confident_voxels(occupancy), PRIOR_RESOLUTION)
    agreements = compute_surface_agreements(fitted_grids, confident_grid)
    scores = (1 - SILHOUETTE_WEIGHT) * agreements + SILHOUETTE_WEIGHT * silhouette_scores
    best = int(scores.argmax())

    fitted_cameras = None
    if poses is not None:
        if alignment:
            poses[is_usable] = alignment.poses[best]
        fitted_cameras = to_camera_matrices(poses)
        fitted_cameras[..., 3] /= scales[best]
    return ShapeFit(int(shortlist[best]), shape_extents[best], fitted_cameras, float(scores[best]))
